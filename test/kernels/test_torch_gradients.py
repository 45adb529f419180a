"""Products and the functions over rows under torch's autograd, autocast and compiler."""

import operator
import sys
import threading
from importlib import import_module

import pytest

import nvdsl as nv
from nvdsl import kernels

torch = pytest.importorskip("torch")
functional = torch.nn.functional
slow = pytest.mark.slow


@pytest.fixture
def normal(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    torch.manual_seed(0)
    torch.compiler.reset()
    place = "cpu" if device == "sim" else "cuda"
    return lambda *shape, dtype=torch.bfloat16: (
        torch.randn(shape, device=place).to(dtype).requires_grad_()
    )


def with_gradients(function, *inputs):
    result = function(*inputs)
    weights = torch.arange(result.numel(), device=result.device).sin().bfloat16()
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    return result, *torch.autograd.grad(result, wanted, weights.view(result.shape).to(result.dtype))


def assert_close(ours, exact, *inputs, tolerance=6e-3):
    found = with_gradients(ours, *inputs)
    wide = [x.double() if x is not None and x.is_floating_point() else x for x in inputs]
    for each, expected in zip(found, with_gradients(exact, *wide), strict=True):
        assert each.shape == expected.shape
        assert (each - expected).norm() <= tolerance * expected.norm()
    return found


def grouped(a, b, offsets):
    group = torch.searchsorted(offsets, torch.arange(len(a), device=a.device), right=True)
    return (a[:, None] @ functional.pad(b, (0, 0, 0, 0, 0, 1))[group])[:, 0]


def rms_norm(x, weight):
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def gemm_layernorm(a, b, weight, bias):
    return functional.layer_norm(a @ b, weight.shape, weight, bias)


def cross_entropy(logits, targets):
    return functional.cross_entropy(logits, targets, reduction="none")


EXACT = {
    "gemm": torch.matmul,
    "grouped_gemm": grouped,
    "softmax": lambda x: x.softmax(-1),
    "rms_norm": rms_norm,
    "gemm_layernorm": gemm_layernorm,
    "cross_entropy": cross_entropy,
}
each_function = pytest.mark.parametrize("name", EXACT)


def arguments(name, normal, rows=8, **options):
    x, vector = normal(rows, 16, **options), normal(16, **options)
    weight = normal(16, 16, **options).detach().T.requires_grad_()
    return {
        "gemm": (x, weight),
        "grouped_gemm": (x, normal(3, 16, 16, **options), torch.tensor([3, 3, 7]).to(x.device)),
        "softmax": (x,),
        "rms_norm": (x, vector),
        "gemm_layernorm": (x, weight, vector, normal(16, **options)),
        "cross_entropy": (x, torch.tensor([-100, *range(rows - 1)], device=x.device)),
    }[name]


@each_function
def test_gradients_eager_and_compiled(normal, name):
    function = getattr(kernels, name)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows in (8, 12):
        inputs = arguments(name, normal, rows)
        eager = assert_close(function, EXACT[name], *inputs)
        assert all(map(torch.equal, eager, with_gradients(compiled, *inputs)))
    for given, gradient in zip(inputs, eager[1:], strict=False):
        assert gradient.stride() == given.stride()


@slow
@each_function
def test_only_some_inputs_need_a_gradient(normal, name):
    inputs = arguments(name, normal)
    for wanted in [x for x in inputs[:2] if x.requires_grad]:
        some = [x if x is wanted else x.detach() for x in inputs]
        assert_close(getattr(kernels, name), EXACT[name], *some)


@each_function
def test_autocast(normal, name):
    function, inputs = getattr(kernels, name), arguments(name, normal, dtype=torch.float32)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        found = assert_close(function, EXACT[name], *inputs, tolerance=1e-2)
        assert torch.equal(compiled(*inputs), found[0])
        with torch.no_grad():
            assert torch.equal(function(*inputs), found[0])
    assert found[0].dtype == (torch.bfloat16 if "gemm" in name else torch.float32)
    assert all(gradient.dtype == torch.float32 for gradient in found[1:])


@pytest.mark.parametrize("name", ["softmax", "rms_norm"])
def test_autocast_widens_rows_where_torch_does(normal, name):
    inputs = arguments(name, normal)
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        assert getattr(kernels, name)(*inputs).dtype == EXACT[name](*inputs).dtype


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 4, 16), (16, 16)),
        ((16,), (16,)),
        ((2, 1, 8, 16), (3, 16, 8)),
        ((0, 8, 16), (16, 8)),
        pytest.param((16,), (2, 16, 8), marks=slow),
        pytest.param((2, 3, 8, 16), (16,), marks=slow),
        pytest.param((8, 16), (2, 1, 16, 8), marks=slow),
        pytest.param((2, 5, 7), (2, 7, 3), marks=slow),
        pytest.param((8, 0), (0, 8), marks=slow),
    ],
)
def test_batches_and_vectors(normal, left, right):
    assert_close(kernels.gemm, torch.matmul, normal(*left), normal(*right))


@slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.float32, 1e-6)])
@pytest.mark.parametrize("name", ["gemm", "softmax", "rms_norm", "cross_entropy"])
def test_other_dtypes(normal, name, dtype, tolerance):
    inputs = arguments(name, normal, dtype=dtype)
    assert_close(getattr(kernels, name), EXACT[name], *inputs, tolerance=tolerance)


@slow
@each_function
def test_a_transposed_input_and_the_gradient_of_a_sum(normal, name):
    x, *others = arguments(name, normal)
    x = x.detach().T.contiguous().T.requires_grad_()

    def summed(function):
        return lambda *inputs: function(*inputs).sum(0)

    assert_close(summed(getattr(kernels, name)), summed(EXACT[name]), x, *others, tolerance=2e-2)


