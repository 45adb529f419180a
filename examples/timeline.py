"""Record what each warpgroup of a persistent GEMM does, for Perfetto and as a picture."""

import sys
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import timing

TILE_M, TILE_N, TILE_K, STAGES = 128, 256, 64, 4


@nv.jit
def gemm(a, b, c):
    a_tma, b_tma = nv.TMA.tiled(a, (TILE_M, TILE_K)), nv.TMA.tiled(b, (TILE_K, TILE_N))
    c_tma = nv.TMA.tiled(c, (64, 64))
    tiles = nv.TileScheduler(c.shape, (TILE_M, TILE_N), nv.multiprocessors())

    @nv.kernel(grid=tiles.grid, block=384)
    def kernel():
        a_tiles, b_tiles = a_tma.shared_tiles(STAGES), b_tma.shared_tiles(STAGES)
        ring = nv.Pipeline(STAGES, consumers=2)

        with nv.Warpgroup(0, register_size=40, name="producer"):
            if nv.elect():
                for m, n in tiles:
                    for k in nv.range(0, a.shape[1], TILE_K):
                        with nv.span("wait for a free stage"):
                            stage = ring.acquire()
                        a_tma.load(a_tiles[stage.index], stage, at=(m, k))
                        b_tma.load(b_tiles[stage.index], stage, at=(k, n))
                        ring.commit(stage)

        with nv.Warpgroup(128, register_size=232, count=2) as consumer:
            top = 64 * consumer.index
            writer = nv.TileWriter(c_tma)
            for m, n in tiles:
                with nv.span("multiply"):
                    product = nv.accumulator((64, TILE_N))
                    for k in nv.range(0, a.shape[1], TILE_K):
                        with nv.span("wait for data"):
                            index = ring.wait()
                        product += a_tiles[index, top : top + 64] @ b_tiles[index]
                        if k > 0:
                            ring.release()
                    result = product.wait()
                    ring.release()
                with nv.span("write"):
                    writer.write(result, at=(m + top, n))
            writer.drain()

    kernel()


def main(folder="."):
    rows, columns, depth = (3072, 4096, 1024) if timing.gpu_name() else (256, 256, 320)
    rng = np.random.default_rng(0)
    a = rng.integers(-2, 3, (rows, depth)).astype(bfloat16)
    b = rng.integers(-2, 3, (columns, depth)).astype(bfloat16).T
    c = np.zeros((rows, columns), bfloat16)

    with nv.timeline() as timeline:
        gemm(a, b, c)
    np.testing.assert_array_equal(c, (a.astype("f4") @ b.astype("f4")).astype(bfloat16))
    print(timeline)
    timeline.save(Path(folder, "timeline.json"))
    timeline.draw(Path(folder, "timeline.png"))
    return timeline


if __name__ == "__main__":
    main(*sys.argv[1:])
