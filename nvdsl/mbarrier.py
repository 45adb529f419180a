"""mbarriers: barriers in shared memory that count arrivals and bytes, in alternating phases."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, Protocol, runtime_checkable

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.emit import nvvm
from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import SHARED_SPACE, MlirValue, defining_op, emit, only_if, value
from nvdsl.hw.orders import memory_scope, require_choice
from nvdsl.lang.protocols import ByClass
from nvdsl.lang.trace import KernelScope, current_kernel
from nvdsl.lang.values.memref import as_index
from nvdsl.lang.values.number import (
    Integer,
    Number,
    Numeric,
    cast,
    integer,
    is_boolean,
    known_value,
    predicate_of,
    static_int,
    whole,
)

BarrierScope = Literal["block", "cluster"]

_SCOPES = ("block", "cluster")
_INITIALISES = "nvgpu.mbarrier.init"
_BY_WRAPPER = "nvdsl.publish"  # raw ops are never repaired
_USES = (
    "nvgpu.mbarrier.arrive",
    "nvgpu.mbarrier.arrive.expect_tx",
    "nvgpu.mbarrier.try_wait.parity",
    "nvgpu.mbarrier.get",
    "nvgpu.tma.async.load",
)


@runtime_checkable
class Buffer(Protocol, metaclass=ByClass):
    """A shared tile or array that TMA fills."""

    @property
    def nbytes(self) -> int: ...


@runtime_checkable
class Receiver(Protocol, metaclass=ByClass):
    """What a load can signal in place of a barrier, such as a pipeline's stage."""

    def receive(self, buffer: Buffer) -> Mbarrier:
        """Count `buffer`'s bytes, and return the barrier that they arrive at."""


class Mbarriers:
    """A group of mbarriers; `group[i]` is one. Reports use `name`, or the group's variable."""

    def __init__(self, number_of_barriers: int = 1, *, name: str | None = None) -> None:
        current_kernel("Mbarriers")
        count = static_int(number_of_barriers, "the number of barriers")
        hopper.require(count >= 1, f"a group has {count} barriers; it needs at least 1")
        hopper.check_shared_bytes(count * hopper.MBARRIER_BYTES)
        self.number_of_barriers = count
        kind = f"!nvgpu.mbarrier.group<memorySpace = {SHARED_SPACE}, num_barriers = {count}>"
        self.mbar_group_op: MlirValue = value("nvgpu.mbarrier.create", kind)
        self.name: str | None = None
        if name is not None:
            self.name_after(name)

    def name_after(self, name: str) -> None:
        if self.name is None:
            self.name, op = name, defining_op(self.mbar_group_op)
            op.location = ir.Location.name(f"barriers {name}", op.location)

    def __len__(self) -> int:
        return self.number_of_barriers

    def __iter__(self) -> Iterator[Mbarrier]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Integer) -> Mbarrier:
        known = known_value(index)
        if known is not None and not -len(self) <= known < len(self):
            raise TraceError(f"barrier {known} does not exist; the group has {len(self)}")
        position = known + len(self) if known is not None and known < 0 else index
        return Mbarrier(self, as_index(position, "a barrier's index"))


