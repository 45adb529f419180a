"""Comparisons of run-time values and of what holds them, and tests of their identity and class."""

from __future__ import annotations

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterable, MappingView, Sequence
from functools import partial
from typing import Any

import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import defining_op
from nvdsl.lang.flow.branches import all_of, and_, any_of, branch, not_, truth
from nvdsl.lang.flow.calls import callee, classes_of, is_generated, member, special
from nvdsl.lang.flow.exceptions import assert_
from nvdsl.lang.flow.lookups import presence_in, refuse_copies
from nvdsl.lang.flow.loops import Range
from nvdsl.lang.flow.operators import binary, defines_operators
from nvdsl.lang.flow.presence import comparable, decided
from nvdsl.lang.flow.texts import legible
from nvdsl.lang.values.memref import Memref
from nvdsl.lang.values.number import Number, Operators, is_number, where

_SEARCHED = (tuple, list, set, frozenset, dict, deque, MappingView)


def _fields(item: Any) -> tuple[object, ...]:
    return tuple(getattr(item, f.name) for f in dataclasses.fields(item) if f.compare)


def may_vary(item: object) -> bool:
    """Whether a comparison with `item` may depend on run-time values."""
    if isinstance(item, (tuple, list, dict)):
        return any(map(may_vary, item.values() if isinstance(item, dict) else item))
    return isinstance(item, ir.Value) or defines_operators(type(item))


def _equal(left: object, right: object) -> Any:
    """As between the items of containers, where an object equals itself."""
    return left is right or truth(_rich("eq", left, right))


def _sequences(name: str, left: Sequence[object], right: Sequence[object]) -> Any:
    if name == "eq":
        return len(left) == len(right) and all_of(*map(_equal, left, right))
    if not left or not right:
        return binary(name, len(left), len(right))
    return branch(
        _equal(left[0], right[0]),
        lambda: _sequences(name, left[1:], right[1:]),
        lambda: truth(_rich(name, left[0], right[0])),
    )


def _rich(name: str, left: Any, right: Any) -> Any:
    left, right = comparable(left), comparable(right)
    if isinstance(left, str) and isinstance(right, str):
        left, right = legible(left), legible(right)
    if name in ("eq", "ne") and Range in (type(left), type(right)):
        raise TraceError("a run-time range cannot be compared; compare its bounds")
    if isinstance(left, Number) and isinstance(right, Number) or not may_vary((left, right)):
        return binary(name, left, right)
    method = member(type(left), f"__{name}__")
    if name == "ne" and method is object.__ne__ and not is_number(left):
        return not_(_rich("eq", left, right))
    if is_generated(method) and type(left) is type(right) and dataclasses.is_dataclass(left):
        return _rich(name, _fields(left), _fields(right))
    for kind in (tuple, list, dict):
        if method is member(kind, f"__{name}__") and isinstance(right, kind):
            if name == "ne":
                return not_(_rich("eq", left, right))
            if not isinstance(right, dict):
                return _sequences(name, left, right)
            if name == "eq":
                same_keys = left.keys() == right.keys()
                return same_keys and all_of(*(_equal(left[key], right[key]) for key in left))
    return binary(name, left, right)


def contains(item: Any, container: Any) -> Any:
    if method := special(container, "__contains__"):
        return truth(method(item))
    if (presence := presence_in(legible(container), legible(item))) is not None:
        return presence
    if isinstance(container, Range):
        return container.has(item)
    if isinstance(item, DType) and isinstance(container, (set, frozenset, dict)):
        container = list(container)  # it equals NumPy's and torch's names, but has its own hash
    if isinstance(item, Number) and isinstance(container, range):
        return contains(item, Range(container.start, container.stop, container.step))
    if isinstance(item, Number) and isinstance(container, np.ndarray):
        container = list(container.flat)
    if isinstance(container, Iterable) and not hasattr(container, "__contains__"):
        if may_vary(item) or hasattr(container, "dtype"):
            return callee(any)(_equal(item, x) for x in container)
    if isinstance(container, _SEARCHED) and isinstance(container, Iterable):
        is_keyed = isinstance(container, (set, frozenset, dict)) and defines_operators(type(item))
        if not is_keyed and may_vary((item, *container)):
            return any_of(*(_equal(item, x) for x in container))
    return item in container


