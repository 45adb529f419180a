"""The patterns of `match`. Shapes are matched while tracing, and numbers at run time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from nvdsl.core.errors import TraceError
from nvdsl.lang.flow.branches import Truth, all_of, any_of, branch, truth
from nvdsl.lang.flow.comparisons import compare, identical, is_instance
from nvdsl.lang.flow.operators import get_attribute
from nvdsl.lang.flow.presence import decided, whole

Captures = dict[int, object]  # by the position of the name
Matcher = Callable[[Any, Captures], Truth]
# A positional pattern of one of these is matched against the subject itself.
_WHOLE = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def _each(parts: Sequence[Matcher], items: Sequence[object], captures: Captures) -> Truth:
    holds: Truth = True
    for part, item in zip(parts, items, strict=True):
        if (holds := all_of(holds, part(item, captures))) is False:
            break
    return holds


def _as(inner: Matcher, position: int | None, subject: object, captures: Captures) -> Truth:
    if position is not None:
        captures[position] = subject
    return inner(subject, captures)


def _or(parts: Sequence[Matcher], subject: object, captures: Captures) -> Truth:
    holds: Truth = False
    earlier: Captures = {}
    for part in parts:
        own: Captures = {}
        if (this := part(subject, own)) is not False:
            if own:
                sides = (tuple(side[key] for key in own) for side in (earlier or own, own))
                earlier = dict(zip(own, _either(holds, *sides), strict=True))
            if (holds := any_of(holds, this)) is True:
                break
    captures.update(earlier)
    return holds


def _either(condition: Truth, first: object, second: object) -> Any:
    return branch(condition, lambda: first, lambda: second)


def _sequence(
    parts: Sequence[Matcher], star: int | None, subject: Any, captures: Captures
) -> Truth:
    if not isinstance(subject, Sequence) or isinstance(subject, (str, bytes, bytearray)):
        return False
    items = list(subject)
    if star is not None and len(items) >= len(parts) - 1:
        rest = slice(star, star + len(items) - len(parts) + 1)
        items[rest] = [items[rest]]
    return len(items) == len(parts) and _each(parts, items, captures)


def _mapping(
    keys: Sequence[object],
    parts: Sequence[Matcher],
    rest: int | None,
    subject: Any,
    found: Captures,
) -> Truth:
    if not isinstance(whole(subject), Mapping) or not all(key in subject for key in keys):
        return False
    if rest is not None:
        found[rest] = {key: item for key, item in subject.items() if key not in keys}
    return _each(parts, [subject[key] for key in keys], found)


def _class(
    cls: type, parts: Sequence[Matcher], keywords: Sequence[str], subject: object, found: Captures
) -> Truth:
    if not is_instance(subject, cls):
        return False
    count = len(parts) - len(keywords)
    names = getattr(cls, "__match_args__", [None] * issubclass(cls, _WHOLE))
    if count > len(names):
        raise TraceError(f"{cls.__name__}() takes {len(names)} positional patterns, not {count}")
    try:
        items = [get_attribute(subject, n) if n else subject for n in (*names[:count], *keywords)]
    except AttributeError:
        return False
    return _each(parts, list(map(decided, items)), found)


_MATCHERS: dict[str, Callable[..., Truth]] = {
    "any": lambda subject, _: True,
    "value": lambda value, subject, _: truth(compare(subject, "Eq", value)),
    "singleton": lambda value, subject, _: identical(subject, value),
    "as": _as,
    "or": _or,
    "sequence": _sequence,
    "mapping": _mapping,
    "class": _class,
}


def pattern(kind: str, *arguments: object) -> Matcher:
    return partial(_MATCHERS[kind], *arguments)


def store(variable: Callable[[], object], item: object) -> object:
    """`name := item`, where `variable` is `lambda: name`."""
    if variable.__closure__:
        variable.__closure__[0].cell_contents = item
    else:
        variable.__globals__[variable.__code__.co_names[0]] = item
    return item


def matches(subject: object, matcher: Matcher, *variables: Callable[[], object]) -> Truth:
    """Whether `subject` matches. Where it does, `variables` are set to what was captured."""
    captures: Captures = {}
    holds = matcher(subject, captures)
    for position, item in captures.items() if holds is not False else ():
        variable = variables[position]
        try:
            before = variable()
        except NameError:
            before = item
        store(variable, item if before is item else _either(holds, item, before))
    return holds
