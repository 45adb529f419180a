"""`scaled_gemm` and `grouped_gemm`."""

import random
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16 as bf16
from ml_dtypes import float8_e4m3fn as e4m3
from ml_dtypes import float8_e5m2 as e5m2

import nvdsl as nv
from nvdsl.kernels import grouped_gemm, scaled_gemm
from nvdsl.kernels.fp8 import api as scaled
from nvdsl.kernels.fp8.tiling import (
    ACROSS,
    DOWN,
    TRIM,
    RowTiling,
    choose_tiling,
    cut_evenly,
    tilings,
)

from .sweeps import sweep
from .views import GUARD, VIEWS, view_of

TILINGS = [*tilings(accurate=False), *tilings(accurate=True)]
LARGE = [choose_tiling(n, n, n, None, 132, mode) for n in (4096, 8192) for mode in (False, True)]
OTHER_KINDS = [
    RowTiling(64, 256, ping_pong=True),
    RowTiling(64, 64, accurate=True, ping_pong=True),
    RowTiling(128, 64, DOWN),
    RowTiling(128, 192, ACROSS, accurate=True),
]
each_tiling = pytest.mark.parametrize("tiling", sweep(TILINGS, LARGE, OTHER_KINDS), indirect=True)


def problem(m, n, k, groups=None, dtypes=(e4m3, e4m3)):
    """a, b and the scales, on which every sum is exact and only the last rounding is not."""
    rng = np.random.default_rng([m, n, k])
    stack = () if groups is None else (groups,)
    a = rng.integers(-2, 3, (m, k)).astype(dtypes[0])
    b = rng.integers(-2, 3, (*stack, n, k)).astype(dtypes[1]).swapaxes(-1, -2)
    if dtypes[0] is bf16:
        return a, b, None, None
    return a, b, *((rng.integers(1, 32, s) / 8).astype(np.float32) for s in (m, (*stack, n)))


def scaled_reference(a, b, scale_a, scale_b):
    product = a.astype(np.float64) @ b.astype(np.float64)
    return product if scale_a is None else product * scale_a[:, None] * scale_b


def grouped_reference(a, b, ends, scale_a, scale_b):
    expected = np.zeros((len(a), b.shape[-1]))
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        scales = (None, None) if scale_a is None else (scale_a[rows], scale_b[group])
        expected[rows] = scaled_reference(a[rows], b[group], *scales)
    return expected


def assert_rounds_to(result, expected):
    assert result.dtype == bf16
    np.testing.assert_array_equal(result.astype(np.float32), expected.astype(bf16).astype("f4"))


def check_groups(m, n, k, offsets, *, ends=None, dtype=e4m3):
    a, b, *scales = problem(m, n, k, len(offsets), (dtype, dtype))
    frame = np.full((m + 2, n), GUARD, bf16)
    grouped_gemm(a, b, np.array(offsets, np.int32), *scales, out=frame[1:-1])
    assert_rounds_to(frame[1:-1], grouped_reference(a, b, ends or offsets, *scales))
    assert (frame[[0, -1]] == GUARD).all()


@pytest.fixture
def tiling(request, monkeypatch):
    def choose(rows, columns, row_bytes, groups, blocks, accurate):
        return request.param if groups is None else replace(request.param, trims=False)

    monkeypatch.setattr(scaled, "choose_tiling", choose)
    return request.param


@each_tiling
def test_each_tiling_on_ragged_shapes(device, tiling):
    m = 300 if tiling in LARGE else tiling.rows + 12
    arguments = problem(m, 264, 1008)
    assert_rounds_to(scaled_gemm(*arguments), scaled_reference(*arguments))
    check_groups(m + 100, 264, 144, [0, 1, 129, 129, m + 70, m + 100])


@pytest.mark.parametrize("tiling", sweep(TILINGS, sample=LARGE[:2]), indirect=True)
def test_each_tiling_on_long_groups(device, tiling):
    check_groups(200, 136, 2192, [1, 66, 66, 197])
    if not tiling.accurate:
        check_groups(200, 136, 520, [1, 66, 66, 197], dtype=bf16)


