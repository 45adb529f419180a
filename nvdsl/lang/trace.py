"""What is known while one function is being traced."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import Dim3


@dataclass
class KernelScope:
    """The kernel whose body is being traced."""

    body: ir.Block  # the block of its gpu.launch
    block: Dim3 | None
    cluster: Dim3
    blocks_per_sm: int | None
    manual_bytes: int  # the shared memory that `smem=` asked for, which comes first
    shared_bytes: int
    cooperative: bool = False
    local_bytes: int = 0
    named_barriers: int = 1  # id 0 is the block's own
    syncs_warpgroups: bool = False
    registers: dict[int, int] = field(default_factory=dict)  # by warpgroup, after setmaxnreg
    # Under `mlir_gpu_launch`: by warpgroup, the registers of the roles that have been made.
    llvm_roles: dict[int, int] | None = None
    warpgroups: range | None = None  # those of the role being traced
    initialisations: list[ir.Operation] = field(default_factory=list)  # the wrappers' mbarrier.init
    uniform_ids: dict[int, ir.Value] = field(default_factory=dict)  # by the size of the group
    # A tile kernel's way to take a dynamic scheduler's next job from its counter.
    draw_job: Callable[[ir.Value], ir.Value] | None = None

    def at_entry(self) -> ir.InsertionPoint:
        """An insertion point that every thread passes first."""
        return ir.InsertionPoint.at_block_begin(self.body)

    @property
    def threads(self) -> int | None:
        return None if self.block is None else math.prod(self.block)

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)


@dataclass(eq=False)
class Trace:
    module: ir.Module
    index_bits: int
    kernel: KernelScope | None = None
    values: int = 0  # how many have been made, to tell whether a Python loop emits anything
    unrolling: int = 1  # the product of the lengths of the Python loops under way
    symbols: dict[Hashable, int] = field(default_factory=dict)
    sizes: set[int] = field(default_factory=set)  # the symbols that are extents and ids
    notes: list[Any] = field(default_factory=list)  # `provenance`'s, for `widening`
    python_floats: list[ir.Value] = field(default_factory=list)  # among the arguments
    python_numbers: set[ir.Value] = field(default_factory=set)  # what `int` and its kin gave
    known_dtypes: dict[ir.Type, DType] = field(default_factory=dict)  # printing a type is slow
    formatted: list[tuple[ir.Value, str]] = field(default_factory=list)  # values inside f-strings
    unbound: dict[str, str] = field(default_factory=dict)  # why a variable has no value
    unreadable: dict[str, str] = field(default_factory=dict)  # why a function was not rewritten
    # Ops that were traced again. They stay until the end, as Python may still hold their values.
    abandoned: list[ir.Operation] = field(default_factory=list)
    interrupted: BaseException | None = None  # what escaped from a run-time branch or loop
    regions: list[Any] = field(default_factory=list)  # a snapshot for each such one under way
    iterators: list[object] = field(default_factory=list)  # of the Python loops under way
    # For each `try` under way, what gives the exceptions that it catches. None stands for all.
    handlers: list[Callable[[], tuple[object, ...]]] = field(default_factory=list)
    conditional: Exception | None = None  # what was last raised in a side of a run-time branch
    # By id: dicts, objects and iterators whose contents depend on a run-time path, and why.
    # By slot: keys that hold their default where they would be unset.
    doubts: dict[Hashable, tuple[object, str]] = field(default_factory=dict)
    # By id: what a merge rebuilt, and its other name.
    copies: dict[int, tuple[object, str | None]] = field(default_factory=dict)
    closing: ExitStack = field(default_factory=ExitStack)  # runs when the trace ends

    @property
    def integer(self) -> DType:
        """The type of ids and extents."""
        return dtypes.SIGNED[self.index_bits]


_ACTIVE: ContextVar[Trace | None] = ContextVar("nvdsl_trace", default=None)
active_trace = _ACTIVE.get


@contextmanager
def activated(trace: Trace) -> Iterator[None]:
    token = _ACTIVE.set(trace)
    try:
        with trace.closing:
            yield
    finally:
        _ACTIVE.reset(token)


def current(what: str = "this") -> Trace:
    trace = _ACTIVE.get()
    if trace is None:
        raise TraceError(f"{what} works only inside a function decorated with nv.jit")
    return trace


def current_kernel(what: str) -> KernelScope:
    kernel = current(what).kernel
    if kernel is None:
        raise TraceError(f"{what} works only inside a kernel, not in the host function")
    return kernel


def require_host(what: str) -> None:
    if current(what).kernel is not None:
        raise TraceError(f"{what} belongs in the host function, not inside a kernel")


@contextmanager
def tentatively() -> Iterator[list[bool]]:
    """Give back the memory and barriers taken inside, unless the list is left non-empty."""
    kernel, keep = current().kernel, list[bool]()
    if kernel is None:
        yield keep
        return
    taken = (kernel.shared_bytes, kernel.local_bytes, kernel.named_barriers, dict(kernel.registers))
    yield keep
    if not keep:
        kernel.shared_bytes, kernel.local_bytes, kernel.named_barriers, kernel.registers = taken
