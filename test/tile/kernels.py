"""Tile kernels and data that several test files use."""

import numpy as np

import nvdsl as nv
from nvdsl import tile


def integers(shape, dtype=np.float16, seed=0):
    """Small whole numbers, whose products and sums are exact."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def gemm_function(a, b, c, *, shape=(64, 32, 32), stages=3, block=128, cluster=1, **options):
    rows, columns, depth = shape
    grid = nv.cdiv(c.shape[0], rows * cluster) * cluster, nv.cdiv(c.shape[1], columns)

    @tile.kernel(grid=grid, block=block, cluster=cluster, **options)
    def kernel():
        m, n = rows * nv.block_id.x, columns * nv.block_id.y
        a_tile, b_tile = tile.shared((rows, depth), a.dtype), tile.shared((depth, columns), b.dtype)
        acc = tile.fragment((rows, columns), nv.i32 if a.dtype.is_integer else nv.f32)
        for k in tile.pipelined(0, a.shape[1], depth, num_stages=stages):
            tile.copy(a[m : m + rows, k : k + depth], a_tile)
            tile.copy(b[k : k + depth, n : n + columns], b_tile)
            acc = tile.gemm(a_tile, b_tile, acc)
        tile.copy(acc, c[m : m + rows, n : n + columns])

    kernel()


gemm = nv.jit(gemm_function)
dynamic_gemm = nv.jit(gemm_function, dynamic=True)


def one_block(body, dynamic=False, **options):
    """A function that runs `body(*arguments)` as a tile kernel of one block."""

    @nv.jit(dynamic=dynamic)
    def launch(*arguments):
        tile.kernel(grid=1, **options)(body)(*arguments)

    return launch


def running_sum(x, out):
    """In place, each tile becomes one more than the tile before it."""
    staging = tile.shared((64, 8), nv.f32)
    for m in tile.pipelined(0, 192, 64, num_stages=3):
        tile.copy(x[m : m + 64], staging)
        tile.copy(tile.load(staging) + 1, out[m + 64 : m + 128])


@nv.jit
def shifted(x, out, *, by):
    """`out[i] = 2 * x[i + by]`, with a block for each 64 rows."""

    @tile.kernel(grid=nv.cdiv(out.shape[0], 64))
    def kernel():
        m = 64 * nv.block_id.x
        tile.copy(2 * tile.load(x[m + by : m + by + 64]), out[m : m + 64])

    kernel()