@pytest.mark.parametrize("tiling", [t for t in TILINGS if t.trims], indirect=True)
def test_whole_and_trimmed_tiles_meet(device, tiling, monkeypatch):
    monkeypatch.setattr(nv, "multiprocessors", lambda *_: 10)
    m, n = 520, 3 * tiling.columns - 24
    upper, lower = cut_evenly(m, n, tiling, 10)
    assert upper.rows and upper.trimmed and lower.rows and 0 < lower.trimmed < lower.tiles
    arguments, frame = problem(m, n, 144), np.full((m + 1, n + 8), GUARD, bf16)
    scaled_gemm(*arguments, out=frame[:m, :n])
    assert_rounds_to(frame[:m, :n], scaled_reference(*arguments))
    assert (frame[m] == GUARD).all() and (frame[:, n:] == GUARD).all()


def test_a_cut_covers_the_result_in_no_more_waves():
    draw = random.Random(0)
    for _ in range(1000):
        rows, columns = (round(20_000 ** draw.random()) for _ in range(2))
        check_cut(rows, columns, draw.randint(1, 144), draw.choice(TILINGS))


def check_cut(rows, columns, blocks, tiling):
    cut, clusters = cut_evenly(rows, columns, tiling, blocks), max(blocks // tiling.cluster[0], 1)
    down = nv.cdiv(rows, tiling.cluster_rows)
    assert sum(part.rows for part in cut) == down
    for part in cut:
        assert 0 <= part.trimmed <= part.tiles
        assert 0 <= part.tiles * tiling.columns - part.trimmed * TRIM - columns < tiling.columns
    waves = nv.cdiv(down * nv.cdiv(columns, tiling.columns), clusters)
    assert sum(part.rows * part.tiles for part in cut) <= waves * clusters


@pytest.mark.parametrize("dtypes", [(e5m2, e4m3), (e4m3, e5m2), (e5m2, e5m2)])
def test_fp8_types_mix(device, dtypes):
    arguments = problem(5, 8, 32, dtypes=dtypes)
    assert_rounds_to(scaled_gemm(*arguments), scaled_reference(*arguments))


@pytest.mark.parametrize("transposed", [True, False])
def test_bf16_groups_in_either_layout(device, transposed):
    a, b, *_ = problem(300, 136, 80, 2, (bf16, bf16))
    b, ends = b if transposed else np.ascontiguousarray(b), np.array([170, 300], np.int32)
    assert_rounds_to(grouped_gemm(a, b, ends), grouped_reference(a, b, ends, None, None))


@pytest.mark.parametrize(
    ("offsets", "ends"),
    [
        ([10, 20, 90], [10, 20, 90]),
        ([0, 0, 0], [0, 0, 0]),
        ([100, 30, 140], [100, 100, 140]),
        ([-5, 70, -(2**31)], [0, 70, 70]),
        ([64, 2**31 - 1, 151], [64, 150, 150]),
    ],
)
def test_offsets_are_clamped_and_the_remaining_rows_are_zero(device, offsets, ends):
    check_groups(150, 72, 32, offsets, ends=ends)


def test_a_nan_stays_in_its_row_and_its_group(device):
    a, b, scale_a, scale_b = problem(150, 72, 32, 3)
    a[10] = a[100:] = scale_a[100:] = b[1] = scale_b[1] = np.nan
    ends = np.array([20, 20, 100], np.int32)
    result = grouped_gemm(a, b, ends, scale_a, scale_b)
    assert np.flatnonzero(np.isnan(result).any(axis=1)).tolist() == [10]
    assert_rounds_to(result, grouped_reference(a, b, ends, scale_a, scale_b))


def test_accurate_sums_have_no_bias_on_positive_data(device):
    rng, ones = np.random.default_rng(0), np.ones(64, np.float32)
    a, b = np.abs(rng.standard_normal((2, 64, 16384))).astype(e4m3)
    expected = scaled_reference(a, b.T, ones, ones)
    errors = scaled_gemm(a, b.T, ones, ones).astype(np.float64) / expected - 1
    assert abs(errors.mean()) < 2**-10
    assert abs(errors).max() < 2**-8 + 2**-10


def check_views(shape, sizes, dtype, kinds, fast_accum):
    m, n, k = shape
    groups = None if sizes is None else len(sizes)
    dtype = e4m3 if sizes is None else dtype
    ends = np.cumsum(sizes or []).astype(np.int32)
    a, b, scale_a, scale_b, offsets = (
        None if x is None else view_of(x, kind)[0]
        for x, kind in zip((*problem(m, n, k, groups, (dtype, dtype)), ends), kinds, strict=False)
    )
    out, frame = view_of(np.full((m, n), np.nan, bf16), kinds[-1])
    if sizes is None:
        result = scaled_gemm(a, b, scale_a, scale_b, fast_accum, out)
        assert_rounds_to(out, scaled_reference(a, b, scale_a, scale_b))
    else:
        result = grouped_gemm(a, b, offsets, scale_a, scale_b, fast_accum, out)
        assert_rounds_to(out, grouped_reference(a, b, ends, scale_a, scale_b))
    assert result is out
    out[...] = GUARD
    assert (frame == GUARD).all()


@pytest.mark.parametrize("seed", sweep(range(150), usual=range(8), sample=range(8, 14)))
def test_any_view(device, seed):
    draw = random.Random(seed)
    shape = [draw.choice(extents) for extents in ((70, 1, 131), (24, 1, 67), (48, 1, 16, 133))]
    sizes = draw.choices(range(81), k=draw.randint(1, 3)) if seed % 2 else None
    check_views(shape, sizes, draw.choice([e4m3, bf16]), draw.choices(VIEWS, k=6), seed % 4 > 1)


@pytest.mark.parametrize("shape", [(0, 8, 16), (4, 0, 16), (4, 9, 0)])
@pytest.mark.parametrize("sizes", [None, [2, 1]])
def test_zero_extents(device, shape, sizes):
    check_views(shape, sizes, e4m3, ["offset"] * 6, False)


def test_no_groups(device):
    check_views((4, 9, 16), [], e4m3, ["plain"] * 6, False)


def test_broadcast_operands(device):
    a, b, scale_a, scale_b = problem(40, 24, 32, 2)
    a, b, *scales = (np.broadcast_to(x[:1], x.shape) for x in (a, b, scale_a, scale_b))
    ends = np.array([7, 40], np.int32)
    assert_rounds_to(grouped_gemm(a, b, ends, *scales), grouped_reference(a, b, ends, *scales))


def test_out_may_be_an_input(device):
    a, b, *_ = problem(140, 136, 136, 2, (bf16, bf16))
    ends = np.array([50, 140], np.int32)
    expected = grouped_reference(a, b, ends, None, None)
    assert_rounds_to(grouped_gemm(a, b, ends, out=a), expected)


def test_another_number_of_rows_compiles_nothing(monkeypatch):
    check_groups(150, 72, 32, [1, 2, 3])
    monkeypatch.setattr(scaled.kernel, "launch", None)
    check_groups(97, 72, 32, [30, 60, 97])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": np.zeros((4, 16), np.float16)}, "a has the dtype f16"),
        ({"a": np.zeros(16, e4m3)}, r"a has the shape \(16,\)"),
        ({"b": np.zeros((2, 16, 8), bf16)}, "b has the dtype bf16"),
        ({"b": np.zeros((2, 32, 8), e4m3)}, r"b has the shape .* \(any, 16, any\)"),
        ({"offsets": np.array([2.0, 4])}, "offsets has the dtype f64"),
        ({"offsets": np.zeros(3, np.int32)}, r"offsets has the shape \(3,\)"),
        ({"offsets": [2, 4]}, "offsets"),
        ({"scale_a": None}, "scale_a is None"),
        ({"scale_a": np.ones(4)}, "scale_a has the dtype f64"),
        ({"scale_b": np.ones(8, np.float32)}, r"scale_b has the shape .* \(2, 8\)"),
        ({"a": np.zeros((4, 16), bf16), "b": np.zeros((2, 16, 8), bf16)}, "scale_a is given"),
        ({"out": np.zeros((4, 8), np.float32)}, "out has the dtype f32"),
        ({"out": np.zeros((5, 8), bf16)}, r"out has the shape \(5, 8\)"),
    ],
)
def test_grouped_refusals_name_the_argument(changes, message):
    arguments = dict(zip(("a", "b", "scale_a", "scale_b"), problem(4, 8, 16, 2), strict=True))
    with pytest.raises(nv.ArgumentError, match=message):
        grouped_gemm(**arguments | {"offsets": np.array([2, 4], np.int32)} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": np.zeros((4, 16), bf16)}, "a has the dtype bf16"),
        ({"b": np.zeros((1, 16, 8), e4m3)}, "b has the shape"),
        ({"scale_a": np.ones((1, 4), np.float32)}, r"scale_a has the shape .* \(4, 1\)"),
        ({"scale_b": [1.0]}, "scale_b is a list"),
    ],
)
def test_scaled_refusals_name_the_argument(changes, message):
    arguments = dict(zip(("a", "b", "scale_a", "scale_b"), problem(4, 8, 16), strict=True))
    with pytest.raises(nv.ArgumentError, match=message):
        scaled_gemm(**arguments | changes)


