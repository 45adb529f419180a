"""The way out for the forward kernel's tiles."""

from __future__ import annotations

import math
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.sequences import Packed, as_i32
from nvdsl.kernels.flash.softmax import ROWS
from nvdsl.kernels.flash.streams import PANEL, padded

WARP_ROWS = 16


class Place(NamedTuple):
    """A warp's rows of the result, from `top` on. Only the first `rows` exist."""

    matrix: nv.Integer
    head: nv.Integer
    top: nv.Integer
    rows: nv.Integer


def _whole_panels(tile: nv.Fragment) -> nv.Fragment:
    """With more columns, of any value, which TMA drops."""
    layout, values = nv.Layout.accumulator(ROWS, padded(tile.shape[1])), tile.registers()
    return nv.Fragment(layout, values + values[:1] * (len(layout.positions) - len(values)))


class Writer:
    """Each warp writes its own rows of a consumer's tiles, and waits for no other.

    They go through shared memory and `tma`, as many columns at a time as it has. TMA would not
    stop at the end of a packed sequence, so the warp copies the last rows of one itself.
    """

    def __init__(self, problem: Problem, tma: nv.TMA, consumer: nv.Integer, consumers: int) -> None:
        self._out, self._tma = problem.out, tma
        self._is_packed = isinstance(problem.sequences, Packed)
        shape = (consumers, ROWS, tma.tile_shape[1])
        self._staged = nv.shared_tile(shape, problem.out.dtype, name="the result")[consumer]

    def write(self, sums: nv.Fragment, normaliser: nv.Fragment, place: Place) -> None:
        top, width = nv.warp_id() % 4 * WARP_ROWS, self._staged.shape[1]
        for left in range(0, sums.shape[1], width):
            piece = _whole_panels(sums[:, left : left + width])
            staged = self._staged[:, : piece.shape[1]]
            self.drain()
            nv.sync_warp()
            (piece * normaliser).store(staged)
            nv.fence_proxy("shared")
            nv.sync_warp()
            if self._is_packed and place.rows < WARP_ROWS:
                self._copy_rows(staged, place, left)
            elif nv.elect("warp"):
                at = (place.matrix, place.head, place.top, left)
                self._tma.store(staged[top : top + WARP_ROWS], at=at)
                nv.commit_stores()

    def _copy_rows(self, staged: nv.Tile, place: Place, left: int) -> None:
        layout, lane = nv.Layout.interleaved((8, PANEL), threads=(8, 4), run=8), nv.lane_id()
        for number in nv.range(2 * staged.shape[1] // PANEL, unroll=1):
            band, start = number % 2 * 8, number // 2 * PANEL
            top = nv.warp_id() % 4 * WARP_ROWS + band
            piece = nv.Fragment.load(layout, staged[top : top + 8, start : start + PANEL])
            row = band + lane // 4
            for half in range(2):
                column = left + start + 32 * half + lane % 4 * 8
                if (row < place.rows) & (column < self._out.shape[3]):
                    dest = self._out[place.matrix, place.head, place.top + row]
                    dest[column : column + 8] = nv.vector(piece.registers()[8 * half :][:8])

    def drain(self) -> None:
        nv.wait_stores()


def clear_padding(problem: Problem, used: tuple[nv.Integer, nv.Integer]) -> None:
    """A warp of each block writes its share of the packed rows that are outside the `used` ones."""
    out, lse = problem.out, problem.lse
    heads, pieces = as_i32(out.shape[1]), int(out.shape[3]) // 8
    first, count = used[0], used[1] - used[0]
    for spare in nv.range(nv.block_id.x, out.shape[2] - count, nv.grid_dim.x, unroll=1):
        row = nv.where(spare < first, spare, spare + count)
        for piece in nv.range(nv.lane_id(), heads * pieces, 32, unroll=1):
            head, column = piece // pieces, piece % pieces * 8
            out[0, head, row, column : column + 8] = 0
            if lse is not None and column == 0:
                lse[0, head, row] = -math.inf
