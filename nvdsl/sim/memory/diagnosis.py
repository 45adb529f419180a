"""Works out which link is missing from the chain that should have ordered two accesses."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nvdsl.sim.memory.actors import ACTOR, TIME_SHIFT, AccessSite, Actors, Scope, Sites
from nvdsl.sim.memory.clocks import Clocks, Plane
from nvdsl.sim.memory.conflicts import Access, Conflicts, Detector
from nvdsl.sim.memory.findings import Event, Gap, HandOver, Race
from nvdsl.sim.memory.shadow import Shadow
from nvdsl.sim.values import NDArray


@dataclass(slots=True)
class _LastRun:
    """Of one atomic op in one block."""

    thread: int
    time: int
    buffer: tuple[str, int]
    known: NDArray | None  # of a write: what its threads follow, then what they have fenced
    passes_early: bool  # of a poll: an older value would have done


class AtomicsSeen:
    """The last run of each atomic op, by cluster and rank."""

    def __init__(self) -> None:
        self.runs: dict[tuple[int, int], dict[AccessSite, _LastRun]] = defaultdict(dict)

    def note(self, clocks: Clocks, access: Access, *, passes_early: bool) -> None:
        team, known = access.agent.team, None
        if access.site.writes:
            local = clocks.union(team).local
            known = np.vstack([local[Plane.VISIBLE], local[Plane.FENCED : Plane.OBSERVED]])
        buffer = access.memory.name_at(int(access.addresses[0]))
        run = _LastRun(int(team.threads[0]), clocks.time.now, buffer, known, passes_early)
        self.runs[clocks.cluster, team.rank][access.site] = run


class Diagnosis:
    def __init__(self, clocks: Clocks, detector: Detector, sites: Sites, seen: AtomicsSeen) -> None:
        self._clocks, self._detector, self._sites, self._seen = clocks, detector, sites, seen
        self._actors: Actors = clocks.actors

    def event(self, stamp: int) -> Event:
        actor = self._actors.identify(stamp & ACTOR)
        return Event(self._clocks.time.cluster_of(stamp), actor, self._sites.of(stamp))

    def event_of(self, access: Access, lane: int) -> Event:
        actor = int(np.broadcast_to(access.agent.actors, access.addresses.shape)[lane])
        return Event(self._clocks.cluster, self._actors.identify(actor), access.site)

    def race(self, access: Access, shadow: Shadow, found: Conflicts) -> Race:
        agent, chosen = access.agent, self._farthest(access, found)
        stamp, lane = int(found.stamps[chosen]), int(found.lanes[chosen])
        earlier = self.event(stamp)
        alike = found.stamps[found.stamps | ACTOR == stamp | ACTOR] & ACTOR
        threads = {self._actors.identify(actor).number for actor in np.unique(alike).tolist()}
        is_same = (found.stamps == stamp) & (agent.is_async | (found.lanes == lane))
        cells = np.unique(found.cells[is_same])
        run = np.split(cells, (np.diff(cells) != 1).nonzero()[0] + 1)[0]
        issuer = self._actors.identify(int(agent.team.threads[0 if agent.is_async else lane]))
        warp = np.arange(issuer.number & -32, min((issuer.number | 31) + 1, self._actors.threads))
        return Race(
            access.memory,
            range(shadow.address(int(run[0])), shadow.address(int(run[-1]) + 1)),
            earlier,
            tuple(sorted(threads)),
            self.event_of(access, lane),
            issuer,
            agent.is_async,
            self._gap(
                access, earlier, Conflicts(*(column[chosen : chosen + 1] for column in found))
            ),
            self._any_follows(warp + issuer.rank * self._actors.threads, stamp),
            self._hand_over(stamp, earlier, agent.team.rank),
            self._poll_before(stamp, earlier),
        )

    def _poll_before(self, stamp: int, earlier: Event) -> AccessSite | None:
        runs = self._seen.runs[earlier.cluster, earlier.actor.rank]
        polls = [
            site for site, run in runs.items() if site.polls and run.time <= stamp >> TIME_SHIFT
        ]
        return None if earlier.site.writes else max(polls, key=lambda x: runs[x].time, default=None)

    def _farthest(self, access: Access, found: Conflicts) -> int:
        """The conflict between the most distant threads, as what orders it orders the others."""
        actors, team = self._actors, access.agent.team
        theirs = actors.owners[found.stamps & ACTOR]
        ours = team.threads[0 if access.agent.is_async else found.lanes]
        distances = [
            self._clocks.time.clusters_of(found.stamps) != self._clocks.cluster,
            actors.ranks[found.stamps & ACTOR] != team.rank,
            (theirs < 0) | (theirs % actors.threads >> 5 != ours % actors.threads >> 5),
        ]
        return next((int(is_far.argmax()) for is_far in distances if is_far.any()), 0)

    def _any_follows(self, threads: NDArray, stamp: int) -> bool:
        return bool(self._clocks.follow(threads, Plane.VISIBLE, np.full(len(threads), stamp)).any())

    def _gap(self, access: Access, earlier: Event, found: Conflicts) -> Gap:
        if self._detector.knows(access.agent, Plane.VISIBLE, found)[0]:
            return Gap.NO_PROXY_FENCE
        if earlier.site.ordering and access.site.ordering:
            return Gap.UNLIKE_ATOMICS
        is_executed = self._detector.knows(access.agent, Plane.EXECUTED, found)[0]
        return Gap.NOT_VISIBLE if is_executed else Gap.NO_ORDER

    def _hand_over(self, stamp: int, earlier: Event, rank: int) -> HandOver | None:
        """The likeliest pair of an atomic write in the earlier block and a read in the later."""
        cluster, time = self._clocks.cluster, stamp >> TIME_SHIFT
        signals = self._seen.runs[earlier.cluster, earlier.actor.rank]
        pairs = [
            (signal_site, signal, wait_site, wait)
            for signal_site, signal in signals.items()
            for wait_site, wait in self._seen.runs[cluster, rank].items()
            if signal_site.writes and wait_site.observes and signal.buffer == wait.buffer
            if (earlier.cluster, signal.thread) != (cluster, wait.thread)
            if earlier.site is not signal_site
        ]
        if not pairs:
            return None
        signal_site, signal, wait_site, wait = min(
            pairs, key=lambda pair: (pair[1].time < time, pair[1].time, -pair[3].time)
        )
        assert signal.known is not None and signal_site.ordering is not None
        scope = Scope.BLOCK if earlier.actor.rank == rank else Scope.CLUSTER
        scope = scope if earlier.cluster == cluster else Scope.GPU
        follows, *fenced = (signal.known[:, stamp & ACTOR] >= time).tolist()
        others = {site for runs in self._seen.runs.values() for site in runs} - {
            signal_site,
            wait_site,
        }
        relaxed = [
            s for s in others if s.ordering and not (s.ordering.acquires or s.ordering.releases)
        ]
        return HandOver(
            Event(earlier.cluster, self._actors.identify(signal.thread), signal_site),
            Event(cluster, self._actors.identify(wait.thread), wait_site),
            signal_is_later=signal.time >= time,
            signaller_follows=follows,
            is_released=signal_site.ordering.releases or bool(fenced and fenced[scope]),
            is_acquired=self._any_follows(np.array([wait.thread]), stamp),
            passes_early=wait.passes_early,
            relaxed_relays=tuple(relaxed),
        )
