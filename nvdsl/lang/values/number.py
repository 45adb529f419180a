"""Run-time numbers: their operators, and how they mix with Python's."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeGuard,
    TypeVar,
    overload,
    runtime_checkable,
)

import ml_dtypes
import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import TraceError, user_line
from nvdsl.emit.ops import constant, defining_op, emit, value, vector_of
from nvdsl.lang.protocols import ByClass, Elementwise
from nvdsl.lang.trace import active_trace, current
from nvdsl.lang.values import arithmetic
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.provenance import NOTE, Kind, Note, locate

P = ParamSpec("P")
T = TypeVar("T")
N = TypeVar("N", bound="Number")
E = TypeVar("E", bound="Operand")
Other = TypeVar("Other", contravariant=True)
Result = TypeVar("Result", covariant=True)
LITERALS = (bool, int, float, np.number, np.bool_, *(dtype.numpy.type for dtype in dtypes.ALL))
FORMAT_MARK = "\0"
_MOST_VALUES = 500_000
_AFFINE = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_MAY_WRAP = ("+", "-", "*", "<<", "**", "//")
# By name, what NumPy's functions do with run-time values. `namesakes` fills it.
NUMPY_FUNCTIONS: dict[str, Callable[..., object]] = {}


def elementwise(function: Callable[P, T]) -> Callable[P, T]:
    """Let a function of numbers take fragments too, and then give one."""

    @wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> Any:
        for argument in args:
            if type(argument) is not Number and isinstance(argument, Elementwise):
                return argument.apply_elementwise(lambda *xs: function(*xs, **kwargs), args)  # type: ignore[arg-type]
        return function(*args, **kwargs)

    return dispatch


class _Method(Protocol[Other, Result]):
    def __call__(self, other: Other, /) -> Result: ...


def _operator(symbol: str, *, reflected: bool = False) -> Any:
    @elementwise
    def apply(a: Numeric, b: Numeric) -> Number:
        return binary(symbol, b, a) if reflected else binary(symbol, a, b)

    return apply


class Operators(Generic[Other, Result]):
    """Python's arithmetic with an `Other`, for numbers and for whatever is `Elementwise`."""

    __add__: _Method[Other, Result] = _operator("+")
    __radd__: _Method[Other, Result] = _operator("+", reflected=True)
    __sub__: _Method[Other, Result] = _operator("-")
    __rsub__: _Method[Other, Result] = _operator("-", reflected=True)
    __mul__: _Method[Other, Result] = _operator("*")
    __rmul__: _Method[Other, Result] = _operator("*", reflected=True)
    __truediv__: _Method[Other, Result] = _operator("/")
    __rtruediv__: _Method[Other, Result] = _operator("/", reflected=True)
    __floordiv__: _Method[Other, Result] = _operator("//")
    __rfloordiv__: _Method[Other, Result] = _operator("//", reflected=True)
    __mod__: _Method[Other, Result] = _operator("%")
    __rmod__: _Method[Other, Result] = _operator("%", reflected=True)
    __pow__: _Method[Other, Result] = _operator("**")
    __rpow__: _Method[Other, Result] = _operator("**", reflected=True)
    __and__: _Method[Other, Result] = _operator("&")
    __rand__: _Method[Other, Result] = _operator("&", reflected=True)
    __or__: _Method[Other, Result] = _operator("|")
    __ror__: _Method[Other, Result] = _operator("|", reflected=True)
    __xor__: _Method[Other, Result] = _operator("^")
    __rxor__: _Method[Other, Result] = _operator("^", reflected=True)
    __lshift__: _Method[Other, Result] = _operator("<<")
    __rlshift__: _Method[Other, Result] = _operator("<<", reflected=True)
    __rshift__: _Method[Other, Result] = _operator(">>")
    __rrshift__: _Method[Other, Result] = _operator(">>", reflected=True)
    __lt__: _Method[Other, Result] = _operator("<")
    __le__: _Method[Other, Result] = _operator("<=")
    __gt__: _Method[Other, Result] = _operator(">")
    __ge__: _Method[Other, Result] = _operator(">=")
    __eq__: _Method[object, Result] = _operator("==")  # type: ignore[assignment]
    __ne__: _Method[object, Result] = _operator("!=")  # type: ignore[assignment]

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: object
    ) -> object:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call_numpy(name, inputs, keywords)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
    ) -> object:
        return _call_numpy(function.__name__, arguments, keywords)

    def __neg__(self) -> Result:
        return self._map(_negate)

    def __pos__(self) -> Result:
        return self  # type: ignore[return-value]

    def __abs__(self) -> Result:
        return self._map(_absolute)

    def __invert__(self) -> Result:
        return self._map(_invert)

    def __divmod__(self, other: Other) -> tuple[Result, Result]:
        return self // other, self % other

    def __rdivmod__(self, other: Other) -> tuple[Result, Result]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def astype(self, dtype: DTypeLike) -> Result:
        """Convert as NumPy does, except that a float saturates in an integer or FP8."""
        return self._map(typed, dtypes.as_dtype(dtype))

    def bit_count(self) -> Result:
        """`popc`: the number of ones in the absolute value, as for Python's integers."""
        return self._map(_count_ones)

    def view(self, dtype: DTypeLike) -> Result:
        """The same bits, as another type of the same width."""
        return self._map(_reinterpret, dtypes.as_dtype(dtype))

    def _map(self, function: Callable[..., Any], *settings: object) -> Result:
        return function(self, *settings)


