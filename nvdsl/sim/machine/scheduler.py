"""One launch: runs its clusters, and the strands in each, until all exit or none can move."""

from __future__ import annotations

import math
import random
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import Error, MemoryAccessError, RaceError
from nvdsl.core.hopper import Dim3
from nvdsl.core.program import Launch
from nvdsl.sim import reports
from nvdsl.sim.machine.block import Cluster, unravel
from nvdsl.sim.machine.decode import Code
from nvdsl.sim.machine.progress import Progress
from nvdsl.sim.machine.strand import GONE, RETRY, Strand
from nvdsl.sim.memory.atomics import Flag
from nvdsl.sim.memory.banks import BankConflicts
from nvdsl.sim.memory.clocks import Actors, Site, Time
from nvdsl.sim.memory.spaces import ALLOCATION_SHIFT, Allocation
from nvdsl.sim.values import Array

MULTIPROCESSORS = 132
_UNDECLARED_MBARRIERS = 64
_ROUNDS_PER_TURN = 256
_SHARED_BYTES_PER_SM = 233_472


class Run:
    def __init__(
        self,
        launch: Launch,
        code: Code,
        registers: list[Any],
        allocations: Mapping[int, Allocation],
        seed: int,
        banks: BankConflicts | None,
    ) -> None:
        self.launch, self.kernel, self.code = launch, launch.kernel, code
        self.registers = registers
        self.banks = banks
        self._allocations = allocations
        self._random = random.Random(seed)
        self.threads = math.prod(launch.block)
        self.cluster_size = math.prod(self.kernel.cluster)
        x, y, z = (n // size for n, size in zip(launch.grid, self.kernel.cluster, strict=True))
        self.cluster_grid: Dim3 = x, y, z
        self.clusters = x * y * z
        # A kernel without roles or asynchrony runs fastest with a whole block in step.
        self.by_warpgroup = code.uses("nvvm.wgmma", "nvvm.mbarrier", "nvvm.setmaxregister")
        declared = sum(buffer.size for buffer in self.kernel.shared if buffer.kind == "mbarriers")
        mbarriers = declared // hopper.MBARRIER_BYTES + _UNDECLARED_MBARRIERS
        self.actors = Actors(
            self.threads, mbarriers * code.uses("nvvm.mbarrier"), self.cluster_size
        )
        self.time = Time()
        self.changes = 0  # counts whatever could end a spin: writes and completed phases
        self.flags: dict[Any, Flag] = {}
        self._turn_starts: list[int] = []  # when a cluster began to run,
        self._turn_owners: list[int] = []  # and which

    def block_id(self, cluster: int, rank: int) -> Dim3:
        shape = self.kernel.cluster
        places = zip(unravel(cluster, self.cluster_grid), shape, unravel(rank, shape), strict=True)
        x, y, z = (outer * size + inner for outer, size, inner in places)
        return x, y, z

    def allocation(self, address: int, site: Site) -> Allocation:
        found = self._allocations.get(address >> ALLOCATION_SHIFT)
        if found is None:
            raise MemoryAccessError(f"address {address:#x} lies in no live array", site.line)
        return found

    def cluster_of(self, stamp: int) -> int:
        return self._turn_owners[bisect_right(self._turn_starts, stamp) - 1]

    def unordered_across(self, cluster: Cluster, stamps: Array, within: Array) -> Array:
        """Which `stamps` the cluster does not follow. `within` answers for its own."""
        distinct, places = np.unique(stamps, return_inverse=True)
        owners = [self.cluster_of(stamp) for stamp in distinct.tolist()]
        late = distinct > [cluster.heard.get(owner, 0) for owner in owners]
        return np.where(np.equal(owners, cluster.number)[places], within, late[places])

    @property
    def resident_clusters(self) -> int:
        """The most that the GPU could hold at once, were registers no limit."""
        by_memory = _SHARED_BYTES_PER_SM // (self.kernel.shared_bytes + 1024)
        blocks = max(1, min(32, 2048 // self.threads, by_memory))
        return blocks * MULTIPROCESSORS // self.cluster_size

    def finish(self) -> None:
        """Run one cluster at a time, and start another beside it only while it spins."""
        stalled: list[Cluster] = []
        started = 0
        with Progress(self.kernel.name, self.clusters, self.cluster_size) as self._progress:
            while stalled or started < self.clusters:
                if started < self.clusters and len(stalled) < self.resident_clusters:
                    cluster = Cluster(self, started)
                    started += 1
                elif any(self._may_move(waiting) for waiting in stalled):
                    cluster = stalled.pop(0)
                else:
                    raise stalled[0].suspicion or reports.deadlock(stalled, self.clusters - started)
                if self._take_turn(cluster):
                    cluster.dismantle()
                    self._progress.advance()
                else:
                    stalled.append(cluster)

    def _may_move(self, cluster: Cluster) -> bool:
        return any(s.seen_changes != self.changes or s.patience for s in cluster.spinning)

    def _take_turn(self, cluster: Cluster) -> bool:
        """Run the cluster until it has exited, which returns True, or only spins."""
        self.time.tick()
        cluster.running_since = self.time.now
        self._turn_starts.append(self.time.now)
        self._turn_owners.append(cluster.number)
        try:
            for _ in range(_ROUNDS_PER_TURN):
                changes = self.changes
                cluster.wake_all(cluster.spinning)
                self._run_ready(cluster)
                if cluster.live and not cluster.spinning:
                    raise reports.deadlock([cluster])
                if changes == self.changes or not cluster.live:
                    break
        except Error as error:
            # Junk that was read explains a later fault, unless a race explains the junk.
            if isinstance(cluster.suspicion, MemoryAccessError) and type(error) is not RaceError:
                raise cluster.suspicion from error
            raise
        if cluster.suspicion and not cluster.live:
            raise cluster.suspicion
        return not cluster.live

    def _run_ready(self, cluster: Cluster) -> None:
        ready, joins = cluster.ready, cluster.joins
        while ready or joins:
            if ready:
                self._run(ready.pop(int(self._random.random() * len(ready))))
                self._progress.poll()
            else:  # the lanes that a join waits for cannot move, so the others go on alone
                join, _ = joins.popitem()
                cluster.wake(join.resume())

    def _run(self, strand: Strand) -> None:
        steps, registers, pc = self.code.steps, strand.registers, strand.pc
        while True:
            outcome = steps[pc](strand, registers)
            if outcome is None:
                pc += 1
            elif outcome >= 0:
                pc = outcome
            else:
                if outcome != GONE:
                    strand.pc = pc if outcome == RETRY else pc + 1
                    strand.line = self.code.lines[pc]
                return
