"""Tile kernels: traced once as sequential code, and then given their pipelines and roles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mlir import ir

from nvdsl import launch
from nvdsl.core import hopper
from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import WARPGROUP_SIZE
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import constant, emit
from nvdsl.hw.threads import NamedBarrier, elect
from nvdsl.lang.entry import inline, verify
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.number import static_int
from nvdsl.tile import checks
from nvdsl.tile.dependence import body_of, is_inside, terminator
from nvdsl.tile.expansion import Expander
from nvdsl.tile.fetching import Fetcher
from nvdsl.tile.plan import Plan, regions_of
from nvdsl.tile.steps import Recording, recording_into, written_before
from nvdsl.tile.transfers import TensorMaps

_MOST_REGISTERS = 240
_TMA_REGISTERS, _COPYING_REGISTERS = 32, 64  # what a producer needs, by who does its copies
_NEED_WHOLE_BLOCK = ("nvgpu.mbarrier.init", "nvvm.cluster.wait")


def kernel(
    grid: Any,
    block: int = WARPGROUP_SIZE,
    *,
    specialise: bool = False,
    cluster: Any = 1,
    blocks_per_sm: int | None = None,
    early_launch: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """`nv.kernel` for a function that uses tile operations. `block` is a multiple of 128.

    With `specialise`, one more warpgroup does the copies of all pipelined loops. In a `cluster`,
    a tile that all its blocks need is multicast. With `early_launch`, the barriers are set up
    while the previous kernel ends, and the function starts after it.
    """
    threads = static_int(block, "a tile kernel's block")
    hopper.require(
        threads > 0 and threads % WARPGROUP_SIZE == 0,
        f"a tile kernel's block is {threads}; it must be a multiple of {WARPGROUP_SIZE}",
    )
    decorate_plainly = launch.kernel(
        grid,
        threads + WARPGROUP_SIZE * bool(specialise),
        cluster=cluster,
        blocks_per_sm=blocks_per_sm,
        early_launch=early_launch,
    )

    def decorate(function: Callable[..., Any]) -> Callable[..., None]:
        @functools.wraps(function)
        def build(*args: Any, **kwargs: Any) -> None:
            builder = _Builder(threads, bool(specialise))
            if early_launch:
                launch.wait_for_previous_kernel()
                launch.allow_next_kernel()
            builder.build(lambda: inline(function, *args, **kwargs))

        return decorate_plainly(build)

    return decorate


def _anchor() -> Any:
    """An op that marks a place."""
    return constant(0).owner.operation


def _register_split(consumers: int, blocks_per_sm: int, least: int) -> tuple[int, int] | None:
    """The producer's registers, `least` or more, and each consumer's. None if none need move."""
    entry = hopper.entry_registers((consumers + 1) * WARPGROUP_SIZE * blocks_per_sm)
    if not least < entry < _MOST_REGISTERS:
        return None
    budget = entry * (consumers + 1)
    each = min((budget - least) // consumers // 8 * 8, _MOST_REGISTERS)
    return min(budget - each * consumers, entry) // 8 * 8, each


class _Builder:
    def __init__(self, threads: int, specialise: bool) -> None:
        self.recording, self.specialise = Recording(threads), specialise
        self.scope = current_kernel("a tile kernel")
        self.launch = self.scope.body.owner.operation
        self.top = _anchor()

    def build(self, body: Callable[[], Any]) -> None:
        if self.specialise:
            count = self.recording.warpgroups
            with launch.Warpgroup(0, count=count, name="consumer"):
                start, end = self._trace(body)
        else:
            start, end = self._trace(body)
        self._forget_abandoned()
        root = start.parent
        self._leave_out_of_block_size(root)
        plan, maps = Plan(self.recording, start, self.specialise), TensorMaps()
        checks.require_inside(region.base for site in plan.sites for region in regions_of(site))
        checks.move_to_host(self.launch)
        self._allocate(plan)
        fetcher = Fetcher(plan, maps)
        fetcher.create_rings(self.top)
        if self.specialise:
            self._write_producer(fetcher, root)
            self.scope.warpgroups = range(self.recording.warpgroups)
            for loop in plan.loops:
                fetcher.write_consumer(loop)
        else:
            self._interleave(fetcher, start, end)
        Expander(plan, maps, self.top, start, end).run()
        if self.specialise:
            self._leave_out_of_barriers(root)
            self.scope.warpgroups = None
        for anchor in (self.top, start, end):
            anchor.erase()

    def _trace(self, body: Callable[[], Any]) -> tuple[Any, Any]:
        start = _anchor()
        with recording_into(self.recording):
            if (returned := body()) is not None:
                raise TraceError(f"a kernel returns nothing, not {returned!r}; write to an array")
        return start, _anchor()

    def _forget_abandoned(self) -> None:
        """Erase the first drafts of loops and branches, which would count as uses."""
        trace, last = current(), emit("gpu.terminator")
        verify(self.launch)
        last.erase()
        drafts = [op for op in trace.abandoned if is_inside(op, self.launch)]
        trace.abandoned = [op for op in trace.abandoned if op not in drafts]
        erased = {op for draft in drafts for op in nested_ops(draft, "nvgpu.mbarrier.init")}
        self.scope.initialisations = [op for op in self.scope.initialisations if op not in erased]
        for op in drafts:
            op.erase()

    def _allocate(self, plan: Plan) -> None:
        for buffer in plan.uses:
            line = buffer.line
            location = ir.Location.file(line.file, line.number, 0) if line else self.top.location
            with written_before(self.top, location):
                buffer.allocate(plan.staged[buffer].stages if buffer in plan.staged else 1)

    def _interleave(self, fetcher: Fetcher, start: Any, end: Any) -> None:
        loops = fetcher.plan.loops
        with ir.InsertionPoint(start):
            fetcher.leader = elect("block")
        clones = {loop: fetcher.clone_ahead(loop) for loop in loops if loop.turns}
        for loop in loops:
            fetcher.write_consumer(loop)
        for loop, clone in clones.items():
            fetcher.run_ahead(loop, clone)
        fetcher.drain(end)

    def _write_producer(self, fetcher: Fetcher, consumers: Any) -> None:
        for op in nested_ops(consumers, *_NEED_WHOLE_BLOCK):
            raise TraceError(
                "this needs every thread of the block, but with specialise=True the producer "
                "does not run it",
                source_line(op.location),
            )
        least = _TMA_REGISTERS if fetcher.threads == 1 else _COPYING_REGISTERS
        split = _register_split(self.recording.warpgroups, self.scope.blocks_per_sm or 1, least)
        if split is not None:
            with ir.InsertionPoint.at_block_begin(body_of(consumers)):
                count = f"{split[1]} : i32"
                emit("nvvm.setmaxregister", regCount=count, action="#nvvm<action increase>")
        with ir.InsertionPoint(consumers):
            with launch.Warpgroup(self.recording.threads, split and split[0], name="producer"):
                fetcher.write_producer(consumers)
                producer = ir.InsertionPoint.current.block.owner.operation
        fetcher.drain(terminator(producer))

    # To the user's code, the consumers are the whole block.
    def _leave_out_of_barriers(self, consumers: Any) -> None:
        barriers = nested_ops(consumers, "gpu.barrier")
        among_consumers = NamedBarrier(self.recording.threads)
        for op in barriers:
            with written_before(op, op.location):
                among_consumers.sync()
            op.erase()

    def _leave_out_of_block_size(self, consumers: Any) -> None:
        for op in nested_ops(consumers, "gpu.block_dim"):
            if str(op.attributes["dimension"]) == "#gpu<dim x>":
                with written_before(op, op.location):
                    op.result.replace_all_uses_with(constant(self.recording.threads, "index"))
                op.erase()
