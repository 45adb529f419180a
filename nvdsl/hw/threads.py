"""Warps, warpgroups and clusters: who a thread is, and how threads wait for each other."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Literal

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.emit import nvvm
from nvdsl.emit.ops import constant, emit, value
from nvdsl.hw.orders import PTX_SCOPES, Scope, memory_scope, ordering, require_choice, sync_scope
from nvdsl.lang.trace import KernelScope, current_kernel
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.indexing import bounded
from nvdsl.lang.values.number import Integer, Number, integer, known_value, static_int

_MOST_WARPGROUPS = 8
_GROUP_WARPS = {"warp": 1, "warpgroup": 4, "block": 32}


def lane_id() -> Number:
    """This thread's number in its warp."""
    return thread_rank() % hopper.WARP_SIZE


def _uniform_quotient(size: int) -> Number:
    """The thread's rank over `size`, through a shuffle that tells ptxas a warp agrees on it."""
    kernel = current_kernel("a warp's or warpgroup's id")
    quotient = thread_rank() // size
    if kernel.threads is None or kernel.threads % hopper.WARP_SIZE:
        return quotient
    if size not in kernel.uniform_ids:
        with kernel.at_entry():
            raw = nvvm.shuffle("idx", thread_rank() // size, constant(0))
        kernel.uniform_ids[size] = raw
    return Number(kernel.uniform_ids[size], dtypes.i32, quotient.form)


def warp_id() -> Number:
    """The number of this thread's warp in its block."""
    return _uniform_quotient(hopper.WARP_SIZE)


def warpgroup_id() -> Number:
    """The number of this thread's warpgroup in its block."""
    return _uniform_quotient(hopper.WARPGROUP_SIZE)


def cluster_rank() -> Integer:
    """The number of this thread's block in its cluster, x fastest."""
    if current_kernel("nv.cluster_rank").cluster_size == 1:
        return 0
    raw = value("nvvm.read.ptx.sreg.cluster.ctarank", "i32")
    return Number(raw, dtypes.i32, Affine.unknown("cluster_rank"))


def elect(group: str = "warpgroup") -> Number:
    """`elect.sync`: true in one thread, always the same, of each "warp", "warpgroup" or "block".

    Whole warps must call it.
    """
    current_kernel("nv.elect")
    if group not in _GROUP_WARPS:
        raise TraceError(f"nv.elect takes one of {', '.join(_GROUP_WARPS)}, not {group!r}")
    elected = Number(value("nvvm.elect.sync", "i1"), dtypes.bool_)
    return elected if group == "warp" else elected & (warp_id() % _GROUP_WARPS[group] == 0)


def sync_warp() -> None:
    """`bar.warp.sync`: wait for the 32 threads of this warp."""
    current_kernel("nv.sync_warp")
    emit("nvvm.bar.warp.sync", constant(-1))


def _check_barrier_ids(kernel: KernelScope) -> None:
    threads = kernel.threads or _MOST_WARPGROUPS * hopper.WARPGROUP_SIZE
    reserved = -(-threads // hopper.WARPGROUP_SIZE) if kernel.syncs_warpgroups else 0
    hopper.require(
        kernel.named_barriers + reserved <= hopper.NAMED_BARRIERS,
        f"the kernel needs {kernel.named_barriers + reserved} named barriers, with the block's own"
        f"{' and one for each warpgroup' if reserved else ''}; a block has {hopper.NAMED_BARRIERS}",
    )


def sync_warpgroup() -> None:
    """`bar.sync`: wait for the 128 threads of this warpgroup."""
    kernel = current_kernel("nv.sync_warpgroup")
    kernel.syncs_warpgroups = True
    _check_barrier_ids(kernel)
    identity = hopper.NAMED_BARRIERS - 1 - warpgroup_id()
    emit("nvvm.barrier", identity, constant(hopper.WARPGROUP_SIZE), None, segmented=True)


def sync_block() -> None:
    """`bar.sync 0`: wait for every thread of the block that has not exited."""
    current_kernel("nv.sync_block")
    emit("gpu.barrier")


def arrive_cluster() -> None:
    """`barrier.cluster.arrive`: the first half of `sync_cluster`."""
    current_kernel("nv.arrive_cluster")
    emit("nvvm.cluster.arrive")


def wait_cluster() -> None:
    """`barrier.cluster.wait`: the second half of `sync_cluster`."""
    current_kernel("nv.wait_cluster")
    emit("nvvm.cluster.wait")


def sync_cluster() -> None:
    """`barrier.cluster`: wait for every thread of the cluster that has not exited."""
    arrive_cluster()
    wait_cluster()


def fence_proxy(space: str | None = None) -> None:
    """`fence.proxy.async`: order this thread's reads and writes before those of TMA and wgmma.

    Each thread that touched the memory calls it, before the barrier that hands that over. It
    covers shared and global memory, or only the `space` "shared" or "global". The shared form is
    the cheapest, and nvdsl picks it where nothing before the fence can need more.
    """
    current_kernel("nv.fence_proxy")
    if space not in (None, "shared", "global"):
        raise TraceError(f'a proxy fence\'s space is "shared", "global" or None, not {space!r}')
    nvvm.fence_proxy(space)


def fence(scope: Scope = "gpu", *, order: Literal["seq_cst", "acq_rel"] = "seq_cst") -> None:
    """`fence.sc`: order this thread's accesses, for its "block", "cluster", "gpu" or "system".

    With `order="acq_rel"` it is the cheaper `fence.acq_rel`, which is enough on either side of a
    flag. It lets a later load pass an earlier store.
    """
    current_kernel("nv.fence")
    require_choice(scope, PTX_SCOPES, "a fence's scope")
    require_choice(order, ("seq_cst", "acq_rel"), "a fence's order")
    if order == "seq_cst":
        emit("nvvm.memory.barrier", scope=memory_scope(scope))
    else:
        emit("llvm.fence", ordering=ordering(order), syncscope=sync_scope(scope))


class NamedBarrier:
    """`count` of the block's 16 hardware barriers, each of which opens for `threads` threads.

    Whole warps call its methods. `barriers[i]` is one of several.
    """

    run_time_fields = ("_id",)

    def __init__(self, threads: int, count: int = 1) -> None:
        kernel = current_kernel("a named barrier")
        self.threads = static_int(threads, "a named barrier's thread count")
        most = kernel.threads or 1024
        hopper.require(
            0 < self.threads <= most and self.threads % hopper.WARP_SIZE == 0,
            f"a named barrier is for {threads} threads; it must be a multiple of "
            f"{hopper.WARP_SIZE}, up to the block's {most}",
        )
        self.count = static_int(count, "a number of named barriers")
        hopper.require(self.count >= 1, f"count is {count}; there must be at least 1 barrier")
        self._id: Integer = kernel.named_barriers
        kernel.named_barriers += self.count
        _check_barrier_ids(kernel)

    def __getitem__(self, index: Integer) -> NamedBarrier:
        if not 0 <= (known_value(index) or 0) < self.count:
            raise TraceError(f"named barrier {index} of {self.count} does not exist")
        one = copy.copy(self)
        one._id, one.count = self._id + bounded(index, self.count), 1
        return one

    def _operands(self) -> tuple[Number, ir.Value]:
        return integer(self._id, dtypes.i32, "a named barrier's index"), constant(self.threads)

    def sync(self) -> None:
        """`bar.sync`: arrive, and wait for the others."""
        emit("nvvm.barrier", *self._operands(), None, segmented=True)

    def arrive(self) -> None:
        """`bar.arrive`: arrive, and go on."""
        emit("nvvm.barrier.arrive", *self._operands())


@dataclass(frozen=True)
class Peers:
    """The `size` blocks of a cluster whose ranks are `stride` apart, this block among them."""

    size: int
    stride: int = 1

    def _check(self) -> None:
        blocks = current_kernel("nv.Peers").cluster_size
        hopper.require(
            min(self.size, self.stride) >= 1 and blocks % (self.size * self.stride) == 0,
            f"{self} does not divide the kernel's cluster of {blocks}",
        )

    @property
    def index(self) -> Integer:
        """Which of them this block is."""
        self._check()
        return cluster_rank() // self.stride % self.size if self.size > 1 else 0

    @property
    def mask(self) -> Integer:
        """A bit for the rank of each."""
        pattern = sum(1 << (i * self.stride) for i in range(self.size))
        if self.size == current_kernel("nv.Peers").cluster_size:
            return pattern
        return pattern << (cluster_rank() - self.index * self.stride)
