"""How a product with block scales is cut up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import nvdsl as nv
from nvdsl.kernels.fp8.scales import BLOCK
from nvdsl.kernels.fp8.tiling import ACCURATE_SPEED, ACROSS, DOWN, ROWS, has_many_tiles, suits
from nvdsl.kernels.rule import Rule

LONGEST_RUN = 8  # of steps, which are unrolled and whose scales arrive together
SCALE_STAGES = 2
_WIDEST_PART = 192  # that fits in the registers beside its total
_MOST_IN_FLIGHT = 160 << 10  # bytes of a block; more only slows memory down
ALIGNED_ROWS = 4  # TMA reads scales from a multiple of this


@dataclass(frozen=True)
class BlockTiling:
    rows: int
    columns: int
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    split: int = 1  # blocks of a cluster that share a tile's K

    tile_k, ping_pong, stream_k, swap = BLOCK, False, False, False

    @property
    def consumers(self) -> int:
        return self.rows // ROWS

    @property
    def part(self) -> int:
        """The columns of each product that a consumer makes in a step."""
        return self.columns if self.columns <= _WIDEST_PART else self.columns // 2

    @property
    def products(self) -> int:
        """How many fit in the registers beside the totals."""
        return 1 if self.columns > 128 else 2

    @property
    def band(self) -> int:
        """The cluster tiles that blocks go down before they move across."""
        return 16 // self.cluster[0]

    @property
    def stripe(self) -> int:
        """The columns that share a scale of B, wherever the tile lies."""
        return math.gcd(self.columns, BLOCK)

    @property
    def stripes(self) -> int:
        return self.columns // self.stripe

    def stages(self, steps: int) -> int:
        """With more in flight the first arrives later, which a short product cannot make up."""
        stage = (self.rows + self.columns) * BLOCK
        most = max(min(steps // self.split // 2, _MOST_IN_FLIGHT // stage), 8)
        scales = SCALE_STAGES * LONGEST_RUN * (self.rows + ALIGNED_ROWS + self.stripes) * 4
        share = self.rows * self.columns // self.split
        leaving = share * 2 + (self.split - 1) * share * 4
        return nv.stages_that_fit(stage, scales + leaving + 1024, most)

    def run(self, steps: int) -> int:
        """The steps of a run. It divides a block's steps, unless it would then be short."""
        own = max(steps // self.split, 1)
        return next((n for n in range(LONGEST_RUN, 3, -1) if own % n == 0), min(own, LONGEST_RUN))


def block_tilings() -> list[BlockTiling]:
    """All that `choose_block_tiling` can return."""
    return [
        *(BlockTiling(64, columns) for columns in (32, 64, 96, 128)),
        *(BlockTiling(128, columns) for columns in (64, 96, 128)),
        *(BlockTiling(rows, 64, split=2) for rows in (64, 128)),
        BlockTiling(128, 128, ACROSS),
        *(BlockTiling(128, n, pair) for n in (160, 192, 224, 256) for pair in (DOWN, ACROSS)),
    ]


@cache
def _rule(is_large: bool, has_groups: bool) -> Rule[BlockTiling]:
    suitable = [tiling for tiling in block_tilings() if suits(tiling, is_large, has_groups)]
    return Rule(suitable, item_bytes=(1, 1), speed=ACCURATE_SPEED)


def choose_block_tiling(
    rows: int, columns: int, depth: int, groups: int | None, blocks: int
) -> BlockTiling:
    """The shared rule's choice, if the groups are about equal."""
    batch = groups or 1
    height = nv.cdiv(rows, batch)
    rule = _rule(bool(has_many_tiles(height, columns, batch, blocks)), batch > 1)
    return rule.choose(height, columns, depth, batch, blocks).tiling
