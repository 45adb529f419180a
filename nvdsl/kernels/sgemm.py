"""GEMM in true f32, on the multiprocessors' own FMA units.

Every instruction that is not an FMA takes an FMA's slot, so the work is split in two. A producer
warpgroup reads operands of any layout and leaves them in shared memory with K as the slow axis.
The consumers then run one loop for all layouts: 16-byte loads, and outer products in registers.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import nvdsl as nv
from nvdsl.arrays import Array, describe
from nvdsl.kernels import operands

_RUN = 4  # the floats in one vector access
_CONSUMERS = 2
_REPACKS_FROM = 1024  # in all three extents. An aligned copy then costs less than scalar loads do


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    efficiency: float  # roughly the share of the FMA units' time that its loop uses
    stages: int = 4
    unroll: int = 16

    def cost(self, rows: int, columns: int, blocks: int) -> float:
        waves = nv.cdiv(nv.cdiv(rows, self.rows) * nv.cdiv(columns, self.columns), blocks)
        return waves * self.rows * self.columns / self.efficiency


TILINGS = (
    Tiling(128, 128, 32, 0.8),
    Tiling(64, 128, 32, 0.65),
    Tiling(64, 64, 64, 0.5),
)


def _read(source: Any, at: tuple[Any, Any], depth: int, width: int) -> Any:
    """The producer's share of a [K, M or N] tile, which is zero beyond the edges."""
    if operands.is_column_major(source):
        # Two threads share a 32-byte sector, and 16 neighbouring rows then meet in no bank.
        layout = nv.Layout.interleaved((width, depth), threads=(64, 2), run=_RUN)
        return nv.Fragment.load(layout, source.T, at[::-1]).T
    layout = nv.Layout.interleaved((depth, width), threads=(8, 16), run=_RUN)
    return nv.Fragment.load(layout, source, at)


def _outputs(rows: int, columns: int) -> Any:
    """Who sums what: each thread has one square of 4 x 4 in every 64 x 64.

    Lanes alternate between the axes, since shared memory serves neighbours that ask for the same
    16 bytes in one go.
    """
    lanes = [(2, 1, 4), (2, 0, 4), (4, 1, 8), (2, 0, 8)]
    warps = [(2, 1, 32), (4, 0, 16)]
    values = [(_RUN, 1, 1), (columns // 64, 1, 64), (_RUN, 0, 1), (rows // 64, 0, 64)]
    layout: Any = nv.Layout
    return layout((rows, columns), lanes + warps, values)


def _row(outputs: Any, stage: Any, k: Any) -> Any:
    """What this thread's outputs need of one row of a stage."""
    row = nv.Fragment.load(outputs.reduced(0), stage[k : k + 1, : outputs.shape[1]])
    return nv.vector(row.registers())


def _snake(rows: int, columns: int) -> Any:
    """The row and column of each of a thread's FMAs, to and fro.

    Each then shares an operand with the last, and need not read it from the register file again.
    """
    i, j = np.divmod(np.arange(rows * columns), columns)
    return i, np.where(i % 2, columns - 1 - j, j)


def _packed(matrix: Any) -> Any:
    if operands.is_column_major(matrix):
        return operands.packed(matrix.T).T
    return operands.packed(matrix)


@nv.jit(dynamic=True)
def _sgemm(
    a: Any, b: Any, out: Any, *, tiling: Tiling, blocks: int, repack: tuple[bool, ...]
) -> None:
    a, b = (_packed(x) if again else x for x, again in zip((a, b), repack, strict=True))
    if operands.is_column_major(out):
        a, b, out = b.T, a.T, out.T
    rows, columns, depth = tiling.rows, tiling.columns, tiling.depth
    tiles = nv.TileScheduler(out.shape, (rows, columns), blocks)
    length = a.shape[1]

    @nv.kernel(grid=tiles.grid, block=128 * (1 + _CONSUMERS), blocks_per_sm=1)
    def sgemm() -> None:
        a_stages = nv.shared((tiling.stages, depth, rows + _RUN), nv.f32)
        b_stages = nv.shared((tiling.stages, depth, columns + _RUN), nv.f32)
        ring = nv.Pipeline(tiling.stages, producers=128, consumers=_CONSUMERS, release_by="warp")

        with nv.Warpgroup(0, name="producer"):
            for m, n in tiles:
                for k in nv.range(0, length, depth):
                    a_part = _read(a.T, (k, m), depth, rows)
                    b_part = _read(b, (k, n), depth, columns)
                    stage = ring.acquire()
                    a_stages[stage.index, :, :rows] = a_part
                    b_stages[stage.index, :, :columns] = b_part
                    ring.commit(stage)

        with nv.Warpgroup(128, count=_CONSUMERS, name="consumer"):
            outputs = _outputs(rows, columns)
            i, j = _snake(rows // 16, columns // 16)
            for m, n in tiles:
                sums = nv.zeros(len(i), nv.f32)
                for _ in nv.range(0, length, depth):
                    index = ring.wait()
                    for first in nv.range(0, depth, tiling.unroll, unroll=1):
                        for step in range(tiling.unroll):
                            left = _row(outputs.transposed(), a_stages[index], first + step)
                            right = _row(outputs, b_stages[index], first + step)
                            sums = nv.fma(left[i], right[j], sums)
                    ring.release()
                # A vector store needs neighbouring registers. Adding 0 gives it copies, which
                # leaves ptxas free to put each sum in another bank than its factors.
                total = sums[np.lexsort((j, i))] + 0.0
                nv.Fragment(outputs, total.registers()).store(out, at=(m, n))

    sgemm()


def _loads_as_vectors(matrix: Array) -> bool:
    return operands.is_aligned(matrix, 0) or operands.is_aligned(matrix, 1)


def sgemm(a: Any, b: Any, out: Any) -> None:
    """`out = a @ b`, for checked f32 matrices. None is empty, and `out` overlaps neither input."""
    found, blocks = describe(out), nv.multiprocessors(out)
    rows, columns = found.shape
    if found.strides[0] == 1 != found.strides[1]:
        rows, columns = columns, rows
    tiling = min(TILINGS, key=lambda tiling: tiling.cost(rows, columns, blocks))
    is_large = min(rows, columns, describe(a).shape[1]) >= _REPACKS_FROM
    repack = tuple(is_large and not _loads_as_vectors(describe(x)) for x in (a, b))
    _sgemm(a, b, out, tiling=tiling, blocks=blocks, repack=repack)
