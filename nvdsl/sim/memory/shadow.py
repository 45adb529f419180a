"""Shadow memory: who last wrote and read each cell, and whether a new access follows them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.sim.memory.clocks import ACTOR, ATOMIC, GLOBAL, SHARED, START, Agent, Site
from nvdsl.sim.values import Array

_WIDEST_CELL = 16


class Conflict(Exception):
    """An access that is not ordered after earlier ones. Each array has an entry for each cell."""

    def __init__(self, stamps: Array, actors: Array, addresses: Array, cell: int) -> None:
        self.stamps, self.actors, self.addresses, self.cell = stamps, actors, addresses, cell


class Shadow:
    """The stamps of one buffer, in cells as wide as its narrowest access so far.

    In shared memory a cell keeps the last read of each of `warps`, and of each asynchronous actor.
    In global memory, where `warps` is None, it keeps its first read and its last.
    """

    def __init__(self, start: int, size: int, warps: int | None, cell: int = _WIDEST_CELL) -> None:
        self.start = start
        self.warps = warps
        while start % cell:
            cell //= 2
        self.cell = cell
        self.writes = np.zeros(-(-size // cell), np.int64)
        self.reads: dict[int | None, Array] = {}  # [rows, cells], by actor; None for threads
        self.has_atomics = False  # which are kept among the reads, since many may be unordered

    def _cells(self, addresses: Array, size: int) -> Array:
        """`[cells of one access, lanes]`. Each address is a multiple of `size`'s lowest bit."""
        if size % self.cell:
            factor = self.cell // (size & -size)
            self.cell //= factor
            self.writes = self.writes.repeat(factor)
            self.reads = {key: rows.repeat(factor, axis=1) for key, rows in self.reads.items()}
        first = (addresses - self.start) >> (self.cell.bit_length() - 1)
        return first[None] if size == self.cell else first + np.arange(size // self.cell)[:, None]

    def read(self, agent: Agent, site: Site, addresses: Array, size: int) -> int | None:
        """Check and record a read or an atomic. Return an address that nothing wrote, if any."""
        cells = self._cells(addresses, size)
        written = self.writes.take(cells)
        self._check(agent, written, cells, needs_fence=True)
        atomic = site.bits & ATOMIC
        if atomic or self.has_atomics:
            for rows in self.reads.values():
                stamps = rows[:, cells]
                self._check(agent, stamps * (stamps & ATOMIC != atomic), cells)
            self.has_atomics = True
        self._record_read(agent, site, cells)
        if self.warps is None or np.count_nonzero(written) == written.size:
            return None
        return self.start + int(cells[written == 0].min()) * self.cell

    def observe(self, agent: Agent, addresses: Array, size: int) -> None:
        """Check an atomic load, which conflicts only with ordinary writes."""
        cells = self._cells(addresses, size)
        self._check(agent, self.writes.take(cells), cells, needs_fence=True)

    def last_writes(self, addresses: Array, size: int) -> Array:
        return self.writes.take(self._cells(addresses, size))

    def mark_written(self, addresses: Array, size: int) -> None:
        cells = self._cells(addresses, size)
        self.writes[cells] = np.maximum(self.writes[cells], 1)

    def write(
        self, agent: Agent, site: Site, addresses: Array, size: int, changes: Callable[[], Array]
    ) -> None:
        """Check and record a write. `changes()` tells which lanes alter what is there."""
        cells = self._cells(addresses, size)
        for rows in self.reads.values():
            self._check(agent, rows.take(cells, axis=1), cells, needs_fence=self.warps is not None)
        written = self.writes.take(cells)
        if self._unordered(agent, written, needs_fence=True) is not None:
            self._check(agent, written * changes(), cells, needs_fence=True)
        self.writes[cells] = agent.actors | (agent.strand.cluster.run.time.now | site.bits)

    def _record_read(self, agent: Agent, site: Site, cells: Array) -> None:
        stamps = agent.actors | (agent.strand.cluster.run.time.now | site.bits)
        key = agent.actors if agent.warps is None and self.warps else None
        rows = self.reads.get(key)
        if rows is None:
            count = 2 if self.warps is None else self.warps if key is None else 1
            rows = self.reads[key] = np.zeros((count, len(self.writes)), np.int64)
        if self.warps is None:
            first = rows[0].take(cells)
            rows[0][cells] = np.where(first, first, stamps)
            rows[1][cells] = stamps
        elif agent.warps is None:
            rows[0][cells] = stamps
        else:
            rows.reshape(-1)[cells + agent.warps * rows.shape[1]] = stamps

    def _unordered(self, agent: Agent, stamps: Array, needs_fence: bool) -> Array | None:
        cluster = agent.strand.cluster
        actors = stamps & ACTOR
        crosses_proxy = needs_fence and agent.warps is None
        space = GLOBAL if self.warps is None else SHARED
        entries = cluster.clocks.actors.async_entry[space].take(actors) if crosses_proxy else actors
        late = stamps > agent.clocks.take(entries + agent.clock_starts)
        if not crosses_proxy and np.count_nonzero(late):
            late &= actors != agent.threads
        if self.warps is None:
            old = (stamps > START) & (stamps < cluster.running_since)
            if np.count_nonzero(old):
                late[old] = cluster.run.unordered_across(cluster, stamps[old], late[old])
        return late if np.count_nonzero(late) else None

    def _check(self, agent: Agent, stamps: Array, cells: Array, needs_fence: bool = False) -> None:
        late = self._unordered(agent, stamps, needs_fence)
        if late is not None:

            def where_late(values: Any) -> Array:
                return np.broadcast_to(values, late.shape)[late]  # type: ignore[no-any-return]

            addresses = self.start + where_late(cells) * self.cell
            raise Conflict(stamps[late], where_late(agent.actors), addresses, self.cell)
