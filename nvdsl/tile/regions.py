"""Slices of arrays, traced back to the array that they were cut from. They may pass its edges."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Sequence
from typing import TypeAlias, TypeVar

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.core.program import Alignment
from nvdsl.emit.ops import constant_value, defining_op
from nvdsl.lang.flow.state import flatten, unflatten
from nvdsl.lang.trace import current
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.functions import maximum, minimum
from nvdsl.lang.values.indexing import Window
from nvdsl.lang.values.memref import ViewCut
from nvdsl.lang.values.number import Integer, Number, cast, form_of, known_value
from nvdsl.tile import checks, slices
from nvdsl.tile.analysis.dependence import is_in_kernel
from nvdsl.tile.dialect import TensorType, create, get
from nvdsl.tile.layouts import VECTOR_BYTES, Extents
from nvdsl.tile.program import current_program, type_of

Item = TypeVar("Item")
_TMA_RANK = 5
Limits: TypeAlias = tuple[tuple[Integer, Integer], ...]
Sizes: TypeAlias = tuple[int | None, ...]


def _is_whole(chosen: Window, extent: Integer) -> bool:
    return (known_value(chosen.start), chosen.step) == (0, 1) and (
        form_of(chosen.size) == form_of(extent)
    )


def _windows(cut: ViewCut, unclipped: Collection[int]) -> list[tuple[Window, bool]]:
    """The window on each of the parent's axes, and whether it leaves part of a kept axis out."""
    pairs = list(zip(slices.clipped_windows(cut), cut.parent.shape, strict=True))
    if unclipped:
        written = slices.written_windows(cut)
        pairs = [written[axis] if axis in unclipped else pair for axis, pair in enumerate(pairs)]
    return [(w, w.kept and not _is_whole(w, extent)) for w, extent in pairs]


def _at_least(a: Integer, b: Integer) -> bool:
    difference = form_of(a) - form_of(b)
    return not difference.terms and difference.constant >= 0


def _replaced(items: tuple[Item, ...], at: int, item: Item) -> tuple[Item, ...]:
    return (*items[:at], item, *items[at + 1 :])


def _start_alignment(array: Array) -> int:
    if array.measure is not None:
        return array.measure().start
    if array.cut is None:
        return array.alignment
    parent, windows = array.cut.parent, array.cut.windows
    steps = zip(windows or (), parent.static_strides, strict=False)
    shifts = [form_of(chosen.start).multiple * (stride or 1) for chosen, stride in steps]
    return math.gcd(_start_alignment(parent), *(n * array.dtype.itemsize for n in shifts))


def _is_never_empty(array: Array, axis: int) -> bool:
    """Whether an extent is a constant that TMA takes, or a scratch array's `maximum(n, 1)`."""
    if (extent := array.static_shape[axis]) is not None:
        return 0 < extent < 2**31
    if (cut := array.cut) is not None:
        source = None if cut.axes is None else cut.axes[axis]
        if source is None or cut.windows is not None and not _is_all(cut.keys[source]):
            return False
        return _is_never_empty(cut.parent, source)
    if (op := defining_op(array)) is None or op.name != "gpu.alloc":
        return False
    op = defining_op(op.operands[array.static_shape[:axis].count(None)])
    while op is not None and op.name == "arith.index_cast":
        op = defining_op(op.operands[0])
    bounds = op.operands if op is not None and op.name == "arith.maxsi" else ()
    return any((constant_value(bound) or 0) > 0 for bound in bounds)


def _is_all(key: object) -> bool:
    return isinstance(key, slice) and key.start is key.stop is key.step is None


