"""How many blocks and clusters a card runs at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from nvdsl.core import hopper
from nvdsl.core.errors import LimitError
from nvdsl.core.hopper import Dim3
from nvdsl.core.program import Kernel

MULTIPROCESSORS = 132
# A cluster stays within one group of multiprocessors (a GPC). These are the groups of one H200,
# as its driver's counts of clusters show them. The other 8 take clusters of at most two blocks.
_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)
_MOST_BLOCKS, _MOST_CLUSTERED_BLOCKS, _MOST_WARPS = 32, 8, 64
_SHARED_BYTES, _RESERVED_BYTES, _SHARED_STEP = 233_472, 1024, 128
_QUARTERS, _REGISTER_STEP, _MOST_REGISTERS = 4, 8, 255

RegisterCount = Callable[[Kernel], int | None]


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def block_limits(threads: int, shared_bytes: int, registers: int) -> dict[str, int]:
    """How many blocks one multiprocessor holds, by each resource."""
    warps = _rounded_up(threads, hopper.WARP_SIZE) // hopper.WARP_SIZE
    per_warp = _rounded_up(registers, _REGISTER_STEP) * hopper.WARP_SIZE
    # Each quarter of a multiprocessor has its own registers, and holds whole warps.
    by_registers = hopper.REGISTERS_PER_BLOCK // _QUARTERS // per_warp * _QUARTERS // warps
    by_memory = _SHARED_BYTES // _rounded_up(shared_bytes + _RESERVED_BYTES, _SHARED_STEP)
    return {
        f"{threads} threads": min(_MOST_BLOCKS, _MOST_WARPS // warps),
        f"{shared_bytes:,} bytes of shared memory": by_memory,
        f"{threads} threads of {registers} registers": by_registers,
    }


def resident_clusters(size: int, blocks_per_sm: int = 1) -> int:
    """How many clusters of `size` blocks the simulator's card holds."""
    if size > 1:
        blocks_per_sm = min(blocks_per_sm, _MOST_CLUSTERED_BLOCKS)
    if size <= 2:
        return MULTIPROCESSORS * blocks_per_sm // size
    return sum(group * blocks_per_sm // size for group in _GROUPS if group >= size)


def too_large(kernel: Kernel, grid: Dim3, resident_blocks: int, reason: str = "") -> LimitError:
    """The refusal of a cooperative launch."""
    return LimitError(
        f"the cooperative kernel {kernel.name} has {math.prod(grid):,} blocks, but all must run at "
        f"once and the GPU holds {resident_blocks:,}{reason and f' ({reason})'}; launch fewer, as "
        "with grid=nv.multiprocessors(), and loop over the work",
        kernel.line,
    )


@dataclass
class Residency:
    """What the simulator's card holds of one kernel.

    Only ptxas knows the registers, so `count_registers` is asked only if they decide. Where it
    gives None, the kernel is taken to use as many as it may.
    """

    kernel: Kernel
    threads: int
    count_registers: RegisterCount

    @property
    def _most_registers(self) -> int:
        wanted = self.kernel.blocks_per_sm or 1
        warps = _rounded_up(self.threads, hopper.WARP_SIZE) // hopper.WARP_SIZE * wanted
        allowed = hopper.REGISTERS_PER_BLOCK // (_rounded_up(warps, _QUARTERS) * hopper.WARP_SIZE)
        allowed = min(allowed // _REGISTER_STEP * _REGISTER_STEP, _MOST_REGISTERS)
        return self.kernel.entry_registers or allowed

    @cached_property
    def _registers(self) -> int:
        exact = self.kernel.entry_registers or self.count_registers(self.kernel)
        return exact or self._most_registers

    def _clusters(self, registers: int) -> int:
        limits = block_limits(self.threads, self.kernel.shared_bytes, registers)
        return resident_clusters(math.prod(self.kernel.cluster), min(limits.values()))

    @cached_property
    def _surely(self) -> int:
        return self._clusters(self._most_registers)

    @cached_property
    def clusters(self) -> int:
        """The most that run at once. Without clusters, each block counts as one."""
        if self._surely == self._clusters(1):
            return self._surely
        return self._clusters(self._registers)

    def holds(self, clusters: int) -> bool:
        return clusters <= self._surely or clusters <= self.clusters

    def explain(self) -> str:
        """What sets the limit."""
        registers = 1 if self._surely == self._clusters(1) else self._registers
        limits = block_limits(self.threads, self.kernel.shared_bytes, registers)
        resource = min(limits, key=limits.__getitem__)
        reason = (
            f"a block takes {resource}, so each of {MULTIPROCESSORS} multiprocessors "
            f"holds {limits[resource]}"
        )
        if (size := math.prod(self.kernel.cluster)) > 1:
            reason += f", and the GPU {self.clusters} clusters of {size}"
        return reason

    def require(self, grid: Dim3) -> None:
        """Refuse a cooperative launch whose blocks cannot all run at once."""
        size = math.prod(self.kernel.cluster)
        if not self.holds(math.prod(grid) // size):
            raise too_large(self.kernel, grid, self.clusters * size, self.explain())
