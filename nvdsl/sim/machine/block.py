"""The state of a running cluster, its blocks and their warpgroups."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import Error, SourceLine
from nvdsl.core.hopper import Dim3
from nvdsl.sim import reports
from nvdsl.sim.machine.barriers import Barrier, ClusterBarrier
from nvdsl.sim.machine.mbarrier import Mbarrier
from nvdsl.sim.machine.strand import Join, Strand
from nvdsl.sim.memory.clocks import ACTOR, START, Clocks, Kind
from nvdsl.sim.memory.spaces import SharedMemory
from nvdsl.sim.values import Array, Local

if TYPE_CHECKING:
    from nvdsl.sim.machine.scheduler import Run


def unravel(number: Any, shape: Dim3) -> tuple[Any, Any, Any]:
    """The x, y and z of a linear id."""
    return number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])


@dataclass
class Warpgroup:
    """A warpgroup's registers and its wgmmas, which are numbered from 1 and finish in order."""

    actor: int
    registers: int
    issued: int = 0
    committed: int = 0
    retired: int = 0
    lines: dict[int, SourceLine | None] = field(default_factory=dict)  # of those in flight
    groups: deque[tuple[int, Array]] = field(default_factory=deque)  # the last wgmma, and a clock
    fenced: bool = False  # a wgmma.fence has run since the last wait
    last_wait: tuple[SourceLine | None, int] | None = None


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        run = cluster.run
        shape = run.kernel.cluster
        self.cluster = cluster
        self.rank = rank
        self.id = run.block_id(cluster.number, rank)
        self.id_in_cluster = unravel(rank, shape)
        self.size = run.threads
        self.first_row = rank * run.actors.warps
        self.shared = SharedMemory(self)
        self.locals: dict[int, Local] = {}
        self.running = np.ones(self.size, bool)
        self.live = self.size
        self.mbarriers: dict[int, Mbarrier] = {}
        self.barriers: dict[int, Barrier] = {}
        self.gathering: list[Strand] = []
        registers = run.kernel.entry_registers or hopper.entry_registers(self.size)
        self.warpgroups = [
            Warpgroup(self.actor(Kind.WGMMA, number), registers)
            for number in range(-(-self.size // hopper.WARPGROUP_SIZE))
        ]
        self.spare_registers = 0
        self.wants_registers: list[Strand] = []
        self.store_groups: dict[int, list[int]] = {}  # when each thread committed bulk stores
        # The last access by each actor that this block must outlive, as its stamp and address.
        self.visits: dict[int, tuple[int, int]] = {}

    @cached_property
    def copy_groups(self) -> Array:
        """When each thread committed its latest `cp.async` groups, newest first."""
        return np.zeros((16, self.size), np.int64)

    def actor(self, kind: Kind, index: Any) -> Any:
        return self.cluster.clocks.actors.number(self.rank, kind, index)

    def start(self) -> None:
        run = self.cluster.run
        step = hopper.WARPGROUP_SIZE if run.by_warpgroup else self.size
        for first in range(0, self.size, step):
            threads = np.arange(first, min(first + step, self.size))
            self.cluster.wake(Strand(self, threads, run.registers.copy(), 0, None))

    def has_started_for(self, visitor: Strand) -> bool:
        """Whether a strand of another block can know that this one runs."""
        first, clocks = self.actor(Kind.THREAD, 0), self.cluster.clocks
        seen = clocks.table[visitor.clock_rows, first : first + self.size].max(axis=1)
        return bool(self.cluster.barrier.waited_for_by(visitor) or (seen > START).all())

    def visit(self, actors: Any, site_bits: int, address: int) -> None:
        """Note an access from another block or from a copy, which this block must outlive."""
        stamp = self.cluster.run.time.now | site_bits
        for actor in np.atleast_1d(actors).tolist():
            if not self.live:
                raise reports.early_exit(self, stamp | actor, address)
            self.visits[actor] = stamp | actor, address

    def exit(self, strand: Strand) -> None:
        self.running[strand.columns] = False
        self.live -= strand.size
        strand.registers.clear()
        for barrier in self.barriers.values():
            barrier.complete_if_full()
        self.cluster.wake_all(self.gathering)
        self.cluster.barrier.complete_if_full()
        if self.live:
            return
        rows = slice(self.first_row, self.first_row + self.cluster.clocks.actors.warps)
        for stamp, address in self.visits.values():
            if stamp > self.cluster.clocks.table[rows, stamp & ACTOR].max():
                raise reports.early_exit(self, stamp, address)


class Cluster:
    def __init__(self, run: Run, number: int) -> None:
        self.run = run
        self.number = number
        self.clocks = Clocks(run.actors, run.actors.warps * run.cluster_size, run.time)
        self.ready: list[Strand] = []
        self.blocked: dict[Strand, None] = {}
        self.spinning: list[Strand] = []  # blocked too, but free to try again
        self.joins: dict[Join, None] = {}  # at which some lanes wait for the rest
        self.blocks = [Block(self, rank) for rank in range(run.cluster_size)]
        self.barrier = ClusterBarrier(self)
        self.running_since = 0  # no other cluster has run from this time on
        self.heard: dict[int, int] = {}  # up to when it is ordered after each other cluster
        # A fault that is raised at the end, unless a later one explains it better.
        self.suspicion: Error | None = None
        for block in self.blocks:
            block.start()

    @property
    def live(self) -> int:
        return sum(block.live for block in self.blocks)

    def dismantle(self) -> None:
        """Free the memory now: the collector of cycles does not know how large arrays are."""
        for part in (*self.blocks, self):
            vars(part).clear()

    def wake(self, strand: Strand) -> None:
        self.blocked.pop(strand, None)
        self.ready.append(strand)

    def wake_all(self, queue: list[Strand]) -> None:
        for strand in queue:
            self.wake(strand)
        queue.clear()
