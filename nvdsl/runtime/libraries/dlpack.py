"""Reading a DLPack capsule, for array libraries that have no adapter of their own."""

from __future__ import annotations

import ctypes
from typing import Any

from nvdsl.core import dtypes

HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_READ_ONLY, _COPIED = 1, 2

_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_OWN_CODES = {dtypes.bf16: 4, dtypes.e4m3: 10, dtypes.e5m2: 12}
DTYPES = {
    (_OWN_CODES.get(dtype, _CODES[dtype.kind]), 8 * dtype.itemsize, 1): dtype
    for dtype in dtypes.ALL
}


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _VersionedTensor(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: Any, **options: int) -> Any:
    """The array's capsule. With `stream=`, the producer makes that stream wait for the data."""
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options)


def read(capsule: Any) -> tuple[DLTensor, bool]:
    """The tensor, which lives as long as the capsule, and whether writes reach its producer."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return DLTensor.from_address(address), True
    versioned = _VersionedTensor.from_address(address)
    return versioned.tensor, not versioned.flags & (_READ_ONLY | _COPIED)
