"""The backward kernel: a block holds a tile of keys and values, and the queries stream past it."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.backward.block import BackwardBlock
from nvdsl.kernels.flash.backward.consumer import BackwardConsumer
from nvdsl.kernels.flash.backward.problem import BackwardProblem, BackwardWorkspace
from nvdsl.kernels.flash.backward.schedule import BackwardSchedule, Deal
from nvdsl.kernels.flash.backward.tiling import CONSUMERS, BackwardTiling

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
    schedule = BackwardSchedule(problem, tiling, deal, multiprocessors)
    maps = {
        "q": nv.TMA.tiled(problem.q, (tiling.queries, tiling.columns)),
        "d_out": nv.TMA.tiled(problem.d_out, (tiling.queries, tiling.columns)),
        "k": nv.TMA.tiled(problem.k, (tiling.keys, tiling.columns)),
        "v": nv.TMA.tiled(problem.v, (tiling.keys, tiling.columns)),
        "statistics": nv.TMA((1, workspace.kinds, tiling.queries), workspace.statistics),
        "sums": nv.TMA((1, 1, *workspace.box), workspace.sums),
    }
    mask = None
    if problem.mask is not None:
        mask = masks.Bias(problem.mask, problem.q.shape[2], problem.k.shape[2], mask_has_keys)
    few, many = nv.split_registers(CONSUMERS, producer=24)

    @nv.kernel(grid=schedule.grid, block=_THREADS * (1 + CONSUMERS), early_launch=True)
    def attend_backward() -> None:
        if nv.thread_rank() == 32:
            for tma in maps.values():
                tma.prefetch()
        block = BackwardBlock(problem, tiling, workspace, schedule, maps)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        with nv.Warpgroup(0, register_size=few, name="producer"):
            block.produce()
        with nv.Warpgroup(_THREADS, register_size=many, count=CONSUMERS) as role:
            consumer = BackwardConsumer(block, role.index, mask)
            block.jobs.each(lambda job: consumer.run(job, dk, dv))

    attend_backward()
