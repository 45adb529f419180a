"""`grouped_gemm` in bf16 as a torch operator, with gradients.

Only a call with torch's tensors imports this.
"""

from __future__ import annotations

import torch
from torch import Tensor

import nvdsl as nv
from nvdsl.kernels.fp8.api import plain_grouped_gemm
from nvdsl.kernels.fp8.weight_gradient import grouped_gemm_weight_gradient


def autocast(x: Tensor) -> Tensor:
    """To bf16 whichever dtype autocast has, since the kernel has no other."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype in (torch.float32, torch.float16):
        return x.bfloat16()
    return x


def _backward(
    grad_out: Tensor,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    grad_a: Tensor | None,
    grad_b: Tensor | None,
) -> None:
    if grad_a is not None:
        plain_grouped_gemm(grad_out, b.mT, offsets, None, None, False, grad_a)
    if grad_b is not None:
        grouped_gemm_weight_gradient(a, grad_out, offsets, grad_b)


@nv.torch_op(
    returns={"out": lambda a, b: a.new_empty(a.shape[:1] + b.shape[-1:])},
    backward=_backward,
    name="nvdsl::grouped_gemm",
)
def grouped_gemm(a: Tensor, b: Tensor, offsets: Tensor, out: Tensor) -> None:
    plain_grouped_gemm(a, b, offsets, None, None, False, out)
