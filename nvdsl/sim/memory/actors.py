"""Who touches memory, with which instruction, and when.

An *actor* is whatever touches memory in an order of its own: a thread, each kind of asynchronous
copy that a thread starts, a warpgroup's tensor cores, or the copies that signal one mbarrier.
Each access leaves a *stamp*, one int64 that packs its time, its site and its actor.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import SourceLine
from nvdsl.sim.values import NDArray

_SITE_SHIFT = 18
TIME_SHIFT = 32
ACTOR = (1 << _SITE_SHIFT) - 1


def site_bits(stamps: NDArray) -> NDArray:
    return stamps & (1 << TIME_SHIFT) - (1 << _SITE_SHIFT)


class Scope(IntEnum):
    """The system's scope counts as the GPU's, since a launch has one GPU."""

    BLOCK = 0
    CLUSTER = 1
    GPU = 2


class Ordering(NamedTuple):
    """The scope and the strength of an atomic, a fence or a barrier. With neither it is relaxed."""

    scope: Scope
    acquires: bool = False
    releases: bool = False


@dataclass(frozen=True)
class AccessSite:
    """An op that touches memory. Reports say "thread 3 <verb> tile"."""

    line: SourceLine | None
    verb: str
    ordering: Ordering | None = None  # of an atomic
    observes: bool = False  # an atomic whose result is used; `red` learns nothing
    feeds_shared: bool = False  # a load whose value goes on to shared memory
    is_flag: bool = False  # an atomic on an integer
    polls: bool = False  # an atomic read whose value is only compared
    bits: int = 0  # its part of a stamp

    @property
    def writes(self) -> bool:
        return not self.verb.endswith("reads")

    @property
    def reads(self) -> bool:
        return not self.verb.endswith("writes")


class Sites:
    def __init__(self) -> None:
        self._numbered: dict[AccessSite, AccessSite] = {}
        self._by_number: list[AccessSite] = []

    def add(self, site: AccessSite) -> AccessSite:
        if site not in self._numbered:
            self._numbered[site] = replace(site, bits=len(self._by_number) << _SITE_SHIFT)
            self._by_number.append(self._numbered[site])
        return self._numbered[site]

    def of(self, stamp: int) -> AccessSite:
        return self._by_number[stamp % (1 << TIME_SHIFT) >> _SITE_SHIFT]

    def test(self, stamps: NDArray, holds: Callable[[AccessSite], bool]) -> NDArray:
        """Whether something `holds` of each stamp's site."""
        return np.array(list(map(holds, self._by_number))).take(site_bits(stamps) >> _SITE_SHIFT)

    def __iter__(self) -> Iterator[AccessSite]:
        return iter(self._by_number)


class Kind(Enum):
    THREAD = auto()  # the first four: one for each thread
    CP_ASYNC = auto()
    STORE_READ = auto()  # a bulk store is two actors, as it reads its source before it writes
    STORE_WRITE = auto()
    WGMMA = auto()  # one for each warpgroup
    MBARRIER = auto()  # one for each mbarrier
    PREVIOUS_KERNEL = auto()


_OF_THREADS = (Kind.THREAD, Kind.CP_ASYNC, Kind.STORE_READ, Kind.STORE_WRITE)


class Actor(NamedTuple):
    rank: int  # of its block, in the cluster
    kind: Kind
    number: int  # within the block


class Actors:
    """Numbers the actors of a cluster, kind after kind and block after block.

    Threads come first, so a thread's number in the cluster is that of its actor.
    """

    def __init__(self, threads: int, blocks: int, mbarriers: int, kinds: Collection[Kind]) -> None:
        self.threads, self.blocks, self.mbarriers = threads, blocks, mbarriers
        self.all_threads = threads * blocks
        self._per_block = {kind: threads * (kind in kinds) for kind in _OF_THREADS} | {
            Kind.THREAD: threads,
            Kind.WGMMA: -(-threads // hopper.WARPGROUP_SIZE),
            Kind.MBARRIER: mbarriers,
            Kind.PREVIOUS_KERNEL: 1,
        }
        self._first: dict[Kind, int] = {}
        self.count = 0
        for kind, per_block in self._per_block.items():
            self._first[kind] = self.count
            self.count += per_block * blocks
        self.generic = self._first[Kind.STORE_READ]  # those before this use the generic proxy
        self.owned = self._first[Kind.WGMMA]  # those before this belong to a thread
        actors = np.arange(self.count)
        self.owners = np.where(actors < self.owned, actors % self.all_threads, -1)
        self.is_load = np.zeros(self.count, bool)  # or a send
        self.is_load[self.span(Kind.MBARRIER)] = True
        self.ranks = np.concatenate([np.arange(blocks).repeat(n) for n in self._per_block.values()])

    def first(self, kind: Kind, rank: int = 0) -> int:
        return self._first[kind] + rank * self._per_block[kind]

    def has(self, kind: Kind) -> bool:
        return self._per_block[kind] > 0

    def span(self, kind: Kind) -> slice:
        return slice(self.first(kind), self.first(kind, self.blocks))

    def identify(self, actor: int) -> Actor:
        kind = next(kind for kind in reversed(Kind) if self._first[kind] <= actor)
        rank, number = divmod(actor - self._first[kind], self._per_block[kind])
        return Actor(rank, kind, number)
