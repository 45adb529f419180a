"""Hopper's instructions as `nvvm` ops. A shared address is an i32."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir import ir

from nvdsl.core import dtypes, ptx
from nvdsl.emit.bounds import in_view
from nvdsl.emit.ops import SHARED_SPACE, combine, constant, defining_op, emit, value

# The 64-bit L2 policies that `createpolicy.fractional` yields for a fraction of 1.
CACHE_POLICIES = {"evict_first": 0x12F0000000000000, "evict_last": 0x14F0000000000000}
_EVICT_NORMAL = 0x1000000000000000
CacheHint = str | tuple[str, ir.Value]  # a policy, and the condition under which it holds
REDUCTIONS = ("add", "min", "max", "and", "or", "xor")
FROM_TABLE = "nvdsl.table"  # marks inline PTX that is nvdsl's own
CONSTANT = "nvdsl.constant"  # marks an op whose operands the kernel declares constant
SCOPE = "nvdsl.scope"  # of a wait on an mbarrier, if it is "cluster"
# These two last only until the kernel is traced. See `nvdsl.hw.fences`.
OF_BUFFER = "nvdsl.buffer"  # where the buffer starts in which an address lies
NARROWS = "nvdsl.narrows"  # marks a proxy fence that may leave out global memory if it can
PROXY_FENCES = {
    None: {"kind": "#nvvm.proxy_kind<async>"},
    "shared": {"kind": "#nvvm.proxy_kind<async.shared>", "space": "#nvvm.shared_space<cta>"},
    "global": {"kind": "#nvvm.proxy_kind<async.global>"},
}
_SAME_BASE = ("memref.subview", "memref.reinterpret_cast", "memref.transpose", "memref.cast")


def inline_asm(asm: ptx.Asm, result: ir.Type | str | None, *operands: ir.Value) -> ir.Value:
    """One entry of the PTX table. `result` is a type, or None."""
    op = emit(
        "llvm.inline_asm",
        *operands,
        results=[] if result is None else [result],
        asm_string=ir.StringAttr.get(asm.text),
        constraints=ir.StringAttr.get(asm.constraints),
        has_side_effects=asm.has_side_effects,
    )
    op.attributes[FROM_TABLE] = ir.UnitAttr.get()
    return None if result is None else op.result


def to_i32(index: ir.Value) -> ir.Value:
    return value("arith.index_cast", "i32", index)


def dynamic_shared_memory(**attributes: ir.Attribute) -> ir.Value:
    return value("gpu.dynamic_shared_memory", f"memref<?xi8, {SHARED_SPACE}>", **attributes)


def shared_base(memory: ir.Value | None = None) -> ir.Value:
    memory = dynamic_shared_memory() if memory is None else memory
    return to_i32(value("memref.extract_aligned_pointer_as_index", "index", memory))


def fence_proxy(space: str | None) -> None:
    """`fence.proxy.async` for "shared" or "global" memory, or for both."""
    attributes: dict[str, Any] = {**PROXY_FENCES[space], NARROWS: space is None}
    emit("nvvm.fence.proxy", **attributes)


def strided_metadata(array: ir.Value) -> list[ir.Value]:
    """A memref's offset, then its extents, then its strides."""
    kind = array.type
    base = ir.MemRefType.get([], kind.element_type, memory_space=kind.memory_space)
    results = [base, *["index"] * (1 + 2 * kind.rank)]
    return list(emit("memref.extract_strided_metadata", array, results=results).results)[1:]


def low_address(array: ir.Value, *, whole: bool = False) -> ir.Value:
    """The low 32 bits of the address of a memref's first element: all of it in shared memory.

    `whole` tells the simulator that every element will be reached through it.
    """
    root = array
    while (op := defining_op(root)) is not None and op.name in _SAME_BASE:
        root = op.operands[0]
    if op is not None and op.name == "memref.view":
        base = combine("arith.addi", low_address(op.operands[0]), to_i32(op.operands[1]))
    else:
        base = to_i32(value("memref.extract_aligned_pointer_as_index", "index", root))
    if array.type.get_strides_and_offset()[1] == 0:
        return base
    item_bytes = dtypes.as_dtype(array.type.element_type).itemsize
    offset = combine("arith.muli", to_i32(strided_metadata(array)[0]), item_bytes)
    address = combine("arith.addi", base, offset)
    return address if array.type.memory_space is None else in_view(address, array, whole=whole)


