"""Which ops of a traced kernel touch which memory. What is not understood counts as a touch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from mlir import ir

from nvdsl.core import simulations
from nvdsl.emit.context import attribute_of
from nvdsl.emit.nvvm import FROM_TABLE, OF_BUFFER
from nvdsl.emit.ops import defining_op

# Ops that compute an address or a view from another, and touch no memory.
_ADDRESSING = (
    *("arith.", "builtin.unrealized_conversion_cast", "llvm.getelementptr", "llvm.inttoptr"),
    *("llvm.ptrtoint", "llvm.addrspacecast", "memref.assume_alignment", "memref.cast"),
    *("memref.collapse_shape", "memref.expand_shape", "memref.extract_", "memref.subview"),
    *("memref.reinterpret_cast", "memref.transpose", "memref.view", "nvvm.mapa"),
    *("nvgpu.warpgroup.generate.descriptor", "vector.from_elements", "vector.to_elements"),
)
_IGNORING_CONTENTS = ("memref.dim", "arith.cmpi", "nvvm.prefetch")
_LOADS = ("memref.load", "vector.load", "vector.maskedload", "llvm.load", "nvvm.ldmatrix")
# By the place of the operand that they write through.
_STORES = {
    "memref.store": 1,
    "vector.store": 1,
    "llvm.store": 1,
    "nvvm.stmatrix": 0,
    "nvvm.cp.async.shared.global": 0,
    "nvgpu.device_async_copy": 0,
    "nvgpu.warpgroup.mma.store": 1,
}
_COPIES_BY_THREADS = ("nvvm.cp.async.shared.global", "nvgpu.device_async_copy")
_TMA_LOADS = (
    "nvgpu.tma.async.load",
    "nvvm.cp.async.bulk.tensor.shared",
    "nvvm.cp.async.bulk.shared",
)
_TMA = (
    "nvgpu.tma.async.",
    "nvvm.cp.async.bulk.tensor",
    "nvvm.cp.async.bulk.shared",
    "nvvm.cp.async.bulk.global",
)
_WGMMA = ("nvgpu.warpgroup.mma", "nvvm.wgmma.mma_async")
_LOOP_BOUNDS = 3


class Way(Enum):
    READ = auto()  # by threads, which may also write
    WRITE = auto()  # by threads
    TMA_LOAD = auto()
    UNKNOWN = auto()  # may be any of these


@dataclass(frozen=True)
class SharedAccess:
    """An op that touches shared memory, other than to read it in the async proxy."""

    op: ir.Operation
    way: Way
    buffer: int | None  # where the buffer starts; None for any part of shared memory

    def overlaps(self, other: SharedAccess) -> bool:
        return None in (self.buffer, other.buffer) or self.buffer == other.buffer


def is_tma_load(op: ir.Operation) -> bool:
    return op.name.startswith(_TMA_LOADS)


def _own_asm(op: ir.Operation) -> str:
    return str(op.attributes["asm_string"].value) if FROM_TABLE in op.attributes else ""


def _is_opaque(op: ir.Operation) -> bool:
    if simulations.ATTRIBUTE in op.attributes:
        return "~{memory}" in op.attributes["constraints"].value
    return op.name.endswith(("inline_asm", "inline_ptx", ".call")) and not _own_asm(op)


def may_be_tma(op: ir.Operation) -> bool:
    return op.name.startswith(_TMA) or _is_opaque(op)


def _carried_to(op: ir.Operation, place: int) -> list[ir.Value] | None:
    """The values that a loop's or a branch's operand becomes."""
    if op.name == "scf.yield" and op.parent.name == "scf.if":
        return [op.parent.results[place]]
    if op.name == "scf.yield" and op.parent.name == "scf.for":
        op, place = op.parent, place + _LOOP_BOUNDS
    if op.name != "scf.for" or place < _LOOP_BOUNDS:
        return None
    place -= _LOOP_BOUNDS
    return [op.results[place], op.regions[0].blocks[0].arguments[place + 1]]


def _way(op: ir.Operation, place: int) -> Way | None:
    if _STORES.get(op.name) == place or _own_asm(op).startswith("st.async"):
        return Way.WRITE
    if op.name in (*_LOADS, "nvgpu.ldmatrix", "llvm.atomicrmw", "llvm.cmpxchg"):
        return Way.READ
    if is_tma_load(op) and place == 0:
        return Way.TMA_LOAD
    if op.name.startswith(_TMA) or op.name in _WGMMA or _own_asm(op).startswith("wgmma"):
        return None
    return Way.UNKNOWN


def _uses(memory: ir.Value) -> Iterator[tuple[ir.Operation, Way]]:
    """Follow an address forward, to each op that touches what is there."""
    pending, seen = [memory], set[ir.Operation]()
    carried = set[tuple[ir.Operation, int]]()
    while pending:
        for use in pending.pop().uses:
            op, place = use.owner.operation, use.operand_number
            if op in seen or (op, place) in carried or op.name in _IGNORING_CONTENTS:
                continue
            if op.name.startswith(_ADDRESSING) or _own_asm(op).startswith("// pin"):
                seen.add(op)
                pending += op.results
            elif (values := _carried_to(op, place)) is not None:
                carried.add((op, place))
                pending += values
            elif way := _way(op, place):
                yield op, way


def shared_accesses(ops: list[ir.Operation]) -> list[SharedAccess]:
    """Those among all the `ops` of a kernel."""
    found = []
    for op in ops:
        if op.name in ("gpu.dynamic_shared_memory", "memref.get_global"):
            start = attribute_of(op, "nvdsl.offset") or attribute_of(op, OF_BUFFER)
            buffer = None if start is None else start.value
            found += [SharedAccess(user, way, buffer) for user, way in _uses(op.result)]
    placed = {access.op for access in found}
    # The address that these have, if any, did not come from a buffer in plain sight.
    found += [
        SharedAccess(op, Way.TMA_LOAD, None) for op in ops if is_tma_load(op) and op not in placed
    ]
    return found


def _is_global(operand: ir.Value) -> bool:
    kind = operand.type
    if isinstance(kind, ir.MemRefType):
        if kind.memory_space is not None:
            return False
    elif str(kind) not in ("!llvm.ptr", "!llvm.ptr<1>"):
        return False
    while (op := defining_op(operand)) is not None:
        if op.name == "memref.alloca":
            return False
        if not op.name.startswith(("memref.", "builtin.")) or not op.operands:
            break
        operand = op.operands[0]
    return True


def is_global_load(op: ir.Operation) -> bool:
    return op.name in _LOADS and any(op.results[0].uses) and any(map(_is_global, op.operands))


def may_reach_peers(ops: list[ir.Operation]) -> bool:
    """Whether a thread loads or stores in another block's shared memory."""
    accesses = (op for op in ops if op.name in ("llvm.load", "llvm.store"))
    return any(str(op.operands[-1].type) == "!llvm.ptr<7>" for op in accesses)


def may_publish_globally(op: ir.Operation) -> bool:
    """Whether a thread writes global memory here, or may learn that another has."""
    name = op.name
    if name in ("nvvm.memory.barrier", "llvm.fence") or _is_opaque(op):
        return True
    if name in _LOADS:
        ordering = attribute_of(op, "ordering")
        if (ordering is None or not ordering.value) and "volatile_" not in op.attributes:
            return False
    harmless = (*_ADDRESSING, *_IGNORING_CONTENTS, *_TMA, *_COPIES_BY_THREADS, "scf.")
    return not name.startswith(harmless) and any(map(_is_global, op.operands))
