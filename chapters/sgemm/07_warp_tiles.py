# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 7: each warp has a compact tile, and shared memory has no conflicts.

In rung 6 neighbouring lanes read 32 bytes apart, so a 16-byte load uses half the banks, twice. Here
a warp owns 32 x 64 of the result, as four quarters, and a lane owns 4 x 4 in each quarter: the lanes
of a load then cover one run of memory. `nv.count_bank_conflicts` shows the difference.
"""

import os

import numpy as np

import nvdsl as nv

SIDE, DEPTH, THREADS = 128, 8, 256
WARP_ROWS, WARP_COLUMNS = 32, 64


def copy(tile, source):
    """The block's threads take runs of four elements in turn."""
    for first in range(0, tile.size // 4, THREADS):
        row, run = divmod(first + nv.thread_id.x, tile.shape[1] // 4)
        tile[row, 4 * run : 4 * run + 4] = source[row, 4 * run : 4 * run + 4]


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
        # The padding spreads the transposing stores over the banks.
        a_tile = nv.shared((DEPTH, SIDE + 4), nv.f32)[:, :SIDE]
        b_tile = nv.shared((DEPTH, SIDE), nv.f32)
        top, left = nv.block_id.y * SIDE, nv.block_id.x * SIDE
        warp, lane = divmod(nv.thread_id.x, 32)
        y = warp // 2 * WARP_ROWS + lane // 16 * 8 + lane % 2 * 4
        x = warp % 2 * WARP_COLUMNS + lane // 2 % 8 * 4
        sums = nv.zeros((8, 8), nv.f32)
        for start in nv.range(0, k, DEPTH):
            copy(a_tile.T, a[top : top + SIDE, start : start + DEPTH])
            copy(b_tile, b[start : start + DEPTH, left : left + SIDE])
            nv.sync_block()
            for i in range(DEPTH):
                column = runs(a_tile[i], y, WARP_ROWS // 2)
                sums += column[:, None] * runs(b_tile[i], x, WARP_COLUMNS // 2)
            nv.sync_block()
        for i in range(2):
            for j in range(2):
                corner = top + y + i * WARP_ROWS // 2, left + x + j * WARP_COLUMNS // 2
                sums[4 * i : 4 * i + 4, 4 * j : 4 * j + 4].store(c, at=corner)

    kernel()


if __name__ == "__main__":
    rng, (m, n, k) = np.random.default_rng(0), (128, 256, 16)
    a = rng.integers(-4, 5, (m, k)).astype(np.float32)
    b = rng.integers(-4, 5, (k, n)).astype(np.float32)
    c = np.zeros((m, n), np.float32)
    sgemm(a, b, c)
    if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
        np.testing.assert_array_equal(c, a @ b)
        print("PASS")

# CHECK: PASS

# IR: memref<8x132xf32, #gpu.address_space<workgroup>>
# IR: scf.for
# IR-COUNT-8: arith.mulf {{.*}} vector<64xf32>
