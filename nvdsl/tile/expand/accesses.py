"""Each thread's own loads and stores: in vectors, and masked at the edges of tiles and arrays."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.layouts import Layout, Mode
from nvdsl.emit import nvvm, warp
from nvdsl.emit.ops import combine, elements, emit, from_elements, pick, value, vector_of
from nvdsl.hw.atomics import reduce_into
from nvdsl.hw.matrices import load_matrix, moves_as_matrices
from nvdsl.hw.tiles import Tile
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.flow.loops import Range
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.functions import minimum, summand
from nvdsl.lang.values.ids import first_position, holds_original, thread_rank
from nvdsl.lang.values.number import Boolean, Integer, Number, cast, known_value, where
from nvdsl.tile import layouts
from nvdsl.tile.analysis.signs import may_be_negative
from nvdsl.tile.layouts import VECTOR_BYTES, Extents
from nvdsl.tile.regions import Region

Memory: TypeAlias = Region | Tile  # a tile without panels is a region of a shared array
Position: TypeAlias = tuple[int, ...]


def both(conditions: Iterable[Boolean]) -> Boolean:
    unknown = [x for x in conditions if x is not True]
    if any(x is False for x in unknown):
        return False
    return functools.reduce(operator.and_, unknown) if unknown else True


class Held(NamedTuple):
    """What this thread holds of a tile of `shape`: `layout`'s values, from `first` on."""

    layout: Layout
    shape: Extents
    first: Sequence[Integer]
    reach: Sequence[int]  # the greatest `first` of any thread

    @staticmethod
    def of(layout: Layout, shape: Extents) -> Held:
        reach = [
            sum((d.extent - 1) * d.stride for d in layout.threads if d.axis == axis)
            for axis in range(len(shape))
        ]
        return Held(layout, shape, first_position(layout), reach)

    @property
    def is_whole(self) -> bool:
        """Whether the threads hold the tile exactly, with no padding."""
        return bool(self.layout.threads) and self.layout.shape == self.shape

    def width(self, axis: int | None, most: int) -> int:
        if axis is None:
            return 1
        return math.gcd(layouts.run_along(self.layout, axis), self.shape[axis], most)

    def vectors(self, axis: int | None, width: int) -> Iterator[tuple[list[int], Position]]:
        """The values of each run of `width` along `axis`, and where it starts."""
        lanes = {position: lane for lane, position in enumerate(self.layout.positions)}
        at = axis or 0
        for start in lanes:
            if start[at] % width == 0:
                run = ((*start[:at], start[at] + i, *start[at + 1 :]) for i in range(width))
                yield [lanes[position] for position in run], start

    def is_in_tile(self, axis: int, step: int) -> Boolean:
        room = self.shape[axis] - step
        return True if self.reach[axis] < room else room > 0 and self.first[axis] < room

    def is_real(self, position: Position) -> Boolean:
        return both(self.is_in_tile(*each) for each in enumerate(position))


