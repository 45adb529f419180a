"""How tiles lie in shared memory, and the boxes in which TMA moves them."""

from __future__ import annotations

import math

from mlir import ir

from nvdsl.core import hopper
from nvdsl.core.hopper import WARPGROUP_SIZE, WGMMA_M
from nvdsl.hw.threads import Peers
from nvdsl.hw.tiles import Tile
from nvdsl.lang.values.array import Array
from nvdsl.tile.buffers import SharedTile, Storage
from nvdsl.tile.dialect import TensorType
from nvdsl.tile.layouts import Extents, ProductLayout, fitted
from nvdsl.tile.program import on_host
from nvdsl.tile.regions import Region
from nvdsl.tma import TMA

_LONGEST_BOX = 256
_BOX_ALIGNMENT = hopper.shared_alignment(0)


def stored_shape(tile: SharedTile) -> Extents:
    """With the contiguous axis last."""
    return tile.shape[::-1] if tile.column_major else tile.shape


def stage_bytes(buffer: Storage) -> int:
    kind = buffer.type
    if buffer.swizzle is None:
        return kind.nbytes + -kind.nbytes % _BOX_ALIGNMENT
    return Tile(stored_shape(buffer.whole), kind.dtype, buffer.swizzle, 0).footprint


def plain_box(tile: SharedTile) -> tuple[int, int] | None:
    """The box for a tile without panels, as it is stored, if TMA can fill it."""
    (rows, columns), pitch = stored_shape(tile), stored_shape(tile.buffer.whole)[1]
    top, left = tile.corner[::-1] if tile.buffer.column_major else tile.corner
    if not (isinstance(top, int) and isinstance(left, int)):
        return None
    width = columns if columns <= _LONGEST_BOX else math.gcd(columns, _LONGEST_BOX)
    height = rows if width == pitch and rows <= _LONGEST_BOX else 1
    starts = [top * pitch + left, pitch * (height < rows), width * (width < columns)]
    size = tile.dtype.itemsize
    fits = width * size % hopper.TMA_ALIGNMENT == 0 == math.gcd(*starts) * size % _BOX_ALIGNMENT
    return (height, width) if fits else None


def warpgroup_part(kind: TensorType, threads: int) -> ProductLayout | None:
    """How a tensor is shared out, if each warpgroup holds a rectangle as wgmma leaves one."""
    if len(kind.shape) != 2:
        return None
    (rows, columns), groups = kind.shape, threads // WARPGROUP_SIZE
    for down in (n for n in range(1, groups + 1) if groups % n == 0):
        across = groups // down
        if rows % (down * WGMMA_M) == 0 == columns % (across * 8):
            part = ProductLayout(down, across, 1, rows // down, columns // across)
            if fitted(part.result, kind.shape) == kind.digits:
                return part
    return None


def subtile_shape(region: Region, part: ProductLayout) -> tuple[int, int] | None:
    """The pieces in which a warpgroup's part of a fragment can leave by TMA, if it can."""
    columns = math.gcd(part.columns, max(hopper.SWIZZLES) // region.dtype.itemsize)
    row_bytes = (WGMMA_M if region.column_major else columns) * region.dtype.itemsize
    return (WGMMA_M, columns) if row_bytes % hopper.TMA_ALIGNMENT == 0 else None


class TensorMaps:
    """The tensor maps of one launch, each made in the host function just before it."""

    def __init__(self) -> None:
        self.made: dict[object, TMA] = {}

    def tiled(
        self, region: Region, shape: Extents, swizzle: int | None = None, blocks: int = 1
    ) -> TMA:
        key = ir.Value(region.base), tuple(region.tma_order()), shape, swizzle, blocks
        if key not in self.made:
            with on_host():
                array = _ordered(region)
                self.made[key] = TMA.tiled(array, shape, swizzle=swizzle, multicast=Peers(blocks))
        return self.made[key]

    def plain(self, region: Region, box: Extents) -> TMA:
        """For a region whose last axis is contiguous."""
        key = ir.Value(region.base), tuple(region.tma_order()), box
        if key not in self.made:
            rank = region.base.ndim
            own = box if region.axes[0] is not None else box[1:]
            with on_host():
                self.made[key] = TMA((*[1] * (rank - len(own)), *own), _ordered(region))
        return self.made[key]


def _ordered(region: Region) -> Array:
    order = region.tma_order()
    return region.base if order == sorted(order) else region.base.transpose(*order)
