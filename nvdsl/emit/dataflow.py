"""Where the values that threads load from global memory go."""

from __future__ import annotations

from collections import defaultdict

from mlir import ir

from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import defining_op

LOADS = ("memref.load", "vector.load", "llvm.load")
_STORES = ("memref.store", "vector.store", "llvm.store")
_SHARED_POINTERS = ("!llvm.ptr<3>", "!llvm.ptr<7>")
_ONLY_TO_SHARED = ("nvvm.stmatrix", "nvgpu.tma.async.", "nvvm.cp.async.bulk.tensor")


def _is_shared(address: ir.Value) -> bool:
    kind = address.type
    if isinstance(kind, ir.MemRefType):
        return kind.memory_space is not None
    return str(kind) in _SHARED_POINTERS


def _root(array: ir.Value) -> ir.Value:
    while (op := defining_op(array)) is not None and op.name.startswith("memref.") and op.operands:
        array = op.operands[0]
    return ir.Value(array)


def _carried(op: ir.Operation) -> list[list[ir.Value]]:
    """The lists of values that the last operands of a loop or a terminator may become."""
    owner = op if op.regions else op.parent
    blocks = [region.blocks[0] for region in owner.regions if len(region.blocks)]
    return [list(owner.results), *(list(block.arguments) for block in blocks)]


def loads_that_feed_shared(kernel: ir.Operation) -> set[ir.Operation]:
    """The loads whose value goes into a store to shared memory, or into a copy's coordinates."""
    ops = nested_ops(kernel)
    sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
    pending: list[ir.Value] = []
    for op in ops:
        operands = [ir.Value(operand) for operand in op.operands]
        if op.name.startswith(_ONLY_TO_SHARED) or op.name in _STORES and _is_shared(operands[1]):
            pending += operands
        elif op.name in _STORES:
            root = _root(operands[1])
            if (origin := defining_op(root)) is not None and origin.name == "memref.alloca":
                sources[root].append(operands[0])
        elif op.name.startswith("scf.") and op.name != "scf.if":
            for targets in _carried(op):
                for target, operand in zip(targets[::-1], operands[::-1], strict=False):
                    sources[ir.Value(target)].append(operand)
        else:
            for result in op.results:
                sources[ir.Value(result)] += operands
    needed: set[ir.Value] = set()
    while pending:
        if (item := pending.pop()) not in needed:
            needed.add(item)
            pending += sources[item]
    return {op for op in ops if op.name in LOADS and ir.Value(op.results[0]) in needed}
