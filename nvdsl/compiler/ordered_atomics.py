"""Atomics with an order or a scope, as inline PTX.

LLVM 22 turns each `atomicrmw` that has an instruction into a relaxed one for the GPU, whatever it
asks for. Those that become a loop of `atom.cas` keep their meaning.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects.llvm import AtomicBinOp, AtomicOrdering

from nvdsl.core.ptx import Asm
from nvdsl.emit.context import attribute_of
from nvdsl.emit.nvvm import inline_asm
from nvdsl.emit.ops import constant, elements, from_elements, value, vector_of

_ORDERS = {"monotonic": "relaxed", "seq_cst": "acq_rel"}
_SCOPES = {"block": "cta", "cluster": "cluster", "device": "gpu"}
_SPACES = {"!llvm.ptr<1>": ".global", "!llvm.ptr<3>": ".shared", "!llvm.ptr<7>": ".shared::cluster"}
_FLOAT_SUMS = {"f16": "add.noftz.f16", "bf16": "add.noftz.bf16", "f32": "add.f32", "f64": "add.f64"}
_OPERATIONS = {
    "add": "add.u",
    "sub": "add.u",
    "uinc_wrap": "inc.u",
    "udec_wrap": "dec.u",
    "xchg": "exch.b",
    "_and": "and.b",
    "_or": "or.b",
    "_xor": "xor.b",
    "max": "max.s",
    "min": "min.s",
    "umax": "max.u",
    "umin": "min.u",
}
_VECTOR_KINDS = ("fadd", "fmax", "fmin")
_REGISTERS = {16: "h", 32: "r", 64: "l"}


def _operation(kind: str, element: ir.Type) -> str | None:
    if kind == "fadd":
        return _FLOAT_SUMS.get(str(element))
    has_instruction = kind in _OPERATIONS and getattr(element, "width", 0) in (32, 64)
    return f"{_OPERATIONS[kind]}{element.width}" if has_instruction else None


def _vector_atomic(op: ir.Operation, kind: str) -> ir.Value:
    """LLVM has no vector `atom`, nor the `red` that serves if nothing reads the old values."""
    pointer, operand = op.operands
    element, length = operand.type.element_type, operand.type.shape[0]
    word, register = f"i{element.width}", _REGISTERS[element.width]
    bits = elements(value("arith.bitcast", vector_of(length, word), operand))
    address, inputs = value("llvm.ptrtoint", "i64", pointer), ["l", *[register] * length]
    name = f"global.{kind[1:]}{'.noftz' if element.width == 16 else ''}.v{length}.{element}"

    def listed(first: int) -> str:
        return "{" + ", ".join(f"${first + i}" for i in range(length)) + "}"

    if not list(op.result.uses):
        constraints = ",".join([*inputs, "~{memory}"])
        inline_asm(Asm(f"red.{name} [$0], {listed(1)};", constraints), None, address, *bits)
        return operand
    text = f"atom.{name} {listed(0)}, [${length}], {listed(length + 1)};"
    constraints = ",".join([*[f"={register}"] * length, *inputs, "~{memory}"])
    results = f"!llvm.struct<({', '.join([word] * length)})>"
    old = inline_asm(Asm(text, constraints), results, address, *bits)
    words = [value("llvm.extractvalue", word, old, position=[i]) for i in range(length)]
    return value("arith.bitcast", operand.type, from_elements(words))


def ordered_atomic(op: ir.Operation) -> ir.Value | None:
    """The result of the instruction that `op` asks for; None if LLVM gets it right."""
    pointer, operand = op.operands
    kind = AtomicBinOp(op.attributes["bin_op"].value).name
    if isinstance(operand.type, ir.VectorType):
        is_global = str(pointer.type) == "!llvm.ptr<1>"
        return _vector_atomic(op, kind) if is_global and kind in _VECTOR_KINDS else None
    ordering = AtomicOrdering(op.attributes["ordering"].value).name
    named = attribute_of(op, "syncscope")
    scope = _SCOPES.get(named.value, "sys") if named is not None else "sys"
    space, operation = _SPACES.get(str(pointer.type), ""), _operation(kind, operand.type)
    usual_scope = "cta" if space == ".shared" else "gpu"
    if operation is None or (ordering == "monotonic" and scope == usual_scope):
        return None
    element = operand.type
    bits, is_float = f"i{element.width}", isinstance(element, ir.FloatType)
    if is_float:
        operand = value("arith.bitcast", bits, operand)
    if kind == "sub":
        operand = value("arith.subi", bits, constant(0, bits), operand)
    address_bits = 32 if "shared" in space else 64
    address = value("llvm.ptrtoint", f"i{address_bits}", pointer)
    text = f"atom.{_ORDERS.get(ordering, ordering)}.{scope}{space}.{operation} $0, [$1], $2;"
    if ordering == "seq_cst":
        text = f"fence.sc.{scope}; {text}"
    register = _REGISTERS[element.width]
    constraints = f"={register},{_REGISTERS[address_bits]},{register},~{{memory}}"
    old = inline_asm(Asm(text, constraints), bits, address, operand)
    return value("arith.bitcast", element, old) if is_float else old
