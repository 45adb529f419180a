"""Finds the atomic reads whose value is only compared, as a poll's is."""

from __future__ import annotations

import re
from typing import NamedTuple

from mlir import ir

from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import constant_value

_PURE = re.compile(r"arith\.|gpu\.\w+_(id|dim)$|nvvm\.read\.ptx\.sreg\.")
_ADD, _OR = 1, 5  # of LLVM's atomic operations


class Comparison(NamedTuple):
    predicate: int
    bound_is_first: bool
    is_unsigned: bool  # the value is widened with zeros first


Bounded = tuple[Comparison, ir.Value]  # with what the value is compared to


def prepare_polls(function: ir.Operation) -> dict[ir.Operation, list[Bounded]]:
    """Each such read with its comparisons, whose bounds are moved in front of it."""
    polls = {}
    for op in filter(_only_reads, nested_ops(function, "llvm.load", "llvm.atomicrmw")):
        found = _comparisons(op, op.results[0], is_unsigned=False)
        if found is not None and all(_make_ready(bound, op) for _, bound in found):
            polls[op] = found
    return polls


def _only_reads(op: ir.Operation) -> bool:
    if "ordering" not in op.attributes or not op.attributes["ordering"].value:
        return False
    if op.name == "llvm.load":
        return True
    return op.attributes["bin_op"].value in (_ADD, _OR) and constant_value(op.operands[1]) == 0


def _comparisons(read: ir.Operation, value: ir.Value, *, is_unsigned: bool) -> list[Bounded] | None:
    """None if the value has any other use."""
    found = []
    for use in value.uses:
        user, place = use.owner.operation, use.operand_number
        if user.block != read.block:
            return None
        if user.name == "arith.cmpi":
            test = Comparison(user.attributes["predicate"].value, place == 1, is_unsigned)
            found.append((test, user.operands[1 - place]))
        elif user.name in ("arith.extsi", "arith.extui") and value == read.results[0]:
            wide = _comparisons(read, user.results[0], is_unsigned=user.name == "arith.extui")
            if wide is None:
                return None
            found += wide
        else:
            return None
    return found


def _make_ready(value: ir.Value, read: ir.Operation) -> bool:
    """Compute `value` before `read`, if that is the same."""
    if isinstance(value.owner, ir.Block):
        return True
    op = value.owner.operation
    if op.block != read.block or op.is_before_in_block(read):
        return True
    if not (_PURE.match(op.name) and all(_make_ready(x, read) for x in op.operands)):
        return False
    op.move_before(read)
    return True
