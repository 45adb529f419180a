"""Softmax and norms over the last axis: their arguments, and what needs repacking."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.rowwise import layernorm, reductions, spreads
from nvdsl.kernels.rowwise.layernorm import WIDEST_ROW, WIDEST_TILE, Tiling
from nvdsl.kernels.rowwise.reductions import Spread

_HALVES = (nv.f16, nv.bf16)


def softmax(x: Any, out: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` over the last axis, for f16, bf16 or f32. It computes in f32."""
    return _softmax(x, _new_like(x) if out is None else out)


def rms_norm(x: Any, weight: Any, eps: float = 1e-6, out: Any = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` over the last axis, for f16, bf16 or f32.

    `weight` has `x`'s dtype or is f32. It computes in f32 and rounds once.
    """
    return _rms_norm(x, weight, _checked_eps(eps), _new_like(x) if out is None else out)


def gemm_layernorm(
    a: Any, b: Any, weight: Any, bias: Any, eps: float = 1e-5, out: Any = None
) -> Any:
    """The layer norm of each row of `a @ b`, for `a` [M, K] and `b` [K, N] of f16 or bf16.

    `weight` and `bias` are [N], of that dtype or f32. The product stays in f32 until the end.
    """
    if out is None:
        # With a wrong rank, the checks refuse the call before they look at the output.
        left, right = arrays.describe(a, "a").shape, arrays.describe(b, "b").shape
        out = arrays.empty_like(a, left[:1] + right[1:2])
    return _gemm_layernorm(a, b, weight, bias, _checked_eps(eps), out)


def _new_like(x: Any) -> Any:
    if not hasattr(x, "shape"):
        arrays.describe(x, "x")  # refuses it by name
    return arrays.empty_like(x)


def _checked_eps(eps: Any) -> float:
    if not (type(eps) is float or isinstance(eps, Real)) or not 0 <= float(eps) < math.inf:
        raise nv.ArgumentError(f"eps is {eps!r}; it must be a finite number, 0 or more")
    return float(eps)


def _checked_vectors(dtype: Any, width: int, **vectors: Any) -> dict[str, arrays.Array]:
    dtypes = dict.fromkeys((dtype, nv.f32))
    return {name: operands.checked(name, v, dtypes, (width,)) for name, v in vectors.items()}


@nv.replay
def _softmax(x: Any, out: Any) -> Any:
    return _over_rows(x, None, None, out)


@nv.replay
def _rms_norm(x: Any, weight: Any, eps: float, out: Any) -> Any:
    return _over_rows(x, weight, eps, out)


def _over_rows(x: Any, weight: Any, eps: float | None, out: Any) -> Any:
    """RMS norm, or softmax if there is no `eps`."""
    source = operands.checked("x", x, (*_HALVES, nv.f32))
    if not source.shape:
        raise nv.ArgumentError("x has the shape (); it needs an axis to normalise over")
    width = source.shape[-1]
    vectors = {} if eps is None else _checked_vectors(source.dtype, width, weight=weight)
    target = operands.checked_output(out, source.dtype, source.shape)
    operands.on_one_device(x=source, **vectors, out=target)
    if 0 in source.shape:
        return out
    # A thread writes only elements that it alone reads, so `out` may be `x` itself.
    is_x = (target.address, target.strides) == (source.address, source.strides)
    staged = operands.overlaps_any(target, None if is_x else source, *vectors.values())
    spread = spreads.choose(
        width,
        source.dtype.itemsize,
        *spreads.widest_vector(source, target),
        weighted=bool(vectors),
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
    x: Any, weight: Any, eps: Any, out: Any, *, spread: Spread, repack: tuple[bool, bool]
) -> None:
    repack_weight, repack_out = repack
    if x.ndim == 1:
        x, out = x[None], out[None]
    result = nv.scratch(out.shape, out.dtype) if repack_out else out
    if eps is None:
        reductions.launch(reductions.softmax, x, result, (), (), spread)
    else:
        weight = operands.packed(weight) if repack_weight else weight
        reductions.launch(reductions.rms_norm, x, result, (weight,), (eps,), spread)
    if repack_out:
        operands.copy(result, out)


@nv.replay
def _gemm_layernorm(a: Any, b: Any, weight: Any, bias: Any, eps: float, out: Any) -> Any:
    left = operands.checked("a", a, _HALVES, (None, None))
    right = operands.checked("b", b, [left.dtype], (left.shape[1], None))
    width = right.shape[1]
    vectors = _checked_vectors(left.dtype, width, weight=weight, bias=bias)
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
    a: Any, b: Any, weight: Any, bias: Any, eps: Any, out: Any, *, repack: tuple[bool, ...]
) -> None:
    (repack_a, repack_b, repack_out), width = repack, out.shape[1]
    if a.shape[1] == 0:  # TMA has no empty arrays, and zeros give the same product
        a, b = (nv.scratch((n, 8), a.dtype, zeroed=True) for n in out.shape)
        b = b.T
    else:
        a = operands.packed(a) if repack_a else a
        b = operands.packed(b) if repack_b else b
    result = operands.padded_scratch(out.shape, out.dtype) if repack_out else out
    if width <= WIDEST_ROW:
        layernorm.launch(a, b, result, (weight, bias, eps), Tiling.for_width(width))
    else:
        product = operands.padded_scratch(out.shape, nv.f32)
        layernorm.launch(a, b, product, None, Tiling(WIDEST_TILE, down=2, stages=3, slots=4))
        spread = spreads.choose(width, nv.f32.itemsize, math.gcd(width, 4), weighted=True)
        vectors = operands.packed(weight), operands.packed(bias)
        rows = product[:, :width], result[:, :width]
        reductions.launch(reductions.layer_norm, *rows, vectors, (eps,), spread)
    if repack_out:
        operands.copy(result, out)
