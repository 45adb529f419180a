"""An FP8 GEMM with a scale for each 1 by 128 of A and each 128 by 128 of B."""

import nvdsl as nv
from nvdsl import tile


@nv.jit
def block_scaled_gemm(
    a: nv.Array, b: nv.Array, scale_a: nv.Array, scale_b: nv.Array, c: nv.Array
) -> None:
    """`a` is [M, K] and `b` [N, K]. `scale_a` is [K / 128, M] and `scale_b` [N / 128, K / 128]."""
    blocks = nv.multiprocessors(cluster=2)
    tiles = nv.TileScheduler(c.shape, (128, 256), blocks, cluster=(2, 1), band=16)

    @tile.kernel(tiles.grid, block=256, cluster=2, specialise=True, early_launch=True)
    def kernel() -> None:
        a_tile, b_tile = tile.shared((128, 128), a.dtype), tile.shared((256, 128), b.dtype)
        for m, n in tiles:
            halves = [tile.fragment((128, 128)) for _ in range(2)]
            for k in tile.pipelined(a.shape[1] // 128, num_stages=4):
                tile.copy(a[m : m + 128, 128 * k : 128 * k + 128], a_tile)
                tile.copy(b[n : n + 256, 128 * k : 128 * k + 128], b_tile)
                for i in range(2):
                    product = tile.gemm(a_tile, b_tile[128 * i : 128 * i + 128].T)
                    if i == 0:  # the scales arrive while the first multiply runs
                        rows = tile.load(scale_a[k, m : m + 128, None])
                        scales = [scale_b[min(n // 128 + j, len(scale_b) - 1), k] for j in range(2)]
                    halves[i] += product * (rows * scales[i])
            for i, half in enumerate(halves):
                tile.copy(half, c[m : m + 128, n + 128 * i : n + 128 * i + 128])

    kernel()
