"""GEMM in true f32, on the multiprocessors' own FMA units.

Every instruction that is not an FMA takes an FMA's slot, so the work is split in two. A producer
warpgroup reads operands of any layout and leaves them in shared memory with K as the slow axis.
The consumers then run one loop for all layouts: 16-byte loads, and outer products in registers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

import nvdsl as nv
from nvdsl.kernels import operands

_RUN = 4  # the floats in one vector access
_CONSUMERS = 2
REPACKS_FROM = 1024  # in all three extents. An aligned copy then costs less than scalar loads do


@dataclass(frozen=True)
class FmaTiling:
    rows: int
    columns: int
    tile_k: int
    efficiency: float  # roughly the share of the FMA units' time that its loop uses
    stages: int = 4
    unroll: int = 16


TILINGS = (
    FmaTiling(128, 128, 32, 0.8),
    FmaTiling(64, 128, 32, 0.65),
    FmaTiling(64, 64, 64, 0.5),
)


def _read(
    source: nv.Array, at: tuple[nv.Integer, nv.Integer], tile_k: int, width: int
) -> nv.Fragment:
    """The producer's share of a [K, M or N] tile, which is zero beyond the edges."""
    if operands.is_column_major(source):
        # Two threads share a 32-byte sector, and 16 neighbouring rows then meet in no bank.
        layout = nv.Layout.interleaved((width, tile_k), threads=(64, 2), run=_RUN)
        return nv.Fragment.load(layout, source.T, at[::-1]).T
    layout = nv.Layout.interleaved((tile_k, width), threads=(8, 16), run=_RUN)
    return nv.Fragment.load(layout, source, at)


def _outputs(rows: int, columns: int) -> nv.Layout:
    """Who sums what: each thread has one square of 4 x 4 in every 64 x 64.

    Lanes alternate between the axes, since shared memory serves neighbours that ask for the same
    16 bytes in one go.
    """
    lanes = [(2, 1, 4), (2, 0, 4), (4, 1, 8), (2, 0, 8)]
    warps = [(2, 1, 32), (4, 0, 16)]
    values = [(_RUN, 1, 1), (columns // 64, 1, 64), (_RUN, 0, 1), (rows // 64, 0, 64)]
    return nv.Layout((rows, columns), lanes + warps, values)  # type: ignore[arg-type]


def _row(outputs: nv.Layout, stage: nv.Array, k: nv.Integer) -> nv.Fragment:
    """What this thread's outputs need of one row of a stage."""
    row = nv.Fragment.load(outputs.reduced(0), stage[k : k + 1, : outputs.shape[1]])
    return nv.vector(row.registers())


def _snake(rows: int, columns: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The row and column of each of a thread's FMAs, to and fro.

    Each then shares an operand with the last, and need not read it from the register file again.
    """
    i, j = np.divmod(np.arange(rows * columns), columns)
    return i, np.where(i % 2, columns - 1 - j, j)


def multiply(
    a: nv.Array, b: nv.Array, out: nv.Array, tiling: FmaTiling, epilogue: nv.Epilogue
) -> None:
    """`out = epilogue(a @ b)`, from a host function. The batch axes of `a` and `b` broadcast."""
    if operands.is_column_major(out):
        a, b, out = (operands.transposed(x) for x in (b, a, out))
        epilogue = replace(epilogue, transposed=True)
    rows, columns, tile_k = tiling.rows, tiling.columns, tiling.tile_k
    tiles = nv.TileScheduler(out.shape, (rows, columns), nv.multiprocessors())
    length = a.shape[-1]

    @nv.kernel(grid=tiles.grid, block=128 * (1 + _CONSUMERS), blocks_per_sm=1)
    def sgemm() -> None:
        a_stages = nv.shared((tiling.stages, tile_k, rows + _RUN), nv.f32)
        b_stages = nv.shared((tiling.stages, tile_k, columns + _RUN), nv.f32)
        pipeline = nv.Pipeline(
            tiling.stages, producers=128, consumers=_CONSUMERS, release_by="warp"
        )

        with nv.Warpgroup(0, name="producer"):
            for *batch, m, n in tiles:
                a_matrix, b_matrix = (x[(*operands.broadcast_index(x, batch), ...)] for x in (a, b))
                for k in nv.range(0, length, tile_k):
                    a_part = _read(a_matrix.T, (k, m), tile_k, rows)
                    b_part = _read(b_matrix, (k, n), tile_k, columns)
                    stage = pipeline.acquire()
                    a_stages[stage.index, :, :rows] = a_part
                    b_stages[stage.index, :, :columns] = b_part
                    pipeline.commit(stage)

        with nv.Warpgroup(128, count=_CONSUMERS, name="consumer"):
            outputs = _outputs(rows, columns)
            i, j = _snake(rows // 16, columns // 16)
            for *batch, m, n in tiles:
                sums = nv.zeros(len(i), nv.f32)
                for _ in nv.range(0, length, tile_k):
                    index = pipeline.wait()
                    for first in nv.range(0, tile_k, tiling.unroll, unroll=1):
                        for step in range(tiling.unroll):
                            left = _row(outputs.transposed(), a_stages[index], first + step)
                            right = _row(outputs, b_stages[index], first + step)
                            sums = nv.fma(left[i], right[j], sums)
                    pipeline.release()
                # A vector store needs neighbouring registers. Adding 0 gives it copies, which
                # leaves ptxas free to put each sum in another bank than its factors.
                total = sums[np.lexsort((j, i))] + 0.0
                result = epilogue.apply(nv.Fragment(outputs, total.registers()), (*batch, m, n))
                result.store(out[(*batch, ...)], at=(m, n))

    sgemm()


def choose(rows: int, columns: int, depth: int, batch: int, axis: int, blocks: int) -> FmaTiling:
    """The tiling whose busiest block ends first, for a result that is contiguous along `axis`."""
    rows, columns = (columns, rows) if axis == -2 else (rows, columns)

    def time(tiling: FmaTiling) -> float:
        tiles = batch * nv.cdiv(rows, tiling.rows) * nv.cdiv(columns, tiling.columns)
        return nv.cdiv(tiles, blocks) * tiling.rows * tiling.columns / tiling.efficiency

    return min(TILINGS, key=time)
