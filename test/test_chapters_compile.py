"""Every chapter builds down to a cubin, with no spill and no serialised wgmma. lit runs them."""

import runpy
import warnings
from pathlib import Path

import pytest

import nvdsl as nv
from nvdsl.call.jit import Jit

CHAPTERS = Path(__file__).resolve().parent.parent / "chapters"


@pytest.mark.parametrize("path", sorted(CHAPTERS.rglob("[0-9]*.py")), ids=lambda path: path.stem)
def test_a_chapter_compiles(path, monkeypatch):
    built = []

    def compile_instead(function, *args, **keywords):
        built.extend(function.compile(*args, **keywords).kernels)

    monkeypatch.setenv("MLIR_NVDSL_PRINT_IR", "1")
    monkeypatch.setattr(Jit, "__call__", compile_instead)
    with warnings.catch_warnings():
        warnings.simplefilter("error", nv.PerformanceWarning)
        runpy.run_path(str(path), run_name="__main__")
    assert built
    for kernel in built:
        assert kernel.cubin.startswith(b"\x7fELF")
        assert f".entry {kernel.name}(" in kernel.ptx
