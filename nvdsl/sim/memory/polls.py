"""What a poll is sure to have waited for.

The simulator runs one cluster at a time, so a poll mostly finds a flag's last value. If the thread
only compares it, and an older value that it might have read compares alike, then a card may run
it in just the same way with that one. So it acquires only what the oldest of those carries.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nvdsl.sim.memory.actors import TIME_SHIFT
from nvdsl.sim.memory.clocks import Clocks, Plane
from nvdsl.sim.memory.conflicts import Access
from nvdsl.sim.memory.shadow import Replaced, Shadow
from nvdsl.sim.values import NDArray

_VALUES_KEPT = 256  # at least, for each flag


def _values(access: Access) -> NDArray:
    return access.memory.get(access.addresses, access.size).view(f"i{access.size}")[:, 0]


class Polls:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._last: dict[tuple[Shadow, int, int], int] = {}  # when a thread polled an address

    def note_write(self, access: Access, shadow: Shadow, cells: NDArray) -> None:
        """Keep the state that an atomic write is about to replace."""
        nodes = np.zeros_like(cells) if shadow.signals is None else shadow.signals.take(cells)
        states = zip(_values(access).tolist(), nodes.tolist(), strict=True)
        for address, state in dict(zip(access.addresses.tolist(), states, strict=True)).items():
            older = shadow.replaced.setdefault((address, access.size), [])
            older.append(Replaced(self._clocks.time.now, *state))
            if len(older) > 2 * _VALUES_KEPT:
                del older[:-_VALUES_KEPT]

    def older_nodes(self, access: Access, shadow: Shadow, cells: NDArray) -> dict[int, int]:
        """By lane: the release that it surely sees, if it need not read the newest value."""
        time, threads = self._clocks.time, access.agent.team.threads.tolist()
        alike: dict[int, Sequence[Replaced]] = {}
        for lane, address in enumerate(access.addresses.tolist()):
            key = shadow, address, threads[lane]
            # Any fence may be a `fence.sc`, and those are ordered among themselves.
            since, self._last[key] = max(self._last.get(key, 0), time.last_fence), time.now
            older = shadow.replaced.get((address, access.size), [])
            if older and older[-1].time > since:
                if found := _alike(access, lane, [each for each in older if each.time > since]):
                    alike[lane] = found
        if not alike:
            return {}
        lanes = np.array(list(alike))
        horizons = self._horizons(shadow, cells[lanes], access.agent.team.threads[lanes])
        return {
            lane: next(each.node for each in older if each.time > horizon)
            for (lane, older), horizon in zip(alike.items(), horizons.tolist(), strict=True)
            if older[-1].time > horizon
        }

    def _horizons(self, shadow: Shadow, cells: NDArray, threads: NDArray) -> NDArray:
        """No thread reads a value older than one that it follows a write or a read of."""
        horizons = shadow.writes.take(cells) >> TIME_SHIFT
        for history in shadow.histories.values():
            # A history has each actor's last access, which stands for any before it.
            places, stamps = history.stamps_of(cells)
            known = self._clocks.known(threads[places], Plane.VISIBLE, stamps)
            np.maximum.at(horizons, places, np.minimum(known, stamps >> TIME_SHIFT))
        return horizons


def _alike(access: Access, lane: int, older: Sequence[Replaced]) -> list[Replaced]:
    assert access.poll is not None
    newest = _values(access)[lane]
    values = np.array([*(each.value for each in older), newest], newest.dtype)
    outcomes = access.poll(int(access.agent.team.threads[lane]), values)
    is_alike = (outcomes[:, :-1] == outcomes[:, -1:]).all(axis=0)
    return [older[place] for place in is_alike.nonzero()[0]]
