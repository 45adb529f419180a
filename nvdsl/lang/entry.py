"""Trace a host function into a verified MLIR module."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import mlir
from mlir import ir

# The bindings would import these at the first op of each, in the middle of the first call.
from mlir.dialects import arith, func, gpu, llvm, memref, nvgpu, nvvm, scf, vector  # noqa: F401

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.core.program import Alignment, ArrayType
from nvdsl.emit.context import as_bytecode, diagnosis, fresh_context
from nvdsl.emit.locations import user_locations
from nvdsl.emit.ops import as_type, emit
from nvdsl.lang.flow.dispatch import callee
from nvdsl.lang.flow.exceptions import explain, raised_at
from nvdsl.lang.trace import Trace, activated, active_trace
from nvdsl.lang.values import widening
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.memref import memref_type
from nvdsl.lang.values.number import Number

T = TypeVar("T")


def _dtype_of(kind: ir.Type) -> DType | None:
    is_array = isinstance(kind, ir.MemRefType)
    is_vector = isinstance(kind, ir.VectorType) and kind.rank == 1
    return dtypes.BY_MLIR.get(str(kind.element_type if is_array or is_vector else kind))


def _wrap(raw: ir.Value) -> ir.Value:
    """Give operators and indexing to the results of all builders, raw ones included."""
    if (state := active_trace()) is None:
        return raw
    kind = raw.type
    if (dtype := state.known_dtypes.get(kind) or _dtype_of(kind)) is None:
        return raw
    state.known_dtypes[kind] = dtype
    return Array(raw, dtype) if isinstance(kind, ir.MemRefType) else Number(raw, dtype)


@functools.cache
def _configure_bindings() -> None:
    kinds = [as_type(name) for name in (*dtypes.BY_MLIR, "vector<1xi8>", "memref<i8>")]
    for typeid in {kind.typeid for kind in kinds}:
        mlir._mlir_libs._mlir.register_value_caster(typeid, replace=True)(_wrap)


def is_tracing() -> bool:
    return active_trace() is not None


def inline(function: Callable[..., T], /, *args: object, **kwargs: object) -> T:
    """Call `function` as part of the current trace."""
    return callee(function)(*args, **kwargs)


def symbol_name(function: object) -> str:
    """A name for `function` that PTX accepts."""
    name = re.sub(r"\W", "_", getattr(function, "__name__", "kernel"), flags=re.ASCII)
    return name if name[0].isalpha() else f"kernel{name}"


def _argument_type(kind: ArrayType | DType) -> ir.Type:
    if isinstance(kind, ArrayType):
        return memref_type(kind.shape, kind.dtype, kind.strides)
    return as_type(kind.mlir)


def _argument(raw: ir.Value, name: str, kind: ArrayType | DType) -> Array | Number:
    if isinstance(kind, DType):
        return Number(raw, kind)
    array = Array(raw, kind.dtype)
    array.name = name
    return array


def _run(
    function: Callable[..., object],
    positional: Sequence[object],
    keywords: Mapping[str, object],
    state: Trace,
) -> None:
    try:
        returned = inline(function, *positional, **keywords)
    except Exception as error:
        if (explained := explain(error, state)) is None:
            raise
        raise explained from None
    if state.interrupted is not None:
        raise TraceError(
            f"{state.interrupted!r} was raised inside a run-time branch or loop and caught outside "
            "it, which a kernel cannot do",
            raised_at(state.interrupted),
        ) from state.interrupted
    if returned is not None:
        raise TraceError(f"a host function returns nothing, not {returned!r}; write to an argument")


def verify(root: ir.Module) -> None:
    try:
        root.operation.verify()
    except ir.MLIRError as error:
        message, line = diagnosis(error)
        if "does not dominate" in message:
            message = "this uses a value outside the kernel, branch or loop that computed it"
        raise TraceError(message, line) from None


def trace(
    function: Callable[..., object],
    arguments: Sequence[tuple[str, ArrayType | DType | type[float] | None]],
    keywords: Mapping[str, object],
    *,
    index_bits: int,
    measure: Callable[[int], Alignment] | None = None,
) -> bytes:
    """The module that `function` builds, as bytecode with source locations.

    `measure` gives the alignment of the array at a position, should the trace ask for it.
    """
    with fresh_context(every_dialect=True):
        _configure_bindings()
        module = ir.Module.create()
        state = Trace(module, index_bits)
        typed = [(name, dtypes.f32 if isinstance(k, type) else k) for name, k in arguments]
        types = [_argument_type(kind) for _, kind in typed if kind is not None]
        with ir.InsertionPoint(module.body):
            attributes: dict[str, Any] = {
                "sym_name": ir.StringAttr.get(symbol_name(function)),
                "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
                "llvm.emit_c_interface": True,
            }
            body = emit("func.func", regions=1, **attributes).regions[0].blocks.append(*types)
        with ir.InsertionPoint(body):
            with activated(state), user_locations():
                raws = iter(body.arguments)
                values = [kind and _argument(next(raws), name, kind) for name, kind in typed]
                for position, argument in enumerate(values):
                    if arguments[position][1] is float:
                        state.python_floats.append(argument)
                    if measure and isinstance(argument, Array):
                        argument.measure = functools.partial(measure, position)
                _run(function, values, keywords, state)
            emit("func.return")
        verify(module)
        for op in state.abandoned:
            op.erase()
        with activated(state):
            widening.finish(state, body.owner.operation)
        return as_bytecode(module)
