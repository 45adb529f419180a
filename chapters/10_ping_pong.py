# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 10: ping-pong, which hides the epilogue.

In chapter 7 both consumers finish a tile at the same moment, and the tensor cores idle while they
write it. Here each consumer owns a whole tile, and they take turns: one multiplies while the other
adds the bias, applies ReLU and stores. A pair of named barriers passes the turn.

Both still read one ring, so each skips the stages that hold the other's tile.
"""

import os

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import timing

TILE_M, TILE_N, TILE_K, STAGES = 128, 128, 64, 6


@nv.jit
def gemm(a, b, c, bias, *, blocks=None):
    blocks = blocks or nv.multiprocessors()
    tiles = nv.TileScheduler(c.shape, (TILE_M, TILE_N), blocks, cluster=(2, 1))
    a_tma = nv.TMA.tiled(a, (TILE_M, TILE_K))
    b_tma = nv.TMA.tiled(b, (TILE_K, TILE_N), multicast=tiles.same_columns)
    c_tma = nv.TMA.tiled(c, (64, 64))
    steps = nv.cdiv(a.shape[1], TILE_K)

    @nv.kernel(grid=tiles.grid, block=384, cluster=tiles.cluster_size)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        ring = nv.Pipeline(STAGES, consumers=1, multicast=True)  # each stage has one reader
        turns = nv.NamedBarrier(256, count=2)  # one warpgroup arrives, and the other waits

        with nv.Warpgroup(0, register_size=40, name="producer"):
            if nv.elect():
                for m, n in tiles:
                    for step in nv.range(steps):
                        stage = ring.acquire()
                        a_tma.load(a_tiles[stage.index], stage, at=(m, step * TILE_K))
                        b_tma.load(b_tiles[stage.index], stage, at=(step * TILE_K, n))
                        ring.commit(stage)
                ring.drain()

        with nv.Warpgroup(128, register_size=232, count=2) as consumer:
            me, writer = consumer.index, nv.TileWriter(c_tma)
            if me == 1:
                turns[0].arrive()
                ring.skip(steps)
            for m, n in tiles[me::2]:
                turns[me].sync()
                product = nv.accumulator((TILE_M, TILE_N))
                for step in nv.range(steps):
                    index = ring.wait()
                    product += a_tiles[index] @ b_tiles[index]
                    if step > 0:
                        ring.release()
                turns[1 - me].arrive()
                result = product.wait()
                ring.release()
                ring.skip(steps)

                row = nv.Fragment.load(result.layout.reduced(0), bias[None], at=(0, n))
                writer.write(nv.maximum(result + row, 0), at=(m, n))
            writer.drain()

    kernel()


def product_only(gemm):
    return lambda a, b, c, bias: gemm(a, b, c)


rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (200, 256)).astype(bfloat16)
b = rng.integers(-2, 3, (328, 256)).astype(bfloat16).T
bias = rng.integers(-9, 9, 328).astype(np.float32)
c = np.zeros((200, 328), bfloat16)
gemm(a, b, c, bias, blocks=2)  # few blocks, so that there are turns to take

if timing.gpu_name():
    size = 4096
    matrices = rng.standard_normal((3, size, size), np.float32).astype(bfloat16)
    inputs = [(x, y.T, *rest) for x, y, *rest in timing.rotation(*matrices, np.ones(size, "f4"))]
    cublas = timing.cublas_gemm()
    contenders = {"cuBLAS, product only": cublas and product_only(cublas), "ping-pong": gemm}
    for name, time in timing.compare(contenders, inputs).items():
        print(f"{name}: {time.tflops(2 * size**3):.0f} TFLOP/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    expected = np.maximum(a.astype(np.float32) @ b.astype(np.float32) + bias, 0)
    np.testing.assert_array_equal(c, expected.astype(bfloat16))
    print("PASS")

# CHECK: PASS

# IR: nvdsl.role = "producer"
# IR: nvvm.barrier.arrive
# IR: scf.for
# IR: nvvm.barrier id
# IR-COUNT-8: wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16
# IR: nvvm.barrier.arrive
# IR: nvvm.wgmma.wait.group.sync.aligned 0
# IR: arith.maximumf {{.*}} : vector<128xf32>
# IR: nvgpu.tma.async.store
