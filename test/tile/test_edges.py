"""A slice means the same with constant bounds as with run-time ones, and none is cut in silence."""

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import one_block

either_extents = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])


def numbered(rows, columns=8):
    return np.arange(1, rows * columns + 1, dtype=np.float32).reshape(rows, columns)


def padded(x, top, fill, rows=64):
    taken = np.arange(top, top + rows)
    return np.where(((taken >= 0) & (taken < len(x)))[:, None], x[taken % len(x)], fill)


def loaded(pick, x, *numbers, shape=None, dynamic=False):
    def body(x, out, *numbers):
        tile.copy(tile.load(pick(x, *numbers), shape, fill=-9), out[:64, :8])

    out = np.zeros((64, 8), np.float32)
    one_block(body, dynamic=dynamic)(x, out, *numbers)
    return out


@either_extents
@pytest.mark.parametrize(
    ("rows", "top"), [(1, 0), (60, 0), (70, 32), (40, 64), (128, -1), (99, -64)]
)
def test_a_constant_start_is_padded(device, dynamic, rows, top):
    def body(x, out, stored):
        staging = tile.shared((64, 8), nv.f32)
        tile.copy(tile.load(x[top : top + 64, :8], fill=-9), out[0, :64, :8])
        tile.copy(x[top : top + 64, :8], staging)
        tile.copy(staging, out[1])
        tile.copy(x[top : top + 64, :8], out[2, :64, :8])
        tile.copy(tile.load(staging), stored[top : top + 64, :8])

    x, out = numbered(rows), np.ones((3, 64, 8), np.float32)
    stored, at = np.zeros_like(x), np.arange(rows)[:, None]
    one_block(body, dynamic=dynamic)(x, out, stored)
    np.testing.assert_array_equal(out, [padded(x, top, fill) for fill in (-9, 0, 0)])
    np.testing.assert_array_equal(stored, x * ((top <= at) & (at < top + 64)))


@pytest.mark.parametrize(
    ("pick", "top"),
    [
        (lambda x: x[:64][:, :8], 0),
        (lambda x: x.T[:, :64].T, 0),
        (lambda x: x[:96][32:], 32),
        (lambda x: x[:96][-64:], 32),
        (lambda x: x[:64, ::1].aligned(4), 0),
    ],
)
def test_a_view_of_a_padded_slice_is_padded(device, pick, top):
    x = numbered(40)
    np.testing.assert_array_equal(loaded(pick, x), padded(x, top, -9))


def test_a_constant_slice_with_a_step_is_padded(device):
    x = numbered(2)
    np.testing.assert_array_equal(loaded(lambda x: x[:128:2], x), padded(x[::2], 0, -9))


@either_extents
@pytest.mark.parametrize("rows", [40, 100])
def test_a_negative_start_alone_counts_from_the_end(device, dynamic, rows):
    x = numbered(rows)
    found = loaded(lambda x: x[-64:, :8], x, dynamic=dynamic)
    np.testing.assert_array_equal(found, padded(x[-64:], 0, -9))


@pytest.mark.parametrize("rows", [40, 100])
def test_two_negative_bounds_count_from_a_dynamic_end(device, rows):
    x = numbered(rows)
    found = loaded(lambda x: x[-65:-1, :8], x, dynamic=True)
    np.testing.assert_array_equal(found, padded(x[-65:-1], 0, -9))


@either_extents
def test_a_stop_at_the_extent_makes_no_halo(device, dynamic):
    x = numbered(100)
    found = loaded(lambda x: x[-64 : x.shape[0], :8], x, shape=(64, 8), dynamic=dynamic)
    np.testing.assert_array_equal(found, x[-64:])


def test_the_tile_tells_a_halo_from_the_end_of_a_short_array(device):
    x = numbered(60)
    np.testing.assert_array_equal(loaded(lambda x: x[-1:63], x, shape=(64, 8)), padded(x, -1, -9))
    with pytest.raises(nv.TraceError, match="may be a halo or count from the end"):
        loaded(lambda x: x[-1:63], x)


