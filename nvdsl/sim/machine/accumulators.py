"""Follows wgmma results through the ops that only rename them, to catch a read before the wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from mlir import ir

from nvdsl.core.errors import RaceError, SourceLine
from nvdsl.emit.context import nested_ops
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.values import Pending, Registers, Value
from nvdsl.sim.wording import count_text, does, entry, lines_text, report

_CARRIES = {"scf.for", "scf.while", "scf.yield", "scf.condition"}
_RENAMES = {
    "llvm.extractvalue",
    "llvm.insertvalue",
    "vector.extract",
    "vector.extract_strided_slice",
    "vector.from_elements",
    "vector.insert",
    "vector.insert_strided_slice",
    "vector.shuffle",
    "vector.to_elements",
}


def _is_asm(op: ir.Operation, start: str) -> bool:
    return op.name == "llvm.inline_asm" and op.attributes["asm_string"].value.startswith(start)


def _is_wgmma(op: ir.Operation) -> bool:
    return op.name == "nvvm.wgmma.mma_async" or _is_asm(op, "wgmma.mma_async")


def passes_on(view: ir.OpView, position: int) -> bool:
    """Whether an op hands this operand on without reading it."""
    op = view.operation
    if op.name in _CARRIES or op.name in _RENAMES or _is_asm(op, "// pin"):
        return True
    if op.name == "arith.select":  # what canonicalisation makes of a branch that only yields
        return position > 0
    return position == 0 and _is_wgmma(op)


def _flows(op: ir.Operation) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The pairs of a value and a new name that `op` gives it."""
    operands = list(op.operands)
    if op.name not in _CARRIES:
        passed = [value for position, value in enumerate(operands) if passes_on(op, position)]
        yield from ((value, result) for value in passed for result in op.results)
        return
    owner = op if op.regions else op.parent
    targets = [owner.results] if owner.name != "scf.while" or op.name == "scf.condition" else []
    if owner.name in ("scf.for", "scf.while"):
        targets.append(owner.regions[int(op.name == "scf.condition")].blocks[0].arguments)
    for target in targets:
        yield from zip(reversed(operands), reversed(list(target)), strict=False)


def maybe_pending(function: ir.Operation) -> set[ir.Value]:
    """The values that may hold the result of a wgmma."""
    ops = nested_ops(function)
    todo = [ir.Value(op.results[0]) for op in ops if _is_wgmma(op)]
    names = defaultdict(list)
    for op in ops if todo else ():
        for value, name in _flows(op):
            names[ir.Value(value)].append(ir.Value(name))
    found = set()
    while todo:
        if (value := todo.pop()) not in found:
            found.add(value)
            todo += names[value]
    return found


def data_of(value: Value) -> Value:
    return value.data if type(value) is Pending else value


def _writers_of(value: Value) -> Value:
    if type(value) is Pending:
        return value.writers
    return np.zeros((len(value), 1), np.int64) if value.ndim == 2 else np.int64(0)


def moving(function: Callable[..., Value]) -> Callable[..., Value]:
    """Make a rearrangement of elements rearrange their writers too."""

    def move(*values: Value) -> Value:
        if Pending not in map(type, values):
            return function(*values)
        return Pending(function(*map(data_of, values)), function(*map(_writers_of, values)))

    return move


def read_step(source: int, target: int, line: SourceLine | None) -> Step:
    def step(strand: Strand, r: Registers) -> None:
        value = r[source]
        if type(value) is Pending:
            writer = int(value.writers.max() if value.writers.ndim else value.writers)
            if writer > strand.warpgroup.retired:
                raise _early_read(strand, line, writer)
            value = value.data
        r[target] = value

    return step


def _early_read(strand: Strand, line: SourceLine | None, writer: int) -> RaceError:
    group = strand.warpgroup
    if writer > group.committed:
        remedy = (
            "The wgmma is in no committed group, so no wait covers it. "
            "Give the last multiply commit=True, then call nv.wait_wgmma()."
        )
    else:
        later = sum(last >= writer for last, _ in group.groups) - 1
        remedy = (
            "The wgmma may still be running. "
            f"Wait for it first, with nv.wait_wgmma({later}) (wgmma.wait_group {later})."
        )
    if group.last_wait and group.last_wait[1]:
        wait_line, pending = group.last_wait
        running = count_text(pending, "group")
        remedy += f" The wait at {lines_text([wait_line], line)} leaves {running} running."
    entries = [
        entry("a wgmma writes it", group.lines[writer]),
        entry(f"{does(strand.who(), 'reads')} it", line),
    ]
    return report(RaceError, "race on an accumulator", entries, remedy, line)
