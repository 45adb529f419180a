"""Deal tiles of queries to persistent blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import nvdsl as nv


class Work(NamedTuple):
    """A block's tile of queries, from row `top` on. They see the first `keys` keys."""

    batch: Any
    head: Any
    top: Any
    keys: Any


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """Of numbers that are not negative, which need no correction towards the floor."""
    quotient, rest = divmod(a.astype(nv.u32), b.astype(nv.u32))
    return quotient.astype(nv.i32), rest.astype(nv.i32)


class Schedule(nv.Scheduler):
    """`for work in schedule` gives a block its tiles. Make it in the host function.

    Jobs go head by head, so the blocks share a few heads' keys and values in L2. All jobs are
    equally long: under a causal mask, a job is a late tile of a head and then an early one.
    """

    def __init__(self, out: Any, keys: Any, rows: int, blocks: int, causal: bool) -> None:
        self._batches, self._heads, queries = (n.astype(nv.i32) for n in out.shape[:3])
        self._keys, self._rows, self._causal = keys.astype(nv.i32), rows, causal
        self._tiles = nv.cdiv(queries, rows)
        self._jobs_of_a_head = nv.cdiv(self._tiles, 2) if causal else self._tiles
        super().__init__(self._batches * self._heads * self._jobs_of_a_head, blocks)

    def matrix_of(self, array: Any, work: Work) -> tuple[Any, Any]:
        """The batch and head of `array` that serve `work`, where it has fewer than the output."""
        batches, heads = (n.astype(nv.i32) for n in array.shape[:2])
        group = _divmod(self._heads, heads)[0]
        return nv.minimum(work.batch, batches - 1), _divmod(work.head, group)[0]

    def trace_loop(self, body: Callable[[Work], Any], stopped: Any = None) -> None:
        def run_job(job: Any) -> None:
            matrix, number = _divmod(job, self._jobs_of_a_head)
            batch, head = _divmod(matrix, self._heads)

            def run_tile(tile: Any) -> None:
                top = tile * self._rows
                keys = nv.minimum(self._keys, top + self._rows) if self._causal else self._keys
                body(Work(batch, head, top, keys))

            if not self._causal:
                return run_tile(number)
            # Of an odd number of tiles, the last is as long as a pair, and goes alone.
            late, early = self._tiles - 1 - number, number - self._tiles % 2
            parts = nv.range(nv.where(early < 0, 1, 2))
            parts.trace_loop(lambda part: run_tile(nv.where(part == 0, late, early)), stopped)

        nv.Scheduler.trace_loop(self, run_job, stopped)
