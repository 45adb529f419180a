# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 2: SAXPY, one element for each thread.

Arrays are indexed as in NumPy, and `if` works on values that differ from thread to thread.
Extents are compiled in unless they are marked dynamic; here one compilation serves every length.
"""

import os

import numpy as np

import nvdsl as nv

THREADS = 256


@nv.jit(dynamic=True)
def saxpy(x, y, alpha):
    length = x.shape[0]

    @nv.kernel(grid=nv.cdiv(length, THREADS), block=THREADS)
    def kernel():
        i = nv.block_id.x * THREADS + nv.thread_id.x
        if i < length:  # the last block reaches past the end
            y[i] += alpha * x[i]

    kernel()


rng = np.random.default_rng(0)
x, y = rng.standard_normal((2, 1000), np.float32)
expected = y + 2 * x
saxpy(x, y, 2.0)  # NumPy arrays are copied in and out; CuPy's and torch's are used in place

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(y, expected)
    print("PASS")

# CHECK: PASS

# IR: func.func @saxpy(%[[X:.*]]: memref<?xf32>, %[[Y:.*]]: memref<?xf32>, %[[ALPHA:.*]]: f32)
# IR: gpu.launch
# IR: %[[INSIDE:.*]] = arith.cmpi slt
# IR: scf.if %[[INSIDE]]
# IR: memref.load %[[Y]]
# IR: memref.load %[[X]]
# IR: arith.mulf %[[ALPHA]]
# IR: memref.store {{.*}}, %[[Y]]
