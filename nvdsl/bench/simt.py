"""Kernels without tensor cores: f32 GEMM against cuBLAS, and two plain ones against a copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import nvdsl as nv
from nvdsl import kernels
from nvdsl.bench.case import OURS, Case


@nv.jit(dynamic=True)
def saxpy(x: Any, y: Any, out: Any, alpha: Any, *, threads: int = 256) -> None:
    """Four elements, which is one 16-byte access, for each thread."""
    x, y, out = x.aligned(), y.aligned(), out.aligned()

    @nv.kernel(grid=nv.cdiv(x.shape[0], 4 * threads), block=threads)
    def kernel() -> None:
        at = 4 * (nv.block_id.x * threads + nv.thread_id.x)
        (alpha * x.load(4, at) + y.load(4, at)).store(out, at)

    kernel()


@nv.jit(dynamic=True)
def transpose(x: Any, out: Any, *, side: int = 64, threads: int = 256) -> None:
    """A square goes through shared memory, so that both reads and writes run along rows."""
    layout = nv.Layout.interleaved((side, side), threads=(4 * threads // side, side // 4), run=4)

    @nv.kernel(grid=(nv.cdiv(x.shape[0], side), nv.cdiv(x.shape[1], side)), block=threads)
    def kernel() -> None:
        top, left = nv.block_id.x * side, nv.block_id.y * side
        square = nv.shared((side, side + 1), x.dtype)[:, :side]  # the odd pitch spreads the banks
        square[...] = nv.Fragment.load(layout, x, at=(top, left))
        nv.sync_block()
        nv.Fragment.load(layout, square.T).store(out, at=(left, top))

    kernel()


def _sgemm_case(m: int, n: int, k: int, transposed: str, target: float | None) -> Case:
    import torch

    def matrix(name: str, rows: int, columns: int) -> Any:
        if name in transposed:
            return torch.randn(columns, rows, device="cuda").T
        return torch.randn(rows, columns, device="cuda")

    def cublas(a: Any, b: Any, out: Any) -> Any:
        torch.backends.cuda.matmul.allow_tf32 = False
        return torch.matmul(a, b, out=out)

    return Case(
        name=f"gemm f32 {m}x{n}x{k}" + "".join(f", {name}.T" for name in transposed),
        group="gemm f32",
        work=2 * m * n * k,
        unit="TFLOP/s",
        arguments=lambda: (matrix("a", m, k), matrix("b", k, n), matrix("c", m, n)),
        contenders={"cuBLAS": cublas, OURS: lambda a, b, out: kernels.gemm(a, b, out=out)},
        reference=lambda a, b, out: a[:256].double() @ b.double(),
        tolerance=5e-6,
        target=target,
    )


def _streaming_cases(side: int) -> Iterator[Case]:
    """The peer is a copy that moves as many bytes, within the same arrays."""
    import torch

    size = side * side

    def run_saxpy(both: Any, out: Any) -> Any:
        saxpy(both[:size], both[size:], out[:size], 2.0)
        return out[:size]

    def run_transpose(x: Any, out: Any) -> Any:
        transpose(x, out)
        return out

    yield Case(
        name=f"saxpy f32 {size}",
        group="saxpy and transpose",
        work=12 * size,
        unit="TB/s",
        arguments=lambda: tuple(torch.randn(n, device="cuda") for n in (2 * size, size * 3 // 2)),
        contenders={"copy": lambda both, out: out.copy_(both[: len(out)]), OURS: run_saxpy},
        reference=lambda both, out: 2 * both[:size].double() + both[size:],
        tolerance=1e-7,
        target=0.95,
        yardsticks=("copy",),
    )
    yield Case(
        name=f"transpose f32 {side}x{side}",
        group="saxpy and transpose",
        work=8 * size,
        unit="TB/s",
        arguments=lambda: tuple(torch.randn(side, side, device="cuda") for _ in range(2)),
        contenders={"copy": lambda x, out: out.copy_(x), OURS: run_transpose},
        reference=lambda x, out: x.T,
        tolerance=0,
        target=0.9,
        yardsticks=("copy",),
    )


def cases() -> Iterator[Case]:
    yield _sgemm_case(4096, 4096, 4096, "b", 0.85)
    yield _sgemm_case(4096, 4096, 4096, "", 0.85)
    yield _sgemm_case(1024, 1024, 1024, "b", None)
    yield _sgemm_case(4001, 4003, 4005, "b", None)
    yield from _streaming_cases(8192)
