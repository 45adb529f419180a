"""Every tile shape, layout and K gives the exact product, and writes nothing beside it."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nvdsl as nv

from .helpers import product, small_integers

GUARD = 7


@nv.jit
def multiply(a, b, c, *, warpgroups, by_tma):
    a_tma, b_tma = nv.TMA.tiled(a, a.shape), nv.TMA.tiled(b, b.shape)
    rows = c.shape[0] // warpgroups
    c_tma = nv.TMA.tiled(c, (64, c.shape[1])) if by_tma else None

    @nv.kernel(grid=1, block=128 * (warpgroups + 1))
    def kernel():
        a_tile, b_tile = a_tma.shared_tiles(), b_tma.shared_tiles()
        ring = nv.Pipeline(1, consumers=warpgroups)
        with nv.Warpgroup(0):
            if nv.elect():
                stage = ring.acquire()
                a_tma.load(a_tile, stage, at=(0, 0))
                b_tma.load(b_tile, stage, at=(0, 0))
                ring.commit(stage)
        with nv.Warpgroup(128, count=warpgroups) as consumer:
            top = rows * consumer.index
            ring.wait()
            result = nv.matmul_async(a_tile[top : top + rows], b_tile)
            if by_tma:
                writer = nv.TileWriter(c_tma, slots=1)
                writer.write(result, at=(top, 0))
                writer.drain()
            else:
                result.store(c, at=(top, 0))

    kernel()


def check(m, n, k, a_transposed, b_transposed, warpgroups=1, dtype=bfloat16, out=np.float32):
    a = small_integers((m, k), dtype, 1, a_transposed)
    b = small_integers((k, n), dtype, 2, b_transposed)
    whole = np.full((m + 16, n + 16), GUARD, out)
    expected = whole.copy()
    expected[8:-8, 8:-8] = product(a, b)
    multiply(a, b, whole[8:-8, 8:-8], warpgroups=warpgroups, by_tma=out is not np.float32)
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize("b_transposed", [False, True])
@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("m, n, k", [(64, 8, 16), (128, 64, 128), (64, 96, 32), (64, 48, 80)])
def test_all_four_layouts_with_every_swizzle(device, m, n, k, a_transposed, b_transposed):
    check(m, n, k, a_transposed, b_transposed)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("n", [24, 256])
def test_two_warpgroups_store_through_stmatrix_and_tma(device, n, dtype):
    check(128, n, 64, False, False, warpgroups=2, dtype=dtype, out=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("n", range(8, 257, 8))
def test_sweep_of_tiles(device, n):
    """Each N meets each layout, and the other choices go round."""
    others = itertools.cycle(itertools.product(range(16, 129, 16), [(64, 1), (128, 1), (128, 2)]))
    layouts = itertools.product([False, True], repeat=2)
    for layout, (k, (m, warpgroups)) in zip(
        layouts, itertools.islice(others, n, None, 5), strict=False
    ):
        spills = m // warpgroups * n > 128 * 192
        check(m, n, k, *layout, warpgroups=2 if spills else warpgroups)


def test_an_accumulator_leaves_transposed(device):
    a, b = small_integers((64, 32), np.float16, 1), small_integers((32, 40), np.float16, 2)
    c = np.zeros((40, 64), np.float16).T
    multiply(a, b, c, warpgroups=1, by_tma=True)
    np.testing.assert_array_equal(c, product(a, b))


@nv.jit
def three_in_flight(a, b, c, keep):
    a_tma, b_tma = nv.TMA.tiled(a, a.shape), nv.TMA.tiled(b, b.shape)

    @nv.kernel(grid=1, block=128)
    def kernel():
        x, y = a_tma.shared_tiles(), b_tma.shared_tiles()
        loaded = nv.Mbarriers()[0]
        loaded.init(1, predicate=nv.elect())
        if nv.elect():
            loaded.expect(x, y)
            a_tma.load(x, loaded, at=(0, 0))
            b_tma.load(y, loaded, at=(0, 0))
        loaded.try_wait()
        last = nv.accumulator((64, 32))
        last.assign(5)
        first = nv.matmul_async(x[:, :16], y[:16])
        second = nv.matmul_async(x[:, 16:48], y[16:48])
        last.mma(x[:, 48:], y[48:], accumulate=keep)
        c[0] = first.wait(2)
        c[1] = second.wait(1) * 2
        c[2] = last.astype(nv.i32) + 1

    kernel()


@pytest.mark.parametrize("keep", [False, True])
def test_groups_in_flight_end_in_order(device, keep):
    a, b = small_integers((64, 64), np.float16, 1), small_integers((64, 32), np.float16, 2)
    c = np.zeros((3, 64, 32), np.float32)
    three_in_flight(a, b, c, keep)
    np.testing.assert_array_equal(c[0], product(a[:, :16], b[:16]))
    np.testing.assert_array_equal(c[1], product(a[:, 16:48], b[16:48]) * 2)
    np.testing.assert_array_equal(c[2], product(a[:, 48:], b[48:]) + 1 + 5 * keep)
