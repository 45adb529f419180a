"""The pipelines through which tiles reach the backward kernel's consumers."""

from __future__ import annotations

from collections.abc import Sequence

import nvdsl as nv
from nvdsl.kernels.flash.backward.tiling import CONSUMERS
from nvdsl.kernels.flash.streams import clear_rows

_WARP = 32


class Loads:
    """Each stage has a tile of each of `maps`. One thread loads it or, if it `clears`, a warp.

    That zeroes the rows past a packed sequence's end, where a weight of 0 would not hide a NaN.
    A release has no fence, as the consumers pass one after their last read in any case.
    """

    def __init__(self, name: str, stages: int, maps: Sequence[nv.TMA], clears: bool) -> None:
        self._maps, self.clears, self.threads = maps, clears, _WARP if clears else 1
        self.tiles = [tma.shared_tiles(stages, name=name) for tma in maps]
        self.ring = nv.Pipeline(
            stages, consumers=CONSUMERS, producers=self.threads, fences=False, name=name
        )
        if clears:
            self._landed = nv.Mbarriers(1, name=f"{name}.landed")[0]
            self._landed.init(1, predicate=nv.thread_rank() == 0)
            self._phase = nv.local((), nv.i32)
            self._phase[()] = 0

    def leads(self) -> nv.Boolean:
        """Whether this is the thread that starts the loads."""
        return not self.clears or nv.elect("warp")

    def fill(
        self, stage: nv.Stage, corners: Sequence[Sequence[nv.Integer]], rows: nv.Integer
    ) -> None:
        """Load a stage and commit it. Only the first `rows` rows belong to the sequence."""
        tiles = [each[stage.index] for each in self.tiles]
        loads = list(zip(self._maps, tiles, corners, strict=True))
        if self.clears and rows < tiles[0].shape[0]:
            if self.leads():
                self._landed.expect(*tiles)
                for tma, tile, corner in loads:
                    tma.load(tile, self._landed, at=corner)
            self._landed.try_wait(self._phase[()])
            self._phase[()] ^= 1
            for tile in tiles:
                clear_rows(tile, rows)
            nv.fence_proxy("shared")
        elif self.leads():
            for tma, tile, corner in loads:
                tma.load(tile, stage, at=corner)
        self.ring.commit(stage)
