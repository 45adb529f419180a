"""Vector clocks: what each thread of a cluster is ordered after.

A clock has an entry for each actor of its cluster, and is ordered after that actor's accesses up
to this time. PTX has several senses of "after", so a clock has a `Plane` for each. Of other
clusters it keeps their vectors by reference.

Threads that know the same share a row of one table. What a thread knows of its own actors lies
apart, so that lanes need different rows only once they have waited for different things.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nvdsl.sim.memory.actors import ACTOR, TIME_SHIFT, Actors, Kind, Scope
from nvdsl.sim.memory.vectors import Vectors, joined_vectors, vector_of
from nvdsl.sim.values import NDArray

_ALWAYS = np.iinfo(np.int32).max
_MOST_TEAMS = 4096


class Plane:
    """The senses in which a thread can be ordered after an access."""

    VISIBLE = 0  # PTX's causality order
    EXECUTED = 1  # it has been issued, which even a relaxed barrier shows
    # A proxy fence lies between, for an access to...
    PROXY_OWN = 2  # the shared memory of the actor's block,
    PROXY_PEER = 3  # that of another block,
    PROXY_GLOBAL = 4  # or global memory.
    # These two have a plane for each `Scope`, in kernels that have fences.
    FENCED = 5  # a fence lies between, so a relaxed write publishes it
    OBSERVED = 8  # a relaxed read has seen it published, so a fence acquires it
    COUNT = 11


COMPLETED = slice(Plane.VISIBLE, Plane.EXECUTED + 1)
PROXIES = slice(Plane.PROXY_OWN, Plane.FENCED)

Remote = tuple[Vectors, ...]  # by plane
NOTHING: Remote = ({},) * Plane.COUNT


def joined(a: Remote, b: Remote) -> Remote:
    if a is b or b is NOTHING:
        return a
    return b if a is NOTHING else tuple(map(joined_vectors, a, b))


def in_planes(vectors: Mapping[int, Vectors]) -> Remote:
    if not any(vectors.values()):
        return NOTHING
    return tuple(vectors.get(plane, empty) for plane, empty in enumerate(NOTHING))


@dataclass(slots=True, eq=False)
class Clock:
    local: NDArray  # [planes, actors]
    remote: Remote = NOTHING

    def join(self, other: Clock) -> None:
        np.maximum(self.local, other.local, out=self.local)
        self.remote = joined(self.remote, other.remote)

    def fenced(self, scope: Scope) -> Clock:
        """The part that a relaxed write publishes within `scope`."""
        local, plane = np.zeros_like(self.local), Plane.FENCED + scope
        np.minimum(self.local[: Plane.FENCED], self.local[plane], out=local[: Plane.FENCED])
        proxy = self.remote[Plane.PROXY_GLOBAL]
        return Clock(
            local, in_planes({Plane.VISIBLE: self.remote[plane], Plane.PROXY_GLOBAL: proxy})
        )

    def observed(self, scope: Scope) -> Clock:
        """What a relaxed read learns of it, until a fence of `scope` follows."""
        local, plane = np.zeros_like(self.local), Plane.OBSERVED + scope
        local[plane], local[PROXIES] = self.local[Plane.VISIBLE], self.local[PROXIES]
        seen, proxy = self.remote[Plane.VISIBLE], self.remote[Plane.PROXY_GLOBAL]
        return Clock(local, in_planes({plane: seen, Plane.PROXY_GLOBAL: proxy}))


class Time:
    """One counter for a whole launch, which also tells which cluster ran when."""

    def __init__(self) -> None:
        self.now = 1
        self.slice_start = 1  # no other cluster has run from this time on
        self.last_fence = 0
        self._starts: list[int] = [0]
        self._clusters: list[int] = [-1]
        self._arrays = np.zeros((2, 0), np.int64)

    def tick(self) -> int:
        """A clock entry that is after every stamp so far, and before every later one."""
        self.now += 1
        return self.now - 1

    def switch_to(self, cluster: int) -> None:
        if cluster != self._clusters[-1]:
            self.slice_start = self.tick() + 1
            self._starts.append(self.slice_start)
            self._clusters.append(cluster)

    def cluster_of(self, stamp: int) -> int:
        return self._clusters[bisect_right(self._starts, stamp >> TIME_SHIFT) - 1]

    def clusters_of(self, stamps: NDArray) -> NDArray:
        known = self._arrays.shape[1]
        if known < len(self._starts):
            self._arrays = np.hstack([self._arrays, [self._starts[known:], self._clusters[known:]]])
        starts, clusters = self._arrays
        return clusters.take(starts.searchsorted(stamps >> TIME_SHIFT, "right") - 1)


def as_slice(numbers: NDArray) -> slice | NDArray:
    """Sorted, distinct `numbers` as the cheapest index."""
    first, last = int(numbers[0]), int(numbers[-1])
    return slice(first, last + 1) if last - first + 1 == len(numbers) else numbers


class Team:
    """Threads of one block that do something together, by their sorted numbers in the cluster."""

    def __init__(self, threads: NDArray, actors: Actors) -> None:
        self.threads, self.size = threads, len(threads)
        self.columns = as_slice(threads)
        self.rank = int(threads[0]) // actors.threads
        self._first = self.rank * actors.threads
        self.follows: set[object] = set()  # events that it is known to be ordered after
        # The rest is what `Clocks` has worked out, and for which of its states.
        self.partition = -1
        self.rows: list[int] = []
        self.lane_rows: int | NDArray = 0
        self.owns_rows = self.has_row_for_each_warp = False
        self.common: tuple[int, NDArray] | None = None

    @cached_property
    def all_lanes(self) -> NDArray:
        return np.ones(self.size, bool)

    @cached_property
    def warps(self) -> list[NDArray]:
        warps = (self.threads - self._first) >> 5
        if warps[0] == warps[-1]:
            return [self.threads]
        return np.split(self.threads, np.diff(warps).nonzero()[0] + 1)


class ClockSnapshot:
    """The clocks of a team's lanes as they were at one time."""

    def __init__(self, clocks: Clocks, team: Team) -> None:
        self._actors, self._threads = clocks.actors, team.threads
        self._rows = {row: clocks.row(row) for row in clocks.rows(team)}
        self._lane_rows = clocks.row_of[team.threads]
        self._own = clocks.own_entries(team)

    def clock(self, lanes: list[int]) -> Clock:
        first, *others = (self._rows[row] for row in set(self._lane_rows[lanes].tolist()))
        clock = Clock(first.local.copy(), first.remote)
        for other in others:
            clock.join(other)
        _add_own(self._actors, clock.local, self._threads[lanes], self._own[..., lanes])
        return clock


