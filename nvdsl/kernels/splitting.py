"""Cluster split-K for persistent kernels: all blocks of a cluster visit the same tiles."""

from __future__ import annotations

from typing import TypeVar

import nvdsl as nv

S = TypeVar("S", bound=nv.TileScheduler)


def split_tiles(tiles: S, split: int) -> S:
    """Give each block of a scheduler that has no clusters `split - 1` peers."""
    tiles.grid, tiles.cluster_size = tiles.grid * split, tiles.cluster_size * split
    return tiles
