"""Deal work to persistent blocks: in a fixed order, or from a queue; even, batched or ragged."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Self, TypeVar

from nvdsl.compose.board import JobBoard
from nvdsl.compose.division import Divisor
from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.hw.atomics import atomic_add
from nvdsl.hw.collectives import shuffle
from nvdsl.hw.threads import Peers, lane_id
from nvdsl.lang.entry import inline
from nvdsl.lang.flow.comparisons import is_constant
from nvdsl.lang.flow.loops import Range, RisingRange, Stopped
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.functions import cdiv, maximum, minimum
from nvdsl.lang.values.ids import block_id, grid_dim
from nvdsl.lang.values.memory import local, scratch
from nvdsl.lang.values.number import Integer, cast, where

__rewritten__ = True

Work = TypeVar("Work")
Part = TypeVar("Part")
Corner = tuple[Integer, ...]
_MOST_TILES = 2**31 - 1  # as a mask, it shows the compiler that no corner is negative


class JobQueue:
    """One thread draws a block's jobs from a counter, and posts each for its `followers`.

    Or a whole warp draws, with none. The counter's 0 stands for the job `first`.
    """

    def __init__(
        self, counter: Array, followers: int, first: Integer | None = None, by_warp: bool = False
    ) -> None:
        self._counter, self._first, self._by_warp = counter, first, by_warp
        self._board = JobBoard(1, followers, slots=1) if followers else None
        self._job = local((), dtypes.i32)
        self._job[()] = block_id.x

    def draw(self, leads: bool) -> Integer:
        """Move to the block's next job."""
        job: Integer
        if self._board is not None and not leads:
            (job,) = self._board.read()
        else:
            draws = not self._by_warp or lane_id() == 0
            job = atomic_add(self._counter, 0, 1) if draws else 0
            job = shuffle(job, 0) if self._by_warp else job
            job += grid_dim.x if self._first is None else self._first
            if self._board is not None:
                self._board.post([job])
        self._job[()] = job
        return job

    def advance(self, leads: bool) -> Integer:
        """`draw`, and return how much further on that job is."""
        last = self._job[()]
        return self.draw(leads) - last


