"""Barriers, mbarriers, fences, `griddepcontrol` and `setmaxnreg`."""

from __future__ import annotations

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import KernelError, SourceLine
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, Registers, Step, handles
from nvdsl.sim.machine.grid import FENCES
from nvdsl.sim.machine.mbarrier import Mbarrier
from nvdsl.sim.machine.strand import Strand
from nvdsl.sim.machine.waiting import RETRY, wake_all
from nvdsl.sim.memory.actors import AccessSite, Ordering
from nvdsl.sim.memory.clocks import Team
from nvdsl.sim.memory.model import Space
from nvdsl.sim.memory.spaces import RANK_SHIFT
from nvdsl.sim.ops.orderings import llvm_ordering, mbarrier_ordering, scope_named
from nvdsl.sim.values import NDArray, Value, uniform, varies
from nvdsl.sim.wording import entry, lines_text, report, threads_text


@handles(
    "nvvm.prefetch",
    "nvvm.cp.async.bulk.prefetch",
    "nvvm.cp.async.bulk.tensor.prefetch",
    "nvvm.nanosleep",
    "llvm.intr.assume",
)
def _no_effect(op: Op) -> None:
    return None


@handles("nvvm.griddepcontrol")
def _dependent_launch(op: Op) -> Step:
    def wait(strand: Strand, r: Registers) -> None:
        strand.model.wait_for_previous_kernel(strand.team)
        strand.block.has_waited_for_previous_kernel = True

    def allow(strand: Strand, r: Registers) -> None:
        if not strand.model.follows_previous_kernel(strand.team):
            strand.block.allows_next_kernel_early = True

    return wait if op.word("kind") == "wait" else allow


@handles(*FENCES)
def _fence(op: Op) -> Step:
    ordering = Ordering(scope_named(op.word("scope", "cluster")), acquires=True, releases=True)
    if op.name == "llvm.fence":
        ordering = llvm_ordering(op)
    return lambda strand, r: strand.model.fence(strand.team, ordering)


def _converged(strand: Strand, pc: int, what: str, line: SourceLine | None) -> int | None:
    """For an aligned instruction: None once each warp has every lane that has not exited."""
    if strand.has_whole_warps:
        return None
    block = strand.block
    warps = np.isin(np.arange(block.size) >> 5, strand.warps).nonzero()[0]
    if signal := strand.gather(pc, warps, what):
        return signal
    for join in strand.joins():
        for threads, time in join.gone_on:
            lanes = np.setdiff1d(np.intersect1d(threads, warps), strand.threads)
            if len(skipping := lanes[block.last_accesses[lanes] > time]):
                raise _skipped(strand, what, skipping, line)
    return None


def _skipped(strand: Strand, what: str, threads: NDArray, line: SourceLine | None) -> KernelError:
    text = f"{strand.who()} came here; {threads_text(threads)} went past, and on with other work"
    remedy = (
        "Every lane of a warp that has not exited must run the same barrier instruction. Move it "
        "out of the branch or loop in which the lanes part, or have the others return first."
    )
    return report(KernelError, f"part of a warp skips {what}", [entry(text, line)], remedy, line)


@handles("gpu.barrier", "nvvm.barrier0", "nvvm.barrier", "nvvm.barrier.arrive")
def _barrier(op: Op) -> Step:
    if op.has("reductionOp"):
        raise op.unsupported("a barrier with a reduction")
    number, count = op.operand("barrierId", 0), op.operand("numberOfThreads")
    wait, line, pc = op.name != "nvvm.barrier.arrive", op.line, op.decoder.next_step

    def step(strand: Strand, r: Registers) -> int | None:
        which, threads = uniform(r[number]), uniform(r[count])
        is_one_warp = strand.warps[0] == strand.warps[-1]
        if varies(which) or varies(threads):
            if is_one_warp:
                raise KernelError("the lanes of a warp give a barrier different operands", line)
            return strand.split_by(pc, strand.threads >> 7, strand.warps)
        hopper.require(
            0 <= which < hopper.NAMED_BARRIERS, f"barrier {which}: ids are 0 to 15", line
        )
        barrier = strand.block.barrier(int(which))
        if threads is not None:
            message = f"barrier {which} counts {threads} threads; it must count whole warps"
            hopper.require(threads > 0 and threads % hopper.WARP_SIZE == 0, message, line)
            arriving = len(strand.team.warps) * hopper.WARP_SIZE
            if barrier.arrived + arriving > threads and not is_one_warp:
                return strand.split_by(pc, strand.warps)
        signal = _converged(strand, pc, "a barrier", line)
        return signal or barrier.arrive(strand, threads and int(threads), line, wait=wait)

    return step


