"""What one call will do, with every size known and every address still open.

A `View` in a plan has a buffer's number as its `base`: the array arguments come first, and the
scratch allocations after them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nvdsl.core.errors import SourceLine
from nvdsl.core.program import Launch, TensorMap, View


@dataclass(frozen=True)
class Scratch:
    """A `gpu.alloc`. Its buffer begins `before` bytes ahead of its first element."""

    name: str
    size: int
    before: int = 0


@dataclass(frozen=True)
class Copy:
    target: View
    source: View


@dataclass(frozen=True)
class Fill:
    target: View
    element: bytes


@dataclass(frozen=True)
class Alignment:
    """A view must start on a boundary, which depends on where its buffer lies."""

    view: View
    boundary: int
    line: SourceLine | None
    for_tma: bool = False


@dataclass(frozen=True)
class Separation:
    """Two views must not overlap, or, if they `may_coincide`, only element for element."""

    first: View
    second: View
    may_coincide: bool
    message: str
    line: SourceLine | None


@dataclass(eq=False)
class Plan:
    scratch: list[Scratch] = field(default_factory=list)
    steps: list[Copy | Fill | Launch] = field(default_factory=list)
    alignments: list[Alignment] = field(default_factory=list)
    separations: list[Separation] = field(default_factory=list)
    # Pairs of buffers whose trace depends on whether they overlap.
    watched_pairs: set[tuple[int, int]] = field(default_factory=set)
    used: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)
    # The position of the argument that a launch is handed as it is, by step and parameter.
    forwarded: dict[tuple[int, int], int] = field(default_factory=dict)
    # The positions of the arguments that the host does anything else with.
    computed_on: set[int] = field(default_factory=set)
    doubles: set[int] = field(default_factory=set)  # the positions of those passed as f64

    @property
    def only_launches(self) -> bool:
        plain = (isinstance(step, Launch) and not step.kernel.waits for step in self.steps)
        return not self.scratch and all(plain)


def moved(value: Any, base: int) -> Any:
    """A view, or a tensor map of one, in the buffer at `base`."""
    if isinstance(value, TensorMap):
        return TensorMap(**{**vars(value), "view": moved(value.view, base)})
    return View(value.name, value.dtype, base, value.offset, value.shape, value.strides)


def placed(launch: Launch, addresses: Sequence[int]) -> Launch:
    """`launch` with each buffer's number replaced by its address."""
    arguments = []
    for value in launch.arguments:
        view = value.view if isinstance(value, TensorMap) else value
        arguments.append(moved(value, addresses[view.base]) if isinstance(view, View) else value)
    return Launch(launch.kernel, launch.grid, launch.block, tuple(arguments))


def address_of(view: View, addresses: Sequence[int], offset: int = 0) -> int:
    return addresses[view.base] + (view.offset + offset) * view.dtype.itemsize
