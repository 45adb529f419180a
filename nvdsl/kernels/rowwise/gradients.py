"""The gradients of softmax and the norms.

Persistent blocks take row after row, and copy the next ones while they reduce one. A thread always
has the same columns, so it sums their weights' gradients as it goes. A second kernel adds the
blocks' sums in a fixed order.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.operands import unravel

_WARP = 32
_THREADS = 512  # on a multiprocessor
_ELEMENTS, _MOST_ELEMENTS = 8, 16  # of a row, that a thread has
_BYTES_IN_STAGES = 96 << 10  # of a multiprocessor

# Takes pieces of the result's gradient, of the saved array and of the weight, all in f32.
Terms = Callable[[nv.Fragment, nv.Fragment, nv.Fragment], Sequence[nv.Fragment]]


class _GradientPiece(NamedTuple):
    exists: nv.Boolean
    columns: slice
    terms: Sequence[nv.Fragment]
    addends: Sequence[nv.Array]


def softmax(row: GradientRow, eps: nv.Scalar) -> None:
    (dot,) = row.sums(lambda grad, y, _: [grad * y])
    row.write(lambda grad, y, _: [y * (grad - dot)])


def rms_norm(row: GradientRow, eps: nv.Scalar) -> None:
    squares, dot = row.sums(lambda grad, x, weight: [x * x, grad * weight * x])
    scale = nv.rsqrt(squares / row.width + eps)
    slope = dot * scale * scale / row.width
    row.write(lambda grad, x, weight: [(grad * weight - x * slope) * scale, x * scale * grad])


def layer_norm(row: GradientRow, eps: nv.Scalar) -> None:
    total, grad_total = row.sums(lambda grad, x, weight: [x, grad * weight])
    mean, grad_mean = total / row.width, grad_total / row.width
    squares, dot = row.sums(lambda grad, x, weight: [(x - mean) ** 2, grad * weight * (x - mean)])
    scale = nv.rsqrt(squares / row.width + eps)
    slope = dot * scale * scale / row.width

    def gradients(grad: nv.Fragment, x: nv.Fragment, weight: nv.Fragment) -> list[nv.Fragment]:
        of_x = (grad * weight - grad_mean - (x - mean) * slope) * scale
        return [of_x, (x - mean) * scale * grad, grad]

    row.write(gradients)


@dataclass(frozen=True)
class Walk:
    """A block takes `rows` rows at a time, each with `threads` threads that have `batch` vectors.

    A longer row goes a chunk of that size at a time. With `stages`, rows are copied to shared
    memory ahead of their turn; with 0, each pass reads the arrays.
    """

    vector: int
    batch: int
    threads: int
    rows: int
    blocks_per_sm: int
    stages: int

    @property
    def chunk(self) -> int:
        return self.vector * self.batch * self.threads


@cache
def choose_walk(width: int, vector: int, column_bytes: int) -> Walk:
    """`column_bytes` is what one element of each input takes."""
    threads = min(1 << (nv.cdiv(width, _ELEMENTS) - 1).bit_length(), _THREADS)
    batch = min(nv.cdiv(width, vector * threads), _MOST_ELEMENTS // vector)
    rows = _THREADS // threads if threads <= _WARP else 1
    can_copy = vector > 1 and width <= vector * batch * threads
    stages = min(_BYTES_IN_STAGES // (_THREADS * batch * vector * column_bytes), 8)
    return Walk(
        vector,
        batch,
        threads,
        rows,
        _THREADS // (threads * rows),
        max(stages, 2) if can_copy else 0,
    )


class GradientRow:
    """One thread's share of the row that its block has reached.

    `partial_sums` is the block's [sums, width], or None where no weight has a gradient.
    """

    def __init__(
        self,
        arrays: Sequence[nv.Array],
        weight: nv.Array | None,
        partial_sums: nv.Array | None,
        walk: Walk,
    ) -> None:
        *self._inputs, self._out = arrays
        self._weight, self._partial_sums, self._walk = weight, partial_sums, walk
        self.width, self._count = self._out.shape[-1], math.prod(self._out.shape[:-1])
        self._number: nv.Integer = 0
        self._stage: nv.Integer = 0
        self._is_short, self._sums = self.width <= walk.chunk, None
        if walk.stages:
            # No thread reads another's, so they need no barrier.
            shape = (walk.stages, walk.batch, walk.rows * walk.threads, walk.vector)
            self._staged = [nv.shared(shape, x.dtype)[:, :, nv.thread_id.x] for x in self._inputs]
        if self._is_short:
            self._weights = self._load_weights(0)
            if partial_sums is not None:
                self._sums = nv.local((walk.batch, len(partial_sums), walk.vector), nv.f32)
                self._sums[...] = 0

    def _columns(self, start: nv.Integer) -> list[tuple[nv.Boolean, slice]]:
        """Whether each of this thread's vectors in a chunk exists, and columns safe to read."""
        walk = self._walk
        found: list[tuple[nv.Boolean, slice]] = []
        for i in range(walk.batch):
            column = start + (i * walk.threads + nv.thread_id.x % walk.threads) * walk.vector
            exists = self.width % walk.chunk == 0 or column < self.width
            column = nv.where(exists, column, 0)
            found.append((exists, slice(column, column + walk.vector)))
        return found

    def _load_weights(self, start: nv.Integer) -> list[nv.Fragment]:
        if self._weight is None:
            return [nv.vector([nv.const(1.0)])] * self._walk.batch
        return [self._weight[columns].load() for _, columns in self._columns(start)]

    def _index(self, number: nv.Integer) -> tuple[nv.Integer, ...]:
        """Threads past the last row repeat it, because their warp's shuffles need them."""
        return unravel(nv.minimum(number, self._count - 1), self._out.shape[:-1])

    def start_copy(self, number: nv.Integer, stage: nv.Integer) -> None:
        """Start to copy a row to a stage, unless all of the block's rows lie past the end."""
        if number - nv.thread_id.x // self._walk.threads < self._count:
            for source, staged in zip(self._inputs, self._staged, strict=True):
                for i, (_, columns) in enumerate(self._columns(0)):
                    nv.copy_async(staged[stage, i], source[(*self._index(number), columns)])
        nv.commit_copies()

    def at(self, number: nv.Integer, stage: nv.Integer) -> GradientRow:
        row = copy.copy(self)
        row._number, row._stage = number, stage
        return row

    def _chunks(self) -> Iterable[nv.Integer]:
        return [0] if self._is_short else nv.range(0, self.width, self._walk.chunk, unroll=1)

    def _apply(self, terms: Terms, start: nv.Integer) -> list[_GradientPiece]:
        weights, pieces = self._weights if self._is_short else self._load_weights(start), []
        for i, (exists, columns) in enumerate(self._columns(start)):
            if self._walk.stages:
                views = [staged[self._stage, i, :] for staged in self._staged]
            else:
                views = [source[(*self._index(self._number), columns)] for source in self._inputs]
            grad, saved = [view.load().astype(nv.f32) for view in views[:2]]
            found = terms(grad, saved, weights[i].astype(nv.f32))
            pieces.append(_GradientPiece(exists, columns, found, views[2:]))
        return pieces

    def sums(self, terms: Terms) -> list[nv.Number]:
        """The sum of each term over the whole row."""
        totals = nv.zeros(len(terms(*[nv.zeros(1, nv.f32)] * 3)), nv.f32)
        for start in self._chunks():
            for piece in self._apply(terms, start):
                totals += nv.where(piece.exists, nv.vector(x.sum()[0] for x in piece.terms), 0)
        if self._walk.threads > _WARP:
            return list(nv.block_reduce(totals))
        return list(nv.warp_reduce(totals, lanes=self._walk.threads))

    def write(self, terms: Terms) -> None:
        """Store the first term with any addend, and add the others to their columns' sums."""
        for start in self._chunks():
            pieces = self._apply(terms, start)
            for i, (exists, columns, (first, *others), addends) in enumerate(pieces):
                result = sum((each.load().astype(nv.f32) for each in addends), start=first)
                if exists and (self._walk.rows == 1 or self._number < self._count):
                    result.store(self._out[(*self._index(self._number), columns)])
                    if self._partial_sums is not None:
                        sums = (
                            self._partial_sums[:, columns] if self._sums is None else self._sums[i]
                        )
                        for of_columns, term in zip(sums, others, strict=False):
                            of_columns += term

    def finish(self) -> None:
        """Store the sums that are in registers, with those of a block's rows added up."""
        walk, target = self._walk, self._partial_sums
        if self._sums is None or target is None:
            return
        by_row = nv.shared((walk.rows, *target.shape), nv.f32) if walk.rows > 1 else target[None]
        for i, (exists, columns) in enumerate(self._columns(0)):
            if exists:
                by_row[nv.thread_id.x // walk.threads, :, columns] = self._sums[i]
        if walk.rows > 1:
            nv.sync_block()
            for element in nv.range(nv.thread_id.x, target.size, walk.rows * walk.threads):
                term, column = divmod(element, self.width)
                target[term, column] = by_row[:, term, column].load().sum()[0]


def launch(
    algorithm: Callable[[GradientRow, nv.Scalar], None],
    arrays: Sequence[nv.Array],
    weight: nv.Array | None,
    eps: nv.Scalar,
    column_sums: Sequence[nv.Array],
    walk: Walk,
) -> None:
    """`arrays` are the result's gradient, the saved array, any addend, and the output.

    `weight` is aligned.
    """
    arrays = [x.aligned(min(16, walk.vector * x.dtype.itemsize)) for x in arrays]
    weight = None if weight is None else weight.aligned()
    count, width = math.prod(arrays[0].shape[:-1]), arrays[0].shape[-1]
    blocks = nv.minimum(nv.cdiv(count, walk.rows), nv.multiprocessors() * walk.blocks_per_sm)
    shape, is_long = (blocks, len(column_sums), width), width > walk.chunk
    partial_sums = nv.scratch(shape, nv.f32, zeroed=is_long) if column_sums else None

    @nv.kernel(
        grid=blocks,
        block=walk.rows * walk.threads,
        blocks_per_sm=walk.blocks_per_sm,
        early_launch=True,
    )
    def row_gradients() -> None:
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        own_sums = None if partial_sums is None else partial_sums[nv.block_id.x]
        row = GradientRow(arrays, weight, own_sums, walk)
        start, step = nv.block_id.x * walk.rows, nv.grid_dim.x * walk.rows
        within = nv.thread_id.x // walk.threads
        stage, ahead = nv.const(0), walk.stages - 1
        for i in range(ahead):
            row.start_copy(start + i * step + within, i)
        for first in nv.range(start, count, step, unroll=1):
            if walk.stages:
                row.start_copy(first + ahead * step + within, nv.where(stage, stage - 1, ahead))
                nv.wait_copies(ahead)
            algorithm(row.at(first + within, stage), eps)
            stage = nv.where(stage == ahead, 0, stage + 1)
        row.finish()

    row_gradients()
    if partial_sums is not None:
        _add_up(partial_sums, column_sums)


def _add_up(partial_sums: nv.Array, totals: Sequence[nv.Array]) -> None:
    """A block has 32 columns. Each warp sums a share of the parts, and then one column's shares."""
    parts, _, width = partial_sums.shape

    @nv.kernel(grid=nv.cdiv(width, _WARP), block=_WARP * _WARP, early_launch=True)
    def add_partial_sums() -> None:
        shares = nv.shared((len(totals), _WARP, _WARP + 1), nv.f32)
        left, warp, lane = nv.block_id.x * _WARP, nv.warp_id(), nv.lane_id()
        share, column = nv.zeros(len(totals), nv.f32), nv.minimum(left + lane, width - 1)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        for part in nv.range(warp, parts, _WARP, unroll=4):
            share += partial_sums[part, :, column]
        shares[:, warp, lane] = share
        nv.sync_block()
        sums = nv.warp_reduce(shares[:, lane, warp].load())
        if lane == 0 and left + warp < width:
            for total, value in zip(totals, sums, strict=True):
                total[left + warp] = value

    add_partial_sums()
