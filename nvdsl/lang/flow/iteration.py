"""Python's iteration tools over run-time ranges, and its folds over run-time values."""

from __future__ import annotations

import builtins
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.lang.flow import loops, presence
from nvdsl.lang.flow.branches import and_, branch, not_, truth
from nvdsl.lang.flow.calls import Function, callee, special
from nvdsl.lang.flow.comparisons import compare, may_vary
from nvdsl.lang.flow.control import choose
from nvdsl.lang.flow.exceptions import assert_, catching, check_caught
from nvdsl.lang.flow.iterators import for_each
from nvdsl.lang.flow.lookups import size
from nvdsl.lang.flow.loops import Body, Range, Stopped
from nvdsl.lang.flow.operators import binary
from nvdsl.lang.flow.state import NOTHING
from nvdsl.lang.flow.texts import legible
from nvdsl.lang.protocols import DeviceIterable
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.choices import either
from nvdsl.lang.values.functions import summand
from nvdsl.lang.values.namesakes import to_int
from nvdsl.lang.values.number import Number, Operators, cast, is_number, where, whole

# A comprehension's items from those of its first iterable: each filter's outcome, and the element.
Pairs = Callable[[Iterable[Any]], Iterable[tuple[Any, Callable[[], Any]]]]


def _has_run_time_length(item: object) -> bool:
    return isinstance(item, Array) and item.static_shape[:1] == (None,)


def _on_device(iterable: object) -> bool:
    return isinstance(iterable, DeviceIterable) or _has_run_time_length(iterable)


def _trace_loop(iterable: Any, body: Body, stopped: Stopped) -> None:
    if isinstance(iterable, Array):
        Range(iterable.shape[0]).trace_loop(lambda i: body(iterable[i]), stopped)
    else:
        iterable.trace_loop(body, stopped)


def _own(iterable: Any) -> Any:
    """`iterable`, through the rewritten form of the methods that the user wrote for it."""
    if _on_device(iterable):
        return iterable
    if method := special(iterable, "__iter__"):
        iterable = method()
        if advance := special(iterable, "__next__"):
            return itertools.starmap(advance, itertools.repeat(()))
    elif not isinstance(iterable, Iterable) and (get := special(iterable, "__getitem__")):
        return _until_index_error(get)
    return legible(iterable)


def _until_index_error(get: Function) -> Iterator[object]:
    for position in itertools.count():
        try:
            with catching(lambda: (None,)):
                item = get(position)
        except IndexError as error:
            check_caught(error, IndexError)
            return
        yield item


def items_of(iterable: object) -> object:
    """What Python itself is about to go through, as when it unpacks."""
    return _own(presence.whole(iterable))


def collection(kind: type) -> Function:
    """`list` or `tuple`."""
    return lambda iterable=(), /: kind(_own(iterable))


def for_(iterable: object, body: Body, stopped: Stopped = None) -> None:
    if _has_run_time_length(iterable):
        _trace_loop(iterable, body, stopped)
    else:
        loops.for_(_own(iterable), body, stopped)


class _DeviceLoop:
    """What `enumerate` and its kin make of a device loop: an iterator, which one loop uses up."""

    run_time_fields = ("is_spent", "is_left", "_trace")  # the last leads to those that it draws on
    changes_in_place = True

    def __init__(self, trace: Callable[[Body, Stopped], None], of: Range | None = None) -> None:
        self._trace, self.range = trace, of
        self.is_spent: object = False
        self.is_left: object = False  # perhaps before its end

    def trace_loop(self, body: Body, stopped: Stopped = None) -> None:
        said = "an iterator over a run-time range cannot go on after a loop that may leave it early"
        if self.is_left is True:
            raise TraceError(f"{said}; make a new one")
        assert_(not_(self.is_left), lambda: None, said)
        branch(self.is_spent, lambda: None, lambda: self._trace(body, stopped))
        self.is_spent, self.is_left = True, stopped is not None

    def __iter__(self) -> Iterator[object]:
        return iter(Range(1))  # which refuses


