# RUN: env MLIR_NVDSL_PRINT_IR=tree %PYTHON %s | filecheck %s --check-prefix=TREE
# RUN: %PYTHON %s | filecheck %s
"""Chapter 14: the tile layer, which writes the pipeline for you.

Chapters 5 to 7 placed every barrier by hand. Here the GEMM is sequential code on whole tiles, and
nvdsl works out the rest from what each line reads and writes:

- `tile.copy` picks TMA or threads, and reads zeros and writes nothing past an array's edges.
- `tile.pipelined` gives each tile that it fills several stages, and runs those copies ahead.
- `specialise=True` moves them to a producer warpgroup, and changes nothing else in the source.
- In a cluster, a tile that every block needs is multicast.

Run it with MLIR_NVDSL_PRINT_IR=tree to see what was written for you.
"""

import os
import warnings

import numpy as np

import nvdsl as nv
from nvdsl import tile, timing


@nv.jit
def gemm(a, b, c, *, specialise=False):
    @tile.kernel(grid=[nv.cdiv(size, 128) for size in c.shape], specialise=specialise)
    def kernel():
        m, n = 128 * nv.block_id.x, 128 * nv.block_id.y
        a_tile, b_tile = tile.shared((128, 32), a.dtype), tile.shared((32, 128), b.dtype)
        acc = tile.fragment((128, 128))
        for k in tile.pipelined(0, a.shape[1], 32, num_stages=3):
            tile.copy(a[m : m + 128, k : k + 32], a_tile)
            tile.copy(b[k : k + 32, n : n + 128], b_tile)
            acc = tile.gemm(a_tile, b_tile, acc)
        tile.copy(acc, c[m : m + 128, n : n + 128])

    kernel()


@nv.jit
def persistent_gemm(a, b, c):
    """Chapter 7's kernel: two consumers share each tile, and two blocks share each part of B."""
    tiles = nv.TileScheduler(c.shape, (128, 256), nv.multiprocessors(), cluster=(2, 1))

    @tile.kernel(grid=tiles.grid, block=256, cluster=2, specialise=True)
    def kernel():
        a_tile, b_tile = tile.shared((128, 64), a.dtype), tile.shared((64, 256), b.dtype)
        for m, n in tiles:
            acc = tile.fragment((128, 256))
            for k in tile.pipelined(0, a.shape[1], 64, num_stages=4):
                tile.copy(a[m : m + 128, k : k + 64], a_tile)
                tile.copy(b[k : k + 64, n : n + 256], b_tile)
                acc = tile.gemm(a_tile, b_tile, acc)
            tile.copy(acc, c[m : m + 128, n : n + 256])

    kernel()


rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (200, 168)).astype(np.float16)
b = rng.integers(-2, 3, (168, 136)).astype(np.float16)
results = np.zeros((3, 200, 136), np.float16)
gemm(a, b, results[0])
with warnings.catch_warnings():  # TMA cannot read B backwards, and nvdsl would say so
    warnings.simplefilter("ignore", nv.PerformanceWarning)
    gemm(a, b[:, ::-1], results[1][:, ::-1], specialise=True)
persistent_gemm(a, b, results[2])

if timing.gpu_name():
    for size in (1024, 4096):
        inputs = rng.standard_normal((3, size, size), np.float32).astype(np.float16)
        contenders = {"cuBLAS": timing.cublas_gemm(), "plain": gemm, "persistent": persistent_gemm}
        for name, time in timing.compare(contenders, timing.rotation(*inputs)).items():
            print(f"{size}: {name}: {time.tflops(2 * size**3):.0f} TFLOP/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    for result in results:
        np.testing.assert_array_equal(result, a.astype(np.float32) @ b)
    print("PASS")

# CHECK: PASS

# TREE: launch kernel: grid 2 x 2, block 128
# TREE: fetch the first 2
# TREE: pipelined loop of 6, 3 stages
# TREE-NEXT: wait for a_tile, b_tile
# TREE-NEXT: gemm a_tile @ b_tile (left in flight)
# TREE-NEXT: finish all gemms but 1
# TREE-NEXT: release a_tile, b_tile
# TREE: fetch 2 ahead
# TREE: copy a -> a_tile (TMA)

# TREE: launch kernel: grid 2 x 2, block 256
# TREE: role producer
# TREE: copy b -> b_tile (cp.async)
# TREE: role consumer

# TREE: launch kernel: grid 2, block 384, cluster 2
# TREE: role producer: warpgroup 2, 40 registers
# TREE: copy b -> b_tile (TMA, multicast to 2 blocks)
# TREE: role consumer: warpgroups 0 to 1, 232 registers
