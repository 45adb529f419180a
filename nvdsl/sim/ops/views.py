"""The `memref` dialect's views. Each remembers which part of it lies inside its array."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from mlir import ir

from nvdsl.core.errors import KernelError
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.memory.spaces import JUNK, SHARED_START
from nvdsl.sim.values import Local, NumpyType, Ref, Registers, Value

_DYNAMIC = -(2**63)


def as_wide(value: Value) -> Value:
    """An index as a Python integer, or as int64 lanes, so that addresses cannot wrap."""
    return value.astype(np.int64) if type(value) is np.ndarray else int(value)


def _mixed(
    static: Sequence[int], dynamic: Sequence[int]
) -> Callable[[Registers], tuple[Value, ...]]:
    """Reads a list whose dynamic entries are in registers."""
    registers = iter(dynamic)
    entries = [(number, next(registers) if number == _DYNAMIC else None) for number in static]
    return lambda r: tuple(
        [n if register is None else as_wide(r[register]) for n, register in entries]
    )


def _dense(shape: Sequence[Value], innermost: Value = 1) -> tuple[Value, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * innermost for axis in range(len(shape)))


def _derives(op: Op, function: Callable[[Ref, Registers], Value]) -> Step:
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
        return Ref(ref.base + ref.offset + as_wide(r[shift]), 0, shape, _dense(shape))

    return _derives(op, view)


def _slicing(op: Op) -> list[Callable[[Registers], tuple[Value, ...]]]:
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


def _clipped(windows: list[Value], kept: list[int]) -> tuple[tuple[Value, Value], ...]:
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
            ranges.append((as_wide(np.maximum(first, 0)), as_wide(np.minimum(stop, size))))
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


def _span(ref: Ref) -> tuple[Value, Value]:
    """The range of offsets between a view's first and last element inside its array."""
    low, high, exists = ref.offset, ref.offset + 1, True
    for (first, stop), stride in zip(ref.ranges(), ref.strides, strict=True):
        ends = first * stride, (stop - 1) * stride
        low, high = low + np.minimum(*ends), high + np.maximum(*ends)
        exists = exists & (first < stop)
    high = np.where(exists, high, low)[()]
    if ref.span:
        low, high = np.maximum(low, ref.span[0]), np.minimum(high, ref.span[1])
    return as_wide(low), as_wide(high)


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
        strides: list[Value] = []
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


def _as_index(number: Value, dtype: NumpyType) -> Value:
    return np.asarray(number).astype(dtype)[()]


@handles("memref.dim")
def _dim(op: Op) -> Step:
    dtype = op.dtype()
    return op.computes(lambda ref, axis: _as_index(ref.shape[axis], dtype))


@handles("memref.extract_aligned_pointer_as_index")
def _pointer(op: Op) -> Step:
    dtype, line = op.dtype(), op.line

    def pointer(ref: Ref) -> Value:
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
