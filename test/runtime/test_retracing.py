"""When a function is traced again, and when it is not."""

import functools
import math
import runpy
import types
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import kernels
from nvdsl.call import guards
from nvdsl.call.jit import Jit

CHAPTERS = Path(__file__).resolve().parents[2] / "chapters"


@pytest.fixture
def traces(monkeypatch):
    """One item for each trace."""
    found, trace = [], nv.lang.entry.trace
    monkeypatch.setattr(nv.lang.entry, "trace", lambda *a, **k: found.append(1) or trace(*a, **k))
    return found


def results(get, calls=3):
    @nv.jit
    def store(out):
        value = get()

        @nv.kernel(grid=1, block=1)
        def kernel():
            out[0] = value

        kernel()

    out = np.zeros(1, np.int32)
    return [store(out) or int(out[0]) for _ in range(calls)], store


def test_a_trace_that_changes_what_it_reads_runs_each_time():
    stack, counter = [1, 2, 3], types.SimpleNamespace(n=0)

    def count():
        counter.n += 1
        return counter.n // 3

    assert results(lambda: stack.pop())[0] == [3, 2, 1]
    assert results(count)[0] == [0, 0, 1]
    assert results(iter([4, 5, 6]).__next__)[0] == [4, 5, 6]


def test_the_same_ir_is_built_once(tmp_path, traces):
    (file := tmp_path / "n").write_text("7")
    found, function = results(lambda: int(file.read_text()))
    assert found == [7, 7, 7] and len(traces) == 3 and len(function._builds) == 1


def test_counts_and_caches_cost_no_trace(traces):
    calls, tally = 0, {"n": 0}

    class Sizes:
        @functools.cached_property
        def tile(self):
            return 2

    sizes, twice = Sizes(), functools.lru_cache(lambda n: 2 * n)

    def get():
        nonlocal calls
        calls += 1
        tally["n"] += 1
        return twice(sizes.tile)

    assert results(get)[0] == [4, 4, 4]
    assert len(traces) == calls == tally["n"] == 1


def test_a_keyword_that_changes_after_the_call():
    @nv.jit
    def store(out, *, given):
        value = given[0].n

        @nv.kernel(grid=1, block=1)
        def kernel():
            out[0] = value

        kernel()

    out = np.zeros(1, np.int32)
    for kind in (types.SimpleNamespace, type("Plain", (), {})):
        first, second = kind(), kind()
        for changed, n, passed in ((first, 1, first), (second, 1, second), (first, 2, first)):
            changed.n = n
            store(out, given=[passed])
            assert out[0] == n
        store(out, given=[second])
        assert out[0] == 1


@pytest.mark.gpu
def test_a_wrapper_is_replayed_only_while_it_would_do_the_same():
    torch = pytest.importorskip("torch")
    steps, runs, counter = iter([1, 2, 3]), [], types.SimpleNamespace(n=0)

    @nv.jit
    def add(x, n):
        @nv.kernel(grid=1, block=1)
        def kernel():
            x[0] += n

        kernel()

    def count(x):
        counter.n += 1
        add(x, counter.n)

    def plain(x):
        runs.append(1)
        add(x, 2)

    for wrapper in map(nv.replay, (plain, count, lambda x: add(x, next(steps)))):
        x = torch.zeros(1, dtype=torch.int32, device="cuda")
        for _ in range(3):
            wrapper(x)
        assert x.item() == 6
    assert len(runs) < 3


@pytest.mark.parametrize("path", sorted(CHAPTERS.rglob("[0-9]*.py")), ids=lambda path: path.stem)
def test_no_chapter_is_traced_on_every_call(path, monkeypatch):
    held = []

    def record(function, *args, **keywords):
        held.append(guards.record({**keywords, guards.FUNCTION: function.__wrapped__})())

    monkeypatch.setenv("MLIR_NVDSL_PRINT_IR", "1")
    monkeypatch.setattr(Jit, "__call__", record)
    runpy.run_path(str(path), run_name="__main__")
    assert held and all(held)


def test_the_library_is_traced_once(traces, cache_dir, monkeypatch, caplog):
    caplog.set_level("INFO", "nvdsl")
    monkeypatch.setenv("MLIR_NVDSL_PRINT_IR", "1")
    monkeypatch.setenv("NVDSL_CACHE_MB", "0")
    a = np.ones((16, 64), np.float16)
    for _ in range(2):
        traces.clear()
        kernels.gemm(a, a.T, epilogue=lambda tile: nv.maximum(tile, math.sqrt(2)))
        kernels.softmax(a)
        kernels.attention(*[a[None, None]] * 3)
    assert not traces and not caplog.text


def test_a_kernel_object_that_keeps_its_buffers_settles(traces):
    class Fill:
        def __init__(self):
            self.width = 4

        def body(self, out):
            self.staged = nv.shared((self.width,), nv.i32)
            self.lanes = [nv.thread_id.x]
            self.staged[0] = 7
            out[0] = self.staged[0]

    @nv.jit
    def fill(out, *, how):
        nv.kernel(grid=1, block=1)(lambda: how.body(out))()

    out, how = np.zeros(1, np.int32), Fill()
    for _ in range(4):
        fill(out, how=how)
    assert out[0] == 7 and len(traces) <= 2
