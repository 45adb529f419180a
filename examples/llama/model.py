"""A Llama-family model on packed tokens. The same code serves and trains."""

import functools
import math
import operator
from dataclasses import dataclass

import fused
import torch
from torch import nn

import nvdsl as nv
from nvdsl import kernels

MANY_TOKENS = 2048  # fewer do not fill the card with the large tiles of `gated_product`


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    longest: int  # positions that it was trained for
    eps: float = 1e-5
    rope_theta: float = 500_000.0
    rope_scaling: dict | None = None
    tied: bool = False  # the output's weights are the embedding's
    window: tuple[int, int] | None = None

    @property
    def qkv_heads(self):
        return self.heads, self.kv_heads, self.kv_heads


def rope_table(config, length, device):
    """The cosines and sines of each position: f32 [length, 2, head_dim / 2]."""
    frequencies = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    if scaling := config.rope_scaling:
        kept = 0  # the share of each frequency that is not scaled
        if scaling["rope_type"] == "llama3":
            turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling["factor"])
    angles = torch.arange(length)[:, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1).to(device)


def _rope_backward(grad_q_out, grad_k_out, grad_v_out, angles, kv_heads, grad_qkv):
    gradients = grad_q_out, grad_k_out, grad_v_out
    fused.rope(gradients, angles, _split_heads(grad_qkv, kv_heads), sign=-1)


def _split_heads(qkv, kv_heads):
    return qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads : -kv_heads], qkv[:, -kv_heads:]


def _like_part(i):
    return lambda qkv, kv_heads: qkv.new_empty(_split_heads(qkv, kv_heads)[i].shape)


@nv.torch_op(
    returns={"q_out": _like_part(0), "k_out": _like_part(1), "v_out": _like_part(2)},
    backward=_rope_backward,
)
def rope(qkv, angles, kv_heads: int, q_out, k_out, v_out):
    fused.rope(_split_heads(qkv, kv_heads), angles, (q_out, k_out, v_out))


class ForkNorm(torch.autograd.Function):
    """`x` for the residual connection, and its norm. One kernel then sums both gradients."""

    @staticmethod
    def forward(context, x, gain, eps):
        context.save_for_backward(x, gain)
        context.eps = eps
        return x, kernels.rms_norm(x, gain, eps)

    @staticmethod
    def backward(context, of_residual, grad):
        x, gain = context.saved_tensors
        return *kernels.rms_norm_backward(grad, x, gain, context.eps, add=of_residual), None


class AddLinear(torch.autograd.Function):
    """`residual + x @ weight.T`, with the sum in the product's epilogue."""

    @staticmethod
    def forward(context, residual, x, weight):
        context.save_for_backward(x, weight)
        return kernels.gemm(x, weight.T, epilogue=operator.add, extras=[residual])

    @staticmethod
    def backward(context, grad):
        x, weight = context.saved_tensors
        return grad, kernels.gemm(grad, weight), kernels.gemm(grad.T, x)


class AddMlp(torch.autograd.Function):
    """`residual + mlp(x)`, with SwiGLU and its gradient in the epilogues of the products."""

    @staticmethod
    def forward(context, residual, x, gate_up, down, is_training):
        gated = x.new_empty(len(x), down.shape[1])
        gates = torch.empty_like(gated) if is_training else None
        fused.gated_product(x, gate_up.unflatten(0, (2, -1)), gates, gated)
        context.save_for_backward(x, gate_up, down, gates, gated)
        return kernels.gemm(gated, down.T, epilogue=operator.add, extras=[residual])

    @staticmethod
    def backward(context, grad):
        x, gate_up, down, gates, gated = context.saved_tensors
        of_down, inner = kernels.gemm(grad.T, gated), x.new_empty(len(x), len(gate_up))
        fused.gate_gradients(grad, down, gates, gated, inner.unflatten(1, (2, -1)))
        return grad, kernels.gemm(inner, gate_up), kernels.gemm(inner.T, x), of_down, None


def is_packed(weight):
    return isinstance(weight, kernels.PackedInt4)


def is_one_token(x, weight, parts=1):
    """Whether one kernel can do the norm, the product and what follows it."""
    is_plain = not (is_packed(weight) or torch.is_grad_enabled())
    return len(x) == 1 and is_plain and fused.suits_token_product(x.shape[1], parts)


def token_product(x, weight, finish, norm=(None, None), extra=None, results=1):
    out = x.new_empty(len(weight), results, weight.shape[2])
    fused.token_product(x, *norm, weight, extra, out, finish=finish)
    return out.view(1, -1)


