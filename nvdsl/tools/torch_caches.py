"""Keeps `torch.compile` from using a graph that was made for another definition of an operator.

Its caches know an operator only by name, so the definitions go into their key's tag.
"""

from __future__ import annotations

import functools
import hashlib
import re
import sys
import traceback
import uuid
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar
from weakref import WeakSet

from nvdsl.call import guards
from nvdsl.core.errors import ArgumentError

P = ParamSpec("P")
R = TypeVar("R")
Parts = Callable[[], tuple[object, ...]]

_definitions: dict[str, Parts] = {}
# The dtypes that graphs expect of an operator's results, by those of its arguments.
_traced: dict[str, dict[Hashable, set[Hashable]]] = {}
_tagged: WeakSet[object] = WeakSet()  # compilations


def register(name: str, parts: Parts) -> None:
    """`parts` gives whatever of the operator a graph has built in."""
    _forget(name)
    _definitions[name] = parts


def redefining(name: str, method: Callable[P, R]) -> Callable[P, R]:
    """A method, such as `register_autograd`, that outdates the operator's graphs."""

    @functools.wraps(method)
    def redefine(*args: P.args, **keywords: P.kwargs) -> R:
        _forget(name)
        return method(*args, **keywords)

    return redefine


def _forget(name: str) -> None:
    if _traced.pop(name, None) is not None:
        sys.modules["torch"].compiler.reset()


def check_results(name: str, given: Hashable, results: Hashable) -> None:
    """An allocation can read a global that has changed since a graph planned for its results."""
    planned = _traced.get(name, {}).get(given)
    if planned and results not in planned:
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
        _forget(name)
        if sys.modules["torch"]._dynamo.eval_frame.__file__ in files:
            raise ArgumentError(
                f"{name} now returns {results}, which its compiled graph does not expect; "
                "the graph has been dropped, so call again"
            )


def note_trace(name: str, given: Hashable, results: Hashable) -> None:
    """For when an operator is traced: its definition is then whole, and no cache has been asked.

    Every operator counts, since a backward may call one that the graph does not show.
    """
    torch = sys.modules["torch"]
    compilation = torch._guards.TracingContext.try_get()
    if compilation is not None:
        _traced.setdefault(name, {}).setdefault(given, set()).add(results)
    if compilation in _tagged:
        return
    digests = [
        (each, guards.fingerprint(*parts()) or uuid.uuid4().hex)
        for each, parts in sorted(_definitions.items())
    ]
    own, config = hashlib.sha256(repr(digests).encode()).hexdigest()[:32], torch.compiler.config
    config.cache_key_tag = re.sub(r"\+nvdsl-\w{32}", "", config.cache_key_tag) + f"+nvdsl-{own}"
    if compilation is not None:
        _tagged.add(compilation)
