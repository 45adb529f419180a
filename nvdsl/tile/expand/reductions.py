"""Reductions, one digit of the axis at a time."""

from __future__ import annotations

import math

from nvdsl.core.layouts import Layout
from nvdsl.tile.dialect import get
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
from nvdsl.tile.layouts import VECTOR_BYTES

_MANY_VALUES = 32  # in a thread's result, from which on registers run short


class Reduction(Fold):
    _end: int  # of the axis, from the start of the present piece

    @property
    def _is_padded(self) -> bool:
        return self.kind.layout.shape[self.axis] > self.kind.shape[self.axis]

    def emit(self, values: Values) -> Values:
        total = None
        for layout, lanes, start in pieces_of(self.op):
            self._end = self.kind.shape[self.axis] - start
            own = self._of_piece(layout, picked(values, lanes))
            total = own if total is None else computed_here(self._combine(total, own))
        assert total is not None
        return total

    def _of_piece(self, layout: Layout, values: Values) -> Values:
        for step in steps_of(self.op, layout):
            has_many = step.among != "values" and len(step.after.positions) >= _MANY_VALUES
            if step.among == "warps" and has_many and not get(self.op, "indexes"):
                values = self._folded_in_runs(step, values)
                continue
            if step.among == "lanes" and get(self.op, "commutes") and not self._is_padded:
                values = self._combine(values, self._partner(step, values))
            else:
                values = self._folded(step, self._members(step, values))
            if has_many:
                values = computed_here(values)
        return values

    def _folded(self, step: Step, members: list[Values], run: range | None = None) -> Values:
        values, *others = members
        for i, other in enumerate(others, 1):
            joined = self._combine(values, other)
            if self._is_padded:  # which lies at the end, so a member is either real or all padding
                end = self._end - i * step.digit.stride
                joined = select(self._lie_before(end, step.after, run), joined, values)
            values = joined
        return values

    def _folded_in_runs(self, step: Step, values: Values) -> Values:
        """All members at once would take several times the result's registers."""
        read, count = self._exchange(step, values), len(step.after.positions)
        width = math.gcd(count, VECTOR_BYTES // min(x.dtype.itemsize for x in values))
        runs = [range(first, first + width) for first in range(0, count, width)]
        folded = [computed_here(self._folded(step, read(run), run)) for run in runs]
        return gathered(folded, range(count))
