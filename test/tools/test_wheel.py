"""A new user's first steps, from a built wheel installed outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_an_installed_wheel(tmp_path):
    """The dependencies are borrowed from this environment, to save a gigabyte."""
    source, home, work = (tmp_path / name for name in ("source", "venv", "work"))
    shutil.copytree(ROOT / "nvdsl", source / "nvdsl", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, source)
    for name in ("chapters", "examples"):
        shutil.copytree(ROOT / name, work / name)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python, nvdsl, pip = home / "bin/python", home / "bin/nvdsl", [sys.executable, "-m", "pip"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    shutil.rmtree(source)
    venv.create(home, symlinks=True)
    run(*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"))
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    assert run(python, "-c", "import nvdsl; print(nvdsl.__file__)").startswith(str(packages))
    shipped = {path.relative_to(packages) for path in (packages / "nvdsl").rglob("*")}
    wanted = {path.relative_to(ROOT) for path in (ROOT / "nvdsl").rglob("*")}
    assert not {path for path in wanted - shipped if "__pycache__" not in path.parts}
    assert "FIX" not in run(nvdsl, "doctor")
    assert "PASS" in run(nvdsl, "check", "chapters/06_warp_specialised_gemm.py")
    assert "wgmma.mma_async" in run(nvdsl, "show", "--ptx", "chapters/04_wgmma_tile.py")
    assert "linear.0.cubin" in run(python, "examples/shipping/export.py", "out", "--rows", "16")
    assert "usage" in run(nvdsl, "bench", "--help")
