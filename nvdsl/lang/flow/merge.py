"""How two Python values become one that is chosen at run time."""

from __future__ import annotations

import builtins
import math
from dataclasses import dataclass, field, replace
from typing import Any

from mlir import ir

from nvdsl.core.dtypes import DType, promote
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import as_type, value, vector_of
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
        kinds = {(str(getattr(x, "type", "a number")), getattr(x, "dtype", None)) for x in leaves}
        if len(kinds) > 1:
            raise Unmergeable(f"it has the types {' and '.join(sorted(k for k, _ in kinds))}")
        first = leaves[0]
        if isinstance(first, Memref):
            alignment = math.gcd(*(x.alignment for x in leaves))
            return Carrier(first.type, first.dtype, None, alignment, type(first))
        return Carrier(first.type)

    def widened(self, other: Carrier) -> Carrier:
        """The carrier that can hold the values of both."""
        if self.promotes is not None:
            return replace(self, type=self.promotes.common_type(self.type, other.type))
        if self.alignment or self.dtype is None or other.dtype is None:
            return replace(self, alignment=math.gcd(self.alignment, other.alignment))
        return Carrier.of_numbers(promote(self.dtype, other.dtype), self.length or other.length)

    def operand(self, leaf: Any) -> Any:
        if self.dtype is not None and not self.alignment:
            return as_side(0 if leaf is NOTHING else leaf, self.dtype, self.length)
        if leaf is NOTHING:
            return value("ub.poison", self.type)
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
