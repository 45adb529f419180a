"""Faults that take a second process, or a real GPU, to show."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nvdsl as nv
from nvdsl.compiler import cache

from .kernels import axpy, store
from .test_disk_cache import was_built

HELPER = """
SCALE = {scale}

def combine(x, shift):
    return x * SCALE {sign} shift
"""
# Each case changes one thing. All but the first two leave the files, and so the lines, as they are.
SCRIPT = """
import sys, numpy as np, nvdsl as nv
import helper

def result(shift, dtype, step):
    @nv.jit
    def function(x, out):
        @nv.kernel(grid=1, block=1)
        def kernel():
            out[0] = helper.combine(x[1], shift)
        kernel()

    out = np.zeros(1, "f4")
    function(np.arange(1, 5, dtype=dtype)[::step][:2], out)
    return int(out[0])

print(*(result(*case) for case in eval(sys.argv[1])))
"""


def test_another_process_never_gets_a_stale_binary(device, cache_dir, tmp_path):
    def results(cases, scale=10, sign="+"):
        (tmp_path / "helper.py").write_text(HELPER.format(scale=scale, sign=sign))
        command = [sys.executable, "-B", "script.py", repr(cases)]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    (tmp_path / "script.py").write_text(SCRIPT)
    first = (1, "f4", 1)
    assert results([first]) == ["21"]
    assert results([(2, "f4", 1), (1, "i4", 1), (1, "f4", 2), first]) == ["22", "21", "31", "21"]
    assert results([first], scale=20) == ["41"]
    assert results([first], sign="-") == ["19"]


def test_a_call_survives_truncated_entries(device, cache_dir):
    for _ in range(2):
        out = np.zeros(1, "i4")
        nv.jit(store)(out, 7)
        assert out[0] == 7 and cache.entries()
        for _, size, path in cache.entries():
            os.truncate(path, size // 2)


WRITER = """
import os, resource, signal, sys
from nvdsl.compiler import cache
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
print(len(cache.cached(["full"], lambda: os.urandom(9000))), len(cache.entries()), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the next write that passes the limit is fatal
cache.cached(["killed"], lambda: os.urandom(9000))
"""


def test_a_full_disk_and_a_writer_killed_half_way(cache_dir):
    done = subprocess.run([sys.executable, "-B", "-c", WRITER], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("9000 0\n", -signal.SIGXFSZ)
    ((_, size, path),) = cache.entries()
    assert size == 1000 and path.endswith(".tmp")
    assert [was_built("killed"), was_built("killed")] == [True, False]
    cache.clear()
    assert not os.path.exists(path)


def test_an_entry_is_never_unpickled(cache_dir, tmp_path):
    class Marks:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    was_built()
    ((_, _, path),) = cache.entries()
    cache._write(Path(path), pickle.dumps(Marks()))  # with a right checksum
    assert was_built() and not (tmp_path / "unpickled").exists()


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@nv.jit
def copy_matrix(x, out):
    @nv.kernel(grid=1, block=x.shape)
    def kernel():
        out[nv.thread_id.x, nv.thread_id.y] = x[nv.thread_id.x, nv.thread_id.y]

    kernel()


@pytest.mark.gpu
def test_views_of_device_arrays_at_one_address_are_told_apart(cupy):
    host = np.arange(64, dtype="f4").reshape(8, 8)
    x, out = cupy.asarray(host), cupy.zeros((4, 4), "f4")
    views = [
        lambda x, xp: x[:4, :4],
        lambda x, xp: x[:4, :4].T,
        lambda x, xp: x[:4, ::2],
        lambda x, xp: x[3::-1, :4],
        lambda x, xp: xp.broadcast_to(x[0, :4], (4, 4)),
        lambda x, xp: x[1:5, 3:7],
    ]
    for view in views * 3:  # by the full path, from a template, and as a repeat
        copy_matrix(view(x, cupy), out)
        np.testing.assert_array_equal(out.get(), view(host, np))


@pytest.mark.gpu
def test_a_dynamic_function_widens_for_an_array_past_two_to_the_31(cupy):
    @nv.jit(dynamic=True)
    def number_rows(x):
        @nv.kernel(grid=nv.cdiv(x.shape[0] * x.shape[1], 1024), block=1024)
        def kernel():
            row, column = divmod(nv.block_id.x * 1024 + nv.thread_id.x, x.shape[1])
            if row < x.shape[0]:
                x[row, column] = row % 127 + 1

        kernel()

    for rows in (3, 2**15 + 3):
        x = cupy.zeros((rows, 2**16 + 1), "i1")
        number_rows(x)
        for row in (0, rows // 2, rows - 4 if rows > 4 else 1, rows - 1):
            assert (x[row].get() == row % 127 + 1).all()


@pytest.mark.gpu
def test_a_cupy_side_stream_sees_its_producer(cupy):
    @nv.jit
    def slowly_fill(x, turns):
        @nv.kernel(grid=1, block=32)
        def kernel():
            value = x[nv.thread_id.x]
            for _ in nv.range(turns):
                value = value * 0.5 + 1.5
            x[nv.thread_id.x] = value

        kernel()

    x, y, function = cupy.zeros(32, "f4"), cupy.zeros(32, "f4"), nv.jit(axpy)
    function(x, y, 1.0)  # remembered on the default stream
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        slowly_fill(x, 2_000_000)
        function(x, y, 1.0)
        assert y.tolist() == [3] * 32


@pytest.mark.gpu
def test_the_gpu_is_usable_after_running_out_of_memory():
    @nv.jit
    def with_scratch(out, size):
        store(nv.scratch(size, nv.i32), 1)
        store(out, 1)

    out = np.zeros(1, "i4")
    with pytest.raises(nv.DeviceError, match="out of memory.*empty_cache"):
        with_scratch(out, 2**44)
    assert out[0] == 0
    with_scratch(out, 4)
    assert out[0] == 1


FORKS = """
import os, numpy as np, cupy, nvdsl as nv
from kernels import store

function, out = nv.jit(store), cupy.zeros(1, "i4")
function(out, 1)
if not os.fork():
    for array in (out, np.zeros(1, "i4")):  # a remembered call, and a new one
        try:
            function(array, 1)
        except nv.DeviceError as error:
            print("spawn" in str(error), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.gpu
def test_a_child_forked_after_cuda_started_is_told_to_spawn(cupy):
    command = [sys.executable, "-c", FORKS]
    output = subprocess.check_output(command, cwd=Path(__file__).parent, text=True, timeout=120)
    assert output.split() == ["True", "True"]