def _by_thread(actors: Actors, entries: NDArray) -> NDArray:
    """A view of the entries of the threads' own actors, as `[..., kinds, threads]`."""
    return entries[..., : actors.owned].reshape(*entries.shape[:-1], -1, actors.all_threads)


def _add_own(actors: Actors, local: NDArray, columns: slice | NDArray, own: NDArray) -> None:
    entries = _by_thread(actors, local)
    entries[..., columns] = np.maximum(entries[..., columns], own)


class Clocks:
    """The clocks of one cluster's threads."""

    def __init__(self, actors: Actors, planes: int, time: Time, cluster: int) -> None:
        self.actors, self.time, self.cluster = actors, time, cluster
        self.table = np.zeros((4, planes, actors.count), np.int32)
        self.row_of = np.zeros(actors.all_threads, np.int64)
        self.has_fence_planes, self.has_fenced = planes > Plane.FENCED, False
        self.version = 0  # counts changes to what any thread knows
        self._remotes = [NOTHING] * len(self.table)
        self._members = np.bincount(self.row_of, minlength=len(self.table))
        self._partition = 0  # counts changes to `row_of`
        self._own = np.zeros((planes, actors.count), np.int32)
        self._own[COMPLETED, : actors.all_threads] = _ALWAYS
        self._own_by_thread = _by_thread(actors, self._own)
        self._teams: dict[bytes, Team] = {}

    def team(self, threads: NDArray) -> Team:
        key = threads.tobytes()
        if key not in self._teams:
            if len(self._teams) == _MOST_TEAMS:
                self._teams.clear()
            self._teams[key] = Team(threads, self.actors)
        return self._teams[key]

    def subteam(self, team: Team, lanes: NDArray | slice) -> Team:
        threads = team.threads[lanes]
        return team if len(threads) == team.size else self.team(threads)

    def blank(self) -> Clock:
        return Clock(np.zeros(self._own.shape, np.int32))

    def row(self, row: int) -> Clock:
        return Clock(self.table[row].copy(), self._remotes[row])

    def rows(self, team: Team) -> list[int]:
        """The team's distinct rows. This also brings its `lane_rows` up to date."""
        if team.partition != self._partition:
            lane_rows = self.row_of[team.threads]
            team.rows = np.bincount(lane_rows).nonzero()[0].tolist()
            team.lane_rows = team.rows[0] if len(team.rows) == 1 else lane_rows
            team.owns_rows = self._members[team.rows].sum() == team.size
            team.partition, team.has_row_for_each_warp = self._partition, False
        return team.rows

    def _move(self, threads: NDArray, clock: Clock) -> None:
        """Give `threads` a row of their own."""
        self._members -= np.bincount(self.row_of[threads], minlength=len(self._members))
        row = int(self._members.argmin())
        if self._members[row]:
            row = len(self.table)
            self.table = np.concatenate([self.table, np.zeros_like(self.table)])
            self._members = np.pad(self._members, (0, row))
            self._remotes += [NOTHING] * row
        self.table[row], self._remotes[row] = clock.local, clock.remote
        self.row_of[threads], self._members[row] = row, len(threads)
        self._partition += 1

    def _rows_to_change(self, team: Team) -> list[int]:
        """The team's rows, once no other thread shares them."""
        rows = self.rows(team)
        self.version += 1
        if team.owns_rows:
            return rows
        lane_rows = self.row_of[team.threads]
        for row in rows:
            threads = team.threads[lane_rows == row]
            if len(threads) < self._members[row]:
                self._move(threads, self.row(row))
        return self.rows(team)

    def own_entries(self, team: Team) -> NDArray:
        return np.minimum(self._own_by_thread[..., team.columns], self.time.tick())

    def release(self, team: Team, into: Clock, mask: NDArray | None = None) -> None:
        """Add to a clock all that the team has done and seen, or the entries in `mask`."""
        local, own = into.local, self.own_entries(team)
        for row in self.rows(team):
            if mask is None:
                np.maximum(local, self.table[row], out=local)
                into.remote = joined(into.remote, self._remotes[row])
            else:
                np.maximum(local, self.table[row] & mask, out=local)
        if mask is not None:
            own &= _by_thread(self.actors, mask)[..., team.columns]
        _add_own(self.actors, local, team.columns, own)

    def union(self, team: Team) -> Clock:
        clock = self.blank()
        self.release(team, clock)
        return clock

    def acquire(self, team: Team, clock: Clock) -> None:
        for row in self._rows_to_change(team):
            entries = self.table[row]
            np.maximum(entries, clock.local, out=entries)
            self._remotes[row] = joined(self._remotes[row], clock.remote)

    def assign(self, team: Team, clock: Clock) -> None:
        """As `acquire`, for a clock that holds all that the team knows. It then needs one row."""
        row, *others = self.rows(team)
        self.version += 1
        if others or not team.owns_rows:
            self._move(team.threads, clock)
        else:
            self.table[row], self._remotes[row] = clock.local, clock.remote

    def learn(self, team: Team, actor: int, time: int) -> None:
        """The team has waited for what an actor that is nobody's own did up to `time`."""
        for row in self._rows_to_change(team):
            self.table[row, COMPLETED, actor] = time

    def learn_own(self, actors: int | NDArray, times: int | NDArray) -> None:
        """Threads have waited for their own copies."""
        self.version += 1
        self._own[COMPLETED, actors] = np.maximum(self._own[Plane.VISIBLE, actors], times)

    def sync_warps(self, team: Team) -> None:
        """Order the team's lanes within each warp."""
        self.rows(team)
        if not team.has_row_for_each_warp:
            for warp in map(self.team, team.warps):
                if len(self.rows(warp)) > 1 or not warp.owns_rows:
                    self.assign(warp, self.union(warp))
            self.rows(team)
            team.has_row_for_each_warp = True
        self.version += 1
        entries, place = _by_thread(self.actors, self.table), (team.lane_rows, ..., team.threads)
        entries[place] = np.maximum(entries[place], self.own_entries(team).transpose(2, 0, 1))

    def promote(self, team: Team, source: int, target: int, mask: NDArray | None = None) -> None:
        """A fence: what the team follows in one sense, it now follows in another too."""
        for row in self._rows_to_change(team):
            entries, remote = self.table[row], self._remotes[row]
            known = entries[source] if mask is None else entries[source] & mask
            np.maximum(entries[target], known, out=entries[target])
            if remote[source] and target not in (Plane.EXECUTED, Plane.PROXY_OWN, Plane.PROXY_PEER):
                self._remotes[row] = joined(remote, in_planes({target: remote[source]}))
        if source == Plane.VISIBLE and (mask is None or mask[team.threads[0]]):
            own = self._own_by_thread
            own[target][:, team.columns] = np.minimum(
                own[source][:, team.columns], self.time.tick()
            )

    def common(self, team: Team) -> NDArray:
        """What every thread of the team is ordered after."""
        rows = self.rows(team)
        if len(rows) == 1:
            return self.table[rows[0]]
        if team.common is None or team.common[0] != self.version:
            team.common = self.version, self.table[rows].min(axis=0)
        return team.common[1]

    def settled(self) -> NDArray:
        """What every thread of the cluster is ordered after."""
        return self.table[self._members > 0].min(axis=0)

    def reach(self, team: Team, plane: int, actor: int, time: int) -> NDArray:
        """Which lanes' entries for one actor are at `time` or later."""
        if all(self.table.item(row, plane, actor) >= time for row in self.rows(team)):
            return team.all_lanes
        known = self.table[self.row_of[team.columns], plane, actor]
        if (owner := self.actors.owners[actor]) >= 0:
            known = np.maximum(known, self._own[plane, actor] * (team.threads == owner))
        return known >= time

    def follow(self, threads: NDArray, planes: int | NDArray, stamps: NDArray) -> NDArray:
        """Whether each thread is ordered after the stamp at the same place, of any cluster."""
        return stamps >> TIME_SHIFT <= self.known(threads, planes, stamps)

    def known(self, threads: NDArray, planes: int | NDArray, stamps: NDArray) -> NDArray:
        """Up to when each thread follows the actor of the stamp at the same place."""
        actors, times, rows = stamps & ACTOR, stamps >> TIME_SHIFT, self.row_of[threads]
        own = self._own[planes, actors] * (self.actors.owners[actors] == threads)
        known = np.maximum(self.table[rows, planes, actors], own)
        if times.min(initial=_ALWAYS) < self.time.slice_start:
            clusters = self.time.clusters_of(stamps)
            foreign = (clusters != self.cluster).nonzero()[0]
            keys = (clusters * len(self.table) + rows) * Plane.COUNT + planes
            for places in _groups(foreign, keys[foreign]):
                rest, plane = divmod(int(keys[places[0]]), Plane.COUNT)
                cluster, row = divmod(rest, len(self.table))
                vector = vector_of(self._remotes[row][plane], cluster)
                known[places] = 0 if vector is None else vector[actors[places]]
        return known

    def mask(self, *parts: tuple[int | slice, Kind | None]) -> NDArray:
        """All bits set in the entries of these planes and kinds. None stands for every kind."""
        mask = self.blank().local
        for planes, kind in parts:
            mask[planes, slice(None) if kind is None else self.actors.span(kind)] = -1
        return mask


def _groups(items: NDArray, keys: NDArray) -> Iterator[NDArray]:
    if len(items):
        order = keys.argsort(kind="stable")
        yield from np.split(items[order], np.diff(keys[order]).nonzero()[0] + 1)
