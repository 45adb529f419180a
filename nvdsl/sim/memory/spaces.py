"""Global and shared memory, and the checked loads and stores that every op goes through.

An address tells its own space. Allocation `n` starts at `n << 40`. A block's shared memory starts
at 1024, and its peers see it at `(rank + 1) << 24` past that.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import MemoryAccessError
from nvdsl.sim import reports
from nvdsl.sim.memory.clocks import ACTOR, Agent, Kind, Site
from nvdsl.sim.memory.shadow import Conflict, Shadow
from nvdsl.sim.values import RAW, Array, spread

if TYPE_CHECKING:
    from nvdsl.sim.machine.block import Block
    from nvdsl.sim.machine.strand import Strand

SHARED_START = 1024
RANK_SHIFT = 24
ALLOCATION_SHIFT = 40
PIECE = 16  # bytes that TMA, wgmma and the matrix loads move as one
_UNITS = {**RAW, PIECE: np.dtype(f"V{PIECE}")}


class Memory:
    """Bytes from address `start` on, of which those from `first` to `end` may be used."""

    def __init__(self, start: int, first: int, end: int) -> None:
        self.start, self.first, self.end = start, first, end
        self.bytes = np.zeros(-(-(end - start) // PIECE) * PIECE, np.uint8)

    def name_at(self, address: int) -> tuple[str, int]:
        """The buffer that holds `address`, and where that starts."""
        raise NotImplementedError

    def shadows(self, low: int, high: int, *, writing: bool) -> list[Shadow]:
        """The shadows of the bytes from `low` up to `high`, in order."""
        raise NotImplementedError

    def check_range(self, strand: Strand, site: Site, low: int, high: int) -> None:
        if low < self.first or high > self.end:
            raise reports.out_of_range(self, strand, site, low, high)

    def _units(self, addresses: Array, size: int) -> tuple[Array, Array]:
        """The memory in the widest units that divide `size`, and `[lanes, units]` indices."""
        unit = min(size & -size, PIECE)
        first = ((addresses - self.start) >> (unit.bit_length() - 1))[:, None]
        index = first if unit == size else first + np.arange(size // unit)
        return self.bytes.view(_UNITS[unit]), index

    def get(self, addresses: Array, size: int) -> Array:
        """`[lanes, size]` bytes, unchecked."""
        units, index = self._units(addresses, size)
        return units.take(index).view(np.uint8)

    def put(self, addresses: Array, data: Array) -> None:
        units, index = self._units(addresses, data.shape[1])
        units[index] = data.view(units.dtype)

    def parts(
        self, agent: Agent, site: Site, addresses: Array, size: int, *, writing: bool
    ) -> Iterator[tuple[Shadow, Agent, Any]]:
        """Check an access's bounds, and divide its lanes among the shadows."""
        low, high = int(addresses.min()), int(addresses.max()) + size
        self.check_range(agent.strand, site, low, high)
        shadows = self.shadows(low, high, writing=writing)
        if len(shadows) == 1:
            yield shadows[0], agent, slice(None)
        elif shadows:
            owners = np.searchsorted([shadow.start for shadow in shadows], addresses, "right") - 1
            for owner in np.unique(owners):
                lanes = (owners == owner).nonzero()[0]
                yield shadows[owner], agent_of_lanes(agent, lanes), lanes

    def note_read(self, agent: Agent, site: Site, addresses: Array, size: int) -> None:
        cluster = agent.strand.cluster
        try:
            for shadow, part, lanes in self.parts(agent, site, addresses, size, writing=False):
                unwritten = shadow.read(part, site, addresses[lanes], size)
                if unwritten is not None and cluster.suspicion is None:
                    cluster.suspicion = reports.unwritten(self, agent, site, unwritten)
        except Conflict as conflict:
            raise reports.race(self, agent, site, conflict) from None

    def note_write(
        self, agent: Agent, site: Site, addresses: Array, size: int, changes: Callable[[], Array]
    ) -> None:
        agent.strand.cluster.run.changes += 1
        try:
            for shadow, part, lanes in self.parts(agent, site, addresses, size, writing=True):
                shadow.write(part, site, addresses[lanes], size, lambda: changes()[lanes])
        except Conflict as conflict:
            raise reports.race(self, agent, site, conflict) from None

    def read(self, agent: Agent, site: Site, addresses: Array, size: int) -> Array:
        self.note_read(agent, site, addresses, size)
        return self.get(addresses, size)

    def write(self, agent: Agent, site: Site, addresses: Array, data: Array) -> None:
        size = data.shape[1]

        def changes() -> Array:
            return (self.get(addresses, size) != data).any(axis=1)  # type: ignore[return-value]

        self.note_write(agent, site, addresses, size, changes)
        self.put(addresses, data)
        if agent.warps is not None and self.get(addresses, size).tobytes() != data.tobytes():
            raise reports.lanes_collide(self, agent, site, addresses, data, int(changes().argmax()))


