"""`conv2d` and `conv2d_transpose` against float64."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl.kernels import conv2d, conv2d_transpose
from nvdsl.kernels.conv import launch
from nvdsl.kernels.conv.api import _conv2d
from nvdsl.kernels.conv.tiling import TILINGS, ConvTiling


def pair(n):
    return np.broadcast_to(n, 2).astype(int)


def taps(window, places, stride, dilation):
    """Each tap, and the pixels of the padded images that lie under it."""
    for tap in itertools.product(*map(range, window)):
        first = pair(dilation) * tap
        last = first + (pair(places) - 1) * stride
        yield tap, (slice(None), *map(slice, first, last + 1, pair(stride)))


def expected_conv(x, w, stride=1, padding=0, dilation=1):
    x = np.pad(x.astype(float), [(0, 0), *((n, n) for n in pair(padding)), (0, 0)])
    places = (x.shape[1:3] - (pair(w.shape[1:3]) - 1) * dilation - 1) // stride + 1
    return sum(
        x[under] @ w[:, r, s].astype(float).T
        for (r, s), under in taps(w.shape[1:3], places, stride, dilation)
    )


def expected_transpose(x, w, stride=1, padding=0, output_padding=0, dilation=1):
    """Every pixel scatters its products, and then the padding is cut off."""
    reach = (pair(w.shape[1:3]) - 1) * dilation
    full = (pair(x.shape[1:3]) - 1) * stride + reach + 1 + output_padding
    out = np.zeros((len(x), *full, w.shape[3]))
    for (r, s), under in taps(w.shape[1:3], x.shape[1:3], stride, dilation):
        out[under] += x.astype(float) @ w[:, r, s].astype(float)
    return out[(slice(None), *map(slice, pair(padding), full - padding))]


EXPECTED = {conv2d: expected_conv, conv2d_transpose: expected_transpose}


def whole_numbers(shape, dtype, seed=0):
    """Their sums are exact in f32, so a result has one right value."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def check(function, x_shape, w_shape, dtype=bfloat16, **geometry):
    x, w = whole_numbers(x_shape, dtype), whole_numbers(w_shape, dtype, 1)
    expected = EXPECTED[function](x, w, **geometry).astype(dtype)
    np.testing.assert_array_equal(function(x, w, **geometry), expected, strict=True)


FORWARD = {
    "3x3": ((2, 9, 8, 72), (24, 3, 3, 72), {"padding": 1}),
    "1x1": ((3, 7, 7, 64), (64, 1, 1, 64), {}),
    "1x1, as a GEMM": ((2, 3, 5, 264), (256, 1, 1, 264), {}),
    "1x1, as a GEMM of one row": ((1, 1, 1, 256), (264, 1, 1, 256), {}),
    "wide 1x1 with a stride": ((1, 3, 3, 256), (256, 1, 1, 256), {"stride": (1, 2)}),
    "wide 1x1 with padding": ((1, 2, 2, 256), (256, 1, 1, 256), {"padding": (0, 1)}),
    "pairs": (
        (2, 9, 12, 40),
        (8, 2, 3, 40),
        {"stride": (2, 3), "padding": (0, 2), "dilation": (3, 1)},
    ),
    "stem": ((2, 18, 17, 3), (64, 7, 7, 3), {"stride": 2, "padding": 3}),
    "ragged channels": ((1, 5, 6, 35), (5, 2, 2, 35), {"dilation": 2}),
    "a stride beyond TMA": ((2, 20, 21, 5), (3, 2, 3, 5), {"stride": (9, 10), "padding": 1}),
    "padding beyond TMA": ((1, 1, 2, 5), (2, 1, 2, 5), {"padding": (0, 129)}),
    "no channels": ((2, 3, 3, 0), (4, 2, 2, 0), {}),
    "no pixels": ((2, 0, 3, 8), (4, 2, 2, 8), {"padding": 1}),
    "no images": ((0, 3, 3, 8), (4, 2, 2, 8), {}),
    "no filters": ((2, 3, 3, 8), (0, 2, 2, 8), {}),
}


@pytest.mark.parametrize("name", FORWARD)
def test_conv2d(device, name):
    x_shape, w_shape, geometry = FORWARD[name]
    check(conv2d, x_shape, w_shape, **geometry)


