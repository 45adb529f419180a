"""The type of a number that is one of several, as after a branch or from `max`.

Arithmetic may round an operand to the other's type, but a choice must hand on what it chose.
"""

from __future__ import annotations

import math
from functools import partial

import ml_dtypes
import numpy as np

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.lang.values.number import Number, Numeric, cast, common_dtype, converted, note, where


def _is_exact(x: Numeric, dtype: DType) -> bool:
    """Whether the float type `dtype` holds whatever `x` can be."""
    if isinstance(x, Number):
        return not x.dtype.is_integer or x.dtype.bits <= ml_dtypes.finfo(dtype.numpy).nmant + 1
    number = int(x) if isinstance(x, (int, np.integer)) else float(x)
    with np.errstate(over="ignore"):
        return float(dtype.numpy.type(float(number))) == number or math.isnan(number)


def choice_dtype(*sides: Numeric) -> DType:
    dtype = common_dtype(*sides)
    if not dtype.is_float or dtype is dtypes.f64 or all(_is_exact(x, dtype) for x in sides):
        return dtype
    is_long = any(isinstance(x, Number) and x.dtype in (dtypes.i64, dtypes.u64) for x in sides)
    return dtypes.f64 if is_long else dtypes.f32


def _loses_more_than_digits(x: Numeric) -> bool:
    """In f32, whether an integer may round, or a float overflow or vanish."""
    if _is_exact(x, dtypes.f32):
        return False
    limits = np.finfo(np.float32)
    return not isinstance(x, float) or not float(limits.tiny) <= abs(x) <= float(limits.max)


def as_side(x: Numeric, dtype: DType, length: int | None = None) -> Number:
    """`x` as one side of a choice. What f32 takes from it comes back where it would show."""
    is_scalar = length is None and getattr(x, "length", None) is None
    if dtype is not dtypes.f32 or not is_scalar or not _loses_more_than_digits(x):
        return cast(x, dtype, length)
    if isinstance(x, Number):
        return note("side", converted(x, dtype), partial(converted, dtype=dtypes.f64), fixed=[x])
    return note("side", converted(x, dtype), partial(converted, x, dtypes.f64))


def _picked(a: Number, b: Number, condition: Number) -> Number:
    return where(condition, a, b)


def either(condition: Numeric, a: Numeric, b: Numeric) -> Numeric:
    """`a if condition else b`, with no branch."""
    if not isinstance(condition, Number):
        return a if condition else b
    dtype = choice_dtype(a, b)
    a, b, condition = as_side(a, dtype), as_side(b, dtype), cast(condition, dtypes.bool_)
    chosen = where(condition, a, b)
    if dtype is dtypes.f32 and chosen.length is None:
        note("pick", chosen, _picked, a, b, fixed=[condition])
    return chosen
