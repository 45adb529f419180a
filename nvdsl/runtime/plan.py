"""What one call will do, with every size known and every address still open.

A `View` in a plan has a buffer's number as its `base`: the array arguments come first, and the
scratch allocations after them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nvdsl.errors import SourceLine
from nvdsl.program import Launch, TensorMap, View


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


@dataclass(eq=False)
class Plan:
    scratch: list[Scratch] = field(default_factory=list)
    steps: list[Copy | Fill | Launch] = field(default_factory=list)
    alignments: list[Alignment] = field(default_factory=list)
    used: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)


def placed(launch: Launch, addresses: Sequence[int]) -> Launch:
    """`launch` with each buffer's number replaced by its address."""

    def place(value: Any) -> Any:
        if isinstance(value, View):
            base = addresses[value.base]
            return View(value.name, value.dtype, base, value.offset, value.shape, value.strides)
        if isinstance(value, TensorMap):
            return TensorMap(**{**vars(value), "view": place(value.view)})
        return value

    return Launch(launch.kernel, launch.grid, launch.block, tuple(map(place, launch.arguments)))


def address_of(view: View, addresses: Sequence[int], offset: int = 0) -> int:
    return addresses[view.base] + (view.offset + offset) * view.dtype.itemsize
