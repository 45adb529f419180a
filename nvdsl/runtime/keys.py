"""Dictionary keys for calls: equal only if the calls would do the same."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from nvdsl import settings
from nvdsl.dtypes import DType
from nvdsl.errors import ArgumentError
from nvdsl.runtime.adapters import library_of, library_of_class

_EXACT = frozenset({int, bool, str, bytes, type(None), DType, range})


class _Identity:
    """Compares by identity, and keeps its object alive so that the id is not used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def constant_key(value: Any, name: str = "", _inside: tuple[int, ...] = ()) -> Hashable:
    """A key for a compile-time value. It tells 1 from 1.0 and True, and 0.0 from -0.0.

    Functions are equal if their code and captures are, so a lambda that is written in a call does
    not compile each time.
    """
    kind: Any = type(value)
    if kind in _EXACT:
        return kind, value
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if isinstance(value, (float, complex)):
        return kind, repr(value)
    if id(value) in _inside:
        return _inside.index(id(value))
    parts: Any
    if isinstance(value, (tuple, list, set, frozenset)):
        parts = value
    elif isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, slice):
        parts = value.start, value.stop, value.step
    elif kind is FunctionType:
        captures = [_captured(cell) for cell in value.__closure__ or ()]
        home = _Identity(value.__globals__)
        parts = value.__code__, home, value.__defaults__, value.__kwdefaults__, *captures
    elif kind is MethodType:
        parts = value.__func__, value.__self__
    elif kind is partial:
        parts = value.func, value.args, value.keywords
    elif dataclasses.is_dataclass(kind):
        parts = [getattr(value, field.name) for field in dataclasses.fields(kind)]
    elif library_of(value) and not _inside:
        raise ArgumentError(
            f"{name} is an array passed by keyword, but keywords are compile-time constants; "
            "pass it by position"
        )
    else:
        by_value = isinstance(value, Hashable) and not library_of(value)
        return kind, value if by_value else _Identity(value)
    inside = (*_inside, id(value))
    return kind, tuple([constant_key(part, name, inside) for part in parts])


def _captured(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet bound
        return ...


def _torch_key(x: Any) -> Hashable:
    return x.data_ptr(), x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg()


def _cupy_key(x: Any) -> Hashable:
    data = x.data
    return data.ptr, x.shape, x.strides, x.dtype, data.device_id


def _sequence_key(values: Any) -> Hashable:
    return type(values), *[_KEYS[type(value)](value) for value in values]


def _no_key(value: Any) -> Hashable:
    raise LookupError


class _KeyMakers(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, kind: Any) -> Callable[[Any], Hashable]:
        library = library_of_class(kind)
        maker: Callable[[Any], Hashable] = constant_key
        if library is not None:
            maker = {"torch": _torch_key, "cupy": _cupy_key}.get(library, _no_key)
        elif issubclass(kind, (tuple, list)):
            maker = _sequence_key
        self[kind] = maker
        return maker


_KEYS = _KeyMakers({float: float.hex})


def call_key(args: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable | None:
    """A key that covers addresses and scalar values too; None if an array has no cheap one.

    This is most of what a repeated call costs beyond its launch.
    """
    key = settings.call_settings()
    try:
        for value in args:
            key.append(_KEYS[type(value)](value))
        if keywords:
            for name, value in keywords.items():
                key.append((name, _KEYS[type(value)](value)))
    except (LookupError, RuntimeError):  # the full path explains a tensor that has no storage
        return None
    return tuple(key)