if TYPE_CHECKING:
    # The bindings' stubs are not visible to a user's checker, so this declares what nvdsl uses.
    class Value(Operators[Other, Result]):
        type: ir.Type
        owner: ir.Operation
        context: ir.Context
        location: ir.Location
        uses: ir.OpOperandIterator

        def __init__(self, raw: ir.Value) -> None: ...
        def replace_all_uses_with(self, other: ir.Value) -> None: ...

else:

    class Value(ir.Value):
        """An MLIR value with `Operators`. They are copied, as the bindings allow no second base."""

    for _name, _member in vars(Operators).items():
        if callable(_member):
            setattr(Value, _name, _member)


class Number(Value["Numeric", "Number"]):
    """A number known only at run time, such as an id or an element. It has Python's operators."""

    def __init__(self, raw: ir.Value, dtype: DType, form: Affine | None = None) -> None:
        super().__init__(raw)
        self.trace = current()
        self.dtype = dtype
        kind = self.type
        # Inside a fragment, a number is a vector of this many.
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

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: object) -> Number:
        return self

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
                or "nvdsl rewrites if, while, and, or and not, but not in other libraries, round a "
                "yield, or in the filter of a comprehension that is kept; "
                "nv.where selects a value anywhere"
            )
        )

    def _refuse(self, use: str, remedy: str) -> NoReturn:
        raise TraceError(f"{self!r} cannot be {use}, which needs its value now; {remedy}")

    def item(self) -> Number:
        """As `int`, `float` or `bool` of it, whichever suits its type."""
        return cast(self, self.dtype if self.dtype is dtypes.bool_ else python_dtype(self.dtype))

    def bit_length(self) -> Number:
        """The number of bits in the absolute value, as for Python's integers."""
        if self.dtype.is_float:
            raise TraceError(f"bit_length() takes an integer, not {self!r}")
        x = abs(cast(self, dtypes.i64 if self.dtype is dtypes.index else python_dtype(self.dtype)))
        x = x.view(dtypes.u64 if x.dtype.bits == 64 else dtypes.u32)
        for step in range(x.dtype.bits.bit_length() - 1):  # MLIR cannot lower `math.ctlz` here
            x |= x >> (1 << step)
        return x.bit_count()

    def __index__(self) -> int:
        self._refuse("a Python index or size", "index an array such as nv.local, or pass a keyword")

    def __float__(self) -> float:
        self._refuse("a Python float", "use .astype(nv.f32) and nvdsl's math functions")

    def __hash__(self) -> int:
        self._refuse("a key of a dict or set", "compare it with == instead")


