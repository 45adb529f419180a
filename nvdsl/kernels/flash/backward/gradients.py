"""The ways out for the gradients: from registers, and from f32 sums."""

from __future__ import annotations

import nvdsl as nv
from nvdsl.kernels import operands
from nvdsl.kernels.flash.backward.batches import QUERIES
from nvdsl.kernels.flash.backward.problem import BackwardProblem, BackwardWorkspace, load_runs
from nvdsl.kernels.flash.backward.tiling import CHUNK, CONSUMERS, BackwardTiling
from nvdsl.kernels.flash.sequences import as_i32, unsigned_divmod
from nvdsl.kernels.flash.streams import PANEL

_WARP_ROWS = 16
_THREADS = 256

Corner = tuple["nv.Integer", "nv.Integer"]


def _copy_rows(tile: nv.Tile, threads: int, matrix: nv.Array, at: Corner, end: nv.Integer) -> None:
    """Some threads copy a tile to a matrix in whole lines, as far as its row `end`."""
    lanes, (height, width) = PANEL // CHUNK, tile.shape
    layout = nv.Layout.interleaved((height, width), threads=(threads // lanes, lanes), run=CHUNK)
    fragment = nv.Fragment.load(layout, tile)
    zeros = nv.Fragment.full(layout, 0, nv.i32)
    rows, columns = ((zeros + zeros.indices(axis)).registers() for axis in (0, 1))
    values, left = fragment.registers(), nv.thread_rank() % lanes * CHUNK
    for first in range(0, len(values), CHUNK):
        row = at[0] + rows[first]
        column = at[1] + left + (columns[first] - columns[0]) // PANEL * PANEL
        if row < end and column < matrix.shape[1]:
            matrix[row, column : column + CHUNK] = nv.vector(values[first : first + CHUNK])


def write(
    tile: nv.Fragment, staged: nv.Tile, matrix: nv.Array, at: Corner, end: nv.Integer
) -> None:
    """A consumer writes a tile of dK or dV, as far as the row `end`. `staged` is 64 by 64."""
    if matrix.dtype is nv.f32:  # four lanes' pairs fill a sector as they are
        values, own = tile.registers(), at[1] + 2 * (nv.lane_id() % 4)
        for half, row in enumerate(tile.indices(0).registers()):
            for strip in range(tile.shape[1] // 8):
                column, first = own + 8 * strip, 4 * strip + 2 * half
                if at[0] + row < end and column < matrix.shape[1]:
                    matrix[at[0] + row, column : column + 2] = nv.vector(values[first : first + 2])
        return
    top = nv.warp_id() % 4 * _WARP_ROWS
    for left in range(0, tile.shape[1], PANEL):
        tile[:, left : left + PANEL].store(staged)
        nv.sync_warp()
        _copy_rows(staged[top : top + _WARP_ROWS], 32, matrix, (at[0] + top, at[1] + left), end)
        nv.sync_warp()


def finish_queries(
    problem: BackwardProblem, workspace: BackwardWorkspace, tiling: BackwardTiling, dq: nv.Array
) -> None:
    """Scale and round the sums of dQ. Queries that served every matrix get the sum of all."""
    matrices, own_matrices = as_i32(problem.out.shape[0]), as_i32(dq.shape[0])
    blocks = workspace.entries // matrices * own_matrices
    layout, threads = nv.Layout.accumulator(*tiling.share), nv.WARP_GROUP_SIZE

    @nv.kernel(grid=blocks, block=CONSUMERS * threads, early_launch=True)
    def round_query_gradients() -> None:
        staged = nv.shared_tile((CONSUMERS, *tiling.share[::-1]), dq.dtype)[nv.warpgroup_id()]
        # The last sums to be written are the likeliest to be in L2.
        matrix, head, slot = workspace.place(blocks - 1 - as_i32(nv.block_id.x))
        me, total = nv.warpgroup_id(), nv.Fragment.full(layout, 0, nv.f32)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        for source in nv.range(matrix, matrices, own_matrices, unroll=1):
            entry = workspace.entry(source, head, slot)
            for own in [me + first for first in range(0, workspace.shares, CONSUMERS)]:
                if workspace.semaphores[entry, own] > 0:
                    total += load_runs(layout, workspace.sums[entry, own])
        (total * problem.scale).store(staged.T)
        nv.sync_warpgroup()
        sequence, tile, _, _ = problem.batch.locate(QUERIES, slot)
        left, top = tiling.share_corner(me)
        at = (sequence.query_start + tile * tiling.queries + top, left)
        _copy_rows(staged, threads, dq[matrix, head], at, sequence.query_start + sequence.queries)

    round_query_gradients()


def fold(parts: nv.Array, gradient: nv.Array) -> None:
    """Add up, in order, the f32 parts of a head of keys or values that several jobs shared."""
    shape = (*gradient.shape[:3], gradient.shape[3] // CHUNK)
    count, each = gradient.size // CHUNK, unsigned_divmod(parts.shape[1], shape[1])[0]

    @nv.kernel(grid=nv.cdiv(count, _THREADS), block=_THREADS, early_launch=True)
    def fold_gradients() -> None:
        number = nv.block_id.x * _THREADS + nv.thread_id.x
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        if number < count:
            matrix, head, row, chunk = operands.unravel(number, shape)
            total, column = nv.zeros(CHUNK, nv.f32), chunk * CHUNK
            for source in nv.range(matrix, parts.shape[0], shape[0], unroll=1):
                for part in nv.range(each, unroll=2):
                    total += parts[source, head * each + part, row, column : column + CHUNK].load()
            gradient[matrix, head, row, column : column + CHUNK] = total

    fold_gradients()
