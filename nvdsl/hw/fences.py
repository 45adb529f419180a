"""The fences whose need shows only once a whole kernel is traced.

A pipeline leaves a mark at each acquire, commit and release. Where threads themselves touch what
it fills, each release then gets a barrier, and a proxy fence if TMA refills the stage: an arrive
does not wait for the loads before it. And `fence_proxy()` shrinks to its much cheaper form for
shared memory where no access that needs more can come before it.
"""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from nvdsl.core import hopper
from nvdsl.emit import nvvm
from nvdsl.emit.context import nested_ops
from nvdsl.emit.dataflow import loads_that_feed_shared
from nvdsl.emit.ops import defining_op, emit
from nvdsl.hw.accesses import (
    SharedAccess,
    Way,
    is_global_load,
    is_tma_load,
    may_be_tma,
    may_publish_globally,
    may_reach_peers,
    shared_accesses,
)
from nvdsl.hw.threads import sync_warpgroup
from nvdsl.lang.trace import KernelScope

_MARK, _EVENT, _THREADS = "builtin.unrealized_conversion_cast", "nvdsl.event", "nvdsl.threads"
_LOOPS = ("scf.for", "scf.while")
_SYNCHRONISING = (
    *("gpu.barrier", "nvgpu.mbarrier.", "nvvm.mbarrier.", "nvvm.bar", "nvvm.cluster."),
    *("nvvm.fence.", "nvvm.memory.barrier", "llvm.fence", "llvm.atomicrmw", "llvm.cmpxchg"),
)


def mark(event: str, full: ir.Value, threads: int = 0) -> None:
    """Note an event of the pipeline whose barriers are `full`. One of `threads` arrives for all."""
    attributes = {_EVENT: ir.StringAttr.get(event), _THREADS: f"{threads} : i64"}
    emit(_MARK, full, results=["none"], **attributes)


def settle_fences(kernel: KernelScope) -> None:
    """Finish the kernel's releases and proxy fences, and take the marks away."""
    ops = nested_ops(kernel.body.owner)[1:]
    marks = [op for op in ops if op.name == _MARK and _EVENT in op.attributes]
    _narrow_proxy_fences(kernel.body.owner, ops)
    pipelines: dict[ir.Operation, list[ir.Operation]] = {}
    for op in marks:
        pipelines.setdefault(defining_op(op.operands[0]), []).append(op)
    accesses = shared_accesses(ops) if pipelines else []
    for full, events in pipelines.items():
        others = pipelines.keys() - {full}
        _guard_releases(events, _fills(full, events, others, accesses), accesses)
    for op in ops:
        if op.name == "gpu.dynamic_shared_memory" and nvvm.OF_BUFFER in op.attributes:
            del op.attributes[nvvm.OF_BUFFER]
    for op in marks:
        op.erase()


def _event(op: ir.Operation) -> str:
    return str(op.attributes[_EVENT].value)


def _around(op: ir.Operation) -> Iterator[ir.Operation]:
    """`op` and the ops that hold it, from the inside out, within its role or its kernel."""
    while op.name != "gpu.launch" and "nvdsl.role" not in op.attributes:
        yield op
        op = op.parent


def _while_held(acquire: ir.Operation, events: list[ir.Operation]) -> Iterator[ir.Operation]:
    """The ops that follow an acquire, up to the commit that surely hands its stage over."""
    held = 1
    for level in _around(acquire):
        siblings = [each.operation for each in level.block.operations]
        for op in siblings[siblings.index(level) + 1 :]:
            if op in events:
                held += {"acquire": 1, "commit": -1}.get(_event(op), 0)
            if not held:
                return
            yield from nested_ops(op)


def _signalled(load: ir.Operation) -> ir.Operation | None:
    """The op that made the mbarriers of which a TMA load signals one."""
    for op in map(defining_op, load.operands):
        while op is not None and op.name in ("llvm.inttoptr", "nvgpu.mbarrier.get"):
            op = defining_op(op.operands[0])
        if op is not None and op.name == "nvgpu.mbarrier.create":
            return op  # type: ignore[no-any-return]
    return None


