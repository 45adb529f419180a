"""Cross-entropy and its gradient. Each reads the logits once, and keeps no row on chip."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from numbers import Integral
from typing import Literal, TypeVar, overload

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import dispatch, operands
from nvdsl.kernels.rowwise import reductions, spreads
from nvdsl.kernels.rowwise.arguments import checked_rows, is_same_view, new_like
from nvdsl.kernels.rowwise.reductions import Row, Spread

A = TypeVar("A", bound=nv.Array)

_TARGET_TYPES = (nv.i64, nv.i32)
_LOWEST = -3.4028234663852886e38  # finite, so that a logit of -inf less the maximum is no NaN


@overload
def cross_entropy(
    logits: A, targets: nv.Array, ignore_index: int = -100, *, return_stats: Literal[False] = False
) -> A: ...
@overload
def cross_entropy(
    logits: A, targets: nv.Array, ignore_index: int = -100, *, return_stats: Literal[True]
) -> tuple[A, A]: ...
def cross_entropy(
    logits: A, targets: nv.Array, ignore_index: int = -100, *, return_stats: bool = False
) -> A | tuple[A, A]:
    """Each row's `-log(softmax(logits)[target])` in f32, for logits [..., classes].

    `targets` [...] is i64 or i32. A target of `ignore_index` gives 0, and any other that is no
    class gives NaN. `return_stats` adds what `cross_entropy_backward` needs: f32 [..., 2].
    """
    ignore_index = _checked_index(ignore_index)
    if dispatch.needs_operator(logits, targets) and dispatch.is_recorded(logits, targets):
        from nvdsl.kernels.rowwise import operators

        results = operators.cross_entropy(logits, targets, ignore_index)
        return results if return_stats else results[0]
    rows = checked_rows("logits", logits).shape[:-1]
    loss = arrays.empty_like(logits, rows, nv.f32)
    stats = arrays.empty_like(logits, (*rows, 2), nv.f32) if return_stats else None
    plain_cross_entropy(logits, targets, ignore_index, loss, stats)
    return loss if stats is None else (loss, stats)


def cross_entropy_backward(
    grad: nv.Array,
    logits: A,
    targets: nv.Array,
    stats: nv.Array,
    ignore_index: int = -100,
    out: A | None = None,
) -> A:
    """The gradient of `cross_entropy`'s logits, from the f32 gradient of its losses and its stats.

    `out` may be `logits` itself, which then needs no more memory.
    """
    out = new_like(logits, "logits") if out is None else out
    return _backward(grad, logits, targets, stats, _checked_index(ignore_index), out)


def _checked_index(ignore_index: int) -> int:
    if not isinstance(ignore_index, Integral) or not nv.i64.holds(int(ignore_index)):
        raise nv.ArgumentError(f"ignore_index is {ignore_index!r}; it must be a 64-bit integer")
    return int(ignore_index)


def _checked(logits: nv.Array, targets: nv.Array) -> tuple[arrays.Array, arrays.Array]:
    source = checked_rows("logits", logits)
    if not source.shape[-1]:
        raise nv.ArgumentError(f"logits has the shape {source.shape}; it needs at least one class")
    return source, operands.checked("targets", targets, _TARGET_TYPES, source.shape[:-1])


@nv.replay
def plain_cross_entropy(
    logits: nv.Array, targets: nv.Array, ignore_index: int, loss: nv.Array, stats: nv.Array | None
) -> None:
    source, classes = _checked(logits, targets)
    operands.on_one_device(logits=source, targets=classes)
    if 0 not in source.shape:
        spread = spreads.streamed(source.shape[-1], *spreads.widest_vector(source, source))
        launch = _of_rank(_launch_forward, len(source.shape), "loss")
        launch(logits, targets, ignore_index, loss, stats, spread=spread)


@nv.replay
def _backward(
    grad: nv.Array, logits: nv.Array, targets: nv.Array, stats: nv.Array, ignore_index: int, out: A
) -> A:
    source, classes = _checked(logits, targets)
    incoming = operands.checked("grad", grad, (nv.f32,), classes.shape)
    saved = operands.checked("stats", stats, (nv.f32,), (*classes.shape, 2))
    target = operands.checked_output(out, source.dtype, source.shape)
    operands.on_one_device(logits=source, targets=classes, grad=incoming, stats=saved, out=target)
    if 0 not in source.shape:
        # A thread writes only elements that it alone reads.
        unless_itself = None if is_same_view(source, target) else source
        staged = operands.overlaps_any(target, unless_itself, classes, incoming, saved)
        spread = spreads.streamed(source.shape[-1], *spreads.widest_vector(source, target))
        launch = _of_rank(_launch_backward, len(source.shape), "grad", "out")
        launch(logits, targets, ignore_index, grad, stats, out, spread=spread, staged=staged)
    return out


@cache
def _of_rank(function: Callable[..., None], rank: int, *others: str) -> Callable[..., None]:
    names = ("logits", "targets", "stats", *others)
    return nv.jit(dynamic=dict.fromkeys(names, tuple(range(rank - 1))))(function)


def _launch_forward(
    logits: nv.Array,
    targets: nv.Array,
    ignore_index: nv.Integer,
    loss: nv.Array,
    stats: nv.Array | None,
    *,
    spread: Spread,
) -> None:
    def losses(row: Row) -> None:
        top, total = _max_and_sum(row)
        if row.is_first_thread:
            target, log_total = targets[row.at], nv.log(total)
            is_class = 0 <= target < row.width
            logit = logits[(*row.at, target)].astype(nv.f32) if is_class else math.nan
            loss[row.at] = nv.where(target == ignore_index, 0, top - logit + log_total)
            if stats is not None:
                # Apart, since a large maximum would round the logarithm away.
                stats[(*row.at, 0)], stats[(*row.at, 1)] = top, log_total

    reductions.launch(losses, logits, logits, (), (), spread)


def _max_and_sum(row: Row) -> tuple[nv.Number, nv.Number]:
    """The row's maximum, and the sum of `exp(x - maximum)`. A thread rescales as it goes."""
    top, total, fast = nv.const(_LOWEST), nv.const(0.0), row.dtype.bits == 16

    def add(top: nv.Number, total: nv.Number, values: nv.Fragment) -> tuple[nv.Number, nv.Number]:
        higher = nv.maximum(top, values.max()[0].astype(nv.f32))
        powers = nv.exp(values.astype(nv.f32) - higher, fast=fast)
        return higher, total * nv.exp(top - higher, fast=fast) + powers.sum()[0]

    if ends := row.ends(fill=-math.inf):
        top, total = add(top, total, nv.vector(ends))
    for first in row.batches():
        top, total = add(top, total, nv.vector(row.batch(first, fill=-math.inf)))
    row_top = row.join(top, nv.maximum)
    return row_top, row.join(total * nv.exp(top - row_top))


def _launch_backward(
    logits: nv.Array,
    targets: nv.Array,
    ignore_index: nv.Integer,
    grad: nv.Array,
    stats: nv.Array,
    out: nv.Array,
    *,
    spread: Spread,
    staged: bool,
) -> None:
    def gradients(row: Row) -> None:
        target, top, log_total = targets[row.at], stats[(*row.at, 0)], stats[(*row.at, 1)]
        is_ignored = target == ignore_index
        factor = nv.where(0 <= target < row.width, grad[row.at], math.nan)
        scale, target_column = factor * nv.exp(-log_total), target.astype(nv.i32)

        def gradient(x: nv.Fragment, column: nv.Integer) -> nv.Fragment:
            result = nv.exp(x - top, fast=row.dtype.bits == 16) * scale
            if 0 <= target_column - column < x.shape[0]:
                result -= nv.where(x.indices(0) == target_column - column, factor, 0)
            return nv.where(is_ignored, 0, result)

        row.write(gradient, with_column=True)

    result = nv.scratch(out.shape, out.dtype) if staged else out
    reductions.launch(gradients, logits, result, (), (), spread)
    if staged:
        operands.copy(result, out)
