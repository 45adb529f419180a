"""Evaluates the host function to a `Plan`, so that every limit is checked before anything runs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import BY_MLIR
from nvdsl.core.errors import ArgumentError, MemoryAccessError, TraceError
from nvdsl.core.program import Launch, Parameter, PixelBox, Program, TensorMap, View
from nvdsl.runtime.host import parameters, scalars, strides
from nvdsl.runtime.host.plan import Alignment, Copy, Fill, Plan, Scratch, Separation
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.host.steps import Block, HostFunction, Op
from nvdsl.runtime.libraries.adapters import Array

TERMINATORS = ("func.return", "scf.yield", "scf.condition")
KERNEL_OPERANDS = 11  # launch_func's group after the tokens, grid, block, cluster and bytes
_BOX = re.compile(r"memref<((?:\d+x)+)")
_MODE = re.compile(r"(swizzle|l2promo|oob|interleave) = (\w+)")


class NeedsWideIndex(Exception):
    """A size or an index of this call does not fit a compilation with 32-bit indices."""


def as_compiled(host: HostFunction, arguments: Sequence[Argument]) -> list[Argument]:
    """`arguments`, with f64 as the type of each Python float that reaches f64 arithmetic."""
    types = (host.types[number] for number in host.body.arguments)
    return [
        each._replace(type=dtypes.f64) if each.type and next(types) == "f64" else each
        for each in arguments
    ]


def make_plan(program: Program, host: HostFunction, arguments: Sequence[Argument]) -> Plan:
    arguments = as_compiled(host, arguments)
    passed = [position for position, each in enumerate(arguments) if each.type is not None]
    positions = dict(zip(host.body.arguments, passed, strict=True))
    planner = _Planner(program, host, positions)
    planner.run(host.body, [planner.argument(arguments[position]) for position in passed])
    planner.plan.computed_on = {positions[number] for number in planner.read & positions.keys()}
    planner.plan.doubles = {i for i, each in enumerate(arguments) if each.type is dtypes.f64}
    return planner.plan


class _Planner:
    """The op `dialect.name` is the method `dialect_name`. Async tokens are None."""

    def __init__(self, program: Program, host: HostFunction, positions: dict[int, int]) -> None:
        self.positions = positions  # of the arguments, by value number
        self.read: set[int] = set()  # value numbers, except those only handed to kernels
        self.program = program
        self.types = host.types
        self.values: list[Any] = [None] * len(host.types)
        self.plan = Plan()
        self.buffers: list[View] = []
        self.freed: set[int] = set()
        self.map_lines: dict[TensorMap, Any] = {}

    def argument(self, argument: Argument) -> Any:
        name, dtype, value, _ = argument
        if isinstance(value, Array):
            return self._buffer(name, value.dtype, value.shape, value.strides)
        assert isinstance(dtype, dtypes.DType)
        return scalars.held(value, dtype)

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """The operands of the block's terminator."""
        values = self.values
        for number, value in zip(block.arguments, arguments, strict=True):
            values[number] = value
        for op in block.ops:
            operands = [values[number] for number in op.operands]
            if op.name != "gpu.launch_func":
                self.read.update(op.operands)
            if op.name in TERMINATORS:
                return operands
            handler: Callable[..., Any] = getattr(self, op.name.replace(".", "_"), self._scalar)
            for number, value in zip(op.results, handler(op, operands) or (), strict=False):
                values[number] = value
        return []

    def _require_narrow(self, fits: bool) -> None:
        if not fits and self.program.index_bits == 32:
            raise NeedsWideIndex

    # Scalars

    def _scalar(self, op: Op, operands: list[Any]) -> list[Any]:
        dialect, _, name = op.name.partition(".")
        types = [self.types[number] for number in (*op.operands[:1], *op.results)]
        result = None
        if dialect in ("arith", "math") and len(types) == 2 and all(t in BY_MLIR for t in types):
            source, target = types
            predicate = op.attributes.get("predicate")
            try:
                result = scalars.evaluate(name, operands, source, target, predicate)
            except ZeroDivisionError:
                raise ArgumentError("these arguments make a divisor zero", op.line) from None
        if result is None:
            raise TraceError(f"{op.name} cannot run on the host; move it into a kernel", op.line)
        value = scalars.held(result, BY_MLIR[target])
        if value != result and name in scalars.MAY_OVERFLOW and "nvdsl.wraps" not in op.attributes:
            self._require_narrow(target != "i32")
            if target in ("i64", "index") and name != "index_cast":
                raise ArgumentError("these arguments make an integer overflow 64 bits", op.line)
        return [value]

    def arith_constant(self, op: Op, operands: list[Any]) -> list[Any]:
        dtype = BY_MLIR.get(self.types[op.results[0]])
        if dtype is None:
            raise TraceError("the host computes on scalars; move this into a kernel", op.line)
        return [scalars.held(op.attributes["value"], dtype)]

    def arith_select(self, op: Op, operands: list[Any]) -> list[Any]:
        return [operands[1] if operands[0] else operands[2]]

    def ub_poison(self, op: Op, operands: list[Any]) -> list[Any]:
        return [0]

    def builtin_unrealized_conversion_cast(self, op: Op, operands: list[Any]) -> list[Any]:
        if "nvdsl.watched" in op.attributes:
            self.plan.watched_pairs.add((operands[0].base, operands[1].base))
        elif (message := op.attributes.get("nvdsl.apart")) is not None:
            given = len(self.buffers) - len(self.plan.scratch)
            if all(view.base < given for view in operands):
                rule = "nvdsl.may_coincide" in op.attributes, message, op.line
                self.plan.separations.append(Separation(operands[0], operands[1], *rule))
        return self._im2col_map(op, operands) if "nvdsl.im2col" in op.attributes else operands

    # Control flow

    def cf_assert(self, op: Op, operands: list[Any]) -> None:
        if not operands[0]:
            raise ArgumentError(op.attributes["msg"], op.line)

    def scf_if(self, op: Op, operands: list[Any]) -> list[Any]:
        return self.run(op.regions[0 if operands[0] else 1], [])

    def scf_for(self, op: Op, operands: list[Any]) -> list[Any]:
        start, stop, step, *carried = operands
        if step <= 0:
            raise ArgumentError(f"a loop has the step {step}; it must be positive", op.line)
        for position in range(start, stop, step):
            carried = self.run(op.regions[0], [position, *carried])
        return carried

    def scf_while(self, op: Op, operands: list[Any]) -> list[Any]:
        while True:
            goes_on, *forwarded = self.run(op.regions[0], operands)
            if not goes_on:
                return forwarded
            operands = self.run(op.regions[1], forwarded)

    # Views

    def memref_load(self, op: Op, operands: list[Any]) -> None:
        raise TraceError(
            "an array's elements are on the device, so only a kernel can read or write them; "
            "move this into a kernel, or pass the value as a scalar",
            op.line,
        )

    memref_store = memref_load

    def memref_dim(self, op: Op, operands: list[Any]) -> list[Any]:
        view, axis = operands
        if not 0 <= axis < len(view.shape):
            raise ArgumentError(f"{view.name} of shape {view.shape} has no axis {axis}", op.line)
        return [view.shape[axis]]

    def memref_cast(self, op: Op, operands: list[Any]) -> list[Any]:
        view, target = operands[0], self.types[op.results[0]]
        if isinstance(target, str):  # unranked
            return operands
        pairs = [(target.offset, view.offset), *zip(target.shape, view.shape, strict=False)]
        axes = zip(target.strides, view.strides, view.shape, strict=False)
        pairs += [(claimed, actual) for claimed, actual, extent in axes if extent > 1]
        if len(target.shape) != len(view.shape) or any(a not in (None, b) for a, b in pairs):
            raise ArgumentError(
                f"{view.name} has shape {view.shape}, strides {view.strides} and offset "
                f"{view.offset}, but is cast to shape {target.shape}, strides {target.strides} "
                f"and offset {target.offset}",
                op.line,
            )
        return operands

    def memref_assume_alignment(self, op: Op, operands: list[Any]) -> list[Any]:
        if 0 not in operands[0].shape:
            self.plan.alignments.append(Alignment(operands[0], op.attributes["alignment"], op.line))
        return operands

    def memref_subview(self, op: Op, operands: list[Any]) -> list[Any]:
        view, starts, sizes, steps = slices(op, operands)
        offset, kept = view.offset, kept_axes(op, self.types[op.results[0]].shape)
        for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
            last, extent = start + (size - 1) * step, view.shape[axis]
            if size < 0 or (size > 0 and not (0 <= start < extent and 0 <= last < extent)):
                raise MemoryAccessError(
                    f"a view takes {size} elements from {start} in steps of {step} on axis {axis} "
                    f"of {view.name}, whose shape is {view.shape}",
                    op.line,
                )
            offset += start * view.strides[axis]
        shape = tuple(sizes[axis] for axis in kept)
        spacing = tuple(steps[axis] * view.strides[axis] for axis in kept)
        return [replace(view, offset=offset, shape=shape, strides=spacing)]

    def memref_reinterpret_cast(self, op: Op, operands: list[Any]) -> list[Any]:
        source, (offset,), shape, spacing = slices(op, operands)
        whole = self.buffers[source.base]
        low, high = strides.reach(shape, spacing)
        first, end = strides.reach(whole.shape, whole.strides)
        inside = low == high or first <= offset + low <= offset + high <= end
        if not inside or min(shape, default=0) < 0:
            raise MemoryAccessError(
                f"a view with shape {shape}, strides {spacing} and offset {offset} leaves "
                f"{whole.name}, whose shape is {whole.shape}",
                op.line,
            )
        self._require_narrow(math.prod(shape) <= strides.NARROW_INDEX_LIMIT)
        return [replace(source, offset=offset, shape=shape, strides=spacing)]

    def memref_transpose(self, op: Op, operands: list[Any]) -> list[Any]:
        view = operands[0]
        order = [int(axis.removeprefix("d")) for axis in op.attributes["permutation"]]
        shape, spacing = (tuple(each[i] for i in order) for each in (view.shape, view.strides))
        return [replace(view, shape=shape, strides=spacing)]

    def memref_extract_strided_metadata(self, op: Op, operands: list[Any]) -> list[Any]:
        view = operands[0]
        base = replace(view, offset=0, shape=(), strides=())
        return [base, view.offset, *view.shape, *view.strides]

    # Memory

    def _buffer(
        self, name: str, dtype: dtypes.DType, shape: strides.Ints, spacing: strides.Ints
    ) -> View:
        self.buffers.append(View(name, dtype, len(self.buffers), 0, shape, spacing))
        return self.buffers[-1]

    def _use(self, op: Op, view: View, *, written: bool) -> None:
        if view.base in self.freed:
            raise MemoryAccessError(f"{view.name} is used after gpu.dealloc", op.line)
        self.plan.used.add(view.base)
        if written:
            self.plan.written.add(view.base)

    def gpu_wait(self, op: Op, operands: list[Any]) -> None:
        """Steps run in order on one stream, so there is nothing to wait for."""

    gpu_host_register = gpu_host_unregister = gpu_wait

    def gpu_alloc(self, op: Op, operands: list[Any]) -> list[Any]:
        type_ = self.types[op.results[0]]
        shape = merged(type_.shape, op.grouped(operands)[1])
        if min(shape, default=0) < 0:
            raise ArgumentError(f"an allocation has the negative shape {shape}", op.line)
        spacing = type_.strides if None not in type_.strides else strides.contiguous(shape)
        place = f" (line {op.line.number})" if op.line else ""
        view = self._buffer(f"scratch{place}", BY_MLIR[type_.element], shape, spacing)
        self.memref_cast(op, [view])
        low, high = strides.reach(shape, spacing)
        self._require_narrow(max((high - low, *shape)) <= strides.NARROW_INDEX_LIMIT)
        size = view.dtype.itemsize
        self.plan.scratch.append(Scratch(view.name, (high - low) * size, -low * size))
        return [view]

    def gpu_dealloc(self, op: Op, operands: list[Any]) -> None:
        view = operands[-1]
        if view.base < len(self.buffers) - len(self.plan.scratch):
            raise MemoryAccessError(f"{view.name} is the caller's, so it cannot be freed", op.line)
        self._use(op, view, written=False)
        self.freed.add(view.base)

    def gpu_memcpy(self, op: Op, operands: list[Any]) -> None:
        target, source = operands[-2:]
        if target.shape != source.shape:
            raise ArgumentError(
                f"{source.name} of shape {source.shape} is copied to {target.name} of shape "
                f"{target.shape}; the shapes must be equal",
                op.line,
            )
        self._use(op, source, written=False)
        self._use(op, target, written=True)
        self.plan.steps.append(Copy(target, source))

    def memref_copy(self, op: Op, operands: list[Any]) -> None:
        self.gpu_memcpy(op, operands[::-1])

    def gpu_memset(self, op: Op, operands: list[Any]) -> None:
        target, value = operands[-2:]
        self._use(op, target, written=True)
        self.plan.steps.append(Fill(target, scalars.to_bytes(value, target.dtype)))

    # Launches

    def nvgpu_tma_create_descriptor(self, op: Op, operands: list[Any]) -> list[Any]:
        view, (box, swizzle, promotion, modes) = operands[0], descriptor(self.types[op.results[0]])
        fill_nan = modes.get("oob") == "nan"
        rules = {
            "interleaved layouts are not supported": modes.get("interleave", "none") == "none",
            f"the box {box} must have the same rank": len(box) == len(view.shape),
            f"NaN fill needs a float of 16 bits or more, not {view.dtype}": not fill_nan
            or (view.dtype.is_float and view.dtype.bits >= 16),
        }
        for rule, holds in rules.items():
            hopper.require(holds, f"TMA over {view.name} of shape {view.shape}: {rule}", op.line)
        hopper.check_tma_box(box, view.dtype.itemsize, swizzle, op.line)
        tensor_map = TensorMap(view, box, swizzle, promotion, fill_nan)
        self.map_lines[tensor_map] = op.line
        return [tensor_map]

    def _im2col_map(self, op: Op, operands: list[Any]) -> list[Any]:
        (view, *numbers), (box, swizzle, promotion, _) = (
            operands,
            descriptor(self.types[op.results[0]]),
        )
        axes = len(numbers) // 4
        lower, upper, steps, reach = (tuple(numbers[i * axes :][:axes]) for i in range(4))
        hopper.check_im2col(view.name, view.shape, box[0], lower, upper, steps, reach, op.line)
        hopper.check_tma_box(box[1:], view.dtype.itemsize, swizzle, op.line)
        tensor_map = TensorMap(view, box, swizzle, promotion, im2col=PixelBox(lower, upper, steps))
        self.map_lines[tensor_map] = op.line
        return [tensor_map]

    def gpu_launch_func(self, op: Op, operands: list[Any]) -> None:
        groups, numbers = op.grouped(operands), op.grouped(list(op.operands))
        self.read.update(*numbers[:KERNEL_OPERANDS])
        (gx,), (gy,), (gz,), (bx,), (by,), (bz,) = groups[1:7]
        kernel = self.program.kernels[op.attributes["kernel"]]
        grid, block, line = (gx, gy, gz), (bx, by, bz), kernel.line or op.line
        hopper.check_grid(grid, kernel.cluster, line)
        hopper.check_block(block, line)
        hopper.check_shared_bytes(kernel.shared_bytes, line)
        size = parameters.total_bytes(kernel)
        hopper.require(
            size <= hopper.PARAMETER_BYTES,
            f"the kernel's parameters take {size:,} bytes; the limit is {hopper.PARAMETER_BYTES:,}",
            line,
        )
        if 0 not in grid:
            pairs = zip(kernel.parameters, groups[KERNEL_OPERANDS], strict=True)
            arguments = tuple(self._passed(op, parameter, value) for parameter, value in pairs)
            for index, number in enumerate(numbers[KERNEL_OPERANDS]):
                if number in self.positions:
                    self.plan.forwarded[len(self.plan.steps), index] = self.positions[number]
            self.plan.steps.append(Launch(kernel, grid, block, arguments))

    def _passed(self, op: Op, parameter: Parameter, value: Any) -> Any:
        dtype = parameter.dtype
        if isinstance(value, TensorMap):
            view, line = value.view, self.map_lines[value]
            layout = view.name, view.shape, view.strides, view.dtype.itemsize
            hopper.check_tensor_map(*layout, stored_to=parameter.written, line=line)
            self._use(op, view, written=parameter.written)
            self.plan.alignments.append(Alignment(view, hopper.TMA_ALIGNMENT, line, for_tma=True))
        elif isinstance(value, View):
            self._use(op, value, written=parameter.written)
            if 0 not in value.shape:
                boundary = max(parameter.alignment, value.dtype.itemsize)
                self.plan.alignments.append(Alignment(value, boundary, op.line))
        elif dtype is dtypes.index:
            self._require_narrow(dtypes.i32.holds(value))
        elif dtype.kind == "uint":
            return scalars.unsigned(value, dtype.bits)
        return value


