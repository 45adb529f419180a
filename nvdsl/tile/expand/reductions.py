"""Reductions and scans, one digit of the axis at a time: in a thread, a warp, or shared memory."""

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
_MANY_VALUES = 32  # in a thread's result, from which on registers run short


class _Step(NamedTuple):
    """One digit of the axis, and the layout before and after it is folded."""

    digit: Mode
    among: Literal["values", "lanes", "warps"]
    below: int  # its weight in the number of a value, or of a thread
    before: Layout
    after: Layout


def _steps(op: ir.Operation) -> Iterator[_Step]:
    """Shortest first, unless the order is free: then a thread's own values come first."""
    axis, layout = get(op, "axis"), type_of(op.operands[0]).layout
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
            step = _Step(
                digit, "values", below, layout, replace(layout, values=modes[:at] + modes[at + 1 :])
            )
        else:
            after = replace(
                layout, threads=(*modes[:at], Mode(digit.extent, None), *modes[at + 1 :])
            )
            is_lane = digit.extent == 2 and WARP_SIZE % (2 * below) == 0
            step = _Step(digit, "lanes" if is_lane else "warps", below, layout, after)
        yield step
        layout = step.after


def _holders(layout: Layout) -> int:
    """How many threads hold different elements."""
    return math.prod(d.extent for d in layout.threads if d.axis is not None)


def _part_bytes(layout: Layout, item_bytes: int) -> int:
    size = len(layout.positions) * _holders(layout) * item_bytes
    return size + -size % VECTOR_BYTES


def scratch_bytes(op: ir.Operation) -> int:
    sizes = [type_of(x).dtype.itemsize for x in op.operands]
    exchanges = [step.before for step in _steps(op) if step.among == "warps"]
    return max((sum(_part_bytes(x, size) for size in sizes) for x in exchanges), default=0)


def _select(condition: Number, a: Values, b: Values) -> Values:
    return [where(condition, x, y) for x, y in zip(a, b, strict=True)]


def _computed_here(values: Values) -> Values:
    """Or LLVM sinks the arithmetic to its uses, and holds every operand in a register till then."""
    return [Number(pin(x), x.dtype) if x.dtype is dtypes.f32 else x for x in values]


def _concatenated(parts: Sequence[Number]) -> list[ir.Value]:
    return [x for part in parts for x in elements(part)]


