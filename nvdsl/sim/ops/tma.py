"""TMA: bulk copies of tensor boxes and of plain bytes, and the groups of stores.

A copy moves its bytes at once. Its stamps are those of an asynchronous actor, so whatever
touches them without the right wait is a race, however the timing falls.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import KernelError, MemoryAccessError
from nvdsl.core.program import TensorMap, View
from nvdsl.emit.bounds import is_in_tensor
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.mbarrier import MbarrierState
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.waiting import RETRY
from nvdsl.sim.memory import atomics
from nvdsl.sim.memory.actors import AccessSite, Kind, Ordering, Scope
from nvdsl.sim.memory.conflicts import Agent
from nvdsl.sim.memory.spaces import CHUNK, RANK_SHIFT
from nvdsl.sim.memory.swizzle import box_chunks
from nvdsl.sim.ops.im2col import Column
from nvdsl.sim.values import RAW, NDArray, Registers

_REDUCTIONS: dict[str, Callable[[NDArray, NDArray], NDArray]] = {
    "add": np.add,  # unlike an atomic sum, it keeps subnormals
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


class Box:
    """The part of a tensor that one copy covers. `corner` goes outermost first."""

    def __init__(
        self, strand: Strand, site: AccessSite, tensor_map: TensorMap, corner: list[int]
    ) -> None:
        view, self.shape = tensor_map.view, tensor_map.box
        self.map, self.item = tensor_map, view.dtype.itemsize
        self.size = math.prod(self.shape) * self.item
        self.memory = strand.grid.allocation(view.address, site)
        low = [max(start, 0) for start in corner]
        high = [min(a + n, end) for a, n, end in zip(corner, self.shape, view.shape, strict=True)]
        self.extents = [max(b - a, 0) for a, b in zip(low, high, strict=True)]
        self.inside = tuple(
            slice(a - start, a - start + n)
            for a, start, n in zip(low, corner, self.extents, strict=True)
        )
        self.strides = [stride * self.item for stride in view.strides[:-1]] + [self.item]
        self.address = view.address + sum(a * b for a, b in zip(low, self.strides, strict=True))
        self.is_empty = 0 in self.extents
        if not self.is_empty:
            span = sum((n - 1) * b for n, b in zip(self.extents, self.strides, strict=True))
            self.end = self.address + span + self.item
            access.check_range(strand, site, self.memory, self.address, self.end)

    def addresses(self, unit: int) -> NDArray:
        """Of every `unit` bytes that lie inside the tensor, in row-major order."""
        addresses = self.address + np.arange(0, self.extents[-1] * self.item, unit)
        for extent, stride in zip(self.extents[-2::-1], self.strides[-2::-1], strict=True):
            addresses = (np.arange(extent)[:, None] * stride + addresses).ravel()
        return addresses

    def read(self, strand: Strand, agent: Agent, site: AccessSite) -> NDArray:
        """The whole box as `[chunks, 16]` bytes, filled in where it passes the tensor's edge."""
        data = np.zeros(self.shape, RAW[self.item])
        if self.map.fill_nan:
            data.view(self.map.view.dtype.numpy)[...] = np.nan
        if not self.is_empty:
            memory = self.memory
            if strand.model.needs_to_see(agent, site, memory, self.address, self.end):
                unit = self.item if self.extents[-1] * self.item % CHUNK else CHUNK
                access.note(strand, agent, site, memory, self.addresses(unit), unit)
            offset = self.address - memory.start
            data[self.inside] = np.ndarray(
                self.extents, data.dtype, memory.bytes, offset, self.strides
            )
        return data.view(np.uint8).reshape(-1, CHUNK)

    def clip(self, chunks: NDArray) -> NDArray:
        """Those of a whole box's `chunks` that lie inside the tensor."""
        data = chunks.view(RAW[self.item]).reshape(self.shape)[self.inside]
        return np.ascontiguousarray(data).view(np.uint8).reshape(-1, CHUNK)


