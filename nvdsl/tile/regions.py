"""Slices of arrays, traced back to the array that they were cut from. They may pass its edges."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.core.program import Alignment
from nvdsl.emit.ops import defining_op
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.functions import maximum, minimum
from nvdsl.lang.values.indexing import Window
from nvdsl.lang.values.memref import Cut
from nvdsl.lang.values.number import form_of, known_value
from nvdsl.tile import checks, slices
from nvdsl.tile.dependence import is_in_kernel

Item = TypeVar("Item")
_TMA_RANK = 5
Limits = tuple[tuple[Any, Any], ...]


def _is_whole(chosen: Window, extent: Any) -> bool:
    return (known_value(chosen.start), chosen.step) == (0, 1) and (
        form_of(chosen.size) == form_of(extent)
    )


def _windows(cut: Cut, unclipped: Collection[int]) -> list[tuple[Window, bool]]:
    """The window on each of the parent's axes, and whether it leaves part of a kept axis out."""
    pairs = list(zip(slices.clipped_windows(cut), cut.parent.shape, strict=True))
    if unclipped:
        written = slices.written_windows(cut)
        pairs = [written[axis] if axis in unclipped else pair for axis, pair in enumerate(pairs)]
    return [(w, w.kept and not _is_whole(w, extent)) for w, extent in pairs]


def _at_least(a: Any, b: Any) -> bool:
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


