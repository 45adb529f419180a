"""What a tile operation reads or writes, and the shape that it takes there."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.memref import static_shape
from nvdsl.lang.values.number import Shape
from nvdsl.tile import layouts
from nvdsl.tile.buffers import SharedTile
from nvdsl.tile.gathers import Gather
from nvdsl.tile.layouts import Extents
from nvdsl.tile.regions import Region

MOST_AXES = 3
Place: TypeAlias = Region | Gather | SharedTile


def fragment_shape(shape: Shape) -> Extents:
    extents = static_shape(shape, "a fragment")
    if not 1 <= len(extents) <= MOST_AXES:
        raise TraceError(f"a fragment has the shape {extents}; it takes 1 to {MOST_AXES} axes")
    return extents


def place_of(item: object, what: str) -> Place:
    if isinstance(item, (Gather, SharedTile)):
        return item
    if not isinstance(item, Array):
        raise TraceError(f"{what} is {item!r}; it must be a slice of an array, or a tile.shared")
    if not 1 <= item.ndim <= MOST_AXES:
        raise TraceError(f"a tile is cut from 1 to {MOST_AXES} axes, unlike {item!r}")
    return Region(item)


def known_shape(place: Place, sizes: Sequence[int | None] | None = None) -> Extents:
    """The shape of a place, or the `sizes` that were found for it, which must be constants."""
    if sizes is None and isinstance(place, Region) and place.is_ambiguous:
        raise TraceError(
            f"the slice of {place} has a negative start and a stop of 0 or more, so it may be a "
            "halo or count from the end; give tile.load a shape, or write x[-64:] for the end"
        )
    if sizes is None:
        sizes = place.shape if isinstance(place, SharedTile) else place.sizes
    if None in sizes:
        raise TraceError(
            f"the slice of {place} has a size known only at run time; "
            "write it as x[m : m + 64, n : n + 64], or give tile.load a shape"
        )
    return fragment_shape([size or 0 for size in sizes])


def operand_for(place: Place, shape: Extents) -> ir.Value:
    if not isinstance(place, SharedTile):
        return place.fitted(shape).operand()
    if place.shape != shape:
        raise TraceError(f"{place!r} does not have the shape {shape}")
    return place.operand()


def shape_in(place: Place, shape: Extents) -> Extents:
    """`shape` with as many axes as `place` has, where adding or dropping extents of 1 does that."""
    sizes = place.shape if isinstance(place, SharedTile) else place.sizes
    if len(shape) == 1 and len(sizes) == 2 and sizes[1] == 1:
        return shape[0], 1
    if isinstance(place, Gather) and len(sizes) == 1 == len(layouts.squeezed(shape)):
        return layouts.squeezed(shape)
    while len(shape) > len(sizes) and shape[0] == 1:
        shape = shape[1:]
    return (1,) * (len(sizes) - len(shape)) + shape


def stretched_to(place: Place, shape: Extents) -> Extents:
    """The shape to which a fragment broadcasts when it is stored. `shape_in` gave it its axes."""
    sizes = place.shape if isinstance(place, SharedTile) else place.sizes
    is_column = isinstance(place, Region) and place.is_vector and shape[0] > 1
    if len(sizes) != len(shape) or is_column:
        return shape
    pairs = list(zip(shape, sizes, strict=True))
    sides = [side for side, pair in enumerate(pairs) if pair == (1, None)]
    if isinstance(place, Region) and any(map(place.is_cut_along, sides)):
        raise TraceError(
            f"a fragment of {shape} cannot broadcast to a slice of {place} whose size is known "
            "only at run time; use tile.broadcast_to, or index that axis"
        )
    return tuple(size if extent == 1 and size else extent for extent, size in pairs)
