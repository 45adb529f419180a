"""Allocation of shared, local and scratch memory."""

from __future__ import annotations

import math

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.emit import nvvm
from nvdsl.emit.ops import SHARED_SPACE, constant, emit, value
from nvdsl.lang.trace import current_kernel, require_host
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.memref import as_index, as_shape, memref_type, mixed, static_shape
from nvdsl.lang.values.number import Integer, Shape, form_of, known_value

_LOCAL_BYTES = 512 * 1024
_SHARED_BASE_ALIGNMENT = 1024


def reserve_shared(size: int, alignment: int, name: str | None) -> tuple[int, ir.Operation]:
    """Take `size` bytes. Return their offset, and the op that records them for reports."""
    kernel = current_kernel("allocating shared memory")
    offset = -(-kernel.shared_bytes // alignment) * alignment
    kernel.shared_bytes = offset + size
    hopper.check_shared_bytes(kernel.shared_bytes)
    record = {"nvdsl.offset": f"{offset} : i64", "nvdsl.bytes": f"{size} : i64"}
    marker = nvvm.dynamic_shared_memory(**record).owner
    if name is not None:
        marker.attributes["nvdsl.name"] = ir.StringAttr.get(name)
    return offset, marker


def shared_view(
    shape: tuple[int, ...], dtype: DType, offset: Integer, memory: ir.Value | None = None
) -> Array:
    """The array that starts `offset` bytes into shared memory."""
    memory = nvvm.dynamic_shared_memory() if memory is None else memory
    kind = memref_type(shape, dtype, space=ir.Attribute.parse(SHARED_SPACE))
    raw = value("memref.view", kind, memory, as_index(offset, "an offset in shared memory"))
    form = form_of(offset)
    view = Array(raw, dtype, alignment=math.gcd(form.multiple, _SHARED_BASE_ALIGNMENT))
    view.shared_offset = form
    return view


def shared(shape: Shape, dtype: DTypeLike, *, name: str | None = None) -> Array:
    """A row-major array in the block's shared memory, uninitialised and aligned for TMA.

    It lasts for the whole kernel. Reports call it `name`, or the variable it is assigned to.
    """
    extents, dtype = static_shape(shape, "a shared array"), dtypes.as_dtype(dtype)
    size = math.prod(extents) * dtype.itemsize
    offset, marker = reserve_shared(size, hopper.shared_alignment(0), name)
    array = shared_view(extents, dtype, offset, marker.result)
    array.marker = marker
    array.name = name or array.name
    return array


def get_dynamic_shared_memory(
    shape: Shape | None = None, ty: DTypeLike | None = None, offset: Integer = 0
) -> Array:
    """A view `offset` bytes into the `smem` bytes that the launch asked for; or all, as bytes."""
    kernel = current_kernel("get_dynamic_shared_memory")
    if shape is None:
        return nvvm.dynamic_shared_memory()
    extents, dtype = static_shape(shape, "a shared array"), dtypes.as_dtype(ty)
    size, start = math.prod(extents) * dtype.itemsize, known_value(offset) or 0
    hopper.require(
        0 <= start <= kernel.manual_bytes - size,
        f"a view of {size:,} bytes at offset {start:,} passes the end of "
        f"the launch's smem={kernel.manual_bytes:,}",
    )
    hopper.require(
        start % dtype.itemsize == 0,
        f"a view of {dtype} at offset {start:,}: it must be a multiple of {dtype.itemsize}",
    )
    return shared_view(extents, dtype, offset)


def local(shape: Shape, dtype: DTypeLike) -> Array:
    """An uninitialised array private to each thread.

    It stays in registers as long as every index is a constant once loops are unrolled.
    """
    kernel = current_kernel("nv.local")
    extents, dtype = static_shape(shape, "a local array"), dtypes.as_dtype(dtype)
    kernel.local_bytes += math.prod(extents) * dtype.itemsize
    hopper.require(
        kernel.local_bytes <= _LOCAL_BYTES,
        f"the kernel's local arrays need {kernel.local_bytes:,} bytes; "
        f"a thread has {_LOCAL_BYTES:,} of local memory",
    )
    with kernel.at_entry():
        kind = memref_type(extents, dtype)
        raw = value("memref.alloca", kind, [], [], segmented=True, alignment="16 : i64")
    return Array(raw, dtype, alignment=16)


def scratch(shape: Shape, dtype: DTypeLike, *, zeroed: bool = False) -> Array:
    """A device array that lasts until the host function returns, to pass between kernels."""
    require_host("nv.scratch")
    dtype = dtypes.as_dtype(dtype)
    extents, operands, _ = mixed(as_shape(shape))
    if any(extent is not None and extent < 0 for extent in extents):
        raise TraceError(f"a scratch array has the shape {tuple(extents)}; none can be negative")
    raw = value("gpu.alloc", memref_type(extents, dtype), [], operands, [], segmented=True)
    if zeroed:
        emit("gpu.memset", raw, constant(0, dtype.mlir))
    return Array(raw, dtype, alignment=256)
