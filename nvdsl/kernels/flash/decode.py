"""The kernel for few queries on many keys, whose time is that of reading the keys and values.

A block's rows are the queries of all the heads that share a KV head. Each warp, or pair of warps,
takes keys of its own, and meets the others only at the end of a sequence.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import nvdsl as nv
from nvdsl.kernels.flash import caches, masks
from nvdsl.kernels.flash.caches import LANES, MMA_K, CacheReader, Step
from nvdsl.kernels.flash.partials import EXTRA, RUN, Inbox, Partial, Workspace, merged
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.scores import LOG2_E
from nvdsl.kernels.flash.sequences import Paged, as_i32, matrix_of, unsigned_divmod
from nvdsl.kernels.flash.shares import KeyRange, Shares
from nvdsl.kernels.flash.softmax import NO_MAXIMUM
from nvdsl.kernels.flash.streams import padded
from nvdsl.kernels.flash.tilings import DecodeTiling

_BLOCKS_PER_SM = 2
_PARTS, _PART_STEPS = 32, 10  # a sequence has twice as many parts only if these would be longer
_MERGE_BYTES = 200_000  # what a block reads in the time that the merging kernel adds
_RAGGED_BYTES = 2**21  # for a block, beyond which lengths that may be unequal are evened out


class _Units:
    """A unit is what one block takes of a sequence: a tile of the rows of a `group` of heads."""

    def __init__(self, problem: Problem, group: nv.Integer, rows: int) -> None:
        heads, queries = map(as_i32, problem.out.shape[1:3])
        self.rows, self.count = queries * group, heads // group * nv.cdiv(queries * group, rows)
        self.group, self.groups = nv.Divisor.of(group), nv.Divisor.of(heads // group)
        self.per_sequence = nv.Divisor.of(self.count)
        self.served = [nv.Divisor.of(heads // array.shape[1]) for array in (problem.k, problem.v)]


class _DecodeBlock:
    """A block's shared memory, and its work on one part of a sequence after another."""

    def __init__(
        self,
        problem: Problem,
        tiling: DecodeTiling,
        maps: list[nv.TMA],
        units: _Units,
        unit: nv.Integer,
    ) -> None:
        self.problem, self.tiling, self.group = problem, tiling, units.group
        q, self.dv, self.thread = problem.q, problem.v.shape[3], as_i32(nv.thread_id.x)
        tile, number = unsigned_divmod(unit, units.groups)
        self.top, self.first_head = tile * tiling.rows, number * as_i32(units.group.value)
        self.rows = nv.minimum(units.rows - self.top, tiling.rows)
        self.kv_heads = [unsigned_divmod(self.first_head, served)[0] for served in units.served]

        self.reader = CacheReader(problem, maps, self.kv_heads, tiling)
        self.queries = nv.shared_tile((tiling.rows, padded(q.shape[3])), q.dtype, name="queries")
        shape = (tiling.queues, tiling.rows, self.dv + EXTRA)
        self.of_queues = self.reader.tiles.reuse(shape, nv.f32)

    def place(self, row: nv.Integer) -> tuple[nv.Integer, nv.Integer]:
        """The head and the query of one of the block's rows."""
        query, member = unsigned_divmod(self.top + row, self.group)
        return self.first_head + member, query

    def fetch_queries(self, batch: nv.Integer) -> None:
        q, rows, at_once = self.problem.q, self.tiling.rows, self.tiling.threads // LANES
        for top in range(0, rows, at_once):
            row = top + self.thread // LANES
            if top + at_once <= rows or row < rows:
                source = q[(matrix_of(q, batch), *self.place(row))]
                caches.copy_row(self.queries, row, source, row < self.rows)
        nv.commit_copies()

    def append(self, batch: nv.Integer) -> None:
        problem, threads = self.problem, self.tiling.threads
        assert isinstance(problem.sequences, Paged)
        for pool, new, head in zip(problem[1:3], problem.new, self.kv_heads, strict=True):
            problem.sequences.append(pool, new, (batch, head), self.thread, threads)

    def attend(
        self, batch: nv.Integer, span: KeyRange, first: nv.Integer, steps: nv.Integer
    ) -> None:
        """Leave in `of_queues` their results for `steps` steps of a sequence, from `first`."""
        problem, tiling, reader = self.problem, self.tiling, self.reader
        scoring, mask, stages = problem.scoring, problem.mask, tiling.stages
        mma, depth = nv.MMA("m16n8k16", problem.q.dtype), padded(problem.q.shape[3], MMA_K)
        is_paged = isinstance(problem.sequences, Paged)

        def start_of(step: nv.Integer) -> nv.Integer:
            return span.start + ((first + step) * tiling.queues + reader.queue) * tiling.keys

        pages = [reader.look_up(batch, start_of(step)) for step in range(stages)]
        if is_paged:  # while the pages are looked up
            self.fetch_queries(batch)
        for stage, page in enumerate(pages):
            reader.fetch(Step(batch, span, start_of(stage), page), stage < steps)
        if not is_paged:
            self.fetch_queries(batch)
        if problem.new and first == 0 and self.top == 0:
            self.append(batch)

        height = tiling.rows // tiling.readers
        own_rows = slice(height * reader.reader, height * reader.reader + height)
        totals, sums = mma.zeros((height, tiling.keys)), mma.zeros((height, self.dv))
        maximum = nv.Fragment.full(totals.layout.reduced(1), NO_MAXIMUM, nv.f32)
        rows = totals.indices(0) + own_rows.start
        places = zip(*map(self.place, rows.registers()), strict=True)
        heads, queries = (nv.Fragment(rows.layout, list(each)) for each in places)
        positions, scale = queries + span.sequence.shift, scoring.unit * LOG2_E
        nv.wait_copies(stages if is_paged else 0)
        nv.sync_block()
        # With wide sums there are no registers to hold the queries, or the values ahead of use.
        has_room = height * max(depth, self.dv) <= 16 * 128
        holds_query = has_room and nv.block_id.x.dtype is nv.i32  # nor with 64-bit addresses
        stored = self.queries[own_rows, :depth]
        query = mma.load("a", stored) if holds_query else stored

        for step in nv.range(steps, unroll=1):
            start, ahead = start_of(step), start_of(step + stages)
            page = reader.look_up(batch, ahead)
            if mask is not None:
                keys = totals.indices(1) + start
                given = masks.gather(mask, totals.layout, batch, heads, queries, keys)
            key_tile, value_tile = reader.wait()
            products = mma(query, key_tile[:, :depth].T)
            values: nv.Tile | nv.Fragment = value_tile[:, : self.dv]
            if has_room:
                values = mma.load("b", value_tile[:, : self.dv])
                reader.release()
                reader.fetch(Step(batch, span, ahead, page), step + stages < steps)

            scores = scoring.scores(products, given if masks.is_additive(mask) else None)
            if mask is not None and not masks.is_additive(mask):
                scores = nv.where(given, scores, -math.inf)
            scores = scoring.hide_early(scores, positions, start)
            scores = scoring.hide_late(scores, positions, start, span.sequence.keys)

            earlier, maximum = maximum, nv.maximum(maximum, scores.max())
            rescale = nv.exp2((earlier - maximum) * scale, fast=True)
            weights = nv.exp2((scores - maximum) * scale, fast=True)
            totals = totals * rescale + weights
            if nv.warp_any(any((rescale != 1).registers())):
                sums *= rescale
            sums = mma(weights.astype(values.dtype), values, sums)
            if not has_room:
                reader.release()
                reader.fetch(Step(batch, span, ahead, page), step + stages < steps)

        nv.sync_block()
        own, dv = self.of_queues[reader.queue][own_rows], self.dv
        own[:, :dv] = sums
        own[:, dv : dv + 1] = maximum
        own[:, dv + 1 : dv + 2] = totals.sum()
        nv.sync_block()

    def each_run(self, rows: nv.Integer, take: Callable[[nv.Integer, nv.Integer], None]) -> None:
        """The block's threads call `take` with the row and the first column of each run."""
        runs = self.dv // RUN
        for number in nv.range(self.thread, rows * runs, self.tiling.threads, unroll=1):
            row, run = unsigned_divmod(number, runs)
            take(row, RUN * run)

    def result(self, row: nv.Integer, column: nv.Integer) -> Partial:
        """The queues' results, merged."""
        parts = [Partial.load(own[row], self.dv, column) for own in self.of_queues]
        return merged(parts, self.problem.scoring.unit)


