"""`cp.async`: copies from global to shared memory that each thread starts for itself."""

from __future__ import annotations

import numpy as np

from nvdsl.core.errors import KernelError
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.undefined import marks_of
from nvdsl.sim.machine.waiting import RETRY
from nvdsl.sim.memory.actors import Kind, Ordering, Scope
from nvdsl.sim.memory.conflicts import Agent
from nvdsl.sim.values import Registers, spread, uniform, varies


@handles("nvvm.cp.async.shared.global")
def _copy(op: Op) -> Step:
    target, source, size = op.operand("dst"), op.operand("src"), op.attribute("size").value
    wanted, read, write = op.operand("cpSize", size), op.site("reads"), op.site("writes")
    causes = op.decoder.code.causes

    def require_defined(strand: Strand, r: Registers) -> None:
        """A copy that reads nothing may have any source."""
        of_source = marks_of(strand, source) * (r[wanted] != 0)
        causes.require_defined(
            strand, np.maximum(marks_of(strand, target, wanted), of_source), read.line
        )

    op.rule = require_defined

    def step(strand: Strand, r: Registers) -> None:
        agent = Agent(strand.team, strand.actors(Kind.CP_ASYNC))
        sources, counts = access.lane_addresses(strand, r[source]), spread(r[wanted], strand.size)
        data = np.zeros((strand.size, size), np.uint8)
        for count in set(counts.tolist()) - {0}:  # the rest of each copy is filled with zeros
            if not 0 < count <= size:
                raise KernelError(f"a cp.async of {size} bytes is told to read {count}", read.line)
            lanes = (counts == count).nonzero()[0]
            part = strand.model.agent_of_lanes(agent, lanes)
            data[lanes, :count] = access.load_bytes(strand, part, read, sources[lanes], count, size)
        targets = access.lane_addresses(strand, r[target])
        access.count_banks(strand, agent, write, targets, size)
        access.store_bytes(strand, agent, write, targets, data, size)

    return step


@handles("nvvm.cp.async.commit.group")
def _commit(op: Op) -> Step:
    def step(strand: Strand, r: Registers) -> None:
        groups = strand.block.copy_groups
        groups[1:, strand.columns] = groups[:-1, strand.columns]
        groups[0, strand.columns] = strand.grid.time.tick()

    return step


@handles("nvvm.cp.async.wait.group")
def _wait(op: Op) -> Step:
    pending = op.attribute("n").value

    def step(strand: Strand, r: Registers) -> None:
        groups = strand.block.copy_groups
        if pending < len(groups) and strand.grid.actors.has(Kind.CP_ASYNC):
            strand.model.wait_for_own(strand.actors(Kind.CP_ASYNC), groups[pending, strand.columns])

    return step


@handles("nvvm.cp.async.mbarrier.arrive")
def _arrive(op: Op) -> Step:
    (address,), site, pc = op.operands, op.site("arrives on"), op.decoder.next_step
    counts = op.has("noinc") and str(op.attribute("noinc")) not in ("false", "0")

    def step(strand: Strand, r: Registers) -> int | None:
        pointer = uniform(r[address])
        if varies(pointer):
            return strand.split_by(pc, pointer)
        mbarrier = access.mbarrier_at(strand, int(pointer), site)
        if not mbarrier.is_usable(strand, strand.team, site):
            return RETRY
        if strand.grid.actors.has(Kind.CP_ASYNC):
            copies, now = strand.actors(Kind.CP_ASYNC), strand.grid.time.tick()
            strand.model.complete(mbarrier.phase.released, copies, now)
        if counts:  # this arrive covers the copies, and nothing else that the thread has written
            mbarrier.arrive(strand.team, site, Ordering(Scope.BLOCK), strand.grid.time.now)
        return None

    return step
