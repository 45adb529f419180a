"""The functions over rows as torch operators, with gradients.

Only a call with torch's tensors imports this.
"""

from __future__ import annotations

import torch
from torch import Tensor

import nvdsl as nv
from nvdsl.kernels.matmul.api import plain_gemm
from nvdsl.kernels.matmul.operators import gemm_backward
from nvdsl.kernels.rowwise import api, losses
from nvdsl.kernels.rowwise.backward import fill_gradients

# Which of torch's own functions autocast runs in f32 depends on the device and on the release.
_AUTOCAST_TO_F32 = {
    (name, device)
    for name, operator in (("softmax", "aten::softmax.int"), ("rms_norm", "aten::rms_norm"))
    for device in ("cpu", "cuda")
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator, f"Autocast{device.upper()}")
}


def autocast_rows(name: str, x: Tensor) -> Tensor:
    """As autocast treats the input of torch's function of that name."""
    device = x.device.type
    if torch.is_autocast_enabled(device) and (name, device) in _AUTOCAST_TO_F32:
        return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x
    return x


def autocast_weight(weight: Tensor, x: Tensor) -> Tensor:
    """A norm takes weights of its input's dtype or f32, and autocast may have changed the first."""
    if weight.dtype == x.dtype or not torch.is_autocast_enabled(x.device.type):
        return weight
    return weight.float() if weight.dtype in (torch.float16, torch.bfloat16) else weight


def _with_dense_rows(grad: Tensor) -> Tensor:
    """The gradient of a sum has strides of 0, which would be read element by element."""
    return grad if grad.stride(-1) == 1 else grad.contiguous()


def _softmax_backward(grad_out: Tensor, out: Tensor, grad_x: Tensor) -> None:
    fill_gradients("softmax", _with_dense_rows(grad_out), out, None, 0.0, grad_x, None, None)


@nv.torch_op(returns={"out": "x"}, backward=_softmax_backward, name="nvdsl::softmax")
def softmax(x: Tensor, out: Tensor) -> None:
    api.plain_softmax(x, out)


def _rms_norm_backward(
    grad_out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    grad_x: Tensor,
    grad_weight: Tensor | None,
) -> None:
    grad = _with_dense_rows(grad_out)
    fill_gradients("rms_norm", grad, x, weight, eps, grad_x, grad_weight, None)


@nv.torch_op(returns={"out": "x"}, backward=_rms_norm_backward, name="nvdsl::rms_norm")
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, out: Tensor) -> None:
    api.plain_rms_norm(x, weight, eps, out)


def _gemm_layernorm_backward(
    grad_out: Tensor,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    eps: float,
    grad_a: Tensor | None,
    grad_b: Tensor | None,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> None:
    """The forward pass never stored the product, so this computes it again."""
    product = plain_gemm(a, b, a.new_empty(grad_out.shape, dtype=torch.float32))
    grad, grad_product = _with_dense_rows(grad_out), a.new_empty(grad_out.shape)
    fill_gradients("layer_norm", grad, product, weight, eps, grad_product, grad_weight, grad_bias)
    gemm_backward(grad_product, a, b, grad_a, grad_b)


@nv.torch_op(
    returns={"out": lambda a, b: a.new_empty(a.shape[:1] + b.shape[1:2])},
    backward=_gemm_layernorm_backward,
    name="nvdsl::gemm_layernorm",
)
def gemm_layernorm(
    a: Tensor, b: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor
) -> None:
    api.plain_gemm_layernorm(a, b, weight, bias, eps, out)


def _cross_entropy_backward(
    grad_loss: Tensor,
    grad_stats: Tensor | None,
    logits: Tensor,
    targets: Tensor,
    stats: Tensor,
    ignore_index: int,
    grad_logits: Tensor,
) -> None:
    losses.cross_entropy_backward(grad_loss, logits, targets, stats, ignore_index, grad_logits)
    if grad_stats is not None:  # seldom, so torch's own operators serve
        of_max, of_log_sum = grad_stats.split(1, -1)
        more = logits.softmax(-1, dtype=torch.float32) * of_log_sum
        grad_logits += more.scatter_add_(-1, logits.argmax(-1, keepdim=True), of_max - of_log_sum)


@nv.torch_op(
    returns={
        "loss": lambda logits: logits.new_empty(logits.shape[:-1], dtype=torch.float32),
        "stats": lambda logits: logits.new_empty((*logits.shape[:-1], 2), dtype=torch.float32),
    },
    backward=_cross_entropy_backward,
    name="nvdsl::cross_entropy",
)
def cross_entropy(
    logits: Tensor, targets: Tensor, ignore_index: int, loss: Tensor, stats: Tensor
) -> None:
    losses.plain_cross_entropy(logits, targets, ignore_index, loss, stats)
