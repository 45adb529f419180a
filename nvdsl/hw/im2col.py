"""TMA's im2col mode: runs of pixels, as a convolution's window meets them, to and from tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.emit import nvvm
from nvdsl.emit.ops import emit, value
from nvdsl.emit.wgmma import panel_bytes
from nvdsl.hw.threads import Peers
from nvdsl.hw.tiles import Tile, check_swizzle, shared_tile, widest_swizzle
from nvdsl.lang.trace import current_kernel, require_host
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.functions import maximum
from nvdsl.lang.values.memory import shared_view
from nvdsl.lang.values.memref import as_index, static_shape
from nvdsl.lang.values.number import Integer, Number, Shape, cast, integer, known_value
from nvdsl.mbarrier import Mbarrier, Receiver
from nvdsl.tma import descriptor_type


def _for_each(given: object, count: int, what: str) -> tuple[Any, ...]:
    if not isinstance(given, Sequence):
        return (given,) * count
    if len(given) != count:
        raise TraceError(f"{what} is {given!r}; it takes one integer, or {count}")
    return tuple(given)


class Im2col:
    """A tensor map that sees images `[N, ..., C]` as a matrix of places by channels.

    A `window` slides over the one to three middle axes, with torch's `stride`, `padding` and
    `dilation`; an axis's padding may be a pair, before and after. These may be run-time values.
    The window's places are numbered in row-major order, image after image. A tile of `shape`
    holds the pixel under one tap of the window at consecutive places. Make it in the host function.
    With `multicast`, each of those blocks loads a share of every tile into all of them.
    """

    def __init__(
        self,
        array: Array,
        shape: Sequence[int],
        *,
        window: Shape = 1,
        stride: Shape = 1,
        padding: Integer | Sequence[Shape] = 0,
        dilation: Shape = 1,
        swizzle: int | None = None,
        multicast: Peers | None = None,
    ) -> None:
        require_host("creating a TMA descriptor")
        self.tile_shape = static_shape(shape, "a tile")
        if not isinstance(array, Array) or len(self.tile_shape) != 2:
            raise TraceError(
                f"Im2col takes an array and (places, channels), not {array!r} and {shape}"
            )
        hopper.check_im2col_rank(array.name, array.static_shape)
        hopper.require(array.dtype is not dtypes.bool_, "TMA cannot copy bool; view it as u8")
        self._array, self.dtype, axes = array, array.dtype, array.ndim - 2
        self.peers = multicast or Peers(1)
        hopper.require(
            self.peers.size == 1 or self.tile_shape[0] % (8 * self.peers.size) == 0,
            f"a tile of {shape[0]} places cannot be shared out to {self.peers.size} in eights",
        )
        widest = widest_swizzle(self.tile_shape[1] * self.dtype.itemsize)
        self.swizzle = widest if swizzle is None else swizzle
        check_swizzle(self.swizzle)
        self._box = (
            self.tile_shape[0] // self.peers.size,
            panel_bytes(self.swizzle) // self.dtype.itemsize,
        )
        hopper.require(
            self.tile_shape[1] % self._box[1] == 0,
            f"a tile of {self.tile_shape[1]} channels is not whole panels of {self._box[1]}",
        )
        self.window: tuple[Integer, ...] = _for_each(window, axes, "window")
        self._stride = _for_each(stride, axes, "stride")
        self._dilation = _for_each(dilation, axes, "dilation")
        for what, numbers in (("window", self.window), ("dilation", self._dilation)):
            known = [n for n in map(known_value, numbers) if n is not None]
            hopper.require(min(known, default=1) >= 1, f"{what} is {numbers}; it starts at 1")
        sides = [_for_each(p, 2, "an axis's padding") for p in _for_each(padding, axes, "padding")]
        reach = [(n - 1) * step for n, step in zip(self.window, self._dilation, strict=True)]
        self._lower = [-before for before, _ in sides]
        self._upper = [after - far for (_, after), far in zip(sides, reach, strict=True)]
        self._descriptor = self._encode(self._lower, self._upper, self._stride, reach)
        spans = zip(array.shape[1:-1], self._lower, self._upper, self._stride, strict=True)
        # The extents of a convolution's result, without its channels.
        self.places: tuple[Integer, ...] = (
            array.shape[0],
            *((n + high - low - 1) // maximum(step, 1) + 1 for n, low, high, step in spans),
        )

    def _encode(self, *geometry: Sequence[Integer]) -> ir.Value:
        """No dialect has this op, so it is a marked cast of the array and the geometry."""
        array = self._array
        hopper.check_tensor_map(
            array.name, array.static_shape, array.static_strides, self.dtype.itemsize
        )
        lower, upper, steps, reach = ([known_value(x) for x in part] for part in geometry)
        hopper.check_im2col(
            array.name, array.static_shape, self._box[0], lower, upper, steps, reach
        )
        kind = descriptor_type(self._box, self.dtype, self.swizzle, l2promo=128, oob="zero")
        numbers = [as_index(x, "a window's geometry") for part in geometry for x in part]
        mark = {"nvdsl.im2col": True}
        return value("builtin.unrealized_conversion_cast", kind, array, numbers, **mark)

    @property
    def shape(self) -> tuple[Integer, Integer]:
        """Of the whole matrix: places by channels."""
        return math.prod(self.places), self._array.shape[-1]

    def shared_tiles(self, *stack: int, name: str | None = None) -> Tile:
        """Allocate a tile laid out as this map loads it, or a `stack` of them."""
        return shared_tile((*stack, *self.tile_shape), self.dtype, swizzle=self.swizzle, name=name)

    def prefetch(self) -> None:
        """`prefetch.tensormap`: fetch the descriptor before its first use. One thread calls it."""
        current_kernel("a TMA operation")
        emit("nvgpu.tma.prefetch.descriptor", self._descriptor)

    def locate(self, place: Integer) -> tuple[Number, ...]:
        """The index into `places` of a place's number. It divides, so keep it out of loops.

        With multicast, it is that of this block's share of the tile which starts there.
        """
        known = known_value(place)
        hopper.require((known or 0) >= 0, f"a place's number is {known}; it cannot be negative")
        # Unsigned division needs no correction towards the floor.
        wide = isinstance(place, Number) and place.dtype.bits == 64
        unsigned = dtypes.u64 if wide else dtypes.u32
        if self.peers.size > 1:
            place += self.peers.index * self._box[0]
        rest, index = integer(place, unsigned, "a place's number"), []
        for extent in self.places[:0:-1]:
            rest, within = divmod(rest, cast(extent, unsigned))
            index.append(within)
        return tuple(cast(x, dtypes.i32) for x in (rest, *index[::-1]))

    def _boxes(
        self, tile: Tile, at: Sequence[Integer]
    ) -> Iterator[tuple[ir.Value, ir.Value, list[Number]]]:
        """Each panel's shared address, the map, and the coordinates, innermost first."""
        current_kernel("a TMA operation")
        if not isinstance(at, Sequence) or len(at) not in (2, self._array.ndim):
            raise TraceError(f"at is {at!r}; give (place, channel) or (*locate(place), channel)")
        wanted = (self.tile_shape, self.dtype, self.swizzle, False, 0)
        if not isinstance(tile, Tile) or wanted != (
            (tile.shape, tile.dtype, tile.swizzle, tile.transposed, tile.first_column)
        ):
            raise TraceError(
                f"{tile!r} is not one {self.dtype} tile of {self.tile_shape} with a swizzle of "
                f"{self.swizzle}; allocate it with shared_tiles()"
            )
        image, *index = self.locate(at[0]) if len(at) == 2 else at[:-1]
        pixel = [i * s + low for i, s, low in zip(index, self._stride, self._lower, strict=True)]
        pointer = value("builtin.unrealized_conversion_cast", "!llvm.ptr", self._descriptor)
        for panel, column in enumerate(range(0, self.tile_shape[1], self._box[1])):
            offset = tile.offset + panel * tile.panel_stride
            offset += self.peers.index * self._box[0] * panel_bytes(self.swizzle)
            box = shared_view(self._box, self.dtype, offset, tile.memory())
            corner = (at[-1] + column, *pixel[::-1], image)
            coordinates = [integer(x, dtypes.i32, "a TMA coordinate") for x in corner]
            yield nvvm.low_address(box, whole=True), pointer, coordinates

    def load(
        self, dest: Tile, mbarrier: Mbarrier | Receiver, *, at: Sequence[Integer], tap: Shape = 0
    ) -> None:
        """`cp.async.bulk.tensor.im2col`: start to fill `dest`. One thread calls it.

        `at` is the first place and channel; the place is a number, or `*locate(number)`. `tap`
        indexes the window. Padding, and what lies past the last place or channel, reads as zero.
        `mbarrier`, or a pipeline's stage, receives all of `dest`'s bytes.
        """
        boxes, taps = list(self._boxes(dest, at)), _for_each(tap, len(self.window), "tap")
        for index, extent in zip(map(known_value, taps), self.window, strict=True):
            if index is not None and not 0 <= index < (known_value(extent) or index + 1):
                raise TraceError(f"tap {taps} lies outside the window {self.window}")
        mbarrier = mbarrier.receive(dest) if isinstance(mbarrier, Receiver) else mbarrier
        if not isinstance(mbarrier, Mbarrier):
            raise TraceError(f"a load signals one barrier, such as barriers[0], not {mbarrier!r}")
        pairs = zip(taps[::-1], self._dilation[::-1], strict=True)
        offsets = [integer(index * step, dtypes.u16, "a tap") for index, step in pairs]
        mask = cast(self.peers.mask, dtypes.u16) if self.peers.size > 1 else None
        for box in boxes:
            nvvm.tensor_load(*box, mbarrier.address(), multicast=mask, im2col=offsets)

    def store(self, source: Tile, *, at: Sequence[Integer]) -> None:
        """`cp.async.bulk.tensor.im2col_no_offs`: start to copy `source` out, as `TMA.store` does.

        The map must have no window and no padding. What lies past its edges is dropped.
        """
        array = self._array
        hopper.require(
            all(known_value(x) == 0 for x in (*self._lower, *self._upper, self.peers.size - 1)),
            f"an im2col store to {array.name} needs a map with no window, padding or multicast",
        )
        layout = (array.static_shape, array.static_strides, self.dtype.itemsize)
        hopper.check_tensor_map(array.name, *layout, stored_to=True)
        for address, pointer, corner in self._boxes(source, at):
            nvvm.tensor_store(address, pointer, corner, im2col=True)
