"""A matrix product as a run of `wgmma.mma_async`, with the descriptors that it needs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from mlir import ir

from nvdsl.core import dtypes, ptx
from nvdsl.core.dtypes import DType
from nvdsl.core.hopper import WGMMA_K_BYTES, WGMMA_M
from nvdsl.emit.nvvm import inline_asm
from nvdsl.emit.ops import (
    combine,
    constant,
    constant_value,
    defining_op,
    elements,
    emit,
    from_elements,
    pick,
    replace_slice,
    value,
)

_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
_UNSWIZZLED_PANEL = 16
_CHUNK = 16  # the bytes in which a descriptor counts


def panel_bytes(swizzle: int) -> int:
    """The width of the column panels in which a tile is stored."""
    return swizzle or _UNSWIZZLED_PANEL


def _in_chunks(address: ir.Value) -> tuple[list[ir.Value], list[ir.Value]]:
    """The terms of a sum: those seen to be whole chunks, counted in chunks; and the others.

    The others are mostly the same in each step of a loop. A stage's descriptor is then one
    multiply-add away from its index, where shifting and masking the whole address takes five steps.
    """
    op = defining_op(address)
    if (known := constant_value(address)) is not None and known % _CHUNK == 0:
        return [constant(known // _CHUNK)], []
    if op is not None and op.name == "arith.addi":
        left, right = (_in_chunks(term) for term in op.operands)
        return left[0] + right[0], left[1] + right[1]
    if op is not None and op.name == "arith.muli":
        index, stride = op.operands[0], constant_value(op.operands[1])
        if stride is not None and stride % _CHUNK == 0:
            return [combine("arith.muli", index, stride // _CHUNK)], []
    return [], [address]


@dataclass(frozen=True)
class SharedOperand:
    """A matrix stored as panels of whole rows, `panel_stride` bytes apart.

    A stored row runs along K if `k_major`, and otherwise along M or N.
    """

    address: ir.Value
    dtype: DType
    swizzle: int
    panel_stride: int
    k_major: bool

    def descriptors(self, rows: int, tile_k: int) -> dict[tuple[int, int], ir.Value]:
        """The descriptor of each instruction, by its first row and its first K."""
        width = panel_bytes(self.swizzle)
        eight_rows = 8 * width
        if self.swizzle:
            leading, stride = (16 if self.k_major else self.panel_stride), eight_rows
        elif self.k_major:
            leading, stride = self.panel_stride, eight_rows
        else:
            leading, stride = eight_rows, self.panel_stride
        # Stepping in the low word alone spares a 64-bit addition for each instruction.
        add = partial(combine, "arith.addi")
        steps, bases = _in_chunks(self.address)
        base = reduce(add, bases) if bases else constant(0)
        start = combine("arith.shrui", combine("arith.andi", base, 0x3FFFF), 4)
        low = reduce(add, steps, combine("arith.ori", start, leading >> 4 << 16))
        if tile_k > 8 * WGMMA_K_BYTES // self.dtype.itemsize:
            # Hoisted out of a loop, so many descriptors would fill the uniform registers.
            low = pin_scalar(low)
        high = stride >> 4 << 32 | _SWIZZLE_CODES[self.swizzle] << 62

        def descriptor(row: int, k: int) -> ir.Value:
            stored_row, column = (row, k) if self.k_major else (k, row)
            panel, within = divmod(column * self.dtype.itemsize, width)
            offset = panel * self.panel_stride + stored_row * width + within
            word = combine("arith.addi", low, offset >> 4) if offset else low
            return combine("arith.ori", value("arith.extui", "i64", word), high)

        return {
            (row, k): descriptor(row, k)
            for k in range(0, tile_k, WGMMA_K_BYTES // self.dtype.itemsize)
            for row in range(0, rows, WGMMA_M)
        }


@dataclass(frozen=True)
class RegisterOperand:
    """A in registers: a vector of i32, four for each instruction, by rows and then by K."""

    words: ir.Value
    dtype: DType


def pin(registers: ir.Value) -> ir.Value:
    """The same vector, which LLVM can neither compute later nor use earlier than here."""
    dtype = dtypes.as_dtype(registers.type.element_type)
    return inline_asm(ptx.pin(dtype), registers.type, registers)


def pin_scalar(register: ir.Value) -> ir.Value:
    """As `pin`: what is computed from the result stays in the loop that needs it."""
    return elements(pin(from_elements([register])))[0]


def wait(pending: int) -> None:
    emit("nvvm.wgmma.wait.group.sync.aligned", group=f"{pending} : i64")


def commit() -> None:
    emit("nvvm.wgmma.commit.group.sync.aligned")


def multiply(
    accumulator: ir.Value,
    a: SharedOperand | RegisterOperand,
    b: SharedOperand,
    shape: tuple[int, int, int],
    accumulate: ir.Value | None = None,
) -> ir.Value:
    """Fence, and start `accumulator + a @ b` of `shape` (M, N, K). Nothing is committed.

    Where the i1 `accumulate` is false, the accumulator's old values are ignored.
    """
    rows, columns, tile_k = shape
    step = WGMMA_K_BYTES // a.dtype.itemsize
    asm = ptx.wgmma(
        columns,
        a.dtype,
        b.dtype,
        a_in_registers=isinstance(a, RegisterOperand),
        transpose_a=isinstance(a, SharedOperand) and not a.k_major,
        transpose_b=not b.k_major,
    )
    if isinstance(a, SharedOperand):
        lefts = a.descriptors(rows, tile_k)
    else:
        inline_asm(ptx.READY, None, a.words)
        starts = [(row, k) for row in range(0, rows, WGMMA_M) for k in range(0, tile_k, step)]
        lefts = {at: pick(a.words, range(4 * i, 4 * i + 4)) for i, at in enumerate(starts)}
    rights = b.descriptors(1, tile_k)
    always = constant(1, "i1")
    held = columns // 2
    parts = [pick(accumulator, range(i * held, (i + 1) * held)) for i in range(rows // WGMMA_M)]
    emit("nvvm.wgmma.fence.aligned")
    for k in range(0, tile_k, step):
        adds = always if k or accumulate is None else accumulate
        for i, part in enumerate(parts):
            parts[i] = inline_asm(asm, part.type, part, lefts[i * WGMMA_M, k], rights[0, k], adds)
    for i, part in enumerate(parts):
        accumulator = replace_slice(accumulator, i * held, part)
    return accumulator
