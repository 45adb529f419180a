"""Kernels that read each row once: softmax, and the backward pass of a layer norm."""

import nvdsl as nv
from nvdsl import tile


@nv.jit
def softmax(x: nv.Array, out: nv.Array) -> None:
    """Of each row of a matrix."""

    @tile.kernel(x.shape[0], block=min(128 * nv.cdiv(x.shape[1], 4096), 1024))
    def kernel() -> None:
        row = tile.load(x[nv.block_id.x]).astype(nv.f32)
        weights = nv.exp(row - row.max(), fast=True)
        tile.copy(weights * (1 / weights.sum()), out[nv.block_id.x])

    kernel()


@nv.jit
def layer_norm_backward(
    x: nv.Array,
    weight: nv.Array,
    mean: nv.Array,
    rstd: nv.Array,
    dy: nv.Array,
    d_affine: nv.Array,
    dx: nv.Array,
) -> None:
    """`d_affine` gets the weight's gradient and the bias's. `rstd` is 1 / each row's deviation."""
    rows, width = x.shape
    blocks = min(rows, 2 * nv.multiprocessors())
    partial = nv.scratch((2, blocks, width), nv.f32)

    @tile.kernel(blocks, block=256, blocks_per_sm=2, early_launch=True)
    def each_row() -> None:
        x_row, dy_row = tile.shared(width, x.dtype), tile.shared(width, dy.dtype)
        scale = tile.load(weight)
        d_weight, d_bias = tile.fragment((1, width)), tile.fragment((1, width))
        ahead = mean[nv.block_id.x], rstd[nv.block_id.x]
        for i in tile.pipelined(nv.block_id.x, rows, blocks, num_stages=3):
            later = nv.minimum(i + blocks, rows - 1)  # its numbers arrive during this row
            (centre, spread), ahead = ahead, (mean[later], rstd[later])
            tile.copy(x[i], x_row)
            tile.copy(dy[i], dy_row)
            given, grad = tile.load(x_row), tile.load(dy_row).astype(nv.f32)
            normal, scaled = (given - centre) * spread, grad * scale
            d_weight, d_bias = d_weight + grad * normal, d_bias + grad
            tile.copy((scaled - scaled.mean() - normal * (scaled * normal).mean()) * spread, dx[i])
        tile.copy(d_weight, partial[0, nv.block_id.x])
        tile.copy(d_bias, partial[1, nv.block_id.x])

    @tile.kernel((nv.cdiv(width, 32), 2), block=256, early_launch=True)
    def fold() -> None:
        columns, which = slice(32 * nv.block_id.x, 32 * nv.block_id.x + 32), nv.block_id.y
        tile.copy(tile.load(partial[which, :, columns]).sum(0), d_affine[which, columns])

    each_row()
    fold()
