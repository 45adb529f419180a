"""The Python state that a run-time branch or loop may change: variables, items and attributes."""

from __future__ import annotations

import dataclasses
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from mlir import ir

from nvdsl.errors import TraceError, is_user_file
from nvdsl.lang.number import LITERALS, Number
from nvdsl.lang.source import is_users

UNBOUND: Any = object()
NOTHING: Any = object()  # a function's result before any `return`: it may be taken for anything
JUMP_PREFIX = "_nv_jumped"
_WATCHED_BYTES = 1 << 16


@dataclass(frozen=True)
class Slot:
    """One place that holds a value."""

    holder: Any = field(compare=False)
    key: Any
    name: str = field(compare=False)
    address: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "address", id(self.holder))

    @property
    def is_variable(self) -> bool:
        return isinstance(self.holder, CellType)

    def get(self) -> Any:
        if self.is_variable:
            try:
                return self.holder.cell_contents
            except ValueError:
                return UNBOUND
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, UNBOUND)
        if isinstance(self.holder, list):
            return self.holder[self.key]
        return getattr(self.holder, self.key, UNBOUND)

    def set(self, item: Any) -> None:
        holder = self.holder
        key: Any = "cell_contents" if self.is_variable else self.key
        if isinstance(holder, (dict, list)):
            if item is UNBOUND:
                holder.pop(key)
            else:
                holder[key] = item
        elif item is not UNBOUND:
            setattr(holder, key, item)
        elif self.get() is not UNBOUND:
            delattr(holder, key)


