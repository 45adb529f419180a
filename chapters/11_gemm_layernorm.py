# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 11: a layer norm in a GEMM's epilogue.

As a kernel of its own, a layer norm reads the product back from memory and writes it again. But
the product is in registers when the multiply ends, and an accumulator is a fragment, with
arithmetic and row sums. A row of it lies in four lanes, so a sum costs two shuffles.

The catch is that a tile has at most 256 columns, and a norm needs the whole row. So the blocks of
a cluster sit side by side, and add up their sums through each other's shared memory. A cluster
barrier will not do for that, since it would stop the producer too, which by then is loading the
next tile. With a `ClusterExchange`, a warp waits only for the same warp of the other blocks.

The variance is the mean square of the centred values. The mean of the squares less the square of
the mean would save an exchange, and lose every digit when the mean is large.
`nvdsl.kernels.gemm_layernorm` shows how to have both, and takes any width.
"""

import os

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import timing

TILE_M, TILE_N, TILE_K, STAGES = 128, 256, 64, 4


@nv.jit
def gemm_layernorm(a, b, weight, bias, out):
    depth, width = b.shape
    assert width in (256, 512, 1024), "a row must fill 1, 2 or 4 tiles"
    across = width // TILE_N
    blocks = nv.multiprocessors(cluster=across)
    tiles = nv.TileScheduler(out.shape, (TILE_M, TILE_N), blocks, cluster=(1, across))
    a_tma = nv.TMA.tiled(a, (TILE_M, TILE_K), multicast=tiles.same_rows)
    b_tma = nv.TMA.tiled(b, (TILE_K, TILE_N))
    out_tma = nv.TMA.tiled(out, (64, 64))

    @nv.kernel(grid=tiles.grid, block=384, cluster=across)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        ring = nv.Pipeline(STAGES, consumers=2, multicast=True)
        exchange = nv.ClusterExchange()

        with nv.Warpgroup(0, register_size=40, name="producer"):
            if nv.elect():
                for m, n in tiles:
                    for k in nv.range(0, depth, TILE_K):
                        stage = ring.acquire()
                        a_tma.load(a_tiles[stage.index], stage, at=(m, k))
                        b_tma.load(b_tiles[stage.index], stage, at=(k, n))
                        ring.commit(stage)
                ring.drain()

        with nv.Warpgroup(128, register_size=232, count=2) as consumer:
            top = 64 * consumer.index
            writer = nv.TileWriter(out_tma, slots=1)
            for m, n in tiles:
                product = nv.accumulator((64, TILE_N))
                for k in nv.range(0, depth, TILE_K):
                    index = ring.wait()
                    product += a_tiles[index, top : top + 64] @ b_tiles[index]
                    if k > 0:
                        ring.release()
                x = product.wait()
                ring.release()

                x -= exchange.reduce(x.sum()) / width
                x *= nv.rsqrt(exchange.reduce((x * x).sum()) / width + 1e-5)
                # A piece at a time, so that only a few weights are in registers at once.
                for left in range(0, TILE_N, 64):
                    columns = slice(n + left, n + left + 64)
                    piece = x[:, left : left + 64] * weight[columns] + bias[columns]
                    writer.write(piece, at=(m + top, n + left))
            writer.drain()

    kernel()


def arguments(m, n, k):
    rng = np.random.default_rng(0)
    shapes = (m, k), (k, n), n, n, (m, n)
    return [rng.standard_normal(shape, np.float32).astype(bfloat16) for shape in shapes]


def product_only(gemm):
    return lambda a, b, weight, bias, out: gemm(a, b, out)


small = arguments(200, 512, 128)
gemm_layernorm(*small)

if timing.gpu_name():
    cublas = timing.cublas_gemm()
    contenders = {
        "cuBLAS, without the norm": cublas and product_only(cublas),
        "fused": gemm_layernorm,
    }
    large = timing.rotation(*arguments(32768, 512, 1024))
    for name, time in timing.compare(contenders, large).items():
        print(f"{name}: {time.seconds * 1e6:.0f} us")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    a, b, weight, bias, out = (x.astype(np.float64) for x in small)
    x = a @ b
    x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(out.astype(np.float64), x * weight + bias, rtol=2**-8, atol=1e-4)
    print("PASS")

# CHECK: PASS

# IR: nvdsl.role = "producer"
# IR: nvvm.wgmma.wait.group.sync.aligned 0
# IR-COUNT-4: nvvm.shfl.sync{{ +}}bfly
# IR: nvvm.mapa
# IR: st.async
# IR-NOT: nvvm.cluster
# IR: nvgpu.mbarrier.try_wait.parity
# IR: st.async
# IR: math.rsqrt
# IR: nvgpu.tma.async.store
# IR: nvdsl.role = "consumer"
# IR: nvdsl.cluster = array<i64: 2, 1, 1>
