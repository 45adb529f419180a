"""The shape of a block's work, and its choice for a problem."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import nvdsl as nv

PIECE_BYTES = 128  # the result leaves in pieces of 64 rows this long
_SHARED_BYTES = 232_448 - 512  # less the barriers
_MOST_STAGES = 12


@dataclass(frozen=True)
class Tiling:
    """A block sums `depth` channels of one tap at a time, for `places` x `filters` results."""

    places: int
    filters: int
    depth: int = 64
    consumers: int = 2
    ping_pong: bool = False  # each consumer has a tile of its own, instead of some of its rows
    cluster: int = 1  # blocks that share their loads of the filters
    slots: int = 2

    @property
    def consumer_places(self) -> int:
        return self.places if self.ping_pong else self.places // self.consumers

    @property
    def registers(self) -> tuple[int, int]:
        """The producer's, and each consumer's."""
        return (40, 232) if self.consumers == 2 else (32, 160)

    def stages(self, item_bytes: int) -> int:
        room = _SHARED_BYTES - self.consumers * self.slots * 64 * PIECE_BYTES
        return min(room // ((self.places + self.filters) * self.depth * item_bytes), _MOST_STAGES)


TILINGS = (Tiling(128, 256, cluster=2), Tiling(128, 128), Tiling(128, 64, ping_pong=True))


def choose(
    dtype: Any, places: int, filters: int, channels: int, taps: int, multiprocessors: int
) -> Tiling:
    if dtype is nv.f32:
        return Tiling(128, 64 if filters <= 64 else 128, 16)
    if filters <= 64:
        return Tiling(128, 64, 32 if channels <= 32 else 64, ping_pong=True)
    if filters <= 128 or places * filters <= 128 * 128 * multiprocessors:
        return Tiling(128, 128)
    return Tiling(128, 256, cluster=2)
