"""A way round a fault of ptxas 13.0, which gives wrong numbers and no message.

If a wgmma in a loop is the only use of its A registers, ptxas takes them for dead after it, even
when they were set before the loop, and may put another wgmma's A there. Any second use that it
cannot remove prevents that. So each such operand gets one before its loop: a store that never runs.
"""

from __future__ import annotations

from mlir import ir

from nvdsl.core import ptx
from nvdsl.emit.context import nested_ops
from nvdsl.emit.nvvm import inline_asm
from nvdsl.emit.ops import defining_op, pick

_HOISTABLE = ("arith.", "math.", "vector.", "ub.", "llvm.extractvalue", "llvm.bitcast")
_WORDS = 4  # of one instruction's A


def _may_be_hoisted(op: ir.Operation) -> bool:
    if op.name == "llvm.inline_asm":
        return "has_side_effects" not in op.attributes
    return op.name.startswith(_HOISTABLE) and "load" not in op.name


def _invariant_ops(item: ir.Value, inside: list[ir.Operation]) -> list[ir.Operation] | None:
    """Those of a loop's ops that compute `item`, in order, if it is the same in each iteration."""
    members, needed, pending = set(inside), set(), [item]
    while pending:
        item = pending.pop()
        op = defining_op(item)
        if (op or item.owner.owner.operation) not in members or op in needed:
            continue
        if op is None or not _may_be_hoisted(op):
            return None
        needed.add(op)
        pending += op.operands
    return [op for op in inside if op in needed]


def keep_invariant_operands(module: ir.Module) -> None:
    for ready in nested_ops(module, "llvm.inline_asm"):
        if ready.attributes["asm_string"].value != ptx.READY.text:
            continue
        loop, words = ready.parent, ready.operands[0]
        while loop is not None and loop.name not in ("scf.for", "scf.while"):
            loop = loop.parent
        if loop is None or (ops := _invariant_ops(words, nested_ops(loop))) is None:
            continue
        for op in ops:
            op.move_before(loop)
        with ir.InsertionPoint(loop), ready.location:
            for start in range(0, words.type.shape[0], _WORDS):
                inline_asm(ptx.NEVER_STORED, None, pick(words, range(start, start + _WORDS)))