def _tile_chunks(tensor_map: TensorMap, address: int, size: int, site: AccessSite) -> NDArray:
    swizzle, row = tensor_map.swizzle, tensor_map.box[-1] * tensor_map.view.dtype.itemsize
    if swizzle and row != swizzle:
        raise KernelError(
            f"the simulator does not know the layout of {row}-byte rows under a {swizzle}-byte "
            "swizzle; make the two equal",
            site.line,
        )
    if past := address % (alignment := hopper.shared_alignment(swizzle)):
        raise MemoryAccessError(
            f"a TMA tile starts {past} bytes past a {alignment}-byte boundary of shared memory; "
            f"with {f'a {swizzle}-byte' if swizzle else 'no'} swizzle it must start on one",
            site.line,
        )
    return box_chunks(address, size, swizzle)


def _plain_chunks(address: int, size: int, site: AccessSite) -> NDArray:
    if size <= 0 or (address | size) % CHUNK:
        message = f"a bulk copy has {size} bytes at {address:#x}; both must be multiples of {CHUNK}"
        raise MemoryAccessError(message, site.line)
    return np.arange(address, address + size, CHUNK)


def _mbarriers(
    strand: Strand, site: AccessSite, target: int, pointer: int, mask: int
) -> list[MbarrierState]:
    """The mbarrier in each block that a load writes to. A `mask` of -1 is no multicast."""
    blocks = strand.cluster.blocks
    if mask == -1:
        mbarrier = access.mbarrier_at(strand, pointer, site)
        if mbarrier.rank != access.shared_target(strand, target, site)[0].rank:
            raise KernelError("a copy's mbarrier must be in the block that it writes to", site.line)
        return [mbarrier]
    if not 0 < mask < 1 << len(blocks):
        message = f"the multicast mask {mask:#b} does not fit a cluster of {len(blocks)}"
        raise KernelError(message, site.line)
    address = pointer % (1 << RANK_SHIFT)
    ranks = [rank for rank in range(len(blocks)) if mask >> rank & 1]
    return [access.mbarrier_at(strand, rank + 1 << RANK_SHIFT | address, site) for rank in ranks]


Fetch = Callable[[Strand, Agent, Registers, int, list[int]], tuple[NDArray, NDArray]]


def _loads(op: Op, operands: list[int], fetch: Fetch) -> Step:
    """`fetch(strand, agent, registers, shared address, operands)` gives the chunks and bytes."""
    fixed = op.operand("dstMem"), op.operand("mbar")
    predicate, multicast = op.operand("predicate", True), op.operand("multicastMask")
    site, signal = op.site("writes"), op.site("signals")

    def step(strand: Strand, r: Registers) -> int | None:
        mask = -1 if r[multicast] is None else r[multicast].astype(np.int64) & 0xFFFF
        copies = []
        for lane, row in strand.each_lane(r[predicate], mask, *[r[x] for x in (*fixed, *operands)]):
            mbarriers = _mbarriers(strand, site, row[1], row[2], row[0])
            team = strand.team_of(lane)
            if not all(mbarrier.is_usable(strand, team, signal) for mbarrier in mbarriers):
                return RETRY
            copies.append((team, mbarriers, row[1] % (1 << RANK_SHIFT), row[3:]))
        model = strand.model
        for team, mbarriers, address, values in copies:
            nearest = min(mbarriers, key=lambda mbarrier: mbarrier.rank != team.rank)
            chunks, data = fetch(strand, Agent(team, nearest.actor, True), r, address, values)
            for mbarrier in mbarriers:
                rank, agent = mbarrier.rank, Agent(team, mbarrier.actor, is_async=True)
                access.write(strand, agent, site, strand.cluster.blocks[rank].shared, chunks, data)
                access.check(
                    strand, model.lifetimes.must_outlive(rank, mbarrier.actor, site, address)
                )
                model.release_by_copy(team, mbarrier.phase.released)
                mbarrier.deliver(data.size, site)
        return None

    return step


