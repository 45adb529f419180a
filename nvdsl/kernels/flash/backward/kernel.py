"""The backward kernel: a block holds a tile of keys and values, and the queries stream past it."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.backward.block import BackwardBlock
from nvdsl.kernels.flash.backward.consumer import BackwardConsumer
from nvdsl.kernels.flash.backward.problem import BackwardProblem, BackwardWorkspace
from nvdsl.kernels.flash.backward.schedule import BackwardSchedule, Deal
from nvdsl.kernels.flash.backward.tiling import CONSUMERS, BackwardTiling
from nvdsl.kernels.flash.streams import Source

_THREADS = nv.WARP_GROUP_SIZE


def launch(
    problem: BackwardProblem,
    workspace: BackwardWorkspace,
    tiling: BackwardTiling,
    dk: nv.Array,
    dv: nv.Array,
    deal: Deal,
    multiprocessors: int,
    mask_has_keys: bool,
) -> None:
    """`dk` and `dv` have every matrix, and a head for each of the deal's units."""
    schedule = BackwardSchedule(problem, tiling, deal, multiprocessors, workspace.tickets)
    streamed, held = (tiling.queries, tiling.columns), (tiling.keys, tiling.columns)
    sources = {
        "q": Source(problem.q, streamed, problem.q.shape[1]),
        "d_out": Source(problem.d_out, streamed, problem.q.shape[1]),
        "k": Source(problem.k, held, deal.units, cache="evict_first"),
        "v": Source(problem.v, held, deal.units, cache="evict_first"),
    }
    maps = {
        "statistics": nv.TMA((1, workspace.kinds, tiling.queries), workspace.statistics),
        "sums": nv.TMA((1, 1, *workspace.box), workspace.sums),
    }
    mask = None
    if problem.mask is not None:
        mask = masks.Bias(problem.mask, problem.q.shape[2], problem.k.shape[2], mask_has_keys)
    few, many = nv.split_registers(CONSUMERS, producer=24)

    @nv.kernel(grid=schedule.scheduler.grid, block=_THREADS * (1 + CONSUMERS), early_launch=True)
    def attend_backward() -> None:
        if nv.thread_rank() == 32:
            for tma in (*(source.tma for source in sources.values()), *maps.values()):
                tma.prefetch()
        block = BackwardBlock(problem, tiling, workspace, schedule, sources, maps)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        with nv.Warpgroup(0, register_size=few, name="producer"):
            block.produce()
        with nv.Warpgroup(_THREADS, register_size=many, count=CONSUMERS) as role:
            consumer = BackwardConsumer(block, role.index, mask)
            block.jobs.each(lambda job: consumer.run(job, dk, dv))

    attend_backward()
