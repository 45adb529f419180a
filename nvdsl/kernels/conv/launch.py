"""The host functions. Extents and geometry are run-time values, so few problems compile anew."""

from __future__ import annotations

import math
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels import operands
from nvdsl.kernels.conv.direct import convolve_directly
from nvdsl.kernels.conv.fold import fold
from nvdsl.kernels.conv.geometry import Axis, phase, tap_period
from nvdsl.kernels.conv.implicit import convolve
from nvdsl.kernels.conv.tiling import ConvTiling
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.kernel import Cutting, multiply


class Copies(NamedTuple):
    """Which arrays go by way of an aligned copy."""

    x: bool
    w: bool
    out: bool


def _readable(x: nv.Array, w: nv.Array, copies: Copies) -> tuple[nv.Array, nv.Array]:
    return operands.packed(x) if copies.x else x, operands.packed(w) if copies.w else w


def _axes(numbers: tuple[int, ...]) -> tuple[Axis, Axis]:
    return Axis(*numbers[:4]), Axis(*numbers[4:])


@nv.jit(dynamic=True)
def forward(
    x: nv.Array,
    w: nv.Array,
    out: nv.Array,
    *geometry: int,
    tiling: ConvTiling,
    copies: Copies,
    folded: int,
) -> None:
    down, across = _axes(geometry)
    if folded:
        x, w, across = fold(x, w, across, folded)
    x, w = _readable(x, w, copies)
    result = operands.padded_scratch(out.shape, out.dtype) if copies.out else out
    convolve(x, w.transpose(1, 2, 3, 0), result, (down, across), tiling)
    if copies.out:
        operands.copy(result, out)


@nv.jit(dynamic=True)
def pointwise(
    x: nv.Array, w: nv.Array, out: nv.Array, cuts: bool, evenly: bool, *, config: Config
) -> None:
    """A window of one pixel at every pixel is a GEMM. `x` and `out` must be contiguous."""
    pixels = math.prod(x.shape[:3])
    a, result = (each.as_strided((pixels, each.shape[3]), (each.shape[3], 1)) for each in (x, out))
    multiply(a, w[:, 0, 0].T, result, config, Cutting(cuts, evenly), nv.Epilogue(), by_tma=True)


@nv.jit(dynamic=True)
def transposed(
    x: nv.Array,
    w: nv.Array,
    out: nv.Array,
    top: int,
    left: int,
    *,
    stride: tuple[int, int],
    dilation: tuple[int, int],
    tiling: ConvTiling,
    copies: Copies,
    has_gaps: bool,
) -> None:
    """A convolution for each phase. `has_gaps` says that some results belong to none."""
    down, across = Axis(stride[0], top, 0, dilation[0]), Axis(stride[1], left, 0, dilation[1])
    x, w = _readable(x, w, copies)
    w = w.transpose(1, 2, 0, 3)
    result = operands.padded_scratch(out.shape, out.dtype) if copies.out else out
    if has_gaps:
        zero = nv.scratch(1, out.dtype, zeroed=True)
        operands.copy(zero.as_strided(result.shape, (0, 0, 0, 0)), result)
    for r in range(nv.minimum(w.shape[0], tap_period(down))):
        for s in range(nv.minimum(w.shape[1], tap_period(across))):
            rows = phase(down, x.shape[1], w.shape[0], out.shape[1], r)
            columns = phase(across, x.shape[2], w.shape[1], out.shape[2], s)
            if rows.results > 0 and columns.results > 0:
                taps = w[r :: tap_period(down), s :: tap_period(across)]
                part = result[:, rows.start :: stride[0], columns.start :: stride[1]]
                convolve(x, taps, part, (rows.axis, columns.axis), tiling, reverse=True)
    if copies.out:
        operands.copy(result, out)


@nv.jit(dynamic=True)
def direct(
    x: nv.Array, w: nv.Array, out: nv.Array, *geometry: int, transpose: bool, staged: bool
) -> None:
    result = nv.scratch(out.shape, out.dtype) if staged else out
    w = w.transpose(1, 2, 0, 3) if transpose else w.transpose(1, 2, 3, 0)
    convolve_directly(x, w, result, _axes(geometry), transpose)
    if staged:
        operands.copy(result, out)
