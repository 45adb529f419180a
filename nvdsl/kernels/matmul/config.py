"""One way to run a 16-bit GEMM."""

from __future__ import annotations

import math
from dataclasses import dataclass

SHARED_BYTES = 232_448
ITEM_BYTES = 2
_BARRIER_BYTES = 512
_MOST_STAGES = 16


@dataclass(frozen=True)
class Config:
    """A block's tile is `rows` x `columns`, and it goes through K in steps of `depth`."""

    rows: int
    columns: int
    depth: int = 64
    consumers: int = 2  # warpgroups that multiply
    ping_pong: bool = False  # each consumer has a tile of its own, instead of some of its rows
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    split: int = 1  # blocks that share one tile's K
    swap: bool = False  # compute the transpose, so that a short M need not fill wgmma's 64 rows
    band: int = 8
    blocks_per_sm: int = 1
    prefetch: int = 0  # steps brought into L2 while the previous kernel ends
    cache: tuple[str | None, str | None] = (None, None)  # the L2 policies of A and B
    promotion: int = 128

    @property
    def consumer_rows(self) -> int:
        return self.rows if self.ping_pong else self.rows // self.consumers

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumers)

    @property
    def registers(self) -> tuple[int | None, int | None]:
        """The producer's and each consumer's, where the even share would not do."""
        return {2: (40, 232), 3: (32, 160)}.get(self.consumers, (None, None))

    @property
    def piece_columns(self) -> int:
        """The result leaves in pieces this wide."""
        return math.gcd(self.columns, 64) if self.columns % 32 == 0 else self.columns

    @property
    def slots(self) -> int:
        return (
            1
            if self.piece_columns == self.columns and self.consumer_rows == 64 or self.columns % 32
            else 2
        )

    @property
    def scatters(self) -> bool:
        """Whether each block of a split finishes some columns. If not, the first takes all."""
        return self.columns % (8 * self.split) == 0

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * self.depth * ITEM_BYTES

    @property
    def stages(self) -> int:
        """As many as fit beside the buffers through which the result leaves."""
        if self.split > 1:
            parts = (self.split - 1) / self.split if self.scatters else self.split
            leaving = math.ceil(parts * self.rows * self.columns * 4)
        else:
            leaving = self.consumers * self.slots * 64 * self.piece_columns * ITEM_BYTES
        room = (SHARED_BYTES + 1024) // self.blocks_per_sm - 1024 - leaving - _BARRIER_BYTES
        return min(room // self.stage_bytes, _MOST_STAGES)
