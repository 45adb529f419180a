"""A run-time branch or loop neither loses an effect nor invents one."""

import argparse
import array
import collections
import contextlib
import contextvars
import functools
import hashlib
import io
import itertools
import logging
import pathlib
import random
import threading
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest

import nvdsl as nv

from .helpers import run

PAIRS = list(itertools.product([-2, 0, 1, 3], [-1, 1, 2]))
SETTINGS = types.ModuleType("settings")
SQUARES = {}
CALLS = [0]


def in_kernel(function):
    def body(inputs, out):
        out[nv.thread_id.x] = function(*inputs[nv.thread_id.x])

    out = np.zeros(len(PAIRS), np.int32)
    run(body, np.array(PAIRS, np.int32), out, threads=len(PAIRS))
    return out.tolist()


def assert_as_python(function):
    expected = [function(a, b) for a, b in PAIRS]
    assert in_kernel(function) == expected


def assert_refused(function, words):
    with pytest.raises(nv.TraceError, match=words) as caught:
        in_kernel(function)
    assert caught.value.line.file == __file__


def cases(*functions):
    return pytest.mark.parametrize("function", functions)


class Tally:
    count = 10


class Slotted:
    __slots__ = ("x",)


class Lazy:
    def __init__(self, x):
        self.x = x

    @functools.cached_property
    def doubled(self):
        return 2 * self.x


@dataclass(frozen=True)
class Mode:
    scale: int


def a_class_default(a, b):
    first, second = Tally(), Tally()
    for _ in range(a):
        first.count += 2
    if a < b:
        second.count = b
    return 100 * first.count + second.count + Tally.count


def an_inherited_class_attribute(a, b):
    class Child(Tally):
        pass

    if a < b:
        Child.count += 1
    return Child().count + 100 * Tally.count


def a_deleted_attribute_uncovers_the_default(a, b):
    tally = Tally()
    tally.count = 1
    if a < b:
        del tally.count
    return tally.count


def dicts_with_defaults(a, b):
    counts, sums = collections.Counter(), collections.defaultdict(lambda: 7)
    for i in range(a):
        counts["all"] += 1
        if i < b:
            sums[0] += i + 1
    return 100 * counts["all"] + sums[0]


def a_new_key(a, b):
    table = {}
    if a < b:
        table["k"] = a
    return 1000 * table.get("k", -5) + 100 * ("k" in table) + 10 * len(table) + bool(table)


def a_key_that_a_loop_counts_in(a, b):
    table = {}
    for i in range(a):
        table["sum"] = table.get("sum", b) + i
        table.setdefault("first", i + 5)
    return 100 * table.get("sum", -3) + table.pop("first", -4) + 1000 * len(table)


def a_deleted_key(a, b):
    table = {"k": 1, "j": 2}
    if a < b:
        del table["k"]
    for _ in range(b):
        table.pop("j", None)
    return 10 * table.get("k", 5) + table.get("j", 6)


def a_key_set_before_a_break(a, b):
    table = {}
    for i in range(3):
        if i == a:
            break
        table[i] = b
    return sum(table.get(i, 9) * 10**i for i in range(3))


def a_key_deleted_on_both_paths(a, b):
    table = {"k": 1, "j": 2}
    if a < b:
        del table["k"]
    else:
        table.pop("k")
    return sum(table.values())


def a_memo(a, b):
    memo = {}

    def square(n):
        if n not in memo:
            memo[n] = n * n
        return memo[n]

    return (square(3) if a < b else 1) + square(3)


def new_attributes(a, b):
    holders = [Tally(), Slotted(), argparse.Namespace(), types.SimpleNamespace(), lambda: 0]
    holders += [type("Class", (), {}), types.ModuleType("module")]
    if a < b:
        for holder in holders:
            holder.x = a
    return sum(getattr(h, "x", 5) + 100 * hasattr(h, "x") for h in holders) + ("x" in holders[2])


