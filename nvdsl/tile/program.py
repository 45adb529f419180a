"""The tile kernel that is being traced or compiled, and the places in it where ops are written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

from mlir import ir

from nvdsl.core.errors import Error, TraceError
from nvdsl.core.hopper import WARPGROUP_SIZE
from nvdsl.emit.context import TILE_LABEL, nested_ops, source_line
from nvdsl.emit.ops import constant, emit
from nvdsl.lang.trace import KernelScope, current, current_kernel
from nvdsl.tile.analysis.dependence import is_inside
from nvdsl.tile.dialect import TensorType

if TYPE_CHECKING:
    from nvdsl.tile.analysis.arrays import Arrays
    from nvdsl.tile.regions import Region

PingPong: TypeAlias = Literal["multiplies", "tiles"] | None
STAGES = "nvdsl.stages"  # the attribute of a pipelined loop
TITLE = "nvdsl.title"  # names a loop or a branch in the tree


def anchor() -> ir.Operation:
    """An op that marks a place."""
    return constant(0).owner.operation


@dataclass(eq=False)
class TileProgram:
    """`top` comes before the roles, and `start` and `end` enclose the user's code."""

    scope: KernelScope
    threads: int  # those that do a tile operation together
    specialise: bool
    ping_pong: PingPong
    top: ir.Operation
    start: ir.Operation = None
    end: ir.Operation = None
    producer: ir.Operation = None  # the first op of its role, once it has one
    # What tracing proved of each `tile.slice`'s operands, by the op's `facts`.
    facts: list[Region] = field(default_factory=list)
    buffers: int = 0
    arrivals: int = 0  # how many TMA loads are outside rings
    has_lone_producer: bool = True  # whether one thread can start all the pipelined copies
    # What may be read before the previous kernel ends, if the wait for that is yet to be placed.
    constant: set[ir.Value] | None = None
    arrays: Arrays = field(init=False)
    types: dict[ir.Type, TensorType] = field(default_factory=dict)  # since printing one is slow

    @property
    def launch(self) -> ir.Operation:
        return self.scope.body.owner.operation

    @property
    def root(self) -> ir.Operation:
        """The launch or the role that holds the user's code."""
        return self.start.parent

    @property
    def teams(self) -> int:
        """How many groups of `threads` run the user's code."""
        return 2 if self.ping_pong == "tiles" else 1

    @property
    def warpgroups(self) -> int:
        return self.threads // WARPGROUP_SIZE

    def ops(self, *names: str) -> list[ir.Operation]:
        return nested_ops(self.launch, *names)

    def in_producer(self, op: ir.Operation) -> bool:
        return self.producer is not None and is_inside(op, self.producer.parent)

    def threads_at(self, op: ir.Operation) -> int:
        return WARPGROUP_SIZE if self.in_producer(op) else self.threads


_PROGRAM: ContextVar[TileProgram | None] = ContextVar("nvdsl_tile", default=None)


@contextmanager
def building(program: TileProgram) -> Iterator[None]:
    token = _PROGRAM.set(program)
    try:
        yield
    finally:
        _PROGRAM.reset(token)


def current_program(what: str = "a tile operation") -> TileProgram:
    program = _PROGRAM.get()
    if program is None:
        raise TraceError(f"{what} works only inside a function decorated with tile.kernel")
    return program


def is_building(program: TileProgram) -> bool:
    """Afterwards the ops behind its handles are erased, and to touch one may end the process."""
    return _PROGRAM.get() is program


def require_building(program: TileProgram, what: str) -> None:
    if not is_building(program):
        raise TraceError(f"{what} works only inside the tile kernel that made it")


def type_of(item: ir.Value) -> TensorType:
    """That of a tensor, or of what a shared tile or a slice holds."""
    known, kind = current_program("a tile kernel's fragment").types, item.type
    if (found := known.get(kind)) is None:
        found = known[kind] = TensorType.parse(str(kind))
    return found


@contextmanager
def on_host() -> Iterator[None]:
    """Emit ops in the host function, just before the launch of the kernel that is being traced."""
    trace, kernel = current(), current_kernel("a tile operation")
    trace.kernel = None
    try:
        with ir.InsertionPoint(kernel.body.owner):
            yield
    finally:
        trace.kernel = kernel


def following(op: ir.Operation) -> ir.Operation:
    return ir.InsertionPoint.after(op).ref_operation.operation


@contextmanager
def written_before(
    place: ir.Operation, location: ir.Location | None = None, label: str | None = None
) -> Iterator[None]:
    """Emit ops ahead of `place`. They, and any error, belong to its location or the given one.

    With a `label`, the tree view shows them as one node.
    """
    location = place.location if location is None else location
    with ir.InsertionPoint(place):
        holder = emit("scf.execute_region", regions=1)
    block = holder.regions[0].blocks.append()
    try:
        with ir.InsertionPoint(block):
            yield
    except Error as error:
        error.line = source_line(location)
        raise
    if label is not None:
        location = ir.Location.name(TILE_LABEL + label, location)
    for op in nested_ops(holder):
        is_named = op.name == "nvgpu.mbarrier.create" and op.location.is_a_name()
        op.location = ir.Location.name(op.location.name_str, location) if is_named else location
    for op in list(block.operations):
        op.move_before(holder)
    holder.erase()


def cloned(op: ir.Operation, renamed: dict[ir.Value, ir.Value]) -> ir.Operation:
    """A copy of `op` at the insertion point that uses the `renamed` values, and adds its own."""
    clone = op.clone().operation
    for inner in nested_ops(clone) if len(clone.regions) else [clone]:
        for at, operand in enumerate(list(inner.operands)):
            if (other := renamed.get(ir.Value(operand))) is not None:
                inner.operands[at] = other
    renamed.update(zip(map(ir.Value, op.results), map(ir.Value, clone.results), strict=True))
    return clone
