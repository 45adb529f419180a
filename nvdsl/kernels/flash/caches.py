"""How a warp of the decoding kernel streams its keys and values into shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.sequences import Paged, as_i32, matrix_of, unsigned_divmod
from nvdsl.kernels.flash.shares import KeyRange
from nvdsl.kernels.flash.streams import TMA_ROWS, padded
from nvdsl.kernels.flash.tilings import DecodeTiling

MMA_K = 16
CHUNK, LANES = 8, 8  # elements that a lane copies at once, and lanes that share a row
ROWS_AT_ONCE = 32 // LANES


def copy_row(dest: nv.Tile, row: nv.Integer, source: nv.Array, valid: nv.Boolean) -> None:
    """Eight lanes start to copy a row. It gets zeros past its end, and throughout unless valid."""
    d = source.shape[0]
    for left in range(0, dest.shape[1], CHUNK * LANES):
        column = left + nv.lane_id() % LANES * CHUNK
        is_inside = left + CHUNK * LANES <= d or column < d
        chunk = source[column : column + CHUNK]
        nv.copy_async(dest, chunk, to=(row, column), valid=valid & is_inside)


def tensor_maps(problem: Problem, keys: int) -> list[nv.TMA]:
    """Of K and V, for steps of `keys` keys. There are none if the pages do not suit TMA."""
    if isinstance(problem.sequences, Paged):
        keys = math.gcd(keys, problem.sequences.page_size)
    arrays = () if keys % TMA_ROWS else (problem.k, problem.v)
    return [nv.TMA.tiled(array, (keys, padded(array.shape[3])), pad_stack=True) for array in arrays]


class Step(NamedTuple):
    """A warp's keys from `start` on. Each lane has the `page` of one, if there are pages."""

    batch: nv.Integer
    span: KeyRange
    start: nv.Integer
    page: nv.Integer


class CacheReader:
    """Each `queue` of buffers is drained by its readers, and filled by the first of them.

    TMA loads what it can. Pages may hold anything outside a sequence's keys, so the steps on their
    edges, like all those of odd pages, go row by row through `cp.async`, which fills in zeros.
    """

    def __init__(
        self,
        problem: Problem,
        maps: list[nv.TMA],
        heads: list[nv.Integer],
        tiling: DecodeTiling,
    ) -> None:
        self._problem, self._maps, self._heads = problem, maps, heads
        self._paged = problem.sequences if isinstance(problem.sequences, Paged) else None
        queues, self._stages, self._keys = stack = tiling.queues, tiling.stages, tiling.keys
        self.queue: nv.Integer = nv.warp_id()
        self.reader: nv.Integer = 0
        self._sync_readers: Callable[[], None] = nv.sync_warp
        if tiling.readers > 1:
            self.reader, self.queue = unsigned_divmod(nv.warp_id(), queues)
            self._sync_readers = nv.NamedBarrier(32 * tiling.readers, count=queues)[self.queue].sync
        self._widths = [padded(array.shape[3]) for array in (problem.k, problem.v)]
        self.tiles = nv.shared_tile((*stack, sum(self._widths)), problem.k.dtype, name="the cache")
        self._full = nv.Mbarriers(queues * self._stages, name="full")
        if self.reader == 0 and nv.elect("warp"):
            for stage in range(self._stages):
                self._full[self.queue * self._stages + stage].init(1)
        self._counts = nv.local((2,), nv.i32)  # of the steps fetched, and of those waited for
        self._counts[:] = 0

    def _advance(self, which: int) -> tuple[list[nv.Tile], nv.Mbarrier, nv.Integer]:
        phase, stage = unsigned_divmod(self._counts[which], self._stages)
        self._counts[which] += 1
        both, cut = self.tiles[self.queue, stage, ...], self._widths[0]
        return [both[:, :cut], both[:, cut:]], self._full[self.queue * self._stages + stage], phase

    def look_up(self, batch: nv.Integer, start: nv.Integer) -> nv.Integer:
        if self._paged is None:
            return 0
        return self._paged.page(batch, start + nv.lane_id() % self._keys)

    def fetch(self, step: Step, is_wanted: nv.Boolean) -> None:
        """Every `wait` must follow as many of these as there are stages, wanted or not."""
        if is_wanted and self.reader == 0:
            tiles, barrier, _ = self._advance(0)
            if self._paged is None:
                self._load(tiles, barrier, step)
            else:
                self._fetch_pages(self._paged, tiles, barrier, step)
        if self._paged is not None:
            nv.commit_copies()

    def _load(self, tiles: list[nv.Tile], barrier: nv.Mbarrier, step: Step) -> None:
        if nv.elect("warp"):
            barrier.expect(*tiles)
            for i, array in enumerate((self._problem.k, self._problem.v)):
                at = (matrix_of(array, step.batch), self._heads[i], step.start, 0)
                self._maps[i].load(tiles[i], barrier, at=at, cache="evict_first")

    def _fetch_pages(
        self, paged: Paged, tiles: list[nv.Tile], barrier: nv.Mbarrier, step: Step
    ) -> None:
        (_, span, start, _), new = step, self._problem.new
        page = as_i32(nv.where(paged.exists(step.page), step.page, -1))
        first_new = paged.first_new_key(span.sequence, new[0]) if new else span.high
        end = nv.minimum(span.high, first_new)
        if self._maps and span.low <= start <= end - self._keys:
            rows = self._maps[0].tile_shape[0]
            pages = {top: nv.shuffle(page, top) for top in range(0, self._keys, rows)}
            if nv.elect("warp"):
                barrier.expect(*tiles)
                for top, own in pages.items():
                    for tma, tile, head in zip(self._maps, tiles, self._heads, strict=True):
                        at = (own, head, paged.row(start + top), 0)
                        tma.load(tile[top : top + rows], barrier, at=at, cache="evict_first")
            return

        barrier.arrive(predicate=nv.lane_id() == 0)
        for first in nv.range(0, self._keys, ROWS_AT_ONCE, unroll=1 if self._maps else 4):
            row = first + nv.lane_id() // LANES
            key, own = start + row, nv.shuffle(page, row)
            valid = (key >= span.low) & (key < span.high) & (own >= 0)
            for i, pool in enumerate((self._problem.k, self._problem.v)):
                # New keys are read from where they came, so nothing waits for their append.
                if new and key >= first_new:
                    source = new[i][step.batch, self._heads[i], key - first_new]
                    copy_row(tiles[i], row, source, valid)
                else:
                    copy_row(tiles[i], row, pool[own, self._heads[i], paged.row(key)], valid)

    def wait(self) -> list[nv.Tile]:
        """The next step's keys and values."""
        tiles, barrier, phase = self._advance(1)
        if self._paged is not None:
            nv.wait_copies(self._stages - 1)
            self._sync_readers()
        barrier.try_wait(phase)
        return tiles

    def release(self) -> None:
        if self._maps:
            nv.fence_proxy("shared")
        self._sync_readers()
