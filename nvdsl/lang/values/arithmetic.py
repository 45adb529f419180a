"""Python's operators as `arith` ops, on scalars or vectors that already share one type."""

from __future__ import annotations

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import combine, constant, emit, value, vector_of
from nvdsl.lang.values.signs import are_natural

_INTEGER_OPS = {
    "+": "arith.addi",
    "-": "arith.subi",
    "*": "arith.muli",
    "&": "arith.andi",
    "|": "arith.ori",
    "^": "arith.xori",
}
_FLOAT_OPS = {"+": "arith.addf", "-": "arith.subf", "*": "arith.mulf"}
# arith's predicate codes: signed, unsigned, and float, where only != holds for a NaN.
COMPARISONS = {
    "==": (0, 0, 1),
    "!=": (1, 1, 13),
    "<": (2, 6, 4),
    "<=": (3, 7, 5),
    ">": (4, 8, 2),
    ">=": (5, 9, 3),
}


def shaped_like(model: ir.Value, dtype: DType) -> ir.Type | str:
    """The type with `model`'s shape and `dtype`'s elements."""
    kind = model.type
    return vector_of(kind.shape[0], dtype.mlir) if isinstance(kind, ir.VectorType) else dtype.mlir


def compare(symbol: str, a: ir.Value, b: ir.Value | int, dtype: DType) -> ir.Value:
    signed, unsigned, floating = COMPARISONS[symbol]
    if not isinstance(b, ir.Value):
        b = constant(b, a.type)
    result = shaped_like(a, dtypes.bool_)
    if dtype.is_float:
        return value("arith.cmpf", result, a, b, predicate=f"{floating} : i64")
    code = signed if dtype.is_signed and not are_natural(dtype, a, b) else unsigned
    return value("arith.cmpi", result, a, b, predicate=f"{code} : i64")


