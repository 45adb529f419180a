"""The values that finished `scf` ops carry, and how to make one carry more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from nvdsl.core.dtypes import DType
from nvdsl.emit.ops import defining_op, emit

_LOOP_BOUNDS = 3


class CarriedValue(NamedTuple):
    """One result of a branch or loop. `incoming` has its value on each way in."""

    op: ir.Operation
    position: int
    incoming: Sequence[ir.Value]


def _blocks(op: ir.Operation) -> list[ir.Block]:
    return [region.blocks[0] for region in op.regions]


def _end(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def _ways_in(op: ir.Operation) -> list[tuple[ir.Operation, int]]:
    """The ops that supply the carried values, and at which operand those start."""
    yields = [(end, 0) for end in map(_end, _blocks(op)) if end.name == "scf.yield"]
    if op.name == "scf.if":
        return yields
    return [(op, _LOOP_BOUNDS if op.name == "scf.for" else 0), *yields]


def _names(op: ir.Operation, position: int) -> list[ir.Value]:
    """A carried value is a result, and an argument of each of a loop's blocks."""
    blocks = [] if op.name == "scf.if" else _blocks(op)
    arguments = [block.arguments[position + (op.name == "scf.for")] for block in blocks]
    return [ir.Value(x) for x in (*arguments, op.results[position])]


def _forwards_all(loop: ir.Operation) -> bool:
    """Whether a `while` hands its values to its body unchanged, as the tracer's do."""
    test = _blocks(loop)[0]
    return [*map(ir.Value, _end(test).operands)][1:] == [*map(ir.Value, test.arguments)]


def loop_of(counter: ir.Value) -> ir.Operation | None:
    """The `scf.for` that `counter` counts the iterations of."""
    if defining_op(counter) is not None:
        return None
    loop = counter.owner.owner.operation
    is_first = counter == ir.Value(counter.owner.arguments[0])
    return loop if loop.name == "scf.for" and is_first else None


def carried_as(x: ir.Value) -> CarriedValue | None:
    op = defining_op(x) or x.owner.owner.operation
    if op.name in ("scf.if", "scf.for") or (op.name == "scf.while" and _forwards_all(op)):
        for position in range(len(op.results)):
            if x in _names(op, position):
                incoming = [way.operands[first + position] for way, first in _ways_in(op)]
                return CarriedValue(op, position, incoming)
    return None


def _extended(op: ir.Operation, operands: list[ir.Value], types: list[ir.Type]) -> ir.Operation:
    named = [op.attributes[i] for i in range(len(op.attributes))]
    with ir.InsertionPoint(op), op.location:
        return emit(
            op.name,
            [*op.operands, *operands],
            results=[*(result.type for result in op.results), *types],
            regions=len(op.regions),
            **{each.name: each.attr for each in named},
        )


def carry_more(
    op: ir.Operation,
    wanted: Sequence[tuple[CarriedValue, DType]],
    companion: Callable[[ir.Value, DType], ir.Value],
) -> tuple[dict[ir.Value, ir.Value], ir.Operation]:
    """Move `op`'s blocks to a new op that also carries the `companion` of each wanted value.

    Return the companions of the old arguments and results, and the new op. `op` is left empty.
    """
    old_names = [_names(op, carried.position) for carried, _ in wanted]
    initial: list[ir.Value] = []
    for i, (way, _) in enumerate(_ways_in(op)):
        with ir.InsertionPoint(way), way.location:
            extra = [companion(carried.incoming[i], dtype) for carried, dtype in wanted]
        if way is op:
            initial = extra
        else:
            _extended(way, extra, [])
            way.erase()
    types = [x.type for x in extra]
    new = _extended(op, initial, types)
    for block, region in zip(_blocks(op), new.regions, strict=True):
        if op.name != "scf.if":
            arguments = [block.add_argument(kind, op.location) for kind in types]
            if (end := _end(block)).name == "scf.condition":
                _extended(end, arguments, [])
                end.erase()
        block.append_to(region)
    companions: dict[ir.Value, ir.Value] = {}
    for position, names in enumerate(old_names, len(op.results)):
        companions.update(zip(names, _names(new, position), strict=True))
    return companions, new
