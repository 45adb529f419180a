"""The barriers of a block and of a cluster."""

from __future__ import annotations

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import KernelError, SourceLine
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.values import NDArray, Registers, uniform, varies
from nvdsl.sim.wording import entry, report, threads_text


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
        if signal := _converged(strand, pc, "a barrier", line):
            return signal
        strand.grid.suspicion = strand.grid.suspicion or barrier.early_arrival(strand, line)
        return barrier.arrive(strand, threads and int(threads), line, wait=wait)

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
