"""`mma.sync` and `mma.sp` on one thread's registers, for the language and for `nvgpu`'s ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import SourceLine
from nvdsl.emit.ops import constant, elements, emit, pick, value, vector_of

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class OperandType:
    """One of PTX's multiplicand types. `storage` holds `packed` of its elements."""

    storage: DType
    accumulators: tuple[DType, ...]  # the default first
    shapes: tuple[Shape, ...]
    sparse_shapes: tuple[Shape, ...] = ()
    packed: int = 1


_HALVES, _SPARSE_HALVES = ((16, 8, 8), (16, 8, 16)), ((16, 8, 16), (16, 8, 32))
_BYTES = ((8, 8, 16), (16, 8, 16), (16, 8, 32))
_NIBBLES = OperandType(dtypes.u8, (dtypes.i32,), ((8, 8, 32), (16, 8, 32), (16, 8, 64)), packed=2)
OPERANDS = {
    "f16": OperandType(dtypes.f16, (dtypes.f32, dtypes.f16), ((8, 8, 4), *_HALVES), _SPARSE_HALVES),
    "bf16": OperandType(dtypes.bf16, (dtypes.f32,), _HALVES, _SPARSE_HALVES),
    "tf32": OperandType(dtypes.f32, (dtypes.f32,), ((16, 8, 4), (16, 8, 8))),
    "f64": OperandType(dtypes.f64, (dtypes.f64,), ((8, 8, 4),)),
    "s8": OperandType(dtypes.i8, (dtypes.i32,), _BYTES),
    "u8": OperandType(dtypes.u8, (dtypes.i32,), _BYTES),
    "s4": _NIBBLES,
    "u4": _NIBBLES,
    "b1": OperandType(
        dtypes.u8, (dtypes.i32,), ((8, 8, 128), (16, 8, 128), (16, 8, 256)), packed=8
    ),
}
NAMES = {kind.storage: name for name, kind in OPERANDS.items() if kind.packed == 1}
_INTEGERS = ({"s8", "u8"}, {"s4", "u4"})


def shape_name(shape: Shape) -> str:
    return "m{}n{}k{}".format(*shape)


@dataclass(frozen=True)
class Instruction:
    shape: Shape
    a: str
    b: str
    accumulator: DType
    sparse: bool = False
    saturate: bool = False
    xor: bool = False

    @property
    def takes_integers(self) -> bool:
        return any({self.a, self.b} <= pair for pair in _INTEGERS)

    def check(self, line: SourceLine | None = None) -> None:
        kind, name = OPERANDS[self.a], "mma.sp" if self.sparse else "mma.sync"
        shapes = kind.sparse_shapes if self.sparse else kind.shapes
        rules = {
            f"{name} cannot multiply {self.a} by {self.b}; only signs may differ": (
                self.a == self.b or self.takes_integers
            ),
            f"{name} takes f16 or bf16, not {self.a}": bool(shapes),
            f"{name} has no shape {shape_name(self.shape)} for {self.a}; "
            f"it has {', '.join(map(shape_name, shapes))}": self.shape in shapes,
            f"{name} of {self.a} accumulates in {' or '.join(map(str, kind.accumulators))}, "
            f"not {self.accumulator}": self.accumulator in kind.accumulators,
            f"saturate is for 8- and 4-bit integers, not {self.a}": (
                self.takes_integers or not self.saturate
            ),
            f"xor is for b1, not {self.a}": self.a == "b1" or not self.xor,
        }
        for message, holds in rules.items():
            hopper.require(holds, message, line)

    def run(
        self,
        a: ir.Value,
        b: ir.Value,
        c: ir.Value,
        metadata: ir.Value | None = None,
        selector: int = 0,
        *,
        ordered: bool = True,
    ) -> list[ir.Value]:
        """D's elements, from vectors of this thread's elements in the ISA's order.

        `metadata` is an i32, and `ordered` promises that each pair of its indices rises.
        """
        m, n, k = self.shape
        operands = [
            _registers(a, words=True),
            _registers(b, words=True),
            _registers(c, words=False),
        ]
        overflow = f"#nvvm.mma_int_overflow<{'satfinite' if self.saturate else 'wrapped'}>"
        attributes: dict[str, Any] = {
            "shape": f"#nvvm.shape<m = {m}, n = {n}, k = {k}>",
            "multiplicandAPtxType": f"#nvvm.mma_type<{self.a}>",
            "multiplicandBPtxType": f"#nvvm.mma_type<{self.b}>",
            "intOverflowBehavior": self.takes_integers and overflow,
            "b1Op": self.a == "b1" and f"#nvvm.mma_b1op<{'xor' if self.xor else 'and'}_popc>",
            "results": [f"!llvm.struct<({', '.join(str(x.type) for x in operands[2])})>"],
            "segmented": True,
        }
        if self.sparse:
            extra = (metadata, constant(selector))
            op = emit("nvvm.mma.sp.sync", *operands, *extra, orderedMetadata=ordered, **attributes)
        else:
            attributes |= {"layoutA": "#nvvm.mma_layout<row>", "layoutB": "#nvvm.mma_layout<col>"}
            op = emit("nvvm.mma.sync", *operands, **attributes)
        parts = [
            value("llvm.extractvalue", like.type, op.result, position=[i])
            for i, like in enumerate(operands[2])
        ]
        if self.accumulator is dtypes.f16:
            return [half for pair in parts for half in elements(pair)]
        return parts


def _registers(vector: ir.Value, *, words: bool) -> list[ir.Value]:
    """`nvvm` wants f16 in pairs, f64 as it is, and any other multiplicand as i32."""
    dtype, length = dtypes.as_dtype(vector.type.element_type), vector.type.shape[0]
    if dtype is dtypes.f16:
        return [pick(vector, (i, i + 1)) for i in range(0, length, 2)]
    if words and dtype is not dtypes.f64:
        vector = value("vector.bitcast", vector_of(length * dtype.itemsize // 4, "i32"), vector)
    return elements(vector)
