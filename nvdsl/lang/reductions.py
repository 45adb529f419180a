"""Folds along an axis of a fragment: within each thread, and then by shuffles between lanes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import WARP_SIZE
from nvdsl.core.layouts import Layout, Mode
from nvdsl.emit import nvvm
from nvdsl.emit.ops import constant, elements, from_elements, pick
from nvdsl.lang.flow.calls import callee
from nvdsl.lang.values.functions import maximum, minimum, summand
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.number import Number, record, where

Combine: TypeAlias = Callable[[Number, Number], Number]

# These may take their operands in any order, which needs fewer shuffles.
COMMUTATIVE = (
    operator.add,
    operator.mul,
    operator.and_,
    operator.or_,
    operator.xor,
    maximum,
    minimum,
)


def shuffle_words(x: Number, kind: str, lane: Number) -> Number:
    """`shfl.sync` of a scalar of any type, 32 bits at a time."""
    shuffled = _shuffled(x, kind, lane)
    return record(shuffled, lambda x, lane: _shuffled(x, kind, lane), x, fixed=[lane])


def _shuffled(x: Number, kind: str, lane: ir.Value) -> Number:
    dtype = x.dtype
    if dtype in (dtypes.f32, dtypes.i32, dtypes.u32):
        return Number(nvvm.shuffle(kind, x, lane), dtype)
    if dtype.bits == 64:
        bits = x.astype(dtypes.u64) if dtype.is_integer else x.view(dtypes.u64)
        low, high = (_shuffled(w.astype(dtypes.u32), kind, lane) for w in (bits, bits >> 32))
        bits = low.astype(dtypes.u64) | high.astype(dtypes.u64) << 32
        return bits.astype(dtype) if dtype.is_integer else bits.view(dtype)
    wide = dtypes.f32 if dtype.is_float else dtypes.i32
    return _shuffled(x.astype(wide), kind, lane).astype(dtype)


def _of_partner(values: Number, distance: int) -> Number:
    """The vector that the lane `lane_id() ^ distance` holds."""
    own = [Number(raw, values.dtype) for raw in elements(values)]
    theirs = [shuffle_words(x, "bfly", constant(distance)) for x in own]
    return Number(from_elements(theirs), values.dtype)


def _lane_distances(layout: Layout, axis: int) -> Iterator[tuple[int, int]]:
    """Each bit of a lane's number that moves along `axis`, and how far it moves."""
    below = 1
    for extent, along, stride in layout.threads:
        if along == axis and extent > 1:
            if below * extent > WARP_SIZE or (below * extent).bit_count() > 1:
                raise TraceError(
                    f"axis {axis} of a fragment of {layout.shape} is spread over several warps, "
                    "which shuffles cannot join; reduce it through shared memory"
                )
            yield from ((below << bit, stride << bit) for bit in range(extent.bit_length() - 1))
        below *= extent


def fold(layout: Layout, values: Number, combine: Combine, axis: int) -> Number:
    """This thread's values of the result, whose layout is `layout.reduced(axis)`."""
    if combine not in COMMUTATIVE:
        return _fold_in_order(layout, values, callee(combine), axis)
    values = summand(values) if combine is operator.add else values
    groups: dict[tuple[int, ...], list[int]] = {at: [] for at in layout.reduced(axis).positions}
    for lane, position in enumerate(layout.positions):
        groups[(*position[:axis], 0, *position[axis + 1 :])].append(lane)
    # Each step folds the second half of every group into the first, in one vector op.
    width, rows = len(next(iter(groups.values()))), len(groups)
    lanes = [group[i] for i in range(width) for group in groups.values()]
    folded, odd = Number(pick(values, lanes), values.dtype), []

    def part(start: int, stop: int) -> Number:
        return Number(pick(folded, range(start * rows, stop * rows)), folded.dtype)

    while width > 1:
        if width % 2:
            odd.append(part(width - 1, width))
        width //= 2
        folded = combine(part(0, width), part(width, 2 * width))
    for rest in odd:
        folded = combine(folded, rest)
    for distance, _ in _lane_distances(layout, axis):
        folded = combine(folded, _of_partner(folded, distance))
    return folded


def _fold_in_order(layout: Layout, folded: Number, combine: Combine, axis: int) -> Number:
    """Join neighbouring runs of `axis`, shortest first, with the earlier one on the left."""
    own = [(mode.stride, mode) for mode in layout.values if mode.axis == axis]
    others = [(stride, distance) for distance, stride in _lane_distances(layout, axis)]
    steps: list[tuple[int, Mode | int]] = [*own, *others]
    for _, step in sorted(steps, key=operator.itemgetter(0)):
        if isinstance(step, Mode):
            at = layout.values.index(step)
            inner = math.prod(mode.extent for mode in layout.values[:at])
            lanes = np.arange(len(layout.positions)).reshape(-1, step.extent, inner)
            runs = [pick(folded, lanes[:, i].ravel().tolist()) for i in range(step.extent)]
            folded = functools.reduce(combine, [Number(run, folded.dtype) for run in runs])
            layout = replace(layout, values=layout.values[:at] + layout.values[at + 1 :])
        else:
            theirs, is_first = _of_partner(folded, step), thread_rank() & step == 0
            folded = combine(where(is_first, folded, theirs), where(is_first, theirs, folded))
    return folded
