"""The persistent kernel behind `scaled_gemm` and `grouped_gemm`.

One warp streams tiles of A and B through a ring, and another stages each tile's scales. Two
warpgroups multiply, 64 rows each, then scale their rows and write them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import nvdsl as nv
from nvdsl.kernels.groups import GroupScheduler, GroupTile

ROWS = 64  # of one warpgroup
TILE_M = 2 * ROWS
STEP_BYTES = 128  # of K in one stage
PIECE = 64  # the columns that leave at a time
_PARTIAL_COLUMNS = 128  # a partial sum as wide as this fits in registers beside the total
_RING_BYTES = 192 * 1024
_WARP = 32

Pieces = Iterable[tuple[int, Any]]  # fragments, each with its first column in the tile


@dataclass(frozen=True)
class Tiling:
    """A tile's width, and a cluster's extents in tiles."""

    columns: int
    cluster: tuple[int, int]

    @property
    def stages(self) -> int:
        return _RING_BYTES // ((TILE_M + self.columns) * STEP_BYTES)


class _Operands:
    """The ring of tiles of A and B."""

    def __init__(self, a_tma: Any, b_tma: Any, steps: int, tiling: Tiling) -> None:
        self.a_tma, self.b_tma, self.steps, self.tiling = a_tma, b_tma, steps, tiling
        self.a_tiles = a_tma.shared_tiles(tiling.stages, name="a_tiles")
        self.b_tiles = b_tma.shared_tiles(tiling.stages, name="b_tiles")
        self.ring = nv.Pipeline(tiling.stages, consumers=2, multicast=True, name="operands")

    def load(self, tile: GroupTile) -> None:
        for step in nv.range(self.steps, unroll=1):
            k, stage = step * self.a_tiles.shape[-1], self.ring.acquire()
            self.a_tma.load(self.a_tiles[stage.index], stage, at=(tile.m, k))
            self.b_tma.load(self.b_tiles[stage.index], stage, at=(tile.group, k, tile.n))
            self.ring.commit(stage)

    def _next(self, top: Any) -> tuple[Any, Any]:
        index = self.ring.wait()
        return self.a_tiles[index, top : top + ROWS], self.b_tiles[index]

    def multiply(self, top: Any) -> list[Any]:
        """The product's rows from `top` on, summed in the tensor cores."""
        product = nv.matmul_async(*self._next(top))
        for _ in nv.range(1, self.steps, unroll=1):
            a, b = self._next(top)
            product += a @ b
            self.ring.release()
        total = product.wait()
        self.ring.release()
        return [total]

    def multiply_accurately(self, top: Any) -> list[Any]:
        """The same in parts side by side, with each step's product added in full f32.

        While this warpgroup adds, the other one has the tensor cores.
        """
        columns = self.tiling.columns
        width = min(columns, _PARTIAL_COLUMNS)
        zeros = nv.Fragment.full(nv.Layout.accumulator(ROWS, width), 0, nv.f32)
        totals = [zeros] * (columns // width)
        for _ in nv.range(self.steps, unroll=1):
            a, b = self._next(top)
            for part, left in enumerate(range(0, columns, width)):
                partial = nv.matmul_async(a, b[:, left : left + width]).wait()
                if left + width == columns:
                    self.ring.release()
                totals[part] += partial
        return totals

    def pass_over(self) -> None:
        """Give back a tile's stages unread."""
        for _ in nv.range(self.steps, unroll=1):
            self.ring.wait()
            nv.sync_warpgroup()  # one thread releases for all, so none may still be waiting
            self.ring.release()


class _Scales:
    """One tile's scales, which reach shared memory while its product is computed."""

    def __init__(self, scale_a: Any, scale_b: Any, columns: int) -> None:
        self.scale_a, self.scale_b = scale_a, scale_b
        self.of_rows = nv.shared(TILE_M, nv.f32, name="row_scales")
        self.of_columns = nv.shared(columns, nv.f32, name="column_scales")
        self.ring = nv.Pipeline(1, consumers=2, producers=_WARP, release_by="warp", name="scales")

    def load(self, tile: GroupTile) -> None:
        """One warp calls it. Past an edge, where nothing is stored, the last scale repeats."""
        moves = [
            (staged, i, given[nv.minimum(first + i, given.shape[0] - 1)])
            for staged, given, first in (
                (self.of_rows, self.scale_a, tile.m),
                (self.of_columns, self.scale_b[tile.group], tile.n),
            )
            for i in [nv.lane_id() + start for start in range(0, len(staged), _WARP)]
        ]
        stage = self.ring.acquire()
        for staged, i, scale in moves:
            staged[i] = scale
        self.ring.commit(stage)

    def apply(self, pieces: Pieces, top: Any) -> Pieces:
        """Wait for the scales. Each piece is multiplied only when it is asked for."""
        self.ring.wait()
        of_rows = self.of_rows[top : top + ROWS, None]
        return ((i, piece * self.of_columns[i : i + PIECE] * of_rows) for i, piece in pieces)


def _pieces(parts: list[Any]) -> Pieces:
    """Cut up fragments that lie side by side."""
    cut = [part[:, i : i + PIECE] for part in parts for i in range(0, part.shape[1], PIECE)]
    return [(i * PIECE, piece) for i, piece in enumerate(cut)]


def zero_rows(out: Any, first: Any, thread: Any, threads: int) -> None:
    """In a kernel: `threads` threads of each block clear its share of the rows from `first` on."""
    zeros = nv.Fragment.full(nv.Layout.private(1, 8), 0, out.dtype)
    for row in nv.range(first + nv.block_id.x, out.shape[0], nv.grid_dim.x, unroll=1):
        for column in nv.range(thread * 8, out.shape[1], threads * 8, unroll=1):
            zeros.store(out, at=(row, column))


def launch(
    a: Any,
    b: Any,
    offsets: Any,
    scale_a: Any,
    scale_b: Any,
    out: Any,
    *,
    tiling: Tiling,
    accurate: bool,
) -> None:
    """In a host function, for `a` [M, K], `b` [G, K, N] and an `out` that all suit TMA."""
    depth = STEP_BYTES // a.dtype.itemsize
    tiles = GroupScheduler(out.shape, offsets, (TILE_M, tiling.columns), tiling.cluster)
    a_tma = nv.TMA.tiled(a, (TILE_M, depth), multicast=tiles.same_rows)
    b_tma = nv.TMA.tiled(b, (depth, tiling.columns), multicast=tiles.same_columns)
    out_tma = nv.TMA.tiled(out, (ROWS, PIECE))

    @nv.kernel(grid=tiles.grid, block=384, cluster=tiles.cluster_size, early_launch=True)
    def scaled_gemm() -> None:
        if nv.thread_rank() == _WARP:
            for tma in (a_tma, b_tma, out_tma):
                tma.prefetch()
        operands = _Operands(a_tma, b_tma, nv.cdiv(a.shape[1], depth), tiling)
        scales = None if scale_a is None else _Scales(scale_a, scale_b, tiling.columns)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

        with nv.Warpgroup(0, register_size=40, name="producer"):
            if nv.elect():
                tiles.for_each(operands.load)
                operands.ring.drain()
            if scales is not None and nv.warp_id() == 1:
                tiles.for_each(scales.load)

        with nv.Warpgroup(128, register_size=232, count=2) as consumer:
            top = ROWS * consumer.index
            writer = nv.TileWriter(out_tma)
            multiply = operands.multiply_accurately if accurate else operands.multiply

            def compute(tile: GroupTile) -> None:
                row, pieces = tile.m + top, _pieces(multiply(top))
                for left, piece in pieces if scales is None else scales.apply(pieces, top):
                    # TMA stops at the array's edges, but not at a group's.
                    if offsets is None or row + ROWS <= tile.end:
                        writer.write(piece, at=(row, tile.n + left))
                    else:
                        piece.store(out[: tile.end], at=(row, tile.n + left))

            def consume(tile: GroupTile) -> None:
                if tile.m + top < tile.end:
                    compute(tile)
                else:
                    operands.pass_over()
                    if scales is not None:
                        scales.ring.wait()
                if scales is not None:
                    scales.ring.release()

            end = tiles.for_each(consume)
            if offsets is not None:
                zero_rows(out, end, nv.thread_rank() - 128, 256)
            writer.drain()

    scaled_gemm()
