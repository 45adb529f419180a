# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 4: one tile on the tensor cores.

wgmma is one instruction for a warpgroup of 128 threads. It reads its operands from shared
memory, where a swizzle spreads each column over all the banks, and adds their product to an
accumulator in the warpgroup's registers. `TMA.tiled` picks the swizzle, and `shared_tiles`
allocates a tile that matches it.
"""

import os

import numpy as np

import nvdsl as nv


@nv.jit
def multiply(a, b, c):
    a_tma = nv.TMA.tiled(a, a.shape)
    b_tma = nv.TMA.tiled(b, b.shape)

    @nv.kernel(grid=1, block=128)
    def kernel():
        a_tile, b_tile = a_tma.shared_tiles(), b_tma.shared_tiles()
        loaded = nv.Mbarriers()[0]
        leader = nv.elect()
        loaded.init(1, predicate=leader)
        if leader:
            loaded.expect(a_tile, b_tile)
            a_tma.load(a_tile, loaded, at=(0, 0))
            b_tma.load(b_tile, loaded, at=(0, 0))
        loaded.try_wait()

        product = nv.accumulator(c.shape)
        product += a_tile @ b_tile  # this only starts the multiply
        nv.maximum(product, 0).store(c)  # any use of the result waits for it

    kernel()


rng = np.random.default_rng(0)
a = rng.integers(-4, 5, (64, 64)).astype(np.float16)
b = rng.integers(-4, 5, (64, 128)).astype(np.float16)
c = np.zeros((64, 128), np.float32)
multiply(a, b, c)

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(c, np.maximum(a.astype(np.float32) @ b, 0))
    print("PASS")

# CHECK: PASS

# A swizzle is at most 128 bytes wide, so B's 128 columns take two boxes.
# IR: nvgpu.tma.create.descriptor {{.*}} memref<64x64xf16, 3>, swizzle = swizzle_128b
# IR: nvgpu.tma.create.descriptor {{.*}} memref<64x64xf16, 3>, swizzle = swizzle_128b
# IR-COUNT-3: nvgpu.tma.async.load
# IR: nvgpu.mbarrier.try_wait.parity
# IR: nvvm.wgmma.fence.aligned
# IR-COUNT-4: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16
# IR: nvvm.wgmma.commit.group.sync.aligned
# IR: nvvm.wgmma.wait.group.sync.aligned 0
# IR: arith.maximumf {{.*}} : vector<64xf32>
