"""The Tensor Memory Accelerator: asynchronous copies of boxes between arrays and shared memory."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Self, TypeVar

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.emit import nvvm
from nvdsl.emit.bounds import in_tensor
from nvdsl.emit.ops import MlirType, MlirValue, emit, only_if, value
from nvdsl.emit.wgmma import panel_bytes
from nvdsl.hw.threads import Peers
from nvdsl.hw.tiles import Tile, shared_tile, widest_swizzle
from nvdsl.lang.trace import current_kernel, require_host
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.memory import shared_view
from nvdsl.lang.values.memref import as_index, memref_type, static_shape
from nvdsl.lang.values.number import (
    Integer,
    Number,
    Numeric,
    cast,
    check_pending,
    form_of,
    integer,
    known_value,
    predicate_of,
    whole,
)
from nvdsl.mbarrier import Mbarrier, Receiver

T = TypeVar("T")
Cache = str | tuple[str, Numeric]
_MOST_ROWS = 256


def _setting(given: object, choices: Sequence[T], what: str) -> T:
    """One of `choices`, given as itself or as the member of nvgpu's enum at its place."""
    if isinstance(given, Enum):
        given = choices[given.value] if given.value < len(choices) else given.name
    if given not in choices:
        raise TraceError(f"{what} is {given!r}; it must be one of {', '.join(map(repr, choices))}")
    return choices[choices.index(given)]


def _cache_hint(cache: Cache | None) -> nvvm.CacheHint | None:
    if not isinstance(cache, tuple) or len(cache) != 2:
        return _setting(cache, (None, *nvvm.CACHE_POLICIES), "cache")
    return _setting(cache[0], [*nvvm.CACHE_POLICIES], "cache"), cast(cache[1], dtypes.bool_)


