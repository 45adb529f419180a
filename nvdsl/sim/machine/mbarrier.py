"""An mbarrier: its phases, and the arrivals and bytes that complete them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nvdsl.core import hopper
from nvdsl.core.errors import KernelError, MemoryAccessError, SourceLine
from nvdsl.sim import reports
from nvdsl.sim.machine.strand import Strand
from nvdsl.sim.memory.clocks import Kind, Site
from nvdsl.sim.memory.spaces import shared_target
from nvdsl.sim.reports import count_text, lines_text
from nvdsl.sim.values import Array

if TYPE_CHECKING:
    from nvdsl.sim.machine.block import Block


@dataclass
class Phase:
    clock: Array
    arrivals: int = 0
    expected_bytes: int = 0
    sent_bytes: int = 0
    arrival_lines: list[SourceLine | None] = field(default_factory=list)
    copy_lines: list[SourceLine | None] = field(default_factory=list)
    arrivers: list[tuple[int, int]] = field(default_factory=list)  # an actor and a time for each
    completed_at: int = 0
    # The last wait that passed in this phase, by each warpgroup's leading strand: time and line.
    passed: dict[int, tuple[int, Strand, SourceLine | None]] = field(default_factory=dict)


class Mbarrier:
    def __init__(self, block: Block, address: int, line: SourceLine | None) -> None:
        self.block = block
        self.address = address
        self.clocks = block.cluster.clocks
        if len(block.mbarriers) == self.clocks.actors.mbarriers:
            limit = len(block.mbarriers)
            raise KernelError(f"the simulator follows at most {limit} mbarriers in a block", line)
        self.actor: int = block.actor(Kind.MBARRIER, len(block.mbarriers))
        self.count = 0  # until it is initialised
        self.initialised_at = 0
        self.init_stamp = 0
        self.init_fenced = False
        self.waiting: list[Strand] = []
        self.number = 0  # of the current phase
        self.phase = Phase(self.clocks.blank())
        self.past: list[Phase] = []  # the last three
        # For reports: each warp's last wait, as its line, its parity and the phase it proves.
        self.last_waits: dict[int, tuple[SourceLine | None, int, int]] = {}

    @staticmethod
    def at(strand: Strand, pointer: int, site: Site) -> Mbarrier:
        block, address = shared_target(strand, pointer, site)
        if address not in block.mbarriers:
            block.shared.check_range(strand, site, address, address + hopper.MBARRIER_BYTES)
            if address % hopper.MBARRIER_BYTES:
                raise MemoryAccessError(
                    f"an mbarrier at shared address {address:,} is not aligned to 8 bytes",
                    site.line,
                )
            block.mbarriers[address] = Mbarrier(block, address, site.line)
        return block.mbarriers[address]

    @property
    def name(self) -> str:
        return self.block.shared.mbarrier_name(self.address)

    def initialise(self, strand: Strand, lane: int, count: int, site: Site) -> None:
        hopper.check_arrival_count(count, site.line)
        self.count, self.number, self.past = count, 0, []
        self.phase = Phase(self.clocks.blank())
        self.init_stamp = self.clocks.time.now | site.bits | int(strand.actors[lane])
        self.initialised_at = self.clocks.time.tick()
        self.init_fenced = False
        self.clocks.learn(strand.lane_rows[lane], self.actor, self.initialised_at)
        self.block.cluster.wake_all(self.waiting)

    def is_usable(self, strand: Strand, lanes: Array, site: Site) -> bool:
        """Check that `lanes` see the initialisation, or sleep until there is one."""
        if not self.count:
            strand.wait(self.waiting, lambda: f"for {self.name}, which nothing has initialised")
            return False
        unaware = self.clocks.table[strand.lane_rows[lanes], self.actor] < self.initialised_at
        if unaware.any():
            raise reports.unseen_initialisation(self, strand, lanes[unaware.argmax()], site)
        return True

    def expect(self, size: int, site: Site) -> None:
        hopper.check_byte_count(size, site.line)
        self.phase.expected_bytes += size

    def arrive(
        self, strand: Strand, lanes: Array, site: Site, count: int = 1, size: int = 0
    ) -> None:
        """Each of `lanes` expects `size` bytes, then arrives `count` times."""
        hopper.check_arrival_count(count, site.line)
        hopper.check_byte_count(size, site.line)
        if strand.block is not self.block:
            self.block.visit(strand.actors[lanes], site.bits, self.address)
        while len(lanes):
            phase = self.phase
            room = (self.count - phase.arrivals) // count
            if not room:
                raise KernelError(
                    f"{self.name} gets more than the {count_text(self.count, 'arrival')} that it "
                    f"expects in phase {self.number}; {self._shortfall(site.line)}",
                    site.line,
                )
            now, lanes = lanes[:room], lanes[room:]
            phase.arrivals += count * len(now)
            phase.expected_bytes += size * len(now)
            phase.arrival_lines.append(site.line)
            phase.arrivers.append((int(strand.actors[now[0]]), self.clocks.time.now))
            self.clocks.release(strand, phase.clock, now)
            self._complete_if_full()

    def deliver(self, strand: Strand, lane: int, size: int, site: Site) -> None:
        """A lane's copy has written `size` bytes, with stamps of this barrier's actor."""
        self.clocks.release(strand, self.phase.clock, [lane])
        self.block.visit(self.actor, site.bits, self.address)
        self.phase.sent_bytes += size
        self.phase.copy_lines.append(site.line)
        self._complete_if_full()

    def _complete_if_full(self) -> None:
        phase, cluster = self.phase, self.block.cluster
        if phase.arrivals == self.count and phase.sent_bytes == phase.expected_bytes:
            self._check_passed_waits()
            phase.completed_at = phase.clock[self.actor] = self.clocks.time.tick()
            self.past = [*self.past[-2:], phase]
            self.phase = Phase(self.clocks.blank())
            self.number += 1
            cluster.run.changes += 1
            cluster.wake_all(self.waiting)

    def _check_passed_waits(self) -> None:
        """A wait that could come after this phase's end would find its parity gone, and hang."""
        cluster = self.block.cluster
        for warpgroup, (time, strand, line) in self.phase.passed.items():
            threads = self.phase.clock[self.block.actor(Kind.THREAD, 0) :][: self.block.size]
            if threads[warpgroup * hopper.WARPGROUP_SIZE :][: hopper.WARPGROUP_SIZE].max() < time:
                cluster.suspicion = cluster.suspicion or reports.lapped(self, strand, line)

    def try_wait(self, strand: Strand, parity: int, site: Site) -> bool:
        """If the phase of this parity is over, order the strand after it."""
        if self.number & 1 == parity:
            return False
        # A parity does not tell a phase from the one two before it. Unless the strand is
        # ordered after the phase between them, only timing has kept the wait from passing early.
        back = 1 if self.number < 2 or self._is_known(strand, self.past[-2]) else 3
        if back <= len(self.past):
            self.clocks.acquire(strand, self.past[-back].clock)
        passed, warpgroup = self.phase.passed, int(strand.threads[0]) // hopper.WARPGROUP_SIZE
        if warpgroup not in passed or passed[warpgroup][1].threads[0] == strand.threads[0]:
            passed[warpgroup] = self.clocks.time.now, strand, site.line
        warps = set(strand.warps.tolist())
        self.last_waits |= dict.fromkeys(warps, (site.line, parity, self.number - back))
        return True

    def _is_known(self, strand: Strand, phase: Phase) -> bool:
        clocks = self.clocks.table[strand.clock_rows]
        if clocks[:, self.actor].max() >= phase.completed_at:
            return True
        return not phase.sent_bytes and all(
            actor in strand.actors or clocks[:, actor].max() >= time
            for actor, time in phase.arrivers
        )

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
            missing.append(
                f"it expects {expected}, {came if phase.arrivals else reports.NONE_CAME}"
            )
        if phase.sent_bytes != phase.expected_bytes:
            sent = f"{phase.sent_bytes:,} were sent by {lines_text(phase.copy_lines, line)}"
            sent = sent if phase.sent_bytes else "none were sent"
            missing.append(f"it expects {phase.expected_bytes:,} bytes, {sent}")
        return "; ".join(missing)
