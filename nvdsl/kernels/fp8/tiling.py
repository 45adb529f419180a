"""How `scaled_gemm` and `grouped_gemm` cut up a product."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import nvdsl as nv

ROWS = 64  # of one wgmma
STEP_BYTES = 128  # of K in one stage
TRIM = 16  # the columns that a trimmed tile lacks
_RUN = 8  # ptxas cannot overlap products across a loop's turns, so this many are unrolled
_SCALES_BYTES = 2560
_TILE_OVERHEAD = 64  # what a tile of any width spends on A, as a number of columns
_TRIMS_FROM_BYTES = 2048  # of K. Below it, the multiplies cannot hide such narrow pieces
_DOWN, _ACROSS = (2, 1), (1, 2)
# By width and cluster: the factor on the time of pairs that ask too much of an H100's L2.
_HANDICAPS = {(128, _DOWN): 1.08, (192, _ACROSS): 1.04}


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    accurate: bool = False
    ping_pong: bool = False  # each consumer has a tile of its own, instead of half the rows
    trims: bool = False  # some tiles are narrower, so that the blocks end together

    @property
    def sharers(self) -> int:
        """The consumers that work on one tile."""
        return 1 if self.ping_pong else 2

    @property
    def consumer_rows(self) -> int:
        return self.rows // self.sharers

    @property
    def patch_rows(self) -> int:
        return self.rows * self.cluster[0]

    @property
    def band(self) -> int:
        """The patches that blocks go down before they move across."""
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
    def piece(self) -> int:
        """The columns that leave at a time."""
        if self.trims:
            return TRIM
        return 128 if self.columns == 128 and not self.ping_pong else 64

    @property
    def slots(self) -> int:
        """Consumers that share a tile must not wait for TMA, since nothing multiplies meanwhile."""
        return 4 if self.trims else 2 if self.ping_pong else self.columns // self.piece

    @property
    def stages(self) -> int:
        leaving = 2 * self.slots * ROWS * self.piece * nv.bf16.itemsize
        return nv.stages_that_fit((self.rows + self.columns) * STEP_BYTES, leaving + _SCALES_BYTES)


class Rows(NamedTuple):
    """`rows` rows of patches, each with `tiles` tiles, of which the last few are `trimmed`."""

    rows: Any
    tiles: Any
    trimmed: Any


class Cut(NamedTuple):
    upper: Rows
    lower: Rows


def cut_evenly(rows: Any, columns: int, tiling: Tiling, blocks: int) -> Cut:
    """Fill the last wave with more tiles, and trim as many as then still cover the columns."""
    clusters = max(blocks // tiling.cluster[0], 1)
    down = nv.cdiv(rows, tiling.patch_rows)
    places = nv.cdiv(down * nv.cdiv(columns, tiling.columns), clusters) * clusters
    each, spare = divmod(places, down)

    def cut(count: Any, tiles: Any) -> Rows:
        tiles = nv.minimum(tiles, nv.cdiv(columns, tiling.columns - TRIM))
        return Rows(count, tiles, nv.minimum(tiles, (tiles * tiling.columns - columns) // TRIM))

    return Cut(cut(spare, each + 1), cut(down - spare, each))


def _low_tilings(accurate: bool) -> list[Tiling]:
    """For so few rows that reading B is all the work."""
    widths = (192 if accurate else 256, 128, 64)
    return [Tiling(ROWS, width, accurate=accurate, ping_pong=True) for width in widths]


def _tall_tilings(accurate: bool, cluster: tuple[int, int], may_trim: bool) -> list[Tiling]:
    narrow = Tiling(128, 64, cluster, accurate)
    if accurate:  # a whole tile's total would leave no registers for a step's product
        return [*(Tiling(128, width, cluster, accurate) for width in (128, 192)), narrow]
    plain = [Tiling(128, width, cluster, ping_pong=True) for width in (128, 192)]
    return [*plain, narrow, *(replace(each, trims=True) for each in plain if may_trim)]


def tilings(accurate: bool) -> list[Tiling]:
    """All that `choose_tiling` can return."""
    tall = _tall_tilings(accurate, _DOWN, True) + _tall_tilings(accurate, _ACROSS, False)
    return _low_tilings(accurate) + tall


def choose_tiling(
    rows: int, columns: int, row_bytes: int, groups: int | None, blocks: int, accurate: bool
) -> Tiling:
    """The tiling whose busiest block ends first, if the groups are about equal."""
    height = nv.cdiv(rows, groups or 1)

    def cost(tiling: Tiling) -> int:
        down, across = tiling.cluster
        clusters = max(blocks // (down * across), 1)
        patches = nv.cdiv(height, tiling.patch_rows) * nv.cdiv(columns, across * tiling.columns)
        waves = whole_waves = nv.cdiv(min(groups or 1, rows) * patches, clusters)
        if tiling.trims:
            cut = cut_evenly(rows, columns, tiling, blocks)
            whole_waves = nv.cdiv(sum(x.rows * (x.tiles - x.trimmed) for x in cut), clusters)
        hidden = tiling.rows > ROWS and tiling.columns >= 128
        each = tiling.columns + _TILE_OVERHEAD // (8 if hidden else 1)
        return waves * each - (waves - whole_waves) * TRIM

    if height <= ROWS:
        return min(_low_tilings(accurate), key=cost)
    # A pair side by side wastes fewer rows where a group ends.
    across = _tall_tilings(accurate, _ACROSS, may_trim=False)
    if groups not in (None, 1) or height <= 2 * ROWS:
        return min(across, key=cost)
    down = _tall_tilings(accurate, _DOWN, groups is None and row_bytes >= _TRIMS_FROM_BYTES)
    return min(down + across, key=lambda t: cost(t) * _HANDICAPS.get((t.columns, t.cluster), 1))
