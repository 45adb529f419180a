"""Branches, loops, assertions, printing and the end of a kernel."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from mlir import ir

from nvdsl.core.errors import KernelError, MemoryAccessError
from nvdsl.emit.context import SIMULATED, nested_ops
from nvdsl.sim import access
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import ControlRegion, Step, Strand
from nvdsl.sim.machine.undefined import Rule, copying, using
from nvdsl.sim.machine.waiting import GONE, PAUSE
from nvdsl.sim.ops.arith import unsigned
from nvdsl.sim.values import Registers, Value, spread

# Iterations of a `while` loop in which nothing in the launch changes, before it counts as endless.
_POLLING_ITERATIONS = 1 << 12
_COMPUTING_ITERATIONS = 1 << 18
_REPEATING_ITERATIONS = 3  # if the loop carries nothing new either


@contextmanager
def _region(op: Op) -> Iterator[ControlRegion]:
    """Decode the body of a branch or loop, and end it with the step where its lanes meet again."""
    decoder = op.decoder
    first_read, first_register = len(decoder.reads), len(decoder.code.registers)
    region = ControlRegion(op.results, first_register)
    yield region
    outer = {r for r in decoder.reads[first_read:] if r < first_register} | set(op.operands)
    region.inputs += [r for r in sorted(outer) if decoder.code.registers[r] is None]
    region.end = decoder.next_step

    def end(strand: Strand, r: Registers) -> int | None:
        join = strand.join
        return strand.rejoin(join) if join is not None and join.region is region else None

    decoder.add(end, op.line)


def _body(op: Op, number: int) -> list[int]:
    """Decode one of an op's regions, and return the operands of its terminator."""
    *ops, terminator = op.view.regions[number].blocks[0].operations
    op.decoder.decode(ops)
    return Op(op.decoder, terminator).operands


def _arguments(op: Op, number: int) -> list[int]:
    return [op.decoder.register(value) for value in op.view.regions[number].blocks[0].arguments]


def _placeholder(op: Op) -> int:
    """Leave room for a step whose target is not yet known."""
    op.decoder.add(lambda strand, r: None, op.line)
    return op.decoder.next_step - 1


def _place(op: Op, at: int, step: Step, rule: Rule) -> None:
    op.decoder.code.steps[at], op.decoder.code.rules[at] = step, rule


def _copy(
    op: Op, targets: list[int], sources: list[int], then: int | None = None, at: int | None = None
) -> None:
    """Add a step that copies registers and jumps to `then`, or put it `at` a placeholder."""

    def step(strand: Strand, r: Registers) -> int | None:
        for target, value in zip(targets, [r[source] for source in sources], strict=True):
            r[target] = value
        return then

    _place(op, _placeholder(op) if at is None else at, step, copying(targets, sources))


def _branch(op: Op, region: ControlRegion, condition: int, at: int, otherwise: int) -> None:
    def step(strand: Strand, r: Registers) -> int | None:
        holds = r[condition]
        if type(holds) is np.ndarray:
            count = np.count_nonzero(holds)
            if 0 < count < len(holds):
                return strand.fork(region, holds, at + 1, otherwise)
            holds = count
        return None if holds else otherwise

    _place(op, at, step, using([condition], op.decoder.code.causes, op.line))


@handles("scf.if")
def _if(op: Op) -> None:
    decoder = op.decoder
    with _region(op) as region:
        test = _placeholder(op)
        yielded = _body(op, 0)
        if len(op.view.regions[1].blocks):
            leave = _placeholder(op)
            otherwise = decoder.next_step
            _copy(op, op.results, _body(op, 1))
            _copy(op, op.results, yielded, decoder.next_step, at=leave)
        else:
            otherwise = decoder.next_step
        _branch(op, region, op.operands[0], test, otherwise)


@handles("scf.for")
def _for(op: Op) -> None:
    decoder, line = op.decoder, op.line
    start, stop, stride, *initial = op.operands
    counter, *carried = _arguments(op, 0)
    going_on = decoder.new_register()
    read = unsigned if op.has("unsignedCmp") else lambda value: value

    def enter(strand: Strand, r: Registers) -> None:
        r[going_on] = read(r[start]) < read(r[stop])
        if np.any(r[going_on] & (read(r[stride]) <= 0)):
            raise KernelError("a loop's step is not positive, so it would never end", line)

    def advance(strand: Strand, r: Registers) -> None:
        r[counter] = r[counter] + r[stride]
        r[going_on] = read(r[counter]) < read(r[stop])

    with _region(op) as region:
        region.inputs += [counter, *carried]
        _copy(op, [counter, *carried], [start, *initial])
        decoder.add(enter, line, using([start, stop, stride], decoder.code.causes, line))
        test = _placeholder(op)
        yielded = _body(op, 0)
        _copy(op, carried, yielded)
        decoder.add(advance, line)
        decoder.add(lambda strand, r: test, line)
        _branch(op, region, going_on, test, decoder.next_step)
        _copy(op, op.results, carried)


