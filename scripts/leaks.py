"""Check that 100,000 calls with changing shapes leave host and device memory flat.

It needs a GPU that nothing else is using, since the driver reports free memory for the whole card.
"""

import argparse
import gc
import os
import random
import sys
import time
from pathlib import Path

import cupy
import numpy as np

import nvdsl as nv
from nvdsl import kernels, timing

# nvdsl's memos of calls have filled by the end of the first half.
ALLOWED_HOST_MB, ALLOWED_DEVICE_MB = 4, 0


@nv.jit(dynamic=True)
def add(x, y, amount):
    @nv.kernel(grid=nv.cdiv(x.shape[0], 256), block=256)
    def kernel():
        i = nv.block_id.x * 256 + nv.thread_id.x
        if i < x.shape[0]:
            y[i] += x[i] * amount

    kernel()


@nv.jit(dynamic=True)
def add_through_scratch(x, y, amount):
    staged = nv.scratch(x.shape, x.dtype, zeroed=True)
    add(x, staged, amount)
    add(staged, y, 1.0)


def megabytes():
    cupy.cuda.Device().synchronize()
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    free, total = cupy.cuda.runtime.memGetInfo()
    return resident / 2**20, (total - free) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    calls = parser.parse_args().calls
    if not timing.gpu_name():
        return "This needs a Hopper GPU."
    ones = cupy.asarray(np.ones(1 << 20, "f4"))
    sums = cupy.zeros(1 << 20, "f4")
    halves, weights, products = (cupy.zeros(n, "f2") for n in (1 << 22, (64, 64), 1 << 22))
    queries, keys = cupy.zeros((1, 2, 4, 64), "f2"), cupy.zeros((1, 2, 1 << 13, 64), "f2")
    draw, added = random.Random(0).randrange, 0
    readings, start = [], time.perf_counter()

    for call in range(1, calls + 1):
        at, size, kind = draw(1 << 19), 1 + draw(1 << 14), call % 10
        if call % 100 == 0:
            add(np.ones(size, "f4"), np.ones(size, "f4"), 1.0)
        elif kind in (2, 3):
            rows = 20_000 + size
            a, out = (x[8 * (at // 4) :][: rows * 64].reshape(rows, 64) for x in (halves, products))
            kernels.gemm(a, weights, out)
        elif kind in (4, 5):
            cache = keys[:, :, at % 4096 :][:, :, : 2048 + size % 2048]
            kernels.attention(queries, cache, cache)
        else:
            function = add_through_scratch if kind == 1 else add
            function(ones[at : at + size], sums[at : at + size], 1.0)
            added += size
        if call % (calls // 10) == 0:
            readings.append(megabytes())
            host, device = readings[-1]
            seconds = time.perf_counter() - start
            print(f"{call:9,} calls {seconds:5.1f} s  host {host:7.1f} MB  GPU {device:7.1f} MB")

    assert sums.get().sum(dtype="f8") == added
    # A memo is emptied in part when it is full, so compare the peaks.
    host, device = np.max(readings[5:], axis=0) - np.max(readings[:5], axis=0)
    print(f"growth over the second half: host {host:.1f} MB, device {device:.1f} MB")
    return int(host > ALLOWED_HOST_MB or device > ALLOWED_DEVICE_MB)


if __name__ == "__main__":
    sys.exit(main())
