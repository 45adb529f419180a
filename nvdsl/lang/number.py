"""Run-time numbers: their operators, and how they mix with Python's."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn, ParamSpec

import ml_dtypes
import numpy as np
from mlir import ir

from nvdsl import dtypes
from nvdsl.dtypes import DType
from nvdsl.emit.ops import constant, value, vector_of
from nvdsl.errors import TraceError, user_line
from nvdsl.lang import arithmetic
from nvdsl.lang.affine import Affine
from nvdsl.lang.trace import active_trace, current

P = ParamSpec("P")
LITERALS = (bool, int, float, np.number, np.bool_, *(dtype.numpy.type for dtype in dtypes.ALL))
FORMAT_MARK = "\0"
_MOST_VALUES = 500_000
_AFFINE = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def elementwise(function: Callable[P, Any]) -> Callable[P, Any]:
    """Let a function of numbers take fragments too."""

    @wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> Any:
        for argument in args:
            if hasattr(argument, "apply_elementwise"):
                return argument.apply_elementwise(lambda *xs: function(*xs, **kwargs), args)
        return function(*args, **kwargs)

    return dispatch


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Any, Any], Any]:
    @elementwise
    def apply(a: Any, b: Any) -> Any:
        return binary(symbol, b, a) if reflected else binary(symbol, a, b)

    return apply


class Operators:
    """Python's arithmetic, for numbers and for whatever has `apply_elementwise`."""

    __array_ufunc__ = None  # NumPy's scalars then defer to the reflected operators

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", reflected=True)
    __and__, __rand__ = _operator("&"), _operator("&", reflected=True)
    __or__, __ror__ = _operator("|"), _operator("|", reflected=True)
    __xor__, __rxor__ = _operator("^"), _operator("^", reflected=True)
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", reflected=True)
    __rshift__, __rrshift__ = _operator(">>"), _operator(">>", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__: Any = _operator("==")
    __ne__: Any = _operator("!=")

    def __neg__(self) -> Any:
        return _negate(self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return _absolute(self)

    def __invert__(self) -> Any:
        return _invert(self)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def astype(self, dtype: Any) -> Any:
        """Convert as NumPy does, except that a float saturates in an integer or FP8."""
        return cast(self, dtypes.as_dtype(dtype))

    def bit_count(self) -> Any:
        """`popc`: the number of ones in the absolute value, as for Python's integers."""
        return _count_ones(self)

    def view(self, dtype: Any) -> Any:
        """The same bits, as another type of the same width."""
        return _reinterpret(self, dtypes.as_dtype(dtype))


def _copy_operators(cls: type) -> Any:
    """The bindings' classes allow no second base, so a subclass gets the methods by copy."""
    for name, member in vars(Operators).items():
        if name == "__array_ufunc__" or callable(member):
            setattr(cls, name, member)
    return cls


@_copy_operators
class Number(ir.Value):
    """A value known only at run time. One with a `length` is a vector of that many."""

    def __init__(self, raw: Any, dtype: DType, form: Affine | None = None) -> None:
        super().__init__(raw)
        self.trace = current()
        self.dtype = dtype
        kind = self.type
        self.length: int | None = kind.shape[0] if isinstance(kind, ir.VectorType) else None
        self._form = form
        self.trace.values += 1
        if self.trace.values > _MOST_VALUES:
            raise TraceError(
                f"the trace has passed {_MOST_VALUES:,} values; "
                "use nv.range for a loop that should not be unrolled"
            )

    @property
    def form(self) -> Affine:
        if self._form is None:
            self._form = Affine.unknown()
        return self._form

    def __repr__(self) -> str:
        return f"<run-time {self.dtype}{f' x {self.length}' if self.length else ''}>"

    def _refuse_unrewritten_print(self) -> None:
        if reason := self.trace.unreadable.get(sys._getframe(2).f_code.co_filename):
            raise TraceError(f"{self!r} cannot be printed here: {reason}")

    def __str__(self) -> str:
        self._refuse_unrewritten_print()
        return repr(self)

    def __format__(self, spec: str) -> str:
        """A mark that `print` replaces with the value."""
        self._refuse_unrewritten_print()
        self.trace.formatted.append((self, spec))
        return f"{FORMAT_MARK}{len(self.trace.formatted) - 1}{FORMAT_MARK}"

    def __bool__(self) -> bool:
        line = user_line()
        caller = sys._getframe(1).f_code
        reason = self.trace.unreadable.get(caller.co_filename) if line else None
        raise TraceError(
            f"Python cannot decide on {self!r} here: "
            + (
                reason
                or "nvdsl rewrites if, while, and, or and not in plain functions, but not in "
                "comprehension filters, generators, most special methods or other libraries; "
                "nv.where selects a value anywhere"
            )
        )

    def _refuse(self, use: str, remedy: str) -> NoReturn:
        raise TraceError(f"{self!r} cannot be {use}, which needs its value now; {remedy}")

    def __index__(self) -> int:
        self._refuse("a Python index or size", "index an array such as nv.local, or pass a keyword")

    def __float__(self) -> float:
        self._refuse("a Python float", "use .astype(nv.f32) and nvdsl's math functions")

    def __hash__(self) -> int:
        self._refuse("a key of a dict or set", "compare it with == instead")


def is_number(x: Any) -> bool:
    return isinstance(x, (Number, *LITERALS))


def _checked(x: Any) -> Any:
    if isinstance(x, Number):
        if x.trace is not active_trace():
            raise TraceError(f"{x!r} belongs to a trace that has ended; pass it as an argument")
    elif hasattr(x, "result") and isinstance(x, (ir.OpView, ir.Operation)):
        return _checked(x.result)
    elif not isinstance(x, LITERALS):
        raise TraceError(f"expected a number, not {x!r}")
    return x


def dtype_of(x: Any) -> DType:
    """The type that `x` has on its own: f32 for a Python float, and an id's for an int."""
    if isinstance(x, Number):
        return x.dtype
    if isinstance(x, np.generic):
        return dtypes.as_dtype(x.dtype)
    if isinstance(x, int) and not isinstance(x, bool):
        for dtype in (current().integer, dtypes.i64, dtypes.u64):
            if dtype.holds(x):
                return dtype
        raise TraceError(f"{x} does not fit in 64 bits")
    return dtypes.bool_ if isinstance(x, bool) else dtypes.f32


def common_dtype(*numbers: Any) -> DType:
    """The type in which `numbers` combine. A Python number takes the others' type if it fits."""
    typed = [x for x in numbers if isinstance(x, (Number, np.generic))]
    dtype = dtype_of((typed or numbers)[0])
    for x in typed:
        dtype = dtypes.promote(dtype, dtype_of(x))
    for x in numbers:
        if isinstance(x, (Number, np.generic)) or dtype.is_float:
            continue
        if dtype is dtypes.index and isinstance(x, int):
            fits = current().integer.holds(x)
            dtype = dtype if fits else dtypes.i64
        elif isinstance(x, float) or not (dtype.is_integer and dtype.holds(x)):
            dtype = dtypes.promote(dtype, dtype_of(x))
    return dtype


def _literal(x: Any, dtype: DType) -> int | float:
    if not dtype.is_float:
        if dtype.is_integer and not isinstance(x, (int, np.integer)):
            return dtype.saturate(float(x))
        return bool(x) if dtype is dtypes.bool_ else int(x)
    if dtype.bits == 8:  # as at run time, FP8 saturates
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        return float(np.clip(float(x), -largest, largest))
    return float(x)


@elementwise
def cast(x: Any, dtype: DType, length: int | None = None) -> Number:
    """`x` as a run-time number of `dtype`, repeated `length` times if it is a scalar."""
    x = _checked(x)
    if not isinstance(x, Number):
        literal = _literal(x, dtype)
        raw = constant(literal, vector_of(length, dtype.mlir) if length else dtype.mlir)
        exact = dtype.is_integer and dtype.holds(int(literal))
        return Number(raw, dtype, Affine(int(literal)) if exact else None)
    if x.dtype is not dtype:
        keeps = x.dtype.is_integer and dtype.is_integer and min(x.dtype.bits, dtype.bits) >= 32
        keeps = keeps and bool(x.form.terms or dtype.holds(x.form.constant))
        x = Number(arithmetic.convert(x, x.dtype, dtype), dtype, x.form if keeps else None)
    if length is None or x.length == length:
        return x
    if x.length is not None:
        raise TraceError(f"vectors of {x.length} and {length} elements do not combine")
    return Number(value("vector.broadcast", vector_of(length, dtype.mlir), x), dtype)


def unify(*numbers: Any, dtype: DType | None = None) -> list[Number]:
    """`numbers` with one type and one length."""
    numbers = tuple(map(_checked, numbers))
    dtype = dtype or common_dtype(*numbers)
    length = next((x.length for x in numbers if isinstance(x, Number) and x.length), None)
    return [cast(x, dtype, length) for x in numbers]


def whole(x: Any, what: str) -> Any:
    """`x` itself, where `what` must be an integer."""
    if not isinstance(x, (int, np.integer)) and not (
        isinstance(x, Number) and not x.dtype.is_float and x.length is None
    ):
        raise TraceError(f"{what} must be an integer, not {x!r}")
    return x


def integer(x: Any, dtype: DType, what: str) -> Number:
    """`x` as `dtype`, where `what` must be a whole number."""
    is_whole = isinstance(x, (int, np.integer)) or (
        isinstance(x := _checked(x), Number) and x.dtype.is_integer and x.length is None
    )
    if not is_whole:
        raise TraceError(f"{what} must be an integer, not {x!r}")
    if not isinstance(x, Number) and not dtype.holds(int(x)):
        raise TraceError(f"{what} is {x}, which does not fit in {dtype}")
    return cast(x, dtype)


def form_of(x: Any) -> Affine:
    return x.form if isinstance(x, Number) else Affine(int(x))


def known_value(x: Any) -> int | None:
    """The value of an integer, if it can be told at trace time."""
    if isinstance(x, Number):
        return x.form.constant if x.dtype.is_integer and not x.form.terms else None
    return int(x) if isinstance(x, (int, np.integer)) else None


def static_int(x: Any, what: str) -> int:
    known = known_value(x)
    if known is None:
        raise TraceError(f"{what} must be an integer known at compile time, not {x!r}")
    return known


def check_pending(pending: Any) -> None:
    """The number of groups that a wait leaves running."""
    if not isinstance(pending, int) or pending < 0:
        raise TraceError(f"pending is {pending!r}; it must be a constant, 0 or more")


def truth(x: Any) -> Any:
    """`bool(x)`: a run-time bool for a run-time number, and otherwise Python's."""
    if not isinstance(x, Number):
        return bool(x)
    if x.length is not None:
        raise TraceError(f"{x!r} has no single truth value")
    return cast(x, dtypes.bool_)


def predicate_of(x: Any) -> Number | None:
    """An optional predicate as an i1."""
    return None if x is None else cast(truth(x), dtypes.bool_)


def require_arithmetic(dtype: DType) -> None:
    if dtype.is_float and dtype.bits == 8:
        raise TraceError(f"{dtype} is for storage and wgmma only; convert it with .astype()")


def _power(base: Any, exponent: Any) -> Number:
    known = known_value(exponent)
    if isinstance(base, Number) and known is not None and 0 <= known <= 64:
        if known < 2:
            return base if known else cast(1, base.dtype, base.length)
        half = _power(base, known // 2)
        return half * half * base if known % 2 else half * half
    a, b = unify(base, exponent)
    if not a.dtype.is_float:
        raise TraceError("an integer's exponent must be a constant from 0 to 64; use a float")
    return Number(value("math.powf", a.type, a, b), a.dtype)


def binary(symbol: str, left: Any, right: Any) -> Any:
    if symbol in ("==", "!=") and any(x is None or isinstance(x, str) for x in (left, right)):
        return symbol == "!="
    left, right = _checked(left), _checked(right)
    dtype = common_dtype(left, right)
    require_arithmetic(dtype)
    if symbol == "**":
        return _power(left, right)
    if symbol in arithmetic.COMPARISONS:
        # As in Python, an integer is not rounded to meet a float.
        for x in (left, right):
            if dtype.is_float and isinstance(x, Number) and x.dtype.is_integer:
                dtype = dtypes.promote(dtype, dtypes.f64 if x.dtype.bits > 16 else dtypes.f32)
        a, b = unify(left, right, dtype=dtype)
        return Number(arithmetic.compare(symbol, a, b, dtype), dtypes.bool_)
    if symbol == "/" and not dtype.is_float and dtype is not dtypes.index:
        dtype = dtypes.f32
    elif dtype is dtypes.bool_ and symbol not in "&|^":
        dtype = dtypes.i32
    for number, literal in ((left, right), (right, left)):
        neutral = {"+": 0, "*": 1}.get(symbol)
        if type(literal) is int and literal == neutral and number.dtype is dtype:
            if dtype.is_integer:
                return number
    a, b = unify(left, right, dtype=dtype)
    raw = arithmetic.apply(symbol, a, b, dtype, known_value(b), a.trace.index_bits)
    return Number(raw, dtype, _result_form(symbol, a, b))


def _result_form(symbol: str, a: Number, b: Number) -> Affine | None:
    dtype = a.dtype
    if not dtype.is_integer or dtype.bits < 32 or a.length:
        return None
    if symbol not in _AFFINE:
        return Affine.unknown((symbol, dtype.name, a.form, b.form))
    form: Affine = _AFFINE[symbol](a.form, b.form)
    wrapped = not form.fits(min(dtype.bits, 32)) or not (form.terms or dtype.holds(form.constant))
    return None if wrapped else form


@elementwise
def _negate(x: Any) -> Any:
    require_arithmetic(x.dtype)
    return Number(value("arith.negf", x.type, x), x.dtype) if x.dtype.is_float else 0 - x


@elementwise
def _absolute(x: Any) -> Any:
    require_arithmetic(x.dtype)
    if x.dtype.is_float:
        return Number(value("math.absf", x.type, x), x.dtype)
    return where(x < 0, -x, x) if x.dtype.is_signed else x


@elementwise
def _invert(x: Any) -> Any:
    """Logical on a bool, as in NumPy."""
    return x ^ cast(-1, x.dtype)


@elementwise
def _count_ones(x: Any) -> Number:
    if not x.dtype.is_integer:
        raise TraceError(f"bit_count() takes an integer, not {x!r}")
    x = abs(cast(x, dtypes.i64) if x.dtype is dtypes.index else x)
    return cast(Number(value("math.ctpop", x.type, x), x.dtype), dtypes.i32)


@elementwise
def _reinterpret(x: Any, dtype: DType) -> Number:
    if dtype.bits != x.dtype.bits or dtypes.index in (dtype, x.dtype):
        raise TraceError(f"{x.dtype} cannot be viewed as {dtype}: their widths differ")
    if dtype.mlir == x.dtype.mlir:
        return Number(x, dtype)
    return Number(value("arith.bitcast", arithmetic.shaped_like(x, dtype), x), dtype)


@elementwise
def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` holds and `b` elsewhere. Both are evaluated."""
    if not isinstance(condition, Number):
        return a if condition else b
    a, b = unify(a, b)
    a, b = (cast(x, x.dtype, condition.length) for x in (a, b))
    raw = arithmetic.select(cast(condition, dtypes.bool_), a, b)
    if not a.dtype.is_integer:
        return Number(raw, a.dtype)
    return Number(raw, a.dtype, Affine.unknown(None, math.gcd(a.form.multiple, b.form.multiple)))
