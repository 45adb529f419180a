# RUN: %PYTHON %s | filecheck %s
"""A peer's array is reached through mapa, and an exchange needs no cluster barrier of its own."""

import numpy as np

import nvdsl as nv


@nv.jit
def peers(x):
    @nv.kernel(grid=2, block=128, cluster=2)
    def kernel():
        exchange = nv.ClusterExchange()
        other = nv.PeerArray(nv.shared(128, nv.f32), 1 - nv.cluster_rank())
        tile = nv.Fragment.load(nv.Layout.accumulator(64, 16), x)
        exchange.reduce_scatter(tile).store(x, at=(0, 8 * nv.cluster_rank()))
        other[nv.thread_rank()] = 1.0
        nv.sync_cluster()
        x[0, 0] = other[0]
        nv.sync_cluster()

    kernel()


compiled = peers.compile(np.empty((64, 16), np.float32))
print(compiled.mlir)

# CHECK: nvgpu.mbarrier.init
# CHECK: nvvm.cluster.wait
# CHECK: nvgpu.mbarrier.arrive.expect_tx
# CHECK: nvvm.mapa
# CHECK-COUNT-2: st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32
# CHECK-NOT: nvvm.cluster
# CHECK: nvgpu.mbarrier.try_wait.parity
# CHECK: llvm.store {{.*}} !llvm.ptr<7>
# CHECK: nvvm.cluster.wait
# CHECK: llvm.load {{.*}} !llvm.ptr<7>
