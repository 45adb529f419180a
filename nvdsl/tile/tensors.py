"""The fragments of a tile kernel, which have a shape and a type but as yet no layout."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeAlias, overload

import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.lang.flow.calls import callee
from nvdsl.lang.flow.merge import Promotable
from nvdsl.lang.fragment import Fragment, FragmentLike, FragmentSink
from nvdsl.lang.reductions import COMMUTATIVE, Combine
from nvdsl.lang.values import memory
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.functions import maximum, minimum, summand
from nvdsl.lang.values.indexing import Index, Key, full_key, window
from nvdsl.lang.values.memref import unpacked
from nvdsl.lang.values.number import (
    Integer,
    Number,
    Numeric,
    Operand,
    Operators,
    Shape,
    cast,
    known_value,
    static_int,
    where,
)
from nvdsl.tile import builders, checks, packing
from nvdsl.tile.builders import CombineAll, Numbers
from nvdsl.tile.dialect import TensorType, create
from nvdsl.tile.gathers import Gather
from nvdsl.tile.layouts import Extents
from nvdsl.tile.places import (
    Place,
    fragment_shape,
    known_shape,
    operand_for,
    place_of,
    shape_in,
    stretched_to,
)
from nvdsl.tile.program import current_program, is_building, require_building, type_of
from nvdsl.tile.regions import Region
from nvdsl.tile.wide_indices import has_twin, twin_of, with_twin

Axes: TypeAlias = int | Sequence[int] | None
_UNSIGNED = {dtype.bits: dtype for dtype in (dtypes.u8, dtypes.u16, dtypes.u32, dtypes.u64)}


class _Raw(Promotable):
    """Lets a branch or a loop join tensors of two types, as it does numbers."""

    @staticmethod
    def common_type(first: ir.Type, second: ir.Type) -> ir.Type | None:
        a, b = (TensorType.parse(str(kind)) for kind in (first, second))
        common = a._replace(dtype=dtypes.promote(a.dtype, b.dtype))
        return ir.Type.parse(common.mlir) if a.shape == b.shape else None

    def as_type(self, kind: ir.Type) -> ir.Value:
        if self.type == kind:
            return self
        return mapped(cast, Tensor(self), TensorType.parse(str(kind)).dtype).raw


if TYPE_CHECKING:

    class _Base(Operators[Operand, "Tensor"]): ...

else:
    _Base = Fragment


class Tensor(_Base):
    """A fragment of a tile kernel: an immutable array in the registers of all its threads.

    It has NumPy's arithmetic, broadcasting and indexing. Reductions keep their axis.
    """

    run_time_fields = ("raw",)

    def __init__(self, raw: ir.Value) -> None:
        vars(self).update(raw=raw, _program=current_program())

    @property
    def raw(self) -> _Raw:
        require_building(vars(self)["_program"], "a fragment")
        return _Raw(vars(self)["raw"])

    @property
    def shape(self) -> Extents:
        return type_of(self.raw).shape

    @property
    def dtype(self) -> DType:
        return type_of(self.raw).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        is_alive = is_building(vars(self)["_program"])
        return f"<fragment {type_of(self.raw)}>" if is_alive else "<fragment>"

    def __bool__(self) -> bool:
        raise TraceError(f"{self!r} has no single truth value; use nv.where")

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i, ...] if self.ndim > 1 else self[i] for i in range(len(self)))  # type: ignore[misc]

    def __setitem__(self, key: Key, item: object) -> NoReturn:
        raise TraceError(f"{self!r} is immutable; use nv.where or tile.concatenate")

    def __matmul__(self, other: object) -> NoReturn:
        raise TraceError("write tile.gemm(a, b) for a @ b; it multiplies f32 as tf32")

    __rmatmul__ = __matmul__

    def _axis(self, axis: int) -> int:
        if not isinstance(axis, int) or not -self.ndim <= axis < self.ndim:
            raise TraceError(f"{self!r} has no axis {axis}")
        return axis % self.ndim

    def _axes(self, axes: Axes) -> list[int]:
        given = range(self.ndim) if axes is None else axes if isinstance(axes, Sequence) else [axes]
        found = sorted(map(self._axis, given))
        if len(set(found)) < len(found):
            raise TraceError(f"{axes} names an axis of {self!r} twice")
        return found

    def apply_elementwise(
        self, function: Callable[..., object], operands: Sequence[object]
    ) -> Tensor:
        if not all(map(_is_logical, operands)):  # it meets what only low-level code can place
            return self.as_fragment().apply_elementwise(function, operands)  # type: ignore[return-value]
        return mapped(function, *map(_as_operand, operands))

    def indices(self, axis: int) -> Tensor:
        """Each element's own index along `axis`, as an i32 that broadcasts along the others."""
        axis = self._axis(axis)
        shape = tuple(extent if i == axis else 1 for i, extent in enumerate(self.shape))
        return iota(shape, axis)

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """With its axes in the given order; by default, reversed."""
        order = [*map(self._axis, unpacked(axes))] or [*range(self.ndim)][::-1]
        if sorted(order) != list(range(self.ndim)):
            raise TraceError(f"{unpacked(axes)} is no order of the axes of {self!r}")
        if order == sorted(order):
            return self
        shape = tuple(self.shape[i] for i in order)
        return Tensor(builders.moved("transpose", shape, self.raw, order=order))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in row-major order. One extent may be -1."""
        extents = [static_int(extent, "an extent of a fragment") for extent in unpacked(shape)]
        known = math.prod(extents)
        if extents.count(-1) == 1 and known:
            extents[extents.index(-1)] = self.size // abs(known)
        if math.prod(extents) != self.size or min(extents, default=0) < 1:
            raise TraceError(f"{self!r} cannot take the shape {unpacked(shape)}")
        return reshaped(self, fragment_shape(extents))

    def ravel(self) -> Tensor:
        return self.reshape(-1)

    flatten = ravel

    def squeeze(self, axis: Axes = None) -> Tensor:
        """Without the given axes of extent 1, or without all such. One axis always stays."""
        if axis is not None and any(self.shape[each] > 1 for each in self._axes(axis)):
            raise TraceError(f"{self!r} has more than one element along axis {axis}")
        dropped = [each for each in self._axes(axis) if self.shape[each] == 1]
        kept = tuple(extent for i, extent in enumerate(self.shape) if i not in dropped)
        return reshaped(self, kept or (1,))

    def swapaxes(self, first: int, second: int) -> Tensor:
        a, b = self._axis(first), self._axis(second)
        return self.transpose([{a: b, b: a}.get(i, i) for i in range(self.ndim)])

    def repeat(self, count: int, axis: int) -> Tensor:
        """Each element `count` times along `axis`."""
        axis, count = self._axis(axis), static_int(count, "the count of a repeat")
        before, (extent, *after) = self.shape[:axis], self.shape[axis:]
        shape = fragment_shape((*before, extent * count, *after))
        spaced = reshaped(self, (*before, extent, 1, *after))
        return reshaped(broadcast(spaced, (*before, extent, count, *after)), shape)

    def clip(self, low: Operand, high: Operand) -> Tensor:
        return minimum(maximum(self, low), high)

    def view(self, dtype: DTypeLike) -> Tensor:
        """The same bits as another type. As in NumPy, another width changes the last extent."""
        old, new = self.dtype, dtypes.as_dtype(dtype)
        if old.bits == new.bits:
            return mapped(Number.view, self, new)
        *outer, width = self.shape
        if width * old.bits % new.bits or dtypes.bool_ in (old, new):
            raise TraceError(f"the rows of {self!r} are not whole numbers of the type {new}")
        bits, word = self.view(_UNSIGNED[old.bits]), _UNSIGNED[new.bits]
        count = max(old.bits, new.bits) // min(old.bits, new.bits)
        if new.bits < old.bits:
            shifts = (iota((count,), 0) * new.bits).astype(bits.dtype)
            parts = (reshaped(bits, (*self.shape, 1)) >> shifts).astype(word)
            return reshaped(parts, (*outer, width * count)).view(new)
        joined = bits[..., ::count].astype(word)
        for i in range(1, count):
            joined |= bits[..., i::count].astype(word) << i * old.bits
        return joined.view(new)

    @overload
    def __getitem__(  # type: ignore[overload-overlap]
        self, key: tuple[Integer, Integer] | tuple[Integer, Integer, Integer]
    ) -> Number: ...
    @overload
    def __getitem__(self, key: Key) -> Tensor: ...
    def __getitem__(self, key: Key) -> Tensor | Number:
        """As in NumPy. Fragments as indices, and run-time slices, go through shared memory."""
        if any(map(_needs_memory, key if isinstance(key, tuple) else (key,))):
            taken = self._through_shared(key)
            if has_twin(self.dtype):
                return mapped(with_twin, taken, mapped(twin_of, self)._through_shared(key))
            return taken
        keys, taken, shape = full_key(key, self.ndim), self, []
        starts, steps, sizes = list[int](), list[int](), list[int]()
        for index in keys:
            if index is None:
                shape.append(1)
                continue
            axis = len(starts)
            chosen = window(index, self.shape[axis], axis)
            start, size = known_value(chosen.start), known_value(chosen.size)
            if start is None and not chosen.kept:
                taken, start = taken._at(chosen.start, axis), 0
            if start is None or size is None:
                raise TraceError(f"a slice of {self!r} needs constant bounds")
            last = start + (size - 1) * chosen.step
            if not size or not 0 <= min(start, last) <= max(start, last) < self.shape[axis]:
                raise TraceError(f"{index} takes nothing, or too much, from {self!r}")
            starts.append(start)
            steps.append(chosen.step if size > 1 else 1)
            sizes.append(size)
            if chosen.kept:
                shape.append(size)
        taken = extracted(taken, starts, steps, tuple(sizes))
        return reshaped(taken, fragment_shape(shape)) if shape else taken.only_element()

    def _through_shared(self, key: Key) -> Tensor:
        if current_program().teams > 1:
            raise TraceError(
                f'with ping_pong="tiles", {self!r} takes only integers and constant slices'
            )
        copy = memory.shared(self.shape, self.dtype, name="an indexed fragment")
        stored(self, Region(copy))
        part = place_of(copy[key], "the part")
        taken = loaded(part, None, 0)
        return taken[0] if isinstance(part, Region) and part.is_vector else taken

    def _at(self, index: Integer, axis: int) -> Tensor:
        """The part at a run-time index."""
        index = where(index < 0, index + self.shape[axis], index)
        inside = (index >= 0) & (index < self.shape[axis])
        checks.expect(inside, f"the index is out of bounds for axis {axis} of a fragment")

        def the_one(a: Numbers, b: Numbers) -> Numbers:
            return where(b[1], b[0], a[0]), a[1] | b[1]

        return folded("reduce", [self, self.indices(axis) == index], the_one, axis, True)[0]

    def only_element(self) -> Number:
        """What decides its truth, as in NumPy."""
        if self.size != 1:
            raise TraceError(f"{self!r} has no single truth value; use nv.where, any or all")
        return Number(create("scalar", self.raw, results=[self.dtype.mlir]).result, self.dtype)

    def item(self) -> Number:
        """Its one element, as a number that every thread has."""
        if self.size != 1:
            raise TraceError(f"{self!r} has more than one element; index it")
        return self.only_element()

    def reduce(self, combine: Combine, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        """Fold one axis, several, or with None all, in order, with an associative function."""
        total = self
        for each in reversed(self._axes(axis)):
            total = fold("reduce", total, combine, each)
        return total if keepdims else total.squeeze(self._axes(axis))

    def sum(self, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        """The sums along `axis`. They have at least 32 bits."""
        return self.reduce(operator.add, axis, keepdims=keepdims)

    def prod(self, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        """The products along `axis`. They have at least 32 bits."""
        return summand(self).reduce(operator.mul, axis, keepdims=keepdims)

    def mean(self, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        count = math.prod(self.shape[each] for each in self._axes(axis))
        return self.sum(axis, keepdims=keepdims) / count

    def var(self, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        deviations = self - self.mean(axis)
        return (deviations * deviations).mean(axis, keepdims=keepdims)

    def max(self, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        return self.reduce(maximum, axis, keepdims=keepdims)

    def min(self, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        return self.reduce(minimum, axis, keepdims=keepdims)

    def any(self, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        return self.astype(dtypes.bool_).reduce(operator.or_, axis, keepdims=keepdims)

    def all(self, axis: Axes = -1, *, keepdims: bool = True) -> Tensor:
        return self.astype(dtypes.bool_).reduce(operator.and_, axis, keepdims=keepdims)

    def cumsum(self, axis: int = -1) -> Tensor:
        """The running sums along `axis`. They have at least 32 bits."""
        return fold("scan", self, operator.add, axis)

    def cumprod(self, axis: int = -1) -> Tensor:
        """The running products along `axis`. They have at least 32 bits."""
        return fold("scan", summand(self), operator.mul, axis)

    def argmax(self, axis: int = -1, *, keepdims: bool = True) -> Tensor:
        """The index of the first maximum, or of the first NaN, as an i32."""
        found = self._first_best(operator.gt, axis)
        return found if keepdims else found.squeeze(axis)

    def argmin(self, axis: int = -1, *, keepdims: bool = True) -> Tensor:
        """The index of the first minimum, or of the first NaN, as an i32."""
        found = self._first_best(operator.lt, axis)
        return found if keepdims else found.squeeze(axis)

    def _first_best(self, beats: Combine, axis: int) -> Tensor:
        def better(a: Numbers, b: Numbers) -> Numbers:
            def wins(x: Number, y: Number) -> Number:
                return beats(x, y) | (x != x) & (y == y)

            takes_b = wins(b[0], a[0]) | ~wins(a[0], b[0]) & (b[1] < a[1])
            return where(takes_b, b[0], a[0]), where(takes_b, b[1], a[1])

        return folded("reduce", [self, self.indices(axis)], better, self._axis(axis), True)[1]

    def gather_from(self, array: Array, keys: Sequence[Index | Tensor]) -> Gather:
        """`array[keys]`, where this is one of the keys."""
        return Gather(array, keys, {i: k for i, k in enumerate(keys) if isinstance(k, Tensor)})

    def scatter_to(self, array: Array, keys: Sequence[Index], item: Operand) -> None:
        """`array[keys] = item`."""
        target = self.gather_from(array, keys)
        shape = known_shape(target)
        create("copy", broadcast(_as_operand(item), shape).raw, target.fitted(shape).operand())

    def store(self, destination: Array | FragmentSink, at: Shape | None = None) -> None:
        """As `tile.copy` for a slice, and otherwise as `Fragment.store`."""
        if at is None and isinstance(destination, Array) and not destination.is_local:
            stored(self, place_of(destination, "the destination"), implicit=True)
        else:
            self.as_fragment().store(destination, at)

    assign_to = store

    # What low-level code sees.
    @property
    def layout(self) -> Layout:
        """The layout in which low-level code gets it, whatever nvdsl chooses elsewhere."""
        return packing.layout_of(self.raw)

    def as_fragment(self) -> Fragment:
        return packing.unpacked(self.raw)

    @property
    def values(self) -> Number:
        return self.as_fragment().values

    def registers(self) -> list[Number]:
        """This thread's values, in the order of `layout`."""
        return self.as_fragment().registers()


