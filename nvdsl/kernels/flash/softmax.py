"""The softmax of a warpgroup's rows of scores, which arrive a tile of columns at a time."""

from __future__ import annotations

from dataclasses import dataclass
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


@dataclass
class Softmax:
    """A score's weight is `2 ** ((score - peak) * scale)`, for a positive `scale`.

    Any `peak` gives the same quotient of weight and total. So it follows the row's maximum only
    when a score passes `limit`, which after the first few tiles is rare.
    """

    scale: Any
    peak: Any
    limit: Any  # the bits of an f32
    totals: Any  # of the weights, by column modulo 8

    @staticmethod
    def empty(scale: Any) -> Softmax:
        strip = nv.Layout.accumulator(ROWS, 8)
        peak = nv.Fragment.full(strip.reduced(1), _NO_PEAK, nv.f32)
        limit = nv.Fragment.full(strip.reduced(1), _ALWAYS, nv.i32)
        return Softmax(scale, peak, limit, nv.Fragment.full(strip, 0, nv.f32))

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
        limit = peak + nv.divide(_HEADROOM, self.scale, fast=True)
        usable = (limit > 0) & (peak * self.scale < _LARGEST_SHIFT)
        self.peak, self.totals = peak, self.totals * factor
        self.limit = nv.where(usable, limit.view(nv.i32), _ALWAYS)
        return factor

    def weigh(self, scores: Any, peak: Any) -> Any:
        """The weights. `peak` is what has yet to be subtracted from `scores`."""
        weights = nv.exp2(nv.fma(scores, self.scale, peak * -self.scale), fast=True)
        self.totals = sum(_strips(weights), self.totals)
        return weights


def normalised(values: Any, totals: Any) -> Any:
    """The weighted mean, from the weighted sum. A row with no weight at all is zero."""
    total = totals.sum()
    return values * nv.where(total == 0, 0, nv.divide(1, total, fast=True))
