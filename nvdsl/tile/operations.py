"""The operations of the tile layer. Every thread of the kernel calls each, with the same values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError, user_line
from nvdsl.core.hopper import WARP_SIZE, WGMMA_M
from nvdsl.core.layouts import Layout, Mode
from nvdsl.emit.ops import pick, vector_of
from nvdsl.hw.threads import warp_id
from nvdsl.hw.tiles import widest_swizzle
from nvdsl.lang.flow.loops import Body, Range, Stopped
from nvdsl.lang.fragment import COMMUTATIVE, Fragment
from nvdsl.lang.values import memory
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.number import Number, cast, static_int
from nvdsl.tile.buffers import Buffer, SharedTile
from nvdsl.tile.regions import Region
from nvdsl.tile.steps import STAGES, Recording, current_recording

_WARPS = hopper.WARPGROUP_SIZE // WARP_SIZE
_LANE_MODES = 2  # the digits of an accumulator's layout that lie within a warp


def block_layout(shape: tuple[int, ...], warpgroups: int) -> Layout:
    """wgmma's accumulator layout, with the rows shared out to the warpgroups in equal runs."""
    rows, columns = shape
    least = WGMMA_M * warpgroups
    hopper.require(
        (rows == 1 or rows % least == 0) and (columns == 1 or columns % 8 == 0),
        f"a fragment has the shape {shape}; with {warpgroups * hopper.WARPGROUP_SIZE} threads its "
        f"rows must be 1 or a multiple of {least}, and its columns 1 or a multiple of 8",
    )
    share = max(rows, least) // warpgroups
    layout = Layout.accumulator(share, max(columns, 8))
    if warpgroups > 1:
        threads = (*layout.threads, Mode(warpgroups, 0, share))
        layout = Layout((share * warpgroups, layout.shape[1]), threads, layout.values)
    for axis, extent in enumerate(shape):
        layout = layout.reduced(axis) if extent == 1 else layout
    return layout


def _matrix_shape(shape: Any, what: str) -> tuple[int, ...]:
    extents = memory.static_shape(shape, what)
    if len(extents) != 2:
        raise TraceError(f"{what} has the shape {extents}; it must have two extents")
    return extents


def _in_memory(item: Any, what: str) -> Any:
    if isinstance(item, Array):
        return Region(item)
    if not isinstance(item, SharedTile):
        raise TraceError(f"{what} is {item!r}; it must be a slice of an array, or a tile.shared")
    return item


def _in_registers(item: Any, recording: Recording, what: str, *, any_order: bool) -> Fragment:
    found = item.as_fragment() if hasattr(item, "as_fragment") else None
    if found is None or len(found.shape) != 2 or found.layout.thread_count != recording.threads:
        raise TraceError(
            f"{what} is {item!r}; it must be a matrix held by all {recording.threads} threads, "
            "as from tile.fragment, tile.load or tile.gemm"
        )
    if not any_order and found.layout != block_layout(found.shape, recording.warpgroups):
        raise TraceError(f"{what} is {item!r}, transposed; copy it to a shared tile instead")
    return found


def _shaped(item: Any, shape: tuple[Any, ...] | None = None) -> Any:
    """`item` with the shape of the other end of its operation, or else its own."""
    if shape is None and isinstance(item, Region) and item.is_ambiguous:
        raise TraceError(
            f"the slice of {item} has a negative start and a stop of 0 or more, so it may be a "
            "halo or count from the end; give tile.load a shape, or write x[-64:] for the end"
        )
    shape = item.shape if shape is None else shape
    if None in shape:
        raise TraceError(
            f"the slice of {item} has a size known only at run time; "
            "write it as x[m : m + 64, n : n + 64]"
        )
    if isinstance(item, Region):
        return item.fitted(shape)
    if item.shape != shape:
        raise TraceError(f"{item!r} does not have the shape {shape}")
    return item


