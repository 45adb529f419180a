"""Loads and stores between a fragment's registers and an array.

A tile that lies inside the array, aligned, moves in vectors. Any other goes element by element.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.emit import nvvm
from nvdsl.emit.ops import combine, elements, emit, from_elements, pick, value, vector_of
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.functions import summand
from nvdsl.lang.values.ids import first_position, holds_original
from nvdsl.lang.values.memref import Memref, as_shape
from nvdsl.lang.values.number import (
    Boolean,
    Integer,
    Number,
    Numeric,
    Shape,
    assert_all,
    cast,
    form_of,
    is_number,
    known_value,
    typed,
    unify,
)

_WIDEST_ACCESS = 16


def same_type(numbers: Sequence[Numeric], count: int) -> list[Number]:
    if len(numbers) != count:
        raise TraceError(f"each thread holds {count} values of this fragment, not {len(numbers)}")
    return unify(*numbers)


class _Placement:
    """A layout laid over an array from `at` on."""

    def __init__(self, layout: Layout, array: object, at: Shape | None) -> None:
        current_kernel("a fragment's load or store")
        if not isinstance(array, Memref):
            raise TraceError(f"expected an array, not {array!r}")
        rank, at = len(layout.shape), None if at is None else as_shape(at)
        if at is None and array.static_shape != layout.shape:
            raise TraceError(
                f"{array!r} does not have the fragment's shape {layout.shape}; "
                "slice it, or say where the fragment starts with at="
            )
        if array.ndim != rank or len(layout.shape if at is None else at) != rank:
            raise TraceError(f"a fragment of rank {rank} cannot be placed at {at} in {array!r}")
        self.layout, self.array = layout, array
        self.origin: Sequence[Integer] = [0] * rank if at is None else [*map(summand, at)]
        self.extents = array.shape
        self.first = [o + p for o, p in zip(self.origin, first_position(layout), strict=True)]
        self._first_indices = [array.index_from(x) for x in self.first]
        contiguous = array.static_strides[-1] == 1 and array.dtype is not dtypes.bool_
        most = _WIDEST_ACCESS // array.dtype.itemsize if contiguous else 1
        self.width = math.gcd(layout.run, most)
        if self._is_aligned() is False:
            self.width = 1

    def _is_aligned(self) -> Boolean:
        array, size = self.array, self.width * self.array.dtype.itemsize
        aligned: Boolean = True
        outer = zip(array.static_shape[:-1], array.strides[:-1], strict=True)
        for number in (self.origin[-1], *(stride for extent, stride in outer if extent != 1)):
            if form_of(number).multiple % self.width:
                if known_value(number) is not None:
                    return False
                aligned &= number % self.width == 0
        if array.alignment % size:
            if array.is_local:
                return False
            aligned &= Number(nvvm.low_address(array), dtypes.i32) % size == 0
        return aligned

    def is_easy(self) -> Boolean:
        """Whether the whole tile is inside and aligned."""
        easy = self._is_aligned()
        for start, size, extent in zip(self.origin, self.layout.shape, self.extents, strict=True):
            easy &= (start >= 0) & (start <= extent - size)
        return easy

    def indices(self, position: tuple[int, ...]) -> list[ir.Value]:
        # Without the promise of no overflow, LLVM cannot fold the steps into the addresses.
        return [
            combine("arith.addi", first, step, overflowFlags="#arith.overflow<nsw>")
            if step
            else first
            for first, step in zip(self._first_indices, position, strict=True)
        ]

    def pieces(self) -> Iterator[tuple[int, list[ir.Value]]]:
        """The first lane and the indices of each vector."""
        for lane in range(0, len(self.layout.positions), self.width):
            yield lane, self.indices(self.layout.positions[lane])

    def masks(self) -> list[Boolean]:
        """For each value, whether it is inside the array."""
        inside: dict[tuple[int, int], Boolean] = {}
        masks = []
        for position in self.layout.positions:
            for axis, step in enumerate(position):
                if (axis, step) not in inside:
                    at = self.first[axis] + step
                    inside[axis, step] = (at >= 0) & (at < self.extents[axis])
            mask, *others = (inside[key] for key in enumerate(position))
            for other in others:
                mask = mask & other
            masks.append(mask)
        return masks

    @property
    def alignment(self) -> str:
        return f"{self.width * self.array.dtype.itemsize} : i64"


def check_fill(fill: Numeric, dtype: DType) -> None:
    """A float may round, but nothing may wrap round, saturate or lose its fraction."""
    if not is_number(fill):
        raise TraceError(f"fill must be a number, not {fill!r}")
    if isinstance(fill, Number):
        given = fill.dtype
        loses = given.is_float or given.bits > dtype.bits or given.is_signed != dtype.is_signed
        if dtype.is_integer and loses and given is not dtypes.bool_:
            kept = cast(fill, dtype)
            holds = (cast(kept, given) == fill) & ((kept < 0) == (fill < 0))
            assert_all(holds, f"the fill does not fit in {dtype}")
        return
    number = int(fill) if isinstance(fill, (int, np.integer)) else float(fill)
    if dtype.is_float and dtype.bits == 8:
        fits = not abs(number) > float(ml_dtypes.finfo(dtype.numpy).max)
    elif dtype.is_float:
        with np.errstate(over="ignore"):
            fits = math.isinf(dtype.numpy.type(float(number))) == math.isinf(number)
    else:
        fits = number % 1 == 0 and dtype.holds(int(number))
    if not fits:
        raise TraceError(f"the fill {fill} does not fit in {dtype}")


def load(layout: Layout, array: object, at: Shape | None, fill: Numeric) -> Number:
    place = _Placement(layout, array, at)
    dtype = place.array.dtype
    check_fill(fill, dtype)

    def element(indices: list[ir.Value]) -> Number:
        return Number(value("memref.load", dtype.mlir, array, indices), dtype)

    def whole() -> Number:
        scalars = []
        for _, indices in place.pieces():
            if place.width == 1:
                scalars.append(element(indices))
            else:
                kind = vector_of(place.width, dtype.mlir)
                scalars += elements(
                    value("vector.load", kind, array, indices, alignment=place.alignment)
                )
        return Number(from_elements(scalars), dtype)

    def masked() -> Number:
        filler = typed(fill, dtype)
        scalars = [
            choose(inside, lambda: element(place.indices(position)), lambda: filler)
            for inside, position in zip(place.masks(), layout.positions, strict=True)
        ]
        return Number(from_elements(scalars), dtype)

    return choose(place.is_easy(), whole, masked)


def store(layout: Layout, values: Number, array: object, at: Shape | None) -> None:
    place = _Placement(layout, array, at)
    values = cast(values, place.array.dtype)

    def whole() -> None:
        scalars = elements(values) if place.width == 1 else []
        for lane, indices in place.pieces():
            if place.width == 1:
                emit("memref.store", scalars[lane], array, indices)
            else:
                piece = pick(values, range(lane, lane + place.width))
                emit("vector.store", piece, array, indices, alignment=place.alignment)

    def masked() -> None:
        def write() -> None:
            emit("memref.store", scalar, array, place.indices(position))

        for inside, scalar, position in zip(  # noqa: B007
            place.masks(), elements(values), layout.positions, strict=True
        ):
            choose(inside, write, nothing)

    choose(holds_original(layout), lambda: choose(place.is_easy(), whole, masked), nothing)
