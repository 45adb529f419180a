"""Functions of whole fragments: reductions, scans, sorting and joining."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import overload

import numpy as np

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.lang.flow.calls import callee
from nvdsl.lang.fragment import FragmentLike
from nvdsl.lang.reductions import Combine
from nvdsl.lang.values.number import Number, Numeric, Shape, cast, static_int, where
from nvdsl.tile.builders import moved, resized
from nvdsl.tile.dialect import MOST_OPERANDS, create
from nvdsl.tile.places import fragment_shape
from nvdsl.tile.program import current_program
from nvdsl.tile.tensors import (
    Tensor,
    as_tensor,
    broadcast,
    extracted,
    fold,
    folded,
    iota,
    mapped,
    reshaped,
    splat,
)

CombineTuples = Callable[[tuple[Number, ...], tuple[Number, ...]], tuple[Numeric, ...]]


def _together(items: Sequence[FragmentLike], what: str) -> list[Tensor]:
    if not 1 <= len(items) <= MOST_OPERANDS:
        raise TraceError(f"{what} takes 1 to {MOST_OPERANDS} fragments, not {len(items)}")
    tensors = [as_tensor(item, f"what {what} takes") for item in items]
    try:
        shape = np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:
        raise TraceError(f"{what} takes fragments that broadcast together, not {items}") from None
    return [broadcast(x, shape) for x in tensors]


def _fold(
    name: str, x: FragmentLike | Sequence[FragmentLike], combine: Combine | CombineTuples, axis: int
) -> Tensor | tuple[Tensor, ...]:
    current_program(f"tile.{name}")
    if not isinstance(x, (tuple, list)):
        return fold(name, as_tensor(x, f"what tile.{name} takes"), combine, axis)  # type: ignore[arg-type]
    tensors = _together(x, f"tile.{name}")
    return tuple(folded(name, tensors, callee(combine), tensors[0]._axis(axis), False))


@overload
def reduce(x: FragmentLike, combine: Combine, axis: int = -1) -> Tensor: ...
@overload
def reduce(
    x: Sequence[FragmentLike], combine: CombineTuples, axis: int = -1
) -> tuple[Tensor, ...]: ...
def reduce(
    x: FragmentLike | Sequence[FragmentLike], combine: Combine | CombineTuples, axis: int = -1
) -> Tensor | tuple[Tensor, ...]:
    """Fold `axis` to an extent of 1, in order, with an associative function of two elements.

    For a tuple of fragments, `combine` takes two tuples and returns one.
    """
    return _fold("reduce", x, combine, axis)


@overload
def scan(x: FragmentLike, combine: Combine, axis: int = -1) -> Tensor: ...
@overload
def scan(
    x: Sequence[FragmentLike], combine: CombineTuples, axis: int = -1
) -> tuple[Tensor, ...]: ...
def scan(
    x: FragmentLike | Sequence[FragmentLike], combine: Combine | CombineTuples, axis: int = -1
) -> Tensor | tuple[Tensor, ...]:
    """For each element, what `reduce` gives for it and all before it along `axis`."""
    return _fold("scan", x, combine, axis)


def arange(*bounds: int) -> Tensor:
    """The i32 numbers of `range(*bounds)`, as a fragment of one axis."""
    current_program("tile.arange")
    numbers = range(*(static_int(bound, "a bound of tile.arange") for bound in bounds))
    counted = iota(fragment_shape(len(numbers)), 0)
    return counted if numbers == range(len(numbers)) else counted * numbers.step + numbers.start


def broadcast_to(x: FragmentLike, shape: Shape) -> Tensor:
    """`x`, repeated along its axes of extent 1."""
    current_program("tile.broadcast_to")
    return broadcast(as_tensor(x, "what tile.broadcast_to takes"), fragment_shape(shape))


def concatenate(parts: Sequence[FragmentLike], axis: int = 0) -> Tensor:
    """Join fragments whose other extents agree along `axis`."""
    current_program("tile.concatenate")
    if not isinstance(parts, Sequence) or not parts:
        raise TraceError(f"tile.concatenate takes a list of fragments, not {parts!r}")
    tensors = [as_tensor(part, "a part") for part in parts]
    axis = tensors[0]._axis(axis)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in tensors}) > 1:
        raise TraceError(f"{tensors} cannot be joined along axis {axis}")
    if len(tensors) == 1:
        return tensors[0]
    if len(tensors) > MOST_OPERANDS:
        starts = range(0, len(tensors), MOST_OPERANDS)
        return concatenate(
            [concatenate(tensors[i : i + MOST_OPERANDS], axis) for i in starts], axis
        )
    dtype = functools.reduce(dtypes.promote, (x.dtype for x in tensors))
    shape = resized(tensors[0].shape, axis, sum(x.shape[axis] for x in tensors))
    raws = [(x if x.dtype is dtype else x.astype(dtype)).raw for x in tensors]
    return Tensor(moved("concatenate", shape, *raws, axis=axis))


def stack(parts: Sequence[FragmentLike], axis: int = 0) -> Tensor:
    """Join fragments of one shape along a new axis."""
    current_program("tile.stack")
    tensors = [as_tensor(part, "a part") for part in parts]
    if len({x.shape for x in tensors}) != 1 or not -tensors[0].ndim - 1 <= axis <= tensors[0].ndim:
        raise TraceError(f"{tensors} cannot be stacked along axis {axis}")
    shape, axis = tensors[0].shape, axis % (tensors[0].ndim + 1)
    return concatenate([x.reshape(*shape[:axis], 1, *shape[axis:]) for x in tensors], axis)


def padded(x: Tensor, axis: int, extent: int, fill: Numeric = 0) -> Tensor:
    if extent == x.shape[axis]:
        return x
    rest = splat(cast(fill, x.dtype), resized(x.shape, axis, extent - x.shape[axis]))
    return concatenate([x, rest], axis)


def trimmed(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return extracted(x, [0] * x.ndim, [1] * x.ndim, shape)


def _last_of_all(dtype: dtypes.DType, descending: bool) -> Numeric:
    if dtype.is_float:
        return -math.inf if descending else math.nan
    if dtype is dtypes.bool_:
        return not descending
    limits = np.iinfo(dtype.numpy)
    return limits.min if descending else limits.max


@overload
def sort(x: FragmentLike, axis: int = -1, *, descending: bool = False) -> Tensor: ...
@overload
def sort(
    x: Sequence[FragmentLike], axis: int = -1, *, descending: bool = False
) -> tuple[Tensor, ...]: ...
def sort(
    x: FragmentLike | Sequence[FragmentLike], axis: int = -1, *, descending: bool = False
) -> Tensor | tuple[Tensor, ...]:
    """Sort along `axis`, with NaN as the greatest.

    A tuple is sorted by its first fragment, and equal keys keep their order.
    """
    current_program("tile.sort")
    is_tuple = isinstance(x, (tuple, list))
    given = _together(x if isinstance(x, (tuple, list)) else [x], "tile.sort")  # type: ignore[list-item]
    shape, axis = given[0].shape, given[0]._axis(axis)
    bits = (shape[axis] - 1).bit_length()
    columns = [padded(given[0], axis, 1 << bits, _last_of_all(given[0].dtype, descending))]
    whole = columns[0].shape
    if is_tuple:
        columns.append(broadcast(columns[0].indices(axis), whole))
        columns += [padded(other, axis, 1 << bits) for other in given[1:]]
    if bits:
        binary = (*shape[:axis], *[2] * bits, *shape[axis + 1 :])
        columns = _bitonic([reshaped(c, binary) for c in columns], axis, bits, descending)
    results = [trimmed(reshaped(column, whole), shape) for column in columns]
    return (results[0], *results[2:]) if is_tuple else results[0]


def _bitonic(columns: list[Tensor], axis: int, bits: int, descending: bool) -> list[Tensor]:
    """Keys, and perhaps their places and more, with an axis from `axis` on for each index bit."""
    shape = columns[0].shape

    def index_bit(bit: int) -> Tensor | int:
        return columns[0].indices(axis + bits - 1 - bit) if bit < bits else 0

    def partner(x: Tensor, bit: int) -> Tensor:
        flips = [i == axis + bits - 1 - bit for i in range(len(shape))]
        return extracted(x, [*map(int, flips)], [-1 if flip else 1 for flip in flips], shape)

    def comes_before(a: Number, b: Number) -> Number:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | (a == a) & (b != b) if a.dtype.is_float else a < b

    def swaps(side: Number, order: Number, mine: Number, theirs: Number, *places: Number) -> Number:
        before, after = comes_before(theirs, mine), comes_before(mine, theirs)
        if places:
            before |= ~after & (places[1] < places[0])
            after = ~before
        return where(side == order, before, after)

    for merged in range(1, bits + 1):
        for bit in reversed(range(merged)):
            others = [partner(column, bit) for column in columns]
            compared = [x for pair in zip(columns[:2], others, strict=False) for x in pair]
            swapped = mapped(swaps, index_bit(bit), index_bit(merged), *compared)
            columns = [mapped(where, swapped, *pair) for pair in zip(others, columns, strict=True)]
    return columns


@overload
def all_gather(x: FragmentLike) -> list[Tensor]: ...
@overload
def all_gather(x: Sequence[FragmentLike]) -> list[tuple[Tensor, ...]]: ...
def all_gather(x: FragmentLike | Sequence[FragmentLike]) -> Sequence[Tensor | tuple[Tensor, ...]]:
    """The `x` of each block of the cluster, in order of rank. All of them must make the call.

    `x` is a fragment of f32, i32 or u32, or a tuple of such fragments of one type.
    """
    blocks = current_program("tile.all_gather").scope.cluster_size
    is_tuple = isinstance(x, (tuple, list))
    own = _together(x if is_tuple else [x], "tile.all_gather")  # type: ignore[arg-type, list-item]
    if {each.dtype for each in own} not in ({dtypes.f32}, {dtypes.i32}, {dtypes.u32}):
        raise TraceError(f"tile.all_gather takes one of f32, i32 and u32; convert {x!r}")
    parts = own
    if blocks > 1:
        raws = [each.raw for each in own]
        op = create("all_gather", raws, results=[raw.type for raw in raws] * blocks)
        parts = list(map(Tensor, op.results))
    by_block = [tuple(parts[i : i + len(own)]) for i in range(0, len(parts), len(own))]
    return by_block if is_tuple else parts
