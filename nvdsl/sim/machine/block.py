"""The state of a running cluster, its blocks and their warpgroups."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import KernelError, MemoryAccessError, SourceLine
from nvdsl.sim.machine.barriers import Barrier, ClusterBarrier
from nvdsl.sim.machine.grid import Grid, unravel
from nvdsl.sim.machine.mbarrier import MbarrierState
from nvdsl.sim.machine.waiting import Waiter
from nvdsl.sim.memory.actors import AccessSite, Kind
from nvdsl.sim.memory.model import MemoryModel
from nvdsl.sim.memory.spaces import SharedMemory
from nvdsl.sim.values import Local, NDArray

_COPY_GROUPS_KEPT = 64


@dataclass
class WarpgroupState:
    """A warpgroup's registers and its wgmmas, which are numbered from 1 and finish in order."""

    actor: int
    registers: int
    issued: int = 0
    committed: int = 0
    retired: int = 0
    lines: dict[int, SourceLine | None] = field(default_factory=dict)  # of those in flight
    groups: deque[tuple[int, int]] = field(default_factory=deque)  # the last wgmma, and the time
    fenced: bool = False  # a wgmma.fence has run since the last wait
    last_wait: tuple[SourceLine | None, int] | None = None
    last_setmaxnreg: tuple[SourceLine | None, int] | None = None  # with its time


class BlockState:
    def __init__(
        self, grid: Grid, model: MemoryModel, cluster: int, rank: int, running: NDArray
    ) -> None:
        self._grid, self._model = grid, model
        self.rank = rank
        self.id = grid.block_id(cluster, rank)
        self.id_in_cluster = unravel(rank, grid.kernel.cluster)
        self.size = grid.threads
        self.shared = SharedMemory(rank, grid.kernel.shared_bytes, grid.kernel.shared)
        self.locals: dict[int, Local] = {}
        self.running = running
        self.live = self.size
        self.mbarriers: dict[int, MbarrierState] = {}
        self.barriers: dict[int, Barrier] = {}
        registers = grid.kernel.entry_registers or hopper.entry_registers(self.size)
        self.warpgroups = [
            WarpgroupState(self.first_actor(Kind.WGMMA) + number, registers)
            for number in range(-(-self.size // hopper.WARPGROUP_SIZE))
        ]
        self.spare_registers = 0
        self.wants_registers: list[Waiter] = []
        self.store_groups: dict[int, list[int]] = {}  # when each thread committed bulk stores
        self.last_accesses = np.zeros(self.size, np.int64)  # the time of each thread's
        # By register, for each thread: why it holds no defined value, or 0. See `undefined`.
        self.undefined: dict[int, NDArray] = {}
        self.has_waited_for_previous_kernel = False
        self.allows_next_kernel_early = False

    @cached_property
    def copy_groups(self) -> NDArray:
        """When each thread committed its latest `cp.async` groups, newest first."""
        return np.zeros((_COPY_GROUPS_KEPT, self.size), np.int32)

    def first_actor(self, kind: Kind) -> int:
        return self._grid.actors.first(kind, self.rank)

    def barrier(self, number: int) -> Barrier:
        if number not in self.barriers:
            self.barriers[number] = Barrier(self._model, self.rank, self.running, number)
        return self.barriers[number]

    def mbarrier(self, address: int, site: AccessSite) -> MbarrierState:
        if address not in self.mbarriers:
            self._check_new_mbarrier(address, site)
            name, number = self.shared.mbarrier_name(address), len(self.mbarriers)
            mbarrier = MbarrierState(self._grid, self._model, self.rank, address, number, name)
            self.mbarriers[address] = mbarrier
        return self.mbarriers[address]

    def _check_new_mbarrier(self, address: int, site: AccessSite) -> None:
        where = f"an mbarrier at shared address {address:,}"
        if not self.shared.first <= address <= self.shared.end - hopper.MBARRIER_BYTES:
            raise MemoryAccessError(f"{where} lies outside the block's memory", site.line)
        if address % hopper.MBARRIER_BYTES:
            raise MemoryAccessError(f"{where} is not aligned to 8 bytes", site.line)
        if len(self.mbarriers) == (limit := self._grid.actors.mbarriers):
            message = f"the simulator follows at most {limit} mbarriers in a block"
            raise KernelError(message, site.line)


class Cluster:
    def __init__(self, grid: Grid, number: int) -> None:
        self.grid, self.number = grid, number
        self.model = MemoryModel(grid.order, number)
        running = np.ones((grid.cluster_size, grid.threads), bool)
        self.blocks = [BlockState(grid, self.model, number, *each) for each in enumerate(running)]
        self.barrier = ClusterBarrier(self.model, running, [block.id for block in self.blocks])

    @property
    def live(self) -> int:
        return sum(block.live for block in self.blocks)

    def dismantle(self) -> None:
        """Free the memory now: the collector of cycles does not know how large arrays are."""
        self.model.dismantle()
        for part in (*self.blocks, self):
            vars(part).clear()
