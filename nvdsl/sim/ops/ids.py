"""Thread, block and cluster ids, and the other special registers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nvdsl.sim.machine.block import unravel
from nvdsl.sim.machine.decode import Op, Registers, Step, handles
from nvdsl.sim.machine.strand import Strand
from nvdsl.sim.values import uniform

Query = Callable[[Any], Any]  # of a strand
_SREG = "nvvm.read.ptx.sreg."

# By the name in the gpu dialect and the name in PTX.
_BY_AXIS: dict[tuple[str, str], Query] = {
    ("thread_id", "tid"): lambda s: unravel(s.threads, s.cluster.run.launch.block),
    ("block_dim", "ntid"): lambda s: s.cluster.run.launch.block,
    ("block_id", "ctaid"): lambda s: s.block.id,
    ("grid_dim", "nctaid"): lambda s: s.cluster.run.launch.grid,
    ("cluster_id", "clusterid"): lambda s: unravel(s.cluster.number, s.cluster.run.cluster_grid),
    ("cluster_dim", "nclusterid"): lambda s: s.cluster.run.cluster_grid,
    ("cluster_block_id", "cluster.ctaid"): lambda s: s.block.id_in_cluster,
    ("cluster_dim_blocks", "cluster.nctaid"): lambda s: s.cluster.run.kernel.cluster,
}
_GPU = {f"gpu.{name}": query for (name, _), query in _BY_AXIS.items()}
_GPU["gpu.global_id"] = lambda s: [
    block * size + thread
    for block, size, thread in zip(
        s.block.id, s.cluster.run.launch.block, _GPU["gpu.thread_id"](s), strict=True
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
    "cluster.nctarank": lambda s: s.cluster.run.cluster_size,
    "smid": lambda s: (s.cluster.number * s.cluster.run.cluster_size + s.block.rank) % 132,
    "nsmid": lambda s: 132,
    "dynamic.smem.size": lambda s: s.cluster.run.kernel.shared_bytes,
    # These only count up: the simulator has no model of speed.
    **dict.fromkeys(
        ("clock", "clock64", "globaltimer", "globaltimer.lo"),
        lambda s: s.cluster.run.time.tick() >> 35,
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
