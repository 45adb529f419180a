"""Pipelined loops: their rings, the copies that run ahead, and the waits of those who read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlir import ir

from nvdsl.compose.pipeline import Pipeline
from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import WARPGROUP_SIZE
from nvdsl.emit import wgmma as instructions
from nvdsl.emit.context import source_line
from nvdsl.emit.ops import only_if, value
from nvdsl.hw.threads import elect, sync_block
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.functions import minimum
from nvdsl.lang.values.memory import local
from nvdsl.lang.values.number import Number, cast, where
from nvdsl.tile import transfers
from nvdsl.tile.dependence import BOUNDS, Slice, body_of, terminator
from nvdsl.tile.plan import Loop, Plan, Ring, Turn
from nvdsl.tile.steps import STAGES, Site, Step, written_before
from nvdsl.wgmma import wait_wgmma

_NO_UNROLL = "#llvm.loop_annotation<unroll = <disable = true>>"


def following(op: Any) -> Any:
    return ir.InsertionPoint.after(op).ref_operation


class Fetcher:
    """Writes both ends of every ring. `leader` is the one thread that issues TMA loads."""

    def __init__(self, plan: Plan, maps: transfers.TensorMaps) -> None:
        self.plan, self.maps = plan, maps
        self.leader: Any = None
        self._turns = {site.step: turn for turn in plan.turns for site in turn.copies}
        self._by_tma = {step for step in self._turns if self._suits_tma(step)}
        crew = WARPGROUP_SIZE if plan.specialise else plan.recording.threads
        self.threads = 1 if len(self._by_tma) == len(self._turns) else crew
        self._blocks = current_kernel("a pipelined loop").cluster_size
        self._multicast = {
            site.step
            for turn in plan.turns
            for site in turn.copies
            if self.threads == 1 < self._blocks
            and self._suits_tma(site.step, self._blocks)
            and plan.is_same_in_cluster(site, turn.ring)
        }

    def _suits_tma(self, step: Step, blocks: int = 1) -> bool:
        suits = transfers.suits_tma(step.sources[0], step.target, storing=False, blocks=blocks)
        return suits and self.plan.may_use_tma(step)

    def _is_multicast(self, ring: Ring) -> bool:
        return any(site.step in self._multicast for turn in ring.turns for site in turn.copies)

    def create_rings(self, anchor: Any) -> None:
        for ring in self.plan.rings:
            readers = [site.step for turn in ring.turns for site in turn.readers]
            with written_before(anchor, ring.location, f"barriers for {ring}"):
                ring.pipeline = Pipeline(
                    ring.stages,
                    consumers=self.plan.recording.warpgroups,
                    producers=self.threads,
                    multicast=self._is_multicast(ring),
                    release_by="warpgroup" if all(s.kind == "gemm" for s in readers) else "warp",
                    cp_async=self.threads > 1,
                    name="+".join(map(str, ring.buffers)),
                )

    @contextmanager
    def _only_producers(self) -> Iterator[None]:
        with only_if(self.leader if self.threads == 1 else None):
            if self.threads == 1:
                _set_title(ir.InsertionPoint.current.block.owner, "one thread")
            yield

    def write_producer(self, consumers: Any) -> None:
        """In the producer's role: the consumers' code, without all that its copies do not need."""
        self.leader = elect()
        with self._only_producers():
            clone = consumers.clone().operation
        self._keep_copies(clone, set(self._turns))
        self._write_copies(clone)
        for op in list(body_of(clone).operations)[:-1]:
            op.move_before(clone)
        clone.erase()

    def drain(self, anchor: Any) -> None:
        """A block must not exit while its peers' consumers still signal it."""
        for ring in filter(self._is_multicast, self.plan.rings):
            with written_before(anchor, ring.location, f"drain {ring}"), self._only_producers():
                ring.pipeline.drain()

    def _keep_copies(self, clone: Any, steps: set[Step]) -> Slice:
        roots = [site.op for site in self.plan.recording.sites(clone) if site.step in steps]
        needed = Slice(roots, clone)
        needed.ops[clone] = None
        needed.erase_the_rest()
        return needed

    def _write_copies(self, clone: Any) -> None:
        stages: dict[Turn, Any] = {}
        for site in self.plan.recording.sites(clone):
            turn, place = self._turns[site.step], (site.op, site.op.location)
            if site.step is turn.copies[0].step:
                with written_before(*place, f"acquire {turn.ring}"):
                    stages[turn] = turn.ring.pipeline.acquire()
            self._write_copy(site, stages[turn])
            if site.step is turn.copies[-1].step:
                with written_before(*place, f"commit {turn.ring}"):
                    turn.ring.pipeline.commit(stages[turn])
            site.op.erase()

    def _write_copy(self, site: Site, stage: Any) -> None:
        target, (source,), _ = site.step.operands_at(site.op)
        blocks = self._blocks if site.step in self._multicast else 1
        way = "cp.async" if transfers.is_plain(source, target) else "threads"
        if site.step in self._by_tma:
            way = "TMA" if blocks == 1 else f"TMA, multicast to {blocks} blocks"
        with written_before(site.op, site.op.location, f"copy {source} -> {target} ({way})"):
            tile = target.part_of(target.buffer.storage[stage.index])
            if way == "cp.async":
                transfers.start_by_threads(source, tile, self.threads)
            elif way == "threads":
                transfers.move_by_threads(source, tile, self.threads)
            else:
                tma = self.maps.get(source, tile.shape, tile.swizzle, blocks)
                with only_if(None if self.threads == 1 else self.leader):
                    tma.load(tile, stage.barrier, at=source.tma_corner())
                stage.nbytes += where(self.threads == 1 or self.leader, tile.nbytes, 0)

    def clone_ahead(self, loop: Loop) -> Any:
        """A copy of the loop, set before it, that does nothing but its copies."""
        with ir.InsertionPoint(loop.op):
            clone = loop.op.clone().operation
        del clone.attributes[STAGES]
        needed = self._keep_copies(clone, {site.step for site in loop.copies})
        for at, carried in enumerate(list(body_of(clone).arguments)[1:]):
            if ir.Value(carried) not in needed.values:
                with ir.InsertionPoint(clone):
                    clone.operands[BOUNDS + at] = value("ub.poison", carried.type)
            elif not isinstance(carried, Number) or carried.length:
                raise TraceError(
                    "this loop cannot be pipelined: a copy depends on an array or a fragment that "
                    "changes from one iteration to the next; carry an index instead",
                    source_line(loop.op.location),
                )
        return clone

    def run_ahead(self, loop: Loop, clone: Any) -> None:
        """Without a producer: fill the ring before the loop, and a stage after each iteration."""
        distance = loop.stages - bool(loop.in_flight)
        count, counter = loop.op.operands[1], body_of(loop.op).arguments[0]
        first_values = list(clone.operands)[BOUNDS:]
        # What the copies carry is ahead of what the loop carries, so it is kept apart.
        with written_before(loop.op, loop.op.location):
            cells = {
                at: local((), x.dtype)
                for at, x in enumerate(first_values)
                if not _is_poison(x) and isinstance(x, Number)
            }
            for at, cell in cells.items():
                cell[()] = first_values[at]
            if not all(self.plan.may_use_tma(site.step) for site in loop.copies):
                sync_block()

        def fetch(start: Any, stop: Any, title: str) -> None:
            bounds = [cast(x, count.dtype) for x in (start, minimum(stop, count))]
            with self._only_producers():
                carried = {at: cell[()] for at, cell in cells.items()}
                part = clone.clone().operation
                for at, cell in cells.items():
                    part.operands[BOUNDS + at] = carried[at]
                    cell[()] = part.results[at]
            part.operands[0], part.operands[1] = bounds
            _set_title(part, title)
            part.attributes["loop_annotation"] = ir.Attribute.parse(_NO_UNROLL)
            self._write_copies(part)

        with ir.InsertionPoint(loop.op):
            fetch(0, distance, f"fetch the first {distance}")
        with ir.InsertionPoint(terminator(loop.op)):
            fetch(counter + distance, counter + distance + 1, f"fetch {distance} ahead")
        clone.erase()

    def write_consumer(self, loop: Loop) -> None:
        """Wait for each stage before its first reader, and release it after its last."""
        for turn in loop.turns:
            with written_before(turn.first, turn.first.location, f"wait for {turn.ring}"):
                turn.index = turn.ring.pipeline.wait()
            if not loop.in_flight:
                last = turn.last
                with written_before(following(last), last.location, f"release {turn.ring}"):
                    if any(site.step.kind == "raw" for site in turn.readers):
                        wait_wgmma()
                    turn.ring.pipeline.release()
        if loop.in_flight:
            self._overlap(loop)

    def _overlap(self, loop: Loop) -> None:
        """Each iteration ends once the multiplies of the one before it have."""
        op, rings = loop.op, [turn.ring for turn in loop.turns]
        count, counter = op.operands[1], body_of(op).arguments[0]
        released = "".join(f", release {ring}" for ring in rings)

        def release(has_run: Any) -> None:
            for ring in rings:
                with only_if(has_run):
                    ring.pipeline.release()

        with written_before(op, op.location):
            for at in loop.accumulators:
                op.operands[BOUNDS + at] = instructions.pin(op.operands[BOUNDS + at])
        with written_before(terminator(op), op.location, f"finish the previous gemm{released}"):
            wait_wgmma(len(loop.in_flight))
            release(counter > 0)
        with written_before(following(op), op.location, f"finish the last gemm{released}"):
            wait_wgmma()
            for at in loop.accumulators:
                pinned = instructions.pin(op.results[at])
                op.results[at].replace_all_uses_except(pinned, pinned.owner.operation)
            release(count > 0)


def _set_title(op: Any, title: str) -> None:
    """Name a loop or a branch for the tree view."""
    op.attributes["nvdsl.title"] = ir.StringAttr.get(title)


def _is_poison(item: Any) -> bool:
    return getattr(item.owner, "name", None) == "ub.poison"
