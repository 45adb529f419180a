"""Arrays laid out like an export's examples, on which a wrapper runs in their place."""

from __future__ import annotations

import ctypes
import importlib
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import NamedTuple, NoReturn

import numpy as np

from nvdsl.call.interception import standing_in
from nvdsl.core.errors import ArgumentError
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.libraries import touches
from nvdsl.runtime.libraries.adapters import ArrayInfo, describe
from nvdsl.runtime.libraries.autograd import leaves

_ALIGNMENT = 256  # kept of an example's address
_FILL = 0x3C  # an ordinary number in every dtype


class _StandIn(NamedTuple):
    array: object
    memory: ArrayInfo  # its bytes
    is_paged: bool  # whether the system can tell that a page was touched


class StandIns:
    def __init__(self) -> None:
        self._made: dict[int, _StandIn] = {}  # by the example's id

    @contextmanager
    def for_example(self, values: Sequence[object]) -> Iterator[list[object]]:
        """The values, with stand-ins for their arrays. A touch is refused."""
        standing = [touches.replaced(value, self._stand_in) for value in values]
        own = [self._made[id(each)] for each in leaves(values) if id(each) in self._made]
        paged = [each.memory for each in own if each.is_paged]
        exact = len(paged) == len(own)
        watch = nullcontext(standing) if exact else touches.watching(standing, _refuse)
        pairs = zip(leaves(standing), leaves(values), strict=True)
        token = standing_in.set([(describe(a), describe(b)) for a, b in pairs if a is not b])
        try:
            with watch as given:
                yield given
        finally:  # a wrapper may fail over the values that it found
            standing_in.reset(token)
            if any(map(_is_resident, paged)):
                _refuse()

    def check_unchanged(self) -> None:
        """Another library's kernel can write without a watch seeing it."""
        for _, memory, is_paged in self._made.values():
            if not is_paged:
                found = np.empty(memory.shape, np.uint8)
                _copy(memory, found.ctypes.data, memory.address)
                if (found != _FILL).any():
                    _refuse()

    def _stand_in(self, example: object) -> object:
        like = describe(example)
        if 0 in like.shape:
            return example
        if id(example) not in self._made:
            self._made[id(example)] = _laid_out(like)
        return self._made[id(example)].array


def _refuse(operation: str = "") -> NoReturn:
    how = f", in {operation}" if operation else ""
    raise ArgumentError(
        f"the function reads or writes the elements of an array itself{how}, but only its jit "
        "calls can be exported; do that work in a kernel"
    )


def _laid_out(like: ArrayInfo) -> _StandIn:
    (low, high), item = like.span, like.dtype.itemsize
    start = low % _ALIGNMENT + like.address - low
    size = low % _ALIGNMENT + high - low
    layout, strides = (like.shape, like.dtype.numpy), [each * item for each in like.strides]
    if like.device is None:
        buffer = _fresh_pages(size)
    if like.library == "torch":
        torch = sys.modules["torch"]
        if like.device is None:
            tensor = torch.from_numpy(buffer)
        else:
            tensor = torch.empty(size, dtype=torch.uint8, device=f"cuda:{like.device}")
        elements = tensor[start:].view(getattr(torch, like.dtype.numpy.name))
        array, memory = elements.as_strided(like.shape, like.strides), describe(tensor)
    elif like.device is None:
        array, memory = np.ndarray(*layout, buffer, start, strides), describe(buffer)
        array.flags.writeable = like.writable
    else:
        cupy = importlib.import_module("cupy")
        with cupy.cuda.Device(like.device):
            whole = cupy.empty(size, np.uint8)
        array, memory = cupy.ndarray(*layout, whole.data + start, strides), describe(whole)
    is_paged = like.device is None and _tracks_pages()
    if not is_paged:
        filled = np.full(size, _FILL, np.uint8)
        _copy(memory, memory.address, filled.ctypes.data)
    return _StandIn(array, memory, is_paged)


def _copy(memory: ArrayInfo, target: int, source: int) -> None:
    if memory.device is None:
        ctypes.memmove(target, source, memory.shape[0])
    else:
        driver.copy_and_wait(memory.device, target, source, memory.shape[0])


def _fresh_pages(size: int) -> np.ndarray:
    """Shared pages cost nothing until they are used, and even a read makes one resident."""
    return np.frombuffer(mmap.mmap(-1, size), np.uint8)


def _is_resident(memory: ArrayInfo) -> bool:
    (size,) = memory.shape
    pages = np.ones(-(-size // mmap.PAGESIZE), np.uint8)
    words = memory.address, size, pages.ctypes.data
    ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, words))
    return bool((pages & 1).any())


@cache
def _tracks_pages() -> bool:
    """Some sandboxes call every page resident."""
    probe = _fresh_pages(1)
    return not _is_resident(describe(probe)) and not probe[0] and _is_resident(describe(probe))
