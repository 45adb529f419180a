"""The GEMM's producer: the tensor maps of A and B, and the loop that loads them."""

from __future__ import annotations

from typing import Any

import nvdsl as nv
from nvdsl.kernels.matmul.config import Config


class Producer:
    """Make it in the host function."""

    def __init__(self, a: Any, b: Any, config: Config, tiles: Any = None) -> None:
        same_rows, same_columns = (tiles.same_rows, tiles.same_columns) if tiles else (None, None)
        self.a = nv.TMA.tiled(a, (config.rows, config.depth), multicast=same_rows)
        self.b = nv.TMA.tiled(b, (config.depth, config.columns), multicast=same_columns)
        self._steps, self._config = nv.cdiv(a.shape[1], config.depth), config

    def steps(self, part: Any, parts: int) -> Any:
        """The steps of one part of K.

        Parts interleave, so that memory is read in long runs. But steps that share a line of L2
        are best left to one block, or the line may be fetched twice.
        """
        if self._config.apart:
            each, spare = divmod(self._steps, parts)
            first, end = (each * i + nv.minimum(i, spare) for i in (part, part + 1))
            return nv.range(first, end)
        return nv.range(part if parts > 1 else 0, self._steps, parts)

    def ring(self) -> nv.TilePipeline:
        config, maps = self._config, {"a_tiles": self.a, "b_tiles": self.b}
        sharers = 1 if config.ping_pong else config.consumers
        return nv.TilePipeline(config.stages, maps, consumers=sharers, name="ring")

    def start(self) -> None:
        """Get ready while the previous kernel ends, then let the next do the same."""
        self.a.prefetch()
        self.b.prefetch()
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

    def load(self, ring: nv.TilePipeline, m: Any, n: Any, steps: Any) -> None:
        a_cache, b_cache, _ = self._config.cache_policies
        for step in steps:
            k = step * self._config.depth
            ring.load({"at": (m, k), "cache": a_cache}, {"at": (k, n), "cache": b_cache})
