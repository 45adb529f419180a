"""nvdsl: a Python DSL for NVIDIA Hopper kernels. Everything public is named here."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from nvdsl import arrays, tile
from nvdsl.call.jit import Jit, jit, multiprocessors, synchronize
from nvdsl.call.jit import mlir_func as _mlir_func
from nvdsl.call.replay import replay
from nvdsl.compiler.binary import Compiled
from nvdsl.compose.board import JobBoard
from nvdsl.compose.division import Divisor
from nvdsl.compose.epilogue import Epilogue
from nvdsl.compose.exchange import ClusterExchange
from nvdsl.compose.mainloop import (
    MainLoop,
    PingPong,
    TilePipeline,
    split_registers,
    stages_that_fit,
)
from nvdsl.compose.pipeline import Pipeline, Stage
from nvdsl.compose.scheduler import Scheduler, TileScheduler
from nvdsl.compose.spans import span
from nvdsl.compose.stream_k import StreamK, Stretch
from nvdsl.compose.writer import TileWriter
from nvdsl.core.dtypes import (
    DType,
    bf16,
    bool_,
    e4m3,
    e5m2,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from nvdsl.core.errors import (
    ArgumentError,
    CompileError,
    DeadlockError,
    DeviceError,
    Error,
    KernelError,
    LimitError,
    MemoryAccessError,
    PerformanceWarning,
    RaceError,
    TraceError,
)
from nvdsl.core.hopper import WARPGROUP_SIZE as WARP_GROUP_SIZE
from nvdsl.core.layouts import Layout
from nvdsl.hw.accumulator import Accumulator
from nvdsl.hw.asm import asm
from nvdsl.hw.atomics import (
    atomic_add,
    atomic_and,
    atomic_compare_exchange,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from nvdsl.hw.collectives import (
    ballot,
    block_reduce,
    shuffle,
    shuffle_down,
    shuffle_up,
    shuffle_xor,
    warp_all,
    warp_any,
    warp_reduce,
)
from nvdsl.hw.copies import commit_copies, copy_async, copy_tile_async, wait_copies
from nvdsl.hw.grid import sync_grid
from nvdsl.hw.im2col import Im2col
from nvdsl.hw.matrices import load_matrix, store_matrix
from nvdsl.hw.mma import MMA, pack_sparse
from nvdsl.hw.remote import PeerArray
from nvdsl.hw.threads import (
    NamedBarrier,
    Peers,
    arrive_cluster,
    cluster_rank,
    elect,
    fence,
    fence_proxy,
    lane_id,
    sync_block,
    sync_cluster,
    sync_warp,
    sync_warpgroup,
    wait_cluster,
    warp_id,
    warpgroup_id,
)
from nvdsl.hw.tiles import Tile, shared_tile
from nvdsl.lang.flow.comparisons import is_constant
from nvdsl.lang.flow.loops import Range
from nvdsl.lang.fragment import Fragment, vector, zeros
from nvdsl.lang.values.array import ArrayArgument as Array
from nvdsl.lang.values.constants import const, get_type_size
from nvdsl.lang.values.functions import (
    cdiv,
    ceil,
    cos,
    divide,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    fma,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    rint,
    rsqrt,
    sin,
    sqrt,
    tan,
    tanh,
    trunc,
)
from nvdsl.lang.values.ids import block_dim, block_id, grid_dim, thread_id, thread_rank
from nvdsl.lang.values.memory import get_dynamic_shared_memory, local, scratch, shared
from nvdsl.lang.values.number import Boolean, Integer, Number, Scalar, where
from nvdsl.launch import Warpgroup, allow_next_kernel, kernel, wait_for_previous_kernel
from nvdsl.launch import mlir_gpu_launch as _mlir_gpu_launch
from nvdsl.mbarrier import Mbarrier, Mbarriers
from nvdsl.tma import TMA, commit_stores, wait_stores
from nvdsl.tools.export.files import export
from nvdsl.tools.frameworks import torch_op
from nvdsl.tools.jax_ops import jax_op
from nvdsl.tools.precompiling import precompile
from nvdsl.tools.profiling import count_bank_conflicts, timeline
from nvdsl.tools.tuning.tuner import Tuned, autotune
from nvdsl.wgmma import WGMMAMatrix, WGMMAType, accumulator, matmul_async, wait_wgmma

# fmt: off
__all__ = [
    "Divisor", "JobBoard",
    "accumulator", "allow_next_kernel", "ArgumentError", "arrays", "arrive_cluster", "asm",
    "atomic_add",
    "atomic_and", "atomic_compare_exchange", "atomic_exchange", "atomic_load", "atomic_max",
    "atomic_min", "atomic_or", "atomic_store", "atomic_xor", "autotune", "ballot", "bf16",
    "block_dim", "block_id", "block_reduce", "bool_", "cdiv", "ceil", "cluster_rank",
    "ClusterExchange", "commit_copies", "commit_stores", "CompileError", "const", "copy_async",
    "copy_tile_async", "cos", "count_bank_conflicts", "DeadlockError", "DeviceError", "divide",
    "e4m3", "e5m2", "elect", "erf", "Error", "exp", "exp2", "expm1", "export", "f16", "f32", "f64",
    "fence", "fence_proxy", "floor", "fma", "Fragment", "get_dynamic_shared_memory",
    "get_type_size", "grid_dim", "i16", "i32", "i64", "i8", "Im2col", "is_constant", "isinf",
    "isnan", "jax_op", "jit",
    "kernel", "KernelError", "lane_id", "Layout", "LimitError", "load_matrix", "local", "log",
    "log1p", "log2", "matmul_async", "maximum", "Mbarriers", "MemoryAccessError", "minimum", "MMA",
    "multiprocessors", "NamedBarrier", "NVDSL", "pack_sparse", "PeerArray", "Peers",
    "PerformanceWarning", "Pipeline", "RaceError", "replay", "rint", "rsqrt", "scratch", "shared",
    "shared_tile", "shuffle", "shuffle_down", "shuffle_up", "shuffle_xor", "sin", "span", "sqrt",
    "store_matrix", "sync_block", "sync_cluster", "sync_grid",
    "sync_warp", "sync_warpgroup", "synchronize", "tan", "tanh",
    "thread_id", "thread_rank", "tile", "TileScheduler", "TileWriter", "timeline", "TMA",
    "torch_op", "TraceError", "trunc", "u16", "u32", "u64", "u8", "vector", "wait_cluster",
    "wait_copies", "wait_for_previous_kernel", "wait_stores", "wait_wgmma", "warp_all", "warp_any",
    "WARP_GROUP_SIZE", "warp_id", "warp_reduce", "Warpgroup", "warpgroup_id", "WGMMAMatrix",
    "WGMMAType", "where", "zeros",
    "Epilogue", "MainLoop", "PingPong", "Scheduler", "split_registers", "stages_that_fit",
    "precompile", "StreamK", "Stretch", "TilePipeline",
    # The types that users hold.
    "Accumulator", "Array", "Boolean", "DType", "Integer", "Jit", "Mbarrier", "Number", "Scalar",
    "Tile", "Compiled", "Stage", "Tuned",
]
# fmt: on

range = Range  # not in `__all__`, where a star import would hide Python's own


if TYPE_CHECKING:
    from nvdsl import compat as compat
    from nvdsl import kernels as kernels
    from nvdsl import timing as timing
else:

    def __getattr__(name: str) -> ModuleType:
        """These are written in the language, so they load after it, on first use."""
        if name in ("kernels", "timing", "compat"):
            return importlib.import_module(f"nvdsl.{name}")
        raise AttributeError(f"module 'nvdsl' has no attribute {name!r}")


class NVDSL:
    """LLVM's spelling of `jit` and `kernel`. Under `mlir_func`, an `int` argument is an index."""

    mlir_func = staticmethod(_mlir_func)
    mlir_gpu_launch = staticmethod(_mlir_gpu_launch)
