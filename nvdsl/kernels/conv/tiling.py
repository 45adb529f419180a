"""The shape of a block's work, and its choice for a problem."""

from __future__ import annotations

from dataclasses import dataclass, replace

import nvdsl as nv

SUBTILE_BYTES = 128  # the result leaves in subtiles of 64 rows this long
SLOTS = 2  # subtiles that each consumer has on their way
_MOST_STAGES = 12
_PAIRED_WAVES = 2  # from which multicast repays the slower start of a cluster


@dataclass(frozen=True)
class ConvTiling:
    """A block sums `tile_k` channels of one tap at a time, for `places` x `filters` results."""

    places: int
    filters: int
    tile_k: int = 64
    consumers: int = 2
    ping_pong: bool = False  # each consumer has a tile of its own, instead of some of its rows
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads

    @property
    def consumer_places(self) -> int:
        return self.places if self.ping_pong else self.places // self.consumers

    def stages(self, item_bytes: int) -> int:
        stage = (self.places + self.filters) * self.tile_k * item_bytes
        return nv.stages_that_fit(stage, self.consumers * SLOTS * 64 * SUBTILE_BYTES, _MOST_STAGES)


SQUARE = ConvTiling(128, 128, ping_pong=True)
PAIRED = ConvTiling(128, 128, ping_pong=True, cluster=(1, 2))  # the pair loads each pixel once
TALL = ConvTiling(192, 128, consumers=3)
NARROW = ConvTiling(128, 64, ping_pong=True)
TILINGS = (SQUARE, PAIRED, TALL, NARROW)


def choose(
    dtype: nv.DType, places: int, filters: int, channels: int, multiprocessors: int
) -> ConvTiling:
    """The tiling whose busiest block ends first. Its cost is for each result."""
    if dtype is nv.f32:
        costs = {ConvTiling(128, 128, 16): 1.0, ConvTiling(128, 64, 16): 1.15}
    else:
        costs = {SQUARE: 1.0, TALL: 1.02, NARROW: 1.3}
        is_large = places * filters >= _PAIRED_WAVES * multiprocessors * 128 * 128
        if is_large and channels > PAIRED.tile_k:  # with fewer, a pair only holds up the stores
            costs[PAIRED] = 0.97

    def time(tiling: ConvTiling) -> float:
        across = tiling.cluster[1]
        tiles = nv.cdiv(places, tiling.places) * nv.cdiv(filters, across * tiling.filters) * across
        return nv.cdiv(tiles, multiprocessors) * tiling.places * tiling.filters * costs[tiling]

    best = min(costs, key=time)
    return replace(best, tile_k=min(best.tile_k, 32)) if channels <= 32 else best
