"""`gemm`: check the arguments, see how they lie in memory, and choose a configuration."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

import nvdsl as nv
from nvdsl.arrays import Array, describe, empty_like
from nvdsl.kernels import dispatch, operands
from nvdsl.kernels.matmul import choice, f32, residual
from nvdsl.kernels.matmul.config import Config
from nvdsl.kernels.matmul.launch import Form, OperandAccess, launch
from nvdsl.kernels.rule import extra_requests

A = TypeVar("A", bound=nv.Array)
Extra = nv.Array | float
Finish = Callable[..., object]

_DTYPES = (nv.f16, nv.bf16, nv.f32)
_ROWS, _COLUMNS = OperandAccess(-1, True), OperandAccess(-2, True)


def gemm(
    a: A,
    b: nv.Array,
    out: A | None = None,
    *,
    epilogue: Finish | None = None,
    extras: Sequence[Extra] | Extra = (),
) -> A:
    """NumPy's `matmul` for f16, bf16 or f32, summed in f32. `out` has their dtype, or f32.

    The result is `epilogue(tile, *extras)` if that is given. `tile` is the f32 product, for
    arithmetic element by element; its `shape` and `indices` are the result's. An extra is a number,
    or an array that broadcasts to the result. One alone needs no list.

    With torch's tensors it follows autocast and can be compiled. Without an epilogue it is
    differentiable.
    """
    listed = extras if type(extras) is tuple else _listed(extras)  # `type` spares a call
    if out is not None and epilogue is None and not listed:
        # A binding tests for gradients and tracers anyway, and autocast leaves `out=` alone.
        if plain_gemm.if_bound((a, b, out), {}):  # type: ignore[attr-defined]
            return out
    if dispatch.needs_operator(a, b, out):
        if out is None:
            a, b = dispatch.autocast(a), dispatch.autocast(b)
        if epilogue is None and not listed and dispatch.is_recorded(a, b, out):
            from nvdsl.kernels.matmul import operators

            return operators.call(a, b, out)
        if epilogue is not None and dispatch.is_compiling():
            from nvdsl.kernels.matmul import epilogue_operator

            return epilogue_operator.call(a, b, out, epilogue, listed)
    if out is None:
        out = empty_like(a, _result_shape(a, b))
    if epilogue is None and not listed:
        return plain_gemm(a, b, out)
    return plain_gemm(a, b, out, listed, epilogue=epilogue)


def _listed(extras: Sequence[Extra] | Extra) -> tuple[Extra, ...]:
    return tuple(extras) if isinstance(extras, (tuple, Sequence)) else (extras,)


def _result_shape(a: nv.Array, b: nv.Array) -> tuple[int, ...]:
    try:
        (rows, _), (_, columns) = a.shape, b.shape
    except (AttributeError, ValueError):
        return _checked_operands(a, b)[2]
    return rows, columns


def _checked_operands(a: nv.Array, b: nv.Array) -> tuple[Array, Array, tuple[int, ...]]:
    """Their descriptions, and the shape of their product."""
    left = operands.checked("a", a, _DTYPES)
    right = operands.checked("b", b, (left.dtype,))
    first, second = left.shape, right.shape
    if not first or not second:
        raise nv.ArgumentError(f"{'b' if first else 'a'} has the shape (); it must have an axis")
    if second[-2:][0] != first[-1]:
        wanted = ", ".join(["..."] * (len(second) > 2) + [str(first[-1]), "any"][: len(second)])
        raise nv.ArgumentError(f"b has the shape {second}; it must be ({wanted})")
    batch = first[:-2]
    if len(second) > 2:
        try:
            batch = np.broadcast_shapes(batch, second[:-2])
        except ValueError:
            raise nv.ArgumentError(
                f"a has the shape {first} and b {second}; their leading axes must broadcast"
            ) from None
    return left, right, batch + first[-2:-1] + second[1:][-1:]


def _checked_extra(name: str, extra: Extra, result: Array) -> Array | None:
    """The description of an array, with as many axes as the result."""
    if isinstance(extra, (int, float, np.generic)):
        return None
    found = describe(extra, name)
    operands.on_one_device(out=result, **{name: found})
    missing = len(result.shape) - len(found.shape)
    shape = (1,) * missing + found.shape
    if missing < 0 or any(
        n not in (1, whole) for n, whole in zip(shape, result.shape, strict=True)
    ):
        raise nv.ArgumentError(
            f"{name} has the shape {found.shape}; it must broadcast to {result.shape}"
        )
    return found._replace(shape=shape, strides=(0,) * missing + found.strides)


def _as_matrices(x: Array, has_rows: bool, has_columns: bool) -> Array:
    """With both axes of a matrix. This and the next two describe the views that `launch` takes."""
    shape, strides = x.shape, x.strides
    if not has_columns:
        shape, strides = (*shape, 1), (*strides, 0)
    if not has_rows:
        shape, strides = (*shape[:-1], 1, shape[-1]), (*strides[:-1], 0, strides[-1])
    return x._replace(shape=shape, strides=strides)


def _once_each(x: Array) -> Array:
    batch = [n if stride else 1 for n, stride in zip(x.shape[:-2], x.strides, strict=False)]
    return x._replace(shape=(*batch, *x.shape[-2:]))


def _folded(x: Array, rows: int) -> Array | None:
    """One matrix with the rows of the whole batch, if they are so many and evenly spaced."""
    axes = [(n, stride) for n, stride in zip(x.shape[:-1], x.strides, strict=False) if n != 1]
    pairs = zip(axes, axes[1:], strict=False)
    if math.prod(x.shape[:-1]) != rows or any(outer != n * step for (_, outer), (n, step) in pairs):
        return None
    return x._replace(
        shape=(rows, x.shape[-1]), strides=(axes[-1][1] if axes else 0, x.strides[-1])
    )


def _access(x: Array, usable: Callable[[Array, int], bool]) -> OperandAccess:
    if usable(x, -1):
        return _ROWS
    if usable(x, -2):
        return _COLUMNS
    return OperandAccess(-2 if x.strides[-2] == 1 != x.strides[-1] else -1, False)


def _extra_requests(x: Array, access: OperandAccess) -> float:
    return extra_requests(x.strides[-3 - access.axis] * x.dtype.itemsize) if access.in_place else 0


@nv.replay
def plain_gemm(
    a: nv.Array,
    b: nv.Array,
    out: A,
    extras: tuple[Extra, ...] = (),
    *,
    epilogue: Finish | None = None,
) -> A:
    run(a, b, out, extras, epilogue, None)
    return out


def run(
    a: nv.Array,
    b: nv.Array,
    out: nv.Array,
    extras: tuple[Extra, ...],
    epilogue: Finish | None,
    config: Config | f32.FmaTiling | None,
    cuts: bool = True,
    evenly: bool = False,
) -> None:
    """`gemm` in the given configuration, or else in the rule's."""
    left, right, shape = _checked_operands(a, b)
    dtypes = (left.dtype,) if left.dtype is nv.f32 else (left.dtype, nv.f32)
    result = operands.checked_output(out, dtypes, shape)
    operands.on_one_device(a=left, b=right, out=result)
    if not callable(epilogue) and (epilogue is not None or extras):
        raise nv.ArgumentError(
            f"epilogue is {epilogue!r}; it must be a function of a tile and the extras"
        )
    found = [_checked_extra(f"extras[{i}]", extra, result) for i, extra in enumerate(extras)]
    if 0 in shape:
        return
    varies = tuple([x and tuple([n != 1 for n in x.shape]) for x in found])
    staged, folds = operands.overlaps_any(result, left, right, *found), False
    has_axes = len(left.shape) > 1, len(right.shape) > 1
    if not len(left.shape) == len(right.shape) == 2:
        left = _once_each(_as_matrices(left, has_axes[0], True))
        right = _once_each(_as_matrices(right, True, has_axes[1]))
        result, *read = (_as_matrices(x, *has_axes) for x in (result, *found) if x)
        if len(result.shape) > 2 and math.prod(right.shape[:-2]) == 1:
            by_row = [x for x in read if math.prod(x.shape[:-1]) > 1]
            flat = [_folded(x, math.prod(result.shape[:-1])) for x in (left, result, *by_row)]
            if flat[0] and flat[1] and all(flat):
                folds, left, result = True, flat[0], flat[1]
    empty = not left.shape[-1]
    a_access, b_access = _access(left, operands.is_aligned), _access(right, operands.is_aligned)
    out_access = OperandAccess(-1, False) if staged else _access(result, operands.tma_can_write)
    rows, columns = result.shape[-2:]
    sizes = rows, columns, left.shape[-1], math.prod(result.shape[:-2])
    blocks = nv.multiprocessors(left)
    piped = None
    if extras and all(has_axes) and len(result.shape) == 2 and not empty:
        if a_access.axis == -1 and result.dtype is left.dtype:
            piped = residual.find(found, shape, left.dtype)
    if left.dtype is nv.f32:
        if min(sizes[:3]) < f32.REPACKS_FROM:
            a_access = b_access = _ROWS
        config = config or f32.choose(*sizes, out_access.axis, blocks)
    elif config is None:
        along_k = a_access.axis == -1, b_access.axis == -2
        rule = choice.rule_for(*along_k, epilogue is not None, piped is not None)
        extra = _extra_requests(left, a_access), _extra_requests(right, b_access)
        config, cuts, evenly = rule.choose(*sizes, blocks, extra)
    form = Form(a_access, b_access, out_access, folds, empty, staged, varies)
    if piped is not None and isinstance(config, Config) and residual.fits(config):
        form = form._replace(residual=piped)
    launch(a, b, out, extras, cuts, evenly, config=config, form=form, epilogue=epilogue)
