"""Users' own instructions: inline PTX on numbers and fragments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import overload

from mlir import ir

from nvdsl.core import dtypes, simulations
from nvdsl.core.dtypes import DType, DTypeLike
from nvdsl.core.errors import TraceError
from nvdsl.core.simulations import Simulation
from nvdsl.emit.ops import elements, emit, from_elements, value
from nvdsl.lang.fragment import Fragment, FragmentLike
from nvdsl.lang.syntax.source import as_written
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.number import LITERALS, Number, Numeric, Operand, cast, dtype_of, elementwise

# What each constraint's register holds, unless an operand or `dtype` says more.
_REGISTERS = {
    "b": dtypes.bool_,
    "h": dtypes.i16,
    "r": dtypes.i32,
    "l": dtypes.i64,
    "f": dtypes.f32,
    "d": dtypes.f64,
}
_UNSIGNED = {dtype.bits: dtype for dtype in (dtypes.u16, dtypes.u32, dtypes.u64)}
_IMMEDIATE, _MEMORY = "n", "~{memory}"
_PLACEHOLDER = re.compile(r"[$%](\d+)|\$\{(\d+)\}|%%|\$\$?")
_LETTERS = "b (bool), h (16 bits), r (32), l (64), f (f32), d (f64)"


@dataclass(frozen=True)
class _Statement:
    text: str
    constraints: str
    results: tuple[DType, ...]
    outputs: tuple[str, ...]  # the letter of each result
    inputs: tuple[str, ...]  # the letter of each operand; for a tied one, its result's
    simulation: str


@overload
def asm(  # type: ignore[overload-overlap]
    text: str,
    constraints: str,
    *operands: Numeric,
    dtype: tuple[DTypeLike, ...],
    simulate: Simulation | None = None,
) -> tuple[Number, ...]: ...
@overload
def asm(  # type: ignore[overload-overlap]
    text: str,
    constraints: str,
    *operands: Numeric,
    dtype: DTypeLike | None = None,
    simulate: Simulation | None = None,
) -> Number: ...
@overload
def asm(
    text: str,
    constraints: str,
    *operands: Operand,
    dtype: tuple[DTypeLike, ...],
    simulate: Simulation | None = None,
) -> tuple[Fragment, ...]: ...
@overload
def asm(
    text: str,
    constraints: str,
    *operands: Operand,
    dtype: DTypeLike | None = None,
    simulate: Simulation | None = None,
) -> Fragment: ...
def asm(
    text: str,
    constraints: str,
    *operands: object,
    dtype: object = None,
    simulate: Simulation | None = None,
) -> object:
    """Inline PTX, for numbers or for each element of fragments.

    In `text`, `$0`, `$1` and so on stand for the results and then the operands. `constraints`
    has a letter for each, as in "=r,r,r". `dtype` is the result's type, or a tuple of several.
    The simulator calls `simulate` instead, with a NumPy array for each operand.
    """
    current_kernel("nv.asm")
    if not (isinstance(text, str) and isinstance(constraints, str)):
        raise TraceError(f"nv.asm takes text and constraints first, not {text!r}, {constraints!r}")
    if simulate is not None and not callable(simulate):
        raise TraceError(f"simulate is {simulate!r}; it must be a function of the operands")
    entries = [entry.strip() for entry in constraints.split(",") if entry.strip()]
    registers = [entry for entry in entries if entry != _MEMORY]
    outputs, inputs = _letters(registers)
    if len(inputs) != len(operands):
        raise TraceError(
            f"the constraints {constraints!r} are for {len(inputs)} operands, "
            f"but nv.asm was given {len(operands)}"
        )
    # LLVM would otherwise move loads and stores across an instruction that touches memory.
    touches_memory = _MEMORY in entries or "[" in text or not outputs
    statement = _Statement(
        _in_llvm_syntax(text, len(registers)),
        ",".join([*registers, _MEMORY] if touches_memory else registers),
        _result_types(dtype, outputs),
        outputs,
        inputs,
        "" if simulate is None else simulations.name_of(as_written(simulate)),
    )
    results = _apply(statement, operands)
    if isinstance(dtype, tuple | list) or len(results) > 1:
        return results
    return results[0] if results else None


def _letters(entries: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    outputs: list[str] = []
    inputs: list[str] = []
    tied: set[int] = set()
    for entry in entries:
        if (output := re.fullmatch(r"=&?(\w)", entry)) and output[1] in _REGISTERS:
            if inputs:
                raise TraceError(f"the constraint {entry!r} follows an operand's; results go first")
            outputs.append(output[1])
        elif entry in (*_REGISTERS, _IMMEDIATE):
            inputs.append(entry)
        elif re.fullmatch("[0-9]+", entry):
            if int(entry) >= len(outputs) or int(entry) in tied:
                raise TraceError(f"the constraint {entry!r} must name a result, and only one may")
            tied.add(int(entry))
            inputs.append(outputs[int(entry)])
        else:
            raise TraceError(
                f"{entry!r} is not a constraint. Those are {_LETTERS}; the same after = for a "
                f"result; n for a constant; a result's number for its first value; and {_MEMORY}"
            )
    return tuple(outputs), tuple(inputs)


def _in_llvm_syntax(text: str, registers: int) -> str:
    """CUDA's `%0` and `%%` serve too. LLVM ends the process on a `$` that it cannot read."""

    def spelled(match: re.Match[str]) -> str:
        if (number := match[1] or match[2]) is None:
            return "%" if match[0] == "%%" else "$$"
        if int(number) >= registers:
            raise TraceError(
                f"the PTX {text!r} uses {match[0]}, but its constraints name {registers} registers"
            )
        return f"${int(number)}"

    if not text.isascii() or "\0" in text:
        raise TraceError(f"the PTX {text!r} must be plain ASCII text")
    return _PLACEHOLDER.sub(spelled, text)


