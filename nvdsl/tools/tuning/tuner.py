"""Choose among a function's configurations: a known winner that still fits, or else a search's."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from nvdsl.call import guards
from nvdsl.call.interception import current_handler, handled_by
from nvdsl.call.jit import SIGNATURES_KEPT, Jit
from nvdsl.call.keys import constant_key
from nvdsl.call.replay import replay
from nvdsl.core import settings
from nvdsl.core.errors import ArgumentError, LimitError
from nvdsl.core.program import ArrayType
from nvdsl.lang.entry import is_tracing
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries.touches import unwatched
from nvdsl.runtime.memo import Memo
from nvdsl.tools.tuning import store
from nvdsl.tools.tuning.search import Search


def _compiled(argument: Argument) -> object:
    """An array's extents and strides, with None for those that are dynamic."""
    kind = argument.type
    return [kind.shape, kind.strides] if isinstance(kind, ArrayType) else None


def _kind(argument: Argument) -> Any:
    """What of an argument picks a result. A dynamic extent counts by its power of two."""
    kind = argument.type
    if not isinstance(kind, ArrayType):
        return None if kind is None else kind.name
    array = argument.value
    extents = zip(kind.shape, array.shape, strict=True)
    shape = [
        1 << (actual - 1).bit_length() if known is None else known for known, actual in extents
    ]
    return [kind.dtype.name, shape, [stride == 1 for stride in array.strides]]


class Tuned:
    """A `jit` function that supplies some of its own keywords."""

    def __init__(
        self, function: Jit[...], configs: Iterable[Mapping[str, object]], tolerance: float | None
    ) -> None:
        if not isinstance(function, Jit):
            raise ArgumentError(
                f"autotune takes a function decorated with nv.jit, not {function!r}"
            )
        given = list(configs)
        if not given or not all(isinstance(config, Mapping) for config in given):
            raise ArgumentError(f"configs is {given!r}; it must hold at least one dict of keywords")
        functools.update_wrapper(self, function, updated=())
        self._function, self._tolerance = function, tolerance
        self._configs = [dict(config) for config in given]
        self._source = store.spelled(function)  # its name and digest, as format 1 had them
        self._definitions: Memo[tuple[guards.Guard, str | None]] = Memo(SIGNATURES_KEPT)
        # For each key, the positions of the configurations that have won, the latest first.
        self._winners: dict[str, list[int]] = {}
        self._latest: Memo[dict[str, object]] = Memo(SIGNATURES_KEPT)
        self._lock = threading.RLock()
        self._call = replay(self._run)

    def __call__(self, /, *args: object, **keywords: object) -> None:
        self._call(*args, **keywords)

    def _run(self, /, *args: object, **keywords: object) -> None:
        """Within a power of two, a new extent goes to the same winner, unless that is refused."""
        key = None if is_tracing() or current_handler() else self._quick_key(args, keywords)
        if (config := self._latest.get(key)) is not None:
            with suppress(LimitError):
                return self._function(*args, **keywords, **config)
        config = self.best(*args, **keywords)
        if key is not None and key not in self._latest:
            self._latest.keep(key, config)
        return self._function(*args, **keywords, **config)

    def _quick_key(self, args: Sequence[object], keywords: Mapping[str, object]) -> Hashable:
        """It settles the key of a result, and needs no planning."""
        if (definition := self._definition(keywords)) is None:
            return None
        arguments = self._function._signature.read(args)[0]
        kinds = [(x.name, x.type, getattr(x.value, "device", None)) for x in arguments]
        environment = map(settings.ENVIRONMENT.get, settings.CALL_SETTINGS)
        return definition, *kinds, str([*map(_kind, arguments)]), *environment

    def best(self, /, *args: object, **keywords: object) -> dict[str, object]:
        """The keywords that such a call uses. It searches if need be, and changes no array."""
        if both := keywords.keys() & {name for config in self._configs for name in config}:
            raise ArgumentError(f"the keyword {min(both)} is given, but is also being tuned")
        if is_tracing() or settings.print_ir():
            return dict(self._configs[0])
        # A tool such as `export` may only plan the caller's calls, but the trials must run.
        to_run = current_handler() is None
        with self._lock, handled_by(None), unwatched():
            search = Search(self._function, self._configs, args, keywords, self._tolerance, to_run)
            return dict(self._configs[self._position(search)])

    def _definition(self, keywords: Mapping[str, object]) -> str | None:
        """A digest of all that the candidates' traces can read, if that can be told."""
        key = tuple([(name, constant_key(value, name)) for name, value in keywords.items()])
        found = self._definitions.get(key)
        if found is None or not (found[0] is guards.never or found[0]()):
            read = self._function, self._configs, sorted(keywords.items())
            guard = guards.record({"the tuned function": read})
            found = self._definitions.keep(key, (guard, guards.fingerprint(read)))
        return found[1]

    def _position(self, search: Search) -> int:
        call = {
            "function": search.name,
            "tolerance": None if self._tolerance is None else float(self._tolerance),
            "card": search.card,
            "arguments": [[x.name, _compiled(x), _kind(x)] for x in search.arguments],
        }
        key = call | {"definition": self._definition(search.keywords) or search.traces}
        winners = self._winners.setdefault(repr(key), [])
        if not winners and search.card and (stored := store.recall(key, self._configs)):
            winners.append(stored.position)
        for position in filter(search.fits, winners):
            return position
        # A change that left every candidate's IR as it was needs no new search.
        alike = self._winners.setdefault(repr(call | {"definition": search.traces}), [])
        found = next(filter(search.fits, alike), None)
        if found is None:
            if search.only_plans:
                return search.first_that_fits()
            result = (not winners and self._verified_format_1(search)) or search.run()
            if search.card:
                store.remember(key, search.keywords, self._configs, result)
            found = result.position
        self._latest.clear()
        for positions in (winners, alike):
            positions[:] = dict.fromkeys([found, *positions])
        return found

    def _verified_format_1(self, search: Search) -> store.Record | None:
        """Its key leaves out what the function captures, so it may be another function's."""
        key = {
            "function": self._source,
            "configs": store.spelled(self._configs),
            "card": search.card,
            "arguments": list(map(_kind, search.arguments)),
            "keywords": store.spelled(search.keywords),
        }
        stored = store.recall(key, self._configs, version=1) if search.card else None
        return stored if stored and search.verify(stored.position) else None


def autotune(
    configs: Iterable[Mapping[str, object]], *, tolerance: float | None = None
) -> Callable[[Jit[...]], Tuned]:
    """Decorate a `jit` function, so that it runs with the fastest of some sets of keywords.

    The first call of each kind searches, on copies of the arrays, and the winner is kept on disk.
    Candidates that break a limit are skipped. The first that fits defines the right result, and
    one that differs from it by more than `tolerance`, relatively, is rejected.
    """
    given = list(configs)
    return lambda function: Tuned(function, given, tolerance)
