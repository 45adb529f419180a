"""How a trace's narrow numbers came about, so that `widening` can compute them again in 64 bits.

The tile layer clones, rewires and erases ops while tracing. So a note holds no value: its number is
an attribute of an op, and it finds its operands by walking back from there.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from mlir import ir

from nvdsl.core.dtypes import DType
from nvdsl.emit.ops import constant, defining_op, vector_of
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.carrying import carried_as, loop_of

NOTE = "nvdsl.note"
_LONGEST_PATH = 6
Kind = Literal[
    "step",
    "wrap",  # a step whose result may not fit
    "pick",  # a step that chooses, as `max` does
    "side",  # a step that rounds one side of a choice, which Python would hand on as it is
    "seal",  # a cast that does nothing but hide how a value came about
    "double",  # an f32 made an f64
    "index",  # into an array that may be large
    "order",  # <, <=, > or >=
    "decision",  # ==, !=, or a float made a bool
    "whole",  # a float made an integer
]


class Origin(NamedTuple):
    dtype: DType
    length: int | None
    form: Affine | None
    # Source positions from the noted op on. An integer constant is kept, as `//` may fold it.
    path: tuple[int, ...] | int

    def of(self, op: ir.Operation) -> ir.Value | None:
        if isinstance(self.path, int):
            return None
        for position in self.path[:-1]:
            op = defining_op(op.operands[position])
        return ir.Value(op.operands[self.path[-1]])

    def made_for(self, op: ir.Operation) -> ir.Value:
        if isinstance(self.path, int):
            kind = vector_of(self.length, self.dtype.mlir) if self.length else self.dtype.mlir
            return constant(self.path, kind)
        return self.of(op)


class Note(NamedTuple):
    """`redo(*operands, *fixed)` computes an op's result again, given wider `operands`."""

    kind: Kind
    redo: Callable[..., ir.Value]
    operands: tuple[Origin, ...]
    fixed: tuple[Origin, ...]
    form: Affine | None  # of the result


def locate(
    x: ir.Value, dtype: DType, length: int | None, form: Affine | None, op: ir.Operation
) -> Origin | None:
    """Where `x` is among what `op` was computed from."""
    if dtype.is_integer and form is not None and not form.terms:
        return Origin(dtype, length, form, form.constant)
    wanted, pending = ir.Value(x), deque([(op, tuple[int, ...]())])
    while pending:
        op, path = pending.popleft()
        operands = list(op.operands)
        for position, operand in enumerate(operands):
            if ir.Value(operand) == wanted:
                return Origin(dtype, length, form, (*path, position))
        if len(path) < _LONGEST_PATH:
            makers = enumerate(map(defining_op, operands))
            pending += [(maker, (*path, i)) for i, maker in makers if maker is not None]
    return None


def is_pythons(integer: ir.Value) -> bool:
    """Whether it comes only from arguments, extents, loop counters and literals."""
    seen, pending = set(), [ir.Value(integer)]
    while pending:
        if (x := pending.pop()) in seen or loop_of(x):
            continue
        seen.add(x)
        op = defining_op(x)
        name = (op or x.owner.owner.operation).name
        if carried := carried_as(x):
            pending += map(ir.Value, carried.incoming)
        elif name.startswith(("arith.", "math.")):
            pending += map(ir.Value, list(op.operands)[name == "arith.select" :])
        elif name not in ("func.func", "memref.dim"):
            return False
    return True
