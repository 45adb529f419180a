"""mbarriers, in this block or a peer."""

from __future__ import annotations

import numpy as np

from nvdsl.core.errors import KernelError
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.mbarrier import MbarrierState
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.waiting import RETRY
from nvdsl.sim.memory.actors import AccessSite
from nvdsl.sim.memory.clocks import Team
from nvdsl.sim.ops.orderings import mbarrier_ordering
from nvdsl.sim.values import Registers, Value, uniform, varies


@handles("nvvm.fence.mbarrier.init")
def _fence_mbarrier_init(op: Op) -> Step:
    def step(strand: Strand, r: Registers) -> None:
        for mbarrier in strand.block.mbarriers.values():
            if mbarrier.count and not mbarrier.init_is_fenced:
                mbarrier.init_is_fenced = bool(mbarrier.sees_initialisation(strand.team).any())

    return step


@handles("nvvm.mbarrier.init")
def _init(op: Op) -> Step:
    address, count, predicate = (
        op.operand("addr"),
        op.operand("count"),
        op.operand("predicate", True),
    )
    site = op.site("initialises")

    def step(strand: Strand, r: Registers) -> None:
        for lane, (pointer, arrivals) in strand.each_lane(r[predicate], r[address], r[count]):
            access.mbarrier_at(strand, pointer, site).initialise(strand, lane, arrivals, site)

    return step


@handles("nvvm.mbarrier.inval")
def _invalidate(op: Op) -> Step:
    (address,), site = op.operands, op.site("invalidates")

    def step(strand: Strand, r: Registers) -> None:
        for _, (pointer,) in strand.each_lane(True, r[address]):
            access.mbarrier_at(strand, pointer, site).count = 0

    return step


def _uses(
    strand: Strand, site: AccessSite, predicate: Value, *values: Value
) -> list[tuple[MbarrierState, Team, list[int]]] | None:
    """The lanes that agree on an mbarrier's address and on the further `values`.

    None means that the strand now sleeps until one of the mbarriers is initialised.
    """
    values = tuple(map(uniform, values))
    if any(map(varies, values)):
        groups = [(strand.team_of(lane), row) for lane, row in strand.each_lane(predicate, *values)]
    else:
        lanes = strand.lanes_where(predicate)
        groups = [(strand.team_of(lanes), list(map(int, values)))] if len(lanes) else []
    uses = [(access.mbarrier_at(strand, row[0], site), team, row[1:]) for team, row in groups]
    return uses if all(bar.is_usable(strand, team, site) for bar, team, _ in uses) else None


@handles("nvvm.mbarrier.arrive", "nvvm.mbarrier.arrive.expect_tx", "nvvm.mbarrier.expect_tx")
def _arrive(op: Op) -> Step:
    if op.is_used:
        raise op.unsupported("the state that an arrive returns; wait on a parity instead")
    address, predicate = op.operand("addr"), op.operand("predicate", True)
    count, size = op.operand("count", 1), op.operand("txcount", 0)
    site, arrives, ordering = op.site("arrives on"), "arrive" in op.name, mbarrier_ordering(op)

    def step(strand: Strand, r: Registers) -> int | None:
        uses = _uses(strand, site, r[predicate], r[address], r[count], r[size])
        for mbarrier, team, (arrivals, expected) in uses or ():
            if (rank := mbarrier.rank) != team.rank:
                access.check(
                    strand,
                    strand.model.lifetimes.must_outlive(rank, team.threads, site, mbarrier.address),
                )
            if arrives:
                accesses = strand.block.last_accesses[team.threads % strand.block.size]
                mbarrier.arrive(team, site, ordering, int(accesses.max()), arrivals, expected)
            else:
                mbarrier.expect(expected * team.size, site)
        return RETRY if uses is None else None

    return step


@handles("nvvm.mbarrier.try_wait.parity", "nvvm.mbarrier.try_wait", "nvvm.mbarrier.test.wait")
def _wait(op: Op) -> Step:
    address, phase = op.operands[:2]
    if op.dtype(op.operand_type(1)).itemsize == 8:
        raise op.unsupported("a wait on an mbarrier's state; wait on a parity instead")
    site, pc, results = op.site("waits on"), op.decoder.next_step, op.results
    ordering = mbarrier_ordering(op)

    def step(strand: Strand, r: Registers) -> int | None:
        pointer, parity = uniform(r[address]), uniform(r[phase])
        if varies(pointer) or varies(parity):
            return strand.split_by(pc, pointer, parity)
        mbarrier = access.mbarrier_at(strand, int(pointer), site)
        if mbarrier.rank != strand.block.rank:
            raise KernelError("a thread can wait only on its own block's mbarriers", site.line)
        if not mbarrier.is_usable(strand, strand.team, site):
            return RETRY
        passed = mbarrier.try_wait(strand, int(parity) & 1, site, ordering)
        if results:
            r[results[0]] = np.bool_(passed)
            strand.polled = (
                None if passed else (site.line, lambda: mbarrier.explain_wait(site.line))
            )
        elif not passed:
            strand.wait(mbarrier.waiting, lambda: mbarrier.explain_wait(site.line))
            return RETRY
        return None

    return step