def _polls(op: ir.Operation) -> bool:
    """Whether an op may be watching for what another thread does."""
    if op.name == "llvm.load":
        return "volatile_" in op.attributes or "ordering" in op.attributes
    return any(word in op.name for word in ("atomic", "cmpxchg", "mbarrier", "nanosleep"))


def _remembers(op: ir.Operation) -> bool:
    """Whether an op can make one iteration differ from the last, though no memory changes."""
    return any(word in op.name for word in (".store", "clock", "timer", "inline_asm"))


def _same(a: Value, b: Value) -> bool:
    return a is b or isinstance(a, np.ndarray | np.generic) and np.array_equal(a, b)


@handles("scf.while")
def _while(op: Op) -> None:
    decoder, line = op.decoder, op.line
    before, after = _arguments(op, 0), _arguments(op, 1)
    polls = any(map(_polls, nested_ops(op.view)))
    patience, share_every = (_POLLING_ITERATIONS, 2) if polls else (_COMPUTING_ITERATIONS, 1024)
    has_memory = any(map(_remembers, nested_ops(op.view)))
    explanation = "in a loop that has turned again and again while no memory changed"

    def share_processor(strand: Strand, r: Registers) -> int | None:
        changes = strand.grid.changes
        strand.idle = strand.idle + 1 if strand.seen_changes == changes else 0
        strand.seen_changes, strand.patience, strand.polls = changes, patience, polls
        if polls and not has_memory and all(_same(r[a], r[b]) for a, b in carried):
            strand.patience = _REPEATING_ITERATIONS
        strand.iterations += 1
        if strand.iterations % share_every:
            return None
        strand.wait(strand.queues.spinning, lambda: explanation)
        return PAUSE

    def restore_patience(strand: Strand, r: Registers) -> None:
        strand.seen_changes, strand.polled = -1, None

    with _region(op) as region:
        _copy(op, before, op.operands)
        top = decoder.next_step
        condition, *forwarded = _body(op, 0)
        region.inputs += forwarded
        test = _placeholder(op)
        _copy(op, after, forwarded)
        yielded = _body(op, 1)
        carried = list(zip(before, yielded, strict=True))
        decoder.add(share_processor, line)
        _copy(op, before, yielded, top)
        _branch(op, region, condition, test, decoder.next_step)
        _copy(op, op.results, forwarded)
        if not polls:
            decoder.add(restore_patience, line)


@handles("gpu.return", "nvvm.exit")
def _exit(op: Op) -> Step:
    def step(strand: Strand, r: Registers) -> int:
        strand.exit()
        block = strand.block
        if not block.live:
            if block.has_waited_for_previous_kernel:
                strand.grid.has_waited_for_previous_kernel = True
                strand.grid.separates_neighbours |= not block.allows_next_kernel_early
            access.check(strand, strand.model.lifetimes.exit(block.rank))
        return GONE

    return step


@handles("cf.assert")
def _assert(op: Op) -> Step:
    (condition,), message, line = op.operands, op.attribute("msg").value, op.line
    is_bounds_check = op.has(SIMULATED)

    def step(strand: Strand, r: Registers) -> None:
        for lane in strand.lanes_where(~r[condition]):
            if is_bounds_check:
                raise MemoryAccessError(f"in {strand.who(lane)}, {message}", line)
            raise KernelError(f"assertion failed in {strand.who(lane)}: {message}", line)

    return step


_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(?:ll)?(.)")


def _format(text: str, values: list[Value]) -> str:
    remaining = iter(values)

    def convert(match: re.Match[str]) -> str:
        flags, kind = match.groups()
        if kind == "%":
            return "%"
        value = next(remaining)
        if kind in "fFeEgG":
            return f"%{flags}{kind}" % float(value)
        number = int(value if kind in "di" else unsigned(value))
        return hex(number) if kind == "p" else f"%{flags}{kind}" % number

    return _CONVERSION.sub(convert, text)


@handles("gpu.printf")
def _printf(op: Op) -> Step:
    text, operands = op.attribute("format").value, op.operands

    def step(strand: Strand, r: Registers) -> None:
        columns = [spread(r[operand], strand.size) for operand in operands]
        rows = (_format(text, [column[lane] for column in columns]) for lane in range(strand.size))
        print("".join(rows), end="", flush=True)

    return step
