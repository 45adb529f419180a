"""`nv.torch_op(backward=...)`: a backward kernel, connected by its parameters' names."""

import pytest

import nvdsl as nv

torch = pytest.importorskip("torch")


@nv.jit(dynamic=True)
def product(x, y, shift, alpha: float, out, twice):
    @nv.kernel(grid=x.shape[0], block=1)
    def kernel():
        i = nv.block_id.x
        out[i] = alpha * x[i] * y[i] + shift[i]
        twice[i] = 2 * x[i]

    kernel()


@nv.jit(dynamic=True)
def product_backward(grad_out, x, y, alpha, grad_x, grad_y=None):
    @nv.kernel(grid=x.shape[0], block=1)
    def kernel():
        i = nv.block_id.x
        grad_x[i] = alpha * y[i] * grad_out[i]
        if grad_y is not None:
            grad_y[i] = alpha * x[i] * grad_out[i]

    kernel()


RETURNS = {"out": "x", "twice": "x"}
operator = nv.torch_op(returns=RETURNS, backward=product_backward)(product)


def inputs(device, *needs):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    place = "cpu" if device == "sim" else "cuda"
    return [torch.randn(3, device=place, requires_grad=bool(need)) for need in needs]


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_gradients_are_right_or_raise(device, wrap):
    loss = wrap(lambda x, y, shift, which: operator(x, y, shift, 3.0)[which].sum())
    for needs in [(1, 1, 0), (1, 0, 0), (0, 1, 0)]:
        x, y, shift = inputs(device, *needs)
        loss(x, y, shift, 0).backward()
        for own, other in ((x, y), (y, x)):
            assert torch.equal(own.grad, 3 * other) if own.requires_grad else own.grad is None
    for needs, which, name in [((1, 0, 1), 0, "shift"), ((1, 0, 0), 1, "twice")]:
        result = loss(*inputs(device, *needs), which)
        with pytest.raises(RuntimeError, match=f"the {name} of product, which has no gradient"):
            result.backward()


def test_a_second_derivative_raises(device):
    x, y, shift = inputs(device, 1, 1, 0)
    (first,) = torch.autograd.grad(operator(x, y, shift, 3.0)[0].sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="has no gradient"):
        (first.sum() + y.sum()).backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"returns": RETURNS, "backward": lambda dout, grad_x: None}, "takes 'dout'"),
        ({"returns": RETURNS, "backward": lambda grad_out, x: None}, "one to fill"),
        ({"writes": "out", "backward": product_backward}, "writes to its arguments"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(nv.ArgumentError, match=message):
        nv.torch_op(**options)(product)
