"""The hardware's numbered barriers within a block, and the barrier of a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nvdsl.core.errors import KernelError, RaceError, SourceLine
from nvdsl.core.hopper import WARP_SIZE, Dim3
from nvdsl.sim.machine.waiting import PAUSE, RETRY, Waiter, wake_all
from nvdsl.sim.memory.actors import Ordering, Scope
from nvdsl.sim.memory.clocks import Team
from nvdsl.sim.memory.model import Arrivals, MemoryModel
from nvdsl.sim.values import NDArray
from nvdsl.sim.wording import entry, lines_text, report, threads_text

_IN_BLOCK = Ordering(Scope.BLOCK, acquires=True, releases=True)
_IN_CLUSTER = Ordering(Scope.CLUSTER, acquires=True, releases=True)


class _Arrival(NamedTuple):
    thread: int  # one of those that came together, in the cluster
    time: int
    line: SourceLine | None


class Barrier:
    """`bar.sync` and `bar.arrive` on one id. A warp counts as 32 threads, however many remain.

    A count of None means every warp that has a thread in `running`.
    """

    def __init__(self, model: MemoryModel, rank: int, running: NDArray, number: int) -> None:
        self._model, self._rank, self._running, self._number = model, rank, running, number
        self._warp_starts = np.arange(0, len(running), WARP_SIZE)
        self._count: int | None = None
        self._waiting: list[Waiter] = []
        self._came: list[_Arrival] = []
        self._waited: set[Team] = set()  # at the last use
        self._reset()

    def _reset(self) -> None:
        self.arrived = 0
        self._came_before, self._came = self._came, []
        self._lines: list[SourceLine | None] = []
        self._arrivals = self._model.arrivals(self._rank)

    def arrive(
        self, waiter: Waiter, count: int | None, line: SourceLine | None, *, wait: bool
    ) -> int | None:
        whole = len(self._warp_starts) * WARP_SIZE
        if self.arrived and (count or whole) != (self._count or whole):
            raise KernelError(
                f"barrier {self._number} is given a count of {count or whole} threads here, while "
                f"threads from {lines_text(self._lines, line)} are in it with a count of "
                f"{self._count or whole}; give the two uses different ids",
                line,
            )
        self._count = count
        if count is not None:
            self._came.append(_Arrival(int(waiter.team.threads[0]), self._model.time.now, line))
        self.arrived += len(waiter.team.warps) * WARP_SIZE
        self._lines.append(line)
        self._model.release(waiter.team, self._arrivals, _IN_BLOCK)
        if wait:
            waiter.wait(self._waiting, lambda: self._explain(line))
        self.complete_if_full()
        return PAUSE if wait else None

    def early_arrival(self, waiter: Waiter, line: SourceLine | None) -> RaceError | None:
        """Warps that do not follow the barrier's last use may take the place of others in it."""
        team = waiter.team
        for other in () if team in self._waited else self._came_before:
            follow = self._model.comes_after(team, other.thread, other.time)
            if len(np.unique(waiter.threads[follow] >> 5)) < len(team.warps):
                entries = [
                    entry("other warps have filled it", other.line),
                    entry(f"{waiter.who()} came after them, but may come first", line),
                ]
                remedy = (
                    "It may then open without a warp that it is meant to wait for. Give "
                    "nv.NamedBarrier() the number of all threads that come to it, use a barrier "
                    "for each group, or put nv.sync_block() between the two uses."
                )
                title = f"race on named barrier {self._number}"
                return report(RaceError, title, entries, remedy, line)
        return None

    @property
    def _expected(self) -> int:
        if self._count is not None:
            return self._count
        live_warps = np.logical_or.reduceat(self._running, self._warp_starts)
        return int(np.count_nonzero(live_warps)) * WARP_SIZE

    def complete_if_full(self) -> None:
        if not self.arrived or self.arrived < self._expected:
            return
        teams = [waiter.team for waiter in self._waiting]
        self._waited = set(teams)
        if teams:
            team = teams[0]
            if len(teams) > 1:
                team = self._model.team(np.sort(np.concatenate([each.threads for each in teams])))
            self._model.synchronise(team, self._arrivals)
        wake_all(self._waiting)
        self._reset()

    def _explain(self, line: SourceLine | None) -> str:
        name = "the block's barrier" if self._count is None else f"named barrier {self._number}"
        text = (
            f"at {name}\nit expects {self._expected} threads, "
            f"{self.arrived} came from {lines_text(self._lines, line)}"
        )
        if self._count is None:
            absent = self._running.copy()
            for waiter in self._waiting:
                absent[waiter.threads] = False
            text += f"; missing: {threads_text(absent.nonzero()[0])}"
        return text


class ClusterBarrier:
    """`barrier.cluster.arrive` and `barrier.cluster.wait`. `running` is `[blocks, threads]`."""

    def __init__(self, model: MemoryModel, running: NDArray, block_ids: Sequence[Dim3]) -> None:
        self._model, self._running, self._block_ids = model, running, block_ids
        self._completed = 0
        self._waiting: list[Waiter] = []
        self._arrival_counts = np.zeros(running.size, np.int64)  # of each thread, as is the next
        self._wait_counts = np.zeros(running.size, np.int64)
        self._open: Arrivals | None = None
        self._closed: Arrivals | None = None

    def arrive(self, waiter: Waiter, line: SourceLine | None, *, relaxed: bool) -> Arrivals:
        place = waiter.team.columns
        if (self._arrival_counts[place] != self._wait_counts[place]).any():
            raise KernelError("a thread arrives at the cluster's barrier twice with no wait", line)
        arrivals = self._open = self._open or self._model.arrivals(None)
        ordering = Ordering(Scope.CLUSTER) if relaxed else _IN_CLUSTER
        self._model.release(waiter.team, arrivals, ordering)
        self._arrival_counts[place] += 1
        self.complete_if_full()
        return arrivals

    def _absent(self) -> NDArray:
        is_behind = self._arrival_counts <= self._completed
        return self._running & is_behind.reshape(self._running.shape)

    def complete_if_full(self) -> None:
        if self._open is not None and not self._absent().any():
            self._completed += 1
            self._closed, self._open = self._open, None
            wake_all(self._waiting)

    def wait(self, waiter: Waiter) -> int | None:
        place = waiter.team.columns
        if self._closed is None or self._wait_counts[place].max() >= self._completed:
            waiter.wait(self._waiting, self._explain)
            return RETRY
        self._wait_counts[place] += 1
        self._model.acquire(waiter.team, self._closed, _IN_CLUSTER)
        return None

    def _explain(self) -> str:
        missing = [
            f"{threads_text(absent.nonzero()[0])} of block {block_id}"
            for block_id, absent in zip(self._block_ids, self._absent(), strict=True)
            if absent.any()
        ]
        return "at the cluster's barrier\nmissing: " + "; ".join(missing)
