"""`attention` against FlashAttention, and cuDNN chosen explicitly as torch's backend."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from nvdsl import kernels
from nvdsl.bench import peers, serving
from nvdsl.bench.case import OURS, Case

_CHECKED_HEADS = 2
_TOLERANCE = 1e-2


def attention_case(
    shape: tuple[int, int, int, int],
    causal: bool,
    *,
    kv_heads: int | None = None,
    decode: bool = False,
    window: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    spread: float = 1.0,
    target: float | None = None,
) -> Case:
    """`spread` is the standard deviation of the logits. `decode` has one query for each head.

    A causal query sees only `window` keys before its own.
    """
    batches, heads, length, d = shape
    group, queries = heads // (kv_heads or heads), 1 if decode else length

    def arguments() -> tuple[Tensor, ...]:
        q = torch.randn((batches, heads, queries, d), device="cuda", dtype=dtype) * spread
        k, v = torch.randn((2, batches, heads // group, length, d), device="cuda", dtype=dtype)
        return q, k, v, torch.empty_like(q)

    @cache
    def band() -> Tensor | None:
        """torch can tell cuDNN of a window only by a mask."""
        if window is None:
            return None
        return torch.ones((length, length), device="cuda", dtype=torch.bool).tril().triu(-window)

    def peer(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        return peers.cudnn_attention(q, k, v, causal and window is None, band())

    def ours(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        return kernels.attention(q, k, v, causal, out=out, window=(window, None))

    def reference(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
        inputs = q, k[:1].repeat_interleave(group, 1), v[:1].repeat_interleave(group, 1)
        with sdpa_kernel(SDPBackend.MATH):
            q, k, v = (x[:1, :_CHECKED_HEADS].double() for x in inputs)
            return scaled_dot_product_attention(q, k, v, band(), is_causal=causal and not window)

    kind = "decode" if decode else "window" if window else "causal" if causal else "full"
    name = f"Attention {'x'.join(map(str, shape))}, {kind}"
    name += f", {kv_heads} KV heads" * (group > 1) + ", f16" * (dtype == torch.float16)
    work = 4 * batches * heads * queries * length * d / (2 if causal else 1)
    if window is not None:
        name, work = f"{name}, {window} keys", work * (1 - (1 - window / length) ** 2)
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
        optional=peers.flash_attentions(causal, window),
        group=f"attention, {kind}",
    )


def cases() -> Iterator[Case]:
    torch.backends.cudnn.benchmark = True
    for causal in (False, True):
        for batches, length in ((4, 8192), (8, 4096), (2, 16384)):
            yield attention_case((batches, 16, length, 128), causal, target=1.02)
        for shape in ((16, 16, 2048, 128), (4, 32, 8192, 64), (4, 8, 8192, 256)):
            yield attention_case(shape, causal, target=0.97)
    yield attention_case((2, 32, 8192, 128), True, kv_heads=8, dtype=torch.float16, target=1.02)
    for shape in ((32, 16, 200, 128), (4, 8, 3000, 192)):
        yield attention_case(shape, False, target=0.97)
    for shape in ((8, 16, 1000, 64), (4, 16, 3000, 96)):
        yield attention_case(shape, True, target=0.97)
    yield attention_case((2, 16, 8192, 128), True, window=1024)
    for batches, length in ((64, 1024), (32, 4096), (1, 32768), (1, 8192), (1, 1024)):
        shape = (batches, 32, length, 128)
        yield attention_case(shape, False, kv_heads=8, decode=True, target=0.97)
    yield from serving.cases()
