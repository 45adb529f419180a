"""A peer: TMA GEMMs in Triton, for `a @ b.T`, and the choice of the fastest for a shape."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import nvdsl as nv
from nvdsl import timing


class TritonConfig(NamedTuple):
    rows: int
    columns: int
    depth: int = 64
    warps: int = 8
    stages: int = 3
    persistent: bool = False


_CANDIDATES = (
    TritonConfig(128, 256, persistent=True),
    TritonConfig(128, 128, warps=4, stages=5, persistent=True),
    TritonConfig(128, 128, warps=4),
    TritonConfig(64, 128, 128, warps=4, stages=4),
    TritonConfig(64, 32, 128, warps=4, stages=4),
)


@triton.jit
def _tile(a, b, out, down, across, steps, tile):  # type: ignore[no-untyped-def]
    rows: tl.constexpr = a.block_shape[0]
    columns: tl.constexpr = b.block_shape[0]
    band, within = tile // (8 * across), tile % (8 * across)  # of eight rows of tiles
    height = tl.minimum(down - band * 8, 8)
    m, n = (band * 8 + within % height) * rows, within // height * columns
    total = tl.zeros((rows, columns), tl.float32)
    for step in range(steps):
        k = step * a.block_shape[1]
        total = tl.dot(a.load([m, k]), b.load([n, k]).T, total)
    out.store([m, n], total.to(tl.bfloat16))


@triton.jit
def _plain(a, b, out, down, across, steps):  # type: ignore[no-untyped-def]
    _tile(a, b, out, down, across, steps, tl.program_id(0))


@triton.jit
def _persistent(a, b, out, down, across, steps):  # type: ignore[no-untyped-def]
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        _tile(a, b, out, down, across, steps, tile)


def gemm(a: Any, b: Any, out: Any, config: TritonConfig) -> Any:
    rows, columns, depth, warps, stages, persistent = config
    down, across = map(triton.cdiv, out.shape, (rows, columns))
    boxes = ([rows, depth], [columns, depth], [rows, columns])
    maps = map(TensorDescriptor.from_tensor, (a, b.T, out), boxes)
    blocks = min(down * across, nv.multiprocessors(out)) if persistent else down * across
    kernel = (_persistent if persistent else _plain)[(blocks,)]
    kernel(*maps, down, across, triton.cdiv(a.shape[1], depth), num_warps=warps, num_stages=stages)
    return out


def tuned() -> Callable[[Any, Any, Any], Any]:
    """A GEMM for one shape. Its first call times the candidates, and keeps the fastest."""
    candidates = {str(config): partial(gemm, config=config) for config in _CANDIDATES}
    fastest: list[str] = []

    def run(*arguments: Any) -> Any:
        if not fastest:
            times = timing.compare(candidates, timing.rotation(*arguments), rounds=3)
            fastest.append(min(times, key=lambda name: times[name].seconds))
        return candidates[fastest[0]](*arguments)

    return run
