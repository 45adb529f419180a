"""Choose a configuration for any shape, from an estimate of each one's time. Nothing is timed."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from nvdsl import cdiv
from nvdsl.kernels.matmul.config import ITEM_BYTES, Config
from nvdsl.kernels.matmul.cost import Problem, estimate, grid_of, straddling_of, table

_FEWEST_STAGES = 4
_MOST_SPLIT_WAVES = 4
_WIDEST_GATHERED = 16  # one block is slow to add up all of a wider split tile
_WAVE_SIDE = 12  # in tiles, if a wave is square
_CACHE_BYTES = 50 << 20
_PAIRS, _FOURS = ((2, 1), (1, 2)), ((4, 1), (2, 2), (1, 4))


def _usual(rows: int, columns: int, **options: Any) -> Config:
    """A consumer for each 64 rows, and a long step where there is room for enough stages."""
    return Config(rows, columns, 128 if rows + columns <= 160 else 64, rows // 64, **options)


def _whole_k() -> Iterator[Config]:
    for cluster in ((1, 1), *_PAIRS):
        yield from (_usual(64, n, cluster=cluster) for n in (8, *range(16, 257, 16)))
        yield from (Config(128, n, cluster=cluster) for n in (32, 48, *range(64, 257, 8)))
        yield from (_usual(192, n, cluster=cluster) for n in range(32, 161, 16))
    for cluster in _PAIRS:
        yield from (Config(128, n, ping_pong=True, cluster=cluster) for n in range(64, 209, 16))
    for cluster in _FOURS:
        yield from (_usual(64, n, cluster=cluster) for n in range(32, 129, 16))
        yield from (Config(128, n, cluster=cluster) for n in range(32, 177, 16))
    yield from (Config(128, n, 128, consumers=1) for n in (8, 16, 32))


def _parts_of_k() -> Iterator[Config]:
    for split in (2, 4):
        yield from (_usual(64, n, split=split) for n in (8, *range(16, 193, 16)))
        yield from (_usual(128, n, split=split) for n in (8, 16, *range(32, 161, 32)))
    yield from (_usual(64, n, split=8) for n in (8, 16))
    for slices in (*range(2, 9), 11, 16, 22, 32):
        yield from (_usual(64, n, slices=slices) for n in (64, 96, 128))
        yield Config(128, 64, 128, slices=slices)
        yield from (Config(128, n, consumers=1, slices=slices) for n in (96, 128))
        yield from (Config(128, n, slices=slices) for n in (160, 192))
    # Misaligned rows double the requests to L2, and only sharing them makes up for that.
    for slices, cluster in itertools.product(range(2, 9), _PAIRS):
        yield from (Config(128, n, cluster=cluster, slices=slices) for n in (160, 192, 224, 256))
    for slices, n in itertools.product(range(2, 8), (64, 96, 128)):
        yield _usual(64, n, cluster=(4, 2), slices=slices)


@cache
def schedules() -> tuple[Config, ...]:
    """Every configuration that can be chosen, before it is `adapted` to a problem."""
    return tuple(
        replace(config, swap=True) if swap else config
        for config in itertools.chain(_whole_k(), _parts_of_k())
        if config.stages >= _FEWEST_STAGES and config.columns // config.cluster[0] % 8 == 0
        if config.scatters or config.columns <= _WIDEST_GATHERED
        for swap in (False, True)
    )


@cache
def _table() -> SimpleNamespace:
    return table(schedules())


def _accumulators(config: Any) -> Any:
    return config.consumer_rows * config.columns // 128


def _most_accumulators(config: Any) -> Any:
    """For each thread, if an epilogue is to have registers of its own."""
    return np.where(config.consumers == 3, 64, 128)


def suits(problem: Problem, config: Any) -> Any:
    problem = problem.as_computed(config)
    grid, parts = grid_of(problem, config), config.split * config.slices
    blocks = grid.down * grid.across * grid.size * config.slices
    return (
        # An operand that is contiguous along N is loaded 64 columns at a time, or slowly.
        (problem.b_along_k | (config.columns % 64 == 0))
        & (problem.has_epilogue * _accumulators(config) <= _most_accumulators(config))
        & (grid.steps >= parts * (parts > 1))
        & ((parts == 1) | (blocks <= _MOST_SPLIT_WAVES * problem.multiprocessors))
        & (grid.size * config.slices <= grid.usable)
    )


def _goes_across(problem: Problem, config: Any) -> Any:
    """Neighbours share what they load more cheaply than others, so they go the short way first.

    A wide cluster has done that already, and one of eight is all the neighbours there are.
    """
    grid, (tall, wide) = grid_of(problem.as_computed(config), config), config.cluster
    is_narrow = (grid.across > 1) & (grid.across < grid.down) & (grid.across <= _WAVE_SIDE)
    return is_narrow & (wide <= tall) & (grid.size < 8) & (config.split == 1)


def estimates(problem: Problem) -> Any:
    """The time of each of the `schedules`, which is infinite if it does not suit."""
    configs = copy.copy(_table())
    configs.across_first = _goes_across(problem, configs)
    return np.where(suits(problem, configs), estimate(problem, configs), np.inf)


def adapted(problem: Problem, config: Config) -> Config:
    """The tiles get their order, those at an edge move inside, and L2 learns what it need not keep.

    An operand streams if it is the large one, and one cluster spans the other. The result streams
    if it would crowd the operands out.
    """
    rows, columns = shape = tuple(map(int, problem.as_computed(config)[:2]))
    a_once = columns <= config.columns * config.cluster[1] and rows >= 8 * columns
    b_once = rows <= config.rows * config.cluster[0] and columns >= 8 * rows
    crowds = rows * columns * ITEM_BYTES > _CACHE_BYTES / (4 if a_once or b_once else 1)
    inside = any(
        extent % (tile * peers) and (extent > tile or peers > 1)
        for extent, tile, peers in zip(
            shape, (config.rows, config.columns), config.cluster, strict=True
        )
    )
    return replace(
        config,
        inside=inside,
        across_first=bool(_goes_across(problem, config)),
        apart=config.slices > 1 and bool(straddling_of(problem)),
        streamed=(a_once, b_once, crowds),
    )


def choose(problem: Problem) -> Config:
    """Nearby batch sizes get one configuration, and so one compilation."""
    rows = cdiv(problem.rows, 16) * 16 if problem.rows > 8 else 8
    # Whether tiles hang over must not depend on the exact M either, unless it is a round number.
    return _choose(problem._replace(rows=rows), is_round=problem.rows % 128 == 0)


@lru_cache(maxsize=4096)
def _choose(problem: Problem, is_round: bool) -> Config:
    fastest = schedules()[estimates(problem).argmin()]
    return adapted(problem if is_round else problem._replace(rows=problem.rows - 1), fastest)
