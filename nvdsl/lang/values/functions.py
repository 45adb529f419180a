"""Math functions of numbers and fragments. On Python numbers they give Python numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import add, mul, truediv
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.rounding import fused_multiply_add
from nvdsl.emit.ops import value
from nvdsl.lang.protocols import Elementwise
from nvdsl.lang.values.number import (
    Number,
    Numeric,
    Operand,
    cast,
    elementwise,
    record,
    require_arithmetic,
    unify,
)

T = TypeVar("T")
E = TypeVar("E", bound=Operand)
N = TypeVar("N", bound=Number)
_NEGATED = (dtypes.i32, dtypes.i64, dtypes.index)
_APPROXIMATE = "#arith.fastmath<afn>"


class _Unary(Protocol):
    @overload
    def __call__(self, x: N, *, fast: bool = False) -> N: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, x: Numeric, *, fast: bool = False) -> float: ...
    @overload
    def __call__(self, x: Elementwise[E], *, fast: bool = False) -> E: ...


class _Rounding(Protocol):
    @overload
    def __call__(self, x: N) -> N: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, x: Numeric) -> float: ...
    @overload
    def __call__(self, x: Elementwise[E]) -> E: ...


def _any_traced(*numbers: object) -> bool:
    return any(isinstance(x, Number) for x in numbers)


def _in_numpy(function: Callable[..., np.generic], *numbers: object) -> float:
    return function(*numbers).item()


def float_op(name: str, *numbers: object, fast: bool = False) -> Number:
    """Narrow floats and integers are computed in f32; a narrow float is rounded back."""
    operands = unify(*numbers)
    given = operands[0].dtype
    working = dtypes.f64 if given is dtypes.f64 else dtypes.f32
    operands = [cast(x, working) for x in operands]
    flags = fast and working is dtypes.f32 and _APPROXIMATE
    result = Number(value(name, operands[0].type, *operands, fastmath=flags), working)
    record(result, partial(float_op, name), *operands)
    return cast(result, given if given.is_float else working)


def _unary(name: str, on_host: Callable[[Any], Any], fast_form: str = "") -> _Unary:
    def function(x: Operand, *, fast: bool = False) -> Operand:
        return float_op(name, x, fast=fast) if _any_traced(x) else float(on_host(x))

    function.__name__ = function.__qualname__ = short = name.removeprefix("math.")
    function.__doc__ = f"`{short}(x)`." + (fast_form and f" With `fast`, one `{fast_form}`.")
    return elementwise(function)  # type: ignore[return-value]


def _rounding(name: str, on_host: Callable[[Any], Any], summary: str) -> _Rounding:
    def function(x: Operand) -> Operand:
        if not isinstance(x, Number):
            return on_host(x).item()
        return float_op(name, x) if x.dtype.is_float else x

    function.__name__ = function.__qualname__ = on_host.__name__
    function.__doc__ = f"The whole number {summary}, in `x`'s own type."
    return elementwise(function)  # type: ignore[return-value]


exp = _unary("math.exp", np.exp, "ex2.approx")
exp2 = _unary("math.exp2", np.exp2, "ex2.approx")
expm1 = _unary("math.expm1", np.expm1)
log = _unary("math.log", np.log, "lg2.approx")
log2 = _unary("math.log2", np.log2, "lg2.approx")
log1p = _unary("math.log1p", np.log1p)
sqrt = _unary("math.sqrt", np.sqrt, "sqrt.approx")
rsqrt = _unary("math.rsqrt", lambda x: 1 / np.sqrt(x), "rsqrt.approx")
sin = _unary("math.sin", np.sin, "sin.approx")
cos = _unary("math.cos", np.cos, "cos.approx")
tan = _unary("math.tan", np.tan)
tanh = _unary("math.tanh", np.tanh, "tanh.approx")
erf = _unary("math.erf", math.erf)
floor = _rounding("math.floor", np.floor, "at or below `x`")
ceil = _rounding("math.ceil", np.ceil, "at or above `x`")
trunc = _rounding("math.trunc", np.trunc, "next to `x` towards zero")
rint = _rounding("math.roundeven", np.rint, "nearest to `x`, the even one in a tie")


@overload
def divide(a: float, b: float, *, fast: bool = False) -> float: ...
@overload
def divide(a: N, b: Numeric, *, fast: bool = False) -> N: ...
@overload
def divide(a: Numeric, b: N, *, fast: bool = False) -> N: ...
@overload
def divide(a: Elementwise[E], b: Operand, *, fast: bool = False) -> E: ...
@overload
def divide(a: Operand, b: Elementwise[E], *, fast: bool = False) -> E: ...
@elementwise
def divide(a: Operand, b: Operand, *, fast: bool = False) -> Operand:
    """`a / b` in floating point. With `fast`, one `div.approx`, good to two last places."""
    return float_op("arith.divf", a, b, fast=fast) if _any_traced(a, b) else truediv(a, b)


@overload
def fma(a: float, b: float, c: float) -> float: ...
@overload
def fma(a: N, b: Numeric, c: Numeric) -> N: ...
@overload
def fma(a: Numeric, b: N, c: Numeric) -> N: ...
@overload
def fma(a: Numeric, b: Numeric, c: N) -> N: ...
@overload
def fma(a: Elementwise[E], b: Operand, c: Operand) -> E: ...
@overload
def fma(a: Operand, b: Elementwise[E], c: Operand) -> E: ...
@overload
def fma(a: Operand, b: Operand, c: Elementwise[E]) -> E: ...
@elementwise
def fma(a: Operand, b: Operand, c: Operand) -> Operand:
    """`a * b + c`, rounded once."""
    if not _any_traced(a, b, c):
        if type(a) is type(b) is type(c) is float:
            return fused_multiply_add(a, b, c)
        return add(mul(a, b), c)
    a, b, c = unify(a, b, c)
    if a.dtype in (dtypes.f16, dtypes.bf16):  # math.fma would round to f32 first
        return Number(value("llvm.intr.fma", a.type, a, b, c), a.dtype)
    return float_op("math.fma", a, b, c) if a.dtype.is_float else a * b + c


def _extreme(a: object, b: object, floating: str, signed: str, unsigned: str) -> Number:
    a, b = unify(a, b)
    dtype = a.dtype
    require_arithmetic(dtype)
    name = floating if dtype.is_float else signed if dtype.is_signed else unsigned
    redo = partial(_extreme, floating=floating, signed=signed, unsigned=unsigned)
    return record(Number(value(name, a.type, a, b), dtype), redo, a, b)


@overload
def maximum(a: int, b: int) -> int: ...
@overload
def maximum(a: float, b: float) -> float: ...
@overload
def maximum(a: N, b: Numeric) -> N: ...
@overload
def maximum(a: Numeric, b: N) -> N: ...
@overload
def maximum(a: Elementwise[E], b: Operand) -> E: ...
@overload
def maximum(a: Operand, b: Elementwise[E]) -> E: ...
@elementwise
def maximum(a: Operand, b: Operand) -> Operand:
    """The greater of two, or NaN if either is one, as in NumPy."""
    if not _any_traced(a, b):
        return _in_numpy(np.maximum, a, b)
    return _extreme(a, b, "arith.maximumf", "arith.maxsi", "arith.maxui")


@overload
def minimum(a: int, b: int) -> int: ...
@overload
def minimum(a: float, b: float) -> float: ...
@overload
def minimum(a: N, b: Numeric) -> N: ...
@overload
def minimum(a: Numeric, b: N) -> N: ...
@overload
def minimum(a: Elementwise[E], b: Operand) -> E: ...
@overload
def minimum(a: Operand, b: Elementwise[E]) -> E: ...
@elementwise
def minimum(a: Operand, b: Operand) -> Operand:
    """The lesser of two, or NaN if either is one, as in NumPy."""
    if not _any_traced(a, b):
        return _in_numpy(np.minimum, a, b)
    return _extreme(a, b, "arith.minimumf", "arith.minsi", "arith.minui")


@overload
def isnan(x: float) -> bool: ...
@overload
def isnan(x: Number) -> Number: ...
@overload
def isnan(x: Elementwise[E]) -> E: ...
def isnan(x: Operand) -> Operand:
    """Whether `x` is a NaN."""
    return x != x


@overload
def isinf(x: float) -> bool: ...
@overload
def isinf(x: Number) -> Number: ...
@overload
def isinf(x: Elementwise[E]) -> E: ...
def isinf(x: Operand) -> Operand:
    """Whether `x` is infinite."""
    return abs(x) == math.inf  # type: ignore[arg-type]


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: float, b: float) -> float: ...
@overload
def cdiv(a: N, b: Numeric) -> N: ...
@overload
def cdiv(a: Numeric, b: N) -> N: ...
@overload
def cdiv(a: Elementwise[E], b: Operand) -> E: ...
@overload
def cdiv(a: Operand, b: Elementwise[E]) -> E: ...
def cdiv(a: Operand, b: Operand) -> Operand:
    """`a / b` rounded up: how many pieces of `b` cover `a`."""
    return _rounded_up(a, b)


def _rounded_up(a: Any, b: Any) -> Operand:
    kinds = [getattr(x, "dtype", None) for x in (a, b)]
    has_float = any(getattr(kind, "kind", None) == "f" for kind in kinds)
    if has_float or (_can_be_negated(a) and any(kinds[1] is kind for kind in (None, *_NEGATED))):
        return -(-a // b)
    return a // b + (a % b != 0)


def _can_be_negated(x: object) -> bool:
    """Unsigned numbers cannot be, and nor can the least of a signed type."""
    if not isinstance(x, Number):
        return isinstance(x, float) or (isinstance(x, int) and abs(x) < 2**31)
    if x.dtype is dtypes.i32 and x.trace.kernel is None:
        return True  # the host would go over to 64 bits
    return x.dtype in _NEGATED and x.form.is_of_sizes


def summand(x: T) -> T:
    """`x` in the type in which many of its kind are added up: one of at least 32 bits."""
    if isinstance(x, np.integer) and x.itemsize < 4:
        return np.int32(x)  # type: ignore[return-value]
    dtype = getattr(x, "dtype", None)
    if not isinstance(dtype, DType) or dtype.bits >= 32:
        return x
    return cast(x, dtypes.f32 if dtype.is_float else dtypes.i32)  # type: ignore[return-value]
