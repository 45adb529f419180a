"""Shared tiles whose layout, and number of stages, are chosen after the trace."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import SourceLine, TraceError
from nvdsl.hw.tiles import Tile, shared_tile, widest_swizzle
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.indexing import full_key, window
from nvdsl.lang.values.number import Number, cast, known_value
from nvdsl.tile.steps import current_recording

_SLICE_STEP = 8


@dataclass(eq=False)
class Buffer:
    """The memory behind a shared tile and its views."""

    shape: tuple[int, ...]
    dtype: DType
    line: SourceLine | None
    name: str | None = None
    is_raw: bool = False  # low-level code holds it, so it is row-major with the widest swizzle
    # Along each axis, a number that divides the extent and the bounds of every slice.
    grain: list[int] = field(default_factory=list)
    column_major: bool = False
    storage: Any = None

    def __str__(self) -> str:
        return self.name or "a shared tile"

    def can_be_column_major(self) -> bool:
        return not self.is_raw and self.grain[0] * self.dtype.itemsize % hopper.TMA_ALIGNMENT == 0

    @property
    def swizzle(self) -> int:
        run = self.shape[1] if self.is_raw else self.grain[not self.column_major]
        return widest_swizzle(run * self.dtype.itemsize)

    def allocate(self, stages: int) -> None:
        stored = self.shape[::-1] if self.column_major else self.shape
        stack = shared_tile((stages, *stored), self.dtype, swizzle=self.swizzle, name=str(self))
        self.storage = stack.T if self.column_major else stack


@dataclass(frozen=True)
class SharedTile:
    """A matrix in shared memory, or a view of one: `t.T`, or a slice with constant bounds."""

    buffer: Buffer
    corner: tuple[int, ...]  # in the buffer's own axes, as is `extents`
    extents: tuple[int, ...]
    transposed: bool = False

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extents[::-1] if self.transposed else self.extents

    @property
    def T(self) -> SharedTile:
        return replace(self, transposed=not self.transposed)

    @property
    def is_whole(self) -> bool:
        return self.extents == self.buffer.shape

    @property
    def column_major(self) -> bool:
        return self.buffer.column_major != self.transposed

    def __repr__(self) -> str:
        return f"<{self.buffer}: {self.dtype}{list(self.shape)}>"

    def __str__(self) -> str:
        bounds = ", ".join(f"{a}:{a + n}" for a, n in zip(self.corner, self.extents, strict=True))
        return f"{self.buffer}{'' if self.is_whole else f'[{bounds}]'}{'.T' * self.transposed}"

    def name_after(self, name: str) -> None:
        self.buffer.name = self.buffer.name or name

    def _element(self, key: Any) -> tuple[Any, ...] | None:
        keys = full_key(key, 2)
        if any(k is None or isinstance(k, slice) for k in keys):
            return None
        return tuple(window(k, self.shape[axis], axis).start for axis, k in enumerate(keys))

    def __getitem__(self, key: Any) -> Any:
        if (element := self._element(key)) is not None:
            recording = current_recording("reading a shared tile")
            raw = recording.add("read", None, self, extra=element, result=self.dtype.mlir)
            return Number(raw, self.dtype)
        keys = full_key(key, 2)
        if not all(isinstance(k, slice) for k in keys):
            raise TraceError(f"{self!r} takes two indices or two slices, not {key!r}")
        corner, extents = list(self.corner), list(self.extents)
        for axis, part in enumerate(keys[::-1] if self.transposed else keys):
            chosen = window(part, extents[axis], axis)
            start, size = known_value(chosen.start), known_value(chosen.size)
            if start is None or not size or chosen.step != 1:
                raise TraceError(f"a slice of {self!r} needs constant bounds and a step of 1")
            if size != extents[axis] and math.gcd(start, size) % _SLICE_STEP:
                raise TraceError(
                    f"{self!r} is cut at {start}:{start + size}; "
                    f"both must be multiples of {_SLICE_STEP}"
                )
            corner[axis], extents[axis] = corner[axis] + start, size
            self.buffer.grain[axis] = math.gcd(self.buffer.grain[axis], start, size)
        return replace(self, corner=tuple(corner), extents=tuple(extents))

    def __setitem__(self, key: Any, item: Any) -> None:
        element = self._element(key)
        if element is None:
            raise TraceError(f"use tile.copy or tile.fill to write more than one element of {self}")
        extra = element, cast(item, self.dtype)
        current_recording("writing a shared tile").add("write", self, extra=extra)

    @property
    def raw(self) -> Tile:
        """The same memory as `nv.shared_tile` gives it. In a pipelined loop, this turn's stage."""
        self.buffer.is_raw = True
        raw = current_recording("a tile's raw view").add("raw", None, self, result="i32")
        swizzle = self.buffer.swizzle
        offset = Number(raw, dtypes.i32, Affine.unknown(None, hopper.shared_alignment(swizzle)))
        return self.part_of(Tile(self.buffer.shape, self.dtype, swizzle, offset))

    def part_of(self, whole: Tile) -> Tile:
        """This view of one stage of its buffer."""
        (top, left), (rows, columns) = self.corner, self.extents
        part = whole if self.is_whole else whole[top : top + rows, left : left + columns]
        return part.T if self.transposed else part
