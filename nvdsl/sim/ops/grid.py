"""The special registers in which the driver tells a cooperative kernel where its workspace is."""

from __future__ import annotations

import numpy as np

from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.memory.spaces import ALLOCATION_SHIFT

WORKSPACE = (1 << 22) + 1  # the number of its allocation, which no array gets
WORKSPACE_BYTES = 8


@handles("nvvm.read.ptx.sreg.envreg1", "nvvm.read.ptx.sreg.envreg2")
def _half_of_address(op: Op) -> None:
    high, low = divmod(WORKSPACE << ALLOCATION_SHIFT, 1 << 32)
    op.is_constant(np.int32(high if op.name.endswith("1") else low))
