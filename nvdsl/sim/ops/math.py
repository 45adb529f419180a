"""The `math` dialect. Results are correctly rounded or nearly so, also where the GPU's are not."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nvdsl.core.rounding import fused_multiply_add, round_half_away
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step
from nvdsl.sim.ops.arith import unsigned
from nvdsl.sim.values import Value


def _each(function: Callable[..., Value], dtype: type) -> Callable[..., Value]:
    return np.vectorize(function, otypes=[dtype])


def fma(a: Value, b: Value, c: Value) -> Value:
    if c.dtype.itemsize == 8:
        return _each(fused_multiply_add, np.float64)(a, b, c)[()]
    return (a.astype(np.float64) * b + c).astype(c.dtype)


_FLOAT: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(np, name)
        for name in (
            "acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh exp exp2 expm1 "
            "floor log log10 log1p log2 sin sinh sqrt tan tanh trunc isfinite isinf isnan"
        ).split()
    },
    "absf": np.abs,
    "clampf": np.clip,
    "erf": _each(math.erf, np.float64),
    "erfc": _each(math.erfc, np.float64),
    "fpowi": np.power,
    "powf": np.power,
    "round": round_half_away,
    "roundeven": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_INTEGER: dict[str, Callable[..., Value]] = {
    "absi": np.abs,
    "ctlz": lambda x: 8 * x.itemsize - _each(lambda n: int(n).bit_length(), int)(unsigned(x)),
    "ctpop": lambda x: np.bitwise_count(unsigned(x)),
    "cttz": lambda x: np.bitwise_count(unsigned(~x & (x - 1))),
    "ipowi": lambda x, n: np.where((n < 0) & (np.abs(x) != 1), 0, np.power(x, np.abs(n))),
}


@handles(*(f"math.{name}" for name in _FLOAT))
def _float(op: Op) -> Step:
    function, dtype = _FLOAT[op.name.removeprefix("math.")], op.dtype()
    return op.computes(
        lambda *values: function(*(v.astype(np.float64) for v in values)).astype(dtype)[()]
    )


@handles(*(f"math.{name}" for name in _INTEGER))
def _integer(op: Op) -> Step:
    function, dtype = _INTEGER[op.name.removeprefix("math.")], op.dtype()
    return op.computes(lambda *values: function(*values).astype(dtype)[()])


@handles("math.fma", "vector.fma", "llvm.intr.fma")
def _fma(op: Op) -> Step:
    return op.computes(fma)


@handles("nvvm.rcp.approx.ftz.f")
def _reciprocal(op: Op) -> Step:
    return op.computes(np.reciprocal)