def scratch_attributes(a, b):
    tally = Tally()
    for i in range(a):
        tally.pair, tally.token = [i, b], Lazy(0)
        tally.count += tally.pair[0] * tally.pair[1]
    return tally.count


def a_cached_property(a, b):
    lazy = Lazy(a)
    return (lazy.doubled if a < b else 1) + lazy.doubled


def the_order_of_keys(a, b):
    table = collections.OrderedDict(x=1, y=2, z=3)
    if a < b:
        table["x"] = table.pop("x") + 3
    else:
        table.move_to_end("x")
    first, _, last = table.values()
    return 10 * first + last


@cases(
    a_class_default,
    an_inherited_class_attribute,
    a_deleted_attribute_uncovers_the_default,
    dicts_with_defaults,
    a_new_key,
    a_key_that_a_loop_counts_in,
    a_deleted_key,
    a_key_set_before_a_break,
    a_key_deleted_on_both_paths,
    a_memo,
    new_attributes,
    scratch_attributes,
    a_cached_property,
    the_order_of_keys,
)
def test_keys_and_attributes_that_only_some_paths_have(device, function):
    assert_as_python(function)


def caught(table):
    try:
        table["k"]
    except KeyError:
        return 0
    return 1


def matched(table):
    match table:
        case {"k": _}:
            return 1
    return 0


def keys_of(table):
    yield from table


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.Counter])
@pytest.mark.parametrize(
    "look",
    [
        lambda table: len(list(table)),
        lambda table: len([key for key in table]),  # noqa: C416
        lambda table: sum(1 for _ in table),
        lambda table: len([*table]),
        lambda table: len({**table}),
        lambda table: len(table.keys()),
        lambda table: len(list(keys_of(table))),
        lambda table: table == {},
        lambda table: len(table | {}),
        lambda table: [table] == [{}],
        matched,
    ],
)
def test_the_whole_of_such_a_dict_is_refused(kind, look):
    def function(a, b):
        table = kind()
        if a < b:
            table["k"] = 1
        return look(table)

    assert_refused(function, "only some paths")


def a_key_read_without_a_test(a, b):
    table = {}
    if a < b:
        table["k"] = None
    return caught(table)


def a_key_in_a_library_mapping(a, b):
    table = collections.UserDict()
    if a < b:
        table["k"] = 1
    return "k" in table


def a_key_behind_a_library_mapping(a, b):
    table = {}
    chain = collections.ChainMap(table)
    if a < b:
        table["k"] = 1
    return "k" in chain


def a_default_that_changes_later(a, b):
    class Own:
        count = 0

    own = Own()
    if a < b:
        own.count = 1
    Own.count = 2
    return own.count


def a_cached_property_whose_input_changes(a, b):
    lazy = Lazy(1)
    if a < b:
        a = lazy.doubled
    lazy.x = 2
    return lazy.doubled


def a_new_global(a, b):
    global LATE
    if a < b:
        LATE = 1
    return LATE + 1


def a_new_attribute_of_a_module(a, b):
    if a < b:
        setattr(SETTINGS, "".join("late"), 1)
    return SETTINGS.late


@cases(
    a_key_read_without_a_test,
    a_key_in_a_library_mapping,
    a_key_behind_a_library_mapping,
    a_default_that_changes_later,
    a_cached_property_whose_input_changes,
    a_new_global,
    a_new_attribute_of_a_module,
)
def test_what_may_be_unset_is_refused(function):
    assert_refused(function, "only some paths")
    assert "LATE" not in globals() and not hasattr(SETTINGS, "late")


def test_an_order_of_keys_that_depends_on_the_path_is_refused():
    def function(a, b):
        table = collections.OrderedDict(x=1, y=2)
        if a < b:
            table.move_to_end("x")
        return next(iter(table.values()))

    assert_refused(function, "order of this dict's keys")


def test_no_stand_in_outlives_the_trace():
    def function(a, b):
        if a < b:
            SQUARES[3] = 9
        return 0

    in_kernel(function)
    assert not SQUARES


