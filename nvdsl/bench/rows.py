"""Softmax and RMS norm against torch, quack and a copy; the fused layer norm against torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from nvdsl import kernels
from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case

WIDTHS = (256, 1024, 4096, 16_384, 50_257, 65_536, 151_936, 262_144)
_INPUT_BYTES = 256 << 20
_ROUND_BYTES = 4096
_CHECKED_ROWS = 64
_TOLERANCES = {torch.bfloat16: 5e-3, torch.float32: 1e-6}


def _normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _rows_case(
    name: str, width: int, dtype: Any, ours: Any, theirs: Any, quack: Callable[..., object]
) -> Case:
    # The driver's copy is much slower for sizes that are not round, which would flatter the rest.
    row_bytes = width * dtype.itemsize
    step = _ROUND_BYTES // math.gcd(row_bytes, _ROUND_BYTES)
    shape = (max(_INPUT_BYTES // row_bytes // step, 1) * step, width)
    return Case(
        name=f"{name} {str(dtype).removeprefix('torch.')} {shape[0]}x{width}",
        work=2 * shape[0] * width * dtype.itemsize,
        unit="TB/s",
        arguments=lambda: tuple(_normal(*s, dtype=dtype) for s in (shape, (width,), shape)),
        contenders={
            "copy": lambda x, weight, out: out.copy_(x),
            "torch": lambda x, weight, out: theirs(x, weight),
            OURS: ours,
        },
        reference=lambda x, weight, out: theirs(x[:_CHECKED_ROWS].double(), weight.double()),
        tolerance=_TOLERANCES[dtype],
        target=0.9,
        yardsticks=("copy",),
        optional={"quack": quack},
        group=name,
    )


def softmax_case(width: int, dtype: Any = torch.bfloat16) -> Case:
    return _rows_case(
        "softmax",
        width,
        dtype,
        ours=lambda x, weight, out: kernels.softmax(x, out=out),
        theirs=lambda x, weight: x.softmax(-1),
        quack=peers.quack_softmax,
    )


def rms_norm_case(width: int, dtype: Any = torch.bfloat16) -> Case:
    return _rows_case(
        "rms_norm",
        width,
        dtype,
        ours=lambda x, weight, out: kernels.rms_norm(x, weight, out=out),
        theirs=lambda x, weight: functional.rms_norm(x, (width,), weight, 1e-6),
        quack=peers.quack_rms_norm,
    )


def layernorm_case(m: int, n: int, k: int, target: float | None = None) -> Case:
    def two_kernels(a: Any, b: Any, weight: Any, bias: Any, out: Any = None) -> Any:
        return functional.layer_norm(a @ b, (n,), weight, bias)

    return Case(
        name=f"gemm_layernorm {m}x{n}x{k}",
        group="gemm_layernorm",
        work=2 * m * n * k,
        unit="TFLOP/s",
        arguments=lambda: (_normal(m, k), _normal(n, k).T, _normal(n), _normal(n), _normal(m, n)),
        contenders={
            "torch": two_kernels,
            OURS: lambda a, b, weight, bias, out: kernels.gemm_layernorm(
                a, b, weight, bias, out=out
            ),
        },
        reference=lambda *arguments: two_kernels(*(x.double() for x in arguments[:4])),
        tolerance=_TOLERANCES[torch.bfloat16],
        target=target,
    )


def cases() -> Iterator[Case]:
    yield layernorm_case(32_768, 256, 1024, target=1.8)
    yield layernorm_case(32_768, 2048, 1024, target=1.2)
    for case in (softmax_case, rms_norm_case):
        yield from map(case, WIDTHS)
        yield from (case(width, torch.float32) for width in (WIDTHS[0], WIDTHS[-1]))
