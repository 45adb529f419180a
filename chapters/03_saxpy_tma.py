# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 3: SAXPY through TMA, the copy engine.

One thread asks TMA for a whole box, and goes on. An mbarrier counts the bytes as they land, and
the block waits on that. Boxes may hang over the array's edge: a load reads zeros there, and a
store drops them, so there is no `if` for the last block.
"""

import os

import numpy as np

import nvdsl as nv

ROWS, COLUMNS = 4, 64


@nv.jit
def saxpy(x, y, alpha):
    x_tma = nv.TMA((ROWS, COLUMNS), x)
    y_tma = nv.TMA((ROWS, COLUMNS), y)

    @nv.kernel(
        grid=(nv.cdiv(x.shape[1], COLUMNS), nv.cdiv(x.shape[0], ROWS)), block=(COLUMNS, ROWS)
    )
    def kernel():
        x_box = nv.shared((ROWS, COLUMNS), nv.f32)
        y_box = nv.shared((ROWS, COLUMNS), nv.f32)
        corner = (nv.block_id.y * ROWS, nv.block_id.x * COLUMNS)
        leader = nv.thread_rank() == 0

        loaded = nv.Mbarriers()[0]
        loaded.init(1, predicate=leader)
        if leader:
            loaded.expect(x_box, y_box)
            x_tma.load(x_box, loaded, at=corner)
            y_tma.load(y_box, loaded, at=corner)
        loaded.try_wait()

        mine = (nv.thread_id.y, nv.thread_id.x)
        y_box[mine] += alpha * x_box[mine]

        # TMA reads shared memory by another path than threads write it, and the fence joins them.
        nv.fence_proxy()
        nv.sync_block()
        if leader:
            y_tma.store(y_box, at=corner)
            nv.commit_stores()
            nv.wait_stores()

    kernel()


rng = np.random.default_rng(0)
x, y = rng.standard_normal((2, 10, 100), np.float32)
expected = y + 2 * x
saxpy(x, y, 2.0)

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(y, expected)
    print("PASS")

# CHECK: PASS

# IR: %[[X:.*]] = nvgpu.tma.create.descriptor {{.*}} memref<4x64xf32, 3>
# IR: %[[Y:.*]] = nvgpu.tma.create.descriptor {{.*}} memref<4x64xf32, 3>
# IR: nvgpu.mbarrier.init
# IR-NEXT: gpu.barrier
# IR: %[[BYTES:.*]] = arith.constant 2048 : index
# IR-NEXT: nvgpu.mbarrier.arrive.expect_tx {{.*}}, %[[BYTES]]
# IR: nvgpu.tma.async.load %[[X]]
# IR: nvgpu.tma.async.load %[[Y]]
# IR: nvgpu.mbarrier.try_wait.parity
# IR: nvvm.fence.proxy
# IR-NEXT: gpu.barrier
# IR: nvgpu.tma.async.store {{.*}} to %[[Y]]
# IR-NEXT: nvvm.cp.async.bulk.commit.group
# IR-NEXT: nvvm.cp.async.bulk.wait_group 0 {read}
