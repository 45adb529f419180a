"""wgmma: descriptors, fragment layouts, and the groups that a warpgroup waits for.

The product is computed at once. Its result stays `Pending`, and its reads of shared memory stay
unordered, until a wait retires its group.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from nvdsl.core import hopper
from nvdsl.core.errors import KernelError
from nvdsl.sim import access
from nvdsl.sim.machine.accumulators import data_of, moving
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.undefined import using
from nvdsl.sim.memory.actors import AccessSite
from nvdsl.sim.memory.conflicts import Agent
from nvdsl.sim.memory.swizzle import operand_chunks
from nvdsl.sim.ops.asm import asm_text, handles_asm
from nvdsl.sim.ops.warpgroup import whole_warpgroup
from nvdsl.sim.values import (
    RAW,
    NDArray,
    Pending,
    Registers,
    Value,
    as_bytes,
    stack,
    uniform,
    varies,
)

_TYPES: dict[str, type] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
}
_TEXT = re.compile(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k\d+\.[fs]32\.(\w+)\.(\w+) "
    r"\$0, \$2, \$3, \$4((?:, -?\d)*);"
)


@cache
def _values_by_bits(name: str) -> NDArray:
    size = np.dtype(_TYPES[name]).itemsize
    return np.arange(256**size).astype(RAW[size]).view(_TYPES[name]).astype(np.float32)


def as_floats(data: NDArray, name: str) -> NDArray:
    """Bytes of the PTX type `name` as f32, which holds each of them exactly."""
    if name == "tf32":  # the tensor cores ignore the low 13 bits
        return (data.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    table = _values_by_bits(name)
    return table.take(data.view(np.uint16) if len(table) > 256 else data)


def _from_fragment(registers: NDArray) -> NDArray:
    """A's `[64, 32]` bytes. Thread `32 warp + 4 row + quad` has registers `2 k_half + row_half`."""
    parts = as_bytes(registers, hopper.WARPGROUP_SIZE).reshape(4, 8, 4, 2, 2, 4)
    return parts.transpose(0, 4, 1, 3, 2, 5).reshape(hopper.WGMMA_M, hopper.WGMMA_K_BYTES)


def _to_fragment(transposed: NDArray) -> NDArray:
    """D from `[N, 64]` to `[N / 2, 128]`.

    Row `16 warp + 8 half + row` and column `8 tile + 2 quad + odd` is register
    `4 tile + 2 half + odd` of thread `32 warp + 4 row + quad`.
    """
    parts = transposed.reshape(-1, 4, 2, 4, 2, 8)
    return parts.transpose(0, 4, 2, 3, 5, 1).reshape(-1, hopper.WARPGROUP_SIZE)


@dataclass(frozen=True)
class Multiply:
    n: int
    a_type: str
    b_type: str
    transpose_a: bool
    transpose_b: bool
    sign: int
    site: AccessSite

    def _operand(
        self, strand: Strand, descriptor: Value, extent: int, name: str, mn_major: bool
    ) -> NDArray:
        """`[extent, K]`"""
        descriptor = uniform(descriptor)
        if varies(descriptor):
            raise KernelError(
                "the threads of a warpgroup give wgmma different descriptors", self.site.line
            )
        if descriptor >> 49 & 7:
            raise KernelError(
                "the simulator does not know a descriptor's base offset", self.site.line
            )
        chunks = operand_chunks(int(descriptor), extent, mn_major=mn_major)
        agent = Agent(strand.team, strand.warpgroup.actor, is_async=True)
        data = access.read_chunks(strand, agent, self.site, chunks)
        values = as_floats(data, name)
        return values.reshape(-1, extent).T if mn_major else values.reshape(extent, -1)

    def issue(
        self, strand: Strand, accumulator: Value, a: Value, b: Value, accumulate: Value
    ) -> Pending:
        group = strand.warpgroup
        in_registers = a.ndim == 2
        if not group.fenced and (type(accumulator) is not Pending or in_registers):
            what = "its A operand" if in_registers else "its accumulator"
            message = f"a wgmma needs a wgmma.fence after other instructions have written {what}"
            raise KernelError(message, self.site.line)
        if in_registers:
            left = as_floats(_from_fragment(a), self.a_type)
        else:
            left = self._operand(strand, a, hopper.WGMMA_M, self.a_type, self.transpose_a)
        right = self._operand(strand, b, self.n, self.b_type, self.transpose_b)
        old = data_of(accumulator)
        # A sum of 32 products of 8-bit integers is below 2^24, so f32 holds it exactly.
        result = _to_fragment(right @ (left.T * self.sign)).astype(old.dtype, copy=False)
        accumulate = uniform(accumulate)
        if varies(accumulate):
            result += np.where(accumulate, old, 0)
        elif accumulate:
            result += old
        group.issued += 1
        group.lines[group.issued] = self.site.line
        return Pending(result, np.full((len(result), 1), group.issued))


