"""Release sequences: what the value in an atomic's cell carries to the thread that reads it.

Each lane's releasing write is a node, linked to the one that its read-modify-write replaced. Most
are never read, so a chain's clock is worked out only when a thread acquires it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nvdsl.sim.memory.actors import AccessSite, Ordering, Scope
from nvdsl.sim.memory.clocks import COMPLETED, Clock, Clocks, ClockSnapshot, Plane, in_planes
from nvdsl.sim.memory.vectors import Vectors, joined_vectors, single, vector_of
from nvdsl.sim.values import NDArray

_REMEMBERED = 128
Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(slots=True, eq=False)
class Signal:
    """The writes of one atomic op. Its lanes are the nodes from `first` on; node 0 is none."""

    first: int
    previous: NDArray
    cluster: int
    rank: int
    threads: NDArray
    site: AccessSite
    ordering: Ordering
    snapshot: ClockSnapshot

    def published(self, lanes: list[int], scope: Scope) -> Clock:
        clock = self.snapshot.clock(lanes)
        return clock if self.ordering.releases else clock.fenced(scope)


def _remember(memo: dict[Key, Value], key: Key, value: Value) -> None:
    memo.pop(key, None)
    memo[key] = value
    if len(memo) > _REMEMBERED:
        del memo[next(iter(memo))]


class LaunchSignals:
    """Those of a whole launch."""

    def __init__(self) -> None:
        self.next_node = 1
        self._signals: list[Signal] = []
        self._firsts: list[int] = []
        self._across_clusters: dict[int, tuple[Vectors, Vectors]] = {}

    def add(self, signal: Signal) -> None:
        self._signals.append(signal)
        self._firsts.append(signal.first)
        self.next_node += len(signal.previous)

    def _find(self, node: int) -> tuple[Signal, int]:
        signal = self._signals[bisect_right(self._firsts, node) - 1]
        return signal, node - signal.first

    def is_only_by(self, node: int, cluster: int, thread: int) -> bool:
        """Whether a chain holds just one thread's releases, which its next store continues."""
        signal, lane = self._find(node)
        is_own = (signal.cluster, signal.threads[lane]) == (cluster, thread)
        return is_own and not (signal.site.reads and signal.previous[lane])

    def walk(self, node: int, stops: Callable[[int], bool]) -> tuple[int, dict[Signal, list[int]]]:
        """The node at which a chain `stops`, and the lanes of each signal after that."""
        lanes = defaultdict(list)
        while node and not stops(node):
            signal, lane = self._find(node)
            lanes[signal].append(lane)
            node = signal.previous.item(lane)
        return node, lanes

    def across_clusters(self, node: int) -> tuple[Vectors, Vectors]:
        """What a chain publishes to the whole GPU, and what of that has a proxy fence."""
        memo = self._across_clusters
        end, signals = self.walk(node, memo.__contains__)
        visible, proxy = memo.get(end, ({}, {}))
        for signal, lanes in signals.items():
            if signal.ordering.scope is Scope.GPU:
                clock = signal.published(lanes, Scope.GPU)
                visible = _with_plane(visible, clock, Plane.VISIBLE, signal.cluster)
                proxy = _with_plane(proxy, clock, Plane.PROXY_GLOBAL, signal.cluster)
        _remember(memo, node, (visible, proxy))
        return visible, proxy


def _with_plane(vectors: Vectors, clock: Clock, plane: int, cluster: int) -> Vectors:
    vectors = joined_vectors(vectors, clock.remote[plane])
    local = clock.local[plane]
    return joined_vectors(vectors, single(cluster, local.copy())) if local.any() else vectors


class ClusterSignals:
    """One cluster's view of the signals."""

    def __init__(self, signals: LaunchSignals, clocks: Clocks) -> None:
        self._signals, self._clocks = signals, clocks
        self._first_node = signals.next_node  # earlier ones cannot be this cluster's
        self._memo: dict[tuple[int, int | None], Clock | None] = {}

    def carried(self, node: int, rank: int, widest: Scope) -> Iterator[tuple[Scope, Clock]]:
        """What block `rank` can get from a chain, with the scope that each part takes."""
        if clock := self._from_own(node, rank):
            yield Scope.BLOCK, clock
        if widest >= Scope.CLUSTER and self._clocks.actors.blocks > 1:
            if clock := self._from_own(node, None):
                yield Scope.CLUSTER, clock
        if widest is Scope.GPU:
            yield Scope.GPU, self._from_all(node)

    def _from_own(self, node: int, rank: int | None) -> Clock | None:
        """The releases by one block of the cluster, or by any."""
        memo, scope = self._memo, Scope.CLUSTER if rank is None else Scope.BLOCK
        end, signals = self._signals.walk(node, lambda n: n < self._first_node or (n, rank) in memo)
        total = memo.get((end, rank))
        for signal, lanes in signals.items():
            is_own = signal.cluster == self._clocks.cluster and rank in (None, signal.rank)
            if is_own and signal.ordering.scope >= scope:
                clock = signal.published(lanes, scope)
                if total:
                    clock.join(total)
                total = clock
        _remember(memo, (node, rank), total)
        return total

    def _from_all(self, node: int) -> Clock:
        visible, proxy = self._signals.across_clusters(node)
        clock, own = self._clocks.blank(), self._clocks.cluster
        clock.remote = in_planes({Plane.VISIBLE: visible, Plane.PROXY_GLOBAL: proxy})
        # What went out to another cluster may have come back.
        for planes, vectors in ((COMPLETED, visible), (Plane.PROXY_GLOBAL, proxy)):
            if (vector := vector_of(vectors, own)) is not None:
                clock.local[planes] = vector
        return clock


def chained(cells: NDArray, heads: NDArray, first: int) -> NDArray:
    """The node before each lane's read-modify-write: an earlier lane's, or the cell's head."""
    order = cells.argsort(kind="stable")
    repeats = (cells[order[1:]] == cells[order[:-1]]).nonzero()[0]
    previous = heads.copy()
    previous[order[repeats + 1]] = first + order[repeats]
    return previous


def lanes_by_node(nodes: NDArray) -> Iterator[tuple[int, NDArray]]:
    for node in np.unique(nodes[nodes != 0]).tolist():
        yield node, (nodes == node).nonzero()[0]
