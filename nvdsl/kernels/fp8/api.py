"""FP8 and grouped matrix products: their arguments, and the choice of a kernel."""

from __future__ import annotations

from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import dispatch, operands
from nvdsl.kernels.fp8 import blockwise, kernel, scales
from nvdsl.kernels.fp8.block_tiling import BlockTiling, choose_block_tiling
from nvdsl.kernels.fp8.scales import Scale
from nvdsl.kernels.fp8.tiling import RowTiling, choose_tiling

A = TypeVar("A", bound=nv.Array)

_FP8 = (nv.e4m3, nv.e5m2)


def scaled_gemm(
    a: A,
    b: nv.Array,
    scale_a: Scale,
    scale_b: Scale,
    fast_accum: bool = False,
    out: A | None = None,
) -> A:
    """`(a * scale_a) @ (b * scale_b)` in bf16, for FP8 `a` [M, K] and `b` [K, N].

    Each f32 scale is one number; or one for each row of `a` or column of `b`; or of blocks:
    [M, ⌈K/128⌉] and [⌈K/128⌉, ⌈N/128⌉]. `b` is fastest as a transposed view of [N, K]. Without
    blocks, `fast_accum` leaves the whole sum to the tensor cores, which keep fewer bits than f32.
    """
    out = _new_output(a, b, 2) if out is None else out
    return _scaled(a, b, scales.as_argument(scale_a), scales.as_argument(scale_b), fast_accum, out)


def grouped_gemm(
    a: A,
    b: nv.Array,
    offsets: nv.Array,
    scale_a: Scale | None = None,
    scale_b: Scale | None = None,
    fast_accum: bool = False,
    out: A | None = None,
) -> A:
    """Each group of rows of `a` [M, K] times its own matrix of `b` [G, K, N], in bf16.

    `offsets` holds each group's end row as i32 or i64, and only the device reads it. An offset
    below an earlier one counts as that one, and one above M as M. Rows past the last group become
    zero. FP8 takes `scaled_gemm`'s scales, with a leading G for `scale_b`; bf16 takes none.

    With torch's tensors and no scales it is differentiable, follows autocast, and can be compiled.
    """
    if scale_a is None and scale_b is None and dispatch.needs_operator(a, b, offsets, out):
        from nvdsl.kernels.fp8 import operators

        if out is None:
            a, b = operators.autocast(a), operators.autocast(b)
        if dispatch.is_recorded(a, b, offsets, out):
            return dispatch.deliver(operators.grouped_gemm(a, b, offsets), out)
    out = _new_output(a, b, 3) if out is None else out
    scale_a, scale_b = scales.as_argument(scale_a), scales.as_argument(scale_b)
    return plain_grouped_gemm(a, b, offsets, scale_a, scale_b, fast_accum, out)


def _new_output(a: A, b: nv.Array, b_rank: int) -> A:
    left, right = arrays.describe(a, "a").shape, arrays.describe(b, "b").shape
    # With a wrong rank, the checks refuse the call before they look at the output.
    fits = (len(left), len(right)) == (2, b_rank)
    return arrays.empty_like(a, (left[0], right[-1]) if fits else (0, 0), nv.bf16)


@nv.replay
def _scaled(
    a: A, b: nv.Array, scale_a: Scale | None, scale_b: Scale | None, fast_accum: bool, out: A
) -> A:
    left = operands.checked("a", a, _FP8, (None, None))
    right = operands.checked("b", b, _FP8, (left.shape[1], None))
    _run((a, b, None, scale_a, scale_b, out), left, right, None, fast_accum)
    return out


@nv.replay
def plain_grouped_gemm(
    a: A,
    b: nv.Array,
    offsets: nv.Array,
    scale_a: Scale | None,
    scale_b: Scale | None,
    fast_accum: bool,
    out: A,
) -> A:
    left = operands.checked("a", a, (*_FP8, nv.bf16), (None, None))
    is_fp8 = left.dtype in _FP8
    right = operands.checked("b", b, _FP8 if is_fp8 else [nv.bf16], (None, left.shape[1], None))
    ends = operands.checked("offsets", offsets, (nv.i32, nv.i64), right.shape[:1])
    if not is_fp8 and not (scale_a is None and scale_b is None):
        name = "scale_b" if scale_a is None else "scale_a"
        raise nv.ArgumentError(f"{name} is given, but a is bf16; only FP8 takes scales")
    _run((a, b, offsets, scale_a, scale_b, out), left, right, ends, fast_accum)
    return out


