"""Constants and type sizes, for code that uses MLIR's builders directly."""

from __future__ import annotations

import math

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.lang.values.number import Number, Numeric, dtype_of, integer, is_number, typed


def const(value: Numeric, ty: DTypeLike | None = None) -> Number:
    """An `arith.constant` of type `ty`: by default index, or f32 for a float.

    A run-time value passes through unchanged.
    """
    if isinstance(value, (ir.Value, ir.OpView)):
        return value
    if not is_number(value):
        raise TraceError(f"a constant must be a number, not {value!r}")
    default = dtype_of(value) if dtype_of(value).is_float else dtypes.index
    dtype = default if ty is None else dtypes.as_dtype(ty)
    if dtype is dtypes.index or (dtype.is_integer and dtype_of(value).is_float):
        return integer(value, dtype, f"a constant of {dtype}")
    return typed(value, dtype)


def get_type_size(ty: DTypeLike) -> int:
    """The bytes of an element type, or of a memref type with a static shape."""
    if not isinstance(ty, ir.ShapedType):
        return dtypes.as_dtype(ty).itemsize
    if not ty.has_static_shape:
        raise TraceError(f"{ty} has a dynamic extent, so no constant size")
    return math.prod(ty.shape) * get_type_size(ty.element_type)
