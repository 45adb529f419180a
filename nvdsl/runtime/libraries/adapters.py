"""One description of the arrays of NumPy, CuPy, torch and others. No library is imported for it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import ArgumentError, TraceError
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.host.strides import Ints, contiguous, reach
from nvdsl.runtime.libraries import autograd, dlpack

if TYPE_CHECKING:
    from torch import Tensor

_new = tuple.__new__  # a named tuple's own constructor takes three times as long
_INTERFACE = "__cuda_array_interface__"


class ArrayInfo(NamedTuple):
    """Where an array's elements are. Strides count elements."""

    dtype: DType
    shape: Ints
    strides: Ints
    address: int  # of the first element
    device: int | None  # the GPU's ordinal, or None for host memory
    library: str  # "numpy", "cupy", "torch", "dlpack", or "cuda" for `__cuda_array_interface__`
    writable: bool = True
    capsule: object = None  # keeps a DLPack export alive

    @property
    def span(self) -> tuple[int, int]:
        """The half-open range of addresses in which all elements lie."""
        low, high = reach(self.shape, self.strides)
        size = self.dtype.itemsize
        return self.address + low * size, self.address + high * size


class Described:
    """Stands for an array of the class `kind`, to code that needs only its description."""

    def __init__(self, array: ArrayInfo, kind: type) -> None:
        self.description, self._kind = array, kind
        self.shape, self.ndim = array.shape, len(array.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> NoReturn:
        raise LookupError(f"it reads an array's {name}")  # which `hasattr` must not swallow


def library_of(value: object) -> str | None:
    """The adapter that reads `value`, or None if it is no array."""
    kind: type = type(value)
    if (library := library_of_class(kind)) or not kind.__dictoffset__ or issubclass(kind, type):
        return library
    try:  # the interface may be the instance's own; none of its code may run
        return "cuda" if _INTERFACE in object.__getattribute__(value, "__dict__") else None
    except AttributeError:
        return None


def _library_of_class(kind: type) -> str | None:
    if kind is Described:
        return "described"
    if issubclass(kind, np.ndarray):
        return "numpy"
    for library, name in (("torch", "Tensor"), ("cupy", "ndarray")):
        if issubclass(kind, getattr(sys.modules.get(library), name, ())):
            return library
    if hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic):
        return "dlpack"
    return "cuda" if hasattr(kind, _INTERFACE) else None


library_of_class: Callable[[type], str | None] = cache(_library_of_class)


def describe(array: object, name: str = "the array") -> ArrayInfo:
    """The dtype, shape, strides, address and device of an array. `name` is for error messages."""
    library = library_of_class(type(array)) or library_of(array)
    if library is None:
        raise ArgumentError(
            f"{name} is a {type(array).__name__}; it must be a NumPy, CuPy, torch or DLPack array, "
            f"or have {_INTERFACE}"
        )
    return _ADAPTERS[library](array, name)


