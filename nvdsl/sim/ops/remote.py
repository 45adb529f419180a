"""A peer's shared memory: its addresses, and `st.async`, which signals one of its mbarriers."""

from __future__ import annotations

import numpy as np

from nvdsl.core.errors import KernelError
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.waiting import RETRY
from nvdsl.sim.memory.actors import Ordering, Scope
from nvdsl.sim.memory.conflicts import Agent
from nvdsl.sim.memory.spaces import RANK_SHIFT
from nvdsl.sim.ops.asm import handles_asm
from nvdsl.sim.values import Registers, as_bytes, uniform

_COMPLETION = Ordering(Scope.CLUSTER, releases=True)


@handles("nvvm.mapa")
def _map_address(op: Op) -> Step:
    (pointer, rank), out = op.operands, op.result

    def step(strand: Strand, r: Registers) -> None:
        # A rank outside the cluster is a fault only in the lanes that use the address.
        window = np.where((r[rank] < 0) | (r[rank] > 126), 127, r[rank]).astype(np.int64) + 1
        r[out] = uniform(r[pointer] & (1 << RANK_SHIFT) - 1 | window[()] << RANK_SHIFT)

    return step


@handles_asm("st.async")
def _store_async(op: Op) -> Step:
    (address, words, barrier), site, signal = op.operands, op.site("writes"), op.site("signals")
    op.decoder.code.op_names.add("st.async")

    def step(strand: Strand, r: Registers) -> int | None:
        targets, pointers = (access.lane_addresses(strand, r[x]) for x in (address, barrier))
        if ((targets ^ pointers) >> RANK_SHIFT).any():
            raise KernelError(
                "a store's mbarrier must be in the block that it writes to", site.line
            )
        uses = [
            (access.mbarrier_at(strand, pointer, signal), (pointers == pointer).nonzero()[0])
            for pointer in np.unique(pointers).tolist()
        ]
        if not all(bar.is_usable(strand, strand.team_of(lanes), signal) for bar, lanes in uses):
            return RETRY
        data = as_bytes(r[words], strand.size)
        for mbarrier, lanes in uses:
            # The stamps are the mbarrier's, so only a wait on it shows that the bytes are there.
            agent = Agent(strand.team_of(lanes), mbarrier.actor)
            access.store_bytes(strand, agent, site, targets[lanes], data[lanes], data.shape[1])
            strand.model.release(agent.team, mbarrier.phase.released, _COMPLETION)
            mbarrier.deliver(data[lanes].size, site)
        return None

    return step
