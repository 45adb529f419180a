# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 1: one thread for each element of C.

The 32 threads of a warp have consecutive values of `thread_id.x`, which here selects the row. So
each load of A touches 32 different cache lines, and uses four bytes of each.
"""

import os

import numpy as np

import nvdsl as nv

SIDE = 32


@nv.jit
def sgemm(a, b, c):
    (m, k), n = a.shape, b.shape[1]

    @nv.kernel(grid=(nv.cdiv(m, SIDE), nv.cdiv(n, SIDE)), block=(SIDE, SIDE))
    def kernel():
        row = nv.block_id.x * SIDE + nv.thread_id.x
        column = nv.block_id.y * SIDE + nv.thread_id.y
        if row < m and column < n:
            total = 0.0
            for i in nv.range(k):
                total += a[row, i] * b[i, column]
            c[row, column] = total

    kernel()


if __name__ == "__main__":
    rng, (m, n, k) = np.random.default_rng(0), (40, 36, 12)
    a = rng.integers(-4, 5, (m, k)).astype(np.float32)
    b = rng.integers(-4, 5, (k, n)).astype(np.float32)
    c = np.zeros((m, n), np.float32)
    sgemm(a, b, c)
    if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
        np.testing.assert_array_equal(c, a @ b)
        print("PASS")

# CHECK: PASS

# IR: scf.for {{.*}} -> (f32)
# IR-COUNT-2: memref.load
# IR: arith.mulf
# IR: arith.addf
# IR: memref.store
