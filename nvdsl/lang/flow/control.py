"""Run-time branches, which carry what they rebind as results of `scf.if`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import CellType
from typing import Any

from mlir import ir

from nvdsl.core.errors import TraceError, user_line
from nvdsl.emit.ops import emit
from nvdsl.lang.flow.aliases import MergedAliases, blocks_in_scope
from nvdsl.lang.flow.hidden import read_only
from nvdsl.lang.flow.merge import Carrier, Flat, Unmergeable, admit_undecided, unbind
from nvdsl.lang.flow.presence import Presence, Undecided, default_of, doubt, is_recomputed
from nvdsl.lang.flow.snapshot import Snapshot, reorder
from nvdsl.lang.flow.state import JUMP_PREFIX, NOTHING, UNBOUND, Slot
from nvdsl.lang.trace import current
from nvdsl.lang.values.number import Number, truth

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
        with ir.InsertionPoint(block), read_only(state.large_arrays):
            yield
    except Exception as error:
        # If the user's code catches this, it would seem to have been raised on every path.
        trace.interrupted = error
        raise
    finally:
        trace.regions.pop()


@contextmanager
def unmerged_region(block: ir.Block, what: str) -> Iterator[None]:
    """A branch that Python enters and leaves by itself. What it sets has no value afterwards."""
    state = Snapshot(*blocks_in_scope())
    with run_time_region(block, state):
        yield
    for slot in state.changed_slots():
        unbind(slot, f"it is set inside {what}")


def here() -> str:
    line = user_line()
    return "" if line is None else f" at line {line.number}"


def branch(condition: Any, then: Side, otherwise: Side = nothing, **attributes: Any) -> Any:
    """`then() if condition else otherwise()`, whether the condition is known now or at run time."""
    condition = truth(condition)
    if not isinstance(condition, Number):
        return then() if condition else otherwise()
    return run_time_branch(Snapshot(then, otherwise), condition, then, otherwise, attributes)


def run_time_branch(
    state: Snapshot, condition: Number, then: Side, otherwise: Side, attributes: dict[str, Any]
) -> Any:
    if isinstance(condition, Presence):
        state.values.setdefault(condition.slot, condition.slot.get())
    result = Slot(CellType(), None, "the result")
    state.values[result] = UNBOUND
    op = emit("scf.if", condition, regions=2, **attributes)
    blocks = [region.blocks.append() for region in op.regions]
    outcomes, orders = [], []
    for block, side in zip(blocks, (then, otherwise), strict=True):
        with run_time_region(block, state):
            if isinstance(condition, Presence):
                condition.assume(block is blocks[0])
            result.set(side())
            outcomes.append(state.changes())
        orders.append(state.key_orders())
        state.restore(outcomes[-1])
    jumped = [
        side is skipped
        or outcome[result] is NOTHING
        or any(s.name.startswith(JUMP_PREFIX) and v is True for s, v in outcome.items())
        for side, outcome in zip((then, otherwise), outcomes, strict=True)
    ]
    aliases = MergedAliases(state, changed := {**outcomes[0], **outcomes[1]})
    merged = {}
    for slot, sides in _values_by_side(state, changed, outcomes).items():
        if choice := _merge(state, aliases, slot, sides, jumped):
            merged[slot] = choice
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
    copies: dict[tuple[int, ...], Any] = {}  # two names of one object on both sides stay so
    for slot, (sides, carriers) in merged.items():
        copy = sides[0].rebuilt({i: c.wrap(next(results)) for i, c in carriers.items()})
        identities = tuple(id(side.summary) for side in sides)
        slot.set(copies.setdefault(identities, copy) if sides[0].mutables else copy)
    aliases.watch({slot: (slot.get(), sides) for slot, (sides, _) in merged.items()})
    settle_order(*orders)
    return result.get()


def _values_by_side(
    state: Snapshot, changed: Collection[Slot], outcomes: list[dict[Slot, Any]]
) -> dict[Slot, list[Flat]]:
    flats: dict[Slot, list[Flat]] = {slot: [] for slot in changed}
    for outcome in outcomes:
        # A list that one side rebinds may have been changed in place by the other.
        for slot, item in outcome.items():
            slot.set(item)
        for slot in changed:
            flats[slot].append(Flat.of(slot.get()))
        state.restore(outcome)
    return flats


def _merge(
    state: Snapshot, aliases: MergedAliases, slot: Slot, sides: list[Flat], jumped: list[bool]
) -> tuple[list[Flat], dict[int, Carrier]] | None:
    """A slot's two values, and the leaves that differ; or None if it is to have no value."""
    for i, side in enumerate(sides):
        if side.summary is NOTHING or (side.summary is UNBOUND and jumped[i] and slot.is_variable):
            sides[i] = sides[1 - i].placeholder()
    unset = [side.summary is UNBOUND for side in sides]
    is_undecided = False
    if not slot.is_variable and not all(unset) and any(side.is_undecided for side in sides):
        if state.values[slot] is UNBOUND and is_recomputed(slot):
            return None
        if any(unset) and (default := default_of(slot)) is not UNBOUND:
            sides[unset.index(True)] = Flat.of(default)
        if is_undecided := any(side.is_undecided for side in sides):
            admit_undecided(state, slot)
            sides = [sides[0].with_presence(sides[1]), sides[1].with_presence(sides[0])]
    try:
        if slot.is_variable and any(side.summary is UNBOUND for side in sides):
            raise Unmergeable("it is set on only one path")
        if not is_undecided:
            aliases.refuse_evident(*sides)
        differing = sides[0].differences(sides[1])
        return sides, {i: Carrier.of(*(side.leaves[i] for side in sides)) for i in differing}
    except Unmergeable as reason:
        if is_undecided:
            slot.set(Undecided(None, None))
        else:
            unbind(slot, f"{reason} through the run-time branch{here()}")
        return None


def settle_order(*paths: dict[int, tuple[object, list[object]]]) -> None:
    """Order a dict's keys as every path left them, or else let nothing see their order."""
    for address, (table, keys) in {k: v for path in paths for k, v in path.items()}.items():
        if all(address in path and path[address][1] == keys for path in paths):
            reorder(table, keys)
        elif address not in current().doubts:
            doubt(table, f"the order of this dict's keys depends on the run-time control{here()}")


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
