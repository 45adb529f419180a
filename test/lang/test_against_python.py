"""Random programs give the same results, by the same steps, in a kernel and in Python."""

import runpy

import numpy as np
import pytest

import nvdsl as nv

from .helpers import run
from .programs import CELLS, DTYPES, Writer

THREADS = 64
QUICK = 2 * len(DTYPES)


def typed_inputs(dtype, random):
    """Integers cover their whole range. The last two floats bound the others."""
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        return random.integers(limits.min, limits.max, (THREADS, 4), dtype.numpy, endpoint=True)
    if dtype is nv.bool_:
        return random.random((THREADS, 4)) < 0.5
    values = random.uniform(-9, 9, (THREADS, 4))
    values[:, 2:] = -48, 48
    return values.astype(dtype.numpy)


@pytest.mark.parametrize(
    "seed", [*range(QUICK), *(pytest.param(s, marks=pytest.mark.slow) for s in range(QUICK, 600))]
)
def test_a_random_program(device, tmp_path, seed):
    path = tmp_path / "generated.py"
    path.write_text(source := (writer := Writer(seed)).module())
    in_python, in_kernel = (
        runpy.run_path(str(path), {"device_range": loop})["program"] for loop in (range, nv.range)
    )
    random = np.random.default_rng(seed)
    inputs = random.integers(-9, 10, (THREADS, 2), np.int32)
    cells = random.integers(0, 61, (THREADS, CELLS), np.int32)
    typed = typed_inputs(writer.dtype, random)
    expected, expected_cells, expected_typed = [], cells.copy(), typed.copy()
    with np.errstate(over="ignore"):
        for t, (a, b) in enumerate(inputs.tolist()):
            log = [0]
            expected.append([*in_python(log, expected_cells[t], expected_typed[t], a, b), *log])

    def body(inputs, cells, typed, out):
        t = nv.thread_id.x
        out[t, 0], out[t, 1] = in_kernel(out[t, 2:], cells[t], typed[t], *inputs[t])

    out = np.zeros((THREADS, 3), np.int32)
    run(body, inputs, cells, typed, out, threads=THREADS)
    assert out.tolist() == expected, source
    assert cells.tolist() == expected_cells.tolist(), source
    assert typed.tolist() == expected_typed.tolist(), source
