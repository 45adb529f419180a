"""Named stretches of a kernel, which record their times while `nv.timeline` asks for them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import SourceLine, TraceError, user_line
from nvdsl.emit.ops import only_if, value
from nvdsl.lang.trace import KernelScope, current_kernel
from nvdsl.lang.values.functions import minimum
from nvdsl.lang.values.ids import block_id, grid_dim, thread_rank
from nvdsl.lang.values.memory import local
from nvdsl.lang.values.number import Number

WARPGROUPS = 8
# A record is four words: a tag, the clock at the span's start and end, and the global timer at its
# end. The tag's low bits number the span from 1, and its others count the track's records.
# A track has a first record that ties its clock to the timer, and ends at a tag of 0.
WORDS = 4
SPAN_BITS = 10


@dataclass
class KernelSpans:
    """What a timeline must know to read one kernel's records."""

    name: str
    spans: dict[tuple[str, SourceLine | None], int] = field(default_factory=dict)
    roles: dict[int, str] = field(default_factory=dict)  # by warpgroup


@dataclass
class _Recorder:
    records: Any  # by kernel, block, warpgroup, record and word
    kernels: list[KernelSpans]
    scope: KernelScope | None = None
    count: Any = None  # of the present kernel's track, in a register

    def enter(self, scope: KernelScope) -> None:
        """If the kernel is new, write each track's first record at its entry."""
        if scope is self.scope:
            return
        name = scope.body.owner.attributes["function"].value
        self.kernels.append(KernelSpans(name))
        self.scope, self.count = scope, local((1,), dtypes.i32)
        with ir.InsertionPoint.after(self.count.owner):
            self.count[0] = 0
            self.record(0, _register("clock"))

    def record(self, number: int, start: Any) -> None:
        words = start, _register("clock"), _register("globaltimer.lo")
        x, y, z = block_id
        block = (z * grid_dim.y + y) * grid_dim.x + x
        _, blocks, _, slots, _ = self.records.shape
        warpgroup, thread = divmod(thread_rank(), hopper.WARPGROUP_SIZE)
        with only_if((thread == 0) & (block >= 0) & (block < blocks)):
            count = self.count[0]
            self.count[0] = count + 1
            # Once the track is full, its last record is rewritten, and so keeps the count.
            slot = minimum(count, slots - 2)
            track = self.records[len(self.kernels) - 1, block, warpgroup]
            for i, word in enumerate((count << SPAN_BITS | number, *words)):
                track[slot, i] = word
            track[slot + 1, 0] = 0  # an earlier launch may have left more


_RECORDER: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)


def _register(name: str) -> Number:
    return Number(value(f"nvvm.read.ptx.sreg.{name}", "i32"), dtypes.i32)


def _role() -> str | None:
    op = ir.InsertionPoint.current.block.owner.operation
    while op is not None and "nvdsl.role" not in op.attributes:
        op = op.parent
    return op and op.attributes["nvdsl.role"].value


@contextmanager
def recording(records: Any, kernels: list[KernelSpans]) -> Iterator[None]:
    """While a host function is traced inside, its spans write to `records` and fill `kernels`."""
    token = _RECORDER.set(_Recorder(records, kernels))
    try:
        yield
    finally:
        _RECORDER.reset(token)


@contextmanager
def span(name: str) -> Iterator[None]:
    """Name the code inside, for `nv.timeline`. Outside a timeline it adds no instruction.

    Spans may nest. The first thread of each warpgroup records them, if it passes through.
    """
    scope, recorder = current_kernel("nv.span"), _RECORDER.get()
    if not isinstance(name, str) or not name:
        raise TraceError(f"a span's name is {name!r}; it must be a string that is not empty")
    if recorder is None:
        yield
        return
    recorder.enter(scope)
    kernel = recorder.kernels[-1]
    number = kernel.spans.setdefault((name, user_line()), len(kernel.spans) + 1)
    if number >= 1 << SPAN_BITS:
        raise TraceError(f"a kernel can have {(1 << SPAN_BITS) - 1} differently named spans")
    if role := _role():
        kernel.roles |= dict.fromkeys(scope.warpgroups or (), role)
    start = _register("clock")
    yield
    recorder.record(number, start)
