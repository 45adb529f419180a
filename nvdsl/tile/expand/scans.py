"""Scans, in pieces that follow each other, so that few spare registers are needed at once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from nvdsl.core import dtypes
from nvdsl.core.layouts import Layout
from nvdsl.lang.values.number import cast
from nvdsl.tile.expand.folds import (
    Fold,
    Step,
    Values,
    computed_here,
    gathered,
    picked,
    pieces_of,
    select,
    steps_of,
)


class _Prefix(NamedTuple):
    before: Values  # all that lies before each value, combined; for the very first, anything
    total: Values


class Scan(Fold):
    _carry: Values | None  # the total of the pieces that this one continues

    def emit(self, values: Values) -> Values:
        pieces, results, total = pieces_of(self.op), [], None
        for layout, lanes, start in pieces:
            self._carry = total if start else None
            own = picked(values, lanes)
            result, total = self._inclusive(list(steps_of(self.op, layout)), own)
            results.append(computed_here(result))
        return gathered(results, [lane for piece in pieces for lane in piece.lanes])

    def _inclusive(self, steps: Sequence[Step], values: Values) -> tuple[Values, Values]:
        """The scan, and the total."""
        step, *rest = steps
        if step.among != "values":
            before, total = self._exclusive(steps, values)
            return self._after(before, step.before, [values])[0], total
        running = self._running(step, values)  # these replace them, which halves the registers
        before, total = self._exclusive(rest, running[-1])
        return self._interleaved(step, self._after(before, step.after, running)), total

    def _exclusive(self, steps: Sequence[Step], values: Values) -> _Prefix:
        if not steps:
            total = self._combine(self._carry, values) if self._carry else values
            return _Prefix(self._carry or values, total)
        step, *rest = steps
        if step.among != "values":
            return self._among_threads(steps, values)
        running = self._running(step, values)
        outer, total = self._exclusive(rest, running[-1])
        later = self._after(outer, step.after, running[:-1])
        return _Prefix(self._interleaved(step, [outer, *later]), total)

    def _among_threads(self, steps: Sequence[Step], total: Values) -> _Prefix:
        """From the inside out, so that only a total and what lies before it are held."""
        own_steps = list(itertools.takewhile(lambda step: step.among != "values", steps))
        before, has_before = total, cast(False, dtypes.bool_)
        for step in own_steps:
            own, (total, *others) = self._own_digit(step), self._members(step, total)
            earlier = total
            for i, other in enumerate(others, 1):
                earlier = select(own >= i, total, earlier)
                total = self._combine(total, other)
            joined = select(has_before, self._combine(earlier, before), earlier)
            before = computed_here(select(own > 0, joined, before))
            has_before |= own > 0
        outer, total = self._exclusive(steps[len(own_steps) :], total)
        (joined,) = self._after(outer, own_steps[-1].after, [before])
        return _Prefix(select(has_before, joined, outer), total)

    def _running(self, step: Step, values: Values) -> list[Values]:
        return list(itertools.accumulate(self._members(step, values), self._combine))

    def _after(self, outer: Values, layout: Layout, members: list[Values]) -> list[Values]:
        """Each of a digit's members, combined with what lies before the digit, if anything does."""
        is_first = self._lie_before(0 if self._carry else 1, layout)
        return [select(is_first, x, self._combine(outer, x)) for x in members]

    def _interleaved(self, step: Step, members: list[Values]) -> Values:
        """The inverse of `_members`, for a digit of a thread's own values."""
        return gathered(members, self._lanes(step).ravel().tolist())
