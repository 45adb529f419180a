"""A pipeline whose producer loads with cp.async, for rows that TMA refuses."""

import numpy as np
import pytest

import nvdsl as nv


@nv.jit
def gemm(a, b, c, *, stages=3, cp_async=True, b_by_tma=False):
    b_tma = nv.TMA.tiled(b, (64, 64)) if b_by_tma else None

    @nv.kernel(grid=(nv.cdiv(c.shape[0], 64), nv.cdiv(c.shape[1], 64)), block=256)
    def kernel():
        a_tiles = nv.shared_tile((stages, 64, 64), a.dtype)
        b_tiles = nv.shared_tile((stages, 64, 64), b.dtype)
        ring = nv.Pipeline(stages, producers=128, cp_async=cp_async)
        m, n = 64 * nv.block_id.x, 64 * nv.block_id.y

        with nv.Warpgroup(0, name="producer"):
            for k in nv.range(0, a.shape[1], 64):
                stage = ring.acquire()
                nv.copy_tile_async(a_tiles[stage.index], a, at=(m, k))
                if not b_by_tma:
                    nv.copy_tile_async(b_tiles[stage.index], b, at=(k, n))
                elif nv.elect():
                    b_tma.load(b_tiles[stage.index], stage, at=(k, n))
                ring.commit(stage)
            ring.drain()

        with nv.Warpgroup(128):
            product = nv.accumulator((64, 64))
            for _ in nv.range(0, a.shape[1], 64):
                index = ring.wait()
                product += a_tiles[index] @ b_tiles[index]
                nv.wait_wgmma()
                ring.release()
            product.store(c, at=(m, n))

    kernel()


def operands(m, n, k):
    rng = np.random.default_rng(k)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    return a, b, np.full((m, n), np.nan, np.float32)


@pytest.mark.parametrize("n, k, b_by_tma", [(44, 300, False), (42, 263, False), (40, 270, True)])
def test_rows_off_16_bytes(device, n, k, b_by_tma):
    a, b, c = operands(70, n, k)
    gemm(a, b, c, b_by_tma=b_by_tma)
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [2044, 2047])
def test_many_blocks_and_laps_stay_exact(k):
    a, b, c = operands(1500, 1020, k)
    expected = a.astype(np.float32) @ b.astype(np.float32)
    for _ in range(50):
        c.fill(np.nan)
        gemm(a, b, c)
        assert np.array_equal(c, expected)


def test_a_plain_pipeline_does_not_wait_for_the_copies():
    with pytest.raises(nv.RaceError, match="cp.async"):
        gemm(*operands(64, 64, 100), cp_async=False)


def test_the_checker_needs_the_proxy_fence(monkeypatch):
    monkeypatch.setattr("nvdsl.compose.pipeline.fence_proxy", lambda space: None)
    with pytest.raises(nv.RaceError, match="fence"):
        gemm(*operands(64, 64, 108))


def test_the_arrive_and_the_fence_leave_wgmma_asynchronous():
    compiled = gemm.compile(*operands(64, 64, 300))
    assert "cp.async.mbarrier.arrive.shared" in compiled.ptx
    assert compiled.ptx.index("fence.proxy.async") < compiled.ptx.index("wgmma.mma_async")
    assert "C75" not in compiled.log and not compiled.spill_bytes
