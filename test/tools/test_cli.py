"""The `nvdsl` command, as its user sees it: what it prints, and its exit status."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from nvdsl.cli.main import main
from nvdsl.compiler import cache, ptxas

SCRIPT = """
import sys
import numpy as np
import nvdsl as nv

fault = sys.argv[-1]

@nv.jit
def reverse(out):
    @nv.kernel(grid=1, block=64)
    def flip():
        tile, i = nv.shared((64, 32), nv.i32), nv.thread_id.x
        tile[i, 0] = i
        if fault != "--race":
            nv.sync_block()
        out[i] = tile[63 - i, 0]

    flip()

print("the script's own output")
out = np.zeros(64, "i4")
if fault == "--typo":
    revrese(out)
if fault != "--idle":
    reverse(out)
    reverse(out)
    assert out[0] == (0 if fault == "--wrong" else 63)
"""


@pytest.fixture
def nvdsl(tmp_path, monkeypatch, capsys):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)

    def run(line):
        with mock.patch.dict(os.environ):
            status = main(line.split())
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.mark.parametrize(
    ("option", "text", "tool"),
    [
        ("", "out[i] = ", None),
        ("--mlir", "gpu.launch ", None),
        ("--lowered", "gpu.func @flip", None),
        ("--nvvm", "llvm.func @flip", "ptxas"),
        ("--ptx", ".entry flip", "ptxas"),
        ("--sass", ".text.flip:", "nvdisasm"),
    ],
)
def test_show_prints_each_kernel_once_and_nothing_else(nvdsl, option, text, tool):
    if tool and not ptxas.find_tool(tool):
        pytest.skip(f"needs {tool}")
    done = nvdsl(f"show {option} script.py")
    assert (done.status, done.out.count(text)) == (0, 1)
    assert "own output" not in done.out and "own output" in done.err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("check --seeds 3 script.py", 0, "6 launches checked"),
        ("check script.py --race", 1, "script.py:13"),
        ("check script.py --wrong", 1, "AssertionError"),
        ("check script.py --typo", 2, "NameError"),
        ("check script.py --idle", 2, "nothing was checked"),
        ("show script.py --typo", 2, "NameError"),
        ("show script.py --idle", 2, "called no jit function"),
    ],
)
def test_exit_statuses(nvdsl, monkeypatch, line, status, message):
    monkeypatch.setenv("NVDSL_DEVICE", "cuda" if "check" in line else "sim")
    monkeypatch.setenv("MLIR_NVDSL_PRINT_IR", "1")
    done = nvdsl(line)
    assert done.status == status and message in done.err and "runpy" not in done.err


def test_check_lists_bank_conflicts(nvdsl):
    assert "tile[i, 0] = i" in nvdsl("check --banks script.py").out


def test_the_cache_is_cleared_of_nvdsls_files_alone(nvdsl, cache_dir):
    assert "0 entries" in nvdsl("cache").out
    nvdsl("check script.py")
    stranger = cache_dir / cache.FORMAT / "notes.txt"
    stranger.write_text("not nvdsl's")
    assert f"{cache_dir}: 1 entries" in nvdsl("cache").out
    assert nvdsl("cache clear").status == 0
    assert list(stranger.parent.iterdir()) == [stranger]


@pytest.mark.skipif(not ptxas.find_tool("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize(
    ("variable", "value", "status", "line"),
    [
        ("NVDSL_DEVICE", "sim", 0, "ok   simulator  ran a test kernel"),
        ("NVDSL_DEVICE", "gpu", 1, "FIX  settings   NVDSL_DEVICE is 'gpu'; it must be one of"),
        ("NVDSL_PTXAS", "absent", 1, "FIX  ptxas      NVDSL_PTXAS is 'absent'"),
        ("NVDSL_CACHE_DIR", "script.py/cache", 0, "set NVDSL_CACHE_DIR to a folder of your own"),
    ],
)
def test_doctor_says_what_to_fix(nvdsl, monkeypatch, variable, value, status, line):
    monkeypatch.setattr("nvdsl.runtime.cuda.driver.why_absent", lambda: "there is no driver")
    monkeypatch.setenv(variable, value)
    done = nvdsl("doctor")
    assert done.status == status and line in done.out
    assert "FIX  GPU        there is no driver" in nvdsl("doctor --gpu").out


@pytest.mark.gpu
def test_doctor_runs_a_kernel_on_the_gpu(nvdsl):
    done = nvdsl("doctor --gpu")
    assert done.status == 0 and done.out.count("ran a test kernel") == 2


def test_bench_is_handed_its_arguments(nvdsl, monkeypatch):
    suite = SimpleNamespace(main=mock.Mock(return_value=3))
    monkeypatch.setitem(sys.modules, "nvdsl.bench.suite", suite)
    assert nvdsl("bench --help gemm").status == 3
    suite.main.assert_called_once_with(["--help", "gemm"])


def test_a_missing_script_is_a_usage_error():
    command = [sys.executable, "-m", "nvdsl", "check", "absent.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "there is no file absent.py" in done.stderr
