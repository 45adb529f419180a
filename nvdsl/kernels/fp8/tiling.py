"""How a product is cut up whose scales, if it has any, do not change along K."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.rule import Rule, Tiling

ROWS = 64  # of one wgmma
STEP_BYTES = 128  # of K in one stage
TRIM = 16  # the columns that a trimmed tile lacks
_RUN = 8  # ptxas cannot overlap products across a loop's iterations, so this many are unrolled
_SCALES_BYTES = 2560
_TRIMS_FROM_BYTES = 2048  # of K. Below it, the multiplies cannot hide such narrow stores
DOWN, ACROSS = (2, 1), (1, 2)
ACCURATE_SPEED = 1.8  # against 16-bit products, when each step is added to an f32 total


@dataclass(frozen=True)
class RowTiling:
    rows: int
    columns: int
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    accurate: bool = False
    ping_pong: bool = False  # each consumer has a tile of its own, instead of half the rows
    trims: bool = False  # some tiles are narrower, so that the blocks end together

    tile_k, split, stream_k, swap = STEP_BYTES, 1, False, False

    @property
    def sharers(self) -> int:
        """The consumers that work on one tile."""
        return 1 if self.ping_pong else 2

    @property
    def consumer_rows(self) -> int:
        return self.rows // self.sharers

    @property
    def cluster_rows(self) -> int:
        return self.rows * self.cluster[0]

    @property
    def band(self) -> int:
        """The cluster tiles that blocks go down before they move across."""
        return (8 if self.trims else 16) // self.cluster[0]

    def run(self, steps: int) -> int:
        """How many steps' products overlap in the accurate mode, if two fit beside the total.

        ptxas spills if there is only one run, or if short ones leave steps over.
        """
        if self.columns > 128:
            return 1
        if steps >= 2 * _RUN:
            return _RUN
        return max((n for n in (2, 4) if steps % n == 0 and steps > n), default=1)

    @property
    def subtile(self) -> int:
        """The columns that leave at a time."""
        if self.trims:
            return TRIM
        return 128 if self.columns == 128 and not self.ping_pong else 64

    @property
    def slots(self) -> int:
        """Consumers that share a tile must not wait for TMA, since nothing multiplies meanwhile."""
        return 4 if self.trims else 2 if self.ping_pong else self.columns // self.subtile

    @property
    def stages(self) -> int:
        leaving = 2 * self.slots * ROWS * self.subtile * nv.bf16.itemsize
        return nv.stages_that_fit((self.rows + self.columns) * STEP_BYTES, leaving + _SCALES_BYTES)


class TileRows(NamedTuple):
    """`rows` rows of clusters, each with `tiles` tiles, of which the last few are `trimmed`."""

    rows: nv.Integer
    tiles: nv.Integer
    trimmed: nv.Integer


class EvenCut(NamedTuple):
    upper: TileRows
    lower: TileRows


def cut_evenly(rows: nv.Integer, columns: nv.Integer, tiling: RowTiling, blocks: int) -> EvenCut:
    """Fill the last wave with more tiles, and trim as many as then still cover the columns."""
    clusters = max(blocks // tiling.cluster[0], 1)
    down = nv.cdiv(rows, tiling.cluster_rows)
    places = nv.cdiv(down * nv.cdiv(columns, tiling.columns), clusters) * clusters
    each, spare = divmod(places, down)

    def cut(count: nv.Integer, tiles: nv.Integer) -> TileRows:
        tiles = nv.minimum(tiles, nv.cdiv(columns, tiling.columns - TRIM))
        return TileRows(count, tiles, nv.minimum(tiles, (tiles * tiling.columns - columns) // TRIM))

    return EvenCut(cut(spare, each + 1), cut(down - spare, each))


def tilings(accurate: bool) -> list[RowTiling]:
    """All that `choose_tiling` can return."""
    widths = (192 if accurate else 256, 128, 64)
    low = [RowTiling(ROWS, width, accurate=accurate, ping_pong=True) for width in widths]
    # In the accurate mode, a whole tile's total would leave no registers for a step's product.
    tall = [
        RowTiling(128, width, cluster, accurate, ping_pong=width > 64 and not accurate)
        for cluster in (DOWN, ACROSS)
        for width in (64, 128, 192)
    ]
    return [*low, *tall, *(_trimmed(tiling) for tiling in tall if _can_trim(tiling))]


def _can_trim(tiling: RowTiling) -> bool:
    return tiling.ping_pong and tiling.cluster == DOWN


@cache
def _trimmed(tiling: RowTiling) -> RowTiling:
    return replace(tiling, trims=True)


def has_many_tiles(height: int, columns: int, groups: int, blocks: int) -> bool:
    """Whether tiles of 128 by 128 keep most blocks busy. Smaller ones multiply more slowly."""
    tiles = groups * nv.cdiv(height, 128) * nv.cdiv(columns, 128)
    return height > ROWS and 3 * tiles > 2 * blocks


def suits(tiling: Tiling, is_large: bool, has_groups: bool) -> bool:
    """Whether the rule should consider it.

    A pair side by side wastes fewer rows where a group ends. Otherwise, small tiles are faster
    one above the other.
    """
    is_small = min(tiling.rows, tiling.columns) < 128
    if tiling.cluster == (DOWN if has_groups else ACROSS if is_small else None):
        return False
    return not (is_large and is_small)


@cache
def _rule(accurate: bool, is_large: bool, has_groups: bool) -> Rule[RowTiling]:
    """It counts K in bytes, in which FP8 and bf16 take the same time."""
    suitable = [t for t in tilings(accurate) if suits(t, is_large, has_groups) and not t.trims]
    return Rule(suitable, item_bytes=(1, 1), speed=ACCURATE_SPEED if accurate else 2)


def choose_tiling(
    rows: int, columns: int, row_bytes: int, groups: int | None, blocks: int, accurate: bool
) -> RowTiling:
    """The shared rule's choice, if the groups are about equal."""
    batch = groups or 1
    height = nv.cdiv(rows, batch)
    rule = _rule(accurate, bool(has_many_tiles(height, columns, batch, blocks)), batch > 1)
    tiling = rule.choose(height, columns, row_bytes, batch, blocks).tiling
    trims = groups is None and row_bytes >= _TRIMS_FROM_BYTES and _can_trim(tiling)
    return _trimmed(tiling) if trims else tiling
