"""A peer: the Hopper GEMM that comes with JAX's Mosaic GPU.

JAX's calls cannot join a CUDA graph, so it is timed from the host, in turns with JAX's own call
of cuBLAS.
"""

from __future__ import annotations

import statistics
import time
from typing import Any

from nvdsl import settings
from nvdsl.errors import Error

_TURN_OPERATIONS = 2e13  # about 30 ms


def measure(size: int, rounds: int) -> tuple[float, float]:
    """Its seconds for one square product, and its speed-up over cuBLAS."""
    settings.override("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    from jax.experimental.pallas.ops.gpu import hopper_matmul_mgpu as mosaic

    along = mosaic.MatmulDimension
    config = mosaic.TuningConfig(
        *(128, 128, 64, 4), grid_minor_dim=along.M, grid_tile_width=8, cluster_dimension=along.M
    )
    options = {"xla_gpu_enable_triton_gemm": False}
    peer = jax.jit(lambda a, b: a @ b, compiler_options=options)
    own = jax.jit(lambda a, b: mosaic.matmul(a, b, None, config))
    a, b = (jax.random.normal(jax.random.key(seed), (size, size), "bfloat16") for seed in (0, 1))
    expected = peer(a, b).astype("float32")
    if not abs(own(a, b) - expected).max() <= 0.02 * abs(expected).max():
        raise Error("Mosaic GPU's result is wrong")

    def seconds(function: Any) -> float:
        calls, start = round(_TURN_OPERATIONS / (2 * size**3)), time.perf_counter()
        for _ in range(calls):
            result = function(a, b)
        result.block_until_ready()
        return (time.perf_counter() - start) / calls

    pairs = [(seconds(peer), seconds(own)) for _ in range(rounds + 2)][2:]
    return statistics.median(t for _, t in pairs), statistics.median(p / t for p, t in pairs)
