"""Accesses that need not be ordered among themselves, such as reads: every actor's last is kept."""

from __future__ import annotations

import numpy as np

from nvdsl.sim.memory.actors import ACTOR, TIME_SHIFT
from nvdsl.sim.memory.clocks import Time
from nvdsl.sim.values import NDArray

_MOST_UNSORTED = 1 << 18
Entries = tuple[NDArray, NDArray]  # cells, and a stamp for each


class History:
    """One stamp for each cell, and a log for the cells that several actors have touched.

    The log is sorted only when it is searched or has grown long, into runs of doubling size.
    """

    def __init__(self, cells: int, time: Time) -> None:
        self.last = np.zeros(cells, np.int64)
        self.crowded: NDArray | None = None  # the cells whose stamps are all in the log
        self.blocks: set[tuple[int, int]] = set()  # the cluster and rank of all who came
        self._time = time
        self._floors: NDArray | None = None  # by cell: the log's stamps before this are dropped
        self._batches: list[Entries] = []
        self._unsorted = 0
        self._runs: list[Entries] = []

    def forget_before(self, cells: NDArray, stamps: NDArray) -> None:
        """Drop the stamps of each cell that are older than the given one."""
        stale = cells[self.last.take(cells) < stamps]
        self.last[stale] = 0
        if self.crowded is not None:
            if self._floors is None:
                self._floors = np.zeros_like(self.last)
            self.crowded[stale], self._floors[cells] = False, stamps

    def add(self, cells: NDArray, stamps: NDArray, since: int = 0) -> None:
        """Record `[cells, lanes]`.

        Stamps before `since` may be another cluster's, whose actors have the same numbers.
        """
        crowded = None if self.crowded is None else self.crowded.take(cells)
        if crowded is not None and crowded.all():
            self.last[cells] = stamps
        else:
            old = self.last.take(cells)
            self.last[cells] = stamps
            is_crowded = crowded is not None and crowded.any()
            if not (is_crowded or self._is_shared(old, cells, stamps, since)):
                return
            if self.crowded is None:
                self.crowded = np.zeros(len(self.last), bool)
            unlogged = (old != 0) & ~self.crowded.take(cells)
            self._batches.append((cells[unlogged], old[unlogged]))
            self.crowded[cells] = True
        self._batches.append((cells, stamps))
        self._unsorted += cells.size

    def _is_shared(self, old: NDArray, cells: NDArray, stamps: NDArray, since: int) -> bool:
        if np.count_nonzero(old):
            by_others = ((old ^ stamps) & ACTOR != 0) | (old < since)
            if np.count_nonzero(old * by_others):
                return True
        return np.size(stamps) > 1 and bool((self.last.take(cells) != stamps).any())

    @property
    def is_long(self) -> bool:
        return self._unsorted > _MOST_UNSORTED

    def sort(self, settled: NDArray | None = None) -> None:
        """Sort the log, less the stamps up to `settled`, after which every thread is ordered."""
        batches = self._batches
        if settled is not None:
            batches = [(c, s) for c, s in batches if (s >> TIME_SHIFT > settled[s & ACTOR]).any()]
        run = [(cells.ravel(), np.broadcast_to(s, cells.shape).ravel()) for cells, s in batches]
        size, self._batches, self._unsorted = sum(len(cells) for cells, _ in run), [], 0
        if not size:
            return
        while self._runs and len(self._runs[-1][0]) <= 2 * size:
            run.insert(0, self._runs.pop())
            size += len(run[0][0])
        cells, stamps = map(np.concatenate, zip(*run, strict=True))
        if self._floors is not None:
            is_kept = stamps >= self._floors.take(cells)
            cells, stamps = cells[is_kept], stamps[is_kept]
        keys = cells * (ACTOR + 1) + (stamps & ACTOR)
        order = keys.argsort(kind="stable")
        keys, stamps = keys[order], stamps[order]
        clusters = self._time.clusters_of(stamps)
        is_last = np.ones(len(keys), bool)
        is_last[:-1] = (keys[1:] != keys[:-1]) | (clusters[1:] != clusters[:-1])
        self._runs.append((cells[order[is_last]], stamps[is_last]))

    def logged(self, cells: NDArray) -> Entries:
        """Every logged stamp of `cells`, after the place in `cells` to which each belongs."""
        self.sort()
        found = [(cells[:0], cells[:0])]
        for run_cells, stamps in self._runs:
            starts = run_cells.searchsorted(cells)
            counts = run_cells.searchsorted(cells, "right") - starts
            places = np.arange(len(cells)).repeat(counts)
            shifts = starts - (counts.cumsum() - counts)
            found.append((places, stamps[np.arange(len(places)) + shifts[places]]))
        places, stamps = map(np.concatenate, zip(*found, strict=True))
        return places, stamps

    def stamps_of(self, cells: NDArray) -> Entries:
        """As `logged`, with the cells that are not crowded too."""
        places, stamps = self.logged(cells)
        last = self.last.take(cells)
        used = last.nonzero()[0]
        return np.append(places, used), np.append(stamps, last[used])

    def split_cells(self, factor: int) -> None:
        self.sort()
        self.last = self.last.repeat(factor)
        if self.crowded is not None:
            self.crowded = self.crowded.repeat(factor)
        if self._floors is not None:
            self._floors = self._floors.repeat(factor)
        for number, (cells, stamps) in enumerate(self._runs):
            cells = (cells * factor + np.arange(factor)[:, None]).ravel()
            order = cells.argsort(kind="stable")
            self._runs[number] = cells[order], np.tile(stamps, factor)[order]