class TMA:
    """A tensor map: how boxes of shape `tma_box_shape` are cut from an array.

    Make it in the host function. `memref_ty` is the array, or its type if `create_descriptor`
    follows. `swizzle` and `l2promo` are in bytes; `oob` is what a load reads beyond the edges,
    "zero" or "nan". nvgpu's enums serve too. `TMA.tiled` chooses all these for a tile.
    """

    def __init__(
        self,
        tma_box_shape: Sequence[Integer],
        memref_ty: Array | MlirType,
        swizzle: int = 0,
        l2promo: int = 0,
        oob: str | Enum = "zero",
        interleave: str | Enum = "none",
    ) -> None:
        array = memref_ty if isinstance(memref_ty, Array) else None
        kind: ir.Type = memref_ty if array is None else array.type
        if not isinstance(kind, ir.MemRefType):
            raise TraceError(f"TMA takes an array or its type, not {memref_ty!r}")
        self.memref_ty: ir.MemRefType = kind
        self.dtype = dtypes.as_dtype(kind.element_type) if array is None else array.dtype
        self.tma_box_shape = static_shape(tma_box_shape, "a TMA box")
        self.swizzle = _setting(swizzle, hopper.SWIZZLES, "swizzle")
        self.l2promo = _setting(l2promo, (0, 64, 128, 256), "l2promo")
        self.oob = _setting(oob, ("zero", "nan"), "oob")
        _setting(interleave, ("none",), "interleave")
        self._check_box()
        self.tile_shape = self.tma_box_shape[-2:]
        self.peers = Peers(1)
        self._transposed = False  # whether the map is of the array with its last axes swapped
        self._stack_axes = 0  # the leading ones, which only pick a matrix
        self._array: Array | None = None
        self.desc: MlirValue | None = None
        if array is not None:
            self.create_descriptor(array)

    def _check_box(self) -> None:
        box, item_bytes = self.tma_box_shape, self.dtype.itemsize
        hopper.check_tma_box(box, item_bytes, self.swizzle)
        hopper.require(
            len(box) == self.memref_ty.rank,
            f"TMA box {box} has rank {len(box)}, but its array has rank {self.memref_ty.rank}",
        )
        hopper.require(
            self.swizzle in (0, box[-1] * item_bytes),
            f"TMA box {box} has rows of {box[-1] * item_bytes} bytes; "
            f"a {self.swizzle}-byte swizzle would pad them, so use one as wide as a row",
        )
        hopper.require(
            self.oob == "zero" or (self.dtype.is_float and self.dtype.bits > 8),
            f"TMA cannot fill {self.dtype} with NaN; that takes a float of 16 bits or more",
        )
        hopper.require(self.dtype is not dtypes.bool_, "TMA cannot copy bool; view it as u8")

    @classmethod
    def tiled(
        cls,
        array: Array,
        shape: Sequence[Integer],
        *,
        multicast: Peers | None = None,
        swizzle: int | None = None,
        l2promo: int = 128,
        pad_stack: bool = False,
    ) -> Self:
        """A map for tiles of `shape` from the last two axes of `array`, either one contiguous.

        A tile may take several boxes. With `multicast`, each of those blocks loads a share
        of every tile into all of them, so all must ask for the same tiles. A tile may pass the
        edges of its matrix, but the indices of any axes before those must be in range. With
        `pad_stack` they need not be: such a matrix loads as zeros, and a store to it is dropped.
        """
        extents = static_shape(shape, "a tile")
        if not isinstance(array, Array) or array.ndim < 2 or len(extents) != 2:
            raise TraceError(f"TMA.tiled takes an array of matrices, not {array!r} and {extents}")
        strides = array.static_strides
        transposed = strides[-1] != 1 and strides[-2] == 1
        if transposed:
            array = array.transpose(*range(array.ndim - 2), -1, -2)
        rows, columns = extents[::-1] if transposed else extents
        peers = multicast or Peers(1)
        hopper.require(
            peers.size == 1 or rows % (8 * peers.size) == 0,
            f"a tile of {rows} stored rows cannot be shared out to {peers.size} blocks in eights",
        )
        widest = widest_swizzle(columns * array.dtype.itemsize)
        swizzle = widest if swizzle is None else swizzle
        share = rows // peers.size
        box_rows = share if share <= _MOST_ROWS else math.gcd(share, _MOST_ROWS)
        box = (1,) * (array.ndim - 2) + (box_rows, panel_bytes(swizzle) // array.dtype.itemsize)
        tma = cls(box, array, swizzle, l2promo)
        tma.tile_shape, tma.peers, tma._transposed = extents, peers, transposed
        tma._stack_axes = 0 if pad_stack else array.ndim - 2
        return tma

    def shared_tiles(self, *stack: int, name: str | None = None) -> Tile:
        """Allocate a tile laid out as this map loads it, or a `stack` of them."""
        matrix = self.tile_shape[::-1] if self._transposed else self.tile_shape
        tile = shared_tile((*stack, *matrix), self.dtype, swizzle=self.swizzle, name=name)
        return tile.T if self._transposed else tile

    @property
    def tma_memref(self) -> MlirType:
        """The type of one box."""
        return memref_type(self.tma_box_shape, self.dtype)

    def create_descriptor(self, device_ptr: Array) -> None:
        """`nvgpu.tma.create.descriptor`: encode the map for this array, in the host function."""
        require_host("creating a TMA descriptor")
        expected = (self.memref_ty.rank, self.memref_ty.element_type)
        if (
            not isinstance(device_ptr, Array)
            or (device_ptr.ndim, device_ptr.type.element_type) != expected
        ):
            raise TraceError(f"this TMA is for a {self.memref_ty}, not {device_ptr!r}")
        hopper.check_tensor_map(
            device_ptr.name, device_ptr.static_shape, device_ptr.static_strides, self.dtype.itemsize
        )
        descriptor = descriptor_type(
            self.tma_box_shape, self.dtype, self.swizzle, self.l2promo, self.oob
        )
        unranked = value("memref.cast", f"memref<*x{self.dtype.mlir}>", device_ptr)
        extents = [as_index(extent) for extent in self.tma_box_shape]
        self.desc = value("nvgpu.tma.create.descriptor", descriptor, unranked, extents)
        self._array = device_ptr

    def descriptor(self) -> MlirValue:
        """The descriptor, for an op inside a kernel."""
        current_kernel("a TMA operation")
        if self.desc is None:
            raise TraceError(
                "this TMA has no descriptor; call create_descriptor in the host function"
            )
        return self.desc

    def _pointer(self) -> ir.Value:
        return value("builtin.unrealized_conversion_cast", "!llvm.ptr", self.descriptor())

    def prefetch(self, predicate: Numeric | None = None) -> None:
        """`prefetch.tensormap`: fetch the descriptor ahead of its use. One thread calls it."""
        emit("nvgpu.tma.prefetch.descriptor", self.descriptor(), predicate_of(predicate))

    def prefetch_tile(self, at: Sequence[Integer]) -> None:
        """`cp.async.bulk.prefetch.tensor`: start to bring a whole tile into L2, from one thread.

        It changes no result, so it may come before `wait_for_previous_kernel`.
        """
        origin, box = self._origin(None, at, storing=False), self.tma_box_shape
        tile = self.tile_shape[::-1] if self._transposed else self.tile_shape
        starts = [range(0, tile[axis], box[axis]) for axis in range(-len(tile), 0)]
        for steps in itertools.product(*starts):
            inner = map(operator.add, origin[-len(tile) :], steps)
            nvvm.tensor_prefetch(self._pointer(), _as_i32([*origin[: -len(tile)], *inner][::-1]))

    def _origin(
        self, coords: Sequence[Integer] | None, at: Sequence[Integer] | None, *, storing: bool
    ) -> list[Integer]:
        """The first element of the copy, outermost axis first, in the map's own axes."""
        rank = len(self.tma_box_shape)
        given = at if coords is None else coords
        if (
            (coords is None) == (at is None)
            or not isinstance(given, Sequence)
            or len(given) != rank
        ):
            raise TraceError(f"give {rank} coordinates, as either coords or at=, not {given!r}")
        origin = [whole(x, "a TMA coordinate") for x in (given if coords is None else given[::-1])]
        if self._transposed:
            origin[-2:] = origin[-1], origin[-2]
        for known in map(known_value, origin):
            low = 0 if storing else -(2**31)
            hopper.require(
                known is None or low <= known < 2**31,
                f"a TMA coordinate is {known}; it must fit 32 bits, and be negative only on a load",
            )
        inner = form_of(origin[-1] * self.dtype.itemsize)
        if all(c % hopper.TMA_ALIGNMENT == 0 for _, c in inner.terms):
            hopper.require(
                inner.constant % hopper.TMA_ALIGNMENT == 0,
                f"a TMA copy starts {inner.constant} bytes into a row; "
                f"it must be a multiple of {hopper.TMA_ALIGNMENT}",
            )
        for axis, x in enumerate(origin[: self._stack_axes]):
            index = x if isinstance(x, Number) else cast(x, dtypes.i32)
            origin[axis] = Number(in_tensor(index), index.dtype)
        return origin

    def _boxes(
        self, buffer: Tile | Array, origin: list[Integer], peers: Peers
    ) -> Iterator[tuple[Array, list[Integer]]]:
        """The shared memory and the coordinates, innermost first, of each of this block's boxes."""
        if not (isinstance(buffer, Tile) or (isinstance(buffer, Array) and buffer.is_shared)):
            raise TraceError(f"TMA copies to and from shared memory, not {buffer!r}")
        if buffer.dtype.mlir != self.dtype.mlir:
            raise TraceError(f"this TMA copies {self.dtype}, and cannot convert for {buffer!r}")
        if isinstance(buffer, Array):
            yield self._as_box(buffer), origin[::-1]
            return
        box = self.tma_box_shape
        box_rows, (rows, columns) = math.prod(box[:-1]), buffer.stored_shape
        self._check_tile(buffer, box_rows * peers.size)
        share, width = rows // peers.size, panel_bytes(self.swizzle)
        for panel, column in enumerate(range(0, columns, box[-1])):
            for step in range(0, share, box_rows):
                row = peers.index * share + step
                offset = buffer.offset + row * width + panel * buffer.panel_stride
                corner = [origin[-1] + column, *(x + row for x in origin[-2:-1]), *origin[-3::-1]]
                yield shared_view(box, self.dtype, offset, buffer.memory()), corner

    def _check_tile(self, tile: Tile, rows_at_once: int) -> None:
        tile.require_matrix("TMA")
        box, (rows, columns) = self.tma_box_shape, tile.stored_shape
        hopper.require(
            (tile.swizzle, tile.panel_columns, tile.transposed)
            == (self.swizzle, box[-1], self._transposed),
            f"{tile!r} is not laid out as this TMA copies, with a swizzle of {self.swizzle} and "
            f"{box[-1]} columns at a time; allocate it with shared_tiles()",
        )
        stacks = math.prod(box[:-2]) == 1 and len(box) > 1 and box[-2] % 8 == 0
        hopper.require(
            (rows % rows_at_once == 0 if stacks else rows == math.prod(box[:-1]) == rows_at_once)
            and columns % box[-1] == 0
            and not tile.first_column,
            f"{tile!r} is not a whole number of TMA boxes of {box}",
        )

    def _as_box(self, array: Array) -> Array:
        box = self.tma_box_shape
        hopper.require(
            [n for n in array.static_shape if n != 1] == [n for n in box if n != 1]
            and array.is_contiguous
            and not self._transposed
            and self.peers.size == 1,
            f"{array!r} must be one contiguous box of {box}",
        )
        check_shared_alignment(array, self.swizzle)
        return array if array.static_shape == box else array.reshape(box)

    def load(
        self,
        dest: Tile | Array,
        mbarrier: Mbarrier | Receiver,
        coords: Sequence[Integer] | None = None,
        predicate: Numeric | None = None,
        *,
        at: Sequence[Integer] | None = None,
        multicast: Integer | None = None,
        cache: Cache | None = None,
    ) -> None:
        """`cp.async.bulk.tensor`: start to fill `dest`. One thread calls it.

        The corner is `at`, in the array's order, or `coords`, innermost first. `mbarrier`, or a
        pipeline's stage, receives all of `dest`'s bytes, even those beyond the array's edges.
        `multicast` is a mask of the blocks that receive it.
        `cache` is "evict_first" or "evict_last", or a pair of that and a run-time condition.
        """
        origin, condition = self._origin(coords, at, storing=False), predicate_of(predicate)
        hint = _cache_hint(cache)
        if isinstance(mbarrier, Receiver):
            if multicast is not None or condition is not None:
                raise TraceError(
                    "a stage counts its own bytes: use `if`, and TMA.tiled(multicast=)"
                )
            mbarrier = mbarrier.receive(dest)
        if not isinstance(mbarrier, Mbarrier):
            raise TraceError(f"a load signals one barrier, such as barriers[0], not {mbarrier!r}")
        mask = self._mask(self.peers.mask if self.peers.size > 1 else multicast)
        for box, corner in self._boxes(dest, origin, self.peers):
            if cache is None:
                operands = (box, mbarrier.group.mbar_group_op, self.descriptor())
                indices = [as_index(x, "a TMA coordinate") for x in corner]
                emit(
                    "nvgpu.tma.async.load",
                    *operands,
                    indices,
                    mbarrier.index,
                    mask,
                    condition,
                    segmented=True,
                )
                continue
            with only_if(condition):
                target = (
                    nvvm.low_address(box, whole=True),
                    self._pointer(),
                    _as_i32(corner),
                    mbarrier.address(),
                )
                nvvm.tensor_load(*target, multicast=mask, cache=hint)

    @staticmethod
    def _mask(multicast: Integer | None) -> Number | None:
        if multicast is None:
            return None
        blocks, known = current_kernel("a TMA load").cluster_size, known_value(multicast)
        hopper.require(
            known is None or 0 < known < 1 << blocks,
            f"the multicast mask is {known or 0:#b}; it must name blocks of a cluster of {blocks}",
        )
        return cast(whole(multicast, "a multicast mask"), dtypes.u16)

    def store(
        self,
        source: Tile | Array,
        coords: Sequence[Integer] | None = None,
        predicate: Numeric | None = None,
        *,
        at: Sequence[Integer] | None = None,
        reduce: str | None = None,
        cache: Cache | None = None,
    ) -> None:
        """`cp.async.bulk.tensor`: start to copy `source` out, up to the edges, from one thread.

        `fence_proxy` and a barrier come before it; `commit_stores` and `wait_stores` after.
        With `reduce`, such as "add", it combines with what the array holds.
        """
        origin, condition = self._origin(coords, at, storing=True), predicate_of(predicate)
        hint = _cache_hint(cache)
        _setting(reduce, (None, *reductions_of(self.dtype)), f"reduce for {self.dtype}")
        self.descriptor()
        array = self._array
        assert array is not None  # it has a descriptor
        layout = (array.static_shape, array.static_strides, self.dtype.itemsize)
        hopper.check_tensor_map(array.name, *layout, stored_to=True)
        for box, corner in self._boxes(source, origin, Peers(1)):
            if cache is None and reduce is None:
                indices = [as_index(x, "a TMA coordinate") for x in corner]
                emit("nvgpu.tma.async.store", box, self.desc, indices, condition, segmented=True)
                continue
            with only_if(condition):
                target = (nvvm.low_address(box, whole=True), self._pointer(), _as_i32(corner))
                nvvm.tensor_store(*target, reduce=reduce, cache=hint)


def descriptor_type(
    box: Sequence[int], dtype: dtypes.DType, swizzle: int, l2promo: int, oob: str
) -> str:
    tensor = memref_type(box, dtype, space=ir.Attribute.parse("3"))
    swizzling = f"swizzle_{swizzle}b" if swizzle else "none"
    promotion = f"l2promo_{l2promo}b" if l2promo else "none"
    return (
        f"!nvgpu.tensormap.descriptor<tensor = {tensor}, swizzle = {swizzling}, "
        f"l2promo = {promotion}, oob = {oob}, interleave = none>"
    )


def _as_i32(coordinates: list[Integer]) -> list[Number]:
    return [integer(x, dtypes.i32, "a TMA coordinate") for x in coordinates]


def reductions_of(dtype: dtypes.DType) -> tuple[str, ...]:
    """Tensor maps of integers are encoded as signed, so the unsigned ones have no order."""
    by_type = {
        dtypes.f16: ("add", "min", "max"),
        dtypes.bf16: ("add", "min", "max"),
        dtypes.f32: ("add",),
        dtypes.i32: nvvm.REDUCTIONS,
        dtypes.u32: ("add", "and", "or", "xor"),
    }
    return by_type.get(dtype, ())


def check_shared_alignment(array: Array, swizzle: int) -> None:
    """Refuse an offset that can be seen to be off its boundary. The simulator checks the rest."""
    boundary, offset = hopper.shared_alignment(swizzle), array.shared_offset
    if offset is not None and all(c % boundary == 0 for _, c in offset.terms):
        hopper.require(
            offset.constant % boundary == 0,
            f"{array!r} starts at byte {offset.constant:,} of shared memory; "
            f"with a swizzle of {swizzle} it must start at a multiple of {boundary}",
        )


def commit_stores() -> None:
    """`cp.async.bulk.commit_group`: close a group of the stores that this thread has started."""
    current_kernel("nv.commit_stores")
    emit("nvvm.cp.async.bulk.commit.group")


def wait_stores(pending: int = 0, *, written: bool = False) -> None:
    """`cp.async.bulk.wait_group`: wait for all but the last `pending` of this thread's groups.

    Their shared memory can then be reused. With `written`, the array also holds the data.
    """
    current_kernel("nv.wait_stores")
    check_pending(pending)
    emit("nvvm.cp.async.bulk.wait_group", group=f"{pending} : i32", read=not written)
