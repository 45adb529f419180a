"""Exported C gives what Python gives, and refuses what Python refuses."""

import ctypes
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from mlir.dialects import gpu

import nvdsl as nv
from nvdsl import kernels
from nvdsl.compiler import ptxas
from nvdsl.compiler.binary import CompiledKernel

from ..runtime.kernels import axpy
from ..tile.kernels import one_block, running_sum, shifted
from .c_driver import Library, Refused, SimulatedDriver, array_struct, compile_c

pytestmark = pytest.mark.skipif(not ptxas.find_tool("ptxas"), reason="needs ptxas")
EXAMPLE = Path(__file__).parents[2] / "examples" / "shipping"
rng = np.random.default_rng(0)


@pytest.fixture
def mock(monkeypatch):
    """A mock driver that knows the kernel behind each cubin that the test builds."""
    known, read = {}, CompiledKernel.cubin.fget

    def cubin(compiled):
        known[read(compiled)] = compiled._kernel
        return read(compiled)

    monkeypatch.setattr(CompiledKernel, "cubin", property(cubin))
    return SimulatedDriver(known)


@pytest.fixture
def exported(device, mock, tmp_path):
    def build(function, *examples, **constants):
        nv.export(tmp_path / "f", function, *examples, **constants)
        library = Library(tmp_path, [tmp_path / "f.c"], mock if device == "sim" else None)
        return lambda *args: library.run("f", *args)

    return build


def integers(*shape, dtype=bfloat16):
    return rng.integers(-2, 3, shape).astype(dtype)


def test_the_example_program_on_the_mock_driver(mock, tmp_path, monkeypatch):
    sizes = ["--rows", "130", "--columns", "136", "--depth", "72"]
    monkeypatch.setattr(sys, "argv", ["export.py", str(tmp_path), *sizes])
    runpy.run_path(EXAMPLE / "export.py")
    library = Library(tmp_path, [EXAMPLE / "main.c", tmp_path / "linear.c"], mock)
    main = library.c.main
    assert main(4, (ctypes.c_char_p * 4)(b"main", b"130", b"136", b"72")) == 0
    assert len(mock.launches) == 1
    assert main(4, (ctypes.c_char_p * 4)(b"main", b"131", b"136", b"72")) == 2


@pytest.mark.gpu
def test_the_example_program_on_a_gpu(tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "export.py", tmp_path], check=True)
    sources, program = [EXAMPLE / "main.c", tmp_path / "linear.c"], tmp_path / "main"
    compile_c("-O2", f"-I{tmp_path}", *sources, "-l:libcuda.so.1", "-lm", "-o", program)
    for rows in ("1", "4096"):
        assert subprocess.check_output([program, rows, "4096", "4096"]).startswith(b"PASS")


def test_dynamic_extents_and_strides(exported):
    example = np.zeros(8, "f4")[::2], np.zeros(4, "f4"), 1.0
    run = exported(nv.jit(axpy, dynamic=True), example)
    for n in (0, 1, 70):
        x, y = integers(3 * n, dtype="f4")[::-3], integers(n + 2, dtype="f4")
        expected = y + np.pad(2.5 * x, 1)
        run(x, y[1:-1], 2.5)
        np.testing.assert_array_equal(y, expected)
    with pytest.raises(Refused, match="BAD_ARGUMENT: y must be contiguous"):
        run(x, x, 1.0)


