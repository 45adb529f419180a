"""Choose a configuration for any shape, without timing."""

from __future__ import annotations

from typing import NamedTuple

from nvdsl.kernels.matmul.config import Config


class Problem(NamedTuple):
    rows: int
    columns: int
    depth: int
    a_along_k: bool  # whether K is A's contiguous axis
    b_along_k: bool
    has_epilogue: bool
    multiprocessors: int


def choose(problem: Problem) -> Config:
    if problem.rows * problem.columns <= 128 * 128 * problem.multiprocessors:
        return Config(128, 128)
    return Config(128, 256, cluster=(2, 1))
