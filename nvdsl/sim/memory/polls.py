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
from nvdsl.sim.memory.shadow import FlagHistory, Replaced, Shadow
from nvdsl.sim.values import NDArray

_VALUES_KEPT = 256  # at least, for each flag


def _values(access: Access) -> NDArray:
    return access.memory.get(access.addresses, access.size).view(f"i{access.size}")[:, 0]


class Polls:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks

    def note_write(self, access: Access, shadow: Shadow, time: int, nodes: NDArray) -> None:
        """Keep the states that an atomic write replaces. Each lane's carried one of `nodes`."""
        values = _values(access) if access.found is None else access.found
        columns = access.addresses.tolist(), values.tolist(), nodes.tolist()
        for address, value, node in zip(*columns, strict=True):
            older = shadow.flags.setdefault((address, access.size), FlagHistory([], {})).replaced
            older.append(Replaced(time, value, node))
            if len(older) > 2 * _VALUES_KEPT:
                del older[:-_VALUES_KEPT]

    def older_nodes(self, access: Access, shadow: Shadow, cells: NDArray) -> dict[int, int]:
        """By lane: the release that it surely sees, if it need not read the newest value."""
        time, nodes = self._clocks.time, {}
        for lane, address in enumerate(access.addresses.tolist()):
            flag = shadow.flags.get((address, access.size))
            # Any fence may be a `fence.sc`, and those are ordered among themselves.
            if flag and (alike := _alike(access, lane, flag.replaced, time.last_fence)):
                thread = int(access.agent.team.threads[lane])
                horizon = self._horizon(shadow, flag, cells[lane : lane + 1], thread)
                if oldest := next((each for each in alike if each.time > horizon), None):
                    nodes[lane] = oldest.node
                    flag.backdated[time.now << TIME_SHIFT | access.site.bits | thread] = (
                        oldest.time - 1
                    )
        return nodes

    def _horizon(self, shadow: Shadow, flag: FlagHistory, cell: NDArray, thread: int) -> int:
        """No thread reads a value older than one that it follows a write or a read of."""
        horizon = int(shadow.writes[cell[0]]) >> TIME_SHIFT
        for history in shadow.histories.values():
            # A history has each actor's last access, which stands for any before it.
            if len(stamps := history.stamps_of(cell)[1]):
                known = self._clocks.known(np.full(len(stamps), thread), Plane.VISIBLE, stamps)
                times = [flag.backdated.get(x, x >> TIME_SHIFT) for x in stamps.tolist()]
                horizon = max(horizon, int(np.minimum(known, times).max()))
        return horizon


def _alike(access: Access, lane: int, replaced: Sequence[Replaced], since: int) -> list[Replaced]:
    assert access.poll is not None
    if not (older := [each for each in replaced if each.time > since]):
        return []
    newest = _values(access)[lane]
    values = np.array([*(each.value for each in older), newest], newest.dtype)
    outcomes = access.poll(int(access.agent.team.threads[lane]), values)
    is_alike = (outcomes[:, :-1] == outcomes[:, -1:]).all(axis=0)
    return [older[place] for place in is_alike.nonzero()[0]]
