"""Share the keys of a batch out evenly among teams of blocks, whatever the lengths are."""

from __future__ import annotations

from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.sequences import Dense, Paged, Sequence, unsigned_divmod

_WARP = 32


class KeyRange(NamedTuple):
    """A sequence's queries see the keys from `low` up to `high`, in `steps` from `start` on."""

    sequence: Sequence
    low: nv.Integer
    high: nv.Integer
    start: nv.Integer
    steps: nv.Integer


class Shares:
    """The steps of all sequences, of `keys` for each queue, form a line that teams cut up."""

    def __init__(self, problem: Problem, queues: int, keys: int) -> None:
        assert isinstance(problem.sequences, Dense | Paged)
        self._sequences, self._scoring = problem.sequences, problem.scoring
        self._keys, self._width = keys, queues * keys

    def span(self, batch: nv.Integer) -> KeyRange:
        """It has at least one step, so that some team writes the sequence's result."""
        sequence = self._sequences.at(batch)
        low, high = self._scoring.key_range(sequence, 0, sequence.queries)
        start = low // self._keys * self._keys
        return KeyRange(
            sequence, low, high, start, nv.maximum(nv.cdiv(high - start, self._width), 1)
        )

    def most_steps(self) -> nv.Integer:
        """A bound on a sequence's steps, for the host, which does not know the lengths of pages."""
        sequences, left = self._sequences, self._scoring.rule.left
        if not isinstance(sequences, Paged):
            return self.span(0).steps
        keys = sequences.capacity
        if left is not None:
            keys = nv.minimum(keys, left + sequences.queries + self._keys)
        return nv.cdiv(keys, self._width)

    @staticmethod
    def _cut(total: nv.Integer, team: nv.Integer, teams: nv.Integer) -> tuple[nv.Integer, ...]:
        """A team's first step on the line, and how many it has. Only the last teams have none."""
        teams = nv.minimum(teams, total)
        each, rest = unsigned_divmod(total, teams)
        first, end = (n * each + unsigned_divmod(n * rest, teams)[0] for n in (team, team + 1))
        return first, nv.where(team < teams, end - first, 0)

    def of(self, team: nv.Integer, teams: nv.Integer) -> tuple[nv.Integer, ...]:
        """A team's first sequence, its first step there, and its number of steps in all.

        Whole warps call it.
        """
        count, lane = self._sequences.count, nv.lane_id()
        if isinstance(self._sequences, Dense):
            each = self.span(0).steps
            first, steps = self._cut(count * each, team, teams)
            return *unsigned_divmod(first, each), steps

        def steps_of(batch: nv.Integer) -> nv.Integer:
            return nv.where(batch < count, self.span(nv.minimum(batch, count - 1)).steps, 0)

        total: nv.Integer = 0
        for base in nv.range(0, count, _WARP):
            total += steps_of(base + lane)
        first, steps = self._cut(nv.warp_reduce(total), team, teams)

        # The sequences that end by `first` are passed over, a warp's worth at a time.
        batch = passed = reached = nv.const(0, nv.i32)
        for base in nv.range(0, count, _WARP, unroll=1):
            own = end = steps_of(base + lane)
            for distance in (1, 2, 4, 8, 16):
                end += nv.where(lane >= distance, nv.shuffle_up(end, distance), 0)
            is_passed = reached + end <= first
            batch += nv.ballot(is_passed).bit_count().astype(nv.i32)
            passed += nv.where(is_passed, own, 0)
            reached += nv.shuffle(end, _WARP - 1)
        return batch, first - nv.warp_reduce(passed), steps
