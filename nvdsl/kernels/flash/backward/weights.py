"""The weights again, from a tile of scores: keys by queries, and so transposed."""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.kernels.flash.backward import statistics
from nvdsl.kernels.flash.backward.problem import REMAINDER
from nvdsl.kernels.flash.scores import LOG2_E, ScoreRule, column_offsets
from nvdsl.kernels.flash.sequences import LONGEST, Sequence


def logarithms(
    scores: nv.Fragment, unit: float, lse: nv.Fragment, known: nv.Array, mask: nv.Fragment | None
) -> nv.Fragment:
    """Of the weights, in base 2. `known` holds the queries' statistics."""
    if mask is not None and mask.dtype is not nv.bool_:
        natural = nv.fma(scores, unit, mask.astype(nv.f32)) - lse
        return nv.fma(natural, LOG2_E, -statistics.load(known[REMAINDER]))
    logs = nv.fma(scores, unit * LOG2_E, -lse)
    # Pinned, they free the registers of `lse` before the edges take some.
    return (logs if mask is None else nv.where(mask, logs, -math.inf)).pinned()


def hide_edges(
    logs: nv.Fragment, rule: ScoreRule, sequence: Sequence, key: nv.Integer, query: nv.Integer
) -> nv.Fragment:
    """Hide the keys outside the window and past the end. Only tiles on those edges pay."""
    (keys, queries), (_, _, left, right) = logs.shape, rule
    lined_up = key - sequence.shift - query  # the column of the first key's own query
    is_edge = key + keys > sequence.keys
    if right is not None:
        is_edge |= lined_up + keys - 1 > right
    if is_edge:
        (first, offsets), rows = column_offsets(logs), logs.indices(0)
        is_seen = key + rows < sequence.keys
        if right is not None:
            is_seen = offsets >= nv.where(is_seen, rows + (lined_up - right - first), LONGEST)
        logs = nv.where(is_seen, logs, -math.inf)
    if left is not None and lined_up + left < queries - 1:
        (first, offsets), rows = column_offsets(logs), logs.indices(0)
        logs = nv.where(offsets <= rows + (lined_up + left - first), logs, -math.inf)
    return logs
