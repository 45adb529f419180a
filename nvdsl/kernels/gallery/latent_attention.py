"""Decoding with multi-head latent attention: all heads share keys, whose start is the values.

The result of 64 by 512 needs the registers of two warpgroups. nvdsl gives each half of its columns,
and passes the weights between them through shared memory.
"""

import math

import nvdsl as nv
from nvdsl import tile

HEADS = STEP = 64


@nv.jit
def latent_attention(q: nv.Array, cache: nv.Array, lengths: nv.Array, out: nv.Array) -> None:
    """`q` is [batch, heads, 576], `cache` [batch, keys, 576] and `out` [batch, heads, 512]."""
    (batch, heads, d), width = q.shape, out.shape[2]
    scale = math.log2(math.e) / math.sqrt(d)

    @tile.kernel((nv.cdiv(heads, HEADS), batch), block=256, specialise=True)
    def kernel() -> None:
        h, b = HEADS * nv.block_id.x, nv.block_id.y
        q_tile, keys = tile.shared((HEADS, d), q.dtype), tile.shared((STEP, d), cache.dtype)
        tile.copy(q[b, h : h + HEADS], q_tile)
        acc, row_sum = tile.fragment((HEADS, width)), tile.fragment((HEADS, STEP))
        row_max, length = tile.fragment((HEADS, 1), fill=-math.inf), lengths[b]
        for n in tile.pipelined(0, length, STEP):
            tile.copy(cache[b, n:length], keys)
            scores = tile.gemm(q_tile, keys.T) * scale
            scores = nv.where(scores.indices(1) < length - n, scores, -math.inf)
            new_max = nv.maximum(row_max, scores.max())
            weights = nv.exp2(scores - new_max, fast=True)
            rescale = nv.exp2(row_max - new_max, fast=True)
            row_max, row_sum = new_max, row_sum * rescale + weights
            acc = tile.gemm(weights.astype(q.dtype), keys[:, :width], acc * rescale)
        tile.copy(acc * (1 / row_sum.sum()), out[b, h : h + HEADS])

    kernel()
