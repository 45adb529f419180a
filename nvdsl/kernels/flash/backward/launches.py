"""The traced host functions, which bring the arrays to one form and launch the three kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels import operands
from nvdsl.kernels.flash.backward import gradients, kernel, statistics
from nvdsl.kernels.flash.backward.batches import DenseBatch, PackedBatch
from nvdsl.kernels.flash.backward.problem import BackwardProblem, BackwardWorkspace
from nvdsl.kernels.flash.backward.schedule import Deal
from nvdsl.kernels.flash.backward.tiling import BackwardTiling
from nvdsl.kernels.flash.launches import aligned, as_one_matrix
from nvdsl.kernels.flash.scores import ScoreRule, Scoring

Arrays = tuple[nv.Array, ...]


class Plan(NamedTuple):
    """What is compiled in. With `folds`, dK and dV leave the main kernel in f32 parts."""

    tiling: BackwardTiling
    multiprocessors: int
    sign: int
    folds: bool
    repack_inputs: tuple[bool, ...]
    repack_results: tuple[bool, ...]
    mask_has_keys: bool = True


def _launch(problem: BackwardProblem, targets: Sequence[nv.Array], deal: Deal, plan: Plan) -> None:
    (dq, dk, dv), tiling = targets, plan.tiling
    workspace = BackwardWorkspace(problem, tiling, is_staggered=deal.stagger is not None)
    of_keys, of_values = dk, dv
    if plan.folds:
        shape = (problem.out.shape[0], deal.units, dk.shape[2])
        of_keys, of_values = (nv.scratch((*shape, x.shape[3]), nv.f32) for x in (dk, dv))
    statistics.prepare(problem, workspace, tiling)
    kernel.launch(
        problem,
        workspace,
        tiling,
        of_keys,
        of_values,
        deal,
        plan.multiprocessors,
        plan.mask_has_keys,
    )
    gradients.finish_queries(problem, workspace, tiling, dq)
    if plan.folds:
        gradients.fold(of_keys, dk)
        gradients.fold(of_values, dv)


def _aligned(inputs: Arrays, results: Arrays, plan: Plan) -> tuple[list[nv.Array], list[nv.Array]]:
    pairs = zip(results, plan.repack_results, strict=True)
    return (
        [aligned(x, repack) for x, repack in zip(inputs, plan.repack_inputs, strict=True)],
        [(nv.scratch(x.shape, x.dtype) if repack else x).aligned() for x, repack in pairs],
    )


def _deliver(targets: Sequence[nv.Array], results: Arrays, plan: Plan) -> None:
    for target, result, repack in zip(targets, results, plan.repack_results, strict=True):
        if repack:
            operands.copy(target, result)


@nv.jit(dynamic={"inputs": (0, 1, 2), "results": (0, 1, 2), "logs": True, "mask": True})
def dense(
    inputs: Arrays,
    results: Arrays,
    logs: Arrays,
    mask: nv.Array | None,
    rule: ScoreRule,
    deal: Deal,
    *,
    plan: Plan,
) -> None:
    """`inputs` are dO, Q, K, V and O. `logs` is the log-sum-exp, and its gradient if it has one."""
    (d_out, q, k, v, out), targets = _aligned(inputs, results, plan)
    if mask is not None and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    batch = DenseBatch((q.shape[2], k.shape[2]), plan.tiling)
    d_lse, scoring = logs[1] if len(logs) > 1 else None, Scoring(rule, plan.sign, False)
    problem = BackwardProblem(d_out, q, k, v, out, logs[0], d_lse, mask, batch, scoring)
    _launch(problem, targets, deal, plan)
    _deliver(targets, results, plan)


@nv.jit(dynamic={"inputs": (0, 1), "results": (0, 1), "logs": True, "starts": True})
def packed(
    inputs: Arrays,
    results: Arrays,
    logs: Arrays,
    starts: tuple[nv.Array, nv.Array],
    rule: ScoreRule,
    deal: Deal,
    *,
    plan: Plan,
) -> None:
    arrays, targets = _aligned(inputs, results, plan)
    d_out, q, k, v, out = map(as_one_matrix, arrays)
    batch = PackedBatch((q.shape[2], k.shape[2]), plan.tiling, starts)
    d_lse, scoring = logs[1][None] if len(logs) > 1 else None, Scoring(rule, plan.sign, False)
    problem = BackwardProblem(d_out, q, k, v, out, logs[0][None], d_lse, None, batch, scoring)
    _launch(problem, [*map(as_one_matrix, targets)], deal, plan)
    _deliver(targets, results, plan)


@nv.jit(dynamic=True)
def clear(result: nv.Array) -> None:
    operands.clear(result)
