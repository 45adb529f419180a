"""The `llvm` dialect: pointers, structs and atomics."""

from __future__ import annotations

import re

import numpy as np
from mlir import ir
from mlir.dialects import llvm

from nvdsl.core.errors import MemoryAccessError
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.ops.arith import BINARY, unsigned
from nvdsl.sim.ops.orderings import llvm_ordering
from nvdsl.sim.ops.polls import poll
from nvdsl.sim.values import Registers, Value, element, uniform

_DYNAMIC_INDEX = -(2**31)


def _filled(op: Op, mlir_type: ir.Type, byte: int) -> Value:
    if str(mlir_type).startswith("!llvm.struct"):
        return tuple(_filled(op, member, byte) for member in llvm.StructType(mlir_type).body)
    dtype, length = op.dtype(mlir_type), op.length(mlir_type)
    value = np.full(dtype.itemsize, byte & 1 if dtype.kind == "b" else byte, np.uint8).view(dtype)[
        0
    ]
    return value if length is None else np.full((length, 1), value)


@handles("ub.poison", "llvm.mlir.poison", "llvm.mlir.undef", "llvm.mlir.zero")
def _undefined(op: Op) -> None:
    """An undefined float is NaN, so that a result which depends on it shows that."""
    op.is_constant(_filled(op, op.result_type, 0 if op.name == "llvm.mlir.zero" else 0xFF))


@handles("llvm.extractvalue")
def _extract_value(op: Op) -> Step:
    path = op.numbers("position")

    def extract(struct: Value) -> Value:
        for position in path:
            struct = struct[position]
        return struct

    return op.computes(extract)


def _with_member(struct: tuple[Value, ...], path: list[int], value: Value) -> tuple[Value, ...]:
    position, *rest = path
    member = _with_member(struct[position], rest, value) if rest else value
    return (*struct[:position], member, *struct[position + 1 :])


@handles("llvm.insertvalue")
def _insert_value(op: Op) -> Step:
    path = op.numbers("position")
    return op.computes(lambda struct, value: _with_member(struct, path, value))


@handles("llvm.inttoptr")
def _int_to_pointer(op: Op) -> Step:
    return op.computes(lambda number: unsigned(number).astype(np.int64))


@handles("llvm.ptrtoint")
def _pointer_to_int(op: Op) -> Step:
    dtype = op.dtype()
    return op.computes(lambda pointer: pointer.astype(dtype))


@handles("llvm.addrspacecast", "llvm.freeze")
def _same(op: Op) -> Step:
    return op.computes(lambda value: value)


@handles("llvm.getelementptr")
def _element_pointer(op: Op) -> Step:
    pointee, indices = op.attribute("elem_type").value, op.numbers("rawConstantIndices")
    if len(indices) != 1 or re.match(r"!llvm\.(struct|array)", str(pointee)):
        raise op.unsupported(f"llvm.getelementptr into {pointee}")
    size, (index,) = op.dtype(pointee).itemsize * (op.length(pointee) or 1), indices
    if index == _DYNAMIC_INDEX:
        return op.computes(lambda pointer, count: pointer + count.astype(np.int64) * size)
    return op.computes(lambda pointer: pointer + index * size)


def _is_atomic(op: Op) -> bool:
    return op.has("volatile_") or op.has("ordering") and op.attribute("ordering").value != 0


def _alignment(op: Op, mlir_type: ir.Type) -> int:
    size = op.dtype(mlir_type).itemsize * (op.length(mlir_type) or 1)
    return int(op.attribute("alignment").value) if op.has("alignment") else min(size & -size, 16)


@handles("llvm.load")
def _load(op: Op) -> Step:
    (pointer,), out, dtype, length = op.operands, op.result, op.dtype(), op.length()
    alignment = _alignment(op, op.result_type)
    is_atomic = _is_atomic(op) and length is None
    site = op.site("atomically reads", llvm_ordering(op)) if is_atomic else op.site("reads")

    def step(strand: Strand, r: Registers) -> None:
        r[out] = access.load(strand, site, r[pointer], dtype, length, alignment)

    return poll(op, site) if site.polls else step


@handles("llvm.store")
def _store(op: Op) -> Step:
    (value, pointer), alignment = op.operands, _alignment(op, op.operand_type(0))
    atomic = _is_atomic(op) and op.length(op.operand_type(0)) is None
    site = op.site("atomically writes", llvm_ordering(op)) if atomic else op.site("writes")

    def publish(strand: Strand, r: Registers) -> None:
        access.update(strand, site, r[pointer], lambda old, new: new, r[value])

    def store(strand: Strand, r: Registers) -> None:
        access.store(strand, site, r[pointer], r[value], alignment)

    return publish if atomic else store


_ATOMICS = {
    "xchg": lambda old, new: new,
    "nand": lambda old, new: ~(old & new),
    "uinc_wrap": lambda old, top: np.where(unsigned(old) >= unsigned(top), 0, old + 1),
    "udec_wrap": lambda old, top: np.where(
        (old == 0) | (unsigned(old) > unsigned(top)), top, old - 1
    ),
    **{name: BINARY[f"{name}i"] for name in ("add", "sub", "and", "or", "xor")},
    **{name: BINARY[f"{name}si"] for name in ("max", "min")},
    **{f"u{name}": BINARY[f"{name}ui"] for name in ("max", "min")},
    **{f"f{name}": BINARY[f"{name}f"] for name in ("add", "sub", "maximum", "minimum")},
    **{f"f{name}": BINARY[f"{name}numf"] for name in ("max", "min")},
}


@handles("llvm.atomicrmw")
def _atomic(op: Op) -> Step:
    (pointer, value), out, line = op.operands, op.result, op.line
    kind = llvm.AtomicBinOp(op.attribute("bin_op").value).name.strip("_")
    if kind not in _ATOMICS:
        raise op.unsupported(f"llvm.atomicrmw {kind} on {op.result_type}")
    site, combine = op.site("atomically updates", llvm_ordering(op)), _ATOMICS[kind]

    def step(strand: Strand, r: Registers) -> None:
        r[out] = access.update(strand, site, r[pointer], combine, r[value])

    def each_element(strand: Strand, r: Registers) -> None:
        vector, first = r[value], r[pointer]
        if np.any(first % (len(vector) * vector.itemsize)):
            raise MemoryAccessError("a vector atomic is not aligned to its size", line)
        r[out] = np.stack(
            [
                access.update(
                    strand, site, first + i * vector.itemsize, combine, element(vector, i)
                )
                for i in range(len(vector))
            ]
        )

    if site.polls:
        return poll(op, site)
    return each_element if op.length() else step


@handles("llvm.cmpxchg")
def _compare_and_swap(op: Op) -> Step:
    (pointer, expected, value), out = op.operands, op.result
    site = op.site("atomically updates", llvm_ordering(op, "success_ordering"))
    failure = op.site("atomically reads", llvm_ordering(op, "failure_ordering"))

    def step(strand: Strand, r: Registers) -> None:
        seen = access.compare_and_swap(strand, (site, failure), r[pointer], r[expected], r[value])
        r[out] = seen, uniform(seen == r[expected])

    return step
