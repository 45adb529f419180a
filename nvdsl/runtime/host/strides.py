"""Arithmetic on shapes and strides, which count elements."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

Ints = tuple[int, ...]

# The margin lets a thread index run past an array's end without wrapping round.
NARROW_INDEX_LIMIT = 2**31 - 2**24


def contiguous(shape: Sequence[int]) -> Ints:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


def is_contiguous(shape: Ints, strides: Ints) -> bool:
    """Whether the elements lie in C order with no gap. An axis of one element has any stride."""
    axes = zip(shape, strides, contiguous(shape), strict=True)
    return 0 in shape or all(extent == 1 or given == packed for extent, given, packed in axes)


def reach(shape: Ints, strides: Ints) -> tuple[int, int]:
    """The half-open range of offsets, from the first element, in which all elements lie."""
    if 0 in shape:
        return 0, 0
    low, high = 0, 1
    for axis, stride in enumerate(strides):
        if stride < 0:
            low += (shape[axis] - 1) * stride
        else:
            high += (shape[axis] - 1) * stride
    return low, high


def needs_wide_index(shape: Ints, strides: Ints) -> bool:
    low, high = reach(shape, strides)
    return max(high - low, math.prod(shape), *shape, *strides) > NARROW_INDEX_LIMIT


def agreed(*rows: Sequence[int | None]) -> tuple[int | None, ...]:
    """The numbers that all rows have, with None for those on which they differ."""
    return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*rows, strict=True))


def runs(shape: Ints, *layouts: Ints) -> Iterator[tuple[int, list[int]]]:
    """Pieces that are contiguous in every layout: the length of each, and its offset in each."""
    if 0 in shape:
        return
    length, rank = 1, len(shape)
    while rank and (shape[rank - 1] == 1 or {each[rank - 1] for each in layouts} == {length}):
        rank -= 1
        length *= shape[rank]
    for position in itertools.product(*map(range, shape[:rank])):
        yield length, [sum(map(operator.mul, position, each)) for each in layouts]
