# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 3: a block shares what it reads.

Its threads copy a square of A and one of B into shared memory, an element each, and then use every
element 32 times. One barrier stands between the copy and the use, and one before the next copy:
take either out, and the simulator reports the race.
"""

import os

import numpy as np

import nvdsl as nv

SIDE = 32


@nv.jit
def sgemm(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    assert m % SIDE == n % SIDE == k % SIDE == 0, "the tiles must divide the matrices"

    @nv.kernel(grid=(n // SIDE, m // SIDE), block=(SIDE, SIDE))
    def kernel():
        a_tile, b_tile = nv.shared((SIDE, SIDE), nv.f32), nv.shared((SIDE, SIDE), nv.f32)
        y, x = nv.thread_id.y, nv.thread_id.x
        row, column = nv.block_id.y * SIDE + y, nv.block_id.x * SIDE + x
        total: nv.Scalar = 0.0
        for start in nv.range(0, k, SIDE):
            a_tile[y, x], b_tile[y, x] = a[row, start + x], b[start + y, column]
            nv.sync_block()
            for i in range(SIDE):
                total += a_tile[y, i] * b_tile[i, x]
            nv.sync_block()
        c[row, column] = total

    kernel()


if __name__ == "__main__":
    rng, (m, n, k) = np.random.default_rng(0), (64, 32, 64)
    a = rng.integers(-4, 5, (m, k)).astype(np.float32)
    b = rng.integers(-4, 5, (k, n)).astype(np.float32)
    c = np.zeros((m, n), np.float32)
    sgemm(a, b, c)
    if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
        np.testing.assert_array_equal(c, a @ b)
        print("PASS")

# CHECK: PASS

# IR: scf.for
# IR-COUNT-2: memref.store {{.*}}workgroup
# IR: gpu.barrier
# IR-COUNT-32: arith.mulf
# IR: gpu.barrier
