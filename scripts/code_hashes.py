"""Hash the code of the chapters' and the library's kernels, to prove that a change left it alone.

    python scripts/code_hashes.py > before.txt     # then refactor
    python scripts/code_hashes.py | diff before.txt -

Each line has a kernel's name, the hash of its PTX without source lines, and that of its machine
code. Both stay equal when files move and lines shift. No GPU is needed.
"""

import argparse
import contextlib
import functools
import hashlib
import io
import os
import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
from elftools.elf.elffile import ELFFile
from ml_dtypes import bfloat16, float8_e4m3fn

import nvdsl as nv
from nvdsl import kernels

CHAPTERS = Path(__file__).resolve().parent.parent / "chapters"
SOURCE_LINES = re.compile(r"^\s*(\.loc|\.file|//|\$L__(tmp|func_)\w+:).*\n", re.MULTILINE)


def array(*shape, dtype=bfloat16):
    return np.empty(shape, dtype)  # never touched, so it takes no memory


def library_calls():
    call, f32, fp8 = functools.partial, np.float32, float8_e4m3fn
    for m, n, k in [(4096,) * 3, (1024,) * 3, (512,) * 3, (16, 4096, 4096), (250, 216, 27064)]:
        yield f"gemm {m}x{n}x{k}", call(kernels.gemm, array(m, k), array(n, k).T)
    a, b, row = array(4096, 1024), array(1024, 1024), array(1024)
    yield "gemm epilogue", call(kernels.gemm, a, b, epilogue=lambda t, x: t + x, extras=[row])
    yield "gemm f32", call(kernels.gemm, array(2048, 2048, dtype=f32), array(2048, 2048, dtype=f32))
    yield "gemm_layernorm", call(kernels.gemm_layernorm, a, b, row, row)
    yield "rms_norm", call(kernels.rms_norm, a, row)
    for columns in (1024, 50257):
        yield f"softmax {columns}", call(kernels.softmax, array(4096, columns))
    for d, causal in [(64, False), (128, False), (128, True), (256, True)]:
        qkv = [array(2, 16, 4096, d) for _ in "qkv"]
        yield f"attention d={d} causal={causal}", call(kernels.attention, *qkv, causal=causal)
    a, scale, weights = (
        array(4096, 4096, dtype=fp8),
        array(4096, dtype=f32),
        array(8, 4096, 4096, dtype=fp8),
    )
    for fast in (False, True):
        yield f"scaled_gemm fast={fast}", call(kernels.scaled_gemm, a, a.T, scale, scale, fast)
    groups = weights.transpose(0, 2, 1), array(8, dtype=np.int32), scale, array(8, 4096, dtype=f32)
    yield "grouped_gemm", call(kernels.grouped_gemm, a, *groups)
    for channels, dtype in [(256, bfloat16), (3, bfloat16), (64, f32)]:
        x, w = array(16, 56, 56, channels, dtype=dtype), array(256, 3, 3, channels, dtype=dtype)
        yield f"conv2d {channels} {np.dtype(dtype)}", call(kernels.conv2d, x, w, padding=1)
    x, w = array(16, 28, 28, 128), array(128, 3, 3, 64)
    yield "conv2d_transpose", call(kernels.conv2d_transpose, x, w, stride=2)


def chapter_calls():
    for path in sorted(CHAPTERS.rglob("[0-9]*.py")):
        name = str(path.relative_to(CHAPTERS.parent))
        yield name, functools.partial(runpy.run_path, str(path), run_name="__main__")


def compiled_by(call):
    """The kernels that `call` would have launched."""
    built = []

    def compile_instead(function, *args, **keywords):
        built.extend(function.compile(*args, **keywords).kernels)

    with mock.patch.object(type(nv.jit(array)), "__call__", compile_instead):
        with contextlib.redirect_stdout(io.StringIO()):
            call()
    return built


def hashes(kernel):
    sections = ELFFile(io.BytesIO(kernel.cubin)).iter_sections()
    machine_code = b"".join(each.data() for each in sections if each.name.startswith(".text"))
    ptx = SOURCE_LINES.sub("", kernel.ptx).encode()
    return [hashlib.sha256(code).hexdigest()[:16] for code in (ptx, machine_code)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="only the lines that match this")
    pattern = parser.parse_args().pattern
    os.environ["MLIR_NVDSL_PRINT_IR"] = "1"  # so that the chapters check no results
    for name, call in [*library_calls(), *chapter_calls()]:
        if re.search(pattern, name):
            for kernel in compiled_by(call):
                print(f"{name}: {kernel.name}", *hashes(kernel), flush=True)


if __name__ == "__main__":
    main()
