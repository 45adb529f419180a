"""Runs each *on_mock_driver.py in a process of its own, whose libcuda is the mock."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .mock_driver import SHIM


@pytest.mark.skipif(not shutil.which("cc"), reason="the mock driver needs a C compiler")
@pytest.mark.parametrize(
    "name", [f"{kind}on_mock_driver.py" for kind in ("", "library_", "torch_")]
)
def test_the_gpu_path_on_a_mock_driver(tmp_path, name):
    if "torch" in name:
        pytest.importorskip("torch")
    pytest.importorskip("cuda.bindings")
    library = tmp_path / "libcuda.so.1"
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(build, input=SHIM, text=True, check=True)
    tests = Path(__file__).with_name(name)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", tests],
        env={**os.environ, "MOCK_DRIVER": str(library)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
