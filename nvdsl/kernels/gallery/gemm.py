"""A persistent GEMM: two warpgroups share each tile, and two blocks share each part of B."""

import nvdsl as nv
from nvdsl import tile


@nv.jit
def gemm(a: nv.Array, b: nv.Array, c: nv.Array) -> None:
    """`c = a @ b`, for 16-bit floats."""
    tiles = nv.TileScheduler(c.shape, (128, 256), nv.multiprocessors(cluster=2), cluster=(2, 1))

    @tile.kernel(tiles.grid, block=256, cluster=2, specialise=True, early_launch=True)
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
