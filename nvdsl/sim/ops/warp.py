"""What a warp does together: shuffles, votes, elections and matrix loads and stores."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from nvdsl.core.errors import KernelError
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.undefined import Cause, make_undefined, marks_of, set_marks, using
from nvdsl.sim.memory.actors import AccessSite
from nvdsl.sim.memory.conflicts import Agent
from nvdsl.sim.memory.spaces import JUNK
from nvdsl.sim.ops.arith import BINARY
from nvdsl.sim.values import NDArray, Registers, Value, spread, stack, uniform, varies


def collective(op: Op, what: str, action: Step, mask: int | None = None) -> Step:
    """Run `action` once the strand holds the lanes in the register `mask`, or whole warps."""
    pc = op.decoder.next_step

    def step(strand: Strand, r: Registers) -> int | None:
        if not strand.has_whole_warps:
            needed = _members(strand, -1 if mask is None else r[mask])
            if signal := strand.gather(pc, needed, what):
                return signal
        return action(strand, r)

    return step


def _members(strand: Strand, mask: Value) -> NDArray:
    """The threads that the lanes' masks name."""
    named = (spread(mask, strand.size).astype(np.int64)[:, None] >> np.arange(32) & 1).astype(bool)
    members = np.unique(((strand.warps << 5)[:, None] + np.arange(32))[named])
    return members[members < strand.block.size]


@handles("nvvm.bar.warp.sync")
def _sync_warp(op: Op) -> Step:
    """It is not aligned, so lanes may meet at different instructions."""
    (mask,), pc, masks = op.operands, op.decoder.next_step, op.decoder.code.warp_barrier_masks
    masks[pc] = mask

    def partners(strand: Strand) -> list[Strand]:
        """The strands at other warp barriers, if with them no lane is missing."""
        found = [
            other
            for other in strand.gathering()
            if other.pc != pc and other.pc in masks and np.isin(other.warps, strand.warps).any()
        ]
        present = np.concatenate([each.threads for each in (strand, *found)])
        for each in (strand, *found):
            needed = _members(each, each.registers[mask if each is strand else masks[each.pc]])
            if not np.isin(needed[strand.block.running[needed]], present).all():
                return []
        return found

    def action(strand: Strand, r: Registers) -> None:
        strand.model.sync_warps(strand.team)

    at_this_one = collective(op, "a warp barrier", action, mask)

    def step(strand: Strand, r: Registers) -> int | None:
        if strand.has_whole_warps or not (others := partners(strand)):
            return at_this_one(strand, r)
        threads = np.sort(np.concatenate([each.team.threads for each in (strand, *others)]))
        strand.model.sync_warps(strand.model.team(threads))
        for other in others:
            strand.queues.gathering.remove(other)
            other.pc += 1
            other.wake()
        return None

    return step


def _from_lanes(strand: Strand, value: Value, sources: NDArray) -> Value:
    """Each lane's copy of `value` in lane `sources` of its warp. An absent lane gives junk."""
    if not varies(value) or value.shape[-1] != strand.size:
        return value
    by_thread = np.full(
        (*value.shape[:-1], (strand.block.size + 31 & -32) * value.itemsize), JUNK, np.uint8
    )
    table = by_thread != 0 if value.dtype.kind == "b" else by_thread.view(value.dtype)
    table[..., strand.columns] = value
    moved = table[..., strand.threads & -32 | sources]
    return uniform(moved) if value.dtype.kind == "i" else moved


def _moves_marks(op: Op, value: int, out: int) -> Callable[[Strand, NDArray], int | None]:
    """A shuffle moves what is undefined too, and takes that from any lane which is absent."""
    causes = op.decoder.code.causes
    cause = causes.add(
        Cause(
            KernelError,
            "use of an undefined value",
            op.line,
            "a shuffle takes it from a lane that has exited or does not exist",
            "Keep every lane until after the shuffle, with a neutral value if need be, or discard "
            "what such a lane gives with nv.where().",
        )
    )
    op.rule = using([x for x in op.operands if x != value], causes, op.line)

    def move(strand: Strand, sources: NDArray) -> int | None:
        if strand.block.undefined:
            moved = _from_lanes(strand, marks_of(strand, value), sources)
            set_marks(strand, out, np.maximum(spread(moved, strand.size), 0))
        if strand.has_whole_warps and strand.size % 32 == 0:
            return None
        absent = ~np.isin(strand.threads & -32 | sources, strand.threads)
        return make_undefined(strand, out, absent, cause) if absent.any() else None

    return move


def _source_lanes(
    kind: str, lane: NDArray, offset: Value, control: Value
) -> tuple[NDArray, NDArray]:
    """The lane that `shfl.sync` reads, and whether that is in range."""
    offset, segment = offset & 31, control >> 8 & 31
    limit = lane & segment | control & 31 & ~segment
    source = {
        "up": lambda: lane - offset,
        "down": lambda: lane + offset,
        "bfly": lambda: lane ^ offset,
        "idx": lambda: lane & segment | offset & ~segment,
    }[kind]()
    valid = source >= limit if kind == "up" else source <= limit
    return np.where(valid, source, lane), valid


@handles("nvvm.shfl.sync")
def _shfl(op: Op) -> Step:
    (mask, value, offset, control), out, kind = op.operands, op.result, op.word("kind")
    with_validity, move_marks = op.has("return_value_and_is_valid"), _moves_marks(op, value, out)

    def action(strand: Strand, r: Registers) -> int | None:
        sources, valid = _source_lanes(kind, strand.threads & 31, r[offset], r[control])
        moved = _from_lanes(strand, r[value], sources)
        r[out] = (moved, valid) if with_validity else moved
        return move_marks(strand, sources)

    return collective(op, "a shuffle", action, mask)


