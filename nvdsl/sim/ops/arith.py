"""The `arith` dialect."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

import ml_dtypes
import numpy as np

from nvdsl.core.errors import KernelError
from nvdsl.sim.machine.accumulators import data_of, moving
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.undefined import absorbing, selecting
from nvdsl.sim.ops.bounds import gives_position, narrowed_position
from nvdsl.sim.values import (
    RAW,
    NumpyType,
    Pending,
    Ref,
    Registers,
    Value,
    alike,
    reinterpret,
    uniform,
    varies,
)

Function = Callable[..., Value]


def unsigned(value: Value) -> Value:
    return value.astype(RAW[value.dtype.itemsize])


def _signed(value: Value) -> Value:
    """An i1 that is set counts as -1."""
    return -value.astype(np.int8) if value.dtype.kind == "b" else value


def _on_unsigned(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).astype(a.dtype)


def _on_signed(function: Function) -> Function:
    return lambda a, b: function(_signed(a), _signed(b)).astype(a.dtype)


def _with_zero_signs(function: Function, combine_bits: Function) -> Function:
    """NumPy leaves open which of 0.0 and -0.0 is the greater."""

    def choose(a: Value, b: Value) -> Value:
        result, ties = function(a, b), a == b
        if not np.count_nonzero(ties):
            return result
        raw = RAW[a.dtype.itemsize]
        bits = combine_bits(np.asarray(a).view(raw), np.asarray(b).view(raw))
        return np.where(ties, np.asarray(bits).view(a.dtype), result)[()]

    return choose


BINARY: dict[str, Function] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "shli": operator.lshift,
    "shrsi": lambda a, b: uniform(a >> b),
    "shrui": lambda a, b: uniform(_on_unsigned(operator.rshift)(a, b)),
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "maxui": _on_unsigned(np.maximum),
    "minui": _on_unsigned(np.minimum),
    "addf": operator.add,
    "subf": operator.sub,
    "mulf": operator.mul,
    "divf": operator.truediv,
    "remf": np.fmod,
    "maximumf": _with_zero_signs(np.maximum, operator.and_),
    "minimumf": _with_zero_signs(np.minimum, operator.or_),
    "maxnumf": _with_zero_signs(np.fmax, operator.and_),
    "minnumf": _with_zero_signs(np.fmin, operator.or_),
}
_DIVISIONS: dict[str, Function] = {
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "remsi": np.fmod,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: a // b + (a % b != 0),
    "divui": _on_unsigned(operator.floordiv),
    "remui": _on_unsigned(operator.mod),
    "ceildivui": _on_unsigned(lambda a, b: a // b + (a % b != 0)),
}


@handles(*(f"arith.{name}" for name in BINARY))
def _binary(op: Op) -> Step:
    name = op.name.removeprefix("arith.")
    if name == "andi" or (name == "ori" and op.dtype().kind == "b"):
        op.rule = absorbing(op.result, op.operands[0], op.operands[1], absorber=name == "ori")
    if op.dtype().kind == "b" and name not in ("andi", "ori", "xori"):
        widened = _on_signed(lambda a, b: BINARY[name](a, b) & 1)
        return op.computes(widened)
    return op.computes(BINARY[name])


@handles(*(f"arith.{name}" for name in _DIVISIONS))
def _division(op: Op) -> Step:
    function, line = _DIVISIONS[op.name.removeprefix("arith.")], op.line

    def divide(a: Value, b: Value) -> Value:
        if not (b.all() if varies(b) else b):
            raise KernelError("an integer is divided by zero", line)
        return uniform(function(a, b))

    return op.computes(divide)


@handles("arith.negf")
def _negate(op: Op) -> Step:
    return op.computes(operator.neg)


@handles("arith.mulsi_extended", "arith.mului_extended", "arith.addui_extended")
def _extended(op: Op) -> Step:
    dtype, (a, b), (low, high) = op.dtype(), op.operands, op.results
    combine = operator.add if "add" in op.name else operator.mul
    high_dtype = np.dtype(bool) if "add" in op.name else dtype
    read = _signed if "mulsi" in op.name else unsigned
    bits = 8 * dtype.itemsize
    wide = object if bits == 64 else np.int64

    def step(strand: Strand, r: Registers) -> None:
        exact = combine(*(np.asarray(read(r[x])).astype(wide) for x in (a, b)))
        r[low] = combine(r[a], r[b])
        r[high] = np.asarray(exact >> bits & 2**bits - 1, np.uint64).astype(high_dtype)[()]

    return step


def parse_numbers(text: str, dtype: NumpyType) -> Value:
    """The elements of a printed attribute such as `1.5 : f32` or `dense<[1, 2]> : ...`."""
    body = text.split(" : ")[0].removeprefix("dense<").removesuffix(">")
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype)
    words = re.findall(r"[-+\w.]+", body)
    if dtype.kind == "b":
        return np.array([word not in ("false", "0") for word in words])
    if dtype.kind == "i":
        return np.array([int(word) % 2**64 for word in words], np.uint64).astype(dtype)
    return np.array(
        [
            np.array(int(word, 16), RAW[dtype.itemsize]).view(dtype)
            if word.startswith("0x")
            else np.array(float(word)).astype(dtype)
            for word in words
        ],
        dtype,
    )


@handles("arith.constant", "llvm.mlir.constant")
def _constant(op: Op) -> None:
    numbers, length = parse_numbers(str(op.attribute("value")), op.dtype()), op.length()
    op.is_constant(numbers[0] if length is None else np.resize(numbers, (length, 1)))


_ORDERS = [operator.lt, operator.le, operator.gt, operator.ge]


def integer_comparison(predicate: int) -> Function:
    compare: Function = [operator.eq, operator.ne, *_ORDERS, *_ORDERS][predicate]
    return compare if predicate < 6 else lambda a, b: compare(unsigned(a), unsigned(b))


@handles("arith.cmpi")
def _compare_integers(op: Op) -> Step:
    predicate = op.attribute("predicate").value
    compare = integer_comparison(predicate)
    if predicate < 6 and op.dtype(op.operand_type(0)).kind == "b":
        return op.computes(lambda a, b: compare(_signed(a), _signed(b)))
    return op.computes(compare)


_ORDERED: list[Function] = [
    lambda a, b: (a < b) & False,
    operator.eq,
    operator.gt,
    operator.ge,
    operator.lt,
    operator.le,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: (a == a) & (b == b),
]


@handles("arith.cmpf")
def _compare_floats(op: Op) -> Step:
    predicate = op.attribute("predicate").value
    if predicate < len(_ORDERED):
        return op.computes(_ORDERED[predicate])
    # Each unordered predicate denies an ordered one: ueq, ugt, uge, ult, ule, une, uno, true.
    opposite = _ORDERED[[6, 5, 4, 3, 2, 1, 7, 0][predicate - len(_ORDERED)]]
    return op.computes(lambda a, b: ~opposite(a, b))


def _select(condition: Value, a: Value, b: Value) -> Value:
    if not varies(condition):
        return a if condition else b
    if isinstance(a, tuple):
        items = [_select(condition, x, y) for x, y in zip(*alike([a, b]), strict=True)]
        return Ref(*items) if type(a) is Ref else tuple(items)
    if type(a) is Pending or type(b) is Pending:
        writers = moving(np.maximum)(a, b).writers
        return Pending(np.where(condition, data_of(a), data_of(b)), writers)
    return a if a is b else np.where(condition, a, b)


@handles("arith.select")
def _select_op(op: Op) -> Step:
    op.rule = selecting(op.result, *op.operands)
    return op.computes(_select)


def _narrow_float(value: Value, dtype: NumpyType) -> Value:
    if dtype.itemsize == 1:  # Hopper's only conversion to FP8 saturates
        largest = value.dtype.type(ml_dtypes.finfo(dtype).max)
        value = np.maximum(np.minimum(value, largest), -largest)
    if dtype.itemsize < 4 and value.dtype.itemsize == 8:
        # Round to odd on the way, so that rounding twice gives what rounding once would.
        near = np.asarray(value.astype(np.float32))
        toward_zero = near.view(np.uint32) - (np.abs(near) > np.abs(value))
        value = np.asarray(toward_zero | (near != value)).view(np.float32)[()]
    return value.astype(dtype)


def _float_to_integer(value: Value, dtype: NumpyType) -> Value:
    """Saturates, and takes NaN to 0, as `cvt` does."""
    limits, wide = np.iinfo(dtype), np.nan_to_num(value.astype(np.float64))
    inside = np.maximum(wide, limits.min).astype(dtype)
    return np.where(wide >= limits.max, dtype.type(limits.max), inside)[()]


_CASTS: dict[str, Function] = {
    "extf": lambda value, dtype: value.astype(dtype),
    "truncf": _narrow_float,
    "extsi": lambda value, dtype: _signed(value).astype(dtype),
    "extui": lambda value, dtype: unsigned(value).astype(dtype),
    "trunci": lambda value, dtype: (value & 1 if dtype.kind == "b" else value).astype(dtype),
    "sitofp": lambda value, dtype: _signed(value).astype(dtype),
    "uitofp": lambda value, dtype: unsigned(value).astype(dtype),
    "fptosi": _float_to_integer,
    "fptoui": lambda value, dtype: _float_to_integer(value, RAW[dtype.itemsize]).astype(dtype),
    "bitcast": lambda value, dtype: reinterpret(value, dtype, vector=value.ndim == 2),
}
_CASTS["index_cast"], _CASTS["index_castui"] = _CASTS["extsi"], _CASTS["extui"]


@handles(*(f"arith.{name}" for name in _CASTS))
def _cast(op: Op) -> Step:
    cast, dtype = _CASTS[op.name.removeprefix("arith.")], op.dtype()
    if dtype == op.dtype(op.operand_type(0)):
        return op.computes(lambda value: value)
    if dtype.itemsize < op.dtype(op.operand_type(0)).itemsize and gives_position(op):
        return narrowed_position(op)
    return op.computes(lambda value: cast(value, dtype))
