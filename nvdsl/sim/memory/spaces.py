"""Global and shared memory: their bytes, their names and their shadows.

An address tells its own space. Allocation `n` starts at `n << 40`. A block's shared memory starts
at 1024, and its peers see it at `(rank + 1) << 24` past that.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.program import SharedBuffer
from nvdsl.sim.memory.shadow import WIDEST_CELL, Shadow
from nvdsl.sim.values import RAW, NDArray

SHARED_START = 1024
RANK_SHIFT = 24
ALLOCATION_SHIFT = 40
CHUNK = 16  # bytes that TMA, wgmma and the matrix loads move as one
JUNK = 0xFF  # what unwritten bytes hold: NaN in every float type
_UNITS = {**RAW, CHUNK: np.dtype(f"V{CHUNK}")}
_PAGE_SHIFT = 22  # a large array has a shadow for each page that is touched


class Chunks:
    """The addresses of a tile's chunks in shared memory, and what each access needs of them."""

    def __init__(self, addresses: NDArray) -> None:
        self.addresses, self.numbers = addresses, addresses // CHUNK
        self.span = int(addresses.min()), int(addresses.max()) + CHUNK


class Bytes:
    """Bytes from address `start` on."""

    def __init__(self, start: int, size: int) -> None:
        self.start = start
        self.bytes = np.zeros(-(-size // CHUNK) * CHUNK, np.uint8)

    def _units(self, addresses: NDArray, size: int) -> tuple[NDArray, NDArray]:
        """The memory in the widest units that divide `size`, and `[lanes, units]` indices."""
        unit = min(size & -size, CHUNK)
        first = ((addresses - self.start) >> (unit.bit_length() - 1))[:, None]
        index = first if unit == size else first + np.arange(size // unit)
        return self.bytes.view(_UNITS[unit]), index

    def get(self, addresses: NDArray, size: int) -> NDArray:
        """`[lanes, size]` bytes, unchecked."""
        units, index = self._units(addresses, size)
        return units.take(index).view(np.uint8)

    def put(self, addresses: NDArray, data: NDArray) -> None:
        units, index = self._units(addresses, data.shape[1])
        units[index] = data.view(units.dtype)


class Memory(Bytes):
    """Of its bytes, those from `first` to `end` may be used."""

    rank: int | None = None  # of the block whose shared memory it is

    def __init__(self, start: int, first: int, end: int) -> None:
        super().__init__(start, end - start)
        self.first, self.end = first, end

    def name_at(self, address: int) -> tuple[str, int]:
        """The buffer that holds `address`, and where that starts."""
        raise NotImplementedError

    def shadow_number(self, address: int) -> int:
        raise NotImplementedError

    def shadow_numbers(self, addresses: NDArray) -> NDArray:
        raise NotImplementedError

    def shadow(self, number: int) -> Shadow:
        raise NotImplementedError


class Allocation(Memory):
    def __init__(self, number: int, size: int, name: str) -> None:
        start = number << ALLOCATION_SHIFT
        super().__init__(start, start, start + size)
        self.name = name
        self.cell: int | None = None  # of new shadows, during a launch that writes here
        self.shadows: dict[int, Shadow] = {}
        self.read_spans: dict[int, tuple[int, int]] = {}  # in this launch, by a site's bits
        # The address of the caller's memory that it copies. Scratch lies below all of that.
        self.origin = start - (1 << 63)
        # What has been written: one range, which for most arrays is all, and any other bytes.
        self._written = range(0)
        self._also_written: Bytes | None = None

    def name_at(self, address: int) -> tuple[str, int]:
        return self.name, self.start

    def watch(self, cell: int = WIDEST_CELL) -> None:
        """Keep the stamps of this launch's accesses."""
        self.cell = min(cell, self.cell or cell)

    def unwatch(self) -> None:
        self.shadows, self.read_spans, self.cell = {}, {}, None

    def note_read(self, site_bits: int, low: int, high: int) -> None:
        first, last = self.read_spans.get(site_bits, (low, high))
        self.read_spans[site_bits] = min(low, first), max(high, last)

    def places(self, addresses: NDArray) -> NDArray:
        """Addresses that mean the same bytes in every call."""
        return addresses - self.start + self.origin

    def shadow_number(self, address: int) -> int:
        return address >> _PAGE_SHIFT

    def shadow_numbers(self, addresses: NDArray) -> NDArray:
        return addresses >> _PAGE_SHIFT

    def shadow(self, number: int) -> Shadow:
        if number not in self.shadows:
            start = number << _PAGE_SHIFT
            size = min(self.end - start, 1 << _PAGE_SHIFT)
            self.shadows[number] = Shadow(start, size, self.cell or WIDEST_CELL)
        return self.shadows[number]

    def is_all_written(self, low: int, high: int) -> bool:
        """A quick test, which may miss that the bytes from `low` up to `high` are written."""
        return self._written.start <= low and high <= self._written.stop

    def _marks(self) -> Bytes:
        if self._also_written is None:
            self._also_written = Bytes(self.start, self.end - self.start)
        return self._also_written

    def mark_range(self, low: int, high: int, written: NDArray | None = None) -> None:
        """The host has set a range; if it was a copy, then only the `written` bytes count."""
        known = self._written
        if written is None and not known:
            self._written = range(low, high)
        elif written is None and low <= known.stop and known.start <= high:
            self._written = range(min(low, known.start), max(high, known.stop))
        else:
            marks = self._marks().bytes
            if written is not None and known:
                marks[known.start - self.start : known.stop - self.start] = 1
                self._written = range(0)
            marks[low - self.start : high - self.start] = 1 if written is None else written

    def written_in(self, low: int, high: int) -> NDArray | None:
        """Which bytes of a range are written; None if all are."""
        if self.is_all_written(low, high):
            return None
        written = self._marks().bytes[low - self.start : high - self.start] != 0
        written[max(self._written.start - low, 0) : max(self._written.stop - low, 0)] = True
        return None if written.all() else written

    def mark(self, addresses: NDArray, size: int) -> None:
        self._marks().put(addresses, np.ones((len(addresses), size), np.uint8))

    def unwritten(self, addresses: NDArray, size: int) -> tuple[int, int] | None:
        """A lane that reads a byte which nothing has written, and that byte's address."""
        marks = self._marks().get(addresses, size)
        if marks.all():
            return None
        lanes, offsets = (marks == 0).nonzero()
        bytes_ = addresses[lanes] + offsets
        outside = (bytes_ < self._written.start) | (bytes_ >= self._written.stop)
        first = outside.argmax()
        return (int(lanes[first]), int(bytes_[first])) if outside[first] else None


class SharedMemory(Memory):
    def __init__(self, rank: int, size: int, buffers: Sequence[SharedBuffer]) -> None:
        super().__init__(0, SHARED_START, SHARED_START + size)
        self.bytes.fill(JUNK)
        self.rank, self.buffers = rank, buffers
        # A shadow for each buffer keeps one narrow access from slowing the wide ones elsewhere.
        offsets = {0, *(buffer.offset for buffer in buffers if buffer.offset % CHUNK == 0)}
        self._starts = [SHARED_START + offset for offset in sorted(offsets)]
        self._shadows = [
            Shadow(start, max(end - start, 0))
            for start, end in zip(self._starts, [*self._starts[1:], self.end], strict=True)
        ]

    def get_chunks(self, chunks: Chunks) -> NDArray:
        """As `get`."""
        return self.bytes.reshape(-1, CHUNK).take(chunks.numbers, axis=0)

    def shadow_number(self, address: int) -> int:
        return bisect_right(self._starts, address) - 1

    def shadow_numbers(self, addresses: NDArray) -> NDArray:
        return np.searchsorted(self._starts, addresses, "right") - 1

    def shadow(self, number: int) -> Shadow:
        return self._shadows[number]

    def name_at(self, address: int) -> tuple[str, int]:
        offset = address - SHARED_START
        holders = [b for b in self.buffers if b.offset <= offset < b.offset + b.size]
        if not holders:
            return "shared memory", SHARED_START
        buffer = min(holders, key=lambda holder: holder.size)
        return buffer.name, SHARED_START + buffer.offset

    def mbarrier_name(self, address: int) -> str:
        offset = address - SHARED_START
        for buffer in self.buffers:
            if buffer.kind == "mbarriers" and 0 <= offset - buffer.offset < buffer.size:
                return f"{buffer.name}[{(offset - buffer.offset) // hopper.MBARRIER_BYTES}]"
        return f"the mbarrier at byte {offset:,} of shared memory"
