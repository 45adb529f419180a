"""The host function's `arith` and `math` ops, as formulas that are both Python and C.

Integers are held as their signed value, except that an `i1` is 0 or 1. The functions that the
formulas call are defined here for Python, and by the export's `support.c` and libm for C.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat

import numpy as np

from nvdsl.core.dtypes import DType
from nvdsl.core.errors import SourceLine
from nvdsl.core.rounding import fused_multiply_add, round_half_away

# Integer ops whose result may not fit. The host checks them, unless they are marked `nvdsl.wraps`.
MAY_OVERFLOW = frozenset(("addi", "subi", "muli", "shli", "ipowi", "index_cast"))
DIVISIONS = frozenset("divsi remsi floordivsi ceildivsi divui remui ceildivui".split())
DOUBLE = struct.Struct("<d")


class Operation(NamedTuple):
    """An `arith` or `math` op. `source` is its first operand's type."""

    op: str
    source: DType
    target: DType
    predicate: int | None
    line: SourceLine | None

    @property
    def name(self) -> str:
        return self.op.partition(".")[2]


def signed(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


def unsigned(number: int, bits: int) -> int:
    return number & ((1 << bits) - 1)


def held(number: Any, dtype: DType) -> int | float:
    """`number` rounded or wrapped to `dtype`."""
    if dtype.is_float:
        with np.errstate(all="ignore"):
            return float(dtype.numpy.type(number))
    return int(number) & 1 if dtype.bits == 1 else signed(int(number), dtype.bits)


def to_bytes(number: float, dtype: DType) -> bytes:
    if dtype.is_float:
        return np.array(number, dtype.numpy).tobytes()
    return unsigned(int(number), dtype.bits).to_bytes(dtype.itemsize, "little")


def to_bits(number: float, dtype: DType) -> int:
    return int.from_bytes(to_bytes(number, dtype), "little", signed=True)


def passed(number: float, dtype: DType) -> int | float | bytes:
    """An argument as a routine takes it. As bytes, a float equals only itself: 0.0 is not -0.0."""
    return DOUBLE.pack(number) if dtype.is_float else held(number, dtype)


# `a` and `b` are the operands as signed numbers, and `ua` and `ub` as unsigned ones. `wa` and `wb`
# are for results that may wrap: signed in Python, where none does, and unsigned in C.
_INTEGER = {
    "addi": "{wa} + {wb}",
    "subi": "{wa} - {wb}",
    "muli": "{wa} * {wb}",
    "andi": "{a} & {b}",
    "ori": "{a} | {b}",
    "xori": "{a} ^ {b}",
    "divsi": "quotient({a}, {b})",
    "remsi": "{wa} - {wb} * quotient({a}, {b})",
    "floordivsi": "floor_quotient({a}, {b})",
    "ceildivsi": "floor_quotient({a}, {b}) + ({wa} != {wb} * floor_quotient({a}, {b}))",
    "divui": "{ua} {over} {ub}",
    "remui": "{ua} % {ub}",
    "ceildivui": "{ua} {over} {ub} + ({ua} % {ub} != 0)",
    "minsi": "lesser({a}, {b})",
    "maxsi": "greater({a}, {b})",
    "minui": "lesser({ua}, {ub})",
    "maxui": "greater({ua}, {ub})",
    "absi": "{wa} * (1 - 2 * ({a} < 0))",
    # C does not define one shift by 64 places.
    "shli": "{wa} << lesser({ub}, 63) << ({ub} > 63)",
    "shrui": "{ua} >> lesser({ub}, 63) >> ({ub} > 63)",
    "shrsi": "{a} >> lesser({ub}, 63)",
    "ipowi": "power({a}, {b})",
    "ctpop": "ones({ua})",
    "ctlz": "{bits} - bit_length({ua})",
    "cttz": "lesser(ones(low_bits(~{ua} & ({ua} - 1), 64)), {bits})",
    **dict.fromkeys(("extsi", "trunci", "index_cast", "sitofp"), "{a}"),
    **dict.fromkeys(("extui", "index_castui", "uitofp"), "{ua}"),
}
_LIBM = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p floor ceil trunc round copysign sin cos tan "
    "sinh cosh tanh asin acos atan atan2 asinh acosh atanh erf erfc fma"
).split()
_TESTS = ["isnan", "isinf", "isfinite"]
_EXTREME = (  # it keeps a NaN, and orders the zeros
    "pick(isunordered({all}), NAN, "
    "copysign(which({all}), which(copysign(1, {a}), copysign(1, {b}))))"
)
_FLOAT = {
    "addf": "{a} + {b}",
    "subf": "{a} - {b}",
    "mulf": "{a} * {b}",
    "divf": "ratio({all})",
    "remf": "fmod({all})",
    "negf": "-{a}",
    "absf": "fabs({a})",
    "minimumf": _EXTREME.replace("which", "fmin"),
    "maximumf": _EXTREME.replace("which", "fmax"),
    "minnumf": "fmin({all})",
    "maxnumf": "fmax({all})",
    "roundeven": "rint({a})",
    "rsqrt": "ratio(1, sqrt({a}))",
    "fptosi": "to_signed({a}, {result_bits})",
    "fptoui": "to_unsigned({a}, {result_bits})",
    **dict.fromkeys(("powf", "fpowi"), "pow({all})"),
    **dict.fromkeys(("extf", "truncf"), "{a}"),
    **{name: name + "({a}) != 0" for name in _TESTS},
    **{name: name + "({all})" for name in _LIBM},
}
_ORDERS = ("<", "<=", ">", ">=")
_CMPI = (
    *(f"{{a}} {sign} {{b}}" for sign in ("==", "!=", *_ORDERS)),
    *(f"{{ua}} {sign} {{ub}}" for sign in _ORDERS),
)
_RELATIONS = [f"{{a}} {sign} {{b}}" for sign in ("==", ">", ">=", "<", "<=", "!=")]
_CMPF = (
    "0",
    *(f"pick(isunordered({{all}}), 0, {test})" for test in (*_RELATIONS, "1")),
    *(f"pick(isunordered({{all}}), 1, {test})" for test in (*_RELATIONS, "0")),
    "1",
)


