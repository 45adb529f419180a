"""Where a Python object keeps its state. Nothing here runs the object's own code."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Generic

MISSING = object()

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9
# A subclass comes before its base.
CONTAINERS: tuple[type, ...] = (OrderedDict, dict, list, deque, tuple, set, frozenset)
SCALARS: tuple[type, ...] = (int, float, complex, str, bytes)
_TRANSPARENT = (object, SimpleNamespace, Generic, defaultdict, *CONTAINERS, *SCALARS)


def is_native(kind: type) -> bool:
    """Whether a class is written in C."""
    flags = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE)
    return flags != _HEAP_TYPE or type(vars(kind).get("__new__")) is BuiltinFunctionType


def hides_state(kind: type) -> bool:
    """Whether an instance may hold more than attributes, and a container's items or a scalar."""
    return any(is_native(base) and base not in _TRANSPARENT for base in kind.__mro__)


def base_among(kind: type, bases: tuple[type, ...]) -> type | None:
    return next((base for base in bases if base in kind.__mro__), None)


def scalar_in(value: object) -> object:
    """The plain number or string in an instance of a subclass of one, or None."""
    base = base_among(type(value), SCALARS)
    return base and vars(base)["__getnewargs__"](value)


def items_in(value: object, base: type) -> list[object]:
    """What the container holds, whatever a subclass of `base` makes of it. For a dict, its keys."""
    return [*vars(base)["__iter__"](value)]


def attributes_of(value: object) -> dict[str, object]:
    """The instance's own `__dict__`, or an empty one."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def slots_of(kind: type) -> list[MemberDescriptorType]:
    return [
        member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType and name not in ("__dict__", "__weakref__")
    ]


def in_slot(slot: MemberDescriptorType, value: object) -> object:
    try:
        return slot.__get__(value)
    except AttributeError:
        return MISSING


def class_attribute(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)