def reversed_(iterable: Any, /) -> object:
    if _has_run_time_length(iterable):
        return iterable[::-1]
    if type(iterable) is Range:
        backwards = reversed(iterable)
        return _DeviceLoop(backwards.trace_loop, backwards)
    method = special(iterable, "__reversed__")
    return method() if method else reversed(iterable)


def enumerate_(iterable: Any, start: Any = 0) -> object:
    start = to_int(whole(start, "enumerate's start")) if isinstance(start, Number) else start
    if not _on_device(iterable):
        if isinstance(start, Number):
            return ((start + i, item) for i, item in enumerate(_own(iterable)))
        return enumerate(_own(iterable), start)

    def trace_loop(body: Body, stopped: Stopped) -> None:
        position = start + cast(0, getattr(iterable, "dtype", dtypes.i32))

        def step(item: object) -> None:
            nonlocal position
            body((position, item))
            position = position + 1

        _trace_loop(iterable, step, stopped)

    return _DeviceLoop(trace_loop)


def _indexed(iterable: Any) -> tuple[Any, Callable[[Any], object]]:
    """How many items `iterable` has, and what gives the one at a position."""
    if isinstance(iterable, _DeviceLoop) and iterable.range and iterable.is_spent is False:
        iterable.is_spent = iterable.is_left = True
        iterable = iterable.range
    if isinstance(iterable, range):
        iterable = Range(iterable.start, iterable.stop, iterable.step)
    if isinstance(iterable, Range):
        count, start, step = iterable.count(), iterable.start, iterable.step
        if iterable.backwards:
            return count, lambda i: start + (count - 1 - i) * step
        return count, lambda i: start + i * step
    if isinstance(iterable, Array):
        return iterable.shape[0], iterable.__getitem__
    if not isinstance(iterable, Sized):
        raise TraceError(
            f"a run-time range is zipped with ranges, arrays and sequences, not with {iterable!r}"
        )
    items = iterable if type(iterable) is list else list(_own(iterable))
    return len(iterable), items.__getitem__


def zip_(*iterables: Any, strict: bool = False) -> object:
    if not any(map(_on_device, iterables)):
        return zip(*map(_own, iterables), strict=strict)
    counts, getters = zip(*map(_indexed, iterables), strict=True)
    for count in counts[1:] if strict else ():
        assert_(count == counts[0], lambda: None, "zip()'s arguments differ in length")
    shortest = minimum(counts)
    lengths = [len(x) for x in iterables if not isinstance(x, (range, Range, Array, _DeviceLoop))]

    def trace_loop(body: Body, stopped: Stopped) -> None:
        def step(i: object) -> None:
            body(tuple(getter(i) for getter in getters))

        if lengths:  # a Python sequence takes only constant indices
            unrolled = range(min(lengths))
            loops.for_(unrolled, lambda i: branch(i < shortest, lambda: step(i)), stopped)
        else:
            Range(shortest).trace_loop(step, stopped)

    return _DeviceLoop(trace_loop)


def map_(function: Function, *iterables: Any, **options: Any) -> object:
    function = callee(function)
    if not any(map(_on_device, iterables)):
        return map(function, *map(_own, iterables), **options)
    rows: Any = zip_(*iterables, **options) if len(iterables) > 1 else iterables[0]

    def trace_loop(body: Body, stopped: Stopped) -> None:
        spread = len(iterables) > 1
        _trace_loop(rows, lambda row: body(function(*row) if spread else function(row)), stopped)

    return _DeviceLoop(trace_loop)


def filter_(function: Function | None, iterable: Any) -> object:
    test = truth if function is None else callee(function)
    if not _on_device(iterable):
        return filter(test, _own(iterable))

    def trace_loop(body: Body, stopped: Stopped) -> None:
        def step(item: object) -> None:
            branch(test(item), lambda: _statement(body(item)))

        _trace_loop(iterable, step, stopped)

    return _DeviceLoop(trace_loop)


def _statement(_: object) -> None:
    """Drops a result."""


def length(item: Any, /) -> object:
    if isinstance(item, Range):
        return item.count()
    if _has_run_time_length(item):
        return item.shape[0]
    if method := special(item, "__len__"):
        return method()
    return size(item) if isinstance(item, dict) else len(legible(item))


