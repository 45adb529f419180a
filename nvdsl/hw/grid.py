"""The barrier of a whole grid."""

from __future__ import annotations

from mlir import ir
from mlir.dialects.llvm import AtomicBinOp

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import emit, only_if, value
from nvdsl.hw.orders import ordering, sync_scope
from nvdsl.hw.threads import sync_block
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.ids import block_id, grid_dim, thread_rank
from nvdsl.lang.values.number import Number, cast, where

_COUNTER_OFFSET = 4  # in the workspace that the driver gives each cooperative launch
_TOP_BIT = 1 << 31


def sync_grid() -> None:
    """Wait for every thread of the grid, and see what they wrote. It needs `cooperative=True`.

    All threads call it, outside roles, and none may have exited.
    """
    kernel = current_kernel("nv.sync_grid")
    if not kernel.cooperative:
        raise TraceError(
            "nv.sync_grid needs nv.kernel(cooperative=True), "
            "which makes sure that all blocks run at once"
        )
    if kernel.warpgroups is not None:
        raise TraceError("nv.sync_grid waits for all threads, so it cannot be inside a role")
    sync_block()
    with only_if(thread_rank() == 0):
        _arrive_and_wait()
    sync_block()


def _counter() -> ir.Value:
    """The driver passes the workspace's address in two special registers."""
    high, low = (
        cast(Number(value(f"nvvm.read.ptx.sreg.envreg{n}", "i32"), dtypes.u32), dtypes.u64)
        for n in (1, 2)
    )
    return value("llvm.inttoptr", "!llvm.ptr<1>", (high << 32 | low) + _COUNTER_OFFSET)


def _arrive_and_wait() -> None:
    """The blocks' shares add up to the top bit, so the last flips it and leaves the rest zero."""
    x, y, z = (cast(extent, dtypes.u32) for extent in grid_dim)
    is_first = (block_id.x | block_id.y | block_id.z) == 0
    share = cast(where(is_first, _TOP_BIT - (x * y * z - 1), 1), dtypes.u32)
    counter = _counter()
    on_gpu = {"alignment": "4 : i64", "syncscope": sync_scope("gpu")}
    adding = {"bin_op": f"{int(AtomicBinOp.add)} : i64", "ordering": ordering("release")}
    before = value("llvm.atomicrmw", "i32", counter, share, **adding, **on_gpu)
    test, body = (region.blocks.append() for region in emit("scf.while", regions=2).regions)
    with ir.InsertionPoint(test):
        now = value("llvm.load", "i32", counter, ordering=ordering("acquire"), **on_gpu)
        emit("scf.condition", Number(now ^ before, dtypes.i32) >= 0)
    with ir.InsertionPoint(body):
        emit("scf.yield")
