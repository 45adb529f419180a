"""Device arrays, streams, graphs and timing, which only a real GPU can show."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from mlir.dialects import gpu

import nvdsl as nv
from nvdsl import arrays, kernels, timing
from nvdsl.call.jit import jit
from nvdsl.call.replay import replay
from nvdsl.core.errors import ArgumentError
from nvdsl.runtime import devices
from nvdsl.runtime.cuda import driver

from .kernels import axpy

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("torch has no CUDA")
    return module


def axpy_through_scratch(x, y, alpha):
    scratch = gpu.alloc(x.type, None, [], [], [])
    gpu.memcpy(None, [], scratch, x)
    axpy(scratch, y, alpha)


BOTH = pytest.mark.parametrize("body", [axpy, axpy_through_scratch])


def test_cupy_arrays_are_used_in_place(cupy):
    x, y, function = cupy.arange(64, dtype="f4"), cupy.zeros(128, "f4"), jit(axpy)
    for alpha in (1.0, 1.0, 3.0):
        function(x[::-1], y[::2], alpha)
    function(x[::-1], y[1::2], 1.0)
    assert y.tolist() == [scale * value for value in range(63, -1, -1) for scale in (5, 1)]
    with pytest.raises(ArgumentError, match="one device"):
        function(x, np.zeros(64, "f4"), 1.0)


def test_the_simulator_takes_device_arrays(cupy, monkeypatch):
    monkeypatch.setenv("NVDSL_DEVICE", "sim")
    y = cupy.ones(8, "f4")
    jit(axpy)(cupy.arange(4, dtype="f4"), y[::2], 1.0)
    assert y.tolist() == [1, 1, 2, 1, 3, 1, 4, 1]


@BOTH
def test_a_side_stream_sees_its_producer(torch, body):
    x, y, function = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda"), jit(body)
    function(x, y, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(3)
        function(x, y, 1.0)
        assert y.tolist() == [3] * 64


@BOTH
def test_a_torch_graph_replays_with_changed_input(torch, body):
    x, y, graph = (
        torch.ones(64, device="cuda"),
        torch.zeros(64, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        jit(body)(x, y, 2.0)  # the first call, so it loads the kernel during the capture
    graph.replay()
    x.fill_(10)
    graph.replay()
    assert y.tolist() == [22] * 64


@BOTH
def test_a_cupy_graph_replays_with_changed_input(cupy, body):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.ones(64, "f4"), cupy.zeros(64, "f4")
        stream.begin_capture()
        jit(body)(x, y, 2.0)
        graph = stream.end_capture()
        graph.launch(stream)
        x.fill(10)
        graph.launch(stream)
        assert y.tolist() == [22] * 64


def test_jax_arrays_are_inputs_only(cupy, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    x, y = jax.numpy.arange(64, dtype="float32"), cupy.zeros(64, "f4")
    if arrays.describe(x).device is None:
        pytest.skip("JAX has no CUDA")
    jit(axpy)(x, y, 1.0)
    with cupy.cuda.Stream():
        jit(axpy)(x, y, 1.0)
    assert y.tolist() == list(range(0, 128, 2))
    assert isinstance(arrays.empty_like(x), cupy.ndarray)
    with pytest.raises(ArgumentError, match="y is read-only"):
        jit(axpy)(y, x, 1.0)


def test_an_array_with_only_the_cuda_array_interface(cupy):
    def offered(array):
        return SimpleNamespace(owner=array, __cuda_array_interface__=array.__cuda_array_interface__)

    stream = cupy.cuda.Stream(non_blocking=True)  # the interface names it, so it must live on
    with stream:
        x, y = cupy.arange(64, dtype="f4"), cupy.zeros(128, "f4")
        given = offered(x[::-1]), offered(y[::2])
    jit(axpy)(*given, 2.0)
    assert y[::2].tolist() == list(range(126, -1, -2))
    assert (kernels.softmax(offered(cupy.zeros((2, 8), "f4"))) == 0.125).all()


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_threads_call_with_changing_extents(library, request):
    module, function = request.getfixturevalue(library), jit(axpy, dynamic=True)
    where = {"device": "cuda"} if library == "torch" else {"dtype": "f4"}
    x, sums = module.ones(300, **where), module.zeros((4, 300), **where)

    def work(y):
        for n in range(1, 301):
            function(x[:n], y[:n], 1.0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, sums))
    assert sums.tolist() == [list(range(300, 0, -1))] * 4


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_library_calls_with_growing_lengths(library, request):
    module, random = request.getfixturevalue(library), np.random.default_rng(0)
    on_host = [random.integers(-2, 3, shape).astype("f2") for shape in [(1, 2, 400, 64)] * 3]
    where = {"device": "cuda"} if library == "torch" else {}
    q, k, v = (module.asarray(each, **where) for each in on_host)
    for n in range(300, 312):
        found = [
            kernels.attention(q[:, :, n : n + 1], k[:, :, :n], v[:, :, :n]),
            kernels.gemm(q[0, 0, :n], k[0, 0, :64].T),
        ]
        wide_q, wide_k, wide_v = (each.astype("f4") for each in on_host)
        weights = np.exp(wide_q[:, :, n : n + 1] @ wide_k[:, :, :n].mT / 8)
        attended = weights / weights.sum(-1, keepdims=True) @ wide_v[:, :, :n]
        np.testing.assert_allclose(found[0].tolist(), attended, atol=0.01)
        assert found[1].tolist() == (wide_q[0, 0, :n] @ wide_k[0, 0, :64].T).tolist()


def test_replay_gives_what_the_wrapper_would(torch):
    function = jit(axpy)

    @replay
    def add_halves(x, y):
        function(x[:32], y, 1.0)
        function(x[32:], y, 10.0)
        return y

    x, y = torch.ones(64, device="cuda"), torch.zeros(32, device="cuda")
    assert all(add_halves(x, y) is y for _ in range(3))
    assert y.tolist() == [33] * 32


def test_an_array_past_two_to_the_31(cupy):
    @jit
    def mark_ends(x):
        @nv.kernel(grid=1, block=2)
        def kernel():
            x[nv.thread_id.x * (x.shape[0] - 1)] = 7

        kernel()

    x = cupy.zeros(2**31 + 64, "i1")
    mark_ends(x)
    assert (int(x[0]), int(x[-1]), int(x[-2])) == (7, 7, 0)


def test_scratch_does_not_pile_up(cupy):
    x, y, function = cupy.ones(1 << 16, "f4"), cupy.zeros(1 << 16, "f4"), jit(axpy_through_scratch)
    for _ in range(500):
        function(x, y, 1.0)
    assert float(y[-1]) == 500
    cuda, pool = driver.api(), devices.choose(0, to_run=True).pool
    used = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
    assert int(driver.checked(cuda.cuMemPoolGetAttribute(pool, used), "asking")) == 0


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_the_cublas_peer_multiplies(cupy, transposed):
    gemm = timing.cublas_gemm() or pytest.skip("cuBLAS is not installed")
    random = np.random.default_rng(0)
    a, b = (
        np.array(random.integers(-3, 4, shape), "f2", order="F" if name in transposed else "C")
        for name, shape in (("a", (24, 40)), ("b", (40, 16)))
    )
    on_gpu = timing.rotation(a, b, np.zeros((24, 16), "f2"), total_bytes=1)[0]
    assert [each.strides for each in on_gpu[:2]] == [a.strides, b.strides]
    gemm(*on_gpu)
    np.testing.assert_array_equal(on_gpu[2].get(), a @ b)


@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_timing_counts_every_launch_of_a_call(library, request):
    module, function = request.getfixturevalue(library), jit(axpy)
    x = np.ones(1 << 20, "f4")
    x = module.from_numpy(x) if library == "torch" else x

    def thrice(x, y):
        for _ in range(3):
            function(x, y, 1.0)

    contenders = {"absent": None, "once": lambda x, y: function(x, y, 1.0), "thrice": thrice}
    times = timing.compare(contenders, timing.rotation(x, x), rounds=3, graph_seconds=0.002)
    assert list(times) == ["once", "thrice"] and len(times["once"].rounds) == 3
    assert times["thrice"].speedup < times["once"].speedup == 1


@BOTH
@pytest.mark.parametrize("side", ["cupy", "torch", "both"])
def test_a_call_takes_its_turn_on_torchs_stream_and_cupys(torch, cupy, body, side):
    x, y, function = torch.zeros(64, device="cuda"), cupy.zeros(64, "f4"), jit(body)
    in_torch = torch.cuda.current_stream() if side == "cupy" else torch.cuda.Stream()
    in_cupy = cupy.cuda.Stream.null if side == "torch" else cupy.cuda.Stream(non_blocking=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(in_torch), in_cupy:
        for value in (1, 2, 3):
            torch.cuda._sleep(50_000_000)
            x.fill_(value)
            function(x, y, 1.0)
            x.fill_(100)
            assert y.get().tolist() == [value * (value + 1) // 2] * 64
    torch.cuda.synchronize()


def test_a_graph_captures_a_call_with_both_libraries(torch, cupy):
    x, y, function = torch.ones(64, device="cuda"), cupy.zeros(64, "f4"), jit(axpy)
    function(x, y, 1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function(x, y, 1.0)
    graph.replay()
    torch.cuda.synchronize()
    assert y.tolist() == [2] * 64


def add_one_raw(cupy):
    return cupy.RawKernel('extern "C" __global__ void f(float* x) { x[threadIdx.x] += 1; }', "f")


def test_replay_never_skips_a_use_of_an_arrays_raw_memory(cupy):
    function = jit(axpy)

    @replay
    def wrapper(x, y):
        y.data.memset(0, y.nbytes)
        function(x, y, 1.0)

    x, y = cupy.ones(64, "f4"), cupy.ones(64, "f4")
    for _ in range(4):
        wrapper(x, y)
    assert y.tolist() == [1] * 64


@pytest.mark.parametrize(
    "work",
    [
        lambda cupy, x: x.__iadd__(1),
        lambda cupy, x: cupy.add(x, 1, out=x),
        lambda cupy, x: add_one_raw(cupy)((1,), (64,), (x,)),
        lambda cupy, x: add_one_raw(cupy)((1,), (64,), (x.data.ptr,)),
        lambda cupy, x: cupy.add(x, 1, x),
        lambda cupy, x: x[:].fill(float(x[0]) + 1),
        lambda cupy, x: cupy.copyto(x, cupy.asarray(cupy.asnumpy(x) + 1)),
    ],
)
def test_replay_never_skips_a_wrappers_own_work(cupy, work):
    function = jit(axpy)

    @replay
    def wrapper(x, y):
        work(cupy, x)
        function(x, y, 1.0)
        return y

    x, y = cupy.zeros(64, "f4"), cupy.zeros(64, "f4")
    assert all(wrapper(x, y) is y for _ in range(3))
    assert y.tolist() == [6] * 64
