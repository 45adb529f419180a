"""How a product with block scales is cut up."""

from __future__ import annotations

import math
from dataclasses import dataclass

import nvdsl as nv
from nvdsl.kernels.fp8.scales import BLOCK
from nvdsl.kernels.fp8.tiling import ROWS

_LONGEST_RUN = 8
_STAGED_STEPS = 16  # whose scales are in shared memory


@dataclass(frozen=True)
class BlockTiling:
    rows: int
    columns: int
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    split: int = 1  # blocks of a cluster that share a tile's K
    part: int = 0
    sub: int = 0
    slot: int = 0
    band: int = 8
    longest: int = 8

    depth = BLOCK
    trims = ping_pong = stream_k = swap = False

    @property
    def consumers(self) -> int:
        return min(self.rows // ROWS, 2)

    @property
    def part_columns(self) -> int:
        """Two products this wide fit in the registers beside the totals."""
        return self.part or (self.columns if self.columns <= 128 else self.columns // 2)

    @property
    def parts(self) -> list[tuple[int, int]]:
        """The corner of each product that a consumer makes in a step."""
        tops, lefts = (
            range(0, self.rows // self.consumers, ROWS),
            range(0, self.columns, self.part_columns),
        )
        return [(top, left) for top in tops for left in lefts]

    @property
    def stripe(self) -> int:
        """The columns that share a scale of B, wherever the tile lies."""
        return math.gcd(self.columns, BLOCK)

    @property
    def stripes(self) -> int:
        """Rounded up, so that they load as vectors."""
        return 1 << (self.columns // self.stripe - 1).bit_length()

    @property
    def subtile(self) -> int:
        """The columns that TMA stores at a time."""
        return self.sub or math.gcd(self.part_columns // self.split, 64)

    @property
    def slots(self) -> int:
        """All of a tile, since nothing multiplies while a consumer waits for TMA."""
        return self.slot or len(self.parts) * self.part_columns // self.split // self.subtile

    def run(self, steps: int) -> int:
        """How many steps' products overlap. It divides a block's steps if it can."""
        own = steps // self.split
        return next(
            (n for n in range(self.longest, 3, -1) if own % n == 0), max(min(own, self.longest), 1)
        )

    def scale_stages(self, run: int) -> int:
        return min(_STAGED_STEPS // run, 4)

    @property
    def stages(self) -> int:
        scales = _STAGED_STEPS * (self.rows + self.stripes) * 4
        leaving = self.consumers * self.slots * ROWS * self.subtile * 2
        received = self.rows * self.columns * 4 * (self.split - 1) // self.split
        return nv.stages_that_fit(
            (self.rows + self.columns) * BLOCK, scales + leaving + received + 1024
        )


def block_tilings() -> list[BlockTiling]:
    """All that `choose_block_tiling` can return."""
    return [BlockTiling(64, 64), BlockTiling(128, 128, (1, 2))]


def choose_block_tiling(
    rows: int, columns: int, depth: int, groups: int | None, blocks: int
) -> BlockTiling:
    height = nv.cdiv(rows, groups or 1)
    if height <= ROWS:
        return BlockTiling(64, 64)
    return BlockTiling(128, 128, (1, 2))
