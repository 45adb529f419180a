"""Barriers, mbarriers, fences and `setmaxnreg`."""

from __future__ import annotations

from typing import Any

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import KernelError
from nvdsl.sim.machine.barriers import Barrier
from nvdsl.sim.machine.decode import Op, Registers, Step, handles
from nvdsl.sim.machine.mbarrier import Mbarrier
from nvdsl.sim.machine.strand import RETRY, Strand
from nvdsl.sim.memory.clocks import GLOBAL, SHARED, Site
from nvdsl.sim.memory.spaces import RANK_SHIFT
from nvdsl.sim.values import Array, uniform, varies


@handles(
    "nvvm.prefetch",
    "nvvm.cp.async.bulk.prefetch",
    "nvvm.cp.async.bulk.tensor.prefetch",
    "nvvm.griddepcontrol",  # launches run one after another
    "nvvm.nanosleep",
    "llvm.intr.assume",
)
def _no_effect(op: Op) -> None:
    return None


@handles("nvvm.memory.barrier", "nvvm.fence.sc.cluster", "llvm.fence")
def _fence(op: Op) -> Step | None:
    """Every atomic is taken to release and acquire, so only peers' shared memory needs a fence."""
    if op.word("scope") == "cta":
        return None
    return lambda strand, r: strand.cluster.clocks.release(strand, strand.cluster.clocks.published)


@handles("gpu.barrier", "nvvm.barrier0", "nvvm.barrier", "nvvm.barrier.arrive")
def _barrier(op: Op) -> Step:
    if op.has("reductionOp"):
        raise op.unsupported("a barrier with a reduction")
    number, count = op.operand("barrierId", 0), op.operand("numberOfThreads")
    wait, line, pc = op.name != "nvvm.barrier.arrive", op.line, op.decoder.next_step

    def step(strand: Strand, r: Registers) -> int | None:
        which, threads = uniform(r[number]), uniform(r[count])
        if varies(which) or varies(threads):
            return strand.split_by(pc, which, threads)
        hopper.require(
            0 <= which < hopper.NAMED_BARRIERS, f"barrier {which}: ids are 0 to 15", line
        )
        barriers = strand.block.barriers
        barrier = barriers.get(int(which))
        if barrier is None:
            barrier = barriers[int(which)] = Barrier(strand.block, int(which))
        if threads is not None:
            message = f"barrier {which} counts {threads} threads; it must count whole warps"
            hopper.require(threads > 0 and threads % hopper.WARP_SIZE == 0, message, line)
            if barrier.arrived + strand.size > threads and strand.warps[0] != strand.warps[-1]:
                return strand.split_by(pc, strand.warps)
        return barrier.arrive(strand, threads and int(threads), line, wait=wait)

    return step


@handles("nvvm.cluster.arrive", "nvvm.cluster.arrive.relaxed")
def _cluster_arrive(op: Op) -> Step:
    relaxed, line = op.name.endswith("relaxed"), op.line
    return lambda strand, r: strand.cluster.barrier.arrive(strand, line, relaxed=relaxed)


@handles("nvvm.cluster.wait")
def _cluster_wait(op: Op) -> Step:
    return lambda strand, r: strand.cluster.barrier.wait(strand)


@handles("nvvm.mapa")
def _map_address(op: Op) -> Step:
    (pointer, rank), out = op.operands, op.result

    def step(strand: Strand, r: Registers) -> None:
        # A rank outside the cluster is a fault only in the lanes that use the address.
        window = np.where((r[rank] < 0) | (r[rank] > 126), 127, r[rank]).astype(np.int64) + 1
        r[out] = uniform(r[pointer] & (1 << RANK_SHIFT) - 1 | window[()] << RANK_SHIFT)

    return step


@handles("nvvm.fence.proxy")
def _fence_proxy(op: Op) -> Step | None:
    kinds = {"async": (SHARED, GLOBAL), "async.shared": (SHARED,), "async.global": (GLOBAL,)}
    if (spaces := kinds.get(op.word("kind"))) is None:
        return None
    return lambda strand, r: strand.cluster.clocks.fence_proxy(strand, spaces)


@handles("nvvm.fence.mbarrier.init")
def _fence_mbarrier_init(op: Op) -> Step:
    def step(strand: Strand, r: Registers) -> None:
        seen = strand.cluster.clocks.table[strand.clock_rows].max(axis=0)
        for mbarrier in strand.block.mbarriers.values():
            mbarrier.init_fenced |= bool(0 < mbarrier.initialised_at <= seen[mbarrier.actor])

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
            Mbarrier.at(strand, pointer, site).initialise(strand, lane, arrivals, site)

    return step


