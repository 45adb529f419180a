"""Programmatic dependent launch: the kernels that may still run when an early one starts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nvdsl.core.program import Kernel, View
from nvdsl.sim.memory.actors import AccessSite
from nvdsl.sim.memory.footprints import Footprint
from nvdsl.sim.values import NDArray

_MOST_RESIDENT_KERNELS = 128


@dataclass(frozen=True)
class PreviousKernel:
    name: str
    footprints: Sequence[Footprint]
    # A wait covers the kernel just before, and what that has waited for. So none covers this one
    # once an early kernel after it has ended without waiting.
    skipped_by: Kernel | None = None
    is_of_earlier_call: bool = False


class Rival(NamedTuple):
    """A previous kernel's access that conflicts with one of the early kernel."""

    kernel: PreviousKernel
    site: AccessSite


class Stream:
    """The kernels, of this call and of earlier ones, that an early kernel may run beside."""

    def __init__(self) -> None:
        self.running: list[PreviousKernel] = []

    def add(
        self, kernel: Kernel, footprints: Sequence[Footprint], *, waits: bool, separates: bool
    ) -> None:
        """A kernel `separates` its neighbours if it allows the next only after its own wait."""
        if not kernel.early_launch:
            self.drain()
        elif not waits:
            self.running = [replace(k, skipped_by=k.skipped_by or kernel) for k in self.running]
        elif separates:
            self.running = [each for each in self.running if each.skipped_by]
        self.running.append(PreviousKernel(kernel.name, footprints))
        del self.running[:-_MOST_RESIDENT_KERNELS]

    def drain(self) -> None:
        """Something has waited for all of them."""
        self.running = []

    def touches(self, span: range) -> bool:
        return any(each.lies_in(span) for kernel in self.running for each in kernel.footprints)

    def begin_call(self, spans: Sequence[range]) -> None:
        """Of the memory that earlier calls used, only these `spans` still exist."""
        kernels, self.running = self.running, []
        for kernel in kernels:
            if kept := [each for each in kernel.footprints if any(map(each.lies_in, spans))]:
                self.running.append(replace(kernel, footprints=kept, is_of_earlier_call=True))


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

    @cached_property
    def skipped(self) -> list[PreviousKernel]:
        """Those that may run on after the early kernel's wait."""
        return [kernel for kernel in self.previous if kernel.skipped_by]


def rival_among(
    kernels: Sequence[PreviousKernel], site: AccessSite, places: NDArray, size: int
) -> Rival | None:
    for kernel in reversed(kernels):
        for footprint in kernel.footprints:
            if footprint.conflicts_with(site) and footprint.meets(places, size):
                return Rival(kernel, footprint.site)
    return None
