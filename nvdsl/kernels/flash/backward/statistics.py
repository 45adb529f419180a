"""The two numbers that the backward kernel needs of each query, and the kernel that finds them.

One is its log-sum-exp, from which the weights follow with no softmax. The other is delta, the sum
of dO * O along its row, which equals that of the weights times their gradients. It is kept negated.
Under an additive mask there is a third: see `_remainder`.
"""

from __future__ import annotations

import math

import nvdsl as nv
from nvdsl.kernels.flash import masks
from nvdsl.kernels.flash.backward.batches import QUERIES
from nvdsl.kernels.flash.backward.problem import (
    DELTA,
    LSE,
    REMAINDER,
    BackwardProblem,
    BackwardWorkspace,
)
from nvdsl.kernels.flash.backward.tiling import CHUNK, ROWS, RUN, BackwardTiling
from nvdsl.kernels.flash.scores import LOG2_E
from nvdsl.kernels.flash.sequences import Sequence, as_i32, matrix_of, unsigned_divmod

_LANES = 8  # that share a row
_LARGEST_LSE = 2.0**16  # from here on, its rounding would show in the weights
_BAND = 16  # queries, of which each thread of a consumer has a run

Row = tuple["nv.Integer", "nv.Integer", "nv.Integer"]  # a matrix, a head and a query


def _position(query: nv.Integer) -> nv.Integer:
    """Where an even query's statistics lie, so that a consumer's thread loads whole runs."""
    band, within = divmod(query, _BAND)
    return band * _BAND + within % 8 // 2 * RUN + within // 8 * 2


def load(statistic: nv.Array) -> nv.Fragment:
    """A statistic of each column of an accumulator."""
    runs = statistic.reshape(-1, _BAND // RUN, RUN)
    own = [runs[band, nv.lane_id() % 4].load() for band in range(runs.shape[0])]
    layout = nv.Layout.accumulator(ROWS, statistic.shape[0]).reduced(0)
    return nv.Fragment(layout, [value for run in own for value in run.registers()])


def _dot(a: nv.Array, b: nv.Array) -> nv.Number:
    """Of two rows. Each eight lanes of a whole warp take a pair."""
    d, total = int(a.shape[0]), nv.const(0, nv.f32)
    for left in range(0, d, _LANES * CHUNK):
        column = left + nv.lane_id() % _LANES * CHUNK
        if left + _LANES * CHUNK <= d or column < d:
            first, second = (x[column : column + CHUNK].load().astype(nv.f32) for x in (a, b))
            total += (first * second).sum()[0]
    for distance in (1, 2, 4):
        total += nv.shuffle_xor(total, distance)
    return total


def _remainder(
    problem: BackwardProblem, mask: nv.Array, sequence: Sequence, row: Row, lse: nv.Number
) -> nv.Number:
    """What rounding took from a huge log-sum-exp, in base 2.

    A mask that adds the lowest float to a whole row makes its logits equal, and equal to their
    log-sum-exp, so each weight would be 1. Such a row's weights are summed again. That is slow, but
    it is padding as a rule, whose gradient is zero and needs none.
    """
    (matrix, head, query), scoring, k = row, problem.scoring, problem.k
    chunks = problem.d_out[row].reshape(-1, CHUNK)
    matters: nv.Boolean = problem.d_lse is not None and problem.d_lse[row] != 0
    is_huge, total = _LARGEST_LSE < abs(lse) < math.inf, nv.const(0, nv.f32)
    if is_huge:
        for chunk in nv.range(nv.lane_id() % _LANES, chunks.shape[0], _LANES, unroll=1):
            matters |= any((chunks[chunk].load() != 0).registers())
    if nv.warp_any(is_huge & matters):
        served = unsigned_divmod(problem.out.shape[1], k.shape[1])[0]
        keys = k[matrix_of(k, matrix), unsigned_divmod(head, served)[0]]
        own = problem.q[matrix_of(problem.q, matrix), head, query]
        for key in nv.range(sequence.keys, unroll=1):
            bias = mask[masks.broadcast_index(mask, *row, key)].astype(nv.f32)
            score = scoring.scores(nv.vector([_dot(own, keys[key])]))[0]
            logit = nv.fma(score, scoring.unit, bias)
            if scoring.first_key(query) <= key < scoring.end_key(query, sequence.keys):
                total += nv.exp(logit - lse, fast=True)
    return nv.where(is_huge & (total > 0), nv.log2(total, fast=True), 0)


def _of_query(
    problem: BackwardProblem,
    sequence: Sequence,
    matrix: nv.Integer,
    head: nv.Integer,
    query: nv.Integer,
) -> dict[int, nv.Number]:
    """A query that is missing, or sees no key, gets weights of 0."""
    exists = query < sequence.queries
    row = (matrix, head, sequence.query_start + nv.minimum(query, sequence.queries - 1))
    lse, delta = problem.lse[row], _dot(problem.out[row], problem.d_out[row])
    if problem.d_lse is not None:
        delta -= problem.d_lse[row]
    sees_keys = exists & (lse != -math.inf)
    found = {LSE: nv.where(sees_keys, lse, math.inf), DELTA: nv.where(sees_keys, -delta, 0)}
    if problem.mask is not None and masks.is_additive(problem.mask):  # it may overflow in base 2
        return {**found, REMAINDER: _remainder(problem, problem.mask, sequence, row, lse)}
    return {**found, LSE: found[LSE] * LOG2_E}


def prepare(problem: BackwardProblem, workspace: BackwardWorkspace, tiling: BackwardTiling) -> None:
    """Fill the workspace's statistics, and clear its counters."""

    threads = tiling.queries * _LANES // 2
    resident = 1024 // threads if tiling.is_wide else None  # or ptxas spills to save a register

    @nv.kernel(workspace.entries, threads, blocks_per_sm=resident, early_launch=True)
    def find_statistics() -> None:
        entry, thread = as_i32(nv.block_id.x), nv.thread_rank()
        matrix, head, slot = workspace.place(entry)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        sequence, tile, _, is_padding = problem.batch.locate(QUERIES, slot)
        top = tile * tiling.queries
        if top < sequence.queries and not is_padding:
            pair = [2 * (thread // _LANES) + i for i in range(2)]
            found = [_of_query(problem, sequence, matrix, head, top + query) for query in pair]
            if thread % _LANES == 0:
                place = _position(pair[0])
                for kind in found[0]:
                    both = nv.vector([each[kind] for each in found])
                    workspace.statistics[entry, kind, place : place + 2] = both
        if thread < workspace.shares:
            workspace.semaphores[entry, thread] = 0
        if entry == 0 and thread == 0:
            workspace.tickets[0] = 0

    find_statistics()
