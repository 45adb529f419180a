"""Arrays in global, shared and local memory, indexed and viewed as NumPy's are."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.core.program import Alignment
from nvdsl.emit import nvvm
from nvdsl.emit.ops import DYNAMIC, defining_op, emit, value
from nvdsl.lang.trace import active_trace, current, current_kernel
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.indexing import Window, full_key, window
from nvdsl.lang.values.number import (
    Number,
    cast,
    converted,
    elementwise,
    form_of,
    integer,
    is_number,
    known_value,
    note,
    require_fit,
    static_int,
    where,
    with_operators,
)

Static = int | None
_MOST_FILLED = 256
_LARGE = 2**31 - 2**24  # elements; a loop's last step may pass the end of an array


def memref_type(
    shape: Sequence[Static],
    dtype: DType,
    strides: Sequence[Static] | None = None,
    offset: Static = 0,
    space: Any = None,
) -> Any:
    """None stands for a dynamic number, and for C-contiguous strides."""

    def marked(numbers: Sequence[Static]) -> list[int]:
        return [DYNAMIC if number is None else number for number in numbers]

    layout = None
    if strides is not None:
        layout = ir.StridedLayoutAttr.get(marked([offset])[0], marked(strides))
    return ir.MemRefType.get(marked(shape), ir.Type.parse(dtype.mlir), layout, space)


def as_index(x: Any, what: str = "an index") -> Number:
    return integer(x, dtypes.index, what)


def as_shape(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, Sequence) else (shape,)


def mixed(
    numbers: Sequence[Any], convert: Callable[[Number], Number] = as_index
) -> tuple[list[Static], list[Number], list[int]]:
    """Numbers as a view op takes them: what is known, the operands, and the attribute."""
    known = [known_value(number) for number in numbers]
    operands = [convert(n) for n, static in zip(numbers, known, strict=True) if static is None]
    return known, operands, [DYNAMIC if static is None else static for static in known]


def _product(a: Static, b: Static) -> Static:
    return 0 if 0 in (a, b) else None if a is None or b is None else a * b


class Cut(NamedTuple):
    """How a view was taken from `parent`: a window on each of its axes, and then an order."""

    parent: Array
    windows: Sequence[Window] | None  # None: the whole of each axis
    # The parent's axis behind each of the view's, with None for a new one. A reshape has none.
    axes: Sequence[int | None] | None
    keys: Sequence[object] = ()  # what each window was written as, before Python clipped it


def _in_place(combine: Callable[[object, object], object]) -> Callable[[Array, object], Array]:
    def update(array: Array, other: object) -> Array:
        result = combine(array, other)
        if array.ndim:
            array._assign(result)
        else:
            array[()] = result
        return array

    return update


@with_operators
class Array(ir.Value):
    """A memref. Whole indices load and store an element; anything less gives a view.

    Operators load it and give a fragment, and augmented assignments write the result back.
    """

    __iadd__, __isub__ = _in_place(operator.add), _in_place(operator.sub)
    __imul__, __ipow__ = _in_place(operator.mul), _in_place(operator.pow)
    __itruediv__, __ifloordiv__ = _in_place(operator.truediv), _in_place(operator.floordiv)
    __imod__, __ixor__ = _in_place(operator.mod), _in_place(operator.xor)
    __iand__, __ior__ = _in_place(operator.and_), _in_place(operator.or_)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)

    def __init__(self, raw: Any, dtype: DType, *, alignment: int = 0) -> None:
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
        self.marker: Any = None  # the op that records a shared array's name
        self.cut: Cut | None = None  # of a slice, a transpose or a reshape
        self.measure: Callable[[], Alignment] | None = None  # of an argument
        self._identity = object()
        self._whole: Array | None = None  # of a view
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
    def shape(self) -> tuple[Any, ...]:
        """Python ints, and run-time integers for the dynamic extents."""
        self._check_alive()

        def extent(axis: int) -> Number:
            raw = value("memref.dim", "index", self, as_index(axis))
            form = Affine.size((self._identity, axis))
            return cast(Number(raw, dtypes.index, form), self.trace.integer)

        return tuple(extent(axis) if n is None else n for axis, n in enumerate(self.static_shape))

    @property
    def strides(self) -> tuple[Any, ...]:
        """In elements, as in torch."""
        if None not in self.static_strides:
            return self.static_strides
        found = nvvm.strided_metadata(self)[1 + self.ndim :]

        def stride(axis: int) -> Number:
            form = Affine.unknown(None, self.stride_multiples[axis])
            return cast(Number(found[axis], dtypes.index, form), self.trace.integer)

        return tuple(stride(axis) if n is None else n for axis, n in enumerate(self.static_strides))

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Any:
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

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        raise TraceError(f"{self!r} has no truth value; test an element, or `is None`")

    def __contains__(self, item: object) -> bool:
        raise TraceError(f"`in` cannot search {self!r}; use any() of a comparison")

    def view(self, dtype: object) -> NoReturn:
        raise TraceError(f"{self!r} cannot be viewed as another type; view an element, or load()")

    def __pos__(self) -> object:
        return self._contents()

    def _contents(self) -> object:
        return self.load() if self.ndim else self[()]

    def only_element(self) -> Number:
        """What decides its truth, as in NumPy."""
        if any(extent != 1 for extent in self.static_shape):
            raise TraceError(f"{self!r} has no truth value; test an element, or `is None`")
        return self[(0,) * self.ndim]

    def apply_elementwise(
        self, function: Callable[..., object], operands: Sequence[object]
    ) -> object:
        """A fragment among the operands decides which thread loads what."""
        operands = [x[()] if isinstance(x, Array) and not x.ndim else x for x in operands]
        for x in operands:
            if hasattr(x, "apply_elementwise") and not isinstance(x, Array):
                return x.apply_elementwise(function, operands)
        loaded = [x.load() if isinstance(x, Array) else x for x in operands]
        return elementwise(function)(*loaded)

    __hash__ = ir.Value.__hash__

    def _windows(self, keys: Sequence[Any]) -> list[Window]:
        self._check_alive()
        needs_extents = any(not isinstance(key, Number) for key in keys)
        extents = self.shape if needs_extents else self.static_shape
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

    def __getitem__(self, key: Any) -> Any:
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
        view.cut = Cut(self, windows, [k and next(sliced) for k in kept], written)
        return view

    def __setitem__(self, key: Any, item: Any) -> None:
        keys = full_key(key, self.ndim)
        if any(k is None or isinstance(k, slice) for k in keys):
            # `x[key] += y` ends by assigning the view, which it has updated, to itself.
            is_itself = isinstance(item, Array) and item.cut and item.cut.parent is self
            if not (is_itself and item._key is key):
                self[key]._assign(item)
            return
        indices = self._element(self._windows(keys))
        require_fit(item, self.dtype, f"an element of {self!r}")
        stored = cast(item, self.dtype)
        if not isinstance(stored, Number) or stored.length:
            raise TraceError(f"one element cannot hold {item!r}; assign to a slice")
        emit("memref.store", stored, self, indices)

    def _assign(self, item: Any) -> None:
        """This thread writes every element."""
        if isinstance(item, Array):
            item = item.load()
        elif is_number(item):
            if None in self.static_shape or self.size > _MOST_FILLED:
                raise TraceError(
                    f"each thread would fill all of {self!r} by itself; a slice that takes a "
                    f"number has a constant size of at most {_MOST_FILLED}. Use a loop"
                )
            from nvdsl.lang.fragment import Fragment, private_layout

            item = Fragment.full(private_layout(self.static_shape), item, self.dtype)
        if not hasattr(item, "assign_to"):
            raise TraceError(f"a slice takes a fragment, an array or a number, not {item!r}")
        item.assign_to(self)

    def pointer_to(self, key: Any) -> Any:
        """The LLVM pointer to one element."""
        keys = full_key(key, self.ndim)
        if any(k is None or isinstance(k, slice) for k in keys):
            raise TraceError(f"the index {key!r} does not select one element of {self!r}")
        kind = "!llvm.ptr<3>" if self.is_shared else "!llvm.ptr<1>"
        indices = self._element(self._windows(keys))
        return value("builtin.unrealized_conversion_cast", kind, self, indices)

    def load(self, shape: Any = None, at: Any = None, fill: Any = 0) -> Any:
        """This thread's copy in registers, as a fragment. Aligned rows move 16 bytes at a time.

        With `shape` and `at`, only the part that starts there; beyond the edges it holds `fill`.
        """
        from nvdsl.lang.fragment import Fragment, private_layout

        if shape is None and None in self.static_shape:
            raise TraceError(f"{self!r} has a run-time size; slice it, or give load() a shape")
        layout = private_layout(self.static_shape if shape is None else shape)
        return Fragment.load(layout, self, at, fill)

    def aligned(self, boundary: int = 16) -> Array:
        """This array, with the promise that each of its rows starts at a multiple of `boundary`.

        Vector loads and stores then need no test. In the host function, a broken promise is an
        `ArgumentError` before anything runs. In a kernel it is a failed assertion.
        """
        size, boundary = self.dtype.itemsize, static_int(boundary, "an alignment")
        if boundary not in (1, 2, 4, 8, 16) or boundary < size:
            raise TraceError(f"an alignment is a power of two from {size} to 16, not {boundary}")
        step, raw = boundary // size, self
        rows = [axis for axis, stride in enumerate(self.static_strides) if stride != 1]
        holds: Any = True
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
            view.cut = Cut(self, None, range(self.ndim))
        return view

    def _derived(self, raw: Any, multiples: Sequence[int], shift: Affine = Affine()) -> Array:  # noqa: B008
        """A view that starts `shift` bytes further on, with strides that are such multiples."""
        view = Array(raw, self.dtype, alignment=math.gcd(self.alignment, shift.multiple))
        view.name, view.is_local, view.stride_multiples = self.name, self.is_local, tuple(multiples)
        view._whole = self if self._whole is None else self._whole
        if self.shared_offset is not None:
            view.shared_offset = self.shared_offset + shift
        return view

    def _subview(self, windows: Sequence[Window]) -> Array:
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

    def _restrided(self, shape: Sequence[Any], strides: Sequence[Any]) -> Array:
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

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any]) -> Array:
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

    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in the given order; by default, reversed."""
        axes = as_shape(axes[0]) if len(axes) == 1 else axes
        order = [a + self.ndim if a < 0 else a for a in axes] or list(range(self.ndim))[::-1]
        if sorted(order) != list(range(self.ndim)):
            raise TraceError(f"{axes} is no order of the {self.ndim} axes of {self!r}")
        shape, strides = self.shape, self.strides
        view = self._restrided([shape[a] for a in order], [strides[a] for a in order])
        view.cut = Cut(self, None, order)
        return view

    @property
    def T(self) -> Array:
        return self.transpose()

    def reshape(self, *shape: Any) -> Array:
        """A view of a contiguous array with another shape. One extent may be -1."""
        extents = list(as_shape(shape[0]) if len(shape) == 1 else shape)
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
        view.cut = Cut(self, None, None)
        return view
