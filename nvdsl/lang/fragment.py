"""Fragments: tiles held in the registers of a thread, a warp or a warpgroup."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, Protocol, overload, runtime_checkable

import numpy as np

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.emit.ops import elements, from_elements, pick, value, vector_of
from nvdsl.emit.wgmma import pin, pin_scalar
from nvdsl.lang import transfer
from nvdsl.lang.broadcasting import broadcast_lanes, common_layout
from nvdsl.lang.protocols import ByClass
from nvdsl.lang.reductions import Combine, fold
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.functions import maximum, minimum
from nvdsl.lang.values.ids import first_position
from nvdsl.lang.values.indexing import Key, full_key
from nvdsl.lang.values.memref import Memref, static_shape, unpacked
from nvdsl.lang.values.number import (
    Integer,
    Number,
    Numeric,
    Operand,
    Operators,
    Shape,
    cast,
    dtype_of,
    known_value,
    typed,
)

_MOST_PRIVATE_VALUES = 4096


def private_layout(shape: Shape) -> Layout:
    extents = static_shape(shape, "a fragment")
    if not extents or math.prod(extents) > _MOST_PRIVATE_VALUES:
        raise TraceError(
            f"a thread's fragment has the shape {extents}; it needs an axis, and at most "
            f"{_MOST_PRIVATE_VALUES:,} values, of which fewer than 255 stay in registers"
        )
    return Layout.private(*extents)


def zeros(shape: Shape, dtype: DTypeLike) -> Fragment:
    """A fragment of zeros, all of it in this thread."""
    return Fragment.full(private_layout(shape), 0, dtype)


def vector(numbers: Iterable[Numeric]) -> Fragment:
    """Some of this thread's numbers as a fragment of one axis, to be stored together."""
    current_kernel("a fragment")
    numbers = list(numbers)
    return Fragment(private_layout(len(numbers)), numbers)


@runtime_checkable
class FragmentLike(Protocol, metaclass=ByClass):
    """A fragment, or what gives one when it is read, as an accumulator does."""

    def as_fragment(self) -> Fragment: ...


@runtime_checkable
class FragmentSource(Protocol, metaclass=ByClass):
    """Memory with an addressing of its own, such as a tile, that a fragment can be read from."""

    def load_fragment(self, layout: Layout) -> Fragment: ...


@runtime_checkable
class FragmentSink(Protocol, metaclass=ByClass):
    """Memory with an addressing of its own that a fragment can be written to."""

    def store_fragment(self, fragment: Fragment) -> None: ...


