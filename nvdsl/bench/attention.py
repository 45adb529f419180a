"""`attention` against FlashAttention, and cuDNN chosen explicitly as torch's backend."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from nvdsl import kernels
from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case

_CHECKED_HEADS = 2
_TOLERANCE = 1e-2


def attention_case(
    shape: tuple[int, int, int, int],
    causal: bool,
    *,
    kv_heads: int | None = None,
    decode: bool = False,
    dtype: Any = torch.bfloat16,
    spread: float = 1.0,
    target: float | None = None,
) -> Case:
    """`spread` is the standard deviation of the logits. `decode` has one query for each head."""
    batches, heads, length, d = shape
    group, queries = heads // (kv_heads or heads), 1 if decode else length

    def arguments() -> tuple[Any, ...]:
        q = torch.randn((batches, heads, queries, d), device="cuda", dtype=dtype) * spread
        k, v = torch.randn((2, batches, heads // group, length, d), device="cuda", dtype=dtype)
        return q, k, v, torch.empty_like(q)

    def peer(q: Any, k: Any, v: Any, out: Any) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=group > 1)

    def ours(q: Any, k: Any, v: Any, out: Any) -> Any:
        return kernels.attention(q, k, v, causal, out=out)

    def reference(q: Any, k: Any, v: Any, out: Any) -> Any:
        inputs = q, k[:1].repeat_interleave(group, 1), v[:1].repeat_interleave(group, 1)
        with sdpa_kernel(SDPBackend.MATH):
            first = (x[:1, :_CHECKED_HEADS].double() for x in inputs)
            return scaled_dot_product_attention(*first, is_causal=causal)

    kind = "decode" if decode else "causal" if causal else "full"
    name = f"Attention {'x'.join(map(str, shape))}, {kind}"
    name += f", {kv_heads} KV heads" * (group > 1) + ", f16" * (dtype == torch.float16)
    work = 4 * batches * heads * queries * length * d / (2 if causal else 1)
    unit = "TFLOP/s"
    if decode:  # reading the keys and values is the work
        work, unit = 2 * batches * (heads // group) * length * d * dtype.itemsize, "TB/s"
    contenders = {"cuDNN": peer, OURS: ours}
    return Case(
        name,
        work,
        unit,
        arguments,
        contenders,
        reference,
        _TOLERANCE,
        target,
        optional=peers.flash_attentions(causal),
        group=f"attention, {kind}",
    )


def cases() -> Iterator[Case]:
    torch.backends.cudnn.benchmark = True
    for causal in (False, True):
        for batches, length in ((4, 8192), (8, 4096), (2, 16384)):
            yield attention_case((batches, 16, length, 128), causal, target=1.02)
        for shape in ((16, 16, 2048, 128), (4, 32, 8192, 64), (4, 8, 8192, 256)):
            yield attention_case(shape, causal, target=0.95)
    yield attention_case((2, 32, 8192, 128), True, kv_heads=8, dtype=torch.float16, target=1.02)
    for batches, length in ((32, 4096), (1, 8192), (1, 1024)):
        yield attention_case((batches, 32, length, 128), False, kv_heads=8, decode=True)
