"""The backward kernel: a block holds a tile of keys and values, and the queries stream past it.

Scores are computed transposed, as keys by queries. The weights and the scores' gradients are then
the left operands of dV and dK as they lie in the registers, and only dQ reads shared memory's.
"""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.backward import gradients, statistics
from nvdsl.kernels.flash.backward.batches import PackedBatch
from nvdsl.kernels.flash.backward.loads import Loads
from nvdsl.kernels.flash.backward.problem import DELTA, LSE, REMAINDER, Problem, Workspace, own_run
from nvdsl.kernels.flash.backward.schedule import Board, Job, Schedule
from nvdsl.kernels.flash.backward.tiling import CONSUMERS, ROWS, RUN, Tiling
from nvdsl.kernels.flash.scores import LOG2_E, column_offsets
from nvdsl.kernels.flash.sequences import LONGEST, Sequence, as_i32, matrix_of
from nvdsl.kernels.flash.streams import padded

_WGMMA_K = 16
_THREADS = nv.WARP_GROUP_SIZE


class _Block:
    """The roles of a block. Make it at the kernel's top level."""

    def __init__(
        self,
        problem: Problem,
        tiling: Tiling,
        workspace: Workspace,
        schedule: Schedule,
        maps: dict[str, nv.TMA],
    ) -> None:
        self.problem, self.tiling, self.workspace, self.schedule = (
            problem,
            tiling,
            workspace,
            schedule,
        )
        self.maps = maps
        clears = isinstance(problem.batch, PackedBatch)
        self.keys = Loads("keys", 1, [maps["k"]], clears)
        self.values = Loads("values", 1, [maps["v"]], clears)
        self.queries = Loads("queries", tiling.stages, [maps["q"], maps["d_out"]], clears)
        # Queries by keys, with a panel for each consumer. dK and dV leave through it too.
        self.slots = 1 if tiling.is_wide else 2
        shape = (self.slots, max(tiling.queries, ROWS), CONSUMERS * ROWS)
        self.d_scores = nv.shared_tile(shape, problem.q.dtype, name="dS")
        self.shares = nv.shared((CONSUMERS, *workspace.box), nv.f32, name="dQ")
        stage = padded(workspace.kinds * tiling.queries, 32)
        self._statistics = nv.shared((tiling.stages, stage), nv.f32, name="statistics")
        self.filled, self.sent = (nv.Mbarriers(CONSUMERS, name=x) for x in ("filled", "sent"))
        if nv.thread_rank() == 0:
            for consumer in range(CONSUMERS):
                self.filled[consumer].init(_THREADS)
                self.sent[consumer].init(1)
        self.board = Board(problem, readers=CONSUMERS * (_THREADS + 1) + self.keys.threads)
        self._steps = nv.local((), nv.i32)
        self._steps[()] = 0

    def statistics(self, stage: nv.Integer) -> nv.Array:
        kinds = self.workspace.kinds
        return self._statistics[stage, : kinds * self.tiling.queries].reshape(kinds, -1)

    def next_parity(self) -> nv.Integer:
        parity = self._steps[()]
        self._steps[()] = parity ^ 1
        return parity

    def load_queries(self, job: Job) -> None:
        problem, sequence = self.problem, job.sequence

        def load(head: nv.Integer, tile: nv.Integer) -> None:
            top = sequence.query_start + tile * self.tiling.queries
            stage = self.queries.ring.acquire()
            entry = self.workspace.entry(job.matrix, head, job.first_slot + tile)
            if self.queries.leads():
                self.maps["statistics"].load(self.statistics(stage.index), stage, at=(entry, 0, 0))
            matrices = matrix_of(problem.q, job.matrix), job.matrix
            corners = [(matrix, head, top, 0) for matrix in matrices]
            self.queries.fill(stage, corners, sequence.query_start + sequence.queries - top)

        self.schedule.walk(job, load)

    def load_keys(self, job: Job) -> None:
        if job.steps > 0:
            key = job.key_tile * self.tiling.keys
            top, rows = job.sequence.key_start + key, job.sequence.keys - key
            for loads, array in ((self.values, self.problem.v), (self.keys, self.problem.k)):
                head = self.schedule.head_of(array, job)
                loads.fill(
                    loads.ring.acquire(), [(matrix_of(array, job.matrix), head, top, 0)], rows
                )

    def add_shares(self, consumer: nv.Integer, job: Job) -> None:
        """Add a consumer's shares of dQ to their sums, each after the tile of keys before."""
        turns, tma, share = self.workspace.turns, self.maps["sums"], self.shares[consumer]

        def add(head: nv.Integer, tile: nv.Integer) -> None:
            place = self.workspace.entry(job.matrix, head, job.first_slot + tile), consumer
            follows = tile < job.shared
            if follows:
                while nv.atomic_load(turns, place) != job.key_tile:
                    pass
                nv.fence_proxy("global")
            self.filled[consumer].try_wait(self.next_parity())
            if follows:
                tma.store(share, at=(*place, 0, 0), reduce="add")
            else:
                tma.store(share, at=(*place, 0, 0))
            nv.commit_stores()
            nv.wait_stores()
            self.sent[consumer].arrive()
            nv.wait_stores(written=True)
            nv.fence_proxy("global")
            nv.atomic_store(turns, place, job.key_tile + 1)

        self.schedule.walk(job, add)

    def produce(self) -> None:
        """A warp deals the jobs and loads the queries, one loads the keys, and two add to dQ."""
        warp, by_warp = nv.warp_id(), self.queries.clears
        if warp >= 2:
            if nv.elect("warp"):
                self.board.each(lambda job: self.add_shares(warp - 2, job))
        elif by_warp or nv.elect("warp"):
            if warp == 0:
                self.schedule.deal(self.workspace.tickets, self.board, self.load_queries, by_warp)
            else:
                self.board.each(self.load_keys)

    def hidden(
        self, scores: nv.Fragment, sequence: Sequence, key: nv.Integer, query: nv.Integer
    ) -> nv.Fragment:
        """Hide the keys outside the window, and past the end. Only edge tiles pay."""
        _, _, left, right = self.problem.scoring.rule
        lined_up = key - sequence.shift - query  # the column of the first key's own query
        is_edge = key + ROWS > sequence.keys
        if right is not None:
            is_edge |= lined_up + ROWS - 1 > right
        if is_edge:
            (first, offsets), rows = column_offsets(scores), scores.indices(0)
            if right is None:
                scores = nv.where(key + rows < sequence.keys, scores, -math.inf)
            else:
                low = nv.where(
                    key + rows < sequence.keys, rows + (lined_up - right - first), LONGEST
                )
                scores = nv.where(offsets >= low, scores, -math.inf)
        if left is not None and lined_up + left < self.tiling.queries - 1:
            (first, offsets), rows = column_offsets(scores), scores.indices(0)
            scores = nv.where(offsets <= rows + (lined_up + left - first), scores, -math.inf)
        return scores

    def weigh(
        self,
        scores: nv.Fragment,
        lse: nv.Fragment,
        known,
        mask: nv.Fragment | None,
        *place: nv.Integer,
    ) -> nv.Fragment:
        unit = self.problem.scoring.unit
        if mask is not None and mask.dtype is not nv.bool_:
            logits = self.hidden(nv.fma(scores, unit, mask.astype(nv.f32)), *place)
            return nv.exp2(
                nv.fma(logits - lse, LOG2_E, -statistics.load(known[REMAINDER])), fast=True
            )
        scores = self.hidden(scores if mask is None else nv.where(mask, scores, -math.inf), *place)
        return nv.exp2(nv.fma(scores, unit * LOG2_E, -lse), fast=True)

    def consume(self, me: nv.Integer, dk: nv.Array, dv: nv.Array, mask: masks.Bias | None) -> None:
        problem, tiling, dtype = self.problem, self.tiling, self.problem.q.dtype
        depth, value_depth = (padded(int(x.shape[3]), _WGMMA_K) for x in (dk, dv))
        width = min(tiling.columns, 128)
        top, left = (0, me * width) if tiling.is_wide else (me * ROWS, 0)
        (share_left, share_top), (share_columns, share_rows) = tiling.share_corner(me), tiling.share
        key_tile = self.keys.tiles[0][0]
        own_keys, own_values = (x.tiles[0][0, top : top + ROWS] for x in (self.keys, self.values))
        layout = nv.Layout.accumulator(ROWS, tiling.queries)
        stored = None if tiling.is_wide else nv.NamedBarrier(CONSUMERS * _THREADS, count=4)
        pp = tiling.ping_pong
        order = nv.PingPong(me, CONSUMERS) if pp else None

        job = self.board.read()
        while job.steps >= 0:
            sequence, key = job.sequence, job.key_tile * tiling.keys + top
            d_keys, d_values = nv.accumulator((ROWS, width)), nv.accumulator((ROWS, width))
            head, tile = job.unit * self.schedule.group, job.last
            if job.steps > 0:
                self.values.ring.wait()
                self.keys.ring.wait()
            for remaining in nv.range(job.steps, 0, -1, unroll=1):
                query, given = tile * tiling.queries, None
                if mask is not None:
                    given = mask.load(layout.transposed(), (job.matrix, head, query, key)).T
                stage, parity = self.queries.ring.wait(), self.next_parity()
                queries, d_out = (tiles[stage] for tiles in self.queries.tiles)
                if pp == 1:
                    order.take()
                products = nv.matmul_async(own_keys[:, :depth], queries[:, :depth].T)
                d_weights = nv.matmul_async(own_values[:, :value_depth], d_out[:, :value_depth].T)
                if pp == 1:
                    order.pass_on()
                lse = statistics.load(self.statistics(stage)[LSE])
                scores = problem.scoring.scores(products.wait(1))
                slopes = weights = self.weigh(
                    scores, lse, self.statistics(stage), given, sequence, key, query
                )
                if problem.scoring.rule.softcap is not None:
                    slopes = weights * nv.fma(scores, -scores, 1)
                if tiling.split:
                    slopes = slopes.pinned()
                    if problem.scoring.rule.softcap is None:
                        weights = slopes
                    self.sent[me].try_wait(parity ^ 1)
                if tiling.early:
                    d_values.mma(weights.astype(dtype), d_out[:, left : left + width])
                centred = d_weights.wait(int(tiling.early))
                centred += statistics.load(self.statistics(stage)[DELTA])
                d_scores = (slopes * centred).astype(dtype)
                slot = self.d_scores[parity % self.slots, : tiling.queries]
                own = slot[:, ROWS * me : ROWS * me + ROWS]
                for c in tiling.order:
                    if c == "v":
                        d_values.mma(weights.astype(dtype), d_out[:, left : left + width])
                    elif c == "k":
                        d_keys.mma(d_scores, queries[:, left : left + width])
                    elif c == "t":
                        d_scores.store(own.T)
                    elif c in "sf":
                        if c == "s":
                            d_scores.store(own.T)
                        nv.fence_proxy("shared")
                        if stored is not None:
                            stored[2 * parity + me].arrive()
                    else:
                        if stored is None:
                            nv.sync_warpgroup()
                        else:
                            stored[2 * parity + 1 - me].sync()
                        d_queries = nv.matmul_async(
                            key_tile[:, share_left : share_left + share_columns].T,
                            (own if tiling.is_wide else slot)[share_top : share_top + share_rows].T,
                        )
                if remaining == 1:
                    self.values.ring.release()
                if not tiling.split:
                    self.sent[me].try_wait(parity ^ 1)
                values = d_queries.wait(len(tiling.order) - 1 - tiling.order.index("q")).registers()
                if remaining == 1:
                    self.keys.ring.release()
                for run in range(tiling.share_runs):
                    own_run(self.shares[me], run)[:] = nv.vector(
                        values[RUN * run : RUN * run + RUN]
                    )
                nv.fence_proxy("shared")
                self.filled[me].arrive()
                nv.wait_wgmma()
                self.queries.ring.release()
                head, tile = self.schedule.following(job, head, tile)

            # The other consumer has finished with the slot that the next step will take.
            staged = self.d_scores[
                self._steps[()] % self.slots, :ROWS, ROWS * me : ROWS * me + ROWS
            ]
            at, end = (sequence.key_start + key, left), sequence.key_start + sequence.keys
            gradients.write(d_values.wait(), staged, dv[job.matrix, job.unit], at, end)
            gradients.write(d_keys * problem.scale, staged, dk[job.matrix, job.unit], at, end)
            nv.sync_warpgroup()
            job = self.board.read()
        if pp and me == 0:
            order.take()  # the other has passed on once more


