# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 15: the gradients of attention, with the same bits on every run.

The forward pass kept only each row's log-sum-exp. From it the weights P are computed again, a tile
at a time and with no softmax. With delta, the sum of dO * O along a row:

    dV = P.T @ dO        dS = P * (dO @ V.T - delta)        dK = dS.T @ Q        dQ = dS @ K

- A block keeps 128 keys, and their dK and dV, while all queries stream past. It computes P and dS
  transposed, so that they are the left operands of dV and dK as they lie in the registers.
- dQ sums over the keys, so every block adds to every tile of it. Float additions in whatever order
  they arrive give other bits each time. So a counter for each tile says whose turn it is.
- A block may wait only for one that is sure to run. So it takes its keys by a ticket, not by its
  id: whoever holds an earlier ticket has started.

`nvdsl.kernels.attention_backward` adds masks and persistent blocks, and leaves the waiting to spare
warps.
"""

import math
import os

import numpy as np

import nvdsl as nv
from nvdsl import kernels, timing

KEYS, QUERIES, D = 128, 64, 128
SCALE, LOG2_E = 1 / math.sqrt(D), math.log2(math.e)


@nv.jit
def attention_backward(d_out, q, k, v, out, lse, dq, dk, dv):
    """The length is a multiple of 128. `dq` is f32, and is added to."""
    heads, length, _ = q.shape
    steps = length // QUERIES
    delta = nv.scratch((heads, length), nv.f32)
    tickets = nv.scratch(heads, nv.i32, zeroed=True)
    turns = nv.scratch((heads, steps, 2), nv.i32, zeroed=True)  # for each half of a tile of dQ
    held = {"k": nv.TMA.tiled(k, (KEYS, D)), "v": nv.TMA.tiled(v, (KEYS, D))}
    streamed = {"q": nv.TMA.tiled(q, (QUERIES, D)), "d_out": nv.TMA.tiled(d_out, (QUERIES, D))}
    dq_tma = nv.TMA.tiled(dq, (QUERIES, 64))

    @nv.kernel(grid=(length // 4, heads), block=128)
    def find_delta():
        head, row, left = nv.block_id.y, 4 * nv.block_id.x + nv.warp_id(), 4 * nv.lane_id()
        a, b = (x[head, row, left : left + 4].load().astype(nv.f32) for x in (out, d_out))
        delta[head, row] = nv.warp_reduce((a * b).sum()[0])

    @nv.kernel(grid=(length // KEYS, heads), block=384)
    def kernel():
        keys, ring = (
            nv.TilePipeline(1, held, consumers=2),
            nv.TilePipeline(2, streamed, consumers=2),
        )
        ds_tiles = nv.shared_tile((2, KEYS, QUERIES), q.dtype)
        both = nv.NamedBarrier(256)
        head, drawn = nv.block_id.y, nv.shared(1, nv.i32)
        if nv.thread_id.x == 0:
            drawn[0] = nv.atomic_add(tickets, head, 1)
        nv.sync_block()
        ticket = drawn[0]

        with nv.Warpgroup(0, register_size=24, name="producer"):
            if nv.elect():
                keys.load((head, KEYS * ticket, 0), (head, KEYS * ticket, 0))
                for top in nv.range(0, length, QUERIES):
                    ring.load((head, top, 0), (head, top, 0))

        with nv.Warpgroup(128, register_size=240, count=2) as consumer:
            me = consumer.index
            mine = slice(64 * me, 64 * me + 64)  # of the keys, and of dQ's columns
            k_tile, v_tile = keys.wait_for_tiles()
            dk_sum, dv_sum = nv.accumulator((64, D)), nv.accumulator((64, D))
            writer = nv.TileWriter(dq_tma)

            for step in nv.range(steps):
                top = QUERIES * step
                q_tile, do_tile = ring.wait_for_tiles()
                scores = nv.matmul_async(k_tile[mine], q_tile.T)  # keys by queries
                dp = nv.matmul_async(v_tile[mine], do_tile.T)
                logits = scores.wait(pending=1) * SCALE - lse[head, top : top + QUERIES]
                p = nv.exp2(logits * LOG2_E, fast=True)
                ds = (p * (dp - delta[head, top : top + QUERIES])).astype(q.dtype)

                # dQ needs both consumers' dS. With two tiles, one barrier a step is enough.
                ds_tile = ds_tiles[step % 2]
                ds.store(ds_tile[mine])
                nv.fence_proxy("shared")
                dv_sum.mma(p.astype(q.dtype), do_tile)
                dk_sum.mma(ds, q_tile)
                both.sync()
                dq_part = nv.matmul_async(ds_tile.T, k_tile[:, mine]) * SCALE
                ring.release()

                if nv.elect():  # the thread that sends the writer's tiles
                    while nv.atomic_load(turns, (head, step, me)) != ticket:
                        pass
                    nv.fence_proxy("global")
                writer.write(dq_part, at=(head, top, 64 * me), reduce="add")
                if nv.elect():
                    nv.wait_stores(written=True)
                    nv.fence_proxy("global")
                    nv.atomic_store(turns, (head, step, me), ticket + 1)

            corner = (KEYS * ticket + 64 * me, 0)
            (dk_sum * SCALE).store(dk[head], at=corner)
            dv_sum.store(dv[head], at=corner)

    find_delta()
    kernel()


def library(d_out, q, k, v, out, lse, dq, dk, dv):
    kernels.attention_backward(*(x[None] for x in (d_out, q, k, v, out, lse)))


def problem(heads, length):
    """Random arguments. `out` and `lse` are only of the right size."""
    halves = np.random.default_rng(0).standard_normal((7, heads, length, D), np.float32)
    *inputs, dk, dv = halves.astype(np.float16)
    lse = np.full((heads, length), math.log(length), np.float32)
    return *inputs, lse, np.zeros(dk.shape, np.float32), dk, dv


d_out, q, k, v, out, lse, dq, dk, dv = arguments = problem(1, 256)
exps = np.exp(q.astype(float) @ k.astype(float).mT * SCALE)
weights = exps / exps.sum(2, keepdims=True)
out[:], lse[:] = weights @ v, np.log(exps.sum(2))
attention_backward(*arguments)

if timing.gpu_name():
    inputs = timing.rotation(*problem(16, 4096))
    times = timing.compare({"chapter": attention_backward, "library": library}, inputs)
    for name, time in times.items():
        print(f"{name}: {time.tflops(10 * 16 * 4096**2 * D):.0f} TFLOP/s")

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    d_weights = d_out.astype(float) @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(2, keepdims=True)) * SCALE
    for found, exact in (dq, d_scores @ k), (dk, d_scores.mT @ q), (dv, weights.mT @ d_out):
        np.testing.assert_allclose(found, exact, atol=2e-3)
    print("PASS")

# CHECK: PASS

# IR: nvdsl.role = "producer"
# IR-COUNT-16: wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {{.*}} "=f,0,l,l,b"
# IR-COUNT-8: wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {{.*}} "=f,0,r,l,b"
# IR: nvvm.barrier id
# IR: scf.while
# IR: llvm.load {{.*}} acquire
# IR: llvm.store {{.*}} release
# IR: nvdsl.role = "consumer"
