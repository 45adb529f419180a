"""What the memory model can find wrong, as plain data. `nvdsl.sim.reports` puts it into words."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from nvdsl.sim.memory.actors import AccessSite, Actor, Scope
from nvdsl.sim.memory.overlap import Rival
from nvdsl.sim.memory.spaces import Memory


@dataclass(frozen=True)
class Event:
    """One access."""

    cluster: int
    actor: Actor
    site: AccessSite


class Gap(Enum):
    """Why one access is not ordered after another."""

    NO_ORDER = auto()
    NOT_VISIBLE = auto()  # a barrier lies between them, but is too weak or too narrow
    NO_PROXY_FENCE = auto()
    UNLIKE_ATOMICS = auto()  # their scopes or proxies keep them from being atomic to each other


@dataclass(frozen=True)
class HandOver:
    """The atomics that seem meant to order two accesses, and which links of that chain hold."""

    signal: Event
    wait: Event
    signal_is_later: bool  # than the first access
    signaller_follows: bool  # the first access
    is_released: bool
    is_acquired: bool  # by the thread that waits
    passes_early: bool  # the wait would end on an older value too
    relaxed_relays: tuple[AccessSite, ...]  # other atomics, through which the chain may run


@dataclass(frozen=True)
class Race:
    memory: Memory
    addresses: range
    earlier: Event
    earlier_threads: tuple[int, ...]  # all in its block whose accesses of that kind conflict
    later: Event
    issuer: Actor  # the thread behind the later access
    is_async: bool  # the later access
    gap: Gap
    is_known_in_warp: bool  # another lane of the issuer's warp follows the earlier access
    hand_over: HandOver | None
    earlier_poll: AccessSite | None  # the last in the earlier block, before a read of its

    @property
    def scope(self) -> Scope:
        """The narrowest that holds both."""
        if self.earlier.cluster != self.later.cluster:
            return Scope.GPU
        return Scope.BLOCK if self.earlier.actor.rank == self.issuer.rank else Scope.CLUSTER


@dataclass(frozen=True)
class Unwritten:
    memory: Memory
    address: int
    read: Event


@dataclass(frozen=True)
class OutOfRange:
    memory: Memory
    address: int
    site: AccessSite


@dataclass(frozen=True)
class EarlyEntry:
    """An access to the shared memory of a block that may not have started."""

    rank: int
    address: int
    site: AccessSite


@dataclass(frozen=True)
class EarlyExit:
    """An access to the shared memory of a block that may have exited."""

    rank: int
    address: int
    access: Event


@dataclass(frozen=True)
class EarlyAccess:
    """An access to global memory while the previous kernel may still run."""

    memory: Memory
    access: Event
    is_constant: bool
    rival: Rival | None


Finding = Race | Unwritten | OutOfRange | EarlyEntry | EarlyExit | EarlyAccess
