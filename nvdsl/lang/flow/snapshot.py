"""All the Python state that a run-time branch or loop can reach, and what it did to that state."""

from __future__ import annotations

import dataclasses
import dis
import gc
import importlib
import io
import itertools
import logging
import operator
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from functools import lru_cache, partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    TracebackType,
)
from typing import Any, NamedTuple

import numpy as np
from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.lang.flow import hidden
from nvdsl.lang.flow.state import UNBOUND, Slot, built_in_base, same
from nvdsl.lang.protocols import Handle
from nvdsl.lang.syntax.source import is_users
from nvdsl.lang.trace import current
from nvdsl.lang.values.number import LITERALS

# What these hold never changes, or is no concern of a kernel's.
_INERT = (
    *(ir.Value, str, bytes, range, type(None), np.dtype, np.ufunc, *LITERALS),
    *(CodeType, FrameType, TracebackType, MemberDescriptorType, GetSetDescriptorType),
    *(logging.Logger, logging.Handler),
)
_CACHED_FUNCTION = type(lru_cache(len))
_CONTAINER_METHODS = ("__contains__", "__len__", "__iter__", "__bool__")


class _Mentions(NamedTuple):
    globals: tuple[str, ...]
    imports: tuple[str, ...]
    names: frozenset[str]  # any of which may be a module's attribute


_GLOBAL_OPS = {dis.opmap[f"{verb}_GLOBAL"] for verb in ("STORE", "DELETE")} | {
    dis.opmap["LOAD_NAME"]
}


@lru_cache(maxsize=4096)
def _mentions(code: CodeType) -> _Mentions:
    """`co_names` alone would take `thread_id.x` for a use of the global `x`."""
    variables, imports, high = [], [], 0
    # Several times faster than dis.get_instructions.
    for op, low in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        argument = high | low
        high = argument << 8 if op == dis.EXTENDED_ARG else 0
        if op == dis.opmap["LOAD_GLOBAL"]:
            variables.append(code.co_names[argument >> 1])
        elif op in _GLOBAL_OPS:
            variables.append(code.co_names[argument])
        elif op == dis.opmap["IMPORT_NAME"]:
            imports.append(code.co_names[argument])
    names = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
    for inner in (_mentions(c) for c in code.co_consts if isinstance(c, CodeType)):
        variables += inner.globals
        imports += inner.imports
        names |= inner.names
    return _Mentions(tuple(dict.fromkeys(variables)), tuple(imports), frozenset(names))


@hidden.remembered
def is_tracers(item: type | ModuleType) -> bool:
    """Whether a class or module is nvdsl's or MLIR's, whose objects answer for their own state."""
    module = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return str(module).partition(".")[0] in ("nvdsl", "mlir") and not is_users(item)


def attributes(item: object) -> dict[str, object] | None:
    try:
        found = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


def _referents(item: object) -> list[object]:
    """What an object written in C refers to, apart from its class and attributes."""
    own = attributes(item)  # asked for first, since that may create them
    return [x for x in gc.get_referents(item) if x is not own and x is not type(item)]


class _Table(NamedTuple):
    """A dict or class, which may gain and lose keys."""

    holder: dict[object, object] | type
    before: dict[object, object]
    name: str
    owner: object

    def slot(self, key: object) -> Slot:
        is_dict = self.owner is None and isinstance(self.holder, dict)
        name = f"{self.name}[{key!r}]" if is_dict else f"{self.name}.{key}".lstrip(".")
        return Slot(self.holder, key, name, self.owner)


def _entries(holder: dict[object, object] | type) -> dict[object, object]:
    if isinstance(holder, type):
        return {k: v for k, v in vars(holder).items() if not k.startswith(("__", "_abc"))}
    return holder.copy() if type(holder) is dict else dict(built_in_base(holder).items(holder))


