# RUN: %PYTHON %s mlir | filecheck %s --check-prefix=MLIR
# RUN: %PYTHON %s lowered | filecheck %s --check-prefix=LOWERED
# RUN: %PYTHON %s ptx | filecheck %s --check-prefix=PTX
"""Each wrapper becomes its op, that op becomes nvvm, and that becomes its instruction."""

import sys

import numpy as np

import nvdsl as nv


@nv.jit
def everything(a, b, c):
    a_tma, b_tma = nv.TMA((64, 64), a, swizzle=128), nv.TMA((64, 64), b, swizzle=128, l2promo=256)

    @nv.kernel(grid=2, block=256, cluster=2, early_launch=True)
    def kernel():
        x, y = nv.shared_tile((64, 64), nv.f16), nv.shared((64, 64), nv.f16)
        barriers = nv.Mbarriers(2)
        leader = nv.thread_id.x == 0
        barriers[1].init(3, predicate=leader)
        nv.wait_for_previous_kernel()
        with nv.Warpgroup(0, 40):
            barriers[1].arrive(predicate=leader)
            barriers[1].arrive(peer=1)
            a_tma.load(x, barriers[1], at=(8, 16), predicate=leader, multicast=3)
            b_tma.load(y, barriers[1], coords=[16, 8], cache="evict_first")
            a_tma.store(x, at=(0, 0), reduce="add")
        with nv.Warpgroup(128, 232):
            barriers[1].try_wait(True)
            A = nv.WGMMAMatrix(nv.WGMMAType.Descriptor, (64, 64), desc=b_tma, smem=y)
            D = nv.WGMMAMatrix(nv.WGMMAType.Accumulator, (64, 64))
            D += A @ A
            D.mma(x.T, x.T)
            D.store_accumulator(c)
        nv.fence("gpu")

    kernel()


halves = np.zeros((128, 128), np.float16)
print(getattr(everything.compile(halves, halves, np.zeros((64, 64), np.float32)), sys.argv[1]))

# MLIR: nvgpu.tma.create.descriptor {{.*}} swizzle = swizzle_128b, l2promo = none
# MLIR: nvgpu.tma.create.descriptor {{.*}} l2promo = l2promo_256b
# MLIR: nvgpu.mbarrier.init {{.*}} predicate = %[[LEADER:\w+]]
# MLIR-NEXT: nvvm.fence.mbarrier.init
# MLIR: scf.if %[[LEADER]]
# MLIR-NEXT: nvgpu.mbarrier.arrive
# MLIR: nvgpu.tma.async.load {{.*}}[%c16{{.*}}, %c8{{.*}}], {{.*}} multicast_mask = {{.*}} predicate = %[[LEADER]]
# MLIR: nvgpu.warpgroup.mma {{.*}} {transposeB}
# MLIR: nvvm.wgmma.wait.group.sync.aligned 0
# MLIR-NEXT: nvgpu.warpgroup.mma.store

# LOWERED-NOT: nvgpu.
# LOWERED: nvvm.setmaxregister decrease 40
# LOWERED: } else {
# LOWERED: nvvm.setmaxregister decrease 232
# LOWERED: m64n64k16.f32.f16.f16 $0, $2, $3, $4, 1, 1, 0, 1;
# LOWERED: nvvm.wgmma.wait.group.sync.aligned 1
# LOWERED: m64n64k16.f32.f16.f16 $0, $2, $3, $4, 1, 1, 1, 0;
# LOWERED-NOT: nvgpu.

# PTX: .target sm_90a
# PTX: .extern .shared .align 1024
# PTX: .param .align 64 .b8 kernel_param_{{\d+}}[128]
# PTX: .maxntid 256, 1, 1
# PTX-NEXT: .minnctapersm 1
# PTX: .reqnctapercluster 2, 1, 1
# PTX-DAG: griddepcontrol.wait
# PTX-DAG: setmaxnreg.dec.sync.aligned.u32 40
# PTX-DAG: mbarrier.arrive.shared::cluster
# PTX-DAG: cp.async.bulk.tensor.2d.shared::cluster.global{{.*}}multicast::cluster
# PTX-DAG: cp.async.bulk.tensor.2d.shared::cluster.global{{.*}}L2::cache_hint
# PTX-DAG: cp.reduce.async.bulk.tensor.2d.global.shared::cta.add
# PTX-DAG: mbarrier.try_wait.parity
# PTX-DAG: wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
# PTX-DAG: membar.gl
