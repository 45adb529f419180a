"""Bounds of what is reached by address, of which only the simulator knows.

Each is a cast that gives its first operand back, and is dropped before code is generated. To pass
one a stray index is no fault; to access memory with the result is.
"""

from __future__ import annotations

from mlir import ir

from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import constant_value, value

CAST = "builtin.unrealized_conversion_cast"
EXTENT, IN_VIEW = "nvdsl.extent", "nvdsl.in_view"


def below(index: ir.Value, extent: int) -> ir.Value:
    """`index`, which must lie in `range(extent)`."""
    if constant_value(index) is not None:
        return index
    # MLIR would fold a cast of one operand to its own type.
    return value(CAST, index.type, index, index, **{EXTENT: f"{extent} : i64"})


def in_view(address: ir.Value, view: ir.Value) -> ir.Value:
    """An `address` in a memref, whose first element must lie inside the array that it views."""
    return value(CAST, address.type, address, view, **{IN_VIEW: True})


def is_bound(op: ir.Operation) -> bool:
    return op.name == CAST and (EXTENT in op.attributes or IN_VIEW in op.attributes)


def drop_bounds(root: ir.Operation) -> None:
    for op in filter(is_bound, nested_ops(root, CAST)):
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
