"""`int4_gemm` against cuBLAS on the same weights in bf16."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from nvdsl import kernels, timing
from nvdsl.bench.case import OURS, Case

_SHAPES = ((8192, 8192), (28672, 8192), (8192, 28672))  # N and K
_TARGETS = {1: 2.2, 16: 2.2, 4096: 0.85}
_CHECKED_ROWS = 256


def int4_case(m: int, n: int, k: int, group: int = 128) -> Case:
    headers = []

    def arguments() -> tuple[Tensor, ...]:
        values = torch.randint(16, (k, n), device="cuda", dtype=torch.uint8)
        scales = (torch.rand(k // group, n, device="cuda") / 4 + 0.1).bfloat16()
        weights = (values.bfloat16() - 8) * scales.repeat_interleave(group, 0)
        packed = kernels.pack_int4(values, scales)
        headers.append(packed.header)
        a = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        return a, weights.T.contiguous().T, packed.words, packed.scales, a.new_empty(m, n)

    def ours(a: Tensor, _: Tensor, words: Tensor, scales: Tensor, out: Tensor) -> Tensor:
        return kernels.int4_gemm(a, kernels.PackedInt4(words, scales, headers[-1]), out)

    return Case(
        f"4-bit GEMM {m}x{n}x{k}, groups of {group}",
        2 * m * n * k,
        "TFLOP/s",
        arguments,
        {"cuBLAS": lambda a, weights, *rest: torch.mm(a, weights, out=rest[-1]), OURS: ours},
        lambda a, weights, *_: a[:_CHECKED_ROWS].double() @ weights.double(),
        5e-3,
        _TARGETS.get(m),
        group="int4_gemm, up to 16 tokens" if m <= 16 else "int4_gemm, more tokens",
        copies=math.ceil(timing.ROTATION_BYTES / (n * k // 2)),
    )


def cases() -> Iterator[Case]:
    for n, k in _SHAPES:
        yield from (int4_case(m, n, k) for m in _TARGETS)
    yield int4_case(128, *_SHAPES[0])
    yield int4_case(16, *_SHAPES[0], group=32)