def count(items: Sequence[object], item: object, /) -> object:
    return sum(_equal(x, item) for x in items)


def get(table: dict[object, object], key: object, default: object = None, /) -> object:
    if isinstance(key, DType):
        key = next((each for each in table if each == key), key)
    return table.get(legible(key), default)


def index(items: Sequence[object], item: object, /, *bounds: int) -> object:
    if bounds or not may_vary((items, item)):
        return items.index(item, *bounds)
    found: Any = len(items)
    for i in reversed(range(len(items))):
        found = where(_equal(items[i], item), i, found)
    if not isinstance(found, Number) and found == len(items):
        raise ValueError(f"{item!r} is not in the sequence")
    assert_(found != len(items), lambda: None, "the item is not in the sequence")
    return found


def _is_chosen(item: object) -> bool:
    """Whether `item` came out of a choice at run time, and so may stand for any of its sides."""
    if not isinstance(item, ir.Value):
        return False
    name = (defining_op(item) or item.owner.owner.operation).name  # type: ignore[union-attr]
    return name in ("scf.if", "scf.for", "scf.while", "arith.select")


def identical(left: object, right: object) -> Any:
    """`left is right`. A run-time bool is one of Python's two."""
    refuse_copies(decided(left), decided(right))
    if DType in (type(left), type(right)):
        return left == right  # as `x.dtype is torch.float16` is meant
    if left is right or not (isinstance(left, ir.Value) or isinstance(right, ir.Value)):
        return left is right
    both = (left, right)
    are_bools = [type(x) is bool or getattr(x, "dtype", None) is dtypes.bool_ for x in both]
    if is_number(left) and is_number(right):
        if all(are_bools):
            return left == right
        is_open = not any(are_bools) or _is_chosen(both[are_bools[0]])
    else:
        is_open = type(left) is type(right) and any(map(_is_chosen, both))
    if is_open:
        raise TraceError(
            f"whether {left!r} `is` {right!r} cannot be told, since run-time values have no "
            "identity; compare numbers with ==, or keep the condition that chose between them"
        )
    return False


def is_constant(item: object) -> bool:
    """Whether `item` is known at compile time, with all that a tuple, list or dict holds."""
    if isinstance(item, (tuple, list, dict)):
        return all(map(is_constant, item.values() if isinstance(item, dict) else item))
    return not isinstance(item, (ir.Value, Operators))


def _array_classes() -> list[type]:
    names = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor", "jax": "Array"}
    return [getattr(sys.modules[each], name) for each, name in names.items() if each in sys.modules]


def is_instance(item: object, kinds: Any) -> bool:
    """A run-time number may stand for Python's or for NumPy's, so both must give one answer."""
    if isinstance(item, kinds):
        return True
    if isinstance(item, Memref) and any(issubclass(cls, kinds) for cls in _array_classes()):
        raise TraceError(
            f"{item!r} stands for an array of any library, so this cannot be told; "
            "test for nv.Array, or with `is None`"
        )
    if not isinstance(item, Number):
        return isinstance(item, Range) and issubclass(range, kinds)
    python, numpy = classes_of(item)
    answer = issubclass(python, kinds)
    if answer != issubclass(numpy, kinds):
        raise TraceError(
            f"{item!r} may stand for Python's {python.__name__} or for NumPy's, and this test "
            "tells them apart; use numbers.Integral or numbers.Real, its .dtype, or nv.is_constant"
        )
    return answer


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": partial(_rich, "eq"),
    "NotEq": partial(_rich, "ne"),
    "Lt": partial(_rich, "lt"),
    "LtE": partial(_rich, "le"),
    "Gt": partial(_rich, "gt"),
    "GtE": partial(_rich, "ge"),
    "Is": identical,
    "IsNot": lambda left, right: not_(identical(left, right)),
    "In": contains,
    "NotIn": lambda item, container: not_(contains(item, container)),
}


def compare(
    left: object, name: str, right: object, *links: tuple[str, Callable[[], object]]
) -> Any:
    """A chain of comparisons. Each further link is an operator's name and its right operand."""
    holds = _COMPARISONS[name](left, right)
    if not links:
        return holds
    return and_(holds, lambda: compare(right, links[0][0], links[0][1](), *links[1:]))
