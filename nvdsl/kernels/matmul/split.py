"""Split K, for a result with few tiles. The parts are always added in the same order."""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.edges import Edges
from nvdsl.kernels.matmul.persistent import persistent_gemm
from nvdsl.kernels.matmul.producer import Producer
from nvdsl.kernels.operands import is_column_major, padded_scratch

_RUN = 4  # the sums of slices that one thread finishes
# Few, so that even a small result spreads over many blocks.
_SUM_THREADS = 4, 32
# For a column-major result: a warp then reads and writes whole sectors.
_TALL_SUM_THREADS = 64, 2


def split_gemm(a: Any, b: Any, out: Any, config: Config, epilogue: nv.Epilogue) -> None:
    """`out = epilogue(a @ b)`, with one cluster for each tile."""
    producer, edges = Producer(a, b, config), Edges(a, b, out, config)
    down, across = nv.cdiv(out.shape[0], config.rows), nv.cdiv(out.shape[1], config.columns)
    producer_registers, consumer_registers = config.registers

    @nv.kernel(
        grid=down * across * config.split,
        block=config.threads,
        cluster=config.split,
        early_launch=True,
    )
    def gemm() -> None:
        ring = producer.ring()
        exchange = nv.ClusterExchange(slots=1)
        rank = nv.cluster_rank()
        row, column = divmod(nv.block_id.x // config.split, across)
        place = edges.place(row * config.rows, column * config.columns)
        m, n = place.m, place.n
        steps = producer.steps(rank, config.split)

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                producer.start()
                producer.load(ring, m, n, steps)

        with nv.Warpgroup(128, consumer_registers, count=config.consumers) as consumer:
            top = config.consumer_rows * consumer.index
            nv.wait_for_previous_kernel()
            rows = slice(top, top + config.consumer_rows)
            partial = nv.MainLoop(ring, rows, steps.count()).start().wait()
            if config.scatters:
                total = exchange.reduce_scatter(partial)
                corner = (m + top, n + rank * total.shape[1])
            else:
                total, corner = exchange.reduce(partial), (m + top, n)
            if config.scatters or rank == 0:
                extras = epilogue.start(total.layout, at=corner)
                result = epilogue.apply(total, extras, corner, slice(0, None))
                edges.store(result, out, place, corner)

    gemm()


def sliced_gemm(a: Any, b: Any, out: Any, config: Config, epilogue: nv.Epilogue) -> None:
    """The same by way of global memory, for more parts than clusters can fill the GPU with."""
    down, across = threads = _TALL_SUM_THREADS if is_column_major(out) else _SUM_THREADS
    layout = nv.Layout.interleaved((down, across * _RUN), threads, run=_RUN)
    parts = padded_scratch((config.slices, *out.shape), nv.f32)
    persistent_gemm(a, b, parts, config, nv.Epilogue(None, (), (), swap=False), by_tma=True)
    columns_first = tuple(map(nv.cdiv, out.shape, layout.shape))[::-1]

    @nv.kernel(grid=columns_first, block=layout.thread_count, early_launch=True)
    def add_slices() -> None:
        m, n = nv.block_id.y * down, nv.block_id.x * across * _RUN
        row, run = divmod(nv.thread_id.x, across)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        # One load of all the slices, or each would wait for the one before it.
        mine = parts.load((config.slices, 1, _RUN), at=(0, m + row, n + run * _RUN))
        total = nv.Fragment(layout, mine.sum(axis=0).registers())
        extras = epilogue.start(layout, at=(m, n))
        epilogue.apply(total, extras, (m, n), slice(0, None)).store(out, at=(m, n))

    add_slices()
