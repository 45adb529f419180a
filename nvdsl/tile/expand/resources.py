"""What a kernel's expansion sets up once: its teams, shared memory, rings and writers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from mlir import ir

from nvdsl.compose.exchange import ClusterExchange
from nvdsl.compose.mainloop import PingPong
from nvdsl.compose.pipeline import Pipeline, PipelineState
from nvdsl.compose.scheduler import JobQueue
from nvdsl.compose.writer import TileWriter
from nvdsl.core import dtypes
from nvdsl.core.hopper import WARPGROUP_SIZE
from nvdsl.emit import nvvm
from nvdsl.emit.ops import only_if
from nvdsl.hw.threads import elect, sync_block, sync_warpgroup, warpgroup_id
from nvdsl.hw.tiles import Tile, shared_tile
from nvdsl.lang.entry import inline
from nvdsl.lang.values import memory
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.number import Integer, Number
from nvdsl.mbarrier import Mbarrier, Mbarriers
from nvdsl.tile.analysis.dependence import terminator
from nvdsl.tile.buffers import SharedTile, Storage
from nvdsl.tile.dialect import get
from nvdsl.tile.expand.accesses import Memory
from nvdsl.tile.expand.boxes import (
    TensorMaps,
    stage_bytes,
    stored_shape,
    subtile_shape,
    warpgroup_part,
)
from nvdsl.tile.expand.moves import Scratch
from nvdsl.tile.program import TileProgram, type_of, written_before
from nvdsl.tile.regions import Region, region_written

_PREFETCHING_THREAD = 32  # not the one that initialises the barriers


class ThreadGroup(NamedTuple):
    """The threads that do an op together. `leader` is the one that starts TMA."""

    threads: int
    leader: Number
    sync: Callable[[], None]
    number: Integer = 0  # among the consumers that alternate


class Resources:
    def __init__(self, program: TileProgram) -> None:
        self.program, self.maps = program, TensorMaps()
        self._end = program.scope.shared_bytes
        with written_before(program.start):
            if program.teams == 1:
                self.consumers = ThreadGroup(program.threads, elect("block"), sync_block)
            else:
                self.consumers = ThreadGroup(
                    program.threads, elect(), sync_warpgroup, warpgroup_id()
                )
        self.producers = self.consumers
        if program.producer is not None:
            with written_before(program.producer):
                self.producers = ThreadGroup(WARPGROUP_SIZE, elect(), sync_warpgroup)
        self._storage = {
            Storage(op): self._allocate(Storage(op)) for op in program.ops("tile.shared")
        }
        self.rings = {op: self._ring(op) for op in program.ops("tile.ring")}
        self._create_arrivals()
        self._create_gates()
        self._create_writers()
        self._scratch = {
            op: self._allocate_scratch(op) for op in program.ops() if get(op, "scratch")
        }
        program.scope.shared_bytes = self._end
        if gathers := program.ops("tile.all_gather"):
            with written_before(program.top, gathers[0].location, "barriers for all_gather"):
                self.exchange = ClusterExchange(name="tile.all_gather")
        self._queues: dict[ir.Value, JobQueue] = {}

    @contextmanager
    def _placed(self, op: ir.Operation) -> Iterator[None]:
        """Have the allocation inside take the place that `op` was given."""
        scope = self.program.scope
        scope.shared_bytes = get(op, "offset")
        yield
        self._end = max(self._end, scope.shared_bytes)

    def team(self, op: ir.Operation) -> ThreadGroup:
        return self.producers if self.program.in_producer(op) else self.consumers

    def _allocate(self, buffer: Storage) -> Tile | Array:
        kind, count = buffer.type, buffer.stages or self.program.teams
        count = 2 if get(buffer.op, "doubled") else count
        with written_before(self.program.top, buffer.op.location), self._placed(buffer.op):
            if buffer.swizzle is None:
                length = stage_bytes(buffer) // kind.dtype.itemsize
                return memory.shared((count, length), kind.dtype, name=str(buffer))
            shape = (count, *stored_shape(buffer.whole))
            stack = shared_tile(shape, kind.dtype, swizzle=buffer.swizzle, name=str(buffer))
            return stack.T if buffer.column_major else stack

    def whole(self, tile: SharedTile) -> Tile | Array:
        """The stage of its buffer that a view is in."""
        buffer = tile.buffer
        stage = self.consumers.number if tile.stage is None else tile.stage
        storage = self._storage[buffer]
        if isinstance(storage, Tile):
            return storage[stage, ...]
        assert storage.marker is not None
        offset = get(buffer.op, "offset") + stage * stage_bytes(buffer)
        matrix = memory.shared_view(
            stored_shape(buffer.whole), tile.dtype, offset, storage.marker.result
        )
        return matrix.T if buffer.column_major else matrix

    def view(self, tile: SharedTile) -> Tile | Array:
        return tile.part_of(self.whole(tile))

    def memory(self, item: ir.Value) -> Memory:
        """What an operand stands for, as threads address it."""
        if (tile := SharedTile.of(item)) is None:
            region = Region.of(item)
            assert region is not None
            return region
        view = self.view(tile)
        return view if isinstance(view, Tile) else Region(view, rises=False)

    def _ring(self, op: ir.Operation) -> Pipeline:
        program, name = self.program, get(op, "name")
        with written_before(program.top, op.location, f"barriers for {name}"):
            return Pipeline(
                get(op, "stages"),
                consumers=program.warpgroups,
                producers=1 if program.has_lone_producer else self.producers.threads,
                multicast=get(op, "multicast", False),
                release_by="warp" if get(op, "read_by_threads") else "warpgroup",
                cp_async=not program.has_lone_producer,
                fences=False,
                name=name.replace(", ", "+"),
            )

    def _create_arrivals(self) -> None:
        program = self.program
        if not program.arrivals:
            return
        location = program.ops("tile.arrived")[0].location
        with written_before(program.top, location, "barriers for single copies"):
            self._arrivals = Mbarriers(program.arrivals * program.teams, name="tile.copy")
            with only_if(thread_rank() == 0):
                for barrier in self._arrivals:
                    barrier.init(1)
            self.phases = [PipelineState(1) for _ in range(program.arrivals)]

    def _create_gates(self) -> None:
        if gates := self.program.ops("tile.open_gate"):
            with written_before(self.program.top, gates[0].location, "barriers for reuse"):
                self.gates = Mbarriers(len(gates), name="reuse")
                with only_if(thread_rank() == 0):
                    for barrier in self.gates:
                        barrier.init(self.program.threads)

    def arrival(self, op: ir.Operation) -> Mbarrier:
        return self._arrivals[get(op, "arrival") * self.program.teams + self.consumers.number]

    def _create_writers(self) -> None:
        program, self.writers = self.program, dict[int, TileWriter]()
        stores = [op for op in program.ops("tile.copy") if get(op, "writer") is not None]
        for op in stores:
            number, region = get(op, "writer"), region_written(op)
            part = warpgroup_part(type_of(op.operands[0]), program.threads)
            if number in self.writers or region is None or part is None:
                continue
            with written_before(program.start, op.location), self._placed(op):
                tma = self.maps.tiled(region, subtile_shape(region, part) or ())
                writer = TileWriter(tma, slots=get(op, "slots"), name=f"{region} on its way out")
            self.writers[number] = writer
            if not all(get(x, "announced") for x in stores if get(x, "writer") == number):
                with written_before(program.end, op.location, f"finish the stores to {region}"):
                    writer.drain()

    def _allocate_scratch(self, op: ir.Operation) -> Array:
        name = f"scratch for {op.name.removeprefix('tile.')}"
        with written_before(self.program.top, op.location), self._placed(op):
            return memory.shared(get(op, "bytes"), dtypes.u8, name=name)

    def scratch(self, op: ir.Operation) -> Scratch:
        team, size = self.team(op), get(op, "scratch")
        address = Number(nvvm.low_address(self._scratch[op]), dtypes.i32) + team.number * size
        return Scratch(address, size, team.sync)

    def queue(self, ticket: ir.Operation) -> JobQueue:
        program, counter = self.program, ticket.operands[0]
        if ir.Value(counter) not in self._queues:
            readers = program.threads * program.teams - (not program.specialise)
            if program.specialise and not program.has_lone_producer:
                readers += WARPGROUP_SIZE - 1
            with written_before(program.top, ticket.location, "barriers for the queue of jobs"):
                self._queues[ir.Value(counter)] = inline(JobQueue, counter, readers)
        return self._queues[ir.Value(counter)]

    @functools.cached_property
    def order(self) -> PingPong:
        program, count = self.program, self.program.warpgroups * self.program.teams
        with written_before(program.start, label="set up the turns"):
            order: PingPong = inline(PingPong, warpgroup_id(), count)
        if program.teams == 1:  # the last has passed on once more
            with written_before(program.end, label="end the turns"), only_if(warpgroup_id() == 0):
                order.take()
        return order

    def finish(self) -> None:
        """Fetch the tensor maps early. A block must not exit while its peers still signal it."""
        program = self.program
        with written_before(program.top, label="prefetch the tensor maps"):
            with only_if(thread_rank() == _PREFETCHING_THREAD) if self.maps.made else nullcontext():
                for tma in self.maps.made.values():
                    tma.prefetch()
        end = program.end if program.producer is None else terminator(program.producer.parent)
        for op, ring in self.rings.items():
            if get(op, "multicast"):
                with written_before(end, op.location, f"drain {get(op, 'name')}"):
                    with only_if(self.producers.leader):
                        ring.drain()
