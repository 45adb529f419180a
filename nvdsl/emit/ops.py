"""Create ops by name, at the current insertion point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.emit.locations import explicit_location

SHARED_SPACE = "#gpu.address_space<workgroup>"
DYNAMIC = -(2**63)  # MLIR's marker for an extent, stride or offset that is not static


# What public signatures call MLIR's classes, whose own stubs a user's type checker cannot see.
class MlirType(Protocol):
    @property
    def typeid(self) -> object: ...


class MlirValue(Protocol):
    @property
    def type(self) -> MlirType: ...


def as_type(spelled: ir.Type | str) -> ir.Type:
    return ir.Type.parse(spelled) if isinstance(spelled, str) else spelled


def _attribute(given: object) -> ir.Attribute:
    if given is True:
        return ir.UnitAttr.get()
    if isinstance(given, str):
        return ir.Attribute.parse(given)
    if isinstance(given, list):
        return ir.DenseI64ArrayAttr.get(given)
    return given


def emit(
    name: str,
    /,
    *operands: ir.Value | list[ir.Value] | None,
    results: Sequence[ir.Type | str] = (),
    segmented: bool = False,
    regions: int = 0,
    **attributes: Any,
) -> ir.Operation:
    """Create the op `name`.

    An operand is a value, a list of values, or None. `segmented` records their grouping, for ops
    with several optional operands. Types and attributes may be given in MLIR's syntax; True is a
    unit attribute, a list is an array of i64, and None or False leaves the attribute out.
    """
    groups = [[] if x is None else x if isinstance(x, list) else [x] for x in operands]
    built = {k: _attribute(v) for k, v in attributes.items() if v is not None and v is not False}
    if segmented:
        built["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get([len(group) for group in groups])
    values, context = [operand for group in groups for operand in group], ir.Context.current
    if any(getattr(x, "context", context) is not context for x in values):  # MLIR would crash
        raise TraceError("this uses a value of a trace that has ended; pass it as an argument")
    return ir.Operation.create(
        name,
        results=[as_type(result) for result in results],
        operands=values,
        attributes=built,
        regions=regions,
        loc=explicit_location(),
    ).operation


def value(name: str, result: ir.Type | str, /, *operands: ir.Value, **attributes: Any) -> ir.Value:
    """Create an op that has one result, and return that."""
    return emit(name, *operands, results=[result], **attributes).result


def constant(number: int | float, spelled: ir.Type | str = "i32") -> ir.Value:
    """An `arith.constant`. A vector type repeats the number."""
    kind = as_type(spelled)
    element = kind.element_type if isinstance(kind, ir.VectorType) else kind
    if isinstance(element, ir.FloatType):
        attribute = ir.FloatAttr.get(element, number)
    else:
        width = 64 if isinstance(element, ir.IndexType) else element.width
        half = 1 << (width - 1)
        attribute = ir.IntegerAttr.get(element, (int(number) + half) % (2 * half) - half)
    if isinstance(kind, ir.VectorType):
        attribute = ir.DenseElementsAttr.get_splat(kind, attribute)
    return value("arith.constant", kind, value=attribute)


def combine(name: str, left: ir.Value, right: ir.Value | float, **attributes: Any) -> ir.Value:
    """A binary op whose result has `left`'s type. `right` may be a Python number."""
    if not isinstance(right, ir.Value):
        right = constant(right, left.type)
    return value(name, left.type, left, right, **attributes)


def vector_of(length: int, element: ir.Type | str) -> ir.VectorType:
    return ir.VectorType.get([length], as_type(element))


def elements(vector: ir.Value) -> list[ir.Value]:
    kind = vector.type
    results = [kind.element_type] * kind.shape[0]
    return list(emit("vector.to_elements", vector, results=results).results)


def from_elements(scalars: Sequence[ir.Value]) -> ir.Value:
    return value("vector.from_elements", vector_of(len(scalars), scalars[0].type), list(scalars))


def pick(vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """The vector of the given elements of `vector`."""
    kind, lanes = vector.type, list(lanes)
    if lanes == list(range(kind.shape[0])):
        return vector
    result = vector_of(len(lanes), kind.element_type)
    if lanes == list(range(lanes[0], lanes[0] + len(lanes))):
        window = {"offsets": f"[{lanes[0]}]", "sizes": f"[{len(lanes)}]", "strides": "[1]"}
        return value("vector.extract_strided_slice", result, vector, **window)
    return value("vector.shuffle", result, vector, vector, mask=lanes)


def replace_slice(vector: ir.Value, start: int, part: ir.Value) -> ir.Value:
    if part.type == vector.type:
        return part
    window = {"offsets": f"[{start}]", "strides": "[1]"}
    return value("vector.insert_strided_slice", vector.type, part, vector, **window)


@contextmanager
def only_if(condition: ir.Value) -> Iterator[None]:
    """Put the ops made inside under an `scf.if`. None stands for always."""
    if condition is None:
        yield
        return
    with ir.InsertionPoint(emit("scf.if", condition, regions=2).regions[0].blocks.append()):
        yield
        emit("scf.yield")


def defining_op(operand: ir.Value) -> ir.Operation:
    """The op whose result `operand` is, or None for a block's argument."""
    owner = operand.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def constant_value(operand: ir.Value) -> int | None:
    """The integer that `operand` is, if an `arith.constant` made it."""
    op = defining_op(operand)
    if op is None or op.name != "arith.constant":
        return None
    return int(op.attributes["value"].value)