@pytest.mark.parametrize("make", [argparse.Namespace, threading.local, Exception, io.StringIO])
def test_attributes_of_library_objects_are_carried(device, make):
    def function(a, b):
        holder = make()
        holder.x = 1
        if a < b:
            holder.x = 2
        for _ in range(a):
            holder.x *= 3
        return holder.x

    assert_as_python(function)


def library_containers(a, b):
    window = collections.deque([1, 2, 3], maxlen=3)
    chain = collections.ChainMap({"k": 1})
    for i in range(a):
        window.append(i + b)
    if a < b:
        window.rotate()
        chain["k"] = 7
    return window[0] + 10 * window[2] + 100 * chain["k"]


class Counting:
    def __call__(self):
        CALLS[0] += 1


def state_that_is_reached_indirectly(a, b):
    CALLS[0] = 0
    boxes = [[0] for _ in range(4)]

    def by_default(*, box=boxes[0]):
        box[0] += 1

    class Owner:
        @staticmethod
        def bump(box=boxes[1]):
            box[0] += 10

    store = boxes[2].__setitem__
    view = types.MappingProxyType({"box": boxes[3]})
    counting, tally = Counting(), Tally()
    proxy = weakref.proxy(tally)
    if a < b:
        by_default()
        Owner.bump()
        store(0, 100)
        view["box"][0] = 1000
        counting()
        proxy.count = 100_000
    found, CALLS[0] = 10_000 * CALLS[0] + sum(box[0] for box in boxes), 0
    return found + tally.count


def library_objects_that_are_only_read(a, b):
    path, log = pathlib.PurePath("a/bc"), logging.getLogger("nvdsl.test")
    table, members, large = np.arange(4), {1, 2}, np.ones(1 << 16)
    draw, make = random.Random(1), functools.partial(Lazy, x=1)
    if a < b:
        next(itertools.starmap(make.__call__, [()]))
        log.debug("tracing")
        a = len(str(path)) + len(path.name) + int(table[2] + large[5]) + (2 in members)
        a += random.Random(0).randrange(9) + len(draw.getstate()) + sum(iter([1, 2]))
    large[0] = 2
    return a


@cases(library_containers, state_that_is_reached_indirectly, library_objects_that_are_only_read)
def test_library_objects(device, function):
    assert_as_python(function)


def assert_change_is_refused(make, change, words):
    def in_a_branch(a, b):
        item = make()
        if a < b:
            change(item)
        return 0

    def in_a_loop(a, b):
        item = make()
        for _ in range(a):
            change(item)
        return 0

    assert_refused(in_a_branch, words)
    assert_refused(in_a_loop, words)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (set, lambda x: x.add(1)),
        (collections.deque, lambda x: x.append(1)),
        (lambda: [].append, lambda x: x(1)),
        (lambda: bytearray(1), lambda x: x.__setitem__(0, 1)),
        (lambda: memoryview(bytearray(1)), lambda x: x.__setitem__(0, 1)),
        (lambda: array.array("i", [0]), lambda x: x.__setitem__(0, 1)),
        (lambda: np.zeros(2), lambda x: x.fill(1)),
        (lambda: np.zeros(1 << 16), lambda x: x.__setitem__(-1, 1)),
        (random.Random, lambda x: x.random()),
        (lambda: None, lambda _: random.random()),
        (lambda: None, lambda _: np.random.rand()),
        (np.random.default_rng, lambda x: x.integers(9)),
        (hashlib.sha256, lambda x: x.update(b"a")),
        (lambda: np.frombuffer(bytearray(1 << 17)), lambda x: x.fill(1)),
        (Tally, lambda x: setattr(x, "__dict__", {})),
        (lambda: lambda x=0: x, lambda x: setattr(x, "__defaults__", (1,))),
        (lambda: functools.cache(Counting.__call__), lambda x: x(None)),
        (io.StringIO, lambda x: x.write("a")),
        (lambda: io.BytesIO(b"ab"), lambda x: x.read(1)),
        (lambda: contextvars.ContextVar("v"), lambda x: x.set(1)),
    ],
)
def test_a_change_that_cannot_be_carried_is_refused(make, change):
    assert_change_is_refused(make, change, "inside a run-time branch or loop")


