"""place-barriers: put a barrier, and a proxy fence, between accesses that would race.

It follows what has been touched since the last barrier through branches and round loops. Memory
that low-level code touches, where no barrier can go, gets one on each side of a tile operation.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import defining_op
from nvdsl.lang.values.number import form_of
from nvdsl.tile import dialect
from nvdsl.tile.analysis.aliases import lie_apart, lie_apart_in_each_iteration
from nvdsl.tile.analysis.arrays import arrays_of
from nvdsl.tile.analysis.dependence import LOOPS, ancestors, blocks_of, is_in_kernel, statements
from nvdsl.tile.analysis.signs import may_be_negative
from nvdsl.tile.buffers import SharedTile, Storage, tile_written, tiles_of
from nvdsl.tile.dialect import create, get, is_tensor, is_tile_op, put
from nvdsl.tile.program import TileProgram, following, written_before
from nvdsl.tile.regions import Region, region_written

_COMPLETING = ("tile.finish", "tile.ready", "tile.release", "tile.arrived", "tile.pad", "tile.view")


@dataclass(frozen=True, eq=False)
class _Touch:
    """Of shared memory: a tile, or what `op` was allocated."""

    op: ir.Operation
    tile: SharedTile | None
    writes: bool
    is_async: bool  # by TMA or wgmma

    def races_with(self, later: _Touch, *, across_loops: bool) -> bool:
        if not (self.writes or later.writes):
            return False
        if self.tile is not None and later.tile is not None and self.op == later.op:
            if get(self.op, "doubled") and later.writes and not across_loops:
                return False
            return not self.tile.buffer.stages and self.tile.meets(later.tile)
        (a, m), (b, n) = ((get(x.op, "offset"), get(x.op, "bytes")) for x in (self, later))
        return a < b + n and b < a + m


class _Store(NamedTuple):
    """To an array. Once it is `stale`, its indices may have changed their meaning."""

    op: ir.Operation
    stale: bool = False
    counter: int | None = None  # the unknown of the one loop that has gone round since


class _State(NamedTuple):
    unsynced: frozenset[_Touch] = frozenset()
    unfenced: frozenset[_Touch] = frozenset()  # by threads, since the last proxy fence
    stores: frozenset[_Store] = frozenset()

    def joined(self, other: _State) -> _State:
        return _State(
            self.unsynced | other.unsynced,
            self.unfenced | other.unfenced,
            self.stores | other.stores,
        )

    def aged(self, counter: int | None = None) -> _State:
        def older(store: _Store) -> _Store:
            is_same_loop = not store.stale or store.counter == counter
            return _Store(store.op, True, counter if is_same_loop else None)

        return self._replace(stores=frozenset(map(older, self.stores)))

    def after_barrier(self, *, fenced: bool = False, finishes_stores: bool = False) -> _State:
        by_tma = frozenset(store for store in self.stores if get(store.op, "way") == "TMA")
        return _State(
            frozenset(),
            frozenset() if fenced else self.unfenced,
            frozenset() if finishes_stores else by_tma,
        )


def place_barriers(program: TileProgram) -> None:
    for op in nested_ops(program.root, *dialect.COLLECTIVE):
        if not (program.in_producer(op) or get(op, "per_thread") or get(op, "fill") is not None):
            _guard_against_low_level_code(op)
    placer = _Placer(program)
    for first in filter(None, (program.producer, program.start)):
        placer.walk(first.block, _State())
    for op in placer.repeated:  # only now, since an op's hash follows its attributes
        put(op, repeats=True)


def _barrier(place: ir.Operation, location: ir.Location, **settings: bool) -> None:
    with written_before(place, location):
        put(create("barrier"), **settings)


def _guard_against_low_level_code(op: ir.Operation) -> None:
    buffers, written = [tile.buffer for tile in tiles_of(op)], tile_written(op)
    is_exposed = any(buffer.is_exposed for buffer in buffers)
    is_read = written is not None and get(written.buffer.op, "elements_read", False)
    is_tma_store = get(op, "way") == "TMA" and region_written(op) is not None
    settings = {
        "waits_for_wgmma": any(buffer.is_raw for buffer in buffers),
        "fences_shared": is_exposed or is_read,
        "fences_global": get(op, "mapped", False),
        "finishes_stores": is_tma_store,
    }
    on_both_sides = is_exposed or is_read or get(op, "ordered")
    if on_both_sides or get(op, "guarded"):
        _barrier(
            op, op.location, **settings, then_fences_global=is_tma_store and get(op, "guarded")
        )
    if on_both_sides or get(op, "announced"):
        place = following(op)
        while place.name in _COMPLETING:
            place = following(place)
        _barrier(place, op.location, **settings)


class _Placer:
    def __init__(self, program: TileProgram) -> None:
        self.program = program
        self._buffers = {Storage(op).number: Storage(op) for op in program.ops("tile.shared")}
        ops = [op for op in program.ops() if is_tile_op(op)]
        self._touches = {op: found for op in ops if (found := self._touches_of(op))}
        self._targets: dict[ir.Operation, Region] = {
            op: region for op in ops if not get(op, "per_thread") and (region := region_written(op))
        }
        self.repeated: set[ir.Operation] = set()  # stores that may overwrite their own
        self._leftovers = {op: self._leftovers_of(op) for op in self._touches}

    def _touches_of(self, op: ir.Operation) -> list[_Touch]:
        if op.name == "tile.finish":
            read = [self._buffers[number] for number in get(op, "reads")]
            return [_Touch(buffer.op, buffer.whole, False, True) for buffer in read]
        if get(op, "scratch") or get(op, "writer") is not None:
            return [_Touch(op, None, True, False)]
        if op.name not in (*dialect.COLLECTIVE, "tile.arrived"):
            return []
        is_async = op.name in ("tile.gemm", "tile.arrived") or get(op, "way") == "TMA"
        tiles, is_written = tiles_of(op), tile_written(op) is not None
        return [
            _Touch(tile.buffer.op, tile, is_written and tile is tiles[-1], is_async)
            for tile in tiles
        ]

    def _leftovers_of(self, op: ir.Operation) -> frozenset[_Touch]:
        """What others must wait for. A writer, a ring and an mbarrier each order their own."""
        if get(op, "scratch"):
            return frozenset(replace(touch, writes=False) for touch in self._touches[op])
        if any(get(op, name) is not None for name in ("writer", "fill", "arrival")):
            return frozenset(self._touches[op] if op.name == "tile.arrived" else ())
        return frozenset(self._touches[op])

    def _overwrites(self, earlier: _Store, op: ir.Operation) -> bool:
        first, second = self._targets[earlier.op], self._targets[op]
        if get(op, "reduce") and get(op, "reduce") == get(earlier.op, "reduce"):
            return False
        if arrays_of(first).isdisjoint(arrays_of(second)):
            return False
        if earlier.op == op and _has_fixed_writers(op, second):
            self.repeated.add(op)
            return False
        is_same_view = ir.Value(first.base) == ir.Value(second.base)
        if earlier.stale:
            return not (
                is_same_view and lie_apart_in_each_iteration(first, second, earlier.counter)
            )
        return not (is_same_view and lie_apart(first, second))

    def _resolve(self, place: ir.Operation, ops: list[ir.Operation], state: _State) -> _State:
        """Put a barrier before `place` if one of `ops` needs it."""
        touches = [touch for op in ops for touch in self._touches.get(op, ())]
        meet = partial(_Touch.races_with, across_loops=place.name in LOOPS)
        fences = any(x.is_async and meet(old, x) for x in touches for old in state.unfenced)
        races = any(meet(old, x) for x in touches for old in state.unsynced)
        targets = [op for op in ops if op in self._targets]
        stores = [old for old in state.stores for op in targets if self._overwrites(old, op)]
        if not (fences or races or stores):
            return state
        finishes = any(get(store.op, "way") == "TMA" for store in stores)
        _refuse_if_divergent(place)
        _barrier(place, place.location, fences_shared=fences, finishes_stores=finishes)
        return state.after_barrier(fenced=fences, finishes_stores=finishes)

    def walk(self, block: ir.Block, state: _State) -> _State:
        for op in statements(block):
            if op.name == "tile.barrier":
                fenced, finishes = get(op, "fences_shared"), get(op, "finishes_stores")
                state = state.after_barrier(fenced=fenced, finishes_stores=finishes)
            elif op.name in LOOPS or op.name == "scf.if" and get(op, "lone"):
                state = self._loop(op, state.aged()).aged()
            elif op.name == "scf.if":
                sides = [self.walk(side, state) for side in blocks_of(op)]
                state = sides[0].joined(sides[1] if len(sides) == 2 else state)
            elif op in self._touches or op in self._targets:
                state = self._step(op, self._resolve(op, [op], state))
        return state

    def _step(self, op: ir.Operation, state: _State) -> _State:
        if get(op, "scratch"):
            _refuse_if_divergent(op)
            state = state.after_barrier()
        left = self._leftovers.get(op, frozenset())
        by_threads = frozenset(touch for touch in left if not touch.is_async)
        stores = frozenset([_Store(op)] if op in self._targets else [])
        return state.joined(_State(left, by_threads, stores))

    def _loop(self, op: ir.Operation, state: _State) -> _State:
        """What came before it is settled outside."""
        state = self._resolve(op, nested_ops(op), state)
        while not get(op, "lone"):
            grown = after = state
            for block in blocks_of(op):
                after = self.walk(block, after)
                grown = grown.joined(after.aged(get(op, "counter")))
            if grown == state:
                break
            state = grown
        return state


def _has_fixed_writers(store: ir.Operation, target: Region) -> bool:
    """Whether it always gives an element to the same thread, which can order its own writes."""
    if store.name != "tile.copy" or not is_tensor(store.operands[0]) or target.gathered:
        return False
    if is_in_kernel(defining_op(target.base)):
        return False
    sizes = zip(target.axes, target.shape, strict=True)
    starts = [(target.starts[axis], size) for axis, size in sizes if axis is not None]
    may_fall_back = target.is_cut or any(may_be_negative(start) for start, _ in starts)
    if get(store, "way") == "TMA" and may_fall_back:
        return False
    return all(form_of(start).multiple % size == 0 for start, size in starts)


def _refuse_if_divergent(op: ir.Operation) -> None:
    if any(get(outer, "divergent") for outer in ancestors(op)):
        raise TraceError(
            "this moves data between warps, so all threads must do it together, but it lies in a "
            "branch or a loop that depends on the thread's id",
            source_line(op.location),
        )
