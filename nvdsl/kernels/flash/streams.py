"""Tiles of queries, keys or values, and the pipeline through which they reach the consumers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal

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
    """How tiles of `shape` are cut from an array. Make it in the host function.

    A tile of `pages` takes a load for each, so it must start at a multiple of `box_rows`.
    A tile may hold `height` rows of each of several heads `together`. The last fills any rest.
    """

    def __init__(
        self,
        array: nv.Array,
        shape: tuple[int, int],
        heads: nv.Integer,
        pages: Paged | None = None,
        cache: Literal["evict_first"] | None = None,
        together: int = 1,
        height: int | None = None,
    ) -> None:
        self.array, self.shape, self._pages, self._cache = array, shape, pages, cache
        self._served = nv.Divisor.of(heads // array.shape[1])
        self.together, self.height = together, height or shape[0]
        self.box_rows = self.height if pages is None else math.gcd(shape[0], pages.page_size)
        self.tma = nv.TMA.tiled(array, (self.box_rows, shape[1]), pad_stack=pages is not None)
        self.peers = self.tma.peers

    def head_for(self, head: nv.Integer) -> nv.Integer:
        """The array's head that serves one of `heads`."""
        return unsigned_divmod(head, self._served)[0]

    def shared_tiles(self, *stack: int, name: str | None = None) -> nv.Tile:
        return nv.shared_tile((*stack, *self.shape), self.array.dtype, name=name)

    def prefetch(self, at: Corner) -> None:
        """Start to bring a tile into L2. It must not be in pages."""
        batch, head, top = at
        for i in nv.range(self.together, unroll=1):
            self.tma.prefetch_tile((matrix_of(self.array, batch), head + i, top, 0))

    def load(self, tile: nv.Tile, stage: nv.Stage, at: Corner) -> None:
        """One thread calls it. A page that does not exist reads as zeros."""
        (batch, head, top), barrier, pages = at, stage.receive(tile), self._pages
        if pages is None:
            for i in nv.range(self.shape[0] // self.height, unroll=1):
                row, own = i * self.height, head + nv.minimum(i, self.together - 1)
                corner = (matrix_of(self.array, batch), own, top, 0)
                self.tma.load(tile[row : row + self.height], barrier, at=corner, cache=self._cache)
            return
        for box in nv.range(self.shape[0] // self.box_rows, unroll=1):
            row = box * self.box_rows
            page = pages.page(batch, top + row)
            page = as_i32(nv.where(pages.exists(page), page, -1))
            place = (page, head, pages.row(top + row), 0)
            self.tma.load(tile[row : row + self.box_rows], barrier, at=place)


class OperandPipeline(nv.TilePipeline):
    """Tiles of `sources`, which one thread loads or, if it `clears`, a whole warp.

    TMA stops only at the edge of an array. The rows between the end of a sequence and that edge
    may hold anything, and a weight of 0 does not hide a NaN, so that warp clears them.
    """

    def __init__(
        self,
        sources: Mapping[str, Source],
        stages: int,
        consumers: int,
        *,
        clears: bool = False,
        release_by: str = "warpgroup",
        fences: bool = True,
    ) -> None:
        name, self.source = next(iter(sources.items()))
        self.clears, self.threads = clears, _WARP if clears else 1
        super().__init__(
            stages,
            sources,
            consumers=consumers,
            producers=self.threads,
            release_by=release_by,
            fences=fences,
            name=name,
        )
        if clears:
            self._landed = nv.Mbarriers(1, name=f"{name}.landed")[0]
            self._landed.init(1, predicate=nv.thread_rank() == 0)
            self._phase = nv.local((), nv.i32)
            self._phase[()] = 0

    def leads(self) -> nv.Boolean:
        """Whether this is the thread that starts the loads."""
        return not self.clears or nv.elect("warp")

    def load_rows(self, stage: nv.Stage, corner: Corner, rows: nv.Integer) -> None:
        """Fill a stage and commit it. Only the first `rows` rows belong to the sequence."""
        corners = [corner] * len(self.maps)
        if self.clears and rows < self.source.height:
            if self.leads():
                detour = nv.Stage(stage.index, self._landed)
                self.fill(detour, *corners)
                self._landed.arrive(detour.nbytes)
            self._landed.try_wait(self._phase[()])
            self._phase[()] ^= 1
            self._clear(stage, nv.maximum(rows, 0))
        elif self.leads():
            self.fill(stage, *corners)
        self.commit(stage)

    def _clear(self, stage: nv.Stage, first: nv.Integer) -> None:
        (rows, columns), height = self.source.shape, self.source.height
        layout = nv.Layout.interleaved((8, columns), threads=(8, _WARP // 8), run=_CHUNK)
        zeros = nv.Fragment.full(layout, 0, self.source.array.dtype)
        for band in nv.range(first // 8, height // 8, unroll=1):
            if 8 * band + zeros.indices(0).registers()[0] >= first:
                for tiles in self.tiles:
                    for top in range(0, rows, height):
                        tiles[stage.index][top + 8 * band : top + 8 * band + 8] = zeros
        nv.fence_proxy("shared")

    def load_zeros(self) -> None:
        stage, above = self.acquire(), (0, 0, -self.source.shape[0], 0)
        if self.leads():
            self.source.tma.load(self.tiles[0][stage.index], stage, at=above)
        self.commit(stage)

    def wait_for_tile(self) -> nv.Tile:
        return self.tiles[0][self.wait()]
