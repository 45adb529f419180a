"""bf16 GEMM against cuBLAS, over the shapes that real programs have."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import nvdsl as nv
from nvdsl import kernels
from nvdsl.bench import peers
from nvdsl.bench.case import OURS, Case

if TYPE_CHECKING:
    from torch import Tensor

# N and K of the fused QKV, the attention output, the fused gate and up, and the down projection.
LLAMA_3 = {
    "8B": {"qkv": (6144, 4096), "out": (4096, 4096), "up": (28672, 4096), "down": (4096, 14336)},
    "70B": {"qkv": (10240, 8192), "out": (8192, 8192), "up": (57344, 8192), "down": (8192, 28672)},
}
SQUARES = (512, 768, 1024, 1536, 2048, 4096, 8192)
TOKENS = (1, 16, 64, 256, 2048, 8192)
OTHERS = {
    "short K": [(8192, 8192, 256), (4096, 4096, 512), (16384, 4096, 128)],
    "long K": [(256, 256, 16384), (512, 512, 32768), (1024, 1024, 16384)],
    "ragged": [(1000, 1000, 1000), (4000, 4104, 4072), (2999, 3001, 3003)],
}
# The batch, M, N and K, with the layout.
BATCHES = [
    (4096, 64, 64, 64, "a, b"),
    (512, 128, 128, 128, "a, b"),
    (64, 256, 256, 256, "a, b.T"),
    (128, 512, 512, 64, "a, b.T"),
    (128, 512, 64, 512, "a, b"),
    (256, 1, 1024, 128, "a, b.T"),
    (37, 200, 328, 520, "a, b"),
    (8, 32, 4096, 1024, "a, b"),
    (16, 1024, 1024, 1024, "a, b"),
]
# Take a new seed if a change to the rule was prompted by these shapes.
FRESH_COUNT, FRESH_SEED = 100, 5231


def _matrices(m: int, n: int, k: int, layout: str = "a, b.T", *batch: int) -> tuple[Tensor, ...]:
    import torch

    def matrix(name: str, rows: int, columns: int) -> Tensor:
        normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        return (
            normal(*batch, columns, rows).mT
            if f"{name}.T" in layout
            else normal(*batch, rows, columns)
        )

    return matrix("a", m, k), matrix("b", k, n), matrix("out", m, n)


def _cublas(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    import torch

    return torch.matmul(a, b, out=out)


def _case(kind: str, m: int, n: int, k: int, layout: str = "a, b.T", target: float = 0.95) -> Case:
    return Case(
        name=f"gemm bf16 {m}x{n}x{k}, {kind}",
        group="gemm bf16, named shapes",
        work=2 * m * n * k,
        unit="TFLOP/s",
        arguments=partial(_matrices, m, n, k, layout),
        contenders={"cuBLAS": _cublas, OURS: kernels.gemm},
        reference=lambda a, b, out: a[:256].double() @ b[:, :4096].double(),
        tolerance=5e-3,
        target=target,
    )


def _square_case(size: int) -> Case:
    case = _case("square", size, size, size, target=1.04 if size >= 4096 else 1.0)
    return replace(case, optional={"Triton": peers.triton_gemm(), "DeepGEMM": peers.deep_gemm_bf16})


def _batched_case(batch: int, m: int, n: int, k: int, layout: str) -> Case:
    return replace(
        _case("", m, n, k, target=1.0),
        name=f"gemm bf16 {batch} of {m}x{n}x{k}, batched {layout}",
        group="gemm bf16, batched",
        work=2 * batch * m * n * k,
        arguments=partial(_matrices, m, n, k, layout, batch),
        reference=lambda a, b, out: a[:4].double() @ b[:4].double(),
    )


def bias_gelu(tile: nv.Fragment, bias: nv.Fragment) -> nv.Fragment:
    """GELU in its tanh form, which is also what cuBLAS fuses."""
    x = tile + bias
    half = 0.5 * x
    return half + half * nv.tanh(x * (0.7978845608 + 0.0356774081 * x * x), fast=True)


def _epilogue_case(size: int) -> Case:
    import torch

    def arguments() -> tuple[Tensor, ...]:
        a, b, out = _matrices(size, size, size)
        return a, b, out[0].clone(), out

    def reference(a: Tensor, b: Tensor, bias: Tensor, out: Tensor) -> Tensor:
        return torch.nn.functional.gelu(a[:256].double() @ b.double() + bias, approximate="tanh")

    return Case(
        name=f"gemm with bias and GELU {size}x{size}x{size}",
        group="gemm with bias and GELU",
        work=2 * size**3,
        unit="TFLOP/s",
        arguments=arguments,
        contenders={
            "plain gemm": lambda a, b, bias, out: kernels.gemm(a, b, out),
            OURS: lambda a, b, bias, out: kernels.gemm(
                a, b, out, epilogue=bias_gelu, extras=[bias]
            ),
            "cuBLAS": lambda a, b, bias, out: torch._addmm_activation(bias, a, b, use_gelu=True),
        },
        reference=reference,
        tolerance=5e-3,
        target=0.95,
        yardsticks=("plain gemm",),
    )


def random_shapes(count: int, seed: int) -> list[tuple[int, int, int]]:
    """Even on a logarithmic scale: M from 1 to 16384, and N and K from 128 to 32768 in eights."""
    draw = random.Random(seed)

    def eights() -> int:
        return 8 * round(2 ** draw.uniform(4, 12))

    return [(round(2 ** draw.uniform(0, 14)), eights(), eights()) for _ in range(count)]


def cases() -> Iterator[Case]:
    yield from map(_square_case, SQUARES)
    for layout in ("a, b", "a.T, b", "a.T, b.T"):
        yield _case(f"layout {layout}", 4096, 4096, 4096, layout)
    for group, shapes in OTHERS.items():
        yield from (_case(group, *shape) for shape in shapes)
    for tokens in TOKENS:
        for model, projections in LLAMA_3.items():
            for name, (n, k) in projections.items():
                yield _case(f"Llama 3 {model} {name}", tokens, n, k)
    for shape in sorted(random_shapes(FRESH_COUNT, FRESH_SEED)):
        yield replace(_case("fresh", *shape), group="gemm bf16, fresh shapes")
    yield from (_batched_case(*each) for each in BATCHES)
    yield _epilogue_case(4096)
