"""An mbarrier: its phases, and the arrivals and bytes that complete them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import DeadlockError, KernelError, RaceError, SourceLine
from nvdsl.sim.machine.grid import Grid
from nvdsl.sim.machine.waiting import Waiter, wake_all
from nvdsl.sim.memory.actors import AccessSite, Kind, Ordering
from nvdsl.sim.memory.clocks import Team
from nvdsl.sim.memory.model import Arrivals, MemoryModel
from nvdsl.sim.values import NDArray
from nvdsl.sim.wording import NONE_CAME, count_text, does, entry, lines_text, report


@dataclass
class Phase:
    released: Arrivals
    arrivals: int = 0
    expected_bytes: int = 0
    sent_bytes: int = 0
    arrival_lines: list[SourceLine | None] = field(default_factory=list)
    copy_lines: list[SourceLine | None] = field(default_factory=list)
    arrivers: list[tuple[int, int]] = field(default_factory=list)  # a thread and a time for each
    announced: dict[int, int] = field(default_factory=dict)  # by arriver: its last access's time
    completed_at: int = 0
    # The last wait that passed in this phase, by each warpgroup's leading strand: time and line.
    passed: dict[int, tuple[int, Waiter, SourceLine | None]] = field(default_factory=dict)


class Initialisation(NamedTuple):
    line: SourceLine | None
    thread: int  # in the cluster
    time: int


class MbarrierState:
    def __init__(
        self, grid: Grid, model: MemoryModel, rank: int, address: int, number: int, name: str
    ) -> None:
        self._grid, self._model = grid, model
        self.rank, self.address, self.name = rank, address, name
        self.actor = grid.actors.first(Kind.MBARRIER, rank) + number
        self.count = 0  # until it is initialised
        self._init = Initialisation(None, 0, 0)
        self.init_is_fenced = False
        self.waiting: list[Waiter] = []
        self.number = 0  # of the current phase
        self.phase = Phase(model.arrivals(rank))
        self._past: list[Phase] = []  # the last three
        self._last_uses: dict[Team, tuple[int, AccessSite]] = {}  # with their times
        # For reports: each warp's last wait, as its line, its parity and the phase it proves.
        self.last_waits: dict[int, tuple[SourceLine | None, int, int]] = {}

    def initialise(self, waiter: Waiter, lane: int, count: int, site: AccessSite) -> None:
        hopper.check_arrival_count(count, site.line)
        self._require_unused(waiter, lane, site)
        self.count, self.number, self._past = count, 0, []
        self.phase = Phase(self._model.arrivals(self.rank))
        thread, time = int(waiter.team.threads[lane]), self._grid.time.tick()
        self._init = Initialisation(site.line, thread, time)
        self.init_is_fenced = False
        wake_all(self.waiting)

    def _require_unused(self, waiter: Waiter, lane: int, site: AccessSite) -> None:
        """To initialise it again, a thread must follow every warp that has used it."""
        thread = self._model.subteam(waiter.team, slice(lane, lane + 1))
        for team, (time, use) in self._last_uses.items():
            if not all(self._model.comes_after(thread, int(x[0]), time)[0] for x in team.warps):
                entries = [
                    entry(f"another thread {use.verb} it", use.line),
                    entry(f"{waiter.who(lane)} initialises it again", site.line),
                ]
                barrier = "nv.sync_block()" if team.rank == self.rank else "nv.sync_cluster()"
                remedy = f"It may still be in use. Put {barrier} between the two."
                raise report(RaceError, f"race on {self.name}", entries, remedy, site.line)
        self._last_uses.clear()

    def sees_initialisation(self, team: Team) -> NDArray:
        """Through ordinary order, or through `fence.mbarrier_init` and a relaxed barrier."""
        sees, init = self._model.sees, self._init
        if (lanes := sees(team, init.thread, init.time)) is team.all_lanes:
            return lanes
        return lanes | sees(team, self.actor, init.time)

    def publish_initialisation(self, arrivals: Arrivals) -> None:
        self._model.complete(arrivals, self.actor, self._init.time)

    def is_usable(self, waiter: Waiter, team: Team, site: AccessSite) -> bool:
        """Check that a `team` of its lanes sees the initialisation, or sleep until there is one."""
        if not self.count:
            waiter.wait(self.waiting, lambda: f"for {self.name}, which nothing has initialised")
            return False
        if (self, self._init.time) not in team.follows:
            if not (sees := self.sees_initialisation(team)).all():
                unaware = team.threads[~sees]
                thread = unaware[(unaware >> 5 != self._init.thread >> 5).argmax()]
                lane = int(waiter.team.threads.searchsorted(thread))
                raise self._unseen_initialisation(waiter.who(lane), site)
            team.follows.add((self, self._init.time))
        self._last_uses[team] = self._grid.time.now, site
        return True

    def _unseen_initialisation(self, user: str, site: AccessSite) -> RaceError:
        grid = self._grid
        rank, thread = divmod(self._init.thread, grid.threads)
        who = grid.who(grid.block_id(self._model.cluster, rank), np.array([thread]))
        entries = [
            entry(f"{who} initialises it", self._init.line),
            entry(f"{user} {site.verb} it", site.line),
        ]
        barrier = "nv.sync_block()" if self._grid.cluster_size == 1 else "nv.sync_cluster()"
        remedy = f"It may be used before it is initialised. Put {barrier} between the two."
        return report(RaceError, f"race on {self.name}", entries, remedy, site.line)

    def expect(self, size: int, site: AccessSite) -> None:
        hopper.check_byte_count(size, site.line)
        self.phase.expected_bytes += size

    def arrive(
        self,
        team: Team,
        site: AccessSite,
        ordering: Ordering,
        last_access: int,
        count: int = 1,
        size: int = 0,
    ) -> None:
        """Each lane expects `size` bytes, then arrives `count` times."""
        hopper.check_arrival_count(count, site.line)
        hopper.check_byte_count(size, site.line)
        done = 0
        while done < team.size:
            phase = self.phase
            room = (self.count - phase.arrivals) // count
            if not room:
                raise KernelError(
                    f"{self.name} gets more than the {count_text(self.count, 'arrival')} that it "
                    f"expects in phase {self.number}; {self._shortfall(site.line)}",
                    site.line,
                )
            part = self._model.subteam(team, slice(done, done + room))
            done += part.size
            if self._past and self._may_spoil(part, self._past[-1]):
                self._grid.suspicion = self._grid.suspicion or self._early_arrival(site)
            phase.arrivals += count * part.size
            phase.expected_bytes += size * part.size
            phase.arrival_lines.append(site.line)
            phase.arrivers.append((int(part.threads[0]), self._grid.time.now))
            phase.announced[int(part.threads[0])] = last_access
            self._model.release(part, phase.released, ordering)
            self._complete_if_full()

    def _may_spoil(self, team: Team, phase: Phase) -> bool:
        """Whether its arrival may count in `phase`, in place of one that stands for more.

        A warpgroup that releases a stage to several blocks has finished once any of them knows.
        """
        if self._come_after(team, phase).all():
            return False
        return bool(phase.sent_bytes) or not all(
            self._model.follows_warpgroup(team, *each) for each in phase.announced.items()
        )

    def _early_arrival(self, site: AccessSite) -> RaceError:
        number, others = self.number - 1, self._past[-1].arrival_lines
        entries = [
            entry(f"phase {number} ended after {count_text(self.count, 'arrival')}", others[-1]),
            entry(
                f"one more came in phase {self.number}, but may come in phase {number}", site.line
            ),
        ]
        remedy = (
            "A wait may then pass without one of the arrivals that it is meant to see. Give "
            f"{self.name}.init() the number of all that arrive in a phase, or let this thread "
            f"follow a {self.name}.try_wait(phase) for the phase before."
        )
        return report(RaceError, f"race on {self.name}", entries, remedy, site.line)

    def deliver(self, size: int, site: AccessSite) -> None:
        """A copy has written `size` bytes, with stamps of this barrier's actor."""
        self.phase.sent_bytes += size
        self.phase.copy_lines.append(site.line)
        self._complete_if_full()

    def _complete_if_full(self) -> None:
        phase = self.phase
        if phase.arrivals == self.count and phase.sent_bytes == phase.expected_bytes:
            self._check_passed_waits()
            phase.completed_at = self._grid.time.tick()
            self._model.complete(phase.released, self.actor, phase.completed_at)
            self._past = [*self._past[-2:], phase]
            self.phase = Phase(self._model.arrivals(self.rank))
            self.number += 1
            self._grid.changes += 1
            wake_all(self.waiting)

    def _check_passed_waits(self) -> None:
        """A wait that could come after this phase's end would find its parity gone, and hang."""
        grid, first = self._grid, self._grid.actors.first(Kind.THREAD, self.rank)
        for warpgroup, (time, waiter, line) in self.phase.passed.items():
            start = warpgroup * hopper.WARPGROUP_SIZE
            threads = slice(first + start, first + min(start + hopper.WARPGROUP_SIZE, grid.threads))
            if not self._model.any_precedes(self.phase.released, threads, time):
                grid.suspicion = grid.suspicion or self._overtaken(waiter, line)

    def _overtaken(self, waiter: Waiter, line: SourceLine | None) -> DeadlockError:
        number, arrivals = self.number, lines_text(self.phase.arrival_lines, line)
        text = (
            f"{does(waiter.who(), 'waits')} for parity {~number & 1} of {self.name}\n"
            f"arrivals from {arrivals} can complete phase {number} first, which flips the parity"
        )
        remedy = (
            "The wait passed here, but hangs if it comes late. Check its parity, and that the next "
            "phase cannot complete until this wait is over."
        )
        title = f"possible deadlock in {self._grid.kernel.name}"
        return report(DeadlockError, title, [entry(text, line)], remedy, line)

    def try_wait(self, waiter: Waiter, parity: int, site: AccessSite, ordering: Ordering) -> bool:
        """If the phase of this parity is over, order the threads after it."""
        if self.number & 1 == parity:
            return False
        # A parity does not tell a phase from the one two before it. Unless a thread is ordered
        # after the phase between them, only timing has kept its wait from passing early.
        team, back = waiter.team, 1
        if self.number >= 2 and not (is_current := self._come_after(team, self._past[-2])).all():
            if is_current.any():
                self._acquire(self._model.subteam(team, is_current), 1, ordering)
            back = 3
        self._acquire(team, back, ordering)
        first = int(waiter.threads[0])
        passed, warpgroup = self.phase.passed, first // hopper.WARPGROUP_SIZE
        if warpgroup not in passed or passed[warpgroup][1].threads[0] == first:
            passed[warpgroup] = self._grid.time.now, waiter, site.line
        warps = range(first >> 5, (int(waiter.threads[-1]) >> 5) + 1)
        self.last_waits |= dict.fromkeys(warps, (site.line, parity, self.number - back))
        return True

    def _acquire(self, team: Team, back: int, ordering: Ordering) -> None:
        if back <= len(self._past):
            self._model.acquire(team, self._past[-back].released, ordering)

    def _come_after(self, team: Team, phase: Phase) -> NDArray:
        comes_after = self._model.comes_after
        lanes = comes_after(team, self.actor, phase.completed_at)
        if phase.sent_bytes or lanes.all():
            return lanes
        return lanes | np.all([comes_after(team, *arriver) for arriver in phase.arrivers], axis=0)

    def explain_wait(self, line: SourceLine | None) -> str:
        return (
            f"for phase {self.number} (parity {self.number & 1}) of {self.name}\n"
            + self._shortfall(line)
        )

    def _shortfall(self, line: SourceLine | None) -> str:
        phase, missing = self.phase, []
        if phase.arrivals != self.count:
            came = f"{phase.arrivals} came from {lines_text(phase.arrival_lines, line)}"
            expected = count_text(self.count, "arrival")
            missing.append(f"it expects {expected}, {came if phase.arrivals else NONE_CAME}")
        if phase.sent_bytes != phase.expected_bytes:
            sent = f"{phase.sent_bytes:,} were sent by {lines_text(phase.copy_lines, line)}"
            sent = sent if phase.sent_bytes else "none were sent"
            missing.append(f"it expects {phase.expected_bytes:,} bytes, {sent}")
        return "; ".join(missing)