def select(condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    return value("arith.select", a.type, condition, a, b)


def convert(x: ir.Value, source: DType, target: DType) -> ir.Value:
    """As NumPy's `astype`, except that a float saturates in an integer or FP8."""
    result = shaped_like(x, target)
    if source is target:
        return x
    small_float = any(dtype.is_float and dtype.bits == 8 for dtype in (source, target))
    same_width = source.is_float and target.is_float and source.bits == target.bits
    if (small_float or same_width) and dtypes.f32 not in (source, target):
        return convert(convert(x, source, dtypes.f32), dtypes.f32, target)
    if target is dtypes.bool_:
        return compare("!=", x, 0, source)
    if dtypes.index in (source, target):
        if source.is_float or target.is_float:
            return convert(convert(x, source, dtypes.i64), dtypes.i64, target)
        return value("arith.index_cast" if source.is_signed else "arith.index_castui", result, x)
    if source.is_float and target.is_float:
        return value("arith.extf" if target.bits > source.bits else "arith.truncf", result, x)
    if source.is_float:
        return value("arith.fptosi" if target.is_signed else "arith.fptoui", result, x)
    if target.is_float:
        return value("arith.sitofp" if source.is_signed else "arith.uitofp", result, x)
    if target.bits == source.bits:
        return x
    if target.bits < source.bits:
        return value("arith.trunci", result, x)
    return value("arith.extsi" if source.is_signed else "arith.extui", result, x)


def _remainder_has_wrong_sign(remainder: ir.Value, divisor: ir.Value, dtype: DType) -> ir.Value:
    signs = [compare("<", x, 0, dtype) for x in (remainder, divisor)]
    return combine("arith.andi", compare("!=", remainder, 0, dtype), combine("arith.xori", *signs))


def _divide_integers(
    symbol: str, a: ir.Value, b: ir.Value, dtype: DType, known: int | None
) -> ir.Value:
    natural = are_natural(dtype, a, b)
    if not natural and known is not None and known > 0 and known.bit_count() == 1:
        if symbol == "%":
            return combine("arith.andi", a, known - 1)
        shift = "arith.shrsi" if dtype.is_signed else "arith.shrui"
        return combine(shift, a, known.bit_length() - 1)
    if natural or not dtype.is_signed:
        return combine("arith.remui" if symbol == "%" else "arith.divui", a, b)
    quotient = combine("arith.divsi", a, b)
    remainder = combine("arith.subi", a, combine("arith.muli", quotient, b))
    wrong = _remainder_has_wrong_sign(remainder, b, dtype)
    if symbol == "%":
        return select(wrong, combine("arith.addi", remainder, b), remainder)
    return select(wrong, combine("arith.subi", quotient, 1), quotient)


def _divide_floats(symbol: str, a: ir.Value, b: ir.Value, dtype: DType) -> ir.Value:
    if dtype.bits < 32:  # the steps below would each round
        a, b = (convert(x, dtype, dtypes.f32) for x in (a, b))
        return convert(_divide_floats(symbol, a, b, dtypes.f32), dtypes.f32, dtype)
    remainder = combine("arith.remf", a, b)
    wrong = _remainder_has_wrong_sign(remainder, b, dtype)
    if symbol == "%":
        floored = select(wrong, combine("arith.addf", remainder, b), remainder)
        return combine("math.copysign", floored, b)
    # `floor(a / b)` would round 1.0 // 0.1 up to 10.
    nearly_whole = combine("arith.divf", combine("arith.subf", a, remainder), b)
    quotient = value("math.roundeven", a.type, nearly_whole)
    floored = select(wrong, combine("arith.subf", quotient, 1), quotient)
    plain = combine("arith.divf", a, b)
    return select(compare("==", b, 0, dtype), plain, combine("math.copysign", floored, plain))


def _shift(
    symbol: str, a: ir.Value, b: ir.Value, dtype: DType, known: int | None, bits: int
) -> ir.Value:
    """A count past the width shifts everything out, where LLVM would give poison."""
    if known is not None and known < 0:
        raise TraceError(f"a shift by {known}: the count cannot be negative")
    right = "arith.shrsi" if dtype.is_signed else "arith.shrui"
    name = "arith.shli" if symbol == "<<" else right
    if known is not None and known < bits:
        return combine(name, a, b)
    shifted = combine(name, a, combine("arith.minui", b, bits - 1))
    if name == "arith.shrsi":
        return shifted
    return select(compare("<", b, bits, dtypes.u64), shifted, constant(0, a.type))


def _integer_power(base: ir.Value, exponent: ir.Value, bits: int) -> ir.Value:
    """By squaring, once for each bit of the exponent."""
    carried = [constant(1, base.type), base, exponent]
    bounds, types = [constant(n) for n in (0, bits, 1)], [base.type] * 3
    loop = emit("scf.for", bounds, carried, results=types, regions=1)
    body = loop.regions[0].blocks.append(bounds[0].type, *types)
    with ir.InsertionPoint(body):
        _, power, square, rest = body.arguments
        is_odd = compare("!=", combine("arith.andi", rest, 1), 0, dtypes.u64)
        power = select(is_odd, combine("arith.muli", power, square), power)
        square, rest = combine("arith.muli", square, square), combine("arith.shrui", rest, 1)
        emit("scf.yield", power, square, rest)
    return loop.results[0]


def apply(
    symbol: str, a: ir.Value, b: ir.Value, dtype: DType, known: int | None, index_bits: int
) -> ir.Value:
    """`a symbol b`. `known` is `b`'s value, if that is an integer known now."""
    if dtype.is_float:
        if symbol in _FLOAT_OPS:
            return combine(_FLOAT_OPS[symbol], a, b)
        if symbol == "/":
            return combine("arith.divf", a, b)
        if symbol in ("//", "%"):
            return _divide_floats(symbol, a, b, dtype)
        if symbol == "**":
            return combine("math.powf", a, b)
        raise TraceError(f"{symbol} takes integers, not {dtype}")
    if symbol in _INTEGER_OPS:
        return combine(_INTEGER_OPS[symbol], a, b)
    bits = index_bits if dtype is dtypes.index else dtype.bits
    if symbol == "**":
        return _integer_power(a, b, bits)
    if symbol in ("<<", ">>"):
        return _shift(symbol, a, b, dtype, known, bits)
    if known == 0:
        raise TraceError(f"{symbol} by zero")
    return _divide_integers("%" if symbol == "%" else "//", a, b, dtype, known)


def apply_on_host(
    symbol: str, a: ir.Value, b: ir.Value, dtype: DType, known: int | None, index_bits: int
) -> ir.Value:
    """The host checks its integers for overflow, so it takes each operator as one op.

    Unsigned ones wrap round, as hashes need. MLIR's types have no sign, so the op is marked.
    """
    name = {**_INTEGER_OPS, "<<": "arith.shli", "**": "math.ipowi"}.get(symbol)
    if not dtype.is_integer or name is None or (symbol == "<<" and (known or 0) < 0):
        return apply(symbol, a, b, dtype, known, index_bits)
    return combine(name, a, b, **{"nvdsl.wraps": not dtype.is_signed and symbol not in "&|^"})
