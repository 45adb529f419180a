"""What an index or a slice selects."""

from __future__ import annotations

from types import EllipsisType
from typing import NamedTuple, TypeAlias

import numpy as np

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.emit.bounds import below
from nvdsl.lang.values.functions import maximum, minimum
from nvdsl.lang.values.namesakes import to_int
from nvdsl.lang.values.number import Integer, Number, form_of, known_value, where, whole

Index: TypeAlias = Integer | slice | EllipsisType | None
Key: TypeAlias = Index | tuple[Index, ...]


class Window(NamedTuple):
    """What an index selects along one axis."""

    start: Integer
    size: Integer
    step: int = 1
    kept: bool = True


def is_negated(index: object) -> bool:
    """Whether a run-time index is written to count from the end, as `-i` and `-1 - i` are."""
    if not isinstance(index, Number) or not index.dtype.is_integer or not index.form.terms:
        return False
    return index.form.constant <= 0 and all(factor < 0 for _, factor in index.form.terms)


def window(key: Index, extent: Integer, axis: int) -> Window:
    """Constants behave as in Python. Other run-time indices than negated ones do not wrap, and a
    slice whose size is static keeps that size, so it must lie inside the array."""
    if not isinstance(key, slice):
        if isinstance(key, bool) or not isinstance(key, Number):
            key = _constant_index(key, extent, axis)
        elif is_negated(key):
            key = where(key < 0, key + extent, key)
        return Window(key, 1, kept=False)
    step = 1 if key.step is None else known_value(key.step)
    if not step or not dtypes.i32.holds(step):
        raise TraceError(f"a slice's step must be a 32-bit constant, not 0; it is {key.step!r}")
    if not any(isinstance(x, Number) for x in (key.start, key.stop, extent)):
        chosen = range(extent)[key.start : key.stop : step]
        return Window(chosen.start if chosen else 0, len(chosen), step)

    def bound(given: Integer | None, default: Integer) -> Integer:
        if given is None:
            return default
        return given + extent if not isinstance(given, Number) and given < 0 else given

    start = bound(key.start, 0 if step > 0 else extent - 1)
    stop = bound(key.stop, extent if step > 0 else -1)
    length = form_of(stop) - form_of(start)
    if not length.terms:
        return Window(start, len(range(0, length.constant, step)), step)
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clipped(given: Integer, position: Integer) -> Integer:
        if isinstance(given, Number):
            # A distance needs a sign, and more than a few bits.
            given = to_int(whole(given, "a slice's bound"))
            position = where(given < 0, given + extent, given)
        elif isinstance(given, np.integer):
            position = bound(int(given), 0)
        return maximum(minimum(position, high), low)

    if key.stop is not None:
        stop = clipped(key.stop, stop)
    if key.start is not None:
        start = clipped(key.start, start)
    if key.start is None and key.stop is None and step == 1:
        return Window(0, extent)
    return Window(start, maximum(-((start - stop) // step), 0), step)


def bounded(index: Integer, extent: int) -> Integer:
    """`index`, for what is reached by address. The simulator checks it against `extent`."""
    if (
        not isinstance(index, Number)
        or not index.dtype.is_integer
        or known_value(index) is not None
    ):
        return index
    return Number(below(index, extent), index.dtype, index.form)


def bounded_window(key: Index, extent: int, axis: int) -> Window:
    chosen = window(key, extent, axis)
    return chosen._replace(
        start=bounded(chosen.start, extent + 1 - (known_value(chosen.size) or 1))
    )


def _constant_index(key: object, extent: Integer, axis: int) -> Integer:
    index = None if isinstance(key, bool) else known_value(key)
    if index is None:
        raise TraceError(f"an index must be an integer or a slice, not {key!r}")
    if isinstance(extent, int) and not -extent <= index < extent:
        raise TraceError(f"index {index} is out of bounds for axis {axis} of size {extent}")
    return index + extent if index < 0 else index


def full_key(key: Key, rank: int) -> list[Index]:
    """One index for each axis, with the `None`s left in."""
    keys: list[Index] = list(key) if isinstance(key, tuple) else [key]
    missing = rank - sum(k is not None and k is not Ellipsis for k in keys)
    if missing < 0:
        raise TraceError(f"{rank - missing} indices for an array of rank {rank}")
    at = next((i for i, k in enumerate(keys) if k is Ellipsis), len(keys))
    return keys[:at] + [slice(None)] * missing + keys[at + 1 :]
