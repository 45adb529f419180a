"""Softmax and norms over the last axis: their arguments, and what needs repacking."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import dispatch, operands
from nvdsl.kernels.rowwise import layernorm, reductions, spreads
from nvdsl.kernels.rowwise.arguments import (
    HALVES,
    checked_eps,
    checked_rows,
    checked_vectors,
    is_same_view,
    new_like,
)
from nvdsl.kernels.rowwise.layernorm import WIDEST_ROW, WIDEST_TILE, NormTiling
from nvdsl.kernels.rowwise.reductions import Spread

A = TypeVar("A", bound=nv.Array)


def softmax(x: A, out: A | None = None) -> A:
    """`exp(x) / sum(exp(x))` over the last axis, for f16, bf16 or f32. It computes in f32."""
    if dispatch.needs_operator(x, out):
        from nvdsl.kernels.rowwise import operators

        if out is None:
            x = operators.autocast_rows("softmax", x)
        if dispatch.is_recorded(x, out):
            return dispatch.deliver(operators.softmax(x), out)
    return plain_softmax(x, new_like(x, "x") if out is None else out)


def rms_norm(x: A, weight: nv.Array | None, eps: float = 1e-6, out: A | None = None) -> A:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axis, for f16, bf16 or f32.

    `weight` has `x`'s dtype, is f32, or is None for no factor. It computes in f32 and rounds once.
    """
    eps = checked_eps(eps)
    if dispatch.needs_operator(x, weight, out):
        from nvdsl.kernels.rowwise import operators

        if out is None:
            x = operators.autocast_rows("rms_norm", x)
            weight = None if weight is None else operators.autocast_weight(weight, x)
        if dispatch.is_recorded(x, weight, out):
            return dispatch.deliver(operators.rms_norm(x, weight, eps), out)
    return plain_rms_norm(x, weight, eps, new_like(x, "x") if out is None else out)


def gemm_layernorm(
    a: A, b: nv.Array, weight: nv.Array, bias: nv.Array, eps: float = 1e-5, out: A | None = None
) -> A:
    """The layer norm of each row of `a @ b`, for `a` [M, K] and `b` [K, N] of f16 or bf16.

    `weight` and `bias` are [N], of that dtype or f32. The product stays in f32 until the end.
    """
    eps = checked_eps(eps)
    if weight is None or bias is None:
        raise nv.ArgumentError(
            f"{'weight' if weight is None else 'bias'} is None; it must be an array"
        )
    if dispatch.needs_operator(a, b, weight, bias, out):
        from nvdsl.kernels.rowwise import operators

        if out is None:
            a, b = dispatch.autocast(a), dispatch.autocast(b)
            weight, bias = operators.autocast_weight(weight, a), operators.autocast_weight(bias, a)
        if dispatch.is_recorded(a, b, weight, bias, out):
            return dispatch.deliver(operators.gemm_layernorm(a, b, weight, bias, eps), out)
    if out is None:
        # With a wrong rank, the checks refuse the call before they look at the output.
        left, right = arrays.describe(a, "a").shape, arrays.describe(b, "b").shape
        out = arrays.empty_like(a, left[:1] + right[1:2])
    return plain_gemm_layernorm(a, b, weight, bias, eps, out)


@nv.replay
def plain_softmax(x: nv.Array, out: A) -> A:
    return _over_rows(x, None, None, out)


@nv.replay
def plain_rms_norm(x: nv.Array, weight: nv.Array | None, eps: float, out: A) -> A:
    return _over_rows(x, weight, eps, out)


def _over_rows(x: nv.Array, weight: nv.Array | None, eps: float | None, out: A) -> A:
    """RMS norm, or softmax if there is no `eps`."""
    source = checked_rows("x", x)
    width = source.shape[-1]
    vectors = checked_vectors(source.dtype, width, weight=weight)
    target = operands.checked_output(out, source.dtype, source.shape)
    operands.on_one_device(x=source, **vectors, out=target)
    if 0 in source.shape:
        return out
    # A thread writes only elements that it alone reads, so `out` may be `x` itself.
    is_x = is_same_view(source, target)
    staged = operands.overlaps_any(target, None if is_x else source, *vectors.values())
    spread = spreads.choose(
        width,
        source.dtype.itemsize,
        *spreads.widest_vector(source, target),
        weight_itemsize=vectors["weight"].dtype.itemsize if vectors else 0,
        has_large_clusters=lambda: nv.multiprocessors(x, cluster=16) > 0,
    )
    _rows_of_rank(len(source.shape))(
        x,
        weight,
        eps,
        out,
        spread=spread,
        repack=(not all(map(operands.is_aligned, vectors.values())), staged),
    )
    return out