def _finish_sum(_, sums, residuals):
    return [sum(sums + residuals)]


def _finish_swiglu(_, sums, __):
    return [fused.swiglu(*sums)]


@functools.cache
def _finish_rope(rotated_heads):
    def finish(head, sums, angles):
        return fused.rotated(*sums, *angles) if head < rotated_heads else tuple(sums)

    return finish


def norm_linear(x, norm, weight):
    """`norm` is the gain and the epsilon."""
    if is_one_token(x, weight):
        return token_product(x, weight[None, None], _finish_sum, norm)
    return linear(kernels.rms_norm(x, *norm), weight)


def linear(x, weight):
    return kernels.int4_gemm(x, weight) if is_packed(weight) else kernels.gemm(x, weight.T)


def add_linear(residual, x, weight):
    if is_one_token(x, weight):
        return token_product(x, weight[None, None], _finish_sum, extra=residual[None])
    if is_packed(weight):
        return residual + kernels.int4_gemm(x, weight)
    return AddLinear.apply(residual, x, weight)


def _parameter(*shape):
    return nn.Parameter(torch.empty(shape, dtype=torch.bfloat16))


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.width
        self.attention_norm, self.mlp_norm = _parameter(width), _parameter(width)
        self.qkv = _parameter(sum(config.qkv_heads) * config.head_dim, width)
        self.out = _parameter(width, config.heads * config.head_dim)
        self.gate_up = _parameter(2 * config.mlp_width, width)
        self.down = _parameter(width, config.mlp_width)

    def forward(self, x, angles, attend):
        x, qkv = self.attention_inputs(x, angles)
        return self.add_mlp(add_linear(x, attend(*qkv).flatten(1), self.out))

    def attention_inputs(self, x, angles):
        """The residual, and q, k and v."""
        config, norm = self.config, (self.attention_norm, self.config.eps)
        heads = sum(config.qkv_heads)
        if is_one_token(x, self.qkv, parts=2):
            halves = self.qkv.view(heads, 2, -1, config.width)
            finish, extra = _finish_rope(heads - config.kv_heads), angles.expand(heads, -1, -1)
            qkv = token_product(x, halves, finish, norm, extra, results=2)
            return x, _split_heads(qkv.view(1, heads, -1), config.kv_heads)
        x, normal = ForkNorm.apply(x, *norm)
        qkv = linear(normal, self.qkv).view(len(x), heads, -1)
        if torch.is_grad_enabled():
            return x, rope(qkv, angles, config.kv_heads)
        q_and_k = (qkv[:, : -config.kv_heads],)
        fused.rope(q_and_k, angles, q_and_k)
        return x, _split_heads(qkv, config.kv_heads)

    def add_mlp(self, x):
        norm, is_training = (self.mlp_norm, self.config.eps), torch.is_grad_enabled()
        if is_one_token(x, self.gate_up, parts=2):
            halves = self.gate_up.view(1, 2, -1, x.shape[1])
            return add_linear(x, token_product(x, halves, _finish_swiglu, norm), self.down)
        x, normal = ForkNorm.apply(x, *norm)
        if (is_training or len(x) >= MANY_TOKENS) and not is_packed(self.gate_up):
            return AddMlp.apply(x, normal, self.gate_up, self.down, is_training)
        gated = x.new_empty(len(x), self.config.mlp_width)
        fused.gate(linear(normal, self.gate_up).view(len(x), 2, -1), gated)
        return add_linear(x, gated, self.down)


class Llama(nn.Module):
    """Its weights are uninitialised: see `checkpoint.load`."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embedding = _parameter(config.vocabulary, config.width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.layers))
        self.norm = _parameter(config.width)
        self.head = self.embedding if config.tied else _parameter(config.vocabulary, config.width)

    def forward(self, tokens, angles, attend, wanted=None):
        """The logits of `tokens`, or of the `wanted` among them.

        `angles` has each token's row of `rope_table`. `attend(layer, q, k, v)` is the attention,
        on [tokens, heads, d], and so decides which tokens belong together.
        """
        x = nn.functional.embedding(tokens, self.embedding)
        for i, layer in enumerate(self.layers):
            x = layer(x, angles, lambda q, k, v: attend(i, q, k, v))
        x = x if wanted is None else x[wanted]
        return norm_linear(x, (self.norm, self.config.eps), self.head)
