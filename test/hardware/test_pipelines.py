"""Rings keep their phase from tile to tile, and a hang on the GPU can be made an error."""

import numpy as np
import pytest

import nvdsl as nv

from .helpers import product, small_integers


@nv.jit(dynamic=True)
def persistent(a, b, c, *, blocks=2, cluster=(1, 1), forgets=False):
    tiles = nv.TileScheduler(c.shape, (64, 16), blocks, cluster=cluster, band=2)
    a_tma = nv.TMA.tiled(a, (64, 16), multicast=tiles.same_rows)
    b_tma = nv.TMA.tiled(b, (16, 16), multicast=tiles.same_columns)
    c_tma = nv.TMA.tiled(c, (64, 16))

    @nv.kernel(grid=tiles.grid, block=256, cluster=tiles.cluster_size)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(3), b_tma.shared_tiles(3)
        ring = nv.Pipeline(3, multicast=True)
        with nv.Warpgroup(0, name="producer"):
            if nv.elect():
                for m, n in tiles:
                    for k in range(0, a.shape[1], 16):
                        stage = ring.acquire()
                        a_tma.load(a_tiles[stage.index], stage, at=(m, k))
                        b_tma.load(b_tiles[stage.index], stage, at=(k, n))
                        ring.commit(stage)
                ring.drain()
        with nv.Warpgroup(128, name="consumer"):
            writer = nv.TileWriter(c_tma, slots=3)
            for m, n in tiles:
                total = nv.accumulator((64, 16))
                for _ in range(0, a.shape[1], 16):
                    index = ring.wait()
                    total.mma(a_tiles[index], b_tiles[index])
                    nv.wait_wgmma()
                    if not forgets:
                        ring.release()
                writer.write(total, at=(m, n))
            writer.drain()

    kernel()


def check(rows, columns, depth, **options):
    a, b = (
        small_integers((rows, depth), np.float16, 1),
        small_integers((depth, columns), np.float16, 2),
    )
    c = np.full((rows, columns), np.nan, np.float32)
    persistent(a, b, c, **options)
    np.testing.assert_array_equal(c, product(a, b))


@pytest.mark.parametrize("steps", range(1, 8))
def test_seven_tiles_on_two_blocks(device, steps):
    check(7 * 64, 16, 16 * steps)


@pytest.mark.parametrize("cluster", [(2, 1), (1, 2), (2, 2)])
def test_clusters_cover_a_ragged_matrix(device, cluster):
    check(5 * 64 - 3, 40, 72, blocks=8, cluster=cluster)


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)])
def test_a_bounded_wait_reports_the_hang_and_spares_the_process(monkeypatch, cluster):
    monkeypatch.setenv("NVDSL_BOUNDED_WAITS", "1")
    with pytest.raises(nv.DeadlockError) as caught:
        check(512, 64, 128, blocks=8, cluster=cluster, forgets=True)
    report = str(caught.value)
    for words in (
        "producer",
        "ring.empty[0]",
        "ring.acquire()",
        "consumer",
        "ring.full[0]",
        "parity 1",
    ):
        assert words in report
    check(512, 64, 128, blocks=8, cluster=cluster)


def test_bounded_waits_cost_nothing_when_off(monkeypatch):
    arrays = np.zeros((64, 16), "f2"), np.zeros((16, 16), "f2"), np.zeros((64, 16), "f4")
    assert "globaltimer" not in persistent.compile(*arrays).ptx
    monkeypatch.setenv("NVDSL_BOUNDED_WAITS", "1")
    bounded = persistent.compile(*arrays).ptx
    assert bounded.count("mbarrier.try_wait") == bounded.count("mov.u64 start, %globaltimer") > 0
