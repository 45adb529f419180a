"""Check one row's contenders, and time nvdsl against each peer."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence

import torch

from nvdsl import timing
from nvdsl.bench.case import OURS, Case
from nvdsl.bench.results import Pairing, ResultRow
from nvdsl.core.errors import Error

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def reason(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"absent: there is no module {error.name}"
    first_line = _COLOURS.sub("", str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def _checked_error(
    call: Callable[..., torch.Tensor],
    arguments: Sequence[torch.Tensor],
    expected: torch.Tensor,
    tolerance: float,
) -> float:
    arguments[-1].fill_(math.nan)
    result = call(*arguments)
    if not (result.float() if result.itemsize == 1 else result).isfinite().all():
        raise Error("its result is not finite everywhere")
    difference = result[tuple(map(slice, expected.shape))].double() - expected
    error = float(difference.norm() / expected.norm())
    if not error <= tolerance:
        raise Error(f"its result has a relative error of {error:.3g}")
    return error


def measure(
    case: Case,
    rounds: int,
    chained: bool,
    barred: Mapping[str, str],
    announce: Callable[[str], None],
) -> ResultRow:
    """`barred` says which peers not to call, and why. `announce` is told whose turn begins.

    A contender that is absent, refuses the row or is wrong is left out. Whatever is raised, such
    as a fault or a spoiled capture, may have left the process unfit for more.
    """
    row, ours = ResultRow(case.name, case.group, case.work, case.unit), case.contenders[OURS]
    arguments = case.arguments()
    expected = case.reference(*arguments).double()
    least = case.copies * sum(getattr(value, "nbytes", 0) for value in arguments)
    inputs = timing.rotation(*arguments, total_bytes=max(least, timing.ROTATION_BYTES))
    for name, call in {OURS: ours, **case.contenders, **case.optional}.items():
        if name in barred:
            row.left_out[name] = barred[name]
            continue
        announce(name)
        try:
            if name not in case.yardsticks:
                row.errors[name] = _checked_error(call, arguments, expected, case.tolerance)
        except Exception as error:  # each package has exceptions of its own
            row.left_out[name] = reason(error)
            torch.cuda.synchronize()  # raises after a fault
        if OURS in row.left_out:
            break
        if name != OURS and name not in row.left_out:
            pair = {name: call, OURS: ours}
            times = timing.compare(pair, inputs, rounds=rounds)
            pairing = row.pairings[name] = Pairing(
                times[OURS].speedup,
                times[OURS].seconds * 1e6,
                times[name].seconds * 1e6,
                yardstick=name in case.yardsticks,
                target=case.target if name == next(iter(case.contenders)) else None,
            )
            if chained:
                times = timing.compare(pair, inputs, rounds=rounds, chained=True)
                pairing.chained_speed = times[OURS].speedup
    return row
