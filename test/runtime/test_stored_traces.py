"""A new process takes the library's traces from the disk cache, but only where they still hold."""

import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import kernels
from nvdsl.call.stored_traces import Traced, load_or_trace
from nvdsl.kernels import operands
from nvdsl.kernels.gallery import gemm as tiled
from nvdsl.kernels.matmul import api

EACH_KERNEL = """
import hashlib
import numpy as np
from ml_dtypes import float8_e4m3fn
from nvdsl import kernels
from nvdsl.lang import entry

traces, trace = [], entry.trace
entry.trace = lambda *args, **keywords: traces.append(1) or trace(*args, **keywords)
x = np.random.default_rng(0).normal(size=(1, 1, 16, 64)).astype(np.float16)
a, ones = x[0, 0], np.ones(16, np.float32)
small = a.astype(float8_e4m3fn)
results = [
    kernels.gemm(a, a.T),
    kernels.gemm(a.astype("f4"), a.T.astype("f4")),
    kernels.scaled_gemm(small, small.T, ones, ones),
    kernels.attention(x, x, x),
    kernels.softmax(a),
    kernels.rms_norm(a, a[0]),
    kernels.conv2d(x, x.reshape(16, 1, 1, 64)),
]
print(len(traces), hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest())
"""


def test_a_second_process_traces_nothing(device, cache_dir):
    command = [sys.executable, "-c", EACH_KERNEL]
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert int(first[0]) >= 7
    assert second == ["0", first[1]]


def was_traced(inputs, card=None, function=operands.copy):
    traces, traced = [], Traced(b"module", True)
    assert load_or_trace(function, inputs, card, lambda: traces.append(1) or traced) == traced
    return bool(traces)


def test_a_hit_needs_the_same_function_inputs_and_card(cache_dir):
    cards = [SimpleNamespace(uuid=u, multiprocessors=n) for u, n in ((1, 132), (2, 132), (1, 64))]
    calls = [
        *[({"n": n},) for n in (0, 0.0, -0.0, False, None, (0,), nv.i8, nv.u8)],
        *[({"n": 0}, card) for card in cards],
        ({"n": 0}, None, operands.clear),
    ]
    assert all(was_traced(*call) for call in calls)
    assert not any(was_traced(*call) for call in calls)


def test_a_users_function_is_always_traced(cache_dir):
    assert was_traced((), function=was_traced) and was_traced((), function=was_traced)


@dataclass(frozen=True)
class Times:
    factor: int

    def __call__(self, tile):
        return tile * self.factor * FACTOR


FACTOR = 1


@pytest.mark.parametrize("epilogue", [lambda tile: tile * FACTOR, Times(1)])
def test_a_users_epilogue_is_always_traced(epilogue, cache_dir, monkeypatch):
    a = np.ones((8, 8), np.float16)
    for factor in (2, 3):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        monkeypatch.setattr(api, "launch", nv.jit(api.launch.__wrapped__, dynamic=True))
        assert (kernels.gemm(a, a, epilogue=epilogue) == 8 * factor).all()


def test_a_stored_trace_is_still_told_apart_by_alignment(cache_dir):
    a, b = np.ones((128, 72), np.float16), np.ones((64, 256), np.float16)
    out = np.zeros((128, 256), np.float16)
    nv.jit(tiled.gemm.__wrapped__).compile(a[:, :64], b, out)
    gemm = nv.jit(tiled.gemm.__wrapped__)
    aligned, shifted = (gemm.compile(a[:, i : i + 64], b, out).mlir for i in (0, 2))
    assert aligned != shifted
