"""Python's attribute lookup, retraced table by table."""

from __future__ import annotations

import abc
import dataclasses
import enum
import functools
import types
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Generic, cast

from nvdsl.call import objects
from nvdsl.call.guards import libraries
from nvdsl.call.guards.conditions import Conditions, Item
from nvdsl.call.guards.libraries import is_users
from nvdsl.call.guards.uses import WHOLE, Path, Use, by_first_name, uses_in
from nvdsl.call.objects import MISSING, class_attribute

WRAPPERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    types.MethodWrapperType: ("__self__", "__name__"),
}
_NO_METHODS = (object, abc.ABC, Generic)


def _may_call_back(base: type) -> bool:
    return not (is_users(base) or objects.is_native(base) or base in _NO_METHODS)


def _is_hook(name: str) -> bool:
    return name.startswith("__") or name in libraries.HOOKS


def use_of_self(method: object) -> Use:
    if type(method) is property and method.fset is None:
        method = method.fget
    if type(method) is not FunctionType or not method.__code__.co_argcount:
        return WHOLE
    if libraries.is_library(method.__globals__.get("__name__")):
        return WHOLE
    return uses_in(method.__code__).variables.get(method.__code__.co_varnames[0], frozenset())


class Attributes(Conditions):
    def __init__(self) -> None:
        super().__init__()
        self._followed: dict[int, Use] = {}
        self._escaped: list[Item] = []  # objects of which any mentioned attribute may be read
        self._mentioned: set[Path] = set()
        self._absent: dict[str, set[str]] = {}  # for each table, the lookups that fail today

    def _visit_attributes(self, owner: object, use: Use) -> None:
        if () in use and not any(each.value is owner for each in self._escaped):
            self._escaped.append(self._item)
        self._follow(owner, use)

    def _follow_own(self, owner: object, use: Use) -> None:
        """The attributes that the user has set on an object of a library's, such as a function."""
        names = objects.attributes_of(owner).keys()
        self._follow(owner, {path for path in use if path and path[0] in names})

    def _unnamed(self, owner: object) -> list[str]:
        """Attributes that can be read without being named, if `owner` gets into any code."""
        kind = type(owner)
        if issubclass(kind, type):
            tables = [vars(base) for base in cast(type, owner).__mro__ if is_users(base)]
            # A library's base class may call any method, as a scheduler calls `work`.
            is_called = any(map(_may_call_back, cast(type, owner).__mro__))
            return [
                name
                for table in tables
                for name, value in table.items()
                if (self._reflects and not name.startswith(("__", "_abc_")))
                or (self._is_code(name, value) and (is_called or _is_hook(name)))
            ]
        names = [name for name in objects.attributes_of(owner) if type(name) is str]
        if kind is FunctionType or issubclass(kind, ModuleType):
            if self._reflects:
                self._require_size(owner)
            return [name for name in names if self._reflects and not name.startswith("__")]
        if issubclass(kind, enum.Enum):
            return ["_value_", *(name for name in names if self._reflects and name[0] != "_")]
        if self._reflects or not all(
            is_users(base) or base in _NO_METHODS for base in kind.__mro__
        ):
            # A library's methods go unread, so they may read any attribute.
            self._require_size(owner)
            return names + [slot.__name__ for slot in objects.slots_of(kind)]
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        return [field.name for field in fields]

    @staticmethod
    def _is_code(name: str, value: object) -> bool:
        return callable(value) or type(value) in WRAPPERS or name == "__match_args__"

    def _require_size(self, owner: object) -> None:
        if class_attribute(type(owner), "__dict__") is not MISSING:
            size = len(objects.attributes_of(owner))
            self.require(f"len({self.name(owner)}.__dict__) == {size}")

    def _follow(self, owner: object, paths: Iterable[Path]) -> None:
        before = self._followed.get(id(owner), frozenset())
        new = frozenset(paths) - before
        self._followed[id(owner)] = before | new
        for name, use in by_first_name(new).items():
            self._look_up(owner, name, use)

    def _look_up(self, owner: object, name: str, use: Use) -> None:
        """Watch each table in which Python looks for `owner.name`."""
        kind, own, label = type(owner), self.name(owner), f"{self._item.label}.{name}"
        is_class = issubclass(kind, type)
        if name in ("__class__", "__dict__"):
            self._reach(owner, WHOLE)
            return
        entries = {} if is_class else objects.attributes_of(owner)
        missed: list[str] = []
        inherited = MISSING
        for base in (*(cast(type, owner).__mro__ if is_class else ()), *kind.__mro__):
            inherited = vars(base).get(name, MISSING)
            if is_users(base):
                table = f"{self.name(base)}.__dict__"
                if inherited is MISSING:
                    missed.append(table)
                else:
                    self._watch(f"{table}[{name!r}]", inherited, use, label)
            if inherited is not MISSING:
                break
        is_cached = type(inherited) is functools.cached_property
        if name in entries:
            place = f"{own}.__dict__[{name!r}]"
            if is_cached:
                self._watch_cached(place, entries[name])
            elif issubclass(kind, enum.Enum) and name == "_value_":
                self._reach(entries[name], use, label)
            else:
                self._watch(place, entries[name], use, label)
        elif not is_class and class_attribute(kind, "__dict__") is not MISSING:
            missed.append(f"{own}.__dict__")
        if inherited is not MISSING:
            self._bind(owner, name, inherited, use)
        elif name in entries:
            return
        elif not self._computes(owner, name, use):
            for table in missed:
                self._absent.setdefault(table, set()).add(name)
            return
        for table in missed:  # an attribute that is set later would hide this one
            self.require_absent(table, [name])

    def _bind(self, owner: object, name: str, found: object, use: Use) -> None:
        """`found` is in a class of `owner`, and may be a descriptor."""
        kind, own = type(owner), self.name(owner)
        is_class = issubclass(kind, type)
        if is_class and name not in ("__name__", "__qualname__"):
            binds = type(found) is classmethod or class_attribute(kind, name) is found
            if binds:
                self._reach(owner, use_of_self(getattr(found, "__func__", found)))
        elif type(found) is types.MemberDescriptorType:
            place = self.call(objects.in_slot, self.name(found), own)
            value = objects.in_slot(found, owner)
            is_plain = value is not MISSING and class_attribute(kind, "__getattr__") is MISSING
            self._watch(f"{own}.{name}" if is_plain else place, value, use, name)
        elif type(found) is types.GetSetDescriptorType and (is_class or kind is FunctionType):
            self._watch(f"{own}.{name}", getattr(owner, name), use, name)
        elif (
            type(found) is not staticmethod
            and class_attribute(type(found), "__get__") is not MISSING
        ):
            self._reach(owner, use_of_self(found))
        is_descriptor = class_attribute(type(found), "__get__") is not MISSING
        if is_descriptor and is_users(type(found)):
            self._reach(found, WHOLE)
            self._reach(owner, WHOLE)

    def _computes(self, owner: object, name: str, use: Use) -> bool:
        """Whether a `__getattr__` answers for an attribute that is in no table."""
        kind, entries = type(owner), objects.attributes_of(owner)
        if issubclass(kind, ModuleType) and "__getattr__" in entries:
            if not libraries.is_library(entries["__name__"]):
                self._look_up(owner, "__getattr__", WHOLE)
            elif () not in self._visited[id(owner)] or name == "random":  # imported on demand
                self._require_pure(entries["__name__"], name)
            return True
        method = class_attribute(kind, "__getattr__")
        if method is MISSING:
            return False
        if getattr(method, "__module__", None) == "torch.nn.modules.module":
            place = f"getattr({self.name(owner)}, {name!r}, {self.name(MISSING)})"
            self._watch(place, getattr(owner, name, MISSING), use, name)
        else:
            self._look_up(owner, "__getattr__", WHOLE)
        return True
