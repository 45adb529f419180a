"""Deal tiles of keys to persistent blocks, in the order in which they add to dQ."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.backward.batches import KEYS, DenseBatch
from nvdsl.kernels.flash.backward.problem import Problem
from nvdsl.kernels.flash.backward.tiling import RUN, Tiling
from nvdsl.kernels.flash.sequences import Sequence, as_i32, unsigned_divmod

_SLOTS = 2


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


class Board:
    """One thread posts the block's jobs in shared memory, and `readers` threads each read all."""

    def __init__(self, problem: Problem, readers: int) -> None:
        is_dense = isinstance(problem.batch, DenseBatch)
        self._common = problem.batch.locate(KEYS, 0).sequence if is_dense else None
        self._posts = nv.shared((_SLOTS, 3 * RUN), nv.i32, name="the block's jobs")
        self._posted, self._read = (nv.Mbarriers(_SLOTS, name=x) for x in ("posted", "read"))
        if nv.thread_rank() == 0:
            for slot in range(_SLOTS):
                self._posted[slot].init(1)
                self._read[slot].init(readers)
        self._count = nv.local((), nv.i32)
        self._count[()] = 0

    def _advance(self) -> tuple[nv.Integer, nv.Integer]:
        count = self._count[()]
        self._count[()] = count + 1
        return divmod(count, _SLOTS)

    def post(self, job: Job, by_warp: bool) -> None:
        phase, slot = self._advance()
        if not by_warp or nv.elect("warp"):
            self._read[slot].try_wait(phase + 1)
            for i, word in enumerate((*job[:-1], *job.sequence)):
                self._posts[slot, i] = word
            self._posted[slot].arrive()

    def read(self) -> Job:
        phase, slot = self._advance()
        self._posted[slot].try_wait(phase)
        words = self._posts[slot].load().registers()
        self._read[slot].arrive()
        if self._common:
            return Job(*words[:6], 0, self._common)
        return Job(*words[:7], Sequence(*words[7:]))

    def each(self, take: Callable[[Job], None]) -> None:
        job = self.read()
        while job.steps >= 0:
            take(job)
            job = self.read()


class Schedule:
    """A job waits only for jobs of lower numbers, and blocks draw every number from one counter.

    So whatever it waits for is running, however few blocks the GPU has room for. The jobs of
    several units alternate, so that each starts a few steps after the one that it follows, and
    those units' queries stay in L2. Under a causal mask that order is also longest first.
    """

    def __init__(self, problem: Problem, tiling: Tiling, group: nv.Integer, blocks: int) -> None:
        self._problem, self._tiling, self.group = problem, tiling, group
        self._units = unsigned_divmod(problem.out.shape[1], group)[0]  # of a matrix
        units, slots = as_i32(problem.out.shape[0]) * self._units, problem.batch.slots[KEYS]
        self._count = units * slots
        self.grid = nv.minimum(self._count, blocks)
        tiles = nv.cdiv(as_i32(problem.k.shape[2]), tiling.keys)
        length = nv.cdiv(tiles, problem.batch.sequences)
        self._together = nv.minimum(nv.cdiv(tiling.spread, length), units)
        self._extra = units % self._together  # which join the first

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
        first = unsigned_divmod(number, slots)[0] - self._extra
        if first < together:
            first, together = 0, together + self._extra
        else:
            first = first - unsigned_divmod(first, together)[1] + self._extra
        slot, unit = unsigned_divmod(number - first * slots, together)
        matrix, unit = unsigned_divmod(first + unit, self._units)
        sequence, tile, first_slot, is_padding = batch.locate(KEYS, slot)
        top = tile * width
        end = self._end_tile(sequence, top + width)
        tiles = nv.maximum(end - self._first_tile(sequence, top), 0)
        steps = nv.where(is_padding | (top >= sequence.keys), 0, tiles * self.group)
        shared = nv.where(tile == 0, 0, self._end_tile(sequence, top))
        return Job(matrix, unit, tile, end - 1, steps, shared, first_slot, sequence)

    def deal(
        self, tickets: nv.Array, board: Board, take: Callable[[Job], None], by_warp: bool
    ) -> None:
        """One thread or warp posts each job, and calls `take` with it before it draws the next."""

        def draw() -> nv.Integer:
            if not by_warp:
                return nv.atomic_add(tickets, 0, 1)
            return nv.shuffle(nv.atomic_add(tickets, 0, 1) if nv.lane_id() == 0 else 0, 0)

        number = draw()
        while number < self._count:
            job = self._job(number)
            board.post(job, by_warp)
            take(job)
            number = draw()
        board.post(Job(0, 0, 0, 0, -1, 0, 0, Sequence(0, 0, 0, 0, 0)), by_warp)

    def following(
        self, job: Job, head: nv.Integer, tile: nv.Integer
    ) -> tuple[nv.Integer, nv.Integer]:
        """The next step's head and tile. Heads change fastest, so every job keeps the same pace."""
        wraps = head + 1 == (job.unit + 1) * self.group
        return nv.where(wraps, head + 1 - self.group, head + 1), nv.where(wraps, tile - 1, tile)

    def walk(self, job: Job, visit: Callable[[nv.Integer, nv.Integer], None]) -> None:
        """Call `visit` with the head and the tile of each step."""
        head, tile = job.unit * self.group, job.last
        for _ in nv.range(job.steps, unroll=1):
            visit(head, tile)
            head, tile = self.following(job, head, tile)

    def head_of(self, array: nv.Array, job: Job) -> nv.Integer:
        """The head of the keys, or of the values, that a job holds."""
        return unsigned_divmod(job.unit, unsigned_divmod(self._units, array.shape[1])[0])[0]
