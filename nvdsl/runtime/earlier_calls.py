"""What the simulator keeps of earlier calls, whose kernels an `early_launch` kernel may overtake.

It takes each array for a GPU's. There, nothing lies between two calls unless the host waits, or
changes an array with a copy or a kernel of its own.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from nvdsl.runtime.libraries.adapters import library_of
from nvdsl.runtime.libraries.mirrors import Mirror

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage

    from nvdsl.sim import Stream


def _owner(array: object) -> object | None:
    """The object that lives as long as an array's memory, in the libraries that show one."""
    library = library_of(array)
    if library == "torch":
        return cast("Tensor", array).untyped_storage()
    if library not in ("numpy", "cupy"):
        return None
    owner = _owner(getattr(array, "base", None))
    return array if owner is None else owner


def _extent(owner: object) -> tuple[int, int] | None:
    """NumPy and torch can move an owner's memory, to resize it."""
    if isinstance(owner, np.ndarray):
        return owner.ctypes.data, owner.nbytes
    if library_of(owner) == "cupy":
        return None
    storage = cast("UntypedStorage", owner)
    return storage.data_ptr(), storage.nbytes()


class _Memory:
    """The range of a mirror. It does not keep the arrays alive."""

    def __init__(self, mirror: Mirror, owner: object) -> None:
        self.mirror, self.span = mirror, range(mirror.low, mirror.high)
        self._owner, self._extent = weakref.ref(owner), _extent(owner)

    def checksum(self) -> int | None:
        """None once it is freed, as a new array may then get its address."""
        owner = self._owner()
        if owner is None or _extent(owner) != self._extent:
            return None
        return zlib.crc32(self.mirror.load().data)


class EarlierCalls(NamedTuple):
    stream: Stream
    checksums: dict[_Memory, int]  # as the last call left them


_last: list[EarlierCalls] = []  # at most one, which a call takes while it runs


def resume(*, starts_early: bool) -> EarlierCalls:
    from nvdsl.sim import Stream  # a process that has a GPU need not pay for this import

    try:
        stream, before = _last.pop()
    except IndexError:
        return EarlierCalls(Stream(), {})
    now = _checksums(before) if starts_early else {}
    if any(checksum != before[memory] for memory, checksum in now.items()):
        now = {}
    stream.begin_call([memory.span for memory in now])
    return EarlierCalls(stream, now)


def suspend(calls: EarlierCalls, mirrors: Iterable[tuple[Mirror, object]]) -> None:
    """A call has ended. Each of its `mirrors` comes with one of the arrays that it copied."""
    memories = {memory.span: memory for memory in calls.checksums}
    for mirror, array in mirrors:
        if (owner := _owner(array)) is not None:
            memories[range(mirror.low, mirror.high)] = _Memory(mirror, owner)
    in_use = (memory for span, memory in memories.items() if calls.stream.touches(span))
    _last[:] = [EarlierCalls(calls.stream, _checksums(in_use))]


def forget() -> None:
    _last.clear()


def _checksums(memories: Iterable[_Memory]) -> dict[_Memory, int]:
    return {memory: value for memory in memories if (value := memory.checksum()) is not None}
