"""Classes, containers, iteration tools, `try` and `match` on run-time values, against Python."""

import abc
import contextlib
import copy
import functools
import itertools
import numbers
import operator
from dataclasses import InitVar, dataclass
from typing import NamedTuple

import numpy as np
import pytest

import nvdsl as nv

from .helpers import run
from .test_python_semantics import PAIRS, in_kernel

AS_PYTHON = []


def as_python(function):
    AS_PYTHON.append(function)
    return function


def relu(x):
    return x if x > 0 else 0


def larger(a, b):
    return a if a > b else b


class Base(abc.ABC):
    def __init__(self, value):
        self.__value = relu(value)

    def __clamp(self, x):
        return min(map(lambda y: y if y < self.__value else self.__value, [x]))  # noqa: C417

    def __call__(self, x):
        return self.__clamp(x) if x else -1

    @property
    def value(self):
        return self.__value if self.__value < 5 else 5

    @value.setter
    def value(self, new):
        self.__value = relu(new)

    @abc.abstractmethod
    def __len__(self): ...


class Child(Base):
    @property
    def value(self):
        return super().value + 1 if super().value else 0

    @functools.cached_property
    def sign(self):
        return 1 if self.value else -1

    def __len__(self):
        return 2 if self.value > 2 else 0

    def __getattr__(self, name):
        return 7 if self.value else 8


class Plain(Base):
    def __len__(self):
        return 1


@as_python
def private_names_and_an_inherited_call(a, b):
    return Child(a)(b)


@as_python
def properties(a, b):
    child, plain = Child(a), Plain(a)
    plain.value += b
    return 1000 * child.sign + 100 * child.value + 10 * plain.value + child.missing


@as_python
def the_truth_and_length_of_an_object(a, b):
    return (10 if Child(a) else 20) + len(Child(b)) + 100 * (not Child(b))


class Saturating:
    def __init__(self, value):
        self.value = value

    def __add__(self, other):
        total = self.value + getattr(other, "value", other)
        return Saturating(total if total < 4 else 4)

    __radd__ = __add__

    def __neg__(self):
        return Saturating(-self.value if self.value > -3 else 3)

    def __abs__(self):
        return self.value if self.value > 0 else -self.value

    def __eq__(self, other):
        return self.value > 0 and self.value == other.value

    def __lt__(self, other):
        return self.value < other.value or self.value == 7

    def __contains__(self, x):
        return 0 <= x < self.value

    def __getitem__(self, x):
        return self.value if x > 0 else x

    def __setitem__(self, x, new):
        if x > 0:
            self.value = new

    def __enter__(self):
        return 1 if self.value > 0 else 2

    def __exit__(self, *exception):
        if self.value < 0:
            self.value = 0


@as_python
def arithmetic_methods(a, b):
    x = Saturating(a)
    x += b
    total = sum([Saturating(a), Saturating(b)])
    return 1000 * x.value + 100 * (a + Saturating(b)).value + 10 * abs(-x) + total.value


@as_python
def comparison_methods(a, b):
    x, y = Saturating(a), Saturating(b)
    return (x == y) + 2 * (x != y) + 4 * (x > y) + 8 * (b in x) + 16 * (x in [y])


@as_python
def items_and_with(a, b):
    x = Saturating(a)
    x[b] += 3
    with x as entered:
        seen = x[b]
    return 100 * entered + 10 * seen + x.value


@dataclass(order=True, frozen=True)
class Pair:
    low: int
    high: int
    shift: InitVar[int] = 0

    def __post_init__(self, shift):
        if self.low > self.high:
            object.__setattr__(self, "low", self.high + shift)


class Position(NamedTuple):
    row: int
    column: int


@as_python
def dataclasses_compare(a, b):
    x, y = Pair(a, b, -1), Pair(b, 2)
    return 10 * x.low + (x == y) + 2 * (x < y) + 4 * (x != Pair(2, 2))