@handles("gpu.shuffle")
def _shuffle(op: Op) -> Step:
    (value, offset, width), (out, validity) = op.operands, op.results
    kind, mask = op.word("mode").replace("xor", "bfly"), op.decoder.new_register()
    move_marks = _moves_marks(op, value, out)

    def make_mask(strand: Strand, r: Registers) -> None:
        r[mask] = (np.int64(1) << r[width]) - 1

    def action(strand: Strand, r: Registers) -> int | None:
        control = 32 - r[width] if kind == "up" else r[width] - 1
        sources, r[validity] = _source_lanes(kind, strand.threads & 31, r[offset], control)
        r[out] = _from_lanes(strand, r[value], sources)
        return move_marks(strand, sources)

    op.decoder.add(make_mask, op.line)
    return collective(op, "a shuffle", action, mask)


def _ballot(strand: Strand, predicate: Value, mask: Value) -> NDArray:
    bits = spread(predicate, strand.size).astype(np.int64) << (strand.threads & 31)
    return np.bincount(strand.warps, bits).astype(np.int64)[strand.warps] & mask  # type: ignore[no-any-return]


@handles("nvvm.vote.sync")
def _vote(op: Op) -> Step:
    (mask, predicate), out, kind = op.operands, op.result, op.word("kind")

    def action(strand: Strand, r: Registers) -> None:
        ayes, voters = _ballot(strand, r[predicate], r[mask]), _ballot(strand, True, r[mask])
        answers = {"any": ayes != 0, "all": ayes == voters, "ballot": ayes.astype(np.int32)}
        r[out] = uniform(answers["all"] | ~answers["any"] if kind == "uni" else answers[kind])

    return collective(op, "a vote", action, mask)


@handles("nvvm.elect.sync")
def _elect(op: Op) -> Step:
    mask, out = op.operand("membermask", -1), op.result

    def action(strand: Strand, r: Registers) -> None:
        members = _ballot(strand, True, r[mask])
        r[out] = members & -members == 1 << (strand.threads & 31)

    return collective(op, "elect.sync", action, mask)


@handles("nvvm.redux.sync")
def _redux(op: Op) -> Step:
    (value, mask), out, kind = op.operands, op.result, op.word("kind")
    names = {"max": "maxsi", "min": "minsi", "umax": "maxui", "umin": "minui"}
    if (combine := BINARY.get(names.get(kind, f"{kind}i"))) is None:
        raise op.unsupported(f"redux.sync.{kind}, which Hopper lacks")

    def action(strand: Strand, r: Registers) -> None:
        values, teams = (
            spread(r[value], strand.size),
            strand.warps << 32 | _ballot(strand, True, r[mask]),
        )
        result = np.empty_like(values)
        for team in np.unique(teams):
            result[teams == team] = reduce(combine, values[teams == team])
        r[out] = uniform(result)

    return collective(op, "redux.sync", action, mask)


def _matrix_rows(
    strand: Strand, pointer: Value, count: int, site: AccessSite
) -> tuple[Agent, NDArray]:
    """Who touches each row of `count` 8x8 matrices, and the addresses as `[warps, rows, count]`.

    Lane `8 matrix + row` gives a row's address, but its elements are other lanes'. Of those,
    `4 row + matrix` stands for all, so that the lane with the address gains no order by it.
    """
    if strand.size % 32:
        raise KernelError("ldmatrix and stmatrix need all 32 lanes of a warp", site.line)
    addresses, agent = access.lane_addresses(strand, pointer), strand.agent
    giving = agent
    if count < 4:
        lanes = (strand.threads & 31 < 8 * count).nonzero()[0]
        giving, addresses = strand.model.agent_of_lanes(agent, lanes), addresses[lanes]
        agent = strand.model.agent_of_lanes(agent, (strand.threads & 3 < count).nonzero()[0])
    access.count_banks(strand, giving, site, addresses, 16)
    return agent, addresses.reshape(-1, count, 8).transpose(0, 2, 1).ravel()


@handles("nvvm.ldmatrix")
def _load_matrix(op: Op) -> Step:
    (pointer,), out, count = op.operands, op.result, op.attribute("num").value
    site, transposed = op.site("reads"), op.word("layout") == "col"

    def action(strand: Strand, r: Registers) -> None:
        agent, addresses = _matrix_rows(strand, r[pointer], count, site)
        data = access.load_bytes(strand, agent, site, addresses, 16, 16)
        matrices = data.view(np.uint16).reshape(-1, 8, count, 8)
        matrices = matrices.transpose((2, 0, 3, 1) if transposed else (2, 0, 1, 3))
        registers = np.ascontiguousarray(matrices).view(np.int32).reshape(count, -1)
        r[out] = tuple(registers) if count > 1 else registers[0]

    return collective(op, "ldmatrix", action)


@handles("nvvm.stmatrix")
def _store_matrix(op: Op) -> Step:
    pointer, *sources = op.operands
    site, transposed, count = op.site("writes"), op.word("layout") == "col", len(sources)

    def action(strand: Strand, r: Registers) -> None:
        agent, addresses = _matrix_rows(strand, r[pointer], count, site)
        registers = spread(stack([r[source] for source in sources]), strand.size)
        matrices = registers.view(np.uint16).reshape(count, -1, 8, 8)
        matrices = matrices.transpose((1, 3, 0, 2) if transposed else (1, 2, 0, 3))
        data = np.ascontiguousarray(matrices).view(np.uint8).reshape(-1, 16)
        access.store_bytes(strand, agent, site, addresses, data, 16)

    return collective(op, "stmatrix", action)
