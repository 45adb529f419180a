"""The record that a kernel with bounded waits leaves when it hangs, and the report made from it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import DeadlockError
from nvdsl.core.program import Kernel

# A header (count, abort flag), then records of: wait, barrier offset, parity, thread, block x, y
# and z, and whether the thread timed out itself.
WORDS, CAPACITY = 8, 64
RECORD_BYTES = 4 * WORDS * (1 + CAPACITY)


def check_record(kernel: Kernel, data: np.ndarray) -> None:
    header, *records = data.view(np.int32).reshape(-1, WORDS).tolist()
    count, aborted = header[:2]
    if not count and not aborted:
        return
    groups = defaultdict(list)
    for wait, offset, parity, thread, x, y, z, timed_out in records[:count]:
        place = _role(kernel, thread), kernel.waits[wait]
        groups[place].append((not timed_out, (x, y, z), thread, offset, parity))
    lines = [f"{kernel.name} hung on the GPU, and its bounded waits gave up"]
    ordered = sorted(groups.items(), key=lambda group: min(group[1]))
    for (role, line), waiters in ordered:
        only_saw_abort, block, thread, offset, parity = min(waiters)
        others = f" and {len(waiters) - 1} more" if len(waiters) > 1 else ""
        lines.append(
            f"  {role} {'was waiting' if only_saw_abort else 'timed out waiting'} for "
            f"{_barrier(kernel, offset)} to finish a phase of parity {parity} "
            f"(block {block}, thread {thread}{others})"
        )
        if line is not None:
            lines += [f"    at {line}", f"      {line.text}"]
    if count > CAPACITY:
        lines.append(f"  {count - CAPACITY} more waits were not recorded")
    lines.append("Run with NVDSL_DEVICE=sim to see which arrival or copy is missing.")
    first_line = ordered[0][0][1] if ordered else None
    raise DeadlockError("\n".join(lines), first_line or kernel.line)


def _role(kernel: Kernel, thread: int) -> str:
    warpgroup = thread // hopper.WARPGROUP_SIZE
    for role in kernel.roles:
        if 0 <= warpgroup - role.first_warpgroup < role.warpgroups:
            return role.name
    return f"warpgroup {warpgroup}"


def _barrier(kernel: Kernel, offset: int) -> str:
    for buffer in kernel.shared:
        if buffer.kind == "mbarriers" and 0 <= offset - buffer.offset < buffer.size:
            return f"{buffer.name}[{(offset - buffer.offset) // hopper.MBARRIER_BYTES}]"
    return f"the mbarrier at shared byte {offset}"