class Region:
    """A tile inside `base`: `axes` are base's along each of its own, None where it has none.

    `starts` has an entry for each axis of base, and so has `limits`: the bounds of the slices that
    were taken along it, outside which nothing is touched. Constant bounds count as they were
    written, or as NumPy has `clipped` them. A gather adds the tensors `indices` to the starts of
    the axes in `gathered`.
    """

    run_time_fields = ("base", "starts", "limits", "indices")

    def __init__(self, view: Array, *, clipped: bool = False, rises: bool = True) -> None:
        self.base, self.name = view, view.name
        self.is_vector = view.ndim == 1
        self.axes: Sizes = (None, 0) if self.is_vector else tuple(range(view.ndim))
        sizes = view.static_shape if clipped else map(known_value, slices.written_shape(view))
        self.sizes: Sizes = (1, *sizes) if self.is_vector else tuple(sizes)
        self.indices: tuple[ir.Value, ...] = ()
        self.gathered: tuple[tuple[int, TensorType], ...] = ()
        self.starts: tuple[Integer, ...] = (0,) * view.ndim
        self.limits: tuple[Limits, ...] = ((),) * view.ndim
        while rises and self.base.cut is not None and self._rise(self.base.cut, clipped):
            pass
        self._refuse_lost_halo()
        self._view: Array | None = view  # until it is fitted
        # NumPy would take something from the array's end, so only the tile's shape can tell.
        self.is_ambiguous = any(
            known_value(taken.size) and slices.kernel_cut(cut) for cut, taken in slices.halos(view)
        )

    def _refuse_lost_halo(self) -> None:
        for view, taken in slices.halos(self.base):
            if slices.kernel_cut(view) or not known_value(taken.size):
                raise TraceError(
                    f"a slice of {self.name} from a negative start to a stop of 0 or more is a "
                    "halo, which must be cut in the kernel, after any step or reshape"
                )

    def _rise(self, cut: ViewCut, clipped: bool) -> bool:
        """Restate the region in its base's parent, unless the base has edges of its own."""
        if (axes := cut.axes) is None:
            return False
        on_host = not is_in_kernel(defining_op(self.base))
        own = [axes[axis] for axis in self.axes if axis is not None and not (clipped or on_host)]
        windows = _windows(cut, [axis for axis in own if axis is not None])
        if on_host:
            if any(partial for _, partial in windows):
                return False
        elif any(chosen.step != 1 for chosen, _ in windows):
            self._refuse_overhang(cut, windows)
            return False
        starts, limits = [], []
        for axis, (chosen, partial) in enumerate(windows):
            start, within = chosen.start, []
            if chosen.kept:
                below = axes.index(axis)
                within = [(start + low, start + high) for low, high in self.limits[below]]
                within += [(start, start + chosen.size)] * partial
                start = start + self.starts[below]
            starts.append(start)
            limits.append(tuple(within))
        self.axes = tuple(None if axis is None else axes[axis] for axis in self.axes)
        self.base, self.starts, self.limits = cut.parent, tuple(starts), tuple(limits)
        return True

    def _refuse_overhang(self, cut: ViewCut, windows: list[tuple[Window, bool]]) -> None:
        for (chosen, partial), extent in zip(windows, cut.parent.static_shape, strict=True):
            is_clipped = extent is not None and known_value(chosen.start) is not None
            if partial and known_value(chosen.size) is not None and not is_clipped:
                raise TraceError(
                    f"a slice of {self.name} with a step cannot be clipped at the array's edges; "
                    "take the step first, as in x[:, ::2][m : m + 64]"
                )

    def _with(self, **changes: object) -> Region:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def __str__(self) -> str:
        return self.name

    @property
    def dtype(self) -> dtypes.DType:
        return self.base.dtype

    @property
    def shape(self) -> Extents:
        """Once it is fitted to a tile."""
        return tuple(size or 0 for size in self.sizes)

    @property
    def T(self) -> Region:
        return self._with(axes=self.axes[::-1], sizes=self.sizes[::-1])

    def fitted(self, shape: Sequence[int | None]) -> Region:
        """The region as a tile of `shape`, without the limits that such a tile cannot pass.

        An axis whose extent is None is left as it is.
        """
        if len(shape) != len(self.axes):
            raise TraceError(
                f"the slice of {self.name} has {len(self.axes) - self.is_vector} axes, "
                f"but the tile has the shape {tuple(shape)}"
            )
        region = self.T if self.is_vector and shape[0] != 1 and shape[1] == 1 else self
        sides = [(side, wanted) for side, wanted in enumerate(shape) if wanted is not None]
        for side, wanted in sides:
            region = region._clipped_to(side, wanted) or region
        for index_axis, index in enumerate(self.starts):
            if index_axis not in self.axes:
                checks.expect_in_range(self.base, index_axis, index)
        limits = list(region.limits)
        for side, wanted in sides:
            axis, size = region.axes[side], region.sizes[side]
            if size is None:
                self._require_at_most(0 if self.is_vector else side, wanted)
            elif size != wanted and not (size < wanted and region._ends(axis, size)):
                raise TraceError(
                    f"the slice of {self.name} has the shape {self.sizes}, but the tile has "
                    f"{tuple(shape)}; a slice may be smaller only where its array ends"
                )
            if axis is not None:
                start, extent = region.starts[axis], region.base.static_shape[axis]
                limits[axis] = tuple(
                    (low, high)
                    for low, high in limits[axis]
                    if not (_at_least(start, low) or known_value(low) == 0)
                    or not (_at_least(high, start + wanted) or extent and _at_least(high, extent))
                )
        return region._with(sizes=tuple(shape), limits=tuple(limits), _view=None)

    def gathering(self, indices: dict[int, ir.Value], axes: Sizes, shape: Extents) -> Region:
        """A tile of `shape` whose place along some of base's axes is in tensors."""
        gathered = tuple((axis, type_of(tensor)) for axis, tensor in indices.items())
        return self._with(
            indices=tuple(indices.values()), gathered=gathered, axes=axes, sizes=shape
        )

    def _clipped_to(self, side: int, wanted: int) -> Region | None:
        """The region as NumPy clips it along one side, if only that makes it fit in `wanted`."""
        axis, size = self.axes[side], self.sizes[side]
        if axis is None or size is None or size <= wanted or self._view is None:
            return None
        clipped = Region(self._view, clipped=True)
        if clipped.base is not self.base:
            return None
        size = clipped.sizes[clipped.axes.index(axis)]
        is_shifted = form_of(clipped.starts[axis]) != form_of(self.starts[axis])
        if not size or size > wanted or is_shifted and size != wanted:
            return None
        return self._with(
            sizes=_replaced(self.sizes, side, size),
            starts=_replaced(self.starts, axis, clipped.starts[axis]),
            limits=_replaced(self.limits, axis, clipped.limits[axis]),
        )

    def common_shape(self, other: Region) -> Sizes:
        """That of a copy between the two: the larger, unless it is so only past its array's end."""
        ends = [self, other]
        if len(self.axes) != len(other.axes):
            return self.sizes
        if self.is_vector != other.is_vector and ends[self.is_vector].sizes[1] == 1:
            ends = [end.T if end.is_vector else end for end in ends]

        def extent(side: int) -> int | None:
            known = [end for end in ends if end.sizes[side] is not None]
            if not known:
                return None
            small, large = (pick(known, key=lambda end: end.shape[side]) for pick in (min, max))
            return (small if large._clipped_to(side, small.shape[side]) else large).sizes[side]

        return tuple(map(extent, range(len(self.axes))))

    def _require_at_most(self, axis: int, wanted: int) -> None:
        """An axis of the view that runs to the array's end must not be cut short."""
        if self._view is not None and (length := slices.open_length(self._view, axis)) is not None:
            checks.require(
                length <= wanted,
                f"axis {axis} of {self.name} is longer than its tile's {wanted}; "
                "give its slice a stop",
            )

    def _ends(self, axis: int | None, size: int) -> bool:
        """Whether Python may have clipped the slice."""
        if axis is None:
            return False
        edges = [self.base.static_shape[axis], *(high for _, high in self.limits[axis][1:])]
        end = self.starts[axis] + size
        return not size or any(edge is not None and _at_least(end, edge) for edge in edges)

    def operand(self) -> ir.Value:
        """The `tile.slice` by which an op takes it."""
        facts, leaves = current_program().facts, self._leaves()
        numbers = [leaf for leaf in leaves if isinstance(leaf, Number)]
        is_wide = any(x.dtype in (dtypes.u32, dtypes.i64, dtypes.u64) for x in numbers)
        dtype = dtypes.i64 if is_wide else current().integer
        region = self._rebuilt([cast(x, dtype) if isinstance(x, Number) else x for x in leaves])
        facts.append(region)
        return create(
            "slice",
            self.base,
            [leaf for leaf in region._leaves() if isinstance(leaf, Number)],
            *self.indices,
            results=[f"!tile.region<{TensorType(self.shape, self.dtype).mlir}>"],
            facts=len(facts) - 1,
        ).result

    @staticmethod
    def of(item: ir.Value) -> Region | None:
        """What an op's operand stands for, if it is a slice."""
        op = defining_op(item)
        if op is None or op.name != "tile.slice":
            return None
        region, operands = current_program().facts[get(op, "facts")], iter(op.operands)

        def renewed(leaf: object) -> object:
            """The op may be a clone, with operands of its own."""
            if isinstance(leaf, Number):
                return Number(next(operands), leaf.dtype, leaf.form)
            if isinstance(leaf, Array):
                array = next(operands)
                vars(array).update(vars(leaf))
                return array
            return next(operands) if isinstance(leaf, ir.Value) else leaf

        return region._rebuilt([*map(renewed, region._leaves())])

    def _leaves(self) -> list[object]:
        leaves: list[object] = []
        flatten(self, leaves)
        return leaves

    def _rebuilt(self, leaves: list[object]) -> Region:
        return unflatten(flatten(self, []), iter(leaves))

    @property
    def is_global(self) -> bool:
        return not (self.base.is_shared or self.base.is_local)

    @property
    def contiguous(self) -> int | None:
        """The tile's axis along which elements are neighbours in memory."""
        strides = self.base.static_strides
        sides = [i for i, axis in enumerate(self.axes) if axis is not None and strides[axis] == 1]
        return next(reversed([i for i in sides if self.sizes[i] != 1] or sides), None)

    @property
    def column_major(self) -> bool:
        return self.contiguous == 0

    @property
    def is_cut(self) -> bool:
        """Whether a slice's bound, and not only the array's edge, may lie inside the tile."""
        return any(map(self.is_cut_along, range(len(self.axes))))

    def is_cut_along(self, side: int) -> bool:
        return (axis := self.axes[side]) is not None and bool(self.limits[axis])

    def bounds(self, axis: int) -> tuple[Integer, Integer]:
        """Where along one of base's axes it may touch memory."""
        low: Integer = 0
        high: Integer = self.base.shape[axis]
        for first, stop in self.limits[axis]:
            low, high = maximum(low, first), maximum(minimum(high, stop), 0)
        return low, high

    def matrix(self) -> tuple[Array, list[Integer]]:
        """A view whose edges are the region's, and where the region starts in it."""
        keys: list[Integer | slice] = list(self.starts)
        corner: list[Integer] = []
        for axis in self.axes:
            if axis is None:
                corner.append(0)
                continue
            low, high = self.bounds(axis)
            keys[axis] = slice(minimum(low, high), high) if self.limits[axis] else slice(None)
            corner.append(self.starts[axis] - low)
        present = [axis for axis in self.axes if axis is not None]
        view = self.base[tuple(keys) if present else (None, None, *keys)]
        if len(present) == 1:
            view = view[tuple(None if axis is None else slice(None) for axis in self.axes)]
        return view.T if present != sorted(present) else view, corner

    def _inner(self) -> int | None:
        """The contiguous axis, as base numbers it."""
        return None if self.contiguous is None else self.axes[self.contiguous]

    def _alignment(self, inner: int) -> Alignment:
        base, size = self.base, self.dtype.itemsize
        units = [axis for axis, stride in enumerate(base.static_strides) if stride == 1]
        if base.measure is not None and units[-1] == inner:
            return base.measure()
        outer = [i for i, extent in enumerate(base.static_shape) if i != inner and extent != 1]
        strides = math.gcd(VECTOR_BYTES, *(base.stride_multiples[i] * size for i in outer))
        rows = math.gcd(VECTOR_BYTES, (base.static_shape[inner] or 1) * size)
        return Alignment(_start_alignment(base), strides, rows)

    def vector_widths(self) -> tuple[int, int]:
        """How many neighbours are aligned as one access; and how many never straddle an edge."""
        inner, size = self._inner(), self.dtype.itemsize
        if inner is None or self.dtype is dtypes.bool_:
            return 1, 1
        found = self._alignment(inner)
        start = form_of(self.starts[inner]).multiple * size
        aligned = math.gcd(VECTOR_BYTES, found.start, found.strides or size, start)
        edges = [form_of(bound).multiple * size for pair in self.limits[inner] for bound in pair]
        return max(aligned // size, 1), max(math.gcd(aligned, found.rows, *edges) // size, 1)

    def why_not_tma(self, *, storing: bool) -> str | None:
        base, inner = self.base, self._inner()
        if self.gathered or not self.is_global or self.dtype is dtypes.bool_:
            return "TMA moves boxes of numbers to and from global memory"
        if inner is None:
            return f"no axis of this slice of {self} is contiguous"
        if is_in_kernel(defining_op(base)):
            return (
                f"the kernel reshapes {self}, or takes a step in it; do that in the host function"
            )
        if base.ndim > _TMA_RANK:
            return f"{self} has more than {_TMA_RANK} axes"
        found = self._alignment(inner)
        is_measured = base.measure is not None
        if not is_measured and not all(_is_never_empty(base, i) for i in range(base.ndim)):
            return (
                f"{self} has run-time extents, and may be empty; pass a view as an argument, "
                "and give a scratch array the extent nv.maximum(n, 1)"
            )
        steps = [s for s, n in zip(base.static_strides, base.static_shape, strict=True) if n != 1]
        if not found.strides or not is_measured and any(s is None or s < 0 for s in steps):
            return f"an axis of {self} is empty or runs backwards"
        if storing and any(form_of(start).constant < 0 for start in self.starts):
            return f"the slice may start before {self}"
        sizes = {
            f"the address of {self}": found.start,
            f"a stride of {self}": found.strides,
            "the start of the slice": form_of(self.starts[inner]).multiple * self.dtype.itemsize,
            f"the length of a row of {self}": found.rows if storing else 0,
        }
        for what, nbytes in sizes.items():
            if nbytes % hopper.TMA_ALIGNMENT:
                return f"{what} is not known to be a multiple of {hopper.TMA_ALIGNMENT} bytes"
        return None

    def tma_order(self) -> list[int]:
        """The base's axes, with the region's last."""
        own = [axis for axis in self.axes if axis is not None]
        return [*(axis for axis in range(self.base.ndim) if axis not in own), *own]

    def tma_corner(self) -> list[Integer]:
        return [self.starts[axis] for axis in self.tma_order()]


def regions_of(op: ir.Operation) -> list[Region]:
    """The slices that a tile op reads or writes."""
    return [region for region in (region_read(op), region_written(op)) if region is not None]


def region_read(op: ir.Operation) -> Region | None:
    return Region.of(op.operands[0]) if op.name in ("tile.load", "tile.copy") else None


def region_written(op: ir.Operation) -> Region | None:
    at = {"tile.copy": 1, "tile.fill": 0}.get(op.name)
    return None if at is None else Region.of(op.operands[at])
