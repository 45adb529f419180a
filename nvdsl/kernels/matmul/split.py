"""Split K: for few tiles, a cluster shares each one's sum and adds up the parts in a fixed order."""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.epilogue import Epilogue
from nvdsl.kernels.matmul.mainloop import MainLoop, Operands


def split_gemm(a: Any, b: Any, out: Any, config: Config, epilogue: Epilogue) -> None:
    """`out = epilogue(a @ b)`, with one cluster for each tile."""
    operands = Operands(a, b, config)
    down, across = nv.cdiv(out.shape[0], config.rows), nv.cdiv(out.shape[1], config.columns)
    producer_registers, consumer_registers = config.registers

    @nv.kernel(
        grid=down * across * config.split,
        block=config.threads,
        cluster=config.split,
        blocks_per_sm=config.blocks_per_sm,
        early_launch=True,
    )
    def gemm() -> None:
        loop = MainLoop(operands, config)
        exchange = nv.ClusterExchange(slots=1)
        rank = nv.cluster_rank()
        row, column = divmod(nv.block_id.x // config.split, across)
        m, n = row * config.rows, column * config.columns
        first, last = (operands.steps * i // config.split for i in (rank, rank + 1))

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                loop.warm_up(m, n, first)
                nv.wait_for_previous_kernel()
                nv.allow_next_kernel()
                loop.load(m, n, nv.range(first, last))

        with nv.Warpgroup(128, consumer_registers, count=config.consumers) as consumer:
            top = config.consumer_rows * consumer.index
            nv.wait_for_previous_kernel()
            partial = loop.multiply(top, last - first).wait()
            if config.scatters:
                total = exchange.reduce_scatter(partial)
                corner = (m + top, n + rank * total.shape[1])
            else:
                total, corner = exchange.reduce(partial), (m + top, n)
            if config.scatters or rank == 0:
                extras = epilogue.start(total.layout, at=corner)
                epilogue.apply(total, extras, corner, slice(0, None)).store(out, at=corner)

    gemm()
