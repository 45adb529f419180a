"""The one way to move data among threads: rename registers, shuffle, or use shared memory.

A move lays its sources and its result over one flat buffer. Tables of who holds which of that
buffer's elements then show the cheapest way, and only the last way needs the buffer itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.hopper import WARP_SIZE
from nvdsl.emit import nvvm
from nvdsl.emit.ops import elements, emit, from_elements, pick, value, vector_of
from nvdsl.hw.threads import lane_id
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.reductions import shuffle_words
from nvdsl.lang.values.ids import holds_original
from nvdsl.lang.values.number import Boolean, Integer, Number, cast, where
from nvdsl.tile.dialect import TensorType, get
from nvdsl.tile.expand.accesses import Held, both
from nvdsl.tile.layouts import VECTOR_BYTES, Extents
from nvdsl.tile.program import type_of

_PADDING = -1
_BANK_BYTES = 128
_MOST_SHUFFLES = 2  # for each word of the result
_LANE_BITS = 5


class Scratch(NamedTuple):
    """Shared memory for one op, and the barrier of the threads that use it."""

    address: Number
    nbytes: int
    sync: Callable[[], None]


def storable(dtype: DType) -> DType:
    return dtypes.SIGNED[8 * dtype.itemsize]


def as_bits(values: Number) -> Number:
    target = storable(values.dtype)
    return cast(values, target) if values.dtype is dtypes.bool_ else values.view(target)


def from_bits(bits: Number, dtype: DType) -> Number:
    return cast(bits, dtype) if dtype is dtypes.bool_ else bits.view(dtype)


def _row_major(shape: Extents, pitch: int) -> Extents:
    extents = (*shape[:-1], pitch)
    return tuple(math.prod(extents[axis + 1 :]) for axis in range(len(shape)))


class _Placed(NamedTuple):
    """A tensor, laid over the flat buffer."""

    kind: TensorType
    offset: int
    strides: Extents

    def table(self) -> np.ndarray:
        """For each thread and each of its values, the element of the buffer."""
        layout = self.kind.layout
        threads, below = np.arange(layout.thread_count), 1
        firsts = np.zeros((len(threads), 1, len(layout.shape)), np.int32)
        for extent, axis, stride in layout.threads:
            if axis is not None:
                firsts[:, 0, axis] += threads // below % extent * stride
            below *= extent
        positions = firsts + np.array(layout.positions, np.int32)
        places = self.offset + positions @ np.array(self.strides, np.int32)
        return np.where((positions < self.kind.shape).all(-1), places, _PADDING)

    def step(self, position: Sequence[Integer]) -> Integer:
        return sum(at * stride for at, stride in zip(position, self.strides, strict=True))


class _Shuffle(NamedTuple):
    """For one of the result's words: the lane that each lane asks, and the word that it wants."""

    lanes: tuple[int, ...]  # lane 0's, and what each bit of a lane's number adds
    words: dict[int, int]  # by source word, a mask of the lanes


def _pitch(kind: TensorType) -> int:
    """Rows that would start in the same bank are set a little apart."""
    size = kind.dtype.itemsize
    return kind.shape[-1] + VECTOR_BYTES // size * (kind.shape[-1] * size % _BANK_BYTES == 0)


def _run(table: np.ndarray, most: int) -> int:
    """How many values at a time are aligned neighbours in the buffer."""
    width = math.gcd(most, table.shape[1])
    while width > 1:
        runs = table.reshape(len(table), -1, width)
        starts = runs[..., :1]
        are_neighbours = (runs == starts + np.arange(width)) & (starts % width == 0)
        if (are_neighbours | (runs == _PADDING).all(-1, keepdims=True)).all():
            break
        width //= 2
    return width


