"""The report of threads that can never move again."""

from __future__ import annotations

import numpy as np

from nvdsl.core.errors import DeadlockError, SourceLine
from nvdsl.sim.machine.strand import Queues
from nvdsl.sim.values import NDArray
from nvdsl.sim.wording import NONE_CAME, does, entry, report

_MOST_WAITS_SHOWN = 8


def deadlock(queues: Queues, note: str = "") -> DeadlockError:
    cluster, grid = queues.cluster, queues.cluster.grid
    waits: dict[tuple[int, SourceLine | None, str], list[NDArray]] = {}
    for strand in sorted(queues.blocked, key=lambda s: (s.block.rank, s.threads[0])):
        assert strand.explain_wait is not None
        line, explain = strand.polled or (strand.line, strand.explain_wait)
        waits.setdefault((strand.block.rank, line, explain()), []).append(strand.threads)
    # A barrier that nobody has touched is mostly a consequence, so its waiters come last.
    waits = dict(sorted(waits.items(), key=lambda wait: wait[0][2].endswith(NONE_CAME)))
    entries = []
    for (rank, line, text), threads in waits.items():
        who = grid.who(cluster.blocks[rank].id, np.sort(np.concatenate(threads)))
        entries.append(entry(f"{does(who, 'waits')} {text}", line))
    notes = []
    if len(entries) > _MOST_WAITS_SHOWN:
        notes.append(f"{len(entries) - _MOST_WAITS_SHOWN} more waits are not shown.")
    for block in cluster.blocks:
        if block.live < block.size:
            notes.append(f"Exited: {grid.who(block.id, (~block.running).nonzero()[0])}.")
    title, line = f"deadlock in {grid.kernel.name}", next(iter(waits))[1]
    remedy = " ".join([*notes, note]).strip()
    return report(DeadlockError, title, entries[:_MOST_WAITS_SHOWN], remedy, line)