class Fold:
    def __init__(self, op: ir.Operation, scratch: Callable[[], Scratch]) -> None:
        self.op, self.axis, self._scratch = op, get(op, "axis"), scratch
        self.kind, self.steps = type_of(op.operands[0]), list(_steps(op))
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

    def _own_digit(self, step: _Step) -> Number:
        return thread_rank() // step.below % step.digit.extent

    def _lanes(self, step: _Step) -> np.ndarray:
        """For each of the digit's members, its values."""
        lanes = np.arange(len(step.before.positions)).reshape(-1, step.digit.extent, step.below)
        return lanes.transpose(1, 0, 2).reshape(step.digit.extent, -1)

    def _partner(self, step: _Step, values: Values) -> Values:
        def shuffled(x: Number) -> Number:
            scalars = (Number(raw, x.dtype) for raw in elements(x))
            moved = [shuffle_words(scalar, "bfly", constant(step.below)) for scalar in scalars]
            return Number(from_elements(moved), x.dtype)

        return [
            from_bits(shuffled(as_bits(x)), x.dtype) if x.dtype.bits < 32 else shuffled(x)
            for x in values
        ]

    def _members(self, step: _Step, values: Values) -> list[Values]:
        """What lies at each place along the digit, in order."""
        if step.among == "values":
            return [
                [Number(pick(x, own), x.dtype) for x in values]
                for own in self._lanes(step).tolist()
            ]
        if step.among == "lanes":
            theirs, is_first = self._partner(step, values), self._own_digit(step) == 0
            return [_select(is_first, values, theirs), _select(is_first, theirs, values)]
        every = range(len(step.before.positions))
        if not get(self.op, "indexes"):
            return self._exchange(step, values)(every)
        found = carry_twins(
            values, lambda own: [*itertools.chain(*self._exchange(step, own)(every))]
        )
        return [found[at : at + len(values)] for at in range(0, len(found), len(values))]

    def _exchange(self, step: _Step, values: Values) -> Callable[[range], list[Values]]:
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

    @property
    def _is_padded(self) -> bool:
        return self.kind.layout.shape[self.axis] > self.kind.shape[self.axis]

    def reduce(self, values: Values) -> Values:
        for step in self.steps:
            has_many = step.among != "values" and len(step.after.positions) >= _MANY_VALUES
            if step.among == "warps" and has_many and not get(self.op, "indexes"):
                values = self._folded_in_runs(step, values)
                continue
            if step.among == "lanes" and get(self.op, "commutes") and not self._is_padded:
                values = self._combine(values, self._partner(step, values))
            else:
                values = self._folded(step, self._members(step, values))
            if has_many:
                values = _computed_here(values)
        return values

    def _folded(self, step: _Step, members: list[Values], run: range | None = None) -> Values:
        values, *others = members
        for i, other in enumerate(others, 1):
            joined = self._combine(values, other)
            if self._is_padded:  # which lies at the end, so a member is either real or all padding
                end = self.kind.shape[self.axis] - i * step.digit.stride
                joined = _select(self._lie_before(end, step.after, run), joined, values)
            values = joined
        return values

    def _folded_in_runs(self, step: _Step, values: Values) -> Values:
        """All members at once would take several times the result's registers."""
        read, count = self._exchange(step, values), len(step.after.positions)
        width = math.gcd(count, VECTOR_BYTES // min(x.dtype.itemsize for x in values))
        runs = [range(first, first + width) for first in range(0, count, width)]
        folded = [_computed_here(self._folded(step, read(run), run)) for run in runs]
        return [
            Number(from_elements(_concatenated(parts)), parts[0].dtype)
            for parts in zip(*folded, strict=True)
        ]

    def scan(self, values: Values) -> Values:
        step, *rest = self.steps
        if step.among == "values":  # their running results replace them, which halves the registers
            running = list(itertools.accumulate(self._members(step, values), self._combine))
            if rest:
                running = self._after(self._exclusive(rest, running[-1]), step, running)
            return self._interleaved(step, running)
        before = self._exclusive(self.steps, values)
        is_first = self._lie_before(1, self.kind.layout)
        return _select(is_first, values, self._combine(before, values))

    def _exclusive(self, steps: Sequence[_Step], values: Values) -> Values:
        """All that lies before each value, combined. For the first, that is anything."""
        step, *rest = steps
        if step.among != "values":
            return self._exclusive_among_threads(steps, values)
        running = list(itertools.accumulate(self._members(step, values), self._combine))
        if not rest:
            return self._interleaved(step, [running[0], *running[:-1]])
        outer = self._exclusive(rest, running[-1])
        return self._interleaved(step, [outer, *self._after(outer, step, running[:-1])])

    def _exclusive_among_threads(self, steps: Sequence[_Step], total: Values) -> Values:
        """From the inside out, so that only a total and what lies before it are held."""
        own_steps = list(itertools.takewhile(lambda step: step.among != "values", steps))
        before, has_before = total, cast(False, dtypes.bool_)
        for step in own_steps:
            own, (total, *others) = self._own_digit(step), self._members(step, total)
            earlier = total
            for i, other in enumerate(others, 1):
                earlier = _select(own >= i, total, earlier)
                total = self._combine(total, other)
            joined = _select(has_before, self._combine(earlier, before), earlier)
            before, has_before = (
                _computed_here(_select(own > 0, joined, before)),
                has_before | (own > 0),
            )
        if not (rest := steps[len(own_steps) :]):
            return before
        outer = self._exclusive(rest, total)
        return _select(has_before, self._after(outer, own_steps[-1], [before])[0], outer)

    def _after(self, outer: Values, step: _Step, members: list[Values]) -> list[Values]:
        """Each of a digit's members, combined with what lies before the digit, if anything does."""
        is_first = self._lie_before(1, step.after)
        return [_select(is_first, x, self._combine(outer, x)) for x in members]

    def _interleaved(self, step: _Step, members: list[Values]) -> Values:
        """The inverse of `_members`, for a digit of a thread's own values."""
        order = np.argsort(self._lanes(step).ravel()).tolist()

        def interleaved(parts: Sequence[Number]) -> Number:
            scalars = _concatenated(parts)
            return Number(from_elements([scalars[i] for i in order]), parts[0].dtype)

        return [interleaved(parts) for parts in zip(*members, strict=True)]
