"""The pixels that TMA's im2col mode visits, as the PTX ISA describes its walk."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from nvdsl.core.errors import KernelError, MemoryAccessError
from nvdsl.core.program import PixelBox, TensorMap
from nvdsl.sim import access
from nvdsl.sim.machine.strand import Strand
from nvdsl.sim.memory.actors import AccessSite
from nvdsl.sim.memory.conflicts import Agent
from nvdsl.sim.memory.spaces import CHUNK
from nvdsl.sim.values import RAW, NDArray


@lru_cache(maxsize=256)
def _walk(box: PixelBox, extents: tuple[int, ...], start: tuple[int, ...], count: int) -> NDArray:
    """`[count, axes]` positions, image first. An axis that leaves the box carries into the next."""
    position, visited = list(start), []
    for _ in range(count):
        visited.append(tuple(position))
        for axis in reversed(range(len(extents))):
            position[axis + 1] += box.steps[axis]
            if position[axis + 1] < extents[axis] + box.upper[axis]:
                break
            position[axis + 1] = box.lower[axis]
        else:
            position[0] += 1
    return np.array(visited, np.int64)


class Column:
    """The pixels and channels of one copy. `corner` and `offsets` go outermost first."""

    def __init__(
        self,
        strand: Strand,
        site: AccessSite,
        tensor_map: TensorMap,
        corner: list[int],
        offsets: list[int],
    ) -> None:
        view, box, self.shape = tensor_map.view, tensor_map.im2col, tensor_map.box
        assert box is not None
        self.map, self.item = tensor_map, view.dtype.itemsize
        self.size = self.shape[0] * self.shape[1] * self.item
        *start, channel = corner
        extents, offsets = view.shape[1:-1], offsets or [0] * len(box.steps)
        for at, low, high, extent in zip(start[1:], box.lower, box.upper, extents, strict=True):
            if not low <= at < extent + high:
                raise MemoryAccessError(
                    f"an im2col copy of {view.name} starts its window at {tuple(start[1:])}; "
                    f"{at} is outside the range {low} to {extent + high - 1} that its map allows",
                    site.line,
                )
        if not all(0 <= offset < 1 << 16 // len(offsets) for offset in offsets):
            raise KernelError(
                f"an im2col load of {view.name} has the tap offsets {tuple(offsets)}; "
                f"each must be 0 to {(1 << 16 // len(offsets)) - 1}",
                site.line,
            )
        pixels = _walk(box, extents, tuple(start), self.shape[0]) + np.array([0, *offsets])
        self.rows = np.flatnonzero(((pixels >= 0) & (pixels < view.shape[:-1])).all(axis=1))
        low, high = max(channel, 0), min(channel + self.shape[1], view.shape[-1])
        self.channels = slice(low - channel, high - channel)
        self.extents = [len(self.rows), max(high - low, 0)]
        self.is_empty = 0 in self.extents
        self.memory = strand.grid.allocation(view.address, site)
        self.starts = view.address + (pixels[self.rows] @ view.strides[:-1] + low) * self.item
        if not self.is_empty:
            end = int(self.starts.max()) + self.extents[1] * self.item
            access.check_range(strand, site, self.memory, int(self.starts.min()), end)

    def addresses(self, unit: int) -> NDArray:
        """Of every `unit` bytes that lie inside the tensor, pixel by pixel."""
        return (self.starts[:, None] + np.arange(0, self.extents[1] * self.item, unit)).ravel()

    def read(self, strand: Strand, agent: Agent, site: AccessSite) -> NDArray:
        """The whole column as `[chunks, 16]` bytes, with zeros for what the tensor lacks."""
        data = np.zeros(self.shape, RAW[self.item])
        if not self.is_empty:
            unit = self.item if self.extents[1] * self.item % CHUNK else CHUNK
            found = access.read(strand, agent, site, self.memory, self.addresses(unit), unit)
            data[self.rows, self.channels] = found.reshape(len(self.rows), -1).view(data.dtype)
        return data.view(np.uint8).reshape(-1, CHUNK)

    def clip(self, chunks: NDArray) -> NDArray:
        """Those of a whole column's `chunks` that lie inside the tensor."""
        data = chunks.view(RAW[self.item]).reshape(self.shape)[self.rows, self.channels]
        return np.ascontiguousarray(data).view(np.uint8).reshape(-1, CHUNK)
