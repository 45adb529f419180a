"""The `memref` dialect, and vector loads and stores. Indices are checked in each dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects.arith import AtomicRMWKind

from nvdsl.core.errors import KernelError, MemoryAccessError, SourceLine
from nvdsl.emit.bounds import is_bound
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, Registers, Step, handles
from nvdsl.sim.machine.strand import Strand
from nvdsl.sim.machine.undefined import marks_of, set_marks, using
from nvdsl.sim.memory.actors import AccessSite, Ordering, Scope
from nvdsl.sim.memory.spaces import ALLOCATION_SHIFT, JUNK, SHARED_START
from nvdsl.sim.ops.arith import BINARY
from nvdsl.sim.ops.bounds import bound
from nvdsl.sim.values import Local, NDArray, Ref, spread, uniform

_DYNAMIC = -(2**63)
# MLIR asks for acq_rel, but LLVM's back end drops the order of a read-modify-write.
_ATOMIC_RMW = Ordering(Scope.GPU)


def _wide(value: Any) -> Any:
    """An index as a Python integer, or as int64 lanes, so that addresses cannot wrap."""
    return value.astype(np.int64) if type(value) is np.ndarray else int(value)


def _mixed(static: Sequence[int], dynamic: Sequence[int]) -> Callable[[Registers], tuple[Any, ...]]:
    """Reads a list whose dynamic entries are in registers."""
    registers = iter(dynamic)
    entries = [(number, next(registers) if number == _DYNAMIC else None) for number in static]
    return lambda r: tuple(
        [n if register is None else _wide(r[register]) for n, register in entries]
    )


def _dense(shape: Sequence[Any], innermost: Any = 1) -> tuple[Any, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * innermost for axis in range(len(shape)))


def _derives(op: Op, function: Callable[[Ref, Registers], Any]) -> Step:
    source, out = op.operands[0], op.result

    def step(strand: Strand, r: Registers) -> None:
        r[out] = function(r[source], r)

    return step


@handles("gpu.dynamic_shared_memory")
def _shared(op: Op) -> Step:
    out = op.result

    def step(strand: Strand, r: Registers) -> None:
        r[out] = Ref(SHARED_START, 0, (strand.grid.kernel.shared_bytes,), (1,))

    return step


@handles("memref.alloca")
def _alloca(op: Op) -> Step:
    out, dtype, shape = op.result, op.dtype(), tuple(op.result_type.shape)
    if op.operands:
        raise op.unsupported("a per-thread array whose size is a run-time value")

    def step(strand: Strand, r: Registers) -> None:
        block = strand.block
        if out not in block.locals:
            junk = np.full((math.prod(shape), block.size * dtype.itemsize), JUNK, np.uint8)
            data = junk != 0 if dtype.kind == "b" else junk.view(dtype)
            block.locals[out] = Local(data, np.zeros(data.shape, bool))
        block.locals[out].written[:, strand.columns] = False
        r[out] = Ref(block.locals[out], 0, shape, _dense(shape))

    return step


@handles("memref.cast", "memref.memory_space_cast", "memref.assume_alignment")
def _cast(op: Op) -> Step:
    return op.computes(lambda ref: ref)


@handles("memref.view")
def _view(op: Op) -> Step:
    _, shift, *sizes = op.operands
    shape_of, line = _mixed(op.result_type.shape, sizes), op.line

    def view(ref: Ref, r: Registers) -> Ref:
        if type(ref.base) is Local:
            raise KernelError("the simulator cannot view a per-thread array as another type", line)
        shape = shape_of(r)
        return Ref(ref.base + ref.offset + _wide(r[shift]), 0, shape, _dense(shape))

    return _derives(op, view)


def _slicing(op: Op) -> list[Callable[[Registers], tuple[Any, ...]]]:
    return [
        _mixed(op.numbers(f"static_{x}"), op.variadic(x)) for x in ("offsets", "sizes", "strides")
    ]


def _kept_axes(op: Op) -> list[int]:
    """The axes that a rank-reducing subview keeps. Those that it drops have one element."""
    sizes, wanted = op.numbers("static_sizes"), list(op.result_type.shape)
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        if len(kept) < len(wanted) and size == wanted[len(kept)]:
            kept.append(axis)
    return kept


def _clipped(windows: list[Any], kept: list[int]) -> tuple[tuple[Any, Any], ...]:
    """What a subview may touch. To take it is no fault: a masked access may never use the rest."""
    ranges, whole = [], True
    for start, size, step, (low, high) in windows:
        ends = low - start, high - 1 - start
        near, far = ends if np.all(step > 0) else ends[::-1]
        first, stop = -(-near // step), far // step + 1
        fits = (first <= 0) & (stop >= size)
        if fits if type(fits) is bool else fits.all():
            ranges.append((0, size))
        else:
            ranges.append((_wide(np.maximum(first, 0)), _wide(np.minimum(stop, size))))
            whole = False
    if whole:
        return ()
    exists = math.prod(low < high for axis, (low, high) in enumerate(ranges) if axis not in kept)
    return tuple((ranges[axis][0], ranges[axis][1] * exists) for axis in kept)


@handles("memref.subview")
def _subview(op: Op) -> Step:
    (offsets, sizes, steps), kept = _slicing(op), _kept_axes(op)

    def subview(ref: Ref, r: Registers) -> Ref:
        start, shape, step = offsets(r), sizes(r), steps(r)
        offset = ref.offset + sum(a * b for a, b in zip(start, ref.strides, strict=True))
        strides = tuple([ref.strides[axis] * step[axis] for axis in kept])
        clipped = _clipped(list(zip(start, shape, step, ref.ranges(), strict=True)), kept)
        kept_shape = tuple([shape[axis] for axis in kept])
        return Ref(ref.base, offset, kept_shape, strides, clipped, ref.span)

    return _derives(op, subview)


def _same_axes(source: Ref, view: Ref) -> list[int | None] | None:
    """The source's axis behind each of a view's, with None for a new one, if it is a transpose."""
    unused, axes = list(range(len(source.shape))), []
    for extent, stride in zip(view.shape, view.strides, strict=True):
        alike = [axis for axis in unused if np.all(source.strides[axis] == stride)]
        equal = [axis for axis in alike if np.all(source.shape[axis] == extent)]
        axis = None if not equal and np.all(extent == 1) else next(iter(equal or alike), -1)
        if axis == -1:
            return None
        axes.append(axis)
        if axis is not None:
            unused.remove(axis)
    return axes if all(np.all(source.shape[axis] == 1) for axis in unused) else None


def _span(ref: Ref) -> tuple[Any, Any]:
    """The range of offsets between a view's first and last element inside its array."""
    low, high, exists = ref.offset, ref.offset + 1, True
    for (first, stop), stride in zip(ref.ranges(), ref.strides, strict=True):
        ends = first * stride, (stop - 1) * stride
        low, high = low + np.minimum(*ends), high + np.maximum(*ends)
        exists = exists & (first < stop)
    high = np.where(exists, high, low)[()]
    if ref.span:
        low, high = np.maximum(low, ref.span[0]), np.minimum(high, ref.span[1])
    return _wide(low), _wide(high)


