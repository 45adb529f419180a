"""Conditions as rewritten code tests them: on numbers, on the user's objects, and with `raise`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from nvdsl.lang.flow import control
from nvdsl.lang.flow.calls import special
from nvdsl.lang.flow.exceptions import failing_at_run_time, limit_nesting, reraise
from nvdsl.lang.flow.lookups import size
from nvdsl.lang.flow.presence import whole
from nvdsl.lang.flow.state import NOTHING
from nvdsl.lang.trace import current
from nvdsl.lang.values import number
from nvdsl.lang.values.number import Number

Truth = bool | Number
Side = Callable[[], Any]


def truth(x: object) -> Any:
    """`bool(x)`, which is a run-time bool where it depends on run-time values."""
    if not isinstance(x, (bool, Number)):
        if method := special(x, "__bool__") or special(x, "__len__"):
            x = method()
        elif isinstance(x, dict) and type(x).__len__ is dict.__len__:
            x = size(x)
        else:
            whole(x)
    return number.truth(x)


def branch(condition: object, then: Side, otherwise: Side = control.nothing) -> Any:
    condition = truth(condition)
    if not isinstance(condition, Number):
        return then() if condition else otherwise()
    trace = current()
    limit_nesting(trace)
    first = then if then is control.skipped else failing_at_run_time(then)
    chosen = control.branch(condition, first, failing_at_run_time(otherwise))
    if chosen is NOTHING:  # both sides raised
        reraise(trace.conditional)
    return chosen


def unless(jumped: Truth, rest: Side) -> None:
    """Run the statements that follow a possible `break`, `continue` or `return`."""
    branch(jumped, control.skipped, rest)


def any_of(*flags: Truth) -> Any:
    traced = [flag for flag in flags if isinstance(flag, Number)]
    return any(flag is True for flag in flags) or (bool(traced) and reduce(operator.or_, traced))


def all_of(*flags: Truth) -> Any:
    traced = [flag for flag in flags if isinstance(flag, Number)]
    return all(flag is not False for flag in flags) and (
        not traced or reduce(operator.and_, traced)
    )


def not_(x: object) -> Any:
    holds = truth(x)
    return ~holds if isinstance(holds, Number) else not holds


def and_(first: object, second: Side) -> Any:
    return branch(first, second, lambda: first)


def or_(first: object, second: Side) -> Any:
    return branch(first, lambda: first, second)
