"""Accesses that may come before a block has started, after it has exited, or before the previous
kernel has ended.
"""

from __future__ import annotations

import numpy as np

from nvdsl.sim.memory.actors import (
    ACTOR,
    TIME_SHIFT,
    AccessSite,
    Kind,
)
from nvdsl.sim.memory.clocks import Clocks, Plane, Team
from nvdsl.sim.memory.conflicts import Access, Agent
from nvdsl.sim.memory.diagnosis import Diagnosis
from nvdsl.sim.memory.findings import (
    EarlyAccess,
    EarlyEntry,
    EarlyExit,
    Finding,
)
from nvdsl.sim.memory.overlap import Overlap, rival_among
from nvdsl.sim.memory.spaces import Allocation
from nvdsl.sim.values import NDArray


class Lifetimes:
    def __init__(self, clocks: Clocks, diagnosis: Diagnosis, overlap: Overlap | None) -> None:
        self._clocks, self._actors = clocks, clocks.actors
        self._diagnosis, self._overlap = diagnosis, overlap
        # By rank: each actor's last access that the block must outlive, as its stamp and address.
        self._outlives: dict[int, NDArray] = {}
        self._exited: set[int] = set()

    def reach(self, agent: Agent, site: AccessSite, rank: int, address: int) -> Finding | None:
        """Another block uses the shared memory of block `rank`, which must be running."""
        team = agent.team
        if ("start", rank) not in team.follows:
            first = self._actors.first(Kind.THREAD, rank)
            threads = slice(first, first + self._actors.threads)
            rows = self._clocks.table[self._clocks.rows(team), Plane.EXECUTED, threads]
            if not rows.any(axis=1).all():
                return EarlyEntry(rank, address, site)
            team.follows.add(("start", rank))
        return self.must_outlive(rank, agent.actors, site, address)

    def must_outlive(
        self, rank: int, actors: int | NDArray, site: AccessSite, address: int
    ) -> EarlyExit | None:
        """The actors use the shared memory of block `rank`, and are not its threads."""
        stamps = actors | (self._clocks.time.now << TIME_SHIFT | site.bits)
        if rank in self._exited:
            return EarlyExit(rank, address, self._diagnosis.event(int(np.min(stamps))))
        if rank not in self._outlives:
            self._outlives[rank] = np.zeros((2, self._actors.count), np.int64)
        uses = self._outlives[rank]
        uses[0, actors], uses[1, actors] = stamps, address
        return None

    def exit(self, rank: int) -> EarlyExit | None:
        """The last thread of a block has ended."""
        self._exited.add(rank)
        if rank not in self._outlives:
            return None
        stamps, addresses = self._outlives[rank]
        block = self._clocks.team(
            np.arange(self._actors.threads) + self._actors.first(Kind.THREAD, rank)
        )
        late = stamps >> TIME_SHIFT > self._clocks.union(block).local[Plane.EXECUTED]
        if not late.any():
            return None
        actor = int(stamps[late].min()) & ACTOR
        return EarlyExit(rank, int(addresses[actor]), self._diagnosis.event(int(stamps[actor])))

    def wait_for_previous_kernel(self, team: Team) -> None:
        self._clocks.learn(team, self._actors.first(Kind.PREVIOUS_KERNEL), 1)

    def _have_waited(self, team: Team) -> NDArray:
        previous = self._actors.first(Kind.PREVIOUS_KERNEL)
        return self._clocks.reach(team, Plane.EXECUTED, previous, 1)

    def may_be_early(
        self, team: Team, site: AccessSite, memory: Allocation, low: int, high: int
    ) -> bool:
        """Whether `too_early` could find fault with a read between these addresses."""
        if (overlap := self._overlap) is None:
            return False
        has_waited = self.follows_previous_kernel(team)
        if not (has_waited or overlap.is_all_constant(low, high)):
            return True
        if not (running := overlap.skipped if has_waited else overlap.previous):
            return False
        return rival_among(running, site, memory.places(np.array([low])), high - low) is not None

    def follows_previous_kernel(self, team: Team) -> bool:
        if Kind.PREVIOUS_KERNEL not in team.follows:
            if not self._have_waited(team).all():
                return False
            team.follows.add(Kind.PREVIOUS_KERNEL)
        return True

    def too_early(self, access: Access, memory: Allocation) -> EarlyAccess | None:
        overlap, team, site, size = self._overlap, access.agent.team, access.site, access.size
        if overlap is None:
            return None
        if overlap.skipped:
            if rival := rival_among(overlap.skipped, site, memory.places(access.addresses), size):
                return EarlyAccess(memory, self._diagnosis.event_of(access, 0), False, rival)
        if self.follows_previous_kernel(team):
            return None
        lanes = np.broadcast_to(~self._have_waited(team), access.addresses.shape).nonzero()[0]
        addresses = access.addresses[lanes]
        is_constant = not site.writes and overlap.is_constant(addresses, size)
        rival = rival_among(overlap.previous, site, memory.places(addresses), size)
        if is_constant and rival is None:
            return None
        return EarlyAccess(memory, self._diagnosis.event_of(access, lanes[0]), is_constant, rival)