def _with_edges(source: Ref, view: Ref) -> Ref:
    """A view of `source` in another shape, which may touch no more of the array than that."""
    axes = _same_axes(source, view) if np.all(source.offset == view.offset) else None
    order = [axis for axis in axes or () if axis is not None]
    # MLIR folds a slice from the first element into its transpose, which is then the larger.
    if axes is not None and (source.clipped or order != sorted(order)):
        ranges = source.ranges()
        exists = math.prod(low < high for at, (low, high) in enumerate(ranges) if at not in order)
        kept = [(0, 1) if axis is None else ranges[axis] for axis in axes]
        clipped = tuple((low, high * exists) for low, high in kept)
        if not all(
            np.all((a == 0) & (b >= n)) for (a, b), n in zip(clipped, view.shape, strict=True)
        ):
            view = view._replace(clipped=clipped)
        return view._replace(span=source.span)
    return view._replace(span=_span(source) if source.clipped else source.span)


@handles("memref.reinterpret_cast")
def _reinterpret_cast(op: Op) -> Step:
    offsets, sizes, strides = _slicing(op)

    def cast(ref: Ref, r: Registers) -> Ref:
        return _with_edges(ref, Ref(ref.base, offsets(r)[0], sizes(r), strides(r)))

    return _derives(op, cast)


@handles("memref.transpose")
def _transpose(op: Op) -> Step:
    order = [ir.AffineDimExpr(axis).position for axis in op.attribute("permutation").value.results]

    def transpose(ref: Ref) -> Ref:
        shape, strides = (
            tuple(items[axis] for axis in order) for items in (ref.shape, ref.strides)
        )
        return _with_edges(ref, Ref(ref.base, ref.offset, shape, strides))

    return op.computes(transpose)


