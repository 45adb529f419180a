"""`cp.async`: copies from global to shared memory that threads start and do not wait for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.emit import nvvm, warp
from nvdsl.emit.bounds import in_prefix, in_view
from nvdsl.hw.matrices import is_column_major, pointers_from, row_alignment, shared_shape
from nvdsl.hw.tiles import Tile
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.flow.loops import Range
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.functions import maximum, minimum
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.indexing import bounded
from nvdsl.lang.values.memref import as_index
from nvdsl.lang.values.number import (
    Boolean,
    Integer,
    Number,
    cast,
    check_pending,
    form_of,
    integer,
    is_boolean,
    known_value,
    static_int,
    where,
)

_SIZES = (16, 8, 4)
# Unrolling keeps more loads in flight, but takes registers from the whole loop around the copy.
_UNROLL_IF_ONLY_WAY, _UNROLL_IF_FALLBACK = 8, 1


def _check_ends(dest: object, source: object) -> None:
    current_kernel("cp.async")
    if not isinstance(source, Array) or source.is_shared or source.is_local:
        raise TraceError(f"cp.async reads an array in global memory, not {source!r}")
    if not (isinstance(dest, Tile) or isinstance(dest, Array) and dest.is_shared):
        raise TraceError(f"cp.async writes a shared array or a tile, not {dest!r}")
    if dest.dtype is not source.dtype:
        raise TraceError(f"cp.async cannot convert {source!r} for {dest!r}; their types must agree")


def _check_position(at: object, array: Tile | Array, name: str) -> None:
    if not isinstance(at, Sequence) or len(at) != len(array.shape):
        raise TraceError(f"{name} is {at!r}; it must have one index for each axis of {array!r}")


def _piece_pointer(dest: Tile | Array, to: Sequence[Integer] | None, count: int) -> ir.Value:
    """Where `count` neighbouring elements start."""
    if to is not None:
        _check_position(to, dest, "to")
    if isinstance(dest, Tile):
        if to is None or dest.transposed:
            raise TraceError(f"a piece of {dest!r} needs to=(row, column), and a row-major tile")
        *stack, row, column = to
        for index, size, extent in zip((row, column), (1, count), dest.shape[-2:], strict=True):
            if not 0 <= (known_value(index) or 0) <= extent - size:
                raise TraceError(f"a piece of {count} at {tuple(to)} is not inside {dest!r}")
        row, column = bounded(row, dest.shape[-2]), bounded(column, dest.shape[-1] + 1 - count)
        return nvvm.shared_pointer(dest[(*stack, ...)].address(row, column))
    piece = dest if to is None else dest[(*to[:-1], slice(to[-1], to[-1] + count))]
    if piece.static_shape != (count,) or not piece.is_contiguous:
        raise TraceError(f"cp.async writes {count} neighbouring elements, unlike {piece!r}")
    return nvvm.shared_pointer(nvvm.low_address(piece))


def copy_async(
    dest: Tile | Array,
    source: Array,
    *,
    to: Sequence[Integer] | None = None,
    valid: Integer | None = None,
    keep_in_l1: bool = False,
) -> None:
    """`cp.async`: this thread starts to copy a slice of 4, 8 or 16 bytes, aligned to its size.

    `dest` is a slice of the same length, or an array or tile in which the piece starts at `to`.
    Only the first `valid` elements are read, and the rest become 0; a bool means all or none.
    """
    _check_ends(dest, source)
    count = source.static_shape[0] if source.ndim == 1 and source.is_contiguous else None
    if count is None or (size := count * source.dtype.itemsize) not in _SIZES:
        raise TraceError(f"cp.async copies 4, 8 or 16 contiguous bytes, unlike {source!r}")
    read = None
    if is_boolean(valid):
        read = cast(where(valid, size, 0), dtypes.i32)
    elif valid is not None:
        read = _bytes_inside(integer(valid, dtypes.i64, "valid"), count, source.dtype.itemsize)
    target = _piece_pointer(dest, to, count)
    start = warp.global_pointer(source)
    start = in_view(start, source, whole=True) if read is None else in_prefix(start, source, read)
    warp.copy_async(target, start, size, read, keep_in_l1=keep_in_l1)


def _bytes_inside(remaining: Integer, count: int, item_bytes: int) -> Number:
    return cast(maximum(minimum(remaining, count), 0) * item_bytes, dtypes.i32)


class _TileCopy:
    """A group of threads that fills `dest` from `source`. Both are matrices, walked by rows."""

    def __init__(
        self,
        dest: Tile | Array,
        source: Array,
        origin: Sequence[Integer],
        threads: int,
        keep_in_l1: bool,
    ) -> None:
        self.dest, self.source, self.origin = dest, source, origin
        self.threads, self.keep_in_l1 = threads, keep_in_l1
        self.thread = thread_rank() % threads
        self.item_bytes = source.dtype.itemsize
        self._last_read = self._find_last_read()

    def sizes(self) -> list[int]:
        """The sizes of piece that what is known at compile time allows, widest first."""
        dest, source = self.dest, self.source
        lengths = [dest.shape[1], known_value(self.origin[1]) or 0]
        lengths += [source.static_strides[0] or 0] * (source.static_shape[0] != 1)
        widest = row_alignment(dest) if source.static_strides[1] == 1 else 1
        widest = math.gcd(widest, *(length * self.item_bytes for length in lengths))
        return [size for size in _SIZES if self.item_bytes <= size <= widest]

    def is_aligned(self, size: int) -> Boolean:
        source, count = self.source, size // self.item_bytes
        aligned: Boolean = True
        for length in (self.origin[1], *source.strides[:1] * (source.static_shape[0] != 1)):
            if form_of(length).multiple % count:
                aligned &= length % count == 0
        if source.alignment % size:
            aligned &= Number(nvvm.low_address(source), dtypes.i32) % size == 0
        return aligned

    def is_inside(self) -> Boolean:
        inside: Boolean = True
        for at, size, extent in zip(self.origin, self.dest.shape, self.source.shape, strict=True):
            inside &= (at >= 0) & (at <= extent - size)
        return inside

    def _find_last_read(self) -> Array:
        """A view of the last element that is read, which the simulator holds inside its array."""
        corner: list[Integer] = []
        reads: Boolean = True
        for at, size, extent in zip(self.origin, self.dest.shape, self.source.shape, strict=True):
            corner.append(minimum(at + size, extent) - 1)
            reads &= corner[-1] >= maximum(at, 0)
        row, column = (cast(where(reads, index, 0), current().integer) for index in corner)
        return self.source[row : row + 1, column : column + 1]

    def _start(
        self, size: int, row: Integer, column: Integer, steps: Sequence[int] = (0,), *, masked: bool
    ) -> None:
        """Copy the piece at (row, column) of the tile, and those `steps` rows below it."""
        source, item_bytes = self.source, self.item_bytes
        target = pointers_from(self.dest, row, column, self.dest.shape[1])
        top, left = self.origin[0] + row, self.origin[1] + column
        offset = warp.element_offset(source, [*map(source.index_from, (top, left))])
        start = in_view(warp.global_pointer(source), self._last_read)
        first = warp.moved(start, offset, item_bytes)
        if masked:
            rows, columns = source.shape
            width = _bytes_inside(
                where(left < 0, 0, columns - left), size // item_bytes, item_bytes
            )
        for down in steps:
            read = where((top + down >= 0) & (top + down < rows), width, 0) if masked else None
            pointer = warp.moved(first, as_index(down * source.strides[0]), item_bytes)
            warp.copy_async(target(down, 0), pointer, size, read, keep_in_l1=self.keep_in_l1)

    def _each_piece(
        self, count: int, unroll: int | None, body: Callable[[Integer, Integer], None]
    ) -> None:
        """Deal out pieces of `count` elements in a loop, unrolled fully if `unroll` is None."""
        per_row = self.dest.shape[1] // count
        total = self.dest.shape[0] * per_row

        def iteration(first: Integer) -> None:
            piece = first + self.thread
            exists = total % self.threads == 0 or piece < total
            choose(exists, lambda: body(piece // per_row, piece % per_row * count), nothing)

        if unroll is None:
            for first in range(0, total, self.threads):
                iteration(first)
        else:
            Range(0, total, self.threads, unroll=unroll).trace_loop(iteration)

    def unrolled(self, size: int, *, masked: bool) -> None:
        count = size // self.item_bytes
        rows, per_row = self.dest.shape[0], self.dest.shape[1] // count
        rows_at_once, rest = divmod(self.threads, per_row)
        if rest or rows % rows_at_once:
            self._each_piece(count, None, partial(self._start, size, masked=masked))
        else:
            row, column = self.thread // per_row, self.thread % per_row * count
            self._start(size, row, column, range(0, rows, rows_at_once), masked=masked)

    def rolled(self, size: int) -> None:
        count = size // self.item_bytes
        self._each_piece(count, 1, partial(self._start, size, masked=True))

    def by_element(self, unroll: int) -> None:
        """Ordinary loads and stores, for what is not aligned to 4 bytes or not contiguous."""
        source = self.source

        def move(row: Integer, column: Integer) -> None:
            top, left = self.origin[0] + row, self.origin[1] + column
            inside = (top >= 0) & (top < source.shape[0]) & (left >= 0) & (left < source.shape[1])
            zero = cast(0, source.dtype)
            self.dest[row, column] = choose(inside, lambda: source[top, left], lambda: zero)

        self._each_piece(1, unroll, move)


def _group_size(threads: int | None) -> int:
    kernel = current_kernel("nv.copy_tile_async")
    present = len(kernel.warpgroups or ()) * hopper.WARPGROUP_SIZE or kernel.threads
    size = static_int(present if threads is None else threads, "the number of threads that copy")
    if not 1 <= size <= (present or size):
        raise TraceError(f"threads is {size}; it must be from 1 to the {present} that run here")
    return size


def copy_tile_async(
    dest: Tile | Array,
    source: Array,
    at: Sequence[Integer] | None = None,
    *,
    threads: int | None = None,
    keep_in_l1: bool = False,
) -> None:
    """`cp.async`: start to fill a shared matrix from `at` on. Beyond `source`'s edges it gets 0.

    `threads` consecutive threads call it together: by default the role, or else the block.
    They copy the widest pieces that the alignment allows. What is not known of it is tested at run
    time; `source.aligned(16)` leaves out that test and the slower ways.
    """
    _check_ends(dest, source)
    shape = shared_shape(dest, "nv.copy_tile_async")
    if source.ndim != 2 or at is None and source.static_shape != shape:
        raise TraceError(
            f"{source!r} cannot fill {dest!r}: it must be a matrix, "
            "and have the same shape unless at= says where the tile starts"
        )
    at = (0, 0) if at is None else at
    _check_position(at, source, "at")
    for index in at:
        as_index(index, "each index of at")
    if is_column_major(dest):
        dest, source, at = dest.T, source.T, at[::-1]
    copy = _TileCopy(dest, source, at, _group_size(threads), keep_in_l1)
    sizes = copy.sizes()
    if not sizes:
        copy.by_element(_UNROLL_IF_ONLY_WAY)
        return
    widest, narrowest = sizes[0], sizes[-1]

    def fast() -> None:
        choose(
            copy.is_inside(),
            lambda: copy.unrolled(widest, masked=False),
            lambda: copy.unrolled(widest, masked=True),
        )

    def slow() -> None:
        possible = narrowest < widest and copy.is_aligned(narrowest)
        choose(
            possible, lambda: copy.rolled(narrowest), lambda: copy.by_element(_UNROLL_IF_FALLBACK)
        )

    choose(copy.is_aligned(widest), fast, slow)


def commit_copies() -> None:
    """`cp.async.commit_group`: close a group of the copies that this thread has started."""
    current_kernel("nv.commit_copies")
    warp.commit_copies()


def wait_copies(pending: int = 0) -> None:
    """`cp.async.wait_group`: wait for all but the last `pending` of this thread's groups.

    Other threads may read what it copied only after a barrier that follows.
    """
    current_kernel("nv.wait_copies")
    check_pending(pending)
    warp.wait_copies(pending)
