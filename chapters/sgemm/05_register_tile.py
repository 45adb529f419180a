# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 5: each thread sums a square of 8 x 8.

A column of A times a row of B is 64 multiplies for 16 loads. `.load()` brings a slice into this
thread's registers as a fragment, and fragments broadcast as NumPy's arrays do, so that outer
product is one line.
"""

import os

import numpy as np

import nvdsl as nv

SIDE, DEPTH, OWN = 128, 8, 8
THREADS = (SIDE // OWN) ** 2


def copy(tile, source):
    """The block's threads take the elements in turn."""
    for first in range(0, tile.size, THREADS):
        row, column = divmod(first + nv.thread_id.x, tile.shape[1])
        tile[row, column] = source[row, column]


@nv.jit
def sgemm(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    assert m % SIDE == n % SIDE == k % DEPTH == 0, "the tiles must divide the matrices"

    @nv.kernel(grid=(n // SIDE, m // SIDE), block=THREADS)
    def kernel():
        a_tile, b_tile = nv.shared((SIDE, DEPTH), nv.f32), nv.shared((DEPTH, SIDE), nv.f32)
        top, left = nv.block_id.y * SIDE, nv.block_id.x * SIDE
        y, x = (OWN * i for i in divmod(nv.thread_id.x, SIDE // OWN))
        sums = nv.zeros((OWN, OWN), nv.f32)
        for start in nv.range(0, k, DEPTH):
            copy(a_tile, a[top : top + SIDE, start : start + DEPTH])
            copy(b_tile, b[start : start + DEPTH, left : left + SIDE])
            nv.sync_block()
            for i in range(DEPTH):
                sums += a_tile[y : y + OWN, i, None].load() * b_tile[i, x : x + OWN].load()
            nv.sync_block()
        sums.store(c, at=(top + y, left + x))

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

# IR: scf.for {{.*}} -> (vector<64xf32>)
# IR-COUNT-8: arith.mulf {{.*}} vector<64xf32>
