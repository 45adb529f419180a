"""Which kernel a call takes, and with what tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import nvdsl as nv

_MOST_DECODED = 128  # queries
_FEW_ROWS = 192  # in a whole batch
_CLUSTERS = (1, 2, 4, 8)
_SHORT = 32  # steps, below which the waste of a partial one matters


@dataclass(frozen=True)
class ForwardTiling:
    """A block multiplies 64 queries for each of its `consumers` by `keys` keys at a time.

    `is_triangular` says that query i sees keys 0 to i of a dense batch, and that there is no mask.
    A tile's rows are the same queries of so many adjacent `heads`, which share keys and values.
    Where the last keys fill only part of a step, that step takes `last_keys`.
    """

    keys: int
    consumers: int = 2
    queries_in_registers: bool = True
    query_stages: int = 1
    stages: int = 2  # of K, and of V
    is_triangular: bool = False
    heads: int = 1
    last_keys: int | None = None

    @property
    def rows(self) -> int:
        return 64 * self.consumers

    @property
    def queries(self) -> int:
        """Of each head. A warp's rows are of one, so some warps may be left over."""
        warps = 4 * self.consumers
        return self.rows // next(n for n in range(self.heads, warps + 1) if warps % n == 0)

    @property
    def hides_once(self) -> bool:
        """Whether a tile's diagonal lies within one step."""
        return self.is_triangular and self.keys % self.queries == 0

    @property
    def is_lifted(self) -> bool:
        """Whether consumers without queries go in the first tile, which takes the fewest steps."""
        return self.is_triangular and self.consumers > 2 and self.heads == 1


@dataclass(frozen=True)
class DecodeTiling:
    """A block has `rows` rows, and `queues` of `stages` buffers, each of `keys` keys and values.

    A queue has `readers` warps, which share out the rows.
    A `cluster` of blocks shares each sequence, unless the whole batch is shared out.
    """

    rows: int
    keys: int
    stages: int
    cluster: int
    readers: int = 1
    queues: int = 4

    @property
    def threads(self) -> int:
        return 32 * self.queues * self.readers


Tiling = ForwardTiling | DecodeTiling


