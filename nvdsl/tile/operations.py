"""The tile operations on memory. Every thread of the kernel calls each, with the same values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

from mlir import ir

from nvdsl.core import dtypes, hopper, ptx
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.hw.accumulator import accumulates_in
from nvdsl.lang.flow.loops import Range
from nvdsl.lang.fragment import FragmentLike
from nvdsl.lang.transfer import check_fill
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.array import ArrayArgument
from nvdsl.lang.values.memref import static_shape
from nvdsl.lang.values.number import (
    Integer,
    Number,
    Numeric,
    Shape,
    cast,
    is_number,
    static_int,
    typed,
)
from nvdsl.tile.algorithms import padded, stack, trimmed
from nvdsl.tile.buffers import SharedTile, Storage
from nvdsl.tile.dialect import TensorType, create, put
from nvdsl.tile.gathers import Gather
from nvdsl.tile.layouts import ProductLayout
from nvdsl.tile.places import Place, fragment_shape, known_shape, operand_for, place_of
from nvdsl.tile.program import STAGES, TileProgram, current_program, type_of
from nvdsl.tile.regions import Region
from nvdsl.tile.tensors import Tensor, as_tensor, loaded, splat, stored

Memory: TypeAlias = ArrayArgument | SharedTile | Gather
_REDUCIBLE = (
    *(dtypes.f16, dtypes.bf16, dtypes.f32, dtypes.f64),
    *(dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64),
)


def _element_type(dtype: DTypeLike, what: str) -> DType:
    found = dtypes.as_dtype(dtype)
    if found is dtypes.index:
        raise TraceError(f"{what} holds numbers of a fixed width, not {found}")
    return found


def shared(shape: Shape, dtype: DTypeLike, *, name: str | None = None) -> SharedTile:
    """An uninitialised matrix in shared memory. nvdsl chooses its order, swizzle and stages.

    One extent gives a row. Reports call it `name`, or the variable that it is assigned to.
    """
    current_program("tile.shared")
    extents, dtype = static_shape(shape, "a shared tile"), _element_type(dtype, "a shared tile")
    if len(extents) not in (1, 2) or dtype is dtypes.bool_:
        raise TraceError(f"a shared tile is a matrix of numbers, not {dtype}{list(extents)}")
    return Storage.create((1, *extents)[-2:], dtype, name).whole


def fragment(shape: Shape, dtype: DTypeLike = dtypes.f32, *, fill: Numeric = 0) -> Tensor:
    """An array of `fill`, of up to three axes, in the registers of the kernel's threads."""
    current_program("tile.fragment")
    dtype = _element_type(dtype, "a fragment")
    return splat(_filler(fill, dtype), fragment_shape(shape))


def _filler(number: Numeric, dtype: DType) -> Number:
    if not is_number(number) or getattr(number, "length", None):
        raise TraceError(f"the fill must be one number, not {number!r}")
    check_fill(number, dtype)
    return typed(number, dtype)


def load(source: Memory, shape: Shape | None = None, *, fill: Numeric = 0) -> Tensor:
    """A slice, a gather or a shared tile as a fragment. Past the array's edges it has `fill`.

    A slice of one axis gives a row. `shape` is for a slice whose size is not known.
    """
    current_program("tile.load")
    place = place_of(source, "the source")
    number = _filler(fill, place.dtype)
    return loaded(place, None if shape is None else fragment_shape(shape), number)


def _destination(item: object, remedy: str) -> Place:
    if isinstance(item, FragmentLike):
        raise TraceError(f"a fragment cannot be overwritten; write x = {remedy}")
    return place_of(item, "the destination")


def copy(
    source: Memory | FragmentLike | Numeric,
    destination: Memory,
    *,
    reduce: Literal["add", "max", "min"] | None = None,
) -> None:
    """Copy a slice, a shared tile or a fragment to a slice or a shared tile, converting its type.

    A fragment or a number broadcasts. Past an array's edges it reads zeros and writes nothing.
    With `reduce`, it combines each element atomically with what the array holds.
    """
    current_program("tile.copy")
    target = _destination(destination, "tile.load(source)")
    if reduce not in (None, "add", "max", "min"):
        raise TraceError(f'reduce is {reduce!r}; it must be "add", "max" or "min"')
    if reduce and (isinstance(target, SharedTile) or target.dtype not in _REDUCIBLE):
        raise TraceError(
            f"reduce= needs an array of {', '.join(map(str, _REDUCIBLE))}, not {destination!r}"
        )
    if is_number(source):
        source = splat(_filler(source, target.dtype), known_shape(target))
    if isinstance(source, FragmentLike):
        stored(as_tensor(source, "the source"), target, reduce=reduce)
        return
    origin = place_of(source, "the source")
    if isinstance(origin, Region) and isinstance(target, Region):
        shape = known_shape(origin, origin.common_shape(target))
    else:
        is_open = isinstance(origin, Region) or isinstance(target, SharedTile)
        shape = known_shape(target if is_open and not isinstance(origin, SharedTile) else origin)
    is_gather = isinstance(origin, Gather) and not isinstance(target, SharedTile)
    if is_gather or isinstance(target, Gather) or len(shape) != 2:
        stored(loaded(origin, shape, 0), target, reduce=reduce)
    else:
        create("copy", operand_for(origin, shape), operand_for(target, shape), reduce=reduce)


def fill(destination: Memory, number: Numeric) -> None:
    """Set every element of a shared tile, or of a slice of an array, to `number`."""
    current_program("tile.fill")
    target = _destination(destination, "tile.fragment(shape, fill=)")
    shape, element = known_shape(target), _filler(number, target.dtype)
    if isinstance(target, Gather) or len(shape) != 2:
        stored(splat(element, shape), target)
    else:
        create("fill", operand_for(target, shape), element)


