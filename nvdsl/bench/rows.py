"""Softmax and RMS norm against torch, quack and a copy; the rest against torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from nvdsl import kernels
from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case

WIDTHS = (256, 1024, 4096, 16_384, 50_257, 65_536, 151_936, 262_144)
_INPUT_BYTES = 256 << 20
_ROUND_BYTES = 4096
_CHECKED_ROWS = 64
_TOLERANCES = {torch.bfloat16: 5e-3, torch.float32: 1e-6}


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _rows_case(
    name: str,
    width: int,
    dtype: torch.dtype,
    ours: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    quack: Callable[..., object],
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


def softmax_case(width: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    return _rows_case(
        "softmax",
        width,
        dtype,
        ours=lambda x, weight, out: kernels.softmax(x, out=out),
        theirs=lambda x, weight: x.softmax(-1),
        quack=peers.quack_softmax,
    )


def rms_norm_case(width: int, dtype: torch.dtype = torch.bfloat16) -> Case:
    return _rows_case(
        "rms_norm",
        width,
        dtype,
        ours=lambda x, weight, out: kernels.rms_norm(x, weight, out=out),
        theirs=lambda x, weight: functional.rms_norm(x, (width,), weight, 1e-6),
        quack=peers.quack_rms_norm,
    )


def layernorm_case(m: int, n: int, k: int, target: float | None = None) -> Case:
    def two_kernels(
        a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, out: Tensor | None = None
    ) -> Tensor:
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


def _both_passes(forward: Callable[..., Tensor], count: int) -> Callable[..., Tensor]:
    """Forward and backward through autograd, for the first `count` arguments."""

    def both(x: Tensor, other: Tensor, grad: Tensor, out: Tensor) -> Tensor:
        inputs = [each.detach().requires_grad_(i < count) for i, each in enumerate((x, other))]
        return torch.autograd.grad(forward(*inputs), inputs[:count], grad)[0]

    return both


def _compiled(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Made at the first call, since listing the rows must be quick."""
    compiled = cache(lambda: torch.compile(forward, dynamic=False))
    return lambda *inputs: compiled()(*inputs)


def _exact_gradient(
    forward: Callable[..., Tensor], x: Tensor, other: Tensor, grad: Tensor
) -> Tensor:
    rows = x[:_CHECKED_ROWS].double().requires_grad_()
    return torch.autograd.grad(forward(rows, other), rows, grad[:_CHECKED_ROWS].double())[0]


def rms_norm_training_case(rows: int, width: int) -> Case:
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, (width,), weight, 1e-6)

    return Case(
        name=f"rms_norm {rows}x{width}, forward and backward",
        group="row kernels in training",
        work=5 * rows * width * 2,
        unit="TB/s",
        arguments=lambda: (_normal(rows, width), _normal(width), *_normal(2, rows, width)),
        contenders={
            "torch.compile": _both_passes(_compiled(forward), 2),
            OURS: _both_passes(kernels.rms_norm, 2),
        },
        reference=lambda x, weight, grad, _: _exact_gradient(forward, x, weight.double(), grad),
        tolerance=_TOLERANCES[torch.bfloat16],
        target=1.15,
    )


def cross_entropy_case(rows: int, classes: int) -> Case:
    def forward(logits: Tensor, targets: Tensor) -> Tensor:
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(wide, targets[: len(logits)], reduction="none")

    def arguments() -> tuple[Tensor, ...]:
        logits, targets = _normal(rows, classes), torch.randint(classes, (rows,), device="cuda")
        return logits, targets, _normal(rows, dtype=torch.float32), torch.empty_like(logits)

    return Case(
        name=f"cross_entropy {rows}x{classes}, forward and backward",
        group="row kernels in training",
        work=3 * rows * classes * 2,
        unit="TB/s",
        arguments=arguments,
        contenders={
            "torch.compile": _both_passes(_compiled(forward), 1),
            OURS: _both_passes(kernels.cross_entropy, 1),
        },
        reference=lambda *given: _exact_gradient(forward, *given[:3]),
        tolerance=_TOLERANCES[torch.bfloat16],
        target=1.5,
    )


def cases() -> Iterator[Case]:
    yield rms_norm_training_case(16_384, 4096)
    yield cross_entropy_case(4096, 128_256)
    yield layernorm_case(32_768, 256, 1024, target=1.8)
    yield layernorm_case(32_768, 2048, 1024, target=1.2)
    for case in (softmax_case, rms_norm_case):
        yield from map(case, WIDTHS)
        yield from (case(width, torch.float32) for width in (WIDTHS[0], WIDTHS[-1]))
