"""Thread, block and cluster ids, and the other special registers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nvdsl.core.residency import MULTIPROCESSORS
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.grid import unravel
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.values import Registers, Value, uniform

Query = Callable[[Strand], Value]
_SREG = "nvvm.read.ptx.sreg."

# By the name in the gpu dialect and the name in PTX.
_BY_AXIS: dict[tuple[str, str], Query] = {
    ("thread_id", "tid"): lambda s: unravel(s.threads, s.grid.launch.block),
    ("block_dim", "ntid"): lambda s: s.grid.launch.block,
    ("block_id", "ctaid"): lambda s: s.block.id,
    ("grid_dim", "nctaid"): lambda s: s.grid.launch.grid,
    ("cluster_id", "clusterid"): lambda s: unravel(s.cluster.number, s.grid.cluster_grid),
    ("cluster_dim", "nclusterid"): lambda s: s.grid.cluster_grid,
    ("cluster_block_id", "cluster.ctaid"): lambda s: s.block.id_in_cluster,
    ("cluster_dim_blocks", "cluster.nctaid"): lambda s: s.grid.kernel.cluster,
}
_GPU = {f"gpu.{name}": query for (name, _), query in _BY_AXIS.items()}
_GPU["gpu.global_id"] = lambda s: [
    block * size + thread
    for block, size, thread in zip(
        s.block.id, s.grid.launch.block, _GPU["gpu.thread_id"](s), strict=True
    )
]


def _on_axis(query: Query, axis: str) -> Query:
    position = "xyz".index(axis)
    return lambda strand: query(strand)[position]


_SCALARS: dict[str, Query] = {
    "laneid": lambda s: s.threads & 31,
    "lanemask.eq": lambda s: 1 << (s.threads & 31),
    "lanemask.lt": lambda s: (1 << (s.threads & 31)) - 1,
    "lanemask.le": lambda s: (2 << (s.threads & 31)) - 1,
    "lanemask.gt": lambda s: -(2 << (s.threads & 31)),
    "lanemask.ge": lambda s: -(1 << (s.threads & 31)),
    "warpid": lambda s: s.warps,
    "warpsize": lambda s: 32,
    "cluster.ctarank": lambda s: s.block.rank,
    "cluster.nctarank": lambda s: s.grid.cluster_size,
    "smid": lambda s: (s.cluster.number * s.grid.cluster_size + s.block.rank) % MULTIPROCESSORS,
    "nsmid": lambda s: MULTIPROCESSORS,
    "dynamic.smem.size": lambda s: s.grid.kernel.shared_bytes,
    # These only count up: the simulator has no model of speed.
    **dict.fromkeys(
        ("clock", "clock64", "globaltimer", "globaltimer.lo"),
        lambda s: s.grid.time.tick(),
    ),
    **{
        f"{name}.{axis}": _on_axis(query, axis)
        for (_, name), query in _BY_AXIS.items()
        for axis in "xyz"
    },
}
_QUERIES = {_SREG + name: query for name, query in _SCALARS.items()}
_QUERIES |= {"gpu.lane_id": _SCALARS["laneid"], "gpu.subgroup_id": _SCALARS["warpid"]}


@handles(*_GPU, *_QUERIES)
def _id(op: Op) -> Step:
    query = _on_axis(_GPU[op.name], op.word("dimension")) if op.name in _GPU else _QUERIES[op.name]
    out, dtype = op.result, op.dtype()

    def step(strand: Strand, r: Registers) -> None:
        r[out] = uniform(np.asarray(query(strand)).astype(dtype)[()])

    return step
