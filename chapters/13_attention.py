# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 13: causal attention, with two multiplies and a softmax between them.

The scores `q @ k.T` are too many to store, so they are made, used and dropped a tile at a time.
Each row keeps the highest score so far, and when that rises, what it has summed shrinks to match.

- An accumulator is a fragment. It can be masked, reduced along its rows and converted, and it is
  then the left operand of the next multiply, without leaving the registers.
- The tensor cores would stand idle during each softmax. So the two consumers take turns: one
  starts both of its multiplies, and does its softmax while the other's run.

`nvdsl.kernels.attention` adds persistent blocks, and skips most of the rescaling.
"""

import math
import os

import numpy as np

import nvdsl as nv
from nvdsl import kernels, timing

TILE, D, STAGES = 128, 128, 2
SCALE = math.log2(math.e) / math.sqrt(D)  # the GPU's exponential has the base 2


@nv.jit
def attention(q, k, v, out):
    heads, length, _ = q.shape
    q_tma, k_tma, v_tma = (nv.TMA.tiled(x, (TILE, D)) for x in (q, k, v))
    out_tma = nv.TMA.tiled(out, (64, 64))

    @nv.kernel(grid=(nv.cdiv(length, TILE), heads), block=384)
    def kernel():
        q_tiles = q_tma.shared_tiles(1)
        k_tiles, v_tiles = k_tma.shared_tiles(STAGES), v_tma.shared_tiles(STAGES)
        queries = nv.Pipeline(1, consumers=2)
        keys, values = nv.Pipeline(STAGES, consumers=2), nv.Pipeline(STAGES, consumers=2)
        turns = nv.NamedBarrier(256, count=2)
        head = nv.block_id.y
        diagonal = nv.grid_dim.x - 1 - nv.block_id.x  # the longest rows start first

        def load(ring, tma, tiles, number):
            stage = ring.acquire()
            tma.load(tiles[stage.index], stage, at=(head, number * TILE, 0))
            ring.commit(stage)

        with nv.Warpgroup(0, register_size=24, name="producer"):
            if nv.elect():
                load(queries, q_tma, q_tiles, diagonal)
                for number in nv.range(diagonal, -1, -1):
                    load(keys, k_tma, k_tiles, number)
                    load(values, v_tma, v_tiles, number)

        with nv.Warpgroup(128, register_size=240, count=2) as consumer:
            me, top = consumer.index, 64 * consumer.index
            query = q_tiles[queries.wait(), top : top + 64]

            # Only the tile on the diagonal needs a mask, which also hides the keys past the end.
            scores = nv.matmul_async(query, k_tiles[keys.wait()].T).wait()
            keys.release()
            scores = nv.where(scores.indices(1) <= top + scores.indices(0), scores, -math.inf)
            row_max = scores.max()
            exps = nv.exp2((scores - row_max) * SCALE, fast=True)
            row_sum, weights = exps.sum(), exps.astype(v.dtype)
            sums = nv.accumulator((64, D))

            if me == 1:
                turns[0].arrive()
            for _ in nv.range(diagonal):
                key = k_tiles[keys.wait()]
                turns[me].sync()
                product = nv.matmul_async(query, key.T)  # this tile's scores
                sums.mma(weights, v_tiles[values.wait()])  # and the values of the one before
                turns[1 - me].arrive()

                scores = product.wait(pending=1)
                keys.release()
                earlier, row_max = row_max, nv.maximum(row_max, scores.max())
                rescale = nv.exp2((earlier - row_max) * SCALE, fast=True)
                exps = nv.exp2(nv.fma(scores, SCALE, row_max * -SCALE), fast=True)
                row_sum = row_sum * rescale + exps.sum()
                sums *= rescale  # waits for the second multiply
                values.release()
                weights = exps.astype(v.dtype)
            if me == 0:
                turns[0].sync()

            sums.mma(weights, v_tiles[values.wait()])
            writer = nv.TileWriter(out_tma)
            writer.write(sums * (1 / row_sum), at=(head, diagonal * TILE + top, 0))
            writer.drain()

    kernel()


def library(q, k, v, out):
    kernels.attention(q[None], k[None], v[None], causal=True, out=out[None])


rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 2, 300, D)).astype(np.float16)
out = np.zeros_like(q)
attention(q, k, v, out)

if timing.gpu_name():
    shape = (16, 8192, D)
    inputs = timing.rotation(*rng.standard_normal((4, *shape), np.float32).astype(np.float16))
    for name, time in timing.compare({"chapter": attention, "library": library}, inputs).items():
        print(f"{name}: {time.tflops(2 * math.prod(shape) * shape[1]):.0f} TFLOP/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    logits = q.astype(float) @ k.astype(float).swapaxes(1, 2) / math.sqrt(D)
    exact = np.tril(np.exp(logits))
    np.testing.assert_allclose(out, exact / exact.sum(2, keepdims=True) @ v, atol=2e-3)
    print("PASS")

# CHECK: PASS

# IR: nvdsl.role = "producer"
# IR: scf.for
# IR: nvvm.barrier id
# IR-COUNT-8: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {{.*}} "=f,0,l,l,b"
# IR-COUNT-8: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {{.*}} "=f,0,r,l,b"
# IR: nvvm.barrier.arrive
# IR: nvvm.wgmma.wait.group.sync.aligned 1
# IR: nvvm.shfl.sync bfly
# IR: math.exp2 {{.*}} fastmath<afn> : vector<64xf32>
# IR: nvvm.wgmma.wait.group.sync.aligned 0
# IR: nvdsl.role = "consumer"
