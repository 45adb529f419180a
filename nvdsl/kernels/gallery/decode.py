"""One token's attention over a paged cache. The query heads of a KV head make one small tile."""

import math

import nvdsl as nv
from nvdsl import tile

STEP = 64


@nv.jit
def decode(
    q: nv.Array, k: nv.Array, v: nv.Array, pages: nv.Array, lengths: nv.Array, out: nv.Array
) -> None:
    """`q` and `out` are [batch, KV heads, group, d]; `k` and `v` are [pages, page, KV heads, d].

    Sequence b has `lengths[b]` keys, at least one, in the pages `pages[b]`.
    """
    (batch, heads, group, d), page = q.shape, k.shape[1]
    scale = math.log2(math.e) / math.sqrt(d)

    @tile.kernel((heads, batch), specialise=True, blocks_per_sm=2, early_launch=True)
    def kernel() -> None:
        h, b = nv.block_id.x, nv.block_id.y
        k_tile, v_tile = tile.shared((STEP, d), k.dtype), tile.shared((STEP, d), v.dtype)
        query, length = tile.load(q[b, h]), lengths[b]
        acc, row_sum = tile.fragment((group, d)), tile.fragment((group, 1))
        row_max = tile.fragment((group, 1), fill=-math.inf)
        for n in tile.pipelined(0, length, STEP, num_stages=3):
            for top in range(0, STEP, page):
                at = pages[b, min(n + top, length - 1) // page]
                tile.copy(k[at, :, h], k_tile[top : top + page])
                # What lies past the length may be NaN, which a weight of 0 would not hide.
                tile.copy(v[at, : max(length - n - top, 0), h], v_tile[top : top + page])
            scores = tile.gemm(query, k_tile.T) * scale
            scores = nv.where(scores.indices(1) < length - n, scores, -math.inf)
            new_max = nv.maximum(row_max, scores.max())
            weights = nv.exp2(scores - new_max, fast=True)
            rescale = nv.exp2(row_max - new_max, fast=True)
            row_max, row_sum = new_max, row_sum * rescale + weights.sum()
            acc = tile.gemm(weights.astype(v.dtype), v_tile, acc * rescale)
        tile.copy(acc * (1 / row_sum), out[b, h])

    kernel()
