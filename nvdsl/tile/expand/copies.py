"""`tile.copy`, in the way that was chosen for it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from mlir import ir

from nvdsl.core.layouts import Layout
from nvdsl.emit.ops import only_if
from nvdsl.hw.copies import commit_copies, copy_tile_async, wait_copies
from nvdsl.hw.threads import elect, fence_proxy
from nvdsl.hw.tiles import Tile
from nvdsl.lang.flow.control import choose
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.number import Integer, Number, cast
from nvdsl.mbarrier import Mbarrier
from nvdsl.tile import layouts
from nvdsl.tile.analysis.signs import may_be_negative
from nvdsl.tile.buffers import SharedTile, tiles_of
from nvdsl.tile.dialect import TensorType, get
from nvdsl.tile.expand import accesses
from nvdsl.tile.expand.accesses import ArrayAccess, Held, Memory, both
from nvdsl.tile.expand.boxes import plain_box, warpgroup_part
from nvdsl.tile.expand.multiplies import as_held_by_warpgroup, corner_of
from nvdsl.tile.expand.resources import Resources
from nvdsl.tile.regions import Region
from nvdsl.tma import TMA, commit_stores, wait_stores


def finish_stores() -> None:
    """Wait until TMA has written the arrays, for threads to use them after a barrier."""
    with only_if(elect()):
        wait_stores(written=True)
        fence_proxy("global")


def _boxes(
    resources: Resources, region: Region, tile: SharedTile, blocks: int = 1
) -> Iterator[tuple[TMA, Tile | Array, list[Integer]]]:
    view = resources.view(tile)
    if isinstance(view, Tile):
        yield (
            resources.maps.tiled(region, view.shape, view.swizzle, blocks),
            view,
            region.tma_corner(),
        )
        return
    box = plain_box(tile)
    assert box is not None
    if tile.column_major:
        region, view = region.T, view.T
    tma, (rows, columns) = resources.maps.plain(region, box), region.shape
    for top, left in itertools.product(range(0, rows, box[0]), range(0, columns, box[1])):
        corner = region.tma_corner()
        corner[-1] += left
        if top:
            corner[-2] += top
        yield tma, view[top : top + box[0], left : left + box[1]], corner


def load_by_tma(resources: Resources, op: ir.Operation, region: Region, barrier: Mbarrier) -> None:
    """One thread calls it."""
    for tma, box, corner in _boxes(resources, region, tiles_of(op)[0], get(op, "multicast", 1)):
        tma.load(box, barrier, at=corner)


def load_by_threads(resources: Resources, op: ir.Operation, region: Region) -> None:
    """Outside a ring, it also waits for what it has started."""
    threads, target = resources.team(op).threads, resources.memory(op.operands[1])
    is_async = get(op, "way") == "cp.async"
    if region.gathered:
        layout = layouts.spread(layouts.parsed(get(op, "layout")), region.shape)
        access = ArrayAccess(region, Held.of(layout, region.shape))
        if not (is_async and access.start_copies(target)):
            accesses.write(target, access.held, access.read(cast(0, region.dtype)))
    elif is_async:
        matrix, corner = region.matrix()
        view = target if isinstance(target, Tile) else target.base
        copy_tile_async(view, matrix, corner, threads=threads)
    else:
        accesses.move_by_threads(region, target, threads)
    if is_async and get(op, "fill") is None:
        commit_copies()
        wait_copies()


def _by_tma_if_inside(
    region: Region, by_tma: Callable[[], None], by_threads: Callable[[], None]
) -> None:
    """A TMA store can neither start before its array nor stop at a slice's bound."""
    starts = [region.starts[axis] for axis in region.axes if axis is not None]
    is_inside = both([accesses.is_uncut(region), *(x >= 0 for x in starts if may_be_negative(x))])

    def otherwise() -> None:
        by_threads()
        fence_proxy()

    choose(is_inside, by_tma, otherwise)


def store_tile(resources: Resources, op: ir.Operation, region: Region) -> None:
    team, reduce = resources.team(op), get(op, "reduce")

    def by_tma() -> None:
        with only_if(team.leader):
            for tma, box, corner in _boxes(resources, region, tiles_of(op)[0]):
                tma.store(box, at=corner, reduce=reduce)
            commit_stores()
            wait_stores()

    def by_threads() -> None:
        accesses.move_by_threads(resources.memory(op.operands[0]), region, team.threads, reduce)

    if get(op, "way") == "TMA":
        _by_tma_if_inside(region, by_tma, by_threads)
    else:
        by_threads()


def store_fragment(
    resources: Resources, op: ir.Operation, kind: TensorType, values: Number, target: Memory
) -> None:
    reduce = get(op, "reduce")

    def by_threads() -> None:
        accesses.write(target, Held.of(kind.layout, kind.shape), values, reduce)

    if get(op, "way") != "TMA":
        by_threads()
        return
    part = warpgroup_part(kind, resources.team(op).threads)
    assert part is not None and isinstance(target, Region)

    def by_tma() -> None:
        layout = Layout.accumulator(part.rows, part.columns)
        own = as_held_by_warpgroup(Fragment(kind.layout, values), layout)
        (*outer, row, column), (top, left) = target.tma_corner(), corner_of(part)
        writer = resources.writers[get(op, "writer")]
        if get(op, "repeats"):
            with only_if(elect()):
                wait_stores(written=True)
        writer.write(own, (*outer, row + top, column + left), reduce=reduce)

    _by_tma_if_inside(target, by_tma, by_threads)