def _matrix(item: SharedTile | FragmentLike, name: str) -> SharedTile | Tensor:
    if not isinstance(item, (SharedTile, FragmentLike)):
        raise TraceError(
            f"tile.gemm's {name} is {item!r}; it must be a shared tile or a fragment, "
            "as from tile.load"
        )
    return item if isinstance(item, SharedTile) else as_tensor(item, f"tile.gemm's {name}")


def _grown(x: SharedTile | Tensor, shape: tuple[int, int]) -> SharedTile | Tensor:
    if x.shape == shape:
        return x
    x = loaded(x, None, 0) if isinstance(x, SharedTile) else x
    return padded(padded(x, 0, shape[0]), 1, shape[1])


def column_step(dtype: DType) -> int:
    """What wgmma's N is a multiple of, for operands of this type."""
    return 16 if dtype.is_integer else 8


def product_of(program: TileProgram, gemm: ir.Operation) -> ProductLayout:
    step = column_step(type_of(gemm.operands[1]).dtype)
    return ProductLayout.of(type_of(gemm.result).shape, program.threads, step)


def gemm(
    a: SharedTile | FragmentLike,
    b: SharedTile | FragmentLike,
    accumulator: FragmentLike | None = None,
) -> Tensor:
    """Return `accumulator + a @ b` in f32, or in i32 for 8-bit integers, from the tensor cores.

    It starts the multiply, and nvdsl waits where the result is first used. Fragments of three
    axes are batches of matrices.
    """
    current_program("tile.gemm")
    left, right = _matrix(a, "a"), _matrix(b, "b")
    if len(left.shape) == 3 or len(right.shape) == 3:
        return _batched_gemm(left, right, accumulator)
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[1] != right.shape[0]:
        raise TraceError(f"{a!r} @ {b!r} is no product of two matrices")
    dtype, kinds = (
        accumulates_in(left.dtype),
        {(x.dtype.is_float, x.dtype.bits) for x in (left, right)},
    )
    hopper.require(
        left.dtype in ptx.WGMMA_TYPES
        and (left.dtype is right.dtype or kinds in ({(True, 8)}, {(False, 8)})),
        f"wgmma cannot add {left.dtype} @ {right.dtype} to {dtype}; it takes f16, bf16, "
        "f32 (as tf32) or FP8 into f32, and i8 or u8 into i32",
    )
    (rows, depth), columns = left.shape, right.shape[1]
    addend = None if accumulator is None else as_tensor(accumulator, "the accumulator")
    if addend is not None and (addend.shape, addend.dtype) != ((rows, columns), dtype):
        raise TraceError(f"{a!r} @ {b!r} is {dtype}{[rows, columns]}, unlike {accumulator!r}")
    deep = depth + -depth % (hopper.WGMMA_K_BYTES // left.dtype.itemsize)
    wide = columns + -columns % (8 if columns <= 24 else column_step(dtype))
    operands = [_grown(left, (rows, deep)), _grown(right, (deep, wide))]
    op = create(
        "gemm",
        *(x.operand() if isinstance(x, SharedTile) else x.raw for x in operands),
        None if addend is None else padded(addend, 1, wide).raw,
        results=[TensorType((rows, wide), dtype).mlir],
    )
    return trimmed(Tensor(op.result), (rows, columns))


def _batched_gemm(*operands: SharedTile | FragmentLike | None) -> Tensor:
    """A multiply for each index of the first axis. A matrix serves them all."""
    stacks = {i: x for i, x in enumerate(operands) if isinstance(x, Tensor) and x.ndim == 3}
    if len(counts := {len(x) for x in stacks.values()}) > 1:
        raise TraceError(f"{[*stacks.values()]} do not hold equally many matrices")
    products = []
    for index in range(counts.pop()):
        a, b, addend = (stacks[i][index] if i in stacks else x for i, x in enumerate(operands))
        assert a is not None and b is not None and not isinstance(addend, SharedTile)
        products.append(gemm(a, b, addend))
    return stack(products)


class pipelined:
    """`range` as a device loop whose copies into shared tiles run ahead of the rest of its body.

    Each tile that it fills gets `num_stages` buffers. With `overlap`, an iteration's last multiply
    starts after the next one's first, and so runs during that one's other work.
    """

    def __init__(self, *bounds: Integer, num_stages: int = 2, overlap: bool = False) -> None:
        current_program("tile.pipelined")
        self._range, self._overlap = Range(*bounds), bool(overlap)
        self._stages, least = static_int(num_stages, "num_stages"), 2 if overlap else 1
        if self._stages < least:
            raise TraceError(f"num_stages is {self._stages}; this loop needs at least {least}")

    def __iter__(self) -> Iterator[Number]:
        return iter(self._range)

    def trace_loop(
        self, body: Callable[[Number], object], stopped: Callable[[], object] | None = None
    ) -> None:
        if stopped is not None:
            raise TraceError(
                "this loop cannot be pipelined: `break` or `return` would leave behind copies "
                "that have already started; shorten its range, or use nv.range"
            )
        steps = self._range

        def iteration(counter: Number) -> None:
            loop = ir.InsertionPoint.current.block.owner
            form = Affine.unknown()
            ((unknown, _),) = form.terms
            put(loop, **{STAGES: self._stages}, overlap=self._overlap, counter=unknown)
            body(steps.start + Number(counter, counter.dtype, form) * steps.step)

        Range(cast(steps.count(), steps.dtype)).trace_loop(iteration)


def draw_job(counter: ArrayArgument) -> Number:
    """For a dynamic scheduler: how far the block's next job lies from its last."""
    return Number(create("ticket", counter, results=["i32"]).result, dtypes.i32)
