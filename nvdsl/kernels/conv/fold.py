"""Images with few channels: treat a window's whole row as the channels of one wide pixel.

TMA reads the wide pixels where they overlap, so the copy that aligns them holds each pixel only
once. A 7 x 7 window over 3 channels then takes 7 steps, not 49.
"""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.kernels.conv.geometry import Axis
from nvdsl.kernels.operands import ALIGNMENT

_MOST_CHANNELS = 16
_THREADS = 256


def folded_channels(channels: int, item_bytes: int, taps: int, across: Axis) -> int:
    """The channels to pad to, so that every window starts aligned. 0 if folding does not pay."""
    if channels > _MOST_CHANNELS or taps == 1 or across.dilation > 1 or across.stride > taps:
        return 0
    step = ALIGNMENT // math.gcd(ALIGNMENT, across.stride * item_bytes)
    return nv.cdiv(channels, step) * step


def _padded(source: nv.Array, before: nv.Integer, width: nv.Integer, channels: int) -> nv.Array:
    """A copy with `before` pixels of zeros ahead of each row, and zeros to fill the rest."""
    images, height, present, _ = source.shape
    copy = nv.scratch((images, height, nv.cdiv(width, 8) * 8, channels), source.dtype)
    pixels, pixel = copy.reshape(-1, channels), nv.Layout.private(channels)
    count = pixels.shape[0]

    @nv.kernel(grid=nv.cdiv(count, _THREADS), block=_THREADS, early_launch=True)
    def pad() -> None:
        i = nv.block_id.x * _THREADS + nv.thread_id.x
        rest, column = divmod(i, copy.shape[2])
        image, row = divmod(rest, height)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        if i < count:
            values = nv.Fragment.full(pixel, 0, source.dtype)
            if before <= column < before + present:
                values = nv.Fragment.load(pixel, source[image, row, column - before], at=(0,))
            values.store(pixels[i])

    pad()
    return copy


def fold(x: nv.Array, w: nv.Array, across: Axis, channels: int) -> tuple[nv.Array, nv.Array, Axis]:
    """Images, filters one tap wide, and their axis, which together give the same result."""
    taps, pixels = w.shape[2], x.shape[2]
    places = across.places(pixels, taps)
    w = _padded(w, 0, taps, channels)
    x = _padded(x, across.before, across.before + pixels + across.after, channels)
    wide = taps * channels
    return (
        x.as_strided((*x.shape[:2], places, wide), (*x.strides[:2], across.stride * channels, 1)),
        w.as_strided((*w.shape[:2], 1, wide), (*w.strides[:2], w.strides[1], 1)),
        Axis(1, 0, 0, 1),
    )
