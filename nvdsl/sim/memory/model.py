"""The PTX memory model, as one object for each cluster that runs.

Ops tell it of every `access`, `release`, `acquire` and `fence`, and it answers with a finding where
a rule is broken. It goes beyond the letter of PTX only for idioms that NVIDIA's own libraries rest
on, which docs/debugging.md lists.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np

from nvdsl.core.hopper import WARPGROUP_SIZE
from nvdsl.sim.memory.actors import (
    AccessSite,
    Actors,
    Kind,
    Ordering,
    Scope,
    Sites,
)
from nvdsl.sim.memory.clocks import COMPLETED, Clock, Clocks, Plane, Team, Time
from nvdsl.sim.memory.conflicts import Access, Agent, Detector
from nvdsl.sim.memory.diagnosis import AtomicsSeen, Diagnosis
from nvdsl.sim.memory.findings import (
    Finding,
    OutOfRange,
    Unwritten,
)
from nvdsl.sim.memory.flags import Flags
from nvdsl.sim.memory.lifetimes import Lifetimes
from nvdsl.sim.memory.overlap import Overlap
from nvdsl.sim.memory.polls import Polls
from nvdsl.sim.memory.shadow import WIDEST_CELL, Shadow
from nvdsl.sim.memory.signals import LaunchSignals
from nvdsl.sim.memory.spaces import Allocation
from nvdsl.sim.values import NDArray


class Space(Enum):
    """What a proxy fence covers."""

    OWN_SHARED = auto()
    CLUSTER_SHARED = auto()
    GLOBAL = auto()


@dataclass
class LaunchOrder:
    """What the models of a launch's clusters share."""

    actors: Actors
    sites: Sites
    has_fences: bool
    has_tma: bool
    overlap: Overlap | None  # of an `early_launch` kernel
    time: Time = field(default_factory=Time)
    signals: LaunchSignals = field(default_factory=LaunchSignals)
    atomics_seen: AtomicsSeen = field(default_factory=AtomicsSeen)

    @cached_property
    def has_observers(self) -> bool:
        return any(site.observes for site in self.sites)

    @cached_property
    def has_polls(self) -> bool:
        return any(site.polls for site in self.sites)


@dataclass(slots=True)
class Arrivals:
    """What has been released to one phase of a barrier, on which the threads of `rank` wait."""

    rank: int | None  # None for the cluster's barrier
    near: Clock  # for any wait
    far: Clock | None = None  # from other blocks, for a wait with the scope of the cluster


