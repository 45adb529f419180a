"""State that an object keeps outside its attributes and items, as most objects written in C do.

A run-time branch can neither undo nor merge a change to it, so all that is needed is to notice one.
"""

from __future__ import annotations

import ctypes
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import GeneratorType, ModuleType
from typing import TypeGuard, TypeVar

import numpy as np

from nvdsl.core.errors import TraceError

K = TypeVar("K")
V = TypeVar("V")
_COMPARED_BYTES = 1 << 16  # a larger array is made read-only instead
_WORD = ctypes.sizeof(ctypes.c_void_p)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_mutable_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def remembered(function: Callable[[K], V]) -> Callable[[K], V]:
    """A cache by class or module, which mypy does not take to be hashable."""
    return lru_cache(maxsize=4096)(function)


@remembered
def native_base(cls: type) -> type:
    """The nearest base class that has fields in C."""
    while cls.__base__ is not None and _is_written_in_python(cls, cls.__base__):
        cls = cls.__base__
    return cls


def _is_written_in_python(cls: type, base: type) -> bool:
    slots = vars(cls).get("__slots__", ())
    room = _WORD * (len(slots) + 2)  # with the dict and the list of weak references
    return is_mutable_class(cls) and cls.__basicsize__ <= base.__basicsize__ + room


def is_large(item: object) -> TypeGuard[np.ndarray]:
    """Whether to lock an array. NumPy may not unlock one whose memory is another library's."""
    if not isinstance(item, np.ndarray) or item.nbytes <= _COMPARED_BYTES:
        return False
    return item.base is None or (isinstance(item.base, np.ndarray) and item.base.base is None)


def hidden_state(item: object) -> object:
    """A value that compares unequal once `item` has changed."""
    if isinstance(item, np.ndarray):
        return item.shape, item.strides, item.dtype, is_large(item) or item.tobytes()
    if isinstance(item, set):
        return frozenset(item)
    if type(item).__name__ in ("HASH", "HMAC"):  # hashlib keeps its state behind a pointer
        return item.digest()  # type: ignore[attr-defined]
    if isinstance(item, GeneratorType):
        return item.gi_frame and item.gi_frame.f_lasti
    if isinstance(item, (io.StringIO, io.BytesIO)):
        return item.closed or (item.tell(), item.getvalue())
    if isinstance(item, io.IOBase):
        if item.closed or not item.readable() or item in (sys.stdout, sys.stderr):
            return None  # what is only written cannot come back as a number
        with suppress(OSError):
            return item.tell()
    if (torch := sys.modules.get("torch")) and isinstance(item, (torch.Tensor, torch.Generator)):
        return _torch_state(torch, item)
    with suppress(TypeError, ValueError, BufferError), memoryview(item) as buffer:  # type: ignore[arg-type]
        return buffer.tobytes()
    return _fields(item)


def _torch_state(torch: ModuleType, item: object) -> object:
    if isinstance(item, torch.Generator):
        return item.get_state().numpy().tobytes()
    assert isinstance(item, torch.Tensor)
    # A write through `.data` or `.numpy()` leaves the version as it was.
    is_plain = type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout is torch.strided
    contents = None
    if is_plain and item.is_cpu and item.is_contiguous() and 0 < item.nbytes <= _COMPARED_BYTES:
        contents = ctypes.string_at(item.data_ptr(), item.nbytes)
    return item.is_inference() or item._version, contents


def _fields(item: object) -> bytes | None:
    """Its C structure: for most iterators and generators of random numbers, nothing else tells."""
    cls = native_base(type(item))
    if cls.__hash__ not in (None, object.__hash__):
        return None  # it is hashed by value, so it is immutable, though it may cache that hash
    if callable(item):
        return None  # a `partial`, for one, notes how it is best called
    fields = bytearray(ctypes.string_at(id(item), cls.__basicsize__))
    for offset in (cls.__weakrefoffset__, cls.__dictoffset__):
        if offset > 0:
            fields[offset : offset + _WORD] = bytes(_WORD)
    return bytes(fields[object.__basicsize__ :])


def changed_in_place(what: str) -> TraceError:
    return TraceError(
        f"{what} inside a run-time branch or loop, whose body Python runs on every path, and not "
        "once for each turn; do that outside it, or use an nv.local array"
    )


@contextmanager
def read_only(arrays: Sequence[np.ndarray]) -> Iterator[None]:
    """Refuse writes to arrays that are too large to compare before and after."""
    locked = [a for a in arrays if all(x is None or x.flags.writeable for x in (a, a.base))]
    for array in locked:
        array.flags.writeable = False
    try:
        yield
    except ValueError as error:
        if locked and "read-only" in str(error):
            raise changed_in_place("a NumPy array is written") from error
        raise
    finally:
        # A view cannot be made writable before the array that it is a view of.
        for array in sorted(locked, key=lambda array: isinstance(array.base, np.ndarray)):
            array.flags.writeable = True
