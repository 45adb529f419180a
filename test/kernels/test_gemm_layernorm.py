"""The GEMM with a layer norm as its epilogue."""

import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo

import nvdsl as nv
from nvdsl import kernels
from nvdsl.kernels.rowwise import api as rows
from nvdsl.kernels.rowwise import layernorm

pytestmark = pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")


def arguments(m, n, k, dtype=bfloat16):
    rng = np.random.default_rng(0)
    a, b, weight, bias = (rng.standard_normal(s).astype(dtype) for s in ((m, k), (n, k), n, n))
    return a, b.T, weight, bias


def reference(*inputs, eps=1e-5):
    a, b, weight, bias = (x.astype(np.float64) for x in inputs)
    product, width = a @ b, max(b.shape[1], 1)
    centred = product - product.sum(axis=1, keepdims=True) / width
    variance = (centred**2).sum(axis=1, keepdims=True) / width
    return centred / np.sqrt(variance + eps) * weight + bias


def assert_close(found, expected, atol=2e-5):
    rounding = 0.51 * float(finfo(found.dtype).eps)
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=rounding, atol=atol)


@pytest.mark.parametrize(
    "shape",
    [
        (140, 256, 72),
        (70, 520, 64),
        (3, 2059, 8),
        pytest.param((3, 8200, 8), marks=pytest.mark.slow),
        pytest.param((130, 1800, 136), marks=pytest.mark.slow),
        pytest.param((130, 1030, 64), marks=pytest.mark.slow),
    ],
)
def test_one_block_a_cluster_and_two_kernels(device, shape):
    inputs = arguments(*shape)
    assert_close(kernels.gemm_layernorm(*inputs, eps=0.5), reference(*inputs, eps=0.5))


def test_a_cluster_goes_from_tile_to_tile(device):
    @nv.jit
    def on_one_cluster(a, b, weight, bias, out):
        tiling = layernorm.NormTiling(64, across=2, most_blocks=2)
        layernorm.launch(a, b, out, (weight, bias, 1e-5), tiling)

    inputs, out = arguments(400, 104, 136), np.zeros((400, 104), bfloat16)
    on_one_cluster(*inputs, out)
    assert_close(out, reference(*inputs))


def test_a_huge_mean_does_not_drown_the_variance(device):
    """The product is exact in f32, but its squares are not: a mean of 65,536 and a spread of 5."""
    _, _, weight, bias = arguments(4, 264, 8, np.float16)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((4, 8), (8, 264)))
    a[:, 0] = b[0] = 256
    found = kernels.gemm_layernorm(a, b, weight, bias)
    assert_close(found, reference(a, b, weight, bias), atol=5e-3)


def viewed(array, how):
    """The same values in other memory, and the whole of that memory."""
    whole = np.full([n // 4 * 8 + 16 for n in array.shape], 7, array.dtype)
    whole = whole.T.copy().T if how == "transposed" else whole
    start, step = {"shifted": (1, 1), "every second": (0, 2)}.get(how, (0, 1))
    view = whole[tuple(slice(start, start + n * step, step) for n in array.shape)]
    view = np.flip(view) if how == "reversed" else view
    view[...] = array
    return view, whole


@settings(
    max_examples=10,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    shape=st.tuples(*[st.sampled_from([24, 13, 8, 1])] * 3),
    dtype=st.sampled_from([np.float16, bfloat16]),
    views=st.tuples(
        *[st.sampled_from(["padded", "transposed", "shifted", "every second", "reversed"])] * 5
    ),
)
def test_any_view(device, shape, dtype, views):
    inputs = arguments(*shape, dtype)
    *given, (out, canvas) = map(viewed, (*inputs, np.zeros(shape[:2], dtype)), views)
    assert kernels.gemm_layernorm(*(view for view, _ in given), out=out) is out
    assert_close(out, reference(*inputs))
    np.testing.assert_array_equal(canvas, viewed(out, views[-1])[1])


@pytest.mark.parametrize("shape", [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_zero_extents(device, shape):
    inputs = arguments(*shape)
    found = kernels.gemm_layernorm(*inputs)
    assert found.shape == shape[:2]
    assert_close(found, reference(*inputs))


def test_out_may_be_an_input_and_vectors_f32(device):
    a, b, weight, bias = arguments(9, 16, 16)
    inputs = a, b, weight.astype(np.float32) / 3, bias.astype(np.float32) / 3
    expected = reference(*inputs)
    assert_close(kernels.gemm_layernorm(*inputs, out=a), expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("a", np.zeros((4, 8), np.float32), "a has the dtype f32"),
        ("a", np.zeros(8, bfloat16), r"a has the shape \(8,\)"),
        ("b", np.zeros((8, 16), np.float16), "b has the dtype f16"),
        ("b", np.zeros((9, 16), bfloat16), r"b has the shape \(9, 16\)"),
        ("bias", np.zeros(15, bfloat16), r"bias has the shape \(15,\)"),
        ("eps", float("nan"), "eps is nan"),
        ("out", np.zeros((4, 16), np.float32), "out has the dtype f32"),
    ],
)
def test_bad_arguments_are_named(name, value, message):
    good = dict(zip(("a", "b", "weight", "bias"), arguments(4, 16, 8), strict=True))
    with pytest.raises(nv.ArgumentError, match=message):
        kernels.gemm_layernorm(**{**good, name: value})


@pytest.mark.parametrize("width", [256, 2000])
def test_it_is_one_kernel_that_ptxas_does_not_slow_down(width):
    inputs, out = arguments(8, width, 1024), np.empty((8, width), bfloat16)
    with warnings.catch_warnings(action="error", category=nv.PerformanceWarning):
        compiled = rows._normalise_product.compile(*inputs, 1e-5, out, repack=(False,) * 3)
        assert (len(compiled.kernels), compiled.spill_bytes) == (1, 0)
    assert "C75" not in compiled.log


@pytest.mark.gpu
@pytest.mark.parametrize("n", [256, 768, 2000, 4096])
def test_large_inputs_repeat_and_match_torch(n):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    shapes = (40_001, 520), (520, n), (n,), (n,)
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]

    def theirs(a, b, weight, bias):
        return torch.nn.functional.layer_norm(a @ b, (n,), weight, bias)

    found, exact = kernels.gemm_layernorm(*inputs), theirs(*(x.double() for x in inputs))
    assert (found - exact).norm() <= 1.5 * (theirs(*inputs) - exact).norm()
    assert all(torch.equal(kernels.gemm_layernorm(*inputs), found) for _ in range(200))
