"""Three roles on two pipelines: one loads, one multiplies, and one finishes the tiles."""

import numpy as np
import pytest

import nvdsl as nv

TILE = (64, 64)


@nv.jit
def centred_product(a, b, out, *, committers=128):
    tiles = nv.TileScheduler(out.shape, TILE, blocks=2)
    a_tma, b_tma, out_tma = (nv.TMA.tiled(x, TILE) for x in (a, b, out))

    @nv.kernel(grid=tiles.grid, block=384)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(2), b_tma.shared_tiles(2)
        products = nv.shared_tile((2, *TILE), nv.f32)
        operands = nv.Pipeline(2)
        results = nv.Pipeline(2, producers=committers, release_by="warp")

        with nv.Warpgroup(0, register_size=40, name="producer"):
            if nv.elect():
                for m, n in tiles:
                    for k in nv.range(0, a.shape[1], 64):
                        stage = operands.acquire()
                        a_tma.load(a_tiles[stage.index], stage, at=(m, k))
                        b_tma.load(b_tiles[stage.index], stage, at=(k, n))
                        operands.commit(stage)

        with nv.Warpgroup(128, register_size=232, name="multiplier"):
            for _ in tiles:
                product = nv.accumulator(TILE)
                for _ in nv.range(0, a.shape[1], 64):
                    index = operands.wait()
                    product += a_tiles[index] @ b_tiles[index]
                    nv.wait_wgmma()
                    operands.release()
                slot = results.acquire()
                product.store(products[slot.index])
                if nv.thread_rank() % 128 < committers:
                    results.commit(slot)

        with nv.Warpgroup(256, register_size=232, name="epilogue"):
            writer = nv.TileWriter(out_tma)
            for m, n in tiles:
                tile = nv.Fragment.load(nv.Layout.accumulator(*TILE), products[results.wait()])
                results.release()
                writer.write(tile - tile.max(), at=(m, n))
            writer.drain()

    kernel()


def operands():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((420, 136), (136, 64)))
    return a, b, np.zeros((420, 64), np.float16)


def test_an_epilogue_role_finishes_every_tile(device):
    a, b, out = operands()
    centred_product(a, b, out)
    product = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_array_equal(out, product - product.max(axis=1, keepdims=True))


def test_one_thread_cannot_commit_what_others_wrote():
    with pytest.raises(nv.Error, match="products"):
        centred_product(*operands(), committers=1)
