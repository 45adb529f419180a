"""What the kernels of the backward pass are given, and what they hand to each other."""

from __future__ import annotations

from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.backward.batches import QUERIES, Batch
from nvdsl.kernels.flash.backward.tiling import CONSUMERS, RUN, BackwardTiling
from nvdsl.kernels.flash.scores import Scoring
from nvdsl.kernels.flash.sequences import as_i32, unsigned_divmod

LSE, DELTA, REMAINDER = range(3)  # the statistics of a query
BOX_COLUMNS = 256  # the most that TMA takes


class BackwardProblem(NamedTuple):
    """Arrays are aligned, and [matrices, heads, rows, d]. `lse` and `d_lse` lack the last axis."""

    d_out: nv.Array
    q: nv.Array
    k: nv.Array
    v: nv.Array
    out: nv.Array
    lse: nv.Array
    d_lse: nv.Array | None
    mask: nv.Array | None
    batch: Batch
    scoring: Scoring

    @property
    def scale(self) -> float:
        return self.scoring.rule.scale * self.scoring.sign


class BackwardWorkspace:
    """Scratch arrays, with an entry for each tile of queries of each head.

    `sums` holds each consumer's share of dQ in the order of its registers, and then the same for
    detours, if jobs are staggered. A share's semaphore is the number of the tile of keys that may
    add to it next, or 0 while nothing has been written.
    `tickets` counts the jobs that have been drawn.
    """

    def __init__(
        self, problem: BackwardProblem, tiling: BackwardTiling, is_staggered: bool
    ) -> None:
        matrices, self._heads = map(as_i32, problem.out.shape[:2])
        self._slots = problem.batch.slots[QUERIES]
        self.entries = matrices * self._heads * self._slots
        self.kinds = 3 if masks.is_additive(problem.mask) else 2
        self.statistics = nv.scratch((self.entries, self.kinds, tiling.queries), nv.f32)
        self.box = (tiling.share_runs * nv.WARP_GROUP_SIZE * RUN // BOX_COLUMNS, BOX_COLUMNS)
        self.is_staggered, self.shares = is_staggered, 2 * CONSUMERS if is_staggered else CONSUMERS
        self.sums = nv.scratch((self.entries, self.shares, *self.box), nv.f32)
        self.semaphores = nv.scratch((self.entries, self.shares), nv.i32)
        self.tickets = nv.scratch(1, nv.i32)

    def entry(self, matrix: nv.Integer, head: nv.Integer, slot: nv.Integer) -> nv.Integer:
        return (matrix * self._heads + head) * self._slots + slot

    def place(self, entry: nv.Integer) -> tuple[nv.Integer, nv.Integer, nv.Integer]:
        """An entry's matrix, head and slot."""
        rest, slot = unsigned_divmod(entry, self._slots)
        return (*unsigned_divmod(rest, self._heads), slot)


def _own_run(share: nv.Array, run: int) -> nv.Array:
    """Where this thread keeps a run of its registers. A warp's runs are neighbours."""
    thread = nv.thread_rank() % nv.WARP_GROUP_SIZE
    return share.reshape(-1, nv.WARP_GROUP_SIZE, RUN)[run, thread]


def store_runs(tile: nv.Fragment, share: nv.Array) -> None:
    """Store a warpgroup's tile in the order of its registers."""
    values = tile.registers()
    for run in range(len(values) // RUN):
        _own_run(share, run)[:] = nv.vector(values[RUN * run : RUN * run + RUN])


def load_runs(layout: nv.Layout, share: nv.Array) -> nv.Fragment:
    runs = [_own_run(share, run).load() for run in range(len(layout.positions) // RUN)]
    return nv.Fragment(layout, [value for run in runs for value in run.registers()])
