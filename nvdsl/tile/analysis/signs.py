"""Which indices cannot be negative, so that no access needs to test them against 0."""

from __future__ import annotations

from mlir import ir

from nvdsl.emit.ops import constant_value, defining_op
from nvdsl.tile.analysis.dependence import inputs_of, owner_of

_NATURAL = ("gpu.block_", "gpu.thread_id", "gpu.grid_dim", "memref.dim", "arith.extui")
_IF_EITHER_IS = ("arith.andi", "arith.maxsi", "arith.minui", "arith.remui")
_IF_THE_FIRST_IS = (
    *("arith.shli", "arith.shrsi", "arith.shrui", "arith.divui"),
    *("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.trunci"),
)
_IF_BOTH_ARE = ("arith.addi", "arith.muli", "arith.minsi", "arith.ori", "arith.divsi")
_NARROW = ("i1", "i8", "i16")  # in which an ordinary index overflows


def may_be_negative(index: object) -> bool:
    if not isinstance(index, ir.Value):
        return isinstance(index, int) and index < 0
    needs: dict[ir.Value, list[ir.Value] | None] = {}
    pending = [ir.Value(index)]
    while pending:
        if (item := pending.pop()) not in needs:
            found = _deciding(item)
            needs[item] = None if found is None else list(map(ir.Value, found))
            pending += needs[item] or ()
    # What a loop carries keeps its sign unless something that goes into it may not.
    signed = {item for item, inputs in needs.items() if inputs is None}
    tests = {x: all if owner_of(x).name in _IF_EITHER_IS else any for x in needs}
    while more := {
        item
        for item, inputs in needs.items()
        if item not in signed and inputs and tests[item](x in signed for x in inputs)
    }:
        signed |= more
    return ir.Value(index) in signed


def _made_by(item: ir.Value, name: str) -> ir.Operation | None:
    op = defining_op(item)
    return op if op is not None and op.name == name else None


def _deciding(item: ir.Value) -> list[ir.Value] | None:
    """The values whose signs decide that of `item`, or None if it may be negative anyway."""
    op = owner_of(item)
    if str(item.type) in _NARROW:
        return None
    if op.name == "arith.constant":
        return [] if (constant_value(item) or 0) >= 0 else None
    if op.name.startswith(_NATURAL):
        return []
    if op.name.startswith("scf."):
        return inputs_of(item) or [op.operands[0]]  # a counter rises from its start
    operands = list(op.operands)
    if op.name in _IF_THE_FIRST_IS:
        return operands[:1]
    if op.name in (*_IF_EITHER_IS, *_IF_BOTH_ARE):
        return operands
    if op.name == "arith.select":  # `//` corrects its quotient only if a sign differs
        return operands[2:] if _made_by(operands[2], "arith.divsi") else operands[1:]
    product = _made_by(operands[1], "arith.muli") if op.name == "arith.subi" else None
    if product is not None and _made_by(product.operands[0], "arith.divsi"):  # the rest of `%`
        return operands[:1]
    return None
