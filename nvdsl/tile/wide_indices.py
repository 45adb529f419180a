"""Indices into large arrays that pass between threads, where `widening` cannot follow them.

Their 64-bit twins make the same journey, and are joined to them again.
"""

from __future__ import annotations

from collections.abc import Callable

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.emit.ops import constant, value
from nvdsl.lang.trace import current
from nvdsl.lang.values.number import Number, converted, note

Transport = Callable[[list[Number]], list[Number]]


def has_twin(dtype: DType) -> bool:
    return current().index_bits == 64 and dtype.is_integer and dtype.bits < 64


def twin_of(x: Number) -> Number:
    """`x`, computed in 64 bits from the start."""
    return note("index", converted(x, dtypes.i64), lambda wide: converted(wide, dtypes.i64), x)


def with_twin(narrow: Number, wide: Number) -> Number:
    """`narrow`, for which an index will use `wide`."""
    # A note finds what it needs among its op's operands.
    sides = narrow, converted(wide, narrow.dtype)
    joined = Number(value("arith.select", narrow.type, constant(1, "i1"), *sides), narrow.dtype)
    return note("wrap", joined, lambda exact: exact, fixed=[wide])


def carry_twins(values: list[Number], transport: Transport) -> list[Number]:
    """`transport(values)`, and again for the twins, in words of their own types.

    Its results have the types of `values`, over and over.
    """
    results = transport(values)
    twins = [twin_of(x) if has_twin(x.dtype) else None for x in values]
    widths = [x.dtype.bits for x in values if has_twin(x.dtype)]
    if not widths:
        return results
    step, sums = min(widths), dict[int, Number]()
    for shift in range(0, 64, step):
        words = [
            x if twin is None else converted(twin >> shift, x.dtype)
            for x, twin in zip(values, twins, strict=True)
        ]
        for i, word in enumerate(transport(words)):
            if has_twin(word.dtype):
                part = (converted(word, dtypes.i64) & (1 << step) - 1) << shift
                sums[i] = sums[i] | part if shift else part
    return [with_twin(x, sums[i]) if i in sums else x for i, x in enumerate(results)]
