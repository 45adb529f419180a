"""Peers from packages that nvdsl does not depend on. Each imports its own when it is called.

They take a row's arguments, the output buffer last, and return their result in nvdsl's layout.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def cudnn_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, mask: Tensor | None = None
) -> Tensor:
    backends, functional = map(import_module, ("torch.nn.attention", "torch.nn.functional"))
    with backends.sdpa_kernel(backends.SDPBackend.CUDNN_ATTENTION):
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def _flash_attention_3(q: Tensor, k: Tensor, v: Tensor, out: Tensor, **options: object) -> Tensor:
    flash = import_module("fa3_fwd_interface")
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    if q.shape[2] == 1:  # with 0, it chooses how to split the keys
        return flash.flash_attn_with_kvcache(*inputs, num_splits=0).transpose(1, 2)
    return flash.flash_attn_func(*inputs, **options).transpose(1, 2)


def _flash_attention_4(q: Tensor, k: Tensor, v: Tensor, out: Tensor, **options: object) -> Tensor:
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    result, _ = import_module("flash_attn.cute").flash_attn_func(*inputs, **options)
    return result.transpose(1, 2)


def flash_attentions(causal: bool, left: int | None = None) -> dict[str, Callable[..., Tensor]]:
    """`left` makes a causal mask a window."""
    options = {"causal": causal} if left is None else {"causal": True, "window_size": (left, 0)}
    return {
        "FA3": partial(_flash_attention_3, **options),
        "FA4": partial(_flash_attention_4, **options),
    }


def ragged_flash_attentions(causal: bool, longest: int) -> dict[str, Callable[..., Tensor]]:
    def call(package: str, q: Tensor, k: Tensor, v: Tensor, starts: Tensor, out: Tensor) -> Tensor:
        offsets = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        result = import_module(package).flash_attn_varlen_func(
            q, k, v, **offsets, max_seqlen_q=longest, max_seqlen_k=longest, causal=causal
        )
        return result[0] if isinstance(result, tuple) else result

    return {"FA3": partial(call, "fa3_fwd_interface"), "FA4": partial(call, "flash_attn.cute")}


def quack_softmax(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    return import_module("quack").softmax(x)


def quack_rms_norm(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    return import_module("quack").rmsnorm(x, weight, eps=1e-6)


def deep_gemm_bf16(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    import_module("deep_gemm").bf16_gemm_nt(a, b.T, out, compiled_dims="nk")
    return out


def deep_gemm_fp8(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> Tensor:
    """The scales are of blocks: 1×128 of `a`, column-major, and 128×128 of `b`."""
    multiply = import_module("deep_gemm").fp8_gemm_nt
    multiply((a, scale_a), (b.T, scale_b.T), out, compiled_dims="nk")
    return out


def deep_gemm_grouped(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, group_of_row: Tensor, out: Tensor
) -> Tensor:
    """The same for `b` [G, K, N], and groups whose rows are multiples of 128."""
    multiply = import_module("deep_gemm").m_grouped_fp8_gemm_nt_contiguous
    multiply((a, scale_a), (b.mT, scale_b.mT), out, group_of_row, compiled_dims="nk")
    return out


def triton_gemm() -> Callable[..., Tensor]:
    """A GEMM for one shape, to which its first call tunes it."""
    tuned = cache(lambda: import_module("nvdsl.bench.triton_gemm").tuned())
    return lambda *arguments: tuned()(*arguments)
