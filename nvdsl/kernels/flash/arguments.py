"""Checks of the arguments that every form of attention takes."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import numpy as np

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.flash.scores import ScoreRule
from nvdsl.kernels.flash.sequences import LONGEST

Window = tuple[int | None, int | None]

DTYPES = (nv.f16, nv.bf16)
INTEGERS = (nv.i32, nv.i64)
_MASKS = (nv.bool_, nv.f16, nv.bf16, nv.f32)
_HEAD_SIZES = range(8, 257, 8)
_SCALES = (1e-30, 1e30)  # the magnitudes of a scale other than 0
_SOFTCAPS = (1e-6, 1e30)


def refuse(name: str, array: arrays.Array, rule: str) -> nv.ArgumentError:
    return nv.ArgumentError(f"{name} has the shape {array.shape}; {rule}")


def check_extents(name: str, array: arrays.Array, own_heads: int, length: int, heads: int) -> None:
    if array.shape[-1] not in _HEAD_SIZES:
        raise refuse(name, array, "its last extent must be a multiple of 8 from 8 to 256")
    if heads % own_heads if own_heads else heads:
        raise refuse(name, array, f"its number of heads must divide q's {heads}")
    if length > LONGEST:
        raise refuse(name, array, f"it may hold at most {LONGEST:,} tokens")


def checked_rule(
    d: int, causal: bool, scale: float | None, window: Window | None, softcap: float | None
) -> tuple[ScoreRule, int]:
    """The rule, and the sign of the scale."""
    if not isinstance(causal, (bool, np.bool_)):
        raise nv.ArgumentError(f"causal is {causal!r}; it must be True or False")
    scale = d**-0.5 if scale is None else _checked_scale(scale)
    left, right = (None, None) if window is None else _checked_window(window)
    softcap = None if softcap is None else _checked_softcap(softcap)
    return ScoreRule(abs(scale) or 1.0, softcap, left, 0 if causal else right), (scale > 0) - (
        scale < 0
    )


def _checked_scale(scale: object) -> float:
    low, high = _SCALES
    if not isinstance(scale, numbers.Real) or not (scale == 0 or low <= abs(float(scale)) <= high):
        raise nv.ArgumentError(
            f"scale is {scale!r}; it must be None, 0, or a number of size {low:g} to {high:g}"
        )
    return float(scale)


def _checked_softcap(softcap: object) -> float:
    low, high = _SOFTCAPS
    if not isinstance(softcap, numbers.Real) or not low <= float(softcap) <= high:
        raise nv.ArgumentError(
            f"softcap is {softcap!r}; it must be None, or a number from {low:g} to {high:g}"
        )
    return float(softcap)


def _checked_window(window: object) -> Window:
    def checked_side(side: object) -> int | None:
        if side is None:
            return None
        if isinstance(side, (int, np.integer)) and not isinstance(side, bool) and side >= 0:
            return min(int(side), LONGEST)
        raise nv.ArgumentError(
            f"window is {window!r}; each side must be an integer from 0 up, or None for no limit"
        )

    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise nv.ArgumentError(f"window is {window!r}; it must be None or a pair (left, right)")
    return checked_side(window[0]), checked_side(window[1])


def checked_mask(mask: nv.Array, scores: Sequence[int]) -> arrays.Array:
    found = operands.checked("mask", mask, _MASKS)
    extents = zip(found.shape[::-1], scores[::-1], strict=False)
    if len(found.shape) > len(scores) or any(own not in (1, wanted) for own, wanted in extents):
        raise refuse("mask", found, f"it must broadcast to {tuple(scores)}")
    return found


def checked_lse(lse: nv.Array, shape: Sequence[int], *others: arrays.Array | None) -> arrays.Array:
    found = operands.checked_output(lse, nv.f32, shape, "lse")
    if operands.overlaps_any(found, *others):
        raise nv.ArgumentError("lse overlaps another argument")
    return found


def repacking(
    inputs: Sequence[arrays.Array], out: arrays.Array, *others: arrays.Array | None
) -> tuple[bool, ...]:
    """Which of the inputs, and then whether the result, must go through a copy."""
    in_place = operands.tma_can_write(out) and not operands.overlaps_any(out, *inputs, *others)
    return *[not operands.is_aligned(x) for x in inputs], not in_place


def dense_shape(q: nv.Array, k: nv.Array, v: nv.Array) -> tuple[int, ...]:
    try:
        (batches, heads, queries, _), (of_k, _, _, _), (of_v, _, _, d) = q.shape, k.shape, v.shape
    except (AttributeError, ValueError):
        return checked_dense(q, k, v)[1]
    return batches if batches != 1 else of_k if of_k != 1 else of_v, heads, queries, d


def checked_dense(
    q: nv.Array, k: nv.Array, v: nv.Array
) -> tuple[tuple[arrays.Array, ...], tuple[int, ...]]:
    """The inputs' descriptions, and the result's shape."""
    queries = operands.checked("q", q, DTYPES, (None, None, None, None))
    keys = operands.checked("k", k, (queries.dtype,), (None, None, None, queries.shape[3]))
    values = operands.checked("v", v, (queries.dtype,), (None, None, keys.shape[2], None))
    batch = next((x.shape[0] for x in (queries, keys) if x.shape[0] != 1), values.shape[0])
    shape = (batch, *queries.shape[1:3], values.shape[3])
    for name, array in (("q", queries), ("k", keys), ("v", values)):
        batches, heads, length, _ = array.shape
        check_extents(name, array, heads, length, shape[1])
        if batches != shape[0] and batches != 1:
            raise refuse(name, array, f"its batch must be {shape[0]} or 1")
    return (queries, keys, values), shape


def packed_shape(q: nv.Array, k: nv.Array, v: nv.Array) -> tuple[int, ...]:
    try:
        (total, heads, _), (_, _, d) = q.shape, v.shape
    except (AttributeError, ValueError):
        return checked_packed(q, k, v)[1]
    return total, heads, d


def checked_packed(
    q: nv.Array, k: nv.Array, v: nv.Array
) -> tuple[tuple[arrays.Array, ...], tuple[int, ...]]:
    """The inputs' descriptions, and the result's shape."""
    queries = operands.checked("q", q, DTYPES, (None, None, None))
    keys = operands.checked("k", k, (queries.dtype,), (None, None, queries.shape[2]))
    values = operands.checked("v", v, (queries.dtype,), (keys.shape[0], None, None))
    for name, array in (("q", queries), ("k", keys), ("v", values)):
        check_extents(name, array, array.shape[1], array.shape[0], queries.shape[1])
    return (queries, keys, values), (*queries.shape[:2], values.shape[2])


def checked_starts(of_q: nv.Array, of_k: nv.Array) -> tuple[arrays.Array, arrays.Array]:
    first = operands.checked("cu_seqlens_q", of_q, INTEGERS, (None,))
    if first.shape == (0,):
        raise refuse("cu_seqlens_q", first, "it has one element more than the batch")
    return first, operands.checked("cu_seqlens_k", of_k, INTEGERS, first.shape)
