# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 9: a GEMM from cp.async, ldmatrix and mma.sync.

Before TMA and wgmma, threads did all the moving. It is slower on Hopper, but asks less: rows need
no alignment, and a warp multiplies alone, with operands that it can change in its registers.

- `cp.async` copies 16 bytes a thread into shared memory. A thread waits for its own copies, by
  groups, and a barrier then tells it that everyone else's have landed too.
- `ldmatrix` deals 8 x 8 matrices out to the lanes of a warp. The swizzle puts their 8 rows in
  different banks.
- `mma.sync` multiplies 16 x 8 x 16 in registers. A fragment knows which lane holds what, so one
  call makes all the instructions for a warp's 64 x 64.
"""

import os

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import timing

TILE, WARP_TILE, TILE_K, STAGES = 128, 64, 64, 3
MMA = nv.MMA("m16n8k16", nv.bf16)


@nv.jit
def gemm(a, b, c):
    steps = nv.cdiv(a.shape[1], TILE_K)

    @nv.kernel(grid=(nv.cdiv(c.shape[0], TILE), nv.cdiv(c.shape[1], TILE)), block=128)
    def kernel():
        a_tiles = nv.shared_tile((STAGES, TILE, TILE_K), a.dtype)
        b_tiles = nv.shared_tile((STAGES, TILE, TILE_K), b.dtype).T  # K is contiguous, as in b
        m, n = nv.block_id.x * TILE, nv.block_id.y * TILE
        top, left = nv.warp_id() // 2 * WARP_TILE, nv.warp_id() % 2 * WARP_TILE

        def load(step):
            if step < steps:
                nv.copy_tile_async(a_tiles[step % STAGES], a, at=(m, step * TILE_K))
                nv.copy_tile_async(b_tiles[step % STAGES], b, at=(step * TILE_K, n))
            nv.commit_copies()  # an empty group too, so that the count below stays right

        for first in range(STAGES - 1):
            load(first)

        product = MMA.zeros((WARP_TILE, WARP_TILE))
        for step in nv.range(steps):
            nv.wait_copies(STAGES - 2)
            nv.sync_block()  # this stage is full, and every warp has finished with the last
            load(step + STAGES - 1)
            a_rows = a_tiles[step % STAGES, top : top + WARP_TILE]
            b_columns = b_tiles[step % STAGES, :, left : left + WARP_TILE]
            product = MMA(MMA.load("a", a_rows), MMA.load("b", b_columns), product)
        product.store(c, at=(m + top, n + left))

    kernel()


# Rows of 404 bytes, which TMA would refuse, are copied 4 bytes at a time.
rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (150, 202)).astype(bfloat16)
b = rng.integers(-2, 3, (100, 202)).astype(bfloat16).T
c = np.zeros((a.shape[0], b.shape[1]), bfloat16)
gemm(a, b, c)

if timing.gpu_name():
    size = 4096
    inputs = timing.rotation(*rng.standard_normal((3, size, size), np.float32).astype(bfloat16))
    contenders = {"cuBLAS": timing.cublas_gemm(), "mma.sync": gemm}
    for name, time in timing.compare(contenders, [(x, y.T, z) for x, y, z in inputs]).items():
        print(f"{name}: {time.tflops(2 * size**3):.0f} TFLOP/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(bfloat16))
    print("PASS")

# CHECK: PASS

# IR: nvvm.cp.async.shared.global {{.*}}, 4, cache = ca
# IR: nvvm.cp.async.commit.group
# IR: nvvm.cp.async.wait.group 1
# IR-NEXT: gpu.barrier
# IR: nvvm.cp.async.commit.group
# IR-COUNT-32: nvvm.ldmatrix {{.*}} num = 4
# IR-COUNT-128: nvvm.mma.sync {{.*}} #nvvm.shape<m = 16, n = 8, k = 16>
