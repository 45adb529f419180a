# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 8: break a GEMM five ways, and read what the simulator says.

This is chapter 6's GEMM with its barriers written by hand, so that there is something to get
wrong. On a GPU the first two mistakes hang, and the other three may well give the right
answer. The simulator reports all five on every run, because it checks the rules of ordering and
does not wait for bad luck.
"""

import os

import numpy as np

import nvdsl as nv

# Never start a kernel that may hang on a real GPU.
os.environ["NVDSL_DEVICE"] = "sim"

M, N, TILE_K, STAGES = 64, 64, 64, 2


@nv.jit
def gemm(a, b, c, *, bug=None):
    a_tma, b_tma = nv.TMA.tiled(a, (M, TILE_K)), nv.TMA.tiled(b, (TILE_K, N))
    c_tma = nv.TMA.tiled(c, (M, N))
    steps = a.shape[1] // TILE_K

    @nv.kernel(grid=1, block=256)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        c_tile = c_tma.shared_tiles()
        full, empty = nv.Mbarriers(STAGES), nv.Mbarriers(STAGES)
        for barrier in (*full, *empty):
            barrier.init(1, predicate=nv.thread_id.x == 0)

        with nv.Warpgroup(0, name="producer") as producer:
            if producer.is_wg_primary:
                for k in nv.range(steps):
                    phase, stage = divmod(k, STAGES)
                    # On the first lap nothing has been released. Parity 1 passes at once.
                    empty[stage].try_wait(phase if bug == "parity" else phase + 1)
                    size = a_tiles[0].nbytes + b_tiles[0].nbytes
                    full[stage].arrive(size + 128 if bug == "byte count" else size)
                    a_tma.load(a_tiles[stage], full[stage], at=(0, k * TILE_K))
                    b_tma.load(b_tiles[stage], full[stage], at=(k * TILE_K, 0))

        with nv.Warpgroup(128, name="consumer") as consumer:
            product = nv.accumulator((M, N))
            for k in nv.range(steps):
                phase, stage = divmod(k, STAGES)
                full[stage].try_wait(phase)
                product.mma(a_tiles[stage], b_tiles[stage])
                if bug != "early release":
                    nv.wait_wgmma(1)
                if k > 0:
                    empty[(k - 1) % STAGES].arrive(predicate=consumer.is_wg_primary)
            product.wait(1 if bug == "early read" else 0).store(c_tile)
            if bug != "no fence":
                nv.fence_proxy()
            nv.sync_warpgroup()
            if consumer.is_wg_primary:
                c_tma.store(c_tile, at=(0, 0))
                nv.commit_stores()
                nv.wait_stores()

    kernel()


LESSONS = {
    "byte count": "The barrier waits for bytes that no load sends. Compare the two numbers.",
    "parity": "Each role waits for the other on its first lap, and nobody has arrived anywhere.",
    "early release": "A stage is handed back, and refilled, while a wgmma may still read it.",
    "early read": "A wait that leaves one group running does not cover the last multiply.",
    "no fence": "A barrier orders threads. Only a proxy fence shows their writes to TMA.",
}

rng = np.random.default_rng(0)
a = rng.integers(-2, 3, (M, 256)).astype(np.float16)
b = rng.integers(-2, 3, (256, N)).astype(np.float16)
c = np.zeros((M, N), np.float16)
gemm(a, b, c)

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
    for bug, lesson in LESSONS.items():
        try:
            gemm(a, b, c, bug=bug)
        except (nv.DeadlockError, nv.RaceError) as error:
            print(f"--- {bug}: {lesson}\n\n{type(error).__name__}: {error}\n")
        else:
            raise AssertionError(f"{bug} went unnoticed")
    print("PASS")

# CHECK: --- byte count
# CHECK: consumer (threads 128-255) waits for phase 0 (parity 0) of full[0]
# CHECK: it expects 16,512 bytes, 16,384 were sent by lines
# CHECK: --- parity
# CHECK: producer (thread 0) waits for phase 0 (parity 0) of empty[0]
# CHECK: it expects 1 arrival, none came
# CHECK: --- early release
# CHECK: RaceError: race on bytes {{.*}} of a_tiles
# CHECK: product.mma(a_tiles[stage], b_tiles[stage])
# CHECK: a_tma.load(a_tiles[stage]
# CHECK: --- early read
# CHECK: RaceError: race on an accumulator
# CHECK: --- no fence
# CHECK: RaceError: race on bytes {{.*}} of c_tile
# CHECK: no proxy fence follows the write
# CHECK: PASS

# IR: nvvm.wgmma.wait.group.sync.aligned 1
# IR: nvgpu.mbarrier.arrive
# IR: nvvm.wgmma.wait.group.sync.aligned 0
# IR: nvvm.fence.proxy
# IR: nvvm.barrier
# IR: nvgpu.tma.async.store
# IR: nvvm.cp.async.bulk.wait_group 0 {read}
