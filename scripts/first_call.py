"""A GEMM's first call in a new process: the library's, the gallery's and Triton's.

    python scripts/first_call.py

The targets: a cold call within 1.5x of Triton's for a TMA GEMM of the same tile, and a call from
a warm cache within 0.3x of a cold one. Imports are left out, and each tool first runs a small
kernel, so that neither is charged for starting up. Triton's time includes the C launcher that it
builds for each new list of argument types.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import nvdsl as nv
from nvdsl import kernels, timing
from nvdsl.kernels.gallery.gemm import gemm as tile_gemm
from nvdsl.kernels.matmul.choice import rule_for

SIZE, ROUNDS = 4096, int(os.environ.get("ROUNDS", 3))


def start_nvdsl():
    nv.jit(lambda: nv.kernel(grid=1, block=32)(lambda: None)())()
    return kernels.gemm


def start_tile():
    start_nvdsl()
    return tile_gemm


def start_triton():
    from nvdsl.bench import triton_gemm

    config = rule_for(True, True, False).choose(SIZE, SIZE, SIZE, 1, nv.multiprocessors()).tiling
    tile = config.rows, 1 << config.columns.bit_length() - 1
    small = torch.zeros(64, 64, device="cuda", dtype=torch.bfloat16)
    triton_gemm.gemm(small, small.T, small.clone(), triton_gemm.TritonConfig(64, 16))
    return lambda a, b, out: triton_gemm.gemm(a, b, out, triton_gemm.TritonConfig(*tile))


def first_call(tool):
    a, b, out = torch.zeros(3, SIZE, SIZE, device="cuda", dtype=torch.bfloat16)
    gemm = {"nvdsl": start_nvdsl, "tile": start_tile, "Triton": start_triton}[tool]()
    start = time.perf_counter()
    gemm(a, b.T, out)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def one_round():
    with tempfile.TemporaryDirectory() as folder:
        caches = {"NVDSL_CACHE_DIR": f"{folder}/nvdsl", "TRITON_CACHE_DIR": f"{folder}/triton"}
        return [
            float(
                subprocess.check_output([sys.executable, __file__, tool], env=os.environ | caches)
            )
            for tool in ("nvdsl", "nvdsl", "tile", "Triton")
        ]


if __name__ == "__main__":
    if timing.gpu_name() is None:
        sys.exit("This benchmark needs a Hopper GPU.")
    if sys.argv[1:]:
        print(first_call(sys.argv[1]))
    else:
        rounds = [one_round() for _ in range(ROUNDS)]
        cold, warm, tiled, triton = map(statistics.median, zip(*rounds, strict=True))
        print(f"Triton, cold {triton:.3f} s")
        print(f"nvdsl, cold  {cold:.3f} s, {cold / triton:.2f}x Triton")
        print(f"nvdsl, warm  {warm:.3f} s, {warm / cold:.2f}x cold")
        print(f"tile, cold   {tiled:.3f} s, {tiled / triton:.2f}x Triton")
