"""Calls from Python to a result, and what is or is not compiled again."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import nvdsl as nv
from nvdsl.call.jit import jit, mlir_func, multiprocessors
from nvdsl.compiler import codegen, outline, ptxas
from nvdsl.core.errors import ArgumentError, CompileError, PerformanceWarning
from nvdsl.lang import entry
from nvdsl.runtime.host import parameters

from .kernels import axpy, store

needs_ptxas = pytest.mark.skipif(not ptxas.find_tool("ptxas"), reason="ptxas is not installed")
SCALE = 2


def count_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def result_of(function, *args, dtype=np.float32, **keywords):
    out = np.zeros(1, dtype)
    function(out, *args, **keywords)
    return out[0]


def test_views_are_read_and_written_in_place(device):
    x, whole = np.arange(40, dtype=np.float32), np.ones(100, np.float32)
    jit(axpy)(x[::-1], whole[5:85:2], 2.0)
    jit(axpy)(np.broadcast_to(np.float32(3), (4,)), whole[90:94], 1.0)
    expected = np.ones(100, np.float32)
    expected[5:85:2] += 2 * x[::-1]
    expected[90:94] += 3
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize(
    "value",
    [-7, 2**31, -(2**40), 0.25, True, np.uint8(200), np.float64(0.1), ml_dtypes.bfloat16(1.5)],
    ids=repr,
)
def test_scalars_arrive_whole(device, value):
    assert result_of(jit(store), value, dtype=np.float64) == float(value)


def test_mlir_func_makes_an_int_an_index(device):
    function = mlir_func(store)
    assert "%arg1: index" in function.compile(np.zeros(1, np.int64), 1).mlir
    assert [result_of(function, n, dtype=np.int64) for n in (-5, 2**33)] == [-5, 2**33]


def test_none_and_tuples():
    @jit
    def total(out, terms, bias):
        @nv.kernel(grid=1, block=1)
        def kernel():
            out[0] = sum(array[0] * scale for array, scale in terms) + (0 if bias is None else bias)

        kernel()

    terms = [(np.float32([2]), 10.0), (np.float32([3]), 100.0)]
    assert [result_of(total, terms, None), result_of(total, terms[:1], 1.0)] == [320, 21]


def test_a_jit_function_inlines_in_another():
    inner = jit(store)
    assert result_of(jit(lambda out, n: inner(out, n + 1)), 4) == 5


def test_a_dynamic_extent_is_traced_once(device, monkeypatch):
    traces = count_calls(monkeypatch, entry, "trace")
    function = jit(axpy, dynamic=True)
    for size in (33, 1, 0, 70):
        y = np.ones(size, np.float32)
        function(np.arange(size, dtype=np.float32), y, float(size))
        np.testing.assert_array_equal(y, 1 + size * np.arange(size))
    assert len(traces) == 1


def test_a_changed_capture_gives_the_new_result(device, monkeypatch):
    offsets = [1]
    function = jit(lambda out, *, then: store(out, then(SCALE * 10 + offsets[0])))
    traces = count_calls(monkeypatch, entry, "trace")

    def call(sign=1):
        return result_of(function, then=lambda x: sign * x)

    assert [call(), call(), call(-1)] == [21, 21, -21]
    offsets[0] = 5
    assert call() == 25
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert call() == 35
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert call() == 25
    assert len(traces) == 4


def test_a_wrong_call_names_the_function():
    with pytest.raises(ArgumentError, match=r"store\(\): missing .*'value'"):
        jit(store)(np.zeros(1))


def test_print_mode_runs_nothing(monkeypatch, capsys):
    monkeypatch.setenv("MLIR_NVDSL_PRINT_IR", "1")
    monkeypatch.setenv("NVDSL_DEVICE", "cuda")
    assert result_of(jit(lambda out: store(out, multiprocessors()))) == 0
    assert "gpu.launch" in capsys.readouterr().out


def test_multiprocessors_is_the_running_devices(device):
    assert result_of(jit(lambda out: store(out, multiprocessors()))) == multiprocessors() > 0


def test_the_simulator_needs_no_code_generator(monkeypatch, cache_dir):
    monkeypatch.setattr(codegen, "generate", None)
    assert result_of(jit(store), 3) == 3


@needs_ptxas
def test_stages_and_the_disk_cache(cache_dir, monkeypatch, tmp_path):
    x = np.zeros(64, np.float32)
    first = jit(axpy).compile(x, x, 1.0)
    assert "gpu.launch" in first.mlir and "gpu.func" in first.lowered and "llvm.func" in first.nvvm
    assert ".target sm_90a" in first.ptx and first.cubin.startswith(b"\x7fELF")
    assert 0 < first.registers < 32 and first.spill_bytes == first.shared_bytes == 0
    if ptxas.find_tool("nvdisasm"):
        assert "STG" in first.sass and "kernels.py" in first.sass
    lowerings = count_calls(monkeypatch, outline, "build_program")
    assemblies = count_calls(monkeypatch, ptxas, "assemble")
    assert jit(axpy).compile(x, x, 1.0).cubin == first.cubin
    assert not lowerings and not assemblies
    other = tmp_path / "ptxas"
    other.write_text(f'#!/bin/sh\nexec "{ptxas.find_tool("ptxas")}" "$@"\n')
    other.chmod(0o700)
    monkeypatch.setenv("NVDSL_PTXAS", str(other))
    jit(axpy).compile(x, x, 1.0)
    assert len(assemblies) == 1


@needs_ptxas
@pytest.mark.parametrize("count", [1, 2**31])
def test_the_packed_parameters_are_those_of_the_ptx(count):
    @mlir_func
    def mixed(out, flag, half, n):
        @nv.kernel(grid=1, block=1)
        def kernel():
            if flag:
                out[n, 0] = half

        kernel()

    compiled = mixed.compile(np.zeros((2, 2), "f2"), True, np.float16(1), count)
    header = compiled.ptx.partition(".entry")[2].partition(")")[0]
    declared = re.findall(
        r"\.param (?:\.align \d+ )?\.[a-z](\d+).*?(?:\[(\d+)\])?,?$", header, re.M
    )
    sizes = [int(bits) // 8 * int(length or 1) for bits, length in declared]
    assert sizes == parameters.sizes(compiled.kernels[0]._kernel)


@needs_ptxas
def test_ptxas_notes_warn_on_cache_hits_too(cache_dir, monkeypatch):
    log = (
        "ptxas info    : (C7510) Potential Performance Loss: wgmma instructions are serialized\n"
        "    16 bytes stack frame, 12 bytes spill stores, 12 bytes spill loads\n"
        "ptxas info    : Used 168 registers, used 1 barriers\n"
    )
    for assemble in (lambda *args: (b"", log), None):
        monkeypatch.setattr(ptxas, "assemble", assemble)
        with pytest.warns(PerformanceWarning) as caught:
            jit(store).compile(np.zeros(1), 1)
        note, spill = (str(warning.message) for warning in caught)
        assert "(C7510)" in note and "spills 12 bytes" in spill and "168 registers" in spill
        assert caught[0].filename.endswith("kernels.py")


@needs_ptxas
def test_a_ptxas_failure_is_an_exception():
    with pytest.raises(CompileError, match="ptxas failed"):
        ptxas.assemble("this is no PTX")


def test_eight_threads_make_the_first_call(device, cache_dir, monkeypatch):
    traces = count_calls(monkeypatch, entry, "trace")
    function = jit(store)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: result_of(function, n), range(8))) == list(range(8))
    assert len(traces) == 1


RACER = """
import multiprocessing, numpy as np, nvdsl as nv
from kernels import store

def first_call(n):
    out, function = np.zeros(1), nv.jit(store)
    start.wait()
    function(out, n)
    return int(out[0]), function.compile(out, n).cubin

context = multiprocessing.get_context("fork")
start = context.Barrier(8)
with context.Pool(8) as pool:
    results, cubins = zip(*pool.map(first_call, range(8), chunksize=1))
print(*results, len(set(cubins)))
"""


@needs_ptxas
def test_eight_processes_share_a_cold_cache(cache_dir):
    command = [sys.executable, "-c", RACER]
    output = subprocess.check_output(command, cwd=Path(__file__).parent, text=True, timeout=300)
    assert output.split() == [*"01234567", "1"]
    assert len(list(cache_dir.glob("*/*"))) == 2


def test_importing_nvdsl_imports_no_framework():
    code = "import sys, nvdsl; print({'torch', 'jax', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