def _mode(op: Op) -> str:
    if (mode := op.word("mode", "tile")) not in ("tile", "im2col"):
        raise op.unsupported(f"TMA's {mode} mode")
    return mode


def _stack_axes(op: Op) -> list[int]:
    """The axes, outermost first, along which a copy may not leave its tensor."""
    return [axis for axis, x in enumerate(list(op.view.coordinates)[::-1]) if is_in_tensor(x)]


def _require_inside(view: View, corner: list[int], axes: list[int], site: AccessSite) -> None:
    for axis in axes:
        if not 0 <= corner[axis] < view.shape[axis]:
            raise MemoryAccessError(
                f"TMA's index {corner[axis]} is out of bounds for axis {axis} of {view.name}, "
                f"which has shape {view.shape}; to pad or clip that axis too, "
                "give TMA.tiled pad_stack=True",
                site.line,
            )


def _covered(
    strand: Strand,
    site: AccessSite,
    tensor_map: TensorMap,
    mode: str,
    corner: list[int],
    offsets: list[int],
) -> Box | Column:
    """What a copy reads or writes of its tensor. `corner` and `offsets` go outermost first."""
    view, start = tensor_map.view, corner[-1] * tensor_map.view.dtype.itemsize
    if (mode == "tile") != (tensor_map.im2col is None):
        message = f"a copy in TMA's {mode} mode has a map of {view.name} made for the other mode"
        raise KernelError(message, site.line)
    if len(corner) != len(view.shape):
        message = f"TMA gets {len(corner)} coordinates for {view.name}, of rank {len(view.shape)}"
        raise KernelError(message, site.line)
    if start % CHUNK:
        raise MemoryAccessError(
            f"a TMA box of {view.name} starts at element {corner[-1]} of its row, which is "
            f"byte {start}; that must be a multiple of {CHUNK}",
            site.line,
        )
    if mode == "tile":
        return Box(strand, site, tensor_map, corner)
    return Column(strand, site, tensor_map, corner, [offset & 0xFFFF for offset in offsets])


@handles("nvvm.cp.async.bulk.tensor.shared.cluster.global")
def _load_box(op: Op) -> Step:
    descriptor, site, mode = op.operand("tmaDescriptor"), op.site("reads"), _mode(op)
    offsets, coordinates = op.variadic("im2colOffsets")[::-1], op.variadic("coordinates")[::-1]
    stack_axes = _stack_axes(op)

    def fetch(
        strand: Strand, agent: Agent, r: Registers, address: int, values: list[int]
    ) -> tuple[NDArray, NDArray]:
        rank = len(coordinates)
        _require_inside(r[descriptor].view, values, stack_axes, site)
        box = _covered(strand, site, r[descriptor], mode, values[:rank], values[rank:])
        return _tile_chunks(box.map, address, box.size, site), box.read(strand, agent, site)

    return _loads(op, coordinates + offsets, fetch)


@handles("nvvm.cp.async.bulk.shared.cluster.global", "nvvm.cp.async.bulk.shared.cluster.shared.cta")
def _load_bytes(op: Op) -> Step:
    site = op.site("reads")

    def fetch(
        strand: Strand, agent: Agent, r: Registers, address: int, values: list[int]
    ) -> tuple[NDArray, NDArray]:
        source, size = values
        data = access.load_bytes(
            strand, agent, site, _plain_chunks(source, size, site), CHUNK, CHUNK
        )
        return _plain_chunks(address, size, site), data

    return _loads(op, [op.operand("srcMem"), op.operand("size")], fetch)