def shared_pointer(address: ir.Value, step: int = 0) -> ir.Value:
    """A constant `step` becomes the instruction's offset, so nearby accesses share a register."""
    pointer = value("llvm.inttoptr", "!llvm.ptr<3>", address)
    if not step:
        return pointer
    indices = f"array<i32: {step}>"
    return value(
        "llvm.getelementptr", pointer.type, pointer, rawConstantIndices=indices, elem_type="i8"
    )


def peer_pointer(address: ir.Value, rank: ir.Value) -> ir.Value:
    """The same place in the shared memory of block `rank` of the cluster."""
    return value("nvvm.mapa", "!llvm.ptr<7>", shared_pointer(address), rank)


def thread_in_block(flat: bool) -> ir.Value:
    """A thread's linear number. `flat` says that the block extends along x only."""

    def read(name: str, axis: str) -> ir.Value:
        return to_i32(value(name, "index", dimension=f"#gpu<dim {axis}>"))

    number = read("gpu.thread_id", "x" if flat else "z")
    for axis in "" if flat else "yx":
        number = combine("arith.muli", number, read("gpu.block_dim", axis))
        number = combine("arith.addi", number, read("gpu.thread_id", axis))
    return number


def shuffle(kind: str, word: ir.Value, lane: ir.Value) -> ir.Value:
    """`shfl.sync` of 32 bits across a full warp. `kind` is idx, bfly, up or down."""
    clamp = constant(0 if kind == "up" else 31)
    mode = f"#nvvm<shfl_kind {kind}>"
    return value("nvvm.shfl.sync", word.type, constant(-1), word, lane, clamp, kind=mode)


def _cache_policy(cache: CacheHint | None) -> ir.Value | None:
    if not isinstance(cache, tuple):
        return None if cache is None else constant(CACHE_POLICIES[cache], "i64")
    name, condition = cache
    policies = constant(CACHE_POLICIES[name], "i64"), constant(_EVICT_NORMAL, "i64")
    return value("arith.select", "i64", condition, *policies)


def tensor_prefetch(tensor_map: ir.Value, coordinates: Sequence[ir.Value]) -> None:
    """`cp.async.bulk.prefetch.tensor`. Coordinates go innermost first."""
    name = "nvvm.cp.async.bulk.tensor.prefetch"
    emit(name, tensor_map, list(coordinates), [], None, segmented=True)


def tensor_load(
    destination: ir.Value,
    tensor_map: ir.Value,
    coordinates: Sequence[ir.Value],
    barrier: ir.Value,
    *,
    multicast: ir.Value | None = None,
    cache: CacheHint | None = None,
    im2col: Sequence[ir.Value] = (),
) -> None:
    """`cp.async.bulk.tensor` into shared memory. Coordinates and offsets go innermost first."""
    emit(
        "nvvm.cp.async.bulk.tensor.shared.cluster.global",
        value("llvm.inttoptr", "!llvm.ptr<7>", destination),
        tensor_map,
        list(coordinates),
        shared_pointer(barrier),
        list(im2col),
        multicast,
        _cache_policy(cache),
        None,
        segmented=True,
        mode="#nvvm.tma_load_mode<im2col>" if im2col else None,
    )


def tensor_store(
    source: ir.Value,
    tensor_map: ir.Value,
    coordinates: Sequence[ir.Value],
    *,
    reduce: str | None = None,
    cache: CacheHint | None = None,
    im2col: bool = False,
) -> None:
    """`cp.async.bulk.tensor`, or `cp.reduce.async.bulk.tensor`, out of shared memory."""
    operands = (tensor_map, shared_pointer(source), list(coordinates), _cache_policy(cache))
    mode = im2col and "#nvvm.tma_store_mode<im2col>"
    if reduce is None:
        name = "nvvm.cp.async.bulk.tensor.global.shared.cta"
        emit(name, *operands, None, segmented=True, mode=mode)
    else:
        kind = f"#nvvm.tma_redux_kind<{reduce}>"
        emit("nvvm.cp.async.bulk.tensor.reduce", *operands, segmented=True, redKind=kind, mode=mode)