def _run(
    arguments: tuple[nv.Array, nv.Array, nv.Array | None, Scale | None, Scale | None, nv.Array],
    a: arrays.Array,
    b: arrays.Array,
    offsets: arrays.Array | None,
    fast_accum: bool,
) -> None:
    """`arguments` are `_product`'s."""
    (rows, depth), columns, out = a.shape, b.shape[-1], arguments[5]
    is_fp8 = a.dtype in _FP8
    scale_a = scales.checked("scale_a", arguments[3]) if is_fp8 else None
    scale_b = scales.checked("scale_b", arguments[4]) if is_fp8 else None
    a_has_blocks = scales.a_has_blocks(scale_a, rows, depth)
    has_blocks = scales.b_has_blocks(scale_b, b.shape) or a_has_blocks
    result = operands.checked_output(out, nv.bf16, (rows, columns))
    operands.on_one_device(a=a, b=b, offsets=offsets, scale_a=scale_a, scale_b=scale_b, out=result)
    if 0 in result.shape:
        return
    if 0 in b.shape:
        _clear(out)
        return
    # wgmma transposes only 16-bit types. The strides of a vector do not tell its layout.
    b_suits = 1 not in b.shape[-2:] and (
        operands.is_aligned(b, -2) or (not is_fp8 and operands.is_aligned(b))
    )
    overlaps = operands.overlaps_any(result, a, b, offsets, scale_a, scale_b)
    repack = (
        not operands.is_aligned(a),
        not b_suits,
        overlaps or not operands.tma_can_write(result),
    )
    groups, blocks = None if offsets is None else b.shape[0], nv.multiprocessors(result)
    tiling: RowTiling | BlockTiling
    if has_blocks:
        tiling = choose_block_tiling(rows, columns, depth, groups, blocks)
    else:
        accurate = is_fp8 and not fast_accum
        tiling = choose_tiling(rows, columns, depth * a.dtype.itemsize, groups, blocks, accurate)
    by_tma = a_has_blocks and scale_a is not None and operands.is_aligned(scale_a, 0)
    _product(*arguments, tiling=tiling, blocks=blocks, repack=repack, scales_by_tma=by_tma)


@nv.jit(dynamic={"out": 0})
def _clear(out: nv.Array) -> None:
    @nv.kernel(grid=nv.multiprocessors(), block=256)
    def clear() -> None:
        kernel.zero_rows(out, 0, nv.thread_id.x, 256)

    clear()


@nv.jit(dynamic={"a": 0, "scale_a": True, "out": 0})
def _product(
    a: nv.Array,
    b: nv.Array,
    offsets: nv.Array | None,
    scale_a: Scale | None,
    scale_b: Scale | None,
    out: nv.Array,
    *,
    tiling: RowTiling | BlockTiling,
    blocks: int,
    repack: tuple[bool, ...],
    scales_by_tma: bool = False,
) -> None:
    scale_a = scales.by_row_and_step(scale_a)
    scale_b = scales.by_group_step_and_column(scale_b, has_groups=offsets is not None)
    if offsets is None:
        b = b[None]
    repack_a, repack_b, repack_out = repack
    if repack_a:
        a = operands.packed(a)
    if repack_b:
        b = operands.packed(b.transpose(0, 2, 1)).transpose(0, 2, 1)
    result = operands.padded_scratch(out.shape, out.dtype) if repack_out else out
    if isinstance(tiling, BlockTiling):
        assert scale_a is not None and scale_b is not None
        blockwise.launch(a, b, offsets, (scale_a, scale_b), result, tiling, blocks, scales_by_tma)
    else:
        kernel.launch(a, b, offsets, scale_a, scale_b, result, tiling, blocks)
    if repack_out:
        operands.copy(result, out)
