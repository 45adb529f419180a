"""Tiles of queries, keys or values, and the pipeline through which they reach the consumers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import nvdsl as nv
from nvdsl.kernels.flash.sequences import Paged, as_i32, matrix_of, unsigned_divmod

PANEL = 64  # columns; TMA fills the last of a tile's panels up with zeros
TMA_ROWS = 8  # the fewest that one load puts in a swizzled tile
_WARP = 32
_CHUNK = 8  # columns that a lane clears at once

Corner = tuple["nv.Integer", "nv.Integer", "nv.Integer"]  # a sequence, a head and a row


def padded(d: int, multiple: int = PANEL) -> int:
    return nv.cdiv(d, multiple) * multiple


class Source:
    """How tiles of `rows` rows are cut from an array. Make it in the host function.

    A tile of `pages` takes a load for each, so it must start at a multiple of `box_rows`.
    """

    def __init__(
        self, array: nv.Array, rows: int, heads: nv.Integer, pages: Paged | None = None
    ) -> None:
        self.array, self.pages, self._served = array, pages, nv.Divisor.of(heads // array.shape[1])
        self.shape = (rows, padded(array.shape[3]))
        self.box_rows = rows if pages is None else math.gcd(rows, pages.page_size)
        self.tma = nv.TMA.tiled(array, (self.box_rows, self.shape[1]), pad_stack=pages is not None)

    def head_for(self, head: nv.Integer) -> nv.Integer:
        """The array's head that serves one of the queries' `heads`."""
        return unsigned_divmod(head, self._served)[0]

    def load(self, tile: nv.Tile, barrier: nv.Mbarrier, corner: Corner) -> None:
        """One thread calls it. A page that does not exist reads as zeros."""
        batch, head, top = corner
        if self.pages is None:
            self.tma.load(tile, barrier, at=(matrix_of(self.array, batch), head, top, 0))
            return
        for box in nv.range(self.shape[0] // self.box_rows, unroll=1):
            row = box * self.box_rows
            page = self.pages.page(batch, top + row)
            page = as_i32(nv.where(self.pages.exists(page), page, -1))
            at = (page, head, self.pages.row(top + row), 0)
            self.tma.load(tile[row : row + self.box_rows], barrier, at=at)


class Clearer:
    """Loads tiles in which a sequence ends. Make it at the kernel's top level.

    TMA stops only at the edge of an array. The rows between the end of a sequence and that edge
    may hold anything, and a weight of 0 does not hide a NaN, so a warp clears them.
    """

    def __init__(self, name: str) -> None:
        self._landed = nv.Mbarriers(1, name=f"{name}.landed")[0]
        self._landed.init(1, predicate=nv.thread_rank() == 0)
        self._phase = nv.local((), nv.i32)
        self._phase[()] = 0

    def load(
        self, tiles: list[nv.Tile], start: Callable[[nv.Mbarrier], None], first: nv.Integer
    ) -> None:
        """`start` loads the tiles. Their rows from `first` on then become zeros."""
        if nv.elect("warp"):
            self._landed.expect(*tiles)
            start(self._landed)
        self._landed.try_wait(self._phase[()])
        self._phase[()] ^= 1
        rows, columns = tiles[0].shape
        layout = nv.Layout.interleaved((8, columns), threads=(8, _WARP // 8), run=_CHUNK)
        zeros = nv.Fragment.full(layout, 0, tiles[0].dtype)
        for band in nv.range(first // 8, rows // 8, unroll=1):
            if 8 * band + zeros.indices(0).registers()[0] >= first:
                for tile in tiles:
                    tile[8 * band : 8 * band + 8] = zeros
        nv.fence_proxy("shared")


class Stream:
    """One thread loads it or, if it `clears`, a whole warp."""

    def __init__(
        self,
        name: str,
        source: Source,
        stages: int,
        consumers: int,
        *,
        clears: bool = False,
        release_by: str = "warpgroup",
    ) -> None:
        self.source, self.clears = source, clears
        self.tiles = nv.shared_tile((stages, *source.shape), source.array.dtype, name=name)
        self.threads = _WARP if clears else 1
        self.pipeline = nv.Pipeline(
            stages, consumers=consumers, producers=self.threads, release_by=release_by, name=name
        )
        if clears:
            self._clearer = Clearer(name)

    def load(self, corner: Corner, rows: nv.Integer) -> None:
        """Only the first `rows` rows belong to the sequence."""
        stage = self.pipeline.acquire()
        tile = self.tiles[stage.index]
        if self.clears and rows < tile.shape[0]:
            start = partial(self.source.load, tile, corner=corner)
            self._clearer.load([tile], start, nv.maximum(rows, 0))
        elif not self.clears or nv.elect("warp"):
            self.source.load(tile, stage.receive(tile), corner)
        self.pipeline.commit(stage)

    def load_zeros(self) -> None:
        stage = self.pipeline.acquire()
        if not self.clears or nv.elect("warp"):
            self.source.tma.load(self.tiles[stage.index], stage, at=(0, 0, -self.tiles.shape[1], 0))
        self.pipeline.commit(stage)

    def wait(self) -> nv.Tile:
        return self.tiles[self.pipeline.wait()]
