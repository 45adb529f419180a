"""What reductions and scans share: an axis's digits, in a thread, a warp, or shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.hopper import WARP_SIZE
from nvdsl.core.layouts import Layout, Mode
from nvdsl.emit import nvvm
from nvdsl.emit.ops import constant, elements, emit, from_elements, pick, value, vector_of
from nvdsl.emit.wgmma import pin
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.reductions import shuffle_words
from nvdsl.lang.values.ids import holds_original, thread_rank
from nvdsl.lang.values.number import Integer, Number, cast, where
from nvdsl.tile import layouts
from nvdsl.tile.builders import resized
from nvdsl.tile.dialect import get
from nvdsl.tile.expand.accesses import Held
from nvdsl.tile.expand.moves import Scratch, as_bits, from_bits
from nvdsl.tile.functions import apply_body
from nvdsl.tile.layouts import VECTOR_BYTES
from nvdsl.tile.program import type_of
from nvdsl.tile.wide_indices import carry_twins

Values: TypeAlias = list[Number]  # a vector for each tensor of the tuple
_MOST_EXCHANGED = 8  # words of a thread in one piece; each needs about four registers
_MOST_READ = 32  # words from all warps together, which ptxas likes to load at once


class Step(NamedTuple):
    """One digit of the axis, and the layout before and after it is folded."""

    digit: Mode
    among: Literal["values", "lanes", "warps"]
    below: int  # its weight in the number of a value, or of a thread
    before: Layout
    after: Layout


def steps_of(op: ir.Operation, layout: Layout) -> Iterator[Step]:
    """Shortest first, unless the order is free: then a thread's own values come first."""
    axis = get(op, "axis")
    threads: list[Mode] = []
    for digit in layouts.split(layout.threads):
        below, last = math.prod(d.extent for d in threads), threads[-1:]
        if last and below >= WARP_SIZE * last[0].extent and last[0].axis == digit.axis == axis:
            if last[0].extent * last[0].stride == digit.stride:  # one exchange serves both
                digit = last[0]._replace(extent=threads.pop().extent * digit.extent)
        threads.append(digit)
    layout = Layout(layout.shape, tuple(threads), layouts.split(layout.values))
    own = sorted((d for d in layout.values if d.axis == axis), key=lambda d: d.stride)
    digits = own + [d for d in layout.threads if d.axis == axis]
    if op.name == "tile.scan" or not get(op, "commutes"):
        digits.sort(key=lambda d: d.stride)
    for digit in digits:
        modes = layout.values if digit in own else layout.threads
        at = modes.index(digit)
        below = math.prod(d.extent for d in modes[:at])
        if digit in own:
            step = Step(
                digit, "values", below, layout, replace(layout, values=modes[:at] + modes[at + 1 :])
            )
        else:
            after = replace(
                layout, threads=(*modes[:at], Mode(digit.extent, None), *modes[at + 1 :])
            )
            is_lane = digit.extent == 2 and WARP_SIZE % (2 * below) == 0
            step = Step(digit, "lanes" if is_lane else "warps", below, layout, after)
        yield step
        layout = step.after


class Piece(NamedTuple):
    """Some of each thread's values. Pieces are folded one after another, to spare registers."""

    layout: Layout
    lanes: list[int]  # which values it has
    start: int  # along the axis; unless that is 0, it continues the piece before


