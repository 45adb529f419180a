"""check: refuse what has no meaning, and note on each op what its arrays ask of it."""

from __future__ import annotations

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.emit.context import source_line
from nvdsl.tile import checks, dialect, layouts
from nvdsl.tile.analysis.arrays import Arrays, arrays_of
from nvdsl.tile.analysis.dependence import line_of, users_of
from nvdsl.tile.analysis.uniformity import Uniformity
from nvdsl.tile.buffers import tiles_of
from nvdsl.tile.dialect import get, is_tensor, is_tile_op, put
from nvdsl.tile.program import TileProgram, type_of
from nvdsl.tile.regions import region_read, region_written, regions_of


def check(program: TileProgram) -> None:
    uniformity = Uniformity(program.launch)
    for op in filter(is_tile_op, program.ops()):
        _check_threads(program, op, uniformity)
        if op.name == "tile.gemm" and _is_dropped(op):
            raise TraceError(
                "this product is never used. tile.gemm returns the sum and leaves its accumulator "
                "as it was, so write acc = tile.gemm(a, b, acc)",
                source_line(op.location),
            )
        if op.name == "tile.copy" and _overlaps_itself(op):
            raise TraceError(
                "this copy reads and writes the same memory; go through tile.load",
                source_line(op.location),
            )
    for op in uniformity.divergent:
        put(op, divergent=True)
    erase_unused(program)
    ops = program.ops("tile.load", "tile.copy", "tile.fill")
    program.arrays = arrays = Arrays(program)
    arrays.aliases.watch(arrays.used | arrays.written, arrays.written)
    arrays.aliases.refuse_races(ops, between_blocks=not arrays.signals.waits_for_others)
    regions = {op: regions_of(op) for op in ops if not get(op, "per_thread")}
    for op, own in regions.items():
        touched = set().union(*map(arrays_of, own))
        is_global = any(region.is_global for region in own)
        put(
            op,
            ordered=not touched.isdisjoint(arrays.ordered),
            mapped=not touched.isdisjoint(arrays.mapped),
            guarded=is_global and arrays.signals.acquires_before(op),  # a flag may guard it
            announced=is_global and arrays.signals.releases_after(op),  # or announce it
        )
    checks.require_inside(region.base for own in regions.values() for region in own)
    checks.move_to_host(program.launch)


def _check_threads(program: TileProgram, op: ir.Operation, uniformity: Uniformity) -> None:
    """Arithmetic that single threads do keeps the layout that low-level code sees."""
    tensors = [x for x in (*op.operands, *op.results) if is_tensor(x)]
    culprit = uniformity.of_control(op) or uniformity.of_operands(op)
    if culprit is None or op.name in ("tile.pack", "tile.unpack", "tile.scalar", "tile.slice"):
        return
    if op.name in dialect.COLLECTIVE and not get(op, "implicit"):
        if op.name == "tile.fill" and not uniformity.of_control(op):
            if not uniformity.of_operands(op.operands[0].owner.operation):
                return
    elif op.name in dialect.MOVES or all(
        layouts.low_level_layout(type_of(x).shape, program.threads) for x in tensors
    ):
        put(op, per_thread=bool(tensors) and op.name not in dialect.MOVES)
        return
    raise TraceError(
        "all threads must do a tile operation together and at one place, but this one "
        f"depends on the thread's id, through {line_of(culprit)}",
        source_line(op.location),
    )


def _is_dropped(op: ir.Operation) -> bool:
    return all(user.name == "tile.extract" and _is_dropped(user) for user in users_of(op.result))


def _overlaps_itself(copy: ir.Operation) -> bool:
    if len(tiles := tiles_of(copy)) == 2:
        return tiles[0].buffer == tiles[1].buffer
    return not arrays_of(region_read(copy)).isdisjoint(arrays_of(region_written(copy)))


def erase_unused(program: TileProgram) -> None:
    for op in reversed(program.ops(*dialect.PURE, "tile.load", "ub.poison")):
        if not any(True for result in op.results for _ in result.uses):
            op.erase()
