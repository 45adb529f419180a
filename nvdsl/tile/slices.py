"""What a slice means in a tile operation: all that its bounds span, wherever the array ends.

NumPy clips constant bounds to the array, and so does a view. A tile is padded there instead.
"""

from __future__ import annotations

from collections.abc import Iterator

from nvdsl.emit.ops import defining_op
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.functions import maximum
from nvdsl.lang.values.indexing import Window, window
from nvdsl.lang.values.memref import ViewCut
from nvdsl.lang.values.number import Number, form_of, known_value
from nvdsl.tile.analysis.dependence import is_in_kernel

Extent = int | Number


def kernel_cut(view: Array) -> ViewCut | None:
    """How the kernel sliced or transposed another array to get `view`, if it did."""
    cut = view.cut
    return cut if cut and cut.axes is not None and is_in_kernel(defining_op(view)) else None


def _keys(cut: ViewCut) -> list[object]:
    return list(cut.keys) or [slice(None)] * cut.parent.ndim


def clipped_windows(cut: ViewCut) -> list[Window]:
    return list(cut.windows or [Window(0, extent) for extent in cut.parent.shape])


def _is_halo(key: object) -> bool:
    """Whether it is like `-1:63`, from before the array's start to inside it."""
    if not isinstance(key, slice) or key.step not in (None, 1):
        return False
    start, stop = (None if isinstance(x, Number) else x for x in (key.start, key.stop))
    return start is not None and stop is not None and start < 0 <= stop


def halos(view: Array) -> Iterator[tuple[Array, Window]]:
    """The views behind `view` that were written as halos, and what NumPy takes for each."""
    while (cut := view.cut) is not None:
        pairs = zip(cut.keys, cut.windows or (), strict=False)
        yield from ((view, clipped) for key, clipped in pairs if _is_halo(key))
        view = cut.parent


def _written(key: slice, extent: Extent, axis: int) -> Window:
    start, stop = 0 if key.start is None else key.start, key.stop
    step = 1 if key.step is None else key.step
    if not isinstance(start, Number) and step > 0:
        to_the_end = stop is None or isinstance(stop, Number) and form_of(stop) == form_of(extent)
        if start < 0 and to_the_end and step == 1:
            return Window(maximum(extent + start, 0), -start)
        is_constant = stop is not None and not isinstance(stop, Number)
        if is_constant and start < stop < 0 and step == 1:
            first, end = (maximum(extent + bound, 0) for bound in (start, stop))
            return Window(first, end - first)
        if _is_halo(key) or is_constant and min(start, stop) >= 0:
            return Window(start, len(range(start, stop, step)), step)
    return window(key, extent, axis)


def written_windows(cut: ViewCut) -> list[tuple[Window, Extent]]:
    """The unclipped window on each of the parent's axes, and that axis's unclipped extent."""
    axes = zip(_keys(cut), clipped_windows(cut), written_shape(cut.parent), strict=True)
    return [
        (_written(key, extent, axis) if isinstance(key, slice) else clipped, extent)
        for axis, (key, clipped, extent) in enumerate(axes)
    ]


def written_shape(view: Array) -> tuple[Extent, ...]:
    if (cut := kernel_cut(view)) is None:
        return view.shape
    windows = written_windows(cut)
    sizes = [1 if axis is None else windows[axis][0].size for axis in cut.axes or ()]
    pairs = zip(map(known_value, sizes), view.shape, strict=True)
    return tuple(own if size is None else size for size, own in pairs)


def open_length(view: Array, axis: int) -> Extent | None:
    """The length of an axis, unless it ends at a run-time stop, up to which a tile may be cut."""
    cut = kernel_cut(view)
    above = None if cut is None or cut.axes is None else cut.axes[axis]
    if cut is None or above is None or view.static_shape[axis] is not None:
        return view.shape[axis]
    key, extent = _keys(cut)[above], open_length(cut.parent, above)
    assert isinstance(key, slice)
    if extent is None:
        return None
    if isinstance(key.stop, Number):
        from_the_end = form_of(key.stop) - form_of(cut.parent.shape[above])
        if from_the_end.terms or isinstance(key.start, Number):
            return None
    elif key.stop is not None and key.stop >= 0 and isinstance(key.start, Number):
        return None
    return window(key, extent, above).size
