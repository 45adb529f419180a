"""Rewrite Hopper's `nvgpu` ops into `nvvm` ops on per-thread values.

MLIR's own conversion gives wrong numbers for several tile shapes, K and layouts, and for any
warpgroup but the first. Here a barrier group and a matrix descriptor become shared addresses,
a tensor map a pointer, and an accumulator a vector of this thread's values.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mlir import ir

from nvdsl.compiler.lower_warp import lower_warp_ops
from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import CompileError
from nvdsl.core.layouts import Layout
from nvdsl.emit import nvvm, wgmma
from nvdsl.emit.bounds import below
from nvdsl.emit.context import defined_values, nested_ops, source_line
from nvdsl.emit.ops import combine, constant, elements, emit, only_if, value, vector_of

_MATRIX = re.compile(r"<(\d+)x(\d+)x(\w+)")
_GROUP_SIZE = re.compile(r"num_barriers = (\d+)")
_DIALECT_SWIZZLE = 128  # the only one that nvgpu's matrix descriptors have
_PLAIN_TYPES = {
    "!nvgpu.mbarrier.group": "i32",
    "!nvgpu.mbarrier.token": "i64",
    "!nvgpu.tensormap.descriptor": "!llvm.ptr",
    "!nvgpu.warpgroup.descriptor": "i32",
}


@dataclass(frozen=True)
class NvgpuOp:
    """An op whose operands already have their new types, and what those types were."""

    op: ir.Operation
    operand_types: list[str]
    barrier_offsets: Mapping[ir.Value, int]
    flat_block: bool

    def groups(self) -> list[list[ir.Value]]:
        operands = iter(self.op.operands)
        return [
            [next(operands) for _ in range(n)] for n in self.op.attributes["operandSegmentSizes"]
        ]

    def optional(self, position: int) -> ir.Value:
        operands = self.op.operands
        return operands[position] if position < len(operands) else None


def _matrix(spelled: str) -> tuple[int, int, dtypes.DType]:
    rows, columns, element = _MATRIX.findall(spelled)[0]
    return int(rows), int(columns), dtypes.BY_MLIR[element]


def _lowered_type(spelled: str) -> ir.Type:
    name = spelled.partition("<")[0]
    if name == "!nvgpu.warpgroup.accumulator":
        rows, columns, dtype = _matrix(spelled)
        return vector_of(rows * columns // hopper.WARPGROUP_SIZE, dtype.mlir)
    return ir.Type.parse(_PLAIN_TYPES[name]) if name in _PLAIN_TYPES else None


def _barrier(group: ir.Value, index: ir.Value) -> ir.Value:
    step = combine("arith.muli", nvvm.to_i32(index), hopper.MBARRIER_BYTES)
    return combine("arith.addi", group, step)


def _barrier_pointer(group: ir.Value, index: ir.Value) -> ir.Value:
    return nvvm.shared_pointer(_barrier(group, index))


def _bound_barrier_indices(ops: list[ir.Operation]) -> None:
    """The size of a group of mbarriers is lost with its type."""
    for op in ops:
        if op.name.startswith("nvgpu.") and (index := getattr(op.opview, "mbarId", None)):
            place = [ir.Value(x) for x in op.operands][::-1].index(ir.Value(index))
            size = _GROUP_SIZE.findall(str(op.opview.barriers.type))
            with ir.InsertionPoint(op), op.location:
                op.operands[len(op.operands) - 1 - place] = below(
                    index, int(size[0]) if size else 1
                )


def _create(old: NvgpuOp) -> ir.Value:
    return combine("arith.addi", nvvm.shared_base(), old.barrier_offsets[old.op.result])


def _init(old: NvgpuOp) -> None:
    group, count, index = old.op.operands[:3]
    with only_if(old.optional(3)):
        emit("nvvm.mbarrier.init", _barrier_pointer(group, index), nvvm.to_i32(count))


def _arrive(old: NvgpuOp) -> ir.Value:
    pointer = _barrier_pointer(*old.op.operands)
    if any(True for _ in old.op.result.uses):
        return value("nvvm.mbarrier.arrive", "i64", pointer)
    emit("nvvm.mbarrier.arrive", pointer)
    return None


def _expect(old: NvgpuOp) -> None:
    group, count, index = old.op.operands[:3]
    with only_if(old.optional(3)):
        emit("nvvm.mbarrier.arrive.expect_tx", _barrier_pointer(group, index), nvvm.to_i32(count))


def _wait(old: NvgpuOp) -> None:
    group, parity, ticks, index = old.op.operands
    phase = value("arith.extui", "i32", parity)
    pointer = _barrier_pointer(group, index)
    wait = emit("nvvm.mbarrier.try_wait.parity", pointer, phase, nvvm.to_i32(ticks))
    if nvvm.SCOPE in old.op.attributes:
        wait.attributes[nvvm.SCOPE] = old.op.attributes[nvvm.SCOPE]


def _prefetch(old: NvgpuOp) -> None:
    with only_if(old.optional(1)):
        emit("nvvm.prefetch", old.op.operands[0], tensormap=True)


def _load(old: NvgpuOp) -> None:
    [box], [group], [tensor_map], corner, [index], mask, predicate = old.groups()
    with only_if(predicate[0] if predicate else None):
        nvvm.tensor_load(
            nvvm.low_address(box, whole=True),
            tensor_map,
            [nvvm.to_i32(x) for x in corner],
            _barrier(group, index),
            multicast=mask[0] if mask else None,
        )


def _store(old: NvgpuOp) -> None:
    [box], [tensor_map], corner, predicate = old.groups()
    with only_if(predicate[0] if predicate else None):
        nvvm.tensor_store(
            nvvm.low_address(box, whole=True), tensor_map, [nvvm.to_i32(x) for x in corner]
        )


def _multiply(old: NvgpuOp) -> ir.Value:
    a, b, accumulator = old.op.operands
    (rows, tile_k, a_type), (_, columns, b_type), (_, _, result) = map(_matrix, old.operand_types)
    attributes, line = old.op.attributes, source_line(old.op.location)
    a_major, b_major = (f"transpose{name}" not in attributes for name in "AB")
    hopper.check_wgmma_shape(rows, columns, integer=False, line=line)
    step = hopper.WGMMA_K_BYTES // a_type.itemsize
    hopper.require(
        tile_k % step == 0, f"wgmma has K = {tile_k}; it takes a multiple of {step}", line
    )
    hopper.require(
        result is dtypes.f32 and (a_type.bits == 16 or (a_major and b_major)),
        f"wgmma of {a_type} into {result}: it must accumulate in f32, "
        "and transposes only 16-bit types",
        line,
    )
    swizzle = _DIALECT_SWIZZLE
    left = wgmma.SharedOperand(a, a_type, swizzle, (rows if a_major else tile_k) * swizzle, a_major)
    right = wgmma.SharedOperand(
        b, b_type, swizzle, (columns if b_major else tile_k) * swizzle, b_major
    )
    product = wgmma.multiply(accumulator, left, right, (rows, columns, tile_k))
    wgmma.commit()
    wgmma.wait(attributes["waitGroup"].value if "waitGroup" in attributes else 1)
    return product


def _store_accumulator(old: NvgpuOp) -> None:
    accumulator, array = old.op.operands
    layout = Layout.accumulator(*_matrix(old.operand_types[0])[:2])
    thread, first = nvvm.thread_in_block(old.flat_block), [constant(0), constant(0)]
    for extent, axis, stride in layout.threads:
        digit = combine("arith.muli", combine("arith.remui", thread, extent), stride)
        first[axis or 0] = combine("arith.addi", first[axis or 0], digit)
        thread = combine("arith.divui", thread, extent)
    first = [value("arith.index_cast", "index", x) for x in first]
    for scalar, position in zip(elements(wgmma.pin(accumulator)), layout.positions, strict=True):
        emit(
            "memref.store",
            scalar,
            array,
            [combine("arith.addi", *pair) for pair in zip(first, position, strict=True)],
        )


_REWRITES: dict[str, Callable[[NvgpuOp], ir.Value]] = {
    "nvgpu.mbarrier.create": _create,
    "nvgpu.mbarrier.get": lambda old: _barrier(*old.op.operands),
    "nvgpu.mbarrier.init": _init,
    "nvgpu.mbarrier.arrive": _arrive,
    "nvgpu.mbarrier.arrive.expect_tx": _expect,
    "nvgpu.mbarrier.try_wait.parity": _wait,
    "nvgpu.tma.prefetch.descriptor": _prefetch,
    "nvgpu.tma.async.load": _load,
    "nvgpu.tma.async.store": _store,
    "nvgpu.warpgroup.generate.descriptor": lambda old: nvvm.low_address(
        old.op.operands[0], whole=True
    ),
    "nvgpu.warpgroup.mma.init.accumulator": lambda old: wgmma.pin(
        constant(0.0, old.op.result.type)
    ),
    "nvgpu.warpgroup.mma": _multiply,
    "nvgpu.warpgroup.mma.store": _store_accumulator,
}


def lower_nvgpu(
    function: ir.Operation, barrier_offsets: Mapping[ir.Value, int], *, flat_block: bool
) -> None:
    """`barrier_offsets` places each group of mbarriers in shared memory."""
    lower_warp_ops(function)
    ops = nested_ops(function)
    _bound_barrier_indices(ops)
    sites = [
        NvgpuOp(op, [str(operand.type) for operand in op.operands], barrier_offsets, flat_block)
        for op in ops
        if op.name.startswith("nvgpu.")
    ]
    for op in ops:
        if op.name.startswith(("nvgpu.", "scf.", "gpu.func", "builtin.", "arith.select", "ub.")):
            for result in defined_values(op):
                if (lowered := _lowered_type(str(result.type))) is not None:
                    result.set_type(lowered)
    signature = ir.FunctionType.get([x.type for x in function.regions[0].blocks[0].arguments], [])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)

    for old in sites:
        op = old.op
        if op.name not in _REWRITES:
            raise CompileError(f"nvdsl cannot lower {op.name}", source_line(op.location))
        with ir.InsertionPoint(op), op.location:
            replacement = _REWRITES[op.name](old)
        if replacement is not None:
            op.result.replace_all_uses_with(replacement)
    for old in sites:
        old.op.erase()
