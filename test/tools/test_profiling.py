"""Timelines, bank conflicts, and Python's lines in NVIDIA's tools."""

import json
import re
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl.compiler import ptxas
from nvdsl.compose import spans
from nvdsl.tools import profiling

from ..runtime.kernels import store

EXAMPLE = Path(__file__).parents[2] / "examples" / "timeline.py"
needs_ptxas = pytest.mark.skipif(not ptxas.find_tool("ptxas"), reason="needs ptxas")


@nv.jit(dynamic=True)
def two_kernels(out, turns):
    @nv.kernel(grid=(2, 2), block=256)
    def counts():
        total = 0
        with nv.Warpgroup(128, name="counter"), nv.span('all "$x^$"'):
            for i in nv.range(turns):
                with nv.span("turn"):
                    total += i
            if nv.thread_id.x == 128:
                out[2 * nv.block_id.y + nv.block_id.x] = total

    @nv.kernel(grid=1, block=4)
    def doubles():
        with nv.span("double"):
            out[nv.thread_id.x] *= 2

    counts()
    doubles()


def test_each_pass_is_recorded_on_its_own_track(device):
    out = np.zeros(4, "i4")
    with nv.timeline(blocks=3) as timeline:
        two_kernels(out, 5)
    assert out.tolist() == [20] * 4 and not timeline.dropped
    expected = {(1, "doubles", 0, 0, "warpgroup 0", "double"): 1}
    for block in range(3):
        track = 0, "counts", block, 1, "counter"
        expected |= {(*track, 'all "$x^$"'): 1, (*track, "turn"): 5}
    assert Counter(span[:6] for span in timeline.spans) == expected
    outer, *inner = timeline.spans[:6]
    times = [outer.start, *(time for span in inner for time in (span.start, span.end)), outer.end]
    assert times == sorted(times) and times[0] < times[-1]
    assert inner[0].line.text == 'with nv.span("turn"):'
    two_kernels(out, 2)
    assert out.tolist() == [2] * 4 and len(timeline.spans) == 19


def test_a_full_track_counts_what_it_dropped(device):
    with nv.timeline(blocks=1, capacity=3) as timeline:
        two_kernels(np.zeros(4, "i4"), 10)
    assert (len(timeline.spans), timeline.dropped) == (4, 8)
    assert "8 more spans did not fit" in str(timeline)


def test_a_host_loop_keeps_its_last_launch(device):
    @nv.jit
    def launches(out, count):
        total = 0  # it starts as an integer, so the loop is traced twice
        for left in nv.range(count, 0, -1):
            total += 0.5

            @nv.kernel(grid=1, block=1)
            def kernel():
                for _ in nv.range(left + 1):
                    with nv.span("turn"):
                        out[0] = total

            kernel()

    out = np.zeros(1, "f4")
    with nv.timeline() as timeline:
        launches(out, 4)
    assert (out[0], len(timeline.spans), timeline.dropped) == (2, 2, 0)


def test_nothing_is_recorded_without_spans_or_while_printing(monkeypatch, capsys):
    out = np.zeros(4, "i4")
    with nv.timeline() as timeline:
        nv.jit(store)(out, 3)
        monkeypatch.setenv("MLIR_NVDSL_PRINT_IR", "1")
        two_kernels(out, 2)
    assert out[0] == 3 and str(timeline) == "no spans were recorded"
    assert "gpu.launch" in capsys.readouterr().out


def test_clocks_that_wrap_and_differ_are_lined_up():
    records = np.zeros((2, spans.WARPGROUPS, 3, spans.WORDS), np.uint32)
    for block, (clock, timer) in enumerate([(2**32 - 100, 2**32 - 500), (7, 2**32 - 100)]):
        track = [[0, clock, clock, timer], [1025, clock + 500, clock + 2000, timer + 1000]]
        records[block, 0, :2] = np.array(track) % 2**32
    timeline = profiling.Timeline()
    timeline._add(spans.KernelSpans("k", {("s", None): 1}), records)
    assert [(span.start, span.end) for span in timeline.spans] == [(250, 1000), (650, 1400)]


