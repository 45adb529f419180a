"""What Python's and NumPy's numeric functions do with run-time numbers, fragments and views."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.lang.trace import current
from nvdsl.lang.values import functions
from nvdsl.lang.values.number import NUMPY_FUNCTIONS, Number, assert_all, cast, elementwise, where

Function = Callable[..., object]


@elementwise
def to_int(x: Number) -> Number:
    """`int(x)`: signed, and of at least 32 bits."""
    dtype = x.dtype
    if dtype is dtypes.index:
        return x
    if dtype is dtypes.u64:
        message = "int() gives an i64, and this u64 does not fit in one; use the u64 itself"
        assert_all(cast(x < 2**63, dtypes.bool_), message)
    if dtype.bits == 64 or dtype is dtypes.u32:
        return cast(x, dtypes.i64)
    if dtype.is_float and x.trace.kernel is None and x.trace.index_bits == 32:
        x = cast(x, dtypes.index)  # from which the host checks that it fits
    return cast(x, current().integer if dtype.is_float else dtypes.i32)


@elementwise
def to_float(x: Number | float) -> Number | float:
    """`float(x)`: of at least 32 bits."""
    if not isinstance(x, Number):
        return float(x)
    return x if x.dtype is dtypes.f64 else cast(x, dtypes.f32)


def _round(x: Number, ndigits: int | None = None) -> Number:
    if ndigits is not None:
        raise TraceError("round() of a run-time value takes no number of digits; scale it first")
    return to_int(functions.rint(x))


def _log(x: Number | float, *base: Number | float) -> Number | float:
    logarithms = [functions.log(to_float(each)) for each in (x, *base)]
    return reduce(operator.truediv, logarithms)


def _on_floats(function: Function) -> Function:
    return lambda *numbers: function(*map(to_float, numbers))


def _hypot(*numbers: Number) -> Number:
    """Scaled by the largest, so that no square overflows."""
    largest: Number = reduce(functions.maximum, [abs(x) for x in numbers])
    scale = where((largest > 0) & (largest < math.inf), largest, 1)
    return scale * functions.sqrt(sum((x / scale) ** 2 for x in numbers))


def _sign(x: Number) -> Number:
    return where(x > 0, 1, where(x < 0, cast(-1, x.dtype), where(x == 0, 0, x)))


def _as_type(dtype: dtypes.DType, x: Number) -> Number:
    return x.astype(dtype)


# Those that nvdsl has no function of its own for, by their names in `math`.
_LESSER: dict[str, Function] = {
    **{
        name: partial(elementwise(functions.float_op), f"math.{name}")
        for name in "acos acosh asin asinh atan atan2 atanh cbrt copysign cosh log10 sinh".split()
    },
    "fmod": partial(elementwise(functions.float_op), "arith.remf"),
    "hypot": _hypot,
    "degrees": lambda x: x * math.degrees(1),
    "radians": lambda x: x * math.radians(1),
}
_MATH = "exp exp2 expm1 log2 log1p sqrt sin cos tan tanh erf".split()
# These stand in only where an argument is a run-time value.
PYTHON: dict[Function, Function] = {
    int: to_int,
    float: to_float,
    round: _round,
    math.floor: lambda x: to_int(functions.floor(x)),
    math.ceil: lambda x: to_int(functions.ceil(x)),
    math.trunc: to_int,
    math.fabs: _on_floats(abs),
    math.pow: _on_floats(operator.pow),
    math.isfinite: lambda x: abs(x) < math.inf,
    math.isnan: functions.isnan,
    math.isinf: functions.isinf,
    math.log: _log,
    **{getattr(math, name): _on_floats(getattr(functions, name)) for name in _MATH},
    **{getattr(math, name): _on_floats(function) for name, function in _LESSER.items()},
    math.erfc: _on_floats(partial(elementwise(functions.float_op), "math.erfc")),
}
# So do these, whose results are NumPy's numbers.
NUMPY: dict[Function, Function] = {
    **{dtype.numpy.type: partial(_as_type, dtype) for dtype in dtypes.ALL},
    np.isscalar: lambda x: isinstance(x, Number),
}

_OPERATORS = (
    "add:add subtract:sub multiply:mul divide:truediv floor_divide:floordiv remainder:mod "
    "power:pow negative:neg positive:pos absolute:abs invert:invert bitwise_and:and_ "
    "bitwise_or:or_ bitwise_xor:xor left_shift:lshift right_shift:rshift equal:eq not_equal:ne "
    "less:lt less_equal:le greater:gt greater_equal:ge"
)
_SHARED = (
    "exp exp2 expm1 log log2 log1p sqrt sin cos tan tanh floor ceil trunc rint maximum minimum "
    "isnan isinf"
)


def _logical(function: Function) -> Function:
    return lambda *numbers: function(*(cast(x, dtypes.bool_) for x in numbers))


NUMPY_FUNCTIONS |= {
    **{pair.split(":")[0]: getattr(operator, pair.split(":")[1]) for pair in _OPERATORS.split()},
    **{name: getattr(functions, name) for name in _SHARED.split()},
    **{getattr(np, name).__name__: f for name, f in _LESSER.items() if name != "fmod"},
    "sign": _sign,
    "divmod": divmod,
    "fabs": lambda x: abs(x if x.dtype.is_float else to_float(x)),
    "square": lambda x: x * x,
    "isfinite": PYTHON[math.isfinite],
    "bitwise_count": lambda x: x.bit_count(),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "where": lambda *three: where(*three),
    "clip": lambda x, low, high: functions.minimum(functions.maximum(x, low), high),
    "shape": lambda x: getattr(x, "shape", ()),
    "ndim": lambda x: len(getattr(x, "shape", ())),
}
