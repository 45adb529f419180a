"""Moving the last row and column of tiles inside the matrix.

TMA takes several times as long to fill a row with zeros as to load one, which a tile that
hangs over the edge pays at every step of K. Moved back, it overlaps its neighbours instead, and
they stop writing where it starts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.matmul.config import ITEM_BYTES, Config
from nvdsl.kernels.operands import ALIGNMENT, is_column_major


class TilePlace(NamedTuple):
    """Where a tile is computed, and whether it is the last one down and across."""

    batch: Sequence[nv.Integer]
    m: nv.Integer
    n: nv.Integer
    is_last: tuple[nv.Boolean, nv.Boolean]
    exists: nv.Boolean  # a cluster may reach a whole tile past the edge


def _last_start(extent: nv.Integer, tile: int, is_contiguous: bool) -> nv.Integer:
    step = ALIGNMENT // ITEM_BYTES if is_contiguous else 1
    return nv.maximum(nv.cdiv(extent - tile, step) * step, 0)


class Edges:
    """Make it in the host function."""

    def __init__(self, a: nv.Array, b: nv.Array, out: nv.Array, config: Config) -> None:
        self._shape = out.shape[-2:]
        down = is_column_major(a) or out.static_strides[-1] != 1
        across = not is_column_major(b) or out.static_strides[-1] == 1
        tile = config.rows, config.columns
        self._last = tuple(map(_last_start, self._shape, tile, (down, across)))

    def place(self, corner: Sequence[nv.Integer]) -> TilePlace:
        """For the tile that would otherwise start at `corner`."""
        batch, (m, n) = corner[:-2], corner[-2:]
        (top, left), (rows, columns) = self._last, self._shape
        is_last, exists = (m >= top, n >= left), (m < rows) & (n < columns)
        return TilePlace(batch, nv.minimum(m, top), nv.minimum(n, left), is_last, exists)

    def writable(self, out: nv.Array, is_last: Sequence[nv.Boolean]) -> nv.Array:
        """The part of `out` up to which such a tile writes."""
        # A tensor map cannot be empty, even if no tile will use it.
        rows, columns = (
            nv.where(last | (start == 0), extent, start)
            for last, start, extent in zip(is_last, self._last, self._shape, strict=True)
        )
        return out[..., :rows, :columns]

    def store(
        self, subtile: nv.Fragment, out: nv.Array, place: TilePlace, at: Sequence[nv.Integer]
    ) -> None:
        """Store from registers."""
        if place.exists:
            subtile.store(self.writable(out[(*place.batch, ...)], place.is_last), at=at[-2:])

    def tma(self, out: nv.Array, shape: tuple[int, int]) -> ResultTMA:
        whole = ResultTMA.tiled(out, shape)
        kinds = (False, False), (False, True), (True, False)
        whole.shorter = {kind: nv.TMA.tiled(self.writable(out, kind), shape) for kind in kinds}
        return whole


class ResultTMA(nv.TMA):
    """The result's tensor map, with one more for each kind of tile that must stop short."""

    shorter: dict[tuple[bool, bool], nv.TMA]

    def _maps(self, place: TilePlace) -> list[tuple[nv.TMA, nv.Boolean]]:
        """Each with whether it is the one for this tile."""
        return [
            (tma, place.exists & (place.is_last[0] == down) & (place.is_last[1] == across))
            for (down, across), tma in {**self.shorter, (True, True): self}.items()
        ]

    def prefetch_for(self, place: TilePlace) -> None:
        for tma, applies in self._maps(place):
            tma.prefetch(applies)

    def store(  # type: ignore[override]
        self,
        source: nv.Tile,
        *,
        at: Sequence[nv.Integer],
        place: TilePlace,
        cache: tuple[str, nv.Boolean],
    ) -> None:
        for tma, applies in self._maps(place):
            nv.TMA.store(tma, source, at=at, predicate=applies, cache=cache)