def formula(operation: Operation, operands: Sequence[str], *, in_c: bool = False) -> str | None:
    """The result before it is wrapped to its type, or None for an unknown op or a bitcast."""
    _, source, target, predicate, _ = operation
    if predicate is None:
        form = (_FLOAT if source.is_float else _INTEGER).get(operation.name)
    else:
        form = (_CMPF if source.is_float else _CMPI)[predicate]
    names = {"all": ", ".join(operands), "over": "/" if in_c else "//"}
    for letter, operand in zip("ab", operands, strict=False):
        names[letter] = f"(-{operand})" if source.bits == 1 else operand
        names[f"u{letter}"] = f"low_bits({operand}, {source.bits})"
        names[f"w{letter}"] = f"(uint64_t){names[letter]}" if in_c else names[letter]
    return form and f"({form.format(bits=source.bits, result_bits=target.bits, **names)})"


def _power(base: int, exponent: int) -> int:
    """Exact if it fits in 64 bits, and otherwise a larger number with the same low bits."""
    if exponent < 0:
        return int(base ** (exponent % 2)) * (abs(base) == 1)
    if exponent < 64 or abs(base) < 2:
        return int(base**exponent)
    return pow(base, exponent, 1 << 64) + (1 << 64)


def _saturated(number: float, low: int, high: int) -> int:
    return 0 if math.isnan(number) else int(max(low, min(number, high)))


def _quiet(function: Callable[..., SupportsFloat]) -> Callable[..., float]:
    """As in C, it gives an infinity or a NaN where Python's `math` would raise."""
    return np.errstate(all="ignore")(lambda *numbers: float(function(*map(float, numbers))))


_NUMPYS = [*_LIBM, *_TESTS, "fmod", "fabs", "fmin", "fmax", "rint"]
FUNCTIONS: dict[str, object] = {
    **{name: _quiet(getattr(np, name)) for name in _NUMPYS if hasattr(np, name)},
    "round": _quiet(round_half_away),
    "pow": _quiet(np.float_power),
    "erf": math.erf,
    "erfc": math.erfc,
    "fma": fused_multiply_add,
    "ratio": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
    "isunordered": lambda a, b: a != a or b != b,
    "NAN": math.nan,
    "to_signed": lambda x, bits: _saturated(x, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1),
    "to_unsigned": lambda x, bits: _saturated(x, 0, 2**bits - 1),
    "pick": lambda condition, a, b: a if condition else b,
    "lesser": min,
    "greater": max,
    "low_bits": unsigned,
    "quotient": lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b),
    "floor_quotient": lambda a, b: a // b,
    "power": _power,
    "ones": int.bit_count,
    "bit_length": int.bit_length,
}


def bitcast(number: float, source: DType, target: DType) -> int | float:
    return held(np.frombuffer(to_bytes(number, source), target.numpy)[0], target)


def evaluate(operation: Operation, operands: Sequence[object]) -> int:
    """The value of `formula` for these integers."""
    return eval(str(formula(operation, [f"({number})" for number in operands])), {**FUNCTIONS})
