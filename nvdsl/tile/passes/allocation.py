"""allocate: place tiles and scratch in shared memory. What is never live together overlaps."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from mlir import ir

from nvdsl.compose.exchange import inbox_bytes
from nvdsl.core import dtypes, hopper
from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import defining_op
from nvdsl.lang.values.number import cast
from nvdsl.tile import dialect
from nvdsl.tile.analysis.dependence import LOOPS, ancestors, body_of, is_inside, statement_of
from nvdsl.tile.buffers import Storage, tile_written, uses_of_buffers
from nvdsl.tile.dialect import create, get, is_tensor, put
from nvdsl.tile.expand.boxes import stage_bytes, subtile_shape, warpgroup_part
from nvdsl.tile.passes.copies import keep_one_way_for_each_array
from nvdsl.tile.passes.scheduling import use_stage
from nvdsl.tile.program import STAGES, TileProgram, type_of, written_before
from nvdsl.tile.regions import region_written

_WIDEST_ALIGNMENT = hopper.shared_alignment(max(hopper.SWIZZLES))
_ROOM_FOR_BARRIERS = 1024  # which come last in shared memory
_LEAST_REUSED = 2048  # bytes; less is not worth the barriers that reuse needs


class _Budget(NamedTuple):
    scratch: int  # the most for one conversion
    slots: int  # of each store by TMA
    doubles: bool = False  # whether an operand that a loop stages gets two buffers


_AMPLE = _Budget(36_864, 4, True)  # for a block that has its multiprocessor to itself anyway
_BUDGETS = (
    *(_Budget(36_864, 2, True), _Budget(36_864, 2), _Budget(9_216, 2)),
    *(_Budget(9_216, 1), _Budget(2_304, 1), _Budget(2_304, 0)),
)


@dataclass(eq=False)
class _Range:
    """Memory that `ops` are told the offset of. It is live from `first` to `last`."""

    ops: list[ir.Operation]
    size: int
    alignment: int
    first: float
    last: float
    offset: int = 0


class _Map(NamedTuple):
    ranges: list[_Range]
    scratch: list[_Range]
    writers: list[_Range]
    end: int


class _Allocator:
    def __init__(self, program: TileProgram) -> None:
        self.program, self.ops = program, program.ops()
        self.order = {op: at for at, op in enumerate(self.ops)}
        uses = uses_of_buffers(self.ops)
        by_number = {buffer.number: own for buffer, own in uses.items()}
        for op in self.ops:
            for number in get(op, "reads") if op.name == "tile.finish" else ():
                by_number[number].append(op)
        # Stages are filled even if nothing reads them.
        self._waits = {number: list[ir.Operation]() for number in by_number}
        for wait in program.ops("tile.wait"):
            for number in get(defining_op(wait.operands[0]), "buffers"):
                self._waits[number].append(wait)
        self.uses = dict(sorted(uses.items(), key=lambda item: item[0].number))

    def _span(self, uses: list[ir.Operation], renewed: ir.Operation | None) -> tuple[int, int]:
        """It lasts through every loop that does not hold the op by which it is `renewed`."""
        places = [self.order[op] for op in uses]
        for loop in {outer for op in uses for outer in ancestors(op) if outer.name in LOOPS}:
            if renewed is None or not is_inside(renewed, loop):
                places += [self.order[loop], self.order[loop] + len(nested_ops(loop))]
        return min(places), max(places)

    def _range(self, ops: list[ir.Operation], size: int, alignment: int, *span: float) -> _Range:
        is_alone = self.program.teams > 1 or size <= _LEAST_REUSED
        return _Range(ops, size, alignment, *((0, math.inf) if is_alone else span))

    def _tile(
        self, buffer: Storage, uses: list[ir.Operation], *, gated: bool, doubles: bool
    ) -> _Range:
        program, written = self.program, tile_written(uses[0])
        is_renewed = (
            written is not None
            and (written.buffer, written.is_whole, buffer.stages) == (buffer, True, None)
            and all(statement_of(op, uses[0].block) is not None for op in uses)
        )
        first, last = self._span(uses + self._waits[buffer.number], uses[0] if is_renewed else None)
        span: tuple[float, float] = first, last
        if buffer.is_exposed or get(buffer.op, "elements_read"):
            span = 0, math.inf
        elif buffer.stages and gated:
            span = self.order[self._gate(uses)[1]], last
        elif buffer.stages and (program.specialise or program.scope.cluster_size > 1):
            span = 0, last  # others start to fill it
        count = 2 if doubles and self._can_double(uses) else buffer.stages or program.teams
        size = stage_bytes(buffer) * count
        return self._range([buffer.op], size, hopper.shared_alignment(buffer.swizzle or 0), *span)

    def _can_double(self, uses: list[ir.Operation]) -> bool:
        """Then the barrier after one iteration's write also frees the other's buffer."""
        copy, *readers = uses
        return (
            get(copy, "stages_operand", False)
            and self.program.teams == 1 < self.program.warpgroups
            and STAGES in copy.parent.attributes
            and all(op.block == copy.block and op.name != "tile.copy" for op in readers)
        )

    def _double(self, buffer: Storage, uses: list[ir.Operation]) -> None:
        put(buffer.op, doubled=True)
        with written_before(uses[0]):
            parity = cast(body_of(uses[0].parent).arguments[0] & 1, dtypes.i32)
        for op in uses:
            use_stage(op, [buffer], parity)

    def _gate(self, uses: list[ir.Operation]) -> tuple[ir.Operation, ir.Operation]:
        """The first of the producer's statements to use a ring, and the first of the consumers'."""
        program = self.program
        lone = next((op for op in ancestors(uses[0]) if get(op, "lone")), None)
        block = program.producer.block if lone is None else body_of(lone)
        reader = next((op for op in uses if not program.in_producer(op)), program.start)
        return statement_of(uses[0], block), statement_of(reader, program.start.block)

    def _write_gates(self) -> None:
        """A ring that takes over memory is filled only once the consumers have come to it."""
        places = [self._gate(uses) for buffer, uses in self.uses.items() if buffer.stages]
        for number, (producer, consumer) in enumerate(dict.fromkeys(places)):
            with written_before(producer):
                create("await_gate", gate=number)
            with written_before(consumer):
                create("open_gate", gate=number)

    def _scratch(self, most: int) -> list[_Range]:
        ranges = []
        for op in self.ops:
            if size := dialect.is_tile_op(op) and get(op, "scratch"):
                size = min(size, most) if op.name in dialect.MOVES else size
                size *= self.program.teams
                at = self.order[op]
                span = (0, math.inf) if self.program.in_producer(op) else (at, at)
                ranges.append(self._range([op], size, hopper.shared_alignment(0), *span))
        return ranges

    def _writers(self, slots: int) -> list[_Range]:
        """The stores of one shape to one array take turns in the same slots."""
        program, groups = self.program, dict[object, list[ir.Operation]]()
        sizes: dict[object, int] = {}
        for op in self.ops:
            if op.name == "tile.copy" and is_tensor(op.operands[0]) and get(op, "way") == "TMA":
                region = region_written(op)
                part = warpgroup_part(type_of(op.operands[0]), program.threads)
                assert region is not None and part is not None
                shape = subtile_shape(region, part) or ()
                key = ir.Value(region.base), tuple(region.tma_order()), shape
                groups.setdefault(key, []).append(op)
                sizes[key] = math.prod(shape) * region.dtype.itemsize
        count = slots * program.warpgroups * program.teams
        return [
            self._range(
                ops, sizes[key] * count, _WIDEST_ALIGNMENT, self._span(ops, None)[0], math.inf
            )
            for key, ops in groups.items()
        ]

    def _place(self, ranges: list[_Range]) -> int:
        """First fit, in the order of coming to life. Return the end."""
        placed: list[_Range] = []
        start = self.program.scope.shared_bytes
        for each in sorted(ranges, key=lambda x: (x.size <= _LEAST_REUSED, x.first)):
            offset = start + -start % each.alignment
            for other in sorted(placed, key=lambda x: x.offset):
                is_live = other.first <= each.last and each.first <= other.last
                if is_live and offset + each.size > other.offset:
                    end = other.offset + other.size
                    offset = max(offset, end + -end % each.alignment)
            each.offset = offset
            placed.append(each)
        return max((each.offset + each.size for each in ranges), default=start)

    def _lay_out(self, budget: _Budget, gated: bool) -> _Map:
        tiles = [self._tile(*x, gated=gated, doubles=budget.doubles) for x in self.uses.items()]
        scratch, writers = self._scratch(budget.scratch), self._writers(budget.slots)
        ranges = [*tiles, *scratch, *(writers if budget.slots else ())]
        return _Map(ranges, scratch, writers, self._place(ranges))

    def _inboxes(self) -> int:
        """Peers write these at any time, so they come last and share with nothing."""
        program = self.program
        threads, peers = program.threads * program.teams, program.scope.cluster_size
        return sum(
            inbox_bytes(type_of(op.operands[0]).layout, len(op.operands), threads, peers)
            for op in program.ops("tile.all_gather")
        )

    def run(self) -> None:
        program = self.program
        room = hopper.SHARED_BYTES - _ROOM_FOR_BARRIERS - self._inboxes()
        can_gate = program.specialise and program.teams == program.scope.cluster_size == 1
        choices = [*itertools.product(_BUDGETS, sorted({False, can_gate}))]
        if self._lay_out(*choices[0]).end > hopper.SHARED_BYTES // 2:
            choices.insert(0, (_AMPLE, False))
        for budget, gated in choices:
            ranges, scratch, writers, end = self._lay_out(budget, gated)
            if end <= room:
                break
        slots = budget.slots
        if gated:
            self._write_gates()
        for buffer, uses in self.uses.items():
            if budget.doubles and self._can_double(uses):
                self._double(buffer, uses)
        for each in ranges:
            for op in each.ops:
                put(op, offset=each.offset, bytes=each.size)
        for each in scratch:
            put(each.ops[0], scratch=each.size // self.program.teams)
        for number, each in enumerate(writers):
            for op in each.ops:
                if slots:
                    put(op, writer=number, slots=slots)
                else:
                    put(op, way="threads", why="it does not use TMA, as shared memory is full")
        if not slots:
            keep_one_way_for_each_array(self.program)


def allocate(program: TileProgram) -> None:
    _Allocator(program).run()
