# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 16: decoding, where one new query attends to a long cache of pages.

Each key and value is read once and hardly used, so the time is that of the reading. Chapter 13's
kernel would give each head a block, and leave most of the GPU and 63 of every 64 rows idle.

- The query heads that share a KV head become the rows of one tile, so they read its keys once.
  There are few, so a warp's `mma.sync` with its 16 rows is enough.
- The keys are split among many warps. Each leaves a normalised result and its log-sum-exp, and a
  second kernel weighs the results by those, in a fixed order.
- The table and the lengths are read on the device, so one CUDA graph serves every step. Past a
  length the pages may hold NaN, which a weight of 0 would not hide, so `cp.async` fills in zeros.

`nvdsl.kernels.paged_attention` adds TMA, merges within a cluster, and evens out unequal lengths.
"""

import math
import os

import numpy as np

import nvdsl as nv
from nvdsl import kernels, timing

PAGE, D, ROWS, STAGES = 16, 128, 16, 3
SCALE = math.log2(math.e) / math.sqrt(D)
LOWEST = -1e30  # finite, so that a split without keys gives no NaN
mma = nv.MMA("m16n8k16", nv.f16)


@nv.jit
def decode(q, k_pages, v_pages, table, lengths, out, *, splits):
    batches, kv_heads, group, _ = q.shape
    q, k_pages, v_pages = q.aligned(), k_pages.aligned(), v_pages.aligned()
    parts = nv.scratch((batches, kv_heads, splits, group, D), nv.f32)
    logs = nv.scratch((batches, kv_heads, splits, group, 1), nv.f32)

    @nv.kernel(grid=(kv_heads, splits, batches), block=32)
    def attend():
        head, split, batch = nv.block_id.x, nv.block_id.y, nv.block_id.z
        keys, values = (nv.shared_tile((STAGES, PAGE, D), nv.f16) for _ in range(2))
        length = lengths[batch]
        pages = nv.cdiv(length, PAGE)
        first, end = pages * split // splits, pages * (split + 1) // splits

        def fetch(number):
            if number < end:
                page, used = table[batch, number], min(length - number * PAGE, PAGE)
                for tiles, pool in ((keys, k_pages), (values, v_pages)):
                    nv.copy_tile_async(tiles[number % STAGES], pool[page, :used, head], at=(0, 0))
            nv.commit_copies()  # an empty group keeps the count of pending ones simple

        for ahead in range(STAGES - 1):
            fetch(first + ahead)
        query = nv.Fragment.load(mma.layout("a", (ROWS, D)), q[batch, head], at=(0, 0))
        sums = mma.zeros((ROWS, D))
        row_sum = nv.Fragment.full(sums.layout.reduced(1), 0, nv.f32)
        maximum = row_sum + LOWEST

        for number in nv.range(first, end):
            fetch(number + STAGES - 1)
            nv.wait_copies(STAGES - 1)
            nv.sync_warp()  # each lane has waited only for its own copies
            scores = mma(query, keys[number % STAGES].T) * SCALE
            scores = nv.where(scores.indices(1) < length - number * PAGE, scores, -math.inf)
            earlier, maximum = maximum, nv.maximum(maximum, scores.max())
            rescale = nv.exp2(earlier - maximum, fast=True)
            weights = nv.exp2(scores - maximum, fast=True)
            row_sum = row_sum * rescale + weights.sum()
            sums = mma(weights.astype(nv.f16), values[number % STAGES], sums * rescale)
            nv.sync_warp()  # before the next fetch overwrites this stage

        row_sum = nv.maximum(row_sum, 1)  # the highest score has a weight of 1, if there is any
        (sums / row_sum).store(parts[batch, head, split], at=(0, 0))  # drops the unused rows
        (maximum + nv.log2(row_sum)).store(logs[batch, head, split], at=(0, 0))

    @nv.kernel(grid=(group, kv_heads, batches), block=D)
    def merge():
        row, head, batch, column = nv.block_id.x, nv.block_id.y, nv.block_id.z, nv.thread_id.x
        own_logs = logs[batch, head, :, row, 0].load()
        shares = nv.exp2(own_logs - own_logs.max())
        own_parts = parts[batch, head, :, row, column].load()
        out[batch, head, row, column] = sum(shares * own_parts) / sum(shares)

    attend()
    merge()


def make_inputs(lengths, kv_heads, group):
    rng, most = np.random.default_rng(0), nv.cdiv(max(lengths), PAGE)
    table = rng.permutation(len(lengths) * most).reshape(-1, most).astype(np.int32)
    pools = rng.standard_normal((2, table.size, PAGE, kv_heads, D), np.float32).astype(np.float16)
    q = rng.standard_normal((len(lengths), kv_heads, group, D)).astype(np.float16)
    return q, *pools, table, np.array(lengths, np.int32), np.zeros_like(q)


def chapter(*arguments):
    decode(*arguments, splits=16)


def library(q, k_pages, v_pages, table, lengths, out):
    q, out = (x.reshape(len(q), 1, -1, D) for x in (q, out))
    kernels.paged_attention(q, k_pages, v_pages, table, lengths, out=out)


q, k_pages, v_pages, table, lengths, out = make_inputs([200, 21], kv_heads=1, group=4)
v_pages[table[1, 1], 21 - PAGE :] = np.nan
decode(q, k_pages, v_pages, table, lengths, out, splits=3)

if timing.gpu_name():
    inputs = timing.rotation(*make_inputs([4096] * 8, kv_heads=8, group=4))
    for name, time in timing.compare({"chapter": chapter, "library": library}, inputs).items():
        print(f"{name}: {2 * inputs[0][1].nbytes / time.seconds / 1e12:.2f} TB/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    for i, length in enumerate(lengths):
        k, v = (pool[table[i]].reshape(-1, D)[:length].astype(float) for pool in (k_pages, v_pages))
        exact = np.exp(q[i, 0] @ k.T / math.sqrt(D))
        np.testing.assert_allclose(out[i, 0], exact / exact.sum(1, keepdims=True) @ v, atol=2e-3)
    print("PASS")

# CHECK: PASS

# IR: gpu.launch
# IR: cp.async
# IR: scf.for
# IR: nvvm.cp.async.wait.group 2
# IR: nvvm.ldmatrix
# IR: nvvm.mma.sync
# IR: nvvm.shfl.sync bfly
# IR: gpu.launch
# IR: math.exp2
