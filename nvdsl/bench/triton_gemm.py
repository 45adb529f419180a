"""A peer: the plain TMA GEMM that a Triton user would write, for `a @ b.T`."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

_DEPTH, _BAND = 64, 8


@triton.jit
def _kernel(a, b, out, down, across, steps, BAND: tl.constexpr):  # type: ignore[no-untyped-def]
    rows: tl.constexpr = a.block_shape[0]
    columns: tl.constexpr = b.block_shape[0]
    band, within = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    height = tl.minimum(down - band * BAND, BAND)
    m, n = (band * BAND + within % height) * rows, within // height * columns
    total = tl.zeros((rows, columns), tl.float32)
    for step in range(steps):
        k = step * a.block_shape[1]
        total = tl.dot(a.load([m, k]), b.load([n, k]).T, total)
    out.store([m, n], total.to(tl.bfloat16))


def gemm(a: Any, b: Any, out: Any, tile: tuple[int, int] = (128, 256)) -> Any:
    down, across = map(triton.cdiv, out.shape, tile)
    boxes = ([tile[0], _DEPTH], [tile[1], _DEPTH], list(tile))
    maps = map(TensorDescriptor.from_tensor, (a, b.T, out), boxes)
    steps = triton.cdiv(a.shape[1], _DEPTH)
    _kernel[(down * across,)](*maps, down, across, steps, _BAND, num_warps=8, num_stages=3)
    return out
