"""Exceptions in a trace: some become assertions, some are explained, and the rest pass."""

from __future__ import annotations

import dis
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import TracebackType

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.errors import Error, SourceLine, TraceError
from nvdsl.emit.context import diagnosis
from nvdsl.emit.locations import location_of
from nvdsl.emit.ops import emit
from nvdsl.lang.flow.state import NOTHING
from nvdsl.lang.syntax.rewrite import RESULT
from nvdsl.lang.syntax.source import is_users_frame
from nvdsl.lang.trace import Trace, active_trace, current
from nvdsl.lang.values.number import Number, cast, truth
from nvdsl.lang.values.printing import without_values

_RAISE = dis.opmap["RAISE_VARARGS"]
_MOST_NESTED = 250
_TOO_DEEP = (
    "calls or run-time branches nest too deeply here. Functions are inlined, so a recursion must "
    "end on compile-time values; use a loop"
)


def _steps(error: BaseException) -> Iterator[TracebackType]:
    step = error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def raised_at(error: BaseException) -> SourceLine | None:
    """The innermost line of the user's that `error` passed through."""
    for step in reversed(list(_steps(error))):
        if is_users_frame(step.tb_frame):
            return SourceLine(step.tb_frame.f_code.co_filename, step.tb_lineno)
    return None


def _is_deliberate(error: BaseException) -> bool:
    """Whether `error` comes from a `raise` or an `assert` of the user's."""
    *_, last = _steps(error)
    code = last.tb_frame.f_code
    is_users = is_users_frame(last.tb_frame) or code is assert_.__code__
    return is_users and code.co_code[last.tb_lasti] == _RAISE


def assert_(condition: object, message: Callable[[], object], text: str) -> None:
    if isinstance(condition, Number):
        said = without_values(str(message() or text))
        emit("cf.assert", truth(condition), msg=ir.StringAttr.get(said))
    elif not condition:
        if current().regions:
            assert_(cast(False, dtypes.bool_), message, text)
        else:
            raise AssertionError(message() or text)


@contextmanager
def catching(kinds: Callable[[], tuple[object, ...]]) -> Iterator[None]:
    """The body of a `try`."""
    handlers = current().handlers
    handlers.append(kinds)
    try:
        yield
    finally:
        handlers.pop()


def _classes(kinds: object) -> tuple[type, ...]:
    if isinstance(kinds, tuple):
        return tuple(cls for kind in kinds for cls in _classes(kind))
    return (kinds if isinstance(kinds, type) else BaseException,)


def is_handled(*errors: type[Exception]) -> bool:
    """Whether an `except` under way would catch one of `errors`. A `with` is not taken to."""
    handlers = trace.handlers if (trace := active_trace()) else ()
    named = (kind for kinds in handlers for kind in kinds() if kind is not None)
    return any(issubclass(error, _classes(kind)) for kind in named for error in errors)


def _variable_of(error: NameError) -> str | None:
    name = re.search(r"'(\w+)'", str(error))
    return name[1] if name else None


def check_caught(error: BaseException, kinds: object) -> None:
    """Python would not have raised a refusal, so only a handler that names it may catch it."""
    if isinstance(error, NameError) and _variable_of(error) in current().unbound:
        raise error
    if isinstance(error, TraceError) and not _is_deliberate(error):
        if not any(issubclass(cls, Error) for cls in _classes(kinds)):
            raise error


def reraise(error: BaseException | None) -> None:
    if error is not None:
        check_caught(error, None)
        raise error


def failing_at_run_time(side: Callable[[], object]) -> Callable[[], object]:
    """A side of a run-time branch, in which a `raise` that nothing catches is an assertion."""

    def run() -> object:
        try:
            return side()
        except Exception as error:
            trace = current()
            caught = any(isinstance(error, _classes(kinds())) for kinds in trace.handlers)
            left_a_region = error is trace.interrupted
            if isinstance(error, Error) or not _is_deliberate(error):
                raise
            trace.conditional = error
            if caught or left_a_region:
                raise
            said = without_values(traceback.format_exception_only(error)[0].strip())
            op = emit("cf.assert", cast(False, dtypes.bool_), msg=ir.StringAttr.get(said))
            if line := raised_at(error):
                op.location = location_of(line)
            return NOTHING

    return run


@contextmanager
def run_time_body() -> Iterator[None]:
    """A device loop or a role. What it raises may not happen at run time, and so is refused."""
    trace = current()
    limit_nesting(trace)
    try:
        yield
    except Exception as error:
        if error is trace.interrupted:
            trace.conditional = error
        raise


def limit_nesting(trace: Trace) -> None:
    """Under a raised recursion limit, an endless recursion would go on until memory ran out."""
    if len(trace.regions) > _MOST_NESTED:
        raise TraceError(_TOO_DEEP)


@cache
def _with_trace_error(kind: type) -> type[TraceError]:
    def as_trace_error(error: TraceError) -> tuple[object, ...]:
        return TraceError, (error.message, error.line)

    members = {"__module__": TraceError.__module__, "__reduce__": as_trace_error}
    return type("TraceError", (TraceError, kind), members)


def _refusal(error: Exception, message: str) -> TraceError:
    """A `TraceError` that a handler for `error`'s class catches too."""
    kind: type = type(error)
    try:
        refusal = type(error).__new__(_with_trace_error(kind))
    except TypeError:  # the class is final, or its `__new__` takes arguments
        return TraceError(message, raised_at(error))
    vars(refusal).update(vars(error), message=message, line=raised_at(error))
    refusal.args = (message,)
    return refusal


def _message(error: Exception, trace: Trace) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    name = _variable_of(error) if isinstance(error, NameError) else None
    if name is not None and name in trace.unbound:
        subject = "this function's result" if name == RESULT else f"`{name}`"
        return f"{subject} has no value here: {trace.unbound[name]}"
    if isinstance(error, TypeError) and "'DType' object is not callable" in str(error):
        return "an nvdsl type is not called; write nv.const(0, nv.u32) or x.astype(nv.u32)"
    return without_values(f"{type(error).__name__}: {error}")


def explain(error: Exception, trace: Trace) -> TraceError | None:
    """What to raise in place of an exception that ended a trace, or None to let it pass."""
    if isinstance(error, ir.MLIRError):  # type: ignore[attr-defined]
        message, line = diagnosis(error)
        return TraceError(message, line or raised_at(error))
    if isinstance(error, (Error, Warning)):
        return None
    if _is_deliberate(error) and error is not trace.conditional:
        return None
    return _refusal(error, _message(error, trace)).with_traceback(error.__traceback__)
