"""A consumer's sum over `steps` stages of a ring, in true f32."""

from __future__ import annotations

import nvdsl as nv

_GROUP = 8  # channels loaded at once: a tile can be cut only every 8 rows
_RUN = 8  # steps summed apart before they join the total, so that less rounding error builds up


def _layouts(filters: int, channels_adjacent: bool) -> tuple[nv.Layout, nv.Layout, nv.Layout]:
    """Of a warpgroup's sums, and of the channels of `x` and of `w` that it loads at once.

    Each thread loads along the axis that is contiguous in the tile.
    """
    sums = nv.Layout.interleaved((64, filters), (8, 16), run=1 if channels_adjacent else 2)
    column, row = sums.reduced(1), sums.reduced(0)
    across, down = nv.Layout.private(1, _GROUP).values, nv.Layout.private(_GROUP, 1).values
    w_values = down + row.values if channels_adjacent else row.values + down
    return (
        sums,
        nv.Layout((64, _GROUP), column.threads, across + column.values),
        nv.Layout((_GROUP, filters), row.threads, w_values),
    )


def sum_by_fma(
    pipeline: nv.Pipeline, x_tiles: nv.Tile, w_tiles: nv.Tile, steps: nv.Integer
) -> nv.Fragment:
    _, tile_k, filters = w_tiles.shape
    layout, x_layout, w_layout = _layouts(filters, w_tiles.transposed)
    total = nv.Fragment.full(layout, 0, nv.f32)
    for first in nv.range(0, steps, _RUN, unroll=1):
        sums = nv.Fragment.full(layout, 0, nv.f32)
        for _ in nv.range(nv.minimum(steps - first, _RUN), unroll=1):
            index = pipeline.wait()
            for c in range(0, tile_k, _GROUP):
                x = nv.Fragment.load(x_layout, x_tiles[index, :, c : c + _GROUP])
                w = nv.Fragment.load(w_layout, w_tiles[index, c : c + _GROUP])
                for i in range(_GROUP):
                    sums = nv.fma(x[:, i : i + 1], w[i : i + 1, :], sums)
            pipeline.release()
        total += sums
    return total
