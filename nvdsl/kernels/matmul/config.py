"""One way to run a 16-bit GEMM. Whatever is not here is decided at run time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import nvdsl as nv

ITEM_BYTES = 2
_SUBTILE_BYTES = 128


@dataclass(frozen=True)
class Config:
    """A block's tile is `rows` x `columns`, and it goes through K in steps of `tile_k`."""

    rows: int
    columns: int
    tile_k: int = 64
    consumers: int = 2  # warpgroups that multiply
    ping_pong: bool = False  # each consumer has a tile of its own, instead of some of its rows
    cluster: tuple[int, int] = (1, 1)  # tiles down and across that share their loads
    split: int = 1  # blocks of a cluster that share one tile's K
    stream_k: bool = False  # blocks can share the K of the last wave's tiles
    swap: bool = False  # compute the transpose, so that a short M need not fill wgmma's 64 rows

    @property
    def sharers(self) -> int:
        """The consumers that work on one tile."""
        return 1 if self.ping_pong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.rows // self.sharers

    @property
    def accumulators(self) -> int:
        """The registers in which a thread holds its sums."""
        return self.consumer_rows * self.columns // nv.WARP_GROUP_SIZE

    @property
    def registers(self) -> tuple[int | None, int | None]:
        """The producer's and each consumer's, where an even share would not do."""
        if self.accumulators < 64:
            return None, None
        return nv.split_registers(self.consumers, producer=24 if self.accumulators >= 192 else 32)

    @property
    def scatters(self) -> bool:
        """Whether each block of a split finishes some columns. If not, the first takes all."""
        return self.columns % (8 * self.split) == 0

    @property
    def own_columns(self) -> int:
        """Those that one block writes."""
        return self.columns // self.split if self.scatters else self.columns

    def subtile_columns(self, result_bytes: int) -> int:
        """The width of the subtiles in which a tile leaves."""
        if self.own_columns % 32 and result_bytes == ITEM_BYTES:
            return self.own_columns
        return math.gcd(self.own_columns, _SUBTILE_BYTES // result_bytes)

    def buffers(self, result_bytes: int) -> tuple[int, int]:
        """The stages that fit, and each consumer's slots for subtiles in the room that is left."""
        stage = (self.rows + self.columns) * self.tile_k * ITEM_BYTES
        width = self.subtile_columns(result_bytes)
        slot = self.consumers * 64 * width * result_bytes
        subtiles = self.consumer_rows // 64 * self.own_columns // width
        inbox = 0
        if self.split > 1:
            inbox = (self.split - self.scatters) * self.rows * self.own_columns * nv.f32.itemsize
        stages = nv.stages_that_fit(stage, inbox + slot * (1 if width == self.own_columns else 2))
        return stages, nv.stages_that_fit(slot, inbox + stage * stages, most=subtiles + 1)
