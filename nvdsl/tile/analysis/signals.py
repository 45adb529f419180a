"""The fences, flags and barriers by which a kernel's own code hands arrays to and from others."""

from __future__ import annotations

from mlir import ir

from nvdsl.emit.context import nested_ops
from nvdsl.lang.trace import current_kernel
from nvdsl.tile.analysis.dependence import LOOPS, ancestors, is_inside

_FENCE = "nvvm.memory.barrier"
_UPDATES = ("llvm.atomicrmw", "llvm.cmpxchg")
_ARRIVALS = ("nvvm.cluster.arrive", "nvvm.mbarrier.arrive")
_WAITS = ("nvvm.cluster.wait", "nvvm.griddepcontrol")


def _is_atomic(op: ir.Operation, *names: str) -> bool:
    """Whether it is one of `names`, and other blocks may see it."""
    if op.name not in names or str(op.operands[op.name == "llvm.store"].type) == "!llvm.ptr<3>":
        return False
    return op.name in _UPDATES or "syncscope" in op.attributes


def _reads_flag(op: ir.Operation) -> bool:
    return _is_atomic(op, "llvm.load", *_UPDATES) and any(True for _ in op.result.uses)


class Signals:
    """Those after `start`, where the user's code begins."""

    def __init__(self, start: ir.Operation) -> None:
        ops = nested_ops(start.parent)
        self._order = {op: at for at, op in enumerate(ops)}
        ops = ops[self._order[start] :]
        fences = [op for op in ops if op.name == _FENCE]
        self._releases = fences + [
            op for op in ops if _is_atomic(op, "llvm.store", *_UPDATES) or op.name in _ARRIVALS
        ]
        self._acquires = [op for op in ops if _reads_flag(op) or op.name in _WAITS]
        if self._acquires or any(op.name == "scf.while" for op in ops):
            self._acquires += fences  # otherwise nothing is waited for, and they only release
        if current_kernel("a tile kernel").cluster_size > 1:
            self._acquires += [op for op in ops if "mbarrier.try_wait" in op.name]

    @property
    def waits_for_others(self) -> bool:
        return bool(self._acquires)

    def _may_precede(self, first: ir.Operation, second: ir.Operation) -> bool:
        loops = (op for op in ancestors(first) if op.name in LOOPS and op in self._order)
        return self._order[first] < self._order[second] or any(is_inside(second, x) for x in loops)

    def acquires_before(self, op: ir.Operation) -> bool:
        return any(self._may_precede(acquire, op) for acquire in self._acquires)

    def releases_after(self, op: ir.Operation) -> bool:
        return any(self._may_precede(op, release) for release in self._releases)

    def acquires_in(self, loop: ir.Operation) -> bool:
        return any(is_inside(acquire, loop) for acquire in self._acquires)

    def releases_in(self, loop: ir.Operation) -> bool:
        return any(is_inside(release, loop) for release in self._releases)
