# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 8: the next tiles load while these are multiplied.

A load only stalls a thread when its value is used. So each step starts the next step's loads, into
fragments, before it multiplies. With two buffers in shared memory, one barrier a step is enough.

The fragments are spread over the block by a layout, which takes the place of a copying loop.
`nvdsl/kernels/matmul/f32.py` goes on from here: any shape, and a warpgroup that only loads.
"""

import os

import numpy as np

import nvdsl as nv

SIDE, DEPTH, THREADS = 128, 8, 256
WARP_ROWS, WARP_COLUMNS = 32, 64
A_LAYOUT = nv.Layout.interleaved((SIDE, DEPTH), threads=(128, 2), run=4)
B_LAYOUT = nv.Layout.interleaved((DEPTH, SIDE), threads=(8, 32), run=4)


def runs(row, start, gap):
    """Two runs of four from a row of a tile, `gap` apart."""
    return nv.vector([*row[start : start + 4].load(), *row[start + gap : start + gap + 4].load()])


@nv.jit
def sgemm(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    assert m % SIDE == n % SIDE == k % DEPTH == 0, "the tiles must divide the matrices"
    a, b, c = a.aligned(), b.aligned(), c.aligned()

    @nv.kernel(grid=(n // SIDE, m // SIDE), block=THREADS, blocks_per_sm=2)
    def kernel():
        a_tiles = nv.shared((2, DEPTH, SIDE + 4), nv.f32)[..., :SIDE]
        b_tiles = nv.shared((2, DEPTH, SIDE), nv.f32)
        top, left = nv.block_id.y * SIDE, nv.block_id.x * SIDE
        warp, lane = divmod(nv.thread_id.x, 32)
        y = warp // 2 * WARP_ROWS + lane // 16 * 8 + lane % 2 * 4
        x = warp % 2 * WARP_COLUMNS + lane // 2 % 8 * 4
        sums = nv.zeros((8, 8), nv.f32)

        def fetch(step):
            along = slice(step * DEPTH, (step + 1) * DEPTH)
            return (
                nv.Fragment.load(A_LAYOUT, a[top : top + SIDE, along]),
                nv.Fragment.load(B_LAYOUT, b[along, left : left + SIDE]),
            )

        a_part, b_part = fetch(0)
        for step in nv.range(k // DEPTH, unroll=1):
            a_tile, b_tile = a_tiles[step % 2], b_tiles[step % 2]
            a_tile[...], b_tile[...] = a_part.T, b_part
            nv.sync_block()
            if step + 1 < k // DEPTH:
                a_part, b_part = fetch(step + 1)
            for i in range(DEPTH):
                column = runs(a_tile[i], y, WARP_ROWS // 2)
                sums += column[:, None] * runs(b_tile[i], x, WARP_COLUMNS // 2)
        for i in range(2):
            for j in range(2):
                corner = top + y + i * WARP_ROWS // 2, left + x + j * WARP_COLUMNS // 2
                sums[4 * i : 4 * i + 4, 4 * j : 4 * j + 4].store(c, at=corner)

    kernel()


if __name__ == "__main__":
    rng, (m, n, k) = np.random.default_rng(0), (128, 256, 24)
    a = rng.integers(-4, 5, (m, k)).astype(np.float32)
    b = rng.integers(-4, 5, (k, n)).astype(np.float32)
    c = np.zeros((m, n), np.float32)
    sgemm(a, b, c)
    if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
        np.testing.assert_array_equal(c, a @ b)
        print("PASS")

# CHECK: PASS

# IR: scf.for
# IR: gpu.barrier
# IR-COUNT-2: vector.load
# IR-NOT: gpu.barrier
# IR-COUNT-8: arith.mulf {{.*}} vector<64xf32>