class Mbarrier:
    """One mbarrier. Each thread that calls a method, and whose `predicate` holds, performs it."""

    run_time_fields = ("index",)

    def __init__(self, group: Mbarriers, index: Number) -> None:
        self.group = group
        self.index = index

    def address(self) -> Number:
        """Its address in shared memory."""
        return Number(
            value("nvgpu.mbarrier.get", "i32", self.group.mbar_group_op, self.index), dtypes.i32
        )

    def init(self, count: Integer, predicate: Numeric | None = None) -> None:
        """`mbarrier.init`: each phase will need `count` arrivals. One thread calls it.

        nvdsl makes it visible to the block or cluster with a barrier after the enclosing
        statement at the kernel's top level.
        """
        if (known := known_value(count)) is not None:
            hopper.check_arrival_count(known)
        arrivals = as_index(count, "an arrival count")
        op = emit(
            _INITIALISES, self.group.mbar_group_op, arrivals, self.index, predicate_of(predicate)
        )
        current_kernel("an mbarrier").initialisations.append(op)

    def arrive(
        self,
        txcount: Integer = 0,
        predicate: Numeric | None = None,
        *,
        peer: Integer | None = None,
        scope: BarrierScope = "block",
    ) -> None:
        """`mbarrier.arrive`, which first adds `txcount` to the bytes that this phase waits for.

        With `peer`, it arrives at the same barrier of the block of that rank in the cluster.
        That hands back a buffer which was read. To publish writes to another block, both the
        arrive and the wait take `scope="cluster"`.
        """
        require_choice(scope, _SCOPES, "an mbarrier's scope")
        group, condition = self.group.mbar_group_op, predicate_of(predicate)
        known = known_value(txcount)
        if known is not None:
            hopper.check_byte_count(known)
        if peer is not None or scope != "block":
            self._arrive_at(peer, None if known == 0 else txcount, condition, scope)
        elif known == 0:
            with only_if(condition):
                emit("nvgpu.mbarrier.arrive", group, self.index, results=["!nvgpu.mbarrier.token"])
        else:
            size = as_index(txcount, "a byte count")
            emit("nvgpu.mbarrier.arrive.expect_tx", group, size, self.index, condition)

    def _arrive_at(
        self,
        peer: Integer | None,
        txcount: Integer | None,
        condition: Number | None,
        scope: BarrierScope,
    ) -> None:
        if peer is not None:
            hopper.check_peer_rank(known_value(peer), current_kernel("an mbarrier").cluster_size)
        released = None if scope == "block" else memory_scope(scope)
        with only_if(condition):
            if peer is None:
                pointer = nvvm.shared_pointer(self.address())
            else:
                rank = integer(peer, dtypes.i32, "a peer's rank")
                pointer = nvvm.peer_pointer(self.address(), rank)
            if txcount is None:
                emit("nvvm.mbarrier.arrive", pointer, scope=released)
            else:
                size = integer(txcount, dtypes.i32, "a byte count")
                emit("nvvm.mbarrier.arrive.expect_tx", pointer, size, scope=released)

    def expect(self, *buffers: Buffer, predicate: Numeric | None = None) -> None:
        """Arrive, and have this phase wait until TMA has filled all of `buffers`."""
        if not all(isinstance(buffer, Buffer) for buffer in buffers):
            raise TraceError(
                f"expect takes shared tiles or arrays, not {buffers}; arrive takes bytes"
            )
        self.arrive(sum(buffer.nbytes for buffer in buffers), predicate)

    def try_wait(
        self, phase: Integer = False, ticks: Integer = 10_000_000, *, scope: BarrierScope = "block"
    ) -> None:
        """`mbarrier.try_wait.parity`, in a loop: wait for the end of the phase of this parity.

        `ticks` is how long one try may sleep, not a time-out. With `scope="cluster"` it also sees
        what other blocks of the cluster wrote before they arrived with that scope.
        """
        require_choice(scope, _SCOPES, "an mbarrier's scope")
        sleep = as_index(ticks, "ticks")
        parity = cast(phase if is_boolean(phase) else whole(phase, "a phase") % 2, dtypes.bool_)
        operands = self.group.mbar_group_op, parity, sleep, self.index
        wait = emit("nvgpu.mbarrier.try_wait.parity", *operands)
        if scope != "block":
            wait.attributes[nvvm.SCOPE] = ir.StringAttr.get(scope)


def publish_initialisations(kernel: KernelScope) -> None:
    """Put a barrier after each run of top-level statements that initialise mbarriers."""
    if not kernel.initialisations:
        return
    for op in kernel.initialisations:
        op.attributes[_BY_WRAPPER] = ir.UnitAttr.get()
    unpublished = None
    for statement in list(kernel.body.operations):
        op = statement.operation
        inside = nested_ops(op, _INITIALISES, *_USES)
        if any(_BY_WRAPPER in x.attributes for x in inside):
            unpublished = op
        elif op.name == "gpu.barrier" and kernel.cluster_size == 1:
            unpublished = None
        if unpublished is not None and any(x.name != _INITIALISES for x in inside):
            with ir.InsertionPoint.after(unpublished):
                _publish(kernel, unpublished.location)
            unpublished = None
    for op in kernel.initialisations:
        del op.attributes[_BY_WRAPPER]


def _publish(kernel: KernelScope, location: ir.Location) -> None:
    if kernel.cluster_size == 1:
        ops = [emit("gpu.barrier")]
    else:
        ops = [
            emit("nvvm.fence.mbarrier.init"),
            emit("nvvm.cluster.arrive.relaxed"),
            emit("nvvm.cluster.wait"),
        ]
    for op in ops:
        op.location = location
