"""`ldmatrix` and `stmatrix`: a warp moves a fragment as matrices of 8 rows of 16 bytes.

Here a shared matrix is a tile, or a shared array of rank 2.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout, Mode
from nvdsl.emit import nvvm, warp
from nvdsl.emit.ops import MlirValue, elements, from_elements, value, vector_of
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.fragment import Fragment, FragmentLike
from nvdsl.lang.protocols import ByClass
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.ids import first_position, holds_original, thread_rank
from nvdsl.lang.values.number import Integer, Number, cast, form_of, known_value

_ROWS, _ROW_BYTES = 8, 16

Pointers = Callable[[int, int], MlirValue]


@runtime_checkable
class Swizzled(Protocol, metaclass=ByClass):
    """A shared matrix that computes its own addresses: a tile."""

    def pointers_from(self, row: Integer, column: Integer, spread: int) -> Pointers: ...


class TileLike(Swizzled, Protocol):
    dtype: DType
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def T(self) -> TileLike: ...


TileOrArray: TypeAlias = TileLike | Array


def shared_shape(matrix: TileOrArray, use: str) -> tuple[int, int]:
    """The shape of a shared matrix. Anything else is refused."""
    is_shared = matrix.is_shared if isinstance(matrix, Array) else isinstance(matrix, Swizzled)
    shape = [known_value(extent) for extent in matrix.shape] if is_shared else []
    if len(shape) != 2 or not (shape[0] and shape[1]):
        raise TraceError(
            f"{use} takes one matrix of constant shape in shared memory, not {matrix!r}"
        )
    return shape[0], shape[1]


def is_column_major(matrix: TileOrArray) -> bool:
    if isinstance(matrix, Array):
        return matrix.static_strides[0] == 1 != matrix.static_strides[1]
    return matrix.transposed


def row_alignment(matrix: TileOrArray) -> int:
    """A number of bytes, up to 16, known to divide each row's address; 1 if rows have gaps."""
    if not isinstance(matrix, Array):
        return _ROW_BYTES
    if matrix.static_strides[1] != 1:
        return 1
    pitch = form_of(matrix.strides[0]).multiple * matrix.dtype.itemsize
    return math.gcd(_ROW_BYTES, matrix.alignment, pitch)


def pointers_from(matrix: TileOrArray, row: Integer, column: Integer, spread: int) -> Pointers:
    """Pointers at constant steps from an element of a row-major matrix, whose column < `spread`."""
    if not isinstance(matrix, Array):
        return matrix.pointers_from(row, column, spread)
    pitch, item_bytes = matrix.strides[0], matrix.dtype.itemsize

    def offset(down: Integer, across: Integer) -> Number:
        return cast((down * pitch + across) * item_bytes, dtypes.i32)

    first = Number(nvvm.low_address(matrix, whole=True), dtypes.i32) + offset(row, column)
    return lambda down, across: nvvm.shared_pointer(first + offset(down, across))


class _Plan(NamedTuple):
    """How a layout, with its axes as they are stored, divides into matrices."""

    corners: tuple[tuple[int, ...], ...]  # one for each 32-bit register
    transposed: bool
    warps: Layout  # places each warp


def _plan(layout: Layout, dtype: DType) -> _Plan | None:
    packed = 4 // dtype.itemsize
    if not packed or dtype is dtypes.bool_:
        return None
    for axis in (1, 0) if dtype.bits == 16 else (1,):
        lanes = (Mode(4, axis, packed), Mode(_ROWS, 1 - axis, 1))
        run = (layout if axis else layout.transposed()).run
        if layout.threads[:2] == lanes and run % packed == 0:
            warps = Layout(layout.shape, (Mode(hopper.WARP_SIZE, None), *layout.threads[2:]), ())
            corners = layout.positions[::packed]
            starts = [at[1] for at in corners] + [m.stride for m in warps.threads if m.axis == 1]
            if all(start * dtype.itemsize % _ROW_BYTES == 0 for start in starts):
                return _Plan(corners, axis == 0, warps)
    return None


def _as_stored(layout: Layout, matrix: TileOrArray) -> tuple[Layout, TileOrArray]:
    return (layout.transposed(), matrix.T) if is_column_major(matrix) else (layout, matrix)


def moves_as_matrices(layout: Layout, matrix: TileOrArray) -> bool:
    """Whether `load_matrix` and `store_matrix` can move this layout to and from a shared matrix."""
    layout, matrix = _as_stored(layout, matrix)
    return _plan(layout, matrix.dtype) is not None and row_alignment(matrix) == _ROW_BYTES


