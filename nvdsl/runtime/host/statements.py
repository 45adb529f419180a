"""The statements into which a host function is lowered, and its scalar ops among them.

A statement is a `Term` too, so a back end is one table of spellings.

| Statement | Operands |
|---|---|
| `set` | a variable, its value |
| `loop`, `end` | |
| `if`, `leave unless` | a condition |
| `require` | a condition, a `Refusal` |
| `require placed` | the same, for a condition that depends on addresses |
| `use`, `write` | a buffer's number |
| `watch` | whether a pair of arrays overlaps, the pair's number |
| `allocate` | a variable for the address, the bytes, a name |
| `copy`, `fill` | the target; the source, or an element's bits |
| `launch` | a `LaunchSite`, its number, the grid and block, the cubin's arguments |
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nvdsl.core import dtypes, terms
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import ArgumentError, Error, LimitError, SourceLine, TraceError
from nvdsl.core.terms import HIGHEST, LOWEST, Int, Term, between, bounds, differs, equal, select
from nvdsl.runtime.host import scalars
from nvdsl.runtime.host.scalars import Operation
from nvdsl.runtime.host.steps import HostOp

TOO_WIDE = "needs 64-bit indices; export with an example that is large enough to need them"


class NeedsWideIndex(Error):
    """A size or an index of this call does not fit a compilation with 32-bit indices."""


class Refusal(NamedTuple):
    error: type[Error]
    message: str  # which may have terms in it
    line: SourceLine | None


def range_of(dtype: DType) -> tuple[int, int]:
    """Of the value as the host holds it. A float's means nothing."""
    half = 1 << dtype.bits - 1
    return (0, 1) if dtype.bits == 1 else (-half, half - 1)


def wrapped(number: Int, bits: int) -> Int:
    if not isinstance(number, Term):
        return scalars.signed(number, bits)
    low, high = range_of(dtypes.SIGNED[bits])
    fits = low <= number.low and number.high <= high
    return number if fits else Term("wrap", (number, str(bits)), low, high)


class Statements:
    def __init__(self, index_bits: int) -> None:
        self.narrow = index_bits == 32
        self.list: list[Term] = []
        self.variables: dict[str, DType] = {}
        # What the enclosing blocks have computed, required or freed so far.
        self.done: ChainMap[object, Int] = ChainMap()

    def add(self, kind: str, *operands: object) -> None:
        self.list.append(Term(kind, operands))

    @contextmanager
    def block(self, kind: str, *operands: object) -> Iterator[None]:
        self.add(kind, *operands)
        self.done = self.done.new_child()
        yield
        self.done = self.done.parents
        self.add("end")

    def variable(self, dtype: DType = dtypes.i64) -> Term:
        self.variables[name := f"v{len(self.variables)}"] = dtype
        return Term("variable", (name,), *range_of(dtype))

    def let(self, value: Int, dtype: DType = dtypes.i64) -> Int:
        """`value`, computed once."""
        if not isinstance(value, Term) or value.op == "variable":
            return value
        if value not in self.done:
            self.done[value] = Term("variable", self.variable(dtype).operands, *bounds(value))
            self.add("set", self.done[value], value)
        return self.done[value]

    def require(
        self, holds: Int, error: type[Error], message: str, line: SourceLine | None, kind: str = ""
    ) -> None:
        statement = f"require {kind}".strip()
        if bounds(holds)[0] == 0 and (statement, holds) not in self.done:
            self.done[statement, holds] = True
            self.add(statement, holds, Refusal(error, message, line))

    def limit(self, holds: Int, message: str, line: SourceLine | None) -> None:
        self.require(holds, LimitError, message, line)

    def narrow_index(self, number: Int, what: str, line: SourceLine | None) -> Int:
        low, high = range_of(dtypes.i32)
        self.require(between(low, number, high), NeedsWideIndex, f"{what} {TOO_WIDE}", line)
        return terms.narrowed(number, low, high)

    def scalar(self, op: HostOp, operands: Sequence[Int], source: DType, target: DType) -> Int:
        operation = Operation(op.name, source, target, op.attributes.get("predicate"), op.line)
        name = operation.name
        if name != "bitcast" and scalars.formula(operation, ["x", "y"]) is None:
            raise TraceError(f"{op.name} cannot run on the host; move it into a kernel", op.line)
        if name in scalars.DIVISIONS:
            message = "these arguments make a divisor zero"
            self.require(differs(operands[1], 0), ArgumentError, message, op.line)
            if operands[1] == 0:
                return 0
        checked = name in scalars.MAY_OVERFLOW and "nvdsl.wraps" not in op.attributes
        exact = _exact(operation, *operands)
        if exact is not None and bounds(between(LOWEST, exact, HIGHEST))[0]:
            if checked and target is dtypes.i32 and self.narrow:
                exact = self.narrow_index(self.let(exact), "a size", op.line)
            return self.let(exact if target.bits == 1 else wrapped(exact, target.bits))
        is_constant = not any(isinstance(x, Term) for x in operands)
        if is_constant and not (source.is_float or target.is_float or name == "bitcast"):
            exact = scalars.evaluate(operation, operands)
            if not checked or scalars.held(exact, target) == exact:
                return int(scalars.held(exact, target))
        fits = Term("fits", (operation, *operands), 0, 1)
        if checked and target is dtypes.i32 and self.narrow:
            self.require(fits, NeedsWideIndex, f"a size {TOO_WIDE}", op.line)
        elif checked and target.bits == 64 and name != "index_cast":
            message = "these arguments make an integer overflow 64 bits"
            self.require(fits, ArgumentError, message, op.line)
        return self.let(Term("operation", (operation, *operands), *range_of(target)), target)


def _exact(operation: Operation, a: Int, b: Int = 0, *_: Int) -> Int | None:
    """The result before it is wrapped, where terms can express it."""
    name, (_op, source, target, predicate, _line) = operation.name, operation
    is_natural = min(bounds(a)[0], bounds(b)[0]) >= 0
    if source.bits == 1:
        logic = {"andi": a & b, "ori": a | b, "xori": differs(a, b), "extui": a}
        return logic.get(name)
    if name == "cmpi" and predicate is not None and (predicate < 6 or is_natural):
        orders = [a < b, a <= b, a > b, a >= b]
        return [equal(a, b), differs(a, b), *orders, *orders][predicate]
    if source.is_float or not target.is_integer:
        return None
    match name.removesuffix("ui") + "si" if is_natural and name.endswith("ui") else name:
        case "addi":
            return a + b
        case "subi":
            return a - b
        case "muli":
            return a * b
        case "index_cast" | "index_castsi" | "extsi" | "trunci":
            return a
        case "minsi":
            return terms.minimum(a, b)
        case "maxsi":
            return terms.maximum(a, b)
        case "andi" if isinstance(b, int) and b >= 0 and b & b + 1 == 0:
            return a % (b + 1) if b < HIGHEST else None
        case "shli" if isinstance(b, int) and 0 <= b < 63:
            return a * (1 << b)
        case "shrsi" if isinstance(b, int) and 0 <= b < 63:
            return a // (1 << b)
        case "divsi" if bounds(a)[0] > LOWEST:
            return _truncated_quotient(a, b)
        case "remsi" if bounds(a)[0] > LOWEST:
            most = max(map(abs, bounds(b)))
            return terms.narrowed(a - b * _truncated_quotient(a, b), -most, most)
    return None


def _truncated_quotient(a: Int, b: Int) -> Int:
    return select(equal(a < 0, b < 0), a // b, -(-a // b))
