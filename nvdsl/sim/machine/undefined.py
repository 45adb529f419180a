"""Follows undefined values, such as a shuffle's from an exited lane, to where they are used.

To compute with one is no fault, as the result may be discarded. To store it, to address with it
or to branch on it is. Tracking is slow, so a block starts it only once it has such a value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

import numpy as np

from nvdsl.core.errors import Error, SourceLine
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.waiting import PAUSE
from nvdsl.sim.values import NDArray, Registers
from nvdsl.sim.wording import entry, report

Rule = Callable[[Strand, Registers], None]  # runs before its step
_COMPUTING = (
    *("arith.", "math.", "vector.", "memref.", "builtin.", "nvvm.mapa", "llvm.inline_asm"),
    *("llvm.extract", "llvm.insert", "llvm.bitcast", "llvm.freeze", "llvm.addrspacecast"),
    *("llvm.inttoptr", "llvm.ptrtoint", "llvm.getelementptr"),
)
_ACCESSING = (".load", ".store", ".atomic_rmw")


class Cause(NamedTuple):
    error: type[Error]
    title: str
    line: SourceLine | None
    what: str
    remedy: str


@dataclass
class Causes:
    """The ops of a kernel that can make a value undefined, numbered from 1."""

    _causes: list[Cause] = field(default_factory=list)

    def add(self, cause: Cause) -> int:
        self._causes.append(cause)
        return len(self._causes)

    def require_defined(self, strand: Strand, marks: NDArray, line: SourceLine | None) -> None:
        if marks.any():
            lane = int(marks.argmax())
            cause = self._causes[marks[lane] - 1]
            use = f"{strand.who(lane)} uses it, or what is computed from it"
            entries = [entry(cause.what, cause.line), entry(use, line)]
            raise report(cause.error, cause.title, entries, cause.remedy, line)


def marks_of(strand: Strand, *registers: int) -> NDArray:
    """For each lane, a cause that leaves one of the registers undefined, or 0."""
    undefined = strand.block.undefined
    found = (undefined[x][strand.columns] for x in registers if x in undefined)
    return reduce(np.maximum, found, np.zeros(strand.size, np.int32))


def set_marks(strand: Strand, register: int, marks: NDArray) -> None:
    undefined = strand.block.undefined
    if register not in undefined and marks.any():
        undefined[register] = np.zeros(strand.block.size, np.int32)
    if register in undefined:
        undefined[register][strand.columns] = marks


def make_undefined(strand: Strand, register: int, lanes: NDArray, cause: int) -> int | None:
    """The step must return the result, which has the strand go on with the tracking steps."""
    is_first = not strand.block.undefined
    set_marks(strand, register, np.where(lanes, cause, marks_of(strand, register)))
    if not is_first:
        return None
    strand.wake()
    return PAUSE


def tracked(step: Step, rule: Rule | None) -> Step:
    if rule is None:
        return step
    return lambda strand, r: rule(strand, r) or step(strand, r)  # type: ignore[func-returns-value]


def computing(results: Sequence[int], operands: Sequence[int]) -> Rule:
    def rule(strand: Strand, r: Registers) -> None:
        if not strand.block.undefined.keys().isdisjoint((*operands, *results)):
            marks = marks_of(strand, *operands)
            for result in results:
                set_marks(strand, result, marks)

    return rule


def copying(targets: Sequence[int], sources: Sequence[int]) -> Rule:
    def rule(strand: Strand, r: Registers) -> None:
        for target, marks in zip(targets, [marks_of(strand, x) for x in sources], strict=True):
            set_marks(strand, target, marks)

    return rule


def using(
    operands: Sequence[int], causes: Causes, line: SourceLine | None, predicate: int | None = None
) -> Rule:
    def rule(strand: Strand, r: Registers) -> None:
        marks = marks_of(strand, *operands)
        if predicate is not None:
            marks = np.maximum(marks * r[predicate], marks_of(strand, predicate))
        causes.require_defined(strand, marks, line)

    return rule


def selecting(result: int, condition: int, if_true: int, if_false: int) -> Rule:
    def rule(strand: Strand, r: Registers) -> None:
        chosen = np.where(r[condition], marks_of(strand, if_true), marks_of(strand, if_false))
        marks = np.maximum(np.atleast_2d(chosen).max(axis=0), marks_of(strand, condition))
        set_marks(strand, result, marks)

    return rule


def absorbing(result: int, a: int, b: int, absorber: int) -> Rule:
    """For `and` and `or`, whose result one defined operand can decide."""

    def rule(strand: Strand, r: Registers) -> None:
        marks = marks_of(strand, a, b)
        for operand in (a, b):
            decides = np.atleast_2d(r[operand] == absorber).all(axis=0)
            marks = marks * ~(decides & (marks_of(strand, operand) == 0))
        set_marks(strand, result, marks)

    return rule


def only_computes(name: str) -> bool:
    return name.startswith(_COMPUTING) and not name.endswith(_ACCESSING)
