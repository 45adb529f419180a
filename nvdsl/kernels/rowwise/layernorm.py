"""A persistent GEMM whose epilogue is a layer norm. A cluster holds whole rows of the product."""

from __future__ import annotations

from dataclasses import dataclass

import nvdsl as nv
from nvdsl import tile

TILE_M, TILE_K = 128, 64
WIDEST_TILE = 256
WIDEST_ROW = 8 * WIDEST_TILE  # the largest portable cluster
_COLUMN_STEP = 64  # one swizzled row of 16-bit elements


@dataclass(frozen=True)
class NormTiling:
    """A cluster is `down` by `across` tiles."""

    columns: int
    across: int = 1
    down: int = 1
    stages: int = 4
    most_blocks: int = 1 << 20

    @staticmethod
    def for_width(width: int) -> NormTiling:
        across = nv.cdiv(min(width, WIDEST_ROW), WIDEST_TILE)
        columns = min(nv.cdiv(width, across * _COLUMN_STEP) * _COLUMN_STEP, WIDEST_TILE)
        # Wide rows write much more, so room for the epilogue is worth more than a stage.
        return NormTiling(columns, down=2) if across == 1 else NormTiling(columns, across, stages=3)


def launch(
    a: nv.Array,
    b: nv.Array,
    out: nv.Array,
    norm: tuple[nv.Array, nv.Array, nv.Scalar] | None,
    tiling: NormTiling,
) -> None:
    """`out = a @ b`, normalised if `norm` is a weight, a bias and an epsilon."""
    columns, cluster = tiling.columns, (tiling.down, tiling.across)
    blocks = min(nv.multiprocessors(cluster=tiling.down * tiling.across), tiling.most_blocks)
    tiles = nv.TileScheduler(out.shape, (TILE_M, columns), blocks, cluster=cluster)

    @tile.kernel(tiles.grid, 256, cluster=tiles.cluster_size, specialise=True, early_launch=True)
    def gemm_layernorm() -> None:
        a_tile = tile.shared((TILE_M, TILE_K), a.dtype)
        b_tile = tile.shared((TILE_K, columns), b.dtype)
        if norm is not None:
            left = tiles.same_rows.index * columns
            weight, bias = [_staged(vector[left : left + columns], columns) for vector in norm[:2]]
        for m, n in tiles:
            rows = tile.fragment((TILE_M, columns))
            for k in tile.pipelined(0, a.shape[1], TILE_K, num_stages=tiling.stages):
                tile.copy(a[m : m + TILE_M, k : k + TILE_K], a_tile)
                tile.copy(b[k : k + TILE_K, n : n + columns], b_tile)
                rows = tile.gemm(a_tile, b_tile, rows)
            if norm is not None:
                rows = _standardised(rows, b.shape[1], norm[2], tiles.same_rows)
                rows = nv.fma(rows, tile.load(weight), tile.load(bias))
            tile.copy(rows, out[m : m + TILE_M, n : n + columns])

    gemm_layernorm()


def _staged(vector: nv.Array, columns: int) -> tile.SharedTile:
    staged = tile.shared(columns, nv.f32)
    tile.copy(tile.load(vector), staged)
    return staged


def _standardised(rows: tile.Tensor, width: int, eps: nv.Scalar, peers: nv.Peers) -> tile.Tensor:
    """Scale rows of `width`, of which each peer has a part, to a mean of 0 and a variance of 1.

    Each block sums squares about its own mean, so nothing cancels however large that mean is,
    and one exchange merges the blocks' moments.
    """
    columns = rows.shape[1]
    counts = [min(columns, width - i * columns) for i in range(peers.size)]
    is_last = nv.const(peers.index, nv.i32) == peers.size - 1
    own_mean = rows.sum() / nv.where(is_last, counts[-1], counts[0])  # the padding holds zeros
    rows = rows - own_mean
    if counts[-1] < columns:
        rows = nv.where((rows.indices(1) < counts[-1]) | ~is_last, rows, 0)
    own = own_mean, (rows * rows).sum()
    moments = list(zip(counts, tile.all_gather(own) if peers.size > 1 else [own], strict=True))
    first = moments[0][1][0]
    mean = first + sum(n / width * (part - first) for n, (part, _) in moments)
    squares = sum(spread + n * (part - mean) ** 2 for n, (part, spread) in moments)
    scale = nv.rsqrt(squares / width + eps)
    return nv.fma(rows, scale, (own_mean - mean) * scale)
