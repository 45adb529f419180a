"""Indices that no memref checks. A stray one is undefined, and so reported where it is used."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nvdsl.core.errors import MemoryAccessError
from nvdsl.emit.bounds import EXTENT, IN_TENSOR, WHOLE_VIEW
from nvdsl.sim.machine.decode import Op
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.undefined import Cause, make_undefined
from nvdsl.sim.values import RAW, Ref, Registers, Value


def _checked(
    op: Op, what: str, convert: Callable[[Value], Value], is_stray: Callable[[Registers], Value]
) -> Step:
    source, out = op.operands[0], op.result
    remedy = "Keep it in range, or skip the access where it is not."
    cause = Cause(MemoryAccessError, "an index is out of bounds", op.line, what, remedy)
    number = op.decoder.code.causes.add(cause)

    def step(strand: Strand, r: Registers) -> int | None:
        r[out] = convert(r[source])
        lanes = is_stray(r)
        if lanes.any() if type(lanes) is np.ndarray else lanes:
            return make_undefined(strand, out, lanes, number)
        return None

    return step


def gives_position(op: Op) -> bool:
    """Whether a narrowing cast gives an index, or a coordinate for TMA."""
    users = (use.owner.operation.name for use in op.view.operation.results[0].uses)
    is_coordinate = any(name.startswith("nvvm.cp.async.bulk.tensor") for name in users)
    return op.dtype() == np.int32 and (is_coordinate or str(op.result_type) == "index")


def narrowed_position(op: Op) -> Step:
    (source,), out = op.operands, op.result
    what = "a 64-bit index or coordinate does not fit in 32 bits, and is cut to them"
    return _checked(op, what, lambda x: x.astype(np.int32), lambda r: r[out] != r[source])


def _starts_outside(ref: Ref) -> Value:
    outside: Value = bool(ref.span) and (ref.offset < ref.span[0]) | (ref.offset >= ref.span[1])
    for low, high in ref.clipped:
        outside = outside | (low > 0) | (high <= 0)
    return outside


def _sticks_out(ref: Ref) -> Value:
    outside = _starts_outside(ref)
    for (_, high), extent in zip(ref.ranges(), ref.shape, strict=True):
        outside = outside | (high < extent)
    if ref.span:
        reach = sum((n - 1) * stride for n, stride in zip(ref.shape, ref.strides, strict=True))
        outside = outside | (ref.offset + reach >= ref.span[1])
    return outside


def bound(op: Op) -> Step:
    """One of the casts of `nvdsl.emit.bounds`."""
    limited = op.operands[1]
    if op.has(IN_TENSOR):  # the copy checks it
        return op.computes(lambda x, _: x)
    if len(op.operands) == 3:
        size, item_bytes = op.operands[2], op.dtype(op.operand_type(1)).itemsize

        def prefix(r: Registers) -> Ref:
            row: Ref = r[limited]
            return row._replace(shape=(r[size] // item_bytes,))

        what = "the valid part of a copy passes the edge of its array"
        return _checked(op, what, lambda x: x, lambda r: _sticks_out(prefix(r)))
    if op.has(WHOLE_VIEW):
        what = "a view passes the edge of its array"
        return _checked(op, what, lambda x: x, lambda r: _sticks_out(r[limited]))
    if not op.has(EXTENT):
        what = "a view starts outside its array"
        return _checked(op, what, lambda x: x, lambda r: _starts_outside(r[limited]))
    extent, unsigned = op.attribute(EXTENT).value, RAW[op.dtype().itemsize]
    what = f"an index is outside the range 0 to {extent - 1}"
    return _checked(op, what, lambda x: x, lambda r: r[limited].astype(unsigned) >= extent)
