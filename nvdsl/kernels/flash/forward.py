"""The kernel for many queries: producers that stream Q, K and V, and consumers in ping-pong."""

from __future__ import annotations

from dataclasses import dataclass

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.results import WARP_ROWS, Place, Writer, clear_padding
from nvdsl.kernels.flash.schedule import Board, Schedule, Work
from nvdsl.kernels.flash.sequences import Dense, Packed, Paged, matrix_of
from nvdsl.kernels.flash.softmax import ROWS, Softmax, log_sum_exp, reciprocal
from nvdsl.kernels.flash.streams import Source, Stream, padded

_WGMMA_K = 16
_RESULT_COLUMNS = 128  # that leave through shared memory at a time


@dataclass(frozen=True)
class Tiling:
    """A block multiplies 64 queries for each of its `consumers` by `keys` keys at a time."""

    keys: int
    consumers: int = 2
    queries_in_registers: bool = True
    query_stages: int = 1
    stages: int = 2  # of K, and of V
    producer: int = 32
    early_exp: bool = True


class _Block:
    """The roles of a block. Make it at the kernel's top level."""

    def __init__(self, problem: Problem, tiling: Tiling, sources: list[Source]) -> None:
        self.problem, self.tiling = problem, tiling
        sequences, consumers = problem.sequences, tiling.consumers
        self.queries = Stream(
            *("queries", sources[0], tiling.query_stages, consumers),
            clears=isinstance(sequences, Packed),
            release_by="warp" if tiling.queries_in_registers else "warpgroup",
        )
        self.keys = Stream("keys", sources[1], tiling.stages, consumers)
        is_ragged = not isinstance(sequences, Dense)
        self.values = Stream("values", sources[2], tiling.stages, consumers, clears=is_ragged)
        loaders = self.queries.threads + self.values.threads
        self.board = Board(sequences, readers=consumers * nv.WARP_GROUP_SIZE + loaders)

    def load_steps(self, stream: Stream, work: Work) -> None:
        """Keys go from last to first, so that the tile which passes their end comes first."""
        head, sequence = stream.source.head_for(work.head), work.sequence
        for step in nv.range(work.steps, unroll=1):
            start = work.start - step * self.tiling.keys
            stream.load((work.batch, head, sequence.key_start + start), sequence.keys - start)

    def produce(self, schedule: Schedule, jobs: nv.Scheduler) -> None:
        """A warp for each array, so that none waits behind another's pipeline."""

        def take(work: Work) -> None:
            self.board.post(work)
            self.load_steps(self.keys, work)

        if nv.warp_id() == 0:
            if nv.elect("warp"):
                schedule.deal(jobs, take)
                self.board.close()
        elif nv.warp_id() == 1:
            if self.queries.clears or nv.elect("warp"):
                work = self.board.read()
                while work.steps > 0:
                    corner = (work.batch, work.head, work.sequence.query_start + work.top)
                    self.queries.load(corner, work.sequence.queries - work.top)
                    work = self.board.read()
        elif nv.warp_id() == 2:
            if self.values.clears or nv.elect("warp"):
                self.values.load_zeros()  # for the first step, which has no weights yet
                work = self.board.read()
                while work.steps > 0:
                    self.load_steps(self.values, work)
                    work = self.board.read()
        elif isinstance(self.problem.sequences, Packed):
            clear_padding(self.problem, self.problem.sequences.used_rows())

    def consume(
        self, me: nv.Integer, out_tma: nv.TMA, mask: masks.Bias | masks.Bits | None
    ) -> None:
        problem, tiling, queries = self.problem, self.tiling, self.queries
        scoring, out, width = problem.scoring, problem.out, tiling.keys
        depth, dv = padded(int(problem.q.shape[3]), _WGMMA_K), int(out.shape[3])
        writer = Writer(problem, out_tma, me, tiling.consumers)
        order, layout = nv.PingPong(me, tiling.consumers), nv.Layout.accumulator(ROWS, width)
        sums, weights = nv.accumulator((ROWS, dv)), nv.Fragment.full(layout, 0, out.dtype)
        normaliser = nv.Fragment.full(layout.reduced(1), 0, nv.f32)
        unwritten, has_sums = Place(0, 0, 0, 0), True

        def next_scores(
            query: nv.Tile | nv.Fragment, key, at: tuple[nv.Integer, ...]
        ) -> nv.Fragment:
            """Also starts to add the values of the step before, by its weights."""
            given = None if mask is None else mask.load(layout, at)
            order.take()
            product = nv.matmul_async(query, key[:, :depth].T)
            sums.mma(weights, self.values.wait()[:, :dv], accumulate=has_sums)
            order.pass_on()
            products = product.wait(pending=1)
            self.keys.ring.release()
            scores = scoring.scores(products, given if isinstance(mask, masks.Bias) else None)
            return mask.hide(scores, given) if isinstance(mask, masks.Bits) else scores

        def hidden(scores: nv.Fragment, work: Work, start: nv.Integer, is_first: bool):
            """Only the tiles on the edges of the window pay for it."""
            first, keys = work.top + ROWS * me + work.sequence.shift, work.sequence.keys
            may_be_late = is_first or scoring.rule.right is not None
            if may_be_late and start + width > scoring.end_key(first, keys):
                scores = scoring.hide_late(scores, scores.indices(0) + first, start, keys)
            if scoring.rule.left is not None and start < scoring.first_key(first + ROWS - 1):
                scores = scoring.hide_early(scores, scores.indices(0) + first, start)
            return scores

        def wait_for_sums() -> nv.Fragment:
            result = sums.wait()
            self.values.ring.release()
            return result

        def write(result: nv.Fragment) -> None:
            if unwritten.rows > 0:
                writer.write(result * normaliser, unwritten)

        work = self.board.read()
        while work.steps > 0:
            top = work.top + ROWS * me
            query = queries.wait()[ROWS * me : ROWS * me + ROWS, :depth]
            if tiling.queries_in_registers:
                query = nv.load_matrix(nv.Layout.accumulator(ROWS, depth), query)
                queries.ring.release()

            # The first step of these queries is also the last step of those before.
            key = self.keys.wait()
            scores = next_scores(query, key, (work.batch, work.head, top, work.start))
            scores = hidden(scores, work, work.start, is_first=True)
            softmax = Softmax(scores, scoring.unit)
            first_weights = softmax.weigh(scores - softmax.maximum, 0.0)
            if tiling.early_exp:
                first_weights = first_weights.pinned()
                if work.steps > 1:
                    key = self.keys.wait()
            finished = wait_for_sums()
            weights = first_weights.astype(out.dtype)
            write(finished)
            has_sums = False

            for step in nv.range(1, work.steps, unroll=1):
                start = work.start - step * width
                if not tiling.early_exp:
                    key = self.keys.wait()
                scores = next_scores(query, key, (work.batch, work.head, top, start))
                scores, has_sums = hidden(scores, work, start, is_first=False), True
                outgrown, maximum = softmax.is_outgrown(scores), softmax.maximum
                zeros = nv.Fragment.full(maximum.layout, 0, nv.f32)
                if tiling.early_exp:
                    factor = zeros
                    if outgrown:
                        factor = softmax.raise_maximum(scores)
                        scores, maximum = scores - softmax.maximum, zeros
                    exps = softmax.weigh(scores, maximum).pinned()
                    if step + 1 < work.steps:
                        key = self.keys.wait()
                    so_far = wait_for_sums()
                    if outgrown:
                        sums.assign(so_far * factor)
                    weights = exps.astype(out.dtype)
                else:
                    so_far = wait_for_sums()
                    if outgrown:
                        sums.assign(so_far * softmax.raise_maximum(scores))
                        # Subtracted before the scaling, a maximum of any size leaves exactly zero.
                        scores, maximum = scores - softmax.maximum, zeros
                    weights = softmax.weigh(scores, maximum).astype(out.dtype)

            if not tiling.queries_in_registers:
                queries.ring.release()
            sequence, total = work.sequence, softmax.totals.sum()
            matrix, rows = matrix_of(out, work.batch), sequence.queries - top
            normaliser = reciprocal(total)
            unwritten = Place(matrix, work.head, sequence.query_start + top, rows)
            if problem.lse is not None:
                logs = log_sum_exp(softmax.maximum, total, scoring.unit)
                for row, log in zip(logs.indices(0).registers(), logs.registers(), strict=True):
                    if row < rows and nv.lane_id() % 4 == 0:
                        problem.lse[matrix, work.head, unwritten.top + row] = log
            work = self.board.read()

        sums.mma(weights, self.values.wait()[:, :dv], accumulate=has_sums)
        write(wait_for_sums())
        writer.drain()
        if me == 0:
            order.take()  # the last consumer has passed on once more


