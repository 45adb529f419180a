"""Split traced IR into host steps and lowered kernels."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from mlir import ir

from nvdsl.compiler.bounded import bound_waits
from nvdsl.compiler.lower import lower_nvgpu
from nvdsl.compiler.printf import match_print_formats
from nvdsl.compiler.usage import describe
from nvdsl.core import hopper
from nvdsl.core.errors import CompileError
from nvdsl.core.program import Kernel, Program, Role, SharedBuffer
from nvdsl.emit.bounds import keep_polling_loops
from nvdsl.emit.context import (
    as_text,
    attribute_of,
    fresh_context,
    nested_ops,
    run_passes,
    source_line,
    symbols,
)
from nvdsl.emit.nvvm import CONSTANT
from nvdsl.emit.ops import constant_value, emit, value

_SIMPLIFY = ("canonicalize", "cse")


def _shared_memory(
    launch: ir.Operation, function: ir.Operation
) -> tuple[list[SharedBuffer], dict[ir.Value, int], int]:
    """The named buffers, each barrier group's offset, and the total. Barriers come last."""
    requested = launch.opview.dynamicSharedMemorySize
    total = 0 if requested is None else constant_value(requested)
    if total is None:
        raise CompileError(
            "a launch's shared memory must be a constant", source_line(launch.location)
        )
    buffers = []
    for op in nested_ops(function, "gpu.dynamic_shared_memory"):
        if "nvdsl.offset" in op.attributes:
            name = attribute_of(op, "nvdsl.name")
            offset, size = (op.attributes[f"nvdsl.{key}"].value for key in ("offset", "bytes"))
            label = name.value if name else "a shared buffer"
            buffers.append(SharedBuffer(label, offset, size, "data", source_line(op.location)))
            for key in ("nvdsl.offset", "nvdsl.bytes", *["nvdsl.name"] * bool(name)):
                del op.attributes[key]
    offsets = {}
    for op in nested_ops(function, "nvgpu.mbarrier.create"):
        count = int(str(op.result.type).partition("num_barriers = ")[2][:-1] or 1)
        offsets[op.result] = -(-total // hopper.MBARRIER_BYTES) * hopper.MBARRIER_BYTES
        total = offsets[op.result] + count * hopper.MBARRIER_BYTES
        label = op.location.name_str if op.location.is_a_name() else ""
        label = label.removeprefix("barriers ") if label.startswith("barriers ") else "barriers"
        line = source_line(op.location)
        buffers.append(
            SharedBuffer(label, offsets[op.result], total - offsets[op.result], "mbarriers", line)
        )
        hopper.check_shared_bytes(total, line)
    hopper.check_shared_bytes(total, source_line(launch.location))
    return buffers, offsets, total


def _role_ops(function: ir.Operation) -> list[ir.Operation]:
    return [op for op in nested_ops(function, "scf.if") if "nvdsl.role" in op.attributes]


def _warpgroups(role: ir.Operation) -> range:
    first, count = role.attributes["nvdsl.warpgroups"]
    return range(first, first + count)


def _entry_registers(function: ir.Operation, threads: int, blocks_per_sm: int) -> int:
    """What each thread starts with. Roles that run side by side must fit in the block's sum."""
    entry = hopper.entry_registers(threads * blocks_per_sm)
    asked: dict[int, int] = {}
    line = None
    for role in _role_ops(function):
        for op in nested_ops(role, "nvvm.setmaxregister"):
            line, count = source_line(op.location), op.attributes["regCount"].value
            if _warpgroups(role).start not in asked and "increase" in str(op.attributes["action"]):
                entry = min(entry, count)
            asked |= dict.fromkeys(_warpgroups(role), count)
    counts = [asked.get(group, entry) for group in range(threads // hopper.WARPGROUP_SIZE)]
    hopper.check_register_split(counts, entry, line)
    return entry


def _chain_roles(function: ir.Operation) -> None:
    """Make neighbouring roles the arms of one if/else, so ptxas sees that they never meet."""
    chain: list[ir.Operation] = []
    for op in [x.operation for x in function.regions[0].blocks[0].operations]:
        if chain and op.name.startswith("arith."):
            op.move_before(chain[0])
        elif "nvdsl.role" not in op.attributes or len(op.results):
            chain = []
        elif not chain or any(set(_warpgroups(op)) & set(_warpgroups(role)) for role in chain):
            chain = [op]
        else:
            otherwise = chain[-1].regions[1].blocks
            if not len(otherwise):
                with ir.InsertionPoint(otherwise.append()):
                    emit("scf.yield")
            op.move_before(otherwise[0].operations[0])
            chain.append(op)


def _drop_unread_pins(function: ir.Operation) -> None:
    """A pin has side effects, so nothing else removes it; ptxas would take it for a read."""
    for op in reversed(nested_ops(function, "llvm.inline_asm")):
        if op.attributes["asm_string"].value.startswith("// pin") and not list(op.result.uses):
            op.erase()


def _take_constant_marks(function: ir.Operation) -> set[int]:
    """The places of the parameters that the kernel declares constant."""
    places: set[int] = set()
    for op in nested_ops(function, "builtin.unrealized_conversion_cast"):
        if CONSTANT in op.attributes:
            places.update(ir.BlockArgument(operand).arg_number for operand in op.operands)
            op.erase()
    return places


def _lower_kernel(
    launch: ir.Operation,
    module: ir.Module,
    options: dict[str, Any],
    index_bits: int,
    bounded_waits: bool,
) -> Kernel:
    function = symbols(module, "gpu.func")[0]
    known = attribute_of(function, "known_block_size")
    block: Any = None if known is None else tuple(known)
    constant = _take_constant_marks(function)
    buffers, barrier_offsets, shared_bytes = _shared_memory(launch, function)
    roles = {
        _warpgroups(op): op.attributes["nvdsl.role"].value for op in reversed(_role_ops(function))
    }
    blocks_per_sm = options["blocks_per_sm"] and options["blocks_per_sm"].value
    entry_registers = None
    if nested_ops(function, "nvvm.setmaxregister"):
        if block is None:
            raise CompileError(
                "setmaxnreg needs a constant block size", source_line(launch.location)
            )
        entry_registers = _entry_registers(function, math.prod(block), blocks_per_sm or 1)
    keep_polling_loops(function)
    match_print_formats(function)
    lower_nvgpu(function, barrier_offsets, flat_block=block is not None and block[1:] == (1, 1))

    own = ir.Module.create()
    own.body.append(module)
    run_passes(own, "cse")
    _chain_roles(function)
    run_passes(own, *_SIMPLIFY)
    _drop_unread_pins(function)
    cluster: Any = tuple(options["cluster"] or (1, 1, 1))
    parameters = tuple(
        replace(describe(argument, function), constant=number in constant)
        for number, argument in enumerate(function.regions[0].blocks[0].arguments)
    )
    waits = bound_waits(function, clustered=cluster != (1, 1, 1)) if bounded_waits else ()
    return Kernel(
        name=function.attributes["sym_name"].value,
        source=as_text(own),
        parameters=parameters,
        index_bits=index_bits,
        block=block,
        cluster=cluster,
        shared_bytes=shared_bytes,
        shared=tuple(buffers),
        roles=tuple(
            Role(name, groups.start, len(groups)) for groups, name in reversed(roles.items())
        ),
        entry_registers=entry_registers,
        blocks_per_sm=blocks_per_sm,
        early_launch=options["early_launch"] is not None,
        cooperative=options["cooperative"] is not None,
        waits=waits,
        fullest=options["fullest"]
        and (options["fullest"].value, source_line(options["fullest_at"])),
        line=source_line(launch.location),
    )


def _pass_tensor_maps_as_pointers(launch: ir.Operation) -> None:
    for i, operand in enumerate(launch.operands):
        if str(operand.type).startswith("!nvgpu.tensormap.descriptor"):
            with ir.InsertionPoint(launch), launch.location:
                launch.operands[i] = value(
                    "builtin.unrealized_conversion_cast", "!llvm.ptr", operand
                )


def build_program(traced: bytes, index_bits: int, *, bounded_waits: bool = False) -> Program:
    with fresh_context():
        module = ir.Module.parse(traced)
        keys = ("cluster", "blocks_per_sm", "early_launch", "cooperative", "fullest", "fullest_at")
        options = [
            {key: attribute_of(op, f"nvdsl.{key}") for key in keys}
            for op in nested_ops(module, "gpu.launch")
        ]
        for op in nested_ops(module, "gpu.launch"):
            if "nvdsl.function" in op.attributes:
                op.attributes["function"] = op.attributes["nvdsl.function"]
        run_passes(module, "gpu-launch-sink-index-computations", "gpu-kernel-outlining")
        host = symbols(module, "func.func")[0]
        modules = {op.attributes["sym_name"].value: op for op in symbols(module, "gpu.module")}
        kernels = {}
        for launch, chosen in zip(nested_ops(host, "gpu.launch_func"), options, strict=True):
            name = launch.attributes["kernel"].value[0]
            own = modules[name].clone(ip=False)
            kernels[name] = _lower_kernel(launch, own, chosen, index_bits, bounded_waits)
            _pass_tensor_maps_as_pointers(launch)
            _keep_signature_only(modules[name], launch)
        return Program(host.attributes["sym_name"].value, as_text(module), kernels, index_bits)


def _keep_signature_only(module: ir.Module, launch: ir.Operation) -> None:
    """The host's module verifies only if the launch finds a function of its type."""
    function = symbols(module, "gpu.func")[0]
    block = function.regions[0].blocks[0]
    for op in list(block.operations)[-2::-1]:
        op.erase()
    types = [operand.type for operand in launch.opview.kernelOperands]
    for argument, kind in zip(block.arguments, types, strict=True):
        argument.set_type(kind)
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
