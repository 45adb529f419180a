"""What a register holds.

Lanes are always the last axis, so scalars broadcast against vectors:

| Type    | The same in every lane | Otherwise         |
|---------|------------------------|-------------------|
| scalar  | a NumPy scalar         | an array `[lanes]`|
| vector  | an array `[n, 1]`      | `[n, lanes]`      |

Integers are signed and pointers are int64. A struct is a tuple, and a memref is a `Ref`.
Arrays are shared between registers, so nothing may change one in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

NumpyType = np.dtype[Any]
NDArray = np.ndarray[Any, NumpyType]
Value = Any  # what a register holds: its type is known only from the IR
Registers = list[Value]
RAW: dict[int, NumpyType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Ref(NamedTuple):
    """A memref. `base` is an address, or a `Local`; the rest counts elements."""

    base: Value
    offset: Value
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    # Of a view that sticks out of its array: the half-open range, on each axis, that does not.
    clipped: tuple[tuple[Value, Value], ...] = ()
    # Of a reshape of such a view: the half-open range of offsets that do not.
    span: tuple[Value, ...] = ()

    def ranges(self) -> tuple[tuple[Value, Value], ...]:
        return self.clipped or tuple((0, extent) for extent in self.shape)


def alike(parts: Sequence[Value]) -> Sequence[Value]:
    """Tuples that can be combined item by item."""
    if any(type(part) is Ref and part.clipped for part in parts):
        parts = [part._replace(clipped=part.ranges()) for part in parts]
    if any(type(part) is Ref and part.span for part in parts):
        parts = [part._replace(span=part.span or (-(2**62), 2**62)) for part in parts]
    return parts


@dataclass(slots=True, eq=False)
class Local:
    """A per-thread array. Each field is `[elements, threads of the block]`."""

    data: NDArray
    written: NDArray
    undefined: NDArray | None = None  # as for registers


@dataclass(slots=True)
class Pending:
    """A value that a wgmma writes. `writers` numbers that wgmma for each element; 0 is none."""

    data: Value
    writers: Value


def uniform(value: Value) -> Value:
    """An integer as a NumPy scalar if all its lanes agree, which makes later ops cheap."""
    if type(value) is np.ndarray and value.ndim == 1:
        first = value[0]
        if first == value[-1] and not np.count_nonzero(value != first):
            return first
    return value


def varies(value: Value) -> bool:
    return type(value) is np.ndarray


def spread(value: Value, lanes: int) -> NDArray:
    """A scalar as `[lanes]`, or a vector as `[n, lanes]`."""
    if type(value) is not np.ndarray:
        return np.full(lanes, value)
    return value if value.shape[-1] == lanes else np.repeat(value, lanes, axis=-1)


def as_bytes(value: Value, lanes: int) -> NDArray:
    """A scalar or a vector as `[lanes, size]` bytes."""
    return np.ascontiguousarray(np.atleast_2d(spread(value, lanes)).T).view(np.uint8)


def stack(scalars: Sequence[Value]) -> NDArray:
    """A vector of `scalars`."""
    lanes = max(scalar.size for scalar in scalars)
    vector = np.empty((len(scalars), lanes), scalars[0].dtype)
    for row, scalar in enumerate(scalars):
        vector[row] = scalar
    return vector


def element(vector: NDArray, position: int) -> Value:
    return vector[position, 0] if vector.shape[1] == 1 else vector[position]


def reinterpret(value: Value, dtype: NumpyType, *, vector: bool) -> Value:
    """The same bits as a vector, or as a scalar, of `dtype`."""
    if value.dtype.itemsize == dtype.itemsize and (value.ndim == 2) == vector:
        return np.asarray(value).view(dtype)[()]
    by_lane = np.ascontiguousarray(np.atleast_2d(value).T).view(dtype).T
    return by_lane if vector else element(by_lane, 0)


def _like(model: tuple[Value, ...], items: list[Value]) -> tuple[Value, ...]:
    return Ref(*items) if type(model) is Ref else tuple(items)


def _is_common_vector(value: Value) -> bool:
    """Whether all lanes share it. A constant must stay so, as no fork narrows it."""
    return type(value) is np.ndarray and value.ndim == 2 and value.shape[1] == 1


def select_lanes(value: Value, chosen: NDArray, lanes: int) -> Value:
    """`value` in the `chosen` of its `lanes`."""
    if type(value) is np.ndarray:
        if value.shape[-1] != lanes or _is_common_vector(value):
            return value
        return value[chosen[0]] if value.ndim == 1 == len(chosen) else value[..., chosen]
    if isinstance(value, tuple):
        return _like(value, [select_lanes(item, chosen, lanes) for item in value])
    if type(value) is Pending:
        return Pending(select_lanes(value.data, chosen, lanes), value.writers)
    return value


def merge_lanes(parts: Sequence[Value], places: Sequence[NDArray], lanes: int) -> Value:
    """One value of `lanes` lanes, which holds each of `parts` at its `places`.

    Parts that do not fit together are leftovers in dead registers, and give None.
    """
    first = parts[0]
    is_common = _is_common_vector(first) or not isinstance(first, np.ndarray | tuple | Pending)
    if is_common and all(part is first for part in parts):
        return first
    if any(part is None for part in parts):
        return None
    if isinstance(first, tuple):
        columns = zip(*alike(parts), strict=True)
        return _like(first, [merge_lanes(column, places, lanes) for column in columns])
    if pending := [part.writers for part in parts if type(part) is Pending]:
        data = [part.data if type(part) is Pending else part for part in parts]
        return Pending(merge_lanes(data, places, lanes), np.maximum.reduce(pending))
    arrays = [np.asarray(part) for part in parts]
    if arrays[0].dtype == object:
        return None
    merged = np.empty((*arrays[0].shape[:-1], lanes), np.result_type(*arrays))
    for array, place in zip(arrays, places, strict=True):
        if array.ndim and array.shape[-1] not in (1, len(place)):
            return None
        merged[..., place] = array
    return uniform(merged) if merged.dtype.kind in "ib" else merged