def test_torch_objects():
    torch = pytest.importorskip("torch")

    def function(a, b):
        module = torch.nn.Dropout(0)
        if a < b:
            module.p = 1
        return module.p

    assert_as_python(function)
    for change in (lambda x: x.add_(1), lambda x: x.data.add_(1), lambda _: torch.rand(1)):
        assert_change_is_refused(lambda: torch.zeros(2), change, "is changed inside")


def started_cycle():
    items = itertools.cycle([1, 2, 3])
    list(itertools.islice(items, 4))
    return items


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(range(99)),
        lambda: enumerate([1, 2, 3]),
        lambda: map(abs, [1, 2, 3]),
        lambda: (x for x in range(99)),
        lambda: itertools.product([1, 2], [3, 4]),
        lambda: np.arange(9).flat,
        itertools.count,
        started_cycle,
    ],
)
@pytest.mark.parametrize(
    "advance", [next, lambda x: x.__next__(), lambda x: list(zip([0], x, strict=False))]
)
def test_an_iterator_cannot_advance(make, advance):
    assert_change_is_refused(make, advance, "iterator cannot advance")


def counted(box, count):
    for i in range(count):
        box[0] += 1
        yield i


class Countdown:
    def __init__(self, n):
        self.n = n

    def __iter__(self):
        return self

    def __next__(self):
        if self.n == 0:
            raise StopIteration
        self.n -= 1
        return self.n


def a_generator_stops_with_its_loop(a, b):
    box = [0]
    for i, _ in enumerate(counted(box, 4)):
        if i == a:
            break
    return box[0]


def a_generator_that_keeps_a_sum(a, b):
    def sums():
        total, stack = 0, [1, 2, 3]
        while stack:
            total += stack.pop() * b
            yield total

    for total in sums():
        if total > a:
            return total
    return -99


def a_long_generator(a, b):
    for x in (i * b for i in range(150)):
        if x > 40 * a:
            return x
    return -1


def an_iterator_of_the_users(a, b):
    countdown = Countdown(4)
    for n in countdown:
        if n == a:
            break
    return countdown.n


def a_map_with_effects(a, b):
    box = [0]

    def noted(x):
        box[0] += x
        return x

    for x in map(noted, (1, 2, 3)):
        if x > a:
            break
    return box[0]


def any_and_in_stop_early(a, b):
    box = [0]
    found = any(i == a for i in counted(box, 4))
    return found + 10 * (b in counted(box, 3)) + 100 * box[0]


@cases(
    a_generator_stops_with_its_loop,
    a_generator_that_keeps_a_sum,
    a_long_generator,
    an_iterator_of_the_users,
    a_map_with_effects,
    any_and_in_stop_early,
)
def test_an_iterator_runs_only_as_far_as_its_loop(device, function):
    assert_as_python(function)


@pytest.mark.parametrize("make", [iter, lambda items: (x for x in items)])
@pytest.mark.parametrize("rest", [lambda x: next(x, 0), sum, lambda x: len([*x])])
def test_an_iterator_that_a_break_left_is_refused(make, rest):
    def function(a, b):
        items = make([1, 2, 3])
        for _, x in enumerate(items):
            if x == a:
                break
        return rest(items)

    assert_refused(function, "where this iterator stands")


def replaced(items, condition):
    if condition:
        items = [items[0] + 1]
    return items


def two_names_for_a_new_list(a, b):
    if a < b:
        first = second = [1]
    else:
        first = second = [2]
    first[0] += 10
    return second[0]


def a_list_that_a_function_hands_back(a, b):
    items = [a]
    items = replaced(items, a < b)
    items[0] += 10
    return items[0]


