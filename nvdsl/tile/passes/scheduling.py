"""schedule: give the tiles that a pipelined loop fills a ring of stages.

The result still reads as sequential code: acquire, copy, commit, and then wait, read, release.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import NoReturn

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.tile.analysis.dependence import (
    body_of,
    innermost_loop,
    is_inside,
    line_of,
    precedes,
    statement_of,
    statements,
    terminator,
    users_of,
)
from nvdsl.tile.buffers import SharedTile, Storage, tile_written, tiles_of, uses_of_buffers
from nvdsl.tile.dialect import create, get, put
from nvdsl.tile.passes.checking import erase_unused
from nvdsl.tile.program import STAGES, TileProgram, following, written_before
from nvdsl.tile.regions import region_read

LOW_LEVEL_MULTIPLIES = ("nvvm.wgmma.fence.aligned", "nvgpu.warpgroup.mma")


@dataclass(eq=False)
class _Fill:
    """One place in a loop's body where a ring's stage is filled, read and given back."""

    loop: ir.Operation
    buffers: list[Storage]
    copies: list[ir.Operation]
    readers: list[ir.Operation]
    statements: list[ir.Operation]  # beside the copies, that hold the readers; in order


def _refuse(copy: ir.Operation, reason: str) -> NoReturn:
    raise TraceError(f"this copy cannot be pipelined: {reason}", source_line(copy.location))


def _target(copy: ir.Operation) -> SharedTile:
    return tiles_of(copy)[0]


def schedule(program: TileProgram) -> None:
    uses = uses_of_buffers(program.ops())
    loops = [op for op in program.ops("scf.for") if STAGES in op.attributes]
    fills = [(loop, _fills_of(program, loop, uses)) for loop in loops]
    every = [fill for _, own in fills for fill in own]
    if any(_must_stay(program, fill) for fill in every):
        for loop in loops:  # all of them, since loops may share their tiles
            put(loop, overlap=False)
        for fill in every:
            put(fill.copies[0], why="a flag or an overlapping argument keeps it from running ahead")
        return
    for loop, own in fills:
        put(loop, in_flight=not get(loop, "overlap") and _only_accumulates(loop, own))
    merged = [fill for loop, own in fills for fill in _merged(program, loop, own)]
    rings = _rings(program, merged, uses)
    for number, fill in enumerate(merged):
        _write(program, fill, rings[fill.buffers[0]], number)
    erase_unused(program)


def _must_stay(program: TileProgram, fill: _Fill) -> bool:
    # The pieces of a stage start together, and a flag between two may speak of the first.
    is_split = len(fill.copies) > 1 and program.arrays.signals.releases_in(fill.loop)
    return is_split or any(program.arrays.must_stay(copy, fill.loop) for copy in fill.copies)


def _fills_of(
    program: TileProgram, loop: ir.Operation, uses: dict[Storage, list[ir.Operation]]
) -> list[_Fill]:
    pieces: dict[Storage, list[ir.Operation]] = {}
    for copy in nested_ops(loop, "tile.copy"):
        source = region_read(copy)
        if source and source.is_global and tiles_of(copy) and innermost_loop(copy) == loop:
            reason = program.arrays.why_not_ahead(copy, loop)
            if reason is None:
                pieces.setdefault(_target(copy).buffer, []).append(copy)
            elif not get(copy, "optional"):
                _refuse(copy, reason)
    return [_fill(loop, buffer, copies, uses[buffer]) for buffer, copies in pieces.items()]


def _fill(
    loop: ir.Operation, buffer: Storage, copies: list[ir.Operation], uses: list[ir.Operation]
) -> _Fill:
    first, block = copies[0], copies[0].block
    for earlier, later in itertools.combinations(copies, 2):
        if _target(earlier).meets(_target(later)) or later.block != block:
            _refuse(earlier, f"{line_of(later)} writes {buffer} too; use a second tile")
    if sum(math.prod(_target(copy).extents) for copy in copies) < buffer.type.size:
        _refuse(first, f"it fills only part of {buffer}, so a stage would lack the rest")
    fill = _Fill(loop, [buffer], copies, [], [])
    for op in uses:
        if op in copies or not is_inside(op, loop):
            continue
        statement, written = statement_of(op, block), tile_written(op)
        if written is not None and written.buffer == buffer:
            _refuse(first, f"{line_of(op)} writes {buffer} too; use a second tile")
        if statement is None or precedes(statement, copies[-1]):
            _refuse(
                first,
                f"{line_of(op)} may read what an earlier iteration left in {buffer}, "
                "and that lies in another stage",
            )
        fill.readers.append(op)
        fill.statements.append(statement)
    if buffer.is_raw and fill.readers:
        fill.statements.append(statements(block)[-2])
    return fill


def accumulation_chains(loop: ir.Operation) -> dict[int, list[ir.Operation]]:
    """By position, the carried values that only multiplies add to, with those multiplies."""
    body, end, chains = body_of(loop), terminator(loop), {}
    for position, item in enumerate(list(body.arguments)[1:]):
        chain = []
        while len(users := users_of(item)) == 1 and users[0].name == "tile.gemm":
            if users[0].block != body or ir.Value(users[0].operands[0]) == ir.Value(item):
                break
            chain.append(users[0])
            item = users[0].result
        if chain and users == [end] and ir.Value(end.operands[position]) == ir.Value(item):
            chains[position] = chain
    return chains


def _only_accumulates(loop: ir.Operation, fills: list[_Fill]) -> bool:
    """Whether its multiplies can stay in flight into the next iteration."""
    products = nested_ops(loop, "tile.gemm")
    copies = [copy for fill in fills for copy in fill.copies]
    written = [tile_written(op) for op in nested_ops(loop) if op not in copies]
    changing = {tile.buffer for tile in written if tile is not None}
    operands = [tile.buffer for gemm in products for tile in tiles_of(gemm)]
    return (
        get(loop, STAGES) > 1
        and all(copy.block == body_of(loop) for copy in copies)
        and 0 < len(operands) == 2 * len(products)
        and not any(buffer in changing or buffer.is_exposed for buffer in operands)
        and not nested_ops(loop, "tile.raw", *LOW_LEVEL_MULTIPLIES)
        and sum(map(len, accumulation_chains(loop).values())) == len(products)
    )


def _merged(program: TileProgram, loop: ir.Operation, fills: list[_Fill]) -> list[_Fill]:
    """Tiles that are given back at one place share their barriers."""

    def go_together(a: _Fill, b: _Fill) -> bool:
        if not (a.statements and b.statements) or a.copies[0].block != b.copies[0].block:
            return False
        in_flight = get(loop, "in_flight") and all(
            op.name == "tile.gemm" for op in a.readers + b.readers
        )
        return (
            (in_flight or a.statements[-1] == b.statements[-1])
            and precedes(a.copies[-1], b.statements[0])
            and precedes(b.copies[-1], a.statements[0])
        )

    if program.arrays.signals.releases_in(loop):
        return fills
    groups: list[_Fill] = []
    for fill in fills:
        if (group := next((x for x in groups if go_together(x, fill)), None)) is None:
            groups.append(fill)
            continue
        order = statements(fill.copies[0].block).index
        group.buffers += fill.buffers
        group.readers += fill.readers
        group.copies = sorted(group.copies + fill.copies, key=order)
        group.statements = sorted(group.statements + fill.statements, key=order)
    return groups


def _rings(
    program: TileProgram, fills: list[_Fill], uses: dict[Storage, list[ir.Operation]]
) -> dict[Storage, ir.Operation]:
    """Loops that fill the same tiles, one after another, share their stages."""
    sharers: dict[Storage, list[_Fill]] = {}
    for fill in fills:
        for buffer in fill.buffers:
            model = sharers.setdefault(buffer, [fill])[0]
            stages = get(model.loop, STAGES)
            if {*model.buffers} != {*fill.buffers} or stages != get(fill.loop, STAGES):
                _refuse(
                    next(copy for copy in fill.copies if _target(copy).buffer == buffer),
                    f"another loop fills {buffer} with other tiles or another number of "
                    "stages; give each loop its own tiles",
                )
            sharers[buffer].append(fill)
    rings: dict[Storage, ir.Operation] = {}
    for buffer, own in sharers.items():
        readers = [op for fill in own for op in fill.readers]
        for op in uses[buffer]:
            if op not in readers and not any(op in fill.copies for fill in own):
                _refuse(
                    next(copy for copy in own[0].copies if _target(copy).buffer == buffer),
                    f"{line_of(op)} uses {buffer} outside the loop, where it has no stage; "
                    "use a second tile",
                )
        buffers, stages = own[0].buffers, get(own[0].loop, STAGES)
        put(buffer.op, stages=stages)
        if buffer not in rings:
            with written_before(program.top, own[0].loop.location):
                ring = create(
                    "ring",
                    results=["!tile.stages"],
                    name=", ".join(map(str, buffers)),
                    stages=stages,
                    buffers=[each.number for each in buffers],
                    read_by_threads={op.name for op in readers} != {"tile.gemm"},
                    raw=any(each.is_raw for each in buffers),
                )
            rings |= dict.fromkeys(buffers, ring)
    return rings


def use_stage(op: ir.Operation, buffers: list[Storage], stage: ir.Value) -> None:
    for at, tile in enumerate(map(SharedTile.of, list(op.operands)[:2])):
        if tile is not None and tile.buffer in buffers:
            with written_before(op):
                op.operands[at] = replace(tile, stage=stage).operand()


def _write(program: TileProgram, fill: _Fill, ring: ir.Operation, number: int) -> None:
    """The copies start together, so that the loads which place them are all issued first."""
    *others, last = fill.copies
    with written_before(last, fill.copies[0].location):
        stage = create("acquire", ring.result, results=["i32"]).result
    for copy in others:
        copy.move_before(last)
    with written_before(following(last), last.location):
        commit = create("commit", ring.result, stage, fill=number)
    for copy in fill.copies:
        put(copy, fill=number)
        use_stage(copy, fill.buffers, stage)
    # A flag may say that the array has been read.
    is_urgent = not fill.statements or program.arrays.signals.releases_in(fill.loop)
    place = following(commit) if is_urgent else fill.statements[0]
    with written_before(place, (commit if is_urgent else place).location):
        wait = create("wait", ring.result, results=["i32"], fill=number)
    for reader in fill.readers:
        use_stage(reader, fill.buffers, wait.result)
    end = fill.statements[-1] if fill.statements else wait
    with written_before(following(end), end.location):
        create("release", ring.result)