def splat(number: Number, shape: Extents) -> Tensor:
    return Tensor(create("splat", number, results=[TensorType(shape, number.dtype).mlir]).result)


def iota(shape: Extents, axis: int) -> Tensor:
    return Tensor(create("iota", results=[TensorType(shape, dtypes.i32).mlir], axis=axis).result)


def reshaped(x: Tensor, shape: Extents) -> Tensor:
    return x if x.shape == shape else Tensor(builders.reshaped(x.raw, shape))


def extracted(x: Tensor, starts: Sequence[int], steps: Sequence[int], shape: Extents) -> Tensor:
    if shape == x.shape and all(step == 1 for step in steps):
        return x
    return Tensor(builders.moved("extract", shape, x.raw, starts=starts, steps=steps))


def mapped(
    function: Callable[..., object], *operands: object, shape: Extents | None = None
) -> Tensor:
    """`function` of each element of the tensors among `operands`, which broadcast together."""
    raws = (x.raw if isinstance(x, Tensor) else x for x in operands)
    return Tensor(builders.mapped(function, *raws, shape=shape))


def broadcast(x: object, shape: Extents) -> Tensor:
    if not isinstance(x, Tensor):
        return mapped(lambda number, _: number, x, splat(cast(0, dtypes.i32), shape))
    result = x if x.shape == shape else mapped(lambda element: element, x, shape=shape)
    if result.shape != shape:
        raise TraceError(f"{x!r} does not broadcast to the shape {shape}")
    return result


