# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 2: a warp runs along a row of C.

`thread_id.x` now selects the column. A warp reads one element of A, which all its threads share,
and 32 neighbours in B, which are one 128-byte access.

The variant is the same function on a B that is stored transposed. Strides are compiled in, so that
is another kernel. Each thread now walks along its own row in memory, which would suit a CPU, but
the warp is back to 32 cache lines for each load.
"""

import os

import numpy as np

import nvdsl as nv

SIDE = 32


@nv.jit
def sgemm(a, b, c):
    (m, k), n = a.shape, b.shape[1]

    @nv.kernel(grid=(nv.cdiv(n, SIDE), nv.cdiv(m, SIDE)), block=(SIDE, SIDE))
    def kernel():
        row = nv.block_id.y * SIDE + nv.thread_id.y
        column = nv.block_id.x * SIDE + nv.thread_id.x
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
    turned = np.zeros_like(c)
    sgemm(a, np.asfortranarray(b), turned)
    if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
        np.testing.assert_array_equal(c, a @ b)
        np.testing.assert_array_equal(turned, c)
        print("PASS")

# CHECK: PASS

# IR: func.func @sgemm({{.*}}memref<12x36xf32>
# IR: scf.for
# IR: func.func @sgemm({{.*}}memref<12x36xf32, strided<[1, 12]>>
