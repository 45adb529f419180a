"""Host time of one call with three arrays, beside CuPy's RawKernel.

    python scripts/launch.py

The target is a repeated call within 1.5x of RawKernel.
"""

import importlib.util
import itertools
import statistics
import sys
import time

import cupy

import nvdsl as nv
from nvdsl import kernels, timing

CALLS, ROUNDS, SIZE = 500, 21, 128  # few enough calls that the driver's queue never fills

RAW_ADD = """
extern "C" __global__ void add(const short* a, const short* b, short* out) {
    out[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
}
"""


@nv.jit
def add(a, b, out):
    @nv.kernel(grid=1, block=SIZE)
    def kernel():
        i = nv.thread_id.x
        out[0, i] = a[0, i] + b[0, i]

    kernel()


def seconds_per_call(function, args):
    cupy.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        function(*args)
    return (time.perf_counter() - start) / CALLS


def main():
    libraries = {"CuPy": [cupy.zeros((SIZE, SIZE), "float16") for _ in range(3)]}
    if importlib.util.find_spec("torch"):
        import torch

        libraries["torch"] = [torch.zeros(SIZE, SIZE, device="cuda").half() for _ in range(3)]

    raw = cupy.RawKernel(RAW_ADD, "add")
    contenders = {"RawKernel": (raw, ((1,), (SIZE,), tuple(libraries["CuPy"])))}
    for library, arrays in libraries.items():
        contenders[f"nv.jit, {library}"] = add, arrays
        contenders[f"kernels.gemm, {library}"] = kernels.gemm, arrays
        contenders[f"kernels.gemm, {library}, no out"] = kernels.gemm, arrays[:2]
    # More outputs than a function remembers, so that every call patches its arguments.
    outputs = itertools.cycle(cupy.zeros((8192, SIZE, SIZE), "float16"))
    contenders["nv.jit, CuPy, new address"] = (
        lambda a, b: add(a, b, next(outputs)),
        libraries["CuPy"][:2],
    )

    times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, (function, args) in contenders.items():
            times[name].append(seconds_per_call(function, args))
    print(f"Host time of a call on {timing.gpu_name()}")
    for name, samples in times.items():
        pairs = zip(samples, times["RawKernel"], strict=True)
        ratio = statistics.median(own / peer for own, peer in pairs)
        print(f"  {name:32}{statistics.median(samples) * 1e6:7.2f} us {ratio:6.2f}x")


if __name__ == "__main__":
    if timing.gpu_name() is None:
        sys.exit("This benchmark needs a Hopper GPU.")
    main()
