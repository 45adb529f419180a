"""A search's state: what is left to visit, conditions, and the same facts without addresses."""

from __future__ import annotations

import array
import decimal
import operator
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from nvdsl.call.guards import libraries
from nvdsl.call.guards.uses import WHOLE, WRITTEN, Use
from nvdsl.call.keys import constant_key, is_atom

MAX_CONDITIONS = 20_000
MAX_ARRAY_BYTES = 1 << 20
BUFFERS = (np.ndarray, bytearray, memoryview, array.array)
_TALLIES = (int, float, list, set, dict, deque, Counter, defaultdict)
_ADDITIONS = frozenset({(WRITTEN,), ("append",), ("extend",), ("add",)})


class Item(NamedTuple):
    value: object
    use: Use
    label: str


class Unprovable(Exception):
    """The function can reach something whose state cannot be compared."""


def same_atom(a: object, b: object) -> bool:
    return type(a) is type(b) and constant_key(a) == constant_key(b)


def same_objects(a: Sequence[object], b: Sequence[object]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def buffer_state(value: object) -> tuple[object, object, object, bytes]:
    elements = np.asarray(value)
    return elements.dtype, elements.shape, elements.strides, elements.tobytes()


def _rounding() -> tuple[int, str]:
    context = decimal.getcontext()
    return context.prec, context.rounding


class Conditions:
    """Conditions are Python source over `scope`, so that checking them is one expression."""

    def __init__(self) -> None:
        self.conditions: dict[str, None] = {}
        self.scope: dict[str, object] = {}
        self.facts: list[object] = []
        self.is_portable = True  # whether the facts mean the same in another process
        self._numbers: dict[int, int] = {}
        self._pending: deque[Item] = deque()
        self._cached: deque[Item] = deque()  # a trace may add these, and another process lack them
        self._item = Item(None, WHOLE, "")  # the one being visited
        self._captured: list[object] = []
        self._visited: dict[int, Use] = {}
        self._reflects = False  # whether the code reads attributes that it does not name

    def name(self, value: object) -> str:
        name = f"v{id(value)}"
        self.scope[name] = value
        return name

    def call(self, function: object, *arguments: str) -> str:
        return f"{self.name(function)}({', '.join(arguments)})"

    def require(self, condition: str) -> None:
        self.conditions[condition] = None
        if len(self.conditions) > MAX_CONDITIONS:
            raise Unprovable(f"it can reach more than {MAX_CONDITIONS:,} mutable values")

    def require_same(self, place: str, value: object) -> None:
        """The expression `place` must go on giving `value`."""
        name = self.name(value)
        if is_atom(value):
            self.require(f"({place} is {name} or {self.call(same_atom, place, name)})")
        else:
            self.require(f"{place} is {name}")

    def require_absent(self, table: str, keys: Collection[str]) -> None:
        if len(keys) > 2:
            self.require(f"{table}.keys().isdisjoint({self.name(frozenset(keys))})")
        else:
            for key in keys:
                self.require(f"{key!r} not in {table}")

    def spelled(self, value: object) -> object:
        """An atom's value. Other objects are numbered as they are met, which shows aliases."""
        if is_atom(value):
            return constant_key(value)
        self.name(value)
        return self._numbers.setdefault(id(value), len(self._numbers))

    def _refuse(self, reason: str) -> Unprovable:
        return Unprovable(f"`{self._item.label}` {reason}")

    def _reach(self, value: object, use: Use, label: str | None = None) -> None:
        self.facts.append((label, self.spelled(value)))
        if type(value) is decimal.Decimal:
            self.require(f"{self.call(_rounding)} == {self.name(_rounding())}")
        elif not is_atom(value):
            whole = WHOLE if (WRITTEN,) in use else frozenset()  # `+=` may be its own
            self._pending.append(Item(value, use | whole, label or self._item.label))

    def _watch(self, place: str, value: object, use: Use, label: str | None = None) -> None:
        # A count or a list that the code only adds to decides nothing.
        if type(value) not in _TALLIES or not use <= _ADDITIONS:
            self.require_same(place, value)
            self._captured.append(value)
            self._reach(value, use, label)

    def _watch_cached(self, place: str, value: object) -> None:
        self.require_same(place, value)
        self._cached.append(Item(value, WHOLE, self._item.label))

    def _require_pure(self, module: object, name: str) -> None:
        self.facts.append((str(module), name))
        self._reflects |= name in libraries.REFLECTION
        if module == "torch" and name in ("finfo", "Tensor"):
            default_dtype = sys.modules["torch"].get_default_dtype
            self.require_same(self.call(default_dtype), default_dtype())
        if not libraries.is_pure(module, name):
            raise self._refuse(f"uses {module}.{name}, which may read anything")
