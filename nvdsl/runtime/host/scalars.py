"""The host function's `arith` and `math` ops, on Python numbers.

Integers are held as their signed value, except that an `i1` is 0 or 1.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nvdsl.core.dtypes import DType, converted_integer
from nvdsl.core.errors import SourceLine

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


def to_bytes(number: Any, dtype: DType) -> bytes:
    if dtype.is_float:
        return np.array(number, dtype.numpy).tobytes()
    return unsigned(number, dtype.bits).to_bytes(dtype.itemsize, "little")


def to_bits(number: float, dtype: DType) -> int:
    return int.from_bytes(to_bytes(number, dtype), "little", signed=True)


def passed(number: float, dtype: DType) -> int | float | bytes:
    """An argument as a routine takes it. As bytes, a float equals only itself: 0.0 is not -0.0."""
    return DOUBLE.pack(number) if dtype.is_float else held(number, dtype)


def _truncated_quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _ceiling_quotient(a: int, b: int) -> int:
    return -(-a // b)


def _power(base: int, exponent: int) -> int:
    """Exact if it fits in 64 bits, and otherwise a larger number with the same low bits."""
    if exponent < 0:
        return int(base ** (exponent % 2)) * (abs(base) == 1)
    if exponent < 64 or abs(base) < 2:
        return int(base**exponent)
    return pow(base, exponent, 1 << 64) + (1 << 64)


def _same(value: Any) -> Any:
    return value


_SIGNED: dict[str, Callable[..., Any]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "divsi": _truncated_quotient,
    "remsi": lambda a, b: a - b * _truncated_quotient(a, b),
    "floordivsi": operator.floordiv,
    "ceildivsi": _ceiling_quotient,
    "minsi": min,
    "maxsi": max,
    "absi": abs,
    "shli": lambda a, b: a << min(unsigned(b, 64), 64),
    "shrsi": lambda a, b: a >> min(unsigned(b, 64), 64),
    "ipowi": _power,
    **dict.fromkeys(("extsi", "trunci", "index_cast", "sitofp"), _same),
}
_UNSIGNED: dict[str, Callable[..., Any]] = {
    "divui": operator.floordiv,
    "remui": operator.mod,
    "ceildivui": _ceiling_quotient,
    "minui": min,
    "maxui": max,
    "shrui": lambda a, b: a >> min(b, 64),
    "ctpop": int.bit_count,
    **dict.fromkeys(("extui", "index_castui", "uitofp"), _same),
}
_NUMPY_NAMES = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p floor ceil trunc copysign sin cos tan sinh "
    "cosh tanh asin acos atan atan2 asinh acosh atanh isnan isinf isfinite"
)
_FLOAT: dict[str, Callable[..., Any]] = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "remf": np.fmod,
    "negf": np.negative,
    "absf": np.abs,
    "minimumf": np.minimum,
    "maximumf": np.maximum,
    "minnumf": np.fmin,
    "maxnumf": np.fmax,
    "powf": np.power,
    "fpowi": np.power,
    "roundeven": np.rint,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": lambda a, b, c: a * b + c,
    "erf": math.erf,
    "erfc": math.erfc,
    "extf": _same,
    "truncf": _same,
    **{name: getattr(np, name) for name in _NUMPY_NAMES.split()},
}
_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_CMPI = (operator.eq, operator.ne, *_ORDERS, *_ORDERS)  # signed, then unsigned
_CMPF = (operator.eq, operator.gt, operator.ge, operator.lt, operator.le, operator.ne)


def _compare_floats(predicate: int, a: float, b: float) -> bool:
    """Predicates go: false, six ordered, ord, six unordered, uno, true."""
    if math.isnan(a) or math.isnan(b):
        return predicate >= 8
    if predicate in (0, 7, 14, 15):
        return predicate in (7, 15)
    return bool(_CMPF[predicate % 7 - 1](a, b))


def evaluate(operation: Operation, operands: Sequence[Any]) -> Any:
    """The result before it is wrapped to its type, or None for an unknown op."""
    name, (_, dtype, target, predicate, _) = operation.name, operation
    if name == "bitcast":
        return np.frombuffer(to_bytes(operands[0], dtype), target.numpy)[0]
    if name == "cmpf" and predicate is not None:
        return _compare_floats(predicate, *operands)
    if name in ("fptosi", "fptoui"):
        return converted_integer(name, target.mlir).saturate(operands[0])
    if name in _FLOAT:
        with np.errstate(all="ignore"):
            return _FLOAT[name](*map(np.float64, operands))
    if dtype.is_float:
        return None
    as_signed = [signed(operand, dtype.bits) for operand in operands]
    if name in _SIGNED:
        return _SIGNED[name](*as_signed)
    as_unsigned = [unsigned(operand, dtype.bits) for operand in operands]
    if name == "cmpi" and predicate is not None:
        return _CMPI[predicate](*(as_signed if predicate < 6 else as_unsigned))
    if name == "ctlz":
        return dtype.bits - as_unsigned[0].bit_length()
    if name == "cttz":
        return (as_signed[0] & -as_signed[0]).bit_length() - 1 if operands[0] else dtype.bits
    return _UNSIGNED[name](*as_unsigned) if name in _UNSIGNED else None
