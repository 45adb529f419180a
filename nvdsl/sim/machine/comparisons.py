"""Finds the atomic reads whose value is only compared, as a poll's is."""

from __future__ import annotations

import re
from typing import NamedTuple

from mlir import ir

from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import constant_value

_PURE = re.compile(r"arith\.|gpu\.\w+_(id|dim)$|nvvm\.read\.ptx\.sreg\.")
_ADD, _OR = 1, 5  # of LLVM's atomic operations
_COMBINING = re.compile(r"arith\.(cmpi|addi|subi|andi|ori|xori|shli|shr[su]i|ext[su]i)$")


class Link(NamedTuple):
    """An op on the way from a value to a comparison, which is the last of them."""

    op: ir.Operation
    place: int  # of the operand that comes from the value


def prepare_polls(function: ir.Operation) -> dict[ir.Operation, list[list[Link]]]:
    """Each such read with its ways to a comparison, whose other operands are moved before it."""
    polls = {}
    for read in filter(_only_reads, nested_ops(function, "llvm.load", "llvm.atomicrmw")):
        if (ways := _ways(read, read.results[0])) is not None:
            others = [x for way in ways for link in way for x in other_operands(link)]
            if all(_make_ready(value, read) for value in others):
                polls[read] = ways
    return polls


def other_operands(link: Link) -> list[ir.Value]:
    return [value for place, value in enumerate(link.op.operands) if place != link.place]


def _only_reads(op: ir.Operation) -> bool:
    if "ordering" not in op.attributes or not op.attributes["ordering"].value:
        return False
    if op.name == "llvm.load":
        return True
    return op.attributes["bin_op"].value in (_ADD, _OR) and constant_value(op.operands[1]) == 0


def _ways(read: ir.Operation, value: ir.Value) -> list[list[Link]] | None:
    """None if the value has any other use."""
    ways = []
    for use in value.uses:
        link = Link(use.owner.operation, use.operand_number)
        if link.op.block != read.block or not _COMBINING.match(link.op.name):
            return None
        onward = [[]] if link.op.name == "arith.cmpi" else _ways(read, link.op.result)
        if onward is None:
            return None
        ways += [[link, *way] for way in onward]
    return ways


def _make_ready(value: ir.Value, read: ir.Operation) -> bool:
    """Compute `value` before `read`, if that is the same."""
    if isinstance(value.owner, ir.Block):
        return True
    op = value.owner.operation
    if op.block != read.block or op.is_before_in_block(read):
        return True
    may_move = _PURE.match(op.name) or _loads_a_loops_bound(op, read)
    if not (may_move and all(_make_ready(x, read) for x in op.operands)):
        return False
    op.move_before(read)
    return True


def _loads_a_loops_bound(op: ir.Operation, read: ir.Operation) -> bool:
    """A loop's test also runs when it fails, so the flag cannot be what publishes its bound."""
    if op.name != "memref.load":
        return False
    ops = [each.operation for each in read.block.operations]
    after = (each for each in ops[ops.index(read) + 1 :] if not _PURE.match(each.name))
    end = next(each for each in after if each.name != "memref.load")
    is_repeat = end.name == "scf.yield" and end.parent.name == "scf.while"
    return op.is_before_in_block(end) and (is_repeat or end.name == "scf.while")
