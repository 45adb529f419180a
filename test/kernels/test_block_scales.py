"""The forms of scale that `scaled_gemm` and `grouped_gemm` take, and `to_fp8`."""

import numpy as np
import pytest
from ml_dtypes import bfloat16 as bf16
from ml_dtypes import float8_e4m3fn as e4m3

import nvdsl as nv
from nvdsl.kernels import grouped_gemm, scaled_gemm, to_fp8
from nvdsl.kernels.fp8 import api
from nvdsl.kernels.fp8.block_tiling import BlockTiling, block_tilings, choose_block_tiling

from .sweeps import sweep
from .views import GUARD, VIEWS, view_of

f32, f64 = np.float32, np.float64
slow = pytest.mark.slow


def operands(m, n, k, *groups):
    rng = np.random.default_rng([m, n, k])
    a, b = (rng.integers(-2, 3, shape).astype(e4m3) for shape in ((m, k), (*groups, n, k)))
    return a, b.swapaxes(-1, -2)


def scales(*shape):
    """So coarse that every sum is exact, and only the last rounding is not."""
    return np.asarray(np.random.default_rng(shape).integers(1, 8, shape) / 4, f32)


def block_scales(m, n, k, *groups):
    return scales(m, nv.cdiv(k, 128)), scales(*groups, nv.cdiv(k, 128), nv.cdiv(n, 128))


def spread(scale, shape):
    """The scale of each element of an array of `shape`."""
    for axis, extent in enumerate(shape):
        if scale.shape[axis] not in (1, extent):
            scale = scale.repeat(128, axis).take(range(extent), axis)
    return scale.astype(f64)


def reference(a, b, scale_a, scale_b, ends=None):
    """The scales have their operands' ranks."""
    a, b = (x.astype(f64) * spread(scale, x.shape) for x, scale in ((a, scale_a), (b, scale_b)))
    if ends is None:
        return a @ b
    expected = np.zeros((len(a), b.shape[-1]))
    for matrix, rows in zip(b, map(slice, [0, *ends], ends), strict=True):
        expected[rows] = a[rows] @ matrix
    return expected


def assert_rounds_to(result, expected):
    assert result.dtype == bf16
    np.testing.assert_array_equal(result.astype(f32), expected.astype(bf16).astype(f32))


def check_blocks(m, n, k, ends=None, kind="for TMA", out_kind="padded"):
    groups = () if ends is None else (len(ends),)
    given = *operands(m, n, k, *groups), *block_scales(m, n, k, *groups)
    if kind == "for TMA":
        both = [view_of(scale.T, "padded")[0].T for scale in given[2:]]
    else:
        both = [view_of(scale, kind)[0] for scale in given[2:]]
    out, frame = view_of(np.full((m + 1, n), GUARD, bf16), out_kind)
    if ends is None:
        scaled_gemm(*given[:2], *both, out=out[:m])
    else:
        grouped_gemm(*given[:2], np.array(ends, np.int64), *both, out=out[:m])
    assert_rounds_to(out[:m], reference(*given, ends))
    out[:m] = GUARD
    assert (frame == GUARD).all()


USUAL = [choose_block_tiling(m, 4096, 7168, None, 132) for m in (64, 4096)]
each_tiling = pytest.mark.parametrize(
    "tiling",
    sweep(block_tilings(), USUAL, [BlockTiling(64, 96), BlockTiling(128, 160, (1, 2))]),
    ids=lambda t: f"{t.rows}x{t.columns}-{t.cluster[0]}x{t.cluster[1]}-split{t.split}",
)


@each_tiling
def test_each_tiling_on_ragged_shapes(device, monkeypatch, tiling):
    monkeypatch.setattr(api, "choose_block_tiling", lambda *_: tiling)
    monkeypatch.setattr(nv, "multiprocessors", lambda *_, **__: 2)
    check_blocks(tiling.rows + 5, 264, (128 * 11 - 16) * tiling.split)
    check_blocks(140, 136, 128 * tiling.split + 16, [0, 1, 71, 71, 135])


