"""What a tile operation needs of run-time sizes. The host tests it before the launch if it can."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import nullcontext

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.emit.context import SIMULATED, nested_ops
from nvdsl.emit.ops import DYNAMIC, constant, defining_op, emit, value
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.number import Number, cast
from nvdsl.tile.analysis.dependence import ancestors, array_sources, is_in_kernel, origins
from nvdsl.tile.program import on_host, written_before

_CHECK = "nvdsl.check"


def require(holds: bool | Number, message: str) -> None:
    if holds is not True:
        op = emit("cf.assert", cast(holds, dtypes.bool_), msg=ir.StringAttr.get(message))
        op.attributes[_CHECK] = ir.UnitAttr.get()


def expect(holds: bool | Number, message: str) -> None:
    """An assertion that only the simulator makes."""
    if holds is not True:
        op = emit("cf.assert", cast(holds, dtypes.bool_), msg=ir.StringAttr.get(message))
        op.attributes[SIMULATED] = ir.UnitAttr.get()


def expect_in_range(array: Array, axis: int, index: int | Number) -> None:
    """Have the simulator report a stray index, as it does elsewhere. TMA would pad it."""
    is_host_array = not is_in_kernel(defining_op(array))
    with on_host() if is_host_array else nullcontext():  # so the kernel need not be given it
        extent = array.shape[axis]
    message = f"the index is out of bounds for axis {axis} of {array.name}"
    expect((index >= 0) & (index < extent), message)


def require_inside(views: Iterable[Array]) -> None:
    """For views whose edges a tile cannot see: no slice behind them may pass its array's."""
    slices = {defining_op(source): view for view in views for source in array_sources(view)}
    for op, view in slices.items():
        if is_in_kernel(op) and op.name == "memref.subview":
            with written_before(op, op.location):
                require(
                    _is_inside(op),
                    f"this slice of {view.name} passes the array's edge, and a tile operation "
                    "cannot pad it after a step, a reshape, a branch or a loop; slice it last",
                )


def _is_inside(subview: ir.Operation) -> bool | Number:
    parent, *numbers = subview.operands
    given, inside = iter(numbers), True
    parts = (subview.attributes[f"static_{part}"] for part in ("offsets", "sizes", "strides"))
    for extent, start, size, step in zip(parent.shape, *parts, strict=True):
        start = next(given) if start == DYNAMIC else start
        if size > 0:  # a run-time size has been clipped
            for end in (start, start + (size - 1) * step):
                inside = inside & (end >= 0) & (end < extent)
    return inside


def move_to_host(launch: ir.Operation) -> None:
    """A check under a branch that the host cannot decide is made whichever way that goes."""
    for check in nested_ops(launch, "cf.assert"):
        if _CHECK not in check.attributes:
            continue
        del check.attributes[_CHECK]
        if (holds := _on_host(check.operands[0], launch)) is None:
            continue
        for inner, branch in zip((check, *ancestors(check)), ancestors(check), strict=False):
            if branch.name == "scf.if" and is_in_kernel(branch):
                if (taken := _on_host(branch.operands[0], launch)) is not None:
                    in_else = inner.block != branch.regions[0].blocks[0]
                    with on_host():
                        sides = (
                            (constant(1, "i1"), holds) if in_else else (holds, constant(1, "i1"))
                        )
                        holds = value("arith.select", "i1", taken, *sides)
        check.operands[0] = holds
        check.move_before(launch)


def _suits_host(op: ir.Operation) -> bool:
    if op.name == "memref.dim":
        return True
    kinds = [item.type for item in (*op.operands, *op.results)]
    are_whole = all(isinstance(kind, (ir.IntegerType, ir.IndexType)) for kind in kinds)
    return op.name.startswith("arith.") and are_whole


def _on_host(item: ir.Value, launch: ir.Operation) -> ir.Value | None:
    """`item`, computed again before the launch, if the host has all that it takes."""
    needed = set(filter(is_in_kernel, origins(item)))
    if not all(map(_suits_host, needed)):
        return None
    copies: dict[ir.Value, ir.Value] = {}
    with on_host():
        for op in filter(needed.__contains__, nested_ops(launch)):
            clone = op.clone()
            for at, operand in enumerate(op.operands):
                clone.operands[at] = copies.get(ir.Value(operand), operand)
            copies.update(zip(map(ir.Value, op.results), clone.results, strict=True))
    return copies.get(ir.Value(item), item)
