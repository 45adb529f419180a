"""Attention's arguments, and the choice of its tiles."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.flash import kernel
from nvdsl.kernels.flash.kernel import Tiling

_HEAD_SIZES = (64, 128, 256)
_SCALES = (1e-30, 1e30)  # the magnitudes of a scale other than 0
_LEADING = (0, 1, 2)


def attention(
    q: Any, k: Any, v: Any, causal: bool = False, scale: float | None = None, out: Any = None
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each head of [batch, heads, length, d], in f16 or bf16.

    d is 64, 128 or 256, and `scale` defaults to `1 / sqrt(d)`. With `causal`, query i sees keys
    0 to i. `k` and `v` may have fewer heads than `q`: each then serves a run of adjacent ones.
    """
    if out is None:
        out = arrays.empty_like(q, _result_shape(*_checked_inputs(q, k, v)))
    return _attention(q, k, v, causal, scale, out)


def _checked_inputs(q: Any, k: Any, v: Any) -> tuple[arrays.Array, arrays.Array, arrays.Array]:
    queries = operands.checked("q", q, (nv.f16, nv.bf16), (None,) * 4)
    keys = operands.checked("k", k, [queries.dtype], (None, None, None, queries.shape[3]))
    values = operands.checked("v", v, [queries.dtype], (None, None, keys.shape[2], None))
    batches, heads = _result_shape(queries, keys, values)[:2]
    for name, array in {"q": queries, "k": keys, "v": values}.items():
        own_batches, own_heads, _, d = array.shape
        problem = f"{name} has the shape {array.shape}"
        if d not in _HEAD_SIZES:
            raise nv.ArgumentError(f"{problem}; its last extent must be 64, 128 or 256")
        if own_batches not in (1, batches):
            raise nv.ArgumentError(f"{problem}; its batch must be {batches} or 1")
        if heads % own_heads if own_heads else heads:
            raise nv.ArgumentError(f"{problem}; its number of heads must divide q's {heads}")
    return queries, keys, values


def _result_shape(q: arrays.Array, k: arrays.Array, v: arrays.Array) -> tuple[int, ...]:
    batches = next((x.shape[0] for x in (q, k, v) if x.shape[0] != 1), 1)
    return batches, *q.shape[1:3], v.shape[3]


def _checked_scale(scale: Any, d: int) -> float:
    if scale is None:
        return d**-0.5
    low, high = _SCALES
    if not isinstance(scale, numbers.Real) or not (scale == 0 or low <= abs(float(scale)) <= high):
        raise nv.ArgumentError(
            f"scale is {scale!r}; it must be None, 0, or a number of size {low:g} to {high:g}"
        )
    return float(scale)


def _choose_tiling(d: int, causal: bool) -> Tiling:
    if d == 64:
        # The softmax takes as long as the multiplies, so hiding it takes a third consumer.
        return Tiling(keys=96, consumers=3)
    if d == 256:
        return Tiling(keys=64, queries_in_registers=False)  # the sums take 128 of them
    # A causal block starts new tiles twice as often, and each would first copy Q to registers.
    return Tiling(128, queries_in_registers=False, query_stages=2) if causal else Tiling(128)


@nv.replay
def _attention(q: Any, k: Any, v: Any, causal: bool, scale: float | None, out: Any) -> Any:
    inputs = queries, keys, values = _checked_inputs(q, k, v)
    if not isinstance(causal, (bool, np.bool_)):
        raise nv.ArgumentError(f"causal is {causal!r}; it must be True or False")
    scale = _checked_scale(scale, queries.shape[3])
    result = operands.checked_output(out, queries.dtype, _result_shape(*inputs))
    operands.on_one_device(q=queries, k=keys, v=values, out=result)
    if 0 in result.shape:
        return out
    if 0 in keys.shape:
        _clear(out)
        return out
    in_place = operands.tma_can_write(result) and not operands.overlaps_any(result, *inputs)
    _attend(
        *(q, k, v, out, (abs(scale) or 1) * math.log2(math.e)),
        sign=(scale > 0) - (scale < 0),
        causal=bool(causal),
        tiling=_choose_tiling(max(keys.shape[3], values.shape[3]), causal),
        blocks=nv.multiprocessors(out),
        repack=(*(not operands.is_aligned(x) for x in inputs), not in_place),
    )
    return out


_clear = nv.jit(operands.clear, dynamic={"out": _LEADING})


@nv.jit(dynamic=dict.fromkeys(["q", "k", "v", "out"], _LEADING))
def _attend(
    q: Any, k: Any, v: Any, out: Any, scale: Any, *, repack: tuple[bool, ...], **options: Any
) -> None:
    q, k, v = (operands.packed(x) if repack[i] else x for i, x in enumerate((q, k, v)))
    result = nv.scratch(out.shape, out.dtype) if repack[3] else out
    kernel.launch(q, k, v, result, scale, **options)
    if repack[3]:
        operands.copy(result, out)
