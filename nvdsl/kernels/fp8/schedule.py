"""Which tiles each block computes: group after group, or with some trimmed to even out the work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.fp8.block_tiling import BlockTiling
from nvdsl.kernels.fp8.tiling import TRIM, RowTiling, cut_evenly


class GroupTile(NamedTuple):
    """A tile's corner, and its group. Its rows from `end` on belong to later groups."""

    m: nv.Integer
    n: nv.Integer
    group: nv.Integer
    end: nv.Integer
    trimmed: nv.Boolean = False


Visit = Callable[[GroupTile], None]


class Schedule(nv.TileScheduler):
    """`ends` holds each group's end row. With None, all rows are one group."""

    def __init__(
        self,
        shape: Sequence[nv.Integer],
        ends: nv.Array | None,
        tiling: RowTiling | BlockTiling,
        blocks: int,
    ) -> None:
        (rows, columns), tile, self._tiling = shape, (tiling.rows, tiling.columns), tiling
        self._cut = None
        if isinstance(tiling, RowTiling) and tiling.trims:
            self._cut = cut_evenly(rows, columns, tiling, blocks)
            shape = rows, self._cut.upper.tiles * tiling.columns
        super().__init__(shape, tile, blocks, cluster=tiling.cluster, band=tiling.band, ends=ends)

    def for_each(self, visit: Visit) -> nv.Integer:
        """Visit this block's tiles. Return the row at which the last group ends."""

        def in_group(work: tuple[nv.Integer, ...]) -> None:
            group, start, end, m, n = work
            visit(GroupTile(start + m, n, group, end))

        if self.ends is not None:
            return self.visit_groups(in_group)
        if self._cut is not None:
            # Whole tiles come first, so that the trimmed ones spread evenly over the blocks.
            job: nv.Integer = nv.block_id.x // self.cluster_size
            for part in nv.range(4, unroll=1):
                job = self._visit_part(visit, job, trimmed=part >= 2, lower=part % 2 == 1)
        else:
            for m, n in self:
                visit(GroupTile(m, n, 0, self.shape[0]))
        return self.shape[0]

    def _visit_part(
        self, visit: Visit, job: nv.Integer, trimmed: nv.Boolean, lower: nv.Boolean
    ) -> nv.Integer:
        assert self._cut is not None
        tiling, (upper, below) = self._tiling, self._cut
        rows, tiles, narrow = (nv.where(lower, *pair) for pair in zip(below, upper, strict=True))
        top, whole = (
            nv.where(lower, upper.rows * tiling.rows * tiling.cluster[0], 0),
            tiles - narrow,
        )
        count = nv.where(trimmed, narrow, whole)

        def in_part(corner: tuple[nv.Integer, ...]) -> None:
            m, n = corner
            left = nv.where(trimmed, whole * tiling.columns + n - n // tiling.columns * TRIM, n)
            visit(GroupTile(top + m, left, 0, self.shape[0], trimmed))

        return self.visit(
            job, self.part(rows * tiling.rows * tiling.cluster[0], count * tiling.columns), in_part
        )