def _fills(
    full: ir.Operation,
    events: list[ir.Operation],
    other_pipelines: set[ir.Operation],
    accesses: list[SharedAccess],
) -> list[SharedAccess]:
    """The writes that a pipeline's releases allow."""
    acquires = [op for op in events if _event(op) == "acquire"]
    held = {op for acquire in acquires for op in _while_held(acquire, events)}
    loops = {next((op for op in _around(x) if op.name in _LOOPS), None) for x in acquires}

    def is_fill(access: SharedAccess) -> bool:
        if access.way is not Way.TMA_LOAD:
            return access.way is not Way.READ and access.op in held
        barriers = _signalled(access.op)
        if barriers is not None and barriers in {full, *other_pipelines}:
            return barriers == full
        return access.op in held or not loops.isdisjoint(_around(access.op))

    # A pipeline that is filled in some way not seen here may be the guard of anything.
    return [*filter(is_fill, accesses)] or [x for x in accesses if x.way is not Way.READ]


def _is_fenced(write: ir.Operation, events: list[ir.Operation]) -> bool:
    """Whether a producer surely runs a proxy fence between its write and its commit."""
    for level in _around(write):
        siblings = [each.operation for each in level.block.operations]
        for op in siblings[siblings.index(level) + 1 :]:
            if any(inner in events for inner in nested_ops(op)):
                return False
            if op.name == "nvvm.fence.proxy" and "shared" in str(op):
                return True
    return False


def _guard_releases(
    events: list[ir.Operation], fills: list[SharedAccess], accesses: list[SharedAccess]
) -> None:
    by_threads = {x for x in accesses if x.way is not Way.TMA_LOAD}
    by_producers = {x for x in fills if x.way is Way.WRITE}
    by_consumers = by_threads - by_producers
    unfenced = by_threads - {x for x in by_producers if _is_fenced(x.op, events)}
    needs_fence = any(
        fill.overlaps(x) for fill in fills if fill.way is not Way.WRITE for x in unfenced
    )
    if not (needs_fence or any(fill.overlaps(x) for fill in fills for x in by_consumers)):
        return
    for release in (op for op in events if _event(op) == "release"):
        before = len(release.block.operations)
        with ir.InsertionPoint(release):
            if needs_fence:
                nvvm.fence_proxy("shared")
            if release.attributes[_THREADS].value == hopper.WARPGROUP_SIZE:
                sync_warpgroup()
        siblings = [each.operation for each in release.block.operations]
        end = siblings.index(release)
        for op in siblings[end - (len(siblings) - before) : end]:
            op.location = release.location


def _narrow_proxy_fences(kernel: ir.Operation, ops: list[ir.Operation]) -> None:
    fences = [op for op in ops if op.name == "nvvm.fence.proxy" and nvvm.NARROWS in op.attributes]
    if not fences:
        return
    # Arrays may overlap, so any write counts, unless nothing can pass it on to a fence or a copy.
    last = next(op for op in ops[::-1] if op.name.startswith(_SYNCHRONISING) or may_be_tma(op))
    loops = [op for op in _ancestors(last) if op.name in _LOOPS]
    end = ops.index(nested_ops(loops[-1])[-1] if loops else last)
    is_needed = any(map(may_be_tma, ops)) and any(map(may_publish_globally, ops[: end + 1]))
    is_needed = is_needed or may_reach_peers(ops) or _may_overwrite_a_load(kernel, ops[: end + 1])
    for op in fences:
        del op.attributes[nvvm.NARROWS]
        if not is_needed:
            for name, attribute in nvvm.PROXY_FENCES["shared"].items():
                op.attributes[name] = ir.Attribute.parse(attribute)


def _may_overwrite_a_load(kernel: ir.Operation, ops: list[ir.Operation]) -> bool:
    """A load is over by the shared fence only if its value has gone to shared memory."""
    if not any(may_be_tma(op) and not is_tma_load(op) for op in ops):
        return False
    loads = set(filter(is_global_load, ops))
    return bool(loads and loads - loads_that_feed_shared(kernel))


def _ancestors(op: ir.Operation) -> Iterator[ir.Operation]:
    while (op := op.parent).name != "gpu.launch":
        yield op
