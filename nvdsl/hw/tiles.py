"""Swizzled tiles in shared memory: what TMA fills and wgmma reads."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias, overload, runtime_checkable

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.emit import nvvm
from nvdsl.emit.ops import MlirValue, elements, emit, from_elements, pick, value, vector_of
from nvdsl.emit.wgmma import SharedOperand, panel_bytes
from nvdsl.hw.matrices import moves_as_matrices, store_matrix
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.fragment import Fragment, FragmentLike
from nvdsl.lang.protocols import ByClass
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.ids import first_position, holds_original
from nvdsl.lang.values.indexing import Key, Window, bounded_window, full_key
from nvdsl.lang.values.memory import reserve_shared, shared_view
from nvdsl.lang.values.memref import static_shape
from nvdsl.lang.values.number import Integer, Number, Numeric, cast, form_of, integer, known_value

_CHUNK_BYTES = 16  # what a swizzle moves as one piece
_MATRIX_ROWS = 8


class Matrix(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...


@runtime_checkable
class SharedMatrix(Matrix, Protocol, metaclass=ByClass):
    """What wgmma can read from shared memory: a tile, or LLVM's descriptor."""

    def as_operand(self, *, rows_along_k: bool) -> SharedOperand: ...


class HeldMatrix(Matrix, FragmentLike, Protocol):
    """A fragment or an accumulator."""


LeftMatrix: TypeAlias = SharedMatrix | HeldMatrix


@dataclass(frozen=True)
class Product:
    """`a @ b`, which is computed when it is added to an accumulator."""

    a: LeftMatrix
    b: SharedMatrix


