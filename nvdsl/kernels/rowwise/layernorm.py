"""A persistent GEMM whose epilogue is a layer norm. A cluster holds whole rows of the product."""

from __future__ import annotations

from dataclasses import dataclass

import nvdsl as nv

TILE_M, TILE_K = 128, 64
WIDEST_TILE = 256
WIDEST_ROW = 8 * WIDEST_TILE  # the largest portable cluster
_SWIZZLE_BYTES = 128
_SUBTILE = 64  # rows of a consumer, and columns that leave at a time


@dataclass(frozen=True)
class NormTiling:
    """A cluster is `down` by `across` tiles. Each consumer writes through `slots` subtiles."""

    columns: int
    across: int = 1
    down: int = 1
    stages: int = 4
    slots: int = 1
    most_blocks: int = 1 << 20

    @staticmethod
    def for_width(width: int) -> NormTiling:
        across = nv.cdiv(min(width, WIDEST_ROW), WIDEST_TILE)
        columns = min(nv.cdiv(width, across * _SUBTILE) * _SUBTILE, WIDEST_TILE)
        # Wide rows write much more, so room for the epilogue is worth more than a stage.
        return (
            NormTiling(columns, down=2)
            if across == 1
            else NormTiling(columns, across, stages=3, slots=4)
        )


def launch(
    a: nv.Array,
    b: nv.Array,
    out: nv.Array,
    norm: tuple[nv.Array, nv.Array, nv.Scalar] | None,
    tiling: NormTiling,
) -> None:
    """`out = a @ b`, normalised if `norm` is a weight, a bias and an epsilon."""
    rows, columns, cluster = TILE_M, tiling.columns, (tiling.down, tiling.across)
    blocks = min(nv.multiprocessors(cluster=tiling.down * tiling.across), tiling.most_blocks)
    tiles = nv.TileScheduler(out.shape, (rows, columns), blocks, cluster=cluster)
    shares_a = rows % (8 * tiling.across) == 0
    a_tma = nv.TMA.tiled(a, (rows, TILE_K), multicast=tiles.same_rows if shares_a else None)
    b_tma = nv.TMA.tiled(b, (TILE_K, columns), multicast=tiles.same_columns)
    out_tma = nv.TMA.tiled(out, (_SUBTILE, _SWIZZLE_BYTES // out.dtype.itemsize))
    depth, consumers = a.shape[1], rows // _SUBTILE
    multicast = max(a_tma.peers.size, b_tma.peers.size) > 1
    producer_registers, consumer_registers = nv.split_registers(consumers)

    @nv.kernel(
        grid=tiles.grid, block=128 * (1 + consumers), cluster=tiles.cluster_size, early_launch=True
    )
    def gemm_layernorm() -> None:
        maps = {"a_tiles": a_tma, "b_tiles": b_tma}
        ring = nv.TilePipeline(tiling.stages, maps, consumers=consumers)
        exchange = nv.ClusterExchange(tiles.same_rows)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                for m, n in tiles:
                    for k in nv.range(0, depth, TILE_K):
                        ring.load((m, k), (k, n))
                if multicast:
                    ring.drain()

        with nv.Warpgroup(128, consumer_registers, count=consumers) as consumer:
            top = _SUBTILE * consumer.index
            writer = nv.TileWriter(out_tma, slots=tiling.slots)
            if norm is not None:
                weight, bias, eps = norm
                affine = _stage_vectors((weight, bias), tiles.same_rows.index * columns, tiling)
            loop = nv.MainLoop(ring, slice(top, top + _SUBTILE), nv.cdiv(depth, TILE_K))
            for m, n in tiles:
                tile = loop.finish(loop.start())
                if norm is not None:
                    tile = _standardised(tile, b.shape[1], eps, exchange)
                for left in range(0, columns, _SUBTILE):
                    subtile = tile[:, left : left + _SUBTILE]
                    if norm is not None:
                        subtile = nv.fma(subtile, *affine[:, left : left + _SUBTILE])
                    writer.write(subtile, at=(m + top, n + left))
            writer.drain()

    gemm_layernorm()


def _stage_vectors(
    vectors: tuple[nv.Array, ...], first: nv.Integer, tiling: NormTiling
) -> nv.Array:
    """The consumers copy their block's columns of each vector to shared memory, as f32."""
    staged = nv.shared((len(vectors), tiling.columns), nv.f32)
    threads = TILE_M // _SUBTILE * nv.WARP_GROUP_SIZE
    for column in nv.range(nv.thread_rank() % threads, tiling.columns, threads):
        for i, vector in enumerate(vectors):
            staged[i, column] = vector[nv.minimum(first + column, vector.shape[0] - 1)]
    nv.NamedBarrier(threads).sync()
    return staged


def _standardised(
    tile: nv.Fragment, width: int, eps: nv.Scalar, exchange: nv.ClusterExchange
) -> nv.Fragment:
    """Scale rows of `width`, of which each block has a `tile`, to a mean of 0 and a variance of 1.

    Each block sums squares about its own mean, so nothing cancels however large that mean is,
    and one exchange merges the blocks' moments.
    """
    columns, peers = tile.shape[1], exchange.peers
    counts = [min(columns, width - i * columns) for i in range(peers.size)]
    is_last = nv.const(peers.index, nv.i32) == peers.size - 1
    count = nv.where(is_last, counts[-1], counts[0])
    own_mean = tile.sum() / count  # columns past the edge hold zeros
    tile = tile - own_mean
    if counts[-1] < columns:
        tile = nv.where((tile.indices(1) < counts[-1]) | ~is_last, tile, 0)
    moments = list(zip(counts, exchange.gather(own_mean, (tile * tile).sum()), strict=True))
    first = moments[0][1][0]
    mean = first + sum(n / width * (part - first) for n, (part, _) in moments)
    squares = sum(spread + n * (part - mean) ** 2 for n, (part, spread) in moments)
    scale = nv.rsqrt(squares / width + eps)
    return nv.fma(tile, scale, (own_mean - mean) * scale)