def a_copy_that_is_only_read(a, b):
    items = [a]
    return 10 * replaced(items, a < b)[0] + items[0]


@dataclass(slots=True)
class Cell:
    x: int


def a_chosen_dataclass_with_slots(a, b):
    cell = Cell(a) if a < b else Cell(7)
    cell.x += 1
    return cell.x


def a_list_in_a_cache(a, b):
    box = functools.cache(lambda name: [0])
    box("n")[0] = 1
    if a < b:
        box("n")[0] = 4
    return box("n")[0]


@cases(
    a_chosen_dataclass_with_slots,
    a_list_in_a_cache,
    two_names_for_a_new_list,
    a_list_that_a_function_hands_back,
    a_copy_that_is_only_read,
)
def test_aliases(device, function):
    assert_as_python(function)


def an_alias_in_the_caller(a, b):
    items = [0]
    replaced(items, a < b)[0] = 5
    return items[0]


def an_alias_in_a_tuple(a, b):
    items = [0]
    held = (items,)
    if a < b:
        items = [1]
    held[0][0] = 5
    return items[0]


def an_alias_on_one_path(a, b):
    first, second = [0], [1]
    if a < b:
        first = second = [2]
    first[0] = 5
    return second[0]


def an_alias_that_a_loop_makes(a, b):
    first, second = [0], [1]
    for i in range(a):
        first[0] += 1
        first = second = [second[0] + i]
    return second[0]


def one_row_twice(a, b):
    rows = [[0]] * 2 if a < b else [[1], [2]]
    rows[0][0] = 5
    return rows[1][0]


def a_list_in_a_frozen_object(a, b):
    items = [0]
    mode = Mode(items) if a < b else Mode([1])
    mode.scale[0] = 5
    return items[0]


@cases(
    an_alias_in_the_caller,
    an_alias_in_a_tuple,
    an_alias_on_one_path,
    an_alias_that_a_loop_makes,
    one_row_twice,
    a_list_in_a_frozen_object,
)
def test_a_change_that_an_alias_would_miss_is_refused(function):
    assert_refused(function, "also known as")


def test_what_a_role_sets_behind_a_context_manager():
    @contextlib.contextmanager
    def second_warpgroup():
        with nv.Warpgroup(128):
            yield

    def body(out, *, reads_after):
        value = 0
        with second_warpgroup():
            value = 5
            out[nv.thread_id.x] = value
        if reads_after:
            out[nv.thread_id.x] = value

    out = np.zeros(256, np.int32)
    run(functools.partial(body, reads_after=False), out, threads=256)
    assert out.tolist() == [0] * 128 + [5] * 128
    with pytest.raises(nv.TraceError, match="`value` has no value here: it is set inside a role"):
        run(functools.partial(body, reads_after=True), out, threads=256)


def test_a_variable_without_a_value_is_not_a_name_error_to_catch():
    def function(a, b):
        if a < b:
            found = 1
        try:
            return found
        except NameError:
            return 0

    assert_refused(function, "only one path")


def test_equal_objects_are_still_two():
    def function(a, b):
        first = chosen = Mode(1)
        if a < b:
            chosen = Mode(1)
        return chosen is first

    assert_refused(function, "`is` cannot tell")


def test_an_attribute_of_an_array_cannot_be_set():
    def function(a, b):
        cells = nv.local(1, nv.i32)
        if a < b:
            cells.used = True
        return 0

    assert_refused(function, "attribute of an nvdsl Array cannot be set")


def test_a_generator_that_would_be_closed_is_refused():
    def function(a, b):
        box = [0]

        def items():
            try:
                yield from (1, 2)
            finally:
                box[0] += 1

        for x in items():
            if x == a:
                break
        return box[0]

    assert_refused(function, "inside `try` or `with`")


def test_the_identity_of_a_chosen_object_is_refused():
    fast, slow = Mode(1), Mode(2)
    assert_refused(lambda a, b: (fast if a < b else slow) is fast, "`is` cannot tell")
