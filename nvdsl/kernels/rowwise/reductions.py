"""Kernels that reduce each row and then rewrite it, with the row held in registers meanwhile."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.operands import unravel

_WARP = 32
LINE_VECTORS = 8  # in a line of the cache

Combine = Callable[[nv.Number, nv.Number], nv.Number]
OfPieces = Callable[..., nv.Fragment]


def softmax(row: Row) -> None:
    top = row.reduce(lambda x: x, nv.maximum, -math.inf)

    def power(x: nv.Fragment) -> nv.Fragment:
        return nv.exp(x - top, fast=row.dtype.bits == 16)

    scale = 1 / row.reduce(power)
    row.write(lambda x: power(x) * scale)  # the compiler reuses powers that are in registers


def rms_norm(row: Row, eps: nv.Scalar) -> None:
    scale = nv.rsqrt(row.reduce(lambda x: x * x) / row.width + eps)
    row.write(lambda x, *weight: math.prod(weight, start=x * scale))


def layer_norm(row: Row, eps: nv.Scalar) -> None:
    mean = row.reduce(lambda x: x) / row.width
    scale = nv.rsqrt(row.reduce(lambda x: (x - mean) ** 2) / row.width + eps)
    row.write(lambda x, weight, bias: nv.fma((x - mean) * scale, weight, bias))


@dataclass(frozen=True)
class Spread:
    """A row is dealt, `vector` elements at a time, to `threads` threads in each of `blocks` blocks.

    A thread takes a batch of `batch` vectors into registers. A row of several batches is read
    again for each pass: from shared memory if it is `parked` there, or else from the array. With a
    parked row of one batch, the weights are loaded into registers while the row arrives.
    """

    vector: int
    batch: int
    threads: int
    blocks: int = 1
    rows: int = 1  # in a block; more than one only if a row takes a warp or less
    parked: bool = False
    # If rows start between vectors: by how many elements the first does, in both `x` and `out`.
    skew: int | None = None
    blocks_per_sm: int | None = None  # for which ptxas must leave registers

    @property
    def step(self) -> int:
        return self.vector * self.threads * self.blocks

    def aligned(self, array: nv.Array) -> nv.Array:
        return array.aligned(min(16, self.vector * array.dtype.itemsize))


def launch(
    algorithm: Callable[..., None],
    x: nv.Array,
    out: nv.Array,
    vectors: tuple[nv.Array, ...],
    numbers: tuple[nv.Scalar, ...],
    spread: Spread,
) -> None:
    """Call `algorithm(row, *numbers)` for each row. `vectors` have an element for each column."""
    if spread.skew is None:
        x, out = spread.aligned(x), spread.aligned(out)
    vectors = tuple([spread.aligned(_shifts(vector, spread)) for vector in vectors])
    count = math.prod(x.shape[:-1])

    @nv.kernel(
        grid=nv.cdiv(count, spread.rows) * spread.blocks,
        block=spread.threads * spread.rows,
        cluster=spread.blocks,
        large_cluster=spread.blocks > 8,
        blocks_per_sm=spread.blocks_per_sm,
    )
    def normalise_rows() -> None:
        number = nv.block_id.x // spread.blocks * spread.rows + nv.thread_id.x // spread.threads
        # Threads without a row stay, because their warp's shuffles need them.
        exists = spread.rows == 1 or number < count
        at = unravel(nv.where(exists, number, 0), x.shape[:-1])
        row = Row(x, out, vectors, at, spread, exists)
        row.begin()
        algorithm(row, *numbers)

    normalise_rows()


def _shifts(vector: nv.Array, spread: Spread) -> nv.Array:
    """A matrix whose row i is `vector[i:]`, so that it is aligned after any head that a row has."""
    if spread.skew is None:
        return vector[None]
    width = vector.shape[0]
    shifts = nv.scratch((spread.vector, nv.cdiv(width, 64) * 64), vector.dtype)

    @nv.kernel(grid=nv.cdiv(width, 256), block=256)
    def shift() -> None:
        column = nv.block_id.x * 256 + nv.thread_id.x
        values = [vector[nv.minimum(column + i, width - 1)] for i in range(spread.vector)]
        if column < width:
            for i, value in enumerate(values):
                shifts[i, column] = value

    shift()
    return shifts


class _Piece(NamedTuple):
    """Neighbouring elements of a row: their values, their place, and how to get the vectors'."""

    exists: nv.Boolean
    column: nv.Integer
    values: nv.Fragment
    target: nv.Array
    load_vectors: Callable[[], list[nv.Fragment]]


