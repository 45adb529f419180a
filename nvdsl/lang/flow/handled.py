"""Errors that Python would raise for some run-time values, where a `try` waits to catch them.

A kernel cannot jump to the handler. So each becomes an assertion, which fails where Python would
have gone there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from nvdsl.core import dtypes
from nvdsl.lang.flow.calls import is_numpys
from nvdsl.lang.flow.exceptions import is_handled
from nvdsl.lang.values.memref import Memref
from nvdsl.lang.values.number import Boolean, Number, assert_all, cast, is_number


def _require(holds: Boolean, error: str) -> None:
    message = f"Python would raise {error} here, which a kernel cannot catch; test for it with `if`"
    assert_all(cast(holds, dtypes.bool_), message)


def check_division(dividend: object, divisor: object) -> None:
    """NumPy's numbers raise nothing."""
    if isinstance(divisor, Number) and is_number(dividend) and is_handled(ZeroDivisionError):
        if not any(isinstance(x, Number) and is_numpys(x) for x in (dividend, divisor)):
            _require(divisor != 0, "ZeroDivisionError")


def check_index(array: object, key: object) -> None:
    if isinstance(array, Memref) and is_handled(IndexError):
        keys = key if isinstance(key, tuple) else (key,)
        for index, extent in zip(keys, array.shape, strict=False):
            if index is None or index is ...:
                break
            if isinstance(index, (int, Number)) and Number in (type(index), type(extent)):
                lowest = 0 if isinstance(index, Number) else -extent
                _require((lowest <= index) & (index < extent), "IndexError")


def check_domain(arguments: Sequence[object], result: object) -> None:
    """For `int`, and the functions of `math`."""
    if not isinstance(result, Number) or not is_handled(ValueError, OverflowError):
        return
    are_finite: Boolean = True
    for x in arguments:
        if isinstance(x, Number) and x.dtype.is_float:
            are_finite = (abs(x.item()) < math.inf) & are_finite
    if result.dtype.is_float:
        is_finite = abs(result) < math.inf
        _require(is_finite >= are_finite, "ValueError or OverflowError")
    elif result.dtype.is_integer and are_finite is not True:
        _require(are_finite, "ValueError or OverflowError")
