"""The table of inline PTX: what neither `nvgpu` nor `nvvm` can say.

Each entry becomes one `llvm.inline_asm`. A vector operand or result stands for a list of
registers, which the code generator spells out. The simulator reads the same text.
"""

from __future__ import annotations

from dataclasses import dataclass

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType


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


def store_async(words: int) -> Asm:
    """Store 1, 2 or 4 words in a peer: the operands are the address, the words and the mbarrier."""
    vector = f".v{words}" if words > 1 else ""
    return Asm(
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{vector}.b32 [$0], $1, [$2];",
        "r,r,r,~{memory}",
    )


# Runs nothing, but its operand is computed by then. A pin would copy one that is used again.
READY = Asm("// ready $0", "r")


# The entries below appear only in generated code: the simulator sees the ops that they replace.


def try_wait(*, cluster: bool) -> str:
    """The instruction that tests an mbarrier's phase, and acquires for the block or the cluster."""
    return f"mbarrier.try_wait.parity{'.acquire.cluster' if cluster else ''}.shared::cta.b64"


def wait_parity(*, cluster: bool) -> Asm:
    """The stock lowering's sleep hint adds a slow path to every wait."""
    test = try_wait(cluster=cluster)
    return Asm(
        f"{{ .reg .pred done; again: {test} done, [$0], $1; @!done bra again; }}", "r,r,~{memory}"
    )


# A use of four words that ptxas cannot remove. No grid is so deep.
NEVER_STORED = Asm(
    "{ .reg .pred never; .reg .b32 depth; mov.u32 depth, %nctaid.z; "
    "setp.eq.u32 never, depth, 1048576; @never st.volatile.shared.v4.b32 [depth], $0; }",
    "r",
)

APPROXIMATIONS = {
    "math.exp": "ex2.approx.ftz",
    "math.exp2": "ex2.approx.ftz",
    "math.log": "lg2.approx.ftz",
    "math.log2": "lg2.approx.ftz",
    "math.sqrt": "sqrt.approx.ftz",
    "math.rsqrt": "rsqrt.approx.ftz",
    "math.sin": "sin.approx.ftz",
    "math.cos": "cos.approx.ftz",
    "math.tanh": "tanh.approx",
    "arith.divf": "div.approx.ftz",
}


def approximate(op: str) -> Asm:
    """The special function unit's form of an f32 op; for exp and log, its base-2 part."""
    operands, constraints = ("$1, $2", "=f,f,f") if op == "arith.divf" else ("$1", "=f,f")
    return Asm(f"{APPROXIMATIONS[op]}.f32 $0, {operands};", constraints, has_side_effects=False)


def to_fp8(dtype: DType) -> Asm:
    """Two f32, the high one first, into 16 bits."""
    return Asm(f"cvt.rn.satfinite.{dtype}x2.f32 $0, $1, $2;", "=h,f,f", has_side_effects=False)


def to_integer(source: DType, target: DType) -> Asm:
    """An f32 or f64, truncated and saturated. An 8-bit result comes in a register of 16."""
    kind = f"{'s' if target.is_signed else 'u'}{target.bits}"
    result = {32: "r", 64: "l"}.get(target.bits, "h")
    operand = "d" if source is dtypes.f64 else "f"
    return Asm(f"cvt.rzi.{kind}.{source} $0, $1;", f"={result},{operand}", has_side_effects=False)


def from_fp8(dtype: DType) -> Asm:
    """16 bits into two f16."""
    return Asm(f"cvt.rn.f16x2.{dtype}x2 $0, $1;", "=r,h", has_side_effects=False)
