"""Calls from rewritten code, which reach the rewritten form of each of the user's functions."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import dis
import importlib
import itertools
from collections.abc import Callable
from functools import lru_cache, partial, singledispatch
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.errors import SourceLine, TraceError
from nvdsl.emit.locations import expect_file
from nvdsl.emit.ops import defining_op
from nvdsl.lang.flow.lookups import careful
from nvdsl.lang.syntax import rewrite, source
from nvdsl.lang.syntax.nodes import DISPATCH
from nvdsl.lang.trace import active_trace, current
from nvdsl.lang.values.number import Number

Function = Callable[..., Any]
# What stands for a function of Python's own, by that function's id. `dispatch` fills it.
REPLACEMENTS: dict[int, Function] = {}
CONTAINER_METHODS: dict[str, Function] = {}  # the same for those of lists, tuples and dicts
_TYPED_SOURCES = ("memref.load", "vector.extract", "gpu.thread_id", "gpu.block_id", "nvvm.")
_CONTEXT_MANAGER = contextlib.contextmanager(iter).__code__  # type: ignore[arg-type]
_SINGLE_DISPATCH = singledispatch(iter).__code__  # type: ignore[attr-defined]


def member(cls: type, name: str) -> object:
    """What `cls` defines or inherits as `name`, unbound, or None."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return None


def is_generated(function: object) -> bool:
    """Whether `dataclasses` or `namedtuple` wrote `function`."""
    return isinstance(function, FunctionType) and function.__code__.co_filename == "<string>"


def is_users_function(function: object) -> bool:
    return isinstance(function, FunctionType) and source.is_users(function)


def special(item: object, name: str) -> Function | None:
    """The special method `name` of `item`, rewritten and bound, if the user wrote it."""
    method = member(type(item), name)
    return MethodType(callee(method), item) if is_users_function(method) else None


@dataclasses.dataclass(frozen=True)
class _Code:
    """A function as a key. Equal code objects may come from different files."""

    code: CodeType
    file: str
    function: list[FunctionType] = dataclasses.field(compare=False)  # emptied, to let go of it


@lru_cache(maxsize=4096)
def _rewritten_code(key: _Code) -> CodeType | source.Unreadable:
    try:
        found = source.source_of(key.function.pop())
    except source.Unreadable as reason:
        _refuse_identity_tests(key.code, reason)
        return reason.with_traceback(None)
    ast.fix_missing_locations(rewrite.rewrite(found.node))
    compiled = source.compile_in_scope(found, key.code, DISPATCH)
    return compiled.replace(co_qualname=key.code.co_qualname)


def _refuse_identity_tests(code: CodeType, reason: source.Unreadable) -> None:
    """Any other test of a run-time value fails by itself where it is not rewritten."""
    for operand, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opname == "IS_OP" and isinstance(operand.argval, bool):
            line = SourceLine(code.co_filename, step.positions and step.positions.lineno or 0)
            raise TraceError(f"`is {operand.argval}` cannot be traced here: {reason}", line)


def is_numpys(x: ir.Value, depth: int = 12) -> bool:
    """Whether `x` is an element or an id, or arithmetic on one, which NumPy would keep its own."""
    op = defining_op(x)
    if op is None or not depth or ir.Value(x) in current().python_numbers:
        return False
    if op.name == "arith.select":
        return all(is_numpys(side, depth - 1) for side in list(op.operands)[1:])
    if op.name.startswith("arith."):
        return any(is_numpys(operand, depth - 1) for operand in op.operands)
    return op.name.startswith(_TYPED_SOURCES)


def classes_of(number: Number) -> tuple[type, type]:
    """The two classes that a run-time number may stand for: Python's, if it can be, and NumPy's."""
    dtype, numpy = number.dtype, number.dtype.numpy.type
    if dtype.is_float and not issubclass(numpy, np.floating):
        numpy = np.float32
    if dtype is not dtypes.bool_ and is_numpys(number):
        return numpy, numpy
    return float if dtype.is_float else int if dtype.is_integer else bool, numpy


def _single_dispatch(function: Any, first: object, /, *args: object, **keywords: object) -> object:
    classes = classes_of(first) if isinstance(first, Number) else [type(first)]
    chosen, *others = set(map(function.dispatch, classes))
    if others:
        raise TraceError(
            f"{first!r} may stand for Python's number or for NumPy's, and {function.__name__} "
            "tells them apart; register numbers.Integral or numbers.Real"
        )
    return callee(chosen)(first, *args, **keywords)


def _rewritten(function: FunctionType) -> Function:
    original = function.__code__
    if original is _CONTEXT_MANAGER:
        return contextlib.contextmanager(callee(vars(function)["__wrapped__"]))
    if original is _SINGLE_DISPATCH:
        return partial(_single_dispatch, function)
    if DISPATCH in original.co_freevars:
        return function
    if not source.is_users(function):
        return careful(function, REPLACEMENTS.get(id(function), function))
    expect_file(original.co_filename)
    code = _rewritten_code(_Code(original, original.co_filename, [function]))
    if isinstance(code, source.Unreadable):
        current().unreadable[original.co_filename] = str(code)
        return careful(function, function)
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[DISPATCH] = CellType(importlib.import_module("nvdsl.lang.flow.dispatch"))
    closure = tuple(cells[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _initialise_dataclass(instance: Any, /, *args: object, **keywords: object) -> None:
    """The generated `__init__` would call `__post_init__` as it was written."""
    cls, passed_on = type(instance), list[object]()
    fields = SimpleNamespace(__post_init__=lambda *values: passed_on.extend(values))
    cls.__init__(fields, *args, **keywords)
    del fields.__post_init__
    for name, value in vars(fields).items():
        object.__setattr__(instance, name, value)
    callee(instance.__post_init__)(*passed_on)


def _constructed(cls: Any, /, *args: object, **keywords: object) -> object:
    is_plain = cls.__new__ is object.__new__
    instance = object.__new__(cls) if is_plain else callee(cls.__new__)(cls, *args, **keywords)
    if cls in type(instance).__mro__:
        initialise = type(instance).__init__
        if is_generated(initialise) and "__post_init__" in initialise.__code__.co_names:
            if member(cls, "__setattr__") is object.__setattr__ or _is_frozen(cls):
                initialise = _initialise_dataclass
        callee(initialise)(instance, *args, **keywords)
    return instance


def _is_frozen(cls: type) -> bool:
    return getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)


def callee(function: Any) -> Any:
    """The form of `function` that can take run-time values."""
    if active_trace() is None:
        return function
    if isinstance(function, FunctionType):
        return _rewritten(function)
    if isinstance(function, MethodType):
        return MethodType(callee(function.__func__), function.__self__)
    if isinstance(function, partial):
        return partial(callee(function.func), *function.args, **function.keywords)
    if isinstance(function, BuiltinMethodType) and type(function.__self__) in (list, tuple, dict):
        if method := CONTAINER_METHODS.get(function.__name__):
            return careful(function, partial(method, function.__self__))
    if replacement := REPLACEMENTS.get(id(function)):
        return careful(function, replacement)
    if member(type(function), "__call__") is vars(type)["__call__"]:
        is_users = any(map(is_users_function, (function.__new__, function.__init__)))
        return partial(_constructed, function) if is_users else careful(function, function)
    return special(function, "__call__") or careful(function, function)