def _groups(op: Op) -> list[list[int]]:
    return [[axis.value for axis in group] for group in op.attribute("reassociation")]


@handles("memref.expand_shape")
def _expand_shape(op: Op) -> Step:
    groups, shape_of = _groups(op), _mixed(op.numbers("static_output_shape"), op.operands[1:])

    def expand(ref: Ref, r: Registers) -> Ref:
        shape = shape_of(r)
        strides: list[Any] = []
        for group, stride in zip(groups, ref.strides, strict=True):
            strides += _dense([shape[axis] for axis in group], stride)
        return _with_edges(ref, Ref(ref.base, ref.offset, shape, tuple(strides) or _dense(shape)))

    return _derives(op, expand)


@handles("memref.collapse_shape")
def _collapse_shape(op: Op) -> Step:
    groups, static = _groups(op), list(op.operand_type(0).shape)
    inner = [next((a for a in reversed(group) if static[a] != 1), group[0]) for group in groups]

    def collapse(ref: Ref) -> Ref:
        shape = tuple(math.prod(ref.shape[axis] for axis in group) for group in groups)
        strides = tuple(ref.strides[axis] for axis in inner)
        return _with_edges(ref, Ref(ref.base, ref.offset, shape, strides))

    return op.computes(collapse)


def _as_index(number: Any, dtype: np.dtype[Any]) -> Any:
    return np.asarray(number).astype(dtype)[()]


@handles("memref.dim")
def _dim(op: Op) -> Step:
    dtype = op.dtype()
    return op.computes(lambda ref, axis: _as_index(ref.shape[axis], dtype))


@handles("memref.extract_aligned_pointer_as_index")
def _pointer(op: Op) -> Step:
    dtype, line = op.dtype(), op.line

    def pointer(ref: Ref) -> Any:
        if type(ref.base) is Local:
            raise KernelError("the simulator cannot take the address of a per-thread array", line)
        return _as_index(ref.base, dtype)

    return op.computes(pointer)


@handles("memref.extract_strided_metadata")
def _metadata(op: Op) -> Step:
    (source,), (base, *numbers), dtype = op.operands, op.results, op.decoder.index

    def step(strand: Strand, r: Registers) -> None:
        ref = r[source]
        r[base] = Ref(ref.base, 0, (), ())
        for result, number in zip(numbers, (ref.offset, *ref.shape, *ref.strides), strict=True):
            r[result] = _as_index(number, dtype)

    return step


def _out_of_bounds(
    strand: Strand, site: AccessSite, ref: Ref, indices: list[Any], length: int
) -> Exception:
    ends = [0] * (len(indices) - 1) + [length - 1]
    outside = np.zeros(strand.size, bool)
    for index, end, (low, high) in zip(indices, ends, ref.ranges(), strict=True):
        outside |= (index < low) | (index + end >= high)
    is_reshaped = not outside.any()
    if is_reshaped:
        offset = ref.offset + sum(_wide(a) * b for a, b in zip(indices, ref.strides, strict=True))
        outside |= (offset < ref.span[0]) | (offset + length > ref.span[1])
    lane = int(outside.argmax())

    def in_lane(values: Sequence[Any]) -> list[int]:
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
    strand: Strand, site: AccessSite, ref: Ref, indices: list[Any], length: int
) -> Any:
    offset, last = ref.offset, len(indices) - 1
    inside: Any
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
    strand: Strand, ref: Ref, offset: Any, length: int | None, line: SourceLine | None
) -> Any:
    low, high = (offset.min(), offset.max()) if type(offset) is np.ndarray else (offset, offset)
    if low < 0 or high + (length or 1) > len(ref.base.data):
        raise MemoryAccessError("a view reaches outside its per-thread array", line)
    if type(offset) is np.ndarray:
        return offset if length is None else offset + np.arange(length)[:, None], strand.threads
    return offset if length is None else slice(offset, offset + length), strand.columns


def _alignment(op: Op, dtype: np.dtype[Any]) -> int:
    return int(op.attribute("alignment").value) if op.has("alignment") else dtype.itemsize


def _suspect_unwritten(strand: Strand, site: AccessSite, written: NDArray, offset: Any) -> None:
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
