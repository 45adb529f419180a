"""The persistent GEMM: blocks go from tile to tile, loading the next while they write the last."""

from __future__ import annotations

import math
from typing import Any

import nvdsl as nv
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.edges import Edges
from nvdsl.kernels.matmul.producer import Producer


def persistent_gemm(
    a: Any, b: Any, out: Any, config: Config, epilogue: nv.Epilogue, by_tma: bool
) -> None:
    """`out = epilogue(a @ b)`. Unless `by_tma`, threads store the result themselves.

    With several slices of K, `out` is a stack that gets the sum over each, through TMA.
    """
    tiles = nv.TileScheduler(
        out.shape[-2:],
        (config.rows, config.columns),
        nv.multiprocessors(cluster=math.prod(config.cluster)) // config.slices,
        cluster=config.cluster,
        band=config.band,
    )
    producer = Producer(a, b, config, tiles)
    edges = Edges(a, b, out, config)
    out_tma = edges.tma(out, (64, config.piece_columns)) if by_tma else None
    producer_registers, consumer_registers = config.registers
    out_cache = config.cache_policies[2]

    @nv.kernel(
        grid=(tiles.grid, config.slices),
        block=config.threads,
        cluster=tiles.cluster_size,
        early_launch=True,
    )
    def gemm() -> None:
        ring = producer.ring()
        steps = producer.steps(nv.block_id.y, config.slices)
        length = steps.count()

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                producer.start()
                for corner in tiles:
                    place = edges.place(*corner)
                    producer.load(ring, place.m, place.n, steps)
                if tiles.cluster_size > 1:
                    ring.drain()

        with nv.Warpgroup(128, consumer_registers, count=config.consumers) as consumer:
            top = 0 if config.ping_pong else config.consumer_rows * consumer.index
            writer = nv.TileWriter(out_tma, slots=config.slots) if out_tma else None
            turn = consumer.index if config.ping_pong else None
            loop = nv.MainLoop(ring, slice(top, top + config.consumer_rows), length, turn)
            layer = [nv.block_id.y] * (config.slices > 1)
            if out_tma:
                out_tma.prefetch(nv.elect())
            nv.wait_for_previous_kernel()

            for corner in tiles[turn::2] if config.ping_pong else tiles:
                place = edges.place(*corner)
                m, n = place.m + top, place.n
                product = loop.start()
                extras = epilogue.start(product.layout, at=(m, n))
                result = loop.finish(product)
                for left in range(0, config.columns, config.piece_columns):
                    columns = slice(left, left + config.piece_columns)
                    piece, at = epilogue.apply(result, extras, (m, n), columns), (m, n + left)
                    if writer:
                        writer.write(piece, (*layer, *at), place=place, cache=out_cache)
                    else:
                        edges.store(piece, out, place, at)
            if writer:
                writer.drain()

    gemm()
