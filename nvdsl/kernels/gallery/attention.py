"""Attention's forward pass. One step's softmax runs beside the step before's second multiply."""

import math

import nvdsl as nv
from nvdsl import tile


@nv.jit
def attention(
    q: nv.Array, k: nv.Array, v: nv.Array, out: nv.Array, *, rows: int = 128, step: int = 128
) -> None:
    """`out = softmax(q @ k.T / sqrt(d)) @ v`, for arrays of [batch, heads, length, d]."""
    (batch, heads, queries, d), keys = q.shape, k.shape[2]
    scale, tiles = math.log2(math.e) / math.sqrt(d), nv.cdiv(queries, rows)
    jobs = batch * heads * tiles
    grid = min(jobs, nv.multiprocessors())

    @tile.kernel(grid, block=2 * rows, specialise=True, early_launch=True)
    def kernel() -> None:
        q_tile = tile.shared((rows, d), q.dtype)
        k_tile, v_tile = tile.shared((step, d), k.dtype), tile.shared((step, d), v.dtype)
        for job in tile.pipelined(nv.block_id.x, jobs, grid, num_stages=1):
            b, h, m = job // (heads * tiles), job // tiles % heads, job % tiles * rows
            tile.copy(q[b, h, m : m + rows], q_tile)
            query = tile.load(q_tile)
            acc, row_sum = tile.fragment((rows, d)), tile.fragment((rows, 8))
            row_max = tile.fragment((rows, 1), fill=-math.inf)
            for n in tile.pipelined(0, keys, step, num_stages=2, overlap=True):
                tile.copy(k[b, h, n : n + step], k_tile)
                tile.copy(v[b, h, n : n + step], v_tile)
                scores = tile.gemm(query, k_tile.T)
                if keys % step and n + step > keys:
                    scores = nv.where(scores.indices(1) < keys - n, scores, -math.inf)
                # Any maximum gives the same quotient, and one that stays spares the rescaling.
                top = scores.max() * scale
                new_max = nv.where(top > row_max + 8, top, row_max)
                weights = nv.exp2(nv.fma(scores, scale, -new_max), fast=True)
                rescale, row_max = nv.exp2(row_max - new_max, fast=True), new_max
                # Eight sums for each row need no shuffle.
                row_sum = row_sum * rescale + weights.reshape(rows, -1, 8).sum(1)[:, 0]
                acc = tile.gemm(weights.astype(v.dtype), v_tile, acc * rescale)
            tile.copy(acc * (1 / row_sum.sum()), out[b, h, m : m + rows])

    kernel()
