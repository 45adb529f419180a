# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 4: each thread sums a column of eight elements.

Rung 3 reads shared memory twice for each multiply. Here one element of B stays in a register and
serves eight. The sums are an `nv.local` array, which lives in registers because `range` unrolls and
leaves every index a constant.
"""

import os

import numpy as np

import nvdsl as nv

SIDE, DEPTH, COLUMN = 64, 8, 8
THREADS = SIDE * SIDE // COLUMN  # which is also the size of a tile of A or B


@nv.jit
def sgemm(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    assert m % SIDE == n % SIDE == k % DEPTH == 0, "the tiles must divide the matrices"

    @nv.kernel(grid=(n // SIDE, m // SIDE), block=THREADS)
    def kernel():
        a_tile, b_tile = nv.shared((SIDE, DEPTH), nv.f32), nv.shared((DEPTH, SIDE), nv.f32)
        top, left = nv.block_id.y * SIDE, nv.block_id.x * SIDE
        y, x = divmod(nv.thread_id.x, SIDE)
        a_row, a_column = divmod(nv.thread_id.x, DEPTH)
        sums = nv.local(COLUMN, nv.f32)
        sums[:] = 0
        for start in nv.range(0, k, DEPTH):
            a_tile[a_row, a_column] = a[top + a_row, start + a_column]
            b_tile[y, x] = b[start + y, left + x]
            nv.sync_block()
            for i in range(DEPTH):
                factor = b_tile[i, x]
                for j in range(COLUMN):
                    sums[j] += a_tile[y * COLUMN + j, i] * factor
            nv.sync_block()
        for j in range(COLUMN):
            c[top + y * COLUMN + j, left + x] = sums[j]

    kernel()


if __name__ == "__main__":
    rng, (m, n, k) = np.random.default_rng(0), (128, 64, 16)
    a = rng.integers(-4, 5, (m, k)).astype(np.float32)
    b = rng.integers(-4, 5, (k, n)).astype(np.float32)
    c = np.zeros((m, n), np.float32)
    sgemm(a, b, c)
    if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
        np.testing.assert_array_equal(c, a @ b)
        print("PASS")

# CHECK: PASS

# IR: memref.alloca() {{.*}} memref<8xf32>
# IR: scf.for
# IR-COUNT-64: arith.mulf
