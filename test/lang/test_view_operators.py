"""Operators and augmented assignments on views, against NumPy."""

import operator

import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run

IN_PLACE = "iadd isub imul ifloordiv imod ipow iand ior ixor ilshift irshift".split()


def same_as_numpy(body, dtype=np.int32):
    found, expected = (np.arange(1, 13, dtype=dtype).reshape(3, 4) for _ in range(2))
    run(body, found)
    body(expected)
    np.testing.assert_array_equal(found, expected)
    assert compiled(body, found).cubin


@pytest.mark.parametrize("name", IN_PLACE)
def test_every_augmented_assignment(device, name):
    def body(x):
        getattr(operator, name)(x[1], 2)
        getattr(operator, name)(x[2], x[0])

    same_as_numpy(body)


def _through_names(x):
    row, alias = x[0], x
    row += x[1]
    alias /= 2
    x.T[1:3] -= 1


def _overlapping(x):
    x[0, 1:] += x[0, :-1]
    x[1:] *= x[0]


def _under_conditions(x):
    row = x[2]
    for _ in range(int(x[0, 2])):
        if x[0, 0:1] > 0:
            row += 1


def _in_a_container(x):
    rows = [x[0], x[1]]
    rows[1] += rows[0]
    element = x[2, 3, ...]
    element += 5


def _compared(x):
    x[1, 1] = x[0, 1]
    x[2] = (x[0] == x[1]) + 2 * (x[0] != 3) + 4 * (x[1] >= x[0] * 3) - abs(-x[0])
    x[0, 0] = any(x[0] == x[1]) + 2 * all(x[0] == x[0])


@pytest.mark.parametrize(
    "body", [_through_names, _overlapping, _under_conditions, _in_a_container, _compared]
)
def test_views_behave_as_numpys(device, body):
    same_as_numpy(body, np.float32)


def test_an_update_of_a_slice_is_stored_once():
    def body(x):
        x[0:2] += 1

    assert compiled(body, np.zeros(8, bool)[::2]).lowered.count("memref.store") == 2


def test_a_spread_fragment_updates_each_element_once(device):
    def body(x, out):
        out += nv.Fragment.load(nv.Layout.interleaved((8, 16), threads=(8, 4), run=4), x)

    x = np.arange(128, dtype=np.float32).reshape(8, 16)
    out = np.ones_like(x)
    run(body, x, out, threads=32)
    np.testing.assert_array_equal(out, x + 1)


@pytest.mark.parametrize("test", [lambda x: x[:2] == x[2:], lambda x: x, lambda x: x.load() > 0])
def test_several_elements_have_no_truth(test):
    def body(x):
        if test(x):
            x[0] = 1

    with pytest.raises(nv.TraceError, match="truth value"):
        run(body, np.zeros(4))
