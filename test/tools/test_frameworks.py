"""Kernels as torch operators. Without torch, only the first test runs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.compiler import cache

from ..runtime.kernels import axpy

EXAMPLES = Path(__file__).parents[2] / "examples"

WATCHES_IMPORTS = """
import sys
asked = set()
sys.addaudithook(lambda event, args: event == "import" and asked.add(args[0].split(".")[0]))
import numpy as np, nvdsl as nv, nvdsl.cli.main, nvdsl.compat, nvdsl.kernels, nvdsl.timing
nv.kernels.softmax(np.ones((1, 8), "f4"))
try:
    nv.torch_op(writes="y")
except nv.ArgumentError as error:
    print(error.message)
print(sorted(asked & {"torch", "jax", "numpy"}))
"""


def test_no_framework_is_imported_or_even_looked_for():
    command = [sys.executable, "-c", WATCHES_IMPORTS]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines == ["nv.torch_op needs torch; import it first", "['numpy']"]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def place(torch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA")
    return "cuda" if device == "cuda" else "cpu"


@pytest.fixture
def operators(torch):
    @nv.torch_op(writes="y")
    @nv.jit(dynamic=True)
    def add_scaled(x, y, alpha: float):
        axpy(x, y, alpha)

    @nv.torch_op(returns={"out": "x", "first": lambda x: x.new_empty(1)})
    @nv.jit(dynamic=True)
    def power(x, out, first, shift=None, *, exponent=2):
        @nv.kernel(grid=nv.cdiv(x.shape[0], 32), block=32)
        def kernel():
            i = nv.block_id.x * 32 + nv.thread_id.x
            if i < x.shape[0]:
                out[i] = x[i] ** exponent + (0 if shift is None else shift[0])
            if i == 0:
                first[0] = x[0]

        kernel()

    return add_scaled, power


def model_of(operators):
    add_scaled, power = operators

    def model(x):
        y = x + 1
        before = y * 1
        add_scaled(x, y, 2.0)
        cubes, first = power(y[::2], exponent=3)
        return before, cubes, power(x, first)[0]

    def expected(x):
        return x + 1, (3 * x + 1)[::2] ** 3, x**2 + 3 * x[0] + 1

    return model, expected


def test_torchs_own_checks_pass(torch, operators, place):
    x, y = torch.arange(10.0, device=place).view(2, 5)
    torch.library.opcheck(operators[0], (x.clone(), y.clone(), 0.5))
    torch.library.opcheck(operators[1], (x, y), {"exponent": 3})


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_size(torch, operators, place, backend):
    model, expected = model_of(operators)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for size, stance in ((6, "default"), (40, "fail_on_recompile")):
        x = torch.arange(1.0, size + 1, device=place)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(x), expected(x), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["capture", pytest.param("inductor", marks=pytest.mark.slow)])
def test_cuda_graphs_replay_with_changed_input(torch, operators, how):
    model, expected = model_of(operators)
    x = torch.ones(40, device="cuda")
    if how == "capture":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # the first call, so it compiles during the capture
            results = model(x)
    else:
        compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for value in range(2, 6):
        x.fill_(value)
        if how == "capture":
            graph.replay()
        else:
            results = compiled(x)
        torch.testing.assert_close(results, expected(x), rtol=0, atol=0)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_annotations_and_defaults_give_the_schema(torch):
    @nv.torch_op(writes="y", name="tests::annotated")
    def annotated(x: torch.Tensor, y, n: "int", scale: float | None = None, *, mode="add", on=True):
        nv.jit(axpy)(x, y, n * (scale or 1.0) * {"add": 1, "sub": -1}[mode] * on)

    x, y = torch.ones(2), torch.zeros(2)
    annotated(x, y, 3)
    torch.ops.tests.annotated(x, y, 2, 0.25, mode="sub")
    annotated(x, y, 7, on=False)
    assert y.tolist() == [2.5, 2.5]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_written_argument_may_have_a_default(torch, compiled):
    function = nv.jit(axpy)

    @nv.torch_op(writes=("y", "z"))
    def add_to_each(x, y, z=None, alpha=1.0):
        for each in (y,) if z is None else (y, z):
            function(x, each, alpha)

    def model(x, y, z):
        add_to_each(x, y)
        add_to_each(x, y, None)
        add_to_each(x, y, z, 2.0)

    x, y, z = torch.ones(2), torch.zeros(2), torch.zeros(2)
    (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(x, y, z)
    assert (y.tolist(), z.tolist()) == ([4, 4], [2, 2])
    torch.library.opcheck(add_to_each, (x, y))


def test_an_undeclared_write_is_refused_before_it_happens(torch):
    function = nv.jit(axpy)
    operator = nv.torch_op(writes="x")(lambda x, y: function(x[:2], y[2:], 1.0))
    y = torch.zeros(4)
    for _ in range(2):
        with pytest.raises(nv.ArgumentError, match="writes to y, but torch has not been told"):
            operator(torch.ones(4), y)
    assert not y.any()


def test_functions_of_one_name_stay_apart_and_take_a_backward(torch):
    function = nv.jit(axpy)

    def scaling(alpha):
        @nv.torch_op(returns={"out": lambda x: torch.zeros_like(x)})
        def scale(x, out):
            function(x, out, alpha)

        scale.register_autograd(lambda context, gradient: scale(gradient.contiguous()))
        return scale

    double, triple, x = scaling(2.0), scaling(3.0), torch.ones(2, requires_grad=True)
    (double(x) + 10 * triple(x)).sum().backward()
    assert x.grad.tolist() == [32, 32]


@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        ({}, lambda x: None, "no output"),
        ({"writes": "z"}, lambda x, n=1: None, "writes names 'z'.* only x\n"),
        ({"returns": {"out": lambda z: z}}, lambda x, out: None, "names 'z'"),
        ({"writes": "x"}, lambda x, *rest: None, r"cannot take .*\*rest"),
        ({"writes": "x"}, lambda x, *, epilogue=None: None, "cannot take .*epilogue"),
    ],
)
def test_a_bad_declaration_is_refused(torch, options, function, message):
    with pytest.raises(nv.ArgumentError, match=message):
        nv.torch_op(**options)(function)


def test_two_ranks_share_a_cold_cache(torch, place, cache_dir):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if place == "cpu" else {}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLES / "two_ranks.py"]
    output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    assert "rank 0: PASS" in output and "rank 1: PASS" in output
    traces, cubins = (min(torch.cuda.device_count(), 2), 1) if place == "cuda" else (1, 0)
    assert len(cache.entries()) == traces + 1 + cubins  # and one lowered function between them


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_backward_through_what_an_operator_wrote_raises(torch, operators, place, backend):
    def model(w):
        y = w * 1
        operators[0](w, y[:], 2.0)
        return y

    run = torch.compile(model, fullgraph=True, backend=backend) if backend else model
    y = run(torch.ones(4, device=place, requires_grad=True))
    assert y.tolist() == [3] * 4
    with pytest.raises(RuntimeError, match="backward reached add_scaled"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_an_operator_drops_no_tangent(torch, operators):
    with pytest.raises(RuntimeError, match="power has no forward-mode"):
        torch.func.jvp(lambda x: operators[1](x)[0], (torch.ones(4),), (torch.ones(4),))


@pytest.mark.filterwarnings("ignore")
def test_tracers_record_an_operator(torch, operators, place):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Squares(torch.nn.Module):
        def forward(self, x):
            return operators[1](x)[0]

    example, x = torch.ones(4, device=place), torch.arange(4.0, device=place)
    for traced in (
        make_fx(Squares())(example),
        make_fx(Squares(), pre_dispatch=True)(example),
        torch.jit.trace(Squares(), example),
        torch.export.export(Squares(), (example,)).module(),
    ):
        assert traced(x).tolist() == [0, 1, 4, 9]


def test_a_write_that_only_some_calls_make_is_refused_too(torch):
    function = nv.jit(axpy)

    @nv.torch_op(writes="y")
    def add(x, y, backwards: int):
        function(*((y, x) if backwards else (x, y)), 1.0)

    add(torch.ones(2), torch.ones(2), 0)
    with pytest.raises(nv.ArgumentError, match="writes to x"):
        add(torch.ones(2), torch.ones(2), 1)


def test_the_caches_key_follows_an_operators_definition(torch):
    function = nv.jit(axpy)

    def model(x):
        return torch.ops.tests.changing(x)

    def tag_with(dtype, slope):
        @nv.torch_op(returns={"out": lambda x: torch.zeros(2, dtype=dtype)}, name="tests::changing")
        def changing(x, out):
            function(x, out, 1.0)

        changing.register_autograd(lambda context, gradient: gradient * slope)
        x = torch.ones(2, requires_grad=True)
        y = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
        assert y.dtype == dtype and torch.autograd.grad(y.sum(), x)[0].tolist() == [slope] * 2
        return torch.compiler.config.cache_key_tag

    kinds = (torch.float32, 1), (torch.float64, 1), (torch.float32, 2)
    assert len({tag_with(*kind) for kind in kinds}) == 3


def test_a_graph_is_dropped_when_an_allocation_changes_under_it(torch):
    function, options = nv.jit(axpy), {"dtype": torch.float32}

    @nv.torch_op(returns={"out": lambda x: torch.zeros(2, **options)})
    def convert(x, out):
        function(x, out, 1.0)

    model = torch.compile(lambda x: convert(x).float(), fullgraph=True, backend="aot_eager")
    model(x := torch.ones(2))
    options["dtype"] = torch.float64
    with pytest.raises(nv.ArgumentError, match="graph has been dropped"):
        model(x)
    assert model(x).dtype == torch.float32


def test_an_alias_does_not_hide_an_undeclared_write_for_good(torch):
    @nv.torch_op(writes="x")
    @nv.jit
    def wrong(x, y):
        axpy(x, y, 1.0)

    wrong(same := torch.ones(4), same)
    with pytest.raises(nv.ArgumentError, match="writes to y"):
        wrong(torch.ones(4), torch.ones(4))


def test_an_infinite_default_is_refused(torch):
    def lower(x, y, by: float = -float("inf")):
        axpy(x, y, by)

    with pytest.raises(nv.ArgumentError, match="cannot spell the default"):
        nv.torch_op(writes="y")(lower)


def test_torch_func_is_refused_by_the_kernels_name(torch):
    with pytest.raises(nv.Error, match="softmax cannot be differentiated by torch.func"):
        torch.func.grad(lambda x: nv.kernels.softmax(x)[0, 0])(torch.ones(1, 4))


def test_an_out_may_retain_its_gradient(torch):
    x = torch.zeros(1, 2, requires_grad=True)
    (out := x + 1).retain_grad()
    nv.kernels.softmax(x, out=out)[0, 0].backward()
    assert x.grad.tolist() == [[0.25, -0.25]] and out.grad.tolist() == [[1, 0]]


def test_weights_are_not_packed_where_no_kernel_runs():
    values, scales = np.ones((64, 8), "i4"), np.ones((1, 8), "f2")
    with pytest.raises(nv.ArgumentError, match="call pack_int4 before"):
        nv.precompile(lambda _: nv.kernels.pack_int4(values, scales), [1], progress=False)
