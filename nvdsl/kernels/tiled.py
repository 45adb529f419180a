"""A GEMM and an attention in the tile layer, which the benchmark sets beside their peers."""

from __future__ import annotations

import math
from typing import Any

import nvdsl as nv
from nvdsl import tile


@nv.jit
def gemm(a: Any, b: Any, c: Any) -> None:
    """`c = a @ b`, for 16-bit floats."""
    tiles = nv.TileScheduler(c.shape, (128, 256), nv.multiprocessors(), cluster=(2, 1))

    @tile.kernel(grid=tiles.grid, block=256, cluster=2, specialise=True)
    def kernel() -> None:
        a_tile, b_tile = tile.shared((128, 64), a.dtype), tile.shared((64, 256), b.dtype)
        for m, n in tiles:
            acc = tile.fragment((128, 256))
            for k in tile.pipelined(0, a.shape[1], 64, num_stages=4):
                tile.copy(a[m : m + 128, k : k + 64], a_tile)
                tile.copy(b[k : k + 64, n : n + 256], b_tile)
                acc = tile.gemm(a_tile, b_tile, acc)
            tile.copy(acc, c[m : m + 128, n : n + 256])

    kernel()


@nv.jit(dynamic={"q": (0, 2), "k": (0, 2), "v": (0, 2), "out": (0, 2)})
def attention(q: Any, k: Any, v: Any, out: Any, *, rows: int = 192, step: int = 96) -> None:
    """`out = softmax(q @ k.T / sqrt(d)) @ v`, for arrays of [batch, heads, length, d]."""
    batch, heads, queries, d = q.shape
    keys = k.shape[2]
    scale = math.log2(math.e) / math.sqrt(d)

    @tile.kernel(grid=(nv.cdiv(queries, rows), heads, batch), block=2 * rows, specialise=True)
    def kernel() -> None:
        m, h, b = rows * nv.block_id.x, nv.block_id.y, nv.block_id.z
        q_tile = tile.shared((rows, d), q.dtype)
        k_tile, v_tile = tile.shared((step, d), k.dtype), tile.shared((step, d), v.dtype)
        tile.copy(q[b, h, m : m + rows], q_tile)
        acc = tile.fragment((rows, d))
        peak, total = tile.fragment((rows, 1), fill=-math.inf), tile.fragment((rows, 1))
        for n in tile.pipelined(0, keys, step, num_stages=2):
            tile.copy(k[b, h, n : n + step], k_tile)
            tile.copy(v[b, h, n : n + step], v_tile)
            scores = tile.gemm(q_tile, k_tile.T)
            if n + step > keys:
                scores = nv.where(scores.indices(1) < keys - n, scores, -math.inf)
            new_peak = nv.maximum(peak, scores.max() * scale)
            weights = nv.exp2(nv.fma(scores, scale, -new_peak), fast=True)
            fade = nv.exp2(peak - new_peak, fast=True)
            peak, total = new_peak, total * fade + weights.sum()
            acc = tile.gemm(weights.astype(v.dtype), v_tile, acc * fade)
        tile.copy(acc * (1 / total), out[b, h, m : m + rows])

    kernel()
