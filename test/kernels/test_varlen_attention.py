"""`varlen_attention`, against float64."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl.kernels import varlen_attention

from .attention_reference import GUARD, compare, examples, reference, shrink_the_card

HEADS, KV_HEADS, SPARE = 2, 1, 3


def problem(lengths, d=40, index=np.int32):
    """Rows of NaN come before the first sequence and after the last."""
    rng, starts = np.random.default_rng(0), SPARE + np.cumsum([(0, 0), *lengths], 0).T
    q = rng.standard_normal((starts[0, -1] + SPARE, HEADS, d)).astype(bfloat16)
    fused = rng.standard_normal((starts[1, -1] + SPARE, 2, KV_HEADS, d)).astype(bfloat16)
    for array in (q, fused):
        array[:SPARE] = array[-SPARE:] = np.nan
    return q, fused[:, 0], fused[:, 1], *np.ascontiguousarray(starts, index)


def check(q, k, v, of_q, of_k, **options):
    out, lse = np.full_like(q, GUARD), np.full((HEADS, len(q)), GUARD, np.float32)
    assert varlen_attention(q, k, v, of_q, of_k, out=out, lse=lse, **options) is out
    for i in range(len(of_q) - 1):
        rows, keys = slice(*of_q[i : i + 2]), slice(*of_k[i : i + 2])
        result, *inputs = (x.swapaxes(0, 1) for x in (out[rows], q[rows], k[keys], v[keys]))
        shift = inputs[1].shape[1] - inputs[0].shape[1]
        compare(result, lse[:, rows], reference(*inputs, shift=shift, **options))
    for rows in (slice(of_q[0]), slice(of_q[-1], None)):
        assert (out[rows] == 0).all() and (lse[:, rows] == -np.inf).all()
    return out


LENGTHS = st.integers(0, 150)


@examples(3)
@given(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=3), st.integers(0, 200))
@example([(130, 260), (0, 9), (5, 0), (70, 20)], 150)
def test_any_lengths(device, monkeypatch, lengths, left):
    shrink_the_card(monkeypatch, 3)
    check(*problem(lengths), causal=True, window=(left, None))


@pytest.mark.parametrize("d", [128, pytest.param(200, marks=pytest.mark.slow)])
def test_a_nan_stays_in_its_sequence(device, d):
    q, k, v, of_q, of_k = problem([(50, 140), (30, 30)], d, np.int64)
    clean = check(q, k, v, of_q, of_k)[: of_q[1]]
    q[of_q[1] :] = k[of_k[1] :] = v[of_k[1] :] = np.nan
    spoilt = varlen_attention(q, k, v, of_q, of_k, lse=np.empty((HEADS, len(q)), np.float32))
    np.testing.assert_array_equal(spoilt[: of_q[1]], clean)


def test_wild_starts_stay_inside_the_arrays(device):
    q, k, v = (np.nan_to_num(x.astype("f4")).astype(bfloat16) for x in problem([(60, 60)], 128)[:3])
    options = {"lse": np.empty((HEADS, len(q)), np.float32)}
    wild = np.array([[-5, 40, 10, 2**40, -(2**63)], [-(2**33), 20, 50, 2**63 - 1, 7]])
    tame = np.array([[0, 40, 40, 66, 66], [0, 20, 50, 66, 66]])
    results = [varlen_attention(q, k, v, *starts, **options) for starts in (wild, tame)]
    np.testing.assert_array_equal(*results)


def test_no_keys_and_no_sequences(device):
    q, k, v, of_q, of_k = problem([(5, 0)])
    assert (varlen_attention(q, k[:0], v[:0], of_q, of_k) == 0).all()
    assert (varlen_attention(q, k, v, of_q[:1], of_k[:1]) == 0).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": np.zeros((1, 9, 2, 40), bfloat16)}, "q has the shape"),
        ({"v": np.zeros((3, 1, 40), bfloat16)}, "v has the shape"),
        ({"cu_seqlens_q": np.zeros(2, "f4")}, "cu_seqlens_q has the dtype f32"),
        ({"cu_seqlens_q": np.zeros(0, "i4")}, "cu_seqlens_q .* one element more"),
        ({"cu_seqlens_k": np.zeros(3, "i4")}, "cu_seqlens_k has the shape"),
        ({"cu_seqlens_k": [0, 3]}, "cu_seqlens_k "),
        ({"lse": np.zeros((9, 2), "f4")}, r"lse .* must be \(2, 9\)"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    names = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")
    with pytest.raises(nv.ArgumentError, match=message):
        varlen_attention(**dict(zip(names, problem([(3, 3)]), strict=True)) | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("d", [64, 96, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_many_sequences(d, causal):
    lengths = np.random.default_rng(d).integers(0, 700, (80, 2))
    inputs = problem([*lengths, (2500, 2500)], d)
    first = check(*inputs, causal=causal)
    for _ in range(5):
        np.testing.assert_array_equal(varlen_attention(*inputs, causal), first)