def _fits(dtype: DType, letter: str) -> bool:
    register = _REGISTERS[letter]
    return dtype is register if register.is_float else dtype.bits == register.bits


def _require_fit(dtype: DType, letter: str, what: str) -> None:
    if not _fits(dtype, letter):
        raise TraceError(
            f"{what} of nv.asm is {dtype}, which does not fit its constraint {letter!r}; "
            f"convert it with .astype(), or choose from {_LETTERS}"
        )


def _result_types(given: object, outputs: Sequence[str]) -> tuple[DType, ...]:
    if given is None:
        return tuple(_REGISTERS[letter] for letter in outputs)
    types = tuple(map(dtypes.as_dtype, given if isinstance(given, tuple | list) else [given]))
    if len(types) != len(outputs):
        raise TraceError(
            f"dtype is {given!r}, but the constraints name {len(outputs)} results, each with ="
        )
    for number, (dtype, letter) in enumerate(zip(types, outputs, strict=True)):
        _require_fit(dtype, letter, f"result ${number}")
    return types


def _apply(statement: _Statement, operands: Sequence[object]) -> tuple[object, ...]:
    """An elementwise function has one result, so the first emits the PTX for all."""
    emitted: list[list[Number]] = []
    if len(statement.results) != 1:  # a tile kernel's fragment would trace each result apart
        operands = [x.as_fragment() if isinstance(x, FragmentLike) else x for x in operands]

    def result(number: int, *held: object) -> object:
        if not emitted:
            emitted.append(_emit_for_each_element(statement, held))
        return emitted[0][number] if statement.results else 0

    numbers = range(max(len(statement.results), 1))
    results = tuple(elementwise(partial(result, number))(*operands) for number in numbers)
    return results[: len(statement.results)]


def _emit_for_each_element(statement: _Statement, held: Sequence[object]) -> list[Number]:
    operands = [_operand(statement, held, place) for place in range(len(held))]
    length = max((x.length or 0 for x in operands), default=0)
    if not length:
        return _emit(statement, operands)
    columns = [
        [Number(raw, x.dtype) for raw in elements(x)] if x.length else [x] * length
        for x in operands
    ]
    rows = [_emit(statement, row) for row in zip(*columns, strict=True)]
    return [Number(from_elements(column), column[0].dtype) for column in zip(*rows, strict=True)]


def _operand(statement: _Statement, held: Sequence[object], place: int) -> Number:
    x, letter = held[place], statement.inputs[place]
    what = f"operand ${len(statement.results) + place}"
    if not isinstance(x, (Number, *LITERALS)):
        raise TraceError(f"{what} of nv.asm is {x!r}; it takes numbers and fragments")
    if letter == _IMMEDIATE:
        if not isinstance(x, int):
            raise TraceError(f"{what} of nv.asm is {x!r}; the constraint 'n' takes a Python int")
        return cast(x, dtype_of(x) if abs(x) > 1 else dtypes.i32)
    if type(x) in (bool, int, float):
        others = [other.dtype for other in held if isinstance(other, Number)]
        return cast(x, _literal_type(x, letter, [*others, *statement.results], what))
    dtype = current().integer if dtype_of(x) is dtypes.index else dtype_of(x)
    _require_fit(dtype, letter, what)
    return cast(x, dtype)


def _literal_type(x: object, letter: str, others: Sequence[DType], what: str) -> DType:
    """A Python number takes the type of its neighbours if it can, and else its register's."""
    register = _REGISTERS[letter]
    for dtype in (*others, register, _UNSIGNED.get(register.bits, register), dtypes.f32):
        if dtype is dtypes.index or not _fits(dtype, letter):
            continue
        if isinstance(x, float) or register.is_float:
            if dtype.is_float:
                return dtype
        elif isinstance(x, int) and not dtype.is_float and dtype.holds(x):
            return dtype
    raise TraceError(f"{what} of nv.asm is {x!r}, which does not fit its constraint {letter!r}")


def _emit(statement: _Statement, operands: Sequence[Number]) -> list[Number]:
    raws = [
        x if letter == _IMMEDIATE else _same_bits(x, _REGISTERS[letter])
        for x, letter in zip(operands, statement.inputs, strict=True)
    ]
    registers = [_REGISTERS[letter] for letter in statement.outputs]
    types = [register.mlir for register in registers]
    names = ",".join(map(str, [*statement.results, *(x.dtype for x in operands)]))
    op = emit(
        "llvm.inline_asm",
        raws,
        results=[f"!llvm.struct<({', '.join(types)})>"] if len(types) > 1 else types,
        asm_string=ir.StringAttr.get(statement.text),
        constraints=ir.StringAttr.get(statement.constraints),
        has_side_effects=True,  # it may read a clock; ptxas still optimises what does not
    )
    op.attributes[simulations.ATTRIBUTE] = ir.StringAttr.get(statement.simulation)
    op.attributes[simulations.DTYPES] = ir.StringAttr.get(names)
    results = list(op.results)
    if len(types) > 1:
        results = [
            value("llvm.extractvalue", kind, op.result, position=[i])
            for i, kind in enumerate(types)
        ]
    return [
        Number(_same_bits(raw, dtype), dtype)
        for raw, dtype in zip(results, statement.results, strict=True)
    ]


def _same_bits(raw: ir.Value, dtype: DType) -> ir.Value:
    return raw if str(raw.type) == dtype.mlir else value("arith.bitcast", dtype.mlir, raw)
