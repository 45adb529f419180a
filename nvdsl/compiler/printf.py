"""Make a `gpu.printf`'s format agree with its values.

CUDA's printf reads each value at the width that the format names. An index has 32 bits in most
kernels, so the `%llu` of LLVM's examples would read two values as one.
"""

from __future__ import annotations

import re

from mlir import ir

from nvdsl.core.errors import CompileError
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import value

_CONVERSION = re.compile(r"%(?P<flags>[-+ #0]*\d*(?:\.\d*)?)[hlzjt]*(?P<letter>.?)", re.DOTALL)
_INTEGERS, _FLOATS, _SIGNED = set("diuxXocp"), set("eEfFgG"), set("di")


def _as_integer(number: ir.Value, bits: int, *, signed: bool) -> ir.Value:
    if isinstance(number.type, ir.IndexType):
        name = "index_cast" if signed else "index_castui"
    elif number.type.width == bits:
        return number
    elif number.type.width > bits:
        name = "trunci"
    else:
        name = "extsi" if signed and number.type.width > 1 else "extui"
    return value(f"arith.{name}", f"i{bits}", number)


def _match(op: ir.Operation) -> None:
    text, line = op.attributes["format"].value, source_line(op.location)
    positions = iter(range(len(op.operands)))

    def respell(conversion: re.Match[str]) -> str:
        if conversion[0] == "%%":
            return "%%"
        if (position := next(positions, None)) is None:
            raise CompileError(f"{text!r} needs more values than its {len(op.operands)}", line)
        number, flags, letter = op.operands[position], conversion["flags"], conversion["letter"]
        is_float = isinstance(number.type, ir.FloatType)
        if letter not in (_FLOATS if is_float else _INTEGERS):
            remedy = "%f, %e or %g" if is_float else "%d, %u or %x"
            raise CompileError(f"{conversion[0]} cannot print {number.type}; use {remedy}", line)
        if not is_float:
            bits = 32 if letter == "c" else 64
            op.operands[position] = _as_integer(number, bits, signed=letter in _SIGNED)
        return f"%{flags}{'' if is_float or letter in 'cp' else 'll'}{letter}"

    op.attributes["format"] = ir.StringAttr.get(_CONVERSION.sub(respell, text))


def match_print_formats(function: ir.Operation) -> None:
    for op in nested_ops(function, "gpu.printf"):
        with ir.InsertionPoint(op), op.location:
            _match(op)
