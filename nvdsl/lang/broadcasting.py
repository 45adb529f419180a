"""How fragments that are spread over threads broadcast, with no value leaving its thread."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nvdsl.core.layouts import Layout, Mode


def broadcast_lanes(source: Layout, target: Layout) -> list[int] | None:
    """Which of `source`'s values each of `target`'s stands on; None if other threads have it."""
    if source == target:
        return list(range(len(target.positions)))
    if len(source.shape) != len(target.shape):
        return None
    shrunk = target
    for axis, extent in enumerate(source.shape):
        if extent == 1:
            shrunk = shrunk.reduced(axis)
    if (source.shape, source.threads) != (shrunk.shape, shrunk.threads):
        return None
    lanes = {position: lane for lane, position in enumerate(source.positions)}
    wanted = [
        tuple(at if extent > 1 else 0 for at, extent in zip(position, source.shape, strict=True))
        for position in target.positions
    ]
    return [lanes[p] for p in wanted] if all(p in lanes for p in wanted) else None


def common_layout(layouts: Sequence[Layout]) -> Layout:
    """The largest. A column and a row of one tile combine to that tile."""
    layout = max(layouts, key=lambda candidate: math.prod(candidate.shape))
    for other in layouts:
        if broadcast_lanes(other, layout) is None and _are_crosswise(layout, other):
            pairs = zip(layout.threads, other.threads, strict=True)
            layout = Layout(
                tuple(map(max, layout.shape, other.shape)),
                tuple(b if a.axis is None else a for a, b in pairs),
                tuple(sorted(layout.values + other.values, key=_accumulator_order)),
            )
    return layout


def _accumulator_order(mode: Mode) -> tuple[int, bool]:
    """By stride, with neighbours in a row first: it gives an accumulator's own layout back."""
    return mode.stride, (mode.axis == 0) == (mode.stride == 1)


def _are_crosswise(a: Layout, b: Layout) -> bool:
    return (
        len(a.shape) == len(b.shape)
        and all(1 in extents for extents in zip(a.shape, b.shape, strict=True))
        and [mode.extent for mode in a.threads] == [mode.extent for mode in b.threads]
        and all(None in (x.axis, y.axis) for x, y in zip(a.threads, b.threads, strict=True))
    )
