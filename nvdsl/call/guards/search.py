"""Follow everything that a function can read, without running any of the user's code.

The search is static. It starts from the globals, closure values, defaults and imports that the
code names. Where the code only takes attributes of a value, it follows those. Where it may do
anything with it, it follows the items, the operators, and every attribute that any of the code
mentions. It may so guard more than a trace read, which costs only another trace.
"""

from __future__ import annotations

import abc
import contextvars
import dataclasses
import enum
import functools
import gc
import hashlib
import itertools
import logging
import operator
import os
import sys
import types
from collections import deque
from collections.abc import Mapping
from importlib.util import resolve_name
from types import FunctionType, ModuleType
from typing import NamedTuple, cast, get_args, get_origin

import numpy as np

from nvdsl.call import objects
from nvdsl.call.guards import libraries
from nvdsl.call.guards.attributes import WRAPPERS, Attributes, use_of_self
from nvdsl.call.guards.conditions import (
    BUFFERS,
    MAX_ARRAY_BYTES,
    Item,
    Unprovable,
    buffer_state,
    same_objects,
)
from nvdsl.call.guards.libraries import is_users
from nvdsl.call.guards.uses import IDENTITY, WHOLE, Import, Use, by_first_name, uses_in
from nvdsl.call.keys import constant_key, is_atom, is_keyed_by_contents
from nvdsl.call.objects import MISSING, class_attribute
from nvdsl.core import settings
from nvdsl.runtime.libraries.adapters import library_of

FUNCTION = "the function"  # the root that takes the others as its keywords

_METADATA = frozenset(
    "shape dtype ndim dim size strides stride itemsize nbytes numel device is_cuda".split()
)
_LOGGING = frozenset("debug info warning error exception critical log".split())
_FEW_ITEMS = 16
_LRU_CACHE = type(functools.cache(len))
_NATIVE_METHODS = (
    types.WrapperDescriptorType,
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    type(vars(NamedTuple("Pair", [("first", int)]))["first"]),
)
# Their instances are fixed, or are run-time values that an earlier trace left behind.
_TRACED_MODULES = ("mlir.", "nvdsl.lang.")
_INERT = (object, types.GenericAlias, types.UnionType)


def _use_of_keyword(function: object, name: str) -> Use:
    if type(function) is FunctionType:
        code = function.__code__
        end = code.co_argcount + code.co_kwonlyargcount
        if name in code.co_varnames[code.co_posonlyargcount : end]:
            is_read = not libraries.is_library(function.__globals__.get("__name__"))
            return uses_in(code).variables.get(name, frozenset()) if is_read else WHOLE
    return WHOLE


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet bound
        return MISSING


