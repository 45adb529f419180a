"""How a block of the backward kernel divides its work between two consumers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import nvdsl as nv

CONSUMERS = 2
ROWS = 64  # of a consumer's accumulators
CHUNK = 8  # 16-bit elements that a thread moves at once
RUN = 4  # and f32 ones
_JOB_STEPS, _FOLDED_JOB_STEPS = 2, 6  # the time that a job takes beyond its steps
_LAG_BYTES = 4_500_000  # of further sums, which cost less than a job lags behind the one before
_SIXTEENTHS = 16


@dataclass(frozen=True)
class BackwardTiling:
    """A block holds `keys` keys and values, and meets `queries` queries at a time.

    Tiles are `columns` wide. Up to 128, each consumer has its own 64 keys. Wider gradients would
    not fit its registers, so both then have the same keys, and half of the columns each.
    """

    columns: int
    queries: int

    @property
    def is_wide(self) -> bool:
        return self.columns > 128

    @property
    def keys(self) -> int:
        return ROWS if self.is_wide else CONSUMERS * ROWS

    @property
    def share(self) -> tuple[int, int]:
        """The columns and queries of a consumer's share of dQ, which it computes transposed."""
        if self.columns == ROWS:
            return ROWS, self.queries // CONSUMERS
        return self.columns // CONSUMERS, self.queries

    def share_corner(self, consumer: nv.Integer) -> tuple[nv.Integer, nv.Integer]:
        columns, queries = self.share
        return (0, consumer * queries) if self.columns == ROWS else (consumer * columns, 0)

    @property
    def share_runs(self) -> int:
        """How many runs of a share each thread holds."""
        return self.share[0] * self.share[1] // (RUN * nv.WARP_GROUP_SIZE)


@cache
def choose(d: int, is_long: bool, has_mask: bool, has_softcap: bool) -> BackwardTiling:
    """A mask and a soft cap each take registers."""
    if d > 128:
        return BackwardTiling(256, 32 if has_mask else 48)
    if d <= 64:
        return BackwardTiling(64, 64 if has_mask else 96 if has_softcap else 128)
    if has_mask:
        return BackwardTiling(128, 48)
    return BackwardTiling(128, 64 if has_softcap or not is_long else 80)


def heads_per_job(
    group: int, tiles: int, steps: int, is_even: bool, must_fold: bool, blocks: int
) -> int:
    """How many of the `group` heads that share their keys one job serves.

    With one head each there would be `tiles` jobs of up to `steps` steps. Longer jobs spare the
    sum of their parts of dK and dV, but may be too few to keep the blocks busy.
    """

    def cost(heads: int) -> float:
        jobs, longest = tiles // heads, heads * steps
        overhead = _JOB_STEPS if heads == group and not must_fold else _FOLDED_JOB_STEPS
        if is_even:
            return nv.cdiv(jobs, blocks) * (longest + overhead)
        return max(jobs / blocks * (longest / 2 + overhead), longest + overhead)

    return min((heads for heads in range(group, 0, -1) if group % heads == 0), key=cost)


def units_together(key_tiles: int, is_triangular: bool, blocks: int) -> int:
    """How many units' jobs alternate, given a typical sequence's tiles of keys.

    More of them part each job further from the one that it follows, so that it waits less, but
    fill L2 with their queries. Those of a long, triangular problem are half as long, and need more.
    """
    return nv.cdiv((4 if is_triangular else 2) * blocks, key_tiles)


def stagger(key_tiles: int, steps: int, at_once: int, sum_bytes: int, is_even: bool) -> int | None:
    """How far apart a unit's jobs start, of which `at_once` run together: see `Deal`.

    It takes a second set of sums, so it is None unless the jobs' waits would cost more. Under a
    causal mask, shorter jobs make up for half of those.
    """
    waits = min(key_tiles, at_once) - 1
    if sum_bytes * (1 if is_even else 2) >= waits * _LAG_BYTES:
        return None
    return min(_SIXTEENTHS, _SIXTEENTHS * steps // key_tiles)  # a step is distance enough