class Fragment(Operators[Operand, "Fragment"]):
    """An immutable tile in registers: a layout, and this thread's values in that layout's order.

    Arithmetic is elementwise and broadcasts as NumPy's does, over numbers, other fragments
    and arrays. Every thread that holds a part must take part in reductions and stores.
    """

    run_time_fields = ("values",)

    def __init__(self, layout: Layout, values: Number | Sequence[Numeric]) -> None:
        self.layout = layout
        count = len(layout.positions)
        if isinstance(values, Sequence):
            scalars = transfer.same_type(values, count)
            values = Number(from_elements(scalars), scalars[0].dtype)
        if not isinstance(values, Number) or values.length != count:
            raise TraceError(f"a fragment of {layout.shape} has {count} values, not {values!r}")
        self.values = values

    @staticmethod
    def full(layout: Layout, fill: Numeric, dtype: DTypeLike) -> Fragment:
        """`fill` everywhere."""
        current_kernel("a fragment")
        dtype = dtypes.as_dtype(dtype)
        transfer.check_fill(fill, dtype)
        return Fragment(layout, typed(fill, dtype, len(layout.positions)))

    @staticmethod
    def load(
        layout: Layout,
        source: Memref[Fragment] | FragmentSource,
        at: Shape | None = None,
        fill: Numeric = 0,
    ) -> Fragment:
        """Read the part of an array that starts at `at`. Beyond its edges, take `fill`.

        Without `at`, the array must have the layout's shape.
        """
        if isinstance(source, FragmentSource) and at is None:
            return source.load_fragment(layout)
        return Fragment(layout, transfer.load(layout, source, at, fill))

    def store(self, destination: Memref[Fragment] | FragmentSink, at: Shape | None = None) -> None:
        """Convert, and write to an array from `at` on. What passes its edges is dropped.

        Without `at`, the array or tile must have this shape.
        """
        if isinstance(destination, FragmentSink) and at is None:
            destination.store_fragment(self)
        else:
            transfer.store(self.layout, self.values, destination, at)

    assign_to = store

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def T(self) -> Fragment:
        return Fragment(self.layout.transposed(), self.values)

    def __repr__(self) -> str:
        return f"<fragment {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TraceError(f"{self!r} has no single truth value; use nv.where")

    def only_element(self) -> Number:
        """What decides its truth, as in NumPy."""
        if math.prod(self.shape) != 1:
            raise TraceError(f"{self!r} has no single truth value; use nv.where, any or all")
        return self.registers()[0]

    def as_fragment(self) -> Fragment:
        return self

    def pinned(self) -> Fragment:
        """The same 32-bit values, which LLVM must have computed by here. It costs no instruction.

        Unpinned, arithmetic may sink past a later wgmma, and hold its operands' registers so long.
        """
        if self.dtype.bits != 32:
            raise TraceError(f"{self!r} cannot be pinned; its elements must have 32 bits")
        return Fragment(self.layout, Number(pin(self.values), self.dtype))

    def registers(self) -> list[Number]:
        """This thread's values."""
        return [Number(raw, self.dtype) for raw in elements(self.values)]

    def _axis(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            raise TraceError(f"{self!r} has no axis {axis}")
        return axis % len(self.shape)

    def indices(self, axis: int) -> Fragment:
        """Each element's own index along `axis`, as an i32 that broadcasts along the others."""
        axis, layout = self._axis(axis), self.layout
        for other in set(range(len(self.shape))) - {axis}:
            layout = layout.reduced(other)
        steps = [position[axis] for position in layout.positions]
        kind = f"vector<{len(steps)}xi32>"
        offsets = Number(
            value("arith.constant", kind, value=f"dense<{steps}> : {kind}"), dtypes.i32
        )
        if not layout.threads:
            return Fragment(layout, offsets)
        # Unpinned, LLVM computes them all ahead of a loop, and holds a register for each.
        first = pin_scalar(cast(first_position(layout)[axis], dtypes.i32))
        return Fragment(layout, offsets + Number(first, dtypes.i32))

    def apply_elementwise(
        self, function: Callable[..., object], operands: Sequence[object]
    ) -> Fragment:
        operands = [x.as_fragment() if isinstance(x, FragmentLike) else x for x in operands]
        fragments = [x for x in operands if isinstance(x, Fragment)]
        # Values decide the order of registers, not the mask that chooses among them.
        layouts = [x.layout for x in sorted(fragments, key=lambda x: x.dtype is dtypes.bool_)]
        if not any(layout.threads for layout in layouts):
            return _apply_privately(function, operands)
        layout = common_layout(layouts)

        def spread(x: object) -> object:
            if isinstance(x, Memref):
                x = _load_broadcast(layout, x)
            if not isinstance(x, Fragment):
                return x
            lanes = broadcast_lanes(x.layout, layout)
            if lanes is None:
                raise TraceError(
                    f"fragments of shapes {x.shape} and {layout.shape} do not combine: "
                    "they must be the same tile, or a reduction of it"
                )
            return Number(pick(x.values, lanes), x.dtype)

        result = function(*map(spread, operands))
        return Fragment(layout, cast(result, dtype_of(result), len(layout.positions)))

    @overload
    def __getitem__(self, key: Integer | tuple[Integer, ...]) -> Number: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: Key | np.ndarray) -> Fragment: ...
    def __getitem__(self, key: Key | np.ndarray) -> Fragment | Number:
        """A slice with constant bounds. One thread's fragment takes any constant index."""
        keys = full_key(key, len(self.shape))  # type: ignore[arg-type]
        if not self.layout.threads:
            constants = tuple(known_value(k) if isinstance(k, Number) else k for k in keys)
            if any(a is None and b is not None for a, b in zip(constants, keys, strict=True)):
                raise TraceError(
                    f"{self!r} lives in registers, so its indices are constants; "
                    "nv.local takes run-time ones"
                )
            return self._rearranged(lambda lanes: lanes[constants])
        slices = [k for k in keys if isinstance(k, slice) and k.step in (None, 1)]
        if len(slices) != len(keys):
            raise TraceError(f"{self!r} lives in registers, so it takes only constant slices")
        layout, starts = self.layout, []
        for axis, (part, extent) in enumerate(zip(slices, self.shape, strict=True)):
            chosen, step = range(extent)[part], self.layout.slice_step(axis)
            if not chosen or chosen.start % step or len(chosen) % step:
                raise TraceError(
                    f"axis {axis} of {self!r} is cut at {chosen.start}:{chosen.stop}; "
                    f"its threads allow only multiples of {step}"
                )
            layout = layout if len(chosen) == extent else layout.sliced(axis, len(chosen))
            starts.append(chosen.start)
        lanes = {position: lane for lane, position in enumerate(self.layout.positions)}
        wanted = [lanes[tuple(map(operator.add, starts, p))] for p in layout.positions]
        return Fragment(layout, Number(pick(self.values, wanted), self.dtype))

    def __setitem__(self, key: Key, item: object) -> NoReturn:
        raise TraceError(f"{self!r} is immutable; compute a new one, or use an nv.local array")

    def _rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> Any:
        """What `move` does to a NumPy array, done to a private fragment by renaming registers."""
        lanes = np.empty(self.shape, int)
        lanes[tuple(zip(*self.layout.positions, strict=True))] = range(lanes.size)
        try:
            lanes = move(lanes)
        except (IndexError, TypeError, ValueError) as error:
            raise TraceError(f"{self!r}: {error}") from None
        if not lanes.ndim:
            raw = value(
                "vector.extract", self.dtype.mlir, self.values, static_position=[int(lanes)]
            )
            return Number(raw, self.dtype)
        layout = private_layout(lanes.shape)
        return Fragment(layout, Number(pick(self.values, lanes.ravel().tolist()), self.dtype))

    def reshape(self, *shape: int | Sequence[int]) -> Fragment:
        """One thread's fragment, with another shape."""
        if self.layout.threads:
            raise TraceError(f"{self!r} is spread over threads, so it cannot be reshaped")
        return self._rearranged(lambda lanes: lanes.reshape(unpacked(shape)))

    def view(self, dtype: DTypeLike) -> Fragment:
        """The same bits as another type. As in NumPy, another width changes the last extent.

        That needs one thread's fragment. The low bits come first.
        """
        target = dtypes.as_dtype(dtype)
        if target.bits == self.dtype.bits:
            return Fragment(self.layout, self.values.view(target))
        width, rest = divmod(self.shape[-1] * self.dtype.bits, target.bits)
        if self.layout.threads or rest or dtypes.bool_ in (target, self.dtype):
            raise TraceError(
                f"{self!r} cannot be viewed as {target}; another width needs one thread's "
                "fragment of numbers, whose rows are whole elements of that width"
            )
        layout, integers = private_layout((*self.shape[:-1], width)), dtypes.SIGNED[target.bits]
        bits = self.reshape(-1).values.view(dtypes.SIGNED[self.dtype.bits])
        raw = value("vector.bitcast", vector_of(len(layout.positions), integers.mlir), bits)
        return Fragment(layout, Number(raw, integers).view(target))

    def __iter__(self) -> Iterator[Number]:
        if self.layout.threads:
            raise TraceError(f"{self!r} cannot be iterated; registers() gives this thread's values")
        return iter(
            self.registers()
            if len(self.shape) == 1
            else [*map(self.__getitem__, range(self.shape[0]))]
        )

    def reduce(self, combine: Combine, axis: int = -1) -> Fragment:
        """Fold `axis` to an extent of 1 with an associative function. Lanes meet by shuffles."""
        axis = self._axis(axis)
        return Fragment(self.layout.reduced(axis), fold(self.layout, self.values, combine, axis))

    def sum(self, axis: int = -1) -> Fragment:
        """The sums along `axis`, which keeps an extent of 1. They have at least 32 bits."""
        return self.reduce(operator.add, axis)

    def max(self, axis: int = -1) -> Fragment:
        """The maxima along `axis`, which keeps an extent of 1."""
        return self.reduce(maximum, axis)

    def min(self, axis: int = -1) -> Fragment:
        """The minima along `axis`, which keeps an extent of 1."""
        return self.reduce(minimum, axis)