def _checked_plan(layout: Layout, matrix: TileOrArray, name: str) -> tuple[_Plan, TileOrArray]:
    require_whole_warps(name)
    if shared_shape(matrix, name) != layout.shape:
        raise TraceError(f"{matrix!r} does not have the fragment's shape {layout.shape}")
    stored_layout, stored = _as_stored(layout, matrix)
    plan = _plan(stored_layout, matrix.dtype)
    if plan is None:
        raise TraceError(
            f"{name} cannot move this layout of {matrix!r}: four lanes must share each row of "
            "16 bytes, as in an MMA's layouts, and only 16-bit types can be transposed"
        )
    if isinstance(matrix, Array) and row_alignment(stored) != _ROW_BYTES:
        raise TraceError(
            f"{name} needs rows that are seen to start at multiples of {_ROW_BYTES} bytes; "
            f"{matrix!r} has strides {matrix.strides} and is aligned to {matrix.alignment}"
        )
    return plan, stored


def require_whole_warps(name: str) -> None:
    kernel = current_kernel(name)
    hopper.require(
        (kernel.threads or 0) % hopper.WARP_SIZE == 0,
        f"{name} needs whole warps of {hopper.WARP_SIZE} threads, but the block is {kernel.block}",
    )


def _instructions(plan: _Plan, matrix: TileOrArray) -> Iterator[tuple[range, MlirValue]]:
    """The registers that each instruction moves, and the row that this lane names for it."""
    by_pattern: dict[tuple[tuple[int, int], ...], Pointers] = {}
    done = 0
    while left_over := len(plan.corners) - done:
        count = min(4, 1 << left_over.bit_length() - 1)
        corners = plan.corners[done : done + count]
        top, left = map(min, zip(*corners, strict=True))
        pattern = tuple((row - top, column - left) for row, column in corners)
        if pattern not in by_pattern:
            by_pattern[pattern] = _named_rows(plan, matrix, pattern)
        yield range(done, done + count), by_pattern[pattern](top, left)
        done += count


def _named_rows(plan: _Plan, matrix: TileOrArray, pattern: tuple[tuple[int, int], ...]) -> Pointers:
    """Lanes 8i to 8i + 7 name the rows of the matrix at `pattern[i]`."""
    thread = thread_rank()
    odd, high = thread // _ROWS % 2, thread // (2 * _ROWS) % 2
    row, column = (
        start + a + odd * (b - a) + high * (c - a) + odd * high * (d - c - b + a)
        for start, a, b, c, d in zip(first_position(plan.warps), *(pattern * 4)[:4], strict=True)
    )
    last = max(across for _, across in pattern) + _ROW_BYTES // matrix.dtype.itemsize - 1
    last += sum((mode.extent - 1) * mode.stride for mode in plan.warps.threads if mode.axis == 1)
    return pointers_from(matrix, row + thread % _ROWS, column, 1 << last.bit_length())


def load_matrix(layout: Layout, source: TileOrArray) -> Fragment:
    """`ldmatrix`: read a tile or shared array of the layout's shape. Whole warps call it.

    It takes four matrices at a time, then two or one, with `.trans` where the layout needs it.
    """
    plan, stored = _checked_plan(layout, source, "ldmatrix")
    words = [
        word
        for registers, row in _instructions(plan, stored)
        for word in warp.load_matrices(row, len(registers), transposed=plan.transposed)
    ]
    integers = dtypes.SIGNED[source.dtype.bits]
    kind = vector_of(len(layout.positions), integers.mlir)
    bits = Number(value("vector.bitcast", kind, from_elements(words)), integers)
    return Fragment(layout, bits.view(source.dtype))


def store_matrix(fragment: FragmentLike, dest: TileOrArray) -> None:
    """`stmatrix`: convert a fragment, and write it as `load_matrix` reads. Whole warps call it."""
    if not isinstance(fragment, FragmentLike):
        raise TraceError(f"stmatrix stores a fragment, not {fragment!r}")
    fragment = fragment.as_fragment()
    plan, stored = _checked_plan(fragment.layout, dest, "stmatrix")
    bits = cast(fragment.values, dest.dtype).view(dtypes.SIGNED[dest.dtype.bits])
    words = elements(value("vector.bitcast", vector_of(len(plan.corners), "i32"), bits))

    def write() -> None:
        for registers, row in _instructions(plan, stored):
            warp.store_matrices(row, [words[i] for i in registers], transposed=plan.transposed)

    choose(holds_original(fragment.layout), write, nothing)
