"""How `int4_gemm` cuts up a product."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import nvdsl as nv
from nvdsl.kernels.int4.format import STRIP, Scaling
from nvdsl.kernels.rule import Rule

WRITER_SLOTS = 2
_TOKENS = (8, 16, 32, 64, 128)
_MANY_TOKENS = 64  # from which multiplying takes as long as widening
_STAGED_ELEMENTS = 16384  # of `a`, in one stage for each consumer


@dataclass(frozen=True)
class Int4Tiling:
    """A block has `across` by `deep` consumers, each with `strips` strips.

    The `split` blocks of a cluster share out K, and `deep` consumers take a block's stages in turn.
    """

    tokens: int
    across: int
    deep: int = 1
    strips: int = 1
    split: int = 1

    cluster, stream_k, ping_pong, swap = (1, 1), False, False, False

    @property
    def rows(self) -> int:
        """For the rule: those of a 16-bit product that would take as long."""
        return max(self.tokens, _MANY_TOKENS)

    @property
    def consumers(self) -> int:
        return self.across * self.deep

    @property
    def columns(self) -> int:
        return self.across * self.strips * STRIP

    @property
    def stores_by_tma(self) -> bool:
        return self.tokens >= _MANY_TOKENS

    @property
    def tile_k(self) -> int:
        """For the rule: the rows of K that give each consumer a stage."""
        return self.stage_k * self.deep

    @property
    def stage_k(self) -> int:
        """The rows of K in a stage. With few tokens they are many, since each wait costs much."""
        return max(min(256, _STAGED_ELEMENTS // (self.tokens * self.strips * self.deep)), 128)

    @property
    def subtile(self) -> int:
        """The tokens that TMA stores at a time."""
        return min(self.tokens // self.split, 64)

    def stages(self, scaling: Scaling) -> int:
        scales = scaling.groups_in(self.stage_k) * scaling.terms * scaling.dtype.itemsize
        stage = self.tokens * self.stage_k * 2 + self.columns * (self.stage_k // 2 + scales)
        sums = self.strips * self.tokens // 2  # of a thread
        received = self.consumers * (self.split - 1) * nv.cdiv(sums, self.split)
        other = (received + self.across * (self.deep - 1) * sums) * nv.WARP_GROUP_SIZE * 4
        if self.stores_by_tma:
            other += self.consumers * WRITER_SLOTS * STRIP * self.subtile * 2
        count = nv.stages_that_fit(stage, other + 1024)
        return count - count % self.deep  # a stage keeps its consumer, who then sees every phase


def tilings(tokens: int | None = None) -> list[Int4Tiling]:
    """All that `choose_tiling` can return, or those for one height of tile."""
    if tokens is None:
        return [tiling for height in _TOKENS for tiling in tilings(height)]
    if tokens >= _MANY_TOKENS:
        narrow = [Int4Tiling(tokens, 2, split=split) for split in (1, 2, 4, 8)]
        return [Int4Tiling(tokens, 2, strips=2), *narrow]
    # Widening bounds a multiprocessor, so a block's share of the strips comes in fine steps.
    splits = {
        (1, 4): (1, 2, 3, 4, 5, 6, 8),
        (2, 2): (1, 5),
        (3, 1): (1, 2, 4),
        (4, 1): (1,),
        (5, 1): (1, 2, 4),
    }
    return [Int4Tiling(tokens, *shape, split=n) for shape in splits for n in splits[shape]]


_LARGEST = Int4Tiling(_TOKENS[-1], 2, strips=2)


@cache
def _rule(tokens: int, columns: int) -> Rule[Int4Tiling]:
    # Fewer clusters of 3, 5 or 6 fit than the rule assumes, and a second wave doubles the time.
    candidates = [
        tiling
        for tiling in tilings(tokens)
        if tiling.split == 1
        or nv.cdiv(columns, tiling.columns) * tiling.split
        <= nv.multiprocessors(cluster=tiling.split)
    ]
    return Rule(candidates, item_bytes=(2 * tokens / candidates[0].rows, 0.5))


def choose_tiling(rows: int, columns: int, depth: int, blocks: int) -> Int4Tiling:
    """The shared rule's choice, among the lowest tiles that hold the rows."""
    tokens = next((height for height in _TOKENS if rows <= height), _TOKENS[-1])
    if rows > _MANY_TOKENS and nv.cdiv(rows, tokens) * columns >= 4 * blocks * _LARGEST.columns:
        return _LARGEST  # it multiplies fastest, and the last wave matters little
    return _rule(tokens, columns).choose(rows, columns, depth, 1, blocks).tiling
