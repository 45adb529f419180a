# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s
"""What masks, reductions, broadcasts and slices of an accumulator become."""

import numpy as np

import nvdsl as nv


@nv.jit
def masked_rows(out):
    @nv.kernel(grid=1, block=128)
    def kernel():
        a, b = nv.shared_tile((64, 16), nv.f16), nv.shared_tile((16, 32), nv.f16)
        scores = nv.matmul_async(a, b).wait()
        scores = nv.where(scores.indices(1) <= scores.indices(0), scores, 0)
        centred = scores - scores.max()
        nv.matmul_async(centred[:, 16:].astype(nv.f16), b).store(out)

    kernel()


masked_rows(np.zeros((64, 32), np.float32))

# CHECK: wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16
# CHECK: nvvm.wgmma.wait.group.sync.aligned 0
# CHECK: arith.cmpi sle, {{.*}} : vector<16xi32>
# CHECK: arith.select {{.*}} vector<16xf32>

# A thread folds its eight values of each of two rows, and two shuffles a row join four threads.
# CHECK: arith.maximumf {{.*}} : vector<8xf32>
# CHECK: arith.maximumf {{.*}} : vector<4xf32>
# CHECK: arith.maximumf {{.*}} : vector<2xf32>
# CHECK-COUNT-4: nvvm.shfl.sync bfly
# CHECK-NOT: nvvm.shfl.sync
# CHECK: arith.subf {{.*}} : vector<16xf32>

# The slice is wgmma's A as it stands: four registers, ready before the fence.
# CHECK-NOT: nvvm.shfl.sync
# CHECK: arith.truncf {{.*}} : vector<8xf32> to vector<8xf16>
# CHECK: "// ready $0"{{.*}}(vector<4xi32>)
# CHECK: nvvm.wgmma.fence.aligned
# CHECK: wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {{.*}} "=f,0,r,l,b"
