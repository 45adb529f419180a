"""`cp.async`: copies from global to shared memory that each thread starts for itself."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nvdsl.core.errors import KernelError
from nvdsl.sim.machine.decode import Op, Registers, Step, handles
from nvdsl.sim.machine.mbarrier import Mbarrier
from nvdsl.sim.machine.strand import RETRY, Strand
from nvdsl.sim.memory import spaces as memory
from nvdsl.sim.memory.clocks import Kind
from nvdsl.sim.values import spread, uniform, varies


@handles("nvvm.cp.async.shared.global")
def _copy(op: Op) -> Step:
    target, source, size = op.operand("dst"), op.operand("src"), op.attribute("size").value
    wanted, read, write = op.operand("cpSize", size), op.site("reads"), op.site("writes")

    def step(strand: Strand, r: Registers) -> None:
        agent = replace(strand.agent, actors=strand.block.actor(Kind.CP_ASYNC, strand.warps))
        sources, counts = memory.lane_addresses(strand, r[source]), spread(r[wanted], strand.size)
        data = np.zeros((strand.size, size), np.uint8)
        for count in set(counts.tolist()) - {0}:  # the rest of each copy is filled with zeros
            if not 0 < count <= size:
                raise KernelError(f"a cp.async of {size} bytes is told to read {count}", read.line)
            lanes = (counts == count).nonzero()[0]
            part = memory.agent_of_lanes(agent, lanes)
            data[lanes, :count] = memory.load_bytes(part, read, sources[lanes], count, size)
        memory.store_bytes(agent, write, memory.lane_addresses(strand, r[target]), data, size)

    return step


@handles("nvvm.cp.async.commit.group")
def _commit(op: Op) -> Step:
    def step(strand: Strand, r: Registers) -> None:
        groups = strand.block.copy_groups
        ended = groups[:, strand.columns]
        now = np.full((1, strand.size), strand.cluster.run.time.tick())
        groups[:, strand.columns] = np.concatenate([now, ended[:-1]])

    return step


@handles("nvvm.cp.async.wait.group")
def _wait(op: Op) -> Step:
    pending = op.attribute("n").value

    def step(strand: Strand, r: Registers) -> None:
        groups = strand.block.copy_groups
        if pending < len(groups):
            actors = strand.block.actor(Kind.CP_ASYNC, strand.warps)
            table = strand.cluster.clocks.table
            np.maximum.at(table, (strand.lane_rows, actors), groups[pending, strand.columns])

    return step


@handles("nvvm.cp.async.mbarrier.arrive")
def _arrive(op: Op) -> Step:
    (address,), site, pc = op.operands, op.site("arrives on"), op.decoder.next_step
    counts = op.has("noinc") and str(op.attribute("noinc")) not in ("false", "0")

    def step(strand: Strand, r: Registers) -> int | None:
        pointer, lanes = uniform(r[address]), np.arange(strand.size)
        if varies(pointer):
            return strand.split_by(pc, pointer)
        mbarrier = Mbarrier.at(strand, int(pointer), site)
        if not mbarrier.is_usable(strand, lanes, site):
            return RETRY
        actors = strand.block.actor(Kind.CP_ASYNC, strand.warps)
        mbarrier.phase.clock[actors] = strand.cluster.run.time.tick()
        if counts:
            mbarrier.arrive(strand, lanes, site)
        return None

    return step
