"""Integer expressions that are not yet known, so that one formula serves now, in Python and in C.

The functions here take plain integers too, and give a plain result whenever the operands' ranges
decide it. Truth values combine with `&` and `|`. `==` compares formulas, and `equal` their values.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

LOWEST, HIGHEST = -(2**63), 2**63 - 1
MARK = "\0"  # encloses each term in a formatted message

Int: TypeAlias = "Term | int"
# For each op, a format or a function, which is given the spelled operands.
Spellings = Mapping[str, str | Callable[..., str]]

PYTHON: Spellings = {
    "variable": "{0}",
    "integer": "({0})",
    "abs": "abs({0})",
    "select": "({1} if {0} else {2})",
    **{op: f"({{0}} {op} {{1}})" for op in "+ - * // % < <= == != and or".split()},
}


@dataclass(frozen=True, repr=False)
class Term:
    """`op` of `operands`, whose value lies from `low` to `high`."""

    op: str
    operands: tuple[object, ...]
    low: int = LOWEST
    high: int = HIGHEST

    def __add__(self, other: Int) -> Int:
        return self if other == 0 else _arithmetic("+", operator.add, self, other)

    def __sub__(self, other: Int) -> Int:
        return self if other == 0 else _arithmetic("-", operator.sub, self, other)

    def __rsub__(self, other: int) -> Int:
        return _arithmetic("-", operator.sub, other, self)

    def __neg__(self) -> Int:
        return 0 - self

    def __abs__(self) -> Int:
        return self if self.low >= 0 else Term("abs", (self,), 0, max(-self.low, self.high))

    def __mul__(self, other: Int) -> Int:
        return self if other == 1 else _arithmetic("*", operator.mul, self, other)

    def __floordiv__(self, other: Int) -> Int:
        return self if other == 1 else _quotient(self, other)

    def __rfloordiv__(self, other: int) -> Int:
        return _quotient(other, self)

    def __mod__(self, other: int) -> Int:
        return _made("%", (self, other), 0, other - 1)

    def __le__(self, other: Int) -> Int:
        return _at_most(self, other)

    def __ge__(self, other: Int) -> Int:
        return _at_most(other, self)

    def __lt__(self, other: Int) -> Int:
        return _below(self, other)

    def __gt__(self, other: Int) -> Int:
        return _below(other, self)

    def __and__(self, other: Int) -> Int:
        return Term("and", (self, other), 0, 1) if isinstance(other, Term) else other and self

    def __or__(self, other: Int) -> Int:
        return Term("or", (self, other), 0, 1) if isinstance(other, Term) else other or self

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value until it runs")

    def __format__(self, form: str) -> str:
        return f"{MARK}{spell(self, PYTHON)}{form and ':'}{form}{MARK}"

    def __repr__(self) -> str:
        return format(self)


def bounds(number: Int) -> tuple[int, int]:
    return (number.low, number.high) if isinstance(number, Term) else (number, number)


def narrowed(number: Int, low: int, high: int) -> Int:
    """`number`, once a check has shown that it lies in this range."""
    if not isinstance(number, Term) or number.low > high or number.high < low:
        return number
    return replace(number, low=max(low, number.low), high=min(high, number.high))


def _made(op: str, operands: tuple[Int, ...], low: int, high: int) -> Int:
    return low if low == high else Term(op, operands, low, high)


def _arithmetic(op: str, function: Callable[[int, int], int], a: Int, b: Int) -> Int:
    corners = [function(x, y) for x in bounds(a) for y in bounds(b)]
    return _made(op, (a, b), min(corners), max(corners))


def _quotient(a: Int, b: Int) -> Int:
    """The divisor is not 0."""
    if bounds(b)[0] >= 0:
        return _arithmetic("//", lambda x, y: x // max(y, 1), a, b)
    most = max(map(abs, bounds(a)))
    return _made("//", (a, b), -most, most)


def _at_most(a: Int, b: Int) -> Int:
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _made("<=", (a, b), a_high <= b_low or a == b, a_low <= b_high)


def _below(a: Int, b: Int) -> Int:
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _made("<", (a, b), a_high < b_low, a_low < b_high)


def equal(a: Int, b: Int) -> Int:
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _made("==", (a, b), a == b, a_low <= b_high and b_low <= a_high)


def differs(a: Int, b: Int) -> Int:
    same = equal(a, b)
    return replace(same, op="!=") if isinstance(same, Term) else not same


def between(low: Int, number: Int, high: Int) -> Int:
    return (low <= number) & (number <= high)


def every(conditions: Iterable[Int]) -> Int:
    return functools.reduce(operator.and_, conditions, True)


def some(conditions: Iterable[Int]) -> Int:
    return functools.reduce(operator.or_, conditions, False)


def select(condition: Int, a: Int, b: Int) -> Int:
    if not isinstance(condition, Term):
        return a if condition else b
    both = *bounds(a), *bounds(b)
    return _made("select", (condition, a, b), min(both), max(both))


def minimum(a: Int, b: Int) -> Int:
    return narrowed(select(a <= b, a, b), *map(min, bounds(a), bounds(b)))


def maximum(a: Int, b: Int) -> Int:
    return narrowed(select(a <= b, b, a), *map(max, bounds(a), bounds(b)))


def spell(value: object, table: Spellings) -> object:
    """Source text for a term or an integer, and a list of those for a tuple. The rest stay."""
    if type(value) is tuple:
        return [spell(each, table) for each in value]
    if isinstance(value, Term):
        op, operands = value.op, [spell(each, table) for each in value.operands]
        if not LOWEST <= value.low <= value.high <= HIGHEST and f"wide {op}" in table:
            op = f"wide {op}"
    elif isinstance(value, int):
        op, operands = "integer", [int(value)]
    else:
        return value
    form = table[op]
    return form.format(*operands) if isinstance(form, str) else form(*operands)
