"""Deal tiles of keys to persistent blocks, in the order in which they add to dQ."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.backward.batches import KEYS, DenseBatch
from nvdsl.kernels.flash.backward.problem import BackwardProblem
from nvdsl.kernels.flash.backward.tiling import BackwardTiling
from nvdsl.kernels.flash.sequences import Sequence, as_i32, unsigned_divmod


class Deal(NamedTuple):
    """A job serves one of a matrix's `units` equal runs of heads. So many alternate `together`.

    A unit's jobs add to dQ in so many independent `chains`.
    """

    units: nv.Integer
    together: nv.Integer
    chains: nv.Integer


class Job(NamedTuple):
    """A tile of keys, and the tiles of queries that see it: `steps` in all, from `last` downwards.

    `unit` numbers the run of heads that it serves. The one before it in its chain has the tiles
    of queries below `shared` too.
    """

    matrix: nv.Integer
    unit: nv.Integer
    key_tile: nv.Integer
    last: nv.Integer
    steps: nv.Integer
    shared: nv.Integer
    first_slot: nv.Integer
    sequence: Sequence


class Jobs:
    """A block's jobs, on a board. One of fewer than no steps ends them."""

    def __init__(self, problem: BackwardProblem, readers: int) -> None:
        is_dense = isinstance(problem.batch, DenseBatch)
        self._common = problem.batch.locate(KEYS, 0).sequence if is_dense else None
        self._board = nv.JobBoard(6 if is_dense else 12, readers)

    def post(self, job: Job) -> None:
        self._board.post(job[:6] if self._common else (*job[:-1], *job.sequence))

    def _read(self) -> Job:
        matrix, unit, key_tile, last, steps, shared, *rest = self._board.read()
        first_slot, sequence = (0, self._common) if self._common else (rest[0], Sequence(*rest[1:]))
        return Job(matrix, unit, key_tile, last, steps, shared, first_slot, sequence)

    def each(self, take: Callable[[Job], None]) -> None:
        job = self._read()
        while job.steps >= 0:
            take(job)
            job = self._read()


class BackwardSchedule:
    """A job waits only for jobs of lower numbers, and blocks draw every number from one counter.

    So whatever it waits for is running, however few blocks the GPU has room for. The jobs of
    several units alternate, so that each starts a few steps after the one that it follows, and
    those units' queries stay in L2. Under a causal mask that order is also longest first.
    """

    def __init__(
        self,
        problem: BackwardProblem,
        tiling: BackwardTiling,
        deal: Deal,
        blocks: int,
        counter: nv.Array,
    ) -> None:
        self._problem, self._tiling = problem, tiling
        self._units, self._together, self._chains = map(as_i32, deal)
        self.group = unsigned_divmod(problem.out.shape[1], self._units)[0]
        units = as_i32(problem.out.shape[0]) * self._units
        self.scheduler = nv.Scheduler(units * problem.batch.slots[KEYS], blocks, counter=counter)
        # The last units to go together take in the remainder, so that they end evenly.
        self._early = nv.maximum(units // self._together - 1, 0) * self._together
        self._last = units - self._early

    def _end_tile(self, sequence: Sequence, end_key: nv.Integer) -> nv.Integer:
        """The tile after the last whose queries see a key before `end_key`."""
        left, end = self._problem.scoring.rule.left, sequence.queries
        if left is not None:
            end = nv.maximum(nv.minimum(end_key - sequence.shift + left, end), 0)
        return nv.cdiv(end, self._tiling.queries)

    def _first_tile(self, sequence: Sequence, key: nv.Integer) -> nv.Integer:
        right = self._problem.scoring.rule.right
        if right is None:
            return 0
        return nv.maximum(key - sequence.shift - right, 0) // self._tiling.queries

    def _job(self, number: nv.Integer) -> Job:
        batch, together, width = self._problem.batch, self._together, self._tiling.keys
        slots = batch.slots[KEYS]
        first = unsigned_divmod(unsigned_divmod(number, slots)[0], together)[0] * together
        if first >= self._early:
            first, together = self._early, self._last
        slot, unit = unsigned_divmod(number - first * slots, together)
        matrix, unit = unsigned_divmod(first + unit, self._units)
        sequence, tile, first_slot, is_padding = batch.locate(KEYS, slot)
        top = tile * width
        end = self._end_tile(sequence, top + width)
        tiles = nv.maximum(end - self._first_tile(sequence, top), 0)
        steps = nv.where(is_padding | (top >= sequence.keys), 0, tiles * self.group)
        before = tile - self._chains
        shared = nv.where(before < 0, 0, self._end_tile(sequence, (before + 1) * width))
        return Job(matrix, unit, tile, end - 1, steps, shared, first_slot, sequence)

    def deal(
        self, numbers: nv.Scheduler, jobs: Jobs, take: Callable[[Job], None], by_warp: bool
    ) -> None:
        """One thread or warp posts each job, and calls `take` with it before it draws the next."""

        def post(job: Job) -> None:
            if not by_warp or nv.elect("warp"):
                jobs.post(job)

        for number in numbers:
            job = self._job(as_i32(number))
            post(job)
            take(job)
        post(Job(0, 0, 0, 0, -1, 0, 0, Sequence(0, 0, 0, 0, 0)))

    def first_step(self, job: Job) -> tuple[nv.Integer, nv.Integer]:
        """Its head and its tile of queries."""
        return job.unit * self.group, job.last

    def next_step(
        self, job: Job, head: nv.Integer, tile: nv.Integer
    ) -> tuple[nv.Integer, nv.Integer]:
        """Heads change fastest, so every job keeps the same pace."""
        wraps = head + 1 == (job.unit + 1) * self.group
        return nv.where(wraps, head + 1 - self.group, head + 1), nv.where(wraps, tile - 1, tile)

    def walk(self, job: Job, visit: Callable[[nv.Integer, nv.Integer], None]) -> None:
        """Call `visit` with the head and the tile of each step."""
        head, tile = self.first_step(job)
        for _ in nv.range(job.steps, unroll=1):
            visit(head, tile)
            head, tile = self.next_step(job, head, tile)
