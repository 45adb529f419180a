"""An estimate of the time that a 16-bit GEMM takes, for a whole table of configurations at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import reduce
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy import maximum, minimum, where

from nvdsl import cdiv
from nvdsl.kernels.matmul.config import ITEM_BYTES, Config
from nvdsl.kernels.operands import LINE_BYTES

_SECTOR_BYTES = 32


class Problem(NamedTuple):
    """Each field may also be an array, with an element for each configuration of a table."""

    rows: Any
    columns: Any
    depth: Any
    a_along_k: Any = True  # whether K is A's contiguous axis
    b_along_k: Any = True
    has_epilogue: Any = False
    multiprocessors: Any = 132
    pitch: Any = None  # what the operands' strides have in common, if it is not K

    def as_computed(self, config: Any) -> Problem:
        """The transposed product, where that is what the kernel computes."""
        rows, columns, depth, a_along_k, b_along_k = self[:5]
        return Problem(
            where(config.swap, columns, rows),
            where(config.swap, rows, columns),
            depth,
            where(config.swap, b_along_k, a_along_k),
            where(config.swap, a_along_k, b_along_k),
            *self[5:],
        )


def table(configs: Sequence[Config]) -> SimpleNamespace:
    """Like one `Config`, but with an array for each number."""
    names = *(field.name for field in fields(Config)), "stages", "band", "consumer_rows"
    return SimpleNamespace(**{x: np.array([getattr(c, x) for c in configs]).T for x in names})


@dataclass(frozen=True)
class Costs:
    """In nanoseconds. scripts/fit_gemm_model.py fits them to sweeps on an H100 and an H200."""

    launch: float = 334
    cluster: float = 347  # more for a launch with multicast
    second_kernel: float = 820  # which adds up the slices
    slice: float = 19.9  # and that for each slice, squared
    transposing: float = 518  # and for each megabyte of slices, if it writes their transpose
    # For one block, and one step of 64 in K:
    multiply: float = 1.53  # each column of 64 rows
    instruction: float = 61.4  # the columns that the narrowest wgmma is as slow as
    ping_pong: float = 0.942  # the factor on that when one warpgroup has the whole tile
    arrival: float = 0.701  # each row of A or B that reaches the multiprocessor
    straddle: float = 0.115  # the part by which that grows for a row in two lines of L2
    far: float = 1.42  # and for the operand that a block shares with others than its neighbours
    far_clustered: float = 0.999  # the same, for blocks in clusters
    fill: float = 7.17  # each row that TMA fills with zeros
    latency: float = 1390  # of a load, which the stages that are loading share between them
    straddle_latency: float = 0.0311  # the part by which that grows for a row in two lines
    held: float = 1.35  # the stages that are not loading, since the consumers have them
    step_sharpness: float = 11.1  # how fully the slowest of these hides the others
    # For one tile:
    tile: float = 638
    write: float = 0.0471  # each element through TMA
    narrow: float = 0.012  # and more for each, the narrower its boxes are
    store: float = 0.212  # each element from registers
    partial: float = 0.283  # each element of a slice
    turn: float = 0.0888  # the part of the writing that ping-pong does not hide
    exchange: float = 328  # each further block of a split
    relaunch: float = 3670  # each further wave of split tiles
    # For the whole GPU, and a million bytes or operations:
    memory: float = 203
    short_runs: float = 1.14  # the factor on that when a step reads only one line of each row
    reread: float = 0.469  # the part of an operand that is fetched into both halves of L2
    uneven: float = 1.12  # the weight of a last wave's half-used pairs of multiprocessors
    starved: float = 0.572  # the waves' worth lost when too few blocks are left to keep memory busy
    cache: float = 207
    capacity: float = 36.2  # the megabytes of a wave's operands at which that is half as bad
    neighbours: float = 71  # the blocks whose requests for the same line reach L2 as one
    clustered: float = 17.9  # the same, for blocks in clusters
    misaligned: float = 162  # L2's cost when rows straddle lines
    sector: float = 1.13  # the factor on straddling when rows also start within sectors
    power: float = 0.737  # what the power limit allows: for operations,
    request_power: float = 22.6  # for requests to L2,
    miss_power: float = 43.8  # more for those once a wave's operands overflow it,
    narrow_power: float = 9.75  # and for A's way to the tensor cores, which a wide tile takes less
    sharpness: float = 2.94  # how fully the slowest resource hides the others
    cache_sharpness: float = 20  # the same for L2, against all of those
    power_sharpness: float = 31.2  # and for the power limit


COSTS = Costs()


def _blend(sharpness: float, *times: Any) -> Any:
    longest = reduce(maximum, times, 1.0)  # so that no power overflows
    return longest * sum((time / longest) ** sharpness for time in times) ** (1 / sharpness)


class Grid(NamedTuple):
    """How a problem's clusters fill the GPU."""

    down: Any
    across: Any
    size: Any  # of a cluster
    usable: Any  # multiprocessors
    at_once: Any  # clusters for each slice
    waves: Any
    steps: Any  # through K, for all the parts together