def at_address(address: int, item_bytes: int, shape: Ints, strides: Ints) -> np.ndarray:
    """A NumPy array of unsigned integers over memory that something else owns."""
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"<u{item_bytes}",
        "shape": shape,
        "strides": tuple(stride * item_bytes for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@cache
def _known_dtype(like: Any) -> DType | None:
    try:
        return dtypes.as_dtype(like)
    except TraceError:
        return None


def _checked(dtype: DType | None, given: object, name: str) -> DType:
    if dtype is None:
        known = ", ".join(map(str, dtypes.ALL))
        raise ArgumentError(f"{name} has the dtype {given}; nvdsl has {known}")
    return dtype


def _numpy_layout(array: Any, name: str) -> tuple[DType, Ints, Ints]:
    dtype = _checked(_known_dtype(array.dtype), array.dtype, name)
    size, shape, strides = dtype.itemsize, array.shape, array.strides
    if math.gcd(size, *strides) != size:
        if any(stride % size and extent > 1 for extent, stride in zip(shape, strides, strict=True)):
            raise ArgumentError(
                f"{name} has strides of {strides} bytes; "
                f"each must be a multiple of its {size}-byte elements"
            )
    return dtype, shape, tuple([stride // size for stride in strides])


def _from_numpy(array: Any, name: str) -> ArrayInfo:
    if hasattr(array, "mask"):
        raise ArgumentError(f"{name} is a masked array, and a kernel would not see its mask")
    address, read_only = array.__array_interface__["data"]
    return ArrayInfo(*_numpy_layout(array, name), address, None, "numpy", not read_only)


def _from_cupy(array: Any, name: str) -> ArrayInfo:
    memory = array.data
    return ArrayInfo(*_numpy_layout(array, name), memory.ptr, memory.device_id, "cupy")


def _from_torch(tensor: Tensor, name: str) -> ArrayInfo:
    """Wrappers describe their arrays at every call, so an ordinary tensor takes few steps."""
    try:
        address, dtype = tensor.data_ptr(), _known_dtype(tensor.dtype)
        shape, strides, ordinal = (*tensor.shape,), tensor.stride(), tensor.get_device()
    except RuntimeError as error:
        check_tensor(tensor, name)
        raise ArgumentError(
            f"{name} is not a dense tensor with storage ({error}); "
            "under torch.func, make the call an operator with nv.torch_op"
        ) from None
    if not (address and tensor.is_cuda) or (shape and type(shape[0]) is not int):
        check_tensor(tensor, name)
        if not address and 0 not in shape:
            raise ArgumentError(f"{name} is a {type(tensor).__name__} with no storage of its own")
    dtype, device = dtype or _checked(None, tensor.dtype, name), None if ordinal < 0 else ordinal
    return _new(ArrayInfo, (dtype, shape, strides, address, device, "torch", True, None))


def check_tensor(tensor: Tensor, name: str) -> None:
    """Refuse one whose memory does not hold its values, or for which a kernel would go unseen."""
    if autograd.is_traced():
        raise ArgumentError(
            f"{name} is being traced by torch (make_fx, jit.trace, export or a dispatch mode), "
            "which cannot see a kernel; make the call an operator with nv.torch_op"
        )
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ArgumentError(f"{name} is on the device {tensor.device}; it must be on cuda or cpu")
    if tensor.is_neg():
        raise ArgumentError(f"{name} is a lazily negated view; pass its .resolve_neg()")
    if sys.modules["torch"]._is_functional_tensor(tensor):
        raise ArgumentError(f"{name} is a {type(tensor).__name__} with no storage of its own")


def _from_dlpack(array: Any, name: str) -> ArrayInfo:
    try:
        capsule = dlpack.export(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be exported through DLPack: {error}") from None
    tensor, writable = dlpack.read(capsule)
    if tensor.device_type not in dlpack.HOST_DEVICES + dlpack.GPU_DEVICES:
        raise ArgumentError(
            f"{name} is on DLPack device type {tensor.device_type}; it must be on CUDA or the host"
        )
    code = (tensor.code, tensor.bits, tensor.lanes)
    dtype = _checked(dlpack.DTYPES.get(code), getattr(array, "dtype", code), name)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else contiguous(shape)
    device = tensor.device_id if tensor.device_type in dlpack.GPU_DEVICES else None
    # JAX's arrays are immutable, though its capsules do not say so.
    writable &= not type(array).__module__.startswith("jax")
    address = tensor.data + tensor.byte_offset
    return ArrayInfo(dtype, shape, strides, address, device, "dlpack", writable, capsule)


def _from_interface(array: Any, name: str) -> ArrayInfo:
    try:
        told = array.__cuda_array_interface__
        (address, read_only), shape = told["data"], tuple(map(int, told["shape"]))
        kind = np.dtype(told["typestr"])
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} has no valid {_INTERFACE}: {error!r}") from None
    if told.get("mask") is not None:
        raise ArgumentError(f"{name} is a masked array, and a kernel would not see its mask")
    if not address and 0 not in shape:
        raise ArgumentError(f"{name} has the shape {shape}, but no address")
    if kind.kind == "V":  # the interface cannot spell bf16 or FP8
        named = _known_dtype(getattr(array, "dtype", None))
        kind = named.numpy if named and named.itemsize == kind.itemsize else kind
    steps = told.get("strides") or [kind.itemsize * step for step in contiguous(shape)]
    layout = SimpleNamespace(dtype=kind, shape=shape, strides=tuple(map(int, steps)))
    device = driver.ordinal_at(address, name)
    return ArrayInfo(*_numpy_layout(layout, name), int(address), device, "cuda", not read_only)


_ADAPTERS: dict[str, Callable[..., ArrayInfo]] = {
    "numpy": _from_numpy,
    "cupy": _from_cupy,
    "torch": _from_torch,
    "dlpack": _from_dlpack,
    "cuda": _from_interface,
    "described": lambda array, name: array.description,
}
