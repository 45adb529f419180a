"""The softmax of a warpgroup's rows of scores, which arrive a tile of columns at a time."""

from __future__ import annotations

from functools import reduce
from typing import Any

import nvdsl as nv

ROWS = 64
_HEADROOM = 3.0  # a weight may reach 2 to this power before its row's peak is raised
_LARGEST_SHIFT = 1024.0  # beyond it, the rounding of `peak * scale` would show in the weights
_NO_PEAK = -3e38  # finite, so that a row of hidden scores gets weights of 0 and not NaN
_ALWAYS = -(2**31)  # the limit that every score reaches


def _strips(tile: Any) -> list[Any]:
    """Strips of eight columns, which combine with each other without a shuffle."""
    return [tile[:, left : left + 8] for left in range(0, tile.shape[1], 8)]


class Softmax:
    """A score's weight is `2 ** ((score - peak) * scale)`, for a positive `scale`.

    Any `peak` gives the same quotient of weight and total. So it follows the row's maximum only
    when a score passes a limit, which after the first few tiles is rare.
    """

    def __init__(self, first_scores: Any, scale: Any) -> None:
        self.scale = scale
        self.peak = nv.maximum(first_scores.max(), _NO_PEAK)
        self.totals = nv.Fragment.full(nv.Layout.accumulator(ROWS, 8), 0, nv.f32)
        self.limit = self._limit_bits()

    def _limit_bits(self) -> Any:
        limit = self.peak + nv.divide(_HEADROOM, self.scale, fast=True)
        usable = (limit > 0) & (self.peak * self.scale < _LARGEST_SHIFT)
        return nv.where(usable, limit.view(nv.i32), _ALWAYS)

    def is_outgrown(self, scores: Any) -> Any:
        """Whether a score of this warp's passes its limit."""
        # Against a positive limit, floats compare as their bits do, and integers have a
        # maximum of three operands.
        highest = reduce(nv.maximum, _strips(scores.view(nv.i32)))
        return nv.warp_any(any((highest >= self.limit).registers()))

    def raise_peak(self, scores: Any) -> Any:
        """Move to the maxima. Return the factor by which all earlier weights shrink."""
        peak = nv.maximum(self.peak, scores.max())
        factor = nv.exp2((self.peak - peak) * self.scale, fast=True)
        self.peak, self.totals = peak, self.totals * factor
        self.limit = self._limit_bits()
        return factor

    def weigh(self, scores: Any, peak: Any) -> Any:
        """The weights. `peak` is what has yet to be subtracted from `scores`."""
        weights = nv.exp2(nv.fma(scores, self.scale, peak * -self.scale), fast=True)
        self.totals = sum(_strips(weights), self.totals)
        return weights

    def normaliser(self) -> Any:
        """What turns a weighted sum into a mean. A row with no weight at all becomes zero."""
        total = self.totals.sum()
        return nv.where(total == 0, 0, nv.divide(1, total, fast=True))
