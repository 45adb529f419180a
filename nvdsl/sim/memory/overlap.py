"""Programmatic dependent launch: the kernels that may still run when an early one starts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nvdsl.core.errors import SourceLine
from nvdsl.sim.memory.actors import Sites
from nvdsl.sim.memory.shadow import Shadow
from nvdsl.sim.memory.spaces import Allocation
from nvdsl.sim.values import NDArray


@dataclass(frozen=True)
class PreviousKernel:
    name: str
    sites: Sites
    shadows: Mapping[Allocation, Mapping[int, Shadow]]


@dataclass(frozen=True)
class Overlap:
    previous: Sequence[PreviousKernel]
    constants: Sequence[range]  # the addresses that the early kernel may read before its wait

    def is_constant(self, low: int, high: int) -> bool:
        return any(span.start <= low and high <= span.stop for span in self.constants)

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
