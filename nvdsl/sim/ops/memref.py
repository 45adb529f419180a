"""Loads, stores and atomics on memrefs. Indices are checked in each dimension."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from mlir import ir
from mlir.dialects.arith import AtomicRMWKind

from nvdsl.core.errors import KernelError, MemoryAccessError, SourceLine
from nvdsl.emit.bounds import is_bound
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.undefined import marks_of, set_marks, using
from nvdsl.sim.memory.actors import AccessSite, Ordering, Scope
from nvdsl.sim.memory.spaces import ALLOCATION_SHIFT
from nvdsl.sim.ops.arith import BINARY
from nvdsl.sim.ops.bounds import bound
from nvdsl.sim.ops.views import as_wide
from nvdsl.sim.values import Local, NDArray, NumpyType, Ref, Registers, Value, spread, uniform

# MLIR asks for acq_rel, but LLVM's back end drops the order of a read-modify-write.
_ATOMIC_RMW = Ordering(Scope.GPU)


def _out_of_bounds(
    strand: Strand, site: AccessSite, ref: Ref, indices: list[Value], length: int
) -> Exception:
    ends = [0] * (len(indices) - 1) + [length - 1]
    outside = np.zeros(strand.size, bool)
    for index, end, (low, high) in zip(indices, ends, ref.ranges(), strict=True):
        outside |= (index < low) | (index + end >= high)
    is_reshaped = not outside.any()
    if is_reshaped:
        offset = ref.offset + sum(as_wide(a) * b for a, b in zip(indices, ref.strides, strict=True))
        outside |= (offset < ref.span[0]) | (offset + length > ref.span[1])
    lane = int(outside.argmax())

    def in_lane(values: Sequence[Value]) -> list[int]:
        return [int(spread(value, strand.size)[lane]) for value in values]

    name = "a per-thread array"
    if type(ref.base) is not Local:
        (base,) = in_lane([ref.base])
        is_global = base >> ALLOCATION_SHIFT
        holder = strand.grid.allocation(base, site) if is_global else strand.block.shared
        name = holder.name_at(base)[0]
    position = list(map(str, in_lane(indices)))
    if length > 1:
        position[-1] += f":{int(position[-1]) + length}"
    shape, ranges = in_lane(ref.shape), [in_lane(pair) for pair in ref.ranges()]
    reason = f"{name}, which has shape {tuple(shape)} here"
    if is_reshaped:
        reason = f"a view with shape {tuple(shape)}, which there lies outside {name}"
    elif ranges != [[0, extent] for extent in shape]:
        part = ", ".join(f"{low}:{high}" for low, high in ranges)
        inside = f"only [{part}]" if all(low < high for low, high in ranges) else "nothing"
        reason = f"a view with shape {tuple(shape)}, of which {inside} lies inside {name}"
    return MemoryAccessError(
        f"{strand.who(lane)} {site.verb} [{', '.join(position)}] of {reason}", site.line
    )


def _element_offset(
    strand: Strand, site: AccessSite, ref: Ref, indices: list[Value], length: int
) -> Value:
    offset, last = ref.offset, len(indices) - 1
    inside: Value
    for axis, index in enumerate(indices):
        limit, stride = ref.shape[axis] - (length - 1 if axis == last else 0), ref.strides[axis]
        if type(index) is np.ndarray:
            index = index.astype(np.int64)
            if type(limit) is np.ndarray:
                inside = ((index >= 0) & (index < limit)).all()
            else:
                inside = np.maximum.reduce(index.view(np.uint64)) < limit
        else:
            index = int(index)
            inside = index >= 0 and (index < limit if type(limit) is int else np.all(index < limit))
        if inside and ref.clipped:
            low, high = ref.clipped[axis]
            inside = np.all((index >= low) & (index + (length - 1) * (axis == last) < high))
        if not inside:
            raise _out_of_bounds(strand, site, ref, indices, length)
        offset = offset + index * stride
    if ref.span and np.any((offset < ref.span[0]) | (offset + length > ref.span[1])):
        raise _out_of_bounds(strand, site, ref, indices, length)
    return offset


def _local_index(
    strand: Strand, ref: Ref, offset: Value, length: int | None, line: SourceLine | None
) -> Value:
    low, high = (offset.min(), offset.max()) if type(offset) is np.ndarray else (offset, offset)
    if low < 0 or high + (length or 1) > len(ref.base.data):
        raise MemoryAccessError("a view reaches outside its per-thread array", line)
    if type(offset) is np.ndarray:
        return offset if length is None else offset + np.arange(length)[:, None], strand.threads
    return offset if length is None else slice(offset, offset + length), strand.columns


def _alignment(op: Op, dtype: NumpyType) -> int:
    return int(op.attribute("alignment").value) if op.has("alignment") else dtype.itemsize


def _suspect_unwritten(strand: Strand, site: AccessSite, written: NDArray, offset: Value) -> None:
    item, lane = np.argwhere(~np.atleast_2d(written))[0].tolist()
    strand.grid.suspicion = strand.grid.suspicion or MemoryAccessError(
        f"{strand.who(lane)} reads element {spread(offset, strand.size)[lane] + item} of a "
        "per-thread array, which it has not written; nv.local does not start at zero",
        site.line,
    )


@handles("memref.load", "vector.load")
def _load(op: Op) -> Step:
    (source, *indices), out = op.operands, op.result
    site, dtype, length = op.site("reads"), op.dtype(), op.length()
    size, alignment, is_integer = dtype.itemsize, _alignment(op, dtype), dtype.kind in "ib"
    op.dtype(op.operand_type(0))

    def step(strand: Strand, r: Registers) -> None:
        ref = r[source]
        offset = _element_offset(strand, site, ref, [r[index] for index in indices], length or 1)
        if type(ref.base) is Local:
            place = _local_index(strand, ref, offset, length, site.line)
            if not ref.base.written[place].all():
                _suspect_unwritten(strand, site, ref.base.written[place], offset)
            value = ref.base.data[place].copy()
            r[out] = uniform(value) if is_integer else value
            if ref.base.undefined is not None:
                set_marks(strand, out, np.atleast_2d(ref.base.undefined[place]).max(axis=0))
        else:
            r[out] = access.load(strand, site, ref.base + offset * size, dtype, length, alignment)

    return step


@handles("memref.store", "vector.store")
def _store(op: Op) -> Step:
    value, target, *indices = op.operands
    site, dtype, length = (
        op.site("writes"),
        op.dtype(op.operand_type(1)),
        op.length(op.operand_type(0)),
    )
    size, alignment, causes = dtype.itemsize, _alignment(op, dtype), op.decoder.code.causes
    op.rule = using([target, *indices], causes, op.line)

    def step(strand: Strand, r: Registers) -> None:
        ref = r[target]
        offset = _element_offset(strand, site, ref, [r[index] for index in indices], length or 1)
        if type(ref.base) is Local:
            local, place = ref.base, _local_index(strand, ref, offset, length, site.line)
            local.data[place], local.written[place] = r[value], True
            if strand.block.undefined:
                if local.undefined is None:
                    local.undefined = np.zeros(local.data.shape, np.int32)
                local.undefined[place] = marks_of(strand, value)
        else:
            if strand.block.undefined:
                causes.require_defined(strand, marks_of(strand, value), site.line)
            access.store(strand, site, ref.base + offset * size, r[value], alignment)

    return step


@handles("builtin.unrealized_conversion_cast")
def _element_pointer(op: Op) -> Step:
    """A cast of a memref and indices gives the address of that element."""
    if is_bound(op.view.operation):
        return bound(op)
    (source, *indices), out = op.operands, op.result
    if not isinstance(op.operand_type(0), ir.MemRefType):
        raise op.unsupported(f"a cast from {op.operand_type(0)}")
    site, size = op.site("addresses"), op.dtype(op.operand_type(0)).itemsize

    def step(strand: Strand, r: Registers) -> None:
        ref = r[source]
        if type(ref.base) is Local:
            raise KernelError("an atomic needs global or shared memory", site.line)
        offset = _element_offset(strand, site, ref, [r[index] for index in indices], 1)
        r[out] = np.int64(size) * offset + ref.base

    return step


@handles("memref.atomic_rmw")
def _atomic(op: Op) -> Step:
    (value, target, *indices), out = op.operands, op.result
    site, size = op.site("atomically updates", _ATOMIC_RMW), op.dtype().itemsize
    kind = AtomicRMWKind(op.attribute("kind").value).name
    name = kind + "i" if kind in ("maxs", "maxu", "mins", "minu") else kind
    combine = (lambda old, new: new) if kind == "assign" else BINARY[name]

    def step(strand: Strand, r: Registers) -> None:
        ref = r[target]
        if type(ref.base) is Local:
            raise KernelError("an atomic needs global or shared memory", site.line)
        offset = _element_offset(strand, site, ref, [r[index] for index in indices], 1)
        address = ref.base + offset * size
        r[out] = access.update(strand, site, address, combine, r[value])

    return step