class _Launcher:
    """The two ways to deal the work."""

    def __init__(self, problem: Problem, group: nv.Integer, tiling: DecodeTiling) -> None:
        self.problem, self.tiling, self.units = problem, tiling, _Units(problem, group, tiling.rows)
        self.shares = Shares(problem, tiling.queues, tiling.keys)
        self.maps = caches.tensor_maps(problem, tiling.keys)

    def _kernel(self, grid: nv.Integer, cluster: int = 1) -> Callable[..., Callable[[], None]]:
        threads, resident = self.tiling.threads, _BLOCKS_PER_SM // self.tiling.readers
        return nv.kernel(grid, threads, cluster=cluster, blocks_per_sm=resident, early_launch=True)

    def _block(self, unit: nv.Integer) -> _DecodeBlock:
        for tma in self.maps:
            tma.prefetch(predicate=nv.thread_rank() == 0)
        return _DecodeBlock(self.problem, self.tiling, self.maps, self.units, unit)

    def by_sequence(self, count: nv.Integer) -> None:
        """A cluster takes a unit of one of the first `count` sequences, and finishes it."""
        problem, cluster = self.problem, self.tiling.cluster

        @self._kernel(count * self.units.count * cluster, cluster)
        def decode() -> None:
            batch, unit = unsigned_divmod(nv.block_id.x // cluster, self.units.per_sequence)
            block, rank = self._block(unit), nv.cluster_rank()
            if cluster > 1:
                inbox = Inbox(cluster, self.tiling.rows, block.rows, block.dv)
            nv.wait_for_previous_kernel()
            nv.allow_next_kernel()
            span = self.shares.span(batch)
            each = nv.cdiv(span.steps, cluster)
            block.attend(batch, span, each * rank, nv.minimum(each, span.steps - each * rank))

            def send(row: nv.Integer, column: nv.Integer) -> None:
                inbox.send(row, column, block.result(row, column))

            def finish(slot: nv.Integer, column: nv.Integer) -> None:
                if cluster > 1:
                    result = merged(inbox.read(slot, column), problem.scoring.unit)
                else:
                    result = block.result(slot, column)
                result.finish(problem, batch, *block.place(slot * cluster + rank), column)

            if cluster > 1:
                block.each_run(block.rows, send)
                inbox.wait()
            block.each_run(inbox.rows if cluster > 1 else block.rows, finish)

        decode()

    def by_team(self, teams: nv.Integer) -> None:
        """Each team, with a block for each unit, takes an equal share of all the batch's keys."""
        problem, workspace = self.problem, Workspace(self.problem, teams)

        @self._kernel(teams * self.units.count)
        def decode_shares() -> None:
            team, unit = unsigned_divmod(nv.block_id.x, self.units.per_sequence)
            block = self._block(unit)
            nv.wait_for_previous_kernel()
            nv.allow_next_kernel()

            def deliver(
                batch: nv.Integer,
                begins: nv.Boolean,
                ends: nv.Boolean,
                row: nv.Integer,
                column: nv.Integer,
            ) -> None:
                result, (head, query) = block.result(row, column), block.place(row)
                if begins & ends:
                    result.finish(problem, batch, head, query, column)
                else:
                    result.store(workspace.row(team, begins, head, query), block.dv, column)

            batch, first, remaining = self.shares.of(team, teams)
            while remaining > 0:
                span = self.shares.span(batch)
                steps = nv.minimum(span.steps - first, remaining)
                block.attend(batch, span, first, steps)
                begins, ends = first == 0, first + steps == span.steps
                block.each_run(block.rows, partial(deliver, batch, begins, ends))
                for which, is_here in enumerate((begins, ends)):
                    if is_here & (unit == 0) & (block.thread == 0):
                        workspace.teams_of[batch, which] = team
                batch, first, remaining = batch + 1, 0, remaining - steps
                nv.fence_proxy("shared")
                nv.sync_block()

        decode_shares()
        workspace.merge()

    def _saturating(self, multiprocessors: int) -> nv.Integer:
        """How many blocks use all the bandwidth. Pages slow each, and so do more rows."""
        blocks = multiprocessors // 2 + 1
        if isinstance(self.problem.sequences, Paged):
            blocks = multiprocessors * 5 // 9
        if self.tiling.rows > 16:
            blocks = multiprocessors * 4 // 5
        return nv.minimum(blocks * nv.cdiv(self.units.rows, self.tiling.rows), multiprocessors)

    def teams(self, multiprocessors: int) -> nv.Integer:
        """How many teams share the batch out: none, unless that saves more than merging costs."""
        problem, count, cluster = self.problem, self.problem.sequences.count, self.tiling.cluster
        steps, width = self.shares.most_steps(), self.tiling.queues * self.tiling.keys
        step_bytes = width * (problem.k.shape[3] + problem.v.shape[3]) * problem.k.dtype.itemsize
        each, enough = nv.cdiv(steps, cluster), self._saturating(multiprocessors)

        # The last wave of blocks may be too few for the bandwidth.
        # Two on a multiprocessor lose far less.
        wave, last = divmod(count * self.units.count * cluster - 1, multiprocessors)
        idle = nv.maximum(enough - 1 - last, 0) // nv.where(wave % _BLOCKS_PER_SM == 0, 1, 3)
        shares = each * idle > _MERGE_BYTES // step_bytes * enough
        if isinstance(problem.sequences, Paged):
            shares |= each > _RAGGED_BYTES // step_bytes

        teams = nv.maximum(multiprocessors // self.units.count, 1)
        # With whole numbers of teams to a sequence, none has two. That may leave too few blocks.
        # More parts take longer to merge than they save, unless they just fill the card.
        most = nv.where(steps > _PARTS * _PART_STEPS, 2 * _PARTS, _PARTS)
        parts = nv.minimum(nv.where(teams // count < most + most // 8, teams // count, most), steps)
        fills = parts * count * self.units.count >= nv.minimum(enough, multiprocessors * 9 // 10)
        is_whole = (parts < teams // count) | fills
        return nv.where(shares, nv.where(is_whole, parts * count, teams), 0)


def launch(problem: Problem, group: nv.Integer, tiling: DecodeTiling, multiprocessors: int) -> None:
    """`group` heads share a block. Both ways are compiled, so a growing cache compiles nothing."""
    launcher = _Launcher(problem, group, tiling)
    teams = launcher.teams(multiprocessors)
    launcher.by_sequence(nv.where(teams == 0, problem.sequences.count, 0))
    launcher.by_team(teams)
