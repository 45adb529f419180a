"""Runs a launch's clusters, and the strands in each, until all exit or none can move."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import Error, MemoryAccessError, RaceError
from nvdsl.core.residency import Residency, resident_clusters
from nvdsl.sim.machine.block import Cluster
from nvdsl.sim.machine.deadlock import deadlock
from nvdsl.sim.machine.decode import Code
from nvdsl.sim.machine.grid import Grid
from nvdsl.sim.machine.progress import Progress
from nvdsl.sim.machine.strand import Queues, Strand
from nvdsl.sim.machine.waiting import GONE, RETRY, wake_all
from nvdsl.sim.values import Registers
from nvdsl.sim.wording import count_text

_ROUNDS_PER_SLICE = 256
_LEAST_POLLS = 64


class StrandScheduler:
    def __init__(
        self, grid: Grid, code: Code, registers: Registers, residency: Residency, seed: int
    ) -> None:
        self._grid, self._code, self._registers, self._residency = grid, code, registers, residency
        self._seed, self._random = seed, random.Random(seed)
        self._progress = Progress(grid.kernel.name, grid.clusters, grid.cluster_size)
        # A kernel without roles or asynchrony runs fastest with a whole block in step.
        by_warpgroup = grid.uses("nvvm.wgmma", "nvvm.mbarrier", "nvvm.setmaxregister")
        self._strand_size = hopper.WARPGROUP_SIZE if by_warpgroup else grid.threads

    def run(self) -> None:
        grid = self._grid
        try:
            with self._progress:
                self._run_clusters()
        except Error as error:
            # Junk that was read explains a later fault, unless a race explains the junk.
            if isinstance(grid.suspicion, MemoryAccessError) and type(error) is not RaceError:
                if error is not grid.suspicion:
                    raise grid.suspicion from error
            raise
        if grid.suspicion:
            raise grid.suspicion

    def _starting_order(self) -> Iterator[int]:
        """Any seed but 0 shuffles the first wave, whose clusters a card starts all at once."""
        grid = self._grid
        wave = list(range(min(grid.clusters, resident_clusters(grid.cluster_size))))
        if self._seed:
            self._random.shuffle(wave)
        yield from wave
        yield from range(len(wave), grid.clusters)

    def _run_clusters(self) -> None:
        """Run one cluster at a time, and start another beside it only while it spins."""
        stalled: list[Queues] = []
        order, unstarted = self._starting_order(), self._grid.clusters
        while stalled or unstarted:
            if unstarted and (not stalled or self._residency.holds(len(stalled) + 1)):
                queues = self._start(next(order))
                unstarted -= 1
            elif any(self._may_move(queues, len(stalled)) for queues in stalled):
                queues = stalled.pop(0)
            else:
                raise self._grid.suspicion or deadlock(stalled[0], self._unstarted_text(unstarted))
            if self._run_slice(queues):
                queues.cluster.dismantle()
                self._progress.advance()
            else:
                stalled.append(queues)

    def _unstarted_text(self, clusters: int) -> str:
        if not clusters:
            return ""
        size = self._grid.cluster_size
        return (
            f"{count_text(clusters * size, 'block')} cannot start until a running one exits: "
            f"{self._residency.explain()}. Launch at most {self._residency.clusters * size:,}; "
            "nv.kernel(cooperative=True) refuses a grid that does not fit."
        )

    def _start(self, number: int) -> Queues:
        queues = Queues(Cluster(self._grid, number))
        for block in queues.cluster.blocks:
            for first in range(0, block.size, self._strand_size):
                threads = np.arange(first, min(first + self._strand_size, block.size))
                Strand(queues, block, threads, self._registers.copy()).wake()
        return queues

    def _may_move(self, queues: Queues, stalled: int) -> bool:
        """Clusters that all poll in vain share their patience."""
        for strand in (strand for strand in queues.blocked if strand in queues.spinning):
            share = max(strand.patience // stalled, _LEAST_POLLS) if strand.polls else math.inf
            if strand.seen_changes != self._grid.changes or strand.idle < min(
                strand.patience, share
            ):
                return True
        return False

    def _run_slice(self, queues: Queues) -> bool:
        """Run the cluster until it has exited, which returns True, or only spins."""
        grid, cluster = self._grid, queues.cluster
        grid.time.switch_to(cluster.number)
        for _ in range(_ROUNDS_PER_SLICE):
            changes = grid.changes
            wake_all(queues.spinning)
            self._run_ready(queues)
            if cluster.live and not queues.spinning:
                raise deadlock(queues)
            if changes == grid.changes or not cluster.live:
                break
        return not cluster.live

    def _run_ready(self, queues: Queues) -> None:
        ready, joins = queues.ready, queues.joins
        while ready or joins:
            if ready:
                self._run(ready.pop(int(self._random.random() * len(ready))))
                self._progress.poll()
            else:  # the lanes that a join waits for cannot move, so the others go on alone
                join, _ = joins.popitem()
                join.resume().wake()

    def _run(self, strand: Strand) -> None:
        code, registers, pc = self._code, strand.registers, strand.pc
        steps = code.tracking_steps if strand.block.undefined else code.steps
        while True:
            outcome = steps[pc](strand, registers)
            if outcome is None:
                pc += 1
            elif outcome >= 0:
                pc = outcome
            else:
                if outcome != GONE:
                    strand.pc = pc if outcome == RETRY else pc + 1
                    strand.line = code.lines[pc]
                return
