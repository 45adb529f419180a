"""Strands: threads of one block that run in step.

A strand holds only its active lanes, so handlers never see a mask. At a divergent branch it
forks, and its children meet again at a `Join`. If they cannot, because one waits for what the
other does later, the scheduler lets the early lanes go on alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from nvdsl.core.errors import SourceLine
from nvdsl.sim.memory.clocks import Agent, Kind
from nvdsl.sim.reports import threads_text
from nvdsl.sim.values import Array, merge_lanes, select_lanes, spread, uniform, varies

if TYPE_CHECKING:
    from nvdsl.sim.machine.block import Block, Warpgroup

# What a step returns to give up the processor. Whoever wakes the strand resumes it...
RETRY = -1  # at the same step
PAUSE = -2  # at the next step
GONE = -3  # never: it has exited, or other strands have taken over its lanes


def _as_slice(numbers: Array) -> Any:
    """Sorted, distinct `numbers` as the cheapest index."""
    first, last = int(numbers[0]), int(numbers[-1])
    return slice(first, last + 1) if last - first + 1 == len(numbers) else numbers


@dataclass(eq=False)
class Region:
    """A branch or a loop."""

    results: list[int]
    inputs: list[int] = field(default_factory=list)  # the registers that a fork must narrow
    end: int = 0  # the step at which lanes meet again


@dataclass(eq=False)
class Join:
    region: Region
    parent: Strand
    missing: int  # lanes
    arrived: list[Strand] = field(default_factory=list)

    def resume(self) -> Strand:
        """The lanes that have arrived, as one strand that stands after the region."""
        parent, arrived, self.arrived = self.parent, self.arrived, []
        if sum(child.size for child in arrived) < parent.size:
            threads = np.sort(np.concatenate([child.threads for child in arrived]))
            parent = parent.narrow(np.searchsorted(parent.threads, threads))
        parent.take_registers(arrived, self.region.results)
        for child in arrived:
            child.registers.clear()
        parent.pc = self.region.end + 1
        return parent


class Strand:
    def __init__(
        self, block: Block, threads: Array, registers: list[Any], pc: int, join: Join | None
    ) -> None:
        self.block = block
        self.cluster = block.cluster
        self.threads = threads  # sorted numbers within the block
        self.size = len(threads)
        self.registers = registers
        self.pc = pc
        self.join = join
        self.explain_wait: Callable[[], str] | None = None
        self.line: SourceLine | None = None  # at which it last stopped
        self.polled: tuple[SourceLine | None, Callable[[], str]] | None = None  # in vain
        self.turns = 0  # of `while` loops
        self.seen_changes = -1  # of the launch, at its last turn of a `while` loop
        self.patience = 0  # turns left, while nothing changes, before the loop counts as endless

    @cached_property
    def columns(self) -> Any:
        """Indexes this strand's lanes in an array over the block's threads."""
        return _as_slice(self.threads)

    @cached_property
    def warps(self) -> Array:
        return self.threads >> 5

    @cached_property
    def actors(self) -> Array:
        return self.block.actor(Kind.THREAD, self.threads)  # type: ignore[no-any-return]

    @cached_property
    def lane_rows(self) -> Array:
        """Each lane's row in the cluster's clocks."""
        return self.warps + self.block.first_row

    @cached_property
    def clock_rows(self) -> Any:
        return _as_slice(self.lane_rows if self.size == 1 else np.unique(self.lane_rows))

    @cached_property
    def agent(self) -> Agent:
        table = self.cluster.clocks.table
        starts = self.lane_rows * table.shape[1]
        return Agent(self, self.actors, self.actors, table.reshape(-1), starts, self.warps)

    @cached_property
    def warpgroup(self) -> Warpgroup:
        return self.block.warpgroups[self.threads[0] >> 7]

    @cached_property
    def has_whole_warps(self) -> bool:
        return self.size == np.isin(np.arange(self.block.size) >> 5, self.warps).sum()

    def async_agent(self, actor: int, lane: int) -> Agent:
        """A copy that one lane starts in the async proxy."""
        clock = self.cluster.clocks.table[self.lane_rows[lane]]
        return Agent(self, actor, self.actors[lane], clock, 0)

    def lanes_where(self, predicate: Any) -> Array:
        if varies(predicate):
            return predicate.nonzero()[0]  # type: ignore[no-any-return]
        return np.arange(self.size if predicate else 0)

    def each_lane(self, predicate: Any, *values: Any) -> Iterator[tuple[int, list[int]]]:
        """Each lane in which `predicate` holds, with its `values` as Python integers."""
        for lane in self.lanes_where(predicate).tolist():
            yield lane, [int(value[lane] if varies(value) else value) for value in values]

    def narrow(self, lanes: Array, registers: Iterable[int] | None = None) -> Strand:
        """A strand of some lanes, in which `registers`, or all of them, are valid."""
        values = self.registers.copy()
        for register in range(len(values)) if registers is None else registers:
            values[register] = select_lanes(values[register], lanes, self.size)
        return Strand(self.block, self.threads[lanes], values, self.pc, self.join)

    def take_registers(self, parts: list[Strand], registers: Iterable[int]) -> None:
        """Fill `registers` from `parts`, which together have this strand's lanes."""
        places = None
        for register in registers:
            places = places or [np.searchsorted(self.threads, part.threads) for part in parts]
            values = [part.registers[register] for part in parts]
            self.registers[register] = merge_lanes(values, places, self.size)

    def fork(self, region: Region, condition: Array, if_true: int, if_false: int) -> int:
        """Send the lanes to two steps of `region`."""
        join = self.join
        if join is None or join.region is not region:
            join = Join(region, self, self.size)
        for pc, chosen in ((if_true, condition), (if_false, ~condition)):
            inputs = region.results if pc == region.end else region.inputs
            child = self.narrow(chosen.nonzero()[0], inputs)
            child.pc, child.join = pc, join
            self.cluster.wake(child)
        return GONE

    def rejoin(self, join: Join) -> int:
        join.arrived.append(self)
        join.missing -= self.size
        if join.missing:
            self.cluster.joins[join] = None
        else:
            self.cluster.joins.pop(join, None)
            self.cluster.wake(join.resume())
        return GONE

    def split_by(self, pc: int, *values: Any) -> int:
        """Run step `pc` again, in strands whose lanes agree on the first value that varies."""
        key = spread(next(value for value in values if varies(uniform(value))), self.size)
        self.pc = pc
        for distinct in np.unique(key):
            self.cluster.wake(self.narrow((key == distinct).nonzero()[0]))
        return GONE

    def gather(self, pc: int, needed: Array, what: str) -> int | None:
        """Wait at step `pc` until the `needed` threads that still run are all in one strand."""
        absent = np.setdiff1d(needed[self.block.running[needed]], self.threads)
        if not len(absent):
            return None
        waiting = self.block.gathering
        for other in waiting:
            if other.pc == pc and other.join is self.join and np.isin(other.threads, absent).any():
                waiting.remove(other)
                del self.cluster.blocked[other]
                threads = np.union1d(self.threads, other.threads)
                merged = Strand(self.block, threads, self.registers.copy(), pc, self.join)
                merged.take_registers([self, other], range(len(self.registers)))
                self.cluster.wake(merged)
                return GONE
        self.wait(waiting, lambda: f"at {what}, which {threads_text(absent)} must also reach")
        return RETRY

    def wait(self, queue: list[Strand], explain: Callable[[], str]) -> None:
        """Sleep in `queue`. In a deadlock report, `explain()` follows the word "waits"."""
        queue.append(self)
        self.explain_wait = explain
        self.cluster.blocked[self] = None