@as_python
def containers_compare(a, b):
    tests = [
        (a, b) == (2, 2),
        [a, [b]] != [1, [2]],
        (a, b) < (1, 2),
        (a, b) >= (b, a, 0),
        (a,) == [a],
        Position(a, b) <= (0, -1),
        (a, b) in [(1, 2), (7, -3)],
        {"x": a} == {"x": b},
        a in {1: 2, 7: 0}.values(),
        a in (x for x in (b, 1)),
        a in np.array([1, 7]),
    ]
    return sum(test * 2**i for i, test in enumerate(tests))


@as_python
def identity_of_bools(a, b):
    less = a < b
    return (less is True) + 2 * (less is False) + 4 * (less is not (b > 0)) + 8 * (a is True)


@as_python
def classes_of_numbers(a, b):
    tests = [
        isinstance(a, numbers.Integral),
        isinstance(a / b, numbers.Integral),
        isinstance(a, (int, np.integer)),
        isinstance(a, (tuple, float)),
    ]
    return sum(test * 2**i for i, test in enumerate(tests))


@as_python
def enumerate_and_zip(a, b):
    total = 0
    for k, i in enumerate(reversed(range(b, a)), 1):
        if i == 1:
            continue
        total += k * i
    for k, (i, j) in enumerate(zip(range(a), reversed(range(b, 9, 2)), strict=False)):
        total += 100 * k * i * j
        if j < 4:
            break
    for i, weight in zip(range(b), (3, 5, 7), strict=False):
        total += 10_000 * weight * (i + 1)
    return total


@as_python
def folds_over_a_range(a, b):
    squares = sum(i * j for i in range(a) for j in (1, b) if i != j)
    found = any(i == b for i in range(a)) + 2 * all(i != 2 for i in range(b, a) if i > 0)
    plain = sum(range(a), b) + len(range(b, a)) + sum(map(relu, filter(None, range(b, a))))
    return 1000 * squares + 100 * plain + 10 * max((i % 3 for i in range(a)), default=-1) + found


