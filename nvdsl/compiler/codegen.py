"""The fixed pipeline from a lowered kernel to NVVM and PTX."""

from __future__ import annotations

import os
import re

from mlir import ir
from mlir.dialects import gpu

from nvdsl.compiler import isolation
from nvdsl.compiler.assembly import expand_to_assembly
from nvdsl.compiler.invariant_operands import keep_invariant_operands
from nvdsl.core import dtypes
from nvdsl.core.errors import CompileError
from nvdsl.core.program import Kernel
from nvdsl.emit.bounds import drop_bounds
from nvdsl.emit.context import (
    SIMULATED,
    as_text,
    fresh_context,
    nested_ops,
    run_passes,
    source_line,
    symbols,
)
from nvdsl.emit.nvvm import strided_metadata
from nvdsl.emit.ops import combine, emit, value

_SHARED_ALIGNMENT = 1024
_TENSOR_MAP = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant}"
_CAST = "builtin.unrealized_conversion_cast"
_FILE_DIRECTIVE = re.compile(r"^\t\.file\t.*", re.MULTILINE)
_FINAL_DIALECTS = ("llvm.", "nvvm.", "gpu.module", "builtin.module")


def _to_nvvm(index_bits: int) -> tuple[str, ...]:
    return (
        "expand-strided-metadata",
        "lower-affine",
        "arith-expand{include-bf16=false}",
        "convert-scf-to-cf",
        f"gpu.module(convert-gpu-to-nvvm{{index-bitwidth={index_bits}}})",
        "convert-nvvm-to-llvm",
        "reconcile-unrealized-casts",
    )


def _keep_pipelines_rolled(module: ir.Module) -> None:
    """Unrolling a loop that waits on barriers only adds code, and can serialise its wgmma."""
    rolled = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    for loop in nested_ops(module, "scf.for"):
        waits = "nvvm.mbarrier.try_wait.parity", "nvvm.wgmma.fence.aligned"
        if "loop_annotation" not in loop.attributes and nested_ops(loop, *waits):
            loop.attributes["loop_annotation"] = rolled


def _allow_contraction(module: ir.Module) -> None:
    """As in CUDA C++, a multiply and an add of f32 or f64 may become one `fma`."""
    contract = ir.Attribute.parse("#arith.fastmath<contract>")
    plain = ir.Attribute.parse("#arith.fastmath<none>")
    for op in nested_ops(module, "arith.addf", "arith.subf", "arith.mulf"):
        kind = op.result.type
        element = kind.element_type if isinstance(kind, ir.VectorType) else kind
        if element.width >= 32 and op.attributes["fastmath"] == plain:
            op.attributes["fastmath"] = contract


def _drop_simulated_checks(module: ir.Module) -> None:
    for op in nested_ops(module, "cf.assert"):
        if SIMULATED in op.attributes:
            op.erase()
    drop_bounds(module)


def _access_bools_as_bytes(module: ir.Module) -> None:
    """MLIR's lowering aborts on a load or store of fewer than 8 bits."""
    for op in nested_ops(module, "memref.load", "memref.store"):
        loads = op.name == "memref.load"
        place = list(op.operands)[0 if loads else 1 :]
        if str(place[0].type.element_type) == "i1":
            with ir.InsertionPoint(op), op.location:
                pointer = value(_CAST, "!llvm.ptr", place)
                if loads:
                    bit = value("arith.trunci", "i1", value("llvm.load", "i8", pointer))
                    op.result.replace_all_uses_with(bit)
                else:
                    emit("llvm.store", value("arith.extui", "i8", op.operands[0]), pointer)
            op.erase()


def _compute_element_pointers(module: ir.Module, index_bits: int) -> None:
    """A cast of a memref and indices stands for the pointer to that element."""
    word = f"i{index_bits}"
    for op in nested_ops(module, _CAST):
        array, *indices = op.operands
        if not isinstance(array.type, ir.MemRefType):
            continue
        with ir.InsertionPoint(op), op.location:
            offset, *numbers = strided_metadata(array)
            base = offset.owner.results[0]
            for index, stride in zip(indices, numbers[len(indices) :], strict=True):
                offset = combine("arith.addi", offset, combine("arith.muli", index, stride))
            pointer = "!llvm.ptr" if array.type.memory_space is None else "!llvm.ptr<3>"
            descriptor = value(_CAST, f"!llvm.struct<({pointer}, {pointer}, {word})>", base)
            address = value(
                "llvm.getelementptr",
                pointer,
                value("llvm.extractvalue", pointer, descriptor, position=[1]),
                value("arith.index_cast", word, offset),
                rawConstantIndices=f"array<i32: {-(2**31)}>",
                elem_type=f"i{8 * dtypes.as_dtype(array.type.element_type).itemsize}",
            )
            if address.type != op.result.type:
                address = value("llvm.addrspacecast", op.result.type, address)
        op.result.replace_all_uses_with(address)
        op.erase()


def _has_signed_strides(module: ir.Module) -> bool:
    """Whether some array may run backwards."""
    accesses = nested_ops(module, "memref.load", "memref.store", "vector.load", "vector.store")
    kinds = {x.type for op in accesses for x in op.operands if isinstance(x.type, ir.MemRefType)}
    return any(stride < 0 for kind in kinds for stride in kind.get_strides_and_offset()[0])


