"""What stands for Python's own functions, where those cannot take run-time values."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.lang.flow import comparisons, handled, iteration, operators
from nvdsl.lang.flow.branches import not_, truth
from nvdsl.lang.flow.calls import Function, callee, special
from nvdsl.lang.flow.loops import Range
from nvdsl.lang.trace import current
from nvdsl.lang.values import namesakes, printing
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.number import Number, Operators


def _if_traced(builtin: Any, traced: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        is_traced = any(isinstance(x, (Number, Operators, Array)) for x in args)
        return (traced if is_traced else builtin)(*args, **kwargs)

    return either


def _as_pythons(function: Function) -> Function:
    """`function`, whose result Python makes an `int` or a `float` whatever went in."""

    def noted(*args: object, **keywords: object) -> object:
        if isinstance(result := function(*args, **keywords), Number):
            handled.check_domain(args, result)
            current().python_numbers.add(ir.Value(result))
        return result

    return noted


_ON_TRACED: dict[Function, Function] = {
    range: Range,
    **namesakes.NUMPY,
    **{builtin: _as_pythons(traced) for builtin, traced in namesakes.PYTHON.items()},
}


def _or_special(function: Function, name: str) -> Function:
    """`function`, unless its argument is of a class of the user's with the method `name`."""

    def either(*args: object, **options: object) -> object:
        method = special(args[0], name) if args else None
        return method(*args[1:], **options) if method else function(*args, **options)

    return either


def _type(*args: Any, **options: Any) -> type:
    if len(args) == 1 and isinstance(args[0], Number):
        raise TraceError(
            f"{args[0]!r} has no Python type; use its .dtype, isinstance with numbers.Integral or "
            "numbers.Real, or nv.is_constant"
        )
    if len(args) == 3:  # the class is the caller's, not this module's
        args = (*args[:2], {"__module__": sys._getframe(1).f_globals.get("__name__"), **args[2]})
    return type(*args, **options)


def _locals() -> dict[str, object]:
    frame = sys._getframe(1)
    variables = {*frame.f_code.co_cellvars, *frame.f_code.co_freevars}
    if frame.f_code.co_name.startswith("_nv_do") or not variables.isdisjoint(current().unbound):
        raise TraceError("locals() would miss variables here, in or after a branch; name them")
    return {name: item for name, item in frame.f_locals.items() if not name.startswith("_nv")}


def _accumulate(iterable: Any, func: Function | None = None, **options: Any) -> object:
    return itertools.accumulate(iterable, callee(func or operator.add), **options)


def _comparison(name: str) -> Function:
    return lambda left, right, /: comparisons.compare(left, name, right)


_NUMERIC = {builtin: _if_traced(builtin, traced) for builtin, traced in _ON_TRACED.items()}
_SPECIAL: dict[Any, str] = {
    int: "__int__",
    float: "__float__",
    round: "__round__",
    abs: "__abs__",
    iter: "__iter__",
    math.floor: "__floor__",
    math.ceil: "__ceil__",
    math.trunc: "__trunc__",
}
_COMPARISONS = {
    "eq": "Eq",
    "ne": "NotEq",
    "lt": "Lt",
    "le": "LtE",
    "gt": "Gt",
    "ge": "GtE",
    "is_": "Is",
    "is_not": "IsNot",
}
BUILTINS: dict[Any, Function] = {
    **_NUMERIC,
    **{f: _or_special(_NUMERIC.get(f, f), name) for f, name in _SPECIAL.items()},
    **{getattr(operator, name): _comparison(kind) for name, kind in _COMPARISONS.items()},
    **{
        getattr(operator, f"__{name}__"): functools.partial(operators.binary, name)
        for name in operators.ARITHMETIC
    },
    **{
        getattr(operator, name): functools.partial(operators.unary, name)
        for name in operators.UNARY
    },
    operator.not_: not_,
    operator.truth: truth,
    operator.contains: lambda container, item, /: comparisons.contains(item, container),
    operator.getitem: lambda item, key, /: operators.holder(item)[key],
    bool: lambda x=False, /: truth(x),
    divmod: functools.partial(operators.binary, "divmod"),
    getattr: lambda item, /, *rest: getattr(operators.holder(item), *rest),
    setattr: lambda item, /, *rest: setattr(operators.holder(item), *rest),
    isinstance: comparisons.is_instance,
    type: _type,
    locals: _locals,
    print: printing.print_,
    len: iteration.length,
    reversed: iteration.reversed_,
    next: _or_special(next, "__next__"),
    min: iteration.minimum,
    max: iteration.maximum,
    any: iteration.any_,
    all: iteration.all_,
    sum: iteration.sum_,
    math.prod: iteration.product,
    list: iteration.collection(list),
    tuple: iteration.collection(tuple),
    sorted: iteration.sorted_,
    enumerate: iteration.enumerate_,
    zip: iteration.zip_,
    map: iteration.map_,
    filter: iteration.filter_,
    functools.reduce: iteration.reduce_,
    itertools.accumulate: _accumulate,
    itertools.starmap: lambda function, rows, /: itertools.starmap(callee(function), rows),
}
