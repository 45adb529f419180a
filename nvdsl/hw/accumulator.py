"""The registers of a warpgroup that wgmma adds to."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Self

from mlir import ir

from nvdsl.core import dtypes, hopper, ptx
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.emit import wgmma as instructions
from nvdsl.emit.ops import MlirValue, value, vector_of
from nvdsl.emit.wgmma import RegisterOperand, SharedOperand
from nvdsl.hw.tiles import LeftMatrix, Product, SharedMatrix
from nvdsl.lang.fragment import Fragment, FragmentSink
from nvdsl.lang.reductions import Combine
from nvdsl.lang.trace import current_kernel
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.indexing import Key
from nvdsl.lang.values.memref import static_shape
from nvdsl.lang.values.number import (
    Integer,
    Number,
    Numeric,
    Operand,
    Operators,
    Shape,
    cast,
    check_pending,
    predicate_of,
)

_MOST_REGISTERS = 255


class Accumulator(Operators[Operand, Fragment]):
    """What `nv.accumulator` and `nv.matmul_async` give. A warpgroup's threads use it together.

    `acc += a @ b` starts a multiply and waits for the one before it; `mma` only starts one. It has
    `Fragment`'s arithmetic and methods, each of which first waits for every multiply.
    """

    run_time_fields: tuple[str, ...] = ("acc_op",)
    changes_in_place = True
    acc_op: MlirValue  # this thread's values, as one MLIR value that can ride a raw loop

    def __init__(self, shape: Sequence[Integer], dtype: DTypeLike) -> None:
        require_warpgroups("an accumulator")
        self.shape, self.dtype = static_shape(shape, "an accumulator"), dtypes.as_dtype(dtype)
        if len(self.shape) != 2:
            raise TraceError(f"an accumulator has two extents, not {self.shape}")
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

    @property
    def holds_values(self) -> bool:
        return True  # only LLVM's descriptors do not

    def __repr__(self) -> str:
        return f"<accumulator {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TraceError(f"{self!r} has no single truth value; use nv.where")

    def _registers(self) -> Number:
        return Number(self.acc_op, self.dtype)

    def _keep(self, registers: ir.Value) -> None:
        self.acc_op = Number(registers, self.dtype)

    def _frozen(self, **changes: object) -> Self:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def clear(self, *, pinned: bool = True) -> None:
        zeros = cast(0, self.dtype, self._held)
        self.acc_op = Number(instructions.pin(zeros), self.dtype) if pinned else zeros

    def update_accumulator(self, acc_op: MlirValue) -> None:
        """Continue from another value of `acc_op`, such as a raw loop's argument or result."""
        if not isinstance(acc_op, ir.Value) or acc_op.type != self.acc_op.type:
            raise TraceError(f"{self!r} has the type {self.acc_op.type}, unlike {acc_op!r}")
        self.acc_op = acc_op

    def __matmul__(self, other: SharedMatrix) -> Product:
        return Product(self._frozen(), other._frozen() if isinstance(other, Accumulator) else other)

    def __iadd__(self, other: Product | Operand) -> Self:  # type: ignore[misc, override]
        if isinstance(other, Product):
            self._add_product(other.a, other.b)
        else:
            self.assign(self + other)
        return self

    def __imul__(self, other: Operand) -> Self:  # type: ignore[misc, override]
        self.assign(self * other)
        return self

    def _add_product(self, a: LeftMatrix, b: SharedMatrix) -> None:
        self.mma(a, b)
        instructions.wait(1)

    def _product_shape(self, a: LeftMatrix, b: SharedMatrix) -> tuple[int, int, int]:
        check_operands(a, b)
        (rows, tile_k), columns = a.shape, b.shape[1]
        if b.shape[0] != tile_k or self.shape != (rows, columns):
            raise TraceError(f"{a!r} @ {b!r} cannot be added to {self!r}: the shapes disagree")
        kinds = [(x.dtype.is_float, x.dtype.bits) for x in (a, b)]
        hopper.require(
            a.dtype in ptx.WGMMA_TYPES
            and (a.dtype is b.dtype or kinds[0] == kinds[1] and a.dtype.bits == 8)
            and self.dtype is accumulates_in(a.dtype),
            f"wgmma cannot add {a.dtype} @ {b.dtype} to {self.dtype}; it takes f16, bf16, "
            "f32 (as tf32) or FP8 into f32, and i8 or u8 into i32",
        )
        step = hopper.WGMMA_K_BYTES // a.dtype.itemsize
        hopper.require(
            tile_k % step == 0,
            f"wgmma has K = {tile_k}; for {a.dtype} it takes a multiple of {step}",
        )
        return rows, columns, tile_k

    def mma(
        self, a: LeftMatrix, b: SharedMatrix, *, accumulate: Numeric = True, commit: bool = True
    ) -> None:
        """`wgmma.mma_async`: start to add `a @ b`, as one group unless `commit` is false.

        `b` is a tile, and `a` a tile or a fragment. Where `accumulate` is false, the product
        replaces the old values. Neither operand may change before the group is waited for.
        """
        if isinstance(a, Accumulator) and a.holds_values:
            a = a.as_fragment()
        shape = self._product_shape(a, b)
        left = _left_operand(a)
        right = b.as_operand(rows_along_k=True)
        for operand in (left, right):
            hopper.require(
                isinstance(operand, RegisterOperand) or operand.k_major or operand.dtype.bits == 16,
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
        current_kernel("waiting for an accumulator")
        check_pending(pending)
        instructions.wait(pending)
        return Fragment(self.layout, Number(instructions.pin(registers), self.dtype))

    def as_fragment(self) -> Fragment:
        return self.wait()

    def assign(self, values: Operand) -> None:
        """Replace the values with a number or a fragment. No multiply into it may be pending."""
        spread = Fragment.full(self.layout, 0, self.dtype).apply_elementwise(
            lambda zeros, given: cast(given, self.dtype, zeros.length),
            [Fragment.full(self.layout, 0, self.dtype), values],
        )
        if spread.layout != self.layout:
            raise TraceError(f"{values!r} does not have the layout of {self!r}")
        self._keep(instructions.pin(spread.values))

    def apply_elementwise(
        self, function: Callable[..., object], operands: Sequence[object]
    ) -> Fragment:
        fragment = self.wait()
        return fragment.apply_elementwise(
            function, [fragment if x is self else x for x in operands]
        )

    def indices(self, axis: int) -> Fragment:
        """As `Fragment.indices`. It waits for nothing."""
        return Fragment.full(self.layout, 0, self.dtype).indices(axis)

    def __getitem__(self, key: Key) -> Fragment:
        return self.wait()[key]

    @property
    def T(self) -> Fragment:
        return self.wait().T

    def store(self, destination: Array | FragmentSink, at: Shape | None = None) -> None:
        """Wait, and then do as `Fragment.store`."""
        self.wait().store(destination, at)

    assign_to = store

    def store_accumulator(self, dest: Array | FragmentSink) -> None:
        """LLVM's name for `store`."""
        self.store(dest)

    def registers(self) -> list[Number]:
        return self.wait().registers()

    def reduce(self, combine: Combine, axis: int = -1) -> Fragment:
        return self.wait().reduce(combine, axis)

    def sum(self, axis: int = -1) -> Fragment:
        return self.wait().sum(axis)

    def max(self, axis: int = -1) -> Fragment:
        return self.wait().max(axis)

    def min(self, axis: int = -1) -> Fragment:
        return self.wait().min(axis)


def require_warpgroups(what: str) -> None:
    kernel = current_kernel(what)
    hopper.require(
        (kernel.threads or 0) % hopper.WARPGROUP_SIZE == 0,
        f"wgmma needs whole warpgroups of 128 threads, but the block is {kernel.block}",
    )


def accumulates_in(a: DType) -> DType:
    return dtypes.i32 if a.is_integer else dtypes.f32


def check_operands(a: LeftMatrix, b: SharedMatrix) -> None:
    for name, operand, kinds in (("A", a, (SharedMatrix, Fragment)), ("B", b, (SharedMatrix,))):
        is_accumulator = isinstance(operand, Accumulator) and operand.holds_values
        if is_accumulator or not isinstance(operand, kinds) or len(operand.shape) != 2:
            raise TraceError(
                f"wgmma's {name} is {operand!r}; it must be one matrix: a shared tile, "
                f"a descriptor{' or a fragment' if name == 'A' else ''}"
            )


def _left_operand(a: LeftMatrix) -> SharedOperand | RegisterOperand:
    if isinstance(a, SharedMatrix):
        return a.as_operand(rows_along_k=False)
    a = a.as_fragment()
    rows, tile_k = a.shape
    if a.layout != Layout.wgmma_operand(rows, tile_k, a.dtype.itemsize):
        raise TraceError(
            f"{a!r} is not laid out as wgmma's A; a 16-bit accumulator is, "
            "and so is a load with Layout.wgmma_operand"
        )
    bits = a.values.view(dtypes.SIGNED[a.dtype.bits])
    words = vector_of(len(a.layout.positions) * a.dtype.itemsize // 4, "i32")
    return RegisterOperand(value("vector.bitcast", words, bits), a.dtype)
