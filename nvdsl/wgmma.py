"""wgmma: the asynchronous matrix multiply of a warpgroup, and its accumulators."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

from mlir import ir

from nvdsl.core import dtypes, hopper, ptx
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.emit import nvvm
from nvdsl.emit import wgmma as instructions
from nvdsl.emit.ops import SHARED_SPACE, emit, value, vector_of
from nvdsl.emit.wgmma import RegisterOperand, SharedOperand
from nvdsl.hw.tiles import Product, Tile
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.array import Array, memref_type
from nvdsl.lang.values.memory import static_shape
from nvdsl.lang.values.number import Number, Operators, cast, check_pending, predicate_of
from nvdsl.tma import TMA, check_shared_alignment

_MOST_REGISTERS = 255
_FRAGMENT_MEMBERS = ("T", "store", "assign_to", "registers", "sum", "max", "min", "reduce")


class WGMMAType(enum.Enum):
    """What a `WGMMAMatrix` is: an `Accumulator`, or the `Descriptor` of an operand."""

    Accumulator = 1
    Descriptor = 2


class WGMMAMatrix(Operators):
    """An accumulator, or a descriptor of an operand that a `TMA` left in an array.

    All 128 threads of a warpgroup use it together. `D += A @ B` starts a multiply and waits for
    the one before it; `mma` only starts one. An accumulator has all of `Fragment`'s arithmetic
    and methods, each of which first waits for every multiply.
    """

    run_time_fields = ("acc_op", "smem")
    changes_in_place = True

    def __init__(
        self,
        matrix_type: WGMMAType,
        shape: Sequence[int] | None = None,
        desc: TMA | None = None,
        smem: Array | None = None,
        ty: Any = None,
        acc_op: Any = None,
    ) -> None:
        kernel = current_kernel("WGMMAMatrix")
        hopper.require(
            (kernel.threads or 0) % hopper.WARPGROUP_SIZE == 0,
            f"wgmma needs whole warpgroups of 128 threads, but the block is {kernel.block}",
        )
        if not isinstance(matrix_type, WGMMAType):
            raise TraceError(f"matrix_type is {matrix_type!r}; it must be a WGMMAType")
        self.matrix_type, self.desc, self.smem, self.acc_op = matrix_type, desc, smem, acc_op
        self.transposed = False
        if shape is None and acc_op is not None:
            shape = ir.VectorType(ir.Type.parse(_fragmented(acc_op.type))).shape
        self.shape = static_shape(shape, "a WGMMAMatrix")
        if len(self.shape) != 2:
            raise TraceError(f"a WGMMAMatrix has two extents, not {self.shape}")
        if matrix_type is WGMMAType.Descriptor:
            if not isinstance(desc, TMA):
                raise TraceError(f"a descriptor needs the TMA that loads it as desc=, not {desc!r}")
            self.dtype = desc.dtype
            return
        self.dtype = dtypes.as_dtype(dtypes.f32 if ty is None else ty)
        self._check_accumulator()
        if isinstance(acc_op, ir.Value):
            if str(acc_op.type) not in (self._nvgpu_type(), f"vector<{self._held}x{self.dtype}>"):
                raise TraceError(f"acc_op has the type {acc_op.type}, which does not hold {self!r}")
        elif acc_op is None and self.dtype is dtypes.f32:
            self.acc_op = value("nvgpu.warpgroup.mma.init.accumulator", self._nvgpu_type())
        elif acc_op is None:
            self.acc_op = Number(instructions.pin(cast(0, self.dtype, self._held)), self.dtype)

    def _check_accumulator(self) -> None:
        hopper.require(
            self.dtype in (dtypes.f32, dtypes.i32),
            f"an accumulator has the type {self.dtype}; it must be f32 or i32",
        )
        hopper.check_wgmma_shape(*self.shape, integer=self.dtype is dtypes.i32)
        hopper.require(
            self._held <= 2 * _MOST_REGISTERS,
            f"an accumulator of {self.shape} needs {self._held} registers in each thread, "
            f"which has {_MOST_REGISTERS}; share its rows out to several warpgroups",
        )

    @property
    def _held(self) -> int:
        return self.shape[0] * self.shape[1] // hopper.WARPGROUP_SIZE

    @property
    def layout(self) -> Layout:
        return Layout.accumulator(*self.shape)

    def __repr__(self) -> str:
        return f"<{self.matrix_type.name.lower()} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TraceError(f"{self!r} has no single truth value; use nv.where")

    def _nvgpu_type(self) -> str:
        rows, columns = self.shape
        return f"!nvgpu.warpgroup.accumulator<fragmented = vector<{rows}x{columns}xf32>>"

    def _registers(self) -> Number:
        if self.matrix_type is not WGMMAType.Accumulator:
            raise TraceError(f"{self!r} is an operand; this needs an accumulator")
        if isinstance(self.acc_op, Number):
            return self.acc_op
        kind = vector_of(self._held, "f32")
        return Number(value("builtin.unrealized_conversion_cast", kind, self.acc_op), dtypes.f32)

    def _keep(self, registers: Any) -> None:
        """`acc_op` never changes its type, so that it can ride a loop."""
        if isinstance(self.acc_op, Number):
            self.acc_op = Number(registers, self.dtype)
        else:
            self.acc_op = value("builtin.unrealized_conversion_cast", self.acc_op.type, registers)

    def update_smem(self, smem: Array) -> None:
        """Point a descriptor at another array."""
        self.smem = smem

    def update_accumulator(self, acc_op: Any) -> None:
        """Continue from another value of `acc_op`, such as a raw loop's argument or result."""
        if getattr(acc_op, "type", None) != self.acc_op.type:
            raise TraceError(f"{self!r} has the type {self.acc_op.type}, unlike {acc_op!r}")
        self.acc_op = acc_op

    def __matmul__(self, other: Any) -> Product:
        return Product(self._frozen(), other._frozen() if isinstance(other, WGMMAMatrix) else other)

    def __rmatmul__(self, other: Any) -> Product:
        return Product(other, self._frozen())

    def _frozen(self, **changes: Any) -> WGMMAMatrix:
        twin = object.__new__(WGMMAMatrix)
        vars(twin).update(vars(self), **changes)
        return twin

    def __iadd__(self, other: Any) -> WGMMAMatrix:
        if not isinstance(other, Product):
            self.assign(self + other)
        elif self._dialect_can_say(other.a, other.b):
            _product_shape(self, other.a, other.b)
            operands = (other.a._nvgpu_descriptor(), other.b._nvgpu_descriptor(), self.acc_op)
            self.acc_op = value("nvgpu.warpgroup.mma", self.acc_op.type, *operands, transposeB=True)
        else:
            self.mma(other.a, other.b)
            wait_wgmma(1)
        return self

    def __imul__(self, other: Any) -> WGMMAMatrix:
        self.assign(self * other)
        return self

    def _dialect_can_say(self, *operands: Any) -> bool:
        return not isinstance(self.acc_op, Number) and all(
            isinstance(x, WGMMAMatrix)
            and isinstance(x.smem, Array)
            and x.desc is not None
            and (x.desc.swizzle, x.dtype.bits, x.transposed) == (128, 16, False)
            and len(x.desc.tma_box_shape) == 2
            and x.dtype is operands[0].dtype
            for x in operands
        )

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

    def _nvgpu_descriptor(self) -> Any:
        smem, desc = self._checked_smem()
        matrix = memref_type(self.shape, self.dtype, space=ir.Attribute.parse(SHARED_SPACE))
        kind = f"!nvgpu.warpgroup.descriptor<tensor = {matrix}>"
        return value("nvgpu.warpgroup.generate.descriptor", kind, smem, desc.descriptor())

    def as_operand(self, *, rows_along_k: bool) -> SharedOperand:
        smem, desc = self._checked_smem()
        stride = smem.shape[0] * instructions.panel_bytes(desc.swizzle)
        k_major = self.transposed == rows_along_k
        return SharedOperand(nvvm.low_address(smem), self.dtype, desc.swizzle, stride, k_major)

    def mma(self, a: Any, b: Any, *, accumulate: Any = True, commit: bool = True) -> None:
        """`wgmma.mma_async`: start to add `a @ b`, as one group unless `commit` is false.

        `b` is a tile, and `a` a tile or a fragment. Where `accumulate` is false, the product
        replaces the old values. Neither operand may change before the group is waited for.
        """
        if isinstance(a, WGMMAMatrix) and a.matrix_type is WGMMAType.Accumulator:
            a = a.as_fragment()
        shape = _product_shape(self, a, b)
        left = _register_operand(a) if isinstance(a, Fragment) else a.as_operand(rows_along_k=False)
        right = b.as_operand(rows_along_k=True)
        for operand in (left, right):
            hopper.require(
                getattr(operand, "k_major", True) or operand.dtype.bits == 16,
                f"an operand of {operand.dtype} is not contiguous along K; "
                "wgmma transposes only 16-bit types",
            )
        registers = self._registers()
        if accumulate is False:
            registers = value("ub.poison", registers.type)
        self._keep(instructions.multiply(registers, left, right, shape, predicate_of(accumulate)))
        if commit:
            instructions.commit()

    def wait(self, pending: int = 0) -> Fragment:
        """Wait as `wait_wgmma` does, and return the values. Their own group must have ended."""
        registers = self._registers()
        wait_wgmma(pending)
        return Fragment(self.layout, Number(instructions.pin(registers), self.dtype))

    def as_fragment(self) -> Fragment:
        return self.wait()

    def assign(self, values: Any) -> None:
        """Replace the values with a number or a fragment. No multiply into it may be pending."""
        spread = Fragment.full(self.layout, 0, self.dtype).apply_elementwise(
            lambda zeros, given: cast(given, self.dtype, zeros.length),
            [Fragment.full(self.layout, 0, self.dtype), values],
        )
        if spread.layout != self.layout:
            raise TraceError(f"{values!r} does not have the layout of {self!r}")
        self._keep(instructions.pin(spread.values))

    def store_accumulator(self, dest: Any) -> None:
        """Wait, and write the values to an array of this shape."""
        in_dialect = isinstance(dest, Array) and not isinstance(self.acc_op, Number)
        if in_dialect and (dest.dtype, dest.static_shape) == (dtypes.f32, self.shape):
            wait_wgmma()
            emit("nvgpu.warpgroup.mma.store", self.acc_op, dest)
        else:
            self.wait().store(dest)

    def apply_elementwise(self, function: Callable[..., Any], operands: Sequence[Any]) -> Fragment:
        fragment = self.wait()
        return fragment.apply_elementwise(
            function, [fragment if x is self else x for x in operands]
        )

    def indices(self, axis: int) -> Fragment:
        """As `Fragment.indices`. It waits for nothing."""
        return Fragment.full(self.layout, 0, self.dtype).indices(axis)

    def __getitem__(self, key: Any) -> Any:
        return self.wait()[key]

    def __getattr__(self, name: str) -> Any:
        if name == "T" and self.matrix_type is WGMMAType.Descriptor:
            return self._frozen(shape=self.shape[::-1], transposed=not self.transposed)
        if name in _FRAGMENT_MEMBERS:
            return getattr(self.wait(), name)
        raise AttributeError(f"WGMMAMatrix has no attribute {name!r}")


