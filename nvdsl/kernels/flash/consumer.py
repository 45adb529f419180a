"""A consumer of the forward kernel: a warpgroup that owns 64 rows of each tile of queries."""

from __future__ import annotations

from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.results import WARP_ROWS, Place, Writer
from nvdsl.kernels.flash.schedule import Work
from nvdsl.kernels.flash.sequences import matrix_of, unsigned_divmod
from nvdsl.kernels.flash.softmax import ROWS, Softmax, log_sum_exp, reciprocal
from nvdsl.kernels.flash.streams import OperandPipeline, padded
from nvdsl.kernels.flash.tilings import ForwardTiling

_WGMMA_K = 16


class Operands(NamedTuple):
    queries: OperandPipeline
    keys: OperandPipeline
    values: OperandPipeline


def _warp_rows(tile: nv.Fragment) -> nv.Fragment:
    """The number of each row among its warp's."""
    return tile.indices(0) % WARP_ROWS


class Consumer:
    """Each step starts a tile's QK with the PV of the step before, even one of earlier queries.

    So a tile's result is `_unwritten` until the first step of the next tile, or `finish`.
    """

    def __init__(
        self,
        problem: Problem,
        tiling: ForwardTiling,
        streams: Operands,
        mask: masks.Bias | masks.Bits | None,
        writer: Writer,
        me: nv.Integer,
    ) -> None:
        self._problem, self._tiling, self._streams = problem, tiling, streams
        self._mask, self._writer, self._me = mask, writer, me
        self._depth, self._dv = padded(problem.q.shape[3], _WGMMA_K), problem.out.shape[3]
        self._order = nv.PingPong(me, tiling.consumers)
        layout = nv.Layout.accumulator(ROWS, tiling.keys)
        self._weights = nv.Fragment.full(layout, 0, problem.v.dtype)
        self._sums = nv.accumulator((ROWS, self._dv))
        self._has_sums: nv.Boolean = True
        self._normaliser = nv.Fragment.full(layout.reduced(1), 0, nv.f32)
        self._unwritten = Place(0, 0, 0, 0)

    def _corner(self, work: Work) -> tuple[nv.Integer, nv.Integer]:
        """The head and the first query of this warp's rows."""
        row = ROWS * self._me + nv.warp_id() % 4 * WARP_ROWS
        head, query = (
            unsigned_divmod(row, self._tiling.queries) if self._tiling.heads > 1 else (0, row)
        )
        return work.head + head, work.top + query

    def _add_values(self) -> None:
        values = self._streams.values.wait_for_tile()[: self._weights.shape[1], : self._dv]
        self._sums.mma(self._weights, values, accumulate=self._has_sums)

    def _wait_for_sums(self) -> nv.Fragment:
        sums = self._sums.wait()
        self._streams.values.release()
        return sums

    def _scores(
        self,
        query: nv.Tile | nv.Fragment,
        key: nv.Tile,
        work: Work,
        start: nv.Integer,
        is_last: nv.Boolean,
    ) -> nv.Fragment:
        """Of the keys from `start` on. It leaves the PV of the step before in flight."""
        mask, at = self._mask, (work.batch, work.head, work.top + ROWS * self._me, start)
        given = None if mask is None else mask.load(self._weights.layout, at)
        self._order.take()
        product = nv.matmul_async(query, key[:, : self._depth].T)
        self._add_values()
        self._order.pass_on()
        products = product.wait(pending=1)
        self._streams.keys.release()
        if isinstance(query, nv.Tile) and is_last:
            self._streams.queries.release()
        if mask is None or given is None:
            return self._problem.scoring.scores(products)
        return mask.scores(self._problem.scoring, products, given)

    def _within_window(
        self, scores: nv.Fragment, work: Work, start: nv.Integer, is_first: bool
    ) -> nv.Fragment:
        """Only the tiles on its edges pay for it."""
        scoring, keys = self._problem.scoring, work.sequence.keys
        first = self._corner(work)[1] + work.sequence.shift
        may_be_late = is_first or not (scoring.rule.right is None or self._tiling.hides_once)
        if may_be_late and start + self._tiling.keys > scoring.end_key(first, keys):
            scores = scoring.hide_late(scores, _warp_rows(scores) + first, start, keys)
        if scoring.rule.left is not None and start < scoring.first_key(first + WARP_ROWS - 1):
            scores = scoring.hide_early(scores, _warp_rows(scores) + first, start)
        return scores

    def _write(self, sums: nv.Fragment) -> None:
        if self._unwritten.rows > 0:
            self._writer.write(sums, self._normaliser, self._unwritten)

    def _close(self, softmax: Softmax, work: Work) -> None:
        problem, sequence, (head, top) = self._problem, work.sequence, self._corner(work)
        matrix, total = matrix_of(problem.out, work.batch), softmax.totals.sum()
        rows = sequence.queries - top
        if self._tiling.is_lifted:
            rows = nv.where(top < 0, 0, rows)
        if self._tiling.heads * self._tiling.queries < self._tiling.rows:
            rows = nv.where(head - work.head < self._tiling.heads, rows, 0)
        place = Place(matrix, head, sequence.query_start + top, rows)
        self._normaliser, self._unwritten = reciprocal(total), place
        if problem.lse is not None:
            logs = log_sum_exp(softmax.maximum, total, problem.scoring.unit)
            for row, log in zip(_warp_rows(logs).registers(), logs.registers(), strict=True):
                if row < place.rows and nv.lane_id() % 4 == 0:
                    problem.lse[matrix, head, place.top + row] = log

    def attend(self, work: Work) -> None:
        (queries, keys, _), tiling, dtype = self._streams, self._tiling, self._weights.dtype
        query: nv.Tile | nv.Fragment
        query = queries.wait_for_tile()[ROWS * self._me : ROWS * self._me + ROWS, : self._depth]
        if tiling.queries_in_registers:
            query = nv.load_matrix(nv.Layout.accumulator(ROWS, self._depth), query)
            queries.release()

        key = keys.wait_for_tile()
        scores = self._scores(query, key[: tiling.last_keys], work, work.start, work.steps == 1)
        scores = self._within_window(scores, work, work.start, is_first=True)
        softmax = Softmax(scores, self._problem.scoring.unit)
        if work.steps > 1:
            key = keys.wait_for_tile()
        finished = self._wait_for_sums()
        self._weights = softmax.weigh(scores - softmax.maximum, 0.0).astype(dtype)
        self._write(finished)
        self._has_sums = False

        if tiling.last_keys is not None:  # apart, since its PV is narrow
            key = self._step(query, key, softmax, work, 1)
        for step in nv.range(1 if tiling.last_keys is None else 2, work.steps, unroll=1):
            key = self._step(query, key, softmax, work, step)
        self._close(softmax, work)

    def _step(
        self,
        query: nv.Tile | nv.Fragment,
        key: nv.Tile,
        softmax: Softmax,
        work: Work,
        step: nv.Integer,
    ) -> nv.Tile:
        """Any but the first. It returns the next one's keys."""
        start = work.start - step * self._tiling.keys
        scores = self._scores(query, key, work, start, step + 1 == work.steps)
        scores, self._has_sums = self._within_window(scores, work, start, is_first=False), True
        outgrown, maximum = softmax.is_outgrown(scores), softmax.maximum
        if step + 1 < work.steps:  # here, while the PV is in flight anyway
            key = self._streams.keys.wait_for_tile()
        so_far = self._wait_for_sums()
        if outgrown:
            self._sums.assign(so_far * softmax.raise_maximum(scores))
            # Subtracted before the scaling, a maximum of any size leaves exactly zero.
            scores = scores - softmax.maximum
            maximum = nv.Fragment.full(maximum.layout, 0, nv.f32)
        self._weights = softmax.weigh(scores, maximum).astype(self._weights.dtype)
        return key

    def finish(self) -> None:
        self._add_values()
        self._write(self._wait_for_sums())
        self._writer.drain()
        if self._me == 0:
            self._order.take()  # the last consumer has passed on once more
