"""How two Python values become one that is chosen at run time."""

from __future__ import annotations

import builtins
import math
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from mlir import ir

from nvdsl.core.dtypes import DType, promote
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import DYNAMIC, as_type, value, vector_of
from nvdsl.lang.flow.presence import SOME_PATHS, Undecided, leave_undecided
from nvdsl.lang.flow.snapshot import Snapshot
from nvdsl.lang.flow.state import (
    NOTHING,
    UNBOUND,
    Slot,
    Structure,
    flatten,
    is_mutable,
    parts_of,
    same,
    unflatten,
)
from nvdsl.lang.trace import current
from nvdsl.lang.values.choices import as_side, choice_dtype
from nvdsl.lang.values.memref import Memref
from nvdsl.lang.values.number import Number, is_number


class Unmergeable(Exception):
    """Two values differ in more than their numbers. The argument says how."""


@dataclass
class Flat:
    """A value, taken apart as it stood at one moment."""

    structure: Structure
    leaves: list[Any]
    summary: Any
    mutables: list[object] = field(default_factory=list)  # its parts that can change in place

    @staticmethod
    def of(item: Any) -> Flat:
        leaves: list[Any] = []
        return Flat(flatten(item, leaves), leaves, item, list(filter(is_mutable, parts_of(item))))

    def placeholder(self) -> Flat:
        """What stands for this value on a path that never reads it."""
        leaves = [NOTHING if isinstance(leaf, ir.Value) else leaf for leaf in self.leaves]
        return Flat(self.structure, leaves, self.summary)

    @property
    def is_undecided(self) -> bool:
        return self.summary is UNBOUND or isinstance(self.summary, Undecided)

    def with_presence(self, other: Flat) -> Flat:
        """This value as an `Undecided`. If it is unset, the `other` path's gives it its form."""
        if self.summary is UNBOUND:
            absent = other.with_presence(self).placeholder()
            return replace(absent, leaves=[False, *absent.leaves[1:]])
        if isinstance(self.summary, Undecided):
            return self
        children = Structure(None), self.structure
        structure = Structure(Undecided, (), Undecided.run_time_fields, children)
        return Flat(structure, [True, *self.leaves], Undecided(True, self.summary), self.mutables)

    def rebuilt(self, replaced: dict[int, Any]) -> Any:
        leaves = (replaced.get(i, leaf) for i, leaf in enumerate(self.leaves))
        return unflatten(self.structure, leaves)

    def differences(self, other: Flat) -> list[int]:
        """Which leaves differ."""
        if not same(self.structure, other.structure):
            raise Unmergeable(
                f"it is {self.summary!r} on one path and {other.summary!r} on another"
            )
        pairs = enumerate(zip(self.leaves, other.leaves, strict=True))
        return [i for i, (a, b) in pairs if not same(a, b)]


class Promotable(ir.Value):
    """A value other than a number that two paths may give in different types."""

    @staticmethod
    def common_type(first: ir.Type, second: ir.Type) -> ir.Type | None:
        """The type that holds both, if there is one."""
        raise NotImplementedError

    def as_type(self, kind: ir.Type) -> ir.Value:
        raise NotImplementedError


def _are_alike(*arrays: Memref[object]) -> bool:
    return len({(x.dtype, x.ndim, x.is_shared) for x in arrays}) == 1


def _common_view(first: ir.MemRefType, second: ir.MemRefType) -> ir.MemRefType:
    """The type of both, in which the extents, strides and offset that differ are dynamic."""
    if first == second:
        return first

    def common(ours: list[int], theirs: list[int]) -> list[int]:
        return [a if a == b else DYNAMIC for a, b in zip(ours, theirs, strict=True)]

    (strides, offset), (other_strides, other_offset) = (
        kind.get_strides_and_offset() for kind in (first, second)
    )
    layout = ir.StridedLayoutAttr.get(
        *common([offset], [other_offset]), common(strides, other_strides)
    )
    shape = common(first.shape, second.shape)
    return ir.MemRefType.get(shape, first.element_type, layout, first.memory_space)


@dataclass(frozen=True)
class Carrier:
    """The type of a result of an `scf` op, with what MLIR's type does not say."""

    type: Any
    dtype: DType | None = None
    length: int | None = None
    alignment: int = 0  # of an array
    array_class: builtins.type[Memref] = Memref
    promotes: builtins.type[Promotable] | None = None

    @staticmethod
    def of_numbers(dtype: DType, length: int | None) -> Carrier:
        kind = vector_of(length, dtype.mlir) if length else as_type(dtype.mlir)
        return Carrier(kind, dtype, length)

    @staticmethod
    def of(*leaves: Any) -> Carrier:
        leaves = tuple(leaf for leaf in leaves if leaf is not NOTHING)
        if all(map(is_number, leaves)):
            dtype = choice_dtype(*leaves)
            length = next((x.length for x in leaves if isinstance(x, Number) and x.length), None)
            return Carrier.of_numbers(dtype, length)
        if all(isinstance(x, Promotable) for x in leaves):
            common = leaves[0].common_type(leaves[0].type, leaves[-1].type)
            if common is not None:
                return Carrier(common, promotes=type(leaves[0]))
        if all(isinstance(x, Memref) for x in leaves) and _are_alike(*leaves):
            kind = reduce(_common_view, (x.type for x in leaves))
            alignment = math.gcd(*(x.alignment for x in leaves))
            return Carrier(kind, leaves[0].dtype, None, alignment, type(leaves[0]))
        kinds = {(str(getattr(x, "type", "a number")), getattr(x, "dtype", None)) for x in leaves}
        if len(kinds) > 1:
            raise Unmergeable(f"it has the types {' and '.join(sorted(k for k, _ in kinds))}")
        return Carrier(leaves[0].type)

    def widened(self, other: Carrier) -> Carrier:
        """The carrier that can hold the values of both."""
        if self.promotes is not None:
            return replace(self, type=self.promotes.common_type(self.type, other.type))
        if self.alignment:
            alignment = math.gcd(self.alignment, other.alignment)
            return replace(self, type=_common_view(self.type, other.type), alignment=alignment)
        if self.dtype is None or other.dtype is None:
            return self
        return Carrier.of_numbers(promote(self.dtype, other.dtype), self.length or other.length)

    def operand(self, leaf: Any) -> Any:
        if self.dtype is not None and not self.alignment:
            return as_side(0 if leaf is NOTHING else leaf, self.dtype, self.length)
        if leaf is NOTHING:
            return value("ub.poison", self.type)
        if self.alignment and leaf.type != self.type:
            return value("memref.cast", self.type, leaf)
        return leaf if self.promotes is None else leaf.as_type(self.type)

    def wrap(self, raw: Any) -> Any:
        if self.dtype is None:
            return raw
        if self.alignment:
            return self.array_class(raw, self.dtype, alignment=self.alignment)
        return Number(raw, self.dtype)


def admit_undecided(state: Snapshot, slot: Slot) -> None:
    """Prepare a key or attribute for being set on only some paths."""
    if id(slot.holder) in state.sealed:
        raise TraceError(f"`{slot.name}` {SOME_PATHS}")
    leave_undecided(slot)


def unbind(slot: Slot, reason: str) -> None:
    """Leave a variable without a value, so that only a use of it is an error."""
    if not slot.is_variable:
        raise TraceError(f"`{slot.name}` cannot be chosen at run time: {reason}")
    current().unbound[slot.name] = reason
    slot.set(UNBOUND)
