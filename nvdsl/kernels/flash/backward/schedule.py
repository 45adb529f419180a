"""Deal tiles of keys to persistent blocks, in the order in which they add to dQ."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.backward.batches import KEYS, QUERIES, DenseBatch
from nvdsl.kernels.flash.backward.problem import BackwardProblem
from nvdsl.kernels.flash.backward.tiling import BackwardTiling
from nvdsl.kernels.flash.sequences import Sequence, as_i32, unsigned_divmod


class Deal(NamedTuple):
    """A job serves one of a matrix's `units` equal runs of heads. So many alternate `together`.

    With a `stagger`, each job of a unit starts so many sixteenths of a tile further round.
    """

    units: nv.Integer
    together: nv.Integer
    stagger: nv.Integer | None = None


class Detour(NamedTuple):
    """A staggered job begins with its tiles of queries from `first` up to `end`, downwards too.

    These add to sums of their own. The job before has those below `shared` in its detour.
    """

    first: nv.Integer
    end: nv.Integer
    shared: nv.Integer


class Job(NamedTuple):
    """A tile of keys, and the tiles of queries that see it: `steps` in all, from `last` downwards.

    `unit` numbers the run of heads that it serves. The tile of keys before it has the tiles of
    queries below `shared` too.
    """

    matrix: nv.Integer
    unit: nv.Integer
    key_tile: nv.Integer
    last: nv.Integer
    steps: nv.Integer
    shared: nv.Integer
    first_slot: nv.Integer
    sequence: Sequence
    detour: Detour | None


class Jobs:
    """A block's jobs, on a board. One of fewer than no steps ends them."""

    def __init__(self, problem: BackwardProblem, readers: int, is_staggered: bool) -> None:
        is_dense = isinstance(problem.batch, DenseBatch)
        self._common = problem.batch.locate(KEYS, 0).sequence if is_dense else None
        self._is_staggered = is_staggered  # only if dense, and with no left window
        self._board = nv.JobBoard(9 if is_staggered else 6 if is_dense else 12, readers)

    def post(self, job: Job) -> None:
        rest = (job.detour or ()) if self._common else (job.first_slot, *job.sequence)
        self._board.post((*job[:6], *rest))

    def close(self) -> None:
        detour = Detour(0, 0, 0) if self._is_staggered else None
        self.post(Job(0, 0, 0, 0, -1, 0, 0, Sequence(0, 0, 0, 0, 0), detour))

    def _read(self) -> Job:
        matrix, unit, key_tile, last, steps, shared, *rest = self._board.read()
        first_slot, sequence = (0, self._common) if self._common else (rest[0], Sequence(*rest[1:]))
        detour = Detour(*rest) if self._is_staggered else None
        return Job(matrix, unit, key_tile, last, steps, shared, first_slot, sequence, detour)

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

    With few units, many jobs of each start at once, and would queue up behind each other. A detour
    gives each its distance from the one before, with no wait.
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
        self._units, self._together = map(as_i32, deal[:2])
        self._stagger = None if deal.stagger is None else as_i32(deal.stagger)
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
        shared = nv.where(tile == 0, 0, self._end_tile(sequence, top))
        detour = None
        if self._stagger is not None:
            own, before = (self._detour_end(sequence, tile - i, self._stagger) for i in (0, 1))
            detour = Detour(end - tiles, own, nv.where(tile == 0, 0, before))
        return Job(matrix, unit, tile, end - 1, steps, shared, first_slot, sequence, detour)

    def _detour_end(self, sequence: Sequence, tile: nv.Integer, stagger: nv.Integer) -> nv.Integer:
        """It never falls from one tile of keys to the next, so each sum has a run of jobs."""
        top, width = tile * self._tiling.keys, self._tiling.keys
        wanted = self._first_tile(sequence, top) + tile * stagger // 16
        return nv.minimum(wanted, self._end_tile(sequence, top + width))

    def deal(
        self, numbers: nv.Scheduler, jobs: Jobs, take: Callable[[Job], None], by_warp: bool
    ) -> None:
        """One thread or warp posts each job, and calls `take` with it before it draws the next."""
        for number in numbers:
            job = self._job(as_i32(number))
            if not by_warp or nv.elect("warp"):
                jobs.post(job)
            take(job)
        if not by_warp or nv.elect("warp"):
            jobs.close()

    def first_step(self, job: Job) -> tuple[nv.Integer, nv.Integer]:
        """Its head and its tile of queries."""
        tile = job.last if job.detour is None else self._below(job, job.detour.end)
        return job.unit * self.group, tile

    def _below(self, job: Job, tile: nv.Integer) -> nv.Integer:
        if job.detour is None:
            return tile - 1
        # With no window this is `job.last`, but takes no register.
        last = self._problem.batch.slots[QUERIES] - 1
        return nv.where(tile == job.detour.first, last, tile - 1)

    def next_step(
        self, job: Job, head: nv.Integer, tile: nv.Integer
    ) -> tuple[nv.Integer, nv.Integer]:
        """Heads change fastest, so every job keeps the same pace."""
        wraps = head + 1 == (job.unit + 1) * self.group
        head = nv.where(wraps, head + 1 - self.group, head + 1)
        return head, nv.where(wraps, self._below(job, tile), tile)

    def walk(self, job: Job, visit: Callable[[nv.Integer, nv.Integer], None]) -> None:
        """Call `visit` with the head and the tile of each step."""
        head, tile = self.first_step(job)
        for _ in nv.range(job.steps, unroll=1):
            visit(head, tile)
            head, tile = self.next_step(job, head, tile)
