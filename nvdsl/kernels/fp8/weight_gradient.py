"""The gradient of `grouped_gemm`'s weights: a product whose K is each group's own rows.

TMA stops at an array's edge but not at a group's. So a first kernel copies each group's last rows
to a tile that is padded with zeros, and a product's last step loads that.
"""

from __future__ import annotations

from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands

A = TypeVar("A", bound=nv.Array)

_ROWS, _COLUMNS, _DEPTH = 128, 256, 64
_SUBTILE, _SLOTS = 64, 2
_COPIED_COLUMNS = 256


def grouped_gemm_weight_gradient(
    a: A, grad: nv.Array, offsets: nv.Array, out: A | None = None
) -> A:
    """The gradient [G, K, N] of `grouped_gemm`'s `b`: `a[rows].T @ grad[rows]` for each group.

    `a` [M, K] and the result's gradient [M, N] are bf16, and `offsets` is as there. An empty group
    gives zeros. `out` may be contiguous along K, as the weights usually are.
    """
    if out is None:
        left, right = arrays.describe(a, "a").shape, arrays.describe(grad, "grad").shape
        groups = arrays.describe(offsets, "offsets").shape[:1]
        out = arrays.empty_like(a, groups + left[1:2] + right[1:2])
    return _weight_gradient(a, grad, offsets, out)


@nv.replay
def _weight_gradient(a: nv.Array, grad: nv.Array, offsets: nv.Array, out: A) -> A:
    left = operands.checked("a", a, (nv.bf16,), (None, None))
    right = operands.checked("grad", grad, (nv.bf16,), (left.shape[0], None))
    ends = operands.checked("offsets", offsets, (nv.i32, nv.i64), (None,))
    result = operands.checked_output(out, nv.bf16, (*ends.shape, left.shape[1], right.shape[1]))
    operands.on_one_device(a=left, grad=right, offsets=ends, out=result)
    if 0 in result.shape:
        return out
    if not left.shape[0]:
        _clear(out)
        return out
    # The strides of a vector do not tell its layout.
    suits = operands.tma_can_write(result) or (
        1 not in result.shape[1:] and operands.tma_can_write(result, -2)
    )
    in_place = suits and not operands.overlaps_any(result, left, right, ends)
    repack = (not operands.is_aligned(left), not operands.is_aligned(right), not in_place)
    _launch(a, grad, offsets, out, repack=repack)
    return out


@nv.jit
def _clear(out: nv.Array) -> None:
    operands.clear(out)


@nv.jit(dynamic={"a": 0, "grad": 0})
def _launch(
    a: nv.Array, grad: nv.Array, offsets: nv.Array, out: nv.Array, *, repack: tuple[bool, ...]
) -> None:
    a = operands.packed(a) if repack[0] else a
    grad = operands.packed(grad) if repack[1] else grad
    result = operands.padded_scratch(out.shape, out.dtype) if repack[2] else out
    _multiply(a, grad, *_last_steps(a, grad, offsets), result)
    if repack[2]:
        operands.copy(result, out)


def _last_steps(
    a: nv.Array, grad: nv.Array, offsets: nv.Array
) -> tuple[nv.Array, nv.Array, nv.Array]:
    """Each group's first row and its steps but the last; and that last step, of both arrays."""
    groups = offsets.shape[0]
    spans = nv.scratch((groups, 2), nv.i32)
    tails = [operands.padded_scratch((groups, _DEPTH, x.shape[1]), x.dtype) for x in (a, grad)]
    across = nv.cdiv(max(a.shape[1], grad.shape[1]), _COPIED_COLUMNS)
    lanes, warps = _COPIED_COLUMNS // 8, 8

    @nv.kernel(grid=groups * across, block=(lanes, warps), early_launch=True)
    def pad_last_steps() -> None:
        group, part = divmod(nv.block_id.x, across)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()
        latest = nv.const(0, offsets.dtype)
        for earlier in nv.range(nv.lane_id(), group, lanes):
            latest = nv.maximum(latest, offsets[earlier])
        latest = nv.warp_reduce(latest, nv.maximum)
        start, end = [
            nv.minimum(row, a.shape[0]).astype(nv.i32)
            for row in (latest, nv.maximum(latest, offsets[group]))
        ]
        steps = nv.maximum(end - start - 1, 0) // _DEPTH
        if part == 0 and nv.thread_rank() == 0:
            spans[group, 0], spans[group, 1] = start, steps
        column = part * _COPIED_COLUMNS + nv.thread_id.x * 8
        for source, tail in zip((a, grad), tails, strict=True):
            for row in nv.range(nv.thread_id.y, _DEPTH, warps):
                taken, values = start + steps * _DEPTH + row, nv.zeros((1, 8), source.dtype)
                if taken < end:
                    values = source.load((1, 8), at=(taken, column))
                values.store(tail[group], at=(row, column))

    pad_last_steps()
    return spans, tails[0], tails[1]


def _multiply(
    a: nv.Array,
    grad: nv.Array,
    spans: nv.Array,
    a_tails: nv.Array,
    grad_tails: nv.Array,
    out: nv.Array,
) -> None:
    tiles = nv.TileScheduler(out.shape, (_ROWS, _COLUMNS), nv.multiprocessors(), cluster=(2, 1))
    a_tma = nv.TMA.tiled(a.T, (_ROWS, _DEPTH))
    a_tail_tma = nv.TMA.tiled(a_tails.transpose(0, 2, 1), (_ROWS, _DEPTH))
    grad_tma, grad_tail_tma = [
        nv.TMA.tiled(x, (_DEPTH, _COLUMNS), multicast=tiles.same_columns)
        for x in (grad, grad_tails)
    ]
    out_tma = nv.TMA.tiled(out, (_SUBTILE, _SUBTILE))
    stages = nv.stages_that_fit((_ROWS + _COLUMNS) * _DEPTH * 2, 2 * _SLOTS * _SUBTILE**2 * 2)
    producer_registers, consumer_registers = nv.split_registers(2)

    @nv.kernel(grid=tiles.grid, block=384, cluster=tiles.cluster_size, early_launch=True)
    def weight_gradient() -> None:
        pipeline = nv.TilePipeline(stages, {"a_tiles": a_tma, "grad_tiles": grad_tma}, consumers=2)
        nv.wait_for_previous_kernel()
        nv.allow_next_kernel()

        with nv.Warpgroup(0, producer_registers, name="producer"):
            if nv.elect():
                for group, k, n in tiles:
                    start = spans[group, 0]
                    for row in nv.range(start, start + spans[group, 1] * _DEPTH, _DEPTH, unroll=1):
                        pipeline.load((k, row), (row, n))
                    stage = pipeline.acquire()
                    a_tail_tma.load(pipeline.tiles[0][stage.index], stage, at=(group, k, 0))
                    grad_tail_tma.load(pipeline.tiles[1][stage.index], stage, at=(group, 0, n))
                    pipeline.commit(stage)
                pipeline.drain()

        with nv.Warpgroup(128, consumer_registers, count=2) as consumer:
            top, writer = _SUBTILE * consumer.index, nv.TileWriter(out_tma, slots=_SLOTS)
            for group, k, n in tiles:
                loop = nv.MainLoop(pipeline, slice(top, top + _SUBTILE), spans[group, 1] + 1)
                writer.write(loop.finish(loop.start()), at=(group, k + top, n))
            writer.drain()

    weight_gradient()
