"""Time and memory to simulate and check the tuned GEMM, and how they grow with the work.

    python scripts/simulator.py

The targets: 512x256x1024 within 10 s and 1 GB on two cores, and growth that is at most linear.
Each size runs in its own process, so that its peak memory is its own. Times are CPU time, and
the first call includes tracing and lowering.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

SIZES = [(512, 256, 1024), (5120, 256, 1024), (512, 256, 10240)]


def measure(m, n, k):
    import numpy as np
    from ml_dtypes import bfloat16

    from nvdsl import kernels

    rng = np.random.default_rng(0)
    a = rng.integers(-2, 3, (m, k), np.int8).astype(bfloat16)
    b = rng.integers(-2, 3, (n, k), np.int8).astype(bfloat16).T
    seconds = []
    for _ in range(2):
        start = time.process_time()
        c = kernels.gemm(a, b)
        seconds.append(time.process_time() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    np.testing.assert_array_equal(c, (a.astype(np.float32) @ b.astype(np.float32)).astype(bfloat16))
    work = m * n * k // np.prod(SIZES[0])
    print(
        f"| {m}×{n}×{k} | {work}× | {seconds[0]:.2f} s | {seconds[1]:.2f} s | {megabytes:.0f} MB |"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(int, sys.argv[1:]))
    else:
        print("| M×N×K | Work | First call | Second call | Peak memory |", flush=True)
        print("|---|---|---|---|---|", flush=True)
        for size in SIZES:
            with tempfile.TemporaryDirectory() as cache:
                environment = os.environ | {"NVDSL_DEVICE": "sim", "NVDSL_CACHE_DIR": cache}
                command = [sys.executable, __file__, *map(str, size)]
                subprocess.run(command, env=environment, check=True)