def folded(
    name: str, tensors: Sequence[Tensor], combine: CombineAll, axis: int, commutes: bool
) -> list[Tensor]:
    """A "reduce" or a "scan" of several tensors, which broadcast together."""
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    raws = [broadcast(x, shape).raw for x in tensors]
    return list(map(Tensor, builders.folded(name, raws, combine, axis, commutes)))


def fold(name: str, x: Tensor, combine: Combine, axis: int) -> Tensor:
    function = callee(combine)
    x = summand(x) if combine is operator.add else x

    def of_tuples(a: Numbers, b: Numbers) -> Numbers:
        return [function(a[0], b[0])]

    return folded(name, [x], of_tuples, x._axis(axis), combine in COMMUTATIVE)[0]


def _needs_memory(index: object) -> bool:
    bounds = (index.start, index.stop) if isinstance(index, slice) else ()
    return isinstance(index, Tensor) or any(
        isinstance(bound, Number) and known_value(bound) is None for bound in bounds
    )


def _is_logical(x: object) -> bool:
    if isinstance(x, Array):
        return not x.is_local
    if isinstance(x, FragmentLike) and not isinstance(x, Tensor):
        layout = x.layout  # type: ignore[attr-defined]
        return layout.thread_count in (1, current_program().threads)
    return True


