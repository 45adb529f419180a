"""Flags and counters: the order that atomics carry from thread to thread."""

from __future__ import annotations

import numpy as np

from nvdsl.sim.memory.actors import (
    Ordering,
)
from nvdsl.sim.memory.clocks import Clocks, ClockSnapshot, Team
from nvdsl.sim.memory.conflicts import Access
from nvdsl.sim.memory.shadow import Shadow
from nvdsl.sim.memory.signals import ClusterSignals, LaunchSignals, Signal, chained, lanes_by_node
from nvdsl.sim.values import NDArray


class Flags:
    def __init__(self, clocks: Clocks, signals: LaunchSignals) -> None:
        self._clocks, self._signals = clocks, signals
        self._receiver = ClusterSignals(signals, clocks)
        self._snapshot: tuple[Team, int, ClockSnapshot] | None = None

    def communicate(
        self,
        access: Access,
        ordering: Ordering,
        shadow: Shadow,
        cells: NDArray,
        older: dict[int, int],
    ) -> NDArray:
        """Pass on what an atomic write releases, and give an atomic read what its value carries.

        The lanes in `older` get only what an earlier value did. Return the node that each found.
        """
        site, team = access.site, access.agent.team
        self._clocks.time.tick()
        publishes = site.writes and (ordering.releases or self._clocks.has_fenced)
        if shadow.signals is None:
            if not publishes:
                return np.zeros_like(cells)
            shadow.signals = np.zeros(len(shadow.writes), np.int64)
        signals, heads = self._signals, shadow.signals.take(cells)
        found = chained(cells, heads, signals.next_node) if publishes else heads
        previous = found
        if not site.reads:
            previous = shadow.signals[cells] = self._own_chains(team, heads)
        if publishes:
            first, cluster = signals.next_node, self._clocks.cluster
            snapshot = self._snapshot_of(team, is_timeless=not ordering.releases)
            signals.add(
                Signal(first, previous, cluster, team.rank, team.threads, site, ordering, snapshot)
            )
            shadow.signals[cells] = first + np.arange(team.size)
        if site.observes and (ordering.acquires or self._clocks.has_fence_planes):
            nodes = found.copy()
            nodes[list(older)] = list(older.values())
            for node, lanes in lanes_by_node(nodes):
                self._receive(self._clocks.subteam(team, lanes), node, ordering)
        return found

    def _own_chains(self, team: Team, heads: NDArray) -> NDArray:
        """A store continues only its own thread's releases."""
        kept = heads.copy()
        for lane in heads.nonzero()[0].tolist():
            if not self._signals.is_only_by(heads[lane], self._clocks.cluster, team.threads[lane]):
                kept[lane] = 0
        return kept

    def _snapshot_of(self, team: Team, *, is_timeless: bool) -> ClockSnapshot:
        """A relaxed write publishes only what is fenced, so a run of them can share a snapshot."""
        state = team, self._clocks.version
        if not is_timeless or self._snapshot is None or self._snapshot[:2] != state:
            self._snapshot = *state, ClockSnapshot(self._clocks, team)
        return self._snapshot[2]

    def _receive(self, team: Team, node: int, ordering: Ordering) -> None:
        for scope, clock in self._receiver.carried(node, team.rank, ordering.scope):
            self._clocks.acquire(team, clock if ordering.acquires else clock.observed(scope))
