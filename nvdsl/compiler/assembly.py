"""Inline PTX for what LLVM cannot select: conversions, approximate math, and register lists."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from mlir import ir

from nvdsl.compiler.ordered_atomics import ordered_atomic
from nvdsl.core import dtypes, ptx
from nvdsl.emit.context import nested_ops
from nvdsl.emit.nvvm import SCOPE, inline_asm
from nvdsl.emit.ops import combine, constant, elements, from_elements, value, vector_of

_FP8 = {dtypes.e4m3.mlir: dtypes.e4m3, dtypes.e5m2.mlir: dtypes.e5m2}
_OPERAND = re.compile(r"\$(\d+)")


def _is_vector(x: ir.Value) -> bool:
    return isinstance(x.type, ir.VectorType)


def _scalars(x: ir.Value) -> list[ir.Value]:
    return elements(x) if _is_vector(x) else [x]


def _element(x: ir.Value) -> str:
    return str(x.type.element_type if _is_vector(x) else x.type)


def _like(model: ir.Value, scalars: list[ir.Value]) -> ir.Value:
    return from_elements(scalars) if _is_vector(model) else scalars[0]


def _approximate(op: ir.Operation) -> ir.Value:
    if "afn" not in str(op.attributes["fastmath"]) or _element(op.result) != "f32":
        return None

    def one(*operands: ir.Value) -> ir.Value:
        if op.name == "math.exp":
            operands = (combine("arith.mulf", operands[0], math.log2(math.e)),)
        result = inline_asm(ptx.approximate(op.name), "f32", *operands)
        return combine("arith.mulf", result, math.log(2)) if op.name == "math.log" else result

    return _like(op.result, list(map(one, *map(_scalars, op.operands))))


def _pairs(scalars: list[ir.Value]) -> list[tuple[ir.Value, ir.Value]]:
    return list(zip(scalars[::2], [*scalars[1::2], scalars[-1]], strict=False))


def _to_fp8(op: ir.Operation) -> ir.Value:
    if (dtype := _FP8.get(_element(op.result))) is None:
        return None
    source = _scalars(op.operands[0])
    if _element(op.operands[0]) != "f32":
        resize = "arith.truncf" if _element(op.operands[0]) == "f64" else "arith.extf"
        name = resize if op.name == "arith.truncf" else op.name
        source = [value(name, "f32", x) for x in source]
    packed = [inline_asm(ptx.to_fp8(dtype), "i16", high, low) for low, high in _pairs(source)]
    bits = elements(
        value("vector.bitcast", vector_of(2 * len(packed), "i8"), from_elements(packed))
    )
    return value("arith.bitcast", op.result.type, _like(op.result, bits[: len(source)]))


def _from_fp8(op: ir.Operation) -> ir.Value:
    source = op.operands[0]
    if (dtype := _FP8.get(_element(source))) is None:
        return None
    kind = vector_of(source.type.shape[0], "i8") if _is_vector(source) else "i8"
    bits, halves = _scalars(value("arith.bitcast", kind, source)), []
    for pair in _pairs(bits):
        word = elements(value("vector.bitcast", "vector<1xi16>", from_elements(pair)))[0]
        both = from_elements([inline_asm(ptx.from_fp8(dtype), "i32", word)])
        halves += elements(value("vector.bitcast", "vector<2xf16>", both))
    wide = [value("arith.extf", "f32", half) for half in halves[: len(bits)]]
    if (target := _element(op.result)) != "f32":
        wide = [value("arith.extf" if target == "f64" else "arith.truncf", target, x) for x in wide]
    return _like(op.result, wide)


def _to_integer(op: ir.Operation) -> ir.Value | None:
    """Saturate, and take NaN to 0. LLVM leaves both undefined, and wraps the narrow types."""
    source = dtypes.BY_MLIR[_element(op.operands[0])]
    target = dtypes.converted_integer(op.name, _element(op.result))
    if target.bits == 1 or source.bits == 8:
        return None

    def one(x: ir.Value) -> ir.Value:
        wide = dtypes.promote(source, dtypes.f32)
        x = x if source is wide else value("arith.extf", "f32", x)
        result = inline_asm(ptx.to_integer(wide, target), f"i{max(target.bits, 16)}", x)
        if 64 in (wide.bits, target.bits):  # there `cvt` takes NaN to the top bit alone
            is_nan = value("arith.cmpf", "i1", x, x, predicate="14 : i64")
            result = value("arith.select", result.type, is_nan, constant(0, result.type), result)
        return value("arith.trunci", "i8", result) if target.bits == 8 else result

    return _like(op.result, list(map(one, _scalars(op.operands[0]))))


def _spell_out_registers(op: ir.Operation) -> ir.Value:
    """Turn each vector of an entry of the PTX table into `{$i, $j, ...}`."""
    values = [*op.results, *op.operands]
    if not any(map(_is_vector, values)):
        return None
    letters = op.attributes["constraints"].value.split(",")
    counts = [x.type.shape[0] if _is_vector(x) else 1 for x in values]
    starts = [sum(counts[:i]) for i in range(len(counts))]
    constraints = [
        str(starts[int(letter)] + k) if letter.isdigit() else letter
        for letter, count in zip(letters, counts, strict=False)
        for k in range(count)
    ] + letters[len(values) :]

    def spelled(match: re.Match[str]) -> str:
        i = int(match[1])
        registers = ", ".join(f"${starts[i] + k}" for k in range(counts[i]))
        return f"{{{registers}}}" if _is_vector(values[i]) else registers

    text = op.attributes["asm_string"].value
    text = "" if text.startswith("// pin") else _OPERAND.sub(spelled, text)
    asm = ptx.Asm(text, ",".join(constraints), "has_side_effects" in op.attributes)
    operands = [scalar for operand in op.operands for scalar in _scalars(operand)]
    if not len(op.results):
        inline_asm(asm, None, *operands)
        return ()
    element, count = _element(op.result), counts[0]
    if count == 1:
        return _like(op.result, [inline_asm(asm, element, *operands)])
    struct = inline_asm(asm, f"!llvm.struct<({', '.join([element] * count)})>", *operands)
    kind = op.result.type.element_type
    return from_elements(
        [value("llvm.extractvalue", kind, struct, position=[k]) for k in range(count)]
    )


def _parity_wait(op: ir.Operation) -> ir.Value:
    address = value("llvm.ptrtoint", "i32", op.operands[0])
    inline_asm(ptx.wait_parity(cluster=SCOPE in op.attributes), None, address, op.operands[1])
    return ()


def _extreme(op: ir.Operation) -> ir.Value:
    """One `max.NaN` or `min.NaN`, where MLIR's expansion takes two comparisons and two selects."""
    if _element(op.result) not in ("f32", "f16", "bf16"):
        return None
    name = op.name.replace("arith", "llvm.intr").removesuffix("f")
    return value(name, op.result.type, *op.operands)


