"""Attention under torch's autograd, autocast and compiler."""

import pytest

import nvdsl as nv
from nvdsl import kernels

torch = pytest.importorskip("torch")


@pytest.fixture
def tensors(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    torch.manual_seed(0)
    options = {"device": "cpu" if device == "sim" else "cuda", "requires_grad": True}
    return [torch.randn(1, 40, heads, 16, **options) for heads in (2, 1, 1)]


def plain(q, k, v):
    """Of [1, length, heads, d], causal: the result and the log-sum-exp."""
    q, k, v = (x.bfloat16().double().transpose(1, 2) for x in (q, k, v))
    logits = 3 * torch.tanh(q @ k.mT / 4 / 3)
    logits = logits + torch.full_like(logits, -torch.inf).triu(1)
    return (logits.softmax(-1) @ v).transpose(1, 2), logits.logsumexp(-1)


def dense(q, k, v):
    lse = q.new_empty(1, 2, q.shape[1], dtype=torch.float32)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return kernels.attention(q, k, v, True, softcap=3.0, lse=lse).transpose(1, 2), lse


def packed(q, k, v):
    lse = q.new_empty(2, q.shape[1], dtype=torch.float32)
    starts = torch.arange(2, device=q.device) * q.shape[1]
    out = kernels.varlen_attention(q[0], k[0], v[0], starts, starts, True, softcap=3.0, lse=lse)
    return out[None], lse[None]


@pytest.mark.parametrize("function", [dense, pytest.param(packed, marks=pytest.mark.slow)])
def test_gradients_under_autocast_eager_and_compiled(tensors, function):
    grad = torch.randn_like(tensors[0]).bfloat16()

    def run(attend):
        with torch.autocast(grad.device.type, torch.bfloat16):
            out, lse = attend(*tensors)
        return out, *torch.autograd.grad(
            (out * grad).sum() + (lse * grad[0, :, 0, 0]).sum(), tensors
        )

    eager = run(function)
    assert eager[0].dtype == torch.bfloat16
    for found, exact in zip(eager, run(plain), strict=True):
        assert (found - exact).norm() < 6e-3 * exact.norm()
    compiled = run(torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True))
    assert all(map(torch.equal, eager, compiled))


@pytest.mark.slow
def test_opcheck(tensors):
    from nvdsl.kernels.flash import operators

    q, k, v = (x.detach().bfloat16().requires_grad_() for x in tensors)
    starts, options = torch.tensor([0, 9, 40], device=q.device), (True, None, 7, None, None)
    heads_first = [x.detach().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    torch.library.opcheck(operators.attention, (*heads_first, None, *options))
    rows = [x[0].detach().requires_grad_() for x in (q, k, v)]
    torch.library.opcheck(operators.varlen_attention, (*rows, starts, starts, *options))


@pytest.mark.slow
def test_a_mask_has_no_gradient_and_out_takes_the_history(tensors):
    q, k, v = (x.bfloat16().transpose(1, 2) for x in tensors)
    mask, out = torch.zeros(40, 40, device=q.device, requires_grad=True), torch.empty_like(q)
    assert kernels.attention(q, k, v, out=out, mask=mask) is out
    with pytest.raises(RuntimeError, match="the mask of attention, which has no gradient"):
        out.sum().backward()


def test_bad_arguments_are_refused_as_without_gradients(tensors):
    q, k, v = (x.bfloat16().transpose(1, 2) for x in tensors)
    with pytest.raises(nv.ArgumentError, match="window is 3"):
        kernels.attention(q, k, v, window=3)
    with pytest.raises(nv.ArgumentError, match="k has the shape"):
        kernels.attention(q, k[0], v)
    with pytest.raises(nv.ArgumentError, match="q has the dtype"):
        kernels.attention(q.float(), k, v)