@each_tiling
def test_no_tiling_spills_or_serialises(tiling):
    check_clean(tiling, None, 2048)


@pytest.mark.parametrize("tiling", sweep(TILINGS, sample=LARGE[1:2]))
def test_no_tiling_spills_or_serialises_with_groups(tiling):
    check_clean(tiling, 8, 2048)


@pytest.mark.parametrize("steps", sweep(range(1, 34), usual=(8, 10), sample=(1, 17)))
def test_accurate_sums_do_not_spill_at_any_depth(steps):
    check_clean(LARGE[1], None, 128 * steps)


def check_clean(tiling, groups, depth):
    a, b, *scales = problem(16, 1024, depth, groups)
    offsets = None if groups is None else np.zeros(groups, np.int32)
    tiling = tiling if groups is None else replace(tiling, trims=False)
    options = {"tiling": tiling, "blocks": 132, "repack": (False,) * 3}
    out = np.empty((16, 1024), bf16)
    compiled = scaled._product.compile(a, b, offsets, *scales, out, **options)
    assert compiled.spill_bytes == 0
    assert "C75" not in compiled.log


def check_against_torch(case):
    """Our error is at most 1.5 times the peer's, and 200 runs give the same bits."""
    torch = pytest.importorskip("torch")
    arguments = case.arguments()
    expected = case.reference(*arguments)
    peer, ours = case.contenders.values()
    first = ours(*arguments).clone()
    errors = [(x.double() - expected).norm() for x in (first, peer(*arguments))]
    assert errors[0] <= 1.5 * errors[1]
    for _ in range(200):
        arguments[-1].fill_(GUARD)
        assert torch.equal(ours(*arguments), first)


@pytest.mark.gpu
@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("kind", ["ragged", "positive", "groups"])
def test_large_products(kind, fast_accum):
    pytest.importorskip("torch")
    from nvdsl.bench import fp8

    case = {
        "ragged": lambda: fp8.scaled_case(4001, 4112, 2064, fast_accum),
        "positive": lambda: fp8.scaled_case(1024, 1024, 16384, fast_accum, positive=True),
        "groups": lambda: fp8.grouped_case("uneven", fp8.UNEVEN, 2064, 1040, fast_accum),
    }[kind]()
    check_against_torch(case)
