# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 12: a grouped GEMM in FP8.

A mixture of experts sorts its tokens by expert, and multiplies each group of rows by that
expert's weights. Three things differ from chapter 7:

- Only the device knows the groups' sizes. Each role reads them and walks the same list of tiles,
  and one tensor map for each operand serves every group.
- A tile may pass the end of its group. Loading the next group's rows does no harm, but storing
  them would, so the store is cut at the group's end.
- In FP8 the tensor cores keep only about 14 bits of a running sum. So each step's product starts
  afresh, and the threads add it to a total in f32. One warpgroup adds while the other multiplies.

`nvdsl.kernels.grouped_gemm` adds wider tiles, clusters, TMA stores and a warp for the scales.
"""

import os

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import nvdsl as nv

TILE, STAGES = 128, 6  # 128 of K is one 128-byte row of FP8


def for_each_tile(offsets, columns, visit):
    """Number the tiles of all groups in one sequence, and visit this block's share."""
    start, turn = 0, nv.block_id.x
    for group in nv.range(offsets.shape[0]):
        end = offsets[group]
        down = nv.cdiv(end - start, TILE)
        count = down * nv.cdiv(columns, TILE)
        while turn < count:
            visit(group, start + turn % down * TILE, turn // down * TILE, end)
            turn += nv.grid_dim.x
        start, turn = end, turn - count


@nv.jit(dynamic={"a": 0, "scale_a": 0, "c": 0})
def grouped_gemm(a, b, offsets, scale_a, scale_b, c):
    a_tma, b_tma = nv.TMA.tiled(a, (TILE, TILE)), nv.TMA.tiled(b, (TILE, TILE))
    _, depth, columns = b.shape

    @nv.kernel(grid=nv.multiprocessors(), block=384)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        ring = nv.Pipeline(STAGES, consumers=2)

        def load(group, m, n, end):
            for k in nv.range(0, depth, TILE):
                stage = ring.acquire()
                a_tma.load(a_tiles[stage.index], stage, at=(m, k))
                b_tma.load(b_tiles[stage.index], stage, at=(group, k, n))
                ring.commit(stage)

        def multiply(group, m, n, end):
            top = 64 * (nv.warpgroup_id() - 1)
            layout = nv.Layout.accumulator(64, TILE)
            # Asked for now, the scales arrive while the tensor cores work.
            of_rows = nv.Fragment.load(layout.reduced(1), scale_a[:, None], at=(m + top, 0))
            of_columns = nv.Fragment.load(layout.reduced(0), scale_b, at=(group, n))
            total = nv.Fragment.full(layout, 0, nv.f32)
            for _ in nv.range(0, depth, TILE):
                index = ring.wait()
                partial = nv.matmul_async(a_tiles[index, top : top + 64], b_tiles[index]).wait()
                ring.release()
                total += partial
            (total * of_rows * of_columns).store(c[:end], at=(m + top, n))

        with nv.Warpgroup(0, register_size=40, name="producer"):
            if nv.elect():
                for_each_tile(offsets, columns, load)

        with nv.Warpgroup(128, register_size=232, count=2, name="consumer"):
            for_each_tile(offsets, columns, multiply)

    kernel()


sizes = [150, 0, 3, 70]
rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (sum(sizes), 256)).astype(float8_e4m3fn)
# wgmma cannot transpose FP8, so each expert's weights are stored as [N, K].
b = rng.integers(-2, 3, (len(sizes), 136, 256)).astype(float8_e4m3fn).transpose(0, 2, 1)
scale_a = rng.integers(1, 9, len(a)).astype(np.float32) / 4
scale_b = rng.integers(1, 9, (len(sizes), 136)).astype(np.float32) / 4
c = np.zeros((len(a), 136), bfloat16)
grouped_gemm(a, b, np.cumsum(sizes, dtype=np.int32), scale_a, scale_b, c)

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    expert = np.repeat(range(len(sizes)), sizes)
    product = np.einsum("mk,mkn->mn", a.astype(np.float32), b.astype(np.float32)[expert])
    expected = product * scale_a[:, None] * scale_b[expert]
    np.testing.assert_array_equal(c, expected.astype(bfloat16))
    print("PASS")

# CHECK: PASS

# IR: scf.while
# IR: nvgpu.tma.async.load {{.*}} memref<128x128xf8E4M3FN
# IR: nvgpu.tma.async.load {{.*}} memref<1x128x128xf8E4M3FN
# IR: nvdsl.role = "producer"
# IR-COUNT-4: wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3
# IR: nvvm.wgmma.wait.group.sync.aligned 0
# IR: nvgpu.mbarrier.arrive
# IR: arith.addf {{.*}} vector<64xf32>
# IR: nvdsl.role = "consumer"
