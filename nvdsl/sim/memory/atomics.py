"""Atomic operations, and the order that flags and counters carry from thread to thread."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nvdsl.sim import reports
from nvdsl.sim.memory.clocks import Site
from nvdsl.sim.memory.shadow import Conflict
from nvdsl.sim.memory.spaces import Memory, SharedMemory, lane_addresses, locate
from nvdsl.sim.values import RAW, Array, spread

if TYPE_CHECKING:
    from nvdsl.sim.machine.strand import Strand

# An op on more addresses than this gathers data, and is taken to signal nothing.
_MOST_FLAGS = 8


@dataclass
class Flag:
    """What an address has been told: in full within a cluster, and as one time across them."""

    cluster: int = -1
    clock: Array | None = None
    times: dict[int, int] = field(default_factory=dict)


def _signal(
    strand: Strand, memory: Memory, addresses: Array, *, acquire: bool, release: bool
) -> None:
    distinct = set(addresses.tolist())
    if len(distinct) > _MOST_FLAGS:
        return
    cluster = strand.cluster
    owner = (cluster.number, memory.block.rank) if isinstance(memory, SharedMemory) else None
    for address in distinct:
        flag = cluster.run.flags.setdefault((owner, address), Flag())
        if flag.clock is None or flag.cluster != cluster.number:
            flag.cluster, flag.clock = cluster.number, cluster.clocks.blank()
        if acquire:
            cluster.clocks.acquire(strand, flag.clock)
            _merge(cluster.heard, flag.times)
        if release:
            cluster.clocks.release(strand, flag.clock)
            if owner is None:
                _merge(flag.times, cluster.heard)
                flag.times[cluster.number] = cluster.run.time.tick()


def _merge(times: dict[int, int], others: dict[int, int]) -> None:
    if not times:
        times.update(others)
    elif times != others:
        times.update({key: time for key, time in others.items() if time > times.get(key, 0)})


def _flushed(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(x.dtype).smallest_normal, np.copysign(0, x), x)


def _add_flushing(old: Array, new: Array) -> Array:
    return _flushed(_flushed(old) + _flushed(new))


def apply(memory: Memory, addresses: Array, combine: Callable[..., Any], *operands: Array) -> Array:
    """Set each cell to `combine(cell, *operands)`, lane after lane. Return what each lane saw."""
    dtype = operands[0].dtype
    cells, index = memory.bytes.view(dtype), (addresses - memory.start) // dtype.itemsize
    if combine is operator.add and dtype == np.float32 and not isinstance(memory, SharedMemory):
        combine = _add_flushing  # L2's adder has no subnormals
    seen = np.empty(len(index), dtype)
    order = np.argsort(index, kind="stable")
    turn = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    for number in range(turn.max() + 1):
        lanes = order[turn == number]
        seen[lanes] = old = cells[index[lanes]]
        cells[index[lanes]] = combine(old, *(operand[lanes] for operand in operands))
    return seen


def update(
    strand: Strand,
    site: Site,
    address: Any,
    combine: Callable[..., Any],
    *values: Any,
    reads: bool = True,
    acquires: bool = True,
) -> Array:
    """An atomic read-modify-write, or without `reads` an atomic store.

    An op whose result goes unused learns nothing, so it never `acquires`.
    """
    operands = [spread(value, strand.size) for value in values]
    size = operands[0].itemsize
    seen = np.empty_like(operands[0])
    for memory, agent, local, lanes in locate(
        strand.agent, site, lane_addresses(strand, address), size
    ):
        for shadow, _, some in memory.parts(agent, site, local, size, writing=True):
            if not reads:
                shadow.mark_written(local[some], size)
        memory.note_read(agent, site, local, size)
        before = memory.get(local, size)
        seen[lanes] = apply(memory, local, combine, *(operand[lanes] for operand in operands))
        strand.cluster.run.changes += bool((memory.get(local, size) != before).any())
        _signal(strand, memory, local, acquire=reads and acquires, release=True)
    return seen


def observe(strand: Strand, site: Site, address: Any, dtype: np.dtype[Any]) -> Array:
    """An atomic or volatile load."""
    size = dtype.itemsize
    seen = np.empty(strand.size, RAW[size])
    for memory, agent, local, lanes in locate(
        strand.agent, site, lane_addresses(strand, address), size
    ):
        try:
            for shadow, part, some in memory.parts(agent, site, local, size, writing=False):
                shadow.observe(part, local[some], size)
        except Conflict as conflict:
            raise reports.race(memory, agent, site, conflict) from None
        seen[lanes] = memory.get(local, size).view(RAW[size])[:, 0]
        _signal(strand, memory, local, acquire=True, release=False)
    return seen.view(dtype)
