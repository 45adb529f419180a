"""Causal linear attention with a decay, as a scan over chunks that carries a state of d by d."""

import nvdsl as nv
from nvdsl import tile

CHUNK = 64


@nv.jit
def linear_attention(
    q: nv.Array, k: nv.Array, v: nv.Array, log_decay: nv.Array, out: nv.Array
) -> None:
    """`state = exp(log_decay[t]) * state + outer(k[t], v[t])`, and `out[t] = q[t] @ state`.

    Arrays are [heads, length, d], and `log_decay`, which is at most 0, is [heads, length].
    """
    heads, length, d = q.shape

    @tile.kernel(heads, specialise=True, blocks_per_sm=2)
    def kernel() -> None:
        h, state = nv.block_id.x, tile.fragment((d, v.shape[2]))
        for t in tile.pipelined(0, length, CHUNK, num_stages=3):
            queries, keys, values = (tile.load(x[h, t : t + CHUNK]) for x in (q, k, v))
            decay = tile.load(log_decay[h, t : t + CHUNK]).cumsum()  # since the chunk began
            scores = tile.gemm(queries, keys.T) * nv.exp(decay.T - decay, fast=True)
            scores = nv.where(scores.indices(1) <= scores.indices(0), scores, 0)
            earlier = tile.gemm(queries, state.astype(q.dtype)) * nv.exp(decay.T, fast=True)
            tile.copy(tile.gemm(scores.astype(q.dtype), values, earlier), out[h, t : t + CHUNK])
            faded = keys.T * nv.exp(decay[:, -1:] - decay, fast=True)
            state = tile.gemm(faded.astype(k.dtype), values, state * nv.exp(decay[:, -1:]))

    kernel()
