"""Rewrite `nvgpu`'s cp.async, ldmatrix and mma.sync into `nvvm` ops on flat vectors."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import CompileError
from nvdsl.emit import mma, nvvm, warp
from nvdsl.emit.context import defined_values, nested_ops, source_line
from nvdsl.emit.ops import (
    DYNAMIC,
    combine,
    constant,
    elements,
    from_elements,
    pick,
    replace_slice,
    value,
    vector_of,
)

_TOKEN = "!nvgpu.device.async.token"  # it orders nothing that the ops' own order does not
# The vector ops that mean the same on a flat vector.
_SHAPELESS = (
    "vector.from_elements",
    "vector.to_elements",
    "vector.shape_cast",
    "vector.bitcast",
    "vector.fma",
)


def _element(kind: ir.Type, op: ir.Operation) -> dtypes.DType:
    if (dtype := dtypes.BY_MLIR.get(str(kind.element_type))) is None:
        raise CompileError(
            f"nvdsl cannot lower {op.name} of {kind.element_type}; nv.MMA takes it packed in bytes",
            source_line(op.location),
        )
    return dtype


def _shared_pointer(array: ir.Value, indices: Sequence[ir.Value], item_bytes: int) -> ir.Value:
    offset = combine("arith.muli", nvvm.to_i32(warp.element_offset(array, indices)), item_bytes)
    return nvvm.shared_pointer(combine("arith.addi", nvvm.low_address(array, whole=True), offset))


def _copy(op: ir.Operation) -> ir.Value:
    view = op.opview
    item_bytes, read = _element(view.src.type, op).itemsize, view.srcElements
    size = op.attributes["dstElements"].value * item_bytes
    hopper.require(
        size in (4, 8, 16),
        f"cp.async copies 4, 8 or 16 bytes, not {size}",
        source_line(op.location),
    )
    offset = warp.element_offset(view.src, list(view.srcIndices))
    warp.copy_async(
        _shared_pointer(view.dst, list(view.dstIndices), item_bytes),
        warp.moved(warp.global_pointer(view.src), offset, item_bytes),
        size,
        None if read is None else combine("arith.muli", nvvm.to_i32(read), item_bytes),
        keep_in_l1="bypassL1" not in op.attributes,
    )
    return constant(0)


def _commit(op: ir.Operation) -> ir.Value:
    warp.commit_copies()
    return constant(0)


def _wait(op: ir.Operation) -> None:
    warp.wait_copies(op.attributes["numGroups"].value if "numGroups" in op.attributes else 0)


def _load_matrix(op: ir.Operation) -> ir.Value:
    array, *indices = op.operands
    row = _shared_pointer(array, indices, _element(array.type, op).itemsize)
    count, transposed = (op.attributes[name].value for name in ("numTiles", "transpose"))
    words = warp.load_matrices(row, count, transposed=transposed)
    return value("vector.bitcast", op.result.type, from_elements(words))


def _multiply(op: ir.Operation) -> ir.Value:
    """As in MLIR's own lowering, integers are signed and saturate."""
    a, b, c, *metadata = op.operands
    attributes, line = op.attributes, source_line(op.location)
    name = mma.NAMES.get(_element(a.type, op))
    hopper.require(name is not None, f"mma.sync cannot multiply {a.type.element_type}", line)
    hopper.require(
        name != "tf32" or "tf32Enabled" in attributes, f"{op.name} of f32 needs tf32Enabled", line
    )
    m, n, k = (extent.value for extent in attributes["mmaShape"])
    form = mma.Instruction(
        (m, n, k),
        str(name),
        str(name),
        _element(c.type, op),
        sparse=bool(metadata),
        saturate=name == "s8",
    )
    form.check(line)
    if not metadata:
        return from_elements(form.run(a, b, c))
    word = elements(value("vector.bitcast", "vector<1xi32>", metadata[0]))[0]
    selector = attributes["sparsitySelector"].value if "sparsitySelector" in attributes else 0
    return from_elements(form.run(a, b, c, word, selector, ordered=False))


_REWRITES: dict[str, Callable[[ir.Operation], ir.Value]] = {
    "nvgpu.device_async_copy": _copy,
    "nvgpu.device_async_create_group": _commit,
    "nvgpu.device_async_wait": _wait,
    "nvgpu.ldmatrix": _load_matrix,
    "nvgpu.mma.sync": _multiply,
    "nvgpu.mma.sp.sync": _multiply,
}


def _is_matrix(x: ir.Value) -> bool:
    return isinstance(x.type, ir.VectorType) and x.type.rank > 1


def _part(op: ir.Operation, shape: list[int]) -> range:
    """Which elements of a flat vector an extract or an insert means."""
    position = list(op.attributes["static_position"])
    if DYNAMIC in position:
        raise _unsupported(op)
    start = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(position))
    return range(start, start + math.prod(shape[len(position) :]))


def _unsupported(op: ir.Operation) -> CompileError:
    return CompileError(
        f"nvdsl cannot lower this {op.name} of a 2-D vector; vector.shape_cast makes it flat",
        source_line(op.location),
    )


def _flattened(op: ir.Operation, shapes: list[list[int] | None]) -> ir.Value:
    """What replaces an op whose vectors are now flat, and had `shapes`. None keeps it."""
    if op.name == "arith.constant":
        # The bindings cannot read every float type out of an attribute, so its text is reshaped.
        numbers = re.sub(
            r"[][]", "", str(op.attributes["value"]).partition("<")[2].partition(">")[0]
        )
        listed = f"[{numbers}]" if "," in numbers else numbers
        return value(op.name, op.result.type, value=f"dense<{listed}> : {op.result.type}")
    if op.name == "vector.extract":
        part = pick(op.operands[0], _part(op, shapes[0] or []))
        return part if isinstance(op.result.type, ir.VectorType) else elements(part)[0]
    if op.name == "vector.insert":
        part = op.operands[0] if shapes[0] else from_elements([op.operands[0]])
        return replace_slice(op.operands[1], _part(op, shapes[1] or []).start, part)
    repeats_a_scalar = op.name == "vector.broadcast" and shapes[0] is None
    if op.name.startswith("vector.") and not (op.name in _SHAPELESS or repeats_a_scalar):
        raise _unsupported(op)
    return None


def _replace(op: ir.Operation, rewrite: Callable[[], ir.Value]) -> None:
    with ir.InsertionPoint(op), op.location:
        replacement = rewrite()
    if replacement is not None:
        op.result.replace_all_uses_with(replacement)
    if replacement is not None or op.name in _REWRITES:
        op.erase()


def lower_warp_ops(function: ir.Operation) -> None:
    """These ops hold a thread's registers in 2-D vectors, which nothing after this knows."""
    if not nested_ops(function, *_REWRITES):
        return
    ops = nested_ops(function)
    on_matrices = [
        (op, [x.type.shape if isinstance(x.type, ir.VectorType) else None for x in op.operands])
        for op in ops
        if any(map(_is_matrix, (*op.operands, *op.results)))
    ]
    for op in ops:
        for x in defined_values(op):
            if _is_matrix(x):
                x.set_type(vector_of(math.prod(x.type.shape), x.type.element_type))
            elif str(x.type) == _TOKEN:
                x.set_type(ir.IntegerType.get_signless(32))
    for op, shapes in on_matrices:
        if op.name not in _REWRITES:
            _replace(op, partial(_flattened, op, shapes))
    for op in nested_ops(function, *_REWRITES):
        _replace(op, partial(_REWRITES[op.name], op))
