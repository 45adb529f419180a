"""`gemm`'s host function: see the arrays as batches of matrices, and copy the awkward ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, cast

import nvdsl as nv
from nvdsl.kernels import operands
from nvdsl.kernels.matmul import f32, kernel
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.kernel import Cutting
from nvdsl.kernels.matmul.residual import Residual

_EMPTY_DEPTH = 8  # an empty sum is computed as one of this many zeros
_TMA_RANK = 5


class OperandAccess(NamedTuple):
    """The axis along which a matrix's elements lie closest, and whether it is used in place."""

    axis: int
    in_place: bool


class Form(NamedTuple):
    """What a trace must know of the arguments, beside their types."""

    a: OperandAccess
    b: OperandAccess
    out: OperandAccess
    folds: bool = False  # the batch axes join the rows, since they all meet one matrix of b
    empty: bool = False  # K is 0
    staged: bool = False  # out overlaps an input
    varies: tuple[tuple[bool, ...] | None, ...] = ()  # for each extra, as `nv.Epilogue` takes it
    residual: int | None = None  # the index of an extra that goes through the pipeline


def _oriented(x: nv.Array, axis: int) -> nv.Array:
    """The same view, with the one unit stride that the compiler knows of on `axis`."""
    strides = [nv.where(n == 1, 8, s) for n, s in zip(x.shape, x.strides, strict=True)]
    strides[axis] = 1
    return x.as_strided(x.shape, strides)


def _folded(x: nv.Array) -> nv.Array:
    pitch = x.strides[0]
    for extent, stride in zip(x.shape[1:-1], x.strides[1:-1], strict=True):
        pitch = nv.where(extent == 1, pitch, stride)
    return x.as_strided((math.prod(x.shape[:-1]), x.shape[-1]), (pitch, x.strides[-1]))


def _once_each(x: nv.Array) -> nv.Array:
    """Without the repeats of a broadcast batch."""
    batch = [nv.where(s == 0, 1, n) for n, s in zip(x.shape[:-2], x.strides, strict=False)]
    return x.as_strided((*batch, *x.shape[-2:]), x.strides) if batch else x


def _readable(x: nv.Array, access: OperandAccess) -> nv.Array:
    if not access.in_place and access.axis == -2:
        x = operands.transposed(operands.packed(operands.transposed(x)))
    elif not access.in_place:
        x = operands.packed(x)
    return x


@nv.jit(dynamic=True)
def launch(
    a: nv.Array,
    b: nv.Array,
    out: nv.Array,
    extras: tuple[nv.Array | nv.Scalar, ...],
    cuts: bool,
    evenly: bool,
    *,
    config: Config | f32.FmaTiling,
    form: Form,
    epilogue: Callable[..., object] | None,
) -> None:
    """`out = epilogue(a @ b, *extras)`, as NumPy's `matmul` reads their shapes."""
    shape, has_rows, has_columns = out.shape, a.ndim > 1, b.ndim > 1
    batch_rank = out.ndim - has_rows - has_columns

    def as_matrices(x: nv.Array) -> nv.Array:
        """For an array that broadcasts to the result."""
        own = [None] * (len(shape) - x.ndim) + [slice(None)] * x.ndim
        rows = own[batch_rank] if has_rows else None
        x = x[(*own[:batch_rank], rows, own[-1] if has_columns else None)]
        return _folded(x) if form.folds else x

    axes = [-2 if form.folds else axis - 2 for axis in range(-batch_rank, 0)]
    axes += [axis for axis, is_there in ((-2, has_rows), (-1, has_columns)) if is_there]
    pairs = zip(extras, form.varies, strict=True)
    matrices = [x if varies is None else as_matrices(cast(nv.Array, x)) for x, varies in pairs]
    ending = nv.Epilogue(epilogue, shape, matrices, form.varies, axes)
    a, b = _once_each(a if has_rows else a[None]), _once_each(b if has_columns else b[:, None])
    if form.folds:
        a, b = _folded(a), b[(0,) * (b.ndim - 2) + (...,)]
    out = as_matrices(out)
    if form.empty:
        a, b = (nv.scratch((n, _EMPTY_DEPTH), a.dtype, zeroed=True) for n in out.shape[-2:])
        b = b.T
    else:
        a, b = _readable(a, form.a), _readable(b, form.b)
    result = nv.scratch(out.shape, out.dtype) if form.staged else out
    if isinstance(config, Config):
        if not form.empty:
            a, b = _oriented(a, form.a.axis), _oriented(b, form.b.axis)
        result = _oriented(result, form.out.axis) if form.out.in_place else result
        residual = None
        if form.residual is not None:
            extra = _oriented(cast(nv.Array, matrices[form.residual]), -1)
            residual = Residual(extra, form.residual, config)
        _multiply(a, b, result, config, Cutting(cuts, evenly), ending, form.out.in_place, residual)
    else:
        f32.multiply(a, b, result, config, ending)
    if form.staged:
        operands.copy(result, out)


def _multiply(
    a: nv.Array,
    b: nv.Array,
    out: nv.Array,
    config: Config,
    cutting: Cutting,
    epilogue: nv.Epilogue,
    by_tma: bool,
    residual: Residual | None = None,
) -> None:
    """A launch for each index of the batch axes that a tensor map cannot hold."""
    if out.ndim <= _TMA_RANK:
        kernel.multiply(a, b, out, config, cutting, epilogue, by_tma, residual)
        return
    for i in nv.range(out.shape[0]):
        parts = [x[nv.minimum(i, x.shape[0] - 1)] if x.ndim == out.ndim else x for x in (a, b)]
        inner = replace(epilogue, outer=(*epilogue.outer, i))
        _multiply(parts[0], parts[1], out[i], config, cutting, inner, by_tma)
