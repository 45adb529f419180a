"""What every library kernel does with its arguments: check them, and repack the awkward ones."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import cast

import nvdsl as nv
from nvdsl.arrays import Array, describe, overlap

ALIGNMENT = 16  # of the addresses and strides that TMA and the widest loads take
LINE_BYTES = 128  # of L2
_COPY_THREADS = 256


def checked(
    name: str,
    array: object,
    dtypes: Collection[nv.DType],
    shape: Sequence[int | None] | None = None,
) -> Array:
    """The description of an argument. None in `shape` matches any extent."""
    found = describe(array, name)
    if found.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise nv.ArgumentError(f"{name} has the dtype {found.dtype}; it must be {allowed}")
    if shape is not None and shape != found.shape and not _matches(found.shape, shape):
        wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
        raise nv.ArgumentError(f"{name} has the shape {found.shape}; it must be ({wanted})")
    return found


def _matches(shape: Sequence[int], pattern: Sequence[int | None]) -> bool:
    if len(shape) != len(pattern):
        return False
    for axis, wanted in enumerate(pattern):
        if wanted is not None and wanted != shape[axis]:
            return False
    return True


def on_one_device(**arrays: Array | None) -> None:
    first = None
    for name, array in arrays.items():
        if array is not None and first is None:
            first_name, first = name, array
        elif array is not None and first is not None and array.device != first.device:
            places = ["the host" if x.device is None else f"GPU {x.device}" for x in (array, first)]
            raise nv.ArgumentError(f"{name} is on {places[0]}, but {first_name} is on {places[1]}")


def checked_output(
    out: object, dtype: nv.DType | tuple[nv.DType, ...], shape: Sequence[int], name: str = "out"
) -> Array:
    found = checked(name, out, dtype if isinstance(dtype, tuple) else (dtype,), shape)
    if not found.writable:
        raise nv.ArgumentError(f"{name} is read-only")
    if _overlaps_itself(found):
        raise nv.ArgumentError(
            f"{name} has the strides {found.strides}, so its elements share memory"
        )
    return found


def _is_nested(array: Array) -> bool:
    """Whether each axis steps over all the later ones, as in any slice of a row-major array."""
    shape, strides, span = array.shape, array.strides, 1
    for axis in range(len(shape) - 1, -1, -1):
        if shape[axis] > 1 and strides[axis] < span:
            return False
        span += (shape[axis] - 1) * strides[axis]
    return True


def _overlaps_itself(array: Array) -> bool:
    if 0 in array.shape or _is_nested(array):
        return False
    for axis, extent in enumerate(array.shape):
        if extent > 1:
            # Two equal addresses differ first along some axis; only that difference matters.
            inner, strides = array.shape[axis + 1 :], array.strides[axis:]
            first = array._replace(shape=(1, *inner), strides=strides)
            later = array.address + strides[0] * array.dtype.itemsize
            if overlap(first, first._replace(shape=(extent - 1, *inner), address=later)):
                return True
    return False


def is_aligned(array: Array, contiguous_axis: int = -1) -> bool:
    """Whether TMA can read the array, with its rows along `contiguous_axis`."""
    shape, strides, size = array.shape, array.strides, array.dtype.itemsize
    if array.address % ALIGNMENT or strides[contiguous_axis] != 1:
        return False
    for axis, stride in enumerate(strides):
        if (stride <= 0 or stride * size % ALIGNMENT) and shape[axis] != 1:
            if axis != contiguous_axis % len(shape):
                return False
    return True


def tma_can_write(array: Array, contiguous_axis: int = -1) -> bool:
    row_bytes = array.shape[contiguous_axis] * array.dtype.itemsize
    return is_aligned(array, contiguous_axis) and row_bytes % ALIGNMENT == 0


def overlaps_any(out: Array, *inputs: Array | None) -> bool:
    return any(overlap(out, array) for array in inputs if array is not None)


# The functions below are for traced code.


def is_column_major(matrix: nv.Array) -> bool:
    return matrix.static_strides[-2] == 1 != matrix.static_strides[-1]


def transposed(matrices: nv.Array) -> nv.Array:
    return matrices.transpose(*range(matrices.ndim - 2), -1, -2)


def broadcast_index(matrices: nv.Array, batch: Sequence[nv.Integer]) -> tuple[nv.Integer, ...]:
    """The index of the matrix that meets the result's at `batch`."""
    own = range(2 - matrices.ndim, 0)
    return tuple(nv.minimum(batch[axis], matrices.shape[axis - 2] - 1) for axis in own)


def unravel(number: nv.Integer, shape: Sequence[nv.Integer]) -> tuple[nv.Number, ...]:
    """The indices of an array's element `number`, counted in row-major order."""
    inner: tuple[nv.Number, ...] = ()
    rest = cast(nv.Number, number)  # it comes from a thread's ids
    for extent in shape[:0:-1]:
        rest, index = divmod(rest, extent)
        inner = (index, *inner)
    return (rest, *inner)[: len(shape)]


def padded_scratch(shape: Sequence[nv.Integer], dtype: nv.DType) -> nv.Array:
    """A scratch array whose last extent is rounded up, so that its rows are aligned."""
    step = ALIGNMENT // dtype.itemsize
    return nv.scratch((*shape[:-1], nv.cdiv(shape[-1], step) * step), dtype)


def copy(source: nv.Array, destination: nv.Array) -> None:
    """Fill `destination` from the same positions of `source`, whatever their strides."""
    shape = destination.shape
    size = math.prod(shape)

    @nv.kernel(grid=nv.cdiv(size, _COPY_THREADS), block=_COPY_THREADS)
    def repack() -> None:
        number = nv.block_id.x * _COPY_THREADS + nv.thread_id.x
        if number < size:
            position = unravel(number, shape)
            destination[position] = source[position]

    repack()


def clear(out: nv.Array) -> None:
    copy(nv.scratch(out.shape, out.dtype, zeroed=True), out)


def packed(array: nv.Array, shape: Sequence[nv.Integer] | None = None) -> nv.Array:
    """A row-major, aligned copy. Long rows start on lines, from which TMA loads much faster."""
    *outer, width = shape or array.shape
    line = LINE_BYTES // array.dtype.itemsize
    pitch = nv.where(width >= 8 * line, nv.cdiv(width, line) * line, width)
    aligned = padded_scratch((*outer, pitch), array.dtype)[..., :width]
    copy(array, aligned)
    return aligned
