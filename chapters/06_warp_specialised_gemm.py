# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 6: a warp-specialised GEMM, in which warpgroups play different roles.

A producer only loads, and two consumers only multiply, half of the tile each. They meet in a
`Pipeline`, which keeps the barriers, their phases and their byte counts. The producer needs few
registers, so it gives the rest to the consumers' accumulators.
"""

import os

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import timing

TILE_M, TILE_N, TILE_K, STAGES = 128, 256, 64, 4


@nv.jit
def gemm(a, b, c):
    a_tma = nv.TMA.tiled(a, (TILE_M, TILE_K))
    b_tma = nv.TMA.tiled(b, (TILE_K, TILE_N))
    depth = a.shape[1]

    @nv.kernel(grid=(nv.cdiv(c.shape[0], TILE_M), nv.cdiv(c.shape[1], TILE_N)), block=384)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        m, n = nv.block_id.x * TILE_M, nv.block_id.y * TILE_N
        ring = nv.Pipeline(STAGES, consumers=2)

        with nv.Warpgroup(0, register_size=40, name="producer"):
            if nv.elect():
                for k in nv.range(0, depth, TILE_K):
                    stage = ring.acquire()
                    a_tma.load(a_tiles[stage.index], stage, at=(m, k))
                    b_tma.load(b_tiles[stage.index], stage, at=(k, n))
                    ring.commit(stage)

        with nv.Warpgroup(128, register_size=232, count=2) as consumer:
            top = 64 * consumer.index
            product = nv.accumulator((64, TILE_N))
            for k in nv.range(0, depth, TILE_K):
                index = ring.wait()
                product += a_tiles[index, top : top + 64] @ b_tiles[index]
                if k > 0:  # the previous multiply has now ended
                    ring.release()
            product.store(c, at=(m + top, n))

    kernel()


rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (200, 384)).astype(bfloat16)
b = rng.integers(-2, 3, (264, 384)).astype(bfloat16).T
c = np.zeros((a.shape[0], b.shape[1]), bfloat16)
gemm(a, b, c)

if timing.gpu_name():
    size = 4096
    inputs = timing.rotation(*rng.standard_normal((3, size, size), np.float32).astype(bfloat16))
    contenders = {"cuBLAS": timing.cublas_gemm(), "warp-specialised": gemm}
    for name, time in timing.compare(contenders, [(x, y.T, z) for x, y, z in inputs]).items():
        print(f"{name}: {time.tflops(2 * size**3):.0f} TFLOP/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(bfloat16))
    print("PASS")

# CHECK: PASS

# IR: nvvm.setmaxregister decrease 40
# IR: scf.for
# IR: nvgpu.mbarrier.try_wait.parity
# IR-COUNT-2: nvgpu.tma.async.load
# IR: %[[BYTES:.*]] = arith.constant 49152 : index
# IR-NEXT: nvgpu.mbarrier.arrive.expect_tx {{.*}}, %[[BYTES]]
# IR: nvdsl.role = "producer"
# IR: nvvm.setmaxregister increase 232
# IR: scf.for {{.*}} -> (vector<128xf32>)
# IR: nvgpu.mbarrier.try_wait.parity
# IR-COUNT-4: wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16
# IR: nvvm.wgmma.wait.group.sync.aligned 1
# IR: nvgpu.mbarrier.arrive
# IR: nvdsl.role = "consumer"
