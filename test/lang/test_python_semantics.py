"""Python means Python: each function gives in a kernel what it gives outside, or is refused."""

import itertools
import math
import statistics
import types
from dataclasses import dataclass

import numpy as np
import pytest

import nvdsl as nv

from .helpers import run

PAIRS = list(itertools.product([-7, -2, -1, 0, 1, 2, 7], [-3, -1, 2, 5]))
SETTINGS = types.ModuleType("settings")


def in_kernel(function, pairs, dtype=np.int32, result=np.int64):
    def body(inputs, out):
        out[nv.thread_id.x] = function(*inputs[nv.thread_id.x])

    out = np.zeros(len(pairs), result)
    run(body, np.array(pairs, dtype), out, threads=len(pairs))
    return out.tolist()


def floors(a, b):
    return 1000 * (a // b) + 100 * (a % b) + 10 * (a // 2) + a % 2 + (a < 0) + sum(divmod(-7, b))


def chained_comparisons(a, b):
    return (-2 <= a < b) + 2 * (a != b != 2) + 4 * (a in range(-7, 3, 3)) + 8 * (a not in (b, 0))


def operands_are_the_result(a, b):
    return 100 * (a and b) + 10 * (a or b) + (b // a if a else -1)


def a_loop_that_may_not_run(a, b):
    last, total = -1, 0
    for last in range(b, a):
        total += last
    return 100 * total + last


def a_search_with_else(a, b):
    for i in range(a, 6):
        if i % 2:
            continue
        if i > b:
            break
    else:
        return -100
    return 1


def an_early_return_from_nested_loops(a, b):
    for i in range(3):
        j = 0
        while j < b:
            if i * j == a:
                return 10 * i + j
            j += 1
    return -1


def a_swap_in_a_loop(a, b):
    for _ in range(b):
        a, b = b, a + b
    return a


def any_stops_at_the_first(a, b):
    return any(b // (a - i) > 1 if i else a in (1, 2) for i in range(3)) + 2 * all([a, b > 0])


def a_closure_changes_its_owner(a, b):
    def add(x):
        nonlocal a
        a += x

    if a < b:
        add(b)
    return a


@dataclass
class Point:
    x: int


class Slotted:
    __slots__ = ("x",)


class Derived(Slotted):
    __slots__ = ()


class Ordered:
    def __init__(self, a, b):
        self.low, self.high = a, b
        if a > b:
            self.low, self.high = b, a


class Span(Ordered):
    def __init__(self, a, *, cls):
        super().__init__(a, cls)
        self.length = self.high - self.low if a else -1


def constructors_branch(a, b):
    span = Span(a, cls=b)
    return 100 * span.length + span.low


def attributes_and_items(a, b):
    def function():
        pass

    holders = [Point(0), Derived(), types.SimpleNamespace(), function]
    table = {"x": [0]}
    for holder in holders:
        holder.x = 0
    if a < b:
        table["x"][0] += 1
        for i, holder in enumerate(holders):
            holder.x = 2 << i
    return table["x"][0] + sum(holder.x for holder in holders)


def an_attribute_of_a_module(a, b):
    SETTINGS.x = 0
    if a < b:
        SETTINGS.x = 1
    found = SETTINGS.x
    SETTINGS.x = 0
    return found


def a_finally_runs_after_a_return(a, b):
    box = [0]

    def inner():
        try:
            if a < b:
                return 1
            box[0] += 10
        finally:
            box[0] += 100
        return 2

    return inner() + box[0]


def the_math_module(a, b):
    return round(math.pow(a, 2) + math.log(b + 4, 3) + math.sqrt(abs(a))) + math.isfinite(a / b)


def builtins(a, b):
    return min(a, b, 1) + max([a, b]) + abs(a) ** 2 + round(a / 2) + int(a / b) + math.floor(a / b)


@pytest.mark.parametrize(
    "function",
    [
        floors,
        chained_comparisons,
        operands_are_the_result,
        a_loop_that_may_not_run,
        a_search_with_else,
        an_early_return_from_nested_loops,
        a_swap_in_a_loop,
        any_stops_at_the_first,
        a_closure_changes_its_owner,
        constructors_branch,
        attributes_and_items,
        an_attribute_of_a_module,
        a_finally_runs_after_a_return,
        the_math_module,
        builtins,
    ],
)
def test_as_python(device, function):
    expected = [function(a, b) for a, b in PAIRS]
    assert in_kernel(function, PAIRS) == expected


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        (
            np.int32,
            [(2**31 - 4, 2**31 - 1, 2), (3 - 2**31, -(2**31), -2), (-(2**31), 2**31 - 1, 2**30)],
        ),
        (np.uint32, [(0, 3, 1), (5, 2, 1), (2**32 - 6, 2**32 - 1, 4)]),
        (np.int8, [(127, -128, -128), (-128, 127, 100)]),
        (np.int64, [(2**40, 2**40 + 5, 2)]),
    ],
)
@pytest.mark.parametrize("order", [lambda x: x, reversed])
def test_ranges_at_the_ends_of_their_type(device, dtype, bounds, order):
    def digest(start, stop, step):
        found = 1
        for i in order(range(start, stop, step)):
            found = found * 10 + i % 7
        return found

    assert in_kernel(digest, bounds, dtype) == [digest(*each) for each in bounds]


def test_a_range_longer_than_its_type_can_count(device):
    def first(start, stop):
        for i in range(start, stop):
            return i
        return 0

    assert in_kernel(first, [(-(2**31), 2**31 - 1)]) == [-(2**31)]


def an_alias_that_the_branch_never_names(a, b):
    first = second = [0]
    if a < b:
        first = [1]
    first[0] = 5
    return second[0]


def a_row_chosen_at_run_time(a, b):
    rows = [[0], [1]]
    row = rows[0] if a < b else rows[1]
    row[0] = 5
    return rows[0][0]


def an_object_chosen_at_run_time(a, b):
    p, q = Point(0), Point(1)
    (p if a < b else q).x = 5
    return p.x


def a_name_set_on_one_path(a, b):
    if a < b:
        c = 1
    return c


def a_counter_after_its_loop(a, b):
    for i in range(a):  # noqa: B007
        pass
    return i


def an_append(a, b):
    found = []
    for i in range(a):
        found.append(i)
    return len(found)


def an_iterator_shared_with_a_branch(a, b):
    items = iter([1, 2])
    if a < b:
        for _ in items:
            break
    return next(items)


def a_caught_exception(a, b):
    try:
        if a < b:
            raise ValueError
    except ValueError:
        return 1
    return 0


def a_long_python_loop(a, b):
    for _ in range(4096):
        a += b
    return a


def a_long_python_while(a, b):
    i = 0
    while i < 4096:
        a, i = a + b, i + 1
    return a


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (an_alias_that_the_branch_never_names, "also known as `second`"),
        (a_row_chosen_at_run_time, r"also known as `rows\[0\]`"),
        (an_object_chosen_at_run_time, "also known as `p`"),
        (a_name_set_on_one_path, "`c` has no value here: it is set on only one path"),
        (a_counter_after_its_loop, "`i` has no value here.*may not run"),
        (an_append, "`found` is resized"),
        (an_iterator_shared_with_a_branch, "iterator cannot advance"),
        (a_caught_exception, "caught outside"),
        (a_long_python_loop, "unrolled 4,096 times.*nv.range"),
        (a_long_python_while, "unrolled 257 times.*nv.range"),
        (lambda a, b: [1, 2][a], "Python index"),
        (lambda a, b: {1: 2}.get(a), "key of a dict"),
        (lambda a, b: statistics.median([a, b]), "cannot decide"),
        (lambda a, b: [x for x in (a, b) if x > 0][0], "cannot decide"),
        (lambda a, b: 1 if a else "one", "cannot be chosen"),
        (lambda a, b: a // 0, "by zero"),
        (lambda a, b: round(a / b, 2), "number of digits"),
    ],
)
def test_refused_with_the_users_line(function, words):
    with pytest.raises(nv.TraceError, match=words) as caught:
        in_kernel(function, PAIRS)
    assert caught.value.line.file == __file__
