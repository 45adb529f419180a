"""Fences, `griddepcontrol`, and hints that change nothing."""

from __future__ import annotations

from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.grid import FENCES
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.memory.actors import Ordering
from nvdsl.sim.memory.model import Space
from nvdsl.sim.ops.orderings import llvm_ordering, scope_named
from nvdsl.sim.values import Registers


@handles(
    "nvvm.prefetch",
    "nvvm.cp.async.bulk.prefetch",
    "nvvm.cp.async.bulk.tensor.prefetch",
    "nvvm.nanosleep",
    "llvm.intr.assume",
)
def _no_effect(op: Op) -> None:
    return None


@handles("nvvm.griddepcontrol")
def _dependent_launch(op: Op) -> Step:
    def wait(strand: Strand, r: Registers) -> None:
        strand.model.lifetimes.wait_for_previous_kernel(strand.team)
        strand.block.has_waited_for_previous_kernel = True

    def allow(strand: Strand, r: Registers) -> None:
        if not strand.model.lifetimes.follows_previous_kernel(strand.team):
            strand.block.allows_next_kernel_early = True

    return wait if op.word("kind") == "wait" else allow


@handles(*FENCES)
def _fence(op: Op) -> Step:
    ordering = Ordering(scope_named(op.word("scope", "cluster")), acquires=True, releases=True)
    if op.name == "llvm.fence":
        ordering = llvm_ordering(op)
    return lambda strand, r: strand.model.fence(strand.team, ordering)


@handles("nvvm.fence.proxy")
def _fence_proxy(op: Op) -> Step | None:
    kind, shared = op.word("kind"), {Space.OWN_SHARED, Space.CLUSTER_SHARED}
    if kind == "async.shared" and op.word("space") != "cluster":
        shared = {Space.OWN_SHARED}
    kinds = {"async": set(Space), "async.shared": shared, "async.global": {Space.GLOBAL}}
    if (spaces := kinds.get(kind)) is None:
        return None
    return lambda strand, r: strand.model.fence_proxy(strand.team, spaces)
