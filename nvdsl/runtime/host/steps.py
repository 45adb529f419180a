"""The host function as plain data, which can be stored and evaluated without MLIR."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from mlir import ir

from nvdsl.core.errors import SourceLine
from nvdsl.emit.context import fresh_context, nested_ops, source_line


@dataclass(frozen=True)
class MemrefType:
    """`None` is a dynamic extent, stride or offset."""

    element: str
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    offset: int | None


@dataclass(frozen=True)
class HostOp:
    """Values are numbers, which index `HostFunction.types`."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    attributes: dict[str, Any]
    regions: tuple[HostBlock, ...]
    line: SourceLine | None

    def grouped(self, operands: list[Any]) -> list[list[Any]]:
        """Split operand values by the op's variadic groups."""
        rest = iter(operands)
        return [list(itertools.islice(rest, n)) for n in self.attributes["operandSegmentSizes"]]


@dataclass(frozen=True)
class HostBlock:
    arguments: tuple[int, ...]
    ops: tuple[HostOp, ...]


@dataclass(frozen=True)
class HostFunction:
    body: HostBlock
    types: tuple[Any, ...]  # a MemrefType, or the type's text


def read_host(source: str) -> HostFunction:
    numbers: dict[ir.Value, int] = {}
    types: list[MemrefType | str] = []

    def define(value: ir.Value) -> int:
        numbers[ir.Value(value)] = len(types)
        types.append(_type(value.type))
        return len(types) - 1

    def read_region(region: ir.Region) -> HostBlock:
        if len(region.blocks) == 0:
            return HostBlock((), ())
        block = region.blocks[0]
        arguments = tuple(map(define, block.arguments))
        return HostBlock(arguments, tuple(read_op(op.operation) for op in block.operations))

    def read_op(op: ir.Operation) -> HostOp:
        named = [op.attributes[i] for i in range(len(op.attributes))]
        return HostOp(
            op.name,
            tuple(numbers[ir.Value(value)] for value in op.operands),
            tuple(map(define, op.results)),
            {each.name: _attribute(each.attr) for each in named},
            tuple(map(read_region, op.regions)),
            source_line(op.location),
        )

    with fresh_context():
        module = ir.Module.parse(source)
        body = read_region(nested_ops(module, "func.func")[0].regions[0])
    return HostFunction(body, tuple(types))


def _type(type_: ir.Type) -> MemrefType | str:
    if not isinstance(type_, ir.MemRefType):
        return str(type_)
    strides, offset = type_.get_strides_and_offset()
    return MemrefType(
        str(type_.element_type),
        tuple(map(_static, type_.shape)),
        tuple(map(_static, strides)),
        _static(offset),
    )


def _static(number: int) -> int | None:
    return None if number == ir.ShapedType.get_dynamic_size() else number


def _attribute(attribute: ir.Attribute) -> object:
    if isinstance(attribute, (ir.BoolAttr, ir.IntegerAttr, ir.FloatAttr, ir.StringAttr)):
        return attribute.value
    if isinstance(attribute, (ir.DenseI32ArrayAttr, ir.DenseI64ArrayAttr)):
        return tuple(map(_static, attribute))
    if isinstance(attribute, ir.SymbolRefAttr):
        return attribute.value[0]
    if isinstance(attribute, ir.AffineMapAttr):
        return tuple(map(str, attribute.value.results))
    return str(attribute)
