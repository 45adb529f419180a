"""expand: replace each tile op by its instructions, and each tensor by this thread's values."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

from mlir import ir

from nvdsl.compose.pipeline import Pipeline, Stage
from nvdsl.core import dtypes
from nvdsl.core.errors import PerformanceWarning
from nvdsl.emit.context import defined_values, nested_ops, source_line
from nvdsl.emit.ops import constant, defining_op, elements, only_if, pick, value, vector_of
from nvdsl.hw.collectives import warp_any
from nvdsl.hw.threads import NamedBarrier, fence_proxy, sync_warp
from nvdsl.hw.tiles import Tile
from nvdsl.lang.entry import inline
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.number import Number, cast, where
from nvdsl.tile import dialect, layouts
from nvdsl.tile.analysis.dependence import origins
from nvdsl.tile.buffers import SharedTile, tiles_of
from nvdsl.tile.dialect import TensorType, get, is_tensor, is_tile_op, put
from nvdsl.tile.expand import accesses, copies
from nvdsl.tile.expand.accesses import Held, Memory
from nvdsl.tile.expand.moves import Move
from nvdsl.tile.expand.multiplies import multiply
from nvdsl.tile.expand.reductions import Reduction
from nvdsl.tile.expand.resources import Resources
from nvdsl.tile.expand.scans import Scan
from nvdsl.tile.functions import apply_body
from nvdsl.tile.operations import product_of
from nvdsl.tile.program import TileProgram, type_of, written_before
from nvdsl.tile.regions import Region, region_read, region_written
from nvdsl.tile.wide_indices import carry_twins, has_twin
from nvdsl.wgmma import wait_wgmma

Results: TypeAlias = Sequence[ir.Value] | None
_LEAST_REPORTED = 1024  # bytes; TMA gains little on less
_MARKS = ("divergent", "overlap", "in_flight", "lone", "fetches", "counter")


def expand(program: TileProgram) -> None:
    _warn(program)
    _mark_indices(program)
    if program.specialise:
        program.scope.warpgroups = range(program.warpgroups * program.teams)
        _leave_out_of_block_size(program)
    _Expander(program).run()
    if program.specialise:
        _leave_out_of_barriers(program)
        program.scope.warpgroups = None
    for anchor in filter(None, (program.top, program.start, program.end, program.producer)):
        anchor.erase()


def _warn(program: TileProgram) -> None:
    found = {
        (source_line(op.location), get(op, "why")): None
        for op in program.ops("tile.copy")
        if get(op, "why") and type_of(op.operands[1]).nbytes >= _LEAST_REPORTED
    }
    for line, why in found:
        if line is not None:
            message = f"this copy is slower than it could be: {why}"
            warnings.warn_explicit(message, PerformanceWarning, line.file, line.number)


def _mark_indices(program: TileProgram) -> None:
    """The moves and folds whose results may go on to index a large array."""
    if has_twin(dtypes.i32):
        uses = program.ops("tile.slice", "tile.scalar", "tile.unpack")
        makers = set().union(*(origins(x) for op in uses for x in op.operands if is_tensor(x)))
        for op in [op for op in makers if op.name in (*dialect.MOVES, *dialect.FOLDS)]:
            put(op, indexes=True)


# To the user's code, the consumers are the whole block.
def _leave_out_of_barriers(program: TileProgram) -> None:
    barriers = nested_ops(program.root, "gpu.barrier")
    among_consumers = NamedBarrier(program.threads)
    for op in barriers:
        with written_before(op):
            among_consumers.sync()
        op.erase()


def _leave_out_of_block_size(program: TileProgram) -> None:
    for op in program.ops("gpu.block_dim"):
        if str(op.attributes["dimension"]) == "#gpu<dim x>":
            with written_before(op):
                op.result.replace_all_uses_with(constant(program.threads, "index"))
            op.erase()


def _name(item: ir.Value) -> str:
    return str(SharedTile.of(item) or Region.of(item) or type_of(item))


def _ring_name(op: ir.Operation) -> str:
    return get(defining_op(op.operands[0]), "name")


def _label(op: ir.Operation) -> str | None:
    """What the tree calls it. Arithmetic and moves that cost nothing have no name of their own."""
    name, way = op.name.removeprefix("tile."), get(op, "way")
    match name:
        case "copy":
            notes = [way, get(op, "reduce")]
            if blocks := get(op, "multicast"):
                notes.append(f"multicast to {blocks} blocks")
            source, target = map(_name, op.operands)
            return f"copy {source} -> {target} ({', '.join(filter(None, notes))})"
        case "gemm":
            note = " (left in flight)" if get(op, "left_in_flight") else ""
            return f"gemm {_name(op.operands[0])} @ {_name(op.operands[1])}{note}"
        case "load" | "fill":
            return f"{name} {_name(op.operands[0])}"
        case "acquire" | "commit" | "release" | "skip":
            return f"{name} {_ring_name(op)}"
        case "wait":
            return f"wait for {_ring_name(op)}"
        case "arrived":
            return f"wait for {_name(op.operands[0])}"
        case "pad":
            return f"zero {_name(op.operands[1])} past its slice"
        case "finish":
            pending = get(op, "pending")
            return f"finish all gemms but {pending}" if pending else "finish the gemms"
        case "barrier":
            return "finish the stores, barrier" if get(op, "finishes_stores") else "barrier"
        case "take_turn" | "pass_turn":
            return name.replace("_", " the ")
        case "open_gate":
            return "hand shared memory to the producer"
        case "await_gate":
            return "wait for shared memory"
        case "all_gather":
            return f"gather {type_of(op.operands[0])} from the cluster"
        case "map" if get(op, "factor") is not None:
            return f"scale {type_of(op.result)} (unless by 1)"
        case "ticket":
            return "next job"
        case "reduce" | "scan":
            way = "shared memory" if get(op, "scratch") else "in each warp"
            return f"{name} {type_of(op.operands[0])} along axis {get(op, 'axis')} ({way})"
    if op.name in dialect.MOVES and way != "registers":
        verb = "convert" if name == "convert" else f"convert for {name}:"
        return f"{verb} {type_of(op.result)} ({way})"
    return None


class _Expander:
    """Until the end, a tensor keeps its type, and a cast gives its users this thread's values."""

    def __init__(self, program: TileProgram) -> None:
        self.program, self.resources = program, Resources(program)
        self._vectors: dict[ir.Value, ir.Value] = {}
        self._spent: list[Fragment] = []
        self._casts: list[ir.Operation] = []
        self._ring_of_fill = {get(op, "fill"): self._ring(op) for op in program.ops("tile.commit")}
        self._handlers: dict[str, Callable[[ir.Operation], Results]] = {
            "tile.load": self._load,
            "tile.copy": self._copy,
            "tile.fill": self._fill,
            "tile.read": self._read,
            "tile.write": self._write,
            "tile.raw": self._raw,
            "tile.ticket": self._ticket,
            "tile.splat": self._splat,
            "tile.iota": self._iota,
            "tile.map": lambda op: self._map(op) if get(op, "factor") is None else self._scale(op),
            "tile.reduce": lambda op: self._fold(op, Reduction),
            "tile.scan": lambda op: self._fold(op, Scan),
            "tile.gemm": self._gemm,
            "tile.all_gather": self._all_gather,
            **dict.fromkeys(dialect.MOVES, self._move),
            "tile.pack": lambda op: [op.operands[0]],
            "tile.unpack": lambda op: [self._values(op.operands[0])],
            "tile.scalar": lambda op: elements(self._values(op.operands[0])),
            "tile.acquire": lambda op: [self._ring(op).acquire().index],
            "tile.commit": self._commit,
            "tile.wait": lambda op: [self._ring(op).wait()],
            "tile.release": self._release,
            "tile.skip": lambda op: self._ring(op).skip(1),
            "tile.arrived": self._arrived,
            "tile.pad": self._pad,
            "tile.finish": lambda op: wait_wgmma(get(op, "pending")),
            "tile.ready": lambda op: [self._fragment(op.operands[0]).pinned().values],
            "tile.recycle": lambda op: self._spent.append(self._fragment(op.operands[0])),
            "tile.barrier": self._barrier,
            "tile.open_gate": self._open_gate,
            "tile.await_gate": lambda op: self.resources.gates[get(op, "gate")].try_wait(False),
            "tile.take_turn": lambda op: self.resources.order.take(),
            "tile.pass_turn": lambda op: self.resources.order.pass_on(),
        }

    def run(self) -> None:
        ops = self.program.ops()
        tile_ops = [op for op in ops if is_tile_op(op)]
        others = [op for op in ops if op.name.startswith(("scf.", "ub."))]
        for op in tile_ops:
            if (handler := self._handlers.get(op.name)) is not None:
                with written_before(op, label=_label(op)):
                    results = handler(op) or ()
                for old, new in zip(op.results, results, strict=True):
                    if is_tensor(old):
                        self._vectors[ir.Value(old)] = new
                    else:
                        old.replace_all_uses_with(new)
        self.resources.finish()
        for op in others:
            put(op, **dict.fromkeys(_MARKS))
            for item in filter(is_tensor, defined_values(op)):
                item.set_type(_vector_type(type_of(item)))
        for old, new in self._vectors.items():
            old.replace_all_uses_with(new)
        for op in reversed(self._casts):
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
        for op in reversed(tile_ops):
            op.erase()

    def _values(self, tensor: ir.Value) -> Number:
        kind, found = type_of(tensor), self._vectors.get(ir.Value(tensor))
        if found is None:  # a branch or a loop carries it
            found = value("builtin.unrealized_conversion_cast", _vector_type(kind), tensor)
            self._casts.append(defining_op(found))
        return Number(found, kind.dtype)

    def _fragment(self, tensor: ir.Value) -> Fragment:
        return Fragment(type_of(tensor).layout, self._values(tensor))

    def _ring(self, op: ir.Operation) -> Pipeline:
        return self.resources.rings[defining_op(op.operands[0])]

    def _memory(self, item: ir.Value) -> Memory:
        found = self.resources.memory(item)
        if isinstance(found, Region):
            found.indices = tuple(map(self._values, found.indices))
        return found

    def _load(self, op: ir.Operation) -> Results:
        kind, (source, fill) = type_of(op.result), op.operands
        held = Held.of(kind.layout, kind.shape)
        return [accesses.read(self._memory(source), held, Number(fill, kind.dtype))]

    def _copy(self, op: ir.Operation) -> None:
        resources, team, (source, target) = self.resources, self.resources.team(op), op.operands
        if is_tensor(source):
            kind, values = type_of(source), self._values(source)
            copies.store_fragment(resources, op, kind, values, self._memory(target))
        elif (region := region_read(op)) and tiles_of(op) and get(op, "way") == "TMA":
            self._load_by_tma(op, region)
        elif region and tiles_of(op):
            region.indices = tuple(map(self._values, region.indices))
            copies.load_by_threads(resources, op, region)
        elif tiles_of(op) and (region := region_written(op)):
            copies.store_tile(resources, op, region)
        else:
            ends = self._memory(source), self._memory(target)
            accesses.move_by_threads(*ends, team.threads, get(op, "reduce"))

    def _load_by_tma(self, op: ir.Operation, region: Region) -> None:
        resources, leader = self.resources, self.resources.team(op).leader
        if get(op, "fill") is None:
            with only_if(leader):
                resources.arrival(op).arrive(type_of(op.operands[1]).nbytes)
                copies.load_by_tma(resources, op, region, resources.arrival(op))
            return
        barrier = self._ring_of_fill[get(op, "fill")].full[tiles_of(op)[0].stage]
        with only_if(None if self.program.has_lone_producer else leader):
            copies.load_by_tma(resources, op, region, barrier)

    def _fill(self, op: ir.Operation) -> None:
        target = self._memory(op.operands[0])
        number = Number(op.operands[1], target.dtype)
        accesses.move_by_threads(number, target, self.resources.team(op).threads)

    def _read(self, op: ir.Operation) -> Results:
        return [self.resources.view(tiles_of(op)[0])[op.operands[1], op.operands[2]]]

    def _write(self, op: ir.Operation) -> None:
        tile, (_, row, column, number) = tiles_of(op)[0], op.operands
        self.resources.view(tile)[row, column] = Number(number, tile.dtype)

    def _raw(self, op: ir.Operation) -> Results:
        whole = self.resources.whole(tiles_of(op)[0])
        assert isinstance(whole, Tile)
        return [cast(whole.offset, dtypes.i32)]

    def _ticket(self, op: ir.Operation) -> Results:
        program, advance = self.program, self.resources.queue(op).advance
        if program.specialise and (program.has_lone_producer or not program.in_producer(op)):
            return [inline(advance, program.in_producer(op))]
        leads = self.resources.team(op).leader
        step = choose(leads, lambda: inline(advance, True), lambda: inline(advance, False))
        sync_warp()
        return [step]

    def _splat(self, op: ir.Operation) -> Results:
        return [value("vector.broadcast", _vector_type(type_of(op.result)), op.operands[0])]

    def _iota(self, op: ir.Operation) -> Results:
        zeros = Fragment.full(type_of(op.result).layout, 0, dtypes.i32)
        return [zeros.indices(get(op, "axis")).values]

    def _map(self, op: ir.Operation) -> list[ir.Value]:
        layout = type_of(op.result).layout
        arguments = [
            pick(self._values(x), layouts.lanes_of(type_of(x).layout, layout))
            if is_tensor(x)
            else x
            for x in op.operands
        ]
        return apply_body(op, arguments, len(layout.positions))

    def _scale(self, op: ir.Operation) -> Results:
        """A warp whose factors are all 1 skips it, as a softmax's mostly are."""
        at = get(op, "factor")
        factors, total = self._fragment(op.operands[at]), self._values(op.operands[1 - at])
        changes = functools.reduce(operator.or_, (factors != 1).registers())

        def scaled() -> Number:
            return Number(self._map(op)[0], total.dtype)

        return [choose(warp_any(changes), scaled, lambda: total)]

    def _fold(self, op: ir.Operation, kind: type[Reduction | Scan]) -> Results:
        return kind(op, lambda: self.resources.scratch(op)).emit([*map(self._values, op.operands)])

    def _move(self, op: ir.Operation) -> Results:
        operands = [self._values(x) for x in op.operands]
        move, has_moved = Move.of(op), False

        def transport(values: list[Number]) -> list[Number]:
            nonlocal has_moved
            if has_moved and move.scratch_bytes:
                self.resources.scratch(op).sync()
            has_moved = True
            return [Number(move.emit(values, lambda: self.resources.scratch(op)), move.dtype)]

        is_index = get(op, "indexes") and move.way != "registers"
        return carry_twins(operands, transport) if is_index else transport(operands)

    def _gemm(self, op: ir.Operation) -> Results:
        a, b, *addend = (
            self._fragment(x) if is_tensor(x) else self.resources.memory(x) for x in op.operands
        )
        assert isinstance(a, (Tile, Fragment)) and isinstance(b, Tile)
        total = next((x for x in addend if isinstance(x, Fragment)), None)
        part, layout = product_of(self.program, op), type_of(op.result).layout
        if self._spent:
            return [multiply(a, b, self._spent.pop(), part, layout, adds=False, chained=True)]
        return [multiply(a, b, total, part, layout, chained=get(op, "chained", False))]

    def _all_gather(self, op: ir.Operation) -> Results:
        found = self.resources.exchange.gather(*map(self._fragment, op.operands))
        by_block = [each if isinstance(each, tuple) else (each,) for each in found]
        return [part.values for each in by_block for part in each]

    def _commit(self, op: ir.Operation) -> None:
        ring, index = self._ring(op), op.operands[1]
        stage, nbytes = Stage(index, ring.full[index]), get(op, "bytes", 0)
        is_lone = self.program.has_lone_producer or not nbytes
        stage.nbytes = nbytes if is_lone else where(self.resources.team(op).leader, nbytes, 0)
        ring.commit(stage)

    def _release(self, op: ir.Operation) -> None:
        ring = defining_op(op.operands[0])
        with only_if(op.operands[1] if len(op.operands) == 2 else None):
            if get(ring, "raw"):
                wait_wgmma()
            if get(ring, "read_by_threads"):  # an arrive does not wait for the loads before it
                fence_proxy("shared")
            self._ring(op).release()

    def _arrived(self, op: ir.Operation) -> None:
        _, phase = self.resources.phases[get(op, "arrival")].advance()
        self.resources.arrival(op).try_wait(phase)

    def _pad(self, op: ir.Operation) -> None:
        region, team = Region.of(op.operands[0]), self.resources.team(op)
        assert region is not None

        def clear() -> None:
            accesses.clear_outside(region, self._memory(op.operands[1]), team.threads)
            fence_proxy("shared")
            team.sync()

        choose(accesses.is_uncut(region), nothing, clear)

    def _open_gate(self, op: ir.Operation) -> None:
        fence_proxy("shared")
        self.resources.gates[get(op, "gate")].arrive()

    def _barrier(self, op: ir.Operation) -> None:
        if get(op, "waits_for_wgmma"):
            wait_wgmma()
        for space in ("shared", "global"):
            if get(op, f"fences_{space}"):
                fence_proxy(space)
        if get(op, "finishes_stores"):
            copies.finish_stores()
        self.resources.team(op).sync()
        if get(op, "then_fences_global"):
            fence_proxy("global")


def _vector_type(kind: TensorType) -> ir.Type:
    return vector_of(len(kind.layout.positions), kind.dtype.mlir)
