"""A row's attention over some of its keys, and the merging of such parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash.problem import Problem
from nvdsl.kernels.flash.scores import LOG2_E
from nvdsl.kernels.flash.sequences import as_i32, unsigned_divmod
from nvdsl.kernels.flash.softmax import NO_MAXIMUM, log_sum_exp, reciprocal

RUN = 4  # columns that a thread merges
EXTRA = 4  # a stored row has its maximum and its sum after the columns, and stays aligned
_LANES, _LOADS = 4, 9  # lanes that share out a row's many parts, and parts that each loads at once
_FEW_PARTS = 4


class Partial(NamedTuple):
    """`columns` are sums of values by weights relative to `maximum`, which add up to `total`."""

    maximum: nv.Number
    total: nv.Number
    columns: nv.Fragment

    @staticmethod
    def load(row: nv.Array, d: int, column: nv.Integer) -> Partial:
        maximum, total = row[d : d + 2].load()
        return Partial(maximum, total, row[column : column + RUN].load())

    def store(self, row: nv.Array, d: int, column: nv.Integer) -> None:
        row[column : column + RUN] = self.columns
        if column == 0:
            row[d : d + 2] = nv.vector([self.maximum, self.total])

    def relative_to(self, maximum: nv.Number, unit: float) -> Partial:
        factor = nv.exp2((self.maximum - maximum) * (unit * LOG2_E), fast=True)
        return Partial(maximum, self.total * factor, self.columns * factor)

    def finish(self, problem: Problem, *place: nv.Integer) -> None:
        """Write the result at a batch, head, query and column, once every key is in."""
        row, column = place[:3], place[3]
        problem.out[row][column : column + RUN] = self.columns * reciprocal(self.total)
        if problem.lse is not None and column == 0:
            problem.lse[row] = log_sum_exp(self.maximum, self.total, problem.scoring.unit)


def merged(parts: Sequence[Partial], unit: float) -> Partial:
    maximum = reduce(nv.maximum, [part.maximum for part in parts])
    _, totals, columns = zip(*[part.relative_to(maximum, unit) for part in parts], strict=True)
    return Partial(maximum, sum(totals[1:], totals[0]), sum(columns[1:], columns[0]))


class Inbox:
    """The blocks of a cluster each have a part of `rows` rows of `d` columns, of at most `most`.

    Each sends its part of row i to block `i % cluster`, so that a warp's words travel together.
    Make it at the kernel's top level.
    """

    def __init__(self, cluster: int, most: int, rows: nv.Integer, d: int) -> None:
        self._cluster, self._d = cluster, d
        self._parts = nv.shared((cluster, nv.cdiv(most, cluster), d + EXTRA), nv.f32, name="inbox")
        self._full, is_first = nv.Mbarriers(1, name="inbox")[0], nv.thread_rank() == 0
        self.rows = nv.cdiv(rows - nv.cluster_rank(), cluster)  # that this block receives
        self._full.init(1, predicate=is_first)

    def send(self, row: nv.Integer, column: nv.Integer, part: Partial) -> None:
        slot, owner = unsigned_divmod(row, self._cluster)
        place, d = self._parts[nv.cluster_rank(), slot], self._d
        nv.PeerArray(place[column : column + RUN], owner).send(part.columns, self._full)
        if column == 0:
            extra = nv.vector([part.maximum, part.total] * (EXTRA // 2))
            nv.PeerArray(place[d:], owner).send(extra, self._full)

    def wait(self) -> None:
        self._full.arrive(self.rows * self._parts[:, 0].nbytes, predicate=nv.thread_rank() == 0)
        self._full.try_wait(0)

    def read(self, slot: nv.Integer, column: nv.Integer) -> list[Partial]:
        """The parts of one of this block's `rows`."""
        return [Partial.load(row, self._d, column) for row in self._parts[:, slot]]


class Workspace:
    """Where teams leave their parts of the sequences that they share. Without teams it is empty.

    A team has at most two such parts: one that continues a sequence, and one that begins one.
    """

    def __init__(self, problem: Problem, teams: nv.Integer) -> None:
        self._problem, out = problem, problem.out
        self._batches, self._d = nv.where(teams > 0, out.shape[0], 0), int(out.shape[3])
        shape = (2 * teams, *out.shape[1:3], self._d + EXTRA)
        self._rows = nv.scratch(shape, nv.f32).aligned()
        self.teams_of = nv.scratch((self._batches, 2), nv.i32)  # a sequence's first and last

    def row(
        self, team: nv.Integer, begins: bool | nv.Number, head: nv.Integer, query: nv.Integer
    ) -> nv.Array:
        return self._rows[2 * team + begins, head, query]

    def merge(self) -> None:
        """Launch the kernel that finishes the shared sequences, with a block for each row."""
        heads, queries = map(as_i32, self._problem.out.shape[1:3])
        threads = nv.cdiv(self._d // RUN * _LANES, 32) * 32

        @nv.kernel(
            self._batches * heads * queries,
            threads,
            blocks_per_sm=640 // threads,
            early_launch=True,
        )
        def merge_splits() -> None:
            matrix, query = unsigned_divmod(nv.block_id.x, queries)
            batch, head = unsigned_divmod(matrix, heads)
            nv.wait_for_previous_kernel()
            nv.allow_next_kernel()
            first, last = self.teams_of[batch].load()
            # Rows of few parts are many, so each must take few instructions.
            if last - first >= 2 * _FEW_PARTS:
                self._merge_row((batch, head, query), first, last, _LANES, _LOADS)
            elif last - first >= _FEW_PARTS:
                self._merge_row((batch, head, query), first, last, 1, 2 * _FEW_PARTS)
            elif last > first:
                self._merge_row((batch, head, query), first, last, 1, _FEW_PARTS)

        merge_splits()

    def _merge_row(
        self, row: Sequence[nv.Integer], first: nv.Number, last: nv.Number, lanes: int, loads: int
    ) -> None:
        """Some `lanes` share a run, and load `loads` parts each at a time. A lone one loads all."""
        d, unit = self._d, self._problem.scoring.unit
        run, lane = divmod(as_i32(nv.thread_id.x), lanes)
        column = RUN * nv.minimum(run, d // RUN - 1)  # so written, it is seen to be aligned

        def part_of(team: nv.Integer) -> Partial:
            part = Partial.load(
                self.row(nv.minimum(team, last), team == first, *row[1:]), d, column
            )
            return Partial(nv.where(team <= last, part.maximum, -math.inf), *part[1:])

        if lanes == 1:
            if RUN * run < d:
                result = merged([part_of(first + i) for i in range(loads)], unit)
                result.finish(self._problem, *row, column)
            return
        zero = nv.const(0.0, nv.f32)
        so_far = Partial(zero + NO_MAXIMUM, zero, nv.zeros(RUN, nv.f32))
        for team in nv.range(first, last + 1, lanes * loads, unroll=1):
            parts = [part_of(team + lane + lanes * i) for i in range(loads)]
            so_far = merged([so_far, *parts], unit)
        maximum = nv.warp_reduce(so_far.maximum, nv.maximum, lanes=lanes)
        own = so_far.relative_to(maximum, unit)
        total = nv.warp_reduce(own.total, lanes=lanes)
        columns = nv.warp_reduce(own.columns, lanes=lanes)
        if lane == 0 and RUN * run < d:
            Partial(maximum, total, columns).finish(self._problem, *row, column)
