"""A host function's views, taken apart into integers, and the limits on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul

from nvdsl.core import hopper
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import ArgumentError, DeviceError, LimitError, MemoryAccessError, SourceLine
from nvdsl.core.terms import (
    HIGHEST,
    Int,
    Term,
    between,
    equal,
    every,
    maximum,
    minimum,
    narrowed,
    select,
    some,
)
from nvdsl.runtime.host.statements import TOO_WIDE, NeedsWideIndex, Statements
from nvdsl.runtime.host.steps import HostOp, MemrefType
from nvdsl.runtime.host.strides import NARROW_INDEX_LIMIT

WIDE_INDEX_LIMIT = 2**56
Ints = tuple[Int, ...]


@dataclass(frozen=True)
class HostView:
    """Offsets count elements from `base`. Its buffer has those from `low` to below `high`.

    Buffers are numbered: first the array arguments, and then each `gpu.alloc`.
    """

    name: str
    dtype: DType
    shape: Ints
    strides: Ints
    buffer: Int = 0
    base: Int = 0
    offset: Int = 0
    low: Int = 0
    high: Int = 0

    @property
    def address(self) -> Int:
        return self.base + self.offset * self.dtype.itemsize

    @property
    def is_empty(self) -> Int:
        return some(equal(extent, 0) for extent in self.shape)

    @property
    def term(self) -> Term:
        return Term("view", (self.address, self.dtype.itemsize, self.shape, self.strides))


def merged(static: Sequence[int | None], dynamic: Sequence[Int]) -> Ints:
    rest = iter(dynamic)
    return tuple(next(rest) if number is None else number for number in static)


def _slices(op: HostOp, numbers: Sequence[Int]) -> list[Ints]:
    """The offsets, sizes and strides of a `subview` or a `reinterpret_cast`."""
    groups = zip(("offsets", "sizes", "strides"), op.grouped([0, *numbers])[1:], strict=True)
    return [merged(op.attributes[f"static_{name}"], dynamic) for name, dynamic in groups]


class Views(Statements):
    def _lengths(self, view: HostView) -> list[Int]:
        """How far each axis leads from the first element."""
        axes = zip(view.shape, view.strides, strict=True)
        return [self.let((extent - 1) * stride) for extent, stride in axes]

    def span(self, view: HostView) -> Int:
        """The elements from the lowest to the highest, if there are any."""
        return self.let(sum(map(abs, self._lengths(view)), 1))

    def reach(self, view: HostView) -> tuple[Int, Int]:
        """The half-open range of offsets in which all elements lie, if there are any."""
        lengths = self._lengths(view)
        low = sum((minimum(length, 0) for length in lengths), view.offset)
        return self.let(low), self.let(sum((maximum(n, 0) for n in lengths), view.offset + 1))

    def _bounded(self, view: HostView, line: SourceLine | None) -> HostView:
        """`view`, whose extents are not negative, once it is shown that indices can reach it."""
        most = NARROW_INDEX_LIMIT if self.narrow else WIDE_INDEX_LIMIT
        error = NeedsWideIndex if self.narrow else DeviceError
        reason = TOO_WIDE if self.narrow else f"has the shape {view.shape}, which no GPU can hold"
        numbers = [n <= most for n in view.shape] + [between(-most, n, most) for n in view.strides]
        self.require(every(numbers), error, f"{view.name} {reason}", line)
        shape = tuple(narrowed(extent, 0, most) for extent in view.shape)
        strides = tuple(narrowed(stride, -most, most) for stride in view.strides)
        view = replace(view, shape=shape, strides=strides)
        fits = (reduce(mul, shape, 1) <= most) & (self.span(view) <= most)
        self.require(fits | view.is_empty, error, f"{view.name} {reason}", line)
        return view

    def whole(self, view: HostView, line: SourceLine | None = None) -> HostView:
        """`view` as a buffer of its own."""
        view = self._bounded(view, line)
        low, high = (self.let(select(view.is_empty, 0, end)) for end in self.reach(view))
        return replace(view, low=low, high=high)

    def require_aligned(
        self, view: HostView, boundary: int, line: SourceLine | None, *, for_tma: bool = False
    ) -> None:
        excess = view.address % boundary
        start = f"starts {excess} bytes past a {boundary}-byte boundary"
        holds = equal(excess, 0) | view.is_empty
        if for_tma:
            message = (
                f"TMA over {view.name} of shape {view.shape}: it {start}; it must start on one"
            )
        else:
            use = f"the kernel accesses it {boundary} bytes at a time"
            message = f"{view.name} {start}, but {use}; pass a copy"
        self.require(holds, LimitError if for_tma else ArgumentError, message, line, "placed")

    def overlap(self, first: HostView, second: HostView) -> Int:
        """Only views whose spans meet need a closer look."""
        (a_low, a_high), (b_low, b_high) = (
            [view.base + end * view.dtype.itemsize for end in self.reach(view)]
            for view in (first, second)
        )
        return (
            (a_low < b_high) & (b_low < a_high) & Term("overlap", (first.term, second.term), 0, 1)
        )

    @staticmethod
    def coincide(a: HostView, b: HostView) -> Int:
        """Whether each index that both have means the same bytes in both."""
        if (a.dtype.itemsize, len(a.shape)) != (b.dtype.itemsize, len(b.shape)):
            return False
        axes = zip(a.shape, b.shape, a.strides, b.strides, strict=True)
        alike = (equal(own, other) | equal(m, 1) | equal(n, 1) for m, n, own, other in axes)
        return equal(a.address, b.address) & every(alike)

    def tma_layout(self, view: HostView, line: SourceLine | None, stored_to: bool) -> list[object]:
        """Its address, extents and strides as the driver takes them, and whether it is small."""
        size, boundary = view.dtype.itemsize, hopper.TMA_ALIGNMENT
        layout = view.name, view.shape, view.strides, size
        hopper.check_tensor_map(*layout, stored_to=stored_to, line=line, demand=self.limit)
        self.require_aligned(view, boundary, line, for_tma=True)
        # The driver checks the stride of an axis with one element too, and wants a list at rank 1.
        unused = (view.shape[-1] * size + (boundary - 1)) // boundary * boundary
        outer = zip(view.shape[:-1], view.strides, strict=False)
        strides = [select(equal(n, 1), unused, stride * size) for n, stride in outer] or [unused]
        is_small = self.span(view) * size < 128 << 10
        return [view.address, view.shape[::-1], (*strides[::-1],), is_small]

    # Each op's method takes the type of its result, and then its operands.

    def memref_dim(self, op: HostOp, _: object, view: HostView, axis: Int) -> Int:
        message = f"{view.name} of shape {view.shape} has no axis {axis}"
        self.require(between(0, axis, len(view.shape) - 1), ArgumentError, message, op.line)
        return self.let(sum(select(equal(axis, i), n, 0) for i, n in enumerate(view.shape)))

    def memref_cast(self, op: HostOp, target: MemrefType | str, view: HostView) -> HostView:
        if isinstance(target, str):  # unranked
            return view
        pairs = [(target.offset, view.offset), *zip(target.shape, view.shape, strict=False)]
        axes = zip(target.strides, view.strides, view.shape, strict=False)
        holds = [equal(claimed, actual) for claimed, actual in pairs if claimed is not None]
        holds += [equal(claimed, own) | (n <= 1) for claimed, own, n in axes if claimed is not None]
        self.require(
            every([len(target.shape) == len(view.shape), *holds]),
            ArgumentError,
            f"{view.name} has shape {view.shape}, strides {view.strides} and offset {view.offset}, "
            f"but is cast to shape {target.shape}, strides {target.strides} "
            f"and offset {target.offset}",
            op.line,
        )
        return view

    def memref_assume_alignment(self, op: HostOp, _: object, view: HostView) -> HostView:
        self.require_aligned(view, op.attributes["alignment"], op.line)
        return view

    def memref_subview(
        self, op: HostOp, result: MemrefType, view: HostView, *numbers: Int
    ) -> HostView:
        offset, wanted, shape, strides = view.offset, list(result.shape), [], []
        for axis, (start, size, step) in enumerate(zip(*_slices(op, numbers), strict=True)):
            last, end = self.let(start + (size - 1) * step), view.shape[axis] - 1
            self.require(
                (size > 0) & between(0, start, end) & between(0, last, end) | equal(size, 0),
                MemoryAccessError,
                f"a view takes {size} elements from {start} in steps of {step} on axis {axis} "
                f"of {view.name}, whose shape is {view.shape}",
                op.line,
            )
            offset += start * view.strides[axis]
            if wanted and wanted[0] == op.attributes["static_sizes"][axis]:
                wanted.pop(0)
                shape.append(narrowed(size, 0, HIGHEST))
                strides.append(self.let(step * view.strides[axis]))
        return replace(view, offset=self.let(offset), shape=(*shape,), strides=(*strides,))

    def memref_reinterpret_cast(
        self, op: HostOp, _: object, source: HostView, *rest: Int
    ) -> HostView:
        (offset,), shape, strides = _slices(op, rest)
        view = replace(source, offset=offset, shape=shape, strides=strides)
        axes, before = (Counter(zip(x.shape, x.strides, strict=True)) for x in (view, source))
        if offset == source.offset and axes == before and before:  # a transpose
            return view
        low, high = self.reach(view)
        inside = (view.low <= low) & (high <= view.high) | view.is_empty
        self.require(
            inside & every(extent >= 0 for extent in shape),
            MemoryAccessError,
            f"a view with shape {shape}, strides {strides} and offset {offset} leaves "
            f"{view.name}, whose offsets go from {view.low} to below {view.high}",
            op.line,
        )
        return self._bounded(view, op.line)

    def memref_transpose(self, op: HostOp, _: object, view: HostView) -> HostView:
        order = [int(axis.removeprefix("d")) for axis in op.attributes["permutation"]]
        shape, strides = (tuple(each[i] for i in order) for each in (view.shape, view.strides))
        return replace(view, shape=shape, strides=strides)

    def memref_extract_strided_metadata(
        self, op: HostOp, _: object, view: HostView
    ) -> list[HostView | Int]:
        base = replace(view, offset=0, shape=(), strides=())
        return [base, view.offset, *view.shape, *view.strides]
