"""`attention`, against float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo

import nvdsl as nv
from nvdsl.kernels import attention
from nvdsl.kernels.flash import launches, tilings

from .attention_reference import GUARD, compare, examples, reference, shrink_the_card

SLOW = pytest.mark.slow


@pytest.fixture(params=["forward", "decode"])
def kernel(request, monkeypatch):
    """Either kernel, whatever the shape."""
    monkeypatch.setattr(tilings, "is_decoding", lambda *_: request.param == "decode")
    shrink_the_card(monkeypatch, 4)


@pytest.fixture
def forward(monkeypatch):
    monkeypatch.setattr(tilings, "is_decoding", lambda *_: False)


def problem(queries, keys, d=128, heads=(1, 1), batches=1, dtype=bfloat16):
    rng = np.random.default_rng([queries, keys, d])
    q = rng.standard_normal((batches, heads[0], queries, d))
    k, v = rng.standard_normal((2, batches, heads[1], keys, d))
    return q.astype(dtype), k.astype(dtype), v.astype(dtype)


def check(q, k, v, causal=False, scale=None, out=None, with_lse=False, **options):
    expected = reference(q, k, v, causal, scale, **options)
    lse = np.full(expected[2].shape, np.nan, np.float32) if with_lse else None
    result = attention(q, k, v, causal, scale, out, lse=lse, **options)
    assert result.dtype == q.dtype
    compare(result, lse, expected)
    return result


@pytest.mark.parametrize(
    ("d", "causal"), [(64, False), (128, False), (128, True), (168, True), (256, True)]
)
def test_ragged_lengths(device, d, causal):
    check(*problem(270, 300, d), causal)


@SLOW
@pytest.mark.parametrize("d", [8, 96, 200])
def test_head_sizes(device, kernel, d):
    check(*problem(20, 150, d, heads=(2, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("d", range(8, 257, 8))
def test_every_head_size(kernel, d):
    check(*problem(150, 333, d, heads=(4, 2)))


SIDES = st.integers(0, 200)


@examples(3)
@given(st.integers(1, 150), st.integers(1, 330), SIDES, SIDES, st.sampled_from([2.0, 30.0]))
def test_windows_soft_caps_and_lse(device, kernel, queries, keys, left, right, softcap):
    inputs = problem(queries, keys, 72)
    check(*inputs, scale=0.3, window=(left, right), softcap=softcap, with_lse=True)


@pytest.mark.parametrize("dtype", [bool, pytest.param(np.float32, marks=SLOW)])
def test_masks_broadcast(device, kernel, dtype):
    rng, inputs = np.random.default_rng(0), problem(8, 141, 32, heads=(2, 1), batches=2)
    for shape in [(2, 2, 8, 141), (2, 1, 1, 141), (1, 2, 8, 1)]:
        keep = rng.random(shape) < 0.7
        keep[0, 0, -1] = False  # a row that sees no key
        mask = np.where(keep, rng.standard_normal(shape), -np.inf).astype(dtype)
        result = check(*inputs, mask=keep if dtype is bool else mask, with_lse=True)
        assert (result[0, 0, -1] == 0).all()


@SLOW
@pytest.mark.parametrize(
    "mask",
    [
        np.array(True),
        np.arange(200) % 3 > 0,
        np.tri(200, 40, dtype=bool).T,
        np.broadcast_to(np.arange(200) > 30, (1, 1, 40, 200)),
        np.where(np.tri(40, 200, -3), 0, finfo(bfloat16).min).astype(bfloat16),
        np.linspace(-3, 3, 400).astype(np.float16)[::-2],
    ],
    ids=["scalar", "keys", "transposed", "expanded", "lowest", "reversed"],
)
def test_masks_of_any_form_combine_with_a_window(device, forward, mask):
    check(*problem(40, 200, 32), window=(9, 140), mask=mask)


@pytest.mark.parametrize(("batches", "keys"), [(1, 200), pytest.param(9, 450, marks=SLOW)])
def test_decoding_splits_the_keys(device, batches, keys, monkeypatch):
    """Among a cluster, and among teams that each take parts of several sequences."""
    shrink_the_card(monkeypatch, 4)
    inputs = problem(2, keys, 256, heads=(3, 1), batches=batches)
    check(*inputs, with_lse=True)


@pytest.mark.parametrize(("cluster", "keys"), [(2, 200), pytest.param(1, 1300, marks=SLOW)])
def test_a_pair_of_warps_shares_a_wide_group(device, cluster, keys, monkeypatch):
    """In a cluster, and in teams."""
    tiling = tilings.DecodeTiling(rows=32, keys=16, stages=3, cluster=cluster, readers=2)
    monkeypatch.setattr(tilings, "for_decoding", lambda *_: tiling)
    shrink_the_card(monkeypatch, 4)
    check(*problem(3, keys, 72, heads=(7, 1)), window=(None, keys - 2), with_lse=True)


@pytest.mark.parametrize(
    ("group", "d", "causal"),
    [(7, 128, True), *(pytest.param(*x, marks=SLOW) for x in [(8, 64, False), (6, 256, True)])],
)
def test_a_tile_holds_several_heads(device, forward, group, d, causal):
    check(*problem(37, 150, d, heads=(2 * group, 2)), causal, with_lse=True)


@pytest.mark.parametrize("queries", [200, pytest.param(300, marks=SLOW)])
def test_spare_consumers_start_above_the_first_query(device, queries, monkeypatch):
    monkeypatch.setattr(tilings, "_is_tall", lambda *_: True)
    q, k, v = problem(queries, 260, 32, heads=(2, 2))
    out, frame = view("padded", np.zeros_like(q))
    check(q, k, v, True, out=out, with_lse=True)
    assert (frame != GUARD).sum() == out.size


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 257), (400, 3), (129, 128), (64, 500)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_mask_starts_at_the_top_left(device, forward, queries, keys, causal):
    check(*problem(queries, keys), causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("d", [128, *(pytest.param(d, marks=SLOW) for d in (64, 256))])
def test_a_block_goes_from_tile_to_tile(device, d, causal, monkeypatch):
    shrink_the_card(monkeypatch, 2)
    check(*problem(300, 150, d, heads=(4, 2), batches=2, dtype=np.float16), causal)


def test_batches_broadcast_and_values_have_their_own_heads_and_width(device):
    q, k, _ = problem(20, 30, 64, heads=(4, 2))
    check(q, k, problem(20, 30, 128, batches=2)[2])


@pytest.mark.parametrize("scale", [0.01, 1, -0.2, 0, np.float32(0.25)])
def test_scales(device, forward, scale):
    check(*problem(70, 140), True, scale)


def with_logits(logits, dtype):
    """Inputs on which row i has the logits `logits * (i - 4) / 4`, exactly, at a scale of 1."""
    q, k, v = problem(16, len(logits), dtype=dtype)
    q[:], k[:] = 0, 0
    q[..., 0], k[..., 0] = (np.arange(16) - 4) / 4, logits
    return q, k, v


@pytest.mark.parametrize(
    "logits",
    [
        np.linspace(0, 60000, 600),
        np.linspace(60000, 0, 600),
        np.linspace(2, 0, 600),
        np.linspace(12, 0, 600),
        np.linspace(-500, -510, 600),
        np.where(np.arange(600) == 70, 90, 1),
        np.where(np.arange(600) < 300, np.linspace(-1, 1, 600), -60000),
    ],
    ids=["rising", "falling", "creeping", "climbing", "far", "spike", "cliff"],
)
def test_the_maximum_follows_the_logits(device, forward, logits):
    check(*with_logits(logits, np.float16), scale=1)


def test_split_keys_merge_at_any_size_of_logit(device, monkeypatch):
    shrink_the_card(monkeypatch, 4)
    check(*with_logits(np.linspace(-60000, 60000, 200), np.float16), scale=1)


@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 2**13), (bfloat16, 2.0**50)])
def test_huge_logits_choose_the_best_keys(device, forward, dtype, size):
    q, k, v = problem(70, 300)
    q, k = ((np.sign(x.astype(float)) * size).astype(dtype) for x in (q, k))
    check(q, k, v.astype(dtype), True)


def test_a_nan_stays_in_the_rows_that_see_it(device):
    q, k, v = problem(200, 200, heads=(2, 2))
    clean = attention(q, k, v, True)
    q[0, 0, 5, 0] = k[0, 0, 100, 0] = np.nan
    result = attention(q, k, v, True)
    spoilt = np.zeros(result.shape, bool)
    spoilt[0, 0, 5] = spoilt[0, 0, 100:] = True
    np.testing.assert_array_equal(np.isnan(result), spoilt)
    np.testing.assert_array_equal(result[~spoilt], clean[~spoilt])


@pytest.mark.parametrize(("batches", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_zero_extents(device, batches, queries, keys):
    q, k, v = problem(queries, keys, batches=batches)
    lse = np.zeros(q.shape[:3], np.float32)
    assert (attention(q, k, v, out=np.full_like(q, GUARD), lse=lse) == 0).all()
    assert (lse == -np.inf).all()


def view(kind, values):
    """`values` laid out in some way inside a frame, and that frame."""
    b, h, n, d = values.shape
    shape, cut = {
        "plain": ((b, h, n, d), lambda x: x),
        "tokens first": ((b, n, h, d), lambda x: x.swapaxes(1, 2)),
        "padded": ((b, h, n + 2, d + 16), lambda x: x[:, :, 1:-1, 8:-8]),
        "unaligned": ((b, h, n, d + 1), lambda x: x[..., 1:]),
        "transposed": ((b, h, d, n), lambda x: x.swapaxes(2, 3)),
        "reversed": ((b, h, n, d), lambda x: x[:, ::-1, ::-1]),
    }[kind]
    frame = np.full(shape, GUARD, values.dtype)
    cut(frame)[:] = values
    return cut(frame), frame


KINDS = st.sampled_from(["plain", "tokens first", "padded", "unaligned", "transposed", "reversed"])
LENGTHS = st.integers(1, 140)


@examples(3)
@given(st.tuples(KINDS, KINDS, KINDS, KINDS), LENGTHS, LENGTHS, st.sampled_from([(1, 1), (2, 1)]))
def test_any_view(device, forward, kinds, queries, keys, heads):
    inputs = problem(queries, keys, 64, heads)
    out, frame = view(kinds[3], np.zeros_like(inputs[0]))
    views = [view(kind, x)[0] for kind, x in zip(kinds, inputs, strict=False)]
    assert check(*views, out=out) is out
    assert (frame != GUARD).sum() == out.size


def test_the_output_may_be_an_input_and_an_input_may_be_broadcast(device):
    q, k, _ = problem(150, 150, 64, heads=(2, 1))
    check(q, np.broadcast_to(k, q.shape), q, out=q)


def test_new_extents_compile_nothing(monkeypatch):
    shrink_the_card(monkeypatch, 4)
    check(*problem(140, 10))
    check(*problem(1, 1))
    monkeypatch.setattr(nv.Mbarriers, "__init__", None)  # a trace would fail
    check(*problem(130, 20, heads=(2, 2), batches=2), scale=0.3)
    for keys in (2, 300):
        check(*problem(1, keys))


def zeros(*shape, dtype=bfloat16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": zeros(2, 4, 8, 64, dtype="f4")}, "q has the dtype f32"),
        ({"v": zeros(2, 2, 8, 64, dtype="f2")}, "v has the dtype f16; it must be bf16"),
        ({"q": zeros(4, 8, 64)}, "q has the shape"),
        ({"q": zeros(2, 4, 8, 60), "k": zeros(2, 2, 8, 60)}, "q .* multiple of 8"),
        ({"k": zeros(2, 2, 8, 128)}, "k has the shape"),
        ({"v": zeros(2, 2, 9, 64)}, "v has the shape"),
        ({"k": zeros(3, 2, 8, 64)}, "k .* batch must be 2 or 1"),
        ({"k": zeros(2, 3, 8, 64)}, "k .* must divide q's 4"),
        ({"v": zeros(2, 0, 8, 64)}, "v .* must divide q's 4"),
        ({"k": [1, 2]}, "k "),
        ({"scale": np.nan}, "scale is nan"),
        ({"scale": "1"}, "scale is '1'"),
        ({"causal": 0.125}, "causal is 0.125"),
        ({"window": 5}, "window is 5"),
        ({"window": (-1, 0)}, "window is .* None for no limit"),
        ({"softcap": 0}, "softcap is 0"),
        ({"mask": zeros(8, 8, dtype="i4")}, "mask has the dtype i32"),
        ({"mask": zeros(2, 8, 8)}, r"mask .* broadcast to \(2, 4, 8, 8\)"),
        ({"lse": zeros(2, 4, 8)}, "lse has the dtype bf16"),
        ({"lse": np.broadcast_to(zeros(8, dtype="f4"), (2, 4, 8))}, "lse is read-only"),
        ({"out": zeros(2, 4, 9, 64)}, "out has the shape"),
        ({"out": np.broadcast_to(zeros(64), (2, 4, 8, 64))}, "out is read-only"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    q, k, v = problem(8, 8, 64, heads=(4, 2), batches=2)
    out = np.full_like(q, GUARD)
    with pytest.raises(nv.ArgumentError, match=message):
        attention(**{"q": q, "k": k, "v": v, "out": out, **changes})
    assert (out == GUARD).all()


@pytest.mark.parametrize("causal", [pytest.param(False, marks=SLOW), True])
@pytest.mark.parametrize("d", [64, 128, 256])
def test_it_compiles_without_a_spill_or_a_serialised_wgmma(d, causal, monkeypatch):
    compiled = []
    compile_ = launches.dense.compile
    monkeypatch.setattr(launches, "dense", lambda *a, **k: compiled.append(compile_(*a, **k)))
    attention(*problem(2048, 2048, d), causal)
    assert compiled[0].spill_bytes == 0
    assert "C75" not in compiled[0].log


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("d", "causal", "dtype", "spread"),
    [
        (64, False, "bfloat16", 1),
        (64, True, "float16", 3),
        (128, False, "float16", 30),
        (128, False, "bfloat16", 3),
        (128, True, "bfloat16", 1),
        (256, False, "bfloat16", 6),
        (256, True, "float16", 1),
    ],
)
def test_long_sequences(d, causal, dtype, spread):
    torch = pytest.importorskip("torch")
    from nvdsl.bench.attention import attention_case

    options = {"kv_heads": 4, "dtype": getattr(torch, dtype), "spread": spread}
    case = attention_case((3, 12, 3001, d), causal, **options)
    arguments = case.arguments()
    expected = case.reference(*arguments)
    theirs, ours = (call(*arguments).clone() for call in case.contenders.values())
    errors = [(x[:1, : expected.shape[1]] - expected).norm() for x in (ours, theirs)]
    assert errors[0] <= 1.5 * errors[1]
    assert (ours - theirs).abs().max() < 0.04
    for _ in range(200):
        assert torch.equal(attention(*arguments[:3], causal), ours)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "kv_heads"),
    [
        ((1, 32, 9001, 128), 8),
        ((16, 32, 4097, 128), 1),
        ((45, 32, 777, 64), 1),
        ((3, 7, 3000, 256), 1),
    ],
)
def test_decoding_is_as_exact_as_cudnn_and_repeats(shape, kv_heads):
    torch = pytest.importorskip("torch")
    from nvdsl.bench.attention import attention_case

    case = attention_case(shape, False, kv_heads=kv_heads, decode=True, spread=2)
    q, k, v, _ = arguments = case.arguments()
    rows = q.double().view(shape[0], kv_heads, -1, shape[3])
    exact = torch.softmax(rows @ k.double().mT / shape[3] ** 0.5, -1) @ v.double()
    theirs, ours = (call(*arguments).clone() for call in case.contenders.values())
    errors = [(x - exact.view(q.shape)).norm() for x in (ours, theirs)]
    assert errors[0] <= 1.5 * errors[1]
    for _ in range(50):
        assert torch.equal(attention(q, k, v), ours)
