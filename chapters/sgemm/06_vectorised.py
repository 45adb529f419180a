# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 6: every load moves 16 bytes.

A slice of four floats is one instruction if it is contiguous and aligned. `aligned()` promises that
of the rows, and is checked before the launch; the compiler sees for itself that `4 * run` keeps it.
A's tile is stored transposed, so that the column which a thread needs is contiguous too.
"""

import os

import numpy as np

import nvdsl as nv

SIDE, DEPTH, OWN = 128, 8, 8
THREADS = (SIDE // OWN) ** 2


def copy(tile, source):
    """The block's threads take runs of four elements in turn."""
    for first in range(0, tile.size // 4, THREADS):
        row, run = divmod(first + nv.thread_id.x, tile.shape[1] // 4)
        tile[row, 4 * run : 4 * run + 4] = source[row, 4 * run : 4 * run + 4]


@nv.jit
def sgemm(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    assert m % SIDE == n % SIDE == k % DEPTH == 0, "the tiles must divide the matrices"
    a, b, c = a.aligned(), b.aligned(), c.aligned()

    @nv.kernel(grid=(n // SIDE, m // SIDE), block=THREADS, blocks_per_sm=2)
    def kernel():
        a_tile, b_tile = nv.shared((DEPTH, SIDE), nv.f32), nv.shared((DEPTH, SIDE), nv.f32)
        top, left = nv.block_id.y * SIDE, nv.block_id.x * SIDE
        y, x = (OWN * i for i in divmod(nv.thread_id.x, SIDE // OWN))
        sums = nv.zeros((OWN, OWN), nv.f32)
        for start in nv.range(0, k, DEPTH):
            copy(a_tile.T, a[top : top + SIDE, start : start + DEPTH])
            copy(b_tile, b[start : start + DEPTH, left : left + SIDE])
            nv.sync_block()
            for i in range(DEPTH):
                sums += a_tile[i, y : y + OWN].load()[:, None] * b_tile[i, x : x + OWN].load()
            nv.sync_block()
        c[top + y : top + y + OWN, left + x : left + x + OWN] = sums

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

# IR-COUNT-3: memref.assume_alignment
# IR-NOT: scf.if
# IR-COUNT-34: vector.load {{.*}} vector<4xf32>
# IR-NOT: scf.if
# IR-COUNT-16: vector.store
