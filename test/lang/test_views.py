"""Indexing and views mean what NumPy's do, on any argument."""

import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run

VIEWS = {
    "transposed": lambda x: x.T,
    "every second column": lambda x: x[:, ::2],
    "reversed": lambda x: x[::-1, ::-2],
    "offset": lambda x: x[1:, 3:-1],
    "past the end": lambda x: x[2:99, -99:3],
    "backwards from the middle": lambda x: x[3:0:-2, 99:-99:-3],
    "new axis": lambda x: x[-2, None, ...],
    "reshaped": lambda x: x.reshape(2, -1, 4).transpose((2, 0, 1))[1:, 1],
}


def copy(source, out):
    for i in nv.range(source.shape[0]):
        for j in nv.range(source.shape[1]):
            out[i, j] = source[i, j]


@nv.jit(dynamic=True)
def copy_on_host(x, out, *, view):
    source = view(x)
    nv.kernel(grid=1, block=1)(copy)(source, out)


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_taken_anywhere(device, name):
    x, view = np.arange(48, dtype=np.int32).reshape(6, 8), VIEWS[name]
    needs_constant_extents = name in ("reshaped", "past the end")
    outs = np.zeros((3 - needs_constant_extents, *view(x).shape), np.int32)
    run(copy, view(x), outs[0])
    run(lambda x, out: copy(view(x), out), x, outs[1])
    if not needs_constant_extents:
        copy_on_host(x, outs[2], view=view)
    assert (outs == view(x)).all()


def test_a_slice_of_constant_size_is_not_cut_to_a_dynamic_extent():
    x = np.zeros((6, 8), np.int32)
    with pytest.raises(nv.MemoryAccessError, match="takes 97 elements"):
        copy_on_host(x, x.copy(), view=VIEWS["past the end"])


@pytest.mark.parametrize("step", [1, -2])
def test_run_time_bounds_count_from_the_end_and_are_cut_off(device, step):
    def digest(x, start, stop):
        found, part = 0, x[start:stop:step]
        for i in range(part.shape[0]):
            found = 10 * found + part[i]
        return found

    def body(x, out):
        out[nv.thread_id.y, nv.thread_id.x] = digest(x, nv.thread_id.y - 6, nv.thread_id.x - 6)

    x, out = np.int32([1, 2, 3, 4]), np.zeros((13, 13), np.int32)
    run(body, x, out, threads=(13, 13))
    assert out.tolist() == [[digest(x, i, j) for j in range(-6, 7)] for i in range(-6, 7)]


def test_a_grid_and_a_block_of_three_axes(device):
    def body(out):
        out[(*nv.block_id, *nv.thread_id)] = nv.thread_rank() + 100 * nv.grid_dim.z * nv.block_id.z

    out = np.zeros((2, 1, 3, 4, 3, 2), np.int32)
    run(body, out, blocks=(2, 1, 3), threads=(4, 3, 2))
    assert (out == np.arange(24).reshape(2, 3, 4).T + 300 * np.arange(3).reshape(3, 1, 1, 1)).all()


def test_a_broadcast_argument(device):
    x, out = np.broadcast_to(np.arange(3, dtype=np.int32), (2, 3)), np.zeros((2, 3), np.int32)
    run(copy, x, out)
    assert (out == x).all()


def test_slices_take_numbers_and_slices(device):
    def body(x):
        own = nv.local((2, 2), nv.i32)
        own[...] = 7
        own[0] = x[0, 2:]
        x[1:, :2] = own
        x[0] += x[0].load()

    x = np.arange(12, dtype=np.int32).reshape(3, 4)
    run(body, x)
    assert x.tolist() == [[0, 2, 4, 6], [2, 3, 6, 7], [7, 7, 10, 11]]


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda x, i: x[0, i], r"reads \[0, 3\] of .* shape \(4, 3\)"),
        (lambda x, i: x[0, 2 - i], r"reads \[0, -1\]"),
        (lambda x, i: x[0, i - 1 : i + 1][1], r"of which only \[0:1\] lies inside"),
        (lambda x, i: x[0, i - 1 : i + 1].load()[1], r"of which only \[0:1\] lies inside"),
        (lambda x, i: x[:, i][0], "of which nothing lies inside"),
        (lambda x, i: x[1:, i - 1 : i + 1][:, ::-1][0, 0], r"only \[0:3, 1:2\]"),
    ],
)
def test_an_element_of_the_next_row_is_out_of_bounds(read, words):
    def body(x, out, i):
        out[0] = read(x, i)

    with pytest.raises(nv.MemoryAccessError, match=words):
        run(body, np.zeros((4, 3), np.int32), np.zeros(1, np.int32), 3)


def test_a_view_may_stick_out_if_that_part_is_not_used(device):
    def body(x):
        start = 2 * nv.thread_id.x
        pair = x[start : start + 2]
        for i in range(2):
            if start + i < len(x):
                pair[i] = start + i

    x = np.zeros(5, np.int32)
    run(body, x, threads=4)
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_a_scalar_of_2_to_the_31_does_not_wrap(device):
    def body(out, n):
        out[0], out[1] = n + nv.thread_id.x, nv.thread_id.x + 2**31

    out = np.zeros(2, np.int64)
    run(body, out, 2**31)
    assert out.tolist() == [2**31] * 2


def mark_ends(x):
    x[0, 0] = 1
    x[x.shape[0] - 1 + nv.thread_id.x, -1] = 2
    nv.atomic_add(x, (-1, nv.thread_id.x), 3)


def test_an_array_past_2_to_the_31_gets_wide_indices():
    huge = np.lib.stride_tricks.as_strided(np.zeros(1, np.int32), (2**16 + 1, 2**15), (2**17, 4))
    assert str(4 * (2**31 + 2**15 - 1)) in compiled(mark_ends, huge).ptx


@pytest.mark.gpu
def test_an_array_past_2_to_the_31_is_right_at_both_ends():
    cupy = pytest.importorskip("cupy")
    huge = cupy.zeros((2**16 + 1, 2**15), np.int32)
    run(mark_ends, huge)
    assert huge[0].get()[0] == 1 and huge[-1].get()[[0, -1]].tolist() == [3, 2]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: x[4], "index 4 is out of bounds for axis 0 of size 4"),
        (lambda x: x[0, 0, 0], "3 indices for an array of rank 2"),
        (lambda x: x[0.5], "must be an integer"),
        (lambda x: x[x[0, 0] > 0], "must be an integer"),
        (lambda x: x.T.reshape(-1), "not contiguous"),
        (lambda x: x.reshape(5), "cannot take the shape"),
        (lambda x: x.__setitem__((0, 0), 256), "256 does not fit"),
        (lambda x: [nv.local(100_000, nv.f32) for _ in "12"], "800,000 bytes.*524,288"),
        (lambda x: [nv.shared(2**15, nv.f32) for _ in "12"], "262,144 bytes.*232,448"),
    ],
)
def test_refusals(body, words):
    with pytest.raises(nv.Error, match=words):
        run(body, np.zeros((4, 3), np.uint8))
