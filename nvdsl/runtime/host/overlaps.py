"""Whether arrays share memory, and what a plan has to say about those that do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nvdsl.core.errors import ArgumentError
from nvdsl.core.program import View
from nvdsl.runtime.host.plan import Plan, address_of
from nvdsl.runtime.libraries.adapters import Array, at_address

_EFFORT = 100_000


def share_memory(a: Array, b: Array) -> bool:
    """Whether they have a byte in common. Strides too tangled to decide quickly count as so."""
    (a_low, a_high), (b_low, b_high) = a.span, b.span
    if a.device != b.device or max(a_low, b_low) >= min(a_high, b_high):
        return False
    # NumPy compares only addresses here, so device memory serves as well as the host's.
    first, second = (at_address(x.address, x.dtype.itemsize, x.shape, x.strides) for x in (a, b))
    try:
        return np.shares_memory(first, second, max_work=_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlapping_pairs(plan: Plan, arrays: Sequence[Array]) -> tuple[tuple[int, int], ...]:
    """Those pairs of arrays that overlap, among the ones that the trace watches."""
    return tuple(
        (i, j) for i, j in sorted(plan.watched_pairs) if share_memory(arrays[i], arrays[j])
    )


def check_separations(plan: Plan, arrays: Sequence[Array]) -> None:
    starts = [array.address for array in arrays]

    def placed(view: View) -> Array:
        address = address_of(view, starts)
        return arrays[view.base]._replace(shape=view.shape, strides=view.strides, address=address)

    for needed in plan.separations:
        a, b = placed(needed.first), placed(needed.second)
        if share_memory(a, b) and not (needed.may_coincide and _coincide(a, b)):
            raise ArgumentError(needed.message, needed.line)


def _coincide(a: Array, b: Array) -> bool:
    """Whether each index that both have means the same bytes in both."""
    if (a.address, a.dtype.itemsize, len(a.shape)) != (b.address, b.dtype.itemsize, len(b.shape)):
        return False
    axes = zip(a.shape, b.shape, a.strides, b.strides, strict=True)
    return all(own == other or min(m, n) == 1 for m, n, own, other in axes)
