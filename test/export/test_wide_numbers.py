"""Exported C keeps a Python float's bits where Python does, and never lets an integer overflow."""

import ctypes

import numpy as np
import pytest

import nvdsl as nv

from .c_driver import Refused
from .test_export import exported, mock, pytestmark  # noqa: F401


@nv.jit
def scale(x, y, s, t):
    third = s / 3

    @nv.kernel(grid=1, block=1)
    def kernel():
        x[0], x[1], y[0] = x[0] * s, third, y[0] * t

    kernel()


def test_only_a_float_that_reaches_an_f64_is_a_double(exported, tmp_path):  # noqa: F811
    x, y = np.ones(2), np.ones(1, "f4")
    exported(scale, (x, y, 1.0, 1.0))(x, y, ctypes.c_double(0.1), 0.5)
    assert (x.tolist(), y.tolist()) == ([0.1, 0.1 / 3], [0.5])
    header = (tmp_path / "f.h").read_text()
    assert "double /* s: f64 */" in header and "float /* t: f32 */" in header


def test_a_wrappers_float_keeps_its_bits(exported):  # noqa: F811
    x, y = np.ones(2), np.ones(1, "f4")
    exported(lambda x, y: scale(x, y, 0.1, 0.5), (x, y))(x, y)
    assert x.tolist() == [0.1, 0.1 / 3]


OPERATORS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a << b,
    lambda a, b: a**b,
]


@nv.jit
def calculate(out, which, a, b):
    result = a
    for i, function in enumerate(OPERATORS):
        if which == i:
            result = function(a, b)

    @nv.kernel(grid=1, block=1)
    def kernel():
        out[0] = result

    kernel()


@pytest.mark.parametrize(("dtype", "words"), [(np.int32, "TOO_LARGE"), (np.int64, "overflow")])
def test_overflow_is_refused(exported, dtype, words):  # noqa: F811
    out, limits = np.zeros(1, "i8"), np.iinfo(dtype)
    run = exported(calculate, (out, 0, dtype(limits.max), dtype(0)))
    low, high, bits = limits.min, limits.max, limits.bits
    in_c = np.ctypeslib.as_ctypes_type(dtype)
    fitting = [(high - 1, 1), (low + 1, 1), (low // 2, 2), (-1, bits - 1), (-2, bits - 1)]
    beyond = [(high, 1), (low, 1), (-1, low), (1, bits - 1), (2, bits - 1)]
    for which, function in enumerate(OPERATORS):
        run(out, which, *map(in_c, fitting[which]))
        assert out[0] == function(*fitting[which])
        with pytest.raises(Refused, match=words):
            run(out, which, *map(in_c, beyond[which]))


def test_the_grid_of_an_extent_needs_no_check_for_overflow(tmp_path):
    @nv.jit(dynamic=True)
    def host(x):
        @nv.kernel(grid=(nv.cdiv(x.shape[0], 256), nv.cdiv(x.shape[0], 100)), block=1)
        def kernel():
            x[0] = 0

        kernel()

    nv.export(tmp_path / "f", host, (np.zeros(4, "f4"),))
    lines = (tmp_path / "f.c").read_text().splitlines()
    assert sum("a size needs 64-bit" in line for line in lines) <= 1
