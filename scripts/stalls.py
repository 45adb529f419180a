"""Count the calls that wait for the compiler, when one matrix of weights meets random token counts.

python scripts/stalls.py [--precompile] [N K]
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import torch

import nvdsl as nv
from nvdsl import kernels

CALLS, MOST_TOKENS = 300, 8192


def main(cache):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape", type=int, nargs="*", default=[4096, 4096], help="N and K")
    parser.add_argument("--precompile", action="store_true", help="call nv.precompile first")
    options = parser.parse_args()
    n, k = options.shape
    x, w = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (MOST_TOKENS, n))

    def seconds(call, *args):
        start = time.perf_counter()
        call(*args)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def layer(tokens):
        return kernels.gemm(x[:tokens], w.T)

    if options.precompile:
        print(f"precompiling took {seconds(nv.precompile, layer, range(1, MOST_TOKENS + 1)):.1f} s")
    draw = random.Random(0)
    stalls, others = [], []
    for _ in range(CALLS):
        stored = set(cache.rglob("*"))  # every trace and every cubin adds a file
        taken = seconds(layer, round(MOST_TOKENS ** draw.random()))
        (stalls if set(cache.rglob("*")) - stored else others).append(taken)
    print(f"{len(stalls)} of {CALLS} calls waited for the compiler, for {sum(stalls):.1f} s in all")
    print(f"the longest of the others took {max(others) * 1e3:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["NVDSL_CACHE_DIR"] = empty_cache
        main(Path(empty_cache))