@each_tiling
def test_no_tiling_spills_or_serialises(tiling):
    check_clean(tiling, (), "F")


@pytest.mark.parametrize("tiling", sweep(block_tilings(), sample=[BlockTiling(128, 256, (1, 2))]))
def test_no_tiling_spills_with_groups_and_scales_that_threads_copy(tiling):
    check_clean(tiling, (8,), "C")


def check_clean(tiling, groups, order):
    a, b = np.empty((16, 7168), e4m3), np.empty((*groups, 1024, 7168), e4m3).swapaxes(-1, -2)
    scale_a, scale_b = block_scales(16, 1024, 7168, *groups)
    offsets, out = np.zeros(groups, np.int32) if groups else None, np.empty((16, 1024), bf16)
    options = {"tiling": tiling, "blocks": 132, "repack": (False,) * 3}
    scale_a = np.asarray(scale_a, order=order)
    compiled = api._product.compile(
        a, b, offsets, scale_a, scale_b, out, scales_by_tma=order == "F", **options
    )
    assert compiled.spill_bytes == 0 and "C75" not in compiled.log


@pytest.mark.parametrize("kind", sweep(VIEWS, ["reversed"], ["plain", "column-major", "offset"]))
def test_block_scales_in_any_view(device, kind):
    check_blocks(7, 131, 261, [2, 6], kind, kind)


M, N, K = 5, 136, 144
A_FORMS = {"number": None, "array": (), "vector": (M,), "column": (M, 1), "blocks": (M, 2)}
B_FORMS = {"number": None, "array": (), "vector": (N,), "row": (1, N), "blocks": (2, 2)}
COMMON = [("number", "array"), ("column", "row"), ("blocks", "vector"), ("array", "blocks")]


@pytest.mark.parametrize(
    ("a_form", "b_form", "groups"),
    [
        pytest.param(a, b, groups, marks=() if COMMON[i % 2 :: 2].count((a, b)) else slow)
        for i, groups in enumerate([(), (2,)])
        for a in A_FORMS
        for b in B_FORMS
        if (a, b) in COMMON or list(A_FORMS).index(a) == list(B_FORMS).index(b)
    ],
)
def test_forms_of_scale_combine(device, a_form, b_form, groups):
    a, b = operands(M, N, K, *groups)
    a_shape, b_shape = A_FORMS[a_form], B_FORMS[b_form]
    scale_a = f32(0.75) if a_shape is None else scales(*a_shape)
    scale_b = 3 if b_shape is None else scales(*groups, *b_shape)
    full_a = np.reshape(scale_a, (*(a_shape or ()), 1, 1)[:2])
    own_b = (1, 1, *(b_shape or ()))[-2:]
    full_b = np.reshape(scale_b, (-1, *own_b) if groups else own_b)
    if groups:
        found = grouped_gemm(a, b, np.array([2, M]), scale_a, scale_b)
    else:
        found = scaled_gemm(a, b, scale_a, scale_b)
    assert_rounds_to(found, reference(a, b, full_a, full_b, [2, M] if groups else None))


def test_offsets_past_32_bits_are_clamped(device):
    given = *operands(M, N, K, 3), *block_scales(M, N, K, 3)
    found = grouped_gemm(*given[:2], np.array([2 - 2**32, 3, 2**32 + 4]), *given[2:])
    assert_rounds_to(found, reference(*given, [0, 3, M]))


def test_a_nan_in_a_scale_stays_in_its_row_and_its_group(device):
    given = a, b, scale_a, scale_b = *operands(M, N, K, 3), *block_scales(M, N, K, 3)
    scale_a[1, 1] = scale_a[4] = scale_b[1] = np.nan
    found = grouped_gemm(a, b, np.array([2, 2, 4]), scale_a, scale_b)
    assert np.isnan(found).any(axis=1).tolist() == [False, True, False, False, False]
    assert_rounds_to(found, reference(*given, [2, 2, 4]))