@as_python
def filters(a, b):
    xs = (a, b, 0)
    count = len([x for x in xs if x > 0])
    every = all([7 // x > 0 for x in xs if x])  # noqa: C419
    return 1000 * sum(7 // x for x in xs if x) + 100 * min(x for x in xs if x >= 0) + count + every


@as_python
def extremes_and_sorting(a, b):
    best, at = max((a, 0), (b, 1), (1, 2))
    x, y, z = sorted([a, b, 1], key=abs, reverse=True)
    return 10_000 * min(a, b, key=abs) + 1000 * (best + at) + 100 * x + 10 * y + z


@as_python
def functions_of_functions(a, b):
    *_, last = itertools.accumulate([a, b], larger)
    reduced = functools.reduce(larger, map(relu, [a, b])) + functools.reduce(max, range(a), b)
    return 100 * reduced + 10 * functools.partial(larger, b=b)(a) + last + operator.not_(a)


@as_python
def methods_of_lists(a, b):
    items = [a, b, 2]
    items.sort(reverse=True)
    return 100 * items[0] + 10 * items.count(2) + items.index(a)


@functools.singledispatch
def halved(x):
    return x / 2


@halved.register
def _(x: numbers.Integral):
    return x // 2 if x > 0 else 0


@as_python
def single_dispatch_and_a_class_body(a, b):
    class Local:
        is_less = (a < b) is True

    return 100 * halved(a) + int(8 * halved(b / 2)) + Local.is_less


@as_python
def walrus(a, b):
    c = 5
    if a > 0 and (d := a + b) > 2:
        c = d
    e = (c := c + 1) if a < b else 0
    return 100 * c + 10 * e + (a > 1 or (c := 0)) + c


@as_python
def a_generator_branches_between_yields(a, b):
    @contextlib.contextmanager
    def clamped(x):
        if x < 0:
            x = 0
        yield x

    def items():
        for x in (a, b):
            yield int(x / 2) if x > 0 else (x < -1) is True

    with clamped(a) as x:
        return 10 * x + sum(items())


@as_python
def match_numbers(a, b):
    x = 9
    match a, b:
        case (0, _):
            return 1
        case (1 | 2, x) if x > 0:
            x += 10
        case (7, x) | (x, 5):
            x += 20
        case [_, *rest] if rest[0] == -1:
            x += 30
    match a < b:
        case True:
            return x
        case _:
            return -x


@as_python
def match_objects(a, b):
    match {"at": Position(a, b), "size": 2}:
        case {"missing": _} | str():
            return 0
        case {"at": Position(1, column=column), **rest}:
            return column + rest["size"]
        case {"at": Position(numbers.Integral() as row, 2)}:
            return 10 * row
        case _:
            return -5


@as_python
def a_finally_with_jumps_of_its_own(a, b):
    box = [0]

    def inner():
        try:
            if a < 0:
                return 1
            return 2
        finally:
            for k in range(3):
                if k == b:
                    return 3  # noqa: B012
                box[0] += 10

    return inner() + box[0]


@as_python
def a_finally_overrides_a_jump(a, b):
    total = 0
    for i in range(b + 3):
        try:
            if i == a:
                break
            if i == 1:
                continue
            if i == 4:
                return -total
        except KeyError:
            total += 1000
        else:
            total += 100
        finally:
            if i == b:
                continue  # noqa: B012
            total += 1
        total += 10
    return total


@as_python
def exceptions_and_jumps_cancel_each_other(a, b):
    def swallows():
        try:
            raise KeyError
        finally:
            return a  # noqa: B012

    with contextlib.suppress(KeyError):
        try:
            return 1
        finally:
            raise KeyError
    if a < b:
        with contextlib.suppress(KeyError):
            raise KeyError
        return 2
    return swallows()


@as_python
def a_raise_that_is_not_reached(a, b):
    def fail():
        raise ValueError(f"{a} is too large")

    if a < 0:
        c = 1
    elif a < 100:
        c = 2 if b else fail()
    elif b:
        fail()
    else:
        raise NotImplementedError
    for i in range(10):
        if i == relu(a):
            return 10 * c + i
    raise KeyError


@pytest.mark.parametrize("function", AS_PYTHON)
def test_as_python(device, function):
    assert in_kernel(function, PAIRS) == [function(a, b) for a, b in PAIRS]


def test_is_constant():
    seen = []
    run(
        lambda x: seen.extend(map(nv.is_constant, [1, (1, [2.0]), x[0], (1, x), x.load()])),
        np.ones(2),
    )
    assert seen == [True, True, False, False, False]


def test_elements_and_ids_are_numpys_numbers():
    seen = []

    def body(x):
        for number in (x[0], 2 * x[1] + 1, nv.lane_id() // 4):
            seen.append((isinstance(number, int), isinstance(number, np.int32)))

    run(body, np.ones(2, np.int32))
    assert seen == [(False, True)] * 3


def test_a_deep_copy_holds_the_same_numbers():
    def body(x):
        rows = [[x[0]]]
        copied = copy.deepcopy(rows)
        copied[0][0] += 1
        x[1], x[2] = rows[0][0], copied[0][0]

    run(body, x := np.int32([5, 0, 0]))
    assert x.tolist() == [5, 5, 6]


def match_a_class(a, b):
    match int(a):
        case int():
            return 1
    return 0


def a_chosen_array(a, b):
    first, second = nv.local(1, nv.i32), nv.local(1, nv.i32)
    return (first if a else second) is first


def a_caught_refusal(a, b):
    try:
        return [1, 2][a]
    except Exception:
        return 0


def a_value_returned_on_some_paths(a, b):
    with contextlib.nullcontext():
        if a:
            return 1


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda a, b: isinstance(int(a) + 1, int), "nv.is_constant"),
        (lambda a, b: type(a) is int, "no Python type"),
        (match_a_class, "Python's int or for NumPy's"),
        (lambda a, b: a is b, "no identity"),
        (lambda a, b: (a if b else False) is False, "no identity"),
        (lambda a, b: f"{a}" == "1", "not compared"),
        (a_chosen_array, "no identity"),
        (a_caught_refusal, "Python index"),
        (a_value_returned_on_some_paths, "result has no value"),
        (lambda a, b: list(enumerate(range(a))), "run-time range"),
        (lambda a, b: sum(i for i, _ in zip(range(a), iter([1]), strict=False)), "zipped with"),
    ],
)
def test_refused_with_the_users_line(function, words):
    with pytest.raises(nv.TraceError, match=words) as caught:
        in_kernel(function, PAIRS)
    assert caught.value.line.file == __file__