def _result(layout: Layout, dtype: dtypes.DType, add: Callable[[Any], Any]) -> Fragment:
    return Fragment(layout, Number(add(vector_of(len(layout.positions), dtype.mlir)), dtype))


def shared(shape: Any, dtype: Any, *, name: str | None = None) -> SharedTile:
    """An uninitialised matrix in shared memory. nvdsl chooses its order, swizzle and stages.

    Reports call it `name`, or the variable that it is assigned to.
    """
    current_recording("tile.shared")
    extents, dtype = _matrix_shape(shape, "a shared tile"), dtypes.as_dtype(dtype)
    if dtype.kind in ("bool", "index"):
        raise TraceError(f"a shared tile holds numbers, not {dtype}")
    widest_swizzle(extents[1] * dtype.itemsize)
    buffer = Buffer(extents, dtype, user_line(), name, grain=list(extents))
    return SharedTile(buffer, (0, 0), extents)


def fragment(shape: Any, dtype: Any = dtypes.f32, *, fill: Any = 0) -> Fragment:
    """A matrix of `fill` in the registers of the kernel's threads."""
    warpgroups = current_recording("tile.fragment").warpgroups
    return Fragment.full(block_layout(_matrix_shape(shape, "a fragment"), warpgroups), fill, dtype)


def load(source: Any, shape: Any = None, *, fill: Any = 0) -> Fragment:
    """A slice of an array, or a shared tile, as a fragment. Past the array's edges it has `fill`.

    A slice of one axis gives a row. `shape` is for a slice whose size is not known.
    """
    recording = current_recording("tile.load")
    wanted = None if shape is None else _matrix_shape(shape, "a fragment")
    source = _shaped(_in_memory(source, "the source"), wanted)
    layout = block_layout(source.shape, recording.warpgroups)
    extra = layout, cast(fill, source.dtype)
    return _result(
        layout, source.dtype, lambda t: recording.add("load", None, source, extra=extra, result=t)
    )


def copy(source: Any, destination: Any) -> None:
    """Copy a slice, a shared tile or a fragment to a slice or a shared tile, converting its type.

    Past an array's edges it reads zeros and writes nothing.
    """
    recording = current_recording("tile.copy")
    if hasattr(destination, "as_fragment"):
        raise TraceError("a fragment cannot be overwritten; write x = tile.load(source)")
    target = _in_memory(destination, "the destination")
    if hasattr(source, "as_fragment"):
        source = _in_registers(source, recording, "the source", any_order=True)
    else:
        source = _in_memory(source, "the source")
    if isinstance(source, Region):
        to_tile = isinstance(target, SharedTile)
        source = _shaped(source, target.shape if to_tile else source.common_shape(target))
    recording.add("copy", _shaped(target, source.shape), source)


def fill(destination: Any, number: Any) -> None:
    """Set every element of a shared tile, or of a slice of an array, to `number`."""
    recording = current_recording("tile.fill")
    if hasattr(destination, "as_fragment"):
        raise TraceError("a fragment cannot be overwritten; write x = tile.fragment(shape, fill=)")
    target = _shaped(_in_memory(destination, "the destination"))
    number = cast(number, target.dtype)
    if not isinstance(number, Number) or number.length:
        raise TraceError(f"tile.fill takes one number, not {number!r}; use tile.copy")
    recording.add("fill", target, extra=number)