def grid_of(problem: Problem, config: Any) -> Grid:
    """For a problem `as_computed`."""
    tall, wide = config.cluster
    down = cdiv(problem.rows, config.rows * tall)
    across = cdiv(problem.columns, config.columns * wide)
    size = tall * wide * config.split
    # Clusters of more than two leave some multiprocessors of most groups idle.
    usable = where(size <= 2, problem.multiprocessors, problem.multiprocessors * 10 // 11)
    at_once = maximum(usable // config.slices // size, 1)
    waves, steps = cdiv(down * across, at_once), cdiv(problem.depth, config.depth)
    return Grid(down, across, size, usable, at_once, waves, steps)


def straddling_of(problem: Problem, costs: Costs = COSTS) -> Any:
    """The weight of the rows that start within a line of L2, so that each piece takes two."""
    aligned = np.gcd((problem.pitch or problem.depth) * ITEM_BYTES, LINE_BYTES)
    return (1 - aligned / LINE_BYTES) * where(aligned < _SECTOR_BYTES, costs.sector, 1)


def _step(problem: Problem, config: Any, costs: Costs, grid: Grid, straddling: Any) -> Any:
    """One block's time for 64 of K."""
    rows, columns, (tall, wide) = config.rows, config.columns, config.cluster
    multiply = costs.multiply * rows / 64 * maximum(columns, costs.instruction)
    zeros = np.clip(rows - problem.rows, 0, rows / wide)
    zeros += np.clip(columns - problem.columns, 0, columns / tall)
    arrival = costs.arrival * (rows + columns) * (1 + costs.straddle * straddling)
    far = where(
        config.across_first | (config.split > 1),
        problem.columns * (grid.down > 1),
        problem.rows * (grid.across > 1),
    ) * where(grid.size > 1, costs.far_clustered, costs.far)
    latency = costs.latency * (1 + costs.straddle_latency * straddling)
    return _blend(
        costs.step_sharpness,
        multiply * where(config.ping_pong, costs.ping_pong, 1),
        (arrival + costs.fill * zeros) * (1 + far / maximum(problem.rows + problem.columns, 1)),
        latency / maximum(config.stages - costs.held, 1) * 64 / config.depth,
    )


def _leaving(problem: Problem, config: Any, costs: Costs) -> Any:
    """The time to write one tile."""
    each = np.select(
        [config.slices > 1, config.split > 1],
        [costs.partial, costs.store / config.split],
        costs.write + costs.narrow * (64 / np.gcd(config.columns, 64) - 1),
    )
    each *= where(config.ping_pong, 2, 1) * where(problem.has_epilogue, 3, 1)
    return costs.tile + each * config.rows * config.columns + costs.exchange * (config.split - 1)


def _memory(problem: Problem, config: Any, costs: Costs, grid: Grid) -> Any:
    """The time that memory needs."""
    rows, columns, depth = problem[:3]
    a = rows * (1 + costs.reread * (grid.across > 1))
    b = columns * (1 + costs.reread * (grid.down > 1))
    last_wave = ((grid.down * grid.across - 1) % grid.at_once + 1) * grid.size * config.slices
    lost = where(
        last_wave > grid.usable // 2,
        # Memory serves each pair of multiprocessors alike, whether one is at work or both.
        costs.uneven * maximum(2 - 2 * last_wave / grid.usable, 0),
        costs.starved * (grid.waves > 1),
    )
    megabytes = (rows * columns + (a + b) * depth) * ITEM_BYTES / 1e6
    each = costs.memory * where(config.depth * ITEM_BYTES > LINE_BYTES, 1, costs.short_runs)
    return each * megabytes * (1 + lost / grid.waves)


def _wave(config: Any, grid: Grid) -> tuple[Any, Any]:
    """The clusters down and across that are at work together."""
    band = where(config.across_first, 1, config.band)
    down = minimum(grid.down, maximum(band, cdiv(grid.at_once, grid.across)))
    return down, minimum(grid.across, cdiv(grid.at_once, down))


def _evicting(problem: Problem, config: Any, costs: Costs, grid: Grid) -> Any:
    """From 0 to 1, how often L2 has lost a line by the time that a later block wants it."""
    (down, across), (tall, wide) = _wave(config, grid), config.cluster
    rows = down * tall * config.rows + across * wide * config.columns
    crowding = (rows * problem.depth * ITEM_BYTES / 1e6 / costs.capacity) ** 2
    return crowding / (1 + crowding) * (grid.waves > 1)


def _cache(problem: Problem, config: Any, costs: Costs, grid: Grid) -> tuple[Any, Any]:
    """The megabytes that blocks ask of L2, and those that it delivers."""
    down, across = _wave(config, grid)
    neighbours = where(grid.size > 1, costs.clustered / grid.size, costs.neighbours)

    def distinct(tiles: Any) -> Any:
        """The part of the neighbours' requests that differ, if each draws one of these tiles."""
        draws = neighbours / (tiles * config.slices)
        return -np.expm1(-draws) / draws

    each = problem.depth * ITEM_BYTES / 1e6
    a, b = each * problem.rows * grid.across, each * problem.columns * grid.down
    return a + b, a * distinct(down) + b * distinct(across)


def _power(problem: Problem, config: Any, costs: Costs, grid: Grid, asked: Any) -> Any:
    """The time over which the power limit spreads the work. Idle multiprocessors cost nothing."""
    tiles = grid.down * grid.across * grid.size // config.split
    operations = 2e-6 * tiles * config.rows * config.columns * problem.depth
    each = costs.power + costs.narrow_power / config.columns
    request = costs.request_power + costs.miss_power * _evicting(problem, config, costs, grid)
    return each * operations + request * asked


def _fixed(problem: Problem, config: Any, costs: Costs) -> Any:
    megabytes = 4e-6 * config.slices * problem.rows * problem.columns
    summing = costs.second_kernel + costs.slice * config.slices**2
    summing += costs.transposing * megabytes * config.swap
    multicasts = maximum(*config.cluster) > 1
    time = costs.launch + costs.cluster * multicasts + summing * (config.slices > 1)
    return time + config.swap  # a tie goes to the plain order


def estimate(problem: Problem, config: Any, costs: Costs = COSTS) -> Any:
    """Nanoseconds, for a `Config` or for each of a `table`."""
    problem = problem.as_computed(config)
    grid, straddling = grid_of(problem, config), straddling_of(problem, costs)
    steps = cdiv(grid.steps, config.split * config.slices)
    looping = steps * config.depth / 64 * _step(problem, config, costs, grid, straddling)
    leaving = _leaving(problem, config, costs)
    between = where(
        config.ping_pong,
        costs.turn * leaving + maximum(leaving - looping, 0),
        leaving + costs.relaunch * (config.split > 1),
    )
    asked, delivered = _cache(problem, config, costs, grid)
    busy = _blend(
        costs.sharpness,
        grid.waves * looping + (grid.waves - 1) * between,
        _memory(problem, config, costs, grid),
        costs.misaligned * asked * straddling,
    )
    busy = _blend(costs.cache_sharpness, busy, costs.cache * delivered)
    busy = _blend(costs.power_sharpness, busy, _power(problem, config, costs, grid, asked))
    return _fixed(problem, config, costs) + busy + leaving
