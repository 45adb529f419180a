"""Random programs give the same results, by the same steps, in a kernel and in Python."""

import runpy

import numpy as np
import pytest

import nvdsl as nv

from .helpers import run
from .programs import Writer

THREADS = 64
QUICK = 24


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(s, marks=pytest.mark.slow) for s in range(QUICK, 300))]
)
def test_a_random_program(device, tmp_path, seed):
    path = tmp_path / "generated.py"
    path.write_text(source := Writer(seed).module())
    in_python, in_kernel = (
        runpy.run_path(str(path), {"device_range": loop})["program"] for loop in (range, nv.range)
    )
    inputs = np.random.default_rng(seed).integers(-9, 10, (THREADS, 2), np.int32)
    expected = []
    for a, b in inputs.tolist():
        log = [0]
        expected.append([*in_python(log, a, b), *log])

    def body(inputs, out):
        t = nv.thread_id.x
        out[t, 0], out[t, 1] = in_kernel(out[t, 2:], *inputs[t])

    out = np.zeros((THREADS, 3), np.int32)
    run(body, inputs, out, threads=THREADS)
    assert out.tolist() == expected, source
