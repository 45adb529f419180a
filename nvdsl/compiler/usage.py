"""What a kernel does with each of its parameters."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.errors import CompileError
from nvdsl.core.program import Parameter
from nvdsl.emit.context import source_line

_VIEWS = (
    "memref.subview",
    "memref.view",
    "memref.cast",
    "memref.reinterpret_cast",
    "memref.transpose",
    "memref.expand_shape",
    "memref.collapse_shape",
    "memref.extract_strided_metadata",
    "builtin.unrealized_conversion_cast",
    "arith.select",
    "llvm.getelementptr",
)
_READS = (
    "llvm.load",
    "memref.load",
    "memref.dim",
    "vector.load",
    "vector.maskedload",
    "nvvm.prefetch",
    "nvvm.cp.async.bulk.tensor.prefetch",
    "nvvm.cp.async.shared.global",
    "nvvm.cp.async.bulk.tensor.shared.cluster.global",
)


def _final_uses(root: ir.Operation) -> Iterator[ir.OpOperand]:
    """The ops that use `root` or a view of it."""
    for use in root.uses:
        op = use.owner.operation
        if op.name in _VIEWS:
            yield from _final_uses(op.results[0])
        else:
            yield op


def _may_write(op: ir.Operation) -> bool:
    if op.name == "memref.extract_aligned_pointer_as_index":
        return _becomes_pointer(op.result)
    return op.name not in _READS


def _becomes_pointer(address: ir.Value) -> bool:
    """False if an address only takes part in tests, such as that of its alignment."""
    for use in address.uses:
        op = use.owner.operation
        if op.name != "arith.cmpi":
            if not op.name.startswith("arith.") or _becomes_pointer(op.results[0]):
                return True
    return False


def describe(argument: ir.Value, function: ir.Operation) -> Parameter:
    kind = argument.type
    element = dtypes.BY_MLIR.get(
        str(kind.element_type if isinstance(kind, ir.MemRefType) else kind)
    )
    if element is None and str(kind) != "!llvm.ptr":
        raise CompileError(
            f"a kernel uses a {kind} from the host function; "
            "it can take only numbers, arrays and TMAs",
            source_line(function.location),
        )
    if element is not None and not isinstance(kind, ir.MemRefType):
        return Parameter("scalar", element)
    written = any(map(_may_write, _final_uses(argument)))
    if element is None:
        return Parameter("tensor_map", dtypes.u8, written=written)
    return Parameter("array", element, kind.rank, written, element.itemsize)
