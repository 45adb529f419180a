"""Choose a configuration for any shape, from an estimate of each one's time. Nothing is timed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

from nvdsl import cdiv
from nvdsl.kernels.matmul.config import ITEM_BYTES, Config

_FEWEST_STAGES = 4
_LINE_BYTES = 128


class Problem(NamedTuple):
    rows: int
    columns: int
    depth: int
    a_along_k: bool = True  # whether K is A's contiguous axis
    b_along_k: bool = True
    has_epilogue: bool = False
    multiprocessors: int = 132


@dataclass(frozen=True)
class Costs:
    """In nanoseconds. benchmarks/fit_gemm_model.py fits them to a sweep of shapes and tiles."""

    launch: float = 1990
    # For one block, and one step of 64 in K:
    multiply: float = 1.24  # each column of 64 rows
    shared_traffic: float = 0.0648  # each 128 bytes read or written in shared memory
    arrival: float = 0.2  # each 128 bytes that reach the multiprocessor
    handshake: float = 77.2
    latency: float = 47.4  # of a load, which the stages share between them
    # For the whole GPU, and a million bytes or operations:
    memory: float = 215
    uneven: float = 0.252
    cache: float = 63.2
    power: float = 0.798
    cache_power: float = 0.858
    misaligned: float = 1.77  # the factor on cache traffic when rows straddle lines
    # For one tile:
    tile: float = 32.9
    write: float = 0.0354  # each element through TMA
    store: float = 0.261  # each element from registers
    hidden: float = 0.524  # the part of that which ping-pong does not hide
    ping_pong: float = 0.932
    exchange: float = 75.8
    cluster: float = 49.3
    second_kernel: float = 2000
    slice: float = 1  # each thousand elements of the slices' sums
    sharpness: float = 2.87  # how fully the slowest resource hides the others


COSTS = Costs()


@cache
def schedules() -> tuple[Config, ...]:
    """Every configuration that can be chosen, apart from its cache policy."""

    def unswapped() -> Iterator[Config]:
        for cluster in ((1, 1), (2, 1), (1, 2)):
            for columns in range(32, 257, 16):
                yield Config(128, columns, cluster=cluster)
                if 64 <= columns <= 208 and cluster != (1, 1):
                    yield Config(128, columns, ping_pong=True, cluster=cluster)
            for columns in (8, *range(16, 129, 16), 160, 192, 224, 256):
                yield Config(64, columns, 128 if columns <= 96 else 64, 1, cluster=cluster)
        for columns in (8, 16, 32):
            yield Config(128, columns, 128, consumers=1)
        for columns in (8, 16, 32, 64, 128):
            for rows in (64, 128):
                depth = 128 if rows + columns <= 160 else 64
                yield Config(rows, columns, depth, rows // 64, split=2)
                yield Config(rows, columns, depth, rows // 64, split=4)
        for slices in (2, 4, 8, 16, 32):
            yield Config(64, 64, 128, consumers=1, slices=slices)
            yield Config(128, 64, slices=slices)
            yield Config(128, 128, cluster=(2, 1), slices=slices)
            yield Config(128, 256, cluster=(2, 1), slices=slices)

    return tuple(
        replace(config, swap=swap)
        for config in unswapped()
        for swap in (False, True)
        if config.stages >= _FEWEST_STAGES and config.columns // config.cluster[0] % 8 == 0
    )


def _oriented(problem: Problem, config: Config) -> Problem:
    if not config.swap:
        return problem
    rows, columns, depth, a_along_k, b_along_k, *rest = problem
    return Problem(columns, rows, depth, b_along_k, a_along_k, *rest)


def suits(problem: Problem, config: Config) -> bool:
    """An operand that is contiguous along M or N is loaded 64 of those at a time, or slowly."""
    problem = _oriented(problem, config)
    parts = config.split * config.slices
    return (
        (problem.b_along_k or config.columns % 64 == 0)
        and cdiv(problem.depth, config.depth) >= parts * (parts > 1)
        and parts * config.cluster[0] * config.cluster[1] <= problem.multiprocessors
    )


def _blend(sharpness: float, *times: float) -> float:
    return sum(time**sharpness for time in times) ** (1 / sharpness)


def estimate(problem: Problem, config: Config, costs: Costs = COSTS) -> float:
    """Nanoseconds."""
    problem = _oriented(problem, config)
    rows, columns, (tall, wide) = config.rows, config.columns, config.cluster
    down, across = cdiv(problem.rows, rows * tall), cdiv(problem.columns, columns * wide)
    size, parts = tall * wide * config.split, config.split * config.slices
    # Clusters of more than two leave some multiprocessors of most groups idle.
    usable = problem.multiprocessors if size <= 2 else problem.multiprocessors * 10 // 11
    waves = cdiv(down * across, max(usable // config.slices // size, 1))
    steps = cdiv(cdiv(problem.depth, config.depth), parts) * config.depth / 64

    contiguous = (
        problem.depth if along_k else extent
        for along_k, extent in zip(problem[3:5], problem[:2], strict=True)
    )
    straddles = any(extent * ITEM_BYTES % _LINE_BYTES for extent in contiguous)
    real_rows, real_columns = min(rows, problem.rows), min(columns, problem.columns)
    step = _blend(
        costs.sharpness,
        costs.multiply * rows / 64 * columns * (costs.ping_pong if config.ping_pong else 1),
        costs.shared_traffic * (rows / 64 * (64 + columns) + rows + columns),
        costs.arrival * (real_rows + real_columns),
        (costs.handshake + costs.latency / config.stages) * 64 / config.depth,
    )
    leaving = costs.tile + rows * columns * (
        costs.store / config.split if parts > 1 else costs.write
    )
    leaving *= 2 if problem.has_epilogue else 1
    leaving += (costs.exchange + costs.launch * (waves > 1)) * (config.split > 1)
    exposed = (waves - 1) * (costs.hidden if config.ping_pong else 1)
    one_block = waves * steps * step + exposed * leaving

    memory = (problem.rows + problem.columns) * problem.depth + problem.rows * problem.columns
    loaded = (problem.rows * across + problem.columns * down) * problem.depth * ITEM_BYTES / 1e6
    loaded *= costs.misaligned if straddles else 1
    operations = 2 * cdiv(problem.rows, 64) * 64 * problem.columns * problem.depth / 1e6
    # Memory serves each pair of multiprocessors alike, whether one of them is at work or both.
    blocks = cdiv(down * across, waves) * size * config.slices
    lonely = 2 - 2 * blocks / usable if usable // 2 < blocks < usable else 0
    busy = _blend(
        costs.sharpness,
        one_block,
        costs.memory * memory * ITEM_BYTES / 1e6 * (1 + costs.uneven * lonely),
        costs.cache * loaded,
        costs.power * operations + costs.cache_power * loaded,
    )
    summing = (
        costs.second_kernel + costs.slice * config.slices * problem.rows * problem.columns / 1e3
    )
    last = leaving * (2 if config.ping_pong else 1)
    return costs.launch + busy + last + costs.cluster * (size - 1) + summing * (config.slices > 1)


def with_cache_policy(problem: Problem, config: Config) -> Config:
    """An operand streams if it is the large one, and one cluster spans the other."""
    rows, columns = _oriented(problem, config)[:2]
    a_once = columns <= config.columns * config.cluster[1] and rows >= 8 * columns
    b_once = rows <= config.rows * config.cluster[0] and columns >= 8 * rows
    return replace(config, streamed=(a_once, b_once))


def _rounded(rows: int) -> int:
    """Nearby batch sizes get one configuration, and so one compilation."""
    step = (
        max(1 << rows.bit_length() >> 4, 64) if rows > 64 else max(1 << (rows - 1).bit_length(), 8)
    )
    return cdiv(rows, step) * step


def choose(problem: Problem) -> Config:
    return _choose(problem._replace(rows=_rounded(problem.rows)))


@lru_cache(maxsize=4096)
def _choose(problem: Problem) -> Config:
    candidates = (config for config in schedules() if suits(problem, config))
    return with_cache_policy(problem, min(candidates, key=lambda c: estimate(problem, c)))
