"""sink-waits: let each multiply stay in flight until its result, or its memory, is needed.

`tile.finish` waits for all but the last few, `tile.ready` stands for a result that may now be read,
and the release of a stage moves behind the wait for its last reader.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir

from nvdsl.emit.context import nested_ops
from nvdsl.emit.ops import defining_op
from nvdsl.tile.analysis.dependence import (
    BOUNDS,
    LOOPS,
    blocks_of,
    body_of,
    precedes,
    statement_of,
    statements,
    users_of,
)
from nvdsl.tile.buffers import tile_written, tiles_of
from nvdsl.tile.dialect import create, get, put
from nvdsl.tile.passes.scheduling import LOW_LEVEL_MULTIPLIES, accumulation_chains
from nvdsl.tile.program import TileProgram, following, type_of, written_before

_WARP_ROWS = 16  # with fewer, a result is only a part of wgmma's registers
_HOLDING_PRODUCTS = ("tile.ready", "scf.if")
_IMPATIENT = (
    *("tile.gemm", "tile.wait", "tile.release", "tile.acquire", "tile.ticket", "scf.while"),
    *("nvvm.wgmma.wait.group.sync.aligned", *LOW_LEVEL_MULTIPLIES),
)


@dataclass(eq=False)
class _InFlight:
    result: ir.Value | None  # None once a later multiply adds to it
    buffers: set[int]
    releases: list[ir.Operation] = field(default_factory=list)


def sink_waits(program: TileProgram) -> None:
    if program.ops("tile.gemm"):
        _Block(program, program.start.block).run()


def _ready(item: ir.Value) -> ir.Value:
    op = create("ready", item, results=[item.type])
    item.replace_all_uses_except(op.result, op)
    return ir.Value(op.result)


class _Block:
    def __init__(self, program: TileProgram, block: ir.Block) -> None:
        self.program, self.block = program, block
        self.flight: list[_InFlight] = []
        self._early_releases: list[ir.Operation] = []  # whose fences can hide behind a multiply
        self._last_product: ir.Value | None = None
        self._derived: list[ir.Value] = []  # from products, since the last multiply or wait

    def run(self, carrier: ir.Operation | None = None) -> list[_InFlight]:
        """Return what stays in flight after the block, if it is the body of a `carrier`."""
        ops, left = statements(self.block), None
        for op in ops:
            is_last = op == self.program.end or op.name in ("scf.yield", "scf.condition")
            if carrier is not None and left is None and (is_last or get(op, "fetches")):
                left = self._carry(carrier, op)
            count = len(self.flight) if is_last else self._needed_by(op)
            if op.name == "tile.gemm" and not count:
                self._recycle(op)
            if count or op.name == "tile.gemm":
                self._pin_derived(op)
            self._finish(count, op)
            if op.name == "tile.gemm":
                self._start(op)
            elif op.name in ("tile.barrier", *LOOPS) or get(op, "fetches"):
                self._early_releases = []
            elif op.name == "tile.map" and any(map(self._is_derived, op.operands)):
                self._derived.append(ir.Value(op.result))
            elif op.name == "tile.release":
                read = set(get(defining_op(op.operands[0]), "buffers"))
                if readers := [each for each in self.flight if each.buffers & read]:
                    readers[-1].releases.append(op)
                elif not self.flight and get(defining_op(op.operands[0]), "stages") > 1:
                    self._early_releases.append(op)
            if op.name.startswith("scf.") and nested_ops(op, "tile.gemm"):
                self._early_releases = []
                self._enter(op)
        return left or []

    def _is_derived(self, item: ir.Value) -> bool:
        op = defining_op(item)
        return ir.Value(item) in self._derived or op is not None and op.name in _HOLDING_PRODUCTS

    def _recycle(self, gemm: ir.Operation) -> None:
        """Overwrite a product that has gone into a running sum, or ptxas may hold both at once."""
        product, end = self._last_product, statements(self.block)[-1]
        if product is None or len(gemm.operands) == 3 or product.type != gemm.result.type:
            return
        later = {
            user
            for item in (product, *self._derived)
            for user in (statement_of(x, self.block) for x in users_of(item))
            if not precedes(user, gemm)
        }
        if later == {end} and end.name == "scf.yield" and end not in users_of(product):
            with written_before(gemm):
                create("recycle", product)

    def _pin_derived(self, place: ir.Operation) -> None:
        """LLVM would sink arithmetic to its use, past a wait or the next multiply."""
        for item in self._derived:
            uses = [(use.owner.operation, use.operand_number) for use in item.uses]
            later = [use for use in uses if precedes(place, statement_of(use[0], self.block))]
            if later and type_of(item).dtype.bits == 32:
                with written_before(place, item.owner.location):
                    pinned = create("ready", item, results=[item.type]).result
                for owner, at in later:
                    owner.operands[at] = pinned
        self._derived = []

    def _enter(self, op: ir.Operation) -> None:
        is_carrier = get(op, "in_flight") and sum(
            map(len, accumulation_chains(op).values())
        ) == len(nested_ops(op, "tile.gemm"))
        for block in blocks_of(op):
            self.flight += _Block(self.program, block).run(op if is_carrier else None)

    def _adds_to(self, op: ir.Operation, each: _InFlight) -> bool:
        return (
            op.name == "tile.gemm"
            and len(op.operands) == 3
            and each.result is not None  # MLIR's values cannot be compared with None
            and each.result == ir.Value(op.operands[2])
            and len(users_of(op.operands[2])) == 1
            and type_of(op.result).shape[0] % _WARP_ROWS == 0
        )

    def _needed_by(self, op: ir.Operation) -> int:
        """How many of the oldest multiplies must end before `op`."""
        if not self.flight:
            return 0
        inside = nested_ops(op) if op.name.startswith("scf.") else [op]
        holds_back = any(x.name in _IMPATIENT for x in inside[1:])
        if holds_back or op.name in (*LOOPS, *_IMPATIENT[3:]) or get(op, "fetches"):
            return len(self.flight)
        written = {tile.buffer.number for tile in map(tile_written, inside) if tile is not None}
        if op.name == "tile.pad":
            written = set()  # it is of a stage that nothing has read yet
        for count, each in reversed(list(enumerate(self.flight, 1))):
            users = [] if each.result is None else users_of(each.result)
            is_read = any(statement_of(user, self.block) == op for user in users)
            if each.buffers & written or is_read and not self._adds_to(op, each):
                return count
        return 0

    def _start(self, gemm: ir.Operation) -> None:
        for each in self.flight:
            if self._adds_to(gemm, each):
                each.result = None
                put(gemm, chained=True)
        for release in reversed(self._early_releases):
            release.move_after(gemm)
        self._early_releases = []
        buffers = [tile.buffer for tile in tiles_of(gemm)]
        self.flight.append(_InFlight(ir.Value(gemm.result), {x.number for x in buffers}))
        if any(buffer.is_exposed for buffer in buffers):
            self._finish(len(self.flight), following(gemm))

    def _finish(self, count: int, place: ir.Operation) -> None:
        if not count:
            return
        done, self.flight = self.flight[:count], self.flight[count:]
        last = done[-1].result
        location = place.location if last is None else last.owner.location
        with written_before(place, location):
            reads = sorted(set().union(*(each.buffers for each in done)))
            create("finish", pending=len(self.flight), reads=reads)
            for each in done:
                if each.result is not None:
                    self._last_product = _ready(each.result)
        for each in done:
            for release in each.releases:
                release.move_before(place)

    def _carry(self, loop: ir.Operation, place: ir.Operation) -> list[_InFlight]:
        """An iteration ends once the multiplies of the one before it have."""
        chains = accumulation_chains(loop)
        if len(self.flight) != sum(map(len, chains.values())):
            return []
        flight, self.flight = self.flight, []
        sums = {ir.Value(chain[-1].result): loop.results[at] for at, chain in chains.items()}
        with written_before(loop):
            for at, chain in chains.items():
                initial = loop.operands[BOUNDS + at]
                loop.operands[BOUNDS + at] = create("ready", initial, results=[initial.type]).result
                put(chain[0], chained=True)
            has_run = loop.operands[1] > 0
        with written_before(place, loop.location):
            reads = sorted(set().union(*(each.buffers for each in flight)))
            create("finish", pending=len(flight), reads=reads)
            is_later = body_of(loop).arguments[0] > 0
            for each in flight:
                for release in each.releases:
                    create("release", release.operands[0], is_later)
        for each in flight:
            each.result = None if each.result is None else ir.Value(sums[each.result])
            old, each.releases = each.releases, []
            for release in old:
                with written_before(following(loop), loop.location):
                    each.releases.append(create("release", release.operands[0], has_run))
                release.erase()
        for chain in chains.values():
            for gemm in chain:
                put(gemm, left_in_flight=True)
        return flight
