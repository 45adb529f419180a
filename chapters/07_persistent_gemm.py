# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 7: the persistent, clustered GEMM.

Three things lie between chapter 6 and the speed of cuBLAS:

- Blocks are persistent. There is one for each multiprocessor, and it goes from tile to tile, so
  the producer loads the next tile while the consumers write out the last.
- Blocks come in clusters of two, one above the other. Both need the same tile of B, so each
  loads half and multicasts it to both.
- The result leaves through shared memory and TMA, which writes it while the next multiply runs.
"""

import os

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import timing

TILE_M, TILE_N, TILE_K, STAGES = 128, 256, 64, 4


@nv.jit
def gemm(a, b, c):
    tiles = nv.TileScheduler(c.shape, (TILE_M, TILE_N), nv.multiprocessors(), cluster=(2, 1))
    a_tma = nv.TMA.tiled(a, (TILE_M, TILE_K))
    b_tma = nv.TMA.tiled(b, (TILE_K, TILE_N), multicast=tiles.same_columns)
    c_tma = nv.TMA.tiled(c, (64, 64))
    depth = a.shape[1]

    @nv.kernel(grid=tiles.grid, block=384, cluster=tiles.cluster_size)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        ring = nv.Pipeline(STAGES, consumers=2, multicast=True)

        with nv.Warpgroup(0, register_size=40, name="producer"):
            if nv.elect():
                for m, n in tiles:
                    for k in nv.range(0, depth, TILE_K):
                        stage = ring.acquire()
                        a_tma.load(a_tiles[stage.index], stage, at=(m, k))
                        b_tma.load(b_tiles[stage.index], stage, at=(k, n))
                        ring.commit(stage)
                ring.drain()  # the other block's consumers still signal this one

        with nv.Warpgroup(128, register_size=232, count=2) as consumer:
            top = 64 * consumer.index
            writer = nv.TileWriter(c_tma)
            for m, n in tiles:
                product = nv.accumulator((64, TILE_N))
                for k in nv.range(0, depth, TILE_K):
                    index = ring.wait()
                    product += a_tiles[index, top : top + 64] @ b_tiles[index]
                    if k > 0:
                        ring.release()
                result = product.wait()
                ring.release()
                writer.write(result, at=(m + top, n))
            writer.drain()

    kernel()


rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (300, 384)).astype(bfloat16)
b = rng.integers(-2, 3, (264, 384)).astype(bfloat16).T
c = np.zeros((a.shape[0], b.shape[1]), bfloat16)
gemm(a, b, c)

if timing.gpu_name():
    size = 4096
    inputs = timing.rotation(*rng.standard_normal((3, size, size), np.float32).astype(bfloat16))
    contenders = {"cuBLAS": timing.cublas_gemm(), "persistent": gemm}
    for name, time in timing.compare(contenders, [(x, y.T, z) for x, y, z in inputs]).items():
        print(f"{name}: {time.tflops(2 * size**3):.0f} TFLOP/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(bfloat16))
    print("PASS")

# CHECK: PASS

# IR: nvvm.fence.mbarrier.init
# IR-NEXT: nvvm.cluster.arrive.relaxed
# IR-NEXT: nvvm.cluster.wait
# IR: nvgpu.tma.async.load {{.*}} memref<128x64xbf16
# IR: nvgpu.tma.async.load {{.*}} multicast_mask = {{.*}} memref<128x64xbf16
# IR: nvdsl.role = "producer"
# IR-COUNT-4: wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16
# IR: nvvm.mapa
# IR-NEXT: nvvm.mbarrier.arrive
# IR: nvvm.wgmma.wait.group.sync.aligned 0
# IR-COUNT-4: nvvm.stmatrix
# IR: nvvm.fence.proxy
# IR: nvvm.barrier
# IR: nvgpu.tma.async.store
# IR: nvdsl.role = "consumer"
# IR: nvdsl.cluster = array<i64: 2, 1, 1>
