"""What a call needs of its device besides launches: scratch memory, copies, fills and mirrors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from nvdsl.runtime.host import scalars, strides
from nvdsl.runtime.host.routine import Numbers, Values
from nvdsl.runtime.libraries import mirrors
from nvdsl.runtime.libraries.adapters import ArrayInfo

if TYPE_CHECKING:
    from nvdsl.runtime.build import PlannedCall


class Queue(Protocol):
    """A device's memory, used in order. Leaving its `with` block frees what was borrowed."""

    _borrowed: list[int]

    def __enter__(self) -> Self:
        self._borrowed = []
        return self

    def __exit__(self, *_: object) -> None:
        for address in self._borrowed:
            self.free(address)

    def borrow(self, size: int, name: str) -> int:
        if not size:
            return 0
        self._borrowed.append(address := self.allocate(size, name))
        return address

    def upload(self, address: int, mirror: mirrors.Mirror) -> None:
        self.write(address, mirror.load())

    def reaches(self, array: ArrayInfo) -> bool:
        """Whether kernels can use the array where it is."""

    def allocate(self, size: int, name: str) -> int:
        """The result is aligned to 256 bytes."""

    def free(self, address: int) -> None: ...
    def write(self, address: int, data: np.ndarray) -> None: ...
    def read(self, address: int, size: int) -> np.ndarray: ...
    def copy(self, target: int, source: int, size: int) -> None: ...
    def fill(self, address: int, element: bytes, count: int) -> None: ...


def execute(call: PlannedCall, queue: Queue, run: Callable[[Numbers], object]) -> None:
    """`run` the call, on copies of those arrays that the device cannot reach."""
    arrays, used, written = call.arrays, call.used_buffers, call.written_buffers
    addresses = [each.value.address for each in arrays]
    apart = {n: arrays[n].value for n in used if not queue.reaches(arrays[n].value)}
    copies = []
    with queue:
        for mirror in mirrors.group(apart):
            name = " and ".join(arrays[number].name for number in sorted(mirror.arrays))
            start = queue.borrow(mirror.padding + mirror.high - mirror.low, name)
            for number in mirror.arrays:
                addresses[number] = start + mirror.offset(number)
            copies.append((mirror, start + mirror.padding))
            queue.upload(start + mirror.padding, mirror)
        run(call.numbers(addresses))
        for mirror, start in copies:
            if not written.isdisjoint(mirror.arrays):
                mirror.store(queue.read(start, mirror.high - mirror.low), written)


def store(queue: Queue, values: Values) -> None:
    """A copy or a fill, one contiguous run at a time."""
    (target, size, shape, layout), source = values
    if isinstance(source, int):
        element = scalars.unsigned(source, 8 * size).to_bytes(size, "little")
        for length, (offset,) in strides.runs(shape, layout):
            queue.fill(target + offset * size, element, length)
    else:
        for length, (to, start) in strides.runs(shape, layout, source[3]):
            queue.copy(target + to * size, source[0] + start * size, length * size)
