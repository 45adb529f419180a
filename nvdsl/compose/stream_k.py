"""Stream-K: share out the steps of the last wave's tiles, and add the parts in a fixed order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from nvdsl.compose.division import Divisor
from nvdsl.compose.scheduler import TileScheduler
from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.hw.threads import cluster_rank
from nvdsl.lang.entry import inline
from nvdsl.lang.flow.loops import Range, Stopped
from nvdsl.lang.fragment import Fragment, zeros
from nvdsl.lang.values.functions import cdiv, maximum, minimum
from nvdsl.lang.values.ids import block_id, thread_rank
from nvdsl.lang.values.memory import scratch
from nvdsl.lang.values.number import Boolean, Integer, cast, where
from nvdsl.launch import allow_next_kernel, wait_for_previous_kernel

__rewritten__ = True

_STRIP = 8  # columns of an accumulator, of which a thread holds one vector
_VECTOR = 4
_LOADS_IN_FLIGHT = 8


class Stretch(NamedTuple):
    """`steps` steps of K from `first` on, of the tile at `corner`."""

    corner: tuple[Integer, ...]
    first: Integer
    steps: Integer
    slot: Integer  # for its sums, or -1 if it is the whole of K


def _quotient(a: Integer, b: Divisor) -> Integer:
    return cast(b.divmod(a)[0], dtypes.i32)


class StreamK:
    """`for corner, first, steps, slot in stream` deals `tiles` that have `steps` steps of K.

    Make it in the host function, and launch with its `grid`. Full waves are dealt as `tiles` deals
    them. If it `cuts`, the tiles that remain, `cut` in number, are shared out: consumers `keep`
    their sums, and a second kernel on `sum_grid` takes each `total`. No block waits for another.

    Each of those tiles falls into equal parts, so that blocks stay level in K and share their loads
    in L2. `evenly` gives all blocks the same number of steps instead. Both may be run-time values.
    """

    MOST_PARTS = 16  # equal ones of a tile, which the second kernel adds one after another

    def __init__(
        self, tiles: TileScheduler, steps: Integer, *, cuts: Boolean = True, evenly: Boolean = False
    ) -> None:
        rows, columns = tiles.tile
        if tiles.ends is not None or tiles.dynamic or rows % hopper.WGMMA_M or columns % _STRIP:
            raise TraceError(
                f"StreamK has tiles of {tiles.tile}; they must be multiples of (64, 8), "
                "and neither ragged nor dynamic"
            )
        self._tiles, self._steps, clusters = tiles, steps, tiles.clusters
        rest = maximum(tiles.jobs % clusters, 1)
        steps = maximum(steps, 1)
        level_share = cdiv(steps, minimum(clusters // rest, self.MOST_PARTS))
        self._share = where(evenly, cdiv(rest * steps, clusters), level_share)
        self._parts = where(evenly, 1, cdiv(steps, level_share))
        self._stride = where(evenly, steps, self._parts * level_share)  # from tile to tile
        self.cut = where(cuts & (self._share < steps), tiles.jobs % clusters, 0)
        self._by_cut = Divisor.of(self.cut)
        self._by_share, self._by_stride = Divisor.of(self._share), Divisor.of(self._stride)
        self._whole = tiles.jobs - self.cut
        sharers = cdiv(self.cut * self._stride, self._share)
        self.grid = maximum(minimum(self._whole, clusters), sharers) * tiles.cluster_size
        # A slot's number is its cluster's plus its tile's, which no other pair has.
        strips = rows // hopper.WGMMA_M, columns // _STRIP
        slots = sharers + self.cut, tiles.cluster_size
        self._sums = scratch((*slots, *strips, hopper.WARPGROUP_SIZE * _VECTOR), dtypes.f32)
        self.sum_grid = strips[1], strips[0], self.cut * tiles.cluster_size

    def _loop(self, body: Callable[[Stretch], object], stopped: Stopped) -> None:
        tiles, share, stride = self._tiles, self._share, self._stride
        me, cut = block_id.x // tiles.cluster_size, maximum(self.cut, 1)
        whole = (self._whole + tiles.clusters - 1 - me) // tiles.clusters
        # Neighbours take the same part of neighbouring tiles.
        part = _quotient(me, self._by_cut)
        sharer = where(part < self._parts, (me - part * cut) * self._parts + part, me)
        begin, end = sharer * share, minimum((sharer + 1) * share, self.cut * stride)
        first_tile = _quotient(begin, self._by_stride)
        stretches = where(begin < end, where(end > (first_tile + 1) * stride, 2, 1), 0)

        def visit(i: Integer) -> None:
            is_cut, tile = i >= whole, first_tile + i - whole
            first = where(is_cut, maximum(begin - tile * stride, 0), 0)
            last = where(is_cut, minimum(end - tile * stride, self._steps), self._steps)
            job = where(is_cut, self._whole + tile, me + i * tiles.clusters)
            body(Stretch(tiles.work(job), first, last - first, where(is_cut, sharer + tile, -1)))

        Range(whole + stretches, unroll=1).trace_loop(visit, stopped)

    def trace_loop(self, body: Callable[[Stretch], object], stopped: Stopped = None) -> None:
        inline(self._loop, body, stopped)

    def __iter__(self) -> Iterator[Stretch]:
        return iter(Range(self.cut))  # type: ignore[arg-type]  # which explains that this is no Python loop

    def keep(self, sums: Fragment, slot: Integer, top: Integer = 0) -> None:
        """A warpgroup stores its f32 sums, which are the tile's rows from `top` on."""
        mine = _VECTOR * (thread_rank() % hopper.WARPGROUP_SIZE)
        kept = self._sums[slot, cluster_rank()]
        for down in range(0, sums.shape[0], hopper.WGMMA_M):
            for left in range(0, sums.shape[1], _STRIP):
                strip = sums[down : down + hopper.WGMMA_M, left : left + _STRIP]
                place = kept[(top + down) // hopper.WGMMA_M, left // _STRIP, mine : mine + _VECTOR]
                Fragment(Layout.private(_VECTOR), strip.values).store(place)

    def place(self) -> tuple[tuple[Integer, ...], Integer, Integer]:
        """In the second kernel: a tile's corner, and the top and left of this block's piece."""
        tile, rank = divmod(block_id.z, self._tiles.cluster_size)
        corner = self._tiles.work(self._whole + tile, rank)
        return corner, block_id.y * hopper.WGMMA_M, block_id.x * _STRIP

    def total(self) -> Fragment:
        """In the second kernel, whose block is a warpgroup: the piece's sum, in the order of K.

        It waits for the first kernel, and then allows the next.
        """
        tile, rank = divmod(block_id.z, self._tiles.cluster_size)
        first = tile + _quotient(tile * self._stride, self._by_share)
        last = tile + _quotient(tile * self._stride + self._steps - 1, self._by_share)
        mine = _VECTOR * thread_rank()
        kept = self._sums[:, rank, block_id.y, block_id.x, mine : mine + _VECTOR]
        total = zeros(_VECTOR, dtypes.f32)
        for slot in Range(first, last + 1, _LOADS_IN_FLIGHT, unroll=1):
            wait_for_previous_kernel()  # in the loop, so that the addresses are found meanwhile
            allow_next_kernel()
            parts = [kept[minimum(slot + i, last)].load() for i in range(_LOADS_IN_FLIGHT)]
            for i, part in enumerate(parts):
                total += where(slot + i <= last, part, 0)
        return Fragment(Layout.accumulator(hopper.WGMMA_M, _STRIP), total.values)