def _unfiltered(items: Iterable[object]) -> Iterator[tuple[bool, Callable[[], object]]]:
    for item in items:
        yield True, lambda item=item: item  # type: ignore[misc]


def _visit(iterable: Any, pairs: Pairs, take: Body, stopped: Stopped = None) -> None:
    """Call `take` with each element that passes the filter."""

    def run(items: Iterable[object]) -> None:
        for passes, element in pairs(items):
            branch(passes, lambda: _statement(take(element())))

    if _on_device(iterable):
        _trace_loop(iterable, lambda item: run((item,)), stopped)
    else:
        run(_own(iterable))


def _reduce(iterable: Any, pairs: Pairs, combine: Function, initial: object) -> tuple[Any, Any]:
    """The fold, and whether it has a value."""
    folded, has_value = initial, initial is not NOTHING

    def take(item: object) -> None:
        nonlocal folded, has_value
        folded = branch(has_value, lambda: combine(folded, item), lambda: item)
        has_value = True

    _visit(iterable, pairs, take)
    return folded, has_value


def _require_items(has_value: object, name: str, kind: type[Exception]) -> None:
    said = f"{name}() of an empty sequence"
    if has_value is False:
        raise kind(said)
    assert_(has_value, lambda: None, said)


def reduce_(function: Function, iterable: object, initial: object = NOTHING) -> object:
    folded, has_value = _reduce(iterable, _unfiltered, callee(function), initial)
    _require_items(has_value, "reduce", TypeError)
    return folded


def _sum(iterable: object, pairs: Pairs, start: object = 0) -> object:
    def add(total: object, item: object) -> object:
        return binary("add", total, summand(item))

    return _reduce(iterable, pairs, add, start)[0]


def sum_(iterable: Any, /, start: object = 0) -> object:
    if not _on_device(iterable):
        iterable = list(_own(iterable))
        if not may_vary(iterable):
            return sum(iterable, start)  # type: ignore[call-overload]
    return _sum(iterable, _unfiltered, start)


def _product(iterable: object, pairs: Pairs, *, start: object = 1) -> object:
    return _reduce(iterable, pairs, functools.partial(binary, "mul"), start)[0]


def product(iterable: object, /, *, start: object = 1) -> object:
    return _product(iterable, _unfiltered, start=start)


def _first(iterable: Any, pairs: Pairs, default: object = NOTHING) -> object:
    """`next` of a generator expression, which nothing else can go on with."""
    first: object = NOTHING
    is_found: Any = False

    def take(element: Callable[[], object]) -> None:
        nonlocal first, is_found
        first, is_found = element(), True

    def search(items: Iterable[object]) -> None:
        for_each(
            pairs(items), lambda pair: branch(pair[0], lambda: take(pair[1])), lambda: is_found
        )

    if _on_device(iterable):
        _trace_loop(iterable, lambda item: search((item,)), lambda: is_found)
    else:
        search(_own(iterable))
    if default is NOTHING:
        _require_items(is_found, "next", StopIteration)
        return first
    return branch(is_found, lambda: first, lambda: default)


def _count(iterable: object, pairs: Pairs) -> object:
    return _reduce(iterable, pairs, lambda count, _: count + 1, 0)[0]


def _pick(condition: Any, chosen: Any, other: Any) -> Any:
    if is_number(chosen) and is_number(other):
        return either(condition, chosen, other)
    if all(is_number(x) or isinstance(x, Operators) for x in (chosen, other)):
        return where(condition, chosen, other)
    return branch(condition, lambda: chosen, lambda: other)


