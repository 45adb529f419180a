"""The table of inline PTX: what neither `nvgpu` nor `nvvm` can say.

Each entry becomes one `llvm.inline_asm`. A vector operand or result stands for a list of
registers, which the code generator spells out. The simulator reads the same text.
"""

from __future__ import annotations

from dataclasses import dataclass

from nvdsl import dtypes
from nvdsl.dtypes import DType


@dataclass(frozen=True)
class Asm:
    text: str
    constraints: str
    has_side_effects: bool = True


WGMMA_TYPES = {
    dtypes.f16: "f16",
    dtypes.bf16: "bf16",
    dtypes.f32: "tf32",
    dtypes.e4m3: "e4m3",
    dtypes.e5m2: "e5m2",
    dtypes.i8: "s8",
    dtypes.u8: "u8",
}


def wgmma(
    n: int, a: DType, b: DType, *, a_in_registers: bool, transpose_a: bool, transpose_b: bool
) -> Asm:
    """`d = a @ b + (d if accumulate else 0)`, from the operands d, a, b and accumulate.

    `nvvm.wgmma.mma_async` takes neither a run-time `accumulate` nor A from registers.
    """
    result, register = ("s32", "r") if a.is_integer else ("f32", "f")
    flags = [] if a.is_integer else [1, 1]
    if a.bits == 16:
        flags += [int(transpose_b)] if a_in_registers else [int(transpose_a), int(transpose_b)]
    return Asm(
        f"wgmma.mma_async.sync.aligned.m64n{n}k{32 // a.itemsize}"
        f".{result}.{WGMMA_TYPES[a]}.{WGMMA_TYPES[b]} "
        + ", ".join(["$0", "$2", "$3", "$4", *map(str, flags)])
        + ";",
        f"={register},0,{'r' if a_in_registers else 'l'},l,b",
    )


def pin(dtype: DType) -> Asm:
    """Return the operand and run nothing, so that LLVM cannot move its use across a wait."""
    return Asm("// pin $0", "=f,0" if dtype is dtypes.f32 else "=r,0")
