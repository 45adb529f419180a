"""The host function's `arith` and `math` ops as C expressions.

As in `runtime.host.scalars`, an integer is held as its signed value, here in an `int64_t`, and an
f32 or f64 in a `double`. C has no narrower floats, so those are held as bits and only passed on.
"""

from __future__ import annotations

from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import CompileError
from nvdsl.runtime.host import scalars
from nvdsl.runtime.host.scalars import Operation
from nvdsl.tools.export import spelling

# Whether the exact result fits. Operands of 32 bits are held in 64, which has room for it.
_FITS = {
    32: {
        "shli": "!{a} || ((uint64_t){b} < 32 && fits_32_bits({a} * (INT64_C(1) << {b})))",
        "ipowi": "fabs(pow({a}, {b})) < 0x1p62 && fits_32_bits(power({a}, {b}))",
    },
    64: {
        "addi": "{b} < 0 ? {a} >= INT64_MIN - {b} : {a} <= INT64_MAX - {b}",
        "subi": "{b} < 0 ? {a} <= INT64_MAX + {b} : {a} >= INT64_MIN + {b}",
        "muli": "{a} == -1 ? {b} != INT64_MIN : "
        "!{a} || (int64_t)((uint64_t){a} * (uint64_t){b}) / {a} == {b}",
        "shli": "!{a} || ((uint64_t){b} < 64 && (int64_t)((uint64_t){a} << {b}) >> {b} == {a})",
        # Wrapping moves a result by a multiple of 2^64, which a double is exact enough to show.
        "ipowi": "fabs(pow({a}, {b}) - (double)power({a}, {b})) < 0x1p62",
    },
}


def fits(operation: Operation, *operands: str) -> str:
    """The test that an integer op does not overflow."""
    form = _FITS[operation.target.bits][operation.name]
    return f"({form.format(**dict(zip('ab', operands, strict=False)))})"


def is_real(dtype: DType) -> bool:
    return dtype in (dtypes.f32, dtypes.f64)


def held_type(dtype: DType) -> str:
    return "double" if is_real(dtype) else "int64_t"


def stored_type(dtype: DType) -> str:
    """The C type with the same bytes."""
    if is_real(dtype):
        return "float" if dtype.bits == 32 else "double"
    return f"{'' if dtype.is_integer and dtype.is_signed else 'u'}int{8 * dtype.itemsize}_t"


def constant(number: float, dtype: DType) -> str:
    number = scalars.held(number, dtype)
    if is_real(dtype):
        return spelling.real(number)
    if dtype.is_float:
        return str(int.from_bytes(scalars.to_bytes(number, dtype), "little"))
    return spelling.integer(int(number))


def held(expression: str, dtype: DType) -> str:
    """`expression` rounded or wrapped to `dtype`."""
    if is_real(dtype):
        return f"({stored_type(dtype)})({expression})"
    return f"({expression}) & 1" if dtype.bits == 1 else f"(int{dtype.bits}_t)({expression})"


def evaluate(operation: Operation, *operands: str) -> str:
    _, source, target, _, line = operation
    if (exact := scalars.formula(operation, operands, in_c=True)) is None:  # a bitcast
        if is_real(source) == is_real(target):
            return held(operands[0], target)
        direction = f"{source}_to_bits" if is_real(source) else f"bits_to_{target}"
        return f"{direction}({operands[0]})"
    if any(dtype.is_float and not is_real(dtype) for dtype in (source, target)):
        types = " and ".join(map(str, dict.fromkeys((source, target))))
        raise CompileError(
            f"a C launcher cannot do {operation.op} on {types}; move it into a kernel", line
        )
    return f"({held(exact, target)})"
