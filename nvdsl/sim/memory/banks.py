"""Counts shared-memory bank conflicts by source line."""

from __future__ import annotations

from collections import Counter

import numpy as np

from nvdsl.core.errors import SourceLine
from nvdsl.sim.values import NDArray

_BANKS = 32


class BankConflicts:
    """For each line, the passes that its shared loads and stores took, and the fewest possible.

    A pass serves 128 bytes: a warp of 4-byte accesses, half a warp of 8, or a quarter of 16.
    """

    def __init__(self) -> None:
        self.passes: Counter[SourceLine | None] = Counter()
        self.ideal: Counter[SourceLine | None] = Counter()

    def count(
        self, line: SourceLine | None, threads: NDArray, addresses: NDArray, size: int
    ) -> None:
        width = min(max(size, 4), 16)
        groups = threads // (128 // width)
        words = (addresses >> 2)[:, None] + np.arange(width // 4)
        distinct = np.unique(groups[:, None] << 32 | words)
        slots = (distinct >> 32) * _BANKS + distinct % _BANKS
        loads = np.bincount(slots, minlength=(groups.max() + 1) * _BANKS).reshape(-1, _BANKS)
        repeats = -(-size // 16)
        self.passes[line] += repeats * int(loads.max(axis=1).sum())
        self.ideal[line] += repeats * int(np.count_nonzero(loads.any(axis=1)))

    def __str__(self) -> str:
        rows = [
            f"{self.passes[line] / self.ideal[line]:5.1f}-way  {extra:>9,} extra passes  {line}"
            + (f"\n    {line.text}" if line and line.text else "")
            for line, extra in (self.passes - self.ideal).most_common()
        ]
        return "\n".join(rows) or "no bank conflicts"
