"""Distributed shared memory: the shared arrays of the other blocks of a cluster."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, overload

from mlir import ir

from nvdsl.core import dtypes, hopper, ptx
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.emit import nvvm
from nvdsl.emit.ops import elements, emit, from_elements, pick, value, vector_of
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.fragment import Fragment, FragmentLike
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.ids import first_position, holds_original
from nvdsl.lang.values.indexing import Key, bounded_window, full_key
from nvdsl.lang.values.number import Integer, Number, Numeric, cast, form_of, integer, known_value
from nvdsl.mbarrier import Mbarrier

_WIDEST_ACCESS = 16


class PeerArray:
    """`array`, in the shared memory of the block of rank `rank` in this cluster.

    It is indexed as an array is, and fragments load from it and store to it. `sync_cluster`
    orders those accesses, and the peer must not exit before them. `send` needs no such barrier.
    """

    run_time_fields = ("array", "rank")

    def __init__(self, array: Array, rank: Integer) -> None:
        blocks = current_kernel("nv.PeerArray").cluster_size
        if not (isinstance(array, Array) and array.is_shared) or array.dtype is dtypes.bool_:
            raise TraceError(f"a peer can reach only an nv.shared array of numbers, not {array!r}")
        hopper.require(blocks > 1, "this kernel's blocks have no peers; launch it with cluster=")
        hopper.check_peer_rank(known_value(rank), blocks)
        self.array, self.rank = array, integer(rank, dtypes.i32, "a peer's rank")
        self.dtype = array.dtype
        self._bits = dtypes.SIGNED[array.dtype.bits]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def __repr__(self) -> str:
        return f"<a peer's {repr(self.array)[1:]}"

    def _mapped(self, address: ir.Value) -> Number:
        pointer = nvvm.peer_pointer(address, self.rank)
        return Number(value("llvm.ptrtoint", "i32", pointer), dtypes.i32)

    def _offset(self, position: Sequence[Integer]) -> Number:
        steps = sum(at * stride for at, stride in zip(position, self.array.strides, strict=True))
        return cast(steps * self.dtype.itemsize, dtypes.i32)

    def _address(self, position: Sequence[Integer]) -> Number:
        return self._mapped(nvvm.low_address(self.array)) + self._offset(position)

    def _element(self, key: Key) -> Number | None:
        """The address of the element that `key` names; None if it names a view."""
        keys = full_key(key, self.array.ndim)
        if any(k is None or isinstance(k, slice) for k in keys):
            return None
        windows = (bounded_window(k, self.shape[i], i) for i, k in enumerate(keys))
        return self._address([chosen.start for chosen in windows])

    @overload
    def __getitem__(self, key: Integer | tuple[Integer, ...]) -> _Indexed: ...
    @overload
    def __getitem__(self, key: Key) -> PeerArray: ...
    def __getitem__(self, key: Key) -> PeerArray | Number:
        """`ld.shared::cluster` of an element, or a view."""
        if (address := self._element(key)) is None:
            return PeerArray(self.array[key], self.rank)
        raw = value("llvm.load", self._bits.mlir, _pointer(address))
        return Number(raw, self._bits).view(self.dtype)

    def __setitem__(self, key: Key, item: Numeric | FragmentLike) -> None:
        """`st.shared::cluster` of a number to an element, or of a fragment to a view."""
        address, is_fragment = self._element(key), isinstance(item, FragmentLike)
        if is_fragment != (address is None):
            raise TraceError(f"an element takes a number and a slice a fragment, unlike {item!r}")
        if isinstance(item, FragmentLike):
            item.as_fragment().store(PeerArray(self.array[key], self.rank))
        else:
            emit("llvm.store", cast(item, self.dtype).view(self._bits), _pointer(address))

    def _pieces(self, layout: Layout) -> Iterator[tuple[range, Number]]:
        """The lanes of each of this thread's vector accesses, and its address."""
        array, size = self.array, self.dtype.itemsize
        if array.static_shape != layout.shape:
            raise TraceError(f"{self!r} does not have the fragment's shape {layout.shape}")
        width = math.gcd(layout.run, min(_WIDEST_ACCESS, array.alignment) // size)
        for extent, stride in zip(layout.shape[:-1], array.strides, strict=False):
            width = width if extent == 1 else math.gcd(width, form_of(stride).multiple)
        width = width if array.static_strides[-1] == 1 else 1
        first = self._address(first_position(layout))
        for lane in range(0, len(layout.positions), width):
            yield range(lane, lane + width), first + self._offset(layout.positions[lane])

    def _alignment(self, lanes: range) -> str:
        return f"{len(lanes) * self.dtype.itemsize} : i64"

    def load_fragment(self, layout: Layout) -> Fragment:
        scalars = []
        for lanes, address in self._pieces(layout):
            kind, pointer = vector_of(len(lanes), self._bits.mlir), _pointer(address)
            scalars += elements(value("llvm.load", kind, pointer, alignment=self._alignment(lanes)))
        return Fragment(layout, Number(from_elements(scalars), self._bits).view(self.dtype))

    def store_fragment(self, fragment: Fragment) -> None:
        bits = cast(fragment.values, self.dtype).view(self._bits)

        def write() -> None:
            for lanes, address in self._pieces(fragment.layout):
                piece = pick(bits, lanes)
                emit("llvm.store", piece, _pointer(address), alignment=self._alignment(lanes))

        choose(holds_original(fragment.layout), write, nothing)

    def send(self, fragment: FragmentLike, barrier: Mbarrier) -> None:
        """`st.async`: start to fill this array, of 32-bit elements, from a fragment of its shape.

        Its bytes count towards `barrier` in the peer, which must expect them, as with TMA.
        """
        if not isinstance(fragment, FragmentLike):
            raise TraceError(f"send takes a fragment, not {fragment!r}")
        if not isinstance(barrier, Mbarrier):
            raise TraceError(f"send signals one barrier, such as barriers[0], not {barrier!r}")
        hopper.require(self.dtype.bits == 32, f"send takes 32-bit elements, unlike {self!r}")
        fragment = fragment.as_fragment()
        bits, layout = cast(fragment.values, self.dtype).view(self._bits), fragment.layout

        def write() -> None:
            signal = self._mapped(barrier.address())
            for lanes, address in self._pieces(layout):
                piece = pick(bits, lanes)
                words = piece if len(lanes) > 1 else elements(piece)[0]
                nvvm.inline_asm(ptx.store_async(len(lanes)), None, address, words, signal)

        choose(holds_original(fragment.layout), write, nothing)


if TYPE_CHECKING:

    class _Indexed(Number, PeerArray):  # type: ignore[misc]
        """What integers select: an element or a view, by a rank that types do not tell."""


def _pointer(address: Number | None) -> ir.Value:
    return value("llvm.inttoptr", "!llvm.ptr<7>", address)
