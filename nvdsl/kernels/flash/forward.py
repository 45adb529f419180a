"""The kernel for many queries: producers that stream Q, K and V, and consumers in ping-pong."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.consumer import Consumer, Operands
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.results import WARP_ROWS, Writer, clear_padding
from nvdsl.kernels.flash.schedule import ForwardSchedule, Work, WorkList
from nvdsl.kernels.flash.sequences import Dense, Packed, Paged
from nvdsl.kernels.flash.streams import Corner, OperandPipeline, Source, padded
from nvdsl.kernels.flash.tilings import ForwardTiling

_RESULT_COLUMNS = 128  # that leave through shared memory at a time


class _ForwardBlock:
    """The roles of a block. Make it at the kernel's top level."""

    def __init__(self, problem: Problem, tiling: ForwardTiling, sources: list[Source]) -> None:
        self.problem, self.tiling = problem, tiling
        sequences, consumers = problem.sequences, tiling.consumers
        self.queries = OperandPipeline(
            *({"queries": sources[0]}, tiling.query_stages, consumers),
            clears=isinstance(sequences, Packed),
            release_by="warp" if tiling.queries_in_registers else "warpgroup",
        )
        self.keys = OperandPipeline({"keys": sources[1]}, tiling.stages, consumers)
        is_ragged = not isinstance(sequences, Dense)
        self.values = OperandPipeline(
            {"values": sources[2]}, tiling.stages, consumers, clears=is_ragged
        )
        loaders = self.queries.threads + self.values.threads
        self.board = WorkList(sequences, readers=consumers * nv.WARP_GROUP_SIZE + loaders)

    def load_steps(self, stream: OperandPipeline, work: Work) -> None:
        """Keys go from last to first, so that the tile which passes their end comes first."""
        head, sequence = stream.source.head_for(work.head), work.sequence
        for step in nv.range(work.steps, unroll=1):
            start = work.start - step * self.tiling.keys
            corner = (work.batch, head, sequence.key_start + start)
            stream.load_rows(stream.acquire(), corner, sequence.keys - start)

    def load_queries(self) -> None:
        stream, tiling = self.queries, self.tiling
        waits_for_last_step = tiling.query_stages == 1 and not tiling.queries_in_registers

        def corner(work: Work) -> Corner:
            return work.batch, work.head, work.sequence.query_start + work.top

        work = self.board.read()
        while work.steps > 0:
            stream.load_rows(stream.acquire(), corner(work), work.sequence.queries - work.top)
            work = self.board.read()
            if waits_for_last_step and work.steps > 0 and stream.leads():
                stream.source.prefetch(corner(work))

    def produce(self, schedule: ForwardSchedule, jobs: nv.Scheduler) -> None:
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
                self.load_queries()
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
        streams = Operands(self.queries, self.keys, self.values)
        writer = Writer(self.problem, out_tma, me, self.tiling.consumers)
        consumer = Consumer(self.problem, self.tiling, streams, mask, writer, me)
        work = self.board.read()
        while work.steps > 0:
            consumer.attend(work)
            work = self.board.read()
        consumer.finish()


def launch(
    problem: Problem, tiling: ForwardTiling, multiprocessors: int, mask_has_keys: bool = True
) -> None:
    q, k, v, out = problem[:4]
    rows, width, consumers = tiling.rows, tiling.keys, tiling.consumers
    pages = problem.sequences if isinstance(problem.sequences, Paged) else None
    shape = (rows, padded(q.shape[3]))
    sources = [Source(q, shape, q.shape[1], together=tiling.heads, height=tiling.queries)]
    sources += [Source(x, (width, padded(x.shape[3])), q.shape[1], pages) for x in (k, v)]
    columns = min(_RESULT_COLUMNS, padded(out.shape[3]))
    out_tma = nv.TMA.tiled(out, (WARP_ROWS, columns))

    alignment = 1 if pages is None else sources[1].box_rows
    mask: masks.Bias | masks.Bits | None = None
    if problem.mask is not None and masks.is_additive(problem.mask):
        mask = masks.Bias(problem.mask, out.shape[2], k.shape[2], mask_has_keys)
        alignment = 2  # for its loads of pairs
    elif problem.mask is not None:
        mask, alignment = masks.Bits(problem.mask, k.shape[2], width), width
    schedule = ForwardSchedule(problem, tiling, alignment, multiprocessors)
    few, many = nv.split_registers(consumers, 24 if isinstance(problem.sequences, Dense) else 32)

    @nv.kernel(grid=schedule.grid, block=nv.WARP_GROUP_SIZE * (1 + consumers), early_launch=True)
    def attend() -> None:
        if nv.thread_rank() == 32:
            for source in sources:
                source.tma.prefetch()
        block, jobs = _ForwardBlock(problem, tiling, sources), schedule.open()
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        with nv.Warpgroup(0, register_size=few, name="producer"):
            block.produce(schedule, jobs)
        with nv.Warpgroup(nv.WARP_GROUP_SIZE, register_size=many, count=consumers) as consumer:
            block.consume(consumer.index, out_tma, mask)

    attend()
