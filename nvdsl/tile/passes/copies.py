"""choose-copies and choose-stores: TMA, `cp.async`, or each thread's own loads and stores."""

from __future__ import annotations

from dataclasses import replace

from mlir import ir

from nvdsl.core import hopper
from nvdsl.emit.ops import defining_op
from nvdsl.emit.wgmma import panel_bytes
from nvdsl.tile import dialect
from nvdsl.tile.analysis import dependence
from nvdsl.tile.analysis.arrays import arrays_of
from nvdsl.tile.analysis.dependence import Slice
from nvdsl.tile.buffers import SharedTile, tile_written, tiles_of
from nvdsl.tile.dialect import create, get, is_tensor, put
from nvdsl.tile.expand.boxes import plain_box, stored_shape, subtile_shape, warpgroup_part
from nvdsl.tile.program import TileProgram, following, type_of, written_before
from nvdsl.tile.regions import Region, region_read, region_written
from nvdsl.tma import reductions_of

_SWIZZLE_ROWS = 8


def _why_not_tma(copy: ir.Operation, region: Region) -> str | None:
    is_store, reduce = region_written(copy) is not None, get(copy, "reduce")
    if get(copy, "ordered"):
        return f"the kernel both writes and reads {region}, or an array that overlaps it"
    if get(copy, "guarded") and not is_store:
        return "it follows a wait for a flag"
    if reduce and reduce not in reductions_of(region.dtype):
        return f'TMA has no reduce="{reduce}" for {region.dtype}'
    if reduce in ("max", "min") and region.dtype.is_float:
        return f'its reduce="{reduce}" would drop a NaN'
    return region.why_not_tma(storing=is_store)


def _why_not_plain(region: Region, tile: SharedTile) -> str | None:
    """Why bytes cannot go between the two as they are."""
    if region.dtype is not tile.dtype:
        return f"it converts between {region.dtype} and {tile.dtype}"
    if region.column_major != tile.column_major:
        hint = "" if tile.dtype.bits == 16 else f" (wgmma needs {tile.dtype} contiguous along K)"
        return f"{region} and {tile} are contiguous along different axes{hint}"
    return None


def _is_in_boxes(tile: SharedTile, blocks: int = 1) -> bool:
    """Whether each of `blocks` can do an equal share."""
    if (swizzle := tile.buffer.swizzle) is None:
        return blocks == 1 and plain_box(tile) is not None
    panel = panel_bytes(swizzle) // tile.dtype.itemsize
    grain = tile.grain[not tile.buffer.column_major]
    return stored_shape(tile)[0] % (_SWIZZLE_ROWS * blocks) == 0 and grain % panel == 0


def _choose(copy: ir.Operation) -> None:
    region, tiles = region_read(copy) or region_written(copy), tiles_of(copy)
    if region is None or not tiles or not region.is_global:
        put(copy, way="threads")
        return
    why = _why_not_plain(region, tiles[0])
    way = "cp.async" if why is None and region_read(copy) else "threads"
    why = why or _why_not_tma(copy, region)
    if why is None and (
        not _is_in_boxes(tiles[0]) or None in region.axes and tiles[0].buffer.is_raw
    ):
        why = f"{tiles[0]} is not made of TMA's boxes: rows of 16 bytes, from multiples of 128"
    if why is not None and not region.gathered:
        put(copy, why=f"it does not use TMA, as {why}")
    put(copy, way=way if why else "TMA")


def choose_copies(program: TileProgram) -> None:
    """For copies whose source is in memory."""
    copies = [op for op in program.ops("tile.copy") if not is_tensor(op.operands[0])]
    for copy in copies:
        _choose(copy)
    ahead = [copy for copy in copies if get(copy, "fill") is not None]
    needed = Slice(ahead, program.launch, is_given=program.arrays.picks_role).ops
    program.has_lone_producer = all(get(copy, "way") == "TMA" for copy in ahead) and not any(
        is_tensor(result) for op in needed if dialect.is_tile_op(op) for result in op.results
    )
    if program.scope.cluster_size > 1:
        _choose_multicasts(program, ahead)
    waits = {get(wait, "fill"): wait for wait in program.ops("tile.wait")}
    for commit in program.ops("tile.commit"):
        own = [x for x in ahead if (get(x, "fill"), get(x, "way")) == (get(commit, "fill"), "TMA")]
        put(commit, bytes=sum(type_of(copy.operands[1]).nbytes for copy in own))
    for copy in copies:
        source, tile = region_read(copy), tile_written(copy)
        if source is None or tile is None or get(copy, "way") != "TMA":
            continue
        landed = waits.get(get(copy, "fill")) or _await(program, copy, copies)
        if source.is_cut:  # TMA stops only at the array's edges
            with written_before(following(landed), copy.location):
                stage = landed.result if landed.name == "tile.wait" else None
                create("pad", copy.operands[0], replace(tile, stage=stage).operand())


