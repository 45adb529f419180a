"""The hardware's numbered barriers within a block, and the barrier of a cluster."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nvdsl.core.errors import KernelError, SourceLine
from nvdsl.sim.machine.strand import PAUSE, RETRY, Strand
from nvdsl.sim.memory.clocks import Kind
from nvdsl.sim.reports import lines_text, threads_text
from nvdsl.sim.values import Array

if TYPE_CHECKING:
    from nvdsl.sim.machine.block import Block, Cluster


class Barrier:
    """`bar.sync` and `bar.arrive` on one id. A count of None means every thread that still runs."""

    def __init__(self, block: Block, number: int) -> None:
        self.block = block
        self.number = number
        self.count: int | None = None
        self.waiting: list[Strand] = []
        self._reset()

    def _reset(self) -> None:
        self.arrived = 0
        self.lines: list[SourceLine | None] = []
        self.clock = self.block.cluster.clocks.blank()

    def arrive(
        self, strand: Strand, count: int | None, line: SourceLine | None, *, wait: bool
    ) -> int | None:
        size = self.block.size
        if self.arrived and (count or size) != (self.count or size):
            raise KernelError(
                f"barrier {self.number} is given a count of {count or size} threads here, while "
                f"threads from {lines_text(self.lines, line)} are in it with a count of "
                f"{self.count or size}; give the two uses different ids",
                line,
            )
        self.count = count
        self.arrived += strand.size
        self.lines.append(line)
        strand.cluster.clocks.release(strand, self.clock)
        if wait:
            strand.wait(self.waiting, lambda: self._explain(line))
        self.complete_if_full()
        return PAUSE if wait else None

    @property
    def expected(self) -> int:
        # The hardware leaves exited warps out of a barrier for the whole block.
        return self.block.live if self.count is None else self.count

    def complete_if_full(self) -> None:
        if self.arrived and self.arrived >= self.expected:
            cluster = self.block.cluster
            for strand in self.waiting:
                cluster.clocks.acquire(strand, self.clock)
            cluster.wake_all(self.waiting)
            self._reset()

    def _explain(self, line: SourceLine | None) -> str:
        name = "the block's barrier" if self.count is None else f"named barrier {self.number}"
        text = (
            f"at {name}\nit expects {self.expected} threads, "
            f"{self.arrived} came from {lines_text(self.lines, line)}"
        )
        if self.count is None:
            absent = self.block.running.copy()
            for strand in self.waiting:
                absent[strand.columns] = False
            text += f"; missing: {threads_text(absent.nonzero()[0])}"
        return text


class ClusterBarrier:
    """`barrier.cluster.arrive` and `barrier.cluster.wait`."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.completed = 0
        self.waiting: list[Strand] = []
        shape = len(cluster.blocks), cluster.run.threads
        self._arrivals = np.zeros(shape, np.int64)  # of each thread, as are the next two
        self._waits = np.zeros(shape, np.int64)
        self._arrived_at = np.zeros(shape, np.int64)
        self._clock: Array | None = None
        self._released: Array | None = None

    def arrive(self, strand: Strand, line: SourceLine | None, *, relaxed: bool) -> None:
        clocks, place = self.cluster.clocks, (strand.block.rank, strand.columns)
        if (self._arrivals[place] != self._waits[place]).any():
            raise KernelError("a thread arrives at the cluster's barrier twice with no wait", line)
        if self._clock is None:
            self._clock = clocks.blank()
        if relaxed:  # it publishes only the mbarriers that a fence.mbarrier_init has covered
            for mbarrier in strand.block.mbarriers.values():
                if mbarrier.init_fenced:
                    self._clock[mbarrier.actor] = mbarrier.initialised_at
        else:
            clocks.release(strand, self._clock)
            clocks.release(strand, clocks.published)
        self._arrivals[place] += 1
        self._arrived_at[place] = clocks.time.tick()
        self.complete_if_full()

    def _absent(self, block: Block) -> Array:
        return block.running & (self._arrivals[block.rank] <= self.completed)  # type: ignore[no-any-return]

    def complete_if_full(self) -> None:
        blocks = self.cluster.blocks
        if self._clock is None or any(self._absent(block).any() for block in blocks):
            return
        self.completed += 1
        self._released, self._clock = self._clock, None
        self.cluster.wake_all(self.waiting)

    def wait(self, strand: Strand) -> int | None:
        place = strand.block.rank, strand.columns
        if self._released is None or self._waits[place].max() >= self.completed:
            strand.wait(self.waiting, self._explain)
            return RETRY
        self._waits[place] += 1
        self.cluster.clocks.acquire(strand, self._released)
        self._forget_visits(strand.block)
        return None

    def waited_for_by(self, strand: Strand) -> bool:
        return bool(self._waits[strand.block.rank, strand.columns].all())

    def _forget_visits(self, block: Block) -> None:
        """Even a relaxed arrival shows that a thread's earlier remote accesses were issued."""
        for actor, (stamp, _) in list(block.visits.items()):
            rank, kind, thread = self.cluster.clocks.actors.identify(actor)
            if kind is Kind.THREAD and self._arrivals[rank, thread] == self.completed:
                if stamp <= self._arrived_at[rank, thread]:
                    del block.visits[actor]

    def _explain(self) -> str:
        missing = [
            f"{threads_text(absent)} of block {block.id}"
            for block in self.cluster.blocks
            if len(absent := self._absent(block).nonzero()[0])
        ]
        return "at the cluster's barrier\nmissing: " + "; ".join(missing)
