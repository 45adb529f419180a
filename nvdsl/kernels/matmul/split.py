"""Split K, for a result with few tiles. The parts are always added in the same order."""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.epilogue import Epilogue
from nvdsl.kernels.matmul.mainloop import MainLoop, Operands
from nvdsl.kernels.matmul.persistent import persistent_gemm

# Small, so that even a small result spreads over many blocks.
_SUM_TILE = nv.Layout.interleaved((4, 128), threads=(4, 32), run=4)


def split_gemm(a: Any, b: Any, out: Any, config: Config, epilogue: Epilogue) -> None:
    """`out = epilogue(a @ b)`, with one cluster for each tile."""
    operands = Operands(a, b, config)
    down, across = nv.cdiv(out.shape[0], config.rows), nv.cdiv(out.shape[1], config.columns)
    producer_registers, consumer_registers = config.registers

    @nv.kernel(
        grid=down * across * config.split,
        block=config.threads,
        cluster=config.split,
        early_launch=True,
    )
    def gemm() -> None:
        loop = MainLoop(operands, config)
        exchange = nv.ClusterExchange(slots=1)
        rank = nv.cluster_rank()
        row, column = divmod(nv.block_id.x // config.split, across)
        m, n = row * config.rows, column * config.columns
        steps = operands.steps(rank, config.split)

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                loop.start()
                loop.load(m, n, steps)

        with nv.Warpgroup(128, consumer_registers, count=config.consumers) as consumer:
            top = config.consumer_rows * consumer.index
            nv.wait_for_previous_kernel()
            partial = loop.multiplier(top, steps.count()).start().wait()
            if config.scatters:
                total = exchange.reduce_scatter(partial)
                corner = (m + top, n + rank * total.shape[1])
            else:
                total, corner = exchange.reduce(partial), (m + top, n)
            if config.scatters or rank == 0:
                extras = epilogue.start(total.layout, at=corner)
                epilogue.apply(total, extras, corner, slice(0, None)).store(out, at=corner)

    gemm()


def sliced_gemm(a: Any, b: Any, out: Any, config: Config, epilogue: Epilogue) -> None:
    """The same by way of global memory, for more parts than clusters can fill the GPU with."""
    (rows, columns), (tile_rows, tile_columns) = out.shape, _SUM_TILE.shape
    across = nv.cdiv(columns, tile_columns)
    parts = nv.scratch((config.slices, rows, nv.cdiv(columns, 4) * 4), nv.f32)[..., :columns]
    persistent_gemm(a, b, parts, config, Epilogue(None, (), (), swap=False), by_tma=False)

    @nv.kernel(
        grid=nv.cdiv(rows, tile_rows) * across, block=_SUM_TILE.thread_count, early_launch=True
    )
    def add_slices() -> None:
        row, column = divmod(nv.block_id.x, across)
        m, n = row * tile_rows, column * tile_columns
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        total = sum(nv.Fragment.load(_SUM_TILE, part, at=(m, n)) for part in parts)
        extras = epilogue.start(_SUM_TILE, at=(m, n))
        epilogue.apply(total, extras, (m, n), slice(0, None)).store(out, at=(m, n))

    add_slices()
