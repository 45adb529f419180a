"""`conv2d` and `conv2d_transpose`: check the arguments, and choose how to run them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import nvdsl as nv
from nvdsl.arrays import Array, describe, empty_like
from nvdsl.kernels import operands
from nvdsl.kernels.conv import launch
from nvdsl.kernels.conv.fold import folded_channels
from nvdsl.kernels.conv.geometry import Axis, phase, tap_period
from nvdsl.kernels.conv.tiling import ConvTiling, choose
from nvdsl.kernels.matmul.choice import rule_for
from nvdsl.kernels.rule import ProductShape, extra_requests

A = TypeVar("A", bound=nv.Array)
Pair = int | Sequence[int]

_DTYPES = (nv.f16, nv.bf16, nv.f32)
_LARGEST = 2**31 - 1
_GEMM_WIDTH = 256  # with fewer channels or filters, the convolution's own kernel is the faster


def conv2d(
    x: A,
    w: nv.Array,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    out: A | None = None,
) -> A:
    """Torch's `conv2d` of images [N, H, W, C] with filters [K, R, S, C], giving [N, P, Q, K].

    The arrays are all f16, bf16 or f32, and sums are in f32. `stride`, `padding` and `dilation`
    are integers or (height, width) pairs; `padding` may also be "valid" or "same".
    """
    if out is None:
        out = empty_like(x, forward_problem(x, w, stride, padding, dilation).shape)
    return _conv2d(x, w, out, stride=stride, padding=padding, dilation=dilation)


def conv2d_transpose(
    x: A,
    w: nv.Array,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    dilation: Pair = 1,
    out: A | None = None,
) -> A:
    """Torch's `conv_transpose2d` of images [N, H, W, C] with filters [C, R, S, K].

    It is the gradient of `conv2d` with the same `w` and geometry. `output_padding` adds rows
    below and columns to the right, to choose among the shapes that a stride maps to one.
    """
    if out is None:
        problem = transposed_problem(x, w, stride, padding, output_padding, dilation)
        out = empty_like(x, problem.shape)
    return _conv2d_transpose(
        x, w, out, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
    )


class ConvProblem(NamedTuple):
    x: Array
    w: Array
    axes: tuple[Axis, ...]
    shape: tuple[int, ...]  # of the result


def _pair(name: str, given: Pair, least: int) -> tuple[int, int]:
    both = tuple(given) if isinstance(given, (tuple, list)) else (given,)
    if len(both) not in (1, 2) or not all(
        isinstance(n, numbers.Integral) and not isinstance(n, bool) and least <= int(n) <= _LARGEST
        for n in both
    ):
        raise nv.ArgumentError(
            f"{name} is {given!r}; it must be an integer from {least} to 2^31 - 1, or a pair"
        )
    return int(both[0]), int(both[-1])


def _checked_operands(x: nv.Array, w: nv.Array, channel_axis: int) -> tuple[Array, Array]:
    images = operands.checked("x", x, _DTYPES, (None,) * 4)
    shape = [images.shape[3] if axis == channel_axis else None for axis in range(4)]
    filters = operands.checked("w", w, [images.dtype], shape)
    if 0 in filters.shape[1:3]:
        raise nv.ArgumentError(f"w has the shape {filters.shape}; its window cannot be empty")
    return images, filters


def forward_problem(
    x: nv.Array, w: nv.Array, stride: Pair, padding: Pair | str, dilation: Pair
) -> ConvProblem:
    images, filters = _checked_operands(x, w, 3)
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    pixels, window = images.shape[1:3], filters.shape[1:3]
    if not isinstance(padding, str):
        totals = [2 * n for n in _pair("padding", padding, 0)]
    elif padding == "valid" or (padding == "same" and strides == (1, 1)):
        totals = [(window[i] - 1) * dilations[i] * (padding == "same") for i in (0, 1)]
    else:
        raise nv.ArgumentError(
            f'padding is {padding!r} with stride {stride}; the names are "valid", '
            'and "same" for a stride of 1'
        )
    axes = tuple(Axis(strides[i], totals[i] // 2, -(-totals[i] // 2), dilations[i]) for i in (0, 1))
    places = [axes[i].places(pixels[i], window[i]) for i in (0, 1)]
    if min(places) < 1:
        raise nv.ArgumentError(
            f"w's window of {window} with dilation {dilation} does not fit in x's images of "
            f"{pixels} with padding {padding!r}"
        )
    return ConvProblem(images, filters, axes, (images.shape[0], *places, filters.shape[0]))


def transposed_problem(
    x: nv.Array, w: nv.Array, stride: Pair, padding: Pair, output_padding: Pair, dilation: Pair
) -> ConvProblem:
    """Its axes are those of the convolution that it is the transpose of."""
    images, filters = _checked_operands(x, w, 0)
    strides, dilations = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    sides, extras = _pair("padding", padding, 0), _pair("output_padding", output_padding, 0)
    if any(extras[i] >= max(strides[i], dilations[i]) for i in (0, 1)):
        raise nv.ArgumentError(
            f"output_padding is {output_padding}; it must be less than the stride, {stride}, "
            f"or the dilation, {dilation}"
        )
    axes = tuple(Axis(strides[i], sides[i], sides[i], dilations[i]) for i in (0, 1))
    pixels, window = images.shape[1:3], filters.shape[1:3]
    results = tuple(
        (pixels[i] - 1) * strides[i] + axes[i].reach(window[i]) + 1 - 2 * sides[i] + extras[i]
        for i in (0, 1)
    )
    if min(results) < 1:
        raise nv.ArgumentError(
            f"x's images of {pixels} with padding {padding} leave a result of {results} pixels; "
            "it needs at least one"
        )
    return ConvProblem(images, filters, axes, (images.shape[0], *results, filters.shape[3]))


def _copies(problem: ConvProblem, out: nv.Array) -> tuple[launch.Copies, bool]:
    """What TMA cannot use in place, and whether `out` shares memory with an input."""
    x, w = problem.x, problem.w
    result = operands.checked_output(out, x.dtype, problem.shape)
    operands.on_one_device(x=x, w=w, out=result)
    aliased = operands.overlaps_any(result, x, w)
    staged = aliased or not operands.tma_can_write(result)
    return launch.Copies(not operands.is_aligned(x), not operands.is_aligned(w), staged), aliased


def _is_gemm(problem: ConvProblem, out: Array) -> bool:
    """Whether the images and the result are wide matrices of 16 bits, with a row for each pixel."""
    return (
        problem.x.dtype is not nv.f32
        and problem.w.shape[1:3] == (1, 1)
        and min(problem.x.shape[3], out.shape[3]) >= _GEMM_WIDTH
        and all(axis.stride == 1 and axis.before == axis.after == 0 for axis in problem.axes)
        and all(
            array.strides == tuple(math.prod(array.shape[axis + 1 :]) for axis in range(4))
            and operands.tma_can_write(array)
            for array in (problem.x, out)
        )
    )


@nv.replay
def _conv2d(
    x: nv.Array,
    w: nv.Array,
    out: A,
    *,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    tiling: ConvTiling | None = None,
) -> A:
    problem = forward_problem(x, w, stride, padding, dilation)
    copies, aliased = _copies(problem, out)
    (down, across), dtype = problem.axes, problem.x.dtype
    filters, height, width, channels = problem.w.shape
    if 0 in problem.shape:
        return out
    if 0 in problem.x.shape or not (down.suits_tma(height) and across.suits_tma(width)):
        launch.direct(x, w, out, *down, *across, transpose=False, staged=aliased)
        return out
    places, blocks = math.prod(problem.shape[:3]), nv.multiprocessors(x)
    if tiling is None and not any(copies) and _is_gemm(problem, describe(out)):
        extra = (extra_requests(channels * dtype.itemsize),) * 2
        product = ProductShape(int(filters), int(channels), 1, blocks, extra)
        config, cuts, evenly = rule_for(True, True, False).fastest(int(places), product)
        launch.pointwise(x, w, out, cuts, evenly, config=config)
        return out
    if folded := folded_channels(channels, dtype.itemsize, width, across):
        copies, channels = copies._replace(x=False, w=False), width * folded
    tiling = tiling or choose(dtype, places, filters, channels, blocks)
    launch.forward(x, w, out, *down, *across, tiling=tiling, copies=copies, folded=folded)
    return out


@nv.replay
def _conv2d_transpose(x: nv.Array, w: nv.Array, out: A, **geometry: Pair) -> A:
    problem = transposed_problem(x, w, **geometry)
    copies, aliased = _copies(problem, out)
    (down, across), (channels, *window, filters) = problem.axes, problem.w.shape
    if 0 in problem.shape:
        return out
    rows, columns = (
        [phase(axis, pixels, taps, results, tap) for tap in range(min(taps, tap_period(axis)))]
        for axis, pixels, taps, results in zip(
            problem.axes, problem.x.shape[1:3], window, problem.shape[1:3], strict=True
        )
    )
    if 0 in problem.x.shape or not all(each.axis.suits_tma(each.taps) for each in rows + columns):
        launch.direct(x, w, out, *down, *across, transpose=True, staged=aliased)
        return out
    places = problem.shape[0] * rows[0].results * columns[0].results
    launch.transposed(
        *(x, w, out, down.before, across.before),
        stride=(down.stride, across.stride),
        dilation=(down.dilation, across.dilation),
        tiling=choose(problem.x.dtype, places, filters, channels, nv.multiprocessors(x)),
        copies=copies,
        has_gaps=len(rows) * len(columns) < down.stride * across.stride,
    )
    return out
