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


def _flash_attention_3(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, causal: bool) -> Tensor:
    flash = import_module("fa3_fwd_interface")
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    if q.shape[2] == 1:  # with 0, it chooses how to split the keys
        return flash.flash_attn_with_kvcache(*inputs, num_splits=0).transpose(1, 2)
    return flash.flash_attn_func(*inputs, causal=causal).transpose(1, 2)


def _flash_attention_4(q: Tensor, k: Tensor, v: Tensor, out: Tensor, *, causal: bool) -> Tensor:
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    result, _ = import_module("flash_attn.cute").flash_attn_func(*inputs, causal=causal)
    return result.transpose(1, 2)


def flash_attentions(causal: bool) -> dict[str, Callable[..., Tensor]]:
    return {
        "FA3": partial(_flash_attention_3, causal=causal),
        "FA4": partial(_flash_attention_4, causal=causal),
    }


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