class Tile:
    """A matrix in shared memory, or a stack of them. It is an immutable view, like an array's.

    It is stored as panels of columns, each as wide as the swizzle. `tile.T` is the same memory.
    """

    run_time_fields = ("offset",)

    def __init__(self, shape: tuple[int, ...], dtype: DType, swizzle: int, offset: Integer) -> None:
        *stack, rows, columns = shape
        self.dtype = dtype
        self.swizzle = swizzle
        self.offset: Integer = offset  # in bytes, of its first row in its first panel
        self.stored_shape = (rows, columns)
        self.transposed = False
        self.first_column = 0  # within its first panel
        self.panel_stride = -(-rows // _MATRIX_ROWS) * _MATRIX_ROWS * panel_bytes(swizzle)
        matrix_bytes = -(-columns // self.panel_columns) * self.panel_stride
        self.stack = tuple(
            (n, matrix_bytes * math.prod(stack[i + 1 :])) for i, n in enumerate(stack)
        )
        self.footprint = matrix_bytes * math.prod(stack)
        self.marker: ir.Operation | None = None

    @property
    def panel_columns(self) -> int:
        return panel_bytes(self.swizzle) // self.dtype.itemsize

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = self.stored_shape[::-1] if self.transposed else self.stored_shape
        return (*(extent for extent, _ in self.stack), *matrix)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def T(self) -> Tile:
        """The last two axes swapped."""
        return self._with(transposed=not self.transposed)

    def __repr__(self) -> str:
        return f"<tile {self.dtype}{list(self.shape)}>"

    def __matmul__(self, other: SharedMatrix) -> Product:
        return Product(self, other)

    def __rmatmul__(self, other: LeftMatrix) -> Product:
        return Product(other, self)

    def __iter__(self) -> Iterator[Tile]:
        return (self[i] for i in range(self.shape[0]))

    def name_after(self, name: str) -> None:
        if self.marker is not None and "nvdsl.name" not in self.marker.attributes:
            self.marker.attributes["nvdsl.name"] = ir.StringAttr.get(name)

    def _with(self, **changes: object) -> Tile:
        view = copy.copy(self)
        vars(view).update(changes)
        return view

    def _select(self, key: Key) -> tuple[Tile, Window, Window]:
        """The stack that `key` selects, and its windows on the stored rows and columns."""
        keys = full_key(key, len(self.shape))
        if any(k is None for k in keys):
            raise TraceError(f"{self!r} cannot gain an axis")
        *outer, rows, columns = (bounded_window(k, self.shape[i], i) for i, k in enumerate(keys))
        offset, stack = self.offset, []
        for chosen, (_, stride) in zip(outer, self.stack, strict=True):
            offset += chosen.start * stride
            stack += [(self._size(chosen), stride)] if chosen.kept else []
        rows, columns = (columns, rows) if self.transposed else (rows, columns)
        return self._with(offset=offset, stack=tuple(stack)), rows, columns

    def _size(self, chosen: Window) -> int:
        size = known_value(chosen.size)
        if not size or chosen.step != 1 or not chosen.kept:
            raise TraceError(
                f"a slice of {self!r} keeps both axes of the matrix, "
                "with constant sizes and steps of 1"
            )
        return size

    @overload
    def __getitem__(self, key: tuple[Integer, Integer, *tuple[Integer, ...]]) -> Number: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: Key) -> Tile: ...
    def __getitem__(self, key: Key) -> Tile | Number:
        view, rows, columns = self._select(key)
        if not (rows.kept or columns.kept or view.stack):
            pointer = view._pointer(rows.start, columns.start)
            return self._from_bits(value("llvm.load", f"i{self.dtype.bits}", pointer))
        size = (self._size(rows), self._size(columns))
        if form_of(rows.start).multiple % _MATRIX_ROWS:
            raise TraceError(
                f"a slice of {self!r} starts at stored row {rows.start!r}; a swizzle repeats every "
                f"{_MATRIX_ROWS} rows, so it must be seen to be a multiple, as in 64 * i"
            )
        column, width = self.first_column + columns.start, self.panel_columns
        within = 0 if form_of(column).multiple % width == 0 else known_value(column % width)
        chunk = _CHUNK_BYTES // self.dtype.itemsize
        if within is None or (within and (within % chunk or within + size[1] > width)):
            raise TraceError(
                f"a slice of {self!r} starts at stored column {columns.start!r}; it must start a "
                f"panel of {width}, or lie inside one from a multiple of {chunk}"
            )
        shift = rows.start * panel_bytes(self.swizzle) + column // width * self.panel_stride
        return view._with(offset=view.offset + shift, stored_shape=size, first_column=within)

    def __setitem__(self, key: Key, item: Numeric | FragmentLike) -> None:
        if isinstance(item, FragmentLike):
            item.as_fragment().store(self[key])
            return
        view, rows, columns = self._select(key)
        if rows.kept or columns.kept or view.stack:
            raise TraceError(f"only a fragment can be assigned to a slice, not {item!r}")
        emit("llvm.store", self._to_bits(item), view._pointer(rows.start, columns.start))

    def _to_bits(self, number: object) -> Number:
        return cast(number, self.dtype).view(dtypes.SIGNED[self.dtype.bits])

    def _from_bits(self, raw: ir.Value) -> Number:
        return Number(raw, dtypes.SIGNED[self.dtype.bits]).view(self.dtype)

    def memory(self) -> MlirValue:
        """All of shared memory, with a note that what is done with it stays in this buffer."""
        start = None if self.marker is None else self.marker.attributes["nvdsl.offset"]
        memory: ir.Value = nvvm.dynamic_shared_memory(**{nvvm.OF_BUFFER: start})
        return memory

    def reuse(self, shape: Sequence[Integer], dtype: DTypeLike) -> Array:
        """A row-major array in the memory of this whole allocation, for when it is not needed.

        Accesses through the two need the same barriers and fences as any others to one place.
        """
        extents, element = static_shape(shape, "a shared array"), dtypes.as_dtype(dtype)
        size = math.prod(extents) * element.itemsize
        if self.nbytes != self.footprint or size > self.footprint:
            raise TraceError(
                f"{self!r} cannot be reused for {size:,} bytes; it must be a whole allocation "
                f"without padding, and that has {self.footprint:,}"
            )
        return shared_view(extents, element, self.offset, self.memory())

    def _base(self) -> Number:
        offset = integer(self.offset, dtypes.i32, "a tile's index")
        return Number(nvvm.shared_base(self.memory()), dtypes.i32) + offset

    def address(self, row: Integer, column: Integer) -> Number:
        """The shared address of an element, by its stored row and column."""
        width = panel_bytes(self.swizzle)
        row, column = (integer(x, dtypes.i32, "a tile's index") for x in (row, column))
        across, down = (column + self.first_column) * self.dtype.itemsize, row * width
        within = across % width ^ (down >> 3 & width - _CHUNK_BYTES)
        return self._base() + down + within + across // width * self.panel_stride

    def _pointer(self, row: Integer, column: Integer) -> ir.Value:
        return nvvm.shared_pointer(self.address(row, column))

    def pointers_from(
        self, row: Integer, column: Integer, spread: int
    ) -> Callable[[int, int], MlirValue]:
        """Pointers at constant steps from an element whose column is below `spread`."""
        first, width = self.address(row, column), panel_bytes(self.swizzle)

        def pointer(down: int, across: int) -> ir.Value:
            if (
                self.first_column
                or down % _MATRIX_ROWS
                or across % spread
                or spread.bit_count() > 1
            ):
                return self._pointer(row + down, column + across)
            # No bit carries, so the step within a panel commutes with the swizzle.
            panel, within = divmod(across * self.dtype.itemsize, width)
            moved = first ^ within if within else first
            return nvvm.shared_pointer(moved, down * width + panel * self.panel_stride)

        return pointer

    def require_matrix(self, use: str) -> None:
        if self.stack:
            raise TraceError(f"{use} takes one matrix, not the stack {self!r}; index it first")

    def as_operand(self, *, rows_along_k: bool) -> SharedOperand:
        """How wgmma sees it. `rows_along_k` holds for B, whose shape is [K, N]."""
        self.require_matrix("wgmma")
        k_major = self.transposed == rows_along_k
        hopper.require(
            k_major or not self.first_column,
            f"{self!r} starts inside a panel of {self.panel_columns} along M or N; "
            "wgmma needs it to start one",
        )
        step = hopper.WGMMA_K_BYTES // self.dtype.itemsize
        hopper.require(
            not self.swizzle or self.first_column % step == 0,
            f"{self!r} starts at K = {self.first_column}; wgmma needs a multiple of {step}",
        )
        address = self._base() + self.first_column * self.dtype.itemsize
        return SharedOperand(address, self.dtype, self.swizzle, self.panel_stride, k_major)

    def _stored_layout(self, layout: Layout) -> Layout:
        self.require_matrix("a fragment's load or store")
        if layout.shape != self.shape:
            raise TraceError(f"{self!r} does not have the fragment's shape {layout.shape}")
        return layout.transposed() if self.transposed else layout

    def _pieces(self, layout: Layout) -> Iterator[tuple[range, ir.Value]]:
        """The lanes of each vector access, and its pointer."""
        width = math.gcd(layout.run, _CHUNK_BYTES // self.dtype.itemsize)
        spread = max((m.extent * m.stride for m in layout.threads if m.axis == 1), default=1)
        row, column = first_position(layout)
        pointer = self.pointers_from(row, column, spread)
        for lane in range(0, len(layout.positions), width):
            yield range(lane, lane + width), pointer(*layout.positions[lane])

    def load_fragment(self, layout: Layout) -> Fragment:
        scalars = []
        for lanes, pointer in self._pieces(self._stored_layout(layout)):
            kind = vector_of(len(lanes), f"i{self.dtype.bits}")
            alignment = f"{len(lanes) * self.dtype.itemsize} : i64"
            scalars += elements(value("llvm.load", kind, pointer, alignment=alignment))
        return Fragment(layout, self._from_bits(from_elements(scalars)))

    def store_fragment(self, fragment: Fragment) -> None:
        """By `stmatrix` where the layout allows it; otherwise in vectors."""
        layout = self._stored_layout(fragment.layout)
        if moves_as_matrices(fragment.layout, self):
            store_matrix(fragment, self)
            return
        bits = self._to_bits(fragment.values)

        def write() -> None:
            for lanes, pointer in self._pieces(layout):
                alignment = f"{len(lanes) * self.dtype.itemsize} : i64"
                emit("llvm.store", pick(bits, lanes), pointer, alignment=alignment)

        choose(holds_original(layout), write, nothing)


def widest_swizzle(row_bytes: int) -> int:
    """The widest swizzle whose panels divide such a row."""
    hopper.require(
        row_bytes % _CHUNK_BYTES == 0,
        f"a tile has rows of {row_bytes} bytes; they must be a multiple of {_CHUNK_BYTES}",
    )
    return next((swizzle for swizzle in (128, 64, 32) if row_bytes % swizzle == 0), 0)


def check_swizzle(swizzle: object) -> None:
    hopper.require(
        swizzle in hopper.SWIZZLES, f"swizzle is {swizzle!r}; it must be 0, 32, 64 or 128 bytes"
    )


def shared_tile(
    shape: Sequence[Integer],
    dtype: DTypeLike,
    *,
    swizzle: int | None = None,
    name: str | None = None,
) -> Tile:
    """Allocate a row-major tile, or a stack of them, for the whole kernel.

    `swizzle` is in bytes, and defaults to the widest that divides a row. Reports call the tile
    `name`, or the variable that it is assigned to.
    """
    extents, dtype = static_shape(shape, "a tile"), dtypes.as_dtype(dtype)
    if len(extents) < 2 or dtype in (dtypes.bool_, dtypes.index):
        raise TraceError(
            f"a tile is a matrix of numbers, not {dtype}{list(extents)}; use nv.shared"
        )
    widest = widest_swizzle(extents[-1] * dtype.itemsize)
    swizzle = widest if swizzle is None else swizzle
    check_swizzle(swizzle)
    tile = Tile(extents, dtype, swizzle, 0)
    tile.offset, tile.marker = reserve_shared(
        tile.footprint, hopper.shared_alignment(swizzle), name
    )
    return tile
