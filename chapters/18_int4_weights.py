# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 18: weights of 4 bits.

With a few tokens, a product takes as long as its weights take to read. So store each in 4 bits,
with a scale for every 128 of K, and widen them on the way to the tensor cores:

- wgmma reads B from shared memory, but A may come from registers. So compute the transposed
  product, in which the weights are A. The tokens become N, which may be as small as 8.
- Nobody else reads the weights, so store them in the order of A's registers. One 16-byte load then
  gives a thread its 32 weights of a 64 x 64 tile, with no bank conflict and no shuffle.
- In bf16, the last place of 128 is worth 1. So `128's bits | nibble` is the number 128 + nibble,
  and one `lop3` makes two of those. Subtracting 136 centres them exactly.

`nvdsl.kernels.int4_gemm` adds zero points, deeper stages, split K and tiles for many tokens.
"""

import os

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv

TOKENS, STRIP, GROUP, STAGES = 16, 64, 128, 8
OPERAND = nv.Layout.wgmma_operand(STRIP, 64, item_bytes=2)


def pack(values):
    """[K, N] nibbles as words [strip, step, thread, 4], with a word for each 16 of K."""
    depth, columns = values.shape
    # K is step, word, half, lane % 4, neighbour. N is strip, warp, half, lane // 4.
    digits = values.reshape(depth // 64, 4, 2, 4, 2, columns // STRIP, 4, 2, 8)
    # Neighbours share a register, so they go 16 bits apart.
    nibbles = digits.transpose(5, 0, 6, 8, 3, 1, 4, 2, 7).reshape(columns // STRIP, -1, 128, 4, 8)
    return (nibbles << np.arange(0, 32, 4)).sum(axis=-1).astype(np.uint32)


def widen(words):
    """A thread's four words as its part of a 64 x 64 operand, from -8 to 7."""
    pairs = [word >> shift & 0x000F000F | 0x43004300 for word in words for shift in (0, 4, 8, 12)]
    return nv.Fragment(OPERAND, nv.vector(pairs).view(nv.bf16).registers()) - 136


@nv.jit(dynamic={"a": 0, "c": 0})
def int4_gemm(a, words, scales, c):
    strips, depth = words.shape[0], a.shape[1]
    a_tma = nv.TMA.tiled(a.T, (GROUP, TOKENS))
    words_tma = nv.TMA((4, 256), words.reshape(-1, 256))
    scales_tma = nv.TMA((1, STRIP), scales)

    @nv.kernel(grid=(strips, nv.cdiv(a.shape[0], TOKENS)), block=256)
    def kernel():
        strip, m = nv.block_id.x, nv.block_id.y * TOKENS
        a_tiles = a_tma.shared_tiles(STAGES)
        staged_words = nv.shared((STAGES, 2, 128, 4), nv.u32)
        staged_scales = nv.shared((STAGES, STRIP), nv.bf16)
        ring = nv.Pipeline(STAGES, release_by="warp")

        with nv.Warpgroup(0, name="producer"):
            if nv.elect():
                for group in nv.range(depth // GROUP):
                    stage, row = ring.acquire(), 4 * (strip * (depth // GROUP) + group)
                    a_tma.load(a_tiles[stage.index], stage, at=(group * GROUP, m))
                    words_tma.load(staged_words[stage.index].reshape(4, 256), stage, at=(row, 0))
                    scales_tma.load(staged_scales[stage.index], stage, at=(group, strip * STRIP))
                    ring.commit(stage)

        with nv.Warpgroup(128, name="consumer"):
            total = nv.accumulator((STRIP, TOKENS))
            for _ in nv.range(depth // GROUP):
                index = ring.wait()
                for half in range(2):  # the second is widened while the first is multiplied
                    mine = staged_words[index, half, nv.thread_id.x - 128].load()
                    weights = widen(mine) * staged_scales[index, :, None]
                    total.mma(weights, a_tiles[index, 64 * half : 64 * half + 64])
                nv.wait_wgmma()
                ring.release()
            total.store(c.T, at=(strip * STRIP, m))

    kernel()


rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (5, 3 * GROUP)).astype(bfloat16)
values = rng.integers(0, 16, (3 * GROUP, 2 * STRIP))
scales = (rng.integers(1, 9, (3, 2 * STRIP)) / 8).astype(bfloat16)
c = np.zeros((len(a), 2 * STRIP), bfloat16)
int4_gemm(a, pack(values), scales, c)

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    weights = (values - 8) * scales.astype(np.float64).repeat(GROUP, axis=0)
    np.testing.assert_array_equal(c, (a.astype(np.float64) @ weights).astype(bfloat16))
    print("PASS")

# CHECK: PASS

# IR: nvgpu.tma.async.load {{.*}} memref<4x256xi32
# IR: nvdsl.role = "producer"
# IR: vector.bitcast {{.*}} vector<16xi32> to vector<32xi16>
# IR: arith.subf {{.*}} vector<32xbf16>
# IR-COUNT-8: wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16
# IR: nvvm.wgmma.wait.group.sync.aligned 0
# IR: nvdsl.role = "consumer"
