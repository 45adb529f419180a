"""One row of the suite: what is computed, by whom, and what is right."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

OURS = "nvdsl"


@dataclass(frozen=True)
class Case:
    """Contenders are called with the arguments, and return their result.

    The last argument is an output buffer, which a contender may fill and return. `reference`
    computes in higher precision, and may return only a leading corner of the result.
    """

    name: str
    work: float  # floating-point operations, or bytes
    unit: str  # "TFLOP/s" or "TB/s"
    arguments: Callable[[], tuple[Any, ...]]
    contenders: Mapping[str, Callable[..., Any]]
    reference: Callable[..., Any]
    tolerance: float  # of the relative error in the 2-norm
    target: float | None = None  # the speed-up over the first contender that nvdsl aims for
    yardsticks: tuple[str, ...] = ()  # contenders that compute something else
    # Peers from packages that may be absent. Each imports its package when it is called.
    optional: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    copies: int = 1  # the fewest sets of arguments to rotate, where a contender reads few of them
    group: str = field(kw_only=True)  # rows that are summed up together
