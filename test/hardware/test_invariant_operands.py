"""An A that stays in registers through a loop keeps its values, even under ptxas 13.0."""

import numpy as np

import nvdsl as nv


@nv.jit
def twice(a, b, out, count):
    @nv.kernel(grid=1, block=128)
    def kernel():
        layout, (left, right) = nv.Layout.accumulator(64, 64), nv.shared_tile((2, 64, 64), nv.f16)
        nv.Fragment.load(layout, a).store(left)
        nv.Fragment.load(layout, b).store(right)
        passed = nv.Mbarriers()[0]
        passed.init(1, nv.thread_id.x == 0)
        nv.fence_proxy()
        nv.sync_block()
        held, total = nv.load_matrix(layout, left), nv.accumulator((64, 64))
        for i in nv.range(count):
            passed.try_wait(True)  # the fault needs a body of several basic blocks
            weights = (nv.matmul_async(held, right).wait() + i).astype(nv.f16)
            passed.try_wait(True)
            total.mma(weights, right)
            nv.wait_wgmma()
        total.store(out)

    kernel()


def test_it_survives_another_multiply_from_registers(device):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 64, 64)).astype(np.float16)
    out = np.zeros((64, 64), np.float32)
    twice(a, b, out, 3)
    np.testing.assert_array_equal(out, (3 * (a.astype(np.float32) @ b) + 3) @ b)
    assert twice.compile(a, b, out, 3).ptx.count("@never") == 4