def each_piece(
    shape: Extents, axis: int, width: int, threads: int, body: Callable[[Held], None]
) -> None:
    """Deal out a matrix in runs of `width` along `axis`, in a loop."""
    extents = tuple(width if i == axis else 1 for i in range(2))
    layout, per_row = Layout(extents, (), (Mode(width, axis, 1),)), shape[axis] // width
    reach = [extent - own for extent, own in zip(shape, extents, strict=True)]

    def visit(piece: Number) -> None:
        first = [piece // per_row, piece % per_row * width]
        body(Held(layout, shape, first if axis else first[::-1], reach))

    Range(thread_rank() % threads, math.prod(shape) // width, threads).trace_loop(visit)


class _Vector(NamedTuple):
    lanes: list[int]
    position: Position
    coordinates: Callable[[], list[Number]]


class ArrayAccess:
    """A region, as one thread addresses it."""

    def __init__(self, region: Region, held: Held) -> None:
        self.region, self.held, self.axis = region, held, region.contiguous
        base, inner = region.base, None if self.axis is None else region.axes[self.axis]
        self._order = sorted(range(base.ndim), key=lambda axis: axis == inner)
        self.array = base if self._order == sorted(self._order) else base.transpose(*self._order)
        self._sides = {axis: side for side, axis in enumerate(region.axes) if axis is not None}
        axes = *self._sides, *(axis for axis, _ in region.gathered)
        self._bounds = {axis: region.bounds(axis) for axis in axes}
        self._signed = {axis: may_be_negative(region.starts[axis]) for axis in self._sides}
        self._gathered = {}
        for (axis, kind), raw in zip(region.gathered, region.indices, strict=True):
            own = layouts.spread(held.layout.threads, kind.shape)
            indices = [self._place(axis, Number(x, kind.dtype)) for x in elements(raw)]
            self._gathered[axis] = indices, layouts.lanes_of(own, held.layout)
        self._firsts = {
            axis: start + held.first[self._sides[axis]] if axis in self._sides else start
            for axis, start in enumerate(region.starts)
            if axis not in self._gathered
        }
        self._indices = {axis: base.index_from(first) for axis, first in self._firsts.items()}

    def _place(self, axis: int, index: Number) -> Number:
        """Where a gather's index points. A negative one counts from the end."""
        start, end = self.region.starts[axis], self._bounds[axis][1]
        return summand(index) + (where(index < 0, end, start) if index.dtype.is_signed else start)

    def _is_inside(self, axis: int, key: int) -> Boolean:
        """`key` is a step from this thread's first element, or picks one of a gather's indices."""
        region, (low, high) = self.region, self._bounds[axis]
        if axis in self._gathered:
            index = self._gathered[axis][0][key]
            return (index >= low) & (index < high)
        start, first, reach = region.starts[axis], self._firsts[axis], self.held.reach
        known, end = known_value(start), known_value(high)
        is_before_end = known is not None and known + reach[self._sides[axis]] + key < (end or 0)
        may_be_before = self._signed[axis] if known is None else known + key < 0
        return both(
            [
                True if is_before_end is True else high - first > key,
                low - first <= key if may_be_before or region.limits[axis] else True,
            ]
        )

    def _key(self, axis: int, lane: int, position: Position) -> int:
        if axis in self._gathered:
            return self._gathered[axis][1][lane]
        return position[self._sides[axis]]

    def _coordinates(self, lane: int, position: Position) -> list[Number]:
        def coordinate(axis: int) -> Number:
            if axis in self._gathered:
                indices, lanes = self._gathered[axis]
                return self.region.base.index_from(indices[lanes[lane]])
            step = position[self._sides[axis]] if axis in self._sides else 0
            if not step:
                return self._indices[axis]
            # Without the promise of no overflow, LLVM cannot fold the steps into the addresses.
            nsw = "#arith.overflow<nsw>"
            return combine("arith.addi", self._indices[axis], step, overflowFlags=nsw)

        return [coordinate(axis) for axis in self._order]

    def groups(self, width: int) -> Iterator[tuple[Boolean, Boolean, list[_Vector]]]:
        """Vectors that share two conditions: to lie in the tile, and to lie in the array."""
        in_tile, in_array = functools.cache(self.held.is_in_tile), functools.cache(self._is_inside)
        groups: dict[tuple[tuple[tuple[int, int], ...], ...], list[_Vector]] = {}
        for lanes, position in self.held.vectors(self.axis, width):
            keys = [(axis, self._key(axis, lanes[0], position)) for axis in self._bounds]
            key = (
                tuple(each for each in enumerate(position) if in_tile(*each) is not True),
                tuple(each for each in keys if in_array(*each) is not True),
            )
            coordinates = functools.partial(self._coordinates, lanes[0], position)
            groups.setdefault(key, []).append(_Vector(lanes, position, coordinates))
        for (padded, cut), vectors in groups.items():
            yield both(in_tile(*x) for x in padded), both(in_array(*x) for x in cut), vectors

    def at_widest(self, action: Callable[[int], Number | None]) -> Number | None:
        """Call `action` with the widest vector, or a narrower one in a tile that meets an edge."""
        aligned, even = (self.held.width(self.axis, n) for n in self.region.vector_widths())
        if aligned == even or self.axis is None:
            return action(even)
        axis = self.region.axes[self.axis]
        assert axis is not None
        (low, high), start = self._bounds[axis], self.region.starts[axis]
        is_clear = both([start >= low, start <= high - self.held.shape[self.axis]])
        return choose(is_clear, lambda: action(aligned), lambda: action(even))

    def _alignment(self, width: int) -> str:
        return f"{width * self.array.dtype.itemsize} : i64"

    def _load(self, vector: _Vector) -> list[ir.Value]:
        dtype, width = self.array.dtype, len(vector.lanes)
        if width == 1:
            return [value("memref.load", dtype.mlir, self.array, vector.coordinates())]
        kind, alignment = vector_of(width, dtype.mlir), self._alignment(width)
        return elements(
            value("vector.load", kind, self.array, vector.coordinates(), alignment=alignment)
        )

    def read(self, fill: Number) -> Number:
        dtype = self.array.dtype

        def read_in(width: int) -> Number:
            scalars: dict[int, ir.Value] = {}
            for is_real, is_inside, vectors in self.groups(width):
                lanes = [lane for vector in vectors for lane in vector.lanes]

                def load() -> Number:
                    return Number(from_elements([x for v in vectors for x in self._load(v)]), dtype)

                mask = both([is_real, is_inside])
                found = choose(mask, load, lambda: cast(fill, dtype, len(lanes)))
                scalars.update(zip(lanes, elements(found), strict=True))
            return Number(from_elements([scalars[lane] for lane in sorted(scalars)]), dtype)

        values = self.at_widest(read_in)
        assert values is not None
        return values

    def write(self, values: Number, reduce: str | None) -> None:
        array, scalars = self.array, elements(values)

        def store(vectors: list[_Vector]) -> None:
            for lanes, _, coordinates in vectors:
                if reduce is not None:
                    piece = Number(pick(values, lanes), array.dtype)
                    reduce_into(array, coordinates(), piece, reduce)
                elif len(lanes) == 1:
                    emit("memref.store", scalars[lanes[0]], array, coordinates())
                else:
                    piece, alignment = pick(values, lanes), self._alignment(len(lanes))
                    emit("vector.store", piece, array, coordinates(), alignment=alignment)

        def write_in(width: int) -> None:
            for is_real, is_inside, vectors in self.groups(width):
                choose(both([is_real, is_inside]), lambda: store(vectors), nothing)

        self.at_widest(write_in)

    def start_copies(self, target: Memory) -> bool:
        """`cp.async` into shared memory that is contiguous alike, if pieces of 4 bytes allow it."""
        size = self.array.dtype.itemsize
        room = target.vector_widths()[0] if isinstance(target, Region) else VECTOR_BYTES // size
        width = self.held.width(self.axis, min(self.region.vector_widths()[1], room))
        if width * size < 4:
            return False
        start = warp.global_pointer(self.array)
        for is_real, is_inside, vectors in self.groups(width):
            read = (
                None if is_inside is True else cast(where(is_inside, width * size, 0), dtypes.i32)
            )

            def copy() -> None:
                for _, position, coordinates in vectors:
                    source = warp.moved(start, warp.element_offset(self.array, coordinates()), size)
                    pointer = _shared_pointer(target, self.held, position)
                    warp.copy_async(pointer, source, width * size, read, keep_in_l1=False)

            choose(is_real, copy, nothing)
        return True


def _shared_pointer(memory: Memory, held: Held, position: Sequence[Integer]) -> ir.Value:
    at = [first + step for first, step in zip(held.first, position, strict=True)]
    if isinstance(memory, Region):
        return memory.base.pointer_to(tuple(at))
    return nvvm.shared_pointer(memory.address(*(at[::-1] if memory.transposed else at)))


def contiguous_axis(memory: Memory) -> int:
    return int(not (memory.transposed if isinstance(memory, Tile) else memory.column_major))


def _tile_vectors(tile: Tile, held: Held) -> Iterator[tuple[list[int], Position]]:
    axis = contiguous_axis(tile)
    return held.vectors(axis, held.width(axis, VECTOR_BYTES // tile.dtype.itemsize))


def read(source: Memory, held: Held, fill: Number) -> Number:
    if isinstance(source, Region):
        return ArrayAccess(source, held).read(fill)
    if held.is_whole and moves_as_matrices(held.layout, source):
        return load_matrix(held.layout, source).values
    if held.is_whole and _leads_along(held.layout, contiguous_axis(source)):
        return source.load_fragment(held.layout).values
    bits, scalars = dtypes.SIGNED[source.dtype.bits], dict[int, ir.Value]()
    for lanes, position in _tile_vectors(source, held):
        # Padding reads what lies at the tile's start, which spares a branch.
        pairs = enumerate(zip(position, held.first, strict=True))
        steps = [where(held.is_in_tile(axis, step), step, -first) for axis, (step, first) in pairs]
        kind, alignment = vector_of(len(lanes), bits.mlir), len(lanes) * bits.itemsize
        pointer = _shared_pointer(source, held, steps)
        found = value("llvm.load", kind, pointer, alignment=f"{alignment} : i64")
        scalars.update(zip(lanes, elements(found), strict=True))
    joined = from_elements([scalars[lane] for lane in sorted(scalars)])
    return Number(joined, bits).view(source.dtype)


def _leads_along(layout: Layout, axis: int) -> bool:
    """Whether the neighbours along `axis`, if any, come first among a thread's values."""
    return layouts.run_along(layout, axis) == 1 or layout.values[0].axis == axis


def write(target: Memory, held: Held, values: Number, reduce: str | None = None) -> None:
    values = cast(values, target.dtype)
    if isinstance(target, Region):
        access = ArrayAccess(target, held)
        choose(holds_original(held.layout), lambda: access.write(values, reduce), nothing)
        return
    is_simple = moves_as_matrices(held.layout, target) if held.is_whole else False
    if is_simple or held.is_whole and _leads_along(held.layout, contiguous_axis(target)):
        target.store_fragment(Fragment(held.layout, values))
        return
    bits, is_original = values.view(dtypes.SIGNED[target.dtype.bits]), holds_original(held.layout)
    for lanes, position in _tile_vectors(target, held):

        def store() -> None:
            alignment = f"{len(lanes) * target.dtype.itemsize} : i64"
            pointer = _shared_pointer(target, held, position)
            emit("llvm.store", pick(bits, lanes), pointer, alignment=alignment)

        choose(both([is_original, held.is_real(position)]), store, nothing)


def move_by_threads(
    source: Memory | Number, target: Memory, threads: int, reduce: str | None = None
) -> None:
    """Deal out pieces of 16 bytes of `target`. A number as the source is repeated."""
    axis = contiguous_axis(target)
    width = math.gcd(target.shape[axis], VECTOR_BYTES // target.dtype.itemsize)

    def move(held: Held) -> None:
        if isinstance(source, Number):
            write(target, held, cast(source, source.dtype, width))
        else:
            write(target, held, read(source, held, cast(0, source.dtype)), reduce)

    each_piece(target.shape, axis, width, threads, move)


def tile_bounds(region: Region) -> dict[int, tuple[Integer, Integer]]:
    """For each of the tile's axes that a slice cuts, the part that lies inside it."""
    cut = {
        i: axis for i, axis in enumerate(region.axes) if axis is not None and region.limits[axis]
    }
    return {
        side: (
            region.bounds(axis)[0] - region.starts[axis],
            _stop(region, axis) - region.starts[axis],
        )
        for side, axis in cut.items()
    }


def _stop(region: Region, axis: int) -> Integer:
    return functools.reduce(lambda a, b: minimum(a, b), (high for _, high in region.limits[axis]))


def is_uncut(region: Region) -> Boolean:
    """Whether no bound of a slice lies inside the tile."""
    pairs = tile_bounds(region).items()
    return both(both([low <= 0, high >= region.shape[side]]) for side, (low, high) in pairs)


def clear_outside(region: Region, target: Memory, threads: int) -> None:
    """Zero what TMA has loaded from beyond the bounds of a slice."""
    axis, bounds = contiguous_axis(target), tile_bounds(region)
    most = region.vector_widths()[1] if axis in bounds else VECTOR_BYTES // target.dtype.itemsize
    width = math.gcd(target.shape[axis], most)

    def clear(held: Held) -> None:
        inside = both(
            (held.first[i] >= low) & (held.first[i] < high) for i, (low, high) in bounds.items()
        )
        choose(inside, nothing, lambda: write(target, held, cast(0, target.dtype, width)))

    each_piece(target.shape, axis, width, threads, clear)
