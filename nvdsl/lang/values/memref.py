"""The addressing of arrays: shapes, strides, alignment and views."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.core.program import Alignment
from nvdsl.emit import nvvm
from nvdsl.emit.ops import DYNAMIC, MlirValue, defining_op, emit, value
from nvdsl.lang.trace import active_trace, current, current_kernel
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.indexing import Index, Key, Window, full_key, is_negated, window
from nvdsl.lang.values.number import (
    Boolean,
    Integer,
    Number,
    Operand,
    Result,
    Shape,
    Value,
    cast,
    converted,
    form_of,
    integer,
    known_value,
    note,
    static_int,
    where,
)

Static = int | None
M = TypeVar("M", covariant=True)
_LARGE = 2**31 - 2**24  # elements; a loop's last step may pass the end of an array


def memref_type(
    shape: Sequence[Static],
    dtype: DType,
    strides: Sequence[Static] | None = None,
    offset: Static = 0,
    space: ir.Attribute | None = None,
) -> ir.MemRefType:
    """None stands for a dynamic number, and for C-contiguous strides."""

    def marked(numbers: Sequence[Static]) -> list[int]:
        return [DYNAMIC if number is None else number for number in numbers]

    layout = None
    if strides is not None:
        layout = ir.StridedLayoutAttr.get(marked([offset])[0], marked(strides))
    return ir.MemRefType.get(marked(shape), ir.Type.parse(dtype.mlir), layout, space)


def as_index(x: object, what: str = "an index") -> Number:
    return integer(x, dtypes.index, what)


def as_shape(shape: Shape) -> tuple[Integer, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def static_shape(shape: Shape, what: str) -> tuple[int, ...]:
    extents = tuple(static_int(extent, f"an extent of {what}") for extent in as_shape(shape))
    if min(extents, default=1) < 1:
        raise TraceError(f"{what} has the shape {extents}; every extent must be at least 1")
    return extents


def unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Integers given as `f(1, 2)` or as `f((1, 2))`."""
    return as_shape(arguments[0]) if len(arguments) == 1 else arguments


def mixed(
    numbers: Sequence[Integer], convert: Callable[[Integer], Number] = as_index
) -> tuple[list[Static], list[Number], list[int]]:
    """Numbers as a view op takes them: what is known, the operands, and the attribute."""
    known = [known_value(number) for number in numbers]
    operands = [convert(n) for n, static in zip(numbers, known, strict=True) if static is None]
    return known, operands, [DYNAMIC if static is None else static for static in known]


def _product(a: Static, b: Static) -> Static:
    return 0 if 0 in (a, b) else None if a is None or b is None else a * b


class ViewCut(NamedTuple, Generic[M]):
    """How a view was taken from `parent`: a window on each of its axes, and then an order."""

    parent: M
    windows: Sequence[Window] | None  # None: the whole of each axis
    # The parent's axis behind each of the view's, with None for a new one. A reshape has none.
    axes: Sequence[int | None] | None
    keys: Sequence[object] = ()  # what each window was written as, before Python clipped it


