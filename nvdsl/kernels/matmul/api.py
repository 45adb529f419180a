"""`gemm`: check the arguments, choose a configuration, and repack what TMA cannot read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import nvdsl as nv
from nvdsl.arrays import Array, describe, empty_like
from nvdsl.kernels import operands
from nvdsl.kernels.matmul import model
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.persistent import persistent_gemm
from nvdsl.kernels.matmul.split import sliced_gemm, split_gemm
from nvdsl.kernels.sgemm import sgemm

Spans = tuple[bool, bool] | None
_DTYPES = (nv.f16, nv.bf16, nv.f32)
_EMPTY_DEPTH = 8  # an empty sum is computed as one of this many zeros


def gemm(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    epilogue: Callable[..., Any] | None = None,
    extras: Sequence[Any] = (),
) -> Any:
    """`a @ b` for matrices of f16, bf16 or f32, summed in f32 and returned in their dtype.

    With 16-bit inputs, the result is `epilogue(tile, *extras)` if that is given. `tile` is the
    f32 product, for arithmetic element by element; its `shape` and `indices` are the result's.
    An extra is a number, or an array that broadcasts to the result. One alone needs no list.
    """
    if not isinstance(extras, (tuple, Sequence)):
        extras = (extras,)
    if out is None:
        out = empty_like(a, _result_shape(a, b))
    if epilogue is None and not len(extras):
        return _gemm(a, b, out)
    return _gemm(a, b, out, tuple(extras), epilogue=epilogue)


def _result_shape(a: Any, b: Any) -> tuple[int, int]:
    try:
        (rows, _), (_, columns) = a.shape, b.shape
    except (AttributeError, ValueError):
        rows, columns = (x.shape[i] for i, x in enumerate(_checked_operands(a, b)))
    return rows, columns


def _checked_operands(a: Any, b: Any) -> tuple[Array, Array]:
    left = operands.checked("a", a, _DTYPES, (None, None))
    return left, operands.checked("b", b, [left.dtype], (left.shape[1], None))


def _spans(name: str, extra: Any, result: Array) -> Spans:
    if isinstance(extra, (int, float, np.generic)):
        return None
    found = describe(extra, name)
    operands.on_one_device(out=result, **{name: found})
    shape = (1, 1, *found.shape)[-2:]
    if len(found.shape) > 2 or any(shape[i] not in (1, result.shape[i]) for i in (0, 1)):
        raise nv.ArgumentError(
            f"{name} has the shape {found.shape}; it must broadcast to {result.shape}"
        )
    return shape[0] > 1, shape[1] > 1


def _contiguous_axis(matrix: Array) -> int | None:
    """The axis along which TMA can read it, if there is one."""
    axis = 1 if matrix.strides[1] == 1 or 1 in matrix.shape else 0
    return axis if operands.is_aligned(matrix, axis) and 0 not in matrix.shape else None


def _pitch(matrix: Array, contiguous_axis: int | None) -> int:
    """How many elements of a line divide the stride with which TMA reads it, or its copy."""
    line = operands.LINE_BYTES // matrix.dtype.itemsize
    if contiguous_axis is None or matrix.shape[1 - contiguous_axis] == 1:
        return line
    return math.gcd(matrix.strides[1 - contiguous_axis], line)


@nv.replay
def _gemm(a: Any, b: Any, out: Any, extras: tuple[Any, ...] = (), *, epilogue: Any = None) -> Any:
    run(a, b, out, extras, epilogue, None)
    return out


def run(
    a: Any, b: Any, out: Any, extras: tuple[Any, ...], epilogue: Any, config: Config | None
) -> None:
    """`gemm` in the given configuration, or else in the model's."""
    left, right = _checked_operands(a, b)
    (rows, depth), columns = left.shape, right.shape[1]
    result = operands.checked_output(out, left.dtype, (rows, columns))
    operands.on_one_device(a=left, b=right, out=result)
    if not callable(epilogue) and (epilogue is not None or extras):
        raise nv.ArgumentError(
            f"epilogue is {epilogue!r}; it must be a function of a tile and the extras"
        )
    if epilogue is not None and left.dtype is nv.f32:
        raise nv.ArgumentError("an epilogue needs a and b in f16 or bf16, not f32")
    spans = tuple(_spans(f"extras[{i}]", extra, result) for i, extra in enumerate(extras))
    if not rows or not columns:
        return
    read = [describe(extra) for extra, span in zip(extras, spans, strict=True) if span]
    staged = operands.overlaps_any(result, left, right, *read)
    if left.dtype is nv.f32:
        _run_f32(a, b, out, empty=not depth, staged=staged)
        return
    a_axis, b_axis, out_axis = map(_contiguous_axis, (left, right, result))
    problem = model.Problem(
        *(rows, columns, depth),
        a_along_k=a_axis != 0,
        b_along_k=b_axis == 0,
        has_epilogue=epilogue is not None,
        multiprocessors=nv.multiprocessors(a),
        pitch=math.gcd(_pitch(left, a_axis), _pitch(right, b_axis)),
    )
    _launch(
        *(a, b, out, extras),
        config=config or model.choose(problem),
        epilogue=epilogue,
        spans=spans,
        empty=not depth,
        repacked=(a_axis is None, b_axis is None),
        staged=staged,
        by_tma=not staged and out_axis is not None and operands.tma_can_write(result, out_axis),
    )


def _run_f32(a: Any, b: Any, out: Any, *, empty: bool, staged: bool) -> None:
    if empty:
        _clear(out)
    elif staged:
        result = empty_like(out)
        sgemm(a, b, result)
        _copy(result, out)
    else:
        sgemm(a, b, out)


_copy = nv.jit(operands.copy, dynamic=True)
_clear = nv.jit(operands.clear, dynamic=True)


@nv.jit(dynamic=True)
def _launch(
    a: Any,
    b: Any,
    out: Any,
    extras: tuple[Any, ...],
    *,
    config: Config,
    epilogue: Any,
    spans: tuple[Spans, ...],
    empty: bool,
    repacked: tuple[bool, bool],
    staged: bool,
    by_tma: bool,
) -> None:
    if empty:
        a, b = (nv.scratch((n, _EMPTY_DEPTH), out.dtype, zeroed=True) for n in out.shape)
        b = b.T
    else:
        a, b = (
            operands.packed(x) if again else x for x, again in zip((a, b), repacked, strict=True)
        )
    result = nv.scratch(out.shape, out.dtype) if staged else out
    ending = nv.Epilogue(epilogue, extras, spans, config.swap, out.shape)
    multiply(a, b, result, config, ending, by_tma)
    if staged:
        operands.copy(result, out)


def multiply(a: Any, b: Any, out: Any, config: Config, epilogue: nv.Epilogue, by_tma: bool) -> None:
    """Launch a configuration's kernels from a host function. TMA must be able to read a and b."""
    matrices = (b.T, a.T, out.T) if config.swap else (a, b, out)
    if config.split > 1:
        split_gemm(*matrices, config, epilogue)
    elif config.slices > 1:
        sliced_gemm(*matrices, config, epilogue)
    else:
        persistent_gemm(*matrices, config, epilogue, by_tma)