def gemm(a: Any, b: Any, accumulator: Any = None) -> Fragment:
    """Return `accumulator + a @ b` in f32, or in i32 for 8-bit integers, from the tensor cores.

    `b` is a shared tile, and `a` a shared tile or a 16-bit fragment.
    """
    recording = current_recording("tile.gemm")
    if not isinstance(b, SharedTile):
        raise TraceError(f"tile.gemm's b is {b!r}; it must be a tile.shared")
    if not isinstance(a, SharedTile):
        a = _in_registers(a, recording, "tile.gemm's a, if not a tile.shared,", any_order=False)
    shape, dtype = (a.shape[0], b.shape[1]), dtypes.i32 if b.dtype.is_integer else dtypes.f32
    layout = block_layout(shape, recording.warpgroups)
    if a.shape[1] != b.shape[0] or 1 in shape:
        raise TraceError(f"{a!r} @ {b!r} is no product of two matrices")
    if accumulator is not None:
        accumulator = _in_registers(accumulator, recording, "the accumulator", any_order=False)
        if (accumulator.shape, accumulator.dtype) != (shape, dtype):
            raise TraceError(f"{a!r} @ {b!r} is {dtype}{list(shape)}, unlike {accumulator!r}")
    return _result(
        layout, dtype, lambda t: recording.add("gemm", None, a, b, extra=accumulator, result=t)
    )


def reduce(x: Any, combine: Callable[[Any, Any], Any], axis: int) -> Fragment:
    """Fold `axis` of a fragment to an extent of 1, in order, with an associative function.

    Unlike a fragment's own `sum` and `max`, it can go down columns, through shared memory.
    """
    recording = current_recording("tile.reduce")
    x = _in_registers(x, recording, "what tile.reduce folds", any_order=False)
    if axis not in (0, -2) or x.shape[0] == 1:
        return x.reduce(combine, axis)
    lanes, warps = x.layout.threads[:_LANE_MODES], x.layout.threads[_LANE_MODES:]
    # A warp has 16 rows of each 64. Where order matters, each such band is folded by itself.
    *within, across = x.layout.values
    bands = 1 if combine in COMMUTATIVE else across.extent
    band = replace(x.layout, threads=lanes, values=tuple(within) if bands > 1 else x.layout.values)
    length = len(band.positions)
    parts = [
        Number(pick(x.values, range(i * length, (i + 1) * length)), x.dtype) for i in range(bands)
    ]
    partials = [Fragment(band, part).reduce(combine, 0) for part in parts]
    count = recording.threads // WARP_SIZE * bands
    sums = memory.shared((count, 1, x.shape[1]), partials[0].dtype, name="tile.reduce")
    recording.add("sync", None)
    group, warp = divmod(warp_id(), _WARPS)
    for i, partial in enumerate(partials):
        partial.store(sums[(group * bands + i) * _WARPS + warp])
    recording.add("sync", None)
    layout = replace(partial.layout, threads=(*partial.layout.threads, *_copies(warps)))
    folded = Fragment.load(layout, sums[0])
    for i in range(1, count):
        folded = Fragment(layout, combine(folded.values, Fragment.load(layout, sums[i]).values))
    return folded


def _copies(modes: tuple[Mode, ...]) -> Iterator[Mode]:
    return (Mode(mode.extent, None) for mode in modes)


class pipelined:
    """`range` as a device loop whose copies into shared tiles run ahead of the rest of its body.

    Each tile that it fills gets `num_stages` buffers.
    """

    def __init__(self, *bounds: Any, num_stages: int = 2) -> None:
        current_recording("tile.pipelined")
        self._range = Range(*bounds)
        self._stages = static_int(num_stages, "num_stages")
        if self._stages < 1:
            raise TraceError(f"num_stages is {self._stages}; it must be at least 1")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._range)

    def trace_loop(self, body: Body, stopped: Stopped = None) -> None:
        if stopped is not None:
            raise TraceError(
                "this loop cannot be pipelined: `break` or `return` would leave behind copies "
                "that have already started; shorten its range, or use nv.range"
            )
        steps = self._range

        def turn(counter: Number) -> None:
            loop = ir.InsertionPoint.current.block.owner
            loop.attributes[STAGES] = ir.Attribute.parse(f"{self._stages} : i64")
            body(steps.start + Number(counter, counter.dtype, Affine.unknown()) * steps.step)

        Range(cast(steps.count(), steps.dtype)).trace_loop(turn)
