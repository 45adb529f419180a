"""The gradients of attention against float64, dense and packed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, finfo

import nvdsl as nv
from nvdsl import kernels

from .attention_reference import examples, reference, shrink_the_card


def expected(grad, q, k, v, grad_lse=None, **options):
    """Of [batch, heads, length, d]: the result, its log-sum-exp, and each gradient with a bound."""
    batch, heads = grad.shape[:2]

    def spread(x):
        x = x.astype(np.float64).repeat(heads // x.shape[1], 1)
        return np.broadcast_to(x, (batch, *x.shape[1:]))

    def gathered(whole, like):
        whole = whole.reshape(batch, like.shape[1], heads // like.shape[1], *like.shape[2:]).sum(2)
        return whole.sum(0, keepdims=True) if len(like) == 1 else whole

    g, a, b, c = map(spread, (grad, q, k, v))
    weights, _, lse = reference(a, b, np.eye(k.shape[2])[None, None], **options)
    out, scale = weights @ c, options.get("scale")
    slopes = weights * (scale := q.shape[3] ** -0.5 if scale is None else scale)
    if (cap := options.get("softcap")) is not None:
        slopes = slopes * (1 - np.tanh(a @ b.mT * scale / cap) ** 2)
    delta = (g * out).sum(-1, keepdims=True) - (0 if grad_lse is None else grad_lse[..., None])
    d_scores = slopes * (g @ c.mT - delta)
    # The scores' gradients are rounded, and so is the result from which delta comes.
    rounded = abs(d_scores) + abs(slopes) * np.linalg.norm(g * out, axis=-1, keepdims=True) * 2
    rounded += abs(weights * scale) * 1e-2
    products = (d_scores, rounded, b), (d_scores.mT, rounded.mT, a), (weights.mT, weights.mT, g)
    pairs = [
        (gathered(exact @ x, like), gathered(bound @ abs(x), like))
        for (exact, bound, x), like in zip(products, (q, k, v), strict=True)
    ]
    return out.astype(q.dtype), lse.astype(np.float32), pairs


def compare(results, pairs):
    for result, (exact, magnitude) in zip(results, pairs, strict=True):
        assert result.shape == exact.shape
        error, eps = abs(result.astype(np.float64) - exact), float(finfo(result.dtype).eps)
        assert (error <= eps * magnitude + 2e-6).all()


def normal(rng, dtype, *shapes):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def poisoned(*arrays):
    return tuple(np.full(x.shape, np.nan, x.dtype) for x in arrays)


def check(grad, q, k, v, **options):
    out, lse, pairs = expected(grad, q, k, v, **options)
    results = kernels.attention_backward(
        grad, q, k, v, out, lse, grads=poisoned(q, k, v), **options
    )
    compare(results, pairs)
    return results, pairs


def inputs(queries, keys, d, heads=(1, 1, 1), batches=(1, 1, 1), dv=None, dtype=bfloat16):
    lengths, widths = (queries, keys, keys), (d, d, dv or d)
    shapes = zip(batches, heads, lengths, widths, strict=True)
    first = (max(batches), heads[0], queries, dv or d)
    return normal(np.random.default_rng(queries + keys), dtype, first, *shapes)


def check_packed(grad, q, k, v, starts, clean=None, **options):
    """`clean` are the starts as they count."""
    out, lse = poisoned(grad, np.empty(q.shape[1::-1], np.float32))
    pairs = [(np.zeros(x.shape), np.zeros(x.shape)) for x in (q, k, v)]
    of_q, of_k = clean or starts
    for i in range(len(of_q) - 1):
        rows, keys = slice(*of_q[i : i + 2]), slice(*of_k[i : i + 2])
        parts = [x.swapaxes(0, 1)[None] for x in (grad[rows], q[rows], k[keys], v[keys])]
        shift = parts[2].shape[2] - parts[1].shape[2]
        own, logs, found = expected(*parts, shift=shift, **options)
        out[rows], lse[:, rows] = own[0].swapaxes(0, 1), logs[0]
        for pair, new, place in zip(pairs, found, (rows, keys, keys), strict=True):
            for whole, part in zip(pair, new, strict=True):
                whole[place] = part[0].swapaxes(0, 1)
    arrays = grad, q, k, v, out, lse, *starts
    compare(kernels.varlen_attention_backward(*arrays, grads=poisoned(q, k, v), **options), pairs)


def test_errors_are_those_of_rounding(device, monkeypatch):
    shrink_the_card(monkeypatch, 2)
    results, pairs = check(*inputs(210, 270, 128, heads=(2, 1, 1)), causal=True)
    for result, (exact, _) in zip(results, pairs, strict=True):
        assert np.linalg.norm(result.astype(np.float64) - exact) < 3e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("queries", "heads", "causal"),
    [(450, 1, False), *(pytest.param(n, 2, True, marks=pytest.mark.slow) for n in (250, 700))],
)
def test_few_heads_start_their_jobs_apart(device, monkeypatch, queries, heads, causal):
    shrink_the_card(monkeypatch, 4)
    check(*inputs(queries, 400, 8, heads=(heads, 1, 1)), causal=causal)


def test_wide_heads_under_a_window_and_a_soft_cap(device):
    check(*inputs(110, 150, 192, dv=136, dtype=np.float16), window=(20, 9), softcap=2.0, scale=-0.2)


@pytest.mark.parametrize("kind", [bool, pytest.param(np.float32, marks=pytest.mark.slow)])
def test_masks_with_broadcast_inputs(device, kind):
    rng = np.random.default_rng(0)
    mask = rng.random((2, 1, 70, 131)) < 0.7
    mask[0, 0, 5] = False
    if kind is not bool:
        mask = np.where(mask, rng.standard_normal(mask.shape), -np.inf).astype(kind)
    arrays = inputs(70, 131, 24, heads=(2, 1, 2), batches=(1, 2, 1))
    check(*arrays, mask=mask, grad_lse=rng.standard_normal((2, 2, 70)).astype(np.float32))


def test_a_row_that_the_lowest_float_hides_has_equal_weights(device):
    mask = np.zeros((9, 12), np.float32)
    mask[:, :3] = mask[4] = mask[7] = np.finfo(np.float32).min
    grad, q, k, v = inputs(9, 12, 16)
    grad[0, 0, 7] = 0
    check(grad, q, k, v, mask=mask, causal=True)


def test_packed_sequences_among_nans(device, monkeypatch):
    shrink_the_card(monkeypatch, 3)
    of_q, of_k = np.array([3, 140, 140, 150, 151, 160]), np.array([2, 162, 170, 170, 310, 314])
    shapes = (165, 2, 40), (165, 2, 40), (320, 1, 40), (320, 1, 40)
    arrays = normal(np.random.default_rng(0), bfloat16, *shapes)
    for array, starts in zip(arrays, (of_q, of_q, of_k, of_k), strict=True):
        array[: starts[0]] = array[starts[-1] :] = np.nan
    check_packed(*arrays, (of_q, of_k), causal=True)
    wild = np.array([-5, 9, 2, 20, 2**40, 0]), np.array([-(2**40), 30, 0, 40, 50, 999])
    clean = [0, 9, 9, 20, 165, 165], [0, 30, 30, 40, 50, 320]
    check_packed(*normal(np.random.default_rng(1), bfloat16, *shapes), wild, clean, causal=True)


@examples(4)
@given(st.integers(0, 200), st.integers(0, 280), st.integers(0, 150), st.integers(0, 150))
def test_any_lengths_and_window(device, queries, keys, left, right):
    check(*inputs(queries, keys, 8), window=(left, right))


SIDES = st.none() | st.integers(0, 200)
OPTIONS = st.fixed_dictionaries(
    {
        "causal": st.booleans(),
        "scale": st.sampled_from([None, None, 0.05, -0.1, 0]),
        "window": st.none() | st.tuples(SIDES, SIDES),
        "softcap": st.sampled_from([None, 3.0]),
    }
)
SIZES = st.integers(1, 32).map(lambda eights: 8 * eights)
HEADS = st.sampled_from([(1, 1, 1), (2, 2, 2), (2, 1, 1), (3, 1, 1), (4, 2, 1)])
DTYPES = st.sampled_from([bfloat16, np.float16])


@pytest.mark.slow
@examples(12)
@given(st.data(), st.integers(1, 200), st.integers(1, 300), SIZES, HEADS, DTYPES, OPTIONS)
def test_any_dense_problem(device, data, queries, keys, d, heads, dtype, options):
    batches = data.draw(st.sampled_from([(1, 1, 1), (2, 2, 2), (2, 1, 1), (1, 2, 2)]))
    shape = data.draw(st.sampled_from([None, (queries, keys), (keys,), (heads[0], queries, 1)]))
    if shape is not None:
        bias = np.random.default_rng(0).standard_normal(shape)
        options["mask"] = data.draw(st.sampled_from([bias > -1, bias.astype(dtype)]))
    check(*inputs(queries, keys, d, heads, batches, data.draw(st.none() | SIZES), dtype), **options)


@pytest.mark.slow
@examples(5)
@given(st.lists(st.tuples(*[st.integers(0, 160)] * 2), max_size=4), SIZES, HEADS, DTYPES, OPTIONS)
def test_any_packed_problem(device, lengths, d, heads, dtype, options):
    of_q, of_k = np.cumsum([(0, 0), *lengths], axis=0, dtype=np.int32).T
    totals = of_q[-1], of_q[-1], of_k[-1], of_k[-1]
    shapes = [(n, h, d) for n, h in zip(totals, (heads[0], *heads), strict=True)]
    check_packed(*normal(np.random.default_rng(0), dtype, *shapes), (of_q, of_k), **options)


@pytest.mark.slow
def test_awkward_views_and_a_gradient_in_place(device):
    grad, q, k, v = inputs(20, 30, 8)
    grad = np.broadcast_to(grad[:, :, :1, :1], grad.shape)
    out, lse, pairs = expected(grad, q, k, v)
    grads = q, np.empty((1, 1, 8, 30), k.dtype).mT, np.empty_like(v)
    compare(kernels.attention_backward(grad, q, k, v, out, lse, grads=grads), pairs)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("d", [64, 128, 256])
def test_long_sequences_give_the_same_bits(d, causal):
    grad, q, k, v = inputs(2100, 2200, d, heads=(4, 2, 2))
    out, lse, pairs = expected(grad, q, k, v, causal=causal)
    runs = [kernels.attention_backward(grad, q, k, v, out, lse, causal) for _ in range(4)]
    compare(runs[0], pairs)
    assert len({b"".join(x.tobytes() for x in run) for run in runs}) == 1


def test_refusals():
    grad, q, k, v = inputs(4, 6, 8)
    good = {"grad": grad, "q": q, "k": k, "v": v, "out": grad, "lse": np.zeros((1, 1, 4), "f4")}
    shared = np.empty_like(k)
    for change, message in [
        ({"grad": k}, "grad has the shape"),
        ({"out": grad.astype(np.float32)}, "out has the dtype"),
        ({"lse": np.zeros((1, 4), "f4")}, "lse has the shape"),
        ({"grad_lse": np.zeros((1, 1, 4))}, "grad_lse has the dtype"),
        ({"grads": (q, k)}, "three arrays"),
        ({"grads": (k, k, v)}, r"grads\[0\] has the shape"),
        ({"grads": (np.empty_like(q), shared, shared)}, "overlap"),
        ({"window": (-1, 0)}, "window is"),
        ({"k": None}, "k "),
    ]:
        with pytest.raises(nv.ArgumentError, match=message):
            kernels.attention_backward(**{**good, **change})


@pytest.mark.gpu
@pytest.mark.parametrize(("d", "causal"), [(64, True), (128, False), (128, True)])
def test_gradients_are_as_exact_as_those_of_cudnn(d, causal):
    torch = pytest.importorskip("torch")
    from nvdsl.bench.peers import cudnn_attention

    def plain(q, k, v, causal):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=causal, enable_gqa=True)

    def gradients(attend, dtype):
        leaves = [x.to("cuda", dtype).requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(attend(*leaves, causal), leaves, grad.to("cuda", dtype))

    grad, q, k, v = (torch.randn(2, heads, 1000, d).bfloat16() for heads in (4, 4, 2, 2))
    ours, theirs = (gradients(f, torch.bfloat16) for f in (kernels.attention, cudnn_attention))
    for own, other, exact in zip(ours, theirs, gradients(plain, torch.float64), strict=True):
        assert (own - exact).norm() <= 1.5 * (other - exact).norm()
