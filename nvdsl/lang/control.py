"""Run-time branches, which carry what they rebind as results of `scf.if`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType
from typing import Any

from mlir import ir

from nvdsl.emit.ops import emit
from nvdsl.errors import TraceError, user_line
from nvdsl.lang.merge import Carrier, Flat, Unmergeable, unbind
from nvdsl.lang.number import Number, truth
from nvdsl.lang.state import JUMP_PREFIX, NOTHING, UNBOUND, Slot, Snapshot
from nvdsl.lang.trace import current

Side = Callable[[], Any]


def nothing() -> None:
    """The side of a branch that is left out."""


def skipped() -> None:
    """The side of a branch that is taken after a `break`, `continue` or `return`."""


@contextmanager
def run_time_region(block: Any, state: Snapshot) -> Iterator[None]:
    trace = current()
    trace.regions.append(state)
    try:
        with ir.InsertionPoint(block):
            yield
    except Exception as error:
        # If the user's code catches this, it would seem to have been raised on every path.
        trace.interrupted = error
        raise
    finally:
        trace.regions.pop()


def here() -> str:
    line = user_line()
    return "" if line is None else f" at line {line.number}"


def branch(condition: Any, then: Side, otherwise: Side = nothing, **attributes: Any) -> Any:
    """`then() if condition else otherwise()`, whether the condition is known now or at run time."""
    condition = truth(condition)
    if not isinstance(condition, Number):
        return then() if condition else otherwise()
    state = Snapshot(then, otherwise)
    result = Slot(CellType(), None, "the result")
    state.values[result] = UNBOUND
    op = emit("scf.if", condition, regions=2, **attributes)
    blocks = [region.blocks.append() for region in op.regions]
    outcomes = []
    for block, side in zip(blocks, (then, otherwise), strict=True):
        with run_time_region(block, state):
            result.set(side())
        outcomes.append(state.changes())
        state.restore(outcomes[-1])
    jumped = [
        side is skipped or any(s.name.startswith(JUMP_PREFIX) and v is True for s, v in o.items())
        for side, o in zip((then, otherwise), outcomes, strict=True)
    ]
    merged = _merge(state, outcomes, jumped)
    if result not in merged:
        raise TraceError(f"this cannot be chosen at run time: {current().unbound[result.name]}")

    carried = [(slot, i, c) for slot, (_, carriers) in merged.items() for i, c in carriers.items()]
    for side_index, block in enumerate(blocks):
        with ir.InsertionPoint(block):
            leaves = [c.operand(merged[slot][0][side_index].leaves[i]) for slot, i, c in carried]
            emit("scf.yield", leaves)
    if carried:
        op = _with_results(op, condition, [carrier.type for _, _, carrier in carried], attributes)
    results = iter(op.results)
    for slot, (sides, carriers) in merged.items():
        slot.set(sides[0].rebuilt({i: c.wrap(next(results)) for i, c in carriers.items()}))
    return result.get()


def _merge(
    state: Snapshot, outcomes: list[dict[Slot, Any]], jumped: list[bool]
) -> dict[Slot, tuple[list[Flat], dict[int, Carrier]]]:
    """For each changed slot that can be merged: its two values, and the leaves that differ."""
    changed = {**outcomes[0], **outcomes[1]}
    flats: dict[Slot, list[Flat]] = {slot: [] for slot in changed}
    for outcome in outcomes:
        # A list that one side rebinds may have been changed in place by the other.
        for slot, item in outcome.items():
            slot.set(item)
        for slot in changed:
            flats[slot].append(Flat.of(slot.get()))
        state.restore(outcome)

    merged = {}
    for slot, sides in flats.items():
        for i, side in enumerate(sides):
            if side.summary is NOTHING or (side.summary is UNBOUND and jumped[i]):
                sides[i] = sides[1 - i].placeholder()
        try:
            if any(side.summary is UNBOUND for side in sides):
                if not slot.is_variable and state.values[slot] is UNBOUND:
                    continue
                raise Unmergeable("it is set on only one path")
            refuse_aliases(state, changed, *sides)
            differing = sides[0].differences(sides[1])
            merged[slot] = sides, {i: Carrier.of(*(s.leaves[i] for s in sides)) for i in differing}
        except Unmergeable as reason:
            unbind(slot, f"{reason} through the run-time branch{here()}")
    return merged


def refuse_aliases(state: Snapshot, changed: Any, *values: Flat) -> None:
    """A merged list is a copy, so a change to it would not show under its other name."""
    for flat in values:
        if name := state.other_name_of(flat.summary, changed):
            raise Unmergeable(f"it is mutable and also known as `{name}`, and one is chosen")


def _with_results(op: Any, condition: Any, types: list[Any], attributes: dict[str, Any]) -> Any:
    """An op's result types are fixed when it is made, so its blocks move to a new one."""
    typed = emit("scf.if", condition, results=types, regions=2, **attributes)
    for old, new in zip(op.regions, typed.regions, strict=True):
        old.blocks[0].append_to(new)
        with ir.InsertionPoint(old.blocks.append()):
            emit("scf.yield")
    current().abandoned.append(op)
    return typed


def choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """A branch between two values of one type, for code that changes no Python state."""
    if not isinstance(condition, Number):
        return then() if condition else otherwise()
    op = emit("scf.if", condition, regions=2)
    for region, side in zip(op.regions, (then, otherwise), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            chosen = side()
            emit("scf.yield", chosen)
    if chosen is None:
        return None
    return Number(_with_results(op, condition, [chosen.type], {}).result, chosen.dtype)