Integer: TypeAlias = Number | int
Scalar: TypeAlias = Number | float
Boolean: TypeAlias = Number | bool
Numeric: TypeAlias = Number | int | float | np.number | np.bool_
Operand: TypeAlias = Numeric | Elementwise[object]
Shape: TypeAlias = Integer | Sequence[Integer]


@runtime_checkable
class HasTruth(Protocol, metaclass=ByClass):
    """An array or fragment, which is true or false if it has one element, as in NumPy."""

    def only_element(self) -> Number: ...


def is_number(x: object) -> TypeGuard[Numeric]:
    return isinstance(x, (Number, *LITERALS))


def is_boolean(x: object) -> TypeGuard[Boolean]:
    return isinstance(x, bool) or (isinstance(x, Number) and x.dtype is dtypes.bool_)


def _checked(x: object) -> Numeric:
    if isinstance(x, Number):
        if x.trace is not active_trace():
            raise TraceError(f"{x!r} belongs to a trace that has ended; pass it as an argument")
    elif isinstance(x, (ir.OpView, ir.Operation)) and len(x.results) == 1:
        return _checked(x.result)
    elif not isinstance(x, LITERALS):
        raise TraceError(f"expected a number, not {x!r}")
    return x  # type: ignore[return-value]


def dtype_of(x: object) -> DType:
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


def common_dtype(*numbers: object) -> DType:
    """The type in which `numbers` combine. A Python number takes the others' type if it fits."""
    typed = [x for x in numbers if isinstance(x, (Number, np.generic))]
    dtype = dtype_of((typed or numbers)[0])
    for known in typed:
        dtype = dtypes.promote(dtype, dtype_of(known))
    for x in numbers:
        if isinstance(x, (Number, np.generic)) or dtype.is_float:
            continue
        if dtype is dtypes.index and isinstance(x, int):
            fits = current().integer.holds(x)
            dtype = dtype if fits else dtypes.i64
        elif not (isinstance(x, int) and dtype.is_integer and dtype.holds(x)):
            dtype = dtypes.promote(dtype, dtype_of(x))
    return dtype


def python_dtype(dtype: DType) -> DType:
    """The type that holds `dtype`'s values as Python's number would: signed, of 32 bits or more."""
    if dtype.bits == 64:
        return dtype
    return dtypes.promote(dtype, dtypes.f32 if dtype.is_float else dtypes.i32)


def _literal(x: Numeric, dtype: DType) -> int | float:
    if not dtype.is_float:
        if dtype.is_integer and not isinstance(x, (int, np.integer)):
            return dtype.saturate(float(x))
        return bool(x) if dtype is dtypes.bool_ else int(x)
    if dtype.bits == 8:  # as at run time, FP8 saturates
        largest = float(ml_dtypes.finfo(dtype.numpy).max)
        return float(np.clip(float(x), -largest, largest))
    return float(x)


def note(
    kind: Kind,
    result: Number,
    redo: Callable[..., Number],
    *operands: Number,
    fixed: Sequence[Number] = (),
) -> Number:
    """Note on `result`'s op how to compute it from wider `operands`."""
    op, notes = defining_op(result), result.trace.notes
    if op is None or any(ir.Value.__eq__(result, x) is True for x in operands):
        return result
    found = [locate(x, x.dtype, x.length, x._form, op) for x in (*operands, *fixed)]
    if len(located := tuple(filter(None, found))) == len(found):
        op.attributes[NOTE] = ir.IntegerAttr.get(ir.IndexType.get(), len(notes))
        split = len(operands)
        notes.append(Note(kind, redo, located[:split], located[split:], result._form))
    return result


def _may_widen(x: Number) -> bool:
    return x.dtype is dtypes.f32 or (x.trace.index_bits == 64 and x.dtype.is_integer)


