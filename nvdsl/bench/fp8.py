"""`scaled_gemm` and `grouped_gemm` against torch and DeepGEMM; `to_fp8` against a copy."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nvdsl import kernels
from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case

EVEN = (1024,) * 8
UNEVEN = (1500, 37, 0, 2900, 411, 1024, 129, 2191)
_TOLERANCE = 1e-2
_SCALE_BLOCK = 128
# N and K of DeepSeek-V3's projections.
_PROJECTIONS = ((7168, 16384), (4096, 7168), (7168, 2048))


def _operand(*shape: int, positive: bool = False) -> Tensor:
    values = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return (values.abs() if positive else values).to(torch.float8_e4m3fn)


def _scales(*shape: int) -> Tensor:
    return torch.rand(shape, device="cuda") + 0.5


def _output(*shape: int) -> Tensor:
    return torch.empty(shape, device="cuda", dtype=torch.bfloat16)


def _exact(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor | None = None
) -> Tensor:
    return a.double() @ b.double() * scale_a[:, None] * scale_b


def _mode(fast_accum: bool) -> str:
    return "fast" if fast_accum else "accurate"


def scaled_case(m: int, n: int, k: int, fast_accum: bool, *, positive: bool = False) -> Case:
    def arguments() -> tuple[Tensor, ...]:
        a, b = (_operand(rows, k, positive=positive) for rows in (m, n))
        return a, b.T, _scales(m), _scales(n), _output(m, n)

    def peer(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> Tensor:
        scales = scale_a[:, None], scale_b[None]
        return torch._scaled_mm(a, b, *scales, out_dtype=out.dtype, use_fast_accum=fast_accum)

    def ours(*given: Tensor) -> Tensor:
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
        by_block = scale_a.repeat(blocks, 1).T, scale_b[:, None].repeat(1, blocks).T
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

    def arguments() -> tuple[Tensor, ...]:
        offsets = torch.tensor(ends, device="cuda", dtype=torch.int32)
        a, b = _operand(m, k), _operand(groups, n, k).mT
        return a, b, offsets, _scales(m), _scales(groups, n), _output(m, n)

    def peer(
        a: Tensor, b: Tensor, offsets: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor
    ) -> Tensor:
        return torch._scaled_grouped_mm(
            a, b, scale_a, scale_b, offsets, out_dtype=out.dtype, use_fast_accum=fast_accum
        )

    def ours(*given: Tensor) -> Tensor:
        a, b, offsets, scale_a, scale_b, out = given
        return kernels.grouped_gemm(a, b, offsets, scale_a, scale_b, fast_accum, out)

    def reference(
        a: Tensor, b: Tensor, offsets: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor
    ) -> Tensor:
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


def _block_operands(m: int, n: int, k: int, *groups: int) -> tuple[Tensor, ...]:
    steps, stripes = (math.ceil(extent / _SCALE_BLOCK) for extent in (k, n))
    a, b = _operand(m, k), _operand(*groups, n, k).mT
    return a, b, _scales(steps, m).T, _scales(*groups, stripes, steps).mT


def _exact_by_blocks(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    k, n = b.shape
    of_a = scale_a.repeat_interleave(_SCALE_BLOCK, 1)[:, :k]
    of_b = scale_b.repeat_interleave(_SCALE_BLOCK, 0).repeat_interleave(_SCALE_BLOCK, 1)[:k, :n]
    return (a.double() * of_a) @ (b.double() * of_b)


def block_case(m: int, n: int, k: int) -> Case:
    def ours(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, out: Tensor) -> Tensor:
        return kernels.scaled_gemm(a, b, scale_a, scale_b, out=out)

    return Case(
        f"block-scaled FP8 GEMM {m}x{n}x{k}",
        2 * m * n * k,
        "TFLOP/s",
        lambda: (*_block_operands(m, n, k), _output(m, n)),
        {
            "cuBLAS": lambda *given: torch._scaled_mm(*given[:4], out_dtype=torch.bfloat16),
            OURS: ours,
        },
        lambda *given: _exact_by_blocks(*given[:4]),
        _TOLERANCE,
        optional={"DeepGEMM": peers.deep_gemm_fp8},
        group="block-scaled FP8",
    )


def grouped_block_case(groups: int, size: int, n: int, k: int) -> Case:
    """Equal groups of whole tiles, as DeepGEMM needs. The yardstick is one matrix for all rows."""
    m = groups * size

    def arguments() -> tuple[Tensor, ...]:
        numbers = torch.arange(groups, device="cuda", dtype=torch.int32)
        ends, group_of_row = (numbers + 1) * size, numbers.repeat_interleave(size)
        return *_block_operands(m, n, k, groups), ends, group_of_row, _output(m, n)

    def ours(*given: Tensor) -> Tensor:
        a, b, scale_a, scale_b, ends, _, out = given
        return kernels.grouped_gemm(a, b, ends, scale_a, scale_b, out=out)

    def dense(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *_: Tensor) -> Tensor:
        return torch._scaled_mm(a, b[0], scale_a, scale_b[0], out_dtype=torch.bfloat16)

    def reference(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *_: Tensor) -> Tensor:
        parts = zip(a.split(size), b, scale_a.split(size), scale_b, strict=True)
        return torch.cat([_exact_by_blocks(*part) for part in parts])

    return Case(
        f"block-scaled FP8 grouped GEMM, {groups} of {size} x{n}x{k}",
        2 * m * n * k,
        "TFLOP/s",
        arguments,
        {"one group": dense, OURS: ours},
        reference,
        _TOLERANCE,
        yardsticks=("one group",),
        optional={"DeepGEMM": lambda *given: peers.deep_gemm_grouped(*given[:4], *given[5:])},
        group="block-scaled FP8, grouped",
    )


def quantising_case(rows: int, columns: int, block: tuple[int, int]) -> Case:
    def arguments() -> tuple[Tensor, ...]:
        x = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)
        return x, _output(3 * rows * columns // 4)  # a copy of this moves as many bytes

    def reference(x: Tensor, _: Tensor) -> Tensor:
        blocks = x.double().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        return (blocks / scales).view_as(x).to(torch.float8_e4m3fn)

    return Case(
        f"to_fp8 {rows}x{columns}, blocks of {block[0]}x{block[1]}",
        3 * rows * columns,
        "TB/s",
        arguments,
        {
            "copy": lambda x, out: out.copy_(x.view(-1)[: len(out)]),
            OURS: lambda x, _: kernels.to_fp8(x, block)[0],
        },
        reference,
        _TOLERANCE,
        0.9,
        yardsticks=("copy",),
        group="to_fp8",
    )


def cases() -> Iterator[Case]:
    for n, k in _PROJECTIONS:
        yield from (block_case(m, n, k) for m in (64, 512, 4096))
    yield from (block_case(m, *_PROJECTIONS[1]) for m in (128, 8192))
    yield from (grouped_block_case(8, size, *_PROJECTIONS[1]) for size in (128, 1024))
    yield from (quantising_case(16384, 7168, (rows, 128)) for rows in (1, 128))
    for fast_accum in (False, True):
        for size in (4096, 8192):
            yield scaled_case(size, size, size, True) if fast_accum else _accurate_case(size)
        yield grouped_case("8 of 1024", EVEN, 4096, 4096, fast_accum)
        yield grouped_case("8 of 0 to 2900", UNEVEN, 4096, 4096, fast_accum)
