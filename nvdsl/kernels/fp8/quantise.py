"""`to_fp8`: values and block scales, from one pass over an array."""

from __future__ import annotations

import math
from functools import cache
from typing import TypeVar, cast

import ml_dtypes

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.fp8.block_tiling import ALIGNED_ROWS
from nvdsl.kernels.fp8.scales import BLOCK

A = TypeVar("A", bound=nv.Array)

_BLOCKS = ((1, BLOCK), (BLOCK, BLOCK))
_THREADS = (32, 8)  # down and across: each stores 16 bytes of a row
_LEAST_SCALE = 2.0**-126  # so that its reciprocal is finite


def to_fp8(x: A, block: tuple[int, int] = (1, 128)) -> tuple[A, A]:
    """e4m3 values and f32 scales, whose product is `x` [..., rows, columns] of f16, bf16 or f32.

    A block of (1, 128) or (128, 128) elements shares a scale, with which its largest magnitude
    becomes 448. The first is for a product's `a`. The second is for `b`, and keeps `x`'s order in
    memory: give it weights that are contiguous along K.
    """
    if not isinstance(block, (tuple, list)) or tuple(block) not in _BLOCKS:
        raise nv.ArgumentError(f"block is {block!r}; it must be (1, 128) or (128, 128)")
    source, is_square = operands.checked("x", x, (nv.f16, nv.bf16, nv.f32)), block[0] > 1
    if len(source.shape) < 1 + is_square:
        raise nv.ArgumentError(
            f"x has the shape {source.shape}; blocks of {block} need {1 + is_square} axes or more"
        )
    *outer, steps = *source.shape[:-1], nv.cdiv(source.shape[-1], BLOCK)
    order = axes = tuple(range(len(source.shape)))
    if is_square:
        outer[-1] = nv.cdiv(outer[-1], BLOCK)
        if source.strides[-2] == 1 != source.strides[-1]:
            order = (*axes[:-2], axes[-1], axes[-2])
    values = _empty(x, source.shape, nv.e4m3, order, pitch=operands.ALIGNMENT)
    scales = _empty(x, (*outer, steps), nv.f32, order) if is_square else _by_step(x, outer, steps)
    if 0 not in source.shape:
        _converter(len(axes))(x, values, scales, is_square=is_square, swap=order != axes)
    return values, scales


def _empty(
    like: A, shape: tuple[int, ...], dtype: nv.DType, order: tuple[int, ...], pitch: int = 1
) -> A:
    """A new array whose axes lie in memory in this order, with rows at multiples of `pitch`."""
    *outer, width = [shape[axis] for axis in order]
    stored = arrays.empty_like(like, (*outer, nv.cdiv(width, pitch) * pitch), dtype)
    if width % pitch:
        stored = cast(A, stored[..., :width])
    places = [order.index(axis) for axis in range(len(shape))]
    return stored if places == sorted(places) else _permuted(stored, places)


def _by_step(like: A, outer: list[int], steps: int) -> A:
    """New scales, of which TMA can read those of one step for many rows."""
    rows = math.prod(outer)
    padded = arrays.empty_like(like, (steps, nv.cdiv(rows, ALIGNED_ROWS) * ALIGNED_ROWS), nv.f32)
    return _permuted(
        cast(A, padded[:, :rows].reshape(steps, *outer)), [*range(1, len(outer) + 1), 0]
    )


def _permuted(array: A, axes: list[int]) -> A:
    return getattr(array, "permute", array.transpose)(axes)  # torch's `transpose` swaps two axes


@cache
def _converter(rank: int) -> nv.Jit[...]:
    leading = tuple(range(rank - 1))
    return nv.jit(dynamic=dict.fromkeys(("x", "values", "scales"), leading))(_convert)


def _divided(x: nv.Fragment, scale: nv.Fragment) -> nv.Fragment:
    """`x / scale` in three instructions. Without the correction, ties would round either way."""
    reciprocal = 1 / scale
    quotient = x * reciprocal
    return nv.fma(nv.fma(quotient, scale, -x), -reciprocal, quotient)


def _convert(
    x: nv.Array, values: nv.Array, scales: nv.Array, *, is_square: bool, swap: bool
) -> None:
    """A block of threads converts 128 columns of some rows of one matrix."""
    if x.ndim == 1:
        x, values, scales = x[None], values[None], scales[None]
    if swap:
        x, values, scales = [a.transpose(*range(a.ndim - 2), -1, -2) for a in (x, values, scales)]
    rows = BLOCK if is_square else _THREADS[0]
    layout = nv.Layout.interleaved((rows, BLOCK), _THREADS, run=BLOCK // _THREADS[1])
    counts = (*x.shape[:-2], nv.cdiv(x.shape[-2], rows), nv.cdiv(x.shape[-1], BLOCK))
    largest = float(ml_dtypes.finfo(values.dtype.numpy).max)

    @nv.kernel(grid=math.prod(counts), block=layout.thread_count, early_launch=True)
    def to_fp8() -> None:
        *matrix, down, across = operands.unravel(nv.block_id.x, counts)
        source, target, factors = [array[(*matrix, ...)] for array in (x, values, scales)]
        corner = (down * rows, across * BLOCK)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        tile = nv.Fragment.load(layout, source, at=corner)
        top = abs(tile).max()
        if is_square:
            own = nv.vector(abs(tile).registers()).max()[0]
            top = nv.Fragment.full(top.layout.reduced(0), nv.block_reduce(own, nv.maximum), x.dtype)
        scale = nv.maximum(top.astype(nv.f32) / largest, _LEAST_SCALE)
        _divided(tile.astype(nv.f32), scale).store(target, at=corner)
        scale.store(factors, at=(down * scale.shape[0], across))

    to_fp8()
