"""What torch learns of a call: versions, histories, and tracers that would miss it."""

import pytest

import nvdsl as nv
from nvdsl import kernels

from .kernels import axpy

torch = pytest.importorskip("torch")
add = nv.jit(axpy)


@nv.replay
def add_halves(x, *, into):
    add(x[:2], into[0][:2], 1.0)
    add(x[2:], into[0][2:], 1.0)


@nv.jit
def add_nested(nothing, pair):
    axpy(*pair, 1.0)


def within(tool):
    def call(x, y):
        with tool():
            add(x, y, 1.0)

    return call


def library_call(x, y):
    """One that is no operator."""
    kernels.cross_entropy_backward(x[0], x, x.new_zeros((), dtype=torch.int64), x[:2], out=y)


tuned = nv.autotune([{"alpha": 1.0}])(nv.jit(lambda x, y, *, alpha: axpy(x, y, alpha)))
CALLS = {
    "axpy": lambda x, y: add(x, y, 1.0),
    "axpy, replayed": lambda x, y: add_halves(x, into=[y]),
    "add_nested": lambda x, y: add_nested((), (x, y)),
    "lambda, tuned": tuned,
    "axpy, counted": within(nv.count_bank_conflicts),
    "axpy, timed": within(nv.timeline),
    "kernels.cross_entropy_backward": library_call,
}
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture
def ones(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    place = "cuda" if device == "cuda" else "cpu"
    return lambda *shape, grad=False: torch.ones(shape, device=place, requires_grad=grad)


@each_call
def test_every_write_bumps_the_version_and_no_read_does(ones, name):
    x, outputs = ones(4), [ones(4), ones(4)]
    for y in outputs * 4:
        before = y._version
        CALLS[name](x, y)
        assert y._version > before and x._version == 0 and not y.requires_grad


@each_call
def test_backward_names_the_kernel(ones, name):
    w, y = ones(4, grad=True), ones(4)
    with torch.no_grad():
        for _ in range(3):
            CALLS[name](w, y)
    assert not y.requires_grad
    CALLS[name](w, y)
    with pytest.raises(nv.Error, match=f"backward reached <?{name.split(',')[0]}"):
        torch.autograd.grad((y + w).sum(), w)


def test_a_saved_tensor_that_is_overwritten_is_noticed(ones):
    x = ones(4)
    loss = (ones(4, grad=True) * x).sum()
    add(ones(2), x.detach()[2:], 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("is_leaf", [False, True])
@pytest.mark.parametrize("view", [lambda y: y, lambda y: y[:2], lambda y: y.chunk(2)[0]])
def test_an_overwritten_history_is_not_used(ones, view, is_leaf):
    w = ones(4, grad=True)
    whole = w if is_leaf else w * 1
    part = view(whole)
    for _ in range(2):
        add(ones(len(part)), part, 1.0)
    assert (part + 1).tolist() == [4] * len(part)
    for result in (whole, part):
        with pytest.raises(RuntimeError, match="axpy"):
            result.sum().backward()


def test_rows_of_one_buffer_take_results_that_require_gradients(ones):
    w, (first, second) = ones(4, grad=True), ones(2, 4)
    add(w, first, 1.0)
    add(second, first, 1.0)
    add(first, second, 1.0)
    assert (first + second).tolist() == [7] * 4


def test_a_loop_over_one_buffer_does_not_grow_the_graph(ones):
    w, y = ones(4, grad=True), ones(4)
    add(w, y, 1.0)
    node = y.grad_fn
    add(w, y, 1.0)
    assert y.grad_fn is node
    add(other := ones(4, grad=True), y, 1.0)
    with pytest.raises(nv.Error, match="axpy"):
        torch.autograd.grad(y.sum(), other, allow_unused=True)


def test_training_with_a_function_and_an_update_of_ones_own(ones):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            add(x, y := torch.zeros_like(x), 3.0)
            return y

        @staticmethod
        def backward(context, gradient):
            return Triple.apply(gradient.contiguous())

    w = ones(4, grad=True)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(Triple.apply(w).sum(), w)
        with torch.no_grad():
            add(gradient, w, -1.0)
    assert w.tolist() == [-8] * 4 and w.is_leaf


def test_inference_mode(ones):
    w = ones(4, grad=True)
    with torch.inference_mode():
        y = ones(4)
        for _ in range(3):
            add(w, y, 1.0)
    with pytest.raises(nv.ArgumentError, match="axpy writes to an inference tensor"):
        add(w, y, 1.0)
    assert y.tolist() == [4] * 4


def test_a_tangent_is_not_dropped(ones):
    x, y, forward_ad = ones(4), ones(4), torch.autograd.forward_ad
    with forward_ad.dual_level():
        for _ in range(3):
            add(x, y, 1.0)
        with pytest.raises(nv.Error, match="axpy has no forward-mode"):
            add(forward_ad.make_dual(x, ones(4)), y, 1.0)


def make_fx(**options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return lambda f, x: make_fx(f, **options)(x)


TRACERS = {
    "make_fx": make_fx(),
    "fake": make_fx(tracing_mode="symbolic", _allow_non_fake_inputs=True),
    "pre_dispatch": make_fx(pre_dispatch=True),
    "jit.trace": lambda f, x: torch.jit.trace(f, x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "vmap": lambda f, x: torch.func.vmap(f)(x[None]),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["axpy", "kernels.cross_entropy_backward"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_that_would_miss_the_call_is_refused(ones, tracer, name):
    def function(x):
        CALLS[name](x, y)
        return y + x

    x, y = ones(4), ones(4)
    for _ in range(3):
        function(x)
    with pytest.raises(nv.ArgumentError, match="torch_op|no storage"):
        TRACERS[tracer](function, x)


@pytest.mark.parametrize("name", ["axpy", "axpy, replayed"])
def test_a_compiled_function_makes_a_plain_call_between_its_graphs(ones, name):
    def function(x):
        CALLS[name](x * 3, y := torch.zeros_like(x))
        return y + 1

    compiled = torch.compile(function, backend="eager")
    assert [compiled(ones(4) * n).tolist() for n in (1, 2)] == [[4] * 4, [7] * 4]
