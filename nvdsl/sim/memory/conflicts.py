"""Which earlier accesses a new one conflicts with, and is not ordered after.

Each check is a quick test that passes nearly every access of a correct kernel, and then PTX's
exact rule for the stamps that are left.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nvdsl.sim.memory.actors import ACTOR, TIME_SHIFT, AccessSite, Scope, Sites
from nvdsl.sim.memory.clocks import PROXIES, Clocks, Plane, Team
from nvdsl.sim.memory.history import History
from nvdsl.sim.memory.shadow import REPEATED_WRITES, Shadow, Use
from nvdsl.sim.memory.spaces import Memory
from nvdsl.sim.values import NDArray

_PLAIN_READS = Use(writes=False)
# The `[comparisons, values]` outcomes that a thread, by its number in the cluster, would get.
Poll = Callable[[int, NDArray], NDArray]


@dataclass(slots=True)
class Agent:
    """Who makes an access: each lane of a team, or in the async proxy one actor for all of it."""

    team: Team
    actors: int | NDArray
    is_async: bool = False


@dataclass(slots=True)
class Access:
    agent: Agent
    site: AccessSite
    memory: Memory
    addresses: NDArray
    size: int
    # Of a plain write: which lanes alter what is there.
    changes: Callable[[], NDArray] | None = None
    poll: Poll | None = None
    found: NDArray | None = None  # by each lane of an atomic update, after the lanes before it
    span: tuple[int, int] | None = None  # of all its bytes, if that is known already

    def changed(self, lanes: NDArray) -> NDArray:
        assert self.changes is not None
        return self.changes()[lanes]

    def of_lanes(self, agent: Agent, lanes: NDArray, addresses: NDArray, size: int) -> Access:
        changes = self.changes and (lambda: self.changed(lanes))
        found = None if self.found is None else self.found[lanes]
        return Access(agent, self.site, self.memory, addresses, size, changes, self.poll, found)


class Conflicts(NamedTuple):
    """Earlier accesses, with the cell and the lane of the new access that each meets."""

    stamps: NDArray
    cells: NDArray
    lanes: NDArray

    def where(self, chosen: NDArray) -> Conflicts | None:
        if not np.count_nonzero(chosen):
            return None
        return Conflicts(self.stamps[chosen], self.cells[chosen], self.lanes[chosen])


def _at(stamps: NDArray, cells: NDArray, chosen: NDArray) -> Conflicts:
    return Conflicts(stamps[chosen], cells[chosen], chosen.nonzero()[1])


class Detector:
    """Checks and records one cluster's accesses."""

    def __init__(self, clocks: Clocks, sites: Sites, *, has_tma: bool) -> None:
        self._clocks, self._actors, self._time = clocks, clocks.actors, clocks.time
        self._sites, self._has_tma = sites, has_tma

    def visit(
        self, access: Access, shadow: Shadow, cells: NDArray, written: NDArray
    ) -> Conflicts | None:
        """Record an access unless it races. `written` holds the last writes to its cells."""
        is_write = access.changes is not None
        if is_write:
            self._time.tick()  # so that stamps tell which reads came before it
        stamps = np.bitwise_or(access.agent.actors, self._time.now << TIME_SHIFT | access.site.bits)
        use, unordered = self._use(access), self._unordered(access, written, cells)
        for other, history in shadow.histories.items():
            if (use.writes or other.writes) and other is not REPEATED_WRITES:
                found = self._against_history(access, use, shadow, other, history, cells)
                if found and is_write and unordered and other is _PLAIN_READS:
                    found = found.where(~self._repeat_a_value(access, unordered, found))
                if found:
                    return found
        if is_write:
            return self._write(access, shadow, cells, stamps, unordered)
        if unordered and not use.writes and shadow.value_since is not None:
            unordered = unordered.where(~self._follow_a_repeat(access, shadow, unordered))
        if not unordered and use.writes:
            unordered = self._against_repeated(access, shadow, cells)
        if unordered:
            return unordered
        if use is _PLAIN_READS and access.memory.rank is None and use in shadow.histories:
            # Reads from before the last write precede this one, which now stands for them.
            if np.count_nonzero(written):
                shadow.histories[use].forget_before(cells, written)
        self._record(access, use, shadow, cells, stamps)
        return None

    def _use(self, access: Access) -> Use:
        site, agent = access.site, access.agent
        if site.ordering:
            return Use(site.writes, agent.is_async, site.ordering.scope, site.observes)
        if access.changes is not None:
            return REPEATED_WRITES
        if agent.is_async and access.memory.rank is not None:
            return Use(False, True, None, False, int(agent.actors))
        return _PLAIN_READS

    def _write(
        self,
        access: Access,
        shadow: Shadow,
        cells: NDArray,
        stamps: NDArray,
        unordered: Conflicts | None,
    ) -> Conflicts | None:
        """Writes of one value need no order among themselves, but a new value follows them all."""
        for found in (unordered, self._against_repeated(access, shadow, cells)):
            if found and (found := found.where(access.changed(found.lanes))):
                return found
        shadow.writes[cells] = stamps
        lanes_repeat = not access.agent.is_async and (shadow.writes.take(cells) != stamps).any()
        if shadow.value_since is None and (unordered or lanes_repeat):
            shadow.value_since = shadow.writes >> TIME_SHIFT
        if (since := shadow.value_since) is not None:
            earlier = since[unordered.cells] if unordered else None
            since[cells] = self._time.now
            if unordered and earlier is not None:
                since[unordered.cells] = np.minimum(earlier, unordered.stamps >> TIME_SHIFT)
                self._record(
                    access, REPEATED_WRITES, shadow, unordered.cells[None], unordered.stamps
                )
        if lanes_repeat:
            self._record(access, REPEATED_WRITES, shadow, cells, stamps)
        if shadow.signals is not None:
            shadow.signals[cells] = 0
        self._time.tick()
        return None

    def _repeat_a_value(self, access: Access, writes: Conflicts, reads: Conflicts) -> NDArray:
        """Which reads are of a cell that one line sets to one value from several threads."""
        is_same_site = (writes.stamps % (1 << TIME_SHIFT) | ACTOR) == access.site.bits | ACTOR
        is_repeat = is_same_site & ~access.changed(writes.lanes) & (not access.agent.is_async)
        return np.isin(reads.cells, writes.cells[is_repeat])

    def _follow_a_repeat(self, access: Access, shadow: Shadow, writes: Conflicts) -> NDArray:
        """Which reads follow another write of the value that the last one left."""
        follows, history = np.zeros(len(writes.cells), bool), shadow.histories[REPEATED_WRITES]
        assert shadow.value_since is not None
        places, stamps = history.stamps_of(writes.cells)
        repeats = Conflicts(stamps, writes.cells[places], writes.lanes[places])
        is_current = stamps >> TIME_SHIFT >= shadow.value_since[repeats.cells]
        follows[places[is_current & self._follows(access, repeats)]] = True
        return follows

    def _record(
        self, access: Access, use: Use, shadow: Shadow, cells: NDArray, stamps: NDArray
    ) -> None:
        history = shadow.histories.get(use)
        if history is None:
            history = shadow.histories[use] = History(len(shadow.writes), self._time)
        if use.actor is not None:
            history.last[cells] = stamps
            return
        if use.scope is not None:
            history.blocks.add((self._clocks.cluster, access.agent.team.rank))
        if access.memory.rank is None:
            history.add(cells, stamps, self._time.slice_start << TIME_SHIFT)
            if history.is_long:
                history.sort()
            return
        history.add(cells, stamps)
        if use is _PLAIN_READS:
            if use not in shadow.latest:
                shadow.latest[use] = np.zeros(self._actors.count, np.int32)
            shadow.latest[use][access.agent.actors] = self._time.now
        if history.is_long:
            history.sort(self._for_any_access(self._clocks.settled(), access.memory, self._has_tma))

    def _for_any_access(self, clock: NDArray, memory: Memory, is_async: bool) -> NDArray:
        """The times up to which a clock follows threads' accesses to shared memory."""
        if not is_async:
            return clock[Plane.VISIBLE]
        own, peer, _ = clock[PROXIES]
        return np.where(
            self._actors.ranks == memory.rank, own, np.minimum(peer, clock[Plane.VISIBLE])
        )

    def _against_repeated(self, access: Access, shadow: Shadow, cells: NDArray) -> Conflicts | None:
        if (history := shadow.histories.get(REPEATED_WRITES)) is None:
            return None
        return self._unordered_in(access, shadow, REPEATED_WRITES, history, cells)

    def _against_history(
        self, access: Access, use: Use, shadow: Shadow, other: Use, history: History, cells: NDArray
    ) -> Conflicts | None:
        if use.scope is None or other.scope is None or use.is_async != other.is_async:
            found = self._unordered_in(access, shadow, other, history, cells)
        else:
            found = self._out_of_scope(access, min(use.scope, other.scope), shadow, other, cells)
        if found and other.writes and not other.is_async and not access.agent.is_async:
            return found.where(~self._are_observed(access, shadow, found))
        return found

    def _out_of_scope(
        self, access: Access, scope: Scope, shadow: Shadow, other: Use, cells: NDArray
    ) -> Conflicts | None:
        """Atomics need no order where the scope of each holds the other's thread."""
        history, cluster, rank = (
            shadow.histories[other],
            self._clocks.cluster,
            access.agent.team.rank,
        )
        if scope is Scope.GPU or (len(history.blocks) == 1 and (cluster, rank) in history.blocks):
            return None
        if not (found := self._unordered_in(access, shadow, other, history, cells)):
            return None
        outside = self._time.clusters_of(found.stamps) != cluster
        if scope is Scope.BLOCK:
            outside |= self._actors.ranks[found.stamps & ACTOR] != rank
        return found.where(outside)

    def _are_observed(self, access: Access, shadow: Shadow, writes: Conflicts) -> NDArray:
        """An atomic write precedes whatever follows an atomic that has read it, however relaxed."""
        lanes = len(access.addresses)
        pairs, places = np.unique(writes.cells * lanes + writes.lanes, return_inverse=True)
        newest = np.zeros(len(pairs), np.int64)
        for use, history in shadow.histories.items():
            if use.observes:
                at, stamps = history.stamps_of(pairs // lanes)
                threads = access.agent.team.threads[pairs[at] % lanes]
                follows = self._clocks.follow(threads, Plane.VISIBLE, stamps)
                np.maximum.at(newest, at[follows], stamps[follows])
        return writes.stamps <= newest[places]

    def _unordered_in(
        self, access: Access, shadow: Shadow, use: Use, history: History, cells: NDArray
    ) -> Conflicts | None:
        last = history.last.take(cells)
        if not np.count_nonzero(last):
            return None
        found = self._unordered(access, last, cells)
        if history.crowded is None or not (crowded := history.crowded.take(cells)).any():
            return found
        if use in shadow.latest and self._follows_all(access, shadow.latest[use], int(last.max())):
            return found
        logged = self._logged(access, history, cells[crowded], crowded.nonzero()[1])
        if not (others := logged.where(~self._follows(access, logged))):
            return found
        return Conflicts(*map(np.append, found, others)) if found else others

    def _follows_all(self, access: Access, latest: NDArray, newest: int) -> bool:
        """Whether a write follows all reads of a buffer up to the newest of its own cells."""
        clock = self._clocks.common(access.agent.team)
        known = self._for_any_access(clock, access.memory, access.agent.is_async)
        return not (np.minimum(latest, newest >> TIME_SHIFT) > known).any()

    def _logged(
        self, access: Access, history: History, cells: NDArray, lanes: NDArray
    ) -> Conflicts:
        """The log of these cells. Of lanes with one clock and one cell, two stand for all."""
        team = access.agent.team
        keys = cells
        if not access.agent.is_async:
            keys = cells * len(self._clocks.table) + self._clocks.row_of[team.threads[lanes]]
        firsts = np.unique(keys, return_index=True)[1]
        if len(firsts) < len(keys):
            lasts = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
            firsts = np.union1d(firsts, lasts)
        places, stamps = history.logged(cells[firsts])
        return Conflicts(stamps, cells[firsts[places]], lanes[firsts[places]])

    def _unordered(self, access: Access, stamps: NDArray, cells: NDArray) -> Conflicts | None:
        clocks, agent = self._clocks, access.agent
        if agent.is_async and self._follows_one_copy(access, stamps):
            return None
        team, actors, times = agent.team, stamps & ACTOR, stamps >> TIME_SHIFT
        if agent.is_async:
            clock = clocks.common(team)
            late = times > clock.take(actors)
            if self._actors.blocks > 1 and self._is_refill(access) and np.count_nonzero(late):
                late &= ~self._actors.is_load[actors] | (times > clock[Plane.EXECUTED].take(actors))
            is_generic = actors < self._actors.generic
            if np.count_nonzero(is_generic):
                planes = self._proxy_planes(access.memory, actors)
                late |= is_generic & (times > clock[planes, actors])
        else:
            clocks.rows(team)
            late = times > clocks.table.take(actors + team.lane_rows * clocks.table[0].size)
            if np.count_nonzero(late):
                late &= actors != team.threads
        if access.memory.rank is None:
            late |= (times < self._time.slice_start) & (times != 0)
        if not np.count_nonzero(late):
            return None
        found = _at(stamps, cells, late)
        return found.where(~self._follows(access, found))

    def _follows_one_copy(self, access: Access, stamps: NDArray) -> bool:
        """The commonest case of all: a tile that one copy or multiply has touched, or none."""
        stamp = stamps.item(0)
        if access.memory.rank is None or (stamp and stamp & ACTOR < self._actors.generic):
            return False
        known = self._clocks.common(access.agent.team).item(Plane.VISIBLE, stamp & ACTOR)
        return stamp >> TIME_SHIFT <= known and not np.count_nonzero(stamps != stamp)

    def _proxy_planes(self, memory: Memory, actors: NDArray) -> int | NDArray:
        if memory.rank is None:
            return Plane.PROXY_GLOBAL
        if self._actors.blocks == 1:
            return Plane.PROXY_OWN
        return Plane.PROXY_OWN + (self._actors.ranks.take(actors) != memory.rank)

    def knows(self, agent: Agent, planes: int | NDArray, found: Conflicts) -> NDArray:
        team, stamps = agent.team, found.stamps
        if not agent.is_async:
            return self._clocks.follow(team.threads[found.lanes], planes, stamps)
        if team.size == 1:
            return self._clocks.follow(team.threads.repeat(len(stamps)), planes, stamps)
        return stamps >> TIME_SHIFT <= self._clocks.common(team)[planes, stamps & ACTOR]

    def _follows(self, access: Access, found: Conflicts) -> NDArray:
        """The exact rule."""
        agent, memory, actors = access.agent, access.memory, found.stamps & ACTOR
        follows = self.knows(agent, Plane.VISIBLE, found)
        is_generic = actors < self._actors.generic
        if agent.is_async:
            is_fenced = self.knows(agent, self._proxy_planes(memory, actors), found)
            if memory.rank is None and not is_fenced.all():
                # A load is over once its value has gone to shared memory, and that has a fence.
                is_over = self.knows(agent, Plane.PROXY_OWN, found)
                is_fenced |= is_over & self._sites.test(
                    found.stamps, lambda site: site.feeds_shared
                )
            follows &= is_fenced | ~is_generic
        if access.site.writes and not follows.all():
            follows |= self._follows_finished_load(access, found)
        if memory.rank is not None and not access.site.reads and not follows.all():
            # A proxy fence waits for a thread's accesses to its own block's memory. That makes
            # them safe to overwrite, though the arrive that hands the buffer back has no scope.
            is_own = self._actors.ranks[actors] == memory.rank
            is_own &= is_generic | self._actors.is_load[actors]
            follows |= is_own & self.knows(agent, Plane.PROXY_OWN, found)
        return follows

    def _is_refill(self, access: Access) -> bool:
        """Whether a TMA load or a send writes to shared memory."""
        actor = access.agent.actors
        is_load = type(actor) is not np.ndarray and self._actors.is_load[actor]
        return bool(is_load) and access.site.writes

    def _follows_finished_load(self, access: Access, found: Conflicts) -> NDArray:
        """An arrive of any scope hands back a load's source, and its target for the next load.

        PTX asks for the scope of the cluster, but no pipeline that multicasts pays for that.
        """
        is_handed_back = self._actors.is_load[found.stamps & ACTOR]
        if not self._is_refill(access):
            is_handed_back &= self._sites.test(found.stamps, lambda site: not site.writes)
        return is_handed_back & self.knows(access.agent, Plane.EXECUTED, found)
