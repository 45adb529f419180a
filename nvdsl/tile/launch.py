"""Tile kernels: traced once as sequential code, and then put through the passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, ParamSpec

from mlir import ir

from nvdsl import launch
from nvdsl.core import hopper
from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import WARPGROUP_SIZE
from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import emit
from nvdsl.lang.entry import inline, verify
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.array import ArrayArgument
from nvdsl.lang.values.number import Shape, static_int
from nvdsl.tile import dialect, passes
from nvdsl.tile.analysis.dependence import is_inside
from nvdsl.tile.operations import draw_job
from nvdsl.tile.program import TileProgram, anchor, building

P = ParamSpec("P")


def kernel(
    grid: Shape,
    block: int = WARPGROUP_SIZE,
    *,
    specialise: bool = False,
    ping_pong: Literal["multiplies", "tiles"] | None = None,
    cluster: int | Sequence[int] = 1,
    blocks_per_sm: int | None = None,
    early_launch: bool = False,
    constant: Sequence[ArrayArgument] = (),
    cooperative: bool = False,
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """`nv.kernel` for a function that uses tile operations. `block` is a multiple of 128.

    With `specialise`, one more warpgroup does the copies of all pipelined loops. With
    `ping_pong="multiplies"`, the block's warpgroups start their multiplies in turn. With
    `ping_pong="tiles"`, two consumers of `block` threads take turns at the loop round the pipelined
    one. In a `cluster`, a tile that all its blocks need is multicast. With `early_launch`, the
    barriers are set up while the previous kernel ends, and the function starts after it. Only
    its first reads of `constant` arrays, which no running kernel may write, come before.
    A `cooperative` kernel that is not specialised may call `nv.sync_grid`.
    """
    threads = static_int(block, "a tile kernel's block")
    hopper.require(
        threads > 0 and threads % WARPGROUP_SIZE == 0,
        f"a tile kernel's block is {threads}; it must be a multiple of {WARPGROUP_SIZE}",
    )
    if ping_pong not in (None, "multiplies", "tiles"):
        raise TraceError(f'ping_pong is {ping_pong!r}; it must be "multiplies", "tiles" or None')
    if ping_pong == "tiles" and not (specialise and threads == WARPGROUP_SIZE):
        raise TraceError(f'ping_pong="tiles" needs specialise=True and block={WARPGROUP_SIZE}')
    consumers = threads * (2 if ping_pong == "tiles" else 1)
    decorate_plainly = launch.kernel(
        grid,
        consumers + WARPGROUP_SIZE * bool(specialise),
        cluster=cluster,
        blocks_per_sm=blocks_per_sm,
        early_launch=early_launch,
        constant=constant,
        cooperative=cooperative,
    )
    declared = list(constant) if isinstance(constant, list | tuple) else [constant]
    loads_early = bool(early_launch and declared)

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(function)
        def build(*args: P.args, **kwargs: P.kwargs) -> None:
            dialect.load()
            scope = current_kernel("a tile kernel")
            scope.draw_job = draw_job
            program = TileProgram(scope, threads, bool(specialise), ping_pong, anchor())
            if loads_early:
                program.constant = {ir.Value(x) for x in declared if isinstance(x, ir.Value)}
            elif early_launch:
                launch.wait_for_previous_kernel()
            if early_launch:
                launch.allow_next_kernel()
            with building(program):
                if specialise:
                    with launch.Warpgroup(0, count=consumers // WARPGROUP_SIZE, name="consumer"):
                        _trace(program, lambda: inline(function, *args, **kwargs))
                else:
                    _trace(program, lambda: inline(function, *args, **kwargs))
                _forget_abandoned(program)
                passes.run(program)

        return decorate_plainly(build)

    return decorate


def _trace(program: TileProgram, body: Callable[[], object]) -> None:
    program.start = anchor()
    if (returned := body()) is not None:
        raise TraceError(f"a kernel returns nothing, not {returned!r}; write to an array")
    program.end = anchor()


def _forget_abandoned(program: TileProgram) -> None:
    """Erase the first drafts of loops and branches, which would count as uses."""
    trace, scope, last = current(), program.scope, emit("gpu.terminator")
    verify(program.launch)
    last.erase()
    drafts = [op for op in trace.abandoned if is_inside(op, program.launch)]
    trace.abandoned = [op for op in trace.abandoned if op not in drafts]
    erased = {op for draft in drafts for op in nested_ops(draft, "nvgpu.mbarrier.init")}
    scope.initialisations = [op for op in scope.initialisations if op not in erased]
    for op in drafts:
        op.erase()
