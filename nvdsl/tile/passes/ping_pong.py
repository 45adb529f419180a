"""alternate-tiles and take-turns: consumers that have the tensor cores one after another."""

from __future__ import annotations

from typing import NoReturn

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import emit, value
from nvdsl.hw.threads import warpgroup_id
from nvdsl.lang.values.memory import local
from nvdsl.lang.values.number import Number
from nvdsl.tile import dialect
from nvdsl.tile.analysis import dependence
from nvdsl.tile.analysis.dependence import Slice, innermost_loop, is_inside, statements
from nvdsl.tile.buffers import tile_written, uses_of_buffers
from nvdsl.tile.dialect import create, get, is_tensor, put
from nvdsl.tile.passes.checking import erase_unused
from nvdsl.tile.passes.roles import keep_only
from nvdsl.tile.program import STAGES, TITLE, TileProgram, following, written_before
from nvdsl.tile.regions import region_written


def _refuse(op: ir.Operation, reason: str) -> NoReturn:
    raise TraceError(f'with ping_pong="tiles", {reason}', source_line(op.location))


def _tile_loop(program: TileProgram) -> ir.Operation:
    ops = nested_ops(program.root)
    pipelined = [op for op in ops if STAGES in op.attributes]
    innermost = [op for op in pipelined if not any(is_inside(x, op) for x in pipelined)]
    loop = innermost_loop(innermost[0]) if innermost else None
    if loop is None:
        _refuse(program.launch, "the consumers need a loop round a pipelined loop to share out")
    for op in ops:
        if dependence.differs_by_thread(op) or op.name in ("gpu.barrier", "tile.raw", "tile.write"):
            _refuse(op, "low-level code cannot use threads, barriers or shared tiles")
        if (op.name == "tile.wait" or region_written(op)) and not is_inside(op, loop):
            _refuse(op, "stores and pipelined copies must lie in the one loop over the tiles")
        if op.name == "tile.fill" or op.name == "tile.copy" and not region_written(op):
            _check_own_tile(op, loop)
    return loop


def _check_own_tile(write: ir.Operation, loop: ir.Operation) -> None:
    """Each consumer has its own shared tiles, so none may pass data to a later iteration."""
    target = tile_written(write)
    if target is None or not is_inside(write, loop):
        return
    uses = uses_of_buffers(nested_ops(loop.parent))[target.buffer]
    first = tile_written(uses[0])
    if first is None or first.buffer != target.buffer or not all(is_inside(x, loop) for x in uses):
        _refuse(write, f"iterations are independent, so {target.buffer} cannot outlive one")


def alternate_tiles(program: TileProgram) -> None:
    """Each consumer does every other iteration, and passes over the stages of the rest."""
    if program.ping_pong != "tiles":
        return
    loop = _tile_loop(program)
    body = dependence.blocks_of(loop)[-1]
    *ops, end = statements(body)
    tickets = [op for op in ops if op.name == "tile.ticket"]
    both = Slice([end, *tickets], loop).ops
    for op in both:
        if any(map(is_tensor, op.results)):
            _refuse(loop, "iterations are independent, so they cannot carry a fragment")
    own = [op for op in ops if op not in both]
    with written_before(program.start):
        whose = local((), dtypes.i32)
        whose[()] = 0
    with written_before(tickets[0] if tickets else end, loop.location):
        is_mine = whose[()] == warpgroup_id()
        whose[()] = whose[()] ^ 1
        branch = emit("scf.if", is_mine, regions=2)
        with ir.InsertionPoint(branch.regions[0].blocks.append()):
            last = emit("scf.yield")
    for op in own:
        if dependence.precedes(op, branch):
            op.move_before(last)
    put(branch, **{TITLE: "this consumer's turn"})
    _pass_over(branch, is_mine)
    waiting = [op for op in own if nested_ops(op, "tile.wait")]
    with written_before(waiting[0]):
        create("take_turn")
    with written_before(following(waiting[-1]), waiting[-1].location):
        create("pass_turn")
    erase_unused(program)


def _pass_over(branch: ir.Operation, is_mine: Number) -> None:
    with ir.InsertionPoint(branch):
        clone = branch.clone().operation
    keep_only(clone, nested_ops(clone, "tile.wait"))
    with written_before(clone):
        clone.operands[0] = ~is_mine
    put(clone, **{TITLE: "the other consumer's turn"})
    for op in nested_ops(clone, "scf.for"):
        put(op, **{STAGES: None}, in_flight=False)
    for wait in nested_ops(clone, "tile.wait"):
        with written_before(wait):
            create("skip", wait.operands[0])
            # A loop that overlaps its multiplies still carries the stage, though nothing reads it.
            wait.result.replace_all_uses_with(value("ub.poison", wait.result.type))
        wait.erase()


def take_turns(program: TileProgram) -> None:
    """Enclose each run of multiplies that nothing between them can hold up for long."""
    if program.ping_pong != "multiplies" or program.warpgroups == 1:
        return

    def continues(op: ir.Operation) -> bool:
        is_local = dependence.is_pure(op) and not op.name.startswith("scf.")
        is_free = op.name in ("tile.gemm", "tile.wait") or is_local and not get(op, "scratch")
        return is_free and op != program.end and op.name not in dialect.FOLDS

    taken: set[ir.Operation] = set()
    for first in program.ops("tile.gemm"):
        if first in taken:
            continue
        last = op = first
        while continues(op := following(op)):
            last = op if op.name == "tile.gemm" else last
            taken.add(last)
        with written_before(first):
            create("take_turn")
        with written_before(following(last), last.location):
            create("pass_turn")