def pieces_of(op: ir.Operation) -> list[Piece]:
    layout = type_of(op.operands[0]).layout
    whole = Piece(layout, list(range(len(layout.positions))), 0)
    if op.name == "tile.reduce" and get(op, "commutes"):  # it exchanges only what it has folded
        return [whole]
    words = sum(-(-type_of(x).dtype.bits // 32) for x in op.operands)
    warps = math.prod(x.digit.extent for x in steps_of(op, layout) if x.among == "warps")
    return list(_cut(op, whole, max(min(_MOST_EXCHANGED, _MOST_READ // warps) // words, 1)))


def _cut(op: ir.Operation, piece: Piece, most: int) -> Iterator[Piece]:
    """A scan first into lines, which are independent. Then along the axis's outermost digit."""
    axis, layout, modes = get(op, "axis"), piece.layout, piece.layout.values
    exchanged = len(piece.lanes) // layouts.run_along(layout, axis)
    reach = max((d.stride for d in layout.threads if d.axis == axis), default=0)
    cuttable = [
        i
        for i, mode in enumerate(modes)
        if mode.extent > 1
        and (mode.stride > reach if mode.axis == axis else op.name == "tile.scan")
    ]
    if exchanged <= most or not reach or not cuttable:
        yield piece
        return
    at = max(cuttable, key=lambda i: (modes[i].axis != axis, modes[i].stride))
    mode, lanes = modes[at], np.reshape(piece.lanes, [m.extent for m in modes], order="F")
    length = max(mode.extent * most // exchanged, 1)
    for first in range(0, mode.extent, length):
        taken = range(first, min(first + length, mode.extent))
        own = (*modes[:at], mode._replace(extent=len(taken)), *modes[at + 1 :])
        part = replace(layout, values=own), lanes.take(taken, at).ravel("F").tolist()
        yield from _cut(op, Piece(*part, first * mode.stride * (mode.axis == axis)), most)


def _holders(layout: Layout) -> int:
    """How many threads hold different elements."""
    return math.prod(d.extent for d in layout.threads if d.axis is not None)


def _part_bytes(layout: Layout, item_bytes: int) -> int:
    size = len(layout.positions) * _holders(layout) * item_bytes
    return size + -size % VECTOR_BYTES


def scratch_bytes(op: ir.Operation) -> int:
    sizes = [type_of(x).dtype.itemsize for x in op.operands]
    steps = (step for piece in pieces_of(op) for step in steps_of(op, piece.layout))
    exchanges = [step.before for step in steps if step.among == "warps"]
    return max((sum(_part_bytes(x, size) for size in sizes) for x in exchanges), default=0)


def select(condition: Number, a: Values, b: Values) -> Values:
    return [where(condition, x, y) for x, y in zip(a, b, strict=True)]


def computed_here(values: Values) -> Values:
    """Or LLVM sinks the arithmetic to its uses, and holds every operand in a register till then."""
    return [Number(pin(x), x.dtype) if x.dtype is dtypes.f32 else x for x in values]


def picked(values: Values, lanes: Sequence[int]) -> Values:
    return [Number(pick(x, lanes), x.dtype) for x in values]


def gathered(parts: Sequence[Values], lanes: Sequence[int]) -> Values:
    """One vector of `parts`, whose values belong at `lanes`."""
    order = np.argsort(lanes).tolist()

    def joined(vectors: Sequence[Number]) -> Number:
        scalars = [x for vector in vectors for x in elements(vector)]
        return Number(from_elements([scalars[i] for i in order]), vectors[0].dtype)

    return [joined(vectors) for vectors in zip(*parts, strict=True)]


class Fold:
    def __init__(self, op: ir.Operation, scratch: Callable[[], Scratch]) -> None:
        self.op, self.axis, self._scratch = op, get(op, "axis"), scratch
        self.kind = type_of(op.operands[0])
        self._has_exchanged = False

    def _combine(self, a: Values, b: Values) -> Values:
        raws = apply_body(self.op, [*a, *b], a[0].length or 1)
        return [Number(raw, x.dtype) for raw, x in zip(raws, a, strict=True)]

    def _lie_before(self, end: int, layout: Layout, run: range | None = None) -> Number:
        """For each of this thread's values, or a run of them. Most answers are constants."""
        held = Held.of(layout, resized(layout.shape, self.axis, end))
        steps = [layout.positions[i][self.axis] for i in run or range(len(layout.positions))]
        answers = [cast(held.is_in_tile(self.axis, step), dtypes.bool_) for step in steps]
        return Number(from_elements(answers), dtypes.bool_)

    def _own_digit(self, step: Step) -> Number:
        return thread_rank() // step.below % step.digit.extent

    def _lanes(self, step: Step) -> np.ndarray:
        """For each of the digit's members, its values."""
        lanes = np.arange(len(step.before.positions)).reshape(-1, step.digit.extent, step.below)
        return lanes.transpose(1, 0, 2).reshape(step.digit.extent, -1)

    def _partner(self, step: Step, values: Values) -> Values:
        def shuffled(x: Number) -> Number:
            scalars = (Number(raw, x.dtype) for raw in elements(x))
            moved = [shuffle_words(scalar, "bfly", constant(step.below)) for scalar in scalars]
            return Number(from_elements(moved), x.dtype)

        return [
            from_bits(shuffled(as_bits(x)), x.dtype) if x.dtype.bits < 32 else shuffled(x)
            for x in values
        ]

    def _members(self, step: Step, values: Values) -> list[Values]:
        """What lies at each place along the digit, in order."""
        if step.among == "values":
            return [picked(values, own) for own in self._lanes(step).tolist()]
        if step.among == "lanes":
            theirs, is_first = self._partner(step, values), self._own_digit(step) == 0
            return [select(is_first, values, theirs), select(is_first, theirs, values)]
        every = range(len(step.before.positions))
        if not get(self.op, "indexes"):
            return self._exchange(step, values)(every)
        found = carry_twins(
            values, lambda own: [*itertools.chain(*self._exchange(step, own)(every))]
        )
        return [found[at : at + len(values)] for at in range(0, len(found), len(values))]

    def _exchange(self, step: Step, values: Values) -> Callable[[range], list[Values]]:
        """Put the values in shared memory. The result reads a run of them, for each member."""
        scratch, layout, holders = self._scratch(), step.before, _holders(step.before)
        count, below, weight, distance = len(layout.positions), 1, 1, 1
        slot: Integer = 0  # of the digit's first member
        for digit in layout.threads:
            if below == step.below:
                distance = weight
            elif digit.axis is not None:
                slot += thread_rank() // below % digit.extent * weight
            below *= digit.extent
            weight *= 1 if digit.axis is None else digit.extent
        sizes = [x.dtype.itemsize for x in values]
        starts = [0, *itertools.accumulate(_part_bytes(layout, size) for size in sizes)]

        def places(
            i: int, holder: Integer, member: int = 0, run: range = range(count)
        ) -> Iterator[tuple[range, ir.Value, str]]:
            width = math.gcd(count, VECTOR_BYTES // sizes[i])
            nbytes = width * sizes[i]
            address = scratch.address + holder * nbytes
            for lane in run[::width]:
                offset = starts[i] + (lane // width * holders + member * distance) * nbytes
                yield (
                    range(lane, lane + width),
                    nvvm.shared_pointer(address, offset),
                    f"{nbytes} : i64",
                )

        def store() -> None:
            for i, bits in enumerate(map(as_bits, values)):
                for lanes, pointer, alignment in places(i, slot + self._own_digit(step) * distance):
                    emit("llvm.store", pick(bits, lanes), pointer, alignment=alignment)

        def load(i: int, member: int, run: range) -> Number:
            bits, scalars = dtypes.SIGNED[8 * sizes[i]], []
            for lanes, pointer, alignment in places(i, slot, member, run):
                kind = vector_of(len(lanes), bits.mlir)
                scalars += elements(value("llvm.load", kind, pointer, alignment=alignment))
            return from_bits(Number(from_elements(scalars), bits), values[i].dtype)

        if self._has_exchanged:
            scratch.sync()
        self._has_exchanged = True
        choose(holds_original(layout), store, nothing)
        scratch.sync()
        return lambda run: [
            [load(i, member, run) for i in range(len(values))]
            for member in range(step.digit.extent)
        ]