def launch(
    problem: Problem,
    workspace: Workspace,
    tiling: Tiling,
    dk: nv.Array,
    dv: nv.Array,
    multiprocessors: int,
    mask_has_keys: bool,
) -> None:
    """`dk` and `dv` have every matrix, and a head for each run of heads that one job serves."""
    schedule = Schedule(
        problem, tiling, as_i32(problem.out.shape[1] // dk.shape[1]), multiprocessors
    )
    maps = {
        "q": nv.TMA.tiled(problem.q, (tiling.queries, tiling.columns)),
        "d_out": nv.TMA.tiled(problem.d_out, (tiling.queries, tiling.columns)),
        "k": nv.TMA.tiled(problem.k, (tiling.keys, tiling.columns)),
        "v": nv.TMA.tiled(problem.v, (tiling.keys, tiling.columns)),
        "statistics": nv.TMA((1, workspace.kinds, tiling.queries), workspace.statistics),
        "sums": nv.TMA((1, 1, *workspace.box), workspace.sums),
    }
    mask = None
    if problem.mask is not None:
        mask = masks.Bias(problem.mask, problem.q.shape[2], problem.k.shape[2], mask_has_keys)
    few, many = nv.split_registers(CONSUMERS, producer=24)

    @nv.kernel(grid=schedule.grid, block=_THREADS * (1 + CONSUMERS), early_launch=True)
    def attend_backward() -> None:
        if nv.thread_rank() == 32:
            for tma in maps.values():
                tma.prefetch()
        block = _Block(problem, tiling, workspace, schedule, maps)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        with nv.Warpgroup(0, register_size=few, name="producer"):
            block.produce()
        with nv.Warpgroup(_THREADS, register_size=many, count=CONSUMERS) as consumer:
            block.consume(consumer.index, dk, dv, mask)

    attend_backward()
