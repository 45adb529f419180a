"""What an epilogue computes with: the whole result, element by element, with its tiling hidden."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import constant
from nvdsl.lang.entry import inline
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.number import Integer, Operand, Operators, cast

_RULE = "an epilogue sees a part of the result at a time, so it works element by element"
_REDUCTIONS = ("sum", "max", "min", "reduce")
_OF_A_TILE = ("T", "layout", "values", "registers", "reshape", "store", "assign_to")
_OF_A_THREAD = (
    *("gpu.thread_id", "gpu.block_", "gpu.grid_dim", "gpu.lane_id", "gpu.cluster_", "gpu.shuffle"),
    *("gpu.barrier", "gpu.dynamic_shared_memory", "nvvm.read.ptx.sreg", "nvvm.shfl", "nvvm.vote"),
    *("nvvm.redux", "nvvm.match", "nvvm.elect", "nvvm.bar", "llvm.atomicrmw", "llvm.cmpxchg"),
)

Varies = tuple[bool, ...]  # along each axis of the result, or else it is broadcast


@dataclass(frozen=True, eq=False)
class Part:
    """Where the elements at hand lie in a result of `shape`. `start` precedes the user's ops."""

    corner: Sequence[Integer]
    shape: Sequence[Integer]
    axes: Sequence[int]  # the axis of `corner`, from the end, in which each of `shape` lies
    start: ir.Operation


class Elements(Operators[Operand, "Elements"]):
    """A matrix that broadcasts to the result. It has a fragment's arithmetic, and no more."""

    run_time_fields = ("_held",)

    def __init__(self, held: Fragment, part: Part, varies: Varies) -> None:
        self._held, self._part, self._varies = held, part, varies

    @property
    def dtype(self) -> DType:
        return self._held.dtype

    @property
    def shape(self) -> tuple[Integer, ...]:
        pairs = zip(self._varies, self._part.shape, strict=True)
        return tuple(whole if varies else 1 for varies, whole in pairs)

    def indices(self, axis: int) -> Elements:
        """Each element's index along `axis` of the result, as an i32."""
        part, rank = self._part, len(self._varies)
        if axis not in range(-rank, rank):
            raise TraceError(f"{self!r} has no axis {axis!r}")
        axis, own = axis % rank, part.axes[axis]
        with ir.InsertionPoint(part.start):
            if self._varies[axis] and own >= -2:
                indices = self._held.indices(own)
            else:
                indices = Fragment.full(self._held.layout.reduced(0).reduced(1), 0, dtypes.i32)
            if self._varies[axis]:
                indices += cast(part.corner[own], dtypes.i32)
                if part.axes.count(own) > 1:  # it was folded into the rows with others
                    inner = [part.shape[i] for i in range(axis + 1, rank) if part.axes[i] == own]
                    indices = indices // cast(math.prod(inner), dtypes.i32)
                    indices = indices % cast(part.shape[axis], dtypes.i32)
        return Elements(indices, part, tuple(i == axis and self._varies[i] for i in range(rank)))

    def apply_elementwise(
        self, function: Callable[..., object], operands: Sequence[object]
    ) -> Elements:
        varies = self._varies
        for other in operands:
            if isinstance(other, Elements) and other._part is not self._part:
                self._refuse("combined with a value of an earlier call", "keep none between calls")
            if isinstance(other, (Fragment, Array)):
                self._refuse(f"combined with {other!r}", "pass an array among the extras")
            if isinstance(other, Elements):
                varies = tuple(map(operator.or_, varies, other._varies))
        held = [x._held if isinstance(x, Elements) else x for x in operands]
        return Elements(self._held.apply_elementwise(function, held), self._part, varies)

    def __repr__(self) -> str:
        return f"<{self.dtype} matrix of an epilogue>"

    def _refuse(self, use: str, remedy: str) -> NoReturn:
        raise TraceError(f"{self!r} cannot be {use}: {_RULE}; {remedy}")

    def as_fragment(self) -> NoReturn:
        self._refuse("used with, or as, a fragment", "use numbers, extras and `indices`")

    if not TYPE_CHECKING:  # where it would hide every misspelt name

        def __getattr__(self, name: str) -> NoReturn:
            if name in _REDUCTIONS:
                self._refuse(f"reduced by `{name}`", "reduce the result in a second kernel")
            if name in _OF_A_TILE:
                self._refuse(f"used as a whole tile, as by `{name}`", "use numbers and `indices`")
            raise AttributeError(f"a matrix of an epilogue has no attribute {name!r}")

    def __getitem__(self, key: object) -> NoReturn:
        self._refuse("indexed", "select with nv.where and `indices`")

    def __iter__(self) -> NoReturn:
        self._refuse("iterated", "select with nv.where and `indices`")

    def __bool__(self) -> NoReturn:
        self._refuse("true or false", "use nv.where")


def call_elementwise(
    function: Callable[..., object],
    tile: Fragment,
    extras: Sequence[tuple[object, Varies]],
    corner: Sequence[Integer],
    shape: Sequence[Integer],
    axes: Sequence[int],
) -> Fragment:
    """`function` of the `tile` at `corner` of a result of `shape`, and of the matching extras."""
    part = Part(corner, shape, axes, constant(0).owner.operation)
    pairs = (tile, (True,) * len(shape)), *extras
    given = [Elements(x, part, varies) if isinstance(x, Fragment) else x for x, varies in pairs]
    result = inline(function, *given)
    _refuse_use_of_threads(part.start)
    if not isinstance(result, Elements) or result._held.shape != tile.shape:
        raise TraceError(
            f"the epilogue returned {result!r}; it must return a value for each element, "
            "computed from its first argument"
        )
    if result._part is not part:
        raise TraceError(f"the epilogue returned a value of an earlier call, but {_RULE}")
    return result._held


def _refuse_use_of_threads(start: ir.Operation) -> None:
    """Which thread holds an element is as hidden as the tile. Removes `start`."""
    statements = [each.operation for each in start.block.operations]
    for statement in statements[statements.index(start) + 1 :]:
        for op in nested_ops(statement):
            if op.name.startswith(_OF_A_THREAD):
                raise TraceError(
                    f"{_RULE}, and cannot use ids, shared memory, atomics or other threads' values "
                    f"({op.name}); `indices` tells where an element lies",
                    source_line(op.location),
                )
    start.erase()
