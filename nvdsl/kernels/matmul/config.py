"""One way to run a 16-bit GEMM."""

from __future__ import annotations

import math
from dataclasses import dataclass

import nvdsl as nv

ITEM_BYTES = 2
_PIECE_BYTES = 128
_BAND_ROWS = 2048  # about as tall as one wave of tiles is then wide


@dataclass(frozen=True)
class Config:
    """A block's tile is `rows` x `columns`, and it goes through K in steps of `depth`."""

    rows: int
    columns: int
    depth: int = 64
    consumers: int = 2  # warpgroups that multiply
    ping_pong: bool = False  # each consumer has a tile of its own, instead of some of its rows
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    split: int = 1  # blocks of a cluster that share one tile's K
    slices: int = 1  # parts of K whose sums a second kernel adds up
    swap: bool = False  # compute the transpose, so that a short M need not fill wgmma's 64 rows
    inside: bool = False  # move the last tiles back, so that none hangs over the matrix's edge
    across_first: bool = False  # neighbouring blocks take tiles side by side, not one below another
    apart: bool = False  # each part of K is one stretch, instead of every n-th step
    streamed: tuple[bool, bool, bool] = (False, False, False)  # L2 need not keep A, B or the result

    @property
    def consumer_rows(self) -> int:
        return self.rows if self.ping_pong else self.rows // self.consumers

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumers)

    @property
    def registers(self) -> tuple[int | None, int | None]:
        is_tight = self.consumer_rows * self.columns >= 128 * 192
        return nv.split_registers(self.consumers, producer=24 if is_tight else 32)

    @property
    def cache_policies(self) -> list[str | None]:
        return ["evict_first" if once else None for once in self.streamed]

    @property
    def band(self) -> int:
        return 1 if self.across_first else _BAND_ROWS // (self.rows * self.cluster[0])

    @property
    def result_bytes(self) -> int:
        """Of each element that leaves the kernel. A slice's sums leave in f32."""
        return 4 if self.slices > 1 else ITEM_BYTES

    @property
    def piece_columns(self) -> int:
        """The result leaves in pieces this wide."""
        widest = _PIECE_BYTES // self.result_bytes
        return math.gcd(self.columns, widest) if self.columns % 32 == 0 else self.columns

    @property
    def slots(self) -> int:
        """How many such pieces each consumer can hold in shared memory."""
        return 2 if self.columns % 32 == 0 else 1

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
            leaving = self.consumers * self.slots * 64 * self.piece_columns * self.result_bytes
        return nv.stages_that_fit(self.stage_bytes, leaving)
