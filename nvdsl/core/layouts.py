"""Which thread holds which element of a tile that lives in registers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import WGMMA_M


class Mode(NamedTuple):
    """One digit of a thread's or a value's number: each step moves `stride` along `axis`.

    Threads that differ only in a digit without an axis hold copies of the same elements.
    """

    extent: int
    axis: int | None
    stride: int = 0


@dataclass(frozen=True)
class Layout:
    """An element's position is the sum over the digits of its thread and of its value.

    Digits go fastest first. Threads are numbered within an aligned group of `thread_count`.
    """

    shape: tuple[int, ...]
    threads: tuple[Mode, ...]
    values: tuple[Mode, ...]

    def __post_init__(self) -> None:
        """A digit may be given as a plain `(extent, axis, stride)`."""
        for name in ("threads", "values"):
            object.__setattr__(self, name, tuple(Mode(*mode) for mode in getattr(self, name)))
        for extent, axis, _ in self.threads + self.values:
            if extent < 1 or axis not in (None, *range(len(self.shape))):
                raise TraceError(f"a layout of {self.shape} has a digit of {extent} on axis {axis}")

    @staticmethod
    def accumulator(rows: int, columns: int) -> Layout:
        """wgmma's result, spread over one warpgroup."""
        return Layout(
            (rows, columns),
            threads=(Mode(4, 1, 2), Mode(8, 0, 1), Mode(4, 0, 16)),
            values=(
                Mode(2, 1, 1),
                Mode(2, 0, 8),
                Mode(columns // 8, 1, 8),
                Mode(rows // WGMMA_M, 0, WGMMA_M),
            ),
        )

    @staticmethod
    def wgmma_operand(rows: int, columns: int, item_bytes: int) -> Layout:
        """wgmma's A in registers. For 16-bit types it equals the accumulator's layout."""
        packed = 4 // item_bytes
        return Layout(
            (rows, columns),
            threads=(Mode(4, 1, packed), Mode(8, 0, 1), Mode(4, 0, 16)),
            values=(
                Mode(packed, 1, 1),
                Mode(2, 0, 8),
                Mode(columns // (4 * packed), 1, 4 * packed),
                Mode(rows // WGMMA_M, 0, WGMMA_M),
            ),
        )

    @staticmethod
    def private(*shape: int) -> Layout:
        """A whole row-major tile in each thread."""
        modes = (Mode(extent, axis, 1) for axis, extent in enumerate(shape))
        return Layout(shape, (), tuple(modes)[::-1])

    @staticmethod
    def interleaved(shape: tuple[int, int], threads: tuple[int, int], run: int = 1) -> Layout:
        """A matrix dealt to a row-major grid of `threads`, `run` neighbours in a row at a time."""
        (rows, columns), (down, across) = shape, threads
        if min(*shape, *threads, run) < 1 or rows % down or columns % (across * run):
            raise TraceError(
                f"{threads} threads with runs of {run} do not divide the shape {shape}"
            )
        return Layout(
            (rows, columns),
            threads=(Mode(across, 1, run), Mode(down, 0, 1)),
            values=(
                Mode(run, 1, 1),
                Mode(columns // (across * run), 1, across * run),
                Mode(rows // down, 0, down),
            ),
        )

    @property
    def thread_count(self) -> int:
        return math.prod(mode.extent for mode in self.threads)

    @cached_property
    def positions(self) -> tuple[tuple[int, ...], ...]:
        """Where each of a thread's values lies, relative to its first."""
        positions = [(0,) * len(self.shape)]
        for extent, axis, stride in self.values:
            positions = [
                tuple(at + step * stride * (i == axis) for i, at in enumerate(position))
                for step in range(extent)
                for position in positions
            ]
        return tuple(positions)

    @property
    def run(self) -> int:
        """How many consecutive values are neighbours along the last axis."""
        first = next((mode for mode in self.values if mode.extent > 1), Mode(1, None))
        return first.extent if (first.axis, first.stride) == (len(self.shape) - 1, 1) else 1

    def reduced(self, axis: int) -> Layout:
        """The layout of a reduction over `axis`, which every thread that took part holds."""
        return Layout(
            tuple(1 if i == axis else extent for i, extent in enumerate(self.shape)),
            tuple(Mode(mode.extent, None) if mode.axis == axis else mode for mode in self.threads),
            tuple(mode for mode in self.values if mode.axis != axis),
        )

    def transposed(self) -> Layout:
        """The same registers, seen with the axes in reverse."""

        def flip(modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
            last = len(self.shape) - 1
            return tuple(m if m.axis is None else m._replace(axis=last - m.axis) for m in modes)

        return Layout(self.shape[::-1], flip(self.threads), flip(self.values))

    def slice_step(self, axis: int) -> int:
        """The multiples at which `axis` can be cut without moving data between threads."""
        inner = [mode for mode in self.threads if mode.axis == axis and mode.extent > 1]
        spread = max((mode.extent * mode.stride for mode in inner), default=1)
        outer = [m.stride for m in self.values if m.axis == axis and m.stride >= spread]
        return max(outer, default=self.shape[axis])

    def sliced(self, axis: int, size: int) -> Layout:
        """The layout of `size` elements of `axis`, a multiple of `slice_step`."""
        step = self.slice_step(axis)
        # A digit of extent 1 may have the same stride as the one that is cut.
        cut = max(self.values, key=lambda mode: (mode[1:] == (axis, step), mode.extent))
        return Layout(
            tuple(size if i == axis else extent for i, extent in enumerate(self.shape)),
            self.threads,
            tuple(
                mode._replace(extent=size // step) if mode is cut else mode for mode in self.values
            ),
        )
