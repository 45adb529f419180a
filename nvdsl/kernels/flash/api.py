"""Attention on sequences of one length, and on packed ones."""

from __future__ import annotations

import math
from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import dispatch, operands
from nvdsl.kernels.flash import arguments, launches, tilings
from nvdsl.kernels.flash.arguments import Window

A = TypeVar("A", bound=nv.Array)


def attention(
    q: A,
    k: nv.Array,
    v: nv.Array,
    causal: bool = False,
    scale: float | None = None,
    out: A | None = None,
    *,
    window: Window | None = None,
    softcap: float | None = None,
    mask: nv.Array | None = None,
    lse: nv.Array | None = None,
) -> A:
    """`softmax(scale * q @ k.T) @ v` for each head of [batch, heads, length, d], in f16 or bf16.

    d is a multiple of 8 up to 256, and `scale` defaults to `1 / sqrt(d)`. `k` and `v` may have
    fewer heads than `q`: each then serves a run of adjacent ones.

    With `causal`, query i sees keys 0 to i, and with `window=(left, right)` keys `i - left` to
    `i + right`. `softcap=c` makes each logit `c * tanh(logit / c)`. `mask` broadcasts to [batch,
    heads, queries, keys]: a boolean one keeps where it is true, and a float one is added last.
    A row that sees no key is zero. `lse`, f32 [batch, heads, queries], receives each log-sum-exp.

    With torch's tensors it is differentiable, follows autocast, and can be compiled.
    """
    if dispatch.needs_operator(q, k, v, mask):
        from nvdsl.kernels.flash import operators

        options = causal, scale, window, softcap
        return operators.call(operators.attention, (q, k, v), (mask,), options, out, lse)
    if out is None:
        out = arrays.empty_like(q, arguments.dense_shape(q, k, v))
    return plain_attention(q, k, v, causal, scale, out, window, softcap, mask, lse)


@nv.replay
def plain_attention(
    q: A,
    k: nv.Array,
    v: nv.Array,
    causal: bool,
    scale: float | None,
    out: A,
    window: Window | None,
    softcap: float | None,
    mask: nv.Array | None,
    lse: nv.Array | None,
) -> A:
    inputs, shape = arguments.checked_dense(q, k, v)
    (batches, heads, count, dv), (queries, keys, values) = shape, inputs
    _, key_heads, length, d = keys.shape
    rule, sign = arguments.checked_rule(d, causal, scale, window, softcap)
    result = operands.checked_output(out, queries.dtype, shape)
    given = None if mask is None else arguments.checked_mask(mask, (*shape[:3], length))
    logs = None if lse is None else arguments.checked_lse(lse, shape[:3], *inputs, result, given)
    operands.on_one_device(q=queries, k=keys, v=values, out=result, mask=given, lse=logs)
    if 0 in shape:
        return out
    if length == 0:
        launches.without_keys(out, lse)
        return out

    group = math.gcd(heads // key_heads, heads // values.shape[1])
    extents = tilings.Extents(batches, heads, group, count, max(d, dv))
    sms = nv.multiprocessors(result)
    tiling: tilings.Tiling
    if tilings.is_decoding(extents, sms):
        tiling, mask_has_keys = tilings.for_decoding(extents, sms), True
    else:
        kind = None if given is None else given.dtype
        tiling = tilings.for_dense(extents, length, (rule.left, rule.right), kind)
        mask_has_keys = given is None or kind is nv.bool_ or given.shape[-1:] == (length,)
    launches.dense(
        *(q, k, v, out, lse, mask, rule, group),
        sign=sign,
        tiling=tiling,
        multiprocessors=sms,
        repack=arguments.repacking(inputs, result, given),
        mask_has_keys=mask_has_keys,
    )
    return out


def varlen_attention(
    q: A,
    k: nv.Array,
    v: nv.Array,
    cu_seqlens_q: nv.Array,
    cu_seqlens_k: nv.Array,
    causal: bool = False,
    scale: float | None = None,
    out: A | None = None,
    *,
    window: Window | None = None,
    softcap: float | None = None,
    lse: nv.Array | None = None,
) -> A:
    """`attention` on sequences packed as [total, heads, d], whose starts are [batch + 1].

    The starts are int32 or int64, and are read on the device. The queries are each sequence's last
    tokens: for `causal` and `window`, its last query lines up with its last key. Rows outside every
    sequence are zero. `lse` is f32 [heads, total].

    With torch's tensors it is differentiable, follows autocast, and can be compiled.
    """
    starts = cu_seqlens_q, cu_seqlens_k
    if dispatch.needs_operator(q, k, v, *starts):
        from nvdsl.kernels.flash import operators

        options = causal, scale, window, softcap
        return operators.call(operators.varlen_attention, (q, k, v), starts, options, out, lse)
    if out is None:
        out = arrays.empty_like(q, arguments.packed_shape(q, k, v))
    return plain_varlen_attention(q, k, v, *starts, causal, scale, out, window, softcap, lse)


@nv.replay
def plain_varlen_attention(
    q: A,
    k: nv.Array,
    v: nv.Array,
    cu_seqlens_q: nv.Array,
    cu_seqlens_k: nv.Array,
    causal: bool,
    scale: float | None,
    out: A,
    window: Window | None,
    softcap: float | None,
    lse: nv.Array | None,
) -> A:
    inputs, shape = arguments.checked_packed(q, k, v)
    (queries, keys, values), starts = inputs, arguments.checked_starts(cu_seqlens_q, cu_seqlens_k)
    rule, sign = arguments.checked_rule(keys.shape[2], causal, scale, window, softcap)
    result = operands.checked_output(out, queries.dtype, shape)
    logs = None
    if lse is not None:
        logs = arguments.checked_lse(lse, (shape[1], shape[0]), *inputs, *starts, result)
    operands.on_one_device(
        q=queries,
        k=keys,
        v=values,
        cu_seqlens_q=starts[0],
        cu_seqlens_k=starts[1],
        out=result,
        lse=logs,
    )
    if 0 in shape:
        return out
    if keys.shape[0] == 0 or starts[0].shape == (1,):
        launches.without_keys(out, lse)
        return out
    typical = shape[0] // (starts[0].shape[0] - 1)
    group = math.gcd(shape[1] // keys.shape[1], shape[1] // values.shape[1])
    launches.packed(
        *(q, k, v, out, lse, (cu_seqlens_q, cu_seqlens_k), rule),
        sign=sign,
        tiling=tilings.for_ragged(max(keys.shape[2], shape[2]), group, typical),
        multiprocessors=nv.multiprocessors(result),
        repack=arguments.repacking(inputs, result, *starts),
    )
    return out
