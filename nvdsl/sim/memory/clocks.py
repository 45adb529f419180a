"""Vector clocks: what each warp of a cluster is ordered after.

An *actor* is whatever touches memory in an order of its own: a thread, a warpgroup's tensor
cores, a warp's asynchronous copies, or the copies that signal one mbarrier. Each access leaves a
*stamp*, one int64 that packs its time, its site and its actor. A *clock* has an entry for each
actor, and is ordered after a stamp if that entry is at least the stamp. A clock's second and third
parts say the same for the async proxy, in shared and in global memory: it follows an ordinary
access only through a proxy fence for that space.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import numpy as np

from nvdsl.core.errors import SourceLine
from nvdsl.sim.values import Array

if TYPE_CHECKING:
    from nvdsl.sim.machine.strand import Strand

ACTOR = (1 << 18) - 1
ATOMIC = 1 << 18
_SITE_SHIFT = 19
TICK = 1 << 35
SHARED, GLOBAL = 1, 2  # the async proxy's parts of a clock
START = TICK - 1  # every clock is ordered after time 0


@dataclass(frozen=True)
class Site:
    """An op that touches memory. `bits` is its part of a stamp."""

    line: SourceLine | None
    verb: str
    bits: int


class Sites:
    def __init__(self) -> None:
        self._sites: dict[tuple[SourceLine | None, str, bool], Site] = {}

    def add(self, line: SourceLine | None, verb: str, atomic: bool) -> Site:
        bits = len(self._sites) << _SITE_SHIFT | atomic * ATOMIC
        return self._sites.setdefault((line, verb, atomic), Site(line, verb, bits))

    def of(self, stamp: int) -> Site:
        return list(self._sites.values())[(stamp & START) >> _SITE_SHIFT]


class Time:
    """One counter for a whole launch."""

    def __init__(self) -> None:
        self.now = TICK

    def tick(self) -> int:
        """A clock entry that is after every stamp so far, and before every later one."""
        self.now += TICK
        return self.now - 1


class Kind(Enum):
    THREAD = auto()  # one for each thread
    CP_ASYNC = auto()  # the next three: one for each warp
    STORE_READ = auto()
    STORE_WRITE = auto()
    WGMMA = auto()  # one for each warpgroup
    MBARRIER = auto()  # one for each mbarrier


class Actors:
    """Numbers the actors of a cluster, block after block."""

    def __init__(self, threads: int, mbarriers: int, blocks: int) -> None:
        self.warps = -(-threads // 32)
        counts = [threads, self.warps, self.warps, self.warps, -(-threads // 128), mbarriers]
        self.mbarriers = mbarriers
        self.per_block = sum(counts)
        self.count = self.per_block * blocks
        self._first = {kind: sum(counts[:position]) for position, kind in enumerate(Kind)}
        actors = np.arange(self.count)
        self.is_generic = actors % self.per_block < self._first[Kind.STORE_READ]
        # Where the async proxy looks in a clock, to see whether it follows an actor's accesses.
        self.async_entry = {
            space: actors + space * self.count * self.is_generic for space in (SHARED, GLOBAL)
        }

    def number(self, rank: int, kind: Kind, index: Any) -> Any:
        return rank * self.per_block + self._first[kind] + index

    def identify(self, actor: int) -> tuple[int, Kind, int]:
        rank, rest = divmod(actor, self.per_block)
        kind = next(kind for kind in reversed(Kind) if self._first[kind] <= rest)
        return rank, kind, rest - self._first[kind]


@dataclass(slots=True)
class Agent:
    """Who makes an access. Each field is one number, or one for each lane."""

    strand: Strand
    actors: Any  # whose stamps it leaves
    threads: Any  # the actors whose earlier accesses it follows in program order
    clocks: Array  # flat
    clock_starts: Any  # of each lane's clock in `clocks`
    warps: Array | None = None  # within the block; None for the async proxy


class Clocks:
    """The clocks of a cluster's warps. The lanes of a warp share what any of them has learnt."""

    def __init__(self, actors: Actors, warps: int, time: Time) -> None:
        self.actors = actors
        self.time = time
        self.table = np.full((warps, 3 * actors.count), START, np.int64)
        self.published = self.blank()  # what has been released with the scope of the cluster

    def blank(self) -> Array:
        return np.full(self.table.shape[1], START, np.int64)

    def release(self, strand: Strand, clock: Array, lanes: Any = None) -> None:
        """Add to `clock` all that the strand, or some of its `lanes`, has done and seen."""
        rows, actors = strand.clock_rows, strand.actors
        if lanes is not None:
            actors = actors[lanes]
            rows = (
                strand.lane_rows[lanes] if len(actors) < 4 else np.unique(strand.lane_rows[lanes])
            )
        np.maximum(clock, self.table[rows].max(axis=0), out=clock)
        clock[actors] = self.time.tick()

    def acquire(self, strand: Strand, clock: Array) -> None:
        rows = strand.clock_rows
        self.table[rows] = np.maximum(self.table[rows], clock)

    def learn(self, rows: Any, actors: Any, entry: Any) -> None:
        self.table[rows, actors] = np.maximum(self.table[rows, actors], entry)

    def common(self, strand: Strand) -> Array:
        """What every warp of the strand is ordered after."""
        return self.table[strand.clock_rows].min(axis=0)  # type: ignore[no-any-return]

    def sync_warps(self, strand: Strand) -> None:
        """Order the strand's lanes within each warp."""
        self.table[strand.lane_rows, strand.actors] = self.time.tick()

    def fence_proxy(self, strand: Strand, spaces: tuple[int, ...]) -> None:
        count, rows = self.actors.count, strand.clock_rows
        for space in spaces:
            part = rows, slice(space * count, (space + 1) * count)
            self.table[part] = np.maximum(self.table[part], self.table[rows, :count])
            self.table[strand.lane_rows, strand.actors + space * count] = self.time.tick()
