"""What rewritten code calls. On compile-time values, each of these is plain Python."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from sys import exception
from typing import Any

from nvdsl.lang.flow import iteration, loops
from nvdsl.lang.flow.branches import and_, any_of, branch, not_, or_, truth, unless
from nvdsl.lang.flow.builtins import BUILTINS
from nvdsl.lang.flow.calls import CONTAINER_METHODS, REPLACEMENTS, callee, special
from nvdsl.lang.flow.comparisons import compare, count, get, index
from nvdsl.lang.flow.exceptions import assert_, catching, check_caught, reraise, run_time_body
from nvdsl.lang.flow.iteration import fold, items_of
from nvdsl.lang.flow.operators import binary, holder, mutable, unary
from nvdsl.lang.flow.patterns import matches, pattern, store
from nvdsl.lang.flow.presence import settable, whole
from nvdsl.lang.flow.state import NOTHING
from nvdsl.lang.protocols import Nameable, ThreadRegion
from nvdsl.lang.values.printing import shown

# fmt: off
__all__ = [
    "NOTHING", "and_", "any_of", "assert_", "binary", "branch", "callee", "catching",
    "check_caught", "compare", "exception", "fold", "for_", "holder", "items_of", "matches",
    "mutable", "named", "not_", "or_", "pattern", "reraise", "result", "settable", "shown", "store",
    "truth", "unary", "unless", "while_", "whole", "with_",
]
# fmt: on

REPLACEMENTS.update({id(builtin): function for builtin, function in BUILTINS.items()})


def _sort(items: list[object], /, **options: object) -> None:
    items[:] = BUILTINS[sorted](items, **options)


CONTAINER_METHODS.update(count=count, get=get, index=index, sort=_sort)


def result(returned: object) -> object:
    return None if returned is NOTHING else returned


def for_(iterable: object, body: loops.Body, stopped: loops.Stopped) -> None:
    with run_time_body():
        iteration.for_(iterable, body, stopped)


def while_(test: Callable[[], object], body: Callable[[], None], stopped: loops.Stopped) -> None:
    with run_time_body():
        loops.while_(lambda: truth(test()), body, stopped)


def with_(manager: Any, body: Callable[[object], None]) -> bool:
    """A `with` statement, and whether its body may not have run to its end.

    A `ThreadRegion` decides who runs the body.
    """
    if isinstance(manager, ThreadRegion):
        with run_time_body():
            manager.trace_region(body)
        return True
    if not (hasattr(type(manager), "__enter__") and hasattr(type(manager), "__exit__")):
        raise TypeError(f"{manager!r} is not a context manager")
    leave = special(manager, "__exit__") or manager.__exit__
    entered = (special(manager, "__enter__") or manager.__enter__)()
    may_catch = not type(manager).__module__.startswith("nvdsl.")
    named = vars(manager)["_exceptions"] if type(manager) is suppress else ()
    try:
        with catching(lambda: named + (None,) * may_catch):
            body(entered)
    except BaseException as error:
        if not leave(type(error), error, error.__traceback__):
            raise
        check_caught(error, None)
        return True
    leave(None, None, None)
    return False


def named(name: str, item: Any) -> Any:
    if isinstance(item, Nameable):
        item.name_after(name)
    return item