TRANSPOSED = {
    "4x4, doubling": ((1, 4, 4, 72), (72, 4, 4, 16), {"stride": 2, "padding": 1}),
    "3x3": ((2, 3, 5, 40), (40, 3, 3, 8), {"stride": 2, "padding": (1, 0), "output_padding": 1}),
    "an empty phase": ((2, 1, 1, 40), (40, 3, 3, 8), {"stride": 2, "padding": 1}),
    "gaps": (
        (2, 3, 4, 5),
        (5, 2, 4, 3),
        {"stride": (3, 4), "padding": (0, 3), "output_padding": (2, 1), "dilation": (2, 6)},
    ),
    "beyond TMA": ((1, 3, 2, 5), (5, 2, 2, 3), {"stride": (2, 1), "dilation": (1, 256)}),
    "no channels": ((2, 3, 3, 0), (0, 2, 2, 4), {"stride": 2}),
    "no images": ((0, 3, 3, 8), (8, 2, 2, 4), {}),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_conv2d_transpose(device, name):
    x_shape, w_shape, geometry = TRANSPOSED[name]
    check(conv2d_transpose, x_shape, w_shape, **geometry)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_other_dtypes(device, dtype):
    check(conv2d, (2, 9, 8, 40), (72, 2, 2, 40), dtype, padding=(1, 0))
    check(conv2d_transpose, (1, 3, 4, 40), (40, 3, 2, 8), dtype, stride=(2, 1))


def test_f32_keeps_all_its_bits(device):
    """tf32 would drop the last 13 bits of each factor."""
    x, w = np.zeros((1, 2, 2, 40), np.float32), np.zeros((72, 2, 2, 40), np.float32)
    x[0, 1, 0, 33], w[:, 1, 0, 33] = 1 + 2**-23, 1 + np.arange(72) * 2**-22
    np.testing.assert_array_equal(conv2d(x, w).ravel(), x[0, 1, 0, 33] * w[:, 1, 0, 33])


def test_a_long_f32_sum_stays_accurate(device):
    """One running sum of these 2,048 products is off by 8e-7."""
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((n, 2, 2, 512), np.float32) for n in (16, 64))
    exact = expected_conv(x, w)
    assert np.linalg.norm(conv2d(x, w) - exact) < 3e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("view", ["x", "w", "out", "out is x"])
def test_a_wide_1x1_keeps_to_its_views(device, view):
    x, out = whole_numbers((2, 3, 4, 256), bfloat16), np.zeros((2, 3, 4, 256), bfloat16)
    w = whole_numbers((256, 2, 1, 256), bfloat16, 1)[:, 1:]
    x, out = (
        a[:, :, 1:] if view == name else a[:, :, 1:].copy() for name, a in (("x", x), ("out", out))
    )
    w, out = w if view == "w" else w.copy(), x if view == "out is x" else out
    expected = expected_conv(x, w).astype(bfloat16)
    np.testing.assert_array_equal(conv2d(x, w, out=out), expected)


def test_named_paddings(device):
    x, w = whole_numbers((2, 5, 6, 40), bfloat16), whole_numbers((8, 2, 3, 40), bfloat16, 1)
    padded = np.pad(x, [(0, 0), (1, 2), (3, 3), (0, 0)])  # an odd total has its extra row last
    same = expected_conv(padded, w, dilation=3).astype(bfloat16)
    np.testing.assert_array_equal(conv2d(x, w, padding="same", dilation=3), same, strict=True)
    np.testing.assert_array_equal(conv2d(x, w, padding="valid"), conv2d(x, w), strict=True)


def test_an_infinity_reaches_only_the_windows_that_hold_it(device):
    """Wide pixels overlap, and a tile is wider still; none of that may be multiplied by zero."""
    x, w = np.ones((1, 7, 21, 3), bfloat16), np.ones((8, 7, 7, 3), bfloat16)
    x[0, 0, 9, 1] = np.inf
    assert np.isinf(conv2d(x, w, stride=2)[0, 0, :, 0]).nonzero()[0].tolist() == [2, 3, 4]
    assert not np.isnan(conv2d(x, w, stride=2)).any()


