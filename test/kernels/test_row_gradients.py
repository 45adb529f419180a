"""Cross-entropy, the backward functions of the row kernels, and the gradient of grouped weights."""

import numpy as np
import pytest
from ml_dtypes import bfloat16 as bf16
from ml_dtypes import finfo

import nvdsl as nv
from nvdsl import kernels
from nvdsl.kernels.rowwise import backward, gradients

from .views import GUARD, VIEWS, view_of

slow = pytest.mark.slow


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(found, expected):
    """Within one rounding of the element, and f32's error on the largest."""
    assert found.shape == np.shape(expected)
    tolerance = 0.51 * float(finfo(found.dtype).eps)
    floor = 3e-6 * np.nanmax(np.abs(expected), initial=0) + float(
        finfo(found.dtype).smallest_subnormal
    )
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=tolerance, atol=floor)


def norm_gradients(grad, x, weight, eps, centred):
    grad, x = grad.astype(np.float64), x.astype(np.float64)
    scaled = grad if weight is None else grad * weight.astype(np.float64)
    if centred:
        x, scaled = (each - each.mean(-1, keepdims=True) for each in (x, scaled))
    scale = 1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
    y, rows = x * scale, tuple(range(x.ndim - 1))
    of_x = scale * (scaled - y * (scaled * y).mean(-1, keepdims=True))
    return of_x, (grad * y).sum(rows), grad.sum(rows)


def check_gradients(name, shape, dtype, kind="plain"):
    grad, x = (view_of(normal(shape, dtype, seed), kind)[0] for seed in (0, 1))
    weight = view_of(normal(shape[-1], dtype, 2), kind)[0]
    if name == "softmax":
        g, y = grad.astype(np.float64), x.astype(np.float64)
        found, expected = (
            [kernels.softmax_backward(grad, x)],
            [y * (g - (g * y).sum(-1)[..., None])],
        )
    elif name == "rms_norm":
        found = kernels.rms_norm_backward(grad, x, weight, 0.01)
        expected = norm_gradients(grad, x, weight, 0.01, centred=False)[:2]
    else:
        x = x.astype(np.float32) + 3
        found = kernels.layer_norm_backward(grad, x, weight, weight.astype(np.float32), 0.01)
        expected = norm_gradients(grad, x, weight, 0.01, centred=True)
        assert [each.dtype for each in found] == [dtype, dtype, np.float32]
    for result, reference in zip(found, expected, strict=True):
        assert_close(result, reference)


NAMES = ("softmax", "rms_norm", "layer_norm")


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("softmax", (2, 3, 40), np.float16),
        ("rms_norm", (37, 136), bf16),
        ("rms_norm", (3, 8200), bf16),
        ("layer_norm", (5, 1030), np.float16),
        ("rms_norm", (7,), np.float32),
        *(
            pytest.param(name, shape, dtype, marks=slow)
            for name in NAMES
            for shape, dtype in [((300, 5), bf16), ((3, 4096), np.float32), ((2, 8195), np.float16)]
        ),
    ],
)
def test_gradients(device, name, shape, dtype):
    check_gradients(name, shape, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(3000, 2048), (50_000, 128), (300, 12_288)])
def test_gradients_of_many_rows(name, shape):
    check_gradients(name, shape, bf16)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k == "offset" else slow) for k in VIEWS]
)
def test_gradients_of_views(device, kind):
    check_gradients("rms_norm", (3, 24), bf16, kind)


@pytest.mark.parametrize("width", [520, pytest.param(8200, marks=slow)])
def test_a_block_takes_several_rows(device, monkeypatch, cache_dir, width):
    monkeypatch.setattr(nv, "multiprocessors", lambda *_: 1)
    backward._gradients_of_rank.cache_clear()
    rows = 2 * gradients.choose_walk(width, 8, 4).blocks_per_sm * 3 + 1
    check_gradients("rms_norm", (rows, width), bf16)
    backward._gradients_of_rank.cache_clear()


@pytest.mark.parametrize(
    ("shape", "kind"), [((5, 136), "plain"), pytest.param((2, 8200), "offset", marks=slow)]
)
def test_a_residual_gradient_is_added_before_the_rounding(device, shape, kind):
    grad, x, weight = normal(shape, bf16), normal(shape, bf16, 1), normal(shape[-1], bf16, 2)
    residual = view_of(normal(shape, bf16, 3), kind)[0]
    of_x, of_weight, _ = norm_gradients(grad, x, weight, 0.01, centred=False)
    found = kernels.rms_norm_backward(grad, x, weight, 0.01, add=residual)
    assert_close(found[0], of_x + residual.astype(np.float64))
    assert_close(found[1], of_weight)


def test_rms_norm_without_a_weight(device):
    grad, x = normal((3, 24), bf16), normal((3, 24), bf16, 1)
    wide = x.astype(np.float64)
    assert_close(kernels.rms_norm(x, None), wide / np.sqrt((wide**2).mean(-1)[:, None] + 1e-6))
    of_x, of_weight = kernels.rms_norm_backward(grad, x, None)
    assert of_weight is None
    assert_close(of_x, norm_gradients(grad, x, None, 1e-6, centred=False)[0])