class GuardSearch(Attributes):
    """With `fixed_caches`, a new entry in an `lru_cache` counts as a change."""

    def __init__(self, fixed_caches: bool) -> None:
        super().__init__()
        self._fixed_caches = fixed_caches
        self._catches = self._compares_identity = False

    def run(self, roots: Mapping[str, object]) -> None:
        for name, value in roots.items():
            self._reach(value, _use_of_keyword(roots.get(FUNCTION), name), name)
        try:
            self._settle()
            # What only caches hold comes last, so that it leaves the facts as they are.
            known = len(self.facts)
            while self._cached:
                self._pending, self._cached = self._cached, deque()
                self._settle()
            del self.facts[known:]
        except Unprovable:
            raise
        except Exception as error:
            raise Unprovable(f"`{self._item.label}` cannot be inspected: {error!r}") from error
        if self._reflects or self._catches:
            for table, names in self._absent.items():
                self.require_absent(table, names)
        if self._compares_identity:
            self._refuse_twins(roots)

    def _refuse_twins(self, roots: Mapping[str, object]) -> None:
        """`config is DEFAULT` tells apart two keywords that share a key."""
        for name, root in roots.items():
            if is_keyed_by_contents(root):
                alike = (each for each in self._captured if type(each) is type(root))
                if constant_key(root) in map(constant_key, alike):
                    raise Unprovable(f"`is` may tell `{name}` from an equal value")

    def _settle(self) -> None:
        while self._pending:
            while self._pending:
                self._item = value, use, _ = self._pending.popleft()
                before = self._visited.get(id(value))
                if before is None or not use <= before:
                    self._visited[id(value)] = use | (before or use)
                    self.facts.append(self.spelled(value))
                    self._visit(value, use)
            # Newly found code may name more attributes of the objects found before it.
            for item in self._escaped:
                self._item = item
                unnamed = {(name,) for name in self._unnamed(item.value)}
                self._follow(item.value, self._mentioned | unnamed)

    def _visit(self, value: object, use: Use) -> None:
        kind = type(value)
        if is_atom(value) or use <= {(IDENTITY,)}:
            self.facts.append(kind.__qualname__)
        elif value is sys.stdout or value is sys.stderr:
            return
        elif value is os.environ or value is os.getenv:
            environment = settings.ENVIRONMENT
            self.require(f"{self.name(environment)} == {self.name(dict(environment))}")
            self.is_portable = False
        elif type(value) is FunctionType:
            self._visit_function(value, use)
        elif type(value) is types.MethodType:
            self._reach(value.__func__, WHOLE)
            self._reach(value.__self__, use_of_self(value.__func__) if () in use else WHOLE)
        elif type(value) is types.BuiltinFunctionType:
            self._visit_builtin(value)
        elif kind in WRAPPERS:
            for part in WRAPPERS[kind]:
                self._reach(getattr(value, part), WHOLE)
            if kind is functools.partial:
                self._visit_attributes(value, use)
        elif kind in _NATIVE_METHODS:
            self._refuse_unbound(getattr(value, "__objclass__", object))
            self._reflects |= getattr(value, "__name__", "") in libraries.REFLECTION
            self.facts.append(getattr(value, "__qualname__", None))
        elif kind in (operator.itemgetter, operator.attrgetter):
            self._require_pure("operator", kind.__name__)
            self._reach(value.__reduce__()[1], WHOLE)
        elif kind is _LRU_CACHE:
            self._visit_cache(value)
            self._follow_own(value, use)
        elif issubclass(kind, ModuleType):
            name = objects.attributes_of(value).get("__name__")
            if libraries.is_trusted(name):
                self.facts.append(name)
            else:
                self._reach(kind, use & WHOLE)
                self._visit_attributes(value, use)
        elif issubclass(kind, type):
            self._visit_class(cast(type, value), use)
        elif library_of(value) or kind in BUFFERS:
            self._visit_array(value, use)
        elif type(value) is contextvars.ContextVar:
            place = f"{self.name(value)}.get({self.name(MISSING)})"
            self._watch(place, value.get(MISSING), WHOLE)
        elif kind is types.MappingProxyType:
            self._reach(gc.get_referents(value)[0], WHOLE)
        elif kind in _INERT or kind.__module__ == "typing":
            self.facts.append(kind.__qualname__)
            for argument in (get_origin(value), *get_args(value)):
                self._reach(argument, WHOLE)
        elif kind.__module__.startswith(_TRACED_MODULES):
            self.facts.append(kind.__qualname__)
            self.is_portable = False
        elif not self._visit_library_object(value, use):
            self._visit_instance(value, use)

    def _visit_builtin(self, function: types.BuiltinFunctionType) -> None:
        owner = function.__self__
        if owner is None or type(owner) is ModuleType:
            self._require_pure(function.__module__, function.__name__)
        else:  # such as `table.get`
            self._reflects |= function.__name__ in libraries.REFLECTION
            self._reach(owner, frozenset({(function.__name__,)}), function.__name__)

    def _visit_function(self, function: FunctionType, use: Use) -> None:
        code, table, own = function.__code__, function.__globals__, self.name(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if libraries.is_library(module := table.get("__name__")):
            self._require_pure(module, code.co_name)
            # A library's decorator may hold the user's function. nvdsl's hold memos besides.
            held = [*map(_contents, cells.values())]
            if "__wrapped__" in vars(function) and libraries.is_trusted(module):
                held = [vars(function)["__wrapped__"]]
            for each in held:
                self._reach(each, WHOLE)
            self._follow_own(function, use)
            return
        uses = uses_in(code)
        self.facts.append(uses.digest)
        self.require_same(f"{own}.__code__", code)
        for part in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, part):
                self._watch(f"{own}.{part}", defaults, WHOLE, f"a default of {code.co_name}")
        for name, cell in cells.items():
            if (value := _contents(cell)) is MISSING:
                self.require_same(self.call(_contents, self.name(cell)), MISSING)
            elif name in uses.variables:
                self._watch(f"{self.name(cell)}.cell_contents", value, uses.variables[name], name)
        for name, read in uses.globals.items():
            self._watch_global(function, name, read)
        for imported in uses.imports:
            self._watch_import(imported, table.get("__package__"))
        names = {path[0] for path in uses.attributes}
        if found := names & libraries.INTROSPECTION:
            raise self._refuse(f"reads {min(found)}")
        self._mentioned |= uses.attributes
        self._reflects |= uses.matches_classes or not names.isdisjoint(libraries.REFLECTION)
        self._catches |= uses.catches
        self._compares_identity |= uses.compares_identity
        self._visit_attributes(function, use)

    def _watch_global(self, function: FunctionType, name: str, use: Use) -> None:
        builtins = function.__builtins__  # type: ignore[attr-defined]
        for table in (function.__globals__, builtins):
            value = dict.get(table, name, MISSING)
            if value is MISSING:
                self.require_absent(self.name(table), [name])
            elif table is builtins and type(value) in (type, types.BuiltinFunctionType):
                return self._reach(value, use, name)
            else:
                return self._watch(f"{self.name(table)}[{name!r}]", value, use, name)

    def _watch_import(self, imported: Import, package: str | None) -> None:
        name = resolve_name("." * imported.level + imported.module, package)
        given = name.partition(".")[0] if imported.gives_package else name
        if libraries.is_trusted(name):
            return
        if sys.modules.get(name) is None:
            self.require(f"{self.name(sys.modules)}.get({name!r}) is None")
            self.is_portable = False
        else:
            place = f"{self.name(sys.modules)}[{given!r}]"
            self._watch(place, sys.modules[given], imported.use, given)
            # A name that is missing may be a module which has not been read yet.
            names = objects.attributes_of(sys.modules[given]).keys()
            self.is_portable &= by_first_name(imported.use).keys() <= names

    def _visit_cache(self, cache: object) -> None:
        """Its entries outlive what they were computed from, and may be changed in place."""
        attributes = objects.attributes_of(cache)
        function = attributes["__wrapped__"]
        self._reach(function, WHOLE)
        if type(function) is FunctionType and libraries.is_trusted(function.__module__):
            return
        held = [each for each in gc.get_referents(cache) if each is not attributes]
        # The table comes after the keys and results that a bounded cache lists.
        table = [each for each in held if type(each) is dict][-1]
        own = self.name(table)
        if self._fixed_caches:
            self.require(f"len({own}) == {len(table)}")
        is_bounded = attributes["cache_parameters"]()["maxsize"] is not None  # type: ignore[operator]
        for key, entry in table.items():
            if is_bounded:
                self.require_same(f"{own}[{self.name(key)}]", entry)
            else:
                self._watch_cached(f"{own}[{self.name(key)}]", entry)
        if is_bounded:
            keys = set(map(id, table))
            results = [after for key, after in itertools.pairwise(held) if id(key) in keys]
            self._cached += [Item(result, WHOLE, self._item.label) for result in results]

    def _visit_array(self, value: object, use: Use) -> None:
        own, names = self.name(value), by_first_name(use)
        if library_of(value) and () not in use and names.keys() <= _METADATA:
            for name in names:
                found = getattr(value, name)
                place = f"{own}.{name}()" if callable(found) else f"{own}.{name}"
                found = found() if callable(found) else found
                self.require(f"{place} == {self.name(found)}")
                self.facts.append((name, repr(found)))
        elif type(value) not in BUFFERS or np.asarray(value).dtype.hasobject:
            raise self._refuse(f"is a {type(value).__name__}, whose elements cannot be compared")
        elif "flags" in names:
            raise self._refuse("is an array whose flags are read")
        elif np.asarray(value).nbytes > MAX_ARRAY_BYTES or "base" in names:
            raise self._refuse(f"may be an array of more than {MAX_ARRAY_BYTES:,} bytes")
        else:
            *layout, data = state = buffer_state(value)
            self.require(f"{self.call(buffer_state, own)} == {self.name(state)}")
            self.facts.append((layout, hashlib.sha256(data).hexdigest()))

    def _visit_library_object(self, value: object, use: Use) -> bool:
        """Those that need no search of their state."""
        kind, attributes = type(value), objects.attributes_of(value)
        if is_users(kind):
            return False
        if issubclass(kind, logging.Logger):
            return () not in use and by_first_name(use).keys() <= _LOGGING
        if libraries.is_trusted(kind.__module__):
            self.facts.append(kind.__qualname__)
            if "__wrapped__" in attributes:
                parts = [attributes["__wrapped__"], attributes.get("_configs")]
            elif dataclasses.is_dataclass(kind) and "__setattr__" in vars(kind):  # frozen
                parts = [getattr(value, field.name) for field in dataclasses.fields(kind)]
            else:
                return False
            for part in parts:
                self._reach(part, WHOLE)
            if "__wrapped__" in attributes:
                self._follow_own(value, use)
            return True
        if kind.__module__.startswith("numpy") and callable(value):  # a ufunc or the like
            name = getattr(value, "__name__", "")
            module = getattr(value, "__module__", "numpy")
            if objects.attributes_of(sys.modules.get(module)).get(name) is value:
                self._require_pure(module, name)
                return True
        return False

    def _visit_class(self, kind: type, use: Use) -> None:
        if not is_users(kind):
            self._require_pure(kind.__module__, kind.__qualname__)
            if by_first_name(use):
                self._refuse_unbound(kind)
            return
        self.facts.append(kind.__qualname__)
        self._require_bases(kind)
        if () in use:
            # It may be called, and an operator that it gains is named nowhere.
            for base in kind.__mro__:
                if is_users(base):
                    self.require(f"len({self.name(vars(base))}) == {len(vars(base))}")
                    self._reach(base, WHOLE)  # `super` finds what a subclass hides
                else:
                    self._require_pure(base.__module__, base.__qualname__)
            if issubclass(type(kind), abc.ABCMeta):  # `isinstance` asks what has been registered
                self.require(f"{self.call(abc.get_cache_token)} == {abc.get_cache_token()}")
                self._reflects |= bool(vars(kind).get("_is_runtime_protocol"))
            if type(kind) is not type:
                self._reach(type(kind), WHOLE)
            if issubclass(kind, enum.Enum):
                self._reach(tuple(vars(kind)["_member_map_"].values()), WHOLE)
        self._visit_attributes(kind, use)

    def _refuse_unbound(self, kind: type) -> None:
        """`cupy.ndarray.fill(x, 0)` asks nothing of `x`, so `replay` could not see it."""
        if kind.__module__.startswith("cupy"):
            raise self._refuse("gives a method of CuPy's that may use an array unseen")

    def _require_bases(self, kind: type) -> None:
        if kind.__bases__ != (object,) and is_users(kind):
            self.require_same(f"{self.name(kind)}.__mro__", kind.__mro__)

    def _visit_instance(self, value: object, use: Use) -> None:
        kind, own = type(value), self.name(value)
        self.facts.append((kind.__qualname__, self.spelled(kind), repr(objects.scalar_in(value))))
        if objects.hides_state(kind):
            raise self._refuse(f"is a {kind.__name__}, whose state cannot be compared")
        if type(class_attribute(kind, "__getattribute__")) is not types.WrapperDescriptorType:
            raise self._refuse("has a __getattribute__ of its own")
        if not objects.is_native(kind):
            self.require_same(f"type({own})", kind)
            self._require_bases(kind)
            if () in use:
                self._reach(kind, WHOLE)
        if base := objects.base_among(kind, objects.CONTAINERS):
            self._visit_items(value, base)
        if kind not in objects.CONTAINERS:
            self._visit_attributes(value, use)

    def _visit_items(self, value: object, base: type) -> None:
        own, items = self.name(value), objects.items_in(value, base)
        listed = f"[*{own}]"
        if type(value) is not base:
            listed = self.call(objects.items_in, own, self.name(base))
        self.facts.append(len(items))
        if type(value) is list and len(items) <= _FEW_ITEMS:
            self.require(f"len({own}) == {len(items)}")
            for position, item in enumerate(items):
                self.require_same(f"{own}[{position}]", item)
        elif base not in (tuple, frozenset):
            if all(type(item) is str for item in items):
                self.require(f"{listed} == {self.name(items)}")
            else:
                self.require(self.call(same_objects, listed, self.name(items)))
        if base in (set, frozenset):
            self.is_portable &= all(map(is_atom, items))
            items = sorted(items, key=lambda item: repr(item) if is_atom(item) else "")
        for item in items:
            self._reach(item, WHOLE)
            if issubclass(base, dict):
                key = self.name(item)
                place = f"{own}[{key}]" if type(value) is dict else f"dict.get({own}, {key})"
                self._watch(place, dict.get(cast(dict[object, object], value), item), WHOLE)
