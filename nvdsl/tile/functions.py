"""Functions of single elements: traced once into an op's body, and applied to whole vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import as_type, elements, emit, from_elements, value, vector_of
from nvdsl.lang.trace import current
from nvdsl.lang.values.number import Number, cast, dtype_of, is_number
from nvdsl.lang.values.provenance import NOTE, Origin
from nvdsl.tile.analysis.dependence import body_of, statements
from nvdsl.tile.dialect import is_tile_op
from nvdsl.tile.program import cloned


def trace_body(
    op: ir.Operation,
    parameters: Sequence[DType],
    function: Callable[..., Sequence[object]],
) -> list[DType]:
    """Make `function` of numbers of the given types the body of `op`. Return its results' types."""
    block = op.regions[0].blocks.append(*(as_type(dtype.mlir) for dtype in parameters))
    with ir.InsertionPoint(block):
        results: list[Number] = []
        try:
            returned = function(*map(Number, block.arguments, parameters))
            if not all(map(is_number, returned)) or any(map(is_tile_op, nested_ops(op)[1:])):
                raise TraceError(
                    f"this function gets single numbers and must return them, not {returned!r}; "
                    "it cannot use fragments or tiles"
                )
            kinds = [dtype_of(x) for x in returned]
            kinds = [current().integer if kind is dtypes.index else kind for kind in kinds]
            results = list(map(cast, returned, kinds))
        except Exception:
            current().abandoned.append(op)
            raise
        finally:
            emit("gpu.yield", results)
    return [x.dtype for x in results]


def apply_body(op: ir.Operation, arguments: Sequence[ir.Value], length: int) -> list[ir.Value]:
    """The body of `op` for each element of vectors of `length`. A scalar stands for them all."""
    block = body_of(op)
    *ops, end = statements(block)
    parameters = list(map(ir.Value, block.arguments))
    results = list(map(ir.Value, end.operands))
    if all(inner.name.startswith(("arith.", "math.")) for inner in ops):
        return _on_vectors(ops, dict(zip(parameters, arguments, strict=True)), results, length)
    columns = [elements(x) if _is_vector(x) else [x] * length for x in arguments]
    rows = []
    for row in zip(*columns, strict=True):
        renamed = dict(zip(parameters, row, strict=True))
        for inner in ops:
            cloned(inner, renamed)
        rows.append([renamed.get(result, result) for result in results])
    return [from_elements(column) for column in zip(*rows, strict=True)]


def _is_vector(item: ir.Value) -> bool:
    return isinstance(item.type, ir.VectorType)


def _on_vectors(
    ops: list[ir.Operation], renamed: dict[ir.Value, ir.Value], results: list[ir.Value], length: int
) -> list[ir.Value]:
    def vector(item: ir.Value) -> ir.Value:
        found = renamed.get(item, item)
        if not _is_vector(found):
            found = renamed[item] = value("vector.broadcast", vector_of(length, found.type), found)
        return found

    for op in ops:
        for operand in op.operands:
            vector(ir.Value(operand))
        clone = cloned(op, renamed)
        if len(clone.operands):
            for result in clone.results:
                result.set_type(vector_of(length, result.type))
            _lengthen_note(clone, length)
    return [vector(result) for result in results]


def _lengthen_note(op: ir.Operation, length: int) -> None:
    """Let `widening` compute it again as a vector."""
    if NOTE not in op.attributes:
        return

    def lengthened(operands: tuple[Origin, ...]) -> tuple[Origin, ...]:
        return tuple(operand._replace(length=length) for operand in operands)

    notes = current().notes
    note = notes[op.attributes[NOTE].value]
    op.attributes[NOTE] = ir.IntegerAttr.get(ir.IndexType.get(), len(notes))
    notes.append(note._replace(operands=lengthened(note.operands), fixed=lengthened(note.fixed)))