@handles("nvvm.mbarrier.inval")
def _invalidate(op: Op) -> Step:
    (address,), site = op.operands, op.site("invalidates")

    def step(strand: Strand, r: Registers) -> None:
        for _, (pointer,) in strand.each_lane(True, r[address]):
            Mbarrier.at(strand, pointer, site).count = 0

    return step


def _uses(
    strand: Strand, site: Site, predicate: Any, *values: Any
) -> list[tuple[Mbarrier, Array, list[int]]] | None:
    """The lanes that agree on an mbarrier's address and on the further `values`.

    None means that the strand now sleeps until one of the mbarriers is initialised.
    """
    values = tuple(map(uniform, values))
    if any(map(varies, values)):
        groups = [(np.array([lane]), row) for lane, row in strand.each_lane(predicate, *values)]
    else:
        lanes = strand.lanes_where(predicate)
        groups = [(lanes, list(map(int, values)))] if len(lanes) else []
    uses = [(Mbarrier.at(strand, row[0], site), lanes, row[1:]) for lanes, row in groups]
    return uses if all(bar.is_usable(strand, lanes, site) for bar, lanes, _ in uses) else None


@handles("nvvm.mbarrier.arrive", "nvvm.mbarrier.arrive.expect_tx", "nvvm.mbarrier.expect_tx")
def _arrive(op: Op) -> Step:
    if op.is_used:
        raise op.unsupported("the state that an arrive returns; wait on a parity instead")
    address, predicate = op.operand("addr"), op.operand("predicate", True)
    count, size = op.operand("count", 1), op.operand("txcount", 0)
    site, arrives = op.site("arrives on"), "arrive" in op.name

    def step(strand: Strand, r: Registers) -> int | None:
        uses = _uses(strand, site, r[predicate], r[address], r[count], r[size])
        for mbarrier, lanes, (arrivals, expected) in uses or ():
            if arrives:
                mbarrier.arrive(strand, lanes, site, arrivals, expected)
            else:
                mbarrier.expect(expected * len(lanes), site)
        return RETRY if uses is None else None

    return step


@handles("nvvm.mbarrier.try_wait.parity", "nvvm.mbarrier.try_wait", "nvvm.mbarrier.test.wait")
def _wait(op: Op) -> Step:
    address, phase = op.operands[:2]
    if op.dtype(op.operand_type(1)).itemsize == 8:
        raise op.unsupported("a wait on an mbarrier's state; wait on a parity instead")
    site, pc, results = op.site("waits on"), op.decoder.next_step, op.results

    def step(strand: Strand, r: Registers) -> int | None:
        pointer, parity = uniform(r[address]), uniform(r[phase])
        if varies(pointer) or varies(parity):
            return strand.split_by(pc, pointer, parity)
        mbarrier = Mbarrier.at(strand, int(pointer), site)
        if mbarrier.block is not strand.block:
            raise KernelError("a thread can wait only on its own block's mbarriers", site.line)
        if not mbarrier.is_usable(strand, np.arange(strand.size), site):
            return RETRY
        passed = mbarrier.try_wait(strand, int(parity) & 1, site)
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


def whole_warpgroup(strand: Strand, pc: int, what: str) -> int | None:
    """None if the strand is one whole warpgroup; else a signal that works towards that."""
    first, last = int(strand.threads[0]) >> 7, int(strand.threads[-1]) >> 7
    if first != last:
        return strand.split_by(pc, strand.threads >> 7)
    if strand.size == hopper.WARPGROUP_SIZE:
        return None
    line = strand.cluster.run.code.lines[pc]
    needed = np.arange(first << 7, first + 1 << 7)
    signal = strand.gather(pc, needed, what) if needed[-1] < strand.block.size else None
    if signal is None:
        raise KernelError(
            f"{what} needs all 128 threads of a warpgroup, but has {strand.size}", line
        )
    return signal


@handles("nvvm.setmaxregister")
def _set_registers(op: Op) -> Step:
    count, increase = op.attribute("regCount").value, op.word("action") == "increase"
    line, pc = op.line, op.decoder.next_step
    hopper.check_register_count(count, line)

    def step(strand: Strand, r: Registers) -> int | None:
        if signal := whole_warpgroup(strand, pc, "setmaxnreg"):
            return signal
        block, group = strand.block, strand.warpgroup
        more = count - group.registers
        if more and (more > 0) != increase:
            change = "raise" if increase else "lower"
            raise KernelError(
                f"setmaxnreg cannot {change} {group.registers} registers to {count}", line
            )
        if more > block.spare_registers:
            strand.wait(
                block.wants_registers,
                lambda: f"for {more} more registers a thread; {block.spare_registers} are free",
            )
            return RETRY
        block.spare_registers -= more
        group.registers = count
        strand.cluster.wake_all(block.wants_registers)
        return None

    return step
