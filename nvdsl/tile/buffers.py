"""Shared tiles, whose order, swizzle, stages and place are chosen after the trace."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import overload

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import DYNAMIC, defining_op
from nvdsl.hw.tiles import Tile, widest_swizzle
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.indexing import Key, full_key, window
from nvdsl.lang.values.number import Integer, Number, Numeric, cast, form_of, integer, known_value
from nvdsl.tile import checks
from nvdsl.tile.dialect import TensorType, create, get, put
from nvdsl.tile.layouts import Extents
from nvdsl.tile.program import TileProgram, current_program, is_building, require_building, type_of


@dataclass(frozen=True)
class Storage:
    """A `tile.shared` op: the memory behind a shared tile and its views."""

    op: ir.Operation
    program: TileProgram = field(default_factory=current_program, compare=False, repr=False)

    @staticmethod
    def create(shape: Extents, dtype: DType, name: str | None) -> Storage:
        program = current_program("tile.shared")
        kind = f"!tile.buffer<{TensorType(shape, dtype).mlir}>"
        with ir.InsertionPoint(program.top):
            op = create("shared", results=[kind], number=program.buffers, name=name)
        program.buffers += 1
        return Storage(op)

    def __hash__(self) -> int:
        return hash(self.op.result)  # an op's own hash changes with its attributes

    def __str__(self) -> str:
        name = get(self.op, "name") if is_building(self.program) else None
        return name or "a shared tile"

    @property
    def type(self) -> TensorType:
        require_building(self.program, "a shared tile")
        return type_of(self.op.result)

    @property
    def number(self) -> int:
        return get(self.op, "number")

    @property
    def column_major(self) -> bool:
        return get(self.op, "column_major", False)

    @property
    def swizzle(self) -> int | None:
        """In bytes, if it lies in panels as an `nv.Tile` does. None if it is a plain array."""
        return get(self.op, "swizzle")

    @property
    def stages(self) -> int | None:
        """None unless a pipelined loop fills it."""
        return get(self.op, "stages")

    @property
    def is_raw(self) -> bool:
        """Whether low-level code holds it, so that it is row-major with the widest swizzle."""
        return get(self.op, "raw", False)

    @property
    def is_exposed(self) -> bool:
        """Whether low-level code may write it."""
        return self.is_raw or get(self.op, "elements_written", False)

    @property
    def whole(self) -> SharedTile:
        return SharedTile(self, (0, 0), self.type.shape)


@dataclass(frozen=True, eq=False)
class SharedTile:
    """A matrix in shared memory, or a view of one: `t.T`, or a slice of a constant size."""

    buffer: Storage
    corner: tuple[Integer, ...]  # in the buffer's own axes, as is `extents`
    extents: Extents
    transposed: bool = False
    stage: ir.Value = None  # which of the buffer's, once its loop is scheduled

    @staticmethod
    def of(item: ir.Value) -> SharedTile | None:
        """What an op's operand stands for, if it is a shared tile."""
        op = defining_op(item)
        if op is None or op.name not in ("tile.shared", "tile.view"):
            return None
        if op.name == "tile.shared":
            return Storage(op).whole
        whole, *numbers = op.operands
        stage = numbers.pop(0) if op.attributes["operandSegmentSizes"][1] else None
        multiples, given = iter(get(op, "multiples", [])), iter(numbers)
        corner = tuple(
            Number(next(given), dtypes.i32, Affine.unknown(None, next(multiples)))
            if start == DYNAMIC
            else start
            for start in get(op, "corner")
        )
        transposed, shape = get(op, "transposed", False), type_of(item).shape
        extents = shape[::-1] if transposed else shape
        return SharedTile(Storage(defining_op(whole)), corner, extents, transposed, stage)

    def operand(self) -> ir.Value:
        """The value by which an op takes it."""
        if self.is_whole and not self.transposed and self.stage is None:
            return self.buffer.op.result
        moving = [start for start in self.corner if isinstance(start, Number)]
        return create(
            "view",
            self.buffer.op.result,
            self.stage,
            [cast(start, dtypes.i32) for start in moving],
            results=[f"!tile.buffer<{TensorType(self.shape, self.dtype).mlir}>"],
            corner=[DYNAMIC if isinstance(start, Number) else start for start in self.corner],
            multiples=[start.form.multiple for start in moving] or None,
            transposed=self.transposed,
        ).result

    @property
    def dtype(self) -> DType:
        return self.buffer.type.dtype

    @property
    def shape(self) -> Extents:
        return self.extents[::-1] if self.transposed else self.extents

    @property
    def T(self) -> SharedTile:
        return replace(self, transposed=not self.transposed)

    @property
    def is_whole(self) -> bool:
        return self.extents == self.buffer.type.shape

    @property
    def column_major(self) -> bool:
        return self.buffer.column_major != self.transposed

    @property
    def grain(self) -> Extents:
        """Along each of the buffer's axes, a number that divides both of its bounds."""
        pairs = zip(self.corner, self.extents, strict=True)
        return tuple(math.gcd(form_of(start).multiple, size) for start, size in pairs)

    def meets(self, other: SharedTile) -> bool:
        """Whether the two may have an element in common."""
        axes = zip(self.corner, self.extents, other.corner, other.extents, strict=True)
        return self.buffer == other.buffer and not any(
            isinstance(a, int) and isinstance(b, int) and (a + m <= b or b + n <= a)
            for a, m, b, n in axes
        )

    def __repr__(self) -> str:
        if not is_building(self.buffer.program):
            return f"<a shared tile of {list(self.shape)}>"
        return f"<{self.buffer}: {self.dtype}{list(self.shape)}>"

    def __str__(self) -> str:
        if not is_building(self.buffer.program):
            return repr(self)
        bounds = ", ".join(
            "?" if isinstance(start, Number) else f"{start}:{start + size}"
            for start, size in zip(self.corner, self.extents, strict=True)
        )
        part = "" if self.is_whole else f"[{bounds}]"
        return f"{self.buffer}{part}{'.T' if self.transposed else ''}"

    def name_after(self, name: str) -> None:
        put(self.buffer.op, name=get(self.buffer.op, "name", name))

    def _element(self, key: Key) -> list[Number] | None:
        keys = full_key(key, 2)
        if any(k is None or isinstance(k, slice) for k in keys):
            return None
        starts = (window(k, self.shape[axis], axis).start for axis, k in enumerate(keys))
        return [integer(start, dtypes.i32, "a tile's index") for start in starts]

    @overload
    def __getitem__(self, key: tuple[Integer, Integer]) -> Number: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: Key) -> SharedTile: ...
    def __getitem__(self, key: Key) -> SharedTile | Number:
        require_building(self.buffer.program, "a shared tile")
        if (element := self._element(key)) is not None:
            put(self.buffer.op, elements_read=True)
            op = create("read", self.operand(), *element, results=[self.dtype.mlir])
            return Number(op.result, self.dtype)
        keys = full_key(key, 2)
        if not all(isinstance(k, slice) for k in keys):
            raise TraceError(f"{self!r} takes two indices or two slices, not {key!r}")
        corner, extents = list(self.corner), list(self.extents)
        for axis, part in enumerate(keys[::-1] if self.transposed else keys):
            chosen = window(part, extents[axis], axis)
            start, size = known_value(chosen.start), known_value(chosen.size)
            if not size or chosen.step != 1:
                raise TraceError(
                    f"a slice of {self!r} needs a constant size and a step of 1; "
                    "tile.load gives a fragment, which takes any step"
                )
            inside = (chosen.start >= 0) & (chosen.start <= extents[axis] - size)
            if inside is False or size > extents[axis]:
                raise TraceError(f"a slice of {size} from {chosen.start} leaves {self!r}")
            checks.expect(inside, f"the slice passes the edge of {self}")
            if size < extents[axis]:
                corner[axis] += chosen.start if start is None else start
            extents[axis] = size
        return replace(self, corner=tuple(corner), extents=tuple(extents))

    def __setitem__(self, key: Key, item: Numeric) -> None:
        require_building(self.buffer.program, "a shared tile")
        element = self._element(key)
        if element is None:
            raise TraceError(f"use tile.copy or tile.fill to write more than one element of {self}")
        number = cast(item, self.dtype)
        if not isinstance(number, Number):
            raise TraceError(f"one element cannot hold {item!r}; use tile.copy")
        put(self.buffer.op, elements_written=True)
        create("write", self.operand(), *element, number)

    @property
    def raw(self) -> Tile:
        """The same memory as `nv.shared_tile` gives it; in a pipelined loop, the present stage."""
        current_program("a tile's raw view")
        shape = self.buffer.type.shape
        swizzle = widest_swizzle(shape[1] * self.dtype.itemsize)
        put(self.buffer.op, raw=True)
        raw = create("raw", self.buffer.op.result, results=["i32"]).result
        offset = Number(raw, dtypes.i32, Affine.unknown(None, hopper.shared_alignment(swizzle)))
        part = self.part_of(Tile(shape, self.dtype, swizzle, offset))
        assert isinstance(part, Tile)
        return part

    def part_of(self, whole: Tile | Array) -> Tile | Array:
        """This view of one stage of its buffer."""
        (top, left), (rows, columns) = self.corner, self.extents
        part = whole if self.is_whole else whole[top : top + rows, left : left + columns]
        return part.T if self.transposed else part


def tiles_of(op: ir.Operation) -> list[SharedTile]:
    """The shared tiles that a tile op reads or writes."""
    if op.name not in _USERS:
        return []
    return [tile for tile in map(SharedTile.of, list(op.operands)[:2]) if tile is not None]


def tile_written(op: ir.Operation) -> SharedTile | None:
    at = _WRITTEN.get(op.name)
    return None if at is None else SharedTile.of(op.operands[at])


_WRITTEN = {"tile.copy": 1, "tile.fill": 0, "tile.write": 0, "tile.pad": 1}
_USERS = (*_WRITTEN, "tile.load", "tile.gemm", "tile.read", "tile.raw", "tile.arrived")


def uses_of_buffers(ops: list[ir.Operation]) -> dict[Storage, list[ir.Operation]]:
    """Those of `ops` that use each buffer, in order."""
    uses: dict[Storage, list[ir.Operation]] = {}
    for op in ops:
        for buffer in dict.fromkeys(tile.buffer for tile in tiles_of(op)):
            uses.setdefault(buffer, []).append(op)
    return uses
