"""The loop over K: a producer that loads both operands, and consumers that multiply them."""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.multiplier import Multiplier


class Operands:
    """The tensor maps of A and B. Make them in the host function."""

    def __init__(self, a: Any, b: Any, config: Config, tiles: Any = None) -> None:
        same_rows, same_columns = (tiles.same_rows, tiles.same_columns) if tiles else (None, None)
        a_shape, b_shape = (config.rows, config.depth), (config.depth, config.columns)
        self.a = nv.TMA.tiled(a, a_shape, multicast=same_rows)
        self.b = nv.TMA.tiled(b, b_shape, multicast=same_columns)
        self._steps = nv.cdiv(a.shape[1], config.depth)
        self._apart = config.apart

    def steps(self, part: Any, parts: int) -> Any:
        """The steps of one part of K.

        Parts interleave, so that memory is read in long runs. But steps that share a line of L2
        are best left to one block, or the line may be fetched twice.
        """
        if self._apart:
            each, spare = divmod(self._steps, parts)
            first, end = (each * i + nv.minimum(i, spare) for i in (part, part + 1))
            return nv.range(first, end)
        return nv.range(part if parts > 1 else 0, self._steps, parts)


class MainLoop:
    """The ring of stages between the roles. Make it in the kernel."""

    def __init__(self, operands: Operands, config: Config) -> None:
        self.operands, self.config = operands, config
        self.a_tiles = operands.a.shared_tiles(config.stages, name="a_tiles")
        self.b_tiles = operands.b.shared_tiles(config.stages, name="b_tiles")
        self.ring = nv.Pipeline(
            config.stages,
            consumers=1 if config.ping_pong else config.consumers,
            multicast=config.cluster != (1, 1),
            name="ring",
        )

    def start(self) -> None:
        """Producer: get ready while the previous kernel ends, then let the next do the same."""
        self.operands.a.prefetch()
        self.operands.b.prefetch()
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

    def load(self, m: Any, n: Any, steps: Any) -> None:
        """Producer: load these steps of the tile at (m, n)."""
        a_cache, b_cache, _ = self.config.cache_policies
        for step in steps:
            stage, k = self.ring.acquire(), step * self.config.depth
            self.operands.a.load(self.a_tiles[stage.index], stage, at=(m, k), cache=a_cache)
            self.operands.b.load(self.b_tiles[stage.index], stage, at=(k, n), cache=b_cache)
            self.ring.commit(stage)

    def multiplier(self, top: Any, steps: Any, turn: Any = None) -> Multiplier:
        """Consumer: what sums `steps` products, from row `top` of each tile."""
        rows = self.a_tiles[:, top : top + self.config.consumer_rows]
        return Multiplier(self.ring, rows, self.b_tiles, steps, turn)
