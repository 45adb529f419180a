"""The checks that the functions over rows share."""

from __future__ import annotations

import math
from numbers import Real
from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands

A = TypeVar("A", bound=nv.Array)

HALVES = (nv.f16, nv.bf16)


def new_like(x: A, name: str) -> A:
    if not hasattr(x, "shape"):
        arrays.describe(x, name)  # refuses it by name
    return arrays.empty_like(x)


def checked_eps(eps: float) -> float:
    if not (type(eps) is float or isinstance(eps, Real)) or not 0 <= float(eps) < math.inf:
        raise nv.ArgumentError(f"eps is {eps!r}; it must be a finite number, 0 or more")
    return float(eps)


def checked_rows(name: str, x: nv.Array) -> arrays.Array:
    found = operands.checked(name, x, (*HALVES, nv.f32))
    if not found.shape:
        raise nv.ArgumentError(f"{name} has the shape (); it needs an axis to normalise over")
    return found


def checked_vectors(
    dtype: nv.DType, width: int, **vectors: nv.Array | None
) -> dict[str, arrays.Array]:
    """Those of the weights that are not None."""
    dtypes = dict.fromkeys((dtype, nv.f32))
    return {
        name: operands.checked(name, vector, dtypes, (width,))
        for name, vector in vectors.items()
        if vector is not None
    }


def is_same_view(a: arrays.Array, b: arrays.Array) -> bool:
    return (a.address, a.strides) == (b.address, b.strides)
