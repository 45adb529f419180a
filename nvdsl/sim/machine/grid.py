"""What all the blocks of one launch share."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import TypeVar

from nvdsl.core import hopper
from nvdsl.core.errors import Error, MemoryAccessError
from nvdsl.core.hopper import Dim3
from nvdsl.core.program import Launch
from nvdsl.sim.memory.actors import AccessSite, Actors, Kind, Sites
from nvdsl.sim.memory.banks import BankConflicts
from nvdsl.sim.memory.model import LaunchOrder
from nvdsl.sim.memory.overlap import Overlap
from nvdsl.sim.memory.spaces import ALLOCATION_SHIFT, Allocation
from nvdsl.sim.values import NDArray
from nvdsl.sim.wording import threads_text

Id = TypeVar("Id", int, NDArray)
FENCES = ("nvvm.memory.barrier", "nvvm.fence.sc.cluster", "llvm.fence")
BULK_STORES = (
    "nvvm.cp.async.bulk.global",
    "nvvm.cp.async.bulk.tensor.global",
    "nvvm.cp.async.bulk.tensor.reduce",
)
_STARTED_BY = {
    Kind.CP_ASYNC: ("nvvm.cp.async.shared.global",),
    Kind.STORE_READ: BULK_STORES,
    Kind.STORE_WRITE: BULK_STORES,
}
_UNDECLARED_MBARRIERS = 64


def unravel(number: Id, shape: Dim3) -> tuple[Id, Id, Id]:
    """The x, y and z of a linear id."""
    return number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])


class Grid:
    def __init__(
        self,
        launch: Launch,
        op_names: Collection[str],
        sites: Sites,
        allocations: Mapping[int, Allocation],
        overlap: Overlap | None,
        banks: BankConflicts | None,
    ) -> None:
        self.launch, self.kernel, self.banks = launch, launch.kernel, banks
        self._op_names, self._allocations = op_names, allocations
        self.threads = math.prod(launch.block)
        self.cluster_size = math.prod(self.kernel.cluster)
        x, y, z = (n // size for n, size in zip(launch.grid, self.kernel.cluster, strict=True))
        self.cluster_grid: Dim3 = x, y, z
        self.clusters = x * y * z
        declared = sum(buffer.size for buffer in self.kernel.shared if buffer.kind == "mbarriers")
        mbarriers = declared // hopper.MBARRIER_BYTES + _UNDECLARED_MBARRIERS
        self.actors = Actors(
            self.threads,
            self.cluster_size,
            mbarriers if self.uses("nvvm.mbarrier") else 0,
            [kind for kind, ops in _STARTED_BY.items() if self.uses(*ops)],
        )
        has_tma = self.uses("nvvm.cp.async.bulk")
        self.order = LaunchOrder(self.actors, sites, self.uses(*FENCES), has_tma, overlap)
        self.time = self.order.time
        self.changes = 0  # counts whatever could end a spin: writes and completed phases
        # A fault that is raised at the end, unless a later one explains it better.
        self.suspicion: Error | None = None
        self.has_waited_for_previous_kernel = False  # in any thread
        # Whether some block lets the next kernel start only once the previous one has ended.
        self.separates_neighbours = False

    def uses(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in self._op_names)

    def block_id(self, cluster: int, rank: int) -> Dim3:
        shape = self.kernel.cluster
        places = zip(unravel(cluster, self.cluster_grid), shape, unravel(rank, shape), strict=True)
        x, y, z = (outer * size + inner for outer, size, inner in places)
        return x, y, z

    def allocation(self, address: int, site: AccessSite) -> Allocation:
        found = self._allocations.get(address >> ALLOCATION_SHIFT)
        if found is None:
            raise MemoryAccessError(f"address {address:#x} lies in no live array", site.line)
        return found

    def who(self, block_id: Dim3, threads: NDArray) -> str:
        """ "consumer (threads 128-255) of block (1, 0, 0)"."""
        text = threads_text(threads)
        for role in self.kernel.roles:
            first = role.first_warpgroup * hopper.WARPGROUP_SIZE
            if (
                first <= threads[0]
                and threads[-1] < first + role.warpgroups * hopper.WARPGROUP_SIZE
            ):
                text = f"{role.name} ({text})"
                break
        return text if self.launch.grid == (1, 1, 1) else f"{text} of block {block_id}"