def _apply_privately(function: Callable[..., object], operands: Sequence[object]) -> Fragment:
    """Within one thread, anything that NumPy broadcasts combines."""
    operands = [load_privately(x) if isinstance(x, Memref) else x for x in operands]
    shapes = [x.shape for x in operands if isinstance(x, Fragment)]
    try:
        layout = private_layout(np.broadcast_shapes(*shapes))
    except ValueError:
        raise TraceError(f"fragments of the shapes {shapes} do not broadcast together") from None

    def spread(x: object) -> object:
        if not isinstance(x, Fragment):
            return x
        return x._rearranged(lambda lanes: np.broadcast_to(lanes, layout.shape)).values

    result = function(*map(spread, operands))
    return Fragment(layout, cast(result, dtype_of(result), len(layout.positions)))


def load_privately(array: Memref[Fragment], at: Shape | None = None, fill: Numeric = 0) -> Fragment:
    """All of `array`, in this thread."""
    if None in array.static_shape:
        raise TraceError(f"{array!r} has a run-time size; slice it, or give load() a shape")
    return Fragment.load(private_layout(array.shape), array, at, fill)


def _load_broadcast(layout: Layout, array: Memref[Fragment]) -> Fragment:
    """An array as an operand: each thread reads only the elements that it needs."""
    array = array.with_rank(len(layout.shape))
    for axis, extent in enumerate(array.static_shape[: len(layout.shape)]):
        layout = layout.reduced(axis) if extent == 1 else layout
    return Fragment.load(layout, array)
