"""Deal tiles of queries to persistent blocks, and tell a block's roles of each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.sequences import (
    Dense,
    Packed,
    Sequence,
    Sequences,
    as_i32,
    unsigned_divmod,
)
from nvdsl.kernels.flash.softmax import ROWS
from nvdsl.kernels.flash.tilings import ForwardTiling

_TAIL_WAVES = 2  # of tiles that go longest first


class Work(NamedTuple):
    """A tile of queries, from `head` and `top` on. It takes `steps` of keys, from `start` down."""

    batch: nv.Integer
    head: nv.Integer
    top: nv.Integer
    start: nv.Integer
    steps: nv.Integer
    sequence: Sequence


class WorkList:
    """A block's work, on a board. Work of no steps ends it."""

    def __init__(self, sequences: Sequences, readers: int) -> None:
        self._common = sequences.at(0) if isinstance(sequences, Dense) else None
        self._board = nv.JobBoard(5 if self._common else 10, readers)

    def post(self, work: Work) -> None:
        self._board.post(work[:5] if self._common else (*work[:5], *work.sequence))

    def close(self) -> None:
        self.post(Work(0, 0, 0, 0, 0, Sequence(0, 0, 0, 0, 0)))

    def read(self) -> Work:
        batch, head, top, start, steps, *rest = self._board.read()
        return Work(batch, head, top, start, steps, self._common or Sequence(*rest))


class ForwardSchedule:
    """Jobs go head by head, so that the blocks share a few heads' keys and values in L2.

    Where tiles differ in length, those of the last few heads go longest first, so that the blocks
    finish together. Under a plain causal mask each earlier job is a late tile and an early one,
    so all are equally long. With a window or ragged lengths, blocks draw jobs from a queue.
    """

    def __init__(
        self, problem: Problem, tiling: ForwardTiling, alignment: int, blocks: int
    ) -> None:
        self._sequences, self._scoring = problem.sequences, problem.scoring
        self._rows, self._width, self._alignment = tiling.queries, tiling.keys, alignment
        self._together = tiling.heads
        self._heads = as_i32(problem.out.shape[1]) // tiling.heads
        rule, self._tail = problem.scoring.rule, _TAIL_WAVES * blocks
        dynamic = rule.left is not None or not isinstance(self._sequences, Dense)
        self._is_even = rule.left is None and rule.right is None
        self._is_paired = not (dynamic or self._is_even)
        self._tiles = nv.cdiv(as_i32(problem.out.shape[2]), self._rows)
        self._lift: nv.Integer = 0
        if tiling.is_lifted:
            spare = self._tiles * self._rows - as_i32(problem.out.shape[2])
            self._lift = spare // ROWS * ROWS
        if isinstance(self._sequences, Packed):  # each sequence after the first may add a tile
            jobs = (self._tiles + self._sequences.count - 1) * self._heads
        else:
            self._matrices = self._sequences.count * self._heads
            jobs = self._count = self._jobs(self._matrices, self._tiles)[2]
        self.grid = nv.minimum(jobs, blocks)
        if self._is_paired:
            jobs = nv.cdiv(jobs, self.grid) * self.grid
        self._scheduler = nv.Scheduler(jobs, blocks, dynamic=dynamic)

    def _jobs(self, matrices: nv.Integer, tiles: nv.Integer) -> tuple[nv.Integer, ...]:
        """How many of the last matrices go together, the jobs of each other one, and all jobs."""
        together = 0 if self._is_even else nv.minimum(nv.cdiv(self._tail, tiles), matrices)
        each = nv.cdiv(tiles, 2) if self._is_paired else tiles
        return together, each, (matrices - together) * each + together * tiles

    def _find(
        self, job: nv.Integer, matrices: nv.Integer, tiles: nv.Integer
    ) -> tuple[nv.Integer, nv.Integer, nv.Integer]:
        """A job's matrix, its tile, and its second tile or a negative number."""
        together, each, _ = self._jobs(matrices, tiles)
        matrix, rank = unsigned_divmod(job, each)
        # Of an odd number of tiles, the last is as long as a pair, and goes alone.
        second = rank - tiles % 2 if self._is_paired else -1
        if not self._is_even and matrix >= matrices - together:
            rank, matrix = unsigned_divmod(job - (matrices - together) * each, together)
            matrix, second = matrix + matrices - together, -1
        return matrix, tiles - 1 - rank, second

    def _work(
        self, batch: nv.Integer, head: nv.Integer, tile: nv.Integer, sequence: Sequence
    ) -> Work:
        """Queries that see no key still take one step, in which all is hidden."""
        top = tile * self._rows - self._lift
        low, high = self._scoring.key_range(sequence, top, top + self._rows)
        low = low // self._alignment * self._alignment
        steps = nv.maximum(nv.cdiv(high - low, self._width), 1)
        start = low + (steps - 1) * self._width
        return Work(batch, head * self._together, top, start, steps, sequence)

    def open(self) -> nv.Scheduler:
        """At the kernel's top level."""
        return self._scheduler.open(followers=0)[0]

    def deal(self, jobs: nv.Scheduler, take: Callable[[Work], None]) -> None:
        """One thread calls `take` with each of the block's tiles."""
        if isinstance(self._sequences, Packed):
            self._deal_packed(self._sequences, jobs, take)
            return
        for number in jobs:
            job = as_i32(number)
            if self._is_paired:  # to and fro, which evens out jobs that get shorter
                lap, place = unsigned_divmod(job, self.grid)
                job = nv.where(lap % 2 == 0, job, job + self.grid - 1 - 2 * place)
            matrix, tile, second = self._find(job, self._matrices, self._tiles)
            batch, head = unsigned_divmod(matrix, self._heads)
            tile = nv.where(job < self._count, tile, -1)
            while tile >= 0:
                take(self._work(batch, head, tile, self._sequences.at(batch)))
                tile, second = second, -1

    def _deal_packed(
        self, sequences: Packed, jobs: nv.Scheduler, take: Callable[[Work], None]
    ) -> None:
        heads = self._heads
        batch: nv.Integer = -1
        first = end = nv.const(0, nv.i32)  # a sequence's jobs are those from `first` up to `end`
        sequence = sequences.before_first()
        for number in jobs:
            while number >= end and batch + 1 < sequences.count:
                batch, first, sequence = batch + 1, end, sequences.following(batch + 1, sequence)
                end += nv.cdiv(sequence.queries, self._rows) * heads
            if number >= end:
                break
            tiles = nv.cdiv(sequence.queries, self._rows)
            head, tile, _ = self._find(as_i32(number) - first, heads, tiles)
            take(self._work(batch, head, tile, sequence))