def _extreme(
    beats: str, iterable: object, pairs: Pairs, key: Function | None = None, default: Any = NOTHING
) -> object:
    def better(best: Any, new: Any) -> object:
        if key is None:
            return _pick(compare(new, beats, best), new, best)
        return _pick(compare(new[0], beats, best[0]), new, best)

    def keyed(items: Iterable[object]) -> Iterator[tuple[Any, Callable[[], object]]]:
        for passes, element in pairs(items):
            yield passes, lambda: (callee(key)(item := element()), item)

    best, has_value = _reduce(iterable, pairs if key is None else keyed, better, NOTHING)
    if default is NOTHING:
        _require_items(has_value, "min" if beats == "Lt" else "max", ValueError)
        has_value = True
    return branch(has_value, lambda: best if key is None else best[1], lambda: default)


def _of_arguments(beats: str) -> Function:
    def extreme(first: object, /, *others: object, **options: Any) -> object:
        return _extreme(beats, (first, *others) if others else first, _unfiltered, **options)

    return extreme


minimum, maximum = _of_arguments("Lt"), _of_arguments("Gt")


def sorted_(iterable: Any, /, *, key: Function | None = None, reverse: bool = False) -> object:
    """Run-time values are sorted by exchanges of neighbours, which keep equal ones in order."""
    rows = [(x,) if key is None else (callee(key)(x), x) for x in _own(iterable)]
    if not may_vary([row[0] for row in rows]):
        return [row[-1] for row in sorted(rows, key=operator.itemgetter(0), reverse=reverse)]
    for end in range(1, len(rows)):
        for i in range(end, 0, -1):
            a, b = rows[i - 1 : i + 1]
            swaps = compare(a[0], "Lt", b[0]) if reverse else compare(b[0], "Lt", a[0])
            rows[i - 1 : i + 1] = _pick(swaps, (b, a), (a, b))
    return [row[-1] for row in rows]


def _quantify(decides: bool, iterable: Any, pairs: Pairs) -> object:
    """`any` if `decides` is True, and `all` if it is False."""
    verdict: Any = not decides
    if _on_device(iterable):

        def step(item: object) -> None:
            nonlocal verdict
            verdict = _quantify(decides, (item,), pairs)

        _trace_loop(iterable, step, lambda: verdict if decides else not_(verdict))
        return verdict

    if pairs is _unfiltered and type(iterable) in (list, tuple) and all(map(is_number, iterable)):
        for item in map(truth, iterable):  # no code runs, so no Python state need be watched
            item = cast(item, dtypes.bool_) if isinstance(verdict, Number) else item
            verdict = choose(not_(verdict) if decides else verdict, lambda: item, lambda: verdict)
        return verdict

    decided: Any = False

    def test(pair: tuple[object, Callable[[], object]]) -> None:
        nonlocal decided
        passes, element = pair
        decided = and_(truth(passes), lambda: truth(element()) if decides else not_(element()))

    # A generator's next item is computed only if it is needed, as in Python.
    for_each(pairs(_own(iterable)), test, lambda: decided)
    return decided if decides else not_(decided)


def any_(iterable: object, /) -> object:
    return _quantify(True, iterable, _unfiltered)


def all_(iterable: object, /) -> object:
    return _quantify(False, iterable, _unfiltered)


_FOLDS: dict[int, Function] = {
    id(builtins.sum): _sum,
    id(builtins.len): _count,
    id(builtins.next): _first,
    id(builtins.min): functools.partial(_extreme, "Lt"),
    id(builtins.max): functools.partial(_extreme, "Gt"),
    id(builtins.any): functools.partial(_quantify, True),
    id(builtins.all): functools.partial(_quantify, False),
}


def fold(function: Function, iterable: Any, pairs: Pairs, is_list: bool) -> Function:
    """`function` with a comprehension as its first argument."""

    def apply(*args: object, **options: object) -> object:
        is_fold = id(function) in _FOLDS and (not args or function in (sum, next))
        if not is_fold or function is (next if is_list else len):
            items = (element() for passes, element in pairs(_own(iterable)) if passes)
            return callee(function)(list(items) if is_list else items, *args, **options)
        if is_list and function in (any, all):  # a list is made whole, whatever its first item
            decides = function is any
            combine = operator.or_ if decides else operator.and_
            return _reduce(iterable, pairs, lambda a, b: combine(a, truth(b)), not decides)[0]
        return _FOLDS[id(function)](iterable, pairs, *args, **options)

    return apply
