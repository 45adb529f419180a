"""The scope and the strength that an op's attributes give it."""

from __future__ import annotations

from mlir.dialects.llvm import AtomicOrdering

from nvdsl.sim.machine.decode import Op
from nvdsl.sim.memory.actors import Ordering, Scope

_SCOPES = {"block": Scope.BLOCK, "cta": Scope.BLOCK, "cluster": Scope.CLUSTER}
_BOTH = (AtomicOrdering.acq_rel, AtomicOrdering.seq_cst)


def scope_named(name: str) -> Scope:
    return _SCOPES.get(name, Scope.GPU)


def llvm_ordering(op: Op, attribute: str = "ordering") -> Ordering:
    """A volatile access, which has none, is relaxed."""
    strength = AtomicOrdering(op.attribute(attribute).value) if op.has(attribute) else None
    return Ordering(
        scope_named(op.word("syncscope")),
        acquires=strength in (AtomicOrdering.acquire, *_BOTH),
        releases=strength in (AtomicOrdering.release, *_BOTH),
    )


def mbarrier_ordering(op: Op) -> Ordering:
    """An arrive releases and a wait acquires, within the block, unless the op says otherwise."""
    is_strong = op.word("relaxed", "false") == "false"
    scope = scope_named(op.word("nvdsl.scope") or op.word("scope", "cta"))
    return Ordering(scope, acquires=is_strong, releases=is_strong)
