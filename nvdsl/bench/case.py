"""One row of the suite, and how it is measured."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nvdsl import timing
from nvdsl.errors import Error

OURS = "nvdsl"


@dataclass(frozen=True)
class Case:
    """Contenders are called with the arguments, and return their result. The first is the peer.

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
    target: float | None = None  # the speed-up over the peer that nvdsl aims for
    yardsticks: tuple[str, ...] = ()  # contenders that compute something else
    # Peers with a timer of their own. Given the rounds, each returns its seconds and speed-up.
    timed_apart: Mapping[str, Callable[[int], tuple[float, float]]] = field(default_factory=dict)


def _error(result: Any, expected: Any) -> float:
    expected = expected.double()
    difference = result[tuple(map(slice, expected.shape))].double() - expected
    return float(difference.norm() / expected.norm())


def measure(case: Case, rounds: int) -> dict[str, Any]:
    """Check each contender on a poisoned output, then time them in turns."""
    arguments = case.arguments()
    expected, errors = case.reference(*arguments), {}
    for name, contender in case.contenders.items():
        if name not in case.yardsticks:
            arguments[-1].fill_(float("nan"))
            result = contender(*arguments)
            errors[name] = _error(result, expected) if result.isfinite().all() else float("inf")
            if not errors[name] <= case.tolerance:
                raise Error(f"{case.name}: {name} has a relative error of {errors[name]:.3g}")
    times = timing.compare(case.contenders, timing.rotation(*arguments), rounds=rounds)
    for name, own_timer in case.timed_apart.items():
        times[name] = timing.Timing(*own_timer(rounds), rounds=())
    return {
        "name": case.name,
        "unit": case.unit,
        "target": case.target,
        "contenders": {
            name: {
                "microseconds": time.seconds * 1e6,
                "rate": case.work / time.seconds / 1e12,
                "speedup": time.speedup,
                "error": errors.get(name),
            }
            for name, time in times.items()
        },
    }


def as_line(row: Mapping[str, Any]) -> str:
    cells = (
        f"{name} {found['microseconds']:.1f} us {found['rate']:.{0 if found['rate'] > 20 else 2}f} "
        f"{row['unit']} {found['speedup']:.3f}x"
        + ("" if found["error"] is None else f" (error {found['error']:.1e})")
        for name, found in row["contenders"].items()
    )
    return f"{row['name']}: " + " | ".join(cells)