class Region:
    """A matrix inside `base`: `axes` are base's along its rows and columns, None for one of 1.

    `starts` has an entry for each axis of base, and so has `limits`: the bounds of the slices that
    were taken along it, outside which nothing is touched. Constant bounds count as they were
    written, or as NumPy has `clipped` them.
    """

    run_time_fields = ("base", "starts", "limits")

    def __init__(self, view: Array, *, clipped: bool = False) -> None:
        if view.ndim not in (1, 2):
            raise TraceError(f"a tile is cut from one or two axes, unlike {view!r}; index the rest")
        self.base, self.name = view, view.name
        self.is_vector = view.ndim == 1
        self.axes: tuple[int | None, ...] = (None, 0) if self.is_vector else (0, 1)
        sizes = view.static_shape if clipped else map(known_value, slices.written_shape(view))
        self.shape: tuple[Any, ...] = (1, *sizes)[-2:]
        self.starts: tuple[Any, ...] = (0,) * view.ndim
        self.limits: tuple[Limits, ...] = ((),) * view.ndim
        while self.base.cut is not None and self._rise(self.base.cut, clipped):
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

    def _rise(self, cut: Cut, clipped: bool) -> bool:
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

    def _refuse_overhang(self, cut: Cut, windows: list[tuple[Window, bool]]) -> None:
        for (chosen, partial), extent in zip(windows, cut.parent.static_shape, strict=True):
            is_clipped = extent is not None and known_value(chosen.start) is not None
            if partial and known_value(chosen.size) is not None and not is_clipped:
                raise TraceError(
                    f"a slice of {self.name} with a step cannot be clipped at the array's edges; "
                    "take the step first, as in x[:, ::2][m : m + 64]"
                )

    def _with(self, **changes: Any) -> Region:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def __str__(self) -> str:
        return self.name

    @property
    def dtype(self) -> dtypes.DType:
        return self.base.dtype

    @property
    def T(self) -> Region:
        return self._with(axes=self.axes[::-1], shape=self.shape[::-1])

    def fitted(self, shape: Sequence[int]) -> Region:
        """The region as a tile of `shape`, without the limits that such a tile cannot pass."""
        region = self.T if self.is_vector and shape[0] != 1 and shape[1] == 1 else self
        for side, wanted in enumerate(shape):
            region = region._clipped_to(side, wanted) or region
        for index_axis, index in enumerate(self.starts):
            if index_axis not in self.axes:
                checks.expect_in_range(self.base, index_axis, index)
        limits = list(region.limits)
        for side, (axis, size, wanted) in enumerate(
            zip(region.axes, region.shape, shape, strict=True)
        ):
            if size not in (None, wanted) and not (size < wanted and region._ends(axis, size)):
                raise TraceError(
                    f"the slice of {self.name} has the shape {self.shape}, but the tile has "
                    f"{tuple(shape)}; a slice may be smaller only where its array ends"
                )
            if size is None:
                self._require_at_most(0 if self.is_vector else side, wanted)
            if axis is not None:
                start, extent = region.starts[axis], region.base.static_shape[axis]
                limits[axis] = tuple(
                    (low, high)
                    for low, high in limits[axis]
                    if not (_at_least(start, low) or known_value(low) == 0)
                    or not (_at_least(high, start + wanted) or extent and _at_least(high, extent))
                )
        return region._with(shape=tuple(shape), limits=tuple(limits), _view=None)

    def _clipped_to(self, side: int, wanted: int) -> Region | None:
        """The region as NumPy clips it along one side, if only that makes it fit in `wanted`."""
        axis, size = self.axes[side], self.shape[side]
        if axis is None or size is None or size <= wanted or self._view is None:
            return None
        clipped = Region(self._view, clipped=True)
        if clipped.base is not self.base:
            return None
        size = clipped.shape[clipped.axes.index(axis)]
        is_shifted = form_of(clipped.starts[axis]) != form_of(self.starts[axis])
        if not size or size > wanted or is_shifted and size != wanted:
            return None
        return self._with(
            shape=_replaced(self.shape, side, size),
            starts=_replaced(self.starts, axis, clipped.starts[axis]),
            limits=_replaced(self.limits, axis, clipped.limits[axis]),
        )

    def common_shape(self, other: Region) -> tuple[int | None, ...]:
        """That of a copy between the two: the larger, unless it is so only past its array's end."""
        ends = [self, other]
        if self.is_vector != other.is_vector and ends[self.is_vector].shape[1] == 1:
            ends = [end.T if end.is_vector else end for end in ends]

        def extent(side: int) -> int | None:
            known = [end for end in ends if end.shape[side] is not None]
            if not known:
                return None
            small, large = (pick(known, key=lambda end: end.shape[side]) for pick in (min, max))
            return (small if large._clipped_to(side, small.shape[side]) else large).shape[side]

        return extent(0), extent(1)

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

    def _stride(self, axis: int | None) -> int | None:
        return None if axis is None else self.base.static_strides[axis]

    @property
    def column_major(self) -> bool:
        return self._stride(self.axes[0]) == 1 != self._stride(self.axes[1])

    def matrix(self) -> tuple[Array, list[Any]]:
        """A view whose edges are the region's, and where the region starts in it."""
        keys, corner = list(self.starts), []
        for axis in self.axes:
            if axis is None:
                corner.append(0)
                continue
            low, high = 0, self.base.shape[axis]
            for first, stop in self.limits[axis]:
                low, high = maximum(low, first), maximum(minimum(high, stop), 0)
            keys[axis] = slice(minimum(low, high), high) if self.limits[axis] else slice(None)
            corner.append(self.starts[axis] - low)
        present = [axis for axis in self.axes if axis is not None]
        view = self.base[tuple(keys) if present else (None, None, *keys)]
        if len(present) == 1:
            view = view[tuple(None if axis is None else slice(None) for axis in self.axes)]
        return view.T if present != sorted(present) else view, corner

    def _alignment(self) -> Alignment | None:
        """That of a host array whose contiguous axis is one of the region's."""
        base, size = self.base, self.dtype.itemsize
        units = [axis for axis, stride in enumerate(base.static_strides) if stride == 1]
        if units[-1:] != [self.axes[not self.column_major]] or is_in_kernel(defining_op(base)):
            return None
        if base.measure is not None:
            return base.measure()
        shape: Any = base.static_shape
        steps: Any = [
            s for i, s in enumerate(base.static_strides) if i != units[-1] and shape[i] != 1
        ]
        if not all(n and n < 2**31 for n in shape) or None in steps or min(steps, default=0) < 0:
            return None
        most = hopper.TMA_ALIGNMENT
        strides = math.gcd(most, *(step * size for step in steps))
        return Alignment(_start_alignment(base), strides, math.gcd(most, shape[units[-1]] * size))

    def suits_tma(self, *, storing: bool) -> bool:
        if None in self.axes or any(self.limits[axis] for axis in self.axes if axis is not None):
            return False
        if self.base.ndim > _TMA_RANK or self.dtype is dtypes.bool_:
            return False
        if (found := self._alignment()) is None or not found.strides:
            return False
        corner = self.tma_corner()
        if storing and any(form_of(start).constant < 0 for start in corner):
            return False  # it looks like a halo, and a TMA store cannot start before its array
        inner = form_of(corner[-2 if self.column_major else -1]).multiple * self.dtype.itemsize
        sizes = found.start, found.strides, inner, found.rows * storing
        return math.gcd(*sizes) % hopper.TMA_ALIGNMENT == 0

    def tma_order(self) -> list[Any]:
        """The base's axes, with the region's last."""
        return [*(axis for axis in range(self.base.ndim) if axis not in self.axes), *self.axes]

    def tma_corner(self) -> list[Any]:
        return [self.starts[axis] for axis in self.tma_order()]