class Row:
    """One thread's share of a row. Functions get it piece by piece, as fragments of f32.

    The row's body moves in aligned vectors. If it is skewed, one thread takes each element before
    and after that. `vectors` are as `_shifts` returns them.
    """

    def __init__(
        self,
        x: nv.Array,
        out: nv.Array,
        vectors: tuple[nv.Array, ...],
        at: tuple[nv.Integer, ...],
        spread: Spread,
        exists: nv.Boolean,
    ) -> None:
        offset = sum(index * stride for index, stride in zip(at, x.strides, strict=False))
        x, out = x[(*at, ...)], out[(*at, ...)]
        self.at, self.width, self.dtype = at, x.shape[0], out.dtype
        self._whole, self._vectors, self._spread, self._exists = (x, out), vectors, spread, exists
        self._thread = nv.cluster_rank() * spread.threads + nv.thread_id.x % spread.threads
        self.is_first_thread = exists & (self._thread == 0)
        self._head: nv.Integer = 0
        self._back: nv.Integer = 0
        self._body, longest_head, furthest_back = [x, out], 0, 0
        if spread.skew is not None:
            self._head, longest_head = -(offset + spread.skew) % spread.vector, spread.vector - 1
            self._body = [spread.aligned(array[self._head :]) for array in self._body]
        longest = self.width // spread.vector * spread.vector
        self._length, self._shortest = (
            (longest - head) // spread.vector * spread.vector for head in (self._head, longest_head)
        )
        if spread.skew is not None:
            # Iterations start at the cache line before the body, so warps write whole sectors.
            start = (offset + spread.skew + self._head) // spread.vector
            self._back = start % LINE_VECTORS * spread.vector
            furthest_back = (LINE_VECTORS - 1) * spread.vector
        self._iterations = nv.cdiv(furthest_back + longest, spread.step)

    def begin(self) -> None:
        spread = self._spread
        self._parked = self._park() if spread.parked else None
        self._held = (
            self._batch(0) if self._iterations <= spread.batch and not spread.parked else None
        )
        self._ends = [] if spread.skew is None else [self._end()]
        self._ahead = None
        if spread.parked and self._iterations <= spread.batch:
            self._ahead = [self._load_vectors(iteration) for iteration in range(self._iterations)]
        # Last, so that the loads are under way while the cluster starts.
        self._exchange = nv.ClusterExchange() if spread.blocks > 1 else None
        if spread.parked:
            nv.wait_copies()

    def _column(self, iteration: nv.Integer) -> tuple[nv.Integer, nv.Boolean]:
        """Where in the body this thread's vector number `iteration` is, and whether it has one."""
        spread = self._spread
        column = iteration * spread.step + self._thread * spread.vector - self._back
        iterations = (
            iteration + 1
            if nv.is_constant(iteration)
            else nv.cdiv(self._iterations, spread.batch) * spread.batch
        )
        exists = self._exists & (
            iterations * spread.step <= self._shortest or column < self._length
        )
        if spread.skew is not None and not (nv.is_constant(iteration) and iteration > 0):
            exists &= column >= 0
        return nv.where(exists, column, 0), exists

    def _load_vectors(self, iteration: nv.Integer) -> list[nv.Fragment]:
        """Each vector's elements for this iteration."""
        column, size = self._column(iteration)[0], self._spread.vector
        return [shifts[self._head, column : column + size].load() for shifts in self._vectors]

    def _park(self) -> nv.Array:
        """Start to copy this thread's vectors to shared memory. No other thread reads them."""
        spread, source = self._spread, self._body[0]
        parked = nv.shared((self._iterations, spread.threads, spread.vector), source.dtype)
        for iteration in range(self._iterations):
            column, exists = self._column(iteration)
            if exists:
                nv.copy_async(
                    parked[iteration, nv.thread_id.x], source[column : column + spread.vector]
                )
        nv.commit_copies()
        return parked[:, nv.thread_id.x]

    def _batch(self, first: nv.Integer) -> list[_Piece]:
        spread, pieces = self._spread, []
        for i in range(min(spread.batch, self._iterations)):
            column, exists = self._column(first + i)
            source, target = [array[column : column + spread.vector] for array in self._body]
            if self._parked is not None:
                source = self._parked[nv.where(exists, first + i, 0)]
            load_vectors = partial(self._load_vectors, first + i)
            pieces.append(
                _Piece(exists, self._head + column, _read(exists, source), target, load_vectors)
            )
        return pieces

    def _end(self) -> _Piece:
        column = self._thread + nv.where(self._thread < self._head, 0, self._length)
        exists = self._exists & (column < self.width)
        column = nv.where(exists, column, 0)
        arrays: list[nv.Array] = [*self._whole, *[shifts[0] for shifts in self._vectors]]
        x, out, *vectors = [array[column : column + 1] for array in arrays]
        return _Piece(
            exists, column, _read(exists, x), out, lambda: [vector.load() for vector in vectors]
        )

    def batches(self) -> Iterable[nv.Integer]:
        """The first iteration of each."""
        iterations, batch = self._iterations, self._spread.batch
        return [0] if iterations <= batch else nv.range(0, iterations, batch, unroll=1)

    def batch(self, first: nv.Integer, fill: float) -> list[nv.Number]:
        """This thread's elements of one of the `batches`, with `fill` for those that it lacks."""
        return _filled(self._held or self._batch(first), fill)

    def ends(self, fill: float) -> list[nv.Number]:
        """The same for the elements before and after the body."""
        return _filled(self._ends, fill)

    def reduce(
        self, function: OfPieces, combine: Combine = operator.add, identity: float = 0.0
    ) -> nv.Number:
        """`function` of every element, combined over the whole row."""

        def fold(total: nv.Number, piece: _Piece) -> nv.Number:
            part = function(piece.values.astype(nv.f32)).reduce(combine)[0]
            return nv.where(piece.exists, combine(total, part), total)

        total = reduce(fold, self._ends, nv.const(identity, nv.f32))
        for first in self.batches():
            total = reduce(fold, self._held or self._batch(first), total)
        return self.join(total, combine)

    def join(self, total: nv.Number, combine: Combine = operator.add) -> nv.Number:
        """A number from each of the row's threads, combined."""
        if self._exchange is not None:
            return self._exchange.reduce_all(total, combine)
        if self._spread.threads > _WARP:
            return nv.block_reduce(total, combine)
        return nv.warp_reduce(total, combine, lanes=self._spread.threads)

    def write(self, function: OfPieces, *, with_column: bool = False) -> None:
        """Store `function` of each piece, of its first column if asked, and of each vector's."""
        for first in self.batches():
            _write(function, self._held or self._batch(first), with_column, self._ahead)
        _write(function, self._ends, with_column)


def _read(exists: nv.Boolean, source: nv.Array) -> nv.Fragment:
    return source.load() if exists else nv.zeros(source.shape, source.dtype)


def _filled(pieces: list[_Piece], fill: float) -> list[nv.Number]:
    return [x for piece in pieces for x in nv.where(piece.exists, piece.values, fill).registers()]


def _write(
    function: OfPieces,
    pieces: list[_Piece],
    with_column: bool,
    loaded: Sequence[list[nv.Fragment]] | None = None,
) -> None:
    # A load cannot pass a store that might alias it, so all loads come first.
    loaded = loaded or [piece.load_vectors() for piece in pieces]
    for piece, operands in zip(pieces, loaded, strict=True):
        x, *others = [each.astype(nv.f32) for each in (piece.values, *operands)]
        result = function(x, piece.column, *others) if with_column else function(x, *others)
        if piece.exists:
            result.store(piece.target)
