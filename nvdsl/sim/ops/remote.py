"""`st.async`: a store to a peer's shared memory that counts towards one of its mbarriers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nvdsl.core.errors import KernelError
from nvdsl.sim.machine.decode import Op, Registers, Step
from nvdsl.sim.machine.mbarrier import Mbarrier
from nvdsl.sim.machine.strand import RETRY, Strand
from nvdsl.sim.memory import spaces as memory
from nvdsl.sim.ops.asm import handles_asm


@handles_asm("st.async")
def _store_async(op: Op) -> Step:
    (address, words, barrier), site, signal = op.operands, op.site("writes"), op.site("signals")
    op.decoder.code.op_names.add("st.async")

    def step(strand: Strand, r: Registers) -> int | None:
        targets, pointers = (memory.lane_addresses(strand, r[x]) for x in (address, barrier))
        if ((targets ^ pointers) >> memory.RANK_SHIFT).any():
            raise KernelError(
                "a store's mbarrier must be in the block that it writes to", site.line
            )
        uses = [
            (Mbarrier.at(strand, pointer, signal), (pointers == pointer).nonzero()[0])
            for pointer in np.unique(pointers).tolist()
        ]
        if not all(mbarrier.is_usable(strand, lanes, signal) for mbarrier, lanes in uses):
            return RETRY
        data = memory.as_bytes(r[words], strand.size)
        for mbarrier, lanes in uses:
            # The stamps are the mbarrier's, so only a wait on it shows that the bytes are there.
            actors = np.full(len(lanes), mbarrier.actor)
            agent = replace(memory.agent_of_lanes(strand.agent, lanes), actors=actors)
            memory.store_bytes(agent, site, targets[lanes], data[lanes], data.shape[1])
            strand.cluster.clocks.release(strand, mbarrier.phase.clock, lanes)
            mbarrier.deliver(strand, int(lanes[0]), data[lanes].size, site)
        return None

    return step
