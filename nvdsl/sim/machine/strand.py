"""Strands: threads of one block that run in step.

A strand holds only its active lanes, so handlers never see a mask. At a divergent branch it
forks, and its children meet again at a `Join`. If they cannot, because one waits for what the
other does later, the scheduler lets the early lanes go on alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nvdsl.core.errors import SourceLine
from nvdsl.sim.machine.block import BlockState, Cluster, WarpgroupState
from nvdsl.sim.machine.waiting import GONE, RETRY, Waiter, wake_all
from nvdsl.sim.memory.actors import Kind
from nvdsl.sim.memory.clocks import Team, as_slice
from nvdsl.sim.memory.conflicts import Agent
from nvdsl.sim.values import (
    NDArray,
    Registers,
    Value,
    merge_lanes,
    select_lanes,
    spread,
    uniform,
    varies,
)
from nvdsl.sim.wording import threads_text


@dataclass(eq=False)
class ControlRegion:
    """A branch or a loop."""

    results: list[int]
    first_register: int  # of those that are defined inside
    inputs: list[int] = field(default_factory=list)  # the registers that a fork must narrow
    end: int = 0  # the step at which lanes meet again


@dataclass(eq=False)
class Join:
    """A point of reconvergence."""

    region: ControlRegion
    parent: Strand
    missing: int  # lanes
    arrived: list[Strand] = field(default_factory=list)
    gone_on: list[tuple[NDArray, int]] = field(default_factory=list)  # threads, and when

    def resume(self) -> Strand:
        """The lanes that have arrived, as one strand that stands after the region."""
        parent, arrived, self.arrived = self.parent, self.arrived, []
        if sum(child.size for child in arrived) < parent.size:
            threads = np.sort(np.concatenate([child.threads for child in arrived]))
            self.gone_on.append((threads, parent.grid.time.tick()))
            parent = parent.narrow(np.searchsorted(parent.threads, threads))
        parent.take_registers(arrived, self.region.results)
        for child in arrived:
            child.registers.clear()
        parent.pc = self.region.end + 1
        return parent

    def count_off(self, lanes: int) -> None:
        self.missing -= lanes
        joins = self.parent.queues.joins
        if self.missing and self.arrived:
            joins[self] = None
        elif self.arrived:
            joins.pop(self, None)
            self.resume().wake()


@dataclass(eq=False)
class Queues:
    """The strands of one cluster that are not running."""

    cluster: Cluster
    ready: list[Strand] = field(default_factory=list)
    blocked: dict[Strand, None] = field(default_factory=dict)
    spinning: list[Waiter] = field(default_factory=list)  # blocked too, but free to try again
    gathering: list[Waiter] = field(default_factory=list)  # blocked until other lanes come
    joins: dict[Join, None] = field(default_factory=dict)  # at which some lanes wait for the rest


class Strand:
    def __init__(
        self,
        queues: Queues,
        block: BlockState,
        threads: NDArray,
        registers: Registers,
        pc: int = 0,
        join: Join | None = None,
    ) -> None:
        self.queues, self.cluster, self.block = queues, queues.cluster, block
        self.grid, self.model = self.cluster.grid, self.cluster.model
        self.threads = threads  # sorted numbers within the block
        self.size = len(threads)
        self.registers = registers
        self.pc = pc
        self.join = join
        self.explain_wait: Callable[[], str] | None = None
        self.line: SourceLine | None = None  # at which it last stopped
        self.polled: tuple[SourceLine | None, Callable[[], str]] | None = None  # in vain
        self.iterations = 0  # of `while` loops
        self.seen_changes = -1  # of the launch, at its last iteration of a `while` loop
        self.idle = 0  # iterations since then
        self.patience = 0  # how many of those make the loop endless
        self.polls = False  # the loop watches memory

    @cached_property
    def columns(self) -> slice | NDArray:
        """Indexes this strand's lanes in an array over the block's threads."""
        return as_slice(self.threads)

    @cached_property
    def warps(self) -> NDArray:
        return self.threads >> 5

    @cached_property
    def team(self) -> Team:
        return self.model.team(self.actors(Kind.THREAD))

    @cached_property
    def agent(self) -> Agent:
        return Agent(self.team, self.team.threads)

    @cached_property
    def warpgroup(self) -> WarpgroupState:
        return self.block.warpgroups[self.threads[0] >> 7]

    @cached_property
    def has_whole_warps(self) -> bool:
        beyond_the_block = max((int(self.threads[-1]) | 31) + 1 - self.block.size, 0)
        return self.size == 32 * len(self.team.warps) - beyond_the_block

    def actors(self, kind: Kind) -> NDArray:
        return self.threads + self.block.first_actor(kind)

    def team_of(self, lanes: int | NDArray) -> Team:
        chosen = slice(lanes, lanes + 1) if isinstance(lanes, int) else lanes
        return self.model.subteam(self.team, chosen)

    def who(self, lane: int | None = None) -> str:
        threads = self.threads if lane is None else self.threads[lane : lane + 1]
        return self.grid.who(self.block.id, threads)

    def lanes_where(self, predicate: Value) -> NDArray:
        if varies(predicate):
            return np.flatnonzero(predicate)
        return np.arange(self.size if predicate else 0)

    def each_lane(self, predicate: Value, *values: Value) -> Iterator[tuple[int, list[int]]]:
        """Each lane in which `predicate` holds, with its `values` as Python integers."""
        for lane in self.lanes_where(predicate).tolist():
            yield lane, [int(value[lane] if varies(value) else value) for value in values]

    def narrow(self, lanes: NDArray, registers: Iterable[int] | None = None) -> Strand:
        """A strand of some lanes, in which `registers`, or all of them, are valid."""
        values = self.registers.copy()
        for register in range(len(values)) if registers is None else registers:
            values[register] = select_lanes(values[register], lanes, self.size)
        return Strand(self.queues, self.block, self.threads[lanes], values, self.pc, self.join)

    def take_registers(self, parts: list[Strand], registers: Iterable[int]) -> None:
        """Fill `registers` from `parts`, which together have this strand's lanes."""
        places = None
        for register in registers:
            places = places or [np.searchsorted(self.threads, part.threads) for part in parts]
            values = [part.registers[register] for part in parts]
            self.registers[register] = merge_lanes(values, places, self.size)

    def fork(self, region: ControlRegion, condition: NDArray, if_true: int, if_false: int) -> int:
        """Send the lanes to two steps of `region`."""
        join = self.join
        if join is None or join.region is not region:
            join = Join(region, self, self.size)
        for pc, chosen in ((if_true, condition), (if_false, ~condition)):
            inputs = region.results if pc == region.end else region.inputs
            child = self.narrow(chosen.nonzero()[0], inputs)
            child.pc, child.join = pc, join
            child.wake()
        return GONE

    def rejoin(self, join: Join) -> int:
        join.arrived.append(self)
        join.count_off(self.size)
        return GONE

    def joins(self) -> Iterator[Join]:
        """Those that lie ahead, the innermost first."""
        join = self.join
        while join is not None:
            yield join
            join = join.parent.join

    def _leave_joins(self, kept: Join | None) -> None:
        """Stop heading for the joins inside `kept`, and take the registers that they would add."""
        while self.join is not None and self.join is not kept:
            join, parent = self.join, self.join.parent
            lanes = np.searchsorted(parent.threads, self.threads)
            for register in set(range(join.region.first_register)) - set(join.region.inputs):
                self.registers[register] = select_lanes(
                    parent.registers[register], lanes, parent.size
                )
            self.join = parent.join
            join.count_off(self.size)

    def split_by(self, pc: int, *values: Value) -> int:
        """Run step `pc` again, in strands whose lanes agree on the first value that varies."""
        key = spread(next(value for value in values if varies(uniform(value))), self.size)
        self.pc = pc
        for distinct in np.unique(key):
            self.narrow((key == distinct).nonzero()[0]).wake()
        return GONE

    def gathering(self) -> list[Strand]:
        """The strands of this block that wait for other lanes."""
        queues = self.queues
        return [s for s in queues.blocked if s.block is self.block and s in queues.gathering]

    def gather(self, pc: int, needed: NDArray, what: str) -> int | None:
        """Wait at step `pc` until the `needed` threads that still run are all in one strand."""
        absent = np.setdiff1d(needed[self.block.running[needed]], self.threads)
        if not len(absent):
            return None
        for other in self.gathering():
            if other.pc == pc and np.isin(other.threads, absent).any():
                return self._merge(other)
        self.wait(
            self.queues.gathering,
            lambda: f"at {what}, which {threads_text(absent)} must also reach",
        )
        return RETRY

    def _merge(self, other: Strand) -> int:
        self.queues.gathering.remove(other)
        del self.queues.blocked[other]
        theirs = set(other.joins())
        common = next((join for join in self.joins() if join in theirs), None)
        self._leave_joins(common)
        other._leave_joins(common)
        threads = np.union1d(self.threads, other.threads)
        merged = Strand(self.queues, self.block, threads, self.registers.copy(), other.pc, common)
        merged.take_registers([self, other], range(len(self.registers)))
        merged.wake()
        return GONE

    def wait(self, queue: list[Waiter], explain: Callable[[], str]) -> None:
        """Sleep in `queue`. In a deadlock report, `explain()` follows the word "waits"."""
        queue.append(self)
        self.explain_wait = explain
        self.queues.blocked[self] = None

    def wake(self) -> None:
        self.queues.blocked.pop(self, None)
        self.queues.ready.append(self)

    def exit(self) -> None:
        block = self.block
        block.running[self.columns] = False
        block.live -= self.size
        self.registers.clear()
        for barrier in block.barriers.values():
            barrier.complete_if_full()
        wake_all(self.queues.gathering)
        self.cluster.barrier.complete_if_full()


Step = Callable[[Strand, Registers], int | None]
