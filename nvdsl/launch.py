"""Kernels, and the roles that their warpgroups play."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, ParamSpec, TypedDict, Unpack

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import WARPGROUP_SIZE
from nvdsl.emit import nvvm
from nvdsl.emit.ops import emit, only_if, value
from nvdsl.hw.fences import settle_fences
from nvdsl.hw.threads import sync_warpgroup, warpgroup_id
from nvdsl.lang.entry import inline, symbol_name
from nvdsl.lang.flow.control import branch, unmerged_region
from nvdsl.lang.trace import KernelScope, current, current_kernel, require_host
from nvdsl.lang.values.array import Array, ArrayArgument
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.memref import as_index, as_shape
from nvdsl.lang.values.number import Integer, Number, Shape, cast, known_value, static_int
from nvdsl.mbarrier import publish_initialisations
from nvdsl.tma import TMA

P = ParamSpec("P")
_LAUNCH_ARGUMENTS = 12  # ids and extents of the grid and the block


def _three(given: Shape, what: str) -> tuple[Integer, ...]:
    extents = as_shape(given)
    if not 1 <= len(extents) <= 3:
        raise TraceError(f"{what} is {given!r}; it takes one to three extents")
    return (*extents, 1, 1)[:3]


def _known(extents: Sequence[Integer]) -> Any:
    known = tuple(map(known_value, extents))
    return None if None in known else known


def kernel(
    grid: Shape,
    block: Shape,
    smem: int = 0,
    *,
    cluster: int | Sequence[int] = 1,
    large_cluster: bool = False,
    blocks_per_sm: int | None = None,
    early_launch: bool = False,
    constant: Sequence[ArrayArgument | TMA] = (),
    cooperative: bool = False,
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Decorate a nested function; calling it then emits a `gpu.launch` of its body.

    `grid`, `block` and `cluster` have one to three extents. `smem` is only for
    `get_dynamic_shared_memory`: what the kernel allocates is added by itself. `blocks_per_sm`
    caps the registers so that this many blocks fit. With `early_launch` the kernel may start
    before the previous one in the stream ends, and must call `wait_for_previous_kernel` before
    it touches global memory, other than to read the arrays and TMAs in `constant`, which no such
    kernel may write. All blocks of a `cooperative` kernel run at once, as `sync_grid` needs; a grid
    that the GPU cannot hold is refused.
    """
    grid, block = _three(grid, "grid"), _three(block, "block")
    x, y, z = (static_int(n, "a cluster's extent") for n in _three(cluster, "cluster"))
    cluster = x, y, z
    manual_bytes = static_int(smem, "smem")
    hopper.require(manual_bytes >= 0, f"smem is {manual_bytes}; it cannot be negative")
    hopper.check_shared_bytes(manual_bytes)
    hopper.check_cluster(cluster, large=large_cluster)
    if _known(grid):
        hopper.check_grid(_known(grid), cluster)
    if _known(block):
        hopper.check_block(_known(block))
    if blocks_per_sm is not None and not (_known(block) and 1 <= blocks_per_sm <= 32):
        raise TraceError(
            f"blocks_per_sm is {blocks_per_sm}; it takes 1 to 32, and a constant block"
        )
    declared = _constant_arrays(constant)
    attributes: dict[str, Any] = {
        "nvdsl.cluster": cluster != (1, 1, 1) and list(cluster),
        "nvdsl.blocks_per_sm": blocks_per_sm and f"{blocks_per_sm} : i64",
        "nvdsl.early_launch": bool(early_launch),
        "nvdsl.cooperative": bool(cooperative),
    }

    def decorate(function: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(function)
        def launch(*args: P.args, **kwargs: P.kwargs) -> None:
            require_host("launching a kernel")
            size = cast(manual_bytes, dtypes.i32)  # first, as in LLVM's IR
            extents = [as_index(n, "an extent of a launch") for n in (*grid, *block)]
            op = emit(
                "gpu.launch",
                *([], *extents, None, None, None, size),
                segmented=True,
                regions=1,
                function=f"@{symbol_name(function)}",
                workgroup_attributions="0 : i64",
                **attributes,
            )
            body = op.regions[0].blocks.append(*[ir.IndexType.get()] * _LAUNCH_ARGUMENTS)
            scope = KernelScope(
                body, _known(block), cluster, blocks_per_sm, manual_bytes, manual_bytes
            )
            scope.cooperative = bool(cooperative)
            if declared:
                with scope.at_entry():
                    _mark_constant(declared)
            _trace_body(scope, lambda: inline(function, *args, **kwargs))
            size.owner.attributes["value"] = ir.IntegerAttr.get(size.type, scope.shared_bytes)
            if scope.llvm_roles is not None:  # LLVM's tests expect no name on the op's first line
                op.attributes["nvdsl.function"] = op.attributes["function"]
                del op.attributes["function"]

        return launch

    return decorate


def _constant_arrays(given: object) -> list[Array | TMA]:
    arrays: list[Array | TMA] = []
    for array in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(array, Array | TMA) or (isinstance(array, TMA) and array.desc is None):
            raise TraceError(f"constant takes a list of arrays and their TMAs, not {array!r}")
        arrays.append(array)
    return arrays


def _mark_constant(arrays: Sequence[Array | TMA]) -> None:
    """Outlining makes each a parameter of the kernel, and takes the mark away."""
    for array in arrays:
        operand = array.desc if isinstance(array, TMA) else array
        mark = emit("builtin.unrealized_conversion_cast", operand, results=["none"])
        mark.attributes[nvvm.CONSTANT] = ir.UnitAttr.get()


def _trace_body(scope: KernelScope, run: Callable[[], object]) -> None:
    trace = current()
    outer, trace.regions, trace.kernel = trace.regions, [], scope
    try:
        with ir.InsertionPoint(scope.body):
            if (returned := run()) is not None:
                raise TraceError(f"a kernel returns nothing, not {returned!r}; write to an array")
            emit("gpu.terminator")
        publish_initialisations(scope)
        settle_fences(scope)
    except Exception as error:
        trace.interrupted = error
        raise
    finally:
        trace.regions, trace.kernel = outer, None


class _LaunchOptions(TypedDict, total=False):
    cluster: int | Sequence[int]
    large_cluster: bool
    blocks_per_sm: int | None
    early_launch: bool


def mlir_gpu_launch(
    grid: Shape, block: Shape, smem: int = 0, **options: Unpack[_LaunchOptions]
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """`kernel`, with the launch and its roles printed as LLVM's tests expect them."""
    decorate = kernel(grid, block, smem, **options)

    def with_llvms_roles(function: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(function)
        def body(*args: P.args, **keywords: P.kwargs) -> None:
            current_kernel("a kernel").llvm_roles = {}
            return inline(function, *args, **keywords)

        return decorate(body)

    return with_llvms_roles


def wait_for_previous_kernel() -> None:
    """`griddepcontrol.wait`: wait until earlier kernels have ended and their writes are visible."""
    current_kernel("nv.wait_for_previous_kernel")
    emit("nvvm.griddepcontrol", kind="#nvvm<grid_dep_action wait>")


def allow_next_kernel() -> None:
    """`griddepcontrol.launch_dependents`: let a following `early_launch` kernel start."""
    current_kernel("nv.allow_next_kernel")
    emit("nvvm.griddepcontrol", kind="#nvvm<grid_dep_action launch_dependents>")


def _set_registers(count: int, action: str) -> None:
    emit("nvvm.setmaxregister", regCount=f"{count} : i32", action=f"#nvvm<action {action}>")


def _is_in_loop() -> bool:
    op = ir.InsertionPoint.current.block.owner.operation
    while op is not None and op.name not in ("gpu.launch", "scf.for", "scf.while"):
        op = op.parent
    return op is not None and op.name != "gpu.launch"


class Warpgroup:
    """A role: `with` it, code runs only in `count` warpgroups, from thread `primary_thread` on.

    On entry they take `register_size` registers each, through `setmaxnreg`. Reports call the
    role `name`, or the variable that it is assigned to.
    """

    def __init__(
        self,
        primary_thread: int,
        register_size: int | None = None,
        *,
        count: int = 1,
        name: str | None = None,
    ) -> None:
        scope = current_kernel("a role")
        first, offset = divmod(static_int(primary_thread, "a role's first thread"), WARPGROUP_SIZE)
        threads = scope.threads or 0
        hopper.require(
            threads and threads % WARPGROUP_SIZE == 0,
            f"roles need a constant block of whole warpgroups, not {scope.block}",
        )
        hopper.require(
            offset == 0 and first >= 0 and 0 < count <= threads // WARPGROUP_SIZE - first,
            f"a role of {count} warpgroups starts at thread {primary_thread}; it must start at a "
            f"multiple of {WARPGROUP_SIZE} and fit in the block's {threads} threads",
        )
        if register_size is not None:
            hopper.check_register_count(static_int(register_size, "a role's register count"))
        self.warpgroups = range(first, first + count)
        self.register_size = register_size
        self.name = name
        self._is_member: Number | None = None
        if scope.llvm_roles is not None and scope.block == (threads, 1, 1) and count == 1:
            thread = Number(value("gpu.thread_id", "index", dimension="#gpu<dim x>"), dtypes.index)
            self.is_wg_primary = thread % WARPGROUP_SIZE == 0
            self._is_member = thread // WARPGROUP_SIZE == first
            scope.llvm_roles[first] = register_size or hopper.entry_registers(threads)
        else:
            self.is_wg_primary = thread_rank() % WARPGROUP_SIZE == 0
        self._open: list[AbstractContextManager[object]] = []

    def name_after(self, name: str) -> None:
        self.name = self.name or name

    @property
    def index(self) -> Integer:
        """Which of the role's warpgroups this thread is in."""
        return warpgroup_id() - self.warpgroups.start if len(self.warpgroups) > 1 else 0

    def _condition(self) -> Number:
        if current_kernel("a role").warpgroups is not None:
            raise TraceError("a role cannot be entered inside another")
        if self._is_member is not None:
            return self._is_member
        mine, group = self.warpgroups, warpgroup_id()
        return (
            group == mine.start if len(mine) == 1 else (group >= mine.start) & (group < mine.stop)
        )

    def _attributes(self) -> dict[str, ir.Attribute]:
        name = self.name or f"warpgroup {self.warpgroups.start}"
        return {
            "nvdsl.role": ir.StringAttr.get(name),
            "nvdsl.warpgroups": [self.warpgroups.start, len(self.warpgroups)],
        }

    def _begin(self) -> None:
        scope = current_kernel("a role")
        scope.warpgroups = self.warpgroups
        if self.register_size is None:
            return
        threads = scope.threads or 0
        entry = hopper.entry_registers(threads * (scope.blocks_per_sm or 1))
        if scope.llvm_roles and len(scope.llvm_roles) * WARPGROUP_SIZE == threads:
            entry = min(entry, max(scope.llvm_roles.values()))
        # PTX asks that a warpgroup synchronise between two `setmaxnreg`.
        if not scope.registers.keys().isdisjoint(self.warpgroups) or _is_in_loop():
            sync_warpgroup()
        held = {group: scope.registers.get(group, entry) for group in self.warpgroups}
        actions = {
            group: "increase" if self.register_size >= count else "decrease"
            for group, count in held.items()
        }
        scope.registers |= dict.fromkeys(self.warpgroups, self.register_size)
        if len(set(actions.values())) == 1:
            _set_registers(self.register_size, actions[self.warpgroups.start])
            return
        for group, action in actions.items():
            with only_if(warpgroup_id() == group):
                _set_registers(self.register_size, action)

    def trace_region(self, body: Callable[[Warpgroup], None]) -> None:
        def run() -> None:
            self._begin()
            body(self)
            current_kernel("a role").warpgroups = None

        branch(self._condition(), run, **self._attributes())

    # These serve where the source is not rewritten, as in a generator or an ExitStack.
    def __enter__(self) -> Warpgroup:
        op = emit("scf.if", self._condition(), regions=2, **self._attributes())
        what = "a role that a generator or an ExitStack entered"
        self._open.append(unmerged_region(op.regions[0].blocks.append(), what))
        self._open[-1].__enter__()
        self._begin()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        emit("scf.yield")
        current_kernel("a role").warpgroups = None
        self._open.pop().__exit__(kind, error, traceback)