class Move:
    def __init__(self, sources: tuple[_Placed, ...], result: _Placed) -> None:
        self.sources, self.result, self.dtype = sources, result, result.kind.dtype

    @staticmethod
    def conversion(source: TensorType, result: TensorType) -> Move:
        strides = _row_major(source.shape, _pitch(source))
        return _planned((_Placed(source, 0, strides),), _Placed(result, 0, strides))

    @staticmethod
    def of(op: ir.Operation) -> Move:
        kinds, result = [type_of(x) for x in op.operands], type_of(op.result)
        if op.name == "tile.concatenate":
            axis, strides = get(op, "axis"), _row_major(result.shape, _pitch(result))
            starts = np.cumsum([0, *(kind.shape[axis] for kind in kinds[:-1])]).tolist()
            parts = (
                _Placed(x, at * strides[axis], strides) for x, at in zip(kinds, starts, strict=True)
            )
            return _planned(tuple(parts), _Placed(result, 0, strides))
        (source,) = kinds
        keeps_rows = op.name != "tile.reshape" or source.shape[-1] == result.shape[-1]
        pitch = _pitch(source) if keeps_rows else source.shape[-1]
        strides = own = _row_major(source.shape, pitch)
        offset = 0
        if op.name == "tile.reshape":
            own = _row_major(result.shape, pitch if keeps_rows else result.shape[-1])
        elif op.name == "tile.transpose":
            own = tuple(strides[axis] for axis in get(op, "order"))
        elif op.name == "tile.extract":
            offset = int(np.dot(get(op, "starts"), strides))
            own = tuple(np.multiply(get(op, "steps"), strides).tolist())
        return _planned((_Placed(source, 0, strides),), _Placed(result, offset, own))

    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Of all the sources side by side, and of the result."""
        return np.hstack([source.table() for source in self.sources]), self.result.table()

    @cached_property
    def _renaming(self) -> list[int] | None:
        have, want = self._tables()
        lanes = []
        for column in want.T:
            is_real = column != _PADDING
            thread = int(is_real.argmax())
            found = np.flatnonzero(have[thread] == column[thread]) if is_real.any() else [0]
            if not len(found) or (have[is_real, found[0]] != column[is_real]).any():
                return None
            lanes.append(int(found[0]))
        return lanes

    @cached_property
    def _shuffles(self) -> tuple[int, list[_Shuffle]] | None:
        """How many values go as one word, and the shuffles for each word of the result."""
        have, want = self._tables()
        most = max(4 // self.dtype.itemsize, 1)
        width = min(_run(have, most), _run(want, most))
        have, want = (
            x[:, ::width].reshape(-1, WARP_SIZE, x.shape[1] // width) for x in (have, want)
        )
        owners = {int(place): at for at, place in reversed(list(np.ndenumerate(have[0])))}
        shuffles = []
        for column in want.transpose(2, 0, 1):
            is_real = column != _PADDING
            found = [owners.get(int(place)) for place in column[0]]
            real = np.flatnonzero(is_real[0])
            if any(found[lane] is None for lane in real):
                return None
            asked, words = np.array([at or (0, 0) for at in found]).T
            steps = [int(asked[1 << bit] - asked[0]) % WARP_SIZE for bit in range(_LANE_BITS)]
            bits = np.arange(WARP_SIZE)[:, None] >> np.arange(_LANE_BITS) & 1
            lanes = (asked[0] + bits @ steps) % WARP_SIZE
            if (have[:, lanes, words] != column)[is_real].any():
                return None
            masks = {int(w): sum(1 << int(x) for x in real if words[x] == w) for w in words[real]}
            shuffles.append(_Shuffle((int(asked[0]), *steps), masks or {0: 0}))
        is_cheap = sum(len(each.words) for each in shuffles) <= _MOST_SHUFFLES * len(shuffles)
        return (width, shuffles) if is_cheap else None

    @property
    def way(self) -> str:
        if self._renaming is not None:
            return "registers"
        return "shuffles" if self._shuffles is not None else "shared memory"

    @cached_property
    def _window(self) -> range:
        """The part of the buffer that the result needs, in whole vectors."""
        table, step = self.result.table(), VECTOR_BYTES // self.dtype.itemsize
        low, high = int(table[table != _PADDING].min()), int(table.max()) + 1
        return range(low - low % step, high + -high % step)

    @property
    def scratch_bytes(self) -> int:
        """What it can use. With less, it takes several rounds."""
        return len(self._window) * self.dtype.itemsize if self.way == "shared memory" else 0

    def emit(self, operands: list[Number], scratch: Callable[[], Scratch]) -> ir.Value:
        if self._renaming is not None:
            if len(operands) == 1:
                return pick(operands[0], self._renaming)
            scalars = [x for operand in operands for x in elements(operand)]
            return from_elements([scalars[lane] for lane in self._renaming])
        bits = [as_bits(operand) for operand in operands]
        if self._shuffles is not None:
            moved = _shuffled(bits, *self._shuffles)
        else:
            moved = self._through(scratch(), bits)
        return from_bits(moved, self.dtype)

    def _through(self, scratch: Scratch, bits: list[Number]) -> Number:
        size, dtype = self.dtype.itemsize, storable(self.dtype)
        whole, step = self._window, VECTOR_BYTES // size
        rounds = -(-len(whole) * size // scratch.nbytes)
        length = -(-len(whole) // (rounds * step)) * step
        scalars: list[ir.Value] = [cast(0, dtype)] * len(self.result.kind.layout.positions)
        for start in range(whole.start, whole.stop, length):
            window = range(start, start + length)
            if start != whole.start:
                scratch.sync()
            for source, values in zip(self.sources, bits, strict=True):
                is_original = holds_original(source.kind.layout)
                for mask, vectors in _vectors(source, window):

                    def store() -> None:
                        for lanes, first, offset in vectors:
                            pointer = nvvm.shared_pointer(
                                scratch.address + first * size, offset * size
                            )
                            alignment = f"{len(lanes) * size} : i64"
                            emit("llvm.store", pick(values, lanes), pointer, alignment=alignment)

                    choose(both([is_original, mask]), store, nothing)
            scratch.sync()
            for mask, vectors in _vectors(self.result, window):
                taken = [lane for lanes, _, _ in vectors for lane in lanes]

                def load() -> Number:
                    loaded = []
                    for lanes, first, offset in vectors:
                        pointer = nvvm.shared_pointer(scratch.address + first * size, offset * size)
                        kind, alignment = vector_of(len(lanes), dtype.mlir), len(lanes) * size
                        raw = value("llvm.load", kind, pointer, alignment=f"{alignment} : i64")
                        loaded += elements(raw)
                    return Number(from_elements(loaded), dtype)

                def earlier() -> Number:
                    return Number(from_elements([scalars[lane] for lane in taken]), dtype)

                for lane, scalar in zip(taken, elements(choose(mask, load, earlier)), strict=True):
                    scalars[lane] = scalar
        return Number(from_elements(scalars), dtype)


_planned = lru_cache(maxsize=512)(Move)


def _vectors(
    placed: _Placed, window: range
) -> Iterator[tuple[Boolean, list[tuple[range, Integer, int]]]]:
    """The vectors that may lie in `window`, by their masks.

    Each has its values, and its place in the window as this thread's first and a constant.
    """
    kind, table = placed.kind, placed.table()
    held, width = Held.of(kind.layout, kind.shape), _run(table, VECTOR_BYTES // kind.dtype.itemsize)
    # The part that differs by thread is never negative, so that no address wraps round.
    lowest = sum(min(at * stride, 0) for at, stride in zip(held.reach, placed.strides, strict=True))
    first = placed.step(held.first) - lowest
    groups: dict[bytes, tuple[Boolean, list[tuple[range, Integer, int]]]] = {}
    for lane in range(0, table.shape[1], width):
        places, position = table[:, lane], kind.layout.positions[lane]
        is_inside = (places >= window.start) & (places < window.stop)
        if not is_inside.any():
            continue
        offset = placed.offset - window.start + lowest + int(placed.step(position))
        if (threads := is_inside.tobytes()) not in groups:
            conditions = [] if is_inside.all() else [held.is_real(position)]
            if not is_inside[places != _PADDING].all():
                conditions += [first >= -offset, first < len(window) - offset]
            groups[threads] = both(conditions), []
        groups[threads][1].append((range(lane, lane + width), first, offset))
    return iter(groups.values())


def _shuffled(bits: list[Number], width: int, shuffles: list[_Shuffle]) -> Number:
    dtype, lane = bits[0].dtype, lane_id()
    word = dtypes.SIGNED[dtype.bits * width]
    scalars = from_elements([x for part in bits for x in elements(part)])
    count = scalars.type.shape[0] // width
    packed = value("vector.bitcast", vector_of(count, word.mlir), scalars)
    words, results = [Number(x, word) for x in elements(packed)], []
    asked: dict[tuple[int, ...], Number] = {}
    for shuffle in shuffles:
        if shuffle.lanes not in asked:
            first, *steps = shuffle.lanes
            total = sum((lane >> bit & 1) * step for bit, step in enumerate(steps) if step)
            asked[shuffle.lanes] = cast((first + total) % WARP_SIZE, dtypes.i32)
        result = None
        for source, mask in shuffle.words.items():
            moved = shuffle_words(words[source], "idx", asked[shuffle.lanes])
            if result is not None:
                moved = where(
                    cast(mask, dtypes.u32) >> lane.astype(dtypes.u32) & 1 == 1, moved, result
                )
            result = moved
        results.append(result)
    kind = vector_of(len(results) * width, dtype.mlir)
    return Number(value("vector.bitcast", kind, from_elements(results)), dtype)
