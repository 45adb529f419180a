"""`gemm` as a torch operator, with gradients. Only a call with torch's tensors imports this."""

from __future__ import annotations

from itertools import zip_longest

import torch
from torch import Tensor

import nvdsl as nv
from nvdsl.kernels import dispatch
from nvdsl.kernels.matmul.api import plain_gemm


def new_result(a: Tensor, b: Tensor, in_f32: bool) -> Tensor:
    """Shapes that do not match give some result, since the call refuses them by name."""
    pairs = zip_longest(a.shape[:-2][::-1], b.shape[:-2][::-1], fillvalue=1)
    batch = [second if first == 1 else first for first, second in pairs][::-1]
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    return a.new_empty(shape, dtype=torch.float32 if in_f32 else a.dtype)


def _summed_product(left: Tensor, right: Tensor, out: Tensor) -> None:
    """`left @ right`, summed over the batch axes along which `out` was broadcast.

    Those axes join K, so the sum stays in f32 and no batch of products is stored.
    """
    rank = max(left.ndim, right.ndim)
    if rank > 2:
        left, right, out = (x[(None,) * (rank - x.ndim)] for x in (left, right, out))
        summed = [axis for axis in range(rank - 2) if out.shape[axis] == 1]
        kept = rank - 2 - len(summed)
        left = left.movedim(summed, list(range(kept + 1, rank - 1))).flatten(kept + 1)
        right = right.movedim(summed, list(range(kept, rank - 2))).flatten(kept, -2)
        out = out.squeeze(summed)
    plain_gemm(left, right, out)


def gemm_backward(
    grad_out: Tensor, a: Tensor, b: Tensor, grad_a: Tensor | None, grad_b: Tensor | None
) -> None:
    grad = grad_out.to(a.dtype)
    if b.ndim == 1:
        b, grad = b[:, None], grad[..., None]
        grad_b = None if grad_b is None else grad_b[:, None]
    if a.ndim == 1:
        a, grad = a[None], grad[..., None, :]
        grad_a = None if grad_a is None else grad_a[None]
    if grad_a is not None:
        _summed_product(grad, b.mT, grad_a)
    if grad_b is not None:
        _summed_product(a.mT, grad, grad_b)


@nv.torch_op(returns={"out": new_result}, backward=gemm_backward, name="nvdsl::gemm")
def gemm(a: Tensor, b: Tensor, in_f32: bool, out: Tensor) -> None:
    plain_gemm(a, b, out)


def call(a: Tensor, b: Tensor, out: Tensor | None) -> Tensor:
    in_f32 = out is not None and out.dtype == torch.float32
    return dispatch.deliver(gemm(a, b, in_f32), out)
