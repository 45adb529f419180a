"""Atomic operations on one element of a global or shared array. Each returns the old value.

They are relaxed and reach the whole GPU. To hand other data over, use `atomic_store` and
`atomic_load`, or put `nv.fence` before the atomic that signals and after the one that sees it.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from mlir import ir
from mlir.dialects.llvm import AtomicBinOp, AtomicOrdering

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import emit, value
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.number import Number, cast, require_fit

_INTEGERS = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64)
_WORDS = (*_INTEGERS, dtypes.f32, dtypes.f64)
_SUMMABLE = (*_WORDS, dtypes.f16, dtypes.bf16)


def _pointer(name: str, array: Any, index: Any, allowed: Collection[DType]) -> Any:
    if not isinstance(array, Array):
        raise TraceError(f"nv.{name} takes an array and then an index, not {array!r}")
    if array.is_local:
        raise TraceError(f"nv.{name} needs global or shared memory; {array!r} is one thread's")
    if array.dtype not in allowed:
        raise TraceError(f"nv.{name} takes {', '.join(map(str, allowed))}, not {array!r}")
    return array.pointer_to(index)


def _operand(x: Any, dtype: DType) -> Number:
    require_fit(x, dtype, str(dtype))
    operand = cast(x, dtype)
    if not isinstance(operand, Number) or operand.length:
        raise TraceError(f"an atomic takes one number, not {x!r}")
    return operand


def _attributes(array: Array, **orderings: AtomicOrdering) -> dict[str, Any]:
    return {
        "alignment": f"{array.dtype.itemsize} : i64",
        "syncscope": ir.StringAttr.get("block" if array.is_shared else "device"),
        **{key: f"{int(ordering)} : i64" for key, ordering in orderings.items()},
    }


def _update(name: str, kind: str, allowed: Collection[DType], *arguments: Any) -> Number:
    array, index, x = arguments
    pointer, dtype = _pointer(name, array, index, allowed), array.dtype
    if dtype.is_float:
        kind = {"add": "fadd", "max": "fmaximum", "min": "fminimum"}.get(kind, kind)
    elif not dtype.is_signed and kind in ("max", "min"):
        kind = f"u{kind}"
    attributes = _attributes(array, ordering=AtomicOrdering.monotonic)
    attributes["bin_op"] = f"{int(AtomicBinOp[kind])} : i64"
    raw = value("llvm.atomicrmw", dtype.mlir, pointer, _operand(x, dtype), **attributes)
    return Number(raw, dtype)


def atomic_add(array: Any, index: Any, x: Any) -> Number:
    """`atom.add`: `array[index] += x`."""
    return _update("atomic_add", "add", _SUMMABLE, array, index, x)


def atomic_max(array: Any, index: Any, x: Any) -> Number:
    """`atom.max`. For floats it is a loop of `atom.cas`, and a NaN wins."""
    return _update("atomic_max", "max", _WORDS, array, index, x)


def atomic_min(array: Any, index: Any, x: Any) -> Number:
    """`atom.min`. For floats it is a loop of `atom.cas`, and a NaN wins."""
    return _update("atomic_min", "min", _WORDS, array, index, x)


def atomic_and(array: Any, index: Any, x: Any) -> Number:
    """`atom.and`: `array[index] &= x`."""
    return _update("atomic_and", "_and", _INTEGERS, array, index, x)


def atomic_or(array: Any, index: Any, x: Any) -> Number:
    """`atom.or`: `array[index] |= x`."""
    return _update("atomic_or", "_or", _INTEGERS, array, index, x)


def atomic_xor(array: Any, index: Any, x: Any) -> Number:
    """`atom.xor`: `array[index] ^= x`."""
    return _update("atomic_xor", "_xor", _INTEGERS, array, index, x)


def atomic_exchange(array: Any, index: Any, x: Any) -> Number:
    """`atom.exch`: `array[index] = x`."""
    return _update("atomic_exchange", "xchg", _WORDS, array, index, x)


def atomic_compare_exchange(array: Any, index: Any, expected: Any, x: Any) -> Number:
    """`atom.cas`: `array[index] = x` if it holds `expected`."""
    pointer, dtype = _pointer("atomic_compare_exchange", array, index, _INTEGERS), array.dtype
    relaxed = AtomicOrdering.monotonic
    attributes = _attributes(array, success_ordering=relaxed, failure_ordering=relaxed)
    operands = pointer, _operand(expected, dtype), _operand(x, dtype)
    pair = value("llvm.cmpxchg", f"!llvm.struct<({dtype.mlir}, i1)>", *operands, **attributes)
    return Number(value("llvm.extractvalue", dtype.mlir, pair, position=[0]), dtype)


def atomic_load(array: Any, index: Any) -> Number:
    """`ld.acquire`: read afresh, and see what came before the `atomic_store` that is read."""
    pointer = _pointer("atomic_load", array, index, _WORDS)
    attributes = _attributes(array, ordering=AtomicOrdering.acquire)
    return Number(value("llvm.load", array.dtype.mlir, pointer, **attributes), array.dtype)


def atomic_store(array: Any, index: Any, x: Any) -> None:
    """`st.release`: write, after everything that this thread wrote or waited for."""
    pointer = _pointer("atomic_store", array, index, _WORDS)
    attributes = _attributes(array, ordering=AtomicOrdering.release)
    emit("llvm.store", _operand(x, array.dtype), pointer, **attributes)
