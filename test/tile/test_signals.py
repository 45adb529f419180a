"""Tile operations keep their place among a kernel's own fences and flags."""

import re

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import tile

from .kernels import integers, one_block

both_ways = pytest.mark.parametrize("specialise", [False, True], ids=["plain", "specialised"])


def announce(flags, i):
    if nv.thread_id.x == 33:
        nv.atomic_store(flags, i, 1)


def wait_for(flags, i):
    if nv.thread_id.x == 70:
        while nv.atomic_load(flags, i) == 0:
            pass


@both_ways
@pytest.mark.parametrize("flag_each_tile", [False, True])
def test_one_block_hands_tiles_to_another(device, specialise, flag_each_tile):
    @nv.jit
    def relay(x, sent, received, flags, out):
        @tile.kernel(grid=2, specialise=specialise)
        def kernel():
            if nv.block_id.x == 1:
                for i in nv.range(3):
                    tile.copy(tile.load(x[i]) + 1, sent[i])
                    announce(flags, i)
            else:
                staging, total = tile.shared((64, 8), nv.f32), tile.fragment((64, 8))
                if not flag_each_tile:
                    wait_for(flags, 2)
                for i in tile.pipelined(3):
                    if flag_each_tile:
                        wait_for(flags, i)
                    tile.copy(received[i], staging)
                    total += tile.load(staging)
                tile.copy(total, out)

        kernel()

    x, mail = integers((3, 64, 8), np.float32), np.zeros((3, 64, 8), np.float32)
    out = np.zeros((64, 8), np.float32)
    relay(x, mail, mail, np.zeros(3, np.int32), out)
    np.testing.assert_array_equal(out, x.sum(0) + 3)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("signal", ["st.release", "atom.", "fence.sc|membar"])
def test_a_tma_store_is_written_before_a_signal(staged, signal):
    def body(x, out, flags):
        source = tile.shared((64, 8), nv.f32) if staged else tile.load(x)
        if staged:
            tile.copy(x, source)
        else:
            source = tile.gemm(source, tile.load(x[:8]))
        tile.copy(source, out)
        if signal == "st.release":
            announce(flags, 0)
        elif signal == "atom.":
            flags[1] = nv.atomic_add(flags, 0, 1)
        else:
            nv.fence()

    x, out = np.zeros((2, 64, 8), np.float32)
    ptx = one_block(body).compile(x, out, np.zeros(2, np.int32)).ptx
    steps = ["bulk.tensor.2d.global", "bulk.wait_group\\s+0", "fence.proxy.async(.global)?;", "bar"]
    assert re.search(".*".join([*steps, f"({signal})"]), ptx, re.DOTALL)


def test_an_atomic_that_waits_for_nothing_leaves_copies_ahead():
    def body(x, counts):
        staging = tile.shared((64, 8), nv.f32)
        for i in tile.pipelined(3):
            tile.copy(x[i], staging)
            nv.atomic_max(counts, 0, staging[0, 0])

    arrays = np.zeros((3, 64, 8), np.float32), np.zeros(1, np.float32)
    tree = one_block(body, specialise=True).compile(*arrays).tree()
    assert "acquire staging" in tree
    assert "(TMA)" in tree


def test_tma_refills_a_tile_after_threads_have_read_it(device):
    def body(x, out):
        staging, total = tile.shared((64, 8), nv.f32), tile.fragment((64, 8))
        for i in nv.range(3):
            tile.copy(x[i], staging)
            total += tile.load(staging)
        tile.copy(total, out)

    x, out = integers((3, 64, 8), np.float32), np.zeros((64, 8), np.float32)
    launch = one_block(body)
    launch(x, out)
    np.testing.assert_array_equal(out, x.sum(0))
    ptx = launch.compile(x, out).ptx
    assert ptx.index("fence.proxy.async") < ptx.index("bulk.tensor")


def test_low_level_tma_sees_a_tile_that_threads_stored(device):
    @nv.jit
    def launch(x, out):
        tma = nv.TMA.tiled(x, (64, 8))

        @tile.kernel(grid=1)
        def kernel():
            landed, barriers = tma.shared_tiles(1), nv.Mbarriers(1)
            barriers[0].init(1, nv.thread_id.x == 0)
            tile.fill(x, 5)
            if nv.thread_id.x == 0:
                barriers[0].expect(landed[0])
                tma.load(landed[0], barriers[0], at=(0, 0))
            barriers[0].try_wait(False)
            out[nv.thread_id.x] = landed[0][nv.thread_id.x // 2, 7]

        kernel()

    x, out = np.zeros((64, 8), np.float32), np.zeros(128, np.float32)
    launch(x, out)
    np.testing.assert_array_equal(out, 5)
    assert re.search(r"fence.proxy.async(.global)?;", launch.compile(x, out).ptx)