class MemoryModel:
    def __init__(self, order: LaunchOrder, cluster: int) -> None:
        self.actors, self.time, self._order = order.actors, order.time, order
        self.cluster = cluster
        planes = Plane.COUNT if order.has_fences else Plane.FENCED
        self._clocks = Clocks(order.actors, planes, order.time, cluster)
        self._detector = Detector(self._clocks, order.sites, has_tma=order.has_tma)
        self._diagnosis = Diagnosis(self._clocks, self._detector, order.sites, order.atomics_seen)
        self._flags = Flags(self._clocks, order.signals)
        self._polls = Polls(self._clocks)
        self.lifetimes = Lifetimes(self._clocks, self._diagnosis, order.overlap)
        self.team, self.subteam = self._clocks.team, self._clocks.subteam

    def agent_of_lanes(self, agent: Agent, lanes: NDArray) -> Agent:
        if agent.is_async:
            return agent
        actors = np.broadcast_to(agent.actors, agent.team.size)[lanes]
        return Agent(self.subteam(agent.team, lanes), actors)

    # Accesses

    def access(self, access: Access) -> Finding | None:
        """Check and record an access. Only an atomic update has moved its bytes already."""
        memory, addresses, size = access.memory, access.addresses, access.size
        low, high = access.span or (int(addresses.min()), int(addresses.max()) + size)
        if low < memory.first or high > memory.end:
            return OutOfRange(memory, low if low < memory.first else high - 1, access.site)
        finding: Finding | None = None
        if isinstance(memory, Allocation):
            if early := self.lifetimes.too_early(access, memory):
                return early
            if not access.site.writes:
                memory.note_read(access.site.bits, low, high)
            finding = self._unwritten(access, memory, low, high)
            if memory.cell is None:
                if not access.site.writes:
                    return finding
                memory.watch()
        elif memory.rank is not None and memory.rank != access.agent.team.rank:
            if lifetime := self.lifetimes.reach(access.agent, access.site, memory.rank, low):
                return lifetime
        for part, shadow in self._by_shadow(access, low, high):
            found = self._visit(part, shadow)
            if found and not isinstance(found, Unwritten):
                return found
            finding = finding or found
        return finding

    def needs_to_see(
        self, agent: Agent, site: AccessSite, memory: Allocation, low: int, high: int
    ) -> bool:
        """Note a read between these addresses. False if that is all that the model needs of it."""
        memory.note_read(site.bits, low, high)
        if memory.cell is not None or not memory.is_all_written(low, high):
            return True
        return self.lifetimes.may_be_early(agent.team, site, memory, low, high)

    def _by_shadow(self, access: Access, low: int, high: int) -> Iterator[tuple[Access, Shadow]]:
        memory, number = access.memory, access.memory.shadow_number(low)
        if number == memory.shadow_number(high - 1):
            yield access, memory.shadow(number)
            return
        unit = min(access.size & -access.size, WIDEST_CELL)  # which lies within one shadow
        for offset in range(0, access.size, unit):
            addresses = access.addresses + offset
            numbers = memory.shadow_numbers(addresses)
            for number in np.unique(numbers).tolist():
                lanes = (numbers == number).nonzero()[0]
                agent = self.agent_of_lanes(access.agent, lanes)
                yield access.of_lanes(agent, lanes, addresses[lanes], unit), memory.shadow(number)

    def _visit(self, access: Access, shadow: Shadow) -> Finding | None:
        cells, site = shadow.cells(access.addresses, access.size), access.site
        written = shadow.writes.take(cells)
        older = self._polls.older_nodes(access, shadow, cells[0]) if access.poll else {}
        if conflicts := self._detector.visit(access, shadow, cells, written):
            return self._diagnosis.race(access, shadow, conflicts)
        if site.ordering and not access.agent.is_async and self._order.has_observers:
            self._order.atomics_seen.note(self._clocks, access, passes_early=bool(older))
            time = self.time.now
            replaced = self._flags.communicate(access, site.ordering, shadow, cells[0], older)
            if site.is_flag and site.writes and self._order.has_polls:
                self._polls.note_write(access, shadow, time, replaced)
        if (
            access.memory.rank is None
            or access.changes
            or np.count_nonzero(written) == written.size
        ):
            return None
        if not site.reads:  # an atomic store leaves a mark that is older than everything
            shadow.writes[cells] = np.maximum(written, 1)
            return None
        cell = int(cells[written == 0].min())
        address, lane = shadow.address(cell), int((cells == cell).any(axis=0).argmax())
        return Unwritten(access.memory, address, self._diagnosis.event_of(access, lane))

    def _unwritten(
        self, access: Access, memory: Allocation, low: int, high: int
    ) -> Unwritten | None:
        if memory.is_all_written(low, high):
            return None
        if not access.site.reads:
            memory.mark(access.addresses, access.size)
        elif found := memory.unwritten(access.addresses, access.size):
            return Unwritten(memory, found[1], self._diagnosis.event_of(access, found[0]))
        return None

    # Fences

    def fence(self, team: Team, ordering: Ordering) -> None:
        scopes, self.time.last_fence = range(ordering.scope + 1), self.time.tick()
        for scope in scopes if ordering.acquires else ():
            self._clocks.promote(team, Plane.OBSERVED + scope, Plane.VISIBLE)
            self._clocks.promote(team, Plane.OBSERVED + scope, Plane.EXECUTED)
        for scope in scopes if ordering.releases else ():
            self._clocks.promote(team, Plane.VISIBLE, Plane.FENCED + scope)
            self._clocks.has_fenced = True

    def fence_proxy(self, team: Team, spaces: Collection[Space]) -> None:
        promote, has_peers = self._clocks.promote, self.actors.blocks > 1
        if Space.GLOBAL in spaces:
            promote(team, Plane.VISIBLE, Plane.PROXY_GLOBAL)
        if Space.CLUSTER_SHARED in spaces and has_peers:
            promote(team, Plane.VISIBLE, Plane.PROXY_OWN)
            promote(team, Plane.VISIBLE, Plane.PROXY_PEER)
        elif Space.OWN_SHARED in spaces and has_peers:
            in_block = -(self.actors.ranks == team.rank).astype(np.int32)
            promote(team, Plane.VISIBLE, Plane.PROXY_OWN, in_block)
            promote(team, Plane.VISIBLE, Plane.PROXY_PEER, ~in_block)
        elif Space.OWN_SHARED in spaces:
            promote(team, Plane.VISIBLE, Plane.PROXY_OWN)

    # Barriers

    @cached_property
    def _executed(self) -> NDArray:
        return self._clocks.mask((Plane.EXECUTED, None))

    @cached_property
    def _handed_back(self) -> NDArray:
        """Reads that are over, and so need no scope to stay over."""
        completed = [(Plane.VISIBLE, kind) for kind in (Kind.STORE_READ, Kind.WGMMA)]
        return self._clocks.mask((Plane.EXECUTED, None), (Plane.PROXY_OWN, None), *completed)

    @cached_property
    def _carried_by_copies(self) -> NDArray:
        return self._handed_back | self._clocks.mask((Plane.VISIBLE, Kind.MBARRIER))

    def arrivals(self, rank: int | None) -> Arrivals:
        return Arrivals(rank, self._clocks.blank())

    def release(self, team: Team, arrivals: Arrivals, ordering: Ordering) -> None:
        clocks, is_near = self._clocks, arrivals.rank in (None, team.rank)
        if is_near and ordering.releases:
            clocks.release(team, arrivals.near)
            return
        clocks.release(
            team, arrivals.near, self._handed_back if ordering.releases else self._executed
        )
        scope = Scope.BLOCK if arrivals.rank == team.rank else Scope.CLUSTER
        if ordering.releases and ordering.scope >= scope:
            published = clocks.union(team)
        elif self._clocks.has_fenced:
            published = clocks.union(team).fenced(scope)
        else:
            return
        if is_near:
            arrivals.near.join(published)
        elif arrivals.far is None:
            arrivals.far = published
        else:
            arrivals.far.join(published)

    def release_by_copy(self, team: Team, arrivals: Arrivals) -> None:
        """A bulk copy's completion publishes its own bytes, and not its thread's writes."""
        self._clocks.release(team, arrivals.near, self._carried_by_copies)

    def complete(self, arrivals: Arrivals, actors: int | NDArray, time: int) -> None:
        """A wait for these arrivals also waits for what the `actors` have done up to `time`."""
        entries = arrivals.near.local
        entries[COMPLETED, actors] = np.maximum(entries[COMPLETED, actors], time)

    def acquire(self, team: Team, arrivals: Arrivals, ordering: Ordering) -> None:
        clocks, has_fences = self._clocks, self._order.has_fences
        if ordering.acquires:
            clocks.acquire(team, arrivals.near)
        else:
            clocks.acquire(team, Clock(arrivals.near.local & self._executed))
            if has_fences:
                clocks.acquire(team, arrivals.near.observed(Scope.BLOCK))
        if arrivals.far and ordering.acquires and ordering.scope >= Scope.CLUSTER:
            clocks.acquire(team, arrivals.far)
        elif arrivals.far and has_fences:
            clocks.acquire(team, arrivals.far.observed(Scope.CLUSTER))

    def synchronise(self, team: Team, arrivals: Arrivals) -> None:
        """As `acquire`, for threads that have slept since they themselves arrived."""
        self._clocks.assign(team, arrivals.near)

    def sync_warps(self, team: Team) -> None:
        self._clocks.sync_warps(team)

    # Waits for asynchronous work

    def wait_for_own(self, actors: int | NDArray, times: int | NDArray) -> None:
        """Each actor's thread has waited for its copies up to the time."""
        self._clocks.learn_own(actors, times)

    def wait_for(self, team: Team, actor: int, time: int) -> None:
        self._clocks.learn(team, actor, time)

    def sees(self, team: Team, actor: int, time: int) -> NDArray:
        """Which lanes are ordered after what an actor did up to `time`."""
        return self._clocks.reach(team, Plane.VISIBLE, actor, time)

    def comes_after(self, team: Team, actor: int, time: int) -> NDArray:
        """As `sees`, though the effects need not be visible."""
        return self._clocks.reach(team, Plane.EXECUTED, actor, time)

    def follows_warpgroup(self, team: Team, thread: int, time: int) -> bool:
        """Whether the team comes after what any thread of this one's warpgroup did at `time`."""
        first = thread - thread % self.actors.threads % WARPGROUP_SIZE
        stop = min(
            first + WARPGROUP_SIZE, (thread // self.actors.threads + 1) * self.actors.threads
        )
        return bool(self._clocks.common(team)[Plane.EXECUTED, first:stop].max() >= time)

    def any_precedes(self, arrivals: Arrivals, actors: slice, time: int) -> bool:
        """Whether the arrivals come after what one of the `actors` did at `time`."""
        return bool(arrivals.near.local[Plane.EXECUTED, actors].max() >= time)

    def dismantle(self) -> None:
        for part in (self._clocks, self):
            vars(part).clear()
