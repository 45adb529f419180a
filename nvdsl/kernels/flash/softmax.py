"""The softmax of a warpgroup's rows of scores, which arrive a tile of columns at a time."""

from __future__ import annotations

from functools import reduce
from typing import TypeVar

import nvdsl as nv
from nvdsl.kernels.flash.scores import LOG2_E

Rows = TypeVar("Rows", "nv.Number", "nv.Fragment")

ROWS = 64
_HEADROOM = 3.0  # a weight may reach 2 to this power before its row's maximum is raised
_LARGEST_SHIFT = 1024.0  # beyond it, the rounding of `maximum * scale` would show in the weights
NO_MAXIMUM = -3.4028234663852886e38  # finite, so that hidden scores get weights of 0, not NaN
_ALWAYS = -(2**31)  # the limit that every score reaches


def reciprocal(total: Rows) -> Rows:
    """What turns a weighted sum into a mean. A row with no weight at all becomes zero."""
    return nv.where(total == 0, 0, nv.divide(1, total, fast=True))


def log_sum_exp(maximum: Rows, total: Rows, unit: float) -> Rows:
    """Of a row whose weights, relative to the score `maximum`, add up to `total`."""
    return nv.fma(maximum, unit, nv.log(total, fast=True))


def _strips(tile: nv.Fragment) -> list[nv.Fragment]:
    """Strips of eight columns, which combine with each other without a shuffle."""
    return [tile[:, left : left + 8] for left in range(0, tile.shape[1], 8)]


class Softmax:
    """A score's weight is `2 ** ((score - maximum) * scale)`, where `scale` is `unit` in base 2.

    Any `maximum` gives the same quotient of weight and total. So it follows the scores only
    when a score passes a limit, which after the first few tiles is rare.
    """

    def __init__(self, first_scores: nv.Fragment, unit: float) -> None:
        self.scale = unit * LOG2_E
        self.maximum = nv.maximum(first_scores.max(), NO_MAXIMUM)
        self.totals = nv.Fragment.full(nv.Layout.accumulator(ROWS, 8), 0, nv.f32)
        self.limit = self._limit_bits()

    def _limit_bits(self) -> nv.Fragment:
        limit = self.maximum + nv.divide(_HEADROOM, self.scale, fast=True)
        usable = (limit > 0) & (self.maximum * self.scale < _LARGEST_SHIFT)
        return nv.where(usable, limit.view(nv.i32), _ALWAYS)

    def is_outgrown(self, scores: nv.Fragment) -> nv.Number:
        """Whether a score of this warp's passes its limit."""
        # Against a positive limit, floats compare as their bits do, and integers have a
        # maximum of three operands.
        highest = reduce(nv.maximum, _strips(scores.view(nv.i32)))
        return nv.warp_any(any((highest >= self.limit).registers()))

    def raise_maximum(self, scores: nv.Fragment) -> nv.Fragment:
        """Move to the maxima. Return the factor by which all earlier weights shrink."""
        maximum = nv.maximum(self.maximum, scores.max())
        factor = nv.exp2((self.maximum - maximum) * self.scale, fast=True)
        self.maximum, self.totals = maximum, self.totals * factor
        self.limit = self._limit_bits()
        return factor

    def weigh(self, scores: nv.Fragment, maximum: nv.Fragment | float) -> nv.Fragment:
        """The weights. `maximum` is what has yet to be subtracted from `scores`."""
        weights = nv.exp2(nv.fma(scores, self.scale, maximum * -self.scale), fast=True)
        self.totals = sum(_strips(weights), self.totals)
        return weights