def _allowing_negative_offsets(module: ir.Module) -> ir.Module:
    """MLIR promises LLVM that no offset is negative, in flags that only the parser can set."""
    text = as_text(module)
    text = text.replace("noWrapFlags = 7 :", "noWrapFlags = 3 :")
    return ir.Module.parse(text.replace("overflowFlags = 3 :", "overflowFlags = 1 :"))


def _describe_launch(module: ir.Module, kernel: Kernel) -> None:
    """What `gpu.func` cannot carry goes on the `llvm.func`."""
    function = next(op for op in symbols(module, "llvm.func") if "nvvm.kernel" in op.attributes)
    attributes = function.attributes
    if kernel.block is not None:
        attributes["nvvm.maxntid"] = ir.DenseI32ArrayAttr.get(list(kernel.block))
        if kernel.entry_registers or kernel.blocks_per_sm:
            blocks = kernel.blocks_per_sm or 1
            attributes["nvvm.minctasm"] = ir.Attribute.parse(f"{blocks} : i32")
            if entry := kernel.entry_registers:
                attributes["nvvm.maxnreg"] = ir.Attribute.parse(f"{entry} : i32")
    if kernel.cluster != (1, 1, 1):
        attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get(list(kernel.cluster))
    arguments = []
    for parameter in kernel.parameters:
        words = 3 + 2 * parameter.rank if parameter.kind == "array" else 1
        arguments += [_TENSOR_MAP if parameter.kind == "tensor_map" else "{}"] * words
    arguments += ["{}"] * (len(function.regions[0].blocks[0].arguments) - len(arguments))
    attributes["arg_attrs"] = ir.Attribute.parse(f"[{', '.join(arguments)}]")
    for op in symbols(module, "llvm.mlir.global"):
        if op.attributes["sym_name"].value.startswith("__dynamic_shmem"):
            op.attributes["alignment"] = ir.Attribute.parse(f"{_SHARED_ALIGNMENT} : i64")
            op.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<external>")


def _check_fully_lowered(module: ir.Module) -> None:
    for op in nested_ops(module):
        if not op.name.startswith(_FINAL_DIALECTS):
            users = [use.owner.operation for result in op.results for use in result.uses]
            culprit = users[0] if op.name.startswith("builtin.") and users else op
            raise CompileError(
                f"nvdsl cannot compile {culprit.name} here", source_line(culprit.location)
            )


def _attach_target(module: ir.Module, libdevice: str | None) -> None:
    functions = symbols(module, "llvm.func")
    link = ""
    if any(op.attributes["sym_name"].value.startswith("__nv_") for op in functions):
        if libdevice is None:
            raise CompileError("this kernel's math needs libdevice; pip install nvidia-cuda-nvcc")
        link = f", link = [{ir.StringAttr.get(os.fsencode(libdevice))}]"
    target = f'[#nvvm.target<O = 3, chip = "sm_90a", features = "+ptx86"{link}>]'
    symbols(module, "gpu.module")[0].attributes["targets"] = ir.Attribute.parse(target)


def _lower(module: ir.Module, kernel: Kernel) -> ir.Module:
    _drop_simulated_checks(module)
    _keep_pipelines_rolled(module)
    _allow_contraction(module)
    keep_invariant_operands(module)
    runs_backwards = _has_signed_strides(module)
    _access_bools_as_bytes(module)
    _compute_element_pointers(module, kernel.index_bits)
    expand_to_assembly(module)
    run_passes(module, *_to_nvvm(kernel.index_bits))
    _check_fully_lowered(module)
    if runs_backwards:
        module = _allowing_negative_offsets(module)
    _describe_launch(module, kernel)
    return module


def _quotes_in_octal(directive: re.Match[str]) -> str:
    """ptxas ends a path at any quote, even one that is escaped."""
    return directive[0].replace("\\\\", r"\134").replace('\\"', r"\042")


def nvvm_text(kernel: Kernel) -> str:
    """What `generate` gives LLVM. Printing it is slow, so compiling does not."""
    with fresh_context():
        module = _lower(ir.Module.parse(kernel.source), kernel)
        return str(module.operation.get_asm(assume_verified=True))


def generate(kernel: Kernel, libdevice: str | None, isolated: bool = False) -> str:
    """The kernel as PTX."""
    with fresh_context():
        module = ir.Module.parse(kernel.source)
        if not isolated and (op := isolation.first_unfamiliar(module)) is not None:
            line = source_line(op.location)
            return isolation.in_child(op.name, line, generate, kernel, libdevice, True)
        module = _lower(module, kernel)
        _attach_target(module, libdevice)
        run_passes(
            module,
            "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}",
            "gpu-module-to-binary{format=isa}",
        )
        binary = symbols(module, "gpu.binary")[0].attributes["objects"][0]
        ptx = gpu.ObjectAttr(binary).object.decode().rstrip("\0")
        return _FILE_DIRECTIVE.sub(_quotes_in_octal, ptx)
