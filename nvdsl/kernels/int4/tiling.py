"""How `int4_gemm` cuts up a product."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import nvdsl as nv
from nvdsl.kernels.int4.format import STRIP, Scaling

WRITER_SLOTS = 2
_TOKENS = (8, 16, 32, 64, 128)
_TOKENS_OF_A_STAGE = 16384
_SPLITS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Int4Tiling:
    """A block has `across` by `deep` consumers, each with `strips` strips and a part of each stage.

    The `split` blocks of a cluster share out the stages.
    """

    tokens: int
    across: int
    deep: int = 1
    strips: int = 1
    split: int = 1

    @property
    def consumers(self) -> int:
        return self.across * self.deep

    @property
    def columns(self) -> int:
        return self.across * self.strips * STRIP

    @property
    def stores_by_tma(self) -> bool:
        return self.tokens >= 64

    @property
    def depth(self) -> int:
        """The rows of K in a stage. With few tokens they are many, since each wait costs much."""
        return min(
            256 * self.deep,
            _TOKENS_OF_A_STAGE // self.tokens // self.strips if self.tokens < 128 else 128,
        )

    @property
    def consumer_depth(self) -> int:
        return self.depth // self.deep

    @property
    def subtile(self) -> int:
        """The tokens that TMA stores at a time."""
        return min(self.tokens // self.split, 64)

    def stages(self, scaling: Scaling) -> int:
        scales = scaling.groups_in(self.depth) * scaling.terms * scaling.dtype.itemsize
        stage = self.tokens * self.depth * 2 + self.columns * (self.depth // 2 + scales)
        sums = self.strips * self.tokens // 2  # of a thread
        received = self.consumers * (self.split - 1) * nv.cdiv(sums, self.split)
        other = (received + self.across * (self.deep - 1) * sums) * nv.WARP_GROUP_SIZE * 4
        if self.stores_by_tma:
            other += self.consumers * WRITER_SLOTS * STRIP * self.subtile * 2
        return nv.stages_that_fit(stage, other + 1024)


def tilings(tokens: int | None = None) -> list[Int4Tiling]:
    """All that `choose_tiling` can return, or those for one height of tile."""
    if tokens is None:
        return [tiling for height in _TOKENS for tiling in tilings(height)]
    if tokens >= 64:
        return [Int4Tiling(tokens, 2, strips=2), *(Int4Tiling(tokens, 2, split=s) for s in _SPLITS)]
    shapes = ((1, 4), (2, 2), (3, 1), (4, 1), (5, 1))
    return [Int4Tiling(tokens, *shape, split=split) for split in _SPLITS for shape in shapes]


def choose_tiling(rows: int, columns: int, depth: int, blocks: int) -> Int4Tiling:
    tokens = min(max(1 << (rows - 1).bit_length(), _TOKENS[0]), _TOKENS[-1])
    return _fastest(tokens, nv.cdiv(rows, tokens), columns, depth, blocks)


@lru_cache(maxsize=4096)
def _fastest(tokens: int, down: int, columns: int, depth: int, blocks: int) -> Int4Tiling:
    def cycles(tiling: Int4Tiling) -> float:
        clusters = max((blocks if tiling.split <= 2 else blocks * 10 // 11) // tiling.split, 1)
        waves = nv.cdiv(down * nv.cdiv(columns, tiling.columns), clusters)
        rows = nv.cdiv(nv.cdiv(depth, tiling.depth), tiling.split) * tiling.depth
        per_row = max(
            tiling.columns * max(tokens, 64) / 2048, (2 * tokens + tiling.columns / 2) / 32
        )
        return waves * (rows * per_row + (1000 if tiling.split == 1 else 3000))

    return min(tilings(tokens), key=cycles)
