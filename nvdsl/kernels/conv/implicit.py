"""Convolution as a persistent GEMM whose left operand TMA gathers from the images."""

from __future__ import annotations

from collections.abc import Sequence

import nvdsl as nv
from nvdsl.kernels.conv.fma import sum_by_fma
from nvdsl.kernels.conv.geometry import Axis
from nvdsl.kernels.conv.tiling import SLOTS, SUBTILE_BYTES, ConvTiling


def convolve(
    x: nv.Array,
    w: nv.Array,
    out: nv.Array,
    axes: Sequence[Axis],
    tiling: ConvTiling,
    *,
    reverse: bool = False,
) -> None:
    """Fill `out` from `x` and the filters `w`, as [R, S, C, K]. TMA must be able to copy all three.

    With `reverse`, the filters' taps are taken from last to first.
    """
    height, width, channels, _ = w.shape
    out_tma = nv.Im2col(out, (64, SUBTILE_BYTES // out.dtype.itemsize))
    tile = tiling.places, tiling.filters
    tiles = nv.TileScheduler(out_tma.shape, tile, nv.multiprocessors(), cluster=tiling.cluster)
    x_tma = nv.Im2col(
        x,
        (tiling.places, tiling.tile_k),
        window=(height, width),
        stride=[axis.stride for axis in axes],
        padding=[(axis.before, axis.after) for axis in axes],
        dilation=[axis.dilation for axis in axes],
        multicast=tiles.same_rows,
    )
    w_tma = nv.TMA.tiled(w, (tiling.tile_k, tiling.filters), multicast=tiles.same_columns)
    steps = height * width * nv.cdiv(channels, tiling.tile_k)
    stages, by_fma = tiling.stages(x.dtype.itemsize), x.dtype is nv.f32
    producer_registers, consumer_registers = nv.split_registers(tiling.consumers)

    threads = nv.WARP_GROUP_SIZE * (1 + tiling.consumers)

    @nv.kernel(tiles.grid, block=threads, cluster=tiles.cluster_size, early_launch=True)
    def conv2d() -> None:
        pipeline = nv.TilePipeline(
            stages,
            {"x_tiles": x_tma, "w_tiles": w_tma},
            consumers=1 if tiling.ping_pong else tiling.consumers,
            release_by="warp" if by_fma else "warpgroup",
        )

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                for tma in (x_tma, w_tma, out_tma):
                    tma.prefetch()
                nv.wait_for_previous_kernel()
                nv.allow_next_kernel()
                for m, n in tiles:
                    place = x_tma.locate(m)
                    for r in nv.range(height, unroll=1):
                        for s in nv.range(width, unroll=1):
                            tap = (height - 1 - r, width - 1 - s) if reverse else (r, s)
                            for c in nv.range(0, channels, tiling.tile_k, unroll=1):
                                pipeline.load({"at": (*place, c), "tap": (r, s)}, (*tap, c, n))
                if tiles.cluster_size > 1:
                    pipeline.drain()

        with nv.Warpgroup(128, consumer_registers, count=tiling.consumers) as consumer:
            me, rows = consumer.index, tiling.consumer_places
            top = 0 if tiling.ping_pong else rows * me
            writer = nv.TileWriter(out_tma, slots=SLOTS)
            loop = nv.MainLoop(
                pipeline, slice(top, top + rows), steps, me if tiling.ping_pong else None
            )
            nv.wait_for_previous_kernel()

            for m, n in tiles[me::2] if tiling.ping_pong else tiles:
                if by_fma:
                    result = sum_by_fma(pipeline, loop.a_tiles, loop.b_tiles, steps)
                else:
                    result = loop.finish(loop.start())
                writer.write(result, at=(m + top, n))
            writer.drain()

    conv2d()