@handles("nvvm.cluster.arrive", "nvvm.cluster.arrive.relaxed", "nvvm.cluster.wait")
def _cluster_barrier(op: Op) -> Step:
    relaxed, line = op.name.endswith("relaxed"), op.line
    is_aligned, waits, pc = op.has("aligned"), op.name.endswith("wait"), op.decoder.next_step

    def step(strand: Strand, r: Registers) -> int | None:
        if is_aligned and (signal := _converged(strand, pc, "the cluster's barrier", line)):
            return signal
        if waits:
            return strand.cluster.barrier.wait(strand)
        arrivals = strand.cluster.barrier.arrive(strand, line, relaxed=relaxed)
        for mbarrier in strand.block.mbarriers.values():
            if mbarrier.init_is_fenced:
                mbarrier.publish_initialisation(arrivals)
        return None

    return step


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
    kind, shared = op.word("kind"), {Space.OWN_SHARED, Space.CLUSTER_SHARED}
    if kind == "async.shared" and op.word("space") != "cluster":
        shared = {Space.OWN_SHARED}
    kinds = {"async": set(Space), "async.shared": shared, "async.global": {Space.GLOBAL}}
    if (spaces := kinds.get(kind)) is None:
        return None
    return lambda strand, r: strand.model.fence_proxy(strand.team, spaces)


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
) -> list[tuple[Mbarrier, Team, list[int]]] | None:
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
                    strand, strand.model.must_outlive(rank, team.threads, site, mbarrier.address)
                )
            if arrives:
                mbarrier.arrive(team, site, ordering, arrivals, expected)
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


def whole_warpgroup(strand: Strand, pc: int, what: str, line: SourceLine | None) -> int | None:
    """None if the strand is one whole warpgroup; else a signal that works towards that."""
    first, last = int(strand.threads[0]) >> 7, int(strand.threads[-1]) >> 7
    if first != last:
        return strand.split_by(pc, strand.threads >> 7)
    if strand.size == hopper.WARPGROUP_SIZE:
        return None
    needed = np.arange(first << 7, first + 1 << 7)
    signal = strand.gather(pc, needed, what) if needed[-1] < strand.block.size else None
    if signal is None:
        raise KernelError(
            f"{what} needs all 128 threads of a warpgroup, but has {strand.size}", line
        )
    return signal


def _require_barrier_since_last(strand: Strand, line: SourceLine | None) -> None:
    if (last := strand.warpgroup.last_setmaxnreg) is None:
        return
    team, leaders = strand.team, strand.team.threads[:: hopper.WARP_SIZE].tolist()
    if not all(strand.model.comes_after(team, leader, last[1]).all() for leader in leaders):
        raise KernelError(
            f"the warps of a warpgroup must synchronise between the setmaxnreg at "
            f"{lines_text([last[0]], line)} and this one; call nv.sync_warpgroup() first",
            line,
        )


@handles("nvvm.setmaxregister")
def _set_registers(op: Op) -> Step:
    count, increase = op.attribute("regCount").value, op.word("action") == "increase"
    line, pc = op.line, op.decoder.next_step
    hopper.check_register_count(count, line)

    def step(strand: Strand, r: Registers) -> int | None:
        if signal := whole_warpgroup(strand, pc, "setmaxnreg", line):
            return signal
        block, group = strand.block, strand.warpgroup
        _require_barrier_since_last(strand, line)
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
        group.registers, group.last_setmaxnreg = count, (line, strand.grid.time.tick() + 1)
        wake_all(block.wants_registers)
        return None

    return step
