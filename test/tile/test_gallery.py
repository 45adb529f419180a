"""The gallery's kernels, against float64 on small ragged shapes, and compiled for real ones."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

from nvdsl.kernels.gallery.attention import attention
from nvdsl.kernels.gallery.attention_backward import attention_backward
from nvdsl.kernels.gallery.block_scaled import block_scaled_gemm
from nvdsl.kernels.gallery.decode import decode
from nvdsl.kernels.gallery.experts import mixture_of_experts
from nvdsl.kernels.gallery.gemm import gemm
from nvdsl.kernels.gallery.latent_attention import latent_attention
from nvdsl.kernels.gallery.linear_attention import linear_attention
from nvdsl.kernels.gallery.rows import layer_norm_backward, softmax

pytestmark = pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")


def normal(*shape, dtype=np.float16, scale=1):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def poisoned(*shape, dtype=np.float16):
    return np.full(shape, np.nan, dtype)


def assert_close(found, expected, tolerance=2e-3):
    assert np.linalg.norm(found.astype(np.float64) - expected) < tolerance * np.linalg.norm(
        expected
    )


def exact_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def exact_attention(q, k, v):
    q, k, v = wide(q, k, v)
    return exact_softmax(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])) @ v


def test_gemm(device):
    a, b, c = normal(130, 72), normal(72, 40), poisoned(130, 40)
    gemm(a, b, c)
    assert_close(c, np.matmul(*wide(a, b)))


@pytest.mark.parametrize("keys", [20, 100])
def test_attention(device, keys):
    q, (k, v) = normal(1, 70, 2, 32).swapaxes(1, 2), normal(2, 1, 2, keys, 32)
    out = np.full_like(q, np.nan)
    attention(q, k, v, out, step=32)
    assert_close(out, exact_attention(q, k, v))


def test_attention_rescales_only_some_warps_sums(device):
    q, k, v = normal(3, 1, 1, 128, 32)
    k[0, 0, [40, 70, 127]] = 4 * q[0, 0, [3, 77, 100]]
    out = np.zeros_like(q)
    attention(q, k, v, out, step=32)
    assert_close(out, exact_attention(q, k, v))
    assert "(unless by 1)" in attention.compile(q, k, v, out, step=32).tree()


def test_attention_backward(device):
    inputs = normal(4, 1, 168, 64)
    q, k, v, d_out = wide(*inputs)
    scores = np.where(np.tri(168), q @ k.swapaxes(1, 2) / 8, -np.inf)
    weights, lse = exact_softmax(scores), np.log(np.exp(scores).sum(-1))
    out, grads = weights @ v, poisoned(3, 1, 168, 64)
    d_scores = weights * (d_out @ v.swapaxes(1, 2) - (out * d_out).sum(-1, keepdims=True)) / 8
    attention_backward(*inputs[:3], out.astype("e"), lse.astype("f"), inputs[3], grads)
    expected = d_scores @ k, d_scores.swapaxes(1, 2) @ q, weights.swapaxes(1, 2) @ d_out
    for pair in zip(grads, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("page", [8, 16])
def test_decode_never_sees_past_a_length(device, page):
    lengths, count = np.int32([100, 1]), 112 // page
    q, caches, out = normal(2, 1, 4, 64), normal(2, 2 * count, page, 1, 64), poisoned(2, 1, 4, 64)
    pages = np.random.default_rng(0).permutation(2 * count).astype(np.int32).reshape(2, count)
    expected = []
    for query, own, length in zip(q, pages, lengths, strict=True):
        k, v = rows = caches[:, own].reshape(2, -1, 64)
        expected.append(exact_attention(query, k[:length], v[:length]))
        rows[:, length:] = np.nan
        caches[:, own] = rows.reshape(2, count, page, 1, 64)
    decode(q, *caches, pages, lengths, out)
    assert_close(out, np.stack(expected))


def test_latent_attention(device):
    q, cache, out = normal(1, 20, 576), normal(1, 128, 576), poisoned(1, 20, 512)
    cache[0, 70:] = np.nan
    latent_attention(q, cache, np.int32([70]), out)
    assert_close(out, exact_attention(q, cache[:, :70], cache[:, :70, :512]))


def test_block_scaled_gemm(device):
    a, b = normal(136, 256, dtype=float8_e4m3fn), normal(384, 256, dtype=float8_e4m3fn)
    scale_a, scale_b, c = normal(2, 136, dtype="f"), normal(3, 2, dtype="f"), poisoned(136, 384)
    block_scaled_gemm(a, b, scale_a, scale_b, c)
    a, b = wide(a, b)
    assert_close(c, (a * scale_a.T.repeat(128, 1)) @ (b * np.kron(scale_b, np.ones((128, 128)))).T)


def test_mixture_of_experts(device):
    x, logits, out = normal(20, 64), normal(20, 3, dtype="f"), poisoned(20, 64)
    w_in, w_out = normal(3, 128, 64, scale=0.125), normal(3, 64, 64, scale=0.125)
    mixture_of_experts(x, logits, w_in, w_out, out, top=2)
    chosen = np.argsort(-logits)[:, :2]
    gate, value = np.split(np.einsum("td,tknd->tkn", *wide(x, w_in[chosen])), 2, -1)
    parts = np.einsum("tkn,tkdn->tkd", gate * value / (1 + np.exp(-gate)), *wide(w_out[chosen]))
    shares = exact_softmax(np.take_along_axis(logits, chosen, 1))
    assert_close(out, np.einsum("tk,tkd->td", shares, parts))


@pytest.mark.parametrize("width", [4096, 1001])
def test_softmax(device, width):
    x, out = normal(3, width), poisoned(3, width)
    softmax(x, out)
    assert_close(out, exact_softmax(*wide(x)))


def test_layer_norm_backward(device):
    (x, dy), weight = normal(2, 5, 2048), normal(2048)
    d_affine, dx = poisoned(2, 2048, dtype="f"), poisoned(5, 2048)
    exact, grad = wide(x, dy)
    mean, rstd = exact.mean(1), 1 / exact.std(1)
    layer_norm_backward(x, weight, mean.astype("f"), rstd.astype("f"), dy, d_affine, dx)
    normalised, scaled = (exact - mean[:, None]) * rstd[:, None], grad * weight
    along = normalised * (scaled * normalised).mean(1, keepdims=True)
    assert_close(dx, (scaled - scaled.mean(1, keepdims=True) - along) * rstd[:, None])
    assert_close(d_affine, np.stack([(grad * normalised).sum(0), grad.sum(0)]))


def test_linear_attention(device):
    inputs, out = normal(3, 1, 152, 64), poisoned(1, 152, 64)
    log_decay = -abs(normal(1, 152, dtype="f", scale=0.05))
    linear_attention(*inputs, log_decay, out)
    (q, k, v), total = wide(*inputs[:, 0]), log_decay[0].cumsum(dtype=np.float64)
    assert_close(out[0], np.tril(q @ k.T * np.exp(total[:, None] - total)) @ v)


def empty(*shape, dtype=bfloat16):
    return np.empty(shape, dtype)


REAL_SHAPES = {
    "gemm": lambda: gemm.compile(empty(4096, 4096), empty(4096, 4096).T, empty(4096, 4096)),
    "attention": lambda: attention.compile(*empty(4, 4, 16, 8192, 128)),
    "attention_backward": lambda: attention_backward.compile(
        *empty(4, 32, 8192, 128),
        empty(32, 8192, dtype="f"),
        empty(32, 8192, 128),
        empty(3, 32, 8192, 128),
    ),
    "decode": lambda: decode.compile(
        empty(32, 8, 4, 128),
        *empty(2, 8192, 16, 8, 128),
        empty(32, 256, dtype="i"),
        empty(32, dtype="i"),
        empty(32, 8, 4, 128),
    ),
    "latent_attention": lambda: latent_attention.compile(
        empty(64, 128, 576), empty(64, 4096, 576), empty(64, dtype="i"), empty(64, 128, 512)
    ),
    "block_scaled_gemm": lambda: block_scaled_gemm.compile(
        *empty(2, 4096, 7168, dtype=float8_e4m3fn),
        empty(56, 4096, dtype="f"),
        empty(32, 56, dtype="f"),
        empty(4096, 4096),
    ),
    "mixture_of_experts": lambda: mixture_of_experts.compile(
        empty(8192, 4096),
        empty(8192, 32, dtype="f"),
        empty(32, 3072, 4096),
        empty(32, 4096, 1536),
        empty(8192, 4096),
        top=4,
    ),
    "softmax": lambda: softmax.compile(*empty(2, 16384, 4096)),
    "layer_norm_backward": lambda: layer_norm_backward.compile(
        empty(16384, 4096),
        empty(4096),
        *empty(2, 16384, dtype="f"),
        empty(16384, 4096),
        empty(2, 4096, dtype="f"),
        empty(16384, 4096),
    ),
    "linear_attention": lambda: linear_attention.compile(
        *empty(3, 128, 4096, 64), empty(128, 4096, dtype="f"), empty(128, 4096, 64)
    ),
}


@pytest.mark.parametrize("name", REAL_SHAPES)
def test_real_shapes_neither_spill_nor_serialise(name):
    compiled = REAL_SHAPES[name]()
    assert compiled.spill_bytes == 0
    assert "C75" not in compiled.log