class Allocation(Memory):
    def __init__(self, number: int, size: int, name: str) -> None:
        start = number << ALLOCATION_SHIFT
        super().__init__(start, start, start + size)
        self.name = name
        self.shadow: Shadow | None = None  # during a launch that writes here

    def name_at(self, address: int) -> tuple[str, int]:
        return self.name, self.start

    def watch(self, cell: int) -> None:
        """Look for races here, unless the stamps would take gigabytes."""
        size = self.end - self.start
        if size // cell <= 1 << 28 and (self.shadow is None or cell < self.shadow.cell):
            self.shadow = Shadow(self.start, size, None, cell)

    def shadows(self, low: int, high: int, *, writing: bool) -> list[Shadow]:
        if writing and self.shadow is None:
            self.watch(4)
        return [self.shadow] if self.shadow else []


class SharedMemory(Memory):
    def __init__(self, block: Block) -> None:
        kernel = block.cluster.run.kernel
        super().__init__(0, SHARED_START, SHARED_START + kernel.shared_bytes)
        self.bytes.fill(0xFF)  # NaN in every float type
        self.block = block
        self.is_visited = False  # by the loads and stores of other blocks
        self.buffers = kernel.shared
        # A shadow for each buffer keeps one narrow access from slowing the wide ones elsewhere.
        offsets = {0, *(buffer.offset for buffer in kernel.shared if buffer.offset % PIECE == 0)}
        self._starts = [SHARED_START + offset for offset in sorted(offsets)]
        warps = block.cluster.run.actors.warps
        self._shadows = [
            Shadow(start, max(end - start, 0) + 4 * PIECE, warps)
            for start, end in zip(self._starts, [*self._starts[1:], self.end], strict=True)
        ]

    def shadows(self, low: int, high: int, *, writing: bool) -> list[Shadow]:
        starts = self._starts
        return self._shadows[bisect_right(starts, low) - 1 : bisect_right(starts, high - 1)]

    def note_read(self, agent: Agent, site: Site, addresses: Array, size: int) -> None:
        super().note_read(agent, site, addresses, size)
        if self.is_visited and agent.warps is not None:
            for shadow, _, lanes in self.parts(agent, site, addresses, size, writing=False):
                self._check_published(agent, site, shadow, addresses[lanes], size)

    def _check_published(
        self, agent: Agent, site: Site, shadow: Shadow, addresses: Array, size: int
    ) -> None:
        """Order is not enough between blocks: a write must also be released to the cluster."""
        clocks, stamps = self.block.cluster.clocks, shadow.last_writes(addresses, size)
        writers = stamps & ACTOR
        foreign = writers // clocks.actors.per_block != agent.strand.block.rank
        hidden = foreign & clocks.actors.is_generic[writers] & (stamps > clocks.published[writers])
        if hidden.any():
            name = self.name_at(int(addresses[0]))[0]
            raise reports.unpublished(name, agent.strand, site, int(stamps[hidden][0]))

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


def agent_of_lanes(agent: Agent, lanes: Array) -> Agent:
    if agent.warps is None:
        return agent
    actors, threads, starts = agent.actors[lanes], agent.threads[lanes], agent.clock_starts[lanes]
    return Agent(agent.strand, actors, threads, agent.clocks, starts, agent.warps[lanes])


def shared_target(strand: Strand, pointer: int, site: Site) -> tuple[Block, int]:
    """The block that a shared or shared::cluster pointer means, and the address within it."""
    window, address = divmod(pointer, 1 << RANK_SHIFT)
    if not 0 <= window <= len(strand.cluster.blocks):
        raise MemoryAccessError(f"{pointer:#x} is no address in shared memory", site.line)
    return (strand.cluster.blocks[window - 1] if window else strand.block), address


