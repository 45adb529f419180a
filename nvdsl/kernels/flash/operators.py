"""Attention as torch operators, with gradients. Only a call with torch's tensors imports this."""

from __future__ import annotations

import torch
from torch import Tensor

import nvdsl as nv
from nvdsl.kernels import dispatch
from nvdsl.kernels.flash import api, arguments
from nvdsl.kernels.flash.arguments import Window
from nvdsl.kernels.flash.backward.api import attention_backward, varlen_attention_backward


def _backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> None:
    attention_backward(
        *(grad_out, q, k, v, out, lse, causal, scale),
        window=(left, right),
        softcap=softcap,
        mask=mask,
        grad_lse=grad_lse,
        grads=(grad_q, grad_k, grad_v),
    )


@nv.torch_op(
    returns={
        "out": lambda q, k, v: q.new_empty(arguments.dense_shape(q, k, v)),
        "lse": lambda q, k, v: q.new_empty(arguments.dense_shape(q, k, v)[:3], dtype=torch.float32),
    },
    backward=_backward,
    name="nvdsl::attention",
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    api.plain_attention(q, k, v, causal, scale, out, (left, right), softcap, mask, lse)


def _varlen_backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> None:
    varlen_attention_backward(
        *(grad_out, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, causal, scale),
        window=(left, right),
        softcap=softcap,
        grad_lse=grad_lse,
        grads=(grad_q, grad_k, grad_v),
    )


@nv.torch_op(
    returns={
        "out": lambda q, k, v: q.new_empty(arguments.packed_shape(q, k, v)),
        "lse": lambda q: q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32),
    },
    backward=_varlen_backward,
    name="nvdsl::varlen_attention",
)
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    softcap: float | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    starts = cu_seqlens_q, cu_seqlens_k
    api.plain_varlen_attention(q, k, v, *starts, causal, scale, out, (left, right), softcap, lse)


def call(
    operator: torch.library.CustomOpDef,
    inputs: tuple[Tensor, Tensor, Tensor],
    others: tuple[Tensor | None, ...],
    options: tuple[bool, float | None, Window | None, float | None],
    out: Tensor | None,
    lse: Tensor | None,
) -> Tensor:
    """Call an operator as its function was called. As in torch, `out` turns autocast off."""
    causal, scale, window, softcap = options
    if not torch.compiler.is_compiling():  # before the dispatcher converts or refuses them
        arguments.checked_rule(1, causal, scale, window, softcap)
    if out is None:
        inputs = tuple(dispatch.autocast(x) for x in inputs)
    left, right = (None, None) if window is None else window
    result, logs = operator(*inputs, *others, causal, scale, left, right, softcap)
    dispatch.deliver(logs, lse, "lse")
    return dispatch.deliver(result, out)
