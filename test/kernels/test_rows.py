"""Softmax and RMS norm."""

import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo

import nvdsl as nv
from nvdsl import kernels
from nvdsl.kernels.rowwise import api as rows
from nvdsl.kernels.rowwise import reductions, spreads
from nvdsl.kernels.rowwise.reductions import Spread

DTYPES = [np.float16, bfloat16, np.float32]


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def softmax(x, weight=None):
    x = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - x.max(axis=-1, keepdims=True, initial=-np.inf))
        return powers / powers.sum(axis=-1, keepdims=True)


def rms_norm(x, weight, eps=1e-6):
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    return x / np.sqrt((x * x).sum(axis=-1, keepdims=True) / max(x.shape[-1], 1) + eps) * weight


FUNCTIONS = {
    "softmax": (lambda x, weight, out=None: kernels.softmax(x, out=out), softmax),
    "rms_norm": (kernels.rms_norm, rms_norm),
}


def assert_close(found, expected):
    limits = finfo(found.dtype)
    tolerance = max(0.51 * float(limits.eps), 2e-6)
    tiny = float(limits.smallest_subnormal)
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=tolerance, atol=tiny)


def check(name, shape, dtype):
    ours, reference = FUNCTIONS[name]
    x, weight = normal(shape, dtype), normal(shape[-1], dtype, seed=1)
    found = ours(x, weight)
    assert (found.dtype, found.shape) == (x.dtype, x.shape)
    assert_close(found, reference(x, weight))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((19, 248), bfloat16),
        ((2, 3, 2056), np.float16),
        ((20_008,), np.float32),
        ((3, 77), bfloat16),
    ],
)
def test_lanes_blocks_and_clusters(device, name, shape, dtype):
    check(name, shape, dtype)


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        ("rms_norm", 257, bfloat16),
        ("softmax", 1024, np.float32),
        ("softmax", 16_389, np.float16),
        ("rms_norm", 10_243, np.float32),
    ],
)
def test_rows_that_start_between_vectors(device, name, width, dtype):
    ours, reference = FUNCTIONS[name]
    x, weight = normal((9, width + 2 | 1), dtype), normal(width, dtype)
    canvas = np.full_like(x, 7)
    x, out = x[:, 1 : width + 1], canvas[:, 1 : width + 1]
    assert spreads.widest_vector(*map(nv.arrays.describe, (x, out))) == (16 // x.itemsize, 1)
    assert_close(ours(x, weight, out=out), reference(x, weight))
    assert (canvas[:, 0] == 7).all() and (canvas[:, width + 1 :] == 7).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(50_257, np.float16), (262_144, np.float32), (262_144, np.float16), (900_001, bfloat16)],
)
def test_the_widest_rows(device, name, width, dtype):
    check(name, (2, width), dtype)


def test_a_row_that_is_too_long_to_hold_is_read_again(device):
    @nv.jit
    def in_passes(x):
        reductions.launch(reductions.softmax, x, x, (), (), Spread(4, 2, 32, blocks=2))

    x = normal((2, 1300), np.float32)
    expected = softmax(x)
    in_passes(x)
    assert_close(x, expected)


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_softmax_of_huge_masked_and_undefined_rows(device, dtype):
    x = normal((6, 248), dtype)
    x[0] *= 1e30
    x[1] -= 3e4
    x[2, :200] = x[3] = -np.inf
    x[4, 7], x[5, 9] = np.inf, np.nan
    found = kernels.softmax(x)
    assert np.isnan(found[3:].astype(np.float32)).all()
    assert_close(found, softmax(x))


def test_rms_norm_sums_in_f32_and_uses_eps(device):
    x, weight = normal((3, 64), np.float16), normal(64, np.float32)
    x[0] *= 1e4
    x[1] = 0
    assert_close(kernels.rms_norm(x, weight, eps=2), rms_norm(x, weight, eps=2))


VIEWS = {
    "plain": lambda whole, width: np.ascontiguousarray(whole[..., :width]),
    "padded": lambda whole, width: whole[..., :width],
    "shifted": lambda whole, width: whole[..., 1 : width + 1],
    "every second": lambda whole, width: whole[..., : 2 * width : 2],
    "reversed": lambda whole, width: np.flip(whole[..., :width]),
    "transposed": lambda whole, width: np.asfortranarray(whole[..., :width]),
}


