"""The rule by which the matrix products choose their tiles. It times nothing and lists no shapes.

Three things limit a product: its busiest multiprocessor, the L2 cache and memory. They overlap,
though never fully, so its time is taken as the root of the sum of their squares. To that are added
the last tile's epilogue, and the cost of joining the parts of K if it was cut.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from nvdsl import StreamK

# In nanoseconds, as measured on an H200.
LAUNCH = 3100.0  # from the kernel before to the first multiply, and from the last store on
MULTIPLY = 1 / 3200  # a 16-bit multiply-add, in one multiprocessor
ARRIVAL = 1 / 130  # a byte that reaches one multiprocessor
FILL = 1 / 100  # more for one past the edge of its matrix, which TMA fills with zeros
REQUEST = 1 / 60_000  # a byte asked of L2, which serves neighbours that ask alike as one
STRADDLING = 1 / 9800  # more for one in a row that lies across two of L2's lines
MEMORY = 1 / 4900  # a byte to or from memory
TILE, WRITE = 300.0, 0.033  # an epilogue, and each of its elements
CLUSTER = 170.0  # the start of one that multicasts
PEER, EXCHANGE = 135.0, 0.095  # each further block that shares a tile's K, and each element
SECOND_KERNEL, PARTIAL_SUM = 1550.0, 0.002  # stream-K's, and each element that it adds
# Factors on those.
_NARROW_SUBTILES = 1.45  # an epilogue whose subtiles are less than 64 wide
_PING_PONG_MULTIPLY, _PING_PONG_EPILOGUE = 0.96, 0.5

MOST_KERNELS = 10  # that one matrix of weights needs, over all numbers of rows
_WELL_FILLED = 0.85  # the part of the blocks that level parts must keep busy
_WORTH_A_KERNEL = 0.001  # the part of the mean time that one more must save

Times = NDArray[np.float64]


class Tiling(Protocol):
    """What the rule must know of a way to run a product. Rows and columns are the kernel's."""

    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def tile_k(self) -> int: ...  # of K in a step
    @property
    def cluster(self) -> tuple[int, int]: ...  # tiles down and across that share their loads
    @property
    def split(self) -> int: ...  # blocks of a cluster that share a tile's K
    @property
    def stream_k(self) -> bool: ...  # whether it can cut the last wave with `nv.StreamK`
    @property
    def ping_pong(self) -> bool: ...  # whether one consumer writes while another multiplies
    @property
    def swap(self) -> bool: ...  # whether it computes the transpose


T = TypeVar("T", bound=Tiling)


class Choice(NamedTuple, Generic[T]):
    tiling: T
    cuts: bool  # these two are `nv.StreamK`'s
    evenly: bool
    ever_cuts: bool  # for any number of rows


class ProductShape(NamedTuple):
    """All of a product but its rows. `straddling` is the part of a's and of b's rows that do."""

    columns: int
    depth: int
    batch: int
    multiprocessors: int
    straddling: tuple[float, float] = (0.0, 0.0)


def _granule(extent: int, parts: int) -> int:
    """A power of two, of which `extent` has from `parts` to twice as many."""
    return max(1 << extent.bit_length() >> 1, parts) // parts