def test_the_trace_and_the_picture(tmp_path):
    with nv.timeline(blocks=1) as timeline:
        two_kernels(np.zeros(4, "i4"), 2)
    timeline.save(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    names = [event["args"].get("name", event["name"]) for event in trace["traceEvents"]]
    assert names[:5] == ["counts, block 0", "counter", 'all "$x^$"', "turn", "turn"]
    first, *_, last = (event for event in trace["traceEvents"] if event["ph"] == "X")
    assert first["ts"] + first["dur"] < last["ts"] and trace["otherData"]["nvdsl_format"] == 1
    pytest.importorskip("matplotlib")
    timeline.draw(tmp_path / "picture.svg", launch=0)
    assert "block 0, counter" in (tmp_path / "picture.svg").read_text()
    with pytest.raises(nv.ArgumentError, match="the timeline has 2"):
        timeline.draw(tmp_path / "picture.svg", launch=2)


@needs_ptxas
def test_spans_cost_nothing_when_off(tmp_path):
    script, source, found = tmp_path / "script.py", EXAMPLE.read_text(), []
    matrix = np.empty((4096, 4096), bfloat16)
    without = re.sub(r"with nv\.span\(.*\):", "if True:", source)
    assert without != source
    for text in (source, without):
        script.write_text(text)
        found.append(runpy.run_path(script)["gemm"].compile(matrix, matrix.T, matrix).ptx)
    assert found[0] == found[1]


@pytest.mark.filterwarnings("error::nvdsl.PerformanceWarning")
def test_the_example(device, tmp_path):
    pytest.importorskip("matplotlib")
    timeline = runpy.run_path(EXAMPLE)["main"](tmp_path)
    assert {span.role for span in timeline.spans} == {"producer", "consumer 0", "consumer 1"}


@pytest.mark.gpu
def test_device_arrays_and_the_time_scale():
    cupy = pytest.importorskip("cupy")

    @nv.jit
    def sleeps(out):
        @nv.kernel(grid=1, block=32)
        def kernel():
            with nv.span("200 microseconds"):
                start = spans._register("globaltimer.lo")
                while spans._register("globaltimer.lo") - start < 200_000:
                    out[nv.thread_id.x] = 1

        kernel()

    with cupy.cuda.Stream(non_blocking=True), nv.timeline() as timeline:
        sleeps(cupy.zeros(32, "i4"))
    (span,) = timeline.spans
    assert span.end - span.start > 190_000


def test_bank_conflicts_are_counted_by_line_on_any_device(device):
    @nv.jit
    def transposes(out):
        @nv.kernel(grid=1, block=32)
        def kernel():
            tile = nv.shared((32, 32), nv.f32)
            tile[nv.thread_id.x, 0] = nv.thread_id.x
            out[nv.thread_id.x] = tile[nv.thread_id.x, 0] + 1

        kernel()

    out = np.zeros(32, "f4")
    with nv.count_bank_conflicts() as conflicts:
        transposes(out)
    assert out.tolist() == list(range(1, 33))
    assert re.search(r"32.0-way +31 extra passes .*\n +tile\[nv.thread_id.x, 0\] =", str(conflicts))


UNWRITTEN = """
import numpy as np, nvdsl as nv

@nv.jit
def reads_unwritten(out):
    unwritten = nv.scratch(32, nv.f32)
    @nv.kernel(grid=1, block=32)
    def kernel():
        out[nv.thread_id.x] = unwritten[nv.thread_id.x]  # line 9
    kernel()

reads_unwritten(np.zeros(32, "f4"))
"""


def run_under(tool, tmp_path, *options):
    program = ptxas.find_tool(tool) or pytest.skip(f"needs {tool}")
    (tmp_path / "script.py").write_text(UNWRITTEN)
    command = [program, *options, sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    return done.stdout + done.stderr


@pytest.mark.gpu
def test_compute_sanitizer_names_the_python_line(tmp_path):
    said = run_under("compute-sanitizer", tmp_path, "--tool=initcheck", "--print-limit=1")
    assert re.search(r"Uninitialized __global__ memory read.*\n.* in \S*script.py:9", said), said


@pytest.mark.gpu
def test_ncu_shows_the_python_line(tmp_path):
    page = "--page=source", "--print-source=cuda,sass"
    said = run_under("ncu", tmp_path, "--section=SourceCounters", "--clock-control=none", *page)
    if "ERR_NVGPUCTRPERM" in said:
        pytest.skip("this user may not read the GPU's counters")
    assert "script.py" in said and "out[nv.thread_id.x]" in said, said
