"""wgmma: the asynchronous matrix multiply of a warpgroup, and LLVM's interface to it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import TypeGuard

from mlir import ir

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.emit import nvvm
from nvdsl.emit import wgmma as instructions
from nvdsl.emit.ops import SHARED_SPACE, MlirValue, emit, value, vector_of
from nvdsl.emit.wgmma import SharedOperand
from nvdsl.hw.accumulator import Accumulator, accumulates_in, check_operands, require_warpgroups
from nvdsl.hw.tiles import LeftMatrix, Product, SharedMatrix
from nvdsl.lang.fragment import Fragment, FragmentSink
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.memref import memref_type, static_shape
from nvdsl.lang.values.number import Integer, Number, check_pending
from nvdsl.tma import TMA, check_shared_alignment


class WGMMAType(enum.Enum):
    """What a `WGMMAMatrix` is: an `Accumulator`, or the `Descriptor` of an operand."""

    Accumulator = 1
    Descriptor = 2


class WGMMAMatrix(Accumulator):
    """LLVM's matrix: an accumulator, or a descriptor of an operand that a `TMA` left in an array.

    It emits `nvgpu` ops where the dialect can say the thing. As an accumulator, it has all the
    methods of `Accumulator`.
    """

    run_time_fields = ("acc_op", "smem")

    def __init__(
        self,
        matrix_type: WGMMAType,
        shape: Sequence[int] | None = None,
        desc: TMA | None = None,
        smem: Array | None = None,
        ty: DTypeLike | None = None,
        acc_op: MlirValue | None = None,
    ) -> None:
        require_warpgroups("WGMMAMatrix")
        if not isinstance(matrix_type, WGMMAType):
            raise TraceError(f"matrix_type is {matrix_type!r}; it must be a WGMMAType")
        self.matrix_type, self.desc, self.smem = matrix_type, desc, smem
        self.transposed = False
        if shape is None and acc_op is not None:
            shape = ir.VectorType(ir.Type.parse(_fragmented(acc_op.type))).shape
        self.shape = static_shape(shape or (), "a WGMMAMatrix")
        if len(self.shape) != 2:
            raise TraceError(f"a WGMMAMatrix has two extents, not {self.shape}")
        if matrix_type is WGMMAType.Descriptor:
            if not isinstance(desc, TMA):
                raise TraceError(f"a descriptor needs the TMA that loads it as desc=, not {desc!r}")
            self.dtype, self.acc_op = desc.dtype, acc_op  # type: ignore[assignment]
            return
        super().__init__(self.shape, dtypes.f32 if ty is None else ty)
        if acc_op is not None:
            if str(acc_op.type) not in (self._nvgpu_type(), f"vector<{self._held}x{self.dtype}>"):
                raise TraceError(f"acc_op has the type {acc_op.type}, which does not hold {self!r}")
            self.acc_op = acc_op
        elif self.dtype is dtypes.f32:
            self.acc_op = value("nvgpu.warpgroup.mma.init.accumulator", self._nvgpu_type())
        else:
            self.clear()

    @property
    def holds_values(self) -> bool:
        return self.matrix_type is WGMMAType.Accumulator

    def __repr__(self) -> str:
        return f"<{self.matrix_type.name.lower()} {self.dtype}{list(self.shape)}>"

    def _nvgpu_type(self) -> str:
        rows, columns = self.shape
        return f"!nvgpu.warpgroup.accumulator<fragmented = vector<{rows}x{columns}xf32>>"

    def _registers(self) -> Number:
        if not self.holds_values:
            raise TraceError(f"{self!r} is an operand; this needs an accumulator")
        if isinstance(self.acc_op, Number):
            return self.acc_op
        kind = vector_of(self._held, "f32")
        return Number(value("builtin.unrealized_conversion_cast", kind, self.acc_op), dtypes.f32)

    def _keep(self, registers: ir.Value) -> None:
        """`acc_op` never changes its type, so that it can ride a loop."""
        if isinstance(self.acc_op, Number):
            self.acc_op = Number(registers, self.dtype)
        else:
            self.acc_op = value("builtin.unrealized_conversion_cast", self.acc_op.type, registers)

    def update_smem(self, smem: Array) -> None:
        """Point a descriptor at another array."""
        self.smem = smem

    def __rmatmul__(self, other: LeftMatrix) -> Product:
        return Product(other, self._frozen())

    def _add_product(self, a: LeftMatrix, b: SharedMatrix) -> None:
        in_dialect = self.holds_values and not isinstance(self.acc_op, Number)
        if not (in_dialect and _dialect_can_say(a) and _dialect_can_say(b) and a.dtype is b.dtype):
            super()._add_product(a, b)
            return
        self._product_shape(a, b)
        operands = (a._nvgpu_descriptor(), b._nvgpu_descriptor(), self.acc_op)
        self.acc_op = value("nvgpu.warpgroup.mma", self.acc_op.type, *operands, transposeB=True)

    def _checked_smem(self) -> tuple[Array, TMA]:
        smem, desc = self.smem, self.desc
        stored = self.shape[::-1] if self.transposed else self.shape
        if desc is None or not (isinstance(smem, Array) and smem.is_shared and smem.is_contiguous):
            raise TraceError(f"{self!r} needs a contiguous shared array as smem, not {smem!r}")
        if (smem.static_shape, smem.dtype.mlir) != (stored, self.dtype.mlir):
            raise TraceError(f"{self!r} does not match its shared array {smem!r}")
        row = desc.tma_box_shape[-1] * self.dtype.itemsize
        hopper.require(
            row == instructions.panel_bytes(desc.swizzle),
            f"wgmma cannot read unswizzled rows of {row} bytes; give the TMA a swizzle",
        )
        hopper.require(
            stored[0] % 8 == 0 and stored[1] % desc.tma_box_shape[-1] == 0,
            f"{smem!r} must hold whole panels of {desc.tma_box_shape[-1]} columns, "
            "in eights of rows",
        )
        check_shared_alignment(smem, desc.swizzle)
        return smem, desc

    def _nvgpu_descriptor(self) -> ir.Value:
        smem, desc = self._checked_smem()
        matrix = memref_type(self.shape, self.dtype, space=ir.Attribute.parse(SHARED_SPACE))
        kind = f"!nvgpu.warpgroup.descriptor<tensor = {matrix}>"
        return value("nvgpu.warpgroup.generate.descriptor", kind, smem, desc.descriptor())

    def as_operand(self, *, rows_along_k: bool) -> SharedOperand:
        smem, desc = self._checked_smem()
        stride = smem.shape[0] * instructions.panel_bytes(desc.swizzle)
        k_major = self.transposed == rows_along_k
        return SharedOperand(
            nvvm.low_address(smem, whole=True), self.dtype, desc.swizzle, stride, k_major
        )

    def store_accumulator(self, dest: Array | FragmentSink) -> None:
        """Wait, and write the values to an array of this shape."""
        fits = isinstance(dest, Array) and (dest.dtype, dest.static_shape) == (
            dtypes.f32,
            self.shape,
        )
        if fits and self.holds_values and not isinstance(self.acc_op, Number):
            wait_wgmma()
            emit("nvgpu.warpgroup.mma.store", self.acc_op, dest)
        else:
            self.store(dest)

    @property
    def T(self) -> WGMMAMatrix | Fragment:  # type: ignore[override]
        """A descriptor of the transposed matrix, or an accumulator's values, transposed."""
        if self.holds_values:
            return super().T
        return self._frozen(shape=self.shape[::-1], transposed=not self.transposed)


