"""Give every tile of a batch's queries, and of its keys, a slot: a number within its matrix."""

from __future__ import annotations

from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.backward.tiling import BackwardTiling
from nvdsl.kernels.flash.sequences import Sequence, as_i32, clamped

QUERIES, KEYS = 0, 1
_WARP = 32


class Located(NamedTuple):
    """A slot holds this `tile` of a sequence, whose tiles of queries start at `first_slot`."""

    sequence: Sequence
    tile: nv.Integer
    first_slot: nv.Integer
    is_padding: nv.Boolean


class DenseBatch:
    """Each sequence fills its own matrix. `lengths` are of queries, and of keys."""

    sequences = 1  # in a matrix

    def __init__(self, lengths: tuple[nv.Integer, nv.Integer], tiling: BackwardTiling) -> None:
        queries, keys = map(as_i32, lengths)
        self._sequence = Sequence(0, queries, 0, keys, 0)
        self.slots = nv.cdiv(queries, tiling.queries), nv.cdiv(keys, tiling.keys)

    def locate(self, side: int, slot: nv.Integer) -> Located:
        return Located(self._sequence, slot, 0, False)


class PackedBatch:
    """Sequence i starts at slot `start // tile + i`, which leaves room for its last, partial tile.

    The rows before the first sequence and after the last count as two more, which are padding.
    """

    def __init__(
        self,
        lengths: tuple[nv.Integer, nv.Integer],
        tiling: BackwardTiling,
        starts: tuple[nv.Array, nv.Array],
    ) -> None:
        self.sequences = as_i32(starts[0].shape[0]) - 1
        self._tile, self._count = (tiling.queries, tiling.keys), self.sequences + 2
        self.slots = tuple(
            as_i32(n) // size + self._count for n, size in zip(lengths, self._tile, strict=True)
        )
        self._starts = _rising(starts, lengths)

    def _first_slot(self, side: int, number: nv.Integer) -> nv.Integer:
        return self._starts[side, number] // self._tile[side] + number

    def locate(self, side: int, slot: nv.Integer) -> Located:
        """A spare slot gives a tile past its sequence's end."""
        number, end = nv.const(0, nv.i32), self._count
        while end - number > 1:
            middle = (number + end) // 2
            is_later = self._first_slot(side, middle) > slot
            number, end = nv.where(is_later, number, middle), nv.where(is_later, middle, end)
        query_start, key_start = self._starts[QUERIES, number], self._starts[KEYS, number]
        queries = self._starts[QUERIES, number + 1] - query_start
        keys = self._starts[KEYS, number + 1] - key_start
        return Located(
            Sequence(query_start, queries, key_start, keys, keys - queries),
            slot - self._first_slot(side, number),
            self._first_slot(QUERIES, number),
            (number == 0) | (number == self._count - 1),
        )


def _rising(starts: tuple[nv.Array, nv.Array], totals: tuple[nv.Integer, nv.Integer]) -> nv.Array:
    """Each row is 0, the running maximum of some starts, and their total."""
    count = as_i32(starts[0].shape[0])
    rising = nv.scratch((2, count + 2), nv.i32)

    @nv.kernel(grid=1, block=_WARP)
    def order_starts() -> None:
        lane = nv.lane_id()
        for side, (given, total) in enumerate(zip(starts, totals, strict=True)):
            earlier: nv.Integer = 0
            for first in nv.range(0, count, _WARP, unroll=1):
                start = clamped(given[nv.minimum(first + lane, count - 1)], earlier, total)
                for distance in (1, 2, 4, 8, 16):
                    start = nv.maximum(start, nv.shuffle_up(start, distance))
                if first + lane < count:
                    rising[side, first + lane + 1] = start
                earlier = nv.shuffle(start, _WARP - 1)
            if lane == 0:
                rising[side, 0], rising[side, count + 1] = 0, as_i32(total)

    order_starts()
    return rising


Batch = DenseBatch | PackedBatch
