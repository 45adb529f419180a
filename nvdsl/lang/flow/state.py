"""The places that hold Python state, and the values in them that can be chosen at run time."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import CellType, MemberDescriptorType, MethodType
from typing import Any

from mlir import ir

from nvdsl.lang.protocols import Handle
from nvdsl.lang.syntax.source import is_users
from nvdsl.lang.values.number import LITERALS, Number

UNBOUND: Any = object()
NOTHING: Any = object()  # a function's result before any `return`: it may be taken for anything
JUMP_PREFIX = "_nv_jumped"


class Slot:
    """One place that holds a value. Reading or writing it runs none of the user's code.

    The holder is a cell, a dict, a list, a deque, a class, or an object whose `__slots__`
    member is the key. Where it is the `__dict__` of an object, that object is the `owner`.
    """

    __slots__ = ("_identity", "holder", "key", "name", "owner")

    def __init__(self, holder: Any, key: Any, name: str, owner: object = None) -> None:
        self.holder, self.key, self.name, self.owner = holder, key, name, owner
        self._identity: Hashable = id(holder), key

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self._identity == other._identity

    @property
    def is_variable(self) -> bool:
        return type(self.holder) is CellType

    def get(self) -> Any:
        holder, key = self.holder, self.key
        if isinstance(holder, dict):
            return dict.get(holder, key, UNBOUND)
        if isinstance(holder, (list, deque)):
            base = built_in_base(holder)
            return base.__getitem__(holder, key) if key < base.__len__(holder) else UNBOUND
        if isinstance(holder, type):
            return vars(holder).get(key, UNBOUND)
        try:
            return holder.cell_contents if self.is_variable else key.__get__(holder)
        except (ValueError, AttributeError):
            return UNBOUND

    def set(self, item: Any) -> None:
        holder, key = self.holder, self.key
        if item is UNBOUND:
            if self.get() is not UNBOUND:
                self._delete()
        elif self.is_variable:
            holder.cell_contents = item
        elif isinstance(key, MemberDescriptorType):
            key.__set__(holder, item)
        elif isinstance(holder, type):
            type.__setattr__(holder, key, item)
        else:
            built_in_base(holder).__setitem__(holder, key, item)

    def _delete(self) -> None:
        holder, key = self.holder, self.key
        if self.is_variable:
            del holder.cell_contents
        elif isinstance(key, MemberDescriptorType):
            key.__delete__(holder)
        elif isinstance(holder, type):
            type.__delattr__(holder, key)
        else:
            built_in_base(holder).__delitem__(holder, key)


def built_in_base(container: object) -> Any:
    """The class whose methods reach a container's items, past any that a subclass overrides."""
    return next(cls for cls in (OrderedDict, dict, list, deque) if isinstance(container, cls))


def same(a: Any, b: Any) -> bool:
    """Whether `b` can stand for `a` everywhere."""
    if a is b:
        return True
    if isinstance(a, ir.Value) and isinstance(b, ir.Value):
        return ir.Value.__eq__(a, b) is True and getattr(a, "dtype", 0) is getattr(b, "dtype", 0)
    if type(a) is not type(b):
        return False
    if isinstance(a, LITERALS):
        return repr(a) == repr(b)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, MethodType):  # an object hands out a new one each time it is asked
        return a.__self__ is b.__self__ and a.__func__ is b.__func__
    frozen = getattr(getattr(type(a), "__dataclass_params__", None), "frozen", False)
    if frozen and hasattr(a, "__dict__"):
        return all(same(getattr(a, f.name), getattr(b, f.name)) for f in dataclasses.fields(a))
    return isinstance(a, (str, bytes, range)) and a == b


@dataclass(frozen=True)
class Structure:
    """A value with its numbers and arrays taken out. A kind of None is one of those."""

    kind: type | None
    fixed: Any = None
    keys: tuple[Any, ...] = ()
    children: tuple[Structure, ...] = ()


def flatten(item: Any, leaves: list[Any]) -> Structure:
    """Append to `leaves` the parts of `item` that can be chosen at run time."""

    def node(parts: dict[Any, Any], fixed: Any = None) -> Structure:
        children = tuple(flatten(part, leaves) for part in parts.values())
        return Structure(type(item), fixed, tuple(parts), children)

    if isinstance(item, (Number, ir.Value, *LITERALS)):
        leaves.append(item)
        return Structure(None)
    if isinstance(item, (tuple, list)) and not getattr(item, "__dict__", None):
        return node(dict(enumerate(item)))
    if type(item) is dict:
        return node(item)
    if not (names := _fields(item)):
        return Structure(object, item)
    fixed = tuple((key, part) for key, part in fields_of(item).items() if key not in names)
    return node({name: getattr(item, name) for name in names}, fixed)


def parts_of(item: object) -> Iterator[object]:
    """The containers and objects in `item` that `unflatten` would make anew."""
    if isinstance(item, (tuple, list)) and not getattr(item, "__dict__", None):
        inner: Iterable[object] = item
    elif type(item) is dict:
        inner = item.values()
    elif names := _fields(item):
        inner = (getattr(item, name) for name in names)
    else:
        return
    yield item
    for part in inner:
        yield from parts_of(part)


def is_mutable(part: object) -> bool:
    if isinstance(part, Handle):
        return getattr(type(part), "changes_in_place", False)
    parameters = getattr(type(part), "__dataclass_params__", None)
    return not parameters.frozen if parameters else isinstance(part, (list, dict))


def _fields(item: object) -> tuple[str, ...]:
    kind = type(item)
    if isinstance(item, Handle):
        return item.run_time_fields
    is_record = dataclasses.is_dataclass(kind) and is_users(kind)
    return tuple(fields_of(item)) if is_record else ()


def fields_of(item: Any) -> dict[str, object]:
    """The attributes of an object, or of a dataclass with slots."""
    if not hasattr(type(item), "__slots__") or not dataclasses.is_dataclass(item):
        return vars(item)
    names = (field.name for field in dataclasses.fields(item))
    slotted = {name: getattr(item, name) for name in names if hasattr(item, name)}
    return slotted | getattr(item, "__dict__", {})


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind: Any = structure.kind
    if kind is None:
        return next(leaves)
    if kind is object:
        return structure.fixed
    parts = [unflatten(child, leaves) for child in structure.children]
    if issubclass(kind, (tuple, list)):
        return tuple.__new__(kind, parts) if hasattr(kind, "_fields") else kind(parts)
    named = dict(zip(structure.keys, parts, strict=True))
    if kind is dict:
        return named
    rebuilt = object.__new__(kind)
    for name, part in (*structure.fixed, *named.items()):
        if isinstance(getattr(kind, name, None), MemberDescriptorType):
            object.__setattr__(rebuilt, name, part)
        else:
            vars(rebuilt)[name] = part
    return rebuilt