def same(a: Any, b: Any) -> bool:
    """Whether `b` can stand for `a` everywhere."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, ir.Value):
        return ir.Value.__eq__(a, b) is True and getattr(a, "dtype", 0) is getattr(b, "dtype", 0)
    if isinstance(a, LITERALS):
        return repr(a) == repr(b)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    frozen = getattr(getattr(a, "__dataclass_params__", None), "frozen", False)
    if frozen and hasattr(a, "__dict__"):
        return all(same(getattr(a, f.name), getattr(b, f.name)) for f in dataclasses.fields(a))
    return isinstance(a, (str, bytes, range)) and a == b


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


class Snapshot:
    """Everything that some functions can reach, as it stands now."""

    def __init__(self, *functions: Any) -> None:
        self.values: dict[Slot, Any] = {}
        self.iterators: set[int] = set()
        self._seen: set[int] = set()
        self._tables: list[tuple[dict[Any, Any], str]] = []  # these may gain keys
        self._fixed: list[tuple[Any, Any, str]] = []  # these cannot change at run time
        self._pending = deque((function, "") for function in functions)
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()  # the attributes and globals that the user's code mentions
        while self._pending:
            self._visit(*self._pending.popleft())
            for module in () if self._pending else self._modules:
                for name in sorted(self._names & vars(module).keys()):
                    self._watch(vars(module), name, f"{module.__name__}.{name}")

    def _watch(self, holder: Any, key: Any, name: str) -> None:
        slot = Slot(holder, key, name)
        if slot not in self.values:
            self.values[slot] = item = slot.get()
            self._pending.append((item, name))

    def _visit(self, item: Any, name: str) -> None:
        if isinstance(item, (ir.Value, str, *LITERALS)) or id(item) in self._seen:
            return
        self._seen.add(id(item))
        if isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, MethodType):
            self._pending += [(item.__self__, name), (item.__func__, name)]
        elif isinstance(item, partial):
            self._pending += [(x, name) for x in (item.func, *item.args, *item.keywords.values())]
        elif isinstance(item, tuple):
            self._pending += [(x, f"{name}[{i}]") for i, x in enumerate(item)]
        elif isinstance(item, dict):
            self._tables.append((item, name + "[{!r}]"))
            for key in item:
                self._watch(item, key, f"{name}[{key!r}]")
        elif isinstance(item, (list, set, deque, bytearray, np.ndarray)):
            self._fixed.append((item, _outline(item), name))
            for i in range(len(item) if isinstance(item, list) else 0):
                self._watch(item, i, f"{name}[{i}]")
        elif isinstance(item, Iterator):
            self.iterators.add(id(item))
        elif hasattr(type(item), "run_time_fields"):
            for attribute in item.run_time_fields:
                self._watch(vars(item), attribute, name)
        elif isinstance(item, type):
            for attribute in vars(item) if is_users(item) else ():
                if not attribute.startswith("_abc") and attribute[:2] != "__":
                    self._watch(item, attribute, f"{item.__name__}.{attribute}")
        elif isinstance(item, ModuleType):
            if is_users(item):
                self._modules.append(item)
        elif isinstance(item, SimpleNamespace) or is_users(type(item)):
            self._visit_object(item, name)
        elif "__wrapped__" in getattr(item, "__dict__", ()):
            self._pending.append((item.__wrapped__, name))

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(cell, None, name)
        if is_users(function):
            self._pending += [(default, "a default") for default in function.__defaults__ or ()]
            for attribute in vars(function).keys() - {"__wrapped__"}:
                self._watch(vars(function), attribute, f"{function.__name__}.{attribute}")
            for name in _global_names(code):
                self._names.add(name)
                if name in function.__globals__:
                    self._watch(function.__globals__, name, name)

    def _visit_object(self, item: Any, name: str) -> None:
        self._pending += [(cls, name) for cls in type(item).__mro__]
        if hasattr(item, "__dict__"):
            self._tables.append((vars(item), name + ".{}"))
            for attribute in vars(item):
                self._watch(vars(item), attribute, f"{name}.{attribute}")
        for cls in type(item).__mro__:
            for attribute, member in vars(cls).items():
                if isinstance(member, MemberDescriptorType) and "__slots__" in vars(cls):
                    self._watch(item, attribute, f"{name}.{attribute}")

    def changes(self) -> dict[Slot, Any]:
        """The new value of each slot that has one."""
        for item, outline, name in self._fixed:
            if not same(outline, _outline(item)):
                raise TraceError(
                    f"the {type(item).__name__} `{name}` is resized or rewritten inside a run-time "
                    "branch or loop, whose body Python runs only once; use an nv.local array"
                )
        for table, pattern in self._tables:
            for key in table:
                name = pattern.replace("{!r}", repr(key)).replace("{}", str(key))
                self.values.setdefault(Slot(table, key, name), UNBOUND)
        now = ((slot, slot.get(), old) for slot, old in self.values.items())
        return {slot: new for slot, new, old in now if not _unchanged(slot, old, new)}

    def restore(self, slots: Any) -> None:
        for slot in slots:
            if slot.get() is not self.values[slot]:
                slot.set(self.values[slot])

    def other_name_of(self, item: Any, changed: Any) -> str | None:
        """A place, not among the `changed`, that holds a mutable part of `item`."""
        mutables = {id(part) for part in _mutable_parts(item)}
        if not mutables:
            return None
        for slot, held in self.values.items():
            if id(held) in mutables and slot not in changed and id(slot.holder) not in mutables:
                return slot.name
        rebound = {slot.name for slot in changed}
        others = (name for name, held in _variables_in_scope() if id(held) in mutables)
        return next((name for name in others if name not in rebound and name[:4] != "_nv_"), None)


def _mutable_parts(item: Any) -> Iterator[Any]:
    """What a merge would copy, though it can be changed in place."""
    parameters = getattr(type(item), "__dataclass_params__", None)
    if parameters is not None and is_users(type(item)) and hasattr(item, "__dict__"):
        yield from () if parameters.frozen else (item, vars(item))
        parts: Any = () if parameters.frozen else vars(item).values()
    else:
        if isinstance(item, (list, dict)) or getattr(item, "changes_in_place", False):
            yield item
        parts = item.values() if isinstance(item, dict) else item
        parts = parts if isinstance(item, (tuple, list, dict)) else ()
    for part in parts:
        yield from _mutable_parts(part)


def _variables_in_scope() -> Iterator[tuple[str, Any]]:
    """Those of the user's innermost function, whose blocks the rewrite made into functions."""
    frame: Any = sys._getframe()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield from frame.f_locals.items()
            if not frame.f_code.co_name.startswith(("_nv_do", "<lambda>")):
                return
        frame = frame.f_back


def _unchanged(slot: Slot, old: Any, new: Any) -> bool:
    # A class hands out a new bound method each time it is asked.
    return same(old, new) or (isinstance(old, MethodType) and old == new)


def _outline(container: Any) -> Any:
    if isinstance(container, list):
        return len(container)
    if isinstance(container, np.ndarray):
        return container.tobytes() if container.nbytes <= _WATCHED_BYTES else None
    return tuple(container)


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
    if isinstance(item, (tuple, list)):
        return node(dict(enumerate(item)))
    if type(item) is dict:
        return node(item)
    names = getattr(type(item), "run_time_fields", None)
    if names is None and dataclasses.is_dataclass(item) and is_users(type(item)):
        names = tuple(getattr(item, "__dict__", ()))
    if not names:
        return Structure(object, item)
    fixed = tuple((key, part) for key, part in vars(item).items() if key not in names)
    return node({name: getattr(item, name) for name in names}, fixed)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind: Any = structure.kind
    if kind is None:
        return next(leaves)
    if kind is object:
        return structure.fixed
    parts = [unflatten(child, leaves) for child in structure.children]
    if issubclass(kind, (tuple, list)):
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    named = dict(zip(structure.keys, parts, strict=True))
    if kind is dict:
        return named
    rebuilt = object.__new__(kind)
    vars(rebuilt).update(structure.fixed, **named)
    return rebuilt
