"""`scaled_gemm` and `grouped_gemm` against torch and DeepGEMM, in each accumulation mode."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from nvdsl import kernels
from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case

EVEN = (1024,) * 8
UNEVEN = (1500, 37, 0, 2900, 411, 1024, 129, 2191)
_TOLERANCE = 1e-2
_SCALE_BLOCK = 128


def _operand(*shape: int, positive: bool = False) -> Any:
    values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return (values.abs() if positive else values).to(torch.float8_e4m3fn)


def _scales(*shape: int) -> Any:
    return torch.rand(shape, device="cuda") + 0.5


def _output(*shape: int) -> Any:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16)


def _exact(a: Any, b: Any, scale_a: Any, scale_b: Any, out: Any = None) -> Any:
    return a.double() @ b.double() * scale_a[:, None] * scale_b


def _mode(fast_accum: bool) -> str:
    return "fast" if fast_accum else "accurate"


def scaled_case(m: int, n: int, k: int, fast_accum: bool, *, positive: bool = False) -> Case:
    def arguments() -> tuple[Any, ...]:
        a, b = (_operand(rows, k, positive=positive) for rows in (m, n))
        return a, b.T, _scales(m), _scales(n), _output(m, n)

    def peer(a: Any, b: Any, scale_a: Any, scale_b: Any, out: Any) -> Any:
        scales = scale_a[:, None], scale_b[None]
        return torch._scaled_mm(a, b, *scales, out_dtype=out.dtype, use_fast_accum=fast_accum)

    def ours(*given: Any) -> Any:
        a, b, scale_a, scale_b, out = given
        return kernels.scaled_gemm(a, b, scale_a, scale_b, fast_accum, out)

    name = f"FP8 GEMM {m}x{n}x{k}, {_mode(fast_accum)}"
    contenders = {"torch": peer, OURS: ours}
    return Case(
        name,
        2 * m * n * k,
        "TFLOP/s",
        arguments,
        contenders,
        _exact,
        _TOLERANCE,
        1.03,
        group="scaled_gemm",
    )


def _accurate_case(size: int) -> Case:
    """With scales that DeepGEMM's blocks can express too, so that all compute the same product."""
    case, blocks = scaled_case(size, size, size, fast_accum=False), size // _SCALE_BLOCK

    def arguments() -> tuple[torch.Tensor, ...]:
        a, b, scale_a, _, out = case.arguments()
        scale_b = _scales(blocks)
        by_block = scale_a.repeat(blocks, 1).T, scale_b[:, None].repeat(1, blocks)
        return a, b, scale_a, scale_b.repeat_interleave(_SCALE_BLOCK), *by_block, out

    def by_row(function: Callable[..., object]) -> Callable[..., object]:
        return lambda *given: function(*given[:4], given[-1])

    return replace(
        case,
        arguments=arguments,
        contenders={name: by_row(call) for name, call in case.contenders.items()},
        reference=by_row(case.reference),
        optional={"DeepGEMM": lambda *given: peers.deep_gemm_fp8(*given[:2], *given[4:])},
    )


def grouped_case(label: str, sizes: Sequence[int], n: int, k: int, fast_accum: bool) -> Case:
    ends = list(itertools.accumulate(sizes))
    m, groups = ends[-1], len(sizes)

    def arguments() -> tuple[Any, ...]:
        offsets = torch.tensor(ends, device="cuda", dtype=torch.int32)
        a, b = _operand(m, k), _operand(groups, n, k).mT
        return a, b, offsets, _scales(m), _scales(groups, n), _output(m, n)

    def peer(a: Any, b: Any, offsets: Any, scale_a: Any, scale_b: Any, out: Any) -> Any:
        return torch._scaled_grouped_mm(
            a, b, scale_a, scale_b, offsets, out_dtype=out.dtype, use_fast_accum=fast_accum
        )

    def ours(*given: Any) -> Any:
        a, b, offsets, scale_a, scale_b, out = given
        return kernels.grouped_gemm(a, b, offsets, scale_a, scale_b, fast_accum, out)

    def reference(a: Any, b: Any, offsets: Any, scale_a: Any, scale_b: Any, out: Any) -> Any:
        parts = zip(a.split(list(sizes)), b, scale_a.split(list(sizes)), scale_b, strict=True)
        return torch.cat([_exact(*part) for part in parts])

    name = f"FP8 grouped GEMM, {label} x{n}x{k}, {_mode(fast_accum)}"
    contenders = {"torch": peer, OURS: ours}
    target = 1.15 if len(set(sizes)) == 1 else 1.0
    return Case(
        name,
        2 * m * n * k,
        "TFLOP/s",
        arguments,
        contenders,
        reference,
        _TOLERANCE,
        target,
        group="grouped_gemm",
    )


def cases() -> Iterator[Case]:
    for fast_accum in (False, True):
        for size in (4096, 8192):
            yield scaled_case(size, size, size, True) if fast_accum else _accurate_case(size)
        yield grouped_case("8 of 1024", EVEN, 4096, 4096, fast_accum)
        yield grouped_case("8 of 0 to 2900", UNEVEN, 4096, 4096, fast_accum)