def _fragmented(kind: Any) -> str:
    """The vector type inside an nvgpu accumulator type."""
    _, found, rest = str(kind).partition("fragmented = ")
    if not found:
        raise TraceError(f"acc_op has the type {kind}, which does not tell its shape; give shape=")
    return rest[:-1]


def _accumulates_in(a: DType) -> DType:
    return dtypes.i32 if a.is_integer else dtypes.f32


def _product_shape(accumulator: WGMMAMatrix, a: Any, b: Any) -> tuple[int, int, int]:
    _check_operands(a, b)
    (rows, depth), columns = a.shape, b.shape[1]
    if b.shape[0] != depth or accumulator.shape != (rows, columns):
        raise TraceError(f"{a!r} @ {b!r} cannot be added to {accumulator!r}: the shapes disagree")
    kinds = [(x.dtype.is_float, x.dtype.bits) for x in (a, b)]
    hopper.require(
        a.dtype in ptx.WGMMA_TYPES
        and (a.dtype is b.dtype or kinds[0] == kinds[1] and a.dtype.bits == 8)
        and accumulator.dtype is _accumulates_in(a.dtype),
        f"wgmma cannot add {a.dtype} @ {b.dtype} to {accumulator.dtype}; it takes f16, bf16, "
        "f32 (as tf32) or FP8 into f32, and i8 or u8 into i32",
    )
    step = hopper.WGMMA_K_BYTES // a.dtype.itemsize
    hopper.require(
        depth % step == 0, f"wgmma has K = {depth}; for {a.dtype} it takes a multiple of {step}"
    )
    return rows, columns, depth


