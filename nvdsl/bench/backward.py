"""Attention's forward and backward passes together, each contender through torch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from nvdsl import kernels
from nvdsl.bench.case import OURS, Case

_TOLERANCE = 1e-2

Attend = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


def _by_torch(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    is_grouped = q.shape[1] != k.shape[1]
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=is_grouped)


def _flash_attention_4(
    deterministic: bool, q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Tensor:
    attend = import_module("flash_attn.cute").flash_attn_func
    inputs = [x.transpose(1, 2) for x in (q, k, v)]
    return attend(*inputs, causal=causal, deterministic=deterministic)[0].transpose(1, 2)


def _step(attend: Attend, causal: bool, *arguments: Tensor) -> Tensor:
    """All three gradients are computed, and dQ, which sums over the most blocks, is checked."""
    *inputs, grad, _ = arguments
    q, k, v = leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(attend(q, k, v, causal), leaves, grad)[0]


def backward_case(
    shape: tuple[int, int, int, int], causal: bool, kv_heads: int | None = None
) -> Case:
    batches, heads, length, d = shape

    def arguments() -> tuple[Tensor, ...]:
        q, k, v, grad = (
            torch.randn((batches, count or heads, length, d), device="cuda", dtype=torch.bfloat16)
            for count in (heads, kv_heads, kv_heads, heads)
        )
        return q, k, v, grad, torch.empty(1, device="cuda")  # each contender allocates its results

    def reference(*arguments: Tensor) -> Tensor:
        first = [x[:1, :1].double() for x in arguments[:-1]]
        return _step(partial(_by_torch, SDPBackend.MATH), causal, *first, arguments[-1])

    def steps(contenders: Mapping[str, Attend]) -> dict[str, Callable[..., Tensor]]:
        return {name: partial(_step, attend, causal) for name, attend in contenders.items()}

    name = f"Forward and backward {'x'.join(map(str, shape))}, {'causal' if causal else 'full'}"
    flash = {
        "FA4": partial(_flash_attention_4, False),
        "FA4 fixed": partial(_flash_attention_4, True),
    }
    return Case(
        name if kv_heads is None else f"{name}, {kv_heads} KV heads",
        14 * batches * heads * length**2 * d / (2 if causal else 1),  # seven products
        "TFLOP/s",
        arguments,
        steps({"cuDNN": partial(_by_torch, SDPBackend.CUDNN_ATTENTION), OURS: kernels.attention}),
        reference,
        _TOLERANCE,
        optional=steps(flash),
        group="attention, forward and backward",
    )


def cases() -> Iterator[Case]:
    torch.backends.cudnn.benchmark = True
    for causal in (False, True):
        for batches, length in ((2, 8192), (8, 2048)):
            yield backward_case((batches, 16, length, 128), causal)
    yield backward_case((2, 32, 4096, 128), True, kv_heads=8)
    yield backward_case((4, 32, 2048, 64), True, kv_heads=8)