@cache
def _rows_of_rank(rank: int) -> Callable[..., None]:
    leading = tuple(range(rank - 1))
    return nv.jit(dynamic={"x": leading, "out": leading})(_normalise_rows)


def _normalise_rows(
    x: nv.Array,
    weight: nv.Array | None,
    eps: nv.Scalar | None,
    out: nv.Array,
    *,
    spread: Spread,
    repack: tuple[bool, bool],
) -> None:
    repack_weight, repack_out = repack
    if x.ndim == 1:
        x, out = x[None], out[None]
    result = nv.scratch(out.shape, out.dtype) if repack_out else out
    if eps is None:
        reductions.launch(reductions.softmax, x, result, (), (), spread)
    else:
        vectors = () if weight is None else (operands.packed(weight) if repack_weight else weight,)
        reductions.launch(reductions.rms_norm, x, result, vectors, (eps,), spread)
    if repack_out:
        operands.copy(result, out)


@nv.replay
def plain_gemm_layernorm(
    a: nv.Array, b: nv.Array, weight: nv.Array, bias: nv.Array, eps: float, out: A
) -> A:
    left = operands.checked("a", a, HALVES, (None, None))
    right = operands.checked("b", b, [left.dtype], (left.shape[1], None))
    width = right.shape[1]
    vectors = checked_vectors(left.dtype, width, weight=weight, bias=bias)
    target = operands.checked_output(out, left.dtype, (left.shape[0], width))
    operands.on_one_device(a=left, b=right, **vectors, out=target)
    if 0 in target.shape:
        return out
    repack = [not (operands.is_aligned(x) or operands.is_aligned(x, 0)) for x in (left, right)]
    overlaps = operands.overlaps_any(target, left, right, *vectors.values())
    repack.append(overlaps or not operands.tma_can_write(target))
    _normalise_product(a, b, weight, bias, eps, out, repack=tuple(repack))
    return out


@nv.jit(dynamic={"a": 0, "out": 0})
def _normalise_product(
    a: nv.Array,
    b: nv.Array,
    weight: nv.Array,
    bias: nv.Array,
    eps: nv.Scalar,
    out: nv.Array,
    *,
    repack: tuple[bool, ...],
) -> None:
    (repack_a, repack_b, repack_out), width = repack, out.shape[1]
    rows = nv.maximum(out.shape[0], 1)  # a tile kernel uses TMA only on what cannot be empty
    if a.shape[1] == 0:  # TMA has no empty arrays, and zeros give the same product
        a, b = (nv.scratch((n, 8), a.dtype, zeroed=True) for n in (rows, width))
        b = b.T
    else:
        a = operands.packed(a, (rows, a.shape[1])) if repack_a else a
        b = operands.packed(b) if repack_b else b
    result = operands.padded_scratch((rows, width), out.dtype) if repack_out else out
    if width <= WIDEST_ROW:
        layernorm.launch(a, b, result, (weight, bias, eps), NormTiling.for_width(width))
    else:
        product = operands.padded_scratch((rows, width), nv.f32)
        layernorm.launch(a, b, product, None, NormTiling(WIDEST_TILE, down=2, stages=3))
        spread = spreads.choose(
            width, nv.f32.itemsize, math.gcd(width, 4), weight_itemsize=weight.dtype.itemsize
        )
        vectors = operands.packed(weight), operands.packed(bias)
        ends = product[:, :width], result[:, :width]
        reductions.launch(reductions.layer_norm, *ends, vectors, (eps,), spread)
    if repack_out:
        operands.copy(result, out)
