"""Deal the tiles of a matrix to a fixed number of blocks."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.hw.threads import Peers
from nvdsl.lang.flow.loops import Body, Range, Stopped
from nvdsl.lang.trace import current
from nvdsl.lang.values.functions import cdiv, minimum
from nvdsl.lang.values.ids import block_id, grid_dim
from nvdsl.lang.values.number import cast, where


class TileScheduler:
    """Persistent blocks over a matrix of `shape`: `for m, n in tiles` gives this block's corners.

    Make it in the host function, and launch with its `grid` and `cluster_size`. There are at
    most `blocks` blocks. A cluster takes a patch of `cluster` tiles, some of which may lie past
    the edge. Patches go down bands of `band` rows, to and fro, so that neighbours meet in L2.
    """

    def __init__(
        self,
        shape: Sequence[Any],
        tile: Sequence[int],
        blocks: int,
        *,
        cluster: Sequence[int] = (1, 1),
        band: int = 8,
    ) -> None:
        self.tile, self.cluster, self.band = tuple(tile), tuple(cluster), band
        if not len(shape) == len(self.tile) == len(self.cluster) == 2:
            raise TraceError(
                f"{tuple(shape)}, {self.tile} and {self.cluster} must each have two extents"
            )
        if min(*self.tile, *self.cluster, band, blocks) < 1:
            raise TraceError("a scheduler's tile, cluster, band and blocks must be at least 1")
        self.cluster_size = cluster[0] * cluster[1]
        self.same_columns = Peers(cluster[0])  # these need the same part of B
        self.same_rows = Peers(cluster[1], stride=cluster[0])  # and these, of A
        self._rows, self._columns = (cdiv(shape[i], tile[i] * cluster[i]) for i in range(2))
        self.patches = self._rows * self._columns
        self.grid = minimum(self.patches, max(blocks // self.cluster_size, 1)) * self.cluster_size
        self._turns: tuple[Any, int] = (0, 1)

    def __getitem__(self, turns: slice) -> TileScheduler:
        """`tiles[i::n]` is every n-th of this block's tiles, for consumers that take turns."""
        if not isinstance(turns, slice) or turns.stop is not None:
            raise TraceError(f"a scheduler takes a slice such as [i::2], not {turns!r}")
        part = copy.copy(self)
        part._turns = (0 if turns.start is None else turns.start, turns.step or 1)
        return part

    def _range(self) -> Range:
        first, step = self._turns
        clusters = grid_dim.x // self.cluster_size
        start = block_id.x // self.cluster_size + first * clusters
        return Range(start, self.patches, clusters * step, unroll=1)

    def count(self) -> Any:
        """How many tiles this block has."""
        return self._range().count()

    def corner(self, patch: Any) -> tuple[Any, Any]:
        """The first row and column of this block's tile in patch number `patch`."""
        # Unsigned division needs no correction towards the floor.
        patch, rows, columns = (cast(x, dtypes.u32) for x in (patch, self._rows, self._columns))
        band, within = divmod(patch, self.band * columns)
        height = minimum(rows - band * self.band, self.band)
        column, row = divmod(within, height)
        column = where(band % 2 == 1, columns - 1 - column, column)
        row, column = (cast(x, current().integer) for x in (band * self.band + row, column))
        return (
            (row * self.cluster[0] + self.same_columns.index) * self.tile[0],
            (column * self.cluster[1] + self.same_rows.index) * self.tile[1],
        )

    def trace_loop(self, body: Body, stopped: Stopped = None) -> None:
        self._range().trace_loop(lambda patch: body(self.corner(patch)), stopped)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._range())
