"""The ways to move a tile: TMA, `cp.async`, or each thread's own loads and stores."""

from __future__ import annotations

import math
from typing import Any

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.layouts import Layout
from nvdsl.emit import nvvm
from nvdsl.emit.ops import emit
from nvdsl.emit.wgmma import panel_bytes
from nvdsl.hw.copies import copy_tile_async
from nvdsl.hw.threads import Peers
from nvdsl.hw.tiles import Tile
from nvdsl.lang.flow.loops import Range
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.number import Number, cast
from nvdsl.tile.buffers import SharedTile
from nvdsl.tile.regions import Region
from nvdsl.tile.steps import on_host
from nvdsl.tma import TMA

_VECTOR_BYTES = 16
_SWIZZLE_ROWS = 8


def is_plain(region: Region, tile: SharedTile) -> bool:
    """Whether bytes can go between the two as they are."""
    same = (region.dtype, region.column_major) == (tile.dtype, tile.column_major)
    return same and None not in region.axes and not region.base.is_shared


def stored_shape(tile: SharedTile) -> tuple[int, ...]:
    return tile.shape[::-1] if tile.column_major else tile.shape


def suits_tma(region: Region, tile: SharedTile, *, storing: bool, blocks: int = 1) -> bool:
    """Whether TMA can copy between the two, with each of `blocks` doing an equal share."""
    rows, columns = stored_shape(tile)
    left = tile.corner[not tile.buffer.column_major]
    panel = panel_bytes(tile.buffer.swizzle) // tile.dtype.itemsize
    in_boxes = rows % (_SWIZZLE_ROWS * blocks) == 0 and math.gcd(left, columns) % panel == 0
    return in_boxes and is_plain(region, tile) and region.suits_tma(storing=storing)


class TensorMaps:
    """The tensor maps of one launch, each made in the host function just before it."""

    def __init__(self) -> None:
        self._made: dict[Any, TMA] = {}

    def get(
        self, region: Region, shape: tuple[int, ...], swizzle: int | None = None, blocks: int = 1
    ) -> TMA:
        order = region.tma_order()
        key = ir.Value(region.base), tuple(order), shape, swizzle, blocks
        if key not in self._made:
            with on_host():
                array = region.base if order == sorted(order) else region.base.transpose(*order)
                self._made[key] = TMA.tiled(array, shape, swizzle=swizzle, multicast=Peers(blocks))
        return self._made[key]


def start_by_threads(region: Region, tile: Tile, threads: int) -> None:
    """`cp.async`, for a region and a tile that are plain."""
    matrix, corner = region.matrix()
    copy_tile_async(tile, matrix, corner, threads=threads)


def move_by_threads(source: Region | Tile | Number, target: Region | Tile, threads: int) -> None:
    """Deal out pieces of 16 bytes of `target`. A number as the source is repeated."""
    if target.transposed if isinstance(target, Tile) else target.column_major:
        source, target = source if isinstance(source, Number) else source.T, target.T
    rows, columns = target.shape
    width = math.gcd(columns, _VECTOR_BYTES // target.dtype.itemsize)
    layout, per_row = Layout.private(1, width), columns // width
    read, write = (end.matrix() if isinstance(end, Region) else None for end in (source, target))

    def move(piece: Any) -> None:
        row, column = piece // per_row, piece % per_row * width
        if read is not None:
            values = Fragment.load(layout, read[0], (read[1][0] + row, read[1][1] + column))
        elif isinstance(source, Tile):
            values = Fragment(layout, [source[row, column + i] for i in range(width)])
        else:
            values = Fragment.full(layout, source, source.dtype)
        if write is not None:
            values.store(write[0], (write[1][0] + row, write[1][1] + column))
        elif isinstance(target, Tile):
            bits = cast(values.values, target.dtype).view(dtypes.SIGNED[target.dtype.bits])
            pointer = nvvm.shared_pointer(target.address(row, column))
            emit("llvm.store", bits, pointer, alignment=f"{width * target.dtype.itemsize} : i64")

    Range(thread_rank() % threads, rows * per_row, threads).trace_loop(move)


def piece_shape(region: Region, rows: int) -> tuple[int, int] | None:
    """The pieces in which a warpgroup's `rows` of a fragment can leave by TMA, if they can."""
    columns = math.gcd(region.shape[1], max(hopper.SWIZZLES) // region.dtype.itemsize)
    row_bytes = (hopper.WGMMA_M if region.column_major else columns) * region.dtype.itemsize
    fits = rows % hopper.WGMMA_M == 0 and columns % 8 == 0 and row_bytes % _VECTOR_BYTES == 0
    return (hopper.WGMMA_M, columns) if fits and region.suits_tma(storing=True) else None
