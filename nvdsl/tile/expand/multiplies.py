"""`tile.gemm` as wgmma: each warpgroup starts its own rectangle of the product."""

from __future__ import annotations

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.layouts import Layout
from nvdsl.emit.ops import elements, from_elements, pick
from nvdsl.hw.accumulator import Accumulator
from nvdsl.hw.threads import warpgroup_id
from nvdsl.hw.tiles import Tile
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.number import Integer, Number, cast
from nvdsl.tile.layouts import ProductLayout
from nvdsl.wgmma import matmul_async

_WIDEST = 256


def corner_of(part: ProductLayout) -> tuple[Integer, Integer]:
    """Where this warpgroup's rectangle starts."""
    groups = part.down * part.across * part.copies
    if groups == 1 or part.down == part.across == 1:
        return 0, 0
    group = warpgroup_id()
    row = group if part.down == groups else group % part.down
    column = group // part.down % part.across
    return part.rows * row if part.down > 1 else 0, part.columns * column if part.across > 1 else 0


def as_held_by_warpgroup(fragment: Fragment, own: Layout, left: int = 0) -> Fragment:
    """The values from column `left` on, in `own`'s order. Rows that it lacks repeat others."""
    lanes = {position: lane for lane, position in enumerate(fragment.layout.positions)}
    wanted = [
        lanes.get((row, left + column), lanes[0, left + column]) for row, column in own.positions
    ]
    return Fragment(own, Number(pick(fragment.values, wanted), fragment.dtype))


def multiply(
    a: Tile | Fragment,
    b: Tile,
    addend: Fragment | None,
    part: ProductLayout,
    result: Layout,
    *,
    adds: bool = True,
    chained: bool,
) -> ir.Value:
    """Start it as one group. A `chained` addend may itself be in flight."""
    top, left = corner_of(part)
    if isinstance(a, Tile):
        a = a[top : top + part.rows]
    else:
        a = as_held_by_warpgroup(a, Layout.wgmma_operand(part.rows, a.shape[1], a.dtype.itemsize))
    places, sums = list[tuple[int, ...]](), []
    for start in range(0, part.columns, _WIDEST):
        width = min(_WIDEST, part.columns - start)
        own, is_last = Layout.accumulator(part.rows, width), start + width == part.columns
        columns = b[:, left + start : left + start + width] if width < b.shape[1] else b
        if addend is None:
            product = matmul_async(a, columns, commit=is_last)
        else:
            product = Accumulator(own.shape, addend.dtype)
            given = as_held_by_warpgroup(addend, own, start)
            product.acc_op = given.values if chained else given.pinned().values
            product.mma(a, columns, accumulate=cast(adds, dtypes.bool_), commit=is_last)
        places += [(row, start + column) for row, column in own.positions]
        sums.append(product.acc_op)
    lanes = {place: lane for lane, place in enumerate(places)}
    joined = sums[0] if len(sums) == 1 else from_elements([x for s in sums for x in elements(s)])
    return pick(joined, [lanes[position] for position in result.positions])
