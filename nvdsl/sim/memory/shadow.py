"""Shadow memory: the stamps of the accesses to each cell of one buffer."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from nvdsl.sim.memory.actors import Scope
from nvdsl.sim.memory.history import History
from nvdsl.sim.values import NDArray

WIDEST_CELL = 16


class Use(NamedTuple):
    """A class of accesses that are kept in one `History`."""

    writes: bool
    is_async: bool = False
    scope: Scope | None = None  # of atomics
    observes: bool = False
    actor: int | None = None  # if the history is one actor's alone


# Plain writes that a write of the same value has replaced, with no order between them.
REPEATED_WRITES = Use(writes=True)


class Replaced(NamedTuple):
    """What a flag held until an atomic write at `time`."""

    time: int
    value: int
    node: int  # the last release that the value carried


class FlagHistory(NamedTuple):
    replaced: list[Replaced]
    backdated: dict[int, int]  # by a poll's stamp: a time at which the flag had what it acquired


class Shadow:
    """Cells are as wide as the narrowest access so far."""

    def __init__(self, start: int, size: int, cell: int = WIDEST_CELL) -> None:
        self.start = start
        while start % cell:
            cell //= 2
        self.cell = cell
        self.writes = np.zeros(-(-size // cell), np.int64)  # the last plain one
        self.histories: dict[Use, History] = {}
        self.latest: dict[Use, NDArray] = {}  # in shared memory: each actor's last logged time
        self.value_since: NDArray | None = None  # with repeated writes: the first one's time
        self.signals: NDArray | None = None  # the last release that each cell's value carries
        self.flags: dict[tuple[int, int], FlagHistory] = {}  # by address and size

    def cells(self, addresses: NDArray, size: int) -> NDArray:
        """`[cells of one access, lanes]`. Each address is a multiple of `size`'s lowest bit."""
        if size % self.cell:
            self._split_cells(self.cell // (size & -size))
        first = (addresses - self.start) >> (self.cell.bit_length() - 1)
        return first[None] if size == self.cell else first + np.arange(size // self.cell)[:, None]

    def _split_cells(self, factor: int) -> None:
        self.cell //= factor
        self.writes = self.writes.repeat(factor)
        for history in self.histories.values():
            history.split_cells(factor)
        if self.value_since is not None:
            self.value_since = self.value_since.repeat(factor)
        if self.signals is not None:
            self.signals = self.signals.repeat(factor)

    def address(self, cell: int) -> int:
        return self.start + cell * self.cell

    def last_writes(self) -> NDArray:
        """The stamp of each cell's last write, plain or atomic; 0 if there is none."""
        atomics = (history.last for use, history in self.histories.items() if use.writes)
        return reduce(np.maximum, atomics, self.writes)
