"""Element types, and how two of them combine."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

import ml_dtypes
import numpy as np

from nvdsl.core.errors import TraceError


@dataclass(frozen=True, eq=False)
class DType:
    """An element type, such as `nv.f32`. It equals NumPy's and torch's names for that type."""

    name: str
    kind: Literal["b", "i", "u", "f"]  # NumPy's letters
    bits: int
    mlir: str  # MLIR's integers carry no sign, so this does not tell i8 from u8
    numpy: np.dtype[Any]
    itemsize: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "itemsize", self.numpy.itemsize)

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is not DType and _foreign(other) is self)

    __hash__ = object.__hash__

    @property
    def dtype(self) -> np.dtype[Any]:
        """By this, NumPy takes it for its own type, as in `np.finfo(x.dtype)`."""
        return self.numpy

    def __reduce__(self) -> str:
        # There is one object for each type, so a copy must be the same object.
        return "bool_" if self.kind == "b" else self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("i", "u")

    @property
    def is_signed(self) -> bool:
        return self.kind not in ("u", "b")

    def holds(self, number: int) -> bool:
        """Whether this integer type can represent `number`."""
        low = -(1 << (self.bits - 1)) if self.is_signed else 0
        return low <= number < low + (1 << self.bits)

    def saturate(self, number: float) -> int:
        """A float in this integer type: its whole part, or the nearest limit. NaN gives 0."""
        limits = np.iinfo(self.numpy)
        return 0 if math.isnan(number) else int(max(limits.min, min(limits.max, float(number))))


class _TorchDType(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class _MlirType(Protocol):
    @property
    def typeid(self) -> object: ...


DTypeLike: TypeAlias = DType | np.dtype | type | str | _TorchDType | _MlirType

bool_ = DType("bool", "b", 1, "i1", np.dtype(np.bool_))
i8, i16, i32, i64 = (DType(f"i{n}", "i", n, f"i{n}", np.dtype(f"int{n}")) for n in (8, 16, 32, 64))
u8, u16, u32, u64 = (DType(f"u{n}", "u", n, f"i{n}", np.dtype(f"uint{n}")) for n in (8, 16, 32, 64))
f16, f32, f64 = (DType(f"f{n}", "f", n, f"f{n}", np.dtype(f"float{n}")) for n in (16, 32, 64))
bf16 = DType("bf16", "f", 16, "bf16", np.dtype(ml_dtypes.bfloat16))
e4m3 = DType("e4m3", "f", 8, "f8E4M3FN", np.dtype(ml_dtypes.float8_e4m3fn))
e5m2 = DType("e5m2", "f", 8, "f8E5M2", np.dtype(ml_dtypes.float8_e5m2))
# MLIR's own index type. A compilation lowers it to 32 bits unless it needs 64.
index = DType("index", "i", 64, "index", np.dtype(np.int64))

ALL = (bool_, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, e4m3, e5m2)
BY_NUMPY = {dtype.numpy: dtype for dtype in ALL}
BY_MLIR = {dtype.mlir: dtype for dtype in (*ALL, index) if dtype.kind != "u"}
SIGNED = {dtype.bits: dtype for dtype in (i8, i16, i32, i64)}


def converted_integer(op: str, mlir: str) -> DType:
    """The type that an `fptosi` or `fptoui` gives, whose MLIR type has no sign."""
    unsigned = op.endswith("ui")
    return next((t for t in ALL if t.mlir == mlir and t.is_signed != unsigned), bool_)


def _foreign(like: object) -> DType | None:
    """The type that `like` names in NumPy or torch."""
    if type(like).__module__ == "torch" and type(like).__name__ == "dtype":
        like = str(like).removeprefix("torch.")
    if not isinstance(like, (str, type, np.dtype)):
        return None
    try:
        return BY_NUMPY.get(np.dtype(like))
    except (TypeError, ValueError, SyntaxError):
        return None


def as_dtype(like: object) -> DType:
    """The type that `like` names: one of nvdsl's, an MLIR type, or NumPy's or torch's dtype."""
    if isinstance(like, DType):
        return like
    is_mlirs = type(like).__module__.startswith("mlir")
    found = BY_MLIR.get(str(like)) if is_mlirs else _foreign(like)
    if found is None:
        raise TraceError(f"{like!r} is not an element type; nvdsl has {', '.join(map(str, ALL))}")
    return found


def promote(a: DType, b: DType) -> DType:
    """The type in which an operator on an `a` and a `b` computes."""
    if a is b:
        return a
    if a.is_float and b.is_float:
        return f32 if a.bits == b.bits else max(a, b, key=lambda dtype: dtype.bits)
    if a.is_float or b.is_float:
        return a if a.is_float else b
    if bool_ in (a, b):
        return b if a is bool_ else a
    if a.is_signed == b.is_signed:
        return max(a, b, key=lambda dtype: dtype.bits)
    signed, unsigned = (a, b) if a.is_signed else (b, a)
    if unsigned.bits == 64:
        raise TraceError(f"no integer type holds both {a} and {b}; convert one with .astype()")
    return SIGNED[max(signed.bits, 2 * unsigned.bits)]
