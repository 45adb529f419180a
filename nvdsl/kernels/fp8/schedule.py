"""Which tiles each block computes: group after group, or with some trimmed to even out the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import nvdsl as nv
from nvdsl.kernels.fp8.tiling import TRIM, Tiling, cut_evenly


class Work(NamedTuple):
    """A tile's corner, and its group. Its rows from `end` on belong to later groups."""

    m: Any
    n: Any
    group: Any
    end: Any
    trimmed: Any = False


Visit = Callable[[Work], None]


class Schedule:
    """One `nv.TileScheduler` after another, with the blocks' turns running on.

    `offsets` holds each group's end row. An offset below an earlier one counts as that one, and
    one past the last row as the last. With None, all rows are one group.
    """

    def __init__(self, shape: Sequence[Any], offsets: Any, tiling: Tiling, blocks: int) -> None:
        self._rows, self._columns = shape
        self._offsets, self._tiling, self._blocks = offsets, tiling, blocks
        if tiling.trims:
            self._cut = cut_evenly(self._rows, self._columns, tiling, blocks)
            self._most = self._tiles_of(self._rows, self._cut.upper.tiles * tiling.columns)
        else:
            # Each group after the first may start one more row of patches.
            spare = 0 if offsets is None else (offsets.shape[0] - 1) * tiling.patch_rows
            self._most = self._tiles_of(self._rows + spare, self._columns)
        self.grid, self.cluster_size = self._most.grid, self._most.cluster_size
        self.same_rows, self.same_columns = self._most.same_rows, self._most.same_columns

    def _tiles_of(self, *shape: Any) -> Any:
        tile, cluster = (self._tiling.rows, self._tiling.columns), self._tiling.cluster
        return nv.TileScheduler(shape, tile, self._blocks, cluster=cluster, band=self._tiling.band)

    def for_each(self, visit: Visit) -> Any:
        """Visit this block's tiles. Return the row at which the last group ends."""
        if self._offsets is not None:
            return self._by_groups(visit)
        if self._tiling.trims:
            self._trimmed_last(visit)
        else:
            for m, n in self._most:
                visit(Work(m, n, 0, self._rows))
        return self._rows

    def _take_turns(self, tiles: Any, turn: Any, visit: Callable[[Any, Any], None]) -> Any:
        """Visit this block's corners from patch number `turn` on. Return its turn in the next."""
        while turn < tiles.patches:
            visit(*tiles.corner(turn))
            turn += nv.grid_dim.x // self.cluster_size
        return turn - tiles.patches

    def _by_groups(self, visit: Visit) -> Any:
        start, turn = 0, nv.block_id.x // self.cluster_size
        for group in nv.range(self._offsets.shape[0], unroll=1):
            end = nv.minimum(nv.maximum(self._offsets[group], start), self._rows)
            start, turn = end, self._visit_group(visit, turn, group, start, end)
        return start

    def _visit_group(self, visit: Visit, turn: Any, group: Any, start: Any, end: Any) -> Any:
        tiles = self._tiles_of(end - start, self._columns)
        return self._take_turns(tiles, turn, lambda m, n: visit(Work(start + m, n, group, end)))

    def _trimmed_last(self, visit: Visit) -> None:
        """Whole tiles come first, so that the trimmed ones spread evenly over the blocks."""
        turn = nv.block_id.x // self.cluster_size
        for part in nv.range(4, unroll=1):
            turn = self._visit_part(visit, turn, trimmed=part >= 2, lower=part % 2 == 1)

    def _visit_part(self, visit: Visit, turn: Any, trimmed: Any, lower: Any) -> Any:
        tiling, (upper, below) = self._tiling, self._cut
        rows, tiles, narrow = (nv.where(lower, *pair) for pair in zip(below, upper, strict=True))
        top, whole = nv.where(lower, upper.rows * tiling.patch_rows, 0), tiles - narrow
        count = nv.where(trimmed, narrow, whole)

        def in_part(m: Any, n: Any) -> None:
            left = nv.where(trimmed, whole * tiling.columns + n - n // tiling.columns * TRIM, n)
            visit(Work(top + m, left, 0, self._rows, trimmed))

        part = self._tiles_of(rows * tiling.patch_rows, count * tiling.columns)
        return self._take_turns(part, turn, in_part)