def _check_operands(a: Any, b: Any) -> None:
    for name, operand, kinds in (("A", a, (Tile, Fragment)), ("B", b, (Tile,))):
        is_descriptor = getattr(operand, "matrix_type", None) is WGMMAType.Descriptor
        if not (is_descriptor or isinstance(operand, kinds)) or len(operand.shape) != 2:
            raise TraceError(
                f"wgmma's {name} is {operand!r}; it must be one matrix: a shared tile, "
                f"a descriptor{' or a fragment' if name == 'A' else ''}"
            )


def _register_operand(a: Fragment) -> RegisterOperand:
    rows, depth = a.shape
    if a.layout != Layout.wgmma_operand(rows, depth, a.dtype.itemsize):
        raise TraceError(
            f"{a!r} is not laid out as wgmma's A; a 16-bit accumulator is, "
            "and so is a load with Layout.wgmma_operand"
        )
    bits = a.values.view(dtypes.SIGNED[a.dtype.bits])
    words = vector_of(bits.length * a.dtype.itemsize // 4, "i32")
    return RegisterOperand(value("vector.bitcast", words, bits), a.dtype)


def _accumulator(shape: Sequence[int], dtype: DType, start: Callable[[Any], Any]) -> WGMMAMatrix:
    extents = static_shape(shape, "an accumulator")
    matrix = WGMMAMatrix(WGMMAType.Accumulator, extents, ty=dtype, acc_op=NotImplemented)
    matrix.acc_op = Number(start(cast(0, dtype, matrix._held)), dtype)
    return matrix


def accumulator(shape: Sequence[int], dtype: Any = dtypes.f32) -> WGMMAMatrix:
    """A warpgroup's accumulator of zeros, in f32 or i32."""
    return _accumulator(shape, dtypes.as_dtype(dtype), instructions.pin)


def matmul_async(a: Any, b: Any, *, commit: bool = True) -> WGMMAMatrix:
    """Start `a @ b` in a new accumulator, which costs no zeroing."""
    _check_operands(a, b)
    product = _accumulator((a.shape[0], b.shape[1]), _accumulates_in(a.dtype), lambda zeros: zeros)
    product.mma(a, b, accumulate=False, commit=commit)
    return product


def wait_wgmma(pending: int = 0) -> None:
    """`wgmma.wait_group`: wait for all but the last `pending` of this warpgroup's groups."""
    current_kernel("nv.wait_wgmma")
    check_pending(pending)
    instructions.wait(pending)
