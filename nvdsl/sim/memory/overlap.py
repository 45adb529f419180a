"""Programmatic dependent launch: the kernels that may still run when an early one starts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nvdsl.core.errors import SourceLine
from nvdsl.core.program import View
from nvdsl.sim.memory.actors import Sites
from nvdsl.sim.memory.shadow import Shadow
from nvdsl.sim.memory.spaces import Allocation
from nvdsl.sim.values import NDArray


@dataclass(frozen=True)
class PreviousKernel:
    name: str
    sites: Sites
    shadows: Mapping[Allocation, Mapping[int, Shadow]]


def _layout(view: View) -> tuple[int, list[tuple[int, int]]]:
    """A view's lowest address, and the stride and extent of each axis in bytes, widest first."""
    size = view.dtype.itemsize
    axes = [
        (stride * size, n) for stride, n in zip(view.strides, view.shape, strict=True) if stride
    ]
    start = view.address + sum(min(stride * (n - 1), 0) for stride, n in axes)
    return start, sorted([(1, size), *((abs(stride), n) for stride, n in axes)], reverse=True)


@dataclass(frozen=True)
class Overlap:
    previous: Sequence[PreviousKernel]
    constants: Sequence[View]  # what the early kernel may read before its wait

    def is_all_constant(self, low: int, high: int) -> bool:
        """A quick test, which holds only within a view that has no gaps."""
        for view in self.constants:
            start, steps = _layout(view)
            size = math.prod(extent for _, extent in steps)
            is_dense = size == 1 + sum(stride * (extent - 1) for stride, extent in steps)
            if is_dense and start <= low and high <= start + size:
                return True
        return False

    def is_constant(self, addresses: NDArray, size: int) -> bool:
        outside = np.concatenate([addresses, addresses + size - 1])
        for view in self.constants:
            start, steps = _layout(view)
            rest = outside - start
            for stride, extent in steps:
                rest = rest - np.clip(rest // stride, 0, extent - 1) * stride
            outside = outside[rest != 0]
        return not len(outside)

    def writes_any_of(self, memory: Allocation) -> bool:
        return any(kernel.shadows.get(memory) for kernel in self.previous)

    def writer(
        self, memory: Allocation, addresses: NDArray, size: int
    ) -> tuple[str, SourceLine | None] | None:
        """A previous kernel that writes some of these bytes, and its line."""
        if not self.writes_any_of(memory):
            return None
        unit = size & -size
        units = (addresses[:, None] + np.arange(0, size, unit)).ravel()
        pages = memory.shadow_numbers(units)
        for kernel in reversed(self.previous):
            for page, shadow in kernel.shadows.get(memory, {}).items():
                inside = units[pages == page]
                if len(inside) and (stamp := shadow.last_write(inside, min(unit, shadow.cell))):
                    return kernel.name, kernel.sites.of(stamp).line
        return None
