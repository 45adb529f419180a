"""The pipelines through which tiles reach the backward kernel's consumers."""

from __future__ import annotations

from collections.abc import Sequence

import nvdsl as nv
from nvdsl.kernels.flash.backward.tiling import CONSUMERS
from nvdsl.kernels.flash.streams import Clearer

_WARP = 32


class Loads:
    """Each stage has a tile of each of `maps`. One thread loads it or, if it `clears`, a warp.

    A release has no fence, as the consumers pass one after their last read in any case.
    """

    def __init__(
        self, name: str, stages: int, maps: Sequence[nv.TMA], clears: bool, cache: str | None = None
    ) -> None:
        self._cache = cache
        self._maps, self.clears, self.threads = maps, clears, _WARP if clears else 1
        self.tiles = [tma.shared_tiles(stages, name=name) for tma in maps]
        self.pipeline = nv.Pipeline(
            stages, consumers=CONSUMERS, producers=self.threads, fences=False, name=name
        )
        if clears:
            self._clearer = Clearer(name)

    def leads(self) -> nv.Boolean:
        """Whether this is the thread that starts the loads."""
        return not self.clears or nv.elect("warp")

    def fill(
        self, stage: nv.Stage, corners: Sequence[Sequence[nv.Integer]], rows: nv.Integer
    ) -> None:
        """Load a stage and commit it. Only the first `rows` rows belong to the sequence."""
        tiles = [each[stage.index] for each in self.tiles]

        def start(barrier: nv.Mbarrier | nv.Stage) -> None:
            for tma, tile, corner in zip(self._maps, tiles, corners, strict=True):
                tma.load(tile, barrier, at=corner, cache=self._cache)

        if self.clears and rows < tiles[0].shape[0]:
            self._clearer.load(tiles, start, rows)
        elif self.leads():
            start(stage)
        self.pipeline.commit(stage)
