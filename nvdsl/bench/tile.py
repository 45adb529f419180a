"""Kernels written in the tile layer, with no barrier in their source, against the same peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case
from nvdsl.kernels import tiled

_TOLERANCE = 1e-2


def _random(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def returning_output(kernel: Callable[..., None]) -> Callable[..., Any]:
    def contender(*arguments: Any) -> Any:
        kernel(*arguments)
        return arguments[-1]

    return contender


def gemm_case(size: int, target: float | None = None) -> Case:
    return Case(
        f"tile GEMM {size}x{size}x{size}",
        2 * size**3,
        "TFLOP/s",
        lambda: (_random(size, size), _random(size, size).T, _random(size, size)),
        {"cuBLAS": lambda a, b, c: torch.mm(a, b, out=c), OURS: returning_output(tiled.gemm)},
        lambda a, b, c: a.double() @ b.double(),
        _TOLERANCE,
        target,
        group="tile layer, GEMM",
    )


def _cudnn(q: Any, k: Any, v: Any, out: Any) -> Any:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v)


def _first_head(*arguments: Any) -> Any:
    q, k, v = (x[:1, :1].double() for x in arguments[:3])
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def attention_case(batch: int, heads: int, length: int, d: int) -> Case:
    return Case(
        f"tile attention {batch}x{heads}x{length}x{d}",
        4 * batch * heads * length**2 * d,
        "TFLOP/s",
        lambda: tuple(_random(batch, heads, length, d) for _ in range(4)),
        {"cuDNN": _cudnn, OURS: returning_output(tiled.attention)},
        _first_head,
        _TOLERANCE,
        0.75,
        optional=peers.flash_attentions(causal=False),
        group="tile layer, attention",
    )


def cases() -> Iterator[Case]:
    yield gemm_case(4096, 0.97)
    yield gemm_case(8192)
    yield attention_case(4, 16, 8192, 128)
