"""Operators, attributes and items, which reach the rewritten form of the user's special methods."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from nvdsl.core.errors import TraceError
from nvdsl.lang.flow import handled
from nvdsl.lang.flow.calls import callee, is_users_function, member, special
from nvdsl.lang.flow.presence import decided, whole
from nvdsl.lang.flow.texts import legible
from nvdsl.lang.trace import active_trace
from nvdsl.lang.values.memref import Memref
from nvdsl.lang.values.number import Operators, is_number

ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor".split()
_DIVISIONS = frozenset("truediv floordiv mod divmod itruediv ifloordiv imod".split())
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
# For each operator, the methods of the left operand and then the one of the right.
_METHODS = {
    **{name: (name, f"r{name}") for name in (*ARITHMETIC, "divmod")},
    **{f"i{name}": (f"i{name}", name, f"r{name}") for name in ARITHMETIC},
    **{name: (name, mirrored) for name, mirrored in _MIRRORED.items()},
}
UNARY = ("neg", "pos", "invert", "abs")
_PYTHONS: dict[str, Callable[..., object]] = {
    name: getattr(operator, f"__{name}__", divmod) for name in (*_METHODS, *UNARY)
}
_OPERATOR_METHODS = {f"__{name}__" for names in _METHODS.values() for name in names}
_ACCESS_METHODS = {
    f"__{verb}{noun}__" for verb in ("get", "set", "del") for noun in ("item", "attr")
}


def _by_class(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """A cache that keeps the signature, since mypy does not take a class to be hashable."""
    return lru_cache(maxsize=1024)(test)


@_by_class
def defines_operators(cls: type) -> bool:
    return any(is_users_function(member(cls, name)) for name in _OPERATOR_METHODS)


def unary(name: str, x: object) -> Any:
    method = special(x, f"__{name}__")
    return method() if method else _PYTHONS[name](x)


def binary(name: str, left: object, right: object) -> Any:
    """The operator whose special method is `__name__`."""
    kind, other_kind = type(whole(left)), type(whole(right))
    if name in _DIVISIONS:
        handled.check_division(left, right)
    is_own = defines_operators(kind)
    # A run-time number refuses an operand that Python's numbers would leave to its own method.
    gives_way = defines_operators(other_kind) and (is_number(left) or isinstance(left, Operators))
    if is_own or gives_way:
        *forward, reflected = (f"__{method}__" for method in _METHODS[name])
        attempts = [(left, method, right) for method in forward if is_own]
        is_comparison = name in _MIRRORED
        overrides = is_comparison or member(other_kind, reflected) is not member(kind, reflected)
        if other_kind is not kind and issubclass(other_kind, kind) and overrides:
            attempts.insert(len(attempts) - 1, (right, reflected, left))
        elif other_kind is not kind or is_comparison:
            attempts.append((right, reflected, left))
        for owner, method, operand in attempts:
            if member(type(owner), method) is not None:
                bound = special(owner, method) or getattr(owner, method)
                if (result := bound(operand)) is not NotImplemented:
                    return result
    return _PYTHONS[name](left, right)


def mutable(item: object) -> object:
    """The target of a `+=` whose result nothing reads. NumPy would change an array in place."""
    if isinstance(item, Operators) and not hasattr(type(item), "__iadd__"):
        raise TraceError(
            f"{item!r} is immutable, so this update would be lost; "
            "return the new fragment, or store it where the old one came from"
        )
    return item


def _is_users_descriptor(item: object) -> bool:
    if isinstance(item, property):
        return is_users_function(item.fget) or is_users_function(item.fset)
    if isinstance(item, cached_property):
        return is_users_function(item.func)
    return any(is_users_function(member(type(item), name)) for name in ("__get__", "__set__"))


@_by_class
def _defines_access(cls: type) -> bool:
    members = (pair for base in cls.__mro__[:-1] for pair in vars(base).items())
    return cls is super or any(
        is_users_function(item) if name in _ACCESS_METHODS else _is_users_descriptor(item)
        for name, item in members
    )


def _inherited(proxy: super, name: str) -> object:
    owner, cls, this = operator.attrgetter("__self__", "__self_class__", "__thisclass__")(proxy)
    later = (vars(base) for base in cls.__mro__[cls.__mro__.index(this) + 1 :])
    found = next((members[name] for members in later if name in members), None)
    if isinstance(found, property) and owner is not cls:
        return callee(found.fget)(owner)
    return getattr(proxy, name)


def get_attribute(item: object, name: str) -> object:
    if type(item) is super:
        return _inherited(item, name)
    found, fallback = member(type(item), name), special(item, "__getattr__")
    is_shadowed = name in getattr(item, "__dict__", ()) and not hasattr(found, "__set__")
    try:
        if is_shadowed or not _is_users_descriptor(found):
            look_up = operator.attrgetter("__getattribute__")(type(item)) if fallback else getattr
            return look_up(item, name)
        if type(found) is property:
            return callee(found.fget)(item)
        if type(found) is cached_property:
            return vars(item).setdefault(name, callee(found.func)(item))
        getter = special(found, "__get__")
        return getter(item, type(item)) if getter else getattr(item, name)
    except AttributeError:
        if fallback is None:
            raise
        return fallback(name)


def set_attribute(item: object, name: str, value: object) -> None:
    found = member(type(item), name)
    if method := special(item, "__setattr__"):
        method(name, value)
    elif type(found) is property and found.fset is not None:
        callee(found.fset)(item, value)
    elif setter := special(found, "__set__"):
        setter(item, value)
    else:
        setattr(item, name, value)


class _Holder:
    """Stands for an object for one access to an attribute or an item."""

    def __init__(self, item: object) -> None:
        object.__setattr__(self, "item", item)

    def __getattribute__(self, name: str) -> object:
        return decided(get_attribute(_held(self), name))

    def __setattr__(self, name: str, value: object) -> None:
        set_attribute(_held(self), name, value)

    def __delattr__(self, name: str) -> None:
        decided(inspect.getattr_static(_held(self), name, None))
        delattr(_held(self), name)

    def __getitem__(self, key: object) -> object:
        handled.check_index(_held(self), key)
        method = special(_held(self), "__getitem__")
        return method(key) if method else decided(_held(self)[key])

    def __setitem__(self, key: object, value: object) -> None:
        handled.check_index(_held(self), key)
        if method := special(_held(self), "__setitem__"):
            method(key, value)
        else:
            _held(self)[key] = value

    def __delitem__(self, key: object) -> None:
        if method := special(_held(self), "__delitem__"):
            method(key)
        else:
            if isinstance(_held(self), dict):
                decided(dict.get(_held(self), key))
            del _held(self)[key]


def _held(holder: _Holder) -> Any:
    return object.__getattribute__(holder, "item")


def holder(item: object) -> Any:
    """What stands before a `.` or a `[`."""
    trace = active_trace()
    is_watched = trace and (trace.doubts or (trace.handlers and isinstance(item, Memref)))
    return _Holder(item) if is_watched or _defines_access(type(item)) else legible(item)