def _as_operand(x: object) -> object:
    if isinstance(x, Array) and not x.ndim:
        return x[()]
    if isinstance(x, (Array, Gather)):
        return loaded(place_of(x, "an operand"), None, 0, implicit=True)
    return as_tensor(x, "an operand") if isinstance(x, FragmentLike) else x


def as_tensor(item: object, what: str) -> Tensor:
    """A tensor, or a low-level fragment that all the threads hold."""
    if isinstance(item, Tensor):
        return item
    if isinstance(item, FragmentLike) and (raw := packing.packed(item.as_fragment())) is not None:
        return Tensor(raw)
    threads = current_program().threads
    raise TraceError(
        f"{what} is {item!r}; it must be a fragment held by all {threads} threads, "
        "as from tile.fragment, tile.load or tile.gemm"
    )


def loaded(
    source: Place, shape: Extents | None, fill: Numeric, *, implicit: bool = False
) -> Tensor:
    """An `implicit` load is an operand of arithmetic, which single threads may do too."""
    shape = shape or known_shape(source)
    own = shape_in(source, shape)
    op = create(
        "load",
        operand_for(source, own),
        cast(fill, source.dtype),
        results=[TensorType(own, source.dtype).mlir],
        implicit=implicit,
    )
    return reshaped(Tensor(op.result), shape)


def stored(x: Tensor, target: Place, *, reduce: str | None = None, implicit: bool = False) -> None:
    x = reshaped(x, shape_in(target, x.shape))
    x = broadcast(x, stretched_to(target, x.shape))
    create("copy", x.raw, operand_for(target, x.shape), reduce=reduce, implicit=implicit)