@pytest.mark.parametrize("tiling", TILINGS, ids=lambda t: f"{t.places}x{t.filters}")
def test_each_tiling_goes_from_tile_to_tile(device, tiling):
    x, w = whole_numbers((9, 11, 12, 24), bfloat16), whole_numbers((264, 2, 1, 24), bfloat16, 1)
    out = np.zeros((9, 10, 12, 264), bfloat16)
    _conv2d(x, w, out, stride=1, padding=0, dilation=1, tiling=tiling)
    np.testing.assert_array_equal(out, expected_conv(x, w).astype(bfloat16))


VIEWS = {
    "plain": lambda shape: (shape, lambda a: a),
    "inside": lambda shape: (
        (*(n + 2 for n in shape[:3]), 64),
        lambda a: a[1:-1, 1:-1, 1:-1, 8 : 8 + shape[3]],
    ),
    "shifted": lambda shape: ((*shape[:3], shape[3] + 1), lambda a: a[..., 1:]),
    "reversed": lambda shape: (shape, lambda a: a[::-1, :, ::-1]),
    "channels first": lambda shape: (
        np.array(shape)[[0, 3, 1, 2]],
        lambda a: a.transpose(0, 2, 3, 1),
    ),
}


def viewed(kind, shape, seed):
    whole_shape, cut = VIEWS[kind](shape)
    whole = whole_numbers(whole_shape, bfloat16, seed)
    return whole, cut


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


def check_any_problem(data):
    function = data.draw(st.sampled_from([conv2d, conv2d_transpose]))
    window, stride, dilation = (data.draw(pairs(1, 3)) for _ in range(3))
    geometry = {"stride": stride, "padding": data.draw(pairs(0, 3)), "dilation": dilation}
    channels, filters = (data.draw(st.sampled_from([1, 3, 8, 20, 40])) for _ in range(2))
    x_shape = (data.draw(st.integers(1, 3)), *data.draw(pairs(7, 10)), channels)
    w_shape = (filters, *window, channels)
    if function is conv2d_transpose:
        w_shape = (channels, *window, filters)
        geometry["output_padding"] = tuple(data.draw(st.integers(0, n - 1)) for n in stride)
    kinds = [data.draw(st.sampled_from(list(VIEWS))) for _ in range(3)]
    x, w = (cut(whole) for whole, cut in map(viewed, kinds, (x_shape, w_shape), (0, 1)))
    result = EXPECTED[function](x, w, **geometry)
    whole, cut = viewed(kinds[2], result.shape, 2)
    expected, out = whole.copy(), cut(whole)
    cut(expected)[...] = result
    assert function(x, w, out=out, **geometry) is out
    np.testing.assert_array_equal(whole, expected)


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@seeded(12)
@given(st.data())
def test_any_view_and_geometry(device, data):
    check_any_problem(data)


@pytest.mark.slow
@seeded(150)
@given(st.data())
def test_many_views_and_geometries(device, data):
    check_any_problem(data)


@pytest.mark.parametrize("function", [conv2d, conv2d_transpose])
@pytest.mark.parametrize("reach", [1, 200])
def test_out_may_be_the_input(device, function, reach):
    x, w = whole_numbers((2, 12, 13, 24), bfloat16), whole_numbers((24, 3, 3, 24), bfloat16, 1)
    geometry = {"padding": (reach, 1), "dilation": (reach, 1)}
    expected = EXPECTED[function](x, w, **geometry).astype(bfloat16)
    np.testing.assert_array_equal(function(x, w, out=x, **geometry), expected)


