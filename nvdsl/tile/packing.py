"""Between a tile kernel's tensors and the fragments that its low-level code sees."""

from __future__ import annotations

import math

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout, Mode
from nvdsl.emit.ops import defining_op, pick, vector_of
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.number import Number
from nvdsl.tile import layouts
from nvdsl.tile.dialect import TensorType, create
from nvdsl.tile.program import current_program, type_of


def layout_of(tensor: ir.Value) -> Layout:
    threads, op, kind = current_program().threads, defining_op(tensor), type_of(tensor)
    if op is not None and op.name == "tile.transpose" and len(kind.shape) == 2:
        return layout_of(op.operands[0]).transposed()
    if (layout := layouts.low_level_layout(kind.shape, threads)) is not None:
        return layout
    digits = layouts.blocked(kind.shape, threads, len(kind.shape) - 1, 1)
    if (layout := layouts.spread(digits, kind.shape)).shape != kind.shape:
        raise TraceError(
            f"low-level code cannot take <fragment {kind}>, which {threads} threads do not share "
            "evenly"
        )
    return layout


def unpacked(tensor: ir.Value) -> Fragment:
    layout, kind = layout_of(tensor), type_of(tensor)
    own = layouts.spread(layout.threads, kind.shape)
    vector = vector_of(len(own.positions), kind.dtype.mlir)
    raw = create("unpack", tensor, results=[vector], layout=layouts.spelled(own.threads)).result
    return Fragment(layout, Number(pick(raw, layouts.lanes_of(own, layout)), kind.dtype))


def packed(fragment: Fragment) -> ir.Value | None:
    """It as a tensor, if all the kernel's threads hold it in a layout that inference knows."""
    threads = current_program().threads
    digits = fragment.layout.threads or (Mode(threads, None),)
    if math.prod(digit.extent for digit in digits) != threads or not layouts.nests(digits):
        return None
    own = layouts.spread(digits, fragment.shape)
    if own.shape != fragment.shape or {*own.positions} != {*fragment.layout.positions}:
        return None
    values = pick(fragment.values, layouts.lanes_of(fragment.layout, own))
    kind = TensorType(fragment.shape, fragment.dtype).mlir
    return create("pack", values, results=[kind], layout=layouts.spelled(own.threads)).result
