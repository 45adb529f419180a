"""A caller's mask, boolean or additive, as [batch, heads, queries, keys] with any extent 1."""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.kernels import operands
from nvdsl.kernels.flash.scores import Scoring, column_offsets
from nvdsl.kernels.flash.sequences import as_i32

_QUAD = 4  # lanes that share a row of an accumulator
_PACKING_THREADS = 256


def is_additive(mask: nv.Array | None) -> bool:
    return mask is not None and mask.dtype is not nv.bool_


def broadcast_index(array: nv.Array, *indices: nv.Integer) -> tuple[nv.Integer, ...]:
    """Leading indices, each cut to its extent. That broadcasts, and keeps them inside."""
    pairs = zip(indices, array.shape, strict=False)
    return tuple(nv.minimum(index, as_i32(extent) - 1) for index, extent in pairs)


def gather(mask: nv.Array, layout: nv.Layout, *indices: nv.Fragment | nv.Integer) -> nv.Fragment:
    """The elements at four indices that broadcast over `layout`, for any order of the scores."""
    zeros = nv.Fragment.full(layout, 0, nv.i32)
    places = zip(*((zeros + index).registers() for index in indices), strict=True)
    return nv.Fragment(layout, [mask[broadcast_index(mask, *place)] for place in places])


class Bias:
    """Tiles of an additive mask. `has_keys` is false if it is broadcast along the keys."""

    def __init__(self, mask: nv.Array, queries: nv.Integer, keys: nv.Integer, has_keys: bool):
        *outer, row_stride, key_stride = mask.strides
        row_stride = nv.where(mask.shape[2] == 1, 0, row_stride)
        strides = (*outer, row_stride, key_stride if has_keys else 0)
        self._mask = mask.as_strided((*mask.shape[:2], queries, keys), strides)

    def load(self, layout: nv.Layout, at: tuple[nv.Integer, ...]) -> nv.Fragment:
        matrix = self._mask[broadcast_index(self._mask, *at[:2])]
        return nv.Fragment.load(layout, matrix, at[2:])

    def scores(self, scoring: Scoring, products: nv.Fragment, bias: nv.Fragment) -> nv.Fragment:
        return scoring.scores(products, bias)


class Bits:
    """A boolean mask, packed by a kernel of its own so that a thread loads a word for each row.

    The word has a bit for each of that thread's columns in a tile of `width` keys, at most 128.
    """

    def __init__(self, mask: nv.Array, keys: nv.Integer, width: int) -> None:
        axes = zip(mask.shape[:3], mask.strides[:3], strict=True)
        distinct = [nv.where(stride == 0, 1, extent) for extent, stride in axes]
        words = nv.scratch((*distinct, nv.cdiv(keys, width), _QUAD), nv.u32)
        self._words, self._width = words, width

        @nv.kernel(grid=nv.cdiv(words.size, _PACKING_THREADS), block=_PACKING_THREADS)
        def pack_mask() -> None:
            number = nv.block_id.x * _PACKING_THREADS + nv.thread_id.x
            if number < words.size:
                *row, tile, lane = operands.unravel(number, words.shape)
                word = nv.const(0, nv.u32)
                for bit in range(width // _QUAD):
                    key = tile * width + 2 * lane + bit // 2 * 8 + bit % 2
                    word |= mask[(*row, nv.minimum(key, mask.shape[3] - 1))].astype(nv.u32) << bit
                words[(*row, tile, lane)] = word

        pack_mask()

    def load(self, layout: nv.Layout, at: tuple[nv.Integer, ...]) -> nv.Fragment:
        batch, head, top, start = at
        rows = nv.Fragment.full(layout, 0, nv.i32).indices(0) + top
        place = (start // self._width, nv.lane_id() % _QUAD)
        starts = [broadcast_index(self._words, batch, head, row) for row in rows.registers()]
        return nv.Fragment(rows.layout, [self._words[(*row, *place)] for row in starts])

    def scores(self, scoring: Scoring, products: nv.Fragment, words: nv.Fragment) -> nv.Fragment:
        scores = scoring.scores(products)
        offsets = column_offsets(scores)[1].astype(nv.u32)
        return nv.where(words & 1 << offsets // 8 * 2 + offsets % 2 != 0, scores, -math.inf)