class Snapshot:
    """Everything that some functions and named values can reach, as it stands now.

    What only the slots `ignoring` lead to is left out. So is what only the iterator `stepping`
    can reach, so that it may advance.
    """

    def __init__(
        self,
        *functions: object,
        named: Iterable[tuple[str, object]] = (),
        ignoring: Iterable[Slot] = (),
        stepping: object = None,
    ) -> None:
        self.values: dict[Slot, object] = {slot: slot.get() for slot in ignoring}
        self.reached: dict[int, tuple[object, str]] = {}  # by id, with a name
        self.sealed: set[int] = set()  # what is read by code that nvdsl does not rewrite
        self.large_arrays: list[np.ndarray] = []
        self._tables: dict[int, _Table] = {}
        self._lengths: list[tuple[list[object] | deque[object], int]] = []
        self._hidden: list[tuple[object, object, list[object]]] = []
        self._makeups: list[tuple[object, list[object]]] = []
        self._caches: list[tuple[Any, int]] = []  # of the user's functions, with their misses
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()
        self._pending = deque((function, "") for function in functions)
        self._pending += [(item, name) for name, item in named]
        self._stepping: set[int] = set()
        if stepping is not None:
            self._step(stepping)
        while self._pending:
            self._visit(*self._pending.popleft())
            for module in () if self._pending else self._modules:
                if module is np and "random" in self._names:
                    importlib.import_module("numpy.random")  # NumPy would at its first use
                for name in sorted(self._names & vars(module).keys()):
                    self._watch(Slot(vars(module), name, f"{module.__name__}.{name}", module))

    def _step(self, item: object) -> None:
        """Reach what an iterator shares with other code: its functions' closures and globals."""
        if id(item) in self._stepping:
            return
        if isinstance(item, Iterator) or type(item) is tuple:
            self._stepping.add(id(item))
            if hidden.native_base(type(item)) is object:
                self._pending.append((type(item), ""))
            for part in _referents(item):
                self._step(part)
        elif isinstance(item, (FunctionType, MethodType, partial)):
            self._pending.append((item, ""))

    def _watch(self, slot: Slot) -> None:
        if slot not in self.values:
            self.values[slot] = item = slot.get()
            if not isinstance(item, _INERT):
                self._pending.append((item, slot.name))

    def _watch_table(
        self, holder: dict | type, name: str, owner: object = None, *, follow: bool = True
    ) -> None:
        if id(holder) not in self._tables:
            table = self._tables[id(holder)] = _Table(holder, _entries(holder), name, owner)
            for key in table.before if follow else ():
                self._watch(table.slot(key))

    def _reach(self, items: Iterable[object], name: str) -> None:
        self._pending += [(item, name) for item in items if not isinstance(item, _INERT)]

    def _visit(self, item: object, name: str) -> None:
        if id(item) in self.reached or item is UNBOUND:
            return
        self.reached[id(item)] = item, name
        kind = type(item)
        if kind in weakref.ProxyTypes:
            self._reach([item.__reduce_ex__.__self__], name)  # type: ignore[attr-defined]
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, (MethodType, BuiltinFunctionType)):
            self._reach([item.__self__, getattr(item, "__func__", None)], name)
            if item.__module__ == "torch":
                self._reach([sys.modules["torch"]], "torch")
        elif isinstance(item, CellType):
            self._watch(Slot(item, None, name))
        elif isinstance(item, type):
            self._visit_class(item)
        elif isinstance(item, ModuleType):
            self._visit_module(item)
        elif isinstance(item, Handle) and not is_users(kind):
            for attribute in item.run_time_fields:
                self._watch(Slot(vars(item), attribute, name, item))
        elif isinstance(item, _CACHED_FUNCTION):
            self._visit_cache(item, name)
        elif is_tracers(kind) and not isinstance(item, tuple):
            self._reach([(attributes(item) or {}).get("__wrapped__")], name)
        elif not isinstance(item, _INERT):
            self._visit_contents(item, name)
            self._visit_attributes(item, name)

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(Slot(cell, None, name))
        if not is_users(function):
            return
        self._makeups.append((function, _makeup(function)))
        self._reach(function.__defaults__ or (), "a default")
        self._reach((function.__kwdefaults__ or {}).values(), "a default")
        self._watch_table(vars(function), function.__name__, function)
        mentions, scope = _mentions(code), function.__globals__
        self._names |= mentions.names
        self._reach((sys.modules.get(m.partition(".")[0]) for m in mentions.imports), "")
        self._reach(map(sys.modules.get, mentions.imports), "")
        if not mentions.names.isdisjoint(("globals", "modules", "exec")):
            self._watch_table(scope, "", function, follow=False)
        for name in mentions.globals:
            self._watch(Slot(scope, name, name, function))

    def _visit_cache(self, cached: Any, name: str) -> None:
        """A cache may grow, as long as filling it has no other effect."""
        self._reach([function := cached.__wrapped__], name)
        if isinstance(function, FunctionType) and is_users(function):
            self._caches.append((cached, cached.cache_info().misses))
            for part in _referents(cached):
                self._reach(part.values() if type(part) is dict else [part], f"{name}(...)")

    def _visit_class(self, cls: type) -> None:
        if not hidden.is_mutable_class(cls) or is_tracers(cls):
            return
        self._watch_table(cls, cls.__name__, follow=is_users(cls))
        self._reach([*cls.__bases__, type(cls)], "")
        if is_users(cls):
            special = (member for key, member in vars(cls).items() if key.startswith("__"))
            self._reach((x for x in special if isinstance(x, (FunctionType, staticmethod))), "")

    def _visit_module(self, module: ModuleType) -> None:
        if is_tracers(module) or module.__name__ == "builtins":
            return
        self._modules.append(module)
        self._watch_table(vars(module), module.__name__, module, follow=False)
        if module.__name__ == "torch":
            self._reach([module.default_generator], "torch.default_generator")

    def _visit_contents(self, item: object, name: str) -> None:
        if isinstance(item, tuple):
            self._pending += [(x, f"{name}[{i}]") for i, x in enumerate(tuple.__iter__(item))]
        elif isinstance(item, dict):
            if item is not sys.modules:
                self._watch_table(item, name)
                self._reach(dict.keys(item), name)
            if isinstance(item, defaultdict):
                self._reach([item.default_factory], name)
        elif isinstance(item, (list, deque)):
            self._lengths.append((item, length := built_in_base(item).__len__(item)))
            for i in range(length):
                self._watch(Slot(item, i, f"{name}[{i}]"))
        elif isinstance(item, weakref.ref):
            self._reach([item()], name)
        elif hidden.native_base(type(item)) is not object and id(item) not in self._stepping:
            parts = _parts(item)
            self._hidden.append((item, hidden.hidden_state(item), parts))
            self._reach(parts, name)
            if hidden.is_large(item):
                self.large_arrays.append(item)

    def _visit_attributes(self, item: object, name: str) -> None:
        kind = type(item)
        self._reach([kind], name)
        self._makeups.append((item, _makeup(item)))
        if (own := attributes(item)) is not None:
            self._watch_table(own, name, item)
        slots = [Slot(item, member, f"{name}.{member.__name__}") for member in members(kind)]
        for slot in slots:
            self._watch(slot)
        if hides_its_dicts(kind):
            self.sealed.update(map(id, [*(own or {}).values(), *map(Slot.get, slots)]))
            self.sealed.add(id(item))

    def changes(self) -> dict[Slot, object]:
        """The new value of each slot that has one. Any other change is refused."""
        for sequence, length in self._lengths:
            if built_in_base(sequence).__len__(sequence) != length:
                raise self._refusal(sequence, "is resized")
        for item, state, parts in self._hidden:
            if hidden.hidden_state(item) != state or not _identical(parts, _parts(item)):
                raise self._refusal(item, "is changed")
        for item, makeup in self._makeups:
            if not _identical(makeup, _makeup(item)):
                raise self._refusal(item, "is changed")
        changed = self.changed_slots()
        for cached, misses in self._caches:
            if cached.cache_info().misses != misses:
                self._require_fresh(cached, changed)
        return changed

    def _require_fresh(self, cached: Any, changed: dict[Slot, object]) -> None:
        """A new entry is there on every path, so what it was computed from must not change."""
        inputs, hits = Snapshot(cached.__wrapped__), cached.cache_info().hits
        refusal = self._refusal(cached, "caches a function whose state changes, and is filled")
        if not changed.keys().isdisjoint(inputs.values):
            raise refusal

        def check(failure: type[BaseException] | None, *_: object) -> None:
            if failure is None and cached.cache_info().hits != hits and inputs.changed_slots():
                raise refusal

        current().closing.push(check)

    def changed_slots(self) -> dict[Slot, object]:
        for table in self._tables.values():
            now = _entries(table.holder)
            if not _identical([*now, *now.values()], [*table.before, *table.before.values()]):
                for key in {**table.before, **now}:
                    if not _is_housekeeping(table, key, now.get(key)):
                        self.values.setdefault(table.slot(key), table.before.get(key, UNBOUND))
        changed = {}
        for slot, old in self.values.items():
            if (new := slot.get()) is old:
                continue
            if not same(old, new):
                changed[slot] = new
            elif dataclasses.is_dataclass(old) and is_users(type(old)):  # only `is` could tell
                current().copies.update({id(old): (old, None), id(new): (new, None)})
        return changed

    def _refusal(self, item: object, how: str) -> TraceError:
        name = self.reached[id(item)][1]
        if isinstance(item, Iterator) and not hasattr(item, "write"):
            return TraceError(
                f"a Python iterator cannot advance inside a run-time branch or loop, as `{name}` "
                "does; index an nv.local array instead"
            )
        return hidden.changed_in_place(f"the {type(item).__name__} `{name}` {how}")

    def key_orders(self) -> dict[int, tuple[object, list[object]]]:
        """By id, each dict whose keys are not as they were, and those keys."""
        dicts = (t for t in self._tables.values() if t.owner is None and isinstance(t.holder, dict))
        orders = ((table, list(_entries(table.holder))) for table in dicts)
        return {id(t.holder): (t.holder, keys) for t, keys in orders if keys != list(t.before)}

    def restore(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if slot.get() is not self.values[slot]:
                slot.set(self.values[slot])
        for address, (holder, _) in self.key_orders().items():
            reorder(holder, self._tables[address].before)


def reorder(table: object, keys: Iterable[object]) -> None:
    for slot in (Slot(table, key, "") for key in keys):
        item = slot.get()
        slot.set(UNBOUND)
        slot.set(item)


def _identical(a: list[object], b: list[object]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _makeup(item: object) -> list[object]:
    """What an object or function is made of, which can be replaced though it is in no table."""
    if not isinstance(item, FunctionType):
        return [type(item), attributes(item)]
    keywords = (item.__kwdefaults__ or {}).values()
    return [item.__code__, item.__defaults__, *keywords]


def _parts(item: object) -> list[object]:
    if isinstance(item, ContextVar):
        return [item.get(None)]
    if isinstance(item, np.ndarray):
        return [item.base, *(item.flat if item.dtype == object else ())]
    if isinstance(item, io.IOBase) or type(item) is SimpleNamespace:
        return []
    parts = _referents(item)
    # Some iterators fill one tuple again and again.
    tuples = [x for x in parts if type(x) is tuple and isinstance(item, Iterator)]
    return [*parts, *itertools.chain(*tuples)]


@hidden.remembered
def members(cls: type) -> list[MemberDescriptorType]:
    slotted = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [x for table in slotted for x in table.values() if isinstance(x, MemberDescriptorType)]


@hidden.remembered
def hides_its_dicts(cls: type) -> bool:
    """Whether a class answers `in` or `len` by code of its own, as `UserDict` does."""
    if cls.__module__ == "argparse":
        return False
    return any(isinstance(getattr(cls, name, None), FunctionType) for name in _CONTAINER_METHODS)


def _is_housekeeping(table: _Table, key: object, value: object) -> bool:
    """Whether a new attribute is an import, or something that a library keeps for itself."""
    if key in table.before or not isinstance(key, str):
        return False
    if isinstance(table.owner, ModuleType):
        return isinstance(value, ModuleType) or key.startswith("__") or not is_users(table.owner)
    kind = table.holder if isinstance(table.holder, type) else type(table.owner)
    is_plain = kind in (type(None), FunctionType, SimpleNamespace) or kind.__module__ == "argparse"
    return key.startswith("_") and not is_plain and not is_users(kind)