class Memref(Value[Operand, Result]):
    """An array's shape, addresses and views. `Array` adds what moves its elements as fragments."""

    def __init__(self, raw: ir.Value, dtype: DType, *, alignment: int = 0) -> None:
        super().__init__(raw)
        self.trace = current()
        self.dtype = dtype
        kind = self.type
        strides, offset = kind.get_strides_and_offset()
        self.static_shape = tuple(None if n == DYNAMIC else n for n in kind.shape)
        self.static_strides = tuple(None if n == DYNAMIC else n for n in strides)
        self.static_offset = None if offset == DYNAMIC else offset
        self.is_shared = str(kind.memory_space) in ("#gpu.address_space<workgroup>", "3 : i64")
        self.alignment = alignment or dtype.itemsize  # known of its first element's address
        self.stride_multiples = tuple(1 if n is None else abs(n) for n in self.static_strides)
        self.is_local = (op := defining_op(self)) is not None and op.name == "memref.alloca"
        self.shared_offset: Affine | None = None  # in bytes, from the start of shared memory
        self.name = "an array"
        self.marker: ir.Operation | None = None  # the op that records a shared array's name
        self.cut: ViewCut[Self] | None = None  # of a slice, a transpose or a reshape
        self.measure: Callable[[], Alignment] | None = None  # of an argument
        self._identity = object()
        self._whole: Self | None = None  # of a view
        self._key: object = None  # the very object that indexed its parent

    def __repr__(self) -> str:
        shape = ", ".join("?" if n is None else str(n) for n in self.static_shape)
        return f"<{self.name}: {self.dtype}[{shape}]>"

    __str__ = __repr__

    def name_after(self, name: str) -> None:
        if self.name == "an array":
            self.name = name
            if self.marker is not None:
                self.marker.attributes["nvdsl.name"] = ir.StringAttr.get(name)

    def _check_alive(self) -> None:
        if self.trace is not active_trace():
            raise TraceError(f"{self!r} belongs to a trace that has ended; pass it as an argument")

    @property
    def ndim(self) -> int:
        return len(self.static_shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """Python ints. A dynamic extent is a run-time integer, as an `int` argument is."""
        self._check_alive()

        def extent(axis: int) -> Any:
            raw = value("memref.dim", "index", self, as_index(axis))
            form = Affine.size((self._identity, axis))
            return cast(Number(raw, dtypes.index, form), self.trace.integer)

        return tuple(extent(axis) if n is None else n for axis, n in enumerate(self.static_shape))

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, as in torch."""
        is_dynamic = None in self.static_strides
        found = nvvm.strided_metadata(self)[1 + self.ndim :] if is_dynamic else []

        def stride(axis: int) -> Any:
            form = Affine.unknown(None, self.stride_multiples[axis])
            return cast(Number(found[axis], dtypes.index, form), self.trace.integer)

        return tuple(stride(axis) if n is None else n for axis, n in enumerate(self.static_strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether it is known at compile time to be C-contiguous."""
        if self.type.layout == ir.AffineMapAttr.get(ir.AffineMap.get_identity(self.ndim)):
            return True
        expected: Static = 1
        for extent, stride in zip(self.static_shape[::-1], self.static_strides[::-1], strict=True):
            if extent != 1 and (stride is None or stride != expected):
                return False
            expected = _product(expected, extent)
        return True

    def __len__(self) -> int:
        return int(self.shape[0])

    def _windows(self, keys: Sequence[Index]) -> list[Window]:
        self._check_alive()
        needs_extents = any(not isinstance(key, Number) or is_negated(key) for key in keys)
        extents: Sequence[Any] = self.shape if needs_extents else self.static_shape
        return [window(key, extents[axis], axis) for axis, key in enumerate(keys)]

    def _element(self, windows: Sequence[Window]) -> list[Number]:
        current_kernel("reading or writing an array's element")
        return [self.index_from(chosen.start) for chosen in windows]

    def is_large(self) -> bool | Number:
        """Whether the array that this is a view of has too many elements for 32-bit indices."""
        return (self if self._whole is None else self._whole).size > _LARGE

    def index_from(self, x: int | Number) -> Number:
        """`x` as an `index`. For a large array it is computed in 64 bits, from the start."""
        shape = (self if self._whole is None else self._whole).static_shape
        is_small = self.is_shared or (None not in shape and not self.is_large())
        if self.trace.index_bits == 32 or is_small or not isinstance(x, Number):
            return as_index(x)
        # An `index` needs an op of its own too, for the exact one to replace.
        narrow = cast(x, dtypes.i64) if x.dtype is dtypes.index else x

        def exact(wide: Number, narrow: Number) -> Number:
            return where(self.is_large(), *(converted(n, dtypes.index) for n in (wide, narrow)))

        return note("index", as_index(narrow), exact, narrow, fixed=[narrow])

    def _select(self, key: Key) -> Self | Number:
        """The element or the view at `key`."""
        keys = full_key(key, self.ndim)
        windows = self._windows([k for k in keys if k is not None])
        is_view = self.ndim and isinstance(key, tuple) and any(k is ... for k in key)
        if len(keys) == self.ndim and not is_view and not any(chosen.kept for chosen in windows):
            raw = value("memref.load", self.dtype.mlir, self, self._element(windows))
            return Number(raw, self.dtype)
        view = self._subview(windows)
        kept = [k for k in keys if k is None or isinstance(k, slice)]
        if len(keys) != self.ndim:
            axes = iter(zip(view.shape, view.strides, strict=True))
            shape, strides = zip(*((1, 1) if k is None else next(axes) for k in kept), strict=True)
            view = view._restrided(shape, strides)
        sliced = (axis for axis, chosen in enumerate(windows) if chosen.kept)
        written, view._key = [k for k in keys if k is not None], key
        view.cut = ViewCut(
            self, windows, [None if k is None else next(sliced) for k in kept], written
        )
        return view

    def with_rank(self, rank: int) -> Self:
        # With leading axes of one element, as broadcasting adds them.
        view = self._select((None,) * (rank - self.ndim) + (...,))
        assert not isinstance(view, Number)
        return view

    def pointer_to(self, key: Key) -> MlirValue:
        """The LLVM pointer to one element."""
        keys = full_key(key, self.ndim)
        if any(k is None or isinstance(k, slice) for k in keys):
            raise TraceError(f"the index {key!r} does not select one element of {self!r}")
        kind = "!llvm.ptr<3>" if self.is_shared else "!llvm.ptr<1>"
        indices = self._element(self._windows(keys))
        return value("builtin.unrealized_conversion_cast", kind, self, indices)

    def aligned(self, boundary: int = 16) -> Self:
        """This array, with the promise that each of its rows starts at a multiple of `boundary`.

        Vector loads and stores then need no test. In the host function, a broken promise is an
        `ArgumentError` before anything runs. In a kernel it is a failed assertion.
        """
        size, boundary = self.dtype.itemsize, static_int(boundary, "an alignment")
        if boundary not in (1, 2, 4, 8, 16) or boundary < size:
            raise TraceError(f"an alignment is a power of two from {size} to 16, not {boundary}")
        step, raw = boundary // size, self
        rows = [axis for axis, stride in enumerate(self.static_strides) if stride != 1]
        holds: Boolean = True
        for axis in rows:
            holds &= (self.shape[axis] <= 1) | (self.strides[axis] % step == 0)
        broken = f"the rows of {self.name} do not all start at a multiple of {boundary} bytes"
        if holds is False:
            raise TraceError(f"{broken}: its strides are {self.static_strides} elements")
        if self.trace.kernel is None:
            raw = value("memref.assume_alignment", self.type, self, alignment=f"{boundary} : i32")
        elif self.alignment % boundary:
            holds &= Number(nvvm.low_address(self), dtypes.i32) % boundary == 0
        if holds is not True:
            emit("cf.assert", holds, msg=ir.StringAttr.get(broken))
        multiples = [
            math.lcm(n, step) if axis in rows else n for axis, n in enumerate(self.stride_multiples)
        ]
        view = self._derived(raw, multiples)
        view.alignment, view._identity = math.lcm(self.alignment, boundary), self._identity
        if self.trace.kernel is not None:
            view.cut = ViewCut(self, None, range(self.ndim))
        return view

    def _derived(self, raw: ir.Value, multiples: Sequence[int], shift: Affine = Affine()) -> Self:  # noqa: B008
        """A view that starts `shift` bytes further on, with strides that are such multiples."""
        view = type(self)(raw, self.dtype, alignment=math.gcd(self.alignment, shift.multiple))
        view.name, view.is_local, view.stride_multiples = self.name, self.is_local, tuple(multiples)
        view._whole = self if self._whole is None else self._whole
        if self.shared_offset is not None:
            view.shared_offset = self.shared_offset + shift
        return view

    def _subview(self, windows: Sequence[Window]) -> Self:
        # MLIR refuses every constant start on an empty axis, so that one stays a run-time value.
        starts, start_operands, start_marks = mixed(
            [
                Number(as_index(chosen.start), dtypes.index) if extent == 0 else chosen.start
                for chosen, extent in zip(windows, self.static_shape, strict=True)
            ],
            self.index_from,
        )
        sizes, size_operands, size_marks = mixed([w.size for w in windows], self.index_from)
        offset = self.static_offset
        shift = Affine()
        for axis, (chosen, stride) in enumerate(zip(windows, self.static_strides, strict=True)):
            moved = _product(starts[axis], stride)
            offset = None if offset is None or moved is None else offset + moved
            multiple = self.stride_multiples[axis]
            step = Affine.unknown(None, multiple) if stride is None else Affine(stride)
            shift += form_of(chosen.start) * step * Affine(self.dtype.itemsize)
        kept = [axis for axis, chosen in enumerate(windows) if chosen.kept]
        result = memref_type(
            [sizes[axis] for axis in kept],
            self.dtype,
            [_product(self.static_strides[axis], windows[axis].step) for axis in kept],
            offset,
            self.type.memory_space,
        )
        raw = value(
            "memref.subview",
            result,
            *(self, start_operands, size_operands, []),
            segmented=True,
            static_offsets=start_marks,
            static_sizes=size_marks,
            static_strides=[chosen.step for chosen in windows],
        )
        multiples = [self.stride_multiples[axis] * abs(windows[axis].step) for axis in kept]
        return self._derived(raw, multiples, shift)

    def _restrided(self, shape: Sequence[Integer], strides: Sequence[Integer]) -> Self:
        offset = self.static_offset
        _, offset_operands, offset_marks = mixed(
            [nvvm.strided_metadata(self)[0] if offset is None else offset]
        )
        sizes, size_operands, size_marks = mixed(shape, self.index_from)
        steps, step_operands, step_marks = mixed(strides, self.index_from)
        raw = value(
            "memref.reinterpret_cast",
            memref_type(sizes, self.dtype, steps, offset, self.type.memory_space),
            *(self, offset_operands, size_operands, step_operands),
            segmented=True,
            static_offsets=offset_marks,
            static_sizes=size_marks,
            static_strides=step_marks,
        )
        return self._derived(raw, [form_of(stride).multiple for stride in strides])

    def as_strided(self, shape: Shape, strides: Shape) -> Self:
        """A view from the same first element, with any shape and strides. It may overlap itself.

        Strides are in elements. In the host function, a view that leaves its array is refused.
        """
        shape, strides = as_shape(shape), as_shape(strides)
        if len(shape) != len(strides) or any((known_value(n) or 0) < 0 for n in shape):
            raise TraceError(
                f"a view of {self!r} has the shape {shape} and the strides {strides}; "
                "each axis takes one stride, and no extent can be negative"
            )
        return self._restrided(shape, strides)

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """A view with the axes in the given order; by default, reversed."""
        given = unpacked(axes)
        order = [a + self.ndim if a < 0 else a for a in given] or list(range(self.ndim))[::-1]
        if sorted(order) != list(range(self.ndim)):
            raise TraceError(f"{given} is no order of the {self.ndim} axes of {self!r}")
        shape, strides = self.shape, self.strides
        view = self._restrided([shape[a] for a in order], [strides[a] for a in order])
        view.cut = ViewCut(self, None, order)
        return view

    @property
    def T(self) -> Self:
        return self.transpose()

    def reshape(self, *shape: Shape) -> Self:
        """A view of a contiguous array with another shape. One extent may be -1."""
        extents = list(unpacked(shape))
        if not self.is_contiguous:
            raise TraceError(f"{self!r} is not contiguous, so a reshape would have to copy it")
        size, known = self.size, [known_value(extent) for extent in extents]
        if -1 in known:
            others = math.prod(extents[: known.index(-1)] + extents[known.index(-1) + 1 :])
            extents[known.index(-1)] = size // where(others == 0, 1, others)
        matches = math.prod(extents) == size
        if isinstance(matches, Number):
            message = ir.StringAttr.get(f"the reshape of {self.name} changes its size")
            emit("cf.assert", matches, msg=message)
        elif not matches or min(extents, default=0) < 0:
            raise TraceError(f"{self!r} has {size} elements, so it cannot take the shape {shape}")
        strides = [math.prod(extents[axis + 1 :]) for axis in range(len(extents))]
        view = self._restrided(extents, strides)
        view.cut = ViewCut(self, None, None)
        return view
