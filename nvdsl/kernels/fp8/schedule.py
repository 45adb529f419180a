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


class Schedule(nv.TileScheduler):
    """`ends` holds each group's end row. With None, all rows are one group."""

    def __init__(self, shape: Sequence[Any], ends: Any, tiling: Tiling, blocks: int) -> None:
        (rows, columns), tile, self._tiling = shape, (tiling.rows, tiling.columns), tiling
        if tiling.trims:
            self._cut = cut_evenly(rows, columns, tiling, blocks)
            shape = rows, self._cut.upper.tiles * tiling.columns
        super().__init__(shape, tile, blocks, cluster=tiling.cluster, band=tiling.band, ends=ends)

    def for_each(self, visit: Visit) -> Any:
        """Visit this block's tiles. Return the row at which the last group ends."""

        def in_group(work: tuple[Any, ...]) -> None:
            group, start, end, m, n = work
            visit(Work(start + m, n, group, end))

        if self.ends is not None:
            return self.visit_groups(in_group)
        if self._tiling.trims:
            # Whole tiles come first, so that the trimmed ones spread evenly over the blocks.
            job = nv.block_id.x // self.cluster_size
            for part in nv.range(4, unroll=1):
                job = self._visit_part(visit, job, trimmed=part >= 2, lower=part % 2 == 1)
        else:
            for m, n in self:
                visit(Work(m, n, 0, self.shape[0]))
        return self.shape[0]

    def _visit_part(self, visit: Visit, job: Any, trimmed: Any, lower: Any) -> Any:
        tiling, (upper, below) = self._tiling, self._cut
        rows, tiles, narrow = (nv.where(lower, *pair) for pair in zip(below, upper, strict=True))
        top, whole = nv.where(lower, upper.rows * tiling.patch_rows, 0), tiles - narrow
        count = nv.where(trimmed, narrow, whole)

        def in_part(corner: tuple[nv.Integer, ...]) -> None:
            m, n = corner
            left = nv.where(trimmed, whole * tiling.columns + n - n // tiling.columns * TRIM, n)
            visit(Work(top + m, left, 0, self.shape[0], trimmed))

        return self.visit(job, self.part(rows * tiling.patch_rows, count * tiling.columns), in_part)