def record(
    result: Number, redo: Callable[..., Number], *operands: Number, fixed: Sequence[Number] = ()
) -> Number:
    """Note a step of arithmetic, if its result may turn out to be needed in 64 bits."""
    return note("step", result, redo, *operands, fixed=fixed) if _may_widen(result) else result


def converted(x: Numeric, dtype: DType, length: int | None = None) -> Number:
    """`x` as `dtype`, from the bits that it has now. A literal is repeated `length` times."""
    if not isinstance(x, Number):
        literal = _literal(x, dtype)
        raw = constant(literal, vector_of(length, dtype.mlir) if length else dtype.mlir)
        exact = dtype.is_integer and dtype.holds(int(literal))
        return Number(raw, dtype, Affine(int(literal)) if exact else None)
    if x.dtype is dtype:
        return x
    keeps = x.dtype.is_integer and dtype.is_integer and min(x.dtype.bits, dtype.bits) >= 32
    keeps = keeps and bool(x.form.terms or dtype.holds(x.form.constant))
    return Number(arithmetic.convert(x, x.dtype, dtype), dtype, x.form if keeps else None)


def _note_cast(result: Number, x: Numeric) -> None:
    dtype = result.dtype
    if not isinstance(x, Number):
        if dtype is dtypes.f32 and not (isinstance(x, np.generic) and dtype_of(x).is_float):
            record(result, partial(converted, x, dtypes.f64, result.length))
    elif dtype is dtypes.f32 and not x.dtype.is_float:
        record(result, partial(converted, dtype=dtypes.f64), fixed=[x])
    elif x.dtype is dtypes.f32 and (dtype is dtypes.f64 or not dtype.is_float):
        kind: Kind = "double" if dtype.is_float else "whole" if dtype.is_integer else "decision"
        note(kind, result, partial(converted, dtype=dtype), x)
    elif x.dtype.is_integer and dtype.is_integer and x.dtype.bits <= dtype.bits:
        record(result, partial(converted, dtype=dtype if dtype.bits == 64 else dtypes.i64), x)


@elementwise
def cast(x: object, dtype: DType, length: int | None = None) -> Number:
    """`x` as a run-time number of `dtype`, repeated `length` times if it is a scalar.

    An f32 made of a Python number or an integer still has all its bits if it reaches an f64.
    """
    given = _checked(x)
    x = converted(given, dtype, length)
    if x is not given:
        _note_cast(x, given)
    if length is None or x.length == length:
        return x
    if x.length is not None:
        raise TraceError(f"vectors of {x.length} and {length} elements do not combine")
    return Number(value("vector.broadcast", vector_of(length, dtype.mlir), x), dtype)


def _sealed(x: Number) -> Number:
    """`x` as a value that is never computed again in more bits."""
    if not _may_widen(x) or x.dtype.bits == 64:
        return x
    return note("seal", Number(value("arith.bitcast", x.type, x), x.dtype, x._form), _sealed)


@elementwise
def typed(x: object, dtype: DType, length: int | None = None) -> Number:
    """As `cast`, where the program names the type, so that the result has only that type's bits."""
    x = _checked(x)
    if isinstance(x, Number) and (x.dtype.is_float, x.dtype.bits) == (dtype.is_float, dtype.bits):
        x = _sealed(x)
    elif dtype is dtypes.f32:
        x = converted(x, dtype, length)
    return cast(x, dtype, length)


def require_fit(x: object, dtype: DType, what: str) -> None:
    """Refuse a constant integer that `dtype` would wrap round."""
    if isinstance(x, (int, np.integer)) and dtype.is_integer and not dtype.holds(int(x)):
        raise TraceError(f"{x} does not fit in {what}")


def unify(*numbers: object, dtype: DType | None = None) -> list[Number]:
    """`numbers` with one type and one length."""
    checked = [*map(_checked, numbers)]
    dtype = dtype or common_dtype(*checked)
    length = next((x.length for x in checked if isinstance(x, Number) and x.length), None)
    return [cast(x, dtype, length) for x in checked]


