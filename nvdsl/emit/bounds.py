"""Bounds of what is reached by address, of which only the simulator knows.

Each is a cast that gives its first operand back, and is dropped before code is generated. To pass
one a stray index is no fault; to access memory with the result is.
"""

from __future__ import annotations

from mlir import ir

from nvdsl.emit.context import SIMULATED, nested_ops
from nvdsl.emit.dataflow import LOADS
from nvdsl.emit.ops import constant, constant_value, defining_op, emit, value

CAST = "builtin.unrealized_conversion_cast"
EXTENT, IN_VIEW, IN_TENSOR = "nvdsl.extent", "nvdsl.in_view", "nvdsl.in_tensor"
WHOLE_VIEW = "nvdsl.whole_view"
_INTEGER_CASTS = (
    "arith.index_cast",
    "arith.index_castui",
    "arith.trunci",
    "arith.extsi",
    "arith.extui",
)
_COMPUTING = ("scf.", "arith.", "math.", "memref.subview", "memref.dim", "llvm.inttoptr", CAST)


def below(index: ir.Value, extent: int) -> ir.Value:
    """`index`, which must lie in `range(extent)`."""
    if constant_value(index) is not None:
        return index
    # MLIR would fold a cast of one operand to its own type.
    return value(CAST, index.type, index, index, **{EXTENT: f"{extent} : i64"})


def in_view(address: ir.Value, view: ir.Value, *, whole: bool = False) -> ir.Value:
    """An `address` in a memref, whose first element, or all, must lie in the array it views."""
    marks = (IN_VIEW, WHOLE_VIEW) if whole else (IN_VIEW,)
    return value(CAST, address.type, address, view, **dict.fromkeys(marks, True))


def in_prefix(address: ir.Value, view: ir.Value, size: ir.Value) -> ir.Value:
    """An `address` of a row, whose first `size` bytes must lie in the array it views."""
    return value(CAST, address.type, address, view, size, **{IN_VIEW: True, WHOLE_VIEW: True})


def in_tensor(coordinate: ir.Value) -> ir.Value:
    """A TMA coordinate that picks a matrix, so that no edge is padded or clipped along its axis."""
    return value(CAST, coordinate.type, coordinate, coordinate, **{IN_TENSOR: True})


def is_in_tensor(coordinate: ir.Value) -> bool:
    op = defining_op(coordinate)
    while op is not None and op.name in _INTEGER_CASTS:
        op = defining_op(op.operands[0])
    return op is not None and IN_TENSOR in op.attributes


def keep_polling_loops(kernel: ir.Operation) -> None:
    """MLIR would delete a `while` loop that only loads, and with it the race that it is."""
    for loop in nested_ops(kernel, "scf.while"):
        names = {op.name for op in nested_ops(loop)}
        if names & set(LOADS) and all(x in LOADS or x.startswith(_COMPUTING) for x in names):
            with ir.InsertionPoint.at_block_begin(loop.regions[0].blocks[0]), loop.location:
                true = constant(1, "i1")
                opaque = value(CAST, true.type, true, true, **{EXTENT: "2 : i64"})
                check = emit("cf.assert", opaque, msg=ir.StringAttr.get(""))
                check.attributes[SIMULATED] = ir.UnitAttr.get()


def is_bound(op: ir.Operation) -> bool:
    return op.name == CAST and any(x in op.attributes for x in (EXTENT, IN_VIEW, IN_TENSOR))


def drop_bounds(root: ir.Operation) -> None:
    for op in filter(is_bound, nested_ops(root, CAST)):
        op.result.replace_all_uses_with(op.operands[0])
        op.erase()