def _row_counts() -> list[int]:
    counts = [8]
    while (rows := counts[-1]) < 1 << 20:
        counts.append(rows + (min(max(_granule(rows, 16), 8), 128) if rows < 16384 else rows // 2))
    return counts


_ROWS = _row_counts()
# Each doubling of the rows is as likely as the next, and many programs use round numbers.
_LIKELIHOOD = np.diff(np.log2([1, *_ROWS])) + [
    (n >= 256) * 4.0 ** (1 - n.bit_count()) for n in _ROWS
]
_LIKELIHOOD[np.array(_ROWS) > 16384] /= 16


class Rule(Generic[T]):
    """Chooses among `tilings`, for operands with elements of `item_bytes`.

    `speed` is that of the tensor cores, as a multiple of their speed with 16-bit numbers.
    `finishing` is the work of the epilogue, as a multiple of converting and writing.
    """

    def __init__(
        self,
        tilings: Sequence[T],
        item_bytes: tuple[float, float] = (2, 2),
        speed: float = 1,
        finishing: float = 1,
    ) -> None:
        self.tilings, self._item_bytes, self._speed = tilings, item_bytes, speed
        self._write = WRITE * finishing
        numbers = [
            (t.rows, t.columns, t.tile_k, *t.cluster, t.split, t.stream_k, t.ping_pong, t.swap)
            for t in tilings
        ]
        self._table = np.array(numbers, float).T[..., None]
        self._plan = lru_cache(maxsize=1024)(self.plan)

    def choose(
        self,
        rows: int,
        columns: int,
        depth: int,
        batch: int,
        multiprocessors: int,
        straddling: tuple[float, float] = (0.0, 0.0),
    ) -> Choice[T]:
        """Nearby sizes share a plan, so that a new size mostly costs a look-up."""
        columns += -columns % _granule(columns, 64)
        batch += -batch % _granule(batch, 32)
        depth -= depth % _granule(depth, 16)  # down, since each block of a split needs a step
        ends, choices = self._plan(ProductShape(columns, depth, batch, multiprocessors, straddling))
        return choices[bisect_left(ends, rows)]

    def plan(self, problem: ProductShape) -> tuple[list[int], list[Choice[T]]]:
        """The fastest for each range of rows, among the few tilings that serve them all best.

        The first list has the most rows of each range but the last.
        """
        all_times = self.times(np.array(_ROWS, float), problem)
        times = all_times.min(axis=0)
        losses = np.minimum(times / times.min(axis=0), 100) ** 2  # so that large ones weigh more
        kept: list[int] = []
        least = np.full(len(_ROWS), np.inf)
        while len(kept) < MOST_KERNELS:
            totals = np.minimum(losses, least) @ _LIKELIHOOD
            if totals.min() > (1 - _WORTH_A_KERNEL) * (least @ _LIKELIHOOD):
                break
            kept.append(int(totals.argmin()))
            least = np.minimum(least, losses[kept[-1]])
        winners = np.array(kept)[times[kept].argmin(axis=0)]
        ways = all_times[:, winners, range(len(_ROWS))].argmin(axis=0)
        pairs = list(zip(winners.tolist(), ways.tolist(), strict=True))
        cutters = {i for i, way in pairs if way}
        choices = {
            (i, w): Choice(self.tilings[i], w > 0, w > 1, i in cutters) for i, w in set(pairs)
        }
        lasts = [i for i in range(len(pairs) - 1) if pairs[i] != pairs[i + 1]]
        return [_ROWS[i] for i in lasts], [choices[pairs[i]] for i in (*lasts, -1)]

    def times(self, rows: Times, problem: ProductShape) -> Times:
        """By way, tiling and rows. The last wave's tiles stay whole, or are cut level or evenly."""
        tall, wide, tile_k, down, across, split, stream_k, ping_pong, swap = self._table

        def as_computed(first: Times | float, second: Times | float) -> tuple[Times, Times]:
            return np.where(swap, second, first), np.where(swap, first, second)

        (m, n), k = as_computed(rows, problem.columns), max(problem.depth, 1)
        a_bytes, b_bytes = as_computed(*self._item_bytes)
        # Clusters of more than two leave some multiprocessors idle.
        size, steps = down * across * split, np.ceil(k / tile_k / split)
        at_once = np.maximum(problem.multiprocessors * np.where(size > 2, 10 / 11, 1) // size, 1)
        jobs_down, jobs_across = np.ceil(m / (tall * down)), np.ceil(n / (wide * across))
        jobs = problem.batch * jobs_down * jobs_across
        waves = np.ceil(jobs / at_once)
        last = jobs - (waves - 1) * at_once

        multiply = MULTIPLY / self._speed * tall * wide
        a_zeros, b_zeros = np.maximum(tall - m, 0) / across, np.maximum(wide - n, 0) / down
        arrival = a_bytes * (ARRIVAL * tall + FILL * a_zeros)
        arrival += b_bytes * (ARRIVAL * wide + FILL * b_zeros)
        step = tile_k * np.maximum(multiply * np.where(ping_pong, _PING_PONG_MULTIPLY, 1), arrival)
        write = self._write * np.where(wide % 64, _NARROW_SUBTILES, 1)
        epilogue = TILE + write * tall * wide / split
        wave = steps * step + epilogue * np.where(ping_pong, _PING_PONG_EPILOGUE, 1)

        a_straddles, b_straddles = as_computed(*problem.straddling)
        a_requests = a_bytes * np.minimum(tall, m) * down * (REQUEST + STRADDLING * a_straddles)
        b_requests = b_bytes * np.minimum(wide, n) * across * (REQUEST + STRADDLING * b_straddles)
        cache = jobs * k * (a_requests + b_requests)
        memory = MEMORY * problem.batch * (k * (m * a_bytes + n * b_bytes) + 2 * m * n)

        ends = LAUNCH + CLUSTER * (down * across > 1) + epilogue
        ends += np.where(split > 1, PEER * (split - 1) + EXCHANGE * tall * wide, 0)
        earlier_waves, others = (waves - 1) * wave, cache**2 + memory**2

        def time(share: Times) -> Times:
            """If each block takes `share` steps of the last wave."""
            return ends + np.sqrt((earlier_waves + share * step) ** 2 + others)

        def time_if_cut(share: Times, suits: NDArray[np.bool_]) -> Times:
            adding = SECOND_KERNEL + PARTIAL_SUM * last * steps / share * size * tall * wide
            return np.where(suits & (share < steps), time(share) + adding, np.inf)

        # A split must fit in one wave, and have a step for each of its blocks.
        fits = (split == 1) | ((waves == 1) & (k > tile_k * (split - 1)))
        parts = np.floor(at_once / last)
        level, even = (
            np.ceil(steps / np.minimum(parts, StreamK.MOST_PARTS)),
            np.ceil(last * steps / at_once),
        )
        # Blocks that are not level in K share nothing in L2, so each operand must be read once.
        is_read_once = np.minimum(jobs_down, jobs_across) == 1
        needs_even = is_read_once & (parts * last < _WELL_FILLED * at_once)
        whole = np.where(fits, time(steps), np.inf)
        cuts = stream_k > 0
        return np.stack([whole, time_if_cut(level, cuts), time_if_cut(even, cuts & needs_even)])
