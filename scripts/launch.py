"""Host time of a call, beside torch's for an extent that is new, and CuPy's for a repeat.

    python scripts/launch.py

Each row gives the median of alternating rounds, and the most that its ratio may be.
"""

import itertools
import random
import statistics
import sys
import time

import cupy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import nvdsl as nv
from nvdsl import kernels, timing

CALLS, ROUNDS, SIZE = 100, 21, 128  # few enough calls that the driver's queue never fills
NEW = CALLS * ROUNDS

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


@nv.jit(dynamic=True)
def scale(x, factor):
    @nv.kernel(grid=nv.cdiv(x.shape[0], 256), block=256)
    def kernel():
        i = nv.block_id.x * 256 + nv.thread_id.x
        if i < x.shape[0]:
            x[i] *= factor

    kernel()


def with_new_extents(own, peer, arguments, first):
    """Both sides get each extent once. Those between them compile whatever kernels are needed."""
    extents = list(range(first, first + NEW + NEW // 20))
    for extent in extents[::21]:
        own(*arguments(extent))
        peer(*arguments(extent))
    del extents[::21]
    random.Random(0).shuffle(extents)
    calls = list(map(arguments, extents))
    return (own, iter(calls)), (peer, iter(calls))


def repeated(own, arrays):
    raw = cupy.RawKernel(RAW_ADD, "add")
    launch = (1,), (SIZE,), tuple(cupy.zeros((SIZE, SIZE), "float16") for _ in range(3))
    for _ in range(5):
        own(*arrays)
        raw(*launch)
    return (own, itertools.repeat(arrays)), (raw, itertools.repeat(launch))


def rows():
    def halves(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.float16)

    x, q, cache = (
        torch.ones(1 << 14, device="cuda"),
        halves(1, 8, 1, 128),
        halves(2, 1, 8, 4096, 128),
    )
    a, weights = halves(4096, 1024), halves(1024, 1024).T
    yield (
        "elementwise, new extent / mul_",
        2.5,
        with_new_extents(scale, torch.Tensor.mul_, lambda n: (x[:n], 1.0), 1000),
    )
    yield (
        "attention, new length / flash",
        1.6,
        with_new_extents(
            kernels.attention, scaled_dot_product_attention, lambda n: (q, *cache[..., :n, :]), 100
        ),
    )
    yield (
        "gemm, new M / torch.mm",
        1.25,
        with_new_extents(kernels.gemm, torch.mm, lambda m: (a[:m], weights), 1000),
    )
    libraries = {
        "CuPy": [cupy.zeros((SIZE, SIZE), "float16") for _ in range(3)],
        "torch": [halves(SIZE, SIZE) for _ in range(3)],
    }
    for library, arrays in libraries.items():
        yield f"nv.jit, repeated, {library} / RawKernel", 1.25, repeated(add, arrays)
        yield f"gemm, repeated, {library} / RawKernel", 1.25, repeated(kernels.gemm, arrays)
        yield f"the same, allocating, {library}", None, repeated(kernels.gemm, arrays[:2])


def microseconds(function, calls):
    batch = list(itertools.islice(calls, CALLS))
    torch.cuda.synchronize()
    start = time.perf_counter()
    for args in batch:
        function(*args)
    return (time.perf_counter() - start) / len(batch) * 1e6


def report(prepared):
    print(f"Host time of a call on {timing.gpu_name()}, in microseconds")
    for name, most, sides in prepared:
        pairs = [[microseconds(*side) for side in sides] for _ in range(ROUNDS)]
        own, peer = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(ours / theirs for ours, theirs in pairs)
        target = f"(at most {most})" if most else ""
        print(f"  {name:40}{own:7.2f}{peer:8.2f}{ratio:7.2f}x {target}", flush=True)


if __name__ == "__main__":
    if timing.gpu_name() is None:
        sys.exit("This benchmark needs a Hopper GPU.")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        report(list(rows()))
