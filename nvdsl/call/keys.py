"""Dictionary keys for compile-time values."""

from __future__ import annotations

import dataclasses
import re
import struct
from collections import deque
from collections.abc import Callable, Hashable
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from nvdsl.call import objects
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import ArgumentError
from nvdsl.runtime.libraries.adapters import library_of

EXACT = frozenset({int, bool, str, bytes, type(None), DType})
_OTHER_ATOMS = (float, complex, range, Decimal, re.Pattern, type(...), type(NotImplemented))
_DEEPEST = 32  # below this, objects are keyed by identity


class _Identity:
    """Compares by identity, and keeps its object alive so that the id is not used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def is_atom(value: object) -> bool:
    """Whether `value` cannot change, and its key spells it out."""
    kind: type = type(value)
    return _is_atomic(kind)


@lru_cache(maxsize=1024)
def _is_atomic(kind: type) -> bool:
    if kind in EXACT or kind in _OTHER_ATOMS:
        return True
    if kind.__module__ == "torch":
        return kind.__name__ in ("dtype", "device", "Size")
    is_numpys = issubclass(kind, (np.generic, np.dtype)) and not issubclass(kind, np.void)
    return is_numpys and objects.is_native(kind)


def _is_own_record(value: object) -> bool:
    """Whether it is a frozen dataclass of nvdsl's, which its fields settle."""
    kind = type(value)
    options = getattr(kind, "__dataclass_params__", None)
    return bool(options and options.frozen and options.eq and kind.__module__.startswith("nvdsl."))


def parts_of(value: Any) -> dict[str, object] | None:
    """All that a tuple or one of nvdsl's records holds, by the source that selects it."""
    if isinstance(value, tuple) and not type(value).__dictoffset__:
        return {f"[{position}]": item for position, item in enumerate(value)}
    if _is_own_record(value):
        return {f".{each.name}": getattr(value, each.name) for each in dataclasses.fields(value)}
    return None


def keyword_outline(value: object) -> object:
    """As `Signature.outline`, for a keyword."""
    if isinstance(value, FunctionType):
        return value.__code__
    try:
        return hash(value) if is_atom(value) or _is_own_record(value) else None
    except TypeError:
        return None


def is_keyed_by_contents(value: object) -> bool:
    """Whether another object can have its key, atoms and functions aside."""
    kind: type = type(value)
    return not _is_atomic(kind) and _state_reader(kind) is not None


def _atom_key(value: object) -> Hashable:
    if isinstance(value, np.generic):
        return value.dtype.str, value.tobytes()
    if isinstance(value, (float, complex)):
        return struct.pack("dd", value.real, value.imag)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    return repr(value)


def constant_key(value: Any, name: str = "", _inside: tuple[int, ...] = ()) -> Hashable:
    """A key for a compile-time value. It tells 1 from 1.0 and True, and 0.0 from -0.0.

    No `__eq__` is believed, since a trace may read what it ignores. An object that has one is keyed
    by all that it holds, and any other by identity, which leaves its state to the guard. Functions
    are equal if their code and captures are, so a lambda that is written in a call is traced once.
    """
    kind: Any = type(value)
    if kind in EXACT or kind is type:
        return kind, value
    if _is_atomic(kind):
        return kind, _atom_key(value)
    if id(value) in _inside:
        return _inside.index(id(value))
    parts: Any
    if kind is tuple or kind is list:
        parts = value
    elif kind is FunctionType:
        captures = [_captured(cell) for cell in value.__closure__ or ()]
        extras = value.__name__, value.__defaults__, value.__kwdefaults__, value.__dict__ or None
        inside = (*_inside, id(value))
        held = [constant_key(part, name, inside) for part in (*extras, *captures)]
        return kind, value.__code__, _Identity(value.__globals__), *held
    elif kind is MethodType:
        parts = value.__func__, value.__self__
    elif kind is BuiltinFunctionType:  # equal if they are bound to the same object
        return kind, value
    elif kind is slice:
        parts = value.start, value.stop, value.step
    elif kind is partial:
        parts = value.func, value.args, value.keywords, value.__dict__
    elif library_of(value) and not _inside:
        raise ArgumentError(
            f"{name} is an array passed by keyword, but keywords are compile-time constants; "
            "pass it by position"
        )
    elif (reader := _state_reader(kind)) and len(_inside) < _DEEPEST:
        parts = reader(value)
    else:
        return kind, _Identity(value)
    inside = (*_inside, id(value))
    return kind, tuple([constant_key(part, name, inside) for part in parts])


@lru_cache(maxsize=1024)
def _state_reader(kind: type) -> Callable[[Any], list[object]] | None:
    """Lists all that an instance holds. None if instances are told apart by identity."""
    has_equality = any("__eq__" in vars(base) for base in kind.__mro__[:-1])
    if not has_equality or issubclass(kind, Enum) or objects.hides_state(kind):
        return None
    if kind.__module__.startswith("nvdsl.") and dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]  # without cached properties
        return lambda value: [getattr(value, name) for name in names]
    container, slots = objects.base_among(kind, objects.CONTAINERS), objects.slots_of(kind)
    is_scalar = objects.base_among(kind, objects.SCALARS) is not None

    def read(value: Any) -> list[object]:
        items = objects.items_in(value, container) if container else []
        if issubclass(kind, dict):
            items += [dict.get(value, key) for key in items]
        elif issubclass(kind, deque):
            items.append(value.maxlen)
        elif is_scalar:
            items.append(objects.scalar_in(value))
        attributes = objects.attributes_of(value)
        in_slots = [objects.in_slot(slot, value) for slot in slots]
        return [len(items), *items, *in_slots, *attributes, *attributes.values()]

    return read


def _captured(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet bound
        return ...
