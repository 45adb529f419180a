"""What to run ahead and what to guard, decided from what each step reads and writes."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NoReturn

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import defining_op
from nvdsl.lang.trace import current_kernel
from nvdsl.tile import dependence
from nvdsl.tile.aliases import Aliases
from nvdsl.tile.buffers import Buffer, SharedTile
from nvdsl.tile.dependence import LOADS, LOOPS, Slice, ancestors, body_of, is_inside, terminator
from nvdsl.tile.regions import Region
from nvdsl.tile.signals import Signals
from nvdsl.tile.steps import STAGES, Recording, Site, Step, is_placeholder, values_in

_FIRST_CARRIED = 1  # a loop's first argument is its counter


@dataclass(eq=False)
class Ring:
    """Buffers that are filled and released together, and the barriers of their stages."""

    buffers: list[Buffer]
    stages: int
    location: Any
    turns: list[Turn] = field(default_factory=list)
    pipeline: Any = None

    def __str__(self) -> str:
        return ", ".join(map(str, self.buffers))


@dataclass(eq=False)
class Turn:
    """One place in a loop's body where a ring's stage is filled, read and given back."""

    loop: Loop
    copies: list[Site]
    readers: list[Site]
    first: Any  # the statements, beside the copies, that hold the first and the last reader
    last: Any
    ring: Any = None
    index: Any = None  # the stage that the readers use


@dataclass(eq=False)
class Loop:
    op: Any
    stages: int
    turns: list[Turn] = field(default_factory=list)
    # Multiplies that stay in flight into the next iteration, and the carried values they add to.
    in_flight: list[Step] = field(default_factory=list)
    accumulators: list[int] = field(default_factory=list)

    @property
    def copies(self) -> list[Site]:
        return [site for turn in self.turns for site in turn.copies]


def _line(op: Any) -> str:
    line = source_line(op.location)
    return "another line" if line is None else f"line {line.number}"


def _refuse(site: Site, reason: str) -> NoReturn:
    raise TraceError(f"this copy cannot be pipelined: {reason}", site.line)


def _tiles(*items: Any) -> list[SharedTile]:
    return [item for item in items if isinstance(item, SharedTile)]


def regions_of(site: Site) -> list[Region]:
    return [x for x in (site.step.target, *site.step.sources) if isinstance(x, Region)]


def _global_regions(site: Site) -> list[Region]:
    return [x for x in regions_of(site) if not (x.base.is_shared or x.base.is_local)]


def _innermost_loop(op: Any) -> Any:
    return next((parent for parent in ancestors(op) if parent.name in LOOPS), None)


def _statement(op: Any, block: Any) -> Any:
    """The op of `block` that is or holds `op`, or None."""
    return next((x for x in (op, *ancestors(op)) if x.parent and x.block == block), None)


class Plan:
    """The decisions for the steps after `start`, in the launch or in its consumers' role."""

    def __init__(self, recording: Recording, start: ir.Operation, specialise: bool) -> None:
        root = start.parent
        self.recording, self.specialise = recording, specialise
        self._kernel = current_kernel("a tile kernel")
        self.launch = self._kernel.body.owner.operation
        self._role_test = defining_op(root.operands[0]) if specialise else None
        self.sites = recording.sites(root)
        self.uses: dict[Buffer, list[Site]] = defaultdict(list)
        for site in self.sites:
            for buffer in {tile.buffer: 0 for tile in _tiles(site.step.target, *site.step.sources)}:
                self.uses[buffer].append(site)
            self._check(site)
        signals, self._aliases = Signals(start), Aliases(self.launch)
        self._signals = signals
        exposed = [site for site in self.sites if _global_regions(site)]
        # The steps on arrays that a flag may guard, and those that one may announce.
        self.guarded = {site.step for site in exposed if signals.acquires_before(site.op)}
        self.announced = {site.step for site in exposed if signals.releases_after(site.op)}
        self._survey_arrays(root)
        self._aliases.refuse_races(self.sites, between_blocks=not signals.waits_for_others)
        for buffer, sites in self.uses.items():
            buffer.column_major = buffer.can_be_column_major() and _wants_columns(buffer, sites)
        self.loops = [
            self._plan_loop(op) for op in nested_ops(root, "scf.for") if STAGES in op.attributes
        ]
        if any(self._must_stay(copy, loop) for loop in self.loops for copy in loop.copies):
            self.loops = []  # all of them, since loops may share their tiles
        self.turns = [turn for loop in self.loops for turn in loop.turns]
        self.rings = self._plan_rings()
        self.staged = {buffer: ring for ring in self.rings for buffer in ring.buffers}

    def _picks_role(self, op: Any) -> bool:
        return self._role_test is not None and op == self._role_test

    def _check(self, site: Site) -> None:
        step, op = site.step, site.op
        if step.kind == "gemm" and not list(op.result.uses):
            raise TraceError(
                "this product is never used. tile.gemm returns the sum and leaves its accumulator "
                "as it was, so write acc = tile.gemm(a, b, acc)",
                site.line,
            )
        if step.kind == "copy" and _overlap(step.sources[0], step.target):
            raise TraceError(
                "this copy reads and writes the same memory; go through tile.load", site.line
            )
        if step.is_collective:
            needed = Slice(
                [op],
                self.launch,
                operands=values_in(regions_of(site)),
                is_given=lambda x: is_placeholder(x) or self._picks_role(x),
            )
            if culprit := needed.find(dependence.differs_by_thread):
                raise TraceError(
                    "all threads must do a tile operation together and at one place, but this one "
                    f"depends on the thread's id, through {_line(culprit)}",
                    site.line,
                )

    def _survey_arrays(self, root: Any) -> None:
        self.writers: dict[Any, list[Any]] = defaultdict(list)  # ops, by allocation
        self._stores: dict[Any, list[Site]] = defaultdict(list)
        used: set[Any] = set()  # other than by a tile operation's store
        self._mapped: set[ir.Value] = set()  # used by the kernel's own TMA
        for op in nested_ops(root):
            for array, writes in () if is_placeholder(op) else dependence.accesses(op):
                used.add(array)
                self.writers[array] += [op] * writes
                if any("tensormap" in str(operand.type) for operand in op.operands):
                    self._mapped.add(array)
        for site in self.sites:
            for array in _arrays(site.step.target):
                self.writers[array].append(site.op)
                self._stores[array].append(site)
            used.update(*map(_arrays, site.step.sources))
        written = {array for array, ops in self.writers.items() if ops}
        aliases = self._aliases
        aliases.watch(used | written, written)
        self._ordered = used & written
        self._ordered |= used & aliases.of(written) | written & aliases.of(used | written)
        self._mapped |= aliases.of(self._mapped)

    def is_ordered(self, item: Any) -> bool:
        """Whether the kernel both writes and otherwise uses an array, so that threads must meet."""
        return not self._ordered.isdisjoint(_arrays(item))

    def may_use_tma(self, step: Step) -> bool:
        """Whether no thread's write to the copy's array has to be seen by TMA."""
        source = step.sources[0]
        is_guarded_load = step in self.guarded and isinstance(source, Region)
        return not (is_guarded_load or self.is_ordered(source) or self.is_ordered(step.target))

    def is_mapped(self, item: object) -> bool:
        """Whether low-level code reaches the array through a tensor map."""
        return not self._mapped.isdisjoint(_arrays(item))

    def stores_to(self, region: Region) -> list[Site]:
        return [site for array in _arrays(region) for site in self._stores[array]]

    def may_overwrite(self, site: Site) -> bool:
        """Whether an earlier store by a tile operation may still be on its way to this place."""
        return len(self.stores_to(site.step.target)) > 1 or _innermost_loop(site.op) is not None

    def is_exposed(self, buffer: Buffer) -> bool:
        """Whether low-level code may write it."""
        return buffer.is_raw or any(site.step.kind == "write" for site in self.uses[buffer])

    def _plan_loop(self, op: Any) -> Loop:
        loop = Loop(op, op.attributes[STAGES].value)
        inside = [site for site in self.sites if is_inside(site.op, op)]
        for site in inside:
            step = site.step
            is_fetch = step.kind == "copy" and isinstance(step.target, SharedTile)
            if is_fetch and isinstance(step.sources[0], Region) and _innermost_loop(site.op) == op:
                if not step.sources[0].base.is_shared:
                    self._check_source(site, op)
                    loop.turns.append(self._plan_turn(site, loop))
        self._plan_overlap(loop, inside)
        merged: dict[Any, Turn] = {}
        for turn in loop.turns:
            joined = merged.setdefault(None if loop.in_flight else turn.last, turn)
            if joined is not turn:
                joined.copies += turn.copies
                joined.readers += turn.readers
                joined.first = turn.first if _precedes(turn.first, joined.first) else joined.first
        loop.turns = list(merged.values())
        if self._signals.releases_in(op):
            for turn in loop.turns:  # a flag may say that the array has been read
                turn.first = turn.copies[0].op
        return loop

    def _must_stay(self, copy: Site, loop: Loop) -> bool:
        """Whether running ahead would overtake a flag, or a write to an overlapping argument."""
        if copy.step in self.guarded and (self.specialise or self._signals.acquires_in(loop.op)):
            return True
        scope = self.launch if self.specialise else loop.op
        loads = [op for op in Slice([copy.op], scope).ops if op.name in LOADS]
        read = _arrays(copy.step.sources[0]).union(
            *(dependence.allocations(op.operands[0]) for op in loads)
        )
        return self._writer(self._aliases.of(read), scope) is not None

    def _writer(self, arrays: set[Any], scope: Any) -> Any:
        """An op inside `scope` that may write one of `arrays`, or None."""
        return next((op for x in arrays for op in self.writers[x] if is_inside(op, scope)), None)

    def _can_run_ahead(self, op: Any, scope: Any) -> bool:
        if op.name in LOADS:
            return self._writer(dependence.allocations(op.operands[0]), scope) is None
        return dependence.is_pure(op)

    def _check_source(self, site: Site, loop: Any) -> None:
        """Its data and its position must not depend on anything that it would overtake."""
        scope, name = (self.launch, "kernel") if self.specialise else (loop, "loop")
        source = site.step.sources[0]
        if op := self._writer(_arrays(source), scope):
            _refuse(site, f"it would read {source} early, which the {name} writes at {_line(op)}")
        needed = Slice([site.op], scope, is_given=self._picks_role)
        if op := needed.find(lambda op: not self._can_run_ahead(op, scope)):
            _refuse(
                site,
                f"where or whether it copies depends on {_line(op)}, which cannot run ahead. Only "
                f"arithmetic can, and loads from arrays that the {name} does not write",
            )

    def _plan_turn(self, copy: Site, loop: Loop) -> Turn:
        tile, block = copy.step.target, copy.op.block
        buffer, readers, statements = tile.buffer, [], []
        if not tile.is_whole:
            _refuse(copy, f"it fills only part of {buffer}, so a stage would lack the rest")
        for site in self.uses[buffer]:
            if site is copy or not is_inside(site.op, loop.op):
                continue
            statement = _statement(site.op, block)
            if any(written.buffer is buffer for written in _tiles(site.step.target)):
                _refuse(copy, f"{_line(site.op)} writes {buffer} too; use a second tile")
            if statement is None or _precedes(statement, copy.op):
                _refuse(
                    copy,
                    f"{_line(site.op)} may read what an earlier iteration left in {buffer}, "
                    "and that lies in another stage",
                )
            readers.append(site)
            statements.append(statement)
        first, last = (statements[0], statements[-1]) if statements else (copy.op, copy.op)
        if any(site.step.kind == "raw" for site in readers):
            last = block.operations[len(block.operations) - 2].operation
        return Turn(loop, [copy], readers, first, last)

    def _plan_overlap(self, loop: Loop, inside: list[Site]) -> None:
        """Leave the multiplies in flight if all that they do is add to carried accumulators."""
        body = body_of(loop.op)
        products = {site.op: site.step for site in inside if site.step.kind == "gemm"}
        operands = [x for step in products.values() for x in step.sources]
        fetches = {site.step for site in loop.copies}
        written = _tiles(*(site.step.target for site in inside if site.step not in fetches))
        changing = {tile.buffer for tile in written}
        if (
            loop.stages < 2
            or any(site.op.block != body for site in loop.copies)
            or any(not isinstance(x, SharedTile) or x.buffer in changing for x in operands)
            or any(self.is_exposed(x.buffer) for x in operands)
            or any(site.step.kind == "raw" for site in inside)
            or nested_ops(loop.op, "nvvm.wgmma.fence.aligned", "nvgpu.warpgroup.mma")
        ):
            return
        chained, accumulators = 0, []
        for position, item in enumerate(list(body.arguments)[_FIRST_CARRIED:]):
            length = 0
            while (user := _only_user(item)) in products and user.block == body:
                item, length = user.result, length + 1
            end = terminator(loop.op)
            if length and user == end and ir.Value(end.operands[position]) == ir.Value(item):
                chained += length
                accumulators.append(position)
        if chained == len(products):
            loop.in_flight, loop.accumulators = list(products.values()), accumulators

    def _plan_rings(self) -> list[Ring]:
        """Loops that fill the same tiles, one after another, share their stages."""
        rings: dict[Buffer, Ring] = {}
        for turn in self.turns:
            buffers = [site.step.target.buffer for site in turn.copies]
            fresh = Ring(buffers, turn.loop.stages, turn.loop.op.location)
            for site, buffer in zip(turn.copies, buffers, strict=True):
                turn.ring = ring = rings.setdefault(buffer, fresh)
                if (set(ring.buffers), ring.stages) != (set(buffers), fresh.stages):
                    _refuse(
                        site,
                        f"another loop fills {buffer} with other tiles or another number of "
                        "stages; give each loop its own tiles",
                    )
            turn.ring.turns.append(turn)
        for buffer, ring in rings.items():
            covered = {site for turn in ring.turns for site in (*turn.copies, *turn.readers)}
            for site in self.uses[buffer]:
                if site not in covered:
                    copy = next(s for s in ring.turns[0].copies if s.step.target.buffer is buffer)
                    _refuse(
                        copy,
                        f"{_line(site.op)} uses {buffer} outside the loop, where it has no stage; "
                        "use a second tile",
                    )
        return list(dict.fromkeys(rings.values()))

    def is_same_in_cluster(self, copy: Site, ring: Ring) -> bool:
        """Whether the blocks of a cluster go round the ring in step, and want the same tile."""
        cluster = self._kernel.cluster
        needed = Slice(
            [site.op for turn in ring.turns for site in turn.copies],
            self.launch,
            operands=copy.op.operands,
            is_given=lambda op: self._picks_role(op) or dependence.is_cluster_id(op, cluster),
        )
        return not needed.find(
            lambda op: (
                not self._can_run_ahead(op, self.launch) or dependence.differs_by_block(op, cluster)
            )
        )


def _precedes(first: Any, second: Any) -> bool:
    return first != second and first.is_before_in_block(second)


def _only_user(item: Any) -> Any:
    uses = list(item.uses)
    return uses[0].owner.operation if len(uses) == 1 else None


def _arrays(item: Any) -> set[Any]:
    return dependence.allocations(item.base) if isinstance(item, Region) else set()


def _overlap(a: Any, b: Any) -> bool:
    if isinstance(a, SharedTile) and isinstance(b, SharedTile):
        return a.buffer is b.buffer
    return not _arrays(a).isdisjoint(_arrays(b))


def _wants_columns(buffer: Buffer, sites: list[Site]) -> bool:
    """wgmma transposes only 16-bit types. Otherwise a tile follows the array that fills it."""
    for step in (site.step for site in sites):
        if step.kind == "gemm" and buffer.dtype.bits != 16:
            for is_b, operand in enumerate(step.sources):
                if getattr(operand, "buffer", None) is buffer:
                    return operand.transposed != bool(is_b)
    for step in (site.step for site in sites if site.step.kind == "copy"):
        for tile, other in ((step.target, step.sources[0]), (step.sources[0], step.target)):
            if isinstance(other, Region):
                return other.column_major != tile.transposed
    return False
