"""The gradients of attention, on sequences of one length and on packed ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

import nvdsl as nv
from nvdsl import arrays
from nvdsl.kernels import operands
from nvdsl.kernels.flash import arguments
from nvdsl.kernels.flash.arguments import Window
from nvdsl.kernels.flash.backward import launches, tiling
from nvdsl.kernels.flash.backward.launches import Arrays, Plan
from nvdsl.kernels.flash.backward.schedule import Deal
from nvdsl.kernels.flash.scores import ScoreRule

A = TypeVar("A", bound=nv.Array)

_LONG = 2048  # queries, from which a larger tile gains more than it wastes at the edges


def attention_backward(
    grad: nv.Array,
    q: A,
    k: A,
    v: A,
    out: nv.Array,
    lse: nv.Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    window: Window | None = None,
    softcap: float | None = None,
    mask: nv.Array | None = None,
    grad_lse: nv.Array | None = None,
    grads: tuple[A, A, A] | None = None,
) -> tuple[A, A, A]:
    """dQ, dK and dV of `attention`, given `grad`, the gradient of its result.

    `out` and `lse` are what `attention` wrote for the same arguments. `grad_lse` is the gradient
    of `lse`, if that was used too. `grads` are three arrays to fill, shaped like `q`, `k` and `v`.
    """
    if grads is None:
        grads = _allocate(q, k, v)
    logs = (lse,) if grad_lse is None else (lse, grad_lse)
    _dense((grad, q, k, v, out), grads, logs, mask, causal, scale, window, softcap)
    return grads


def varlen_attention_backward(
    grad: nv.Array,
    q: A,
    k: A,
    v: A,
    out: nv.Array,
    lse: nv.Array,
    cu_seqlens_q: nv.Array,
    cu_seqlens_k: nv.Array,
    causal: bool = False,
    scale: float | None = None,
    *,
    window: Window | None = None,
    softcap: float | None = None,
    grad_lse: nv.Array | None = None,
    grads: tuple[A, A, A] | None = None,
) -> tuple[A, A, A]:
    """As `attention_backward`, for `varlen_attention`. Rows outside every sequence get zeros."""
    if grads is None:
        grads = _allocate(q, k, v)
    logs, starts = (lse,) if grad_lse is None else (lse, grad_lse), (cu_seqlens_q, cu_seqlens_k)
    _packed((grad, q, k, v, out), grads, logs, starts, causal, scale, window, softcap)
    return grads


def _allocate(q: A, k: A, v: A) -> tuple[A, A, A]:
    for name, array in (("q", q), ("k", k), ("v", v)):
        if not hasattr(array, "shape"):
            arrays.describe(array, name)  # which says what is wrong
    return arrays.empty_like(q), arrays.empty_like(k), arrays.empty_like(v)


class _Checked:
    """The descriptions of a call's arrays, given those of `q`, `k` and `v`."""

    def __init__(
        self,
        given: tuple[Arrays, Arrays, Arrays],
        primals: Sequence[arrays.Array],
        shapes: tuple[Sequence[int], Sequence[int]],
        **others: arrays.Array | None,
    ) -> None:
        (inputs, grads, logs), (q, k, v), (shape, lse_shape) = given, primals, shapes
        if not isinstance(grads, (tuple, list)) or len(grads) != 3:
            raise nv.ArgumentError("grads must be three arrays, for q, k and v")
        grad = operands.checked("grad", inputs[0], (q.dtype,), shape)
        out = operands.checked("out", inputs[4], (q.dtype,), shape)
        for name, array in zip(("lse", "grad_lse"), logs, strict=False):
            others[name] = operands.checked(name, array, (nv.f32,), lse_shape)
        results = {
            f"grads[{i}]": operands.checked_output(grads[i], q.dtype, like.shape, f"grads[{i}]")
            for i, like in enumerate(primals)
        }
        operands.on_one_device(q=q, k=k, v=v, grad=grad, out=out, **others, **results)
        self.inputs, self.results = (grad, q, k, v, out), [*results.values()]
        self._read = (*self.inputs, *others.values())
        if any(operands.overlaps_any(x, *self.results[:i]) for i, x in enumerate(self.results)):
            raise nv.ArgumentError("two of grads overlap")

    def plan(
        self, rule: ScoreRule, sign: int, sequences: int, mask: arrays.Array | None = None
    ) -> tuple[Deal, Plan]:
        _, q, k, v, out = self.inputs
        is_packed, heads, blocks = len(q.shape) == 3, q.shape[1], nv.multiprocessors(q)
        queries, keys = (
            nv.cdiv(x.shape[0], sequences) if is_packed else x.shape[2] for x in (q, k)
        )
        d = max(k.shape[-1], v.shape[-1])
        tiles = tiling.choose(d, queries >= _LONG, mask is not None, rule.softcap is not None)
        is_even = not is_packed and rule.right is None
        if rule.left is not None and rule.right is not None:
            queries, is_even = min(queries, rule.left + rule.right + tiles.keys), True
        is_broadcast = not is_packed and not out.shape[0] == k.shape[0] == v.shape[0]
        must_fold = is_broadcast or k.shape[1] != v.shape[1]
        group = math.gcd(heads // k.shape[1], heads // v.shape[1])
        jobs, steps = sequences * heads * nv.cdiv(keys, tiles.keys), nv.cdiv(queries, tiles.queries)
        each = tiling.heads_per_job(group, jobs, steps, is_even, must_fold, blocks)
        is_triangular = rule.left is None and rule.right is not None and each == 1
        together = tiling.units_together(
            nv.cdiv(keys, tiles.keys), is_triangular and queries >= _LONG, blocks
        )
        stagger = None
        if not is_packed and mask is None and rule.left is None and rule.softcap is None:
            units, sum_bytes = (
                sequences * heads // each,
                4 * math.prod(out.shape[:3]) * tiles.columns,
            )
            stagger = tiling.stagger(
                nv.cdiv(keys, tiles.keys), steps, blocks // units, sum_bytes, is_even
            )
        return Deal(heads // each, together, stagger), Plan(
            *(tiles, blocks, sign),
            folds=must_fold or each < group,
            repack_inputs=tuple(not operands.is_aligned(x) for x in self.inputs),
            repack_results=tuple(
                not operands.is_aligned(x) or operands.overlaps_any(x, *self._read)
                for x in self.results
            ),
            mask_has_keys=mask is None or mask.shape[-1:] == (keys,),
        )


def _clear(grads: Arrays) -> None:
    for gradient in grads:
        if 0 not in gradient.shape:
            launches.clear(gradient)


@nv.replay
def _dense(
    inputs: Arrays,
    grads: Arrays,
    logs: Arrays,
    mask: nv.Array | None,
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
) -> None:
    primals, shape = arguments.checked_dense(*inputs[1:4])
    _, _, keys, d = primals[1].shape
    rule, sign = arguments.checked_rule(d, causal, scale, window, softcap)
    given = None if mask is None else arguments.checked_mask(mask, (*shape[:3], keys))
    checked = _Checked((inputs, grads, logs), primals, (shape, shape[:3]), mask=given)
    if 0 in (*shape, keys):
        _clear(grads)
        return
    deal, plan = checked.plan(rule, sign, shape[0], given)
    launches.dense(inputs, tuple(grads), logs, mask, rule, deal, plan=plan)


@nv.replay
def _packed(
    inputs: Arrays,
    grads: Arrays,
    logs: Arrays,
    starts: tuple[nv.Array, nv.Array],
    causal: bool,
    scale: float | None,
    window: Window | None,
    softcap: float | None,
) -> None:
    primals, shape = arguments.checked_packed(*inputs[1:4])
    (keys, _, d), (of_q, of_k) = primals[1].shape, arguments.checked_starts(*starts)
    rule, sign = arguments.checked_rule(d, causal, scale, window, softcap)
    shapes, sequences = (shape, (shape[1], shape[0])), of_q.shape[0] - 1
    checked = _Checked((inputs, grads, logs), primals, shapes, cu_seqlens_q=of_q, cu_seqlens_k=of_k)
    if 0 in (*shape, keys, sequences):
        _clear(grads)
        return
    deal, plan = checked.plan(rule, sign, sequences)
    launches.packed(inputs, tuple(grads), logs, starts, rule, deal, plan=plan)
