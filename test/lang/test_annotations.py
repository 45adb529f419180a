"""The exported types at run time. test/typing has what mypy makes of them."""

import numpy as np
import pytest

import nvdsl as nv


@nv.jit
def clipped(x: nv.Array, out: nv.Array, limit: float) -> None:
    @nv.kernel(grid=1, block=4)
    def kernel() -> None:
        element: nv.Scalar = x[nv.thread_id.x]
        if element > limit:
            excess: nv.Number = element - limit
            element = -excess
        out[nv.thread_id.x] = element

    kernel()


def test_annotations_change_nothing(device):
    out = np.zeros(4, np.float32)
    clipped(np.arange(4, dtype=np.float32), out, 1.0)
    assert out.tolist() == [0, 1, -1, -2]


def test_an_array_parameter_is_an_operators_tensor():
    torch = pytest.importorskip("torch")
    operator = nv.torch_op(returns={"out": "x"})(clipped)
    assert operator(torch.arange(4.0), 1.0).tolist() == [0, 1, -1, -2]


def test_values_are_of_the_exported_types():
    @nv.jit
    def function(x):
        @nv.kernel(grid=1, block=128)
        def kernel():
            product = nv.accumulator((64, 8))
            assert isinstance(x, nv.Array) and isinstance(x[0], nv.Number)
            assert isinstance(nv.shared_tile((8, 8), nv.f16), nv.Tile)
            assert type(product) is nv.Accumulator and isinstance(product * 2, nv.Fragment)
            x[0] = 1

        kernel()

    assert len(function.compile(np.zeros(1, np.float32)).kernels) == 1


def test_extension_points_do_not_run_a_users_getattr():
    class Strict:
        def __getattr__(self, name):
            raise KeyError(name)

    @nv.jit
    def function(x):
        @nv.kernel(grid=1, block=1)
        def kernel():
            x[0:1] = Strict()

        kernel()

    with pytest.raises(nv.TraceError, match="a slice takes a fragment"):
        function.compile(np.zeros(1, np.float32))
