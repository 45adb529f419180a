"""The checked loads, stores and atomics that every op goes through."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nvdsl.core.errors import MemoryAccessError
from nvdsl.sim.machine.block import BlockState
from nvdsl.sim.machine.mbarrier import MbarrierState
from nvdsl.sim.machine.strand import Strand
from nvdsl.sim.memory import atomics
from nvdsl.sim.memory.actors import AccessSite, Kind
from nvdsl.sim.memory.conflicts import Access, Agent, Poll
from nvdsl.sim.memory.findings import Finding, OutOfRange, Unwritten
from nvdsl.sim.memory.spaces import ALLOCATION_SHIFT, CHUNK, RANK_SHIFT, Chunks, Memory
from nvdsl.sim.reports import explain, lanes_collide
from nvdsl.sim.values import NDArray, NumpyType, Value, as_bytes, spread, uniform


class LanesInMemory(NamedTuple):
    """The lanes of an access that lie in one memory."""

    memory: Memory
    agent: Agent
    addresses: NDArray
    lanes: NDArray | slice


def check(strand: Strand, finding: Finding | None) -> None:
    """Raise a finding. That of unwritten memory is kept back, as a race may yet explain it."""
    if finding is None:
        return
    if not isinstance(finding, Unwritten):
        raise explain(strand, finding)
    if strand.grid.suspicion is None:
        strand.grid.suspicion = explain(strand, finding)


def check_range(strand: Strand, site: AccessSite, memory: Memory, low: int, high: int) -> None:
    if low < memory.first or high > memory.end:
        check(strand, OutOfRange(memory, low if low < memory.first else high - 1, site))


def note(
    strand: Strand,
    agent: Agent,
    site: AccessSite,
    memory: Memory,
    addresses: NDArray,
    size: int,
    changes: Callable[[], NDArray] | None = None,
    poll: Poll | None = None,
    found: NDArray | None = None,
) -> None:
    """Tell the memory model of an access."""
    _tell(strand, Access(agent, site, memory, addresses, size, changes, poll, found))


def _tell(strand: Strand, access: Access) -> None:
    strand.block.last_accesses[strand.columns] = strand.grid.time.now
    check(strand, strand.model.access(access))


def read(
    strand: Strand, agent: Agent, site: AccessSite, memory: Memory, addresses: NDArray, size: int
) -> NDArray:
    note(strand, agent, site, memory, addresses, size)
    return memory.get(addresses, size)


def read_chunks(strand: Strand, agent: Agent, site: AccessSite, chunks: Chunks) -> NDArray:
    """As `read`, of the block's own shared memory."""
    shared = strand.block.shared
    _tell(strand, Access(agent, site, shared, chunks.addresses, CHUNK, span=chunks.span))
    return shared.get_chunks(chunks)


def write(
    strand: Strand,
    agent: Agent,
    site: AccessSite,
    memory: Memory,
    addresses: NDArray,
    data: NDArray,
) -> None:
    size = data.shape[1]

    def changes() -> NDArray:
        return np.any(memory.get(addresses, size) != data, axis=1)

    strand.grid.changes += 1
    note(strand, agent, site, memory, addresses, size, changes)
    memory.put(addresses, data)
    if not agent.is_async and memory.get(addresses, size).tobytes() != data.tobytes():
        loser = changes().argmax()
        address, winner = int(addresses[loser]), (addresses == addresses[loser]).nonzero()[0][-1]
        threads = agent.team.threads[[loser, winner]] - strand.block.first_actor(Kind.THREAD)
        raise lanes_collide(strand, memory, range(address, address + size), threads, site)


def shared_target(strand: Strand, pointer: int, site: AccessSite) -> tuple[BlockState, int]:
    """The block that a shared or shared::cluster pointer means, and the address within it."""
    window, address = divmod(pointer, 1 << RANK_SHIFT)
    if not 0 <= window <= (blocks := len(strand.cluster.blocks)):
        raise MemoryAccessError(
            f"{pointer:#x} is no address in the cluster's shared memory; "
            f"a peer's rank must be 0 to {blocks - 1}",
            site.line,
        )
    return (strand.cluster.blocks[window - 1] if window else strand.block), address


def mbarrier_at(strand: Strand, pointer: int, site: AccessSite) -> MbarrierState:
    block, address = shared_target(strand, pointer, site)
    return block.mbarrier(address, site)


def _misaligned(
    strand: Strand, agent: Agent, site: AccessSite, addresses: NDArray, alignment: int
) -> MemoryAccessError:
    lane = int((addresses % alignment != 0).argmax())
    thread = agent.team.threads[0 if agent.is_async else lane]
    return MemoryAccessError(
        f"{strand.who(int(strand.team.threads.searchsorted(thread)))} {site.verb} an address "
        f"{addresses[lane] % alignment} bytes past a {alignment}-byte boundary; it must be on one",
        site.line,
    )


def locate(
    strand: Strand, agent: Agent, site: AccessSite, addresses: NDArray, alignment: int
) -> list[LanesInMemory]:
    first = int(addresses[0])
    differing_bits = int(np.bitwise_or.reduce(addresses ^ first))
    if (differing_bits | first) & (alignment - 1):
        raise _misaligned(strand, agent, site, addresses, alignment)
    shift = ALLOCATION_SHIFT if first >> ALLOCATION_SHIFT else RANK_SHIFT
    if differing_bits >> shift:
        windows, places = addresses >> shift, []
        for window in np.unique(windows):
            lanes = (windows == window).nonzero()[0]
            part = strand.model.agent_of_lanes(agent, lanes)
            for place in locate(strand, part, site, addresses[lanes], 1):
                places.append(place._replace(lanes=lanes[place.lanes]))
        return places
    if shift == ALLOCATION_SHIFT:
        return [LanesInMemory(strand.grid.allocation(first, site), agent, addresses, slice(None))]
    block, address = shared_target(strand, first, site)
    if address != first:
        addresses = addresses - (first - address)
    return [LanesInMemory(block.shared, agent, addresses, slice(None))]