def test_a_halo_that_cannot_be_padded_is_refused():
    @nv.jit
    def cut_on_the_host(x):
        halo = x[-1:63]
        tile.kernel(grid=1)(lambda: tile.copy(halo, tile.shared((64, 8), nv.f32)))()

    for run in (cut_on_the_host, lambda x: loaded(lambda x: x[-1:63, ::2], x)):
        with pytest.raises(nv.TraceError, match="must be cut in the kernel, after any step"):
            run(numbered(128, 16))


def test_a_slice_that_only_its_array_keeps_short_fits(device):
    def body(x, out):
        tile.copy(x[:1000], out[64:128])

    x, out = numbered(64), np.zeros((192, 8), np.float32)
    one_block(body)(x, out)
    np.testing.assert_array_equal(out, np.pad(x, [(64, 64), (0, 0)]))


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, n: x[1:],
        lambda x, n: x[:-1],
        lambda x, n: x[1 : x.shape[0]],
        lambda x, n: x[n:],
        lambda x, n: x.T[:, 1:].T[:, :8],
        lambda x, n: x[::-1][1:],
    ],
)
def test_a_slice_to_the_end_must_fit_in_its_tile(device, pick):
    x = numbered(65)
    found = loaded(pick, x, 1, shape=(64, 8), dynamic=True)
    np.testing.assert_array_equal(found, pick(x, 1))
    with pytest.raises(nv.ArgumentError, match="axis 0 of .* is longer than its tile's 64"):
        loaded(pick, numbered(66), 1, shape=(64, 8), dynamic=True)


@either_extents
def test_a_slice_with_a_run_time_stop_is_cut(device, dynamic):
    x = numbered(100)
    for pick in (lambda x, top, end: x[top:end], lambda x, top, end: x[top - 1 : end][1:]):
        found = loaded(pick, x, 3, 90, shape=(64, 8), dynamic=dynamic)
        np.testing.assert_array_equal(found, x[3:67])


def test_a_slice_in_a_branch_that_is_not_taken_need_not_fit(device):
    def body(x, out):
        if x.shape[0] <= 65:
            tile.copy(tile.load(x[1:], (64, 8)), out)
        else:
            tile.fill(out[:64, :8], 7)

    out = np.zeros((64, 8), np.float32)
    one_block(body, dynamic=True)(numbered(100), out)
    np.testing.assert_array_equal(out, 7)


def test_what_the_host_cannot_know_is_checked_in_the_kernel():
    with pytest.raises(nv.Error, match="longer than its tile's 64"):
        loaded(lambda x: x[nv.block_id.x :], numbered(65), shape=(64, 8))


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, top: x[top : top + 64][:, ::2],
        lambda x, top: x[top : top + 64, :8] if top else x[top : top + 64, 8:],
    ],
    ids=["step", "branch"],
)
def test_an_edge_that_a_tile_cannot_see_is_not_passed(pick):
    x = numbered(100, 16)
    np.testing.assert_array_equal(loaded(pick, x, 36), pick(x, 36))
    with pytest.raises(nv.ArgumentError, match="passes the array's edge"):
        loaded(pick, x, 37)


@pytest.mark.parametrize("top", [-8, 8])
def test_a_store_may_start_before_its_array_without_showing_it(device, top):
    def body(x, out, starts):
        staging = tile.shared((64, 8), nv.f32)
        tile.copy(x, staging)
        for i in nv.range(2):
            at = starts[i]
            tile.copy(tile.load(x) * i, out[0, at : at + 64])
            tile.copy(staging, out[1, at : at + 64])

    x, out = numbered(64), np.zeros((2, 64, 8), np.float32)
    one_block(body)(x, out, np.int32([top, top]))
    np.testing.assert_array_equal(out, [padded(x, -top, 0)] * 2)


@pytest.mark.parametrize("index", [-1, 2])
def test_the_simulator_reports_a_stray_index_that_tma_would_pad(index):
    launch = one_block(lambda x, i: tile.copy(x[i], tile.shared((64, 8), nv.f32)))
    x = np.zeros((2, 64, 8), np.float32)
    assert "(TMA)" in launch.compile(x, index).tree()
    assert "assert" not in launch.compile(x, index).ptx
    with pytest.raises(nv.MemoryAccessError, match="out of bounds for axis 0"):
        launch(x, index)
