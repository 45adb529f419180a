"""A library function's binding does what its Python would. test_mock_driver.py starts these."""

import functools
import math
import os
import random
from collections import defaultdict

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import arrays, kernels
from nvdsl.call import replay
from nvdsl.call.interception import intercepted
from nvdsl.runtime.build import Build
from nvdsl.runtime.cuda.sites import Site

from . import mock_driver
from .mock_driver import DeviceArray, Driver
from .test_jit import count_calls

mock_driver.install(os.environ["MOCK_DRIVER"])
MEMORY = np.zeros(1 << 24, "f2")
launches = []


@pytest.fixture
def outcome(monkeypatch):
    """Gives a call's launches, or its refusal. Nothing is compiled."""

    def prepare(site, stream, *values):
        return lambda: not launches.append((hash(site.kernel.source), values))

    monkeypatch.setenv("NVDSL_DEVICE", "cuda")
    monkeypatch.setattr(Site, "prepare", prepare)
    monkeypatch.setattr(Build, "functions", lambda *_: defaultdict(int))
    monkeypatch.setattr("nvdsl.runtime.cuda.queues.StreamQueue.allocate", lambda *_: 1 << 40)
    for name in ("free", "fill", "copy"):
        monkeypatch.setattr(f"nvdsl.runtime.cuda.queues.StreamQueue.{name}", lambda *_: None)
    monkeypatch.setattr(Driver, "launches", [])

    def run(function, *args, **keywords):
        launches.clear()
        try:
            result = function(*args, **keywords)
        except nv.Error as error:
            return error.message
        return [*launches], result

    return run


def in_full(function):
    def call(*args, **keywords):
        with intercepted(lambda called, args, keywords: called(*args, **keywords)):
            return function(*args, **keywords)

    return call


def as_library(function):
    function.__module__ = "nvdsl.kernels"
    return nv.replay(function)


def view(start, *shape, pitch=None):
    *outer, width = shape
    whole = MEMORY[start:][: math.prod(outer) * (pitch or width)]
    return DeviceArray(whole.reshape(*outer, pitch or width)[..., :width])


@nv.jit(dynamic=True)
def mark(x, out, count, *, choice):
    @nv.kernel(grid=1 + int.from_bytes(repr(choice).encode()) % 9973, block=1)
    def kernel():
        out[0, 0] = x[0, 0] + count

    kernel()


@functools.cache
def cached_choice(bucket):
    return bucket, bucket + 1


QUESTIONS = {
    "a comparison": lambda x, out: x.shape[0] > 20,
    "a truth value": lambda x, out: 1 if x.shape[0] % 3 else 2,
    "membership": lambda x, out: (7 in x.shape, x.shape[0] in range(0, 40, 8)),
    "a cache": lambda x, out: cached_choice(x.shape[0].bit_length()),
    "an index": lambda x, out: "abc"[x.shape[0] // 16],
    "floats": lambda x, out: min(range(1, 4), key=lambda n: abs(x.shape[0] / n - 9.5)),
    "math": lambda x, out: (math.gcd(x.strides[0], 4), math.ceil(x.shape[0] / 20)),
    "a class": lambda x, out: isinstance(x.shape[0], int) and nv.cdiv(x.shape[0], 32) == 1,
    "addresses": lambda x, out: (x.address % 16 == 0, arrays.overlap(x, out)),
    "text": lambda x, out: f"{x.shape[0] > 20}",
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_each_question_of_a_number_becomes_a_test(outcome, question):
    runs, draw, ask = [], random.Random(0).randrange, QUESTIONS[question]

    @as_library
    def function(x, out, offset):
        runs.append(None)
        found, result = arrays.describe(x), arrays.describe(out)
        if found.shape != result.shape:
            raise nv.ArgumentError(f"the shapes {found.shape} and {result.shape} differ")
        mark(x, out, found.shape[0] * 2**26 - offset, choice=ask(found, result))
        return out

    for _ in range(300):
        rows, pitch = 1 + draw(40), 8 + draw(2)
        x, out = (
            view(draw(3) * 4, rows, 8, pitch=pitch),
            view(draw(9) * 512, rows + draw(20) // 19, 8),
        )
        args = x, out, draw(30) // 29
        assert outcome(function, *args) == outcome(in_full(function), *args)
    if question not in ("math", "text"):  # which pin the length, and give no binding
        assert len(runs) < 300 + 200


def test_a_function_that_looks_past_the_description_is_never_bound(outcome):
    @as_library
    def function(x, out):
        mark(x, out, getattr(x, "strides", [0])[0], choice=None)

    for pitch in range(8, 20):
        args = view(0, 4, 8, pitch=pitch), view(512, 4, 8)
        assert outcome(function, *args) == outcome(in_full(function), *args)


def gemm_call(n, start, odd):
    a, b, out = view(start, n, 64, pitch=64 + odd), view(1 << 20, 64, 64), view(2 << 20, n, 64)
    return kernels.gemm, (a, b, out), {}


def attention_call(n, start, odd):
    k, v = view(start, 1, 2, n, 64), view(1 << 20, 1, 2, n + odd, 64)
    return (
        kernels.attention,
        (view(2 << 20, 1, 4, 1, 64), k, v),
        {"out": view(3 << 20, 1, 4, 1, 64)},
    )


def attention_backward_call(n, start, odd):
    q, k, v = (view(at, 1, 1, n, 64) for at in (start, 1 << 20, 2 << 20))
    grads = tuple(view(i << 20, 1, 1, n + odd, 64) for i in (3, 4, 5))
    lse = DeviceArray(MEMORY.view("f4")[3 << 20 :][:n].reshape(1, 1, n))
    return kernels.attention_backward, (q, q, k, v, q, lse), {"grads": grads}


def norm_call(n, start, odd):
    x, weight = view(start, n, 64), view(1 << 20, 64)
    return kernels.rms_norm, (x, weight), {"out": view(start if odd else 2 << 20, n, 64)}


@pytest.mark.parametrize("make", [gemm_call, attention_call, attention_backward_call, norm_call])
def test_a_new_length_skips_the_librarys_python(outcome, monkeypatch, make):
    unbound = count_calls(monkeypatch, replay, "specialise")
    for step in range(40):
        function, args, keywords = make(3000 + step, 8 * step, odd=step % 16 == 15)
        assert outcome(function, *args, **keywords) == outcome(in_full(function), *args, **keywords)
    assert 0 < len(unbound) <= 8


def test_a_function_of_two_calls_is_bound_to_the_calls_that_come_again(outcome):
    runs = []

    @as_library
    def function(x, out):
        runs.append(None)
        mark(x, out, 1, choice=None)
        mark(out, x, 2, choice=None)

    calls = [(view(0, n, 8), view(512, n, 8)) for n in (3, 4)]
    expected = [outcome(in_full(function), *args) for args in calls]
    assert [outcome(function, *args) for args in calls * 10] == expected * 10
    assert len(runs) == 2 + 2 * 3
