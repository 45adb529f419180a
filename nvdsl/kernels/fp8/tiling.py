"""How `scaled_gemm` and `grouped_gemm` cut up a product."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import nvdsl as nv

ROWS = 64  # of one wgmma
STEP_BYTES = 128  # of K in one stage
_SHARED_BYTES = 224 * 1024  # what barriers and scales leave
_TILE_OVERHEAD = 64  # what a tile of any width spends on A, as a number of columns
_DOWN, _ACROSS = (2, 1), (1, 2)


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    accurate: bool = False
    ping_pong: bool = False  # each consumer has a tile of its own, instead of half the rows
    lead: int = 0  # steps by which the first consumer keeps ahead, in the accurate mode
    piece: int = 64  # the columns that leave at a time
    slots: int = 2

    @property
    def sharers(self) -> int:
        """The consumers that work on one tile."""
        return 1 if self.ping_pong else 2

    @property
    def consumer_rows(self) -> int:
        return self.rows // self.sharers

    @property
    def partial_columns(self) -> int:
        """The widest partial sum that fits in registers beside the total."""
        return self.columns if self.columns <= 192 else self.columns // 2

    @property
    def stages(self) -> int:
        leaving = 2 * self.slots * ROWS * self.piece * nv.bf16.itemsize
        return (_SHARED_BYTES - leaving) // ((self.rows + self.columns) * STEP_BYTES)


def _low_tilings(accurate: bool) -> list[Tiling]:
    """For so few rows that reading B is all the work."""
    return [Tiling(ROWS, width, accurate=accurate, ping_pong=True) for width in (256, 128, 64)]


def _tall_tilings(accurate: bool, cluster: tuple[int, int]) -> list[Tiling]:
    narrow = Tiling(128, 64, cluster, accurate)
    if not accurate:
        return [*(Tiling(128, width, cluster, ping_pong=True) for width in (128, 192)), narrow]
    # A consumer that adds up partial sums cannot keep the tensor cores busy alone.
    return [
        Tiling(128, 128, cluster, accurate, piece=128, slots=1),
        Tiling(128, 192, cluster, accurate, slots=1),  # which leaves room for a fifth stage
        Tiling(128, 256, cluster, accurate, lead=1),
        narrow,
    ]


def tilings(accurate: bool) -> list[Tiling]:
    """All that `choose_tiling` can return."""
    tall = (_tall_tilings(accurate, cluster) for cluster in (_DOWN, _ACROSS))
    return list(itertools.chain(_low_tilings(accurate), *tall))


def choose_tiling(rows: int, columns: int, groups: int, blocks: int, accurate: bool) -> Tiling:
    """The tiling whose busiest block ends first, if the groups are about equal."""
    height = nv.cdiv(rows, groups)

    def cost(tiling: Tiling) -> int:
        down, across = tiling.cluster
        patches = nv.cdiv(height, down * tiling.rows) * nv.cdiv(columns, across * tiling.columns)
        waves = nv.cdiv(min(groups, rows) * patches, max(blocks // (down * across), 1))
        hidden = tiling.rows > ROWS and (tiling.ping_pong or tiling.columns > 128)
        return waves * (tiling.columns + _TILE_OVERHEAD // (8 if hidden else 1))

    if height <= ROWS:
        return min(_low_tilings(accurate), key=cost)
    # A pair side by side wastes fewer rows where a group ends.
    cluster = _DOWN if groups == 1 and height > 2 * ROWS else _ACROSS
    return min(_tall_tilings(accurate, cluster), key=cost)
