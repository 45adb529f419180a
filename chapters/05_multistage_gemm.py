# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 5: a multistage GEMM, which loads ahead while it multiplies.

Shared memory holds a ring of stages, each with its own mbarrier. A barrier's phase flips each
time it completes, so the n-th lap of the ring waits for parity n % 2.

`range` is unrolled by Python; `nv.range` is a loop on the device.
"""

import os

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import timing

TILE_M, TILE_N, TILE_K, STAGES = 128, 128, 64, 3


@nv.jit
def gemm(a, b, c):
    a_tma = nv.TMA.tiled(a, (TILE_M, TILE_K))
    b_tma = nv.TMA.tiled(b, (TILE_K, TILE_N))
    steps = nv.cdiv(a.shape[1], TILE_K)

    @nv.kernel(grid=(nv.cdiv(c.shape[0], TILE_M), nv.cdiv(c.shape[1], TILE_N)), block=128)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        m, n = nv.block_id.x * TILE_M, nv.block_id.y * TILE_N
        leader = nv.elect()
        loaded = nv.Mbarriers(STAGES)
        for barrier in loaded:
            barrier.init(1, predicate=leader)

        def load(step):
            if leader and step < steps:
                stage = step % STAGES
                loaded[stage].expect(a_tiles[stage], b_tiles[stage])
                a_tma.load(a_tiles[stage], loaded[stage], at=(m, step * TILE_K))
                b_tma.load(b_tiles[stage], loaded[stage], at=(step * TILE_K, n))

        for first in range(STAGES - 1):
            load(first)

        product = nv.accumulator((TILE_M, TILE_N))
        for step in nv.range(steps):
            phase, stage = divmod(step, STAGES)
            loaded[stage].try_wait(phase % 2)
            # `+=` returns once the previous step's multiply has ended, which frees that stage.
            product += a_tiles[stage] @ b_tiles[stage]
            nv.sync_block()
            load(step + STAGES - 1)
        product.store(c, at=(m, n))

    kernel()


rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (200, 320)).astype(bfloat16)
b = rng.integers(-2, 3, (136, 320)).astype(bfloat16).T
c = np.zeros((a.shape[0], b.shape[1]), bfloat16)
gemm(a, b, c)

if timing.gpu_name():
    size = 4096
    inputs = timing.rotation(*rng.standard_normal((3, size, size), np.float32).astype(bfloat16))
    contenders = {"cuBLAS": timing.cublas_gemm(), "multistage": gemm}
    for name, time in timing.compare(contenders, [(x, y.T, z) for x, y, z in inputs]).items():
        print(f"{name}: {time.tflops(2 * size**3):.0f} TFLOP/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(bfloat16))
    print("PASS")

# CHECK: PASS

# IR: nvgpu.mbarrier.create {{.*}} num_barriers = 3
# IR-COUNT-3: nvgpu.mbarrier.init
# IR-NEXT: gpu.barrier
# IR-COUNT-4: nvgpu.tma.async.load
# IR: scf.for {{.*}}vector<128xf32>)
# IR: nvgpu.mbarrier.try_wait.parity
# IR-COUNT-8: wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16
# IR: nvvm.wgmma.wait.group.sync.aligned 1
# IR-COUNT-2: nvgpu.tma.async.load
# IR: scf.yield
# IR: nvvm.wgmma.wait.group.sync.aligned 0