def _unit(size: int, alignment: int) -> int:
    """An access that is less aligned than it is wide is made of several."""
    return size if alignment >= min(size & -size, CHUNK) else alignment


def load_bytes(
    strand: Strand, agent: Agent, site: AccessSite, addresses: NDArray, size: int, alignment: int
) -> NDArray:
    """`[lanes, size]` bytes."""
    places, unit = locate(strand, agent, site, addresses, alignment), _unit(size, alignment)
    if len(places) == 1 and unit == size:
        return read(strand, agent, site, places[0].memory, places[0].addresses, size)
    data = np.empty((len(addresses), size), np.uint8)
    for memory, part, local, lanes in places:
        for at in range(0, size, unit):
            data[lanes, at : at + unit] = read(strand, part, site, memory, local + at, unit)
    return data


def store_bytes(
    strand: Strand,
    agent: Agent,
    site: AccessSite,
    addresses: NDArray,
    data: NDArray,
    alignment: int,
) -> None:
    size = data.shape[1]
    unit = _unit(size, alignment)
    for memory, part, local, lanes in locate(strand, agent, site, addresses, alignment):
        for at in range(0, size, unit):
            columns = np.ascontiguousarray(data[lanes, at : at + unit])
            write(strand, part, site, memory, local + at, columns)


def count_banks(
    strand: Strand, agent: Agent, site: AccessSite, addresses: NDArray, size: int
) -> None:
    banks = strand.grid.banks
    if banks is not None and addresses[0] >> RANK_SHIFT == 0:
        threads = agent.team.threads - strand.block.first_actor(Kind.THREAD)
        banks.count(site.line, threads, addresses, size)


def lane_addresses(strand: Strand, address: Value) -> NDArray:
    return spread(address, strand.size).astype(np.int64, copy=False)


def load(
    strand: Strand,
    site: AccessSite,
    address: Value,
    dtype: NumpyType,
    length: int | None,
    align: int,
) -> Value:
    """A scalar, or a vector of `length`, from each lane's `address`."""
    size, addresses = dtype.itemsize * (length or 1), lane_addresses(strand, address)
    count_banks(strand, strand.agent, site, addresses, size)
    data = load_bytes(strand, strand.agent, site, addresses, size, align).view(dtype)
    if type(address) is not np.ndarray:
        return data[:1].T if length else data[0, 0]
    return data.T if length else data[:, 0]


def store(strand: Strand, site: AccessSite, address: Value, value: Value, align: int) -> None:
    data, addresses = as_bytes(value, strand.size), lane_addresses(strand, address)
    count_banks(strand, strand.agent, site, addresses, data.shape[1])
    store_bytes(strand, strand.agent, site, addresses, data, align)


def load_flag(
    strand: Strand, site: AccessSite, address: Value, dtype: NumpyType, poll: Poll
) -> Value:
    """An atomic read whose value is only compared, or an update that changes nothing."""
    size, addresses = dtype.itemsize, lane_addresses(strand, address)
    seen = np.empty(strand.size, dtype)
    for memory, agent, local, lanes in locate(strand, strand.agent, site, addresses, size):
        note(strand, agent, site, memory, local, size, poll=poll)
        seen[lanes] = memory.get(local, size).view(dtype)[:, 0]
    return uniform(seen)


def update(
    strand: Strand, site: AccessSite, address: Value, combine: atomics.Combine, *values: Value
) -> NDArray:
    """An atomic read-modify-write or store. Return what each lane found."""
    operands = [spread(value, strand.size) for value in values]
    size, addresses = operands[0].itemsize, lane_addresses(strand, address)
    seen = np.empty_like(operands[0])
    for memory, agent, local, lanes in locate(strand, strand.agent, site, addresses, size):
        check_range(strand, site, memory, int(local.min()), int(local.max()) + size)
        before = memory.get(local, size)
        seen[lanes] = atomics.apply(memory, local, combine, *(x[lanes] for x in operands))
        note(strand, agent, site, memory, local, size, found=seen[lanes])
        strand.grid.changes += bool((memory.get(local, size) != before).any())
    return seen


def compare_and_swap(
    strand: Strand, sites: tuple[AccessSite, AccessSite], address: Value, *values: Value
) -> NDArray:
    """A lane that fails only reads, so it releases nothing. `sites`: of success, of failure."""
    expected, new = (spread(value, strand.size) for value in values)
    size, addresses = new.itemsize, lane_addresses(strand, address)
    seen = np.empty_like(new)
    for memory, agent, local, lanes in locate(strand, strand.agent, sites[0], addresses, size):
        check_range(strand, sites[0], memory, int(local.min()), int(local.max()) + size)
        seen[lanes] = atomics.apply(memory, local, atomics.swap, expected[lanes], new[lanes])
        swapped = seen[lanes] == expected[lanes]
        strand.grid.changes += bool((swapped & (seen[lanes] != new[lanes])).any())
        for site, chosen in zip(sites, map(np.flatnonzero, (swapped, ~swapped)), strict=True):
            if len(chosen):
                part = strand.model.agent_of_lanes(agent, chosen)
                note(strand, part, site, memory, local[chosen], size, found=seen[lanes][chosen])
    return seen
