"""The 16-bit GEMM: persistent blocks load the next tile while they write the last."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.matmul.config import ITEM_BYTES, Config
from nvdsl.kernels.matmul.edges import Edges
from nvdsl.kernels.matmul.residual import Residual
from nvdsl.kernels.operands import broadcast_index, transposed

_RASTER_GROUP_ROWS = 2048  # about as tall as one wave of tiles is then wide
_WAVE_SIDE = 12  # in tiles, if a wave is square
_L2_ELEMENTS = (50 << 20) // ITEM_BYTES
_FEW_ROWS = 32  # with no more, reading the weights is all the work
_PREFETCHED_STEPS = 2  # more would hold up the loads themselves

Corner = tuple[nv.Integer, ...]


class Cutting(NamedTuple):
    """`nv.StreamK`'s options, which need no compilation of their own."""

    cuts: nv.Boolean = True
    evenly: nv.Boolean = False


def _schedule(out: nv.Array, config: Config) -> nv.TileScheduler:
    (tall, wide), tile = config.cluster, (config.rows, config.columns)
    blocks = nv.multiprocessors(cluster=tall * wide * config.split) // config.split
    # Neighbours share what they load more cheaply than others, so they go the short way first.
    down, across = (nv.cdiv(out.shape[i], tile[i] * config.cluster[i]) for i in (-2, -1))
    is_narrow = (across < down) & (across <= _WAVE_SIDE) & (wide <= tall)
    band = nv.where(is_narrow, 1, _RASTER_GROUP_ROWS // (config.rows * tall))
    return nv.TileScheduler(out.shape, tile, blocks, cluster=config.cluster, band=band)


def _cache_hints(out: nv.Array, config: Config) -> list[tuple[str, nv.Boolean]]:
    """L2 need not keep a large operand that is read once, nor a result that would crowd it."""
    rows, columns = out.shape[-2:]
    a_once = (columns <= config.columns * config.cluster[1]) & (rows // 8 >= columns)
    b_once = (rows <= config.rows * config.cluster[0]) & (columns // 8 >= rows)
    crowds = out.size > nv.where(a_once | b_once, _L2_ELEMENTS // 4, _L2_ELEMENTS)
    return [("evict_first", condition) for condition in (a_once, b_once, crowds)]


def multiply(
    a: nv.Array,
    b: nv.Array,
    out: nv.Array,
    config: Config,
    cutting: Cutting,
    epilogue: nv.Epilogue,
    by_tma: bool,
    residual: Residual | None = None,
) -> None:
    """`out = epilogue(a @ b)`, from a host function. The batch axes of `a` and `b` broadcast.

    TMA must be able to read both. Unless `by_tma`, threads store the result themselves.
    """
    if config.swap:
        a, b, out = transposed(b), transposed(a), transposed(out)
        epilogue = replace(epilogue, transposed=True)
    tile_k, split = config.tile_k, config.split
    tiles, all_steps = _schedule(out, config), nv.cdiv(a.shape[-1], tile_k)
    stream = nv.StreamK(tiles, all_steps, **cutting._asdict()) if config.stream_k else None
    a_tma = nv.TMA.tiled(a, (config.rows, tile_k), multicast=tiles.same_rows)
    b_tma = nv.TMA.tiled(b, (tile_k, config.columns), multicast=tiles.same_columns)
    a_cache, b_cache, out_cache = _cache_hints(out, config)
    edges = Edges(a, b, out, config)
    subtile_columns = config.subtile_columns(out.dtype.itemsize)
    stages, slots = config.buffers(out.dtype.itemsize)
    out_tma = edges.tma(out, (64, subtile_columns)) if by_tma else None

    def stretch(work: Corner | nv.Stretch) -> nv.Stretch:
        if isinstance(work, nv.Stretch):
            return work
        part = nv.block_id.y if split > 1 else 0
        first, end = (all_steps * i // split for i in (part, part + 1))
        return nv.Stretch(work, first, end - first, -1)

    def produce(pipeline: nv.TilePipeline) -> None:
        for work in stream or tiles:
            corner, first, steps, slot = stretch(work)
            batch, m, n, *_ = edges.place(corner)
            a_batch, b_batch = broadcast_index(a, batch), broadcast_index(b, batch)
            nv.wait_for_previous_kernel()  # in the loop, so that the first tile is found meanwhile
            for step in nv.range(first, first + steps, unroll=1):
                k = step * tile_k
                pipeline.load(
                    {"at": (*a_batch, m, k), "cache": a_cache},
                    {"at": (*b_batch, k, n), "cache": b_cache},
                )
            if residual and slot < 0:
                residual.load(pipeline, m, n)
        if tiles.cluster_size > 1:
            pipeline.drain()

    def prefetch_weights() -> None:
        """Memory would idle between two kernels of a chain."""
        for work in stream or tiles:
            corner, first, steps, _ = stretch(work)
            batch, m, *_ = edges.place(corner)
            if steps >= 4 * _PREFETCHED_STEPS:
                for step in range(_PREFETCHED_STEPS):
                    k = (first + step) * tile_k
                    a_tma.prefetch_tile((*broadcast_index(a, batch), m, k))
            break

    def consume(pipeline: nv.TilePipeline, exchange: nv.ClusterExchange, me: nv.Integer) -> None:
        top, ping_pong = (0, me) if config.ping_pong else (config.consumer_rows * me, None)
        left = config.own_columns * nv.block_id.y if split > 1 and config.scatters else 0
        writer = nv.TileWriter(out_tma, slots=slots) if out_tma else None
        loop = nv.MainLoop(pipeline, slice(top, top + config.consumer_rows), all_steps, ping_pong)
        if config.swap and config.columns <= _FEW_ROWS and nv.elect() & (me == 0):
            prefetch_weights()
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        for work in stream or (tiles[me::2] if config.ping_pong else tiles):
            corner, _, steps, slot = stretch(work)
            place = edges.place(corner)
            at = (*place.batch, place.m + top, place.n + left)
            if out_tma and nv.elect():  # here, it also keeps the tile's arithmetic off the end
                out_tma.prefetch_for(place)
            product = loop.start(None if config.ping_pong else steps)
            early = epilogue.start(product.layout.sliced(1, config.own_columns), at)
            sums = loop.finish(product)
            if split > 1:
                sums = exchange.reduce_scatter(sums) if config.scatters else exchange.reduce(sums)
            if stream and slot >= 0:
                stream.keep(sums, slot, top)
            elif config.scatters or nv.block_id.y == 0:
                for first in range(0, config.own_columns, subtile_columns):
                    columns = slice(first, first + subtile_columns)
                    given = residual.take(loop, sums[:, columns].layout) if residual else None
                    subtile = epilogue.apply(sums, at, early, columns, given)
                    subtile_at = (*at[:-1], at[-1] + first)
                    if writer:
                        writer.write(subtile, subtile_at, place=place, cache=out_cache)
                    else:
                        edges.store(subtile, out, place, subtile_at)
        if writer:
            writer.drain()

    @nv.kernel(
        grid=((stream or tiles).grid, split),
        block=nv.WARP_GROUP_SIZE * (1 + config.consumers),
        cluster=(tiles.cluster_size, split),
        blocks_per_sm=1,
        early_launch=True,
    )
    def gemm() -> None:
        if nv.warp_id() == 1 and nv.elect("warp"):  # while the first warp sets up the barriers
            a_tma.prefetch()
            b_tma.prefetch()
        maps = {"a_tiles": a_tma, "b_tiles": b_tma}
        pipeline = nv.TilePipeline(stages, maps, consumers=config.sharers, fences=not residual)
        exchange = nv.ClusterExchange(nv.Peers(split), slots=1)
        few, many = config.registers
        with nv.Warpgroup(0, few, name="producer"):
            if nv.elect():
                produce(pipeline)
        with nv.Warpgroup(nv.WARP_GROUP_SIZE, many, count=config.consumers) as consumer:
            consume(pipeline, exchange, consumer.index)

    gemm()
    if stream and stream.cut > 0:
        _add_parts(stream, out, edges, epilogue)


def _add_parts(stream: nv.StreamK, out: nv.Array, edges: Edges, epilogue: nv.Epilogue) -> None:
    # Without `blocks_per_sm`, ptxas saves registers by loading only two parts at a time.
    @nv.kernel(grid=stream.sum_grid, block=nv.WARP_GROUP_SIZE, blocks_per_sm=8, early_launch=True)
    def add_parts() -> None:
        corner, top, left = stream.place()
        place = edges.place(corner)
        at = (*place.batch, place.m + top, place.n + left)
        edges.store(epilogue.apply(stream.total(), at), out, place, at)

    add_parts()
