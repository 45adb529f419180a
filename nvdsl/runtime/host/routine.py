"""A lowered host function as Python, which checks a call and lists its steps."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nvdsl.core import dtypes, terms
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import Error
from nvdsl.core.program import Launch, PixelBox, TensorMap, View
from nvdsl.runtime.host import scalars
from nvdsl.runtime.host.lowering import LaunchSite, Lowering
from nvdsl.runtime.host.overlaps import share_bytes
from nvdsl.runtime.host.scalars import Operation
from nvdsl.runtime.host.statements import Refusal
from nvdsl.runtime.host.steps import MemrefType

# A call: each array's address, shape and strides, and each scalar as `scalars.passed` gives it.
Numbers = tuple[object, ...]
Allocate = Callable[[int, str], int]  # the address of so many bytes, for a name

_VARIABLE = re.compile(r"\bv\d+\b")


class Effects(NamedTuple):
    """What a call does to its arrays. Bit n stands for the nth array, or watched pair."""

    used: int
    written: int
    overlapping: int
    misplaced: Error | None  # why it cannot run with the arrays where they are


def _tuple(items: Iterable[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _rounded(real: str, dtype: DType) -> str:
    return f"c_float({real}).value" if dtype is dtypes.f32 else f"({real})"


def _wrap(number: str, bits: str) -> str:
    half = 1 << int(bits) - 1
    return f"(({number} + {half} & {2 * half - 1}) - {half})"


def _fits(operation: Operation, *operands: str) -> str:
    half = 1 << operation.target.bits - 1
    return f"({-half} <= {scalars.formula(operation, operands)} < {half})"


_SPELLINGS: terms.Spellings = {
    **terms.PYTHON,
    "address": "address{0}",
    "extent": "shape{0}[{1}]",
    "stride": "strides{0}[{1}]",
    "scalar": lambda i, dtype: _rounded(f"unpack(x{i})[0]", dtype) if dtype.is_float else f"x{i}",
    "wrap": _wrap,
    "fits": _fits,
    "view": lambda at, size, shape, strides: _tuple([at, size, _tuple(shape), _tuple(strides)]),
    "overlap": "share_bytes({0}, {1})",
    "tensor map": lambda _, at, shape, strides, small, window: _tuple(
        [small, at, *shape, *strides, *window]
    ),
    "set": "{0} = {1}",
    "if": "if {0}:",
    "loop": "while True:",
    "leave unless": "if not {0}: break",
    "end": "pass",
    "use": "used |= 1 << {0}",
    "write": "written |= 1 << {0}",
    "watch": "if {0}: overlapping |= 1 << {1}",
    "allocate": "{0} = allocate({1}, {2!r})",
    "copy": "steps.append((sites[-1], ({0}, {1})))",
    "fill": "steps.append((sites[-1], ({0}, {1})))",
    "launch": lambda _, number, geometry, arguments: (
        f"steps.append((sites[{number}], ({_tuple(geometry)}, [{', '.join(arguments)}])))"
    ),
}


class Routine:
    """`evaluate(allocate, sites, *numbers)` gives the steps, and the fields of their `Effects`.

    A step is an item of `sites` and its values. `sites` has an item for each of the lowering's,
    whose values are the grid and block, and the cubin's arguments, with a tuple for a tensor map.
    A last item is for copies and fills.
    """

    evaluate: Callable[..., tuple[list[Any], tuple[int, int, int, Error | None]]]

    def __init__(self, lowered: Lowering) -> None:
        self.lowered = lowered
        helpers = ctypes.c_float, scalars.DOUBLE.unpack, share_bytes, scalars.held, scalars.bitcast
        self._scope = scalars.FUNCTIONS | {each.__name__: each for each in helpers}
        table = {
            **_SPELLINGS,
            "real": lambda data, _: self._name(*scalars.DOUBLE.unpack(data)),
            "bits": lambda x, dtype: f"{self._name(scalars.to_bits)}({x}, {self._name(dtype)})",
            "operation": self._operation,
            "require": lambda holds, refusal: f"if not {holds}: raise {self._error(refusal)}",
            "require placed": lambda holds, refusal: (
                f"if not {holds}: misplaced = misplaced or {self._error(refusal)}"
            ),
        }
        parameters = [
            f"address{i}, shape{i}, strides{i}" if isinstance(kind, MemrefType) else f"x{i}"
            for i, kind in enumerate(lowered.types)
        ]
        lines, depth, given = [], 1, (1 << lowered.arrays) - 1
        for statement in lowered.list:
            lines.append("    " * depth + str(terms.spell(statement, table)))
            depth += (statement.op in ("if", "loop")) - (statement.op == "end")
        self.source = "\n".join(
            [
                f"def routine(allocate, sites, {', '.join(parameters)}):",
                "    steps, used, written, overlapping, misplaced = [], 0, 0, 0, None",
                *_without_unread(lines),
                f"    written &= {given}",
                f"    return steps, (used & {given} | written, written, overlapping, misplaced)",
            ]
        )
        # The name puts its frames among nvdsl's, so that an error names the caller's line.
        exec(compile(self.source, f"{__file__}:routine", "exec"), self._scope)
        self.evaluate = self._scope["routine"]  # type: ignore[assignment]

    def plan(self, numbers: Numbers) -> Effects:
        """Check a call's limits, with nothing allocated or run."""
        sites = [None] * (len(self.lowered.sites) + 1)
        return Effects(*self.evaluate(lambda size, name: 0, sites, *numbers)[1])

    def _name(self, value: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _error(self, refusal: Refusal) -> str:
        pieces = enumerate(refusal.message.split(terms.MARK))
        message = " ".join(f'f"{{{text}}}"' if i % 2 else repr(text) for i, text in pieces)
        return f"{self._name(refusal.error)}({message}, {self._name(refusal.line)})"

    def _operation(self, operation: Operation, *operands: str) -> str:
        exact, target = scalars.formula(operation, operands), operation.target
        if exact is None:
            return f"bitcast({operands[0]}, {self._name(operation.source)}, {self._name(target)})"
        if target.is_float and target.bits >= 32:
            return _rounded(f"float{exact}", target)
        return f"held({exact}, {self._name(target)})"


def _without_unread(lines: Sequence[str]) -> list[str]:
    """The lines, less the assignments that nothing needs."""
    sources: dict[str, list[str]] = {}
    assigned = [re.match(r" *(v\d+) = (?!allocate)", line) for line in lines]
    for line, found in zip(lines, assigned, strict=True):
        sources.setdefault(found[1] if found else "", []).extend(_VARIABLE.findall(line))
    needed, pending = set(), [""]
    while pending:
        needed.add(name := pending.pop())
        pending += sources.pop(name, ())
    return [line for line, x in zip(lines, assigned, strict=True) if not x or x[1] in needed]


def as_launch(site: LaunchSite, geometry: Sequence[int], passed: Sequence[Any]) -> Launch:
    """A step as the simulator takes it."""
    (x, y, z, *block), rest, arguments = geometry, iter(passed), []
    for parameter, fixed in zip(site.kernel.parameters, site.arguments, strict=True):
        dtype, rank = parameter.dtype, parameter.rank
        argument: View | TensorMap | int | float
        if isinstance(fixed, TensorMap):
            argument = _as_tensor_map(fixed, next(rest))
        elif isinstance(fixed, View):
            _, base, offset, *layout = (next(rest) for _ in range(3 + 2 * rank))
            argument = View(
                fixed.name, fixed.dtype, base, offset, (*layout[:rank],), (*layout[rank:],)
            )
        elif dtype.is_float and dtype.bits < 32:
            argument = float(np.array(next(rest), f"i{dtype.itemsize}").view(dtype.numpy))
        else:
            argument = next(rest)
        arguments.append(argument)
    return Launch(site.kernel, (x, y, z), (block[0], block[1], block[2]), (*arguments,))


def _as_tensor_map(fixed: TensorMap, values: Sequence[int]) -> TensorMap:
    """The driver's order is innermost first."""
    _, address, *numbers = values
    rank, size = len(fixed.view.shape), fixed.view.dtype.itemsize
    strides = [1, *(stride // size for stride in numbers[rank : 2 * rank - 1])]
    view = replace(
        fixed.view, base=address, shape=(*numbers[:rank][::-1],), strides=(*strides[::-1],)
    )
    if fixed.im2col is None:
        return replace(fixed, view=view)
    window, axes = numbers[2 * rank - 1 :], rank - 2
    parts = window[:axes], window[axes : 2 * axes], window[2 * axes + 1 : -1]
    return replace(fixed, view=view, im2col=PixelBox(*((*each[::-1],) for each in parts)))