class Scheduler(Generic[Work]):
    """`for job in scheduler` gives a block its share of `jobs`, in rising order.

    Make it in the host function, and launch with its `grid`, of at most `blocks`, and its
    `cluster_size`. The blocks of a cluster get the same jobs. Clusters take jobs in turn or, if
    `dynamic`, whenever they are ready for one: see `open`, which a tile kernel does not need.

    Given a `counter` that an earlier kernel has cleared, blocks draw even their first jobs from it.
    Every lower job has then begun, however few blocks fit the GPU, so a job may wait for those.
    """

    def __init__(
        self: Scheduler[Integer],
        jobs: Integer,
        blocks: int,
        *,
        cluster_size: int = 1,
        dynamic: bool = False,
        counter: Array | None = None,
    ) -> None:
        self._draws_first = counter is not None
        dynamic = dynamic or self._draws_first
        if min(blocks, cluster_size) < 1 or (dynamic and cluster_size > 1):
            raise TraceError(
                f"a scheduler has {blocks} blocks in clusters of {cluster_size}; "
                "both must be at least 1, and a dynamic one takes no clusters"
            )
        self.jobs, self.cluster_size, self.dynamic = jobs, cluster_size, dynamic
        self.clusters = max(blocks // cluster_size, 1)  # that run at once
        self.grid = minimum(jobs, self.clusters) * cluster_size
        if dynamic and counter is None:
            counter = scratch((1,), dtypes.i32, zeroed=True)
        self._counter = counter
        self._queue: JobQueue | None = None
        self._leads = False
        self._share: tuple[Integer, int] = (0, 1)

    def work(self, job: Integer) -> Work:
        """What the loop gives for a job's number. A subclass may override it."""
        return job  # type: ignore[return-value]

    def open(self, followers: int, by_warp: bool = False) -> tuple[Self, Self]:
        """At a kernel's top level: a scheduler for one thread, and one for `followers` others.

        If it is dynamic, the first draws the jobs, and exactly that many must loop over the second.
        With `by_warp`, a whole warp loops over the first, and there are no followers.
        """
        if by_warp and followers:
            raise TraceError(f"a warp that draws jobs takes no followers, not {followers}")
        leader, follower = copy.copy(self), copy.copy(self)
        if self._counter is not None:
            first = 0 if self._draws_first else None
            leader._queue = follower._queue = JobQueue(self._counter, followers, first, by_warp)
        leader._leads = True
        return leader, follower

    def __getitem__(self, share: slice) -> Self:
        """`jobs[i::n]` is every n-th of this block's jobs, for consumers that take turns."""
        if not isinstance(share, slice) or share.stop is not None or self._counter is not None:
            raise TraceError(f"a static scheduler takes a slice such as [i::2], not {share!r}")
        part = copy.copy(self)
        part._share = (0 if share.start is None else share.start, share.step or 1)
        return part

    def _range(self) -> Range:
        first, step = self._share
        clusters = grid_dim.x // self.cluster_size
        start = block_id.x // self.cluster_size + first * clusters
        return RisingRange(start, self.jobs, clusters * step, unroll=1)

    def count(self) -> Integer:
        """How many jobs this block has, if they are static and not ragged."""
        return self._range().count()

    def _advance(self) -> Integer:
        """How far this block's next job lies from its last."""
        if self._counter is None:
            return self._range().step
        if self._queue is not None:
            return self._queue.advance(self._leads)
        if self._draws_first or (draw := current_kernel("a scheduler").draw_job) is None:
            raise TraceError("loop over what a dynamic scheduler's `open` returns")
        return draw(self._counter)

    def visit(
        self,
        job: Integer,
        part: Scheduler[Part],
        body: Callable[[Part], object],
        stopped: Stopped = None,
    ) -> Integer:
        """Give `body` this block's work of `part`, from its `job` on.

        The result is the block's first job in a part that follows, so that they are dealt as one.
        """
        while job < part.jobs and not (stopped and stopped()):
            body(part.work(job))
            job += self._advance()
        return job - part.jobs

    def _loop(self, body: Callable[[Work], object], stopped: Stopped) -> None:
        if self._counter is None:
            self._range().trace_loop(lambda job: body(self.work(job)), stopped)
        elif self._queue is not None and self._draws_first:
            job = self._queue.draw(self._leads)
            while job < self.jobs and not (stopped and stopped()):
                body(self.work(job))
                job = self._queue.draw(self._leads)
        else:
            self.visit(block_id.x, self, body, stopped)

    def trace_loop(self, body: Callable[[Work], object], stopped: Stopped = None) -> None:
        inline(self._loop, body, stopped)

    def __iter__(self) -> Iterator[Work]:
        return iter(self._range())  # type: ignore[arg-type]  # which explains that this is no Python loop


class TileScheduler(Scheduler[Corner]):
    """A `Scheduler` of a matrix of `shape`: `for m, n in tiles` gives this block's corners.

    Leading axes of `shape` are a batch, whose indices come before `m`. A cluster takes `cluster`
    tiles, some of which may lie past the edge. They go down bands of `band` rows, to and fro, so
    that neighbours meet in L2.

    `ends` cuts a matrix's rows into ragged groups, and is read on the device. An end below an
    earlier one counts as that one, and one past the matrix as its edge. The loop then gives
    `group, start, end, m, n`, where `m` counts from the group's `start`.
    """

    def __init__(
        self,
        shape: Sequence[Integer],
        tile: Sequence[int],
        blocks: int,
        *,
        cluster: Sequence[int] = (1, 1),
        band: Integer = 8,
        ends: Array | None = None,
        dynamic: bool = False,
    ) -> None:
        self.shape, self.ends = tuple(shape), ends
        self.tile, self.cluster, self.band = tuple(tile), tuple(cluster), band
        if not len(shape if ends is not None else shape[-2:]) == len(tile) == len(cluster) == 2:
            raise TraceError(f"{self.shape}, {self.tile} and {self.cluster} must have two extents")
        if min(*tile, *cluster, band if is_constant(band) else 1) < 1:
            raise TraceError("a scheduler's tile, cluster and band must be at least 1")
        self.same_columns = Peers(cluster[0])  # these need the same part of B
        self.same_rows = Peers(cluster[1], stride=cluster[0])  # and these, of A
        self._rows, self._columns = (cdiv(shape[i], tile[i] * cluster[i]) for i in (-2, -1))
        if ends is not None:  # each group after the first may start one more row
            self._rows += maximum(ends.shape[0] - 1, 0)
        self._bands, self._band_jobs = self._rows // band, Divisor.of(band * self._columns)
        self._heights = Divisor.of(band), Divisor.of(self._rows % band)
        inner = (self._rows * self._columns, *shape[-3:0:-1]) if len(shape) > 2 else ()
        self._batch = [Divisor.of(extent) for extent in inner]
        jobs = math.prod(shape[:-2], start=self._rows * self._columns)
        super().__init__(jobs, blocks, cluster_size=cluster[0] * cluster[1], dynamic=dynamic)  # type: ignore[misc]

    def part(self, rows: Integer, columns: Integer) -> TileScheduler:
        """The same tiles over another matrix, for `visit`."""
        return TileScheduler((rows, columns), self.tile, 1, cluster=self.cluster, band=self.band)

    def work(self, job: Integer, rank: Integer | None = None) -> Corner:
        """The batch indices and corner of this block's tile in a job, or of block `rank`'s."""
        batch: list[Integer] = []
        if self._batch:
            matrix, job = self._batch[0].divmod(job)
            for extent in self._batch[1:]:
                matrix, index = extent.divmod(matrix)
                batch = [index, *batch]
            batch = [cast(x, current().integer) for x in (matrix, *batch)]
        band, within = self._band_jobs.divmod(job)
        is_full = band < cast(self._bands, dtypes.u32)
        pairs = zip(*self._heights, strict=True)
        height = Divisor(*(where(is_full, *(cast(x, dtypes.u32) for x in pair)) for pair in pairs))
        column, row = (cast(x, current().integer) for x in height.divmod(within))
        row += cast(band, current().integer) * self.band
        column = where(band % 2 == 1, self._columns - 1 - column, column)
        row, column = row & _MOST_TILES, column & _MOST_TILES
        if rank is None:
            across, down = self.same_rows.index, self.same_columns.index
        else:
            across, down = divmod(rank, self.cluster[0])
        return (
            *batch,
            (row * self.cluster[0] + down) * self.tile[0],
            (column * self.cluster[1] + across) * self.tile[1],
        )

    def visit_groups(self, body: Callable[[Corner], object], stopped: Stopped = None) -> Integer:
        """The loop over ragged groups. It returns the row at which the last one ends."""
        assert self.ends is not None
        start: Integer = 0
        job = self._range().start
        for group in Range(self.ends.shape[0], unroll=1):
            end = cast(minimum(maximum(self.ends[group], start), self.shape[0]), current().integer)
            start, job = end, self._visit_group(job, (group, start, end), body, stopped)
        return start

    def _visit_group(
        self, job: Integer, span: Corner, body: Callable[[Corner], object], stopped: Stopped
    ) -> Integer:
        _, start, end = span
        part = self.part(end - start, self.shape[1])
        return self.visit(job, part, lambda corner: body((*span, *corner)), stopped)

    def _loop(self, body: Callable[[Corner], object], stopped: Stopped) -> None:
        if self.ends is None:
            super()._loop(body, stopped)
        else:
            self.visit_groups(body, stopped)
