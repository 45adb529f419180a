"""The instructions of one thread or warp, shared by the language and the lowering of `nvgpu`."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.emit import nvvm
from nvdsl.emit.ops import combine, emit, value

_GLOBAL_POINTER = "!llvm.ptr<1>"
_OPERAND_INDEX = "array<i32: -2147483648>"  # says that the index is an operand


def element_offset(array: ir.Value, indices: Sequence[ir.Value]) -> ir.Value:
    """How many elements lie between a memref's first and the one at `indices`."""
    strides = nvvm.strided_metadata(array)[1 + array.type.rank :]
    offset, *others = (combine("arith.muli", *pair) for pair in zip(indices, strides, strict=True))
    for other in others:
        offset = combine("arith.addi", offset, other)
    return offset


def global_pointer(array: ir.Value) -> ir.Value:
    """A pointer to a memref's first element, which, unlike `Array.pointer_to`'s, need not exist."""
    offset = nvvm.strided_metadata(array)[0]
    start = value("builtin.unrealized_conversion_cast", _GLOBAL_POINTER, offset.owner.results[0])
    return moved(start, offset, dtypes.as_dtype(array.type.element_type).itemsize)


def moved(pointer: ir.Value, index: ir.Value, item_bytes: int) -> ir.Value:
    """`pointer`, `index` elements further on."""
    return value(
        "llvm.getelementptr",
        pointer.type,
        pointer,
        value("arith.index_cast", "i64", index),
        rawConstantIndices=_OPERAND_INDEX,
        elem_type=ir.TypeAttr.get(ir.IntegerType.get_signless(8 * item_bytes)),
    )


def copy_async(
    target: ir.Value, source: ir.Value, size: int, read: ir.Value | None = None, *, keep_in_l1: bool
) -> None:
    """`cp.async` of `size` bytes. The first `read` come from `source`, and the rest are 0."""
    cache = f"#nvvm<load_cache_modifier {'ca' if keep_in_l1 or size < 16 else 'cg'}>"
    emit("nvvm.cp.async.shared.global", target, source, read, size=f"{size} : i32", modifier=cache)


def commit_copies() -> None:
    emit("nvvm.cp.async.commit.group")


def wait_copies(pending: int) -> None:
    emit("nvvm.cp.async.wait.group", n=f"{pending} : i32")


def arrive_after_copies(barrier: ir.Value) -> None:
    """Hold an mbarrier's phase open until this thread's copies so far have landed."""
    emit("nvvm.cp.async.mbarrier.arrive", nvvm.shared_pointer(barrier))


def _matrix_attributes(transposed: bool) -> dict[str, ir.Attribute]:
    return {
        "layout": f"#nvvm.mma_layout<{'col' if transposed else 'row'}>",
        "shape": "#nvvm.ld_st_matrix_shape<m = 8, n = 8>",
        "eltType": "#nvvm.ld_st_matrix_elt_type<b16>",
    }


def load_matrices(row: ir.Value, count: int, *, transposed: bool) -> list[ir.Value]:
    """`ldmatrix`: an i32 of each of 1, 2 or 4 matrices. Each eight lanes name the rows of one."""
    kind = "i32" if count == 1 else f"!llvm.struct<({', '.join(['i32'] * count)})>"
    words = value(
        "nvvm.ldmatrix", kind, row, num=f"{count} : i32", **_matrix_attributes(transposed)
    )
    if count == 1:
        return [words]
    return [value("llvm.extractvalue", "i32", words, position=[i]) for i in range(count)]


def store_matrices(row: ir.Value, words: Sequence[ir.Value], *, transposed: bool) -> None:
    """`stmatrix`, the reverse of `load_matrices`."""
    emit("nvvm.stmatrix", row, list(words), **_matrix_attributes(transposed))
