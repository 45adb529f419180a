"""A consumer of the backward kernel: five products for each tile of queries.

Scores are computed transposed, as keys by queries. The weights and the scores' gradients are then
the left operands of dV and dK as they lie in the registers, and only dQ reads shared memory's.
"""

from __future__ import annotations

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.backward import gradients, statistics
from nvdsl.kernels.flash.backward.block import BackwardBlock
from nvdsl.kernels.flash.backward.problem import DELTA, LSE, store_runs
from nvdsl.kernels.flash.backward.schedule import Job
from nvdsl.kernels.flash.backward.tiling import CONSUMERS, ROWS
from nvdsl.kernels.flash.backward.weights import hide_edges, logarithms
from nvdsl.kernels.flash.streams import padded

_WGMMA_K = 16


class BackwardConsumer:
    """It has 64 of the block's keys from `top` on, and the `columns` of their gradients."""

    def __init__(self, block: BackwardBlock, me: nv.Integer, mask: masks.Bias | None) -> None:
        self.block, self.me, self.mask, tiling = block, me, mask, block.tiling
        self.width = min(tiling.columns, 128)
        self.top: nv.Integer = 0 if tiling.is_wide else me * ROWS
        left = me * self.width if tiling.is_wide else 0
        self.columns = slice(left, left + self.width)
        self.panel = slice(ROWS * me, ROWS * me + ROWS)  # of the tiles of dS
        if not tiling.is_wide:  # one for each consumer and each of those tiles
            self.stored = nv.NamedBarrier(CONSUMERS * nv.WARP_GROUP_SIZE, count=2 * CONSUMERS)

    def run(self, job: Job, dk: nv.Array, dv: nv.Array) -> None:
        block, sequence = self.block, job.sequence
        key = job.key_tile * block.tiling.keys + self.top
        d_keys, d_values = (nv.accumulator((ROWS, self.width)) for _ in range(2))
        head, tile = block.schedule.first_step(job)
        if job.steps > 0:
            block.values.wait()
            block.keys.wait()
        for remaining in nv.range(job.steps, 0, -1, unroll=1):
            corner = (job.matrix, head, tile * block.tiling.queries, key)
            self._step(job, corner, d_keys, d_values, is_last=remaining == 1)
            head, tile = block.schedule.next_step(job, head, tile)

        # The other consumer has finished with the tile of dS that the next step will take.
        staged = self._d_scores(block.parity())[:ROWS, self.panel]
        at, end = (sequence.key_start + key, self.columns.start), sequence.key_start + sequence.keys
        gradients.write(d_values.wait(), staged, dv[job.matrix, job.unit], at, end)
        gradients.write(d_keys * block.problem.scale, staged, dk[job.matrix, job.unit], at, end)
        nv.sync_warpgroup()

    def _d_scores(self, parity: nv.Integer) -> nv.Tile:
        return self.block.d_scores[parity % self.block.d_scores.shape[0]]

    def _step(
        self,
        job: Job,
        corner: tuple[nv.Integer, nv.Integer, nv.Integer, nv.Integer],
        d_keys: nv.Accumulator,
        d_values: nv.Accumulator,
        is_last: nv.Boolean,
    ) -> None:
        block, me, (_, _, query, key) = self.block, self.me, corner
        problem, tiling = block.problem, block.tiling
        scoring, dtype, given = problem.scoring, problem.q.dtype, None
        if self.mask is not None:
            layout = nv.Layout.accumulator(ROWS, tiling.queries)
            given = self.mask.load(layout.transposed(), corner).T
        stage, parity = block.queries.wait(), block.begin_step()
        queries, d_out = (tiles[stage] for tiles in block.queries.tiles)
        # Pinned, so that the descriptors are not hoisted, which would use up the uniform registers.
        zero = nv.vector([nv.const(0, nv.i32)]).pinned()[0]
        keys, values = (stream.tiles[0][zero] for stream in (block.keys, block.values))

        # Loaded first, since a load waits for as long as the multiplies read shared memory.
        known = block.statistics(stage)
        lse = statistics.load(known[LSE]).pinned()
        products = self._start_product(keys, queries, problem.k)
        d_weights = self._start_product(values, d_out, problem.v)
        scores = scoring.scores(products.wait(pending=1))
        logs = logarithms(scores, scoring.unit, lse, known, given)
        slopes = weights = nv.exp2(
            hide_edges(logs, scoring.rule, job.sequence, key, query), fast=True
        )
        if scoring.rule.softcap is not None:
            slopes = weights * nv.fma(scores, -scores, 1)
            weights = weights.astype(dtype)  # now, to free their registers
        # Computed before this wait, the exponentials overlap the second product. Without it,
        # ptxas would put them after the wait for that.
        slopes = slopes.pinned()
        if scoring.rule.softcap is None:
            weights = slopes
        block.sent[me].try_wait(parity ^ 1)
        d_scores = (slopes * (d_weights.wait() + statistics.load(known[DELTA]))).astype(dtype)

        d_values.mma(weights.astype(dtype), d_out[:, self.columns], commit=False)
        d_scores.store(self._d_scores(parity)[: tiling.queries, self.panel].T)
        nv.fence_proxy("shared")
        if not tiling.is_wide:
            self.stored[CONSUMERS * parity + me].arrive()
        d_keys.mma(d_scores, queries[:, self.columns])
        share = self._start_share(keys, parity)
        if is_last:
            block.values.release()
        nv.wait_wgmma(pending=1)
        block.queries.release()

        sums = share.wait()
        if is_last:
            block.keys.release()
        store_runs(sums, block.shares[me])
        block.filled[me].arrive()

    def _start_product(self, held: nv.Tile, streamed: nv.Tile, array: nv.Array) -> nv.Accumulator:
        """Of this consumer's rows of `held`, which came from `array`, with the streamed rows."""
        depth = padded(int(array.shape[3]), _WGMMA_K)
        return nv.matmul_async(held[self.top : self.top + ROWS, :depth], streamed[:, :depth].T)

    def _start_share(self, keys: nv.Tile, parity: nv.Integer) -> nv.Accumulator:
        """This consumer's share of dQ, transposed, once dS is there for all the block's keys."""
        tiling, d_scores = self.block.tiling, self._d_scores(parity)
        if tiling.is_wide:
            nv.sync_warpgroup()
            d_scores = d_scores[:, self.panel]
        else:
            self.stored[CONSUMERS * parity + 1 - self.me].sync()
        (left, top), (columns, rows) = tiling.share_corner(self.me), tiling.share
        return nv.matmul_async(keys[:, left : left + columns].T, d_scores[top : top + rows].T)
