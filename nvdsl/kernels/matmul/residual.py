"""An extra as large as the result, which follows each tile's operands through their pipeline.

Consumers that loaded it themselves would wait for memory once for each subtile, with the tensor
cores idle. This way it arrives during the last multiplies.
"""

from __future__ import annotations

from collections.abc import Sequence

import nvdsl as nv
from nvdsl.arrays import Array
from nvdsl.kernels.matmul.config import ITEM_BYTES, Config
from nvdsl.kernels.operands import is_aligned


def find(extras: Sequence[Array | None], shape: Sequence[int], dtype: nv.DType) -> int | None:
    """The index of the first that suits, if `a` is row-major and has the result's `dtype`."""
    for index, extra in enumerate(extras):
        if extra and (extra.shape, extra.dtype) == (shape, dtype) and is_aligned(extra):
            return index
    return None


def fits(config: Config) -> bool:
    """Whether a subtile has the shape of a's tile, and every consumer waits for every stage."""
    is_plain = not (config.swap or config.ping_pong or config.split > 1)
    return is_plain and config.subtile_columns(ITEM_BYTES) == config.tile_k


class Residual:
    """Make it in the host function, for the extra at the `index` that `find` gave."""

    def __init__(self, extra: nv.Array, index: int, config: Config) -> None:
        self.index, self._config = index, config
        self._tma = nv.TMA.tiled(extra, (config.rows, config.tile_k))

    def load(self, pipeline: nv.TilePipeline, m: nv.Integer, n: nv.Integer) -> None:
        """Producer: a stage for each subtile."""
        for left in nv.range(n, n + self._config.columns, self._config.tile_k, unroll=1):
            stage = pipeline.acquire()
            self._tma.load(pipeline.tiles[0][stage.index], stage, at=(m, left))
            pipeline.commit(stage)

    def take(self, loop: nv.MainLoop, layout: nv.Layout) -> dict[int, nv.Fragment]:
        """Consumer: the next subtile, as `Epilogue.apply` takes it.

        The pipeline must have no `fences` of its own, which every multiply would pay for.
        """
        subtile = nv.Fragment.load(layout, loop.a_tiles[loop.pipeline.wait()])
        nv.fence_proxy("shared")
        nv.sync_warpgroup()
        loop.pipeline.release()
        return {self.index: subtile}
