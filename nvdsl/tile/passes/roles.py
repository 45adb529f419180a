"""assign-roles: run the pipelined copies ahead, in a producer or in between the iterations.

Either way they are a clone of the traced code, without all that they do not depend on.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir

from nvdsl import launch
from nvdsl.core.errors import TraceError
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import only_if, value
from nvdsl.hw.threads import elect
from nvdsl.lang.values.functions import minimum
from nvdsl.lang.values.memory import local
from nvdsl.lang.values.number import Integer, Number, cast
from nvdsl.tile.analysis.arrays import arrays_of
from nvdsl.tile.analysis.dependence import (
    BOUNDS,
    LOADS,
    Slice,
    allocations,
    body_of,
    innermost_loop,
    is_pure,
    statements,
    terminator,
    users_of,
)
from nvdsl.tile.dialect import create, get, is_tile_op, put
from nvdsl.tile.passes.checking import erase_unused
from nvdsl.tile.program import STAGES, TITLE, TileProgram, anchor, following, written_before
from nvdsl.tile.regions import region_read, region_written

_NEED_WHOLE_BLOCK = ("nvgpu.mbarrier.init", "nvvm.cluster.wait")
_NO_UNROLL = "#llvm.loop_annotation<unroll = <disable = true>>"


def _producing(root: ir.Operation) -> list[ir.Operation]:
    ops = nested_ops(root, "tile.acquire", "tile.copy", "tile.commit")
    return [op for op in ops if op.name != "tile.copy" or get(op, "fill") is not None]


def _erase(producing: list[ir.Operation]) -> None:
    for op in reversed(producing):
        for view in users_of(op.result) if op.name == "tile.acquire" else ():
            view.erase()
        op.erase()


def assign_roles(program: TileProgram) -> None:
    if program.specialise:
        _write_producer(program)
    else:
        loops = dict.fromkeys(map(innermost_loop, program.ops("tile.acquire")))
        with written_before(program.start):
            leader = elect("block") if loops else None
        for loop in reversed(loops):
            _run_ahead(program, loop, leader)
    if program.constant is not None:
        _wait_for_previous_kernel(program, program.constant)
    erase_unused(program)


@contextmanager
def _only_producers(program: TileProgram, leader: Number | None) -> Iterator[None]:
    with only_if(leader if program.has_lone_producer else None):
        if program.has_lone_producer:
            put(ir.InsertionPoint.current.block.owner, **{TITLE: "one thread"}, lone=True)
        yield


def keep_only(clone: ir.Operation, roots: list[ir.Operation]) -> Slice:
    needed = Slice(roots, clone)
    needed.ops[clone] = None
    needed.erase_the_rest()
    return needed


def _may_start_early(statement: ir.Operation, constant: set[ir.Value]) -> bool:
    """Whether all that it does outside the block is to read `constant` arrays."""
    for op in nested_ops(statement):
        if is_tile_op(op):
            is_known = op.name != "tile.ticket" and region_written(op) is None
            read = arrays_of(region_read(op))
        else:
            is_known = is_pure(op) or op.name in LOADS or op.name.startswith(("scf.", "cf.assert"))
            read = allocations(op.operands[0]) if op.name in LOADS else set()
        if not (is_known and read <= constant):
            return False
    return True


def _wait_for_previous_kernel(program: TileProgram, constant: set[ir.Value]) -> None:
    """As late as it can, but always: the next kernel's wait covers earlier ones only so."""
    place = following(program.start)
    while place != program.end and _may_start_early(place, constant):
        place = following(place)
    with written_before(place):
        launch.wait_for_previous_kernel()


def _write_producer(program: TileProgram) -> None:
    consumers = program.root
    for op in nested_ops(consumers, *_NEED_WHOLE_BLOCK):
        raise TraceError(
            "this needs every thread of the block, but with specialise=True the producer "
            "does not run it",
            source_line(op.location),
        )
    with ir.InsertionPoint(consumers):
        with launch.Warpgroup(program.threads * program.teams, name="producer"):
            program.producer = anchor()
            with _only_producers(program, elect()):
                clone = consumers.clone().operation
    keep_only(clone, _producing(clone) + nested_ops(clone, "tile.ticket"))
    if program.constant is not None and not _may_start_early(clone, program.constant):
        with written_before(clone):
            launch.wait_for_previous_kernel()
    for op in statements(body_of(clone))[:-1]:
        op.move_before(clone)
    clone.erase()
    _erase(_producing(consumers))


def _run_ahead(program: TileProgram, loop: ir.Operation, leader: Number | None) -> None:
    """Fill the ring before the loop, and one stage after each iteration."""
    own = [op for op in _producing(loop) if innermost_loop(op) == loop]
    waits_for_writers = any(get(op, "ordered") or get(op, "guarded") for op in own)
    clone = _clone_ahead(loop)
    _erase(own)
    holds_a_stage = get(loop, "in_flight") or get(loop, "overlap")
    distance = get(loop, STAGES) - bool(holds_a_stage)
    count, counter = loop.operands[1], body_of(loop).arguments[0]
    # What the copies carry is ahead of what the loop carries, so it is kept apart.
    with written_before(loop):
        firsts = enumerate(list(clone.operands)[BOUNDS:])
        cells = {at: (local((), x.dtype), x) for at, x in firsts if not _is_poison(x)}
        for cell, first in cells.values():
            cell[()] = first
        if waits_for_writers:
            create("barrier")

    def fetch(start: Integer, stop: Integer, title: str) -> None:
        bounds = [cast(x, count.dtype) for x in (start, minimum(stop, count))]
        with _only_producers(program, leader):
            carried = {at: cell[()] for at, (cell, _) in cells.items()}
            part = clone.clone().operation
            for at, (cell, _) in cells.items():
                part.operands[BOUNDS + at] = carried[at]
                cell[()] = part.results[at]
        part.operands[0], part.operands[1] = bounds
        put(part, **{TITLE: title})
        part.attributes["loop_annotation"] = ir.Attribute.parse(_NO_UNROLL)
        put(part.parent if program.has_lone_producer else part, fetches=True)

    with ir.InsertionPoint(loop):
        fetch(0, distance, f"fetch the first {distance}")
    with ir.InsertionPoint(terminator(loop)):
        fetch(counter + distance, counter + distance + 1, f"fetch {distance} ahead")
    clone.erase()


def _clone_ahead(loop: ir.Operation) -> ir.Operation:
    """A copy of the loop, set before it, that does nothing but its own copies."""
    with ir.InsertionPoint(loop):
        clone = loop.clone().operation
    put(clone, **{STAGES: None}, in_flight=False, overlap=False)
    needed = keep_only(clone, [op for op in _producing(clone) if innermost_loop(op) == clone])
    for at, carried in enumerate(list(body_of(clone).arguments)[1:]):
        if ir.Value(carried) not in needed.values:
            with ir.InsertionPoint(clone):
                clone.operands[BOUNDS + at] = value("ub.poison", carried.type)
        elif not isinstance(carried, Number) or carried.length:
            raise TraceError(
                "this loop cannot be pipelined: a copy depends on an array or a fragment that "
                "changes from one iteration to the next; carry an index, or use specialise=True",
                source_line(loop.location),
            )
    return clone


def _is_poison(item: ir.Value) -> bool:
    return getattr(item.owner, "name", None) == "ub.poison"