def _await(program: TileProgram, copy: ir.Operation, copies: list[ir.Operation]) -> ir.Operation:
    """Wait for a single TMA load, once those that directly follow it have started too."""

    def can_pass(op: ir.Operation) -> bool:
        if op.name == "tile.copy" and op in copies and get(op, "fill") is None:
            target = tile_written(op)
            is_load = get(op, "way") == "TMA" and target is not None
            return is_load and not any(tile.meets(tiles_of(op)[0]) for tile in tiles_of(copy))
        is_inert = dependence.is_pure(op) or op.name in ("cf.assert", "tile.arrived")
        return is_inert and not op.name.startswith("scf.") and op != program.end

    buffer, place = tiles_of(copy)[0].buffer, following(copy)
    is_watched = buffer.is_exposed or get(buffer.op, "elements_read") or get(copy, "announced")
    while not is_watched and can_pass(place):
        place = following(place)
    put(copy, arrival=program.arrivals)
    program.arrivals += 1
    with written_before(place, copy.location):
        return create("arrived", copy.operands[1], arrival=get(copy, "arrival"))


def ring_of(copy: ir.Operation) -> ir.Operation:
    return defining_op(defining_op(tiles_of(copy)[0].stage).operands[0])


def _choose_multicasts(program: TileProgram, ahead: list[ir.Operation]) -> None:
    arrays, cluster, blocks = program.arrays, program.scope.cluster, program.scope.cluster_size
    for copy in ahead:
        ring = ring_of(copy)
        # The blocks must go round the ring in step, and want the same tile.
        needed = Slice(
            [other for other in ahead if ring_of(other) == ring],
            program.launch,
            operands=[copy.operands[0]],
            is_given=lambda op: arrays.picks_role(op) or dependence.is_cluster_id(op, cluster),
        )
        if get(copy, "way") != "TMA" or needed.find(
            lambda op: (
                not arrays.can_run_ahead(op, program.launch)
                or dependence.differs_by_block(op, cluster)
            )
        ):
            continue
        if not program.has_lone_producer:
            put(copy, why="it is not multicast, as another pipelined copy needs threads")
        elif not _is_in_boxes(tiles_of(copy)[0], blocks):
            put(
                copy, why=f"it is not multicast, as {blocks} blocks cannot share its rows in eights"
            )
        else:
            put(copy, multicast=blocks)
            put(ring, multicast=True)


def choose_stores(program: TileProgram) -> None:
    """For copies of fragments. One that lies as a product does leaves by TMA, if it can."""
    for copy in program.ops("tile.copy"):
        if not is_tensor(copy.operands[0]):
            continue
        kind, region = type_of(copy.operands[0]), region_written(copy)
        part = warpgroup_part(kind, program.threads)
        put(copy, way="threads")
        if part is None or region is None or region.gathered or not region.is_global:
            continue
        if get(copy, "per_thread") or None in region.axes:
            continue
        why = _why_not_tma(copy, region)
        if why is None and subtile_shape(region, part) is None:
            why = f"a warpgroup's rows are not multiples of {hopper.TMA_ALIGNMENT} bytes"
        put(copy, way="threads" if why else "TMA", why=why and f"it does not use TMA, as {why}")
    keep_one_way_for_each_array(program)


def keep_one_way_for_each_array(program: TileProgram) -> None:
    """A thread's store and TMA's are not ordered."""
    stores = {op: x for op in program.ops("tile.copy", "tile.fill") if (x := region_written(op))}
    by_threads = [x for op, x in stores.items() if get(op, "way") != "TMA"]
    taken = set().union(*map(arrays_of, by_threads))
    for op, region in stores.items():
        if get(op, "way") == "TMA" and not taken.isdisjoint(arrays_of(region)):
            put(op, way="threads", why=f"it does not use TMA, as threads write {region} too")