def _dialect_can_say(x: object) -> TypeGuard[WGMMAMatrix]:
    return (
        isinstance(x, WGMMAMatrix)
        and isinstance(x.smem, Array)
        and x.desc is not None
        and (x.desc.swizzle, x.dtype.bits, x.transposed) == (128, 16, False)
        and len(x.desc.tma_box_shape) == 2
    )


def _fragmented(kind: ir.Type) -> str:
    """The vector type inside an nvgpu accumulator type."""
    _, found, rest = str(kind).partition("fragmented = ")
    if not found:
        raise TraceError(f"acc_op has the type {kind}, which does not tell its shape; give shape=")
    return rest[:-1]


def accumulator(shape: Sequence[Integer], dtype: DTypeLike = dtypes.f32) -> Accumulator:
    """A warpgroup's accumulator of zeros, in f32 or i32."""
    zeros = Accumulator(shape, dtype)
    zeros.clear()
    return zeros


def matmul_async(a: LeftMatrix, b: SharedMatrix, *, commit: bool = True) -> Accumulator:
    """Start `a @ b` in a new accumulator, which costs no zeroing."""
    check_operands(a, b)
    product = Accumulator((a.shape[0], b.shape[1]), accumulates_in(a.dtype))
    product.clear(pinned=False)
    product.mma(a, b, accumulate=False, commit=commit)
    return product


def wait_wgmma(pending: int = 0) -> None:
    """`wgmma.wait_group`: wait for all but the last `pending` of this warpgroup's groups."""
    current_kernel("nv.wait_wgmma")
    check_pending(pending)
    instructions.wait(pending)