def _start_store(
    strand: Strand, lane: int, site: AccessSite, chunks: NDArray
) -> tuple[Agent, NDArray]:
    """Read a store's source. Return the agent that writes its target, and the bytes."""
    block, team, thread = strand.block, strand.team_of(lane), int(strand.threads[lane])
    reader = Agent(team, block.first_actor(Kind.STORE_READ) + thread, is_async=True)
    access.check(
        strand, strand.model.lifetimes.must_outlive(block.rank, reader.actors, site, int(chunks[0]))
    )
    block.store_groups.setdefault(thread, [])
    data = access.read(strand, reader, site, block.shared, chunks, CHUNK)
    return Agent(team, block.first_actor(Kind.STORE_WRITE) + thread, is_async=True), data


@handles("nvvm.cp.async.bulk.tensor.global.shared.cta", "nvvm.cp.async.bulk.tensor.reduce")
def _store_box(op: Op) -> Step:
    mode, stack_axes = _mode(op), _stack_axes(op)
    descriptor, predicate = op.operand("tmaDescriptor"), op.operand("predicate", True)
    operands, kind = [op.operand("srcMem"), *op.variadic("coordinates")[::-1]], op.word("redKind")
    if kind and kind not in _REDUCTIONS:
        raise op.unsupported(f"TMA's {kind} reduction")
    read = op.site("reads")
    write = op.site("atomically updates", Ordering(Scope.GPU)) if kind else op.site("writes")

    def step(strand: Strand, r: Registers) -> None:
        for lane, (address, *corner) in strand.each_lane(r[predicate], *[r[x] for x in operands]):
            _require_inside(r[descriptor].view, corner, stack_axes, write)
            box, view = _covered(strand, write, r[descriptor], mode, corner, []), r[descriptor].view
            message = f"a TMA store starts at {tuple(corner)}; only a load may start before 0"
            hopper.require(min(corner) >= 0, message, write.line)
            agent, data = _start_store(
                strand, lane, read, _tile_chunks(box.map, address, box.size, read)
            )
            if box.is_empty:
                continue
            if box.extents[-1] * box.item % CHUNK:
                hopper.check_tensor_map(
                    view.name, view.shape, view.strides, box.item, stored_to=True, line=write.line
                )
            if kind:
                strand.grid.changes += 1
                access.note(strand, agent, write, box.memory, box.addresses(CHUNK), CHUNK)
                values = box.clip(data).view(view.dtype.numpy).ravel()
                atomics.apply(box.memory, box.addresses(box.item), _REDUCTIONS[kind], values)
            else:
                access.write(strand, agent, write, box.memory, box.addresses(CHUNK), box.clip(data))

    return step


@handles("nvvm.cp.async.bulk.global.shared.cta")
def _store_bytes(op: Op) -> Step:
    operands = [op.operand(name) for name in ("dstMem", "srcMem", "size")]
    read, write = op.site("reads"), op.site("writes")

    def step(strand: Strand, r: Registers) -> None:
        for lane, (target, source, size) in strand.each_lane(True, *[r[x] for x in operands]):
            agent, data = _start_store(strand, lane, read, _plain_chunks(source, size, read))
            access.store_bytes(
                strand, agent, write, _plain_chunks(target, size, write), data, CHUNK
            )

    return step


def _store_groups(strand: Strand) -> list[tuple[int, list[int]]]:
    """The groups of each of the strand's threads that has ever issued a store."""
    return [item for item in strand.block.store_groups.items() if item[0] in strand.threads]


@handles("nvvm.cp.async.bulk.commit.group")
def _commit(op: Op) -> Step:
    def step(strand: Strand, r: Registers) -> None:
        for _, groups in _store_groups(strand):
            groups.append(strand.grid.time.tick())

    return step


@handles("nvvm.cp.async.bulk.wait_group")
def _wait(op: Op) -> Step:
    pending = op.attribute("group").value
    kinds = [Kind.STORE_READ] if op.has("read") else [Kind.STORE_READ, Kind.STORE_WRITE]

    def step(strand: Strand, r: Registers) -> None:
        block = strand.block
        for thread, groups in _store_groups(strand):
            for kind in kinds if len(groups) > pending else ():
                strand.model.wait_for_own(block.first_actor(kind) + thread, groups[-1 - pending])

    return step