@nv.jit
def host_arithmetic(out, reals, a, b, x, flag):
    low, high = a, b
    for _ in nv.range(abs(b) % 4):
        low, high = high, low + 1
    turns = 0
    while high > 0:
        high, turns = high // 3, turns + 1
    chosen = a + 1 if flag else a ^ b
    wide, unsigned = a.astype(nv.i64) * b * 2**33, a.astype(nv.u32)
    whole = [a // b, a % b, nv.cdiv(a, b), min(a, b), a >> 2, a << 3, a & b | 5, low, turns, chosen]
    whole += [wide, unsigned // 7, unsigned >> 3, unsigned < 9, a.astype(nv.i8), int(x), x > a]
    whole += [x.astype(nv.i8), x.astype(nv.u16), (x * 1e30).astype(nv.i64)]
    real = [x * a / 3, nv.sqrt(abs(x)), nv.maximum(x, 0.5), nv.floor(x), unsigned.astype(nv.f32)]

    @nv.kernel(grid=1, block=1)
    def kernel():
        for i, number in enumerate(whole):
            out[i] = number
        for i, number in enumerate(real):
            reals[i] = number

    kernel()


def test_host_arithmetic_is_pythons(exported):
    ours, theirs = ((np.zeros(20, "i8"), np.zeros(5, "f4")) for _ in range(2))
    run = exported(host_arithmetic, (*ours, 1, 1, 1.0, True))
    for numbers in [(-7, 2, -2.7, True), (7, -3, 0.1, False), (8, 1001, 1e6, True)]:
        run(*ours, *numbers)
        host_arithmetic(*theirs, *numbers)
        assert [each.tolist() for each in ours] == [each.tolist() for each in theirs]
        assert ours[0][:2].tolist() == list(divmod(*numbers[:2]))
    with pytest.raises(Refused, match=r"divisor zero \(test_export.py:\d+\)"):
        run(*ours, 1, 0, 1.0, True)
    with pytest.raises(Refused, match="TOO_LARGE"):
        run(*ours, 2**31 - 1, 1, 1.0, True)


@nv.jit(dynamic=True)
def through_scratch(x, out, start, blocks, threads):
    staged = nv.scratch(x.shape, x.dtype, zeroed=True)
    gpu.memset(None, [], out[:, 0], nv.const(2**40 + 7, nv.i64))
    gpu.memcpy(None, [], staged[1:], x[1:])
    assert start != 1, 'no "1"??/ \\ */ %s é'
    rest = out[:, start : start + 3]

    @nv.kernel(grid=blocks, block=threads, cluster=2)
    def kernel():
        if nv.block_id.x < x.shape[0] and nv.thread_id.x < 3:
            rest[nv.block_id.x, nv.thread_id.x] = staged[nv.block_id.x, nv.thread_id.x]

    kernel()


def test_scratch_copies_fills_and_refusals_that_write_nothing(exported):
    x, out = integers(4, 8, dtype="i8")[:, :3], np.ones((4, 6), "i8")
    run = exported(through_scratch, (x, out, 2, 4, 32))
    for numbers, message in {
        (1, 4, 32): r'BAD_ARGUMENT: no "1"\?\?/ \\ \*/ %s é',
        (2, 3, 32): r"OVER_LIMIT: grid .* the cluster \(2, 1, 1\) must divide it",
        (2, 4, 1025): "OVER_LIMIT: block .* the limit is 1024",
    }.items():
        with pytest.raises(Refused, match=message):
            run(x, out, *numbers)
    with pytest.raises(Refused, match="OUT_OF_BOUNDS|BAD_ARGUMENT"):
        run(x, out, 4, 4, 32)
    assert (out == 1).all()
    run(x, out, 2, 4, 32)
    assert out.tolist() == [[2**40 + 7, 1, *row, 1] for row in [[0] * 3, *x[1:].tolist()]]


@pytest.mark.gpu
def test_a_cuda_graph_captures_a_call_with_scratch(tmp_path):
    cupy = pytest.importorskip("cupy")
    x, out, module = cupy.zeros((4, 3), "i8"), cupy.zeros((4, 6), "i8"), ctypes.c_void_p()
    nv.export(tmp_path / "f", through_scratch, (x, out, 2, 4, 32))
    library = Library(tmp_path, [tmp_path / "f.c"], None)
    library.checked("f_load", ctypes.byref(module))
    arrays = [array_struct(each.data.ptr, each.shape, (each.shape[1], 1)) for each in (x, out)]
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        library.checked("f_launch", module, ctypes.c_void_p(stream.ptr), *arrays, 2, 4, 32)
        graph = stream.end_capture()
        for value in (5, 6):
            x.set(np.full((4, 3), value))
            graph.launch(stream)
            assert out.get()[:, 2].tolist() == [0, value, value, value]


def test_a_cooperative_grid_must_be_resident(exported):
    @nv.jit
    def mark(out, blocks):
        gpu.memset(None, [], out, nv.const(1, nv.i32))

        @nv.kernel(grid=blocks, block=1024, cooperative=True)
        def kernel():
            nv.sync_grid()
            if nv.thread_id.x == 0:
                out[nv.block_id.x] += 1

        kernel()

    out = np.zeros(2, "i4")
    run = exported(mark, (out, 2))
    with pytest.raises(Refused, match="OVER_LIMIT: a cooperative kernel has more blocks"):
        run(out, 1000)
    assert not out.any()
    run(out, 2)
    assert out.tolist() == [2, 2]


@nv.jit(dynamic=True)
def first_tile(x, out):
    source, target = nv.TMA.tiled(x, (8, 64)), nv.TMA.tiled(out, (8, 64))

    @nv.kernel(grid=1, block=1)
    def kernel():
        tile, full = source.shared_tiles(1)[0], nv.Mbarriers(1)[0]
        full.init(1)
        source.load(tile, full, at=(0, 0))
        full.arrive(8 * 64 * 2)
        full.try_wait()
        target.store(tile, at=(0, 0))
        nv.commit_stores()
        nv.wait_stores()

    kernel()


def test_tensor_maps_and_their_limits(exported):
    x, out = integers(5, 104), np.zeros((8, 64), bfloat16)
    run = exported(first_tile, (x, out))
    for arrays, rule in [
        ((integers(5, 100), out), "TMA over x .* a multiple of 16 bytes"),
        ((x[:, 1:], out), "TMA over x .* 16-byte boundary"),
        ((x[:0], out), "TMA over x .* every extent"),
        ((x, out[:, :60]), "TMA over out .* a TMA store writes whole"),
    ]:
        with pytest.raises(Refused, match=f"OVER_LIMIT: {rule}"):
            run(*arrays)
    run(x[:, 8:50], out)
    np.testing.assert_array_equal(out, np.pad(x[:, 8:50], ((0, 3), (0, 22))))


def test_a_library_kernel_takes_exactly_its_examples(exported):
    a, b, out = integers(60, 30), integers(30, 24), np.zeros((60, 24), bfloat16)  # a is repacked
    bias = integers(24, dtype="f4")

    def linear(a, b, bias, out):
        kernels.gemm(a, b, out, epilogue=lambda tile, bias: tile + bias, extras=[bias])

    run = exported(linear, *[(a[:m], b, bias, out[:m]) for m in (40, 43, 46, 49, 50)])
    for m in (37, 41, 52):
        with pytest.raises(Refused, match="no exported example"):
            run(a[:m], b, bias, out[:m])
    with pytest.raises(Refused, match="no exported example"):
        run(a[1:41], b, bias, out[:40])
    with pytest.raises(Refused, match="b and out must lie apart"):
        run(a[:40], out[:30], bias, out[:40])
    for m in (46, 50):
        run(a[:m], b, bias, out[:m])
        expected = (a.astype("f4") @ b.astype("f4") + bias).astype(bfloat16)
        np.testing.assert_array_equal(out, np.where(np.arange(60)[:, None] < m, expected, 0))


def fp8(*shape):
    return integers(*shape, dtype=nv.e4m3.numpy)


LIBRARY = {
    "conv2d": lambda: (integers(1, 7, 9, 64), integers(8, 3, 3, 64), (2, 1), (1, 0), 1),
    "gemm": lambda: (integers(9, 20, dtype="f4"), integers(20, 5, dtype="f4")),
    "attention": lambda: (*(integers(1, 2, 20, 64) for _ in range(3)), True, 0.3),
    "rms_norm": lambda: (integers(3, 100), integers(100), 0.5),
    "gemm_layernorm": lambda: (integers(9, 64), integers(64, 40), integers(40), integers(40), 0.5),
    "scaled_gemm": lambda: (fp8(9, 128), fp8(16, 128).T, np.ones(9, "f4"), np.ones(16, "f4")),
}


@pytest.mark.parametrize(
    "name", ["conv2d", *(pytest.param(name, marks=pytest.mark.slow) for name in [*LIBRARY][1:])]
)
def test_library_kernels_give_pythons_bits(exported, name):
    function, inputs = getattr(kernels, name), LIBRARY[name]()
    expected = function(*inputs)
    out = np.zeros_like(expected)
    run = exported(lambda inputs, out: function(*inputs, out=out), (inputs, out))
    run(*(each for each in inputs if isinstance(each, np.ndarray)), out)
    assert expected.any() and (out == expected).all()


def test_a_trace_that_asked_for_alignment_needs_as_much(exported):
    @nv.jit(dynamic=True)
    def doubled(x, out):
        @nv.tile.kernel(grid=1, block=128)
        def kernel():
            staged = nv.tile.shared((64, 64), x.dtype)
            nv.tile.copy(x[:64, :64], staged)
            nv.tile.copy(nv.tile.load(staged) * 2, out[:64, :64])

        kernel()

    x, out = integers(64, 72), np.zeros((64, 64), bfloat16)
    run = exported(doubled, (x[:, :64], out))
    with pytest.raises(Refused, match="x must be as aligned as the example"):
        run(x[:, 1:65], out)
    run(x[:, 8:], out)
    np.testing.assert_array_equal(out, 2 * x[:, 8:])


def test_a_tile_kernel_is_run_in_order_on_arrays_that_overlap(exported):
    x, out = np.zeros((2, 256, 8), np.float32)
    run = exported(one_block(running_sum), (x, out))
    run(x, out)
    assert out[::64, 0].tolist() == [0, 1, 1, 1]
    run(x, x)
    assert x[::64, 0].tolist() == [0, 1, 2, 3]


def test_overlaps_that_blocks_would_race_on_are_refused(exported):
    x = integers(136, 16, dtype=np.float32)
    left, right, before = x[:128, :8], x[:128, 8:], x.copy()
    run = exported(shifted, (left, right), by=0)
    with pytest.raises(Refused, match="x and out share memory"):
        run(left, x[8:, :8])
    run(left, right)
    run(left, left)
    np.testing.assert_array_equal(x[:128], np.tile(2 * before[:128, :8], 2))


def test_the_driver_and_the_device_are_checked(mock, tmp_path):
    x, out = np.zeros((4, 3), "i8"), np.ones((4, 6), "i8")
    nv.export(tmp_path / "f", through_scratch, (x, out, 2, 4, 32))
    library = Library(tmp_path, [tmp_path / "f.c"], mock)
    huge = array_struct(256, (2**29, 6), (6, 1))
    for fact, value, arrays, message in [
        ("version", 12_080, (x, out), "UNFIT_DEVICE: .*CUDA 13.0"),
        ("capability", (8, 0), (x, out), "UNFIT_DEVICE: .*Hopper"),
        ("memory_limit", 200, (x, out), "DRIVER_ERROR: allocating scratch"),
        ("version", 13_000, (x, huge), "TOO_LARGE: out needs 64-bit indices"),
        ("version", 13_000, (array_struct(0, (4, 3), (3, 1)), out), "x must not be null"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Refused, match=message):
            patch.setattr(mock, fact, value)
            library.run("f", *arrays, 2, 4, 32)
    assert (out == 1).all() and not mock.launches


def test_any_python_name_gives_valid_c_and_cpp(tmp_path):
    @nv.jit
    def größe(int, stream, errno, ñ):
        @nv.kernel(grid=1, block=1)
        def default():
            int[0] = stream + errno + ñ

        default()

    example = np.zeros(1, "f4"), 1, np.float16(1), True
    for name in ("int", "other"):
        header, source, cubin = nv.export(tmp_path / name, größe, example)
    assert cubin.read_bytes() == größe.compile(*example).cubin
    assert "#define NVDSL_EXPORT_FORMAT 1" in header.read_text() and source.read_text().isascii()
    (tmp_path / "both.cpp").write_text('#include <cerrno>\n#include "int.h"\n#include "other.h"\n')
    compile_c("-fsyntax-only", tmp_path / "int.c")
    compile_c("-fsyntax-only", tmp_path / "both.cpp", compiler="c++")


def test_what_cannot_be_exported_writes_nothing(tmp_path):
    x, y, function = np.zeros(4, "f4"), np.zeros(4, "f4"), nv.jit(axpy)

    def wrapper(x, y, alpha):
        function(x, y, alpha)

    for name, arguments, message in [
        ("f.c", (function, (x, y, 1.0)), "no extension"),
        ("cuda", (function, (x, y, 1.0)), "system header"),
        ("f", (function, x, y, 1.0), "a tuple of positional arguments"),
        ("f", (function, (x, y, 1.0), (x, y, 2.0)), "one example"),
        ("f", (wrapper, (x, y, 1.0), (x, y, 2.0)), "example 1 differs"),
        ("f", (wrapper, (x, x, 1.0)), "x and y share memory"),
        ("f", (lambda x: function(x, y, 1.0), (x,)), "as y, an array that is not among"),
        ("f", (lambda x: None, (x,)), "nothing to export"),
    ]:
        with pytest.raises(nv.ArgumentError, match=message):
            nv.export(tmp_path / name, *arguments)
    with pytest.raises(nv.CompileError, match="cannot do arith.truncf on f32 and f16"):
        nv.export(tmp_path / "f", nv.jit(lambda y, a: axpy(y, y, a.astype(nv.f16))), (y, 1.0))
    assert not list(tmp_path.iterdir())
