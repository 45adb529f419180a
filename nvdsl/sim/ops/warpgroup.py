"""What needs a whole warpgroup, and `setmaxnreg`."""

from __future__ import annotations

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import KernelError, SourceLine
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.waiting import RETRY, wake_all
from nvdsl.sim.values import Registers
from nvdsl.sim.wording import lines_text


def whole_warpgroup(strand: Strand, pc: int, what: str, line: SourceLine | None) -> int | None:
    """None if the strand is one whole warpgroup; else a signal that works towards that."""
    first, last = int(strand.threads[0]) >> 7, int(strand.threads[-1]) >> 7
    if first != last:
        return strand.split_by(pc, strand.threads >> 7)
    if strand.size == hopper.WARPGROUP_SIZE:
        return None
    needed = np.arange(first << 7, first + 1 << 7)
    signal = strand.gather(pc, needed, what) if needed[-1] < strand.block.size else None
    if signal is None:
        raise KernelError(
            f"{what} needs all 128 threads of a warpgroup, but has {strand.size}", line
        )
    return signal


def _require_barrier_since_last(strand: Strand, line: SourceLine | None) -> None:
    if (last := strand.warpgroup.last_setmaxnreg) is None:
        return
    team, leaders = strand.team, strand.team.threads[:: hopper.WARP_SIZE].tolist()
    if not all(strand.model.comes_after(team, leader, last[1]).all() for leader in leaders):
        raise KernelError(
            f"the warps of a warpgroup must synchronise between the setmaxnreg at "
            f"{lines_text([last[0]], line)} and this one; call nv.sync_warpgroup() first",
            line,
        )


@handles("nvvm.setmaxregister")
def _set_registers(op: Op) -> Step:
    count, increase = op.attribute("regCount").value, op.word("action") == "increase"
    line, pc = op.line, op.decoder.next_step
    hopper.check_register_count(count, line)

    def step(strand: Strand, r: Registers) -> int | None:
        if signal := whole_warpgroup(strand, pc, "setmaxnreg", line):
            return signal
        block, group = strand.block, strand.warpgroup
        _require_barrier_since_last(strand, line)
        more = count - group.registers
        if more and (more > 0) != increase:
            change = "raise" if increase else "lower"
            raise KernelError(
                f"setmaxnreg cannot {change} {group.registers} registers to {count}", line
            )
        if more > block.spare_registers:
            strand.wait(
                block.wants_registers,
                lambda: f"for {more} more registers a thread; {block.spare_registers} are free",
            )
            return RETRY
        block.spare_registers -= more
        group.registers, group.last_setmaxnreg = count, (line, strand.grid.time.tick() + 1)
        wake_all(block.wants_registers)
        return None

    return step