def whole(x: T, what: str) -> T:
    """`x` itself, where `what` must be an integer."""
    if not isinstance(x, (int, np.integer)) and not (
        isinstance(x, Number) and not x.dtype.is_float and x.length is None
    ):
        raise TraceError(f"{what} must be an integer, not {x!r}")
    return x


def integer(x: object, dtype: DType, what: str) -> Number:
    """`x` as `dtype`, where `what` must be a whole number."""
    if isinstance(x, (int, np.integer)):
        if not dtype.holds(int(x)):
            raise TraceError(f"{what} is {x}, which does not fit in {dtype}")
    elif not (isinstance(x := _checked(x), Number) and x.dtype.is_integer and x.length is None):
        raise TraceError(f"{what} must be an integer, not {x!r}")
    return cast(x, dtype)


def form_of(x: Integer) -> Affine:
    return x.form if isinstance(x, Number) else Affine(int(x))


def known_value(x: object) -> int | None:
    """The value of an integer, if it can be told at trace time."""
    if isinstance(x, Number):
        return x.form.constant if x.dtype.is_integer and not x.form.terms else None
    return int(x) if isinstance(x, (int, np.integer)) else None


def static_int(x: object, what: str) -> int:
    known = known_value(x)
    if known is None:
        raise TraceError(f"{what} must be an integer known at compile time, not {x!r}")
    return known


def check_pending(pending: object) -> None:
    """The number of groups that a wait leaves running."""
    if not isinstance(pending, int) or pending < 0:
        raise TraceError(f"pending is {pending!r}; it must be a constant, 0 or more")


def truth(x: object) -> Boolean:
    """`bool(x)`: a run-time bool for a run-time number, and otherwise Python's."""
    if isinstance(x, HasTruth):
        x = x.only_element()
    if not isinstance(x, Number):
        return bool(x)
    if x.length is not None:
        raise TraceError(f"{x!r} has no single truth value")
    return cast(x, dtypes.bool_)


def predicate_of(x: object) -> Number | None:
    """An optional predicate as an i1."""
    return None if x is None else cast(truth(x), dtypes.bool_)


def require_arithmetic(dtype: DType) -> None:
    if dtype.is_float and dtype.bits == 8:
        raise TraceError(f"{dtype} is for storage and wgmma only; convert it with .astype()")


