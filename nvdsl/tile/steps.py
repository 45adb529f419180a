"""Tile operations as they are traced: placeholders, filled in once the whole kernel is known."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from nvdsl.core.errors import Error, SourceLine, TraceError
from nvdsl.core.hopper import WARPGROUP_SIZE
from nvdsl.emit.context import TILE_LABEL, nested_ops, source_line
from nvdsl.emit.ops import emit
from nvdsl.lang.flow.state import flatten, unflatten
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.number import Number

STAGES = "nvdsl.stages"  # the attribute of a pipelined loop
_PLACEHOLDER = "builtin.unrealized_conversion_cast"
_INDEX = "nvdsl.step"
# These may be done by some threads and not by others.
_PER_THREAD = ("read", "write", "raw")


def values_in(item: Any) -> list[Any]:
    """The run-time values that `item` is made of."""
    leaves: list[Any] = []
    flatten(item, leaves)
    return [leaf for leaf in leaves if isinstance(leaf, ir.Value)]


class Step:
    """One tile operation: what it writes, if anything, what it reads, and its other operands."""

    def __init__(self, kind: str, target: Any, sources: Sequence[Any], extra: Any) -> None:
        self.kind = kind
        self.target, self.sources = target, tuple(sources)
        self._leaves: list[Any] = []
        self._structure = flatten((target, self.sources, extra), self._leaves)

    @property
    def is_collective(self) -> bool:
        return self.kind not in _PER_THREAD

    def operands_at(self, op: Any) -> Any:
        """The target, sources and extra, made of the values that this placeholder has now."""
        operands = iter(op.operands)

        def renewed(leaf: Any) -> Any:
            if not isinstance(leaf, ir.Value):
                return leaf
            raw = next(operands)
            if isinstance(leaf, Number):
                return Number(raw, leaf.dtype, leaf.form)
            is_same = ir.Value(leaf) == ir.Value(raw)
            return leaf if is_same else Array(raw, leaf.dtype, alignment=leaf.alignment)

        return unflatten(self._structure, map(renewed, self._leaves))


@dataclass(frozen=True, eq=False)
class Site:
    """A step's placeholder. A loop that is cloned has several for one step."""

    step: Step
    op: Any

    @property
    def line(self) -> SourceLine | None:
        return source_line(self.op.location)


@dataclass
class Recording:
    """The steps of the tile kernel that is being traced."""

    threads: int  # those that run the user's code
    steps: list[Step] = field(default_factory=list)

    @property
    def warpgroups(self) -> int:
        return self.threads // WARPGROUP_SIZE

    def add(
        self, kind: str, target: Any, *sources: Any, extra: Any = None, result: Any = "i1"
    ) -> Any:
        """Emit a placeholder, and return its result."""
        self.steps.append(Step(kind, target, sources, extra))
        index: dict[str, Any] = {_INDEX: f"{len(self.steps) - 1} : i64"}
        return emit(
            _PLACEHOLDER, values_in((target, sources, extra)), results=[result], **index
        ).result

    def sites(self, root: Any) -> list[Site]:
        """The placeholders inside `root`, in program order."""
        found = filter(is_placeholder, nested_ops(root, _PLACEHOLDER))
        return [Site(self.steps[op.attributes[_INDEX].value], op) for op in found]


def is_placeholder(op: Any) -> bool:
    return _INDEX in op.attributes


_RECORDING: ContextVar[Recording | None] = ContextVar("nvdsl_tile", default=None)


@contextmanager
def recording_into(recording: Recording) -> Iterator[None]:
    token = _RECORDING.set(recording)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def current_recording(what: str) -> Recording:
    recording = _RECORDING.get()
    if recording is None:
        raise TraceError(f"{what} works only inside a function decorated with tile.kernel")
    return recording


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


@contextmanager
def written_before(anchor: Any, location: Any, label: str | None = None) -> Iterator[None]:
    """Emit ops ahead of `anchor`. They, and any error, belong to the user's `location`.

    With a `label`, the tree view shows them as one node.
    """
    with ir.InsertionPoint(anchor):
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
