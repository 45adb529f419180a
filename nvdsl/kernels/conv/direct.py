"""Convolution by its definition, a result to a thread, for the geometry that TMA cannot walk."""

from __future__ import annotations

from collections.abc import Sequence

import nvdsl as nv
from nvdsl.kernels.conv.geometry import Axis
from nvdsl.kernels.operands import unravel

_THREADS = 128


def _pixel(
    axis: Axis, result: nv.Number, tap: nv.Number, pixels: nv.Integer, transposed: bool
) -> tuple[nv.Number, nv.Boolean]:
    """The pixel that `tap` multiplies for `result`, and whether there is one."""
    offset = tap.astype(nv.i64) * axis.dilation - axis.before
    between: nv.Integer
    if transposed:
        pixel, between = divmod(result - offset, axis.stride)
    else:
        pixel, between = result.astype(nv.i64) * axis.stride + offset, 0
    return pixel.astype(result.dtype), (between == 0) & (pixel >= 0) & (pixel < pixels)


def convolve_directly(
    x: nv.Array, w: nv.Array, out: nv.Array, axes: Sequence[Axis], transposed: bool
) -> None:
    """Fill `out` from `x` and the filters `w`, as [R, S, C, K]. They may have any strides."""
    size = out.size

    @nv.kernel(grid=nv.cdiv(size, _THREADS), block=_THREADS)
    def conv2d_direct() -> None:
        number = nv.block_id.x * _THREADS + nv.thread_id.x
        if number < size:
            n, p, q, k = unravel(number, out.shape)
            total = nv.const(0, nv.f32)
            for r in nv.range(w.shape[0]):
                row, has_row = _pixel(axes[0], p, r, x.shape[1], transposed)
                for s in nv.range(w.shape[1]):
                    column, has_column = _pixel(axes[1], q, s, x.shape[2], transposed)
                    for c in nv.range(w.shape[2] if has_row and has_column else 0):
                        pixel = x[n, row, column, c].astype(nv.f32)
                        total = nv.fma(pixel, w[r, s, c, k].astype(nv.f32), total)
            out[n, p, q, k] = total

    conv2d_direct()
