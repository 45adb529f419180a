"""Runs a plan. The GPU and the simulator take the same path, and differ only in their `Queue`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import ArgumentError
from nvdsl.core.program import Launch
from nvdsl.runtime.host import overlaps, strides
from nvdsl.runtime.host.plan import Copy, Fill, Plan, address_of
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries import autograd, mirrors
from nvdsl.runtime.libraries.adapters import Array


class Queue(Protocol):
    """A device's memory and kernels, used in order. Allocations are aligned to 256 bytes."""

    def reaches(self, array: Array) -> bool:
        """Whether kernels can use the array where it is."""

    def allocate(self, size: int, name: str) -> int: ...
    def free(self, address: int) -> None: ...
    def write(self, address: int, data: np.ndarray) -> None: ...
    def read(self, address: int, size: int) -> np.ndarray: ...
    def copy(self, target: int, source: int, size: int) -> None: ...
    def fill(self, address: int, element: bytes, count: int) -> None: ...
    def launch(self, launch: Launch, addresses: tuple[int, ...]) -> None: ...


def check_arrays(plan: Plan, arrays: Sequence[Array], names: Sequence[str]) -> None:
    """Check what a plan leaves open: whether outputs are writable, and where arrays start."""
    for number, array in enumerate(arrays):
        if number in plan.written and not array.writable:
            raise ArgumentError(f"{names[number]} is read-only, but the function may write to it")
    overlaps.check_separations(plan, arrays)
    starts = [array.address for array in arrays] + [each.before for each in plan.scratch]
    for needed in plan.alignments:
        view, address = needed.view, address_of(needed.view, starts)
        excess = address % needed.boundary
        if excess and needed.for_tma:
            layout = view.name, view.shape, view.strides, view.dtype.itemsize
            hopper.check_tensor_map(*layout, address=address, line=needed.line)
        elif excess:
            raise ArgumentError(
                f"{view.name} starts {excess} bytes past a {needed.boundary}-byte boundary, "
                f"but the kernel accesses it {needed.boundary} bytes at a time; pass a copy"
            )


def admit(name: str, plan: Plan, passed: Sequence[Argument]) -> None:
    """The last step before the function `name` runs on these array arguments."""
    check_arrays(plan, [each.value for each in passed], [each.name for each in passed])
    used = [each.given for n, each in enumerate(passed) if n in plan.used or n in plan.written]
    autograd.announce(name, used, [x.given for n, x in enumerate(passed) if n in plan.written])


def execute(plan: Plan, arrays: Sequence[Array], names: Sequence[str], queue: Queue) -> None:
    """Allocate everything first, so that running out of memory leaves the arrays untouched."""
    addresses = [array.address for array in arrays]
    apart = {n: a for n, a in enumerate(arrays) if n in plan.used and not queue.reaches(a)}
    allocations: list[int] = []

    def allocate(size: int, name: str) -> int:
        allocations.append(queue.allocate(max(size, 1), name))
        return allocations[-1]

    try:
        copies = []
        for mirror in mirrors.group(apart):
            name = " and ".join(names[number] for number in sorted(mirror.arrays))
            start = allocate(mirror.padding + mirror.high - mirror.low, name)
            for number in mirror.arrays:
                addresses[number] = start + mirror.offset(number)
            copies.append((mirror, start + mirror.padding))
            queue.write(start + mirror.padding, mirror.load())
        addresses += [allocate(each.size, each.name) + each.before for each in plan.scratch]
        placement = tuple(addresses)
        for step in plan.steps:
            _run_step(step, placement, queue)
        for mirror, start in copies:
            if not plan.written.isdisjoint(mirror.arrays):
                mirror.store(queue.read(start, mirror.high - mirror.low), plan.written)
    finally:
        for address in allocations:
            queue.free(address)


def _run_step(step: Copy | Fill | Launch, addresses: tuple[int, ...], queue: Queue) -> None:
    if isinstance(step, Launch):
        queue.launch(step, addresses)
    elif isinstance(step, Fill):
        for length, (offset,) in strides.runs(step.target.shape, step.target.strides):
            queue.fill(address_of(step.target, addresses, offset), step.element, length)
    else:
        target, source = step.target, step.source
        for length, (to, start) in strides.runs(target.shape, target.strides, source.strides):
            ends = address_of(target, addresses, to), address_of(source, addresses, start)
            queue.copy(*ends, length * target.dtype.itemsize)
