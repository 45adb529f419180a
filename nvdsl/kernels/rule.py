"""The rule by which the matrix products choose their tiles. It times nothing and lists no shapes.

Three things limit a product: its busiest multiprocessor, the L2 cache and memory. They overlap,
though never fully, so its time is taken as the cube root of the sum of their cubes. To that are
added the last tile's epilogue, and the cost of joining the parts of K if it was cut.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from nvdsl import StreamK
from nvdsl.kernels.operands import ALIGNMENT, LINE_BYTES

# In nanoseconds, as measured on an H200. A request asks L2 for up to one of its lines.
LAUNCH, BLOCK = 2400.0, 4.0  # from the kernel before to the first multiply, and for each block
MULTIPLY = 1 / 3400  # a 16-bit multiply-add, in one multiprocessor
ARRIVAL = 1 / 142  # a byte that reaches one multiprocessor
REQUEST, FILL = 0.66, 4.5  # for one TMA unit; and a line past the matrix's edge, which it zeroes
SERVICE = 0.004  # a request, in all of L2, which serves neighbours that ask alike as one
UNSHARED = 0.0058  # more for one that it cannot: a misaligned row's further ones, and a split's
POWER = 0.05  # a block's request in a full wave, since at the power limit it slows the clock
MEMORY = 1 / 4900  # a byte to or from memory
TILE, WRITE = 220.0, 0.055  # an epilogue, and each of its elements
CLUSTER = 80.0  # the start of one that multicasts
PEERS, EXCHANGE = 27.0, 0.053  # a split's further blocks, squared, and each element of its tile
STREAM_K = 350.0  # the longer start of a kernel that can cut
SECOND_KERNEL, PARTIAL_SUM = 1400.0, 0.003  # once it does, and each element that is added
# Factors on those.
_MULTICAST_ARRIVAL = 1.28  # since a stage is free only once the whole cluster has read it
_SHORT_STEPS = 1.055  # on memory, if a step takes only one line of each row
_READ_TWICE = 1.1  # on memory, if two clusters, each in its own step, read the larger operand
_NARROW_ROWS = 1.2  # an epilogue that writes less than a line of each row at a time
_HIDDEN_EPILOGUE, _LONE_EPILOGUE = 0.3, 1.5  # ping-pong's: under a multiply, and the last one

MOST_KERNELS = 10  # that one matrix of weights needs, over all numbers of rows
_WELL_FILLED = 0.85  # the part of the blocks that level parts must keep busy
_WORTH_A_KERNEL = 0.003  # the part of the mean loss that one more must save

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


class ProductShape(NamedTuple):
    """All of a product but its rows. `extra` has the `extra_requests` of a and of b."""

    columns: int
    depth: int
    batch: int
    multiprocessors: int
    extra: tuple[float, float] = (0.0, 0.0)


def extra_requests(pitch: int) -> float:
    """The mean for a line's worth of a row, beyond the first, if rows are `pitch` bytes apart.

    A row that starts inside a line takes a second, and one that starts inside a 32-byte sector
    costs two more.
    """
    alignment = math.gcd(pitch, LINE_BYTES)
    inside_a_sector = 0.5 if alignment <= ALIGNMENT else 0.0
    return 1 - alignment / LINE_BYTES + 2 * inside_a_sector


def _granule(extent: int, parts: int) -> int:
    """A power of two, of which `extent` has from `parts` to twice as many."""
    return max(1 << extent.bit_length() >> 1, parts) // parts


def _cube(times: Times) -> Times:
    return times * times * times  # much faster than a power


def _row_counts() -> list[int]:
    counts = [8]
    while (rows := counts[-1]) < 1 << 20:
        counts.append(rows + (min(max(_granule(rows, 16), 8), 128) if rows < 16384 else rows // 2))
    return counts


_ROWS = _row_counts()
# Each doubling of the rows is as likely as the next, and many programs use round numbers.
_LIKELIHOOD = np.diff(np.log2([1, *_ROWS])) + [
    (n >= 16) * 4.0 ** (1 - n.bit_count()) for n in _ROWS
]
_LIKELIHOOD[np.array(_ROWS) > 16384] /= 16
_SQUARE_LIKELIHOOD = 4.0  # of as many rows as columns


def _best_few(losses: Times, likelihood: Times) -> list[int]:
    """The few tilings whose least loss, for each number of rows, has the lowest mean."""

    def totals(others: list[int]) -> Times:
        """With each tiling beside `others`."""
        return np.minimum(losses, losses[others].min(axis=0, initial=np.inf)) @ likelihood

    kept = [int(totals([]).argmin())]
    while len(kept) < MOST_KERNELS:
        with_each = totals(kept)
        if with_each.min() > (1 - _WORTH_A_KERNEL) * with_each[kept[0]]:
            break
        kept.append(int(with_each.argmin()))
    for _ in range(2 * len(kept)):  # the first were picked to serve all rows, and may give way
        kept = [*kept[1:], int(totals(kept[1:]).argmin())]
    return kept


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
        extra: tuple[float, float] = (0.0, 0.0),
    ) -> Choice[T]:
        """Nearby sizes share a plan, so that a new size mostly costs a look-up."""
        columns += -columns % _granule(columns, 64)
        batch += -batch % _granule(batch, 32)
        depth -= depth % _granule(depth, 16)  # down, since each block of a split needs a step
        ends, choices = self._plan(ProductShape(columns, depth, batch, multiprocessors, extra))
        return choices[bisect_left(ends, rows)]

    def fastest(self, rows: int, problem: ProductShape) -> Choice[T]:
        """Among all tilings, for a caller that sees few sizes and so need not keep to a plan."""
        times = self.times(np.array([rows], float), problem)
        way, index = divmod(int(times.argmin()), len(self.tilings))
        return Choice(self.tilings[index], way > 0, way > 1)

    def plan(self, problem: ProductShape) -> tuple[list[int], list[Choice[T]]]:
        """The fastest for each range of rows, among the few tilings that serve them all best.

        The first list has the most rows of each range but the last.
        """
        thirds = np.array_split(np.array(_ROWS, float), 3)  # larger arrays would cost page faults
        all_times = np.concatenate([self.times(rows, problem) for rows in thirds], axis=-1)
        times = all_times.min(axis=0)
        likelihood = _LIKELIHOOD.copy()
        likelihood[bisect_left(_ROWS, problem.columns, hi=len(_ROWS) - 1)] += _SQUARE_LIKELIHOOD
        losses = np.minimum(times / times.min(axis=0), 100) ** 4  # so that large ones weigh more
        kept = _best_few(losses, likelihood)
        winners = np.array(kept)[times[kept].argmin(axis=0)]
        ways = all_times[:, winners, range(len(_ROWS))].argmin(axis=0)
        pairs = list(zip(winners.tolist(), ways.tolist(), strict=True))
        lasts = [i for i in range(len(pairs) - 1) if pairs[i] != pairs[i + 1]]
        ranges = [pairs[i] for i in (*lasts, -1)]
        choices = [Choice(self.tilings[index], way > 0, way > 1) for index, way in ranges]
        return [_ROWS[i] for i in lasts], choices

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

        # For each element of K: the lines that a block asks for, and the most that one fills.
        a_rows, b_rows = np.minimum(tall, m), np.minimum(wide, n)
        a_lines = a_bytes / LINE_BYTES * a_rows / across
        b_lines = b_bytes / LINE_BYTES * b_rows / down
        lines = a_lines + b_lines
        zeros = a_bytes / LINE_BYTES * np.minimum(tall - a_rows, tall / across)
        zeros += b_bytes / LINE_BYTES * np.minimum(wide - b_rows, wide / down)
        a_extra, b_extra = as_computed(*problem.extra)
        extra = a_lines * a_extra + b_lines * b_extra

        multicasts = down * across > 1
        multiply = MULTIPLY / self._speed * tall * wide
        arrival = ARRIVAL * (a_bytes * tall + b_bytes * wide)
        arrival *= np.where(multicasts, _MULTICAST_ARRIVAL, 1)
        asking = REQUEST * (lines + extra) + FILL * zeros
        step = tile_k * np.maximum(np.maximum(multiply, arrival), asking)
        write = self._write * np.where((wide % 64 > 0) & (swap == 0), _NARROW_ROWS, 1)
        epilogue = TILE + write * tall * wide / split
        wave = steps * (step + POWER * tile_k * (lines + extra))
        wave += epilogue * np.where(ping_pong, _HIDDEN_EPILOGUE, 1)

        unshared = extra + lines * (split > 1)
        cache = jobs * down * across * k * (SERVICE * lines + UNSHARED * unshared)
        memory = MEMORY * problem.batch * (k * (m * a_bytes + n * b_bytes) + 2 * m * n)
        memory *= np.where(tile_k * a_bytes <= LINE_BYTES, _SHORT_STEPS, 1)
        readers = np.where(m > n, jobs_across * (across == 1), jobs_down * (down == 1))
        memory *= np.where(multicasts & (readers == 2), _READ_TWICE, 1)

        ends = LAUNCH + BLOCK * np.minimum(jobs, at_once) * size
        ends += epilogue * np.where(ping_pong, _LONE_EPILOGUE, 1)
        ends += CLUSTER * multicasts + STREAM_K * stream_k
        ends += np.where(split > 1, PEERS * (split - 1) ** 2 + EXCHANGE * tall * wide, 0)
        earlier_waves, others = (waves - 1) * wave, _cube(cache) + _cube(memory)

        def time(share: Times) -> Times:
            """If each block takes `share` steps of the last wave."""
            return ends + np.cbrt(_cube(earlier_waves + share * step) + others)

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