@pytest.mark.parametrize(
    ("scale_a", "scale_b", "message"),
    [
        ((M, 3), (2, 2), r"scale_a has the shape \(5, 3\); .* or \(5, 2\) for blocks of 128"),
        ((2, M), (2, 2), r"scale_a has the shape \(2, 5\)"),
        ((M, 2), (2, N), r"scale_b has the shape \(2, 136\); .* or \(2, 2\) for blocks"),
        ((M, 2), (N, 1), r"scale_b has the shape \(136, 1\)"),
    ],
)
def test_other_shapes_of_scale_are_refused(scale_a, scale_b, message):
    with pytest.raises(nv.ArgumentError, match=message):
        scaled_gemm(*operands(M, N, K), scales(*scale_a), scales(*scale_b))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 100, 250, 700, 4001])
def test_large_products(m):
    check_blocks(m, 2120, 4112)
    check_blocks(m, 520, 1424, kind="plain")
    check_blocks(m, 1040, 1040, [m // 9, m // 9, m // 2, m - 1])


def check_quantised(x, block):
    values, found = to_fp8(x, block)
    assert (values.dtype, values.shape, found.dtype) == (e4m3, x.shape, f32)
    x, values, found = np.atleast_2d(x.astype(f32), values, found)
    expected = abs(x)
    for axis, size in zip((-2, -1), block, strict=True):
        expected = np.maximum.reduceat(expected, range(0, x.shape[axis], size), axis)
    np.testing.assert_array_equal(found, np.maximum(expected / f32(448), f32(2**-126)))
    exact = (x / spread(found, x.shape).astype(f32)).astype(e4m3)
    np.testing.assert_array_equal(values.view(np.uint8), exact.view(np.uint8))


@pytest.mark.parametrize(
    ("shape", "dtype", "block", "kind"),
    [
        ((35, 272), bf16, (1, 128), "plain"),
        ((130,), np.float16, (1, 128), "offset"),
        ((2, 130, 131), f32, (128, 128), "plain"),
        *(
            pytest.param((2, 33, 144), bf16, block, kind, marks=slow)
            for kind, block in zip(VIEWS, [(1, 128), (128, 128)] * 3, strict=True)
        ),
    ],
)
def test_to_fp8_is_a_division_by_each_blocks_largest(device, shape, dtype, block, kind):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    check_quantised(view_of(x, kind)[0], block)


def test_to_fp8_of_unusual_blocks(device):
    x = np.ones((6, 272), bf16)
    x[0], x[1], x[2], x[3] = 0, -0.0, 1e-39, 3e38
    check_quantised(x[:4], (1, 128))
    x[4, 3], x[5, 3] = np.nan, np.inf
    values, found = to_fp8(x)
    with np.errstate(invalid="ignore"):
        restored = values.astype(f64) * spread(found, x.shape)
    assert not restored[:2].any() and np.isnan(restored[4:, 3]).all()
    assert np.allclose(restored[4:, 128:], 1)


def test_to_fp8_gives_what_the_products_read_in_place(device):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((M, 265)).astype(bf16), rng.standard_normal((N, 265), f32)
    (a, scale_a), (b, scale_b) = to_fp8(x), to_fp8(weights.T, (128, 128))
    assert (a.strides, scale_a.strides, b.strides) == ((272, 1), (4, 32), (1, 272))
    exact = x.astype(f64) @ weights.T
    error = scaled_gemm(a, b, scale_a, scale_b) - exact
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(exact)


def test_to_fp8_of_nothing_and_its_refusals():
    assert [x.shape for x in to_fp8(np.zeros((0, 130), f32))] == [(0, 130), (0, 2)]
    for x, block, message in [
        (np.zeros((2, 2), f32), (1, 64), r"block is \(1, 64\)"),
        (np.zeros(2, f32), (128, 128), "need 2 axes"),
        (np.zeros((2, 2)), (1, 128), "x has the dtype f64"),
    ]:
        with pytest.raises(nv.ArgumentError, match=message):
            to_fp8(x, block)