def launch(
    problem: Problem, tiling: Tiling, multiprocessors: int, mask_has_keys: bool = True
) -> None:
    q, k, v, out = problem[:4]
    rows, width, consumers = ROWS * tiling.consumers, tiling.keys, tiling.consumers
    pages = problem.sequences if isinstance(problem.sequences, Paged) else None
    sources = [Source(q, rows, q.shape[1]), *(Source(x, width, q.shape[1], pages) for x in (k, v))]
    columns = min(_RESULT_COLUMNS, padded(out.shape[3]))
    out_tma = nv.TMA.tiled(out, (WARP_ROWS, columns))

    alignment = 1 if pages is None else sources[1].box_rows
    mask: masks.Bias | masks.Bits | None = None
    if masks.is_additive(problem.mask):
        mask = masks.Bias(problem.mask, out.shape[2], k.shape[2], mask_has_keys)
        alignment = 2  # for its loads of pairs
    elif problem.mask is not None:
        mask, alignment = masks.Bits(problem.mask, k.shape[2], width), width
    schedule = Schedule(problem, (rows, width), alignment, multiprocessors)
    few, many = nv.split_registers(consumers, tiling.producer)

    @nv.kernel(grid=schedule.grid, block=nv.WARP_GROUP_SIZE * (1 + consumers), early_launch=True)
    def attend() -> None:
        if nv.thread_rank() == 32:
            for source in sources:
                source.tma.prefetch()
        block, jobs = _Block(problem, tiling, sources), schedule.open()
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        with nv.Warpgroup(0, register_size=few, name="producer"):
            block.produce(schedule, jobs)
        with nv.Warpgroup(nv.WARP_GROUP_SIZE, register_size=many, count=consumers) as consumer:
            block.consume(consumer.index, out_tma, mask)

    attend()
