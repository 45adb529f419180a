"""What a Python wrapper did for each example, as a table that C looks a call up in.

A wrapper's reasons cannot be exported, only its decisions. So the launcher takes exactly the
examples' layouts, and does for each what the wrapper did.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nvdsl.arrays import overlap
from nvdsl.core import hopper
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import ArgumentError
from nvdsl.runtime.build import PlannedCall
from nvdsl.runtime.host import scalars
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries.adapters import ArrayInfo
from nvdsl.tools.export import arithmetic
from nvdsl.tools.export.routine import new_view, require
from nvdsl.tools.export.spelling import integer


class Example(NamedTuple):
    arrays: list[Argument]
    calls: list[PlannedCall]


@dataclass
class _Run:
    """Examples that call the same routines, and whose numbers go up in equal steps."""

    variant: int
    first: list[int]
    steps: list[int]
    length: int = 1

    def absorbs(self, variant: int, numbers: list[int], known: int) -> bool:
        if variant != self.variant:
            return False
        changes = [now - then for now, then in zip(numbers, self.first, strict=True)]
        if self.length == 1 and any(changes[:known]) and max(map(abs, changes)) < 2**40:
            self.steps = changes
        if changes != [step * self.length for step in self.steps]:
            return False
        self.length += 1
        return True


def _source(used: Argument, arrays: Sequence[Argument]) -> int:
    """The position of the wrapper's array that `used` is, or is a view of."""
    low, high = used.value.span
    holders = [
        position
        for position, each in enumerate(arrays)
        if each.given is used.given
        or (each.value.span[0] <= low and high <= each.value.span[1] and low < high)
    ]
    if len(holders) > 1:
        names = " and ".join(arrays[position].name for position in holders)
        raise ArgumentError(f"{names} share memory; export with an array of its own for each")
    if not holders:
        raise ArgumentError(
            f"the function gives a kernel, as {used.name}, an array that is not among its "
            "positional arguments; pass every array by position, outputs too"
        )
    return holders[0]


def require_apart(arrays: Sequence[Argument]) -> None:
    for first, second in itertools.combinations(arrays, 2):
        if overlap(first.value, second.value):
            raise ArgumentError(
                f"{first.name} and {second.name} share memory; "
                "export with an array of its own for each"
            )


class Choices:
    def __init__(self, examples: Sequence[Example], name_of: Callable[[PlannedCall], str]) -> None:
        self._arrays, self._name_of = examples[0].arrays, name_of
        self._known = sum(1 + 2 * len(each.value.shape) for each in self._arrays)
        self._variants: dict[tuple[str, ...], int] = {}
        self._runs: list[_Run] = []
        self.written: set[int] = set()
        for example in examples:
            self._add(example)

    def _add(self, example: Example) -> None:
        numbers: list[int] = []
        for each in example.arrays:
            array = each.value
            numbers += [array.address % hopper.TMA_ALIGNMENT, *array.shape, *_used_strides(array)]
        lines = []
        for call in example.calls:
            passed = [each for each in call.arguments if each.type is not None]
            arguments = [self._argument(each, example.arrays, numbers) for each in passed]
            lines.append(f"TRY({self._name_of(call)}({', '.join(['p', *arguments])}));")
            self.written |= {_source(each, example.arrays) for each in call.written}
        variant = self._variants.setdefault(tuple(lines), len(self._variants))
        if not (self._runs and self._runs[-1].absorbs(variant, numbers, self._known)):
            self._runs.append(_Run(variant, numbers, [0] * len(numbers)))

    @staticmethod
    def _argument(used: Argument, arrays: Sequence[Argument], numbers: list[int]) -> str:
        def looked_up(number: int) -> str:
            numbers.append(number)
            return f"numbers[{len(numbers) - 1}]"

        if isinstance(dtype := used.type, DType):
            held = scalars.held(used.value, dtype)
            return arithmetic.constant(held, dtype) if dtype.is_float else looked_up(int(held))
        array, source = used.value, _source(used, arrays)
        base = f"a{source}.base + {looked_up(array.address - arrays[source].value.address)}"
        shape, strides = ([*map(looked_up, each)] for each in (array.shape, array.strides))
        return new_view(base, array.dtype, shape, strides)

    def text(self, name: str) -> str:
        """A routine that takes the wrapper's arrays."""
        width = max(len(run.first) for run in self._runs) + 1  # C has no empty arrays
        rows = []
        for run in self._runs:
            padding = [0] * (width - len(run.first))
            row = run.length, run.variant, *run.first, *padding, *run.steps, *padding
            rows.append(f"    {', '.join(map(integer, row))},")
        known = []
        for i, each in enumerate(self._arrays):
            axes = range(len(each.value.shape))
            known += [f"(int64_t)(a{i}.base % {hopper.TMA_ALIGNMENT})"]
            known += [f"a{i}.shape[{axis}]" for axis in axes]
            known += [f"a{i}.shape[{axis}] > 1 ? a{i}.strides[{axis}] : 0" for axis in axes]
        body = [
            f"int64_t numbers[{width}] = {{{', '.join([*known, '0'])}}};",
            f"int variant = look_up(runs, {len(rows)}, numbers, {self._known}, {width});",
            require(
                "variant >= 0",
                "BAD_ARGUMENT",
                "the arrays' shapes, strides and alignments are those of no exported example",
            ),
        ]
        for (i, first), (j, second) in itertools.combinations(enumerate(self._arrays), 2):
            if i in self.written or j in self.written:
                rule = f"{first.name} and {second.name} must lie apart, since one is written"
                body.append(require(f"!spans_meet(&a{i}, &a{j})", "BAD_ARGUMENT", rule))
        for lines, variant in self._variants.items():
            body += [f"if (variant == {variant}) {{", *(f"    {line}" for line in lines), "}"]
        parameters = ["pass *p", *(f"view a{i}" for i in range(len(self._arrays)))]
        return "\n".join(
            [
                "static const int64_t runs[] = {",
                *rows,
                "};\n",
                f"static nvdsl_status {name}({', '.join(parameters)}) {{",
                *(f"    {line}" for line in [*body, "return success();"]),
                "}",
            ]
        )


def _used_strides(array: ArrayInfo) -> list[int]:
    return [s if n > 1 else 0 for n, s in zip(array.shape, array.strides, strict=True)]
