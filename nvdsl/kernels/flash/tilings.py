"""Which kernel a call takes, and with what tiles. No choice depends on the number of keys."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import nvdsl as nv

_MOST_DECODED = 128  # queries
_CLUSTERS = (1, 2, 4, 8)


@dataclass(frozen=True)
class ForwardTiling:
    """A block multiplies 64 queries for each of its `consumers` by `keys` keys at a time."""

    keys: int
    consumers: int = 2
    queries_in_registers: bool = True
    query_stages: int = 1
    stages: int = 2  # of K, and of V


@dataclass(frozen=True)
class DecodeTiling:
    """A block has `rows` rows. Each warp takes `keys` keys at a step, through `stages` buffers.

    A `cluster` of blocks shares each sequence, unless the whole batch is shared out.
    """

    rows: int
    keys: int
    stages: int
    cluster: int
    warps: int = 4

    @property
    def threads(self) -> int:
        return 32 * self.warps


Tiling = ForwardTiling | DecodeTiling


class Extents(NamedTuple):
    """`group` heads share their keys and values, and `d` is the larger of those two's widths."""

    batch: int
    heads: int
    group: int
    queries: int
    d: int

    @property
    def decoding_rows(self) -> int:
        return 32 if self.d <= 128 and self.queries * self.group > 16 else 16

    @property
    def row_tiles(self) -> int:
        """Of a group, when decoding."""
        return nv.cdiv(self.queries * self.group, self.decoding_rows)

    @property
    def decoding_blocks(self) -> int:
        return self.batch * (self.heads // self.group) * self.row_tiles


def is_decoding(extents: Extents, multiprocessors: int) -> bool:
    """A block of either kernel takes about as long over the same keys, and decoding splits them."""
    if extents.queries > _MOST_DECODED:
        return False
    waves = nv.cdiv(extents.batch * extents.heads, multiprocessors)
    return extents.row_tiles == 1 or 4 * extents.decoding_blocks <= 3 * waves * multiprocessors


def for_decoding(extents: Extents, multiprocessors: int) -> DecodeTiling:
    """Half the multiprocessors can use all the bandwidth, and more blocks only add latency."""
    blocks = extents.decoding_blocks
    cluster = next((n for n in _CLUSTERS if 9 * blocks * n >= 4 * multiprocessors), _CLUSTERS[-1])
    return _for_decoding(extents.d, extents.decoding_rows, cluster)


@cache
def _for_decoding(d: int, rows: int, cluster: int) -> DecodeTiling:
    return DecodeTiling(rows, 32 if d <= 64 else 16, 3 if d <= 128 else 2, cluster)


def for_many(d: int, queries: int, is_even: bool, is_biased: bool = False) -> ForwardTiling:
    """`is_even` says that all queries see equally many keys."""
    # At d = 64 the softmax takes as long as the multiplies, so hiding it takes a third consumer.
    # That is a quarter faster, if its taller tiles waste no more on edges and diagonals.
    is_tall = 4 * 192 * nv.cdiv(queries, 192) <= 5 * 128 * nv.cdiv(queries, 128)
    return _for_many(d, d <= 64 and bool(is_tall if is_even else queries > 1800), is_biased)


@cache
def _for_many(d: int, is_tall: bool, is_biased: bool) -> ForwardTiling:
    if d > 192 or (is_biased and d > 128):  # the sums take most of the registers
        return ForwardTiling(keys=48 if is_biased else 64, queries_in_registers=False)
    if d > 128 or is_biased:
        return ForwardTiling(keys=64, stages=3)
    if is_tall:
        return ForwardTiling(keys=128, consumers=3, queries_in_registers=False, query_stages=2)
    return ForwardTiling(keys=128)
