"""What a call needs of its device besides launches: scratch memory, copies and fills."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from nvdsl.runtime.host import scalars, strides
from nvdsl.runtime.host.overlaps import Elements
from nvdsl.runtime.host.routine import Allocate


class DeviceMemory(Protocol):
    """A stream's or the simulator's, used in order."""

    def allocate(self, size: int, name: str) -> int:
        """The result is aligned to 256 bytes."""

    def free(self, address: int) -> None: ...
    def mirror(self, address: int, data: np.ndarray, origin: int) -> None: ...
    def read(self, address: int, size: int) -> np.ndarray: ...
    def copy(self, target: int, source: int, size: int) -> None: ...
    def fill(self, address: int, element: bytes, count: int) -> None: ...


class Loans(list[int]):
    """A `with` block gets a way to borrow memory, which is freed when the block ends."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory

    def __enter__(self) -> Allocate:
        return self._borrow

    def __exit__(self, *_: object) -> None:
        for address in self:
            self._memory.free(address)

    def _borrow(self, size: int, name: str) -> int:
        if not size:
            return 0
        self.append(address := self._memory.allocate(size, name))
        return address


def store(memory: DeviceMemory, view: Elements, source: Elements | int) -> None:
    """A copy or a fill, one contiguous run at a time."""
    target, size, shape, layout = view
    if isinstance(source, int):
        element = scalars.unsigned(source, 8 * size).to_bytes(size, "little")
        for length, (offset,) in strides.runs(shape, layout):
            memory.fill(target + offset * size, element, length)
    else:
        for length, (to, start) in strides.runs(shape, layout, source[3]):
            memory.copy(target + to * size, source[0] + start * size, length * size)
