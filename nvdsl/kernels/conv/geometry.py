"""How a window moves along one axis. The numbers may be Python's or run-time values."""

from __future__ import annotations

import math
from typing import NamedTuple

import nvdsl as nv


class Axis(NamedTuple):
    """Result `i` sums tap `t` times pixel `i * stride - before + t * dilation`."""

    stride: int
    before: int  # padding; a negative one crops
    after: int
    dilation: int

    def reach(self, taps: int) -> int:
        return (taps - 1) * self.dilation

    def places(self, pixels: int, taps: int) -> int:
        return (pixels + self.before + self.after - self.reach(taps) - 1) // self.stride + 1

    def suits_tma(self, taps: int) -> bool:
        """Whether it fits the fields of an im2col map."""
        corners = (-self.before, self.after - self.reach(taps))
        return self.stride <= 8 and self.reach(taps) < 256 and all(-128 <= x < 128 for x in corners)


class StridePhase(NamedTuple):
    """The part of a transposed convolution that fills every `stride`-th result from `start` on.

    It is a plain convolution along `axis`, with its taps in reverse.
    """

    start: int
    results: int
    taps: int
    axis: Axis


def tap_period(axis: Axis) -> int:
    """Taps this far apart add to the same phase."""
    return axis.stride // math.gcd(axis.stride, axis.dilation)


def phase(axis: Axis, pixels: int, taps: int, results: int, first_tap: int) -> StridePhase:
    """The phase to which `first_tap` adds, in the transpose of a convolution along `axis`."""
    count = nv.cdiv(taps - first_tap, tap_period(axis))
    dilation = axis.dilation * tap_period(axis) // axis.stride
    shift, start = divmod(first_tap * axis.dilation - axis.before, axis.stride)
    filled = nv.cdiv(results - start, axis.stride)
    before = shift + (count - 1) * dilation
    return StridePhase(start, filled, count, Axis(1, before, filled - pixels - shift, dilation))
