"""The traced host functions, which bring the arrays to one form and launch the three kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import nvdsl as nv
from nvdsl.kernels import operands
from nvdsl.kernels.flash.backward import gradients, kernel, statistics
from nvdsl.kernels.flash.backward.batches import DenseBatch, PackedBatch
from nvdsl.kernels.flash.backward.problem import Problem, Workspace
from nvdsl.kernels.flash.backward.tiling import Tiling
from nvdsl.kernels.flash.launches import aligned, as_one_matrix
from nvdsl.kernels.flash.scores import Rule, Scoring

Arrays = tuple[nv.Array, ...]


class Plan(NamedTuple):
    """What is compiled in. With `folds`, dK and dV leave the main kernel in f32 parts."""

    tiling: Tiling
    multiprocessors: int
    sign: int
    folds: bool
    repack_inputs: tuple[bool, ...]
    repack_results: tuple[bool, ...]
    mask_has_keys: bool = True


def _launch(problem: Problem, targets: Sequence[nv.Array], units: nv.Integer, plan: Plan) -> None:
    (dq, *others), tiling = targets, plan.tiling
    workspace, parts = Workspace(problem, tiling), others
    if plan.folds:
        parts = [nv.scratch((problem.out.shape[0], units, *x.shape[2:]), nv.f32) for x in others]
    statistics.prepare(problem, workspace, tiling)
    kernel.launch(problem, workspace, tiling, *parts, plan.multiprocessors, plan.mask_has_keys)
    gradients.finish_queries(problem, workspace, tiling, dq)
    if plan.folds:
        for part, gradient in zip(parts, others, strict=True):
            gradients.fold(part, gradient)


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
    rule: Rule,
    units: int,
    *,
    plan: Plan,
) -> None:
    """`inputs` are dO, Q, K, V and O. `logs` is the log-sum-exp, and its gradient if it has one.

    A job serves one of `units` equal runs of the queries' heads.
    """
    arrays, targets = _aligned(inputs, results, plan)
    if mask is not None and mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    batch = DenseBatch((arrays[1].shape[2], arrays[2].shape[2]), plan.tiling)
    lse, d_lse = (*logs, None)[:2]
    problem = Problem(*arrays, lse, d_lse, mask, batch, Scoring(rule, plan.sign, False))
    _launch(problem, targets, units, plan)
    _deliver(targets, results, plan)


@nv.jit(dynamic={"inputs": (0, 1), "results": (0, 1), "logs": True, "starts": True})
def packed(
    inputs: Arrays,
    results: Arrays,
    logs: Arrays,
    starts: tuple[nv.Array, nv.Array],
    rule: Rule,
    units: int,
    *,
    plan: Plan,
) -> None:
    arrays, targets = _aligned(inputs, results, plan)
    batch = PackedBatch((arrays[1].shape[0], arrays[2].shape[0]), plan.tiling, starts)
    lse, d_lse = (*(x[None] for x in logs), None)[:2]
    scoring = Scoring(rule, plan.sign, False)
    problem = Problem(*map(as_one_matrix, arrays), lse, d_lse, None, batch, scoring)
    _launch(problem, [*map(as_one_matrix, targets)], units, plan)
    _deliver(targets, results, plan)


@nv.jit(dynamic=True)
def clear(result: nv.Array) -> None:
    operands.clear(result)
