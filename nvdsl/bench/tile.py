"""The gallery's kernels, which have no barrier or layout in their source, against their peers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from nvdsl import kernels
from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case
from nvdsl.kernels.gallery.attention import attention
from nvdsl.kernels.gallery.attention_backward import attention_backward
from nvdsl.kernels.gallery.block_scaled import block_scaled_gemm
from nvdsl.kernels.gallery.decode import decode
from nvdsl.kernels.gallery.experts import mixture_of_experts
from nvdsl.kernels.gallery.gemm import gemm
from nvdsl.kernels.gallery.latent_attention import latent_attention
from nvdsl.kernels.gallery.linear_attention import linear_attention
from nvdsl.kernels.gallery.rows import layer_norm_backward, softmax

_TOLERANCE = 1e-2
_CHECKED_TOKENS = 16
_Case = partial(Case, tolerance=_TOLERANCE, group="tile layer")


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _whole(*shape: int, fill: int) -> Tensor:
    return torch.full(shape, fill, device="cuda", dtype=torch.int32)


def _ours(kernel: Callable[..., None], count: int | None = None) -> Callable[..., Tensor]:
    """It gets the last `count` arguments. Those before them are for peers."""

    def contender(*arguments: Tensor) -> Tensor:
        kernel(*arguments[-(count or len(arguments)) :])
        return arguments[-1]

    return contender


def _exact_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.double() for x in (q, k, v))
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def _cudnn(q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def gemm_case(size: int, target: float | None = None) -> Case:
    return _Case(
        f"tile GEMM {size}x{size}x{size}",
        2 * size**3,
        "TFLOP/s",
        lambda: (_random(size, size), _random(size, size).T, _random(size, size)),
        {"cuBLAS": lambda a, b, c: torch.mm(a, b, out=c), OURS: _ours(gemm)},
        lambda a, b, c: a.double() @ b.double(),
        target=target,
    )


def attention_case(batch: int, heads: int, length: int, d: int) -> Case:
    def library(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        kernels.attention(q, k, v, out=out)
        return out

    def reference(q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
        return _exact_attention(q[:1, :1], k[:1, :1], v[:1, :1])

    return _Case(
        f"tile attention {batch}x{heads}x{length}x{d}",
        4 * batch * heads * length**2 * d,
        "TFLOP/s",
        lambda: tuple(_random(batch, heads, length, d) for _ in range(4)),
        {
            "library": library,
            "cuDNN": _cudnn,
            OURS: _ours(attention),
        },
        reference,
        target=0.97,
        optional=peers.flash_attentions(causal=False),
    )


def attention_backward_case(heads: int, length: int, d: int) -> Case:
    """The result that is checked is dQ, which takes every step; the tests check dK and dV too."""
    aten, state = torch.ops.aten, list[object]()

    def arguments() -> tuple[Tensor, ...]:
        q, k, v, d_out = (_random(heads, length, d) for _ in range(4))
        forward = aten._scaled_dot_product_cudnn_attention
        out, lse, *state[:] = forward(q[None], k[None], v[None], None, True, 0.0, True)
        return q, k, v, out[0], lse.reshape(heads, length), d_out, _random(3, heads, length, d)

    def cudnn(*given: Tensor) -> Tensor:
        q, k, v, out, lse, d_out = (x[None] for x in given[:6])
        *lengths, seed, offset, _ = state
        return aten._scaled_dot_product_cudnn_attention_backward(
            d_out, q, k, v, out, lse[..., None], seed, offset, None, *lengths, 0.0, True
        )[0]

    def reference(*given: Tensor) -> Tensor:
        q, k, v, _, _, d_out = (x[0].double() for x in given[:6])
        hidden = torch.ones(length, length, dtype=torch.bool, device="cuda").triu(1)
        weights = (q @ k.T / math.sqrt(d)).masked_fill(hidden, -math.inf).softmax(-1)
        d_weights = d_out @ v.T
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        return (d_scores @ k / math.sqrt(d))[None, None]

    return _Case(
        f"tile attention backward, causal, {heads}x{length}x{d}",
        5 * heads * length**2 * d,
        "TFLOP/s",
        arguments,
        {"cuDNN": cudnn, OURS: _ours(attention_backward)},
        reference,
        target=1.0,
    )


def decode_case(batch: int, length: int, heads: int = 8, group: int = 4, page: int = 16) -> Case:
    d = 128

    def arguments() -> tuple[Tensor, ...]:
        count = batch * length // page
        pages = torch.randperm(count, device="cuda").view(batch, -1)
        caches = [_random(count, page, heads, d) for _ in range(2)]
        unpaged = [x[pages].flatten(1, 2).transpose(1, 2).contiguous() for x in caches]
        q, out = (_random(batch, heads, group, d) for _ in range(2))
        return *unpaged, q, *caches, pages.int(), _whole(batch, fill=length), out

    def cudnn(k: Tensor, v: Tensor, q: Tensor, *_: Tensor) -> Tensor:
        return _cudnn(q.view(batch, -1, 1, d), k, v).view(q.shape)

    return _Case(
        f"tile decode on pages of {page}, {batch}x{length}",
        4 * batch * heads * length * d,
        "TB/s",
        arguments,
        {"cuDNN unpaged": cudnn, OURS: _ours(decode, 6)},
        lambda k, v, q, *_: _exact_attention(q[:2], k[:2], v[:2]),
        target=0.9,
    )


def latent_attention_case(batch: int, heads: int, length: int) -> Case:
    d, width = 576, 512

    def arguments() -> tuple[Tensor, ...]:
        q, cache = _random(batch, heads, d), _random(batch, length, d)
        return q, cache, _whole(batch, fill=length), _random(batch, heads, width)

    def in_torch(q: Tensor, cache: Tensor, *_: Tensor) -> Tensor:
        return (q @ cache.mT / math.sqrt(d)).softmax(-1) @ cache[..., :width]

    return _Case(
        f"tile latent attention {batch}x{heads}x{length}",
        2 * batch * heads * length * (d + width),
        "TFLOP/s",
        arguments,
        {"torch": in_torch, OURS: _ours(latent_attention)},
        lambda q, cache, *_: _exact_attention(q[:2], cache[:2], cache[:2, :, :width]),
    )


def block_scaled_case(m: int, n: int, k: int) -> Case:
    def arguments() -> tuple[Tensor, ...]:
        a, b = (_random(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        shapes = (k // 128, m), (n // 128, k // 128)
        return a, b, *(torch.rand(shape, device="cuda") + 0.5 for shape in shapes), _random(m, n)

    def cublas(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, c: Tensor) -> Tensor:
        return torch._scaled_mm(a, b.T, scale_a.T, scale_b.T, out_dtype=c.dtype)

    def deep_gemm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, c: Tensor) -> Tensor:
        return peers.deep_gemm_fp8(a, b.T, scale_a.T, scale_b.T, c)

    def reference(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, _: Tensor) -> Tensor:
        a = a.double() * scale_a.T.repeat_interleave(128, 1)
        return a @ (b.double() * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)).T

    return _Case(
        f"tile block-scaled FP8 {m}x{n}x{k}",
        2 * m * n * k,
        "TFLOP/s",
        arguments,
        {"cuBLAS": cublas, OURS: _ours(block_scaled_gemm)},
        reference,
        target=1.0,
        optional={"DeepGEMM": deep_gemm},
    )


def experts_case(tokens: int, d: int, width: int, experts: int, top: int) -> Case:
    def arguments() -> tuple[Tensor, ...]:
        w_in = _random(experts, 2 * width, d) / math.sqrt(d)
        w_out = _random(experts, d, width) / math.sqrt(width)
        logits = _random(tokens, experts, dtype=torch.float32)
        return _random(tokens, d), logits, w_in, w_out, _random(tokens, d)

    def in_torch(x: Tensor, logits: Tensor, w_in: Tensor, w_out: Tensor, _: Tensor) -> Tensor:
        best, chosen = logits.topk(top)
        grouped, order = chosen.flatten().sort()
        bounds = torch.arange(experts, device="cuda")
        ends = torch.searchsorted(grouped, bounds, right=True, out_int32=True)
        gate, value = torch._grouped_mm(x[order // top], w_in.mT, ends).chunk(2, 1)
        parts = torch._grouped_mm(functional.silu(gate) * value, w_out.mT, ends)
        parts = parts[order.argsort()].view(tokens, top, d)
        return (best.softmax(-1).to(x.dtype)[:, None] @ parts)[:, 0]

    def reference(x: Tensor, logits: Tensor, w_in: Tensor, w_out: Tensor, _: Tensor) -> Tensor:
        def mixed(token: Tensor, scores: Tensor) -> Tensor:
            best, chosen = scores.double().topk(top)
            gate, value = (w_in[chosen].double() @ token.double()).chunk(2, 1)
            hidden = (functional.silu(gate) * value)[..., None]
            return best.softmax(0) @ (w_out[chosen].double() @ hidden)[..., 0]

        return torch.stack([mixed(x[i], logits[i]) for i in range(_CHECKED_TOKENS)])

    return _Case(
        f"tile mixture of {experts} experts, top {top}, {tokens}x{d}x{width}",
        6 * tokens * top * d * width,
        "TFLOP/s",
        arguments,
        {"torch": in_torch, OURS: _ours(partial(mixture_of_experts, top=top))},
        reference,
        target=1.25,
    )


def softmax_case(rows: int, width: int) -> Case:
    return _Case(
        f"tile softmax {rows}x{width}",
        4 * rows * width,
        "TB/s",
        lambda: (_random(rows, width), _random(rows, width)),
        {
            "copy": lambda x, out: out.copy_(x),
            "torch": lambda x, _: x.softmax(1),
            OURS: _ours(softmax),
        },
        lambda x, _: x.double().softmax(1),
        target=0.9,
        yardsticks=("copy",),
    )


def layer_norm_backward_case(rows: int, width: int) -> Case:
    """The yardstick copies one and a half arrays, and so moves as many bytes as the kernel."""

    def arguments() -> tuple[Tensor, ...]:
        x, dy, dx = (_random(rows, width) for _ in range(3))
        variance, mean = torch.var_mean(x.float(), 1, correction=0)
        spare, d_affine = _random(2, 3 * rows // 2, width), _random(2, width, dtype=torch.float32)
        return spare, x, _random(width), mean, variance.rsqrt(), dy, d_affine, dx

    def in_torch(_: Tensor, x: Tensor, weight: Tensor, *given: Tensor) -> Tensor:
        mean, rstd, dy = given[:3]
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(dy, x, [width], mean[:, None], rstd[:, None], weight, weight, [True] * 3)[0]

    def reference(_: Tensor, *given: Tensor) -> Tensor:
        x, weight, mean, rstd, dy = (each.double() for each in given[:5])
        normal, scaled = (x - mean[:, None]) * rstd[:, None], dy * weight
        along = normal * (scaled * normal).mean(1, keepdim=True)
        return (scaled - scaled.mean(1, keepdim=True) - along) * rstd[:, None]

    return _Case(
        f"tile layer norm backward {rows}x{width}",
        6 * rows * width,
        "TB/s",
        arguments,
        {
            "copy": lambda spare, *_: spare[1].copy_(spare[0]),
            "torch": in_torch,
            OURS: _ours(layer_norm_backward, 7),
        },
        reference,
        target=0.9,
        yardsticks=("copy",),
    )


def linear_attention_case(heads: int, length: int, d: int) -> Case:
    def arguments() -> tuple[Tensor, ...]:
        log_decay = -torch.rand(heads, length, device="cuda") / 16
        q, k, v, out = (_random(heads, length, d) for _ in range(4))
        return q, k, v, log_decay, out

    def copy(q: Tensor, k: Tensor, v: Tensor, _: Tensor, out: Tensor) -> Tensor:
        out.copy_(q)
        return out.copy_(k)

    def reference(*given: Tensor) -> Tensor:
        q, k, v, log_decay = (x[0].double() for x in given[:4])
        total = log_decay.cumsum(0)
        return ((q @ k.T * (total[:, None] - total).exp()).tril() @ v)[None]

    return _Case(
        f"tile linear attention {heads}x{length}x{d}",
        8 * heads * length * d,
        "TB/s",
        arguments,
        {"copy": copy, OURS: _ours(linear_attention)},
        reference,
        yardsticks=("copy",),
    )


def cases() -> Iterator[Case]:
    yield gemm_case(4096, 1.01)
    yield gemm_case(8192)
    yield attention_case(4, 16, 8192, 128)
    yield attention_backward_case(32, 8192, 128)
    yield decode_case(32, 4096)
    yield latent_attention_case(66, 128, 4096)
    yield block_scaled_case(4096, 4096, 7168)
    yield experts_case(8192, 4096, 1536, 32, 4)
    yield softmax_case(16384, 4096)
    yield layer_norm_backward_case(16384, 4096)
    yield linear_attention_case(256, 4096, 64)