@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    name=st.sampled_from(list(FUNCTIONS)),
    dtype=st.sampled_from(DTYPES),
    leading=st.lists(st.sampled_from([3, 2, 1, 0]), max_size=3),
    width=st.sampled_from([24, 8, 13, 6, 1, 0]),
    views=st.tuples(*[st.sampled_from(list(VIEWS.values()))] * 3),
)
def test_any_view(device, name, dtype, leading, width, views):
    ours, reference = FUNCTIONS[name]
    wholes = [normal(shape, dtype, seed=len(shape)) for shape in ((*leading, 56), (56,))]
    canvas, painted = np.full((2, *leading, 56), 7, dtype)
    x, weight, out = (view(w, width) for view, w in zip(views, (*wholes, canvas), strict=True))
    assert ours(x, weight, out=out) is out
    assert_close(out, reference(x, weight))
    views[2](painted, width)[...] = out
    np.testing.assert_array_equal(canvas, painted)


@pytest.mark.parametrize("alias", ["x", "the next row of x", "weight"])
def test_out_may_overlap_an_input(device, alias):
    whole = normal((41, 64), np.float32)
    x, weight = whole[:-1], whole[3] if alias == "weight" else normal(64, np.float32)
    out, expected = whole[1:] if alias == "the next row of x" else x, rms_norm(x, weight)
    assert_close(kernels.rms_norm(x, weight, out=out), expected)


def test_broadcast_inputs(device):
    x, weight = np.broadcast_to(normal(16, np.float32), (3, 16)), np.broadcast_to(np.float32(2), 16)
    assert_close(kernels.rms_norm(x, weight), rms_norm(x, weight))


def test_new_leading_extents_compile_nothing(cache_dir):
    kernels.softmax(normal((2, 3, 40), np.float16))
    before = sorted(cache_dir.rglob("*"))
    x = normal((5, 1, 40), np.float16)
    assert_close(kernels.softmax(x), softmax(x))
    assert before and sorted(cache_dir.rglob("*")) == before


X, WEIGHT = np.zeros((2, 8), np.float16), np.zeros(8, np.float16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X.astype(np.float64)}, "x has the dtype f64"),
        ({"x": np.zeros((), np.float16)}, r"x has the shape \(\)"),
        ({"x": [1.0], "out": None}, "x is a list"),
        ({"weight": WEIGHT[:7]}, r"weight has the shape \(7,\)"),
        ({"weight": WEIGHT.astype(bfloat16)}, "weight has the dtype bf16"),
        ({"weight": [1.0]}, "weight is"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"eps": X}, "eps is array"),
        ({"out": X[:1].copy()}, r"out has the shape \(1, 8\)"),
        ({"out": np.broadcast_to(WEIGHT, X.shape)}, "out is read-only"),
    ],
)
def test_bad_arguments_are_named(change, message):
    out = np.ones_like(X)
    with pytest.raises(nv.ArgumentError, match=message):
        kernels.rms_norm(**{"x": X, "weight": WEIGHT, "out": out, **change})
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        ("softmax", 8192, bfloat16),
        ("softmax", 50_257, bfloat16),
        ("rms_norm", 262_144, bfloat16),
        ("rms_norm", 262_144, np.float32),
    ],
)
def test_rows_stay_on_chip_without_spills(name, width, dtype):
    x, weighted = np.empty((2, width), dtype), name == "rms_norm"
    vector = spreads.widest_vector(*[nv.arrays.describe(x)] * 2)
    options = {"weight_itemsize": weighted * x.itemsize, "has_large_clusters": lambda: True}
    spread = spreads.choose(width, x.itemsize, *vector, **options)
    assert spread.vector * x.itemsize == 16
    assert spread.parked or spread.step * spread.batch >= width
    more = (x[0], 1e-6) if weighted else (None, None)
    with warnings.catch_warnings(action="error", category=nv.PerformanceWarning):
        compiled = rows._rows_of_rank(2).compile(x, *more, x, spread=spread, repack=(False, False))
        assert compiled.spill_bytes == 0
        assert compiled.registers <= 128  # two blocks fit


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("width", "dtype"), [(1000, "float16"), (50_257, "bfloat16"), (262_144, "float32")]
)
def test_large_inputs_repeat_and_match_torch(name, width, dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x = 3 * torch.randn(30_000_000 // width, width, dtype=getattr(torch, dtype), device="cuda")
    weight, ours = torch.randn_like(x[0]), FUNCTIONS[name][0]

    def theirs(x, weight):
        return x.softmax(-1) if name == "softmax" else torch.rms_norm(x, (width,), weight, 1e-6)

    found, exact = ours(x, weight), theirs(x.double(), weight.double())
    assert (found - exact).norm() <= 1.5 * (theirs(x, weight) - exact).norm()
    assert all(torch.equal(ours(x, weight), found) for _ in range(200))