def test_no_rows_give_the_weights_a_gradient_of_zero(device):
    x, weight = np.zeros((0, 8), bf16), np.ones(8, bf16)
    of_x, of_weight, of_bias = kernels.layer_norm_backward(x, x, weight, weight)
    assert of_x.shape == (0, 8) and not of_weight.any() and not of_bias.any()


def losses_and_gradients(logits, targets, grad, ignored=-100):
    x = logits.astype(np.float64)
    x = x - x.max(-1, keepdims=True)
    logs = x - np.log(np.exp(x).sum(-1, keepdims=True))
    is_target, counts = np.arange(x.shape[-1]) == targets[..., None], targets != ignored
    of_logits = (np.exp(logs) - is_target) * (grad * counts)[..., None]
    return -np.where(is_target, logs, 0).sum(-1) * counts, of_logits


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((2, 35, 10), np.float32, "plain"),
        ((3, 16_411), bf16, "plain"),
        ((9,), np.float16, "plain"),
        *(pytest.param((5, 264), bf16, kind, marks=slow) for kind in VIEWS),
        pytest.param((3, 40_000), np.float16, "plain", marks=slow),
    ],
)
def test_cross_entropy(device, shape, dtype, kind):
    logits = view_of(normal(shape, dtype) * dtype(3), kind)[0]
    targets = np.asarray(np.random.default_rng(0).integers(0, shape[-1], shape[:-1]))
    targets.flat[:3] = [shape[-1] - 1, -100, 0][: targets.size]
    grad = np.asarray(normal(shape[:-1], np.float32, 1))
    expected, of_logits = losses_and_gradients(logits, targets, grad)
    loss, stats = kernels.cross_entropy(logits, targets, return_stats=True)
    assert loss.dtype == np.float32
    assert_close(loss, expected)
    assert_close(
        kernels.cross_entropy_backward(grad, logits, targets, stats, out=logits), of_logits
    )


def test_cross_entropy_of_unusual_rows(device):
    logits = normal((7, 10), np.float32)
    logits[0] += 1e6
    logits[1, :8] = logits[2] = -np.inf
    logits[3, 0] = logits[4, 0] = np.nan
    targets, grad = np.array([1, 9, 0, 5, 7, 10, 2**32 + 1]), np.ones(7, np.float32)
    loss, stats = kernels.cross_entropy(logits, targets, 7, return_stats=True)
    of_logits = kernels.cross_entropy_backward(grad, logits, targets, stats, 7)
    for found, expected in zip(
        (loss, of_logits), losses_and_gradients(logits[:2], targets[:2], 1), strict=True
    ):
        assert_close(found[:2], expected)
        assert np.isnan(found[[2, 3, 5, 6]]).all()
        assert not found[4].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, t: kernels.cross_entropy(x, t[:1]), r"targets has the shape \(1,\)"),
        (lambda x, t: kernels.cross_entropy(x, x[:, 0]), "targets has the dtype f32"),
        (lambda x, t: kernels.cross_entropy(x[:, :0], t), "at least one class"),
        (lambda x, t: kernels.cross_entropy(x, t, None), "ignore_index is None"),
        (lambda x, t: kernels.cross_entropy_backward(x[:, 0], x, t, x), "stats has the shape"),
        (lambda x, t: kernels.softmax_backward(x, x[:1]), "y has the shape"),
        (lambda x, t: kernels.rms_norm_backward(x, x, x[:, 0]), "weight has the shape"),
        (lambda x, t: kernels.rms_norm_backward(x, x, None, add=x[0]), "add has the shape"),
        (lambda x, t: kernels.layer_norm_backward(x, x, x[0], None), "bias is a NoneType"),
        (lambda x, t: kernels.grouped_gemm_weight_gradient(x, x, t), "a has the dtype f32"),
    ],
)
def test_refusals_name_the_argument(call, message):
    with pytest.raises(nv.ArgumentError, match=message):
        call(np.ones((2, 4), np.float32), np.zeros(2, np.int64))


@pytest.mark.parametrize(
    ("k", "n", "kind"),
    [
        (136, 72, "plain"),
        (24, 40, "transposed"),
        *(pytest.param(13, 267, k, marks=slow) for k in VIEWS),
    ],
)
def test_gradient_of_grouped_weights(device, k, n, kind):
    rng, offsets, ends = np.random.default_rng(0), [3, -1, 131, 200], [3, 3, 131, 200]
    a, grad = (rng.integers(-2, 3, (210, width)).astype(bf16) for width in (k, n))
    a[200:] = grad[200:] = grad[0, 0] = np.nan
    if kind == "transposed":
        frame = np.full((4, n, k), GUARD, bf16)
        out = frame.transpose(0, 2, 1)
    else:
        (a, _), (grad, _), (out, frame) = (
            view_of(x, kind) for x in (a, grad, np.ones((4, k, n), bf16))
        )
    kernels.grouped_gemm_weight_gradient(a, grad, np.array(offsets), out)
    for found, rows in zip(out, map(slice, [0, *ends], ends), strict=True):
        assert_close(found, a[rows].astype(np.float64).T @ grad[rows].astype(np.float64))
    out[...] = GUARD
    assert (frame == GUARD).all()
