"""A block of the backward kernel: its shared memory, and the warps that fill and empty it."""

from __future__ import annotations

from functools import partial

import nvdsl as nv
from nvdsl.kernels.flash.backward.batches import PackedBatch
from nvdsl.kernels.flash.backward.problem import BackwardProblem, BackwardWorkspace
from nvdsl.kernels.flash.backward.schedule import BackwardSchedule, Job, Jobs
from nvdsl.kernels.flash.backward.tiling import CONSUMERS, ROWS, BackwardTiling
from nvdsl.kernels.flash.streams import OperandPipeline, Source, padded

_BOX_ALIGNMENT = 32  # f32 elements


class BackwardBlock:
    """Make it at the kernel's top level."""

    def __init__(
        self,
        problem: BackwardProblem,
        tiling: BackwardTiling,
        workspace: BackwardWorkspace,
        schedule: BackwardSchedule,
        sources: dict[str, Source],
        maps: dict[str, nv.TMA],
    ) -> None:
        self.problem, self.tiling, self.schedule = problem, tiling, schedule
        self._workspace, self._maps = workspace, maps
        clears = isinstance(problem.batch, PackedBatch)

        def stream(stages: int, *names: str) -> OperandPipeline:
            """A release needs no fence, as the consumers pass one after their last read."""
            own = {name: sources[name] for name in names}
            return OperandPipeline(own, stages, CONSUMERS, clears=clears, fences=False)

        self.keys, self.values = stream(1, "k"), stream(1, "v")
        self.queries = stream(2, "q", "d_out")
        self._numbers, _ = schedule.scheduler.open(followers=0, by_warp=clears)
        # Queries by keys, with a panel for each consumer. dK and dV leave through it too.
        shape = (1 if tiling.is_wide else 2, max(tiling.queries, ROWS), CONSUMERS * ROWS)
        self.d_scores = nv.shared_tile(shape, problem.q.dtype, name="dS")
        self.shares = nv.shared((CONSUMERS, *workspace.box), nv.f32, name="dQ")
        stage = padded(workspace.kinds * tiling.queries, _BOX_ALIGNMENT)
        self._statistics = nv.shared((self.queries.stages, stage), nv.f32, name="statistics")
        self.filled, self.sent = (nv.Mbarriers(CONSUMERS, name=x) for x in ("filled", "sent"))
        if nv.thread_rank() == 0:
            for consumer in range(CONSUMERS):
                self.filled[consumer].init(nv.WARP_GROUP_SIZE)
                self.sent[consumer].init(1)
        readers = CONSUMERS * (nv.WARP_GROUP_SIZE + 1) + self.keys.threads
        self.jobs = Jobs(problem, readers, workspace.is_staggered)
        self._parity = nv.local((), nv.i32)
        self._parity[()] = 0

    def statistics(self, stage: nv.Integer) -> nv.Array:
        kinds = self._workspace.kinds
        return self._statistics[stage, : kinds * self.tiling.queries].reshape(kinds, -1)

    def parity(self) -> nv.Integer:
        """Of the number of steps that this thread has begun."""
        return self._parity[()]

    def begin_step(self) -> nv.Integer:
        parity = self._parity[()]
        self._parity[()] = parity ^ 1
        return parity

    def produce(self) -> None:
        """A warp deals the jobs and loads the queries, one loads the keys, and two add to dQ."""
        warp, by_warp = nv.warp_id(), self.queries.clears
        if warp >= 2:
            for consumer in range(CONSUMERS):  # apart, so that their addresses take no registers
                if warp == 2 + consumer and nv.elect("warp"):
                    self.jobs.each(partial(self._add_shares, consumer))
        elif by_warp or nv.elect("warp"):
            if warp == 0:
                self.schedule.deal(self._numbers, self.jobs, self._load_queries, by_warp)
            else:
                self.jobs.each(self._load_keys)

    def _load_queries(self, job: Job) -> None:
        sequence = job.sequence

        def load(head: nv.Integer, tile: nv.Integer) -> None:
            query, stage = tile * self.tiling.queries, self.queries.acquire()
            entry = self._workspace.entry(job.matrix, head, job.first_slot + tile)
            if self.queries.leads():
                self._maps["statistics"].load(self.statistics(stage.index), stage, at=(entry, 0, 0))
            corner = (job.matrix, head, sequence.query_start + query)
            self.queries.load_rows(stage, corner, sequence.queries - query)

        self.schedule.walk(job, load)

    def _load_keys(self, job: Job) -> None:
        if job.steps > 0:
            key, sequence = job.key_tile * self.tiling.keys, job.sequence
            for stream in (self.values, self.keys):
                corner = (job.matrix, stream.source.head_for(job.unit), sequence.key_start + key)
                stream.load_rows(stream.acquire(), corner, sequence.keys - key)

    def _add_shares(self, consumer: int, job: Job) -> None:
        """Add a consumer's shares of dQ to their sums, each after the tile of keys before."""
        semaphores, tma, share = (
            self._workspace.semaphores,
            self._maps["sums"],
            self.shares[consumer],
        )

        def add(head: nv.Integer, tile: nv.Integer) -> None:
            own, follows = consumer, tile < job.shared if job.detour is None else job.key_tile > 0
            if job.detour is not None and tile < job.detour.end:
                own, follows = consumer + CONSUMERS, tile < job.detour.shared
            place = self._workspace.entry(job.matrix, head, job.first_slot + tile), own
            if follows:
                while nv.atomic_load(semaphores, place) != job.key_tile:
                    pass
                nv.fence_proxy("global")
            self.filled[consumer].try_wait(self.begin_step())
            nv.fence_proxy("shared")  # here, since the consumer would wait long for its own
            if follows:
                tma.store(share, at=(*place, 0, 0), reduce="add")
            else:
                tma.store(share, at=(*place, 0, 0))
            nv.commit_stores()
            nv.wait_stores()
            self.sent[consumer].arrive()
            nv.wait_stores(written=True)
            nv.fence_proxy("global")
            nv.atomic_store(semaphores, place, job.key_tile + 1)

        self.schedule.walk(job, add)
