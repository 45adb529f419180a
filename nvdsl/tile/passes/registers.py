"""assign-registers: find where the fragments take most, and share registers among the roles."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from mlir import ir

from nvdsl.compose.mainloop import split_registers
from nvdsl.emit.context import defined_values, nested_ops, source_line
from nvdsl.emit.ops import emit
from nvdsl.tile.analysis.dependence import LOOPS, ancestors, is_inside, owner_of, users_of
from nvdsl.tile.dialect import get, is_tensor, put
from nvdsl.tile.program import TileProgram, type_of, written_before

# What a producer needs: one thread in a tight spot, one thread at ease, and a whole warpgroup.
_FEWEST, _FOR_TMA, _FOR_COPYING = 24, 32, 56
_COPIES_WITH_FEWEST = 4  # with more, the producer would spill
_FOR_ADDRESSES = 48  # what a consumer needs beside its fragments
_NAMED = 4
# These take no registers of their own, or none for long.
_FLEETING = ("tile.splat", "tile.iota", "ub.poison")


class _Life(NamedTuple):
    first: int
    last: int
    registers: int
    value: ir.Value


def _lives(program: TileProgram) -> list[_Life]:
    ops = nested_ops(program.root)
    order = {op: at for at, op in enumerate(ops)}
    ends = {op: order[op] + len(nested_ops(op)) - 1 for op in ops if op.name.startswith("scf.")}
    lives = []
    for op in ops:
        for item in filter(is_tensor, defined_values(op) if op.name not in _FLEETING else ()):
            is_result = not isinstance(item.owner, ir.Block)
            first = last = ends.get(op, order[op]) if is_result else order[op]
            for user in users_of(item):
                loops = [x for x in ancestors(user) if x.name in LOOPS and x != op]
                spans = [ends[loop] + 1 for loop in loops if not is_inside(op, loop)]
                last = max(last, order[user], *spans)
            kind = type_of(item)
            words = -(-len(kind.layout.positions) * kind.dtype.bits // 32)
            lives.append(_Life(first, last, words, item))
    return lives


def _fullest(program: TileProgram) -> list[_Life]:
    """The fragments that are live where they take most registers, the largest first."""
    lives = _lives(program)
    changes = sorted(
        change for x in lives for change in ((x.first, x.registers), (x.last, -x.registers))
    )
    totals = itertools.accumulate(step for _, step in changes)
    _, (at, _) = max(zip(totals, changes, strict=True), key=lambda x: x[0], default=(0, (0, 0)))
    return sorted((x for x in lives if x.first <= at < x.last), key=lambda x: -x.registers)


def _describe(program: TileProgram, fullest: list[_Life]) -> None:
    """For the warning, should ptxas spill."""
    lines = [source_line(owner_of(life.value).location) for life in fullest[:_NAMED]]
    if lines and lines[0] is not None:
        parts = [
            f"{type_of(life.value)} of line {line.number} takes {life.registers}"
            for life, line in zip(fullest, lines, strict=False)
            if line is not None
        ]
        total = sum(life.registers for life in fullest)
        cause = f"fragments that are live together take {total}: {', '.join(parts)}"
        put(program.launch, **{"nvdsl.fullest": cause})
        program.launch.attributes["nvdsl.fullest_at"] = owner_of(fullest[0].value).location.attr


def assign_registers(program: TileProgram) -> None:
    fullest = _fullest(program)
    _describe(program, fullest)
    if not program.specialise:
        return
    consumers, blocks = program.warpgroups * program.teams, program.scope.blocks_per_sm or 1
    least = _FOR_TMA if program.has_lone_producer else _FOR_COPYING
    split = split_registers(consumers, least, blocks)
    if split[1] is None:
        return
    needed = sum(life.registers for life in fullest) + _FOR_ADDRESSES
    copies = [op for op in program.ops("tile.copy") if get(op, "fill") is not None]
    if program.has_lone_producer and needed > split[1] and len(copies) <= _COPIES_WITH_FEWEST:
        split = split_registers(consumers, _FEWEST, blocks)
    places = (program.producer, program.start)
    for place, count, action in zip(places, split, ("decrease", "increase"), strict=True):
        with written_before(place):
            emit("nvvm.setmaxregister", regCount=f"{count} : i32", action=f"#nvvm<action {action}>")
