"""Causal attention's backward pass. A block keeps 128 keys, and streams the queries past them.

Scores are computed transposed, so the weights feed dV and dK from registers. Blocks add to dQ
atomically, so its last bits may differ from run to run.
"""

import math

import nvdsl as nv
from nvdsl import tile

KEYS, ROWS = 128, 64


@nv.jit
def attention_backward(
    q: nv.Array,
    k: nv.Array,
    v: nv.Array,
    out: nv.Array,
    lse: nv.Array,
    d_out: nv.Array,
    grads: nv.Array,
) -> None:
    """`grads` gets dQ, dK and dV. Arrays are [heads, length, d], and `lse` is [heads, length]."""
    heads, length, d = q.shape
    scale, log2_e = d**-0.5, math.log2(math.e)
    delta, sums = nv.scratch(lse.shape, nv.f32), nv.scratch(q.shape, nv.f32)

    @tile.kernel((nv.cdiv(length, ROWS), heads), block=256, early_launch=True)
    def prepare() -> None:
        h, rows = nv.block_id.y, slice(ROWS * nv.block_id.x, ROWS * nv.block_id.x + ROWS)
        tile.copy((tile.load(out[h, rows]).astype(nv.f32) * d_out[h, rows]).sum(), delta[h, rows])
        tile.fill(sums[h, rows], 0)

    group = math.gcd(heads, 4)  # heads that run together, few enough for their sums to stay in L2
    grid = group, nv.cdiv(length, KEYS), heads // group

    @tile.kernel(grid, block=256, specialise=True, ping_pong="multiplies", early_launch=True)
    def multiply() -> None:
        n, h = KEYS * nv.block_id.y, group * nv.block_id.z + nv.block_id.x
        k_tile, v_tile = tile.shared((KEYS, d), k.dtype), tile.shared((KEYS, d), v.dtype)
        q_tile, d_tile = tile.shared((ROWS, d), q.dtype), tile.shared((ROWS, d), q.dtype)
        tile.copy(k[h, n : n + KEYS], k_tile)
        tile.copy(v[h, n : n + KEYS], v_tile)
        dk, dv = tile.fragment((KEYS, d)), tile.fragment((KEYS, d))
        for m in tile.pipelined(n, length, ROWS, num_stages=2):
            tile.copy(q[h, m : m + ROWS], q_tile)
            tile.copy(d_out[h, m : m + ROWS], d_tile)
            shift = tile.load(lse[h, m : m + ROWS]) * -log2_e
            scores, d_weights = tile.gemm(k_tile, q_tile.T), tile.gemm(v_tile, d_tile.T)
            weights = nv.exp2(nv.fma(scores, scale * log2_e, shift), fast=True)
            if m < n + KEYS:
                weights = nv.where(weights.indices(0) - (m - n) <= weights.indices(1), weights, 0)
            d_scores = (weights * (d_weights - delta[h, m : m + ROWS])).astype(q.dtype)
            dv = tile.gemm(weights.astype(q.dtype), d_tile, dv)
            dq, dk = tile.gemm(d_scores.T, k_tile), tile.gemm(d_scores, q_tile, dk)
            tile.copy(dq, sums[h, m : m + ROWS], reduce="add")
        tile.copy(dk * scale, grads[1, h, n : n + KEYS])
        tile.copy(dv, grads[2, h, n : n + KEYS])

    @tile.kernel((nv.cdiv(length, ROWS), heads), block=256, early_launch=True)
    def finish() -> None:
        h, rows = nv.block_id.y, slice(ROWS * nv.block_id.x, ROWS * nv.block_id.x + ROWS)
        tile.copy(tile.load(sums[h, rows]) * scale, grads[0, h, rows])

    prepare()
    multiply()
    finish()
