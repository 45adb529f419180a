# RUN: env MLIR_NVDSL_PRINT_IR=tree %PYTHON %s | filecheck %s --check-prefix=TREE
# RUN: env NVDSL_PRINT_AFTER=infer-layouts %PYTHON %s | filecheck %s --check-prefixes=LAYOUT,CHECK
"""Chapter 17: layouts, and reading the tree.

A fragment's layout says which thread holds which element. In a tile kernel you never write one,
but it decides what a line costs. An element that is needed by the thread that has it is free; one
from the same warp takes a shuffle; any other goes through shared memory, behind a barrier.

nvdsl has two rules. A product lies as wgmma leaves it, and so does all that is computed with it.
Anything else lies so that neighbouring threads load or store neighbouring 16 bytes.

Run this with MLIR_NVDSL_PRINT_IR=tree, and look for "convert", "shared memory" and "barrier". With
NVDSL_PRINT_AFTER=infer-layouts it prints the layouts themselves. Each is a list of the digits of a
thread's number, lowest first: `16j4 8i1` is 16 threads 4 columns (j) apart, times 8 threads 1 row
(i) apart. A thread holds all that the gaps leave. `16*` is 16 threads that hold the same.
"""

import os

import numpy as np

import nvdsl as nv
from nvdsl import tile


@nv.jit
def centre(x, out):
    """The same line costs more or less, as the shape lets a row stay within a warp or not."""

    @tile.kernel(grid=1)
    def kernel():
        rows = tile.load(x)
        tile.copy(rows - rows.mean(), out)

    kernel()


# One long row is spread over all 128 threads, so its sum has to cross warps.
# LAYOUT: tensor<1x4096xf32, #tile.layout<"128j4">>
# TREE: reduce f32[1, 4096] along axis 1 (shared memory)
#
# Of many short rows, each lies in half a warp, whose 16 threads all get its mean.
# LAYOUT: tensor<64x64xf32, #tile.layout<"16j4 8i1">>
# LAYOUT: tensor<64x1xf32, #tile.layout<"16* 8i1">>
# TREE: reduce f32[64, 64] along axis 1 (in each warp)


@nv.jit
def symmetric(x, out):
    """`.T` only swaps the names of the axes. It is the sum that needs both sides to lie alike."""

    @tile.kernel(grid=1)
    def kernel():
        square = tile.load(x)
        tile.copy(square + square.T, out)

    kernel()


# LAYOUT: tensor<64x64xf32, #tile.layout<"16i4 8j1">>
# TREE: convert f32[64, 64] (shared memory)


@nv.jit
def chain(a, b, pairs, steps):
    @tile.kernel(grid=1)
    def kernel():
        left, right = tile.load(a), tile.load(b)
        # A product lies just as wgmma wants a left operand, which is why attention is fast.
        twice = tile.gemm(tile.gemm(left, right).astype(a.dtype), right)
        # A right operand has to be in shared memory.
        total = tile.gemm(left, twice.astype(a.dtype))
        # A thread holds two neighbouring columns, so pairs are free. A shift by one is not.
        tile.copy(total[:, ::2] - total[:, 1::2], pairs)
        tile.copy(total[:, 1:] - total[:, :-1], steps)

    kernel()


# LAYOUT: tensor<64x64xf32, #tile.layout<"4j2 8i1 4i16">>
# TREE: copy b -> a tile of b (TMA)
# TREE: gemm f16[64, 64] @ a tile of b
# TREE-NOT: convert
# TREE: gemm f16[64, 64] @ a tile of b
# TREE: copy f16[64, 64] -> an operand of f16[64, 64] (threads)
# TREE-NEXT: barrier
# TREE-NOT: convert
# TREE: -> pairs
# TREE: convert for extract: f32[64, 63] (shared memory)

rng = np.random.default_rng(0)
row, square = (rng.integers(-1, 2, shape).astype(np.float32) for shape in ((1, 4096), (64, 64)))
a, b = rng.integers(-1, 2, (2, 64, 64)).astype(np.float16)
total = a.astype(np.float32) @ (a @ b @ b)
wanted = [row - row.mean(), square - square.mean(1, keepdims=True), square + square.T]
wanted += [total[:, ::2] - total[:, 1::2], np.diff(total)]
results = [np.zeros_like(each) for each in wanted]

centre(row, results[0])
centre(square, results[1])
symmetric(square, results[2])
chain(a, b, results[3], results[4])

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    for result, each in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, each)
    print("PASS")

# CHECK: PASS
