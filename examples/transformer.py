"""A small transformer's forward pass on nvdsl's kernels, compared with torch's own.

Every matrix product, the attention and the norms are nvdsl's. The gate and the residual sums are
epilogues of the products. Pass `--compile BACKEND` to run it under `torch.compile`.
"""

import argparse

import torch
import torch.nn.functional as F

import nvdsl as nv
from nvdsl import kernels

HEAD = 64
EPS = 1e-6


def projected(x, w):
    return x.new_empty(x.shape[0], w.shape[0])


@nv.torch_op(returns={"out": projected})
def linear(x, w, out):
    kernels.gemm(x, w.T, out)


@nv.torch_op(returns={"out": projected})
def linear_plus(x, w, residual, out):
    kernels.gemm(x, w.T, out, epilogue=lambda tile, residual: tile + residual, extras=[residual])


@nv.torch_op(returns={"out": projected})
def silu_linear_times(x, w, up, out):
    kernels.gemm(x, w.T, out, epilogue=lambda z, up: z / (1 + nv.exp(-z)) * up, extras=[up])


@nv.torch_op(returns={"out": "x"})
def rms_norm(x, weight, out):
    kernels.rms_norm(x, weight, EPS, out)


@nv.torch_op(returns={"out": "q"})
def attention(q, k, v, out):
    """Over [batch, length, heads, d]. The kernel reads and writes these views in place."""
    q, k, v, out = (each.transpose(1, 2) for each in (q, k, v, out))
    kernels.attention(q, k, v, causal=True, out=out)


def forward(tokens, embedding, layers, last_norm):
    x = embedding[tokens.flatten()]
    for first_norm, w_qkv, w_out, second_norm, w_gate, w_up, w_down in layers:
        q, k, v = linear(rms_norm(x, first_norm), w_qkv).view(*tokens.shape, 3, -1, HEAD).unbind(2)
        x = linear_plus(attention(q, k, v).view(x.shape), w_out, x)
        h = rms_norm(x, second_norm)
        x = linear_plus(silu_linear_times(h, w_gate, linear(h, w_up)), w_down, x)
    return linear(rms_norm(x, last_norm), embedding).view(*tokens.shape, -1)


def torch_forward(tokens, embedding, layers, last_norm, dtype):
    def norm(x, weight):
        return F.rms_norm(x, weight.shape, weight.to(dtype), EPS)

    def project(x, w):
        return F.linear(x, w.to(dtype))

    x = embedding[tokens].to(dtype)
    for first_norm, w_qkv, w_out, second_norm, w_gate, w_up, w_down in layers:
        qkv = project(norm(x, first_norm), w_qkv).view(*tokens.shape, 3, -1, HEAD)
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + project(mixed.transpose(1, 2).flatten(2), w_out)
        h = norm(x, second_norm)
        x = x + project(F.silu(project(h, w_gate)) * project(h, w_up), w_down)
    return project(norm(x, last_norm), embedding)


def random_inputs(batch, length, width, depth, vocabulary, device):
    def matrix(rows, columns):
        return (torch.randn(rows, columns) / columns**0.5).to(device, torch.bfloat16)

    def gain():
        return (1 + torch.randn(width) / 8).to(device, torch.bfloat16)

    torch.manual_seed(0)
    hidden = 3 * width
    layers = [
        (gain(), matrix(3 * width, width), matrix(width, width))
        + (gain(), matrix(hidden, width), matrix(hidden, width), matrix(width, hidden))
        for _ in range(depth)
    ]
    tokens = torch.randint(vocabulary, (batch, length)).to(device)
    return tokens, matrix(vocabulary, width), layers, gain()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", metavar="BACKEND", help="such as inductor or aot_eager")
    backend = parser.parse_args(argv).compile
    if torch.cuda.is_available():
        inputs = random_inputs(4, 500, 512, 4, 1000, "cuda")
    else:  # small enough for the simulator
        inputs = random_inputs(2, 20, 128, 1, 72, "cpu")

    model = torch.compile(forward, fullgraph=True, backend=backend) if backend else forward
    exact = torch_forward(*inputs, torch.float64)
    ours, theirs = (
        float((logits - exact).norm() / exact.norm())
        for logits in (model(*inputs), torch_forward(*inputs, torch.bfloat16))
    )
    print(f"relative error of the logits against f64: nvdsl {ours:.2e}, torch {theirs:.2e}")
    assert ours <= 1.5 * theirs
    print("PASS")


if __name__ == "__main__":
    main()