def merged(static: Sequence[int | None], dynamic: Sequence[int]) -> strides.Ints:
    rest = iter(dynamic)
    return tuple(next(rest) if number is None else number for number in static)


def slices(op: Op, operands: list[Any]) -> tuple[View, strides.Ints, strides.Ints, strides.Ints]:
    """The source, offsets, sizes and strides of a `subview` or a `reinterpret_cast`."""
    (view,), offsets, sizes, steps = op.grouped(operands)
    return (
        view,
        merged(op.attributes["static_offsets"], offsets),
        merged(op.attributes["static_sizes"], sizes),
        merged(op.attributes["static_strides"], steps),
    )


def kept_axes(op: Op, shape: Sequence[int | None]) -> list[int]:
    """The axes of a `subview`'s source that remain in its result of `shape`."""
    wanted, kept = list(shape), []
    for axis, size in enumerate(op.attributes["static_sizes"]):
        if wanted and wanted[0] == size:
            wanted.pop(0)
            kept.append(axis)
    return kept


def descriptor(text: str) -> tuple[strides.Ints, int, int, dict[str, str]]:
    """The box, the swizzle and the L2 promotion of a descriptor's type, and all its modes."""
    modes = dict(_MODE.findall(text))
    box = tuple(map(int, _BOX.findall(text)[0].split("x")[:-1]))
    return box, _bytes_in(modes.get("swizzle", "")), _bytes_in(modes.get("l2promo", "")), modes


def _bytes_in(mode: str) -> int:
    """128 for "swizzle_128b", and 0 for "none"."""
    return int(mode.rpartition("_")[2].removesuffix("b")) if "_" in mode else 0