def locate(
    agent: Agent, site: Site, addresses: Array, alignment: int
) -> list[tuple[Memory, Agent, Array, Any]]:
    """Each memory that the lanes address, with their agent, addresses and lane numbers."""
    strand, first = agent.strand, int(addresses[0])
    differing_bits = int(np.bitwise_or.reduce(addresses ^ first))
    if (differing_bits | first) & (alignment - 1):
        raise reports.misaligned(agent, site, addresses, alignment)
    shift = ALLOCATION_SHIFT if first >> ALLOCATION_SHIFT else RANK_SHIFT
    if differing_bits >> shift:
        windows = addresses >> shift
        groups = [(windows == window).nonzero()[0] for window in np.unique(windows)]
        return [
            (memory, part, local, lanes[inner])
            for lanes in groups
            for memory, part, local, inner in locate(
                agent_of_lanes(agent, lanes), site, addresses[lanes], 1
            )
        ]
    if shift == ALLOCATION_SHIFT:
        return [(strand.cluster.run.allocation(first, site), agent, addresses, slice(None))]
    block, address = shared_target(strand, first, site)
    if block is not strand.block:
        if not block.has_started_for(strand):
            raise reports.early_visit(block, strand, site, address)
        block.visit(agent.actors, site.bits, address)
        block.shared.is_visited = True
    if address != first:
        addresses = addresses - (first - address)
    return [(block.shared, agent, addresses, slice(None))]


def load_bytes(agent: Agent, site: Site, addresses: Array, size: int, alignment: int) -> Array:
    """`[lanes, size]` bytes."""
    _count_banks(agent, site, addresses, size)
    places = locate(agent, site, addresses, alignment)
    if len(places) == 1:
        memory, _, local, _ = places[0]
        return _by_unit(memory.read, agent, site, local, size, alignment)
    data = np.empty((len(addresses), size), np.uint8)
    for memory, part, local, lanes in places:
        data[lanes] = _by_unit(memory.read, part, site, local, size, alignment)
    return data


def _by_unit(
    read: Callable[..., Array], agent: Agent, site: Site, addresses: Array, size: int, unit: int
) -> Array:
    if unit >= min(size & -size, PIECE):
        return read(agent, site, addresses, size)
    return np.hstack([read(agent, site, addresses + at, unit) for at in range(0, size, unit)])


def store_bytes(agent: Agent, site: Site, addresses: Array, data: Array, alignment: int) -> None:
    size = data.shape[1]
    _count_banks(agent, site, addresses, size)
    unit = size if alignment >= min(size & -size, PIECE) else alignment
    for memory, part, local, lanes in locate(agent, site, addresses, alignment):
        for at in range(0, size, unit):
            memory.write(part, site, local + at, np.ascontiguousarray(data[lanes, at : at + unit]))


def _count_banks(agent: Agent, site: Site, addresses: Array, size: int) -> None:
    banks = agent.strand.cluster.run.banks
    if banks is not None and agent.warps is not None and addresses[0] >> RANK_SHIFT == 0:
        banks.count(
            site.line, agent.threads - agent.strand.block.actor(Kind.THREAD, 0), addresses, size
        )


def lane_addresses(strand: Strand, address: Any) -> Array:
    return spread(address, strand.size).astype(np.int64, copy=False)


def load(
    strand: Strand, site: Site, address: Any, dtype: np.dtype[Any], length: int | None, align: int
) -> Any:
    """A scalar, or a vector of `length`, from each lane's `address`."""
    size = dtype.itemsize * (length or 1)
    data = load_bytes(strand.agent, site, lane_addresses(strand, address), size, align).view(dtype)
    if type(address) is not np.ndarray:
        return data[:1].T if length else data[0, 0]
    return data.T if length else data[:, 0]


def as_bytes(value: Any, lanes: int) -> Array:
    """A scalar or a vector as `[lanes, size]` bytes."""
    return np.ascontiguousarray(np.atleast_2d(spread(value, lanes)).T).view(np.uint8)


def store(strand: Strand, site: Site, address: Any, value: Any, align: int) -> None:
    data = as_bytes(value, strand.size)
    store_bytes(strand.agent, site, lane_addresses(strand, address), data, align)
