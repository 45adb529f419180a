"""Python's loop over an iterator, where it may stop at run time.

The tracer must take every item, though Python would have stopped asking. So the iterator's own
code runs only where the loop goes on, and nothing may advance the iterator afterwards.
"""

from __future__ import annotations

import dis
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import GeneratorType
from typing import TypeVar

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.lang.flow.aliases import variables_in_scope
from nvdsl.lang.flow.control import branch, here, run_time_branch, skipped
from nvdsl.lang.flow.hidden import native_base
from nvdsl.lang.flow.presence import doubt
from nvdsl.lang.flow.snapshot import Snapshot
from nvdsl.lang.trace import current
from nvdsl.lang.values.number import Number, cast

_MOST_NESTED = 32
_COLLECTIONS = (range, tuple, list, dict, str)  # each loop over one has an iterator of its own

T = TypeVar("T")
Stopped = Callable[[], "bool | Number"]


def for_each(iterable: Iterable[T], body: Callable[[T], None], stopped: Stopped | None) -> None:
    """Call `body` with each item, until `stopped`."""
    under_way = current().iterators
    under_way.append(items := iter(iterable))
    try:
        _run_out(items, body, stopped, is_private=isinstance(iterable, _COLLECTIONS))
    finally:
        under_way.pop()


def _run_out(
    items: Iterator[T], body: Callable[[T], None], stopped: Stopped | None, *, is_private: bool
) -> None:
    while stopped is None or stopped() is False:
        if not _iterate(items, body):
            return
    if stopped() is True:
        return
    sources = list(_sources(items))
    if any(map(_runs_code, sources)):
        sources = [part for part, _ in Snapshot(items).reached.values()]
        _guarded_iterations(items, body, stopped)
    else:
        for item in items:
            branch(stopped(), skipped, partial(body, item))
            if stopped() is True:
                break
    if not is_private:
        for source in (part for part in sources if isinstance(part, Iterator)):
            doubt(source, f"where this iterator stands depends on the run-time exit{here()}")


def _iterate(items: Iterator[T], body: Callable[[T], None]) -> bool:
    """Run `body` on the next item, if there is one."""
    for item in itertools.islice(items, 1):
        body(item)
        return True
    return False


def _sources(item: object) -> Iterator[object]:
    """An iterator, and the iterators and functions that it draws on, as `zip` and `map` do."""
    yield item
    if not _runs_code(item):
        for part in gc.get_referents(item):
            inner = part if type(part) is tuple and isinstance(item, (zip, map)) else (part,)
            for source in inner:
                if isinstance(source, Iterator) or (callable(source) and source is not type(item)):
                    yield from _sources(source)


def _runs_code(source: object) -> bool:
    is_lazy = isinstance(source, (GeneratorType, itertools.chain))  # a chain's may be one
    return is_lazy or callable(source) or native_base(type(source)) is object


def _generators(items: object) -> Iterator[GeneratorType]:
    """Those under way that `items` draws on, directly or through one another."""
    for source in _sources(items):
        if isinstance(source, GeneratorType) and source.gi_suspended:
            yield source
            for part in gc.get_referents(source):
                yield from _generators(part) if isinstance(part, Iterator) else ()


def _must_clean_up(generator: GeneratorType) -> bool:
    if generator.gi_frame is None:
        return False
    code, at = generator.gi_code, generator.gi_frame.f_lasti
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handlers = (entry.target for entry in entries if entry.start <= at < entry.end)
    return any(dis.opname[code.co_code[target]] == "PUSH_EXC_INFO" for target in handlers)


def _guarded_iterations(
    items: Iterator[T], body: Callable[[T], None], stopped: Stopped, depth: int = 0
) -> None:
    """Each iteration nests in the last, as the iterator may keep values that exist only there."""
    pending = [True]

    def iteration() -> None:
        if not _iterate(items, body) or stopped() is True:
            return
        if depth < _MOST_NESTED:
            _guarded_iterations(items, body, stopped, depth + 1)
        else:  # the verifier refuses a value that then leaves its branch
            pending.append(True)

    while pending and pending.pop():
        if any(map(_must_clean_up, _generators(items))):
            raise TraceError(
                "this loop may stop at run time while its generator is inside `try` or `with`, "
                "which Python would then leave; make a list of the items first"
            )
        state = Snapshot(body, stopped, named=variables_in_scope(), stepping=items)
        run_time_branch(state, cast(stopped(), dtypes.bool_), skipped, iteration, {})