def _by_warpgroup(op: Op, what: str, action: Step) -> Step:
    pc, line = op.decoder.next_step, op.line
    return lambda strand, r: whole_warpgroup(strand, pc, what, line) or action(strand, r)


@handles_asm("wgmma.mma_async")
def _inline(op: Op) -> Step:
    match = _TEXT.fullmatch(asm_text(op))
    if match is None or not {match[2], match[3]} <= _TYPES.keys():
        raise op.unsupported(f"the inline PTX {asm_text(op)!r}")
    flags = [int(flag) for flag in match[4].split(",")[1:]]
    (scale_a, scale_b), transposes = flags[:2] or (1, 1), [0, 0, *flags[2:]][-2:]
    n, sign = int(match[1]), scale_a * scale_b
    multiply = Multiply(n, match[2], match[3], *map(bool, transposes), sign, op.site("reads"))  # type: ignore[call-arg, arg-type]
    operands, out = op.operands, op.result
    op.rule = using(operands, op.decoder.code.causes, op.line)

    def action(strand: Strand, r: Registers) -> None:
        r[out] = multiply.issue(strand, *[r[operand] for operand in operands])

    return _by_warpgroup(op, "a wgmma", action)


@handles("nvvm.wgmma.mma_async")
def _raw(op: Op) -> Step:
    (struct, a, b), out = op.operands, op.result
    types = op.word("typeA"), op.word("typeB")
    if op.word("typeD") == "f16" or not set(types) <= _TYPES.keys():
        raise op.unsupported(f"a wgmma of {types[0]} into {op.word('typeD')}")
    multiply = Multiply(
        int(re.findall(r"n = (\d+)", str(op.attribute("shape")))[0]),
        *types,
        transpose_a=op.word("layoutA") == "col",
        transpose_b=op.word("layoutB") == "row",
        sign=1 if op.word("scaleA") == op.word("scaleB") else -1,
        site=op.site("reads"),
    )
    accumulate, gather = op.word("scaleD") == "one", moving(lambda *scalars: stack(scalars))

    def action(strand: Strand, r: Registers) -> None:
        result = multiply.issue(strand, gather(*r[struct]), r[a], r[b], accumulate)
        r[out] = tuple(Pending(row, result.writers[0, 0]) for row in result.data)

    return _by_warpgroup(op, "a wgmma", action)


@handles("nvvm.wgmma.fence.aligned")
def _fence(op: Op) -> Step:
    def action(strand: Strand, r: Registers) -> None:
        strand.warpgroup.fenced = True

    return _by_warpgroup(op, "wgmma.fence", action)


@handles("nvvm.wgmma.commit.group.sync.aligned")
def _commit(op: Op) -> Step:
    def action(strand: Strand, r: Registers) -> None:
        group = strand.warpgroup
        group.committed = group.issued
        group.groups.append((group.issued, strand.grid.time.tick()))

    return _by_warpgroup(op, "wgmma.commit_group", action)


@handles("nvvm.wgmma.wait.group.sync.aligned")
def _wait(op: Op) -> Step:
    pending, line = op.attribute("group").value, op.line

    def action(strand: Strand, r: Registers) -> None:
        group = strand.warpgroup
        while len(group.groups) > pending:
            # Each thread learns that the whole warpgroup's multiplies are over, and no more.
            last, time = group.groups.popleft()
            strand.model.wait_for(strand.team, group.actor, time)
            for number in range(group.retired + 1, last + 1):
                del group.lines[number]
                group.fenced = False
            group.retired = last
        group.last_wait = line, pending

    return _by_warpgroup(op, "wgmma.wait_group", action)
