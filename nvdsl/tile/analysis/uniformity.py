"""What depends on a thread's id."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from nvdsl.emit.context import defined_values, nested_ops
from nvdsl.tile.analysis.dependence import BOUNDS, ancestors, body_of, differs_by_thread
from nvdsl.tile.dialect import is_tile_op


def _carried(op: ir.Operation, position: int) -> Iterator[ir.Value]:
    """The names of one of the values that a branch or a loop carries."""
    yield from list(op.results)[position : position + 1]
    if op.name == "scf.for":
        yield body_of(op).arguments[1 + position]
    elif op.name == "scf.while":
        for region in range(2):
            yield from list(body_of(op, region).arguments)[position : position + 1]


class Uniformity:
    """Each finding comes with the op that read the id."""

    def __init__(self, launch: ir.Operation) -> None:
        self.divergent: dict[ir.Operation, ir.Operation] = {}  # branches and loops
        self._given: dict[ir.Operation, ir.Operation] = {}  # tile ops with such an operand
        pending = [(op.results[0], op) for op in nested_ops(launch) if differs_by_thread(op)]
        seen: set[ir.Value] = set()
        while pending:
            item, cause = pending.pop(0)
            if ir.Value(item) not in seen:
                seen.add(ir.Value(item))
                for use in item.uses:
                    found = self._follow(use.owner.operation, use.operand_number, cause)
                    pending += [(each, cause) for each in found]

    def _follow(self, op: ir.Operation, place: int, cause: ir.Operation) -> list[ir.Value]:
        if "nvdsl.role" in op.attributes:
            return []
        if is_tile_op(op):
            self._given.setdefault(op, cause)
            return list(op.results) if op.name in ("tile.slice", "tile.view", "tile.read") else []
        controls = {"scf.if": 1, "scf.condition": 1, "scf.for": BOUNDS}.get(op.name, 0)
        owner = op.parent if op.name in ("scf.yield", "scf.condition") else op
        if place < controls:
            self.divergent.setdefault(owner, cause)
            numbers = defined_values(owner)
            return [x for x in numbers if not isinstance(x.type, ir.RankedTensorType)]
        if owner.name.startswith("scf."):
            return list(_carried(owner, place - controls))
        return list(op.results)

    def of_control(self, op: ir.Operation) -> ir.Operation | None:
        """Why only some threads may run `op`."""
        return next(filter(None, map(self.divergent.get, ancestors(op))), None)

    def of_operands(self, op: ir.Operation) -> ir.Operation | None:
        return self._given.get(op)
