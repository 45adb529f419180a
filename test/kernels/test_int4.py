"""`pack_int4` and `int4_gemm`."""

import io
import math
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16 as bf16

import nvdsl as nv
from nvdsl.kernels import PackedInt4, int4_gemm, pack_int4
from nvdsl.kernels.int4 import api
from nvdsl.kernels.int4.format import Scaling
from nvdsl.kernels.int4.tiling import Int4Tiling, choose_tiling, tilings

from .sweeps import sweep
from .views import GUARD, VIEWS, view_of

f16, f32 = np.float16, np.float32
slow = pytest.mark.slow
STORED = Path(__file__).parent / "data" / "int4_version_1.npz"


def problem(m, n, k, group, dtype=bf16, scale_type=None, zeros=None):
    """Every weight and every sum is exact, so only the last rounding is not."""
    rng = np.random.default_rng([m, n, k])
    a, values = rng.integers(-2, 3, (m, k)).astype(dtype), rng.integers(0, 16, (k, n), np.uint8)
    shape = (k // group if group else 1, n)
    scales = (rng.choice([-3, 1, 2, 3, 4], shape) / 8).astype(scale_type or dtype)
    points = {
        None: None,
        "whole": rng.integers(0, 17, shape),
        "halves": rng.integers(-4, 36, shape) / 2,
    }
    return a, values, scales, points[zeros]


def weights(values, scales, zeros=None):
    group = len(values) // max(len(scales), 1)
    centred = values - (8.0 if zeros is None else zeros.astype(np.float64).repeat(group, 0))
    return centred * scales.astype(np.float64).repeat(group, 0)


def assert_rounds_to(result, a, *quantised):
    expected = a.astype(np.float64) @ weights(*quantised)
    assert (result.dtype, result.shape) == (a.dtype, expected.shape)
    np.testing.assert_array_equal(result.astype(f32), expected.astype(a.dtype).astype(f32))


def check(*sizes, **options):
    a, *quantised = problem(*sizes, **options)
    m, n = sizes[:2]
    frame = np.full((m + 1, n + 8), GUARD, a.dtype)
    int4_gemm(a, pack_int4(*quantised), frame[:m, :n])
    assert_rounds_to(frame[:m, :n], a, *quantised)
    assert (frame[m] == GUARD).all() and (frame[:, n:] == GUARD).all()


COMMON = [(32, f16, f32, "halves"), (64, bf16, f16, "whole"), (0, f16, bf16, None)]
SCALINGS = [
    (group, dtype, scale_type, zeros)
    for group in (32, 64, 128, 0)
    for dtype, scale_type in [(f16, f16), (bf16, bf16), (f16, bf16), (bf16, f32)]
    for zeros in (None, "whole", "halves")
]


@pytest.mark.parametrize(
    ("group", "dtype", "scale_type", "zeros"),
    [*COMMON, *(pytest.param(*each, marks=slow) for each in SCALINGS[::11])],
)
def test_each_kind_of_scale(device, group, dtype, scale_type, zeros):
    check(5, 70, 5 * group or 171, group, dtype=dtype, scale_type=scale_type, zeros=zeros)


USUAL = [choose_tiling(m, 8192, 8192, 132) for m in (16, 4096)]
UNUSUAL = [
    Int4Tiling(8, 1, 4, split=3),
    Int4Tiling(16, 5, split=2),
    Int4Tiling(32, 2, 2),
    Int4Tiling(64, 2, split=8),
]
each_tiling = pytest.mark.parametrize(
    "tiling", [*USUAL, *(pytest.param(tiling, marks=slow) for tiling in UNUSUAL)], ids=str
)


def check_tiling(monkeypatch, tiling, group):
    monkeypatch.setattr(api, "choose_tiling", lambda *_: tiling)
    k = tiling.split * tiling.tile_k + group
    check(tiling.tokens + 3, tiling.columns + 8, k, group, zeros="whole")


@each_tiling
def test_tilings_on_a_ragged_shape(device, monkeypatch, tiling):
    check_tiling(monkeypatch, tiling, 128)


@pytest.mark.parametrize("group", [pytest.param(32, marks=slow), 128])
def test_consumers_take_stages_in_turn_across_tiles(device, monkeypatch, group):
    tiling = Int4Tiling(8, 1, 4)
    monkeypatch.setattr(api, "choose_tiling", lambda *_: tiling)
    monkeypatch.setattr(nv, "multiprocessors", lambda *_, **__: 1)
    check(3, 3 * tiling.columns, 3 * tiling.stage_k, group)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", tilings(), ids=str)
def test_every_tiling(monkeypatch, tiling):
    check_tiling(monkeypatch, tiling, 32 if tiling.split % 2 else 128)


def test_every_consumer_has_two_stages():
    assert min(t.stages(Scaling(32, nv.f32, 3)) // t.deep for t in tilings()) >= 2


LIGHTEST, HEAVIEST = Scaling(128, nv.bf16, 1), Scaling(32, nv.f32, 3)


@pytest.mark.parametrize(
    "case",
    sweep(
        [(tiling, scaling) for tiling in tilings() for scaling in (LIGHTEST, HEAVIEST)],
        usual=[(tiling, LIGHTEST) for tiling in USUAL],
        sample=[(USUAL[1], HEAVIEST), (UNUSUAL[1], LIGHTEST), (UNUSUAL[2], HEAVIEST)],
    ),
)
def test_no_tiling_spills_or_serialises(case):
    tiling, scaling = case
    a, out = np.empty((2, 16, 4096), bf16)
    words = np.empty((64, 64, 4, 128), np.int32)
    scales = np.empty((64, 4096 // scaling.group, scaling.words), np.int32)
    compiled = api._product.compile(a, words, scales, out, scaling=scaling, tiling=tiling)
    assert compiled.spill_bytes == 0 and "C75" not in compiled.log


@pytest.mark.parametrize(
    ("m", "kind"),
    [
        pytest.param(m, kind, marks=() if (m, kind) == (3, "column-major") else slow)
        for m, kinds in [(3, VIEWS[1:]), (70, ("column-major",))]
        for kind in kinds
    ],
)
def test_any_view(device, m, kind):
    given = problem(m, 27, 64, 32, zeros="whole")
    a, *quantised = (view_of(x, kind)[0] for x in given)
    packed = pack_int4(*quantised)
    packed = replace(packed, scales=view_of(packed.scales, kind)[0])
    out, frame = view_of(np.full((m, 27), np.nan, bf16), kind)
    assert int4_gemm(a, packed, out) is out
    assert_rounds_to(out, *given)
    out[...] = GUARD
    assert (frame == GUARD).all()


@pytest.mark.parametrize("outer", [(), (3, 2), (2, 0)])
def test_a_may_have_any_leading_axes(device, outer):
    a, *quantised = problem(math.prod(outer), 8, 32, 32)
    a, packed = a.reshape(*outer, 32), pack_int4(*quantised)
    assert_rounds_to(int4_gemm(a, packed), a, *quantised)
    out = np.empty((8, *outer[::-1]), bf16).T
    assert int4_gemm(a, packed, out) is out
    assert_rounds_to(out, a, *quantised)


def test_out_may_be_a(device):
    a, *quantised = problem(3, 128, 128, 128)
    before = a.copy()
    assert_rounds_to(int4_gemm(a, pack_int4(*quantised), a), before, *quantised)


@pytest.mark.parametrize("shape", [(0, 8, 32), (4, 0, 32), (4, 9, 0)])
def test_zero_extents(device, shape):
    check(*shape, 32)


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_weights_are_rounded_once(device, dtype):
    rng = np.random.default_rng(0)
    values, zeros = rng.integers(0, 16, (32, 64)), rng.integers(0, 16, (1, 64))
    scales = np.exp2(rng.uniform(-13, 11, (1, 64))).astype(dtype)
    found = int4_gemm(np.eye(32, dtype=dtype), pack_int4(values, scales, zeros))
    assert np.array_equal(found, weights(values, scales, zeros).astype(dtype))


@pytest.mark.parametrize("scale", [1e-7, 1e4])
def test_weights_that_f16_cannot_hold_are_refused_for_it(device, scale):
    a, values, scales, _ = problem(3, 8, 32, 32)
    scales[0, 5] = 2.0 ** round(np.log2(scale))
    packed = pack_int4(values, scales)
    assert_rounds_to(int4_gemm(a, packed), a, values, scales)
    with pytest.raises(nv.ArgumentError, match="leave that type's range"):
        int4_gemm(a.astype(f16), packed)


@pytest.mark.parametrize(("scale", "zero"), [(2.0**-24, 7.5), (64.0, 4096.0)])
def test_what_a_zero_point_adds_may_leave_the_range_of_f16_scales(device, scale, zero):
    values, scales = np.full((32, 8), 8), np.full((1, 8), scale, f16)
    found = int4_gemm(np.ones((1, 32), bf16), pack_int4(values, scales, np.full((1, 8), zero)))
    np.testing.assert_allclose(found.astype(f32), 32 * (8 - zero) * scale, rtol=2**-7)


def test_weights_saved_in_version_1_still_load(device):
    with np.load(STORED) as stored:
        packed, a, expected = PackedInt4.from_state_dict(stored), stored["a"], stored["product"]
    assert (packed.version, packed.shape) == (1, (96, 70))
    assert np.array_equal(int4_gemm(a, packed), expected)


def test_the_format_is_as_the_manual_specifies():
    _, values, scales, zeros = problem(5, 70, 160, 32, f16, f32, "halves")
    packed = pack_int4(values, scales, zeros)
    assert packed.header == (1, 160, 70, 32, 2, 3, 1)
    k, n = np.indices(values.shape)
    word = packed.words[n // 64, k // 64, n % 64 // 16, n % 8 * 16 + k % 8 // 2 * 4 + k % 64 // 16]
    assert np.array_equal(word >> k % 2 * 16 + k % 16 // 8 * 8 + n % 16 // 8 * 4 & 15, values)
    terms = packed.scales.view(f32).reshape(2, 5, 3, 64)
    place = n % 64 // 16 * 16 + n % 8 * 2 + n % 16 // 8
    scale, zero, rest = np.moveaxis(terms[n // 64, k // 32, :, place], -1, 0)
    assert np.array_equal((values - zero) * scale + rest, weights(values, scales, zeros))


def test_saving_with_torch_and_pickle():
    torch = pytest.importorskip("torch")
    a, values, scales, _ = problem(3, 8, 32, 32, f16)
    packed, file = pack_int4(torch.from_numpy(values), torch.from_numpy(scales)), io.BytesIO()
    torch.save(packed.state_dict(), file)
    file.seek(0)
    loaded = PackedInt4.from_state_dict(torch.load(file, weights_only=True))
    for each in (loaded, pickle.loads(pickle.dumps(packed))):
        assert_rounds_to(int4_gemm(torch.from_numpy(a), each).numpy(), a, values, scales)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["header"].__setitem__(0, 2), "format version 2"),
        (lambda state: state["header"].__setitem__(3, 48), "damaged header"),
        (lambda state: state.update(header=state["header"][:3]), "damaged header"),
        (lambda state: state.update(words=state["words"][:1]), r"packed.words has the shape \(1,"),
        (lambda state: state.pop("scales"), "have no scales"),
        (lambda state: state.pop("header"), "have no header"),
    ],
)
def test_a_state_that_is_newer_or_damaged_is_refused(change, message):
    with np.load(STORED) as stored:
        state = dict(stored)
    change(state)
    with pytest.raises(nv.ArgumentError, match=message):
        PackedInt4.from_state_dict(state)


@pytest.mark.parametrize(("dtype", "value"), [("u1", 16), ("i8", -1), ("i8", 2**32), ("f4", 2.5)])
def test_a_value_out_of_range_is_named(device, dtype, value):
    values = np.zeros((70, 67), dtype)
    values[65, 66] = values[66, 1] = value
    with pytest.raises(nv.ArgumentError, match=rf"values\[65, 66\] is {value};"):
        pack_int4(values, np.ones((1, 67), f16))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, v, s: pack_int4(v, s[:, :4]), r"scales has the shape \(3, 4\)"),
        (lambda a, v, s: pack_int4(v, s[:2]), "one row for every 32, 64 or 128"),
        (lambda a, v, s: pack_int4(v, s.astype("f8")), "scales has the dtype f64"),
        (lambda a, v, s: pack_int4(v, s, v[:1]), r"zeros has the shape \(1, 8\)"),
        (lambda a, v, s: int4_gemm(a, v), "packed is a ndarray"),
        (lambda a, v, s: int4_gemm(a[:, :64], pack_int4(v, s)), r"it must be \(any, 96\)"),
        (lambda a, v, s: int4_gemm(a.astype(f32), pack_int4(v, s)), "a has the dtype f32"),
        (lambda a, v, s: int4_gemm(a, pack_int4(v, s), a), r"out has the shape \(3, 96\)"),
    ],
)
def test_refusals_name_the_argument(call, message):
    with pytest.raises(nv.ArgumentError, match=message):
        call(*problem(3, 8, 96, 32)[:3])


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 50, 200, 2500])
@pytest.mark.parametrize(("n", "k", "group"), [(4104, 2176, 128), (1000, 8224, 32)])
def test_large_products(m, n, k, group):
    check(m, n, k, group, zeros="whole")
