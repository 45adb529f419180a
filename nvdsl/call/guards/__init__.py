"""Guards: a cheap test that tracing a function again would read the same Python values.

They deny by default. A function that can reach something whose state cannot be compared gets the
guard `never`, and so is traced on each call. `uses` reads bytecode, `libraries` says which code may
go unread, and `search` follows both through the objects.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Mapping

from nvdsl.call.guards.search import FUNCTION, GuardSearch, Unprovable

__all__ = ["FUNCTION", "Guard", "Watch", "always", "fingerprint", "never", "record"]

Guard = Callable[[], bool]

_log = logging.getLogger("nvdsl")


def always() -> bool:
    """The guard of a function that reads nothing that can change."""
    return True


def never() -> bool:
    """The guard of a function that may read something that cannot be compared."""
    return False


def _searched(roots: Mapping[str, object], fixed_caches: bool = False) -> GuardSearch | None:
    search = GuardSearch(fixed_caches)
    try:
        search.run(roots)
    except Unprovable as reason:
        _log.info("a function's Python runs on every call, because %s", reason)
        return None
    return search


def _compiled(search: GuardSearch | None) -> Guard:
    if search is None:
        return never
    if not search.conditions:
        return always
    source = (
        "def guard():\n"
        f"    try: return {' and '.join(search.conditions)}\n"
        "    except Exception: return False"
    )
    exec(compile(source, "<nvdsl guard>", "exec"), search.scope)
    guard: Guard = search.scope["guard"]  # type: ignore[assignment]
    return guard


def record(roots: Mapping[str, object]) -> Guard:
    """A guard that holds while everything that `roots` can read keeps its present value.

    The roots are a function under `FUNCTION`, and its arguments under their keywords.
    """
    return _compiled(_searched(roots, fixed_caches=True))


class Watch:
    """Made before a trace, to give its guard afterwards."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self._before = _searched(roots)

    def guard(self) -> Guard:
        """As `record`, unless the trace changed what it reads: the next one may then differ."""
        after = self._before and _searched(self._roots)
        if self._before and after and after.facts != self._before.facts:
            _log.info("a function is traced again, because it changed a value that it reads")
            return never
        return _compiled(after)


def fingerprint(*values: object) -> str | None:
    """A digest of everything that `values` can read, which is the same in every process.

    It is None if some of that cannot be compared. Paths, line numbers and the code of libraries,
    nvdsl's among them, are no part of it.
    """
    search = _searched({str(position): value for position, value in enumerate(values)})
    if search is None or not search.is_portable:
        return None
    return hashlib.sha256(ascii(search.facts).encode()).hexdigest()
