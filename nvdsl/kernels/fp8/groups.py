"""Groups of consecutive rows, whose sizes only the device knows, dealt out in tiles."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import nvdsl as nv

_BAND_TILES = 16


class GroupTile(NamedTuple):
    """A tile's corner, and its group. Its rows from `end` on belong to later groups."""

    m: Any
    n: Any
    group: Any
    end: Any


class GroupScheduler:
    """`nv.TileScheduler` over one group after another, with the blocks' turns running on.

    `offsets` holds each group's end row. An offset below an earlier one counts as that one, and
    one past the last row as the last. With None, all rows are one group.
    """

    def __init__(
        self, shape: Sequence[Any], offsets: Any, tile: Sequence[int], cluster: Sequence[int]
    ) -> None:
        self._rows, self._columns = shape
        self._offsets, self._tile, self._cluster = offsets, tile, cluster
        # Each group after the first may start one more row of patches.
        spare = 0 if offsets is None else (offsets.shape[0] - 1) * tile[0] * cluster[0]
        self._most = most = self._tiles_of(self._rows + spare)
        self.grid, self.cluster_size = most.grid, most.cluster_size
        self.same_rows, self.same_columns = most.same_rows, most.same_columns

    def _tiles_of(self, rows: Any) -> Any:
        shape, band = (rows, self._columns), _BAND_TILES // self._cluster[0]
        blocks = nv.multiprocessors()
        return nv.TileScheduler(shape, self._tile, blocks, cluster=self._cluster, band=band)

    def for_each(self, visit: Callable[[GroupTile], None]) -> Any:
        """Visit this block's tiles. Return the row at which the last group ends."""
        if self._offsets is None:
            for m, n in self._most:
                visit(GroupTile(m, n, 0, self._rows))
            return self._rows
        clusters = nv.grid_dim.x // self.cluster_size
        start, turn = 0, nv.block_id.x // self.cluster_size
        for group in nv.range(self._offsets.shape[0], unroll=1):
            end = nv.minimum(nv.maximum(self._offsets[group], start), self._rows)
            tiles = self._tiles_of(end - start)
            while turn < tiles.patches:
                m, n = tiles.corner(turn)
                visit(GroupTile(start + m, n, group, end))
                turn += clusters
            start, turn = end, turn - tiles.patches
        return start