def _power(base: Numeric, exponent: Numeric) -> Number:
    known = known_value(exponent)
    dtype = common_dtype(base, exponent)
    if isinstance(base, Number) and known is not None and 0 <= known <= 64:
        if known < 2:
            return cast(base if known else 1, dtype, base.length)
        if dtype.is_float and dtype.bits < 32 and known > 2:  # each product would round
            return cast(_power(cast(base, dtypes.f32), known), dtype)
        base = cast(base, dtype)
        half = _power(base, known // 2)
        return half * half * base if known % 2 else half * half
    if not dtype.is_float and known is not None and known < 0:
        dtype = dtypes.f32
    elif not dtype.is_float:
        dtype = _integer_dtype("**", dtype)
        if isinstance(exponent, Number) and exponent.dtype.is_signed:
            message = "an integer's exponent is negative; make the base a float"
            assert_all(binary(">=", exponent, 0), message)
    return _calculate("**", *unify(base, exponent, dtype=dtype))


def assert_all(holds: Number, message: str) -> None:
    """An assertion on a bool, or on every element of a vector of them."""
    if holds.length:
        holds = value("vector.reduction", "i1", holds, kind="#vector.kind<and>")
    emit("cf.assert", holds, msg=ir.StringAttr.get(message))


def _integer_dtype(symbol: str, dtype: DType) -> DType:
    """A call whose host integers overflow 32 bits is traced again, and then they have 64."""
    if dtype is dtypes.bool_ and symbol not in "&|^":
        dtype = dtypes.i32
    trace = current()
    widens = trace.kernel is None and trace.index_bits == 64 and symbol in _MAY_WRAP
    return dtypes.i64 if widens and dtype is dtypes.i32 else dtype


def _compared(symbol: str, a: Number, b: Number) -> Number:
    return Number(arithmetic.compare(symbol, a, b, a.dtype), dtypes.bool_)


def _compared_unrounded(symbol: str, a: Numeric, b: Numeric) -> Number:
    """As in Python, an integer is not rounded to meet a float."""
    dtype = common_dtype(a, b)
    for x in (a, b):
        if isinstance(x, Number) and x.dtype.is_integer:
            dtype = dtypes.promote(dtype, dtypes.f64 if x.dtype.bits > 16 else dtypes.f32)
    return _compared(symbol, *unify(converted(a, dtype), converted(b, dtype)))


def _compare(symbol: str, left: Any, right: Any, dtype: DType) -> Number:
    kinds = [x.dtype if isinstance(x, Number) else None for x in (left, right)]
    if dtype.is_float and any(kind and kind.is_integer for kind in kinds):
        redo = partial(_compared_unrounded, symbol)
        result = redo(left, right)
        if kinds[0] is dtypes.f32:
            note("decision", result, redo, left, fixed=[right])
        elif kinds[1] is dtypes.f32:
            note("decision", result, lambda b, a: redo(a, b), right, fixed=[left])
        return result
    a, b = unify(left, right, dtype=dtype)
    result = _compared(symbol, a, b)
    if _may_widen(a):
        note("order" if symbol[0] in "<>" else "decision", result, partial(_compared, symbol), a, b)
    return result


def _calculate(symbol: str, a: Number, b: Number, *, on_host: bool | None = None) -> Number:
    dtype, trace = a.dtype, a.trace
    on_host = trace.kernel is None if on_host is None else on_host
    apply = arithmetic.apply_on_host if on_host else arithmetic.apply
    raw = apply(symbol, a, b, dtype, known_value(b), trace.index_bits)
    result = Number(raw, dtype, _result_form(symbol, a, b))
    redo = partial(_calculate, symbol, on_host=on_host)
    wraps = symbol in _MAY_WRAP and dtype.is_integer and dtype.bits < 64
    return note("wrap" if wraps else "step", result, redo, a, b) if _may_widen(result) else result


def _may_pass_f16(x: object) -> bool:
    """Whether an integer may be infinite in f16, though the result of its operator is not."""
    return isinstance(x, Number) and x.dtype.is_integer and x.dtype.bits > 8


def binary(symbol: str, left: Any, right: Any) -> Number:
    if symbol in ("==", "!=") and any(x is None or isinstance(x, str) for x in (left, right)):
        return symbol == "!="  # type: ignore[return-value]
    left, right = _checked(left), _checked(right)
    dtype = common_dtype(left, right)
    require_arithmetic(dtype)
    if symbol == "**":
        return _power(left, right)
    if symbol in arithmetic.COMPARISONS:
        return _compare(symbol, left, right, dtype)
    if symbol == "/" and not dtype.is_float and dtype is not dtypes.index:
        dtype = dtypes.f32
    elif not dtype.is_float:
        dtype = _integer_dtype(symbol, dtype)
    if dtype is dtypes.f16 and any(map(_may_pass_f16, (left, right))):
        return cast(_calculate(symbol, *unify(left, right, dtype=dtypes.f32)), dtype)
    for number, literal in ((left, right), (right, left)):
        neutral = {"+": 0, "*": 1}.get(symbol)
        if type(literal) is int and literal == neutral and number.dtype is dtype:
            if dtype.is_integer:
                return number
    return _calculate(symbol, *unify(left, right, dtype=dtype))


def unsigned_quotient(a: Number, b: Number) -> Number:
    """`a // b`, with the bits of both read as unsigned."""
    a, b = unify(a, b)
    return record(Number(value("arith.divui", a.type, a, b), a.dtype), unsigned_quotient, a, b)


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
def _negate(x: Number) -> Number:
    require_arithmetic(x.dtype)
    if not x.dtype.is_float:
        return 0 - x
    return record(Number(value("arith.negf", x.type, x), x.dtype), _negate, x)


@elementwise
def _absolute(x: Number) -> Number:
    require_arithmetic(x.dtype)
    if x.dtype.is_float:
        return record(Number(value("math.absf", x.type, x), x.dtype), _absolute, x)
    return where(x < 0, -x, x) if x.dtype.is_signed else x


@elementwise
def _invert(x: Number) -> Number:
    """Logical on a bool, as in NumPy."""
    return x ^ cast(-1, x.dtype)


@elementwise
def _count_ones(x: Number) -> Number:
    if not x.dtype.is_integer:
        raise TraceError(f"bit_count() takes an integer, not {x!r}")
    x = abs(cast(x, dtypes.i64) if x.dtype is dtypes.index else x)
    return cast(Number(value("math.ctpop", x.type, x), x.dtype), dtypes.i32)


@elementwise
def _reinterpret(x: Number, dtype: DType) -> Number:
    if dtype.bits != x.dtype.bits or dtypes.index in (dtype, x.dtype):
        raise TraceError(f"{x.dtype} cannot be viewed as {dtype}: their widths differ")
    if dtype.mlir == x.dtype.mlir:
        return Number(_sealed(x), dtype)
    return Number(value("arith.bitcast", arithmetic.shaped_like(x, dtype), x), dtype)


@overload
def where(condition: bool, a: int, b: int) -> int: ...  # type: ignore[overload-overlap]
@overload
def where(condition: bool, a: float, b: float) -> float: ...  # type: ignore[overload-overlap]
@overload
def where(condition: Numeric, a: N, b: Numeric) -> N: ...
@overload
def where(condition: Numeric, a: Numeric, b: N) -> N: ...
@overload
def where(condition: Numeric, a: Numeric, b: Numeric) -> Number: ...
@overload
def where(condition: Operand, a: Elementwise[E], b: Operand) -> E: ...
@overload
def where(condition: Operand, a: Operand, b: Elementwise[E]) -> E: ...
@overload
def where(condition: Elementwise[E], a: Operand, b: Operand) -> E: ...
@elementwise
def where(condition: Operand, a: Operand, b: Operand) -> Operand:
    """`a` where `condition` holds and `b` elsewhere. Both are evaluated."""
    if not isinstance(condition, Number):
        return a if condition else b
    a, b = (cast(x, x.dtype, condition.length) for x in unify(a, b))
    condition = cast(condition, dtypes.bool_)
    raw = arithmetic.select(condition, a, b)
    form = None
    if a.dtype.is_integer:
        form = Affine.unknown(None, math.gcd(a.form.multiple, b.form.multiple))

    def redo(a: Number, b: Number, condition: Number) -> Number:
        return where(condition, a, b)

    return record(Number(raw, a.dtype, form), redo, a, b, fixed=[condition])


def _call_numpy(name: str, arguments: Sequence[object], keywords: Mapping[str, object]) -> object:
    """`np.name(*arguments)`. An operator whose left operand is a NumPy scalar comes here too."""
    if name not in NUMPY_FUNCTIONS:
        raise TraceError(f"np.{name} cannot take run-time values; use nvdsl's functions")
    if keywords:
        raise TraceError(f"np.{name} of a run-time value takes no {next(iter(keywords))}=")
    if name in ("where", "clip") and (len(arguments) != 3 or any(x is None for x in arguments)):
        raise TraceError(f"np.{name} of a run-time value takes three numbers")
    operands = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in arguments]
    if any(isinstance(x, np.ndarray) for x in operands):
        raise TraceError(
            f"np.{name} cannot combine a NumPy array with a run-time value; "
            "pass the array as an argument, or use nv.vector"
        )
    if isinstance(operands[0], np.generic) and len(operands) == 2:
        operands[0] = cast(operands[0], dtypes.as_dtype(operands[0].dtype))  # or it would come back
    return NUMPY_FUNCTIONS[name](*operands)