def test_out_takes_the_history_and_drops_its_own(normal):
    a, b = arguments("gemm", normal)
    out = torch.empty(8, 16, device=a.device)
    for _ in range(2):
        assert assert_close(lambda a, b: kernels.gemm(a, b, out), torch.matmul, a, b)[0] is out
    assert (out - a.double() @ b.double()).abs().max() < 1e-5
    compiled = torch.compile(kernels.gemm, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(a.detach(), b.detach(), torch.empty_like(out)), out)


def test_a_loss_may_use_the_stats(normal):
    def ours(logits, targets):
        loss, stats = kernels.cross_entropy(logits, targets, return_stats=True)
        return torch.cat([loss[:, None], stats], 1)

    def exact(logits, targets):
        top = logits.max(1).values
        return torch.stack([cross_entropy(logits, targets), top, logits.logsumexp(1) - top], 1)

    assert_close(ours, exact, *arguments("cross_entropy", normal))


def test_what_has_no_gradient_says_so(normal):
    a, b = arguments("gemm", normal)
    with pytest.raises(nv.Error, match="gemm.*, which has no gradient"):
        kernels.gemm(a, b, epilogue=operator.neg).sum().backward()
    (first,) = torch.autograd.grad(kernels.softmax(a)[0, 0], a, create_graph=True)
    with pytest.raises(RuntimeError, match="softmax"):
        first.sum().backward()


def test_an_epilogue_is_compiled_and_has_no_gradient(normal):
    def layer(a, b, bias):
        return kernels.gemm(a, b, epilogue=lambda z, n, bias: z * n + bias, extras=[2, bias])

    a, b, bias, _ = arguments("gemm_layernorm", normal)
    found = torch.compile(layer, fullgraph=True, backend="aot_eager")(a, b, bias)
    assert torch.equal(found, layer(a, b, bias))
    with pytest.raises(nv.Error, match="gemm with an epilogue, which has no gradient"):
        found.sum().backward()


@slow
def test_a_compiled_call_never_runs_another_epilogue(normal):
    def times(factor):
        return lambda z: z * factor

    def layer(epilogue, *extras):
        return kernels.gemm(a, b, epilogue=epilogue, extras=extras)

    a, b = arguments("gemm", normal)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for given in (
        [operator.neg],
        [lambda z: z + 1],
        [lambda z: z + 2],
        [operator.mul, 0.5],
        [operator.mul, 0.25],
    ):
        assert torch.equal(compiled(*given), layer(*given))
    with pytest.raises(Exception, match="no closure and no defaults"):
        compiled(times(2))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_inductor(normal):
    def loss(a, b, weight, bias, targets):
        x = kernels.gemm_layernorm(kernels.rms_norm(a + 1, weight), b, weight, bias)
        return kernels.cross_entropy(kernels.softmax(kernels.gemm(x, b.T)), targets)

    def layer(a, b, bias):
        return kernels.gemm(
            kernels.gemm(a, b, epilogue=operator.add, extras=bias),
            b,
            epilogue=operator.mul,
            extras=0.5,
        )

    inputs = *arguments("gemm_layernorm", normal), arguments("cross_entropy", normal)[1]
    compiled = with_gradients(torch.compile(loss, fullgraph=True), *inputs)
    torch.testing.assert_close(compiled, with_gradients(loss, *inputs), rtol=0.02, atol=1e-3)
    assert torch.equal(torch.compile(layer, fullgraph=True)(*inputs[:3]), layer(*inputs[:3]))


def test_bad_arguments_are_refused_as_without_gradients(normal):
    x = normal(8, 16)
    for message, call in {
        "b has the shape": lambda: kernels.gemm(x, x),
        "must broadcast": lambda: kernels.gemm(normal(2, 8, 8), normal(3, 8, 8)),
        "b has the dtype": lambda: kernels.gemm(x, x.T.half()),
        "out is": lambda: kernels.softmax(x, out=x.detach()[:4]),
        "eps is": lambda: kernels.rms_norm(x, None, eps="small"),
        "bias is None": lambda: kernels.gemm_layernorm(x.T, x, x[0], None),
        "targets has the dtype": lambda: kernels.cross_entropy(x, x[:, 0]),
        "offsets has the dtype": lambda: kernels.grouped_gemm(x.T, x[None], x[0, :1]),
    }.items():
        with pytest.raises(nv.ArgumentError, match=message):
            call()


@slow
@each_function
def test_opcheck(normal, name):
    family = {"gemm": "matmul", "grouped_gemm": "fp8"}.get(name, "rowwise")
    function = getattr(import_module(f"nvdsl.kernels.{family}.operators"), name)
    options = {
        "gemm": [False],
        "rms_norm": [1e-6],
        "gemm_layernorm": [1e-5],
        "cross_entropy": [-100],
    }
    torch.library.opcheck(function, (*arguments(name, normal), *options.get(name, [])))


def test_compiling_while_another_thread_imports(normal):
    def layer(a, b, out):
        return kernels.gemm(kernels.rms_norm(a, None), b, out)

    a, b, out = (normal(16, 16).detach() for _ in range(3))
    stop, names = threading.Event(), []

    def keep_importing():
        while not stop.wait(0.001):
            names.append(f"imported_meanwhile_{len(names)}")
            sys.modules[names[-1]] = operator

    thread = threading.Thread(target=keep_importing)
    thread.start()
    try:
        found = torch.compile(layer, fullgraph=True, backend="eager")(a, b, out)
    finally:
        stop.set()
        thread.join()
        for name in names:
            del sys.modules[name]
    assert torch.equal(found, layer(a, b, torch.empty_like(out)))