class Extents(NamedTuple):
    """`group` heads share their keys and values, and `d` is the larger of those two's widths."""

    batch: int
    heads: int
    group: int
    queries: int
    d: int

    @property
    def groups(self) -> int:
        return self.batch * (self.heads // self.group)

    @property
    def decoding_rows(self) -> int:
        """Fewer rows read the keys more often, but are sooner done if blocks are to spare."""
        rows = self.queries * self.group
        return 32 if self.d <= 128 and rows > 16 and self.groups * rows > _FEW_ROWS else 16

    @property
    def row_tiles(self) -> int:
        """Of a group, when decoding."""
        return nv.cdiv(self.queries * self.group, self.decoding_rows)

    @property
    def decoding_blocks(self) -> int:
        return self.groups * self.row_tiles


def is_decoding(extents: Extents, multiprocessors: int) -> bool:
    """A block of either kernel takes about as long over the same keys, and decoding splits them."""
    if extents.queries > _MOST_DECODED:
        return False
    waves = nv.cdiv(extents.batch * extents.heads, multiprocessors)
    return extents.row_tiles == 1 or 4 * extents.decoding_blocks <= 3 * waves * multiprocessors


def for_decoding(extents: Extents, multiprocessors: int) -> DecodeTiling:
    """Half the multiprocessors can use all the bandwidth, and more blocks only add latency.

    It does not depend on the number of keys, so a growing cache compiles nothing.
    """
    blocks, rows = extents.decoding_blocks, extents.decoding_rows
    if rows == 16:
        cluster = next((n for n in _CLUSTERS if 9 * blocks * n >= 4 * multiprocessors), 8)
    else:  # the largest clusters that are sure to run at once, though each stays within a GPC
        room = dict.fromkeys((8, 4, 3), multiprocessors * 8 // 9) | {2: multiprocessors}
        cluster = next((n for n, most in room.items() if blocks * n <= most), 1)
    return _for_decoding(extents.d, rows, cluster)


@cache
def _for_decoding(d: int, rows: int, cluster: int) -> DecodeTiling:
    readers = rows // 16 if cluster > 1 else 1  # otherwise two blocks share a multiprocessor
    return DecodeTiling(rows, 32 if d <= 64 else 16, 3 if d <= 128 else 2, cluster, readers)


def for_dense(
    extents: Extents, keys: int, window: tuple[int | None, int | None], mask: nv.DType | None
) -> ForwardTiling:
    (left, right), (_, _, group, queries, d) = window, extents
    is_even, is_plain = left is None and right is None, left is None and mask is None
    is_biased = mask is not None and mask is not nv.bool_
    is_triangular = bool(is_plain and right is not None and right == 0)
    is_tall = _is_tall(d, queries, is_even)
    tiling = _for_many(d, is_tall, is_biased, is_triangular)
    if is_tall and not is_even and mask is None:  # shorter tiles waste less on the diagonal
        tiling = _with_best_heads(tiling, group, lambda each: queries + each.queries)
    elif mask is None:  # several heads cost up to 3%

        def padded(each: ForwardTiling) -> int:
            return nv.cdiv(queries, each.queries) * each.queries * (32 if each.heads > 1 else 31)

        tiling = _with_best_heads(tiling, group, padded)
    if is_plain and is_even and tiling.keys < keys < _SHORT * tiling.keys:
        for part in (tiling.keys // 4, tiling.keys // 2):
            if (keys - 1) % tiling.keys < part:
                return _with_last_keys(tiling, part)
    return tiling


def for_ragged(d: int, group: int, queries: int) -> ForwardTiling:
    """Of packed or paged sequences that have about so many queries."""
    tiling = _for_many(d, _is_tall(d, queries, is_even=False))
    return _with_best_heads(tiling, group, lambda each: queries + each.queries // 2)


def _with_best_heads(
    tiling: ForwardTiling, group: int, cost: Callable[[ForwardTiling], int]
) -> ForwardTiling:
    """More heads leave each fewer queries of a tile, and so less waste at a sequence's end.

    `cost` is that of a head, if no warp were left over.
    """
    best, *others = _packings(tiling, group)
    for each in others:
        if cost(each) * best.heads * best.queries < cost(best) * each.heads * each.queries:
            best = each
    return best


@cache
def _packings(tiling: ForwardTiling, group: int) -> list[ForwardTiling]:
    """With one head, with the most that leave no warp over, and with the most of all."""
    warps = 4 * tiling.consumers
    most = next(heads for heads in range(warps, 0, -1) if group % heads == 0)
    return [replace(tiling, heads=heads) for heads in sorted({1, math.gcd(group, warps), most})]


def _is_tall(d: int, queries: int, is_even: bool) -> bool:
    """At d = 64 the softmax takes as long as the multiplies, so hiding it takes a third consumer.

    That is a quarter faster, if its taller tiles waste no more on edges and diagonals.
    """
    if d > 64:
        return False
    if is_even:
        return bool(4 * 192 * nv.cdiv(queries, 192) <= 5 * 128 * nv.cdiv(queries, 128))
    return bool(queries > 1800)


@cache
def _for_many(
    d: int, is_tall: bool, is_biased: bool = False, is_triangular: bool = False
) -> ForwardTiling:
    if d > 192 or (is_biased and d > 128):  # the sums take most of the registers
        tiling = ForwardTiling(keys=48 if is_biased else 64, queries_in_registers=False)
    elif d > 128 or is_biased:
        tiling = ForwardTiling(keys=64, stages=3)
    elif is_tall:
        tiling = ForwardTiling(keys=128, consumers=3, queries_in_registers=False, query_stages=2)
    else:
        tiling = ForwardTiling(keys=128)
    return replace(tiling, is_triangular=is_triangular)


@cache
def _with_last_keys(tiling: ForwardTiling, keys: int) -> ForwardTiling:
    return replace(tiling, last_keys=keys)
