# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Rung 9: the tensor cores, which give up precision for speed.

`wgmma` reads f32 as tf32, keeping 10 of the 23 bits after the point, so this rung computes something
else than the others do. It also needs both operands contiguous along K: B is stored transposed.

TMA does all the copying, edges included, and one `@` is the whole inner loop. Chapters 4 to 7 build
such a kernel step by step.
"""

import os

import numpy as np

import nvdsl as nv

SIDE, DEPTH, STAGES = 128, 32, 4


@nv.jit
def sgemm(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    a_tma, b_tma = nv.TMA.tiled(a, (SIDE, DEPTH)), nv.TMA.tiled(b, (DEPTH, SIDE))

    @nv.kernel(grid=(nv.cdiv(n, SIDE), nv.cdiv(m, SIDE)), block=384)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        top, left = nv.block_id.y * SIDE, nv.block_id.x * SIDE
        ring = nv.Pipeline(STAGES, consumers=2)

        with nv.Warpgroup(0, name="producer"):
            if nv.elect():
                for start in nv.range(0, k, DEPTH):
                    stage = ring.acquire()
                    a_tma.load(a_tiles[stage.index], stage, at=(top, start))
                    b_tma.load(b_tiles[stage.index], stage, at=(start, left))
                    ring.commit(stage)

        with nv.Warpgroup(128, count=2) as consumer:
            y = 64 * consumer.index
            sums = nv.accumulator((64, SIDE))
            for start in nv.range(0, k, DEPTH):
                index = ring.wait()
                sums += a_tiles[index, y : y + 64] @ b_tiles[index]
                if start > 0:
                    ring.release()  # the previous step's stage, whose multiply has ended
            sums.store(c, at=(top + y, left))

    kernel()


if __name__ == "__main__":
    rng, (m, n, k) = np.random.default_rng(0), (136, 128, 160)
    a = rng.integers(-4, 5, (m, k)).astype(np.float32)
    b = rng.integers(-4, 5, (n, k)).astype(np.float32).T
    c = np.zeros((m, n), np.float32)
    sgemm(a, b, c)
    if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
        np.testing.assert_array_equal(c, a @ b)
        print("PASS")

# CHECK: PASS

# IR-COUNT-2: nvgpu.tma.async.load
# IR-COUNT-4: wgmma.mma_async.sync.aligned.m64n128k8.f32.tf32.tf32
