"""Atomic operations on one element of a global or shared array. Each returns the old value.

`order` says what else an operation hands over. "release" publishes what came before it in this
thread, "acquire" sees what the value's writer published, "acq_rel" does both, and "relaxed"
does neither.

`scope` names the threads for which it is atomic and ordered: "block", "cluster", "gpu" or "system".
By default that is the GPU for a global array, and the block for a shared one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypedDict

from mlir import ir
from mlir.dialects.llvm import AtomicBinOp

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import combine, elements, emit, only_if, value
from nvdsl.hw.orders import PTX_SCOPES, Order, Scope, ordering, require_choice, sync_scope
from nvdsl.lang.values.array import Array, ArrayArgument
from nvdsl.lang.values.indexing import Key
from nvdsl.lang.values.number import Number, Numeric, cast, require_fit, where

_INTEGERS = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64)
_WORDS = (*_INTEGERS, dtypes.f32, dtypes.f64)
_DTYPES = {
    "add": (*_WORDS, dtypes.f16, dtypes.bf16),
    **dict.fromkeys(("max", "min", "exchange", "load", "store"), _WORDS),
    **dict.fromkeys(("and", "or", "xor", "compare_exchange"), _INTEGERS),
}
_ANY_ORDER = ("relaxed", "acquire", "release", "acq_rel")
_ORDERS: dict[str, Collection[str]] = {
    "load": ("relaxed", "acquire"),
    "store": ("relaxed", "release"),
}
_UPDATES = {"and": "_and", "or": "_or", "xor": "_xor", "exchange": "xchg"}
_FLOAT_UPDATES = {"add": "fadd", "max": "fmaximum", "min": "fminimum"}


class _Attributes(TypedDict):
    alignment: str
    syncscope: ir.Attribute | None


@dataclass(frozen=True)
class _Element:
    pointer: ir.Value
    dtype: DType
    attributes: _Attributes

    def operand(self, x: Numeric) -> Number:
        require_fit(x, self.dtype, str(self.dtype))
        operand = cast(x, self.dtype)
        if not isinstance(operand, Number) or operand.length:
            raise TraceError(f"an atomic takes one number, not {x!r}")
        return operand


def _element(
    kind: str, array: ArrayArgument, index: Key, order: Order, scope: Scope | None
) -> _Element:
    name = f"nv.atomic_{kind}"
    if not isinstance(array, Array):
        raise TraceError(f"{name} takes an array and then an index, not {array!r}")
    if array.is_local:
        raise TraceError(f"{name} needs global or shared memory; {array!r} is one thread's")
    if array.dtype not in _DTYPES[kind]:
        raise TraceError(f"{name} takes {', '.join(map(str, _DTYPES[kind]))}, not {array!r}")
    if scope is None:
        scope = "block" if array.is_shared else "gpu"
    require_choice(order, _ORDERS.get(kind, _ANY_ORDER), f"the order of {name}")
    require_choice(scope, PTX_SCOPES, f"the scope of {name}")
    attributes = _Attributes(alignment=f"{array.dtype.itemsize} : i64", syncscope=sync_scope(scope))
    return _Element(array.pointer_to(index), array.dtype, attributes)


def _operation(kind: str, dtype: DType) -> str:
    """As LLVM names it."""
    if dtype.is_float and kind in _FLOAT_UPDATES:
        return _FLOAT_UPDATES[kind]
    if not dtype.is_signed and kind in ("max", "min"):
        return f"u{kind}"
    return _UPDATES.get(kind, kind)


def _update(
    kind: str, array: ArrayArgument, index: Key, x: Numeric, order: Order, scope: Scope | None
) -> Number:
    element = _element(kind, array, index, order, scope)
    dtype, operation = element.dtype, _operation(kind, element.dtype)
    raw = value(
        "llvm.atomicrmw",
        dtype.mlir,
        element.pointer,
        element.operand(x),
        bin_op=f"{int(AtomicBinOp[operation])} : i64",
        ordering=ordering(order),
        **element.attributes,
    )
    return Number(raw, dtype)


def atomic_add(
    array: ArrayArgument,
    index: Key,
    x: Numeric,
    *,
    order: Order = "relaxed",
    scope: Scope | None = None,
) -> Number:
    """`atom.add`: `array[index] += x`."""
    return _update("add", array, index, x, order, scope)


def atomic_max(
    array: ArrayArgument,
    index: Key,
    x: Numeric,
    *,
    order: Order = "relaxed",
    scope: Scope | None = None,
) -> Number:
    """`atom.max`. For floats it is a loop of `atom.cas`, and a NaN wins."""
    return _update("max", array, index, x, order, scope)


def atomic_min(
    array: ArrayArgument,
    index: Key,
    x: Numeric,
    *,
    order: Order = "relaxed",
    scope: Scope | None = None,
) -> Number:
    """`atom.min`. For floats it is a loop of `atom.cas`, and a NaN wins."""
    return _update("min", array, index, x, order, scope)


def atomic_and(
    array: ArrayArgument,
    index: Key,
    x: Numeric,
    *,
    order: Order = "relaxed",
    scope: Scope | None = None,
) -> Number:
    """`atom.and`: `array[index] &= x`."""
    return _update("and", array, index, x, order, scope)


def atomic_or(
    array: ArrayArgument,
    index: Key,
    x: Numeric,
    *,
    order: Order = "relaxed",
    scope: Scope | None = None,
) -> Number:
    """`atom.or`: `array[index] |= x`."""
    return _update("or", array, index, x, order, scope)


def atomic_xor(
    array: ArrayArgument,
    index: Key,
    x: Numeric,
    *,
    order: Order = "relaxed",
    scope: Scope | None = None,
) -> Number:
    """`atom.xor`: `array[index] ^= x`."""
    return _update("xor", array, index, x, order, scope)


def atomic_exchange(
    array: ArrayArgument,
    index: Key,
    x: Numeric,
    *,
    order: Order = "relaxed",
    scope: Scope | None = None,
) -> Number:
    """`atom.exch`: `array[index] = x`."""
    return _update("exchange", array, index, x, order, scope)


def atomic_compare_exchange(
    array: ArrayArgument,
    index: Key,
    expected: Numeric,
    x: Numeric,
    *,
    order: Order = "relaxed",
    scope: Scope | None = None,
) -> Number:
    """`atom.cas`: `array[index] = x` if it holds `expected`. It acquires even if it does not."""
    element = _element("compare_exchange", array, index, order, scope)
    dtype = element.dtype
    pair = value(
        "llvm.cmpxchg",
        f"!llvm.struct<({dtype.mlir}, i1)>",
        element.pointer,
        element.operand(expected),
        element.operand(x),
        success_ordering=ordering(order),
        failure_ordering=ordering("acquire" if order in ("acquire", "acq_rel") else "relaxed"),
        **element.attributes,
    )
    return Number(value("llvm.extractvalue", dtype.mlir, pair, position=[0]), dtype)


def atomic_load(
    array: ArrayArgument, index: Key, *, order: Order = "acquire", scope: Scope | None = None
) -> Number:
    """`ld.acquire`: read afresh, and see what came before the release that is read."""
    element = _element("load", array, index, order, scope)
    attributes = {"ordering": ordering(order), **element.attributes}
    raw = value("llvm.load", element.dtype.mlir, element.pointer, **attributes)
    return Number(raw, element.dtype)


def atomic_store(
    array: ArrayArgument,
    index: Key,
    x: Numeric,
    *,
    order: Order = "release",
    scope: Scope | None = None,
) -> None:
    """`st.release`: write, after everything that this thread wrote or waited for."""
    element = _element("store", array, index, order, scope)
    emit(
        "llvm.store",
        element.operand(x),
        element.pointer,
        ordering=ordering(order),
        **element.attributes,
    )


def reduce_into(array: Array, index: Sequence[Number], values: Number, kind: str) -> None:
    """`red`: "add", "max" or "min" of a vector, from an element on that is aligned to its size.

    Floats go as one instruction where there is one. A NaN wins.
    """
    dtype, length = array.dtype, values.length or 1
    has_vectors = dtype.bits == 16 or (dtype, kind) == (dtypes.f32, "add")

    def update(operation: str, operand: ir.Value, step: int = 0, count: int = 1) -> ir.Value:
        return value(
            "llvm.atomicrmw",
            operand.type,
            array.pointer_to((*index[:-1], index[-1] + step)),
            operand,
            bin_op=f"{int(AtomicBinOp[operation])} : i64",
            ordering=ordering("relaxed"),
            alignment=f"{dtype.itemsize * count} : i64",
            syncscope=sync_scope("block" if array.is_shared else "gpu"),
        )

    if not has_vectors or length == 1 or array.is_shared:
        for step, element in enumerate(elements(values)):
            update(_operation(kind, dtype), element, step)
        return
    old = Number(update(f"f{kind}", values, count=length), dtype)
    if kind != "add":
        # The instruction drops a NaN on either side, so whoever sees one adds it back.
        is_lost = (old != old) | (values != values)
        with only_if(functools.reduce(functools.partial(combine, "arith.ori"), elements(is_lost))):
            mend = where(is_lost, cast(math.nan, dtype, length), cast(-0.0, dtype, length))
            update("fadd", mend, count=length)