def zeros(*shape, dtype=bfloat16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("function", "change", "message"),
    [
        (conv2d, {"x": zeros(5, 5, 8)}, r"x has the shape \(5, 5, 8\)"),
        (conv2d, {"x": zeros(1, 5, 5, 8, dtype=float)}, "x has the dtype f64"),
        (
            conv2d,
            {"w": zeros(8, 3, 3, 8, dtype=np.float16)},
            "w has the dtype f16; it must be bf16",
        ),
        (conv2d, {"w": zeros(8, 8, 3, 3)}, r"it must be \(any, any, any, 8\)"),
        (conv2d, {"w": zeros(8, 0, 3, 8)}, "its window cannot be empty"),
        (conv2d, {"stride": 0}, "stride is 0; it must be an integer from 1"),
        (conv2d, {"stride": 1.0}, "stride is 1.0"),
        (conv2d, {"padding": (1, -1)}, r"padding is \(1, -1\)"),
        (conv2d, {"dilation": (1, 1, 1)}, "or a pair"),
        (conv2d, {"dilation": 4}, "does not fit"),
        (conv2d, {"padding": "same", "stride": 2}, '"same" for a stride of 1'),
        (conv2d, {"padding": 0}, r"out has the shape \(1, 5, 5, 8\); it must be \(1, 3, 3, 8\)"),
        (conv2d_transpose, {"w": zeros(4, 3, 3, 8)}, r"it must be \(8, any, any, any\)"),
        (conv2d_transpose, {"output_padding": 1}, "less than the stride"),
        (conv2d_transpose, {"padding": 4}, "needs at least one"),
    ],
)
def test_nonsense_is_refused_before_anything_is_written(function, change, message):
    out = np.ones((1, 5, 5, 8), bfloat16)
    arguments = {"x": zeros(1, 5, 5, 8), "w": zeros(8, 3, 3, 8), "padding": 1} | change
    with pytest.raises(nv.ArgumentError, match=message):
        function(**arguments, out=out)
    assert (out == 1).all()


def compiled(shape, window, dtype, tiling, stride=1):
    x, w = zeros(*shape, dtype=dtype), zeros(256, window, window, shape[3], dtype=dtype)
    geometry, copies = [stride, window // 2, window // 2, 1] * 2, launch.Copies(False, False, False)
    out = zeros(*shape[:3], 256, dtype=dtype)[:, ::stride, ::stride]
    return launch.forward.compile(x, w, out, *geometry, tiling=tiling, copies=copies, folded=0)


def test_new_extents_and_geometry_compile_nothing():
    first = compiled((2, 8, 8, 64), 3, bfloat16, TILINGS[0])
    assert compiled((3, 6, 10, 128), 1, bfloat16, TILINGS[0], stride=2).mlir == first.mlir


@pytest.mark.parametrize(
    ("dtype", "tiling"),
    [*((bfloat16, each) for each in TILINGS), (np.float32, ConvTiling(128, 128, 16))],
    ids=str,
)
def test_it_compiles_cleanly(dtype, tiling):
    kernel = compiled((2, 8, 8, 64), 3, dtype, tiling)
    assert kernel.spill_bytes == 0
    assert "C75" not in kernel.log
    assert ("HGMMA" in kernel.sass) == (dtype is bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("transposed", "x_shape", "w_shape", "dtype", "stride"),
    [
        (False, (64, 56, 56, 256), (256, 3, 3, 256), "bfloat16", 1),
        (False, (16, 224, 224, 3), (64, 7, 7, 3), "float16", 2),
        (False, (61, 14, 14, 512), (512, 3, 3, 512), "bfloat16", 2),
        (False, (32, 14, 14, 256), (512, 3, 3, 256), "float32", 1),
        (True, (32, 16, 16, 512), (512, 4, 4, 256), "bfloat16", 2),
        (True, (1, 4, 4, 512), (512, 4, 4, 256), "float32", 2),
    ],
)
def test_large_problems_repeat_and_are_as_exact_as_cudnn(
    transposed, x_shape, w_shape, dtype, stride
):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, w = (torch.randn(s, device="cuda").to(getattr(torch, dtype)) for s in (x_shape, w_shape))
    geometry = {"stride": stride, "padding": (w_shape[1] - 1) // 2}
    ours = conv2d_transpose if transposed else conv2d
    theirs = torch.conv_transpose2d if transposed else torch.conv2d

    def peer(x, w):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            y = theirs(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), **geometry)
        return y.permute(0, 2, 3, 1)

    first, exact = ours(x, w, **geometry), peer(x.double(), w.double())
    error, peer_error = (float((y - exact).norm()) for y in (first, peer(x, w)))
    assert error <= 1.5 * peer_error
    out = torch.empty_like(first)
    for _ in range(200):
        assert torch.equal(ours(x, w, out=out.fill_(float("nan")), **geometry), first)
