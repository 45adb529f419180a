"""The ops that move, map and fold tensors, with NumPy's broadcasting and promotion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.lang.trace import current
from nvdsl.lang.values.number import Number, cast, known_value
from nvdsl.tile.dialect import MOST_OPERANDS, Setting, TensorType, create, is_tensor
from nvdsl.tile.functions import trace_body
from nvdsl.tile.layouts import Extents
from nvdsl.tile.program import type_of

Numbers: TypeAlias = Sequence[Number]
CombineAll: TypeAlias = Callable[[Numbers, Numbers], Sequence[object]]


def resized(shape: Extents, axis: int, extent: int) -> Extents:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def moved(name: str, shape: Extents, *tensors: ir.Value, **settings: Setting) -> ir.Value:
    kind = TensorType(shape, type_of(tensors[0]).dtype).mlir
    return create(name, *tensors, results=[kind], **settings).result


def reshaped(x: ir.Value, shape: Extents) -> ir.Value:
    return x if type_of(x).shape == shape else moved("reshape", shape, x)


def mapped(
    function: Callable[..., object], *operands: object, shape: Extents | None = None
) -> ir.Value:
    """`function` of each element of the tensors among `operands`, which broadcast together."""
    types = {
        i: type_of(x) for i, x in enumerate(operands) if isinstance(x, ir.Value) and is_tensor(x)
    }
    shapes = [kind.shape for kind in types.values()]
    try:
        shape = np.broadcast_shapes(*shapes, shape or ())
    except ValueError:
        raise TraceError(f"fragments of the shapes {shapes} do not broadcast together") from None
    given: dict[int, tuple[ir.Value, DType]] = {}
    for i, x in enumerate(operands):
        if i in types:
            own = types[i].shape
            given[i] = reshaped(x, (1,) * (len(shape) - len(own)) + own), types[i].dtype
        elif isinstance(x, Number):
            number = cast(x, current().integer if x.dtype is dtypes.index else x.dtype)
            given[i] = number, number.dtype
    if len(given) > MOST_OPERANDS:
        raise TraceError(f"a function of fragments takes at most {MOST_OPERANDS} run-time operands")

    def body(*elements: Number) -> list[object]:
        arguments = list(operands)
        for i, element in zip(given, elements, strict=True):
            known = None if i in types else known_value(operands[i])
            arguments[i] = element if known is None else cast(known, element.dtype)
        return [function(*arguments)]

    raws, kinds = zip(*given.values(), strict=True)
    op = create("map", *raws, results=[TensorType(shape, dtypes.bool_).mlir])
    (dtype,) = trace_body(op, kinds, body)
    op.result.set_type(ir.Type.parse(TensorType(shape, dtype).mlir))
    return op.result


def _as_type(x: ir.Value, dtype: DType) -> ir.Value:
    return x if type_of(x).dtype is dtype else mapped(cast, x, dtype)


def folded(
    name: str, tensors: Sequence[ir.Value], combine: CombineAll, axis: int, commutes: bool
) -> list[ir.Value]:
    """A "reduce" or a "scan" of tensors of one shape. Types widen to what `combine` gives."""
    shape, count = type_of(tensors[0]).shape, len(tensors)
    if shape[axis] == 1:
        return list(tensors)
    if name == "reduce":
        shape = resized(shape, axis, 1)
    while True:
        kinds = [type_of(x).dtype for x in tensors]
        wider: list[DType] = []

        def body(*numbers: Number) -> Sequence[object]:
            results = combine(numbers[:count], numbers[count:])
            if not isinstance(results, Sequence) or len(results) != count:
                raise TraceError(f"the function must return {count} numbers, not {results!r}")
            given = [
                x.dtype if isinstance(x, Number) else t for x, t in zip(results, kinds, strict=True)
            ]
            wider.extend(map(dtypes.promote, kinds, given))
            return list(map(cast, results, kinds))

        types = [TensorType(shape, kind).mlir for kind in kinds]
        op = create(name, *tensors, results=types, axis=axis, commutes=commutes)
        trace_body(op, kinds * 2, body)
        if wider == kinds:
            return list(op.results)
        current().abandoned.append(op)
        tensors = list(map(_as_type, tensors, wider))