def _extract_slice(op: ir.Operation) -> ir.Value:
    source, start = op.operands[0], op.attributes["offsets"][0].value
    lanes = list(range(start, start + op.result.type.shape[0]))
    return value("vector.shuffle", op.result.type, source, source, mask=lanes)


def _insert_slice(op: ir.Operation) -> ir.Value:
    part, whole = map(elements, op.operands)
    start = op.attributes["offsets"][0].value
    return from_elements([*whole[:start], *part, *whole[start + len(part) :]])


# Each returns the op's new result, () if it has none, or None to leave the op alone.
_EXPANSIONS: dict[str, Callable[[ir.Operation], ir.Value]] = {
    **dict.fromkeys(ptx.APPROXIMATIONS, _approximate),
    "math.ctpop": lambda op: value("llvm.intr.ctpop", op.result.type, op.operands[0]),
    "arith.maximumf": _extreme,
    "arith.minimumf": _extreme,
    "math.trunc": lambda op: value("llvm.intr.trunc", op.result.type, op.operands[0]),
    # A conversion from an integer by way of f32 is folded into one.
    **dict.fromkeys(("arith.truncf", "arith.sitofp", "arith.uitofp"), _to_fp8),
    "arith.extf": _from_fp8,
    **dict.fromkeys(("arith.fptosi", "arith.fptoui"), _to_integer),
    "vector.extract_strided_slice": _extract_slice,
    "vector.insert_strided_slice": _insert_slice,
    "llvm.atomicrmw": ordered_atomic,
    "llvm.inline_asm": _spell_out_registers,
    "nvvm.mbarrier.try_wait.parity": _parity_wait,
}


def expand_to_assembly(root: ir.Operation) -> None:
    for op in nested_ops(root, *_EXPANSIONS):
        with ir.InsertionPoint(op), op.location:
            replacement = _EXPANSIONS[op.name](op)
        if replacement is not None:
            if len(op.results):
                op.result.replace_all_uses_with(replacement)
            op.erase()
