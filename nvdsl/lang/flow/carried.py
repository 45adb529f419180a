"""What a device loop carries from one iteration to the next."""

from __future__ import annotations

from mlir import ir

from nvdsl.lang.flow.aliases import MergedAliases, contents
from nvdsl.lang.flow.control import here, settle_order
from nvdsl.lang.flow.merge import Carrier, Flat, Unmergeable, admit_undecided, unbind
from nvdsl.lang.flow.presence import Undecided, default_of, is_recomputed
from nvdsl.lang.flow.snapshot import Snapshot
from nvdsl.lang.flow.state import NOTHING, UNBOUND, Slot, is_mutable, parts_of, same
from nvdsl.lang.trace import current
from nvdsl.lang.values.number import Number


class Carried:
    """What one device loop carries, as far as is known."""

    def __init__(self, state: Snapshot) -> None:
        self.state = state
        self.initial: dict[Slot, Flat] = {}
        self.carriers: dict[tuple[Slot, int], Carrier] = {}
        self.lost: dict[Slot, str] = {}
        self.undecided: set[Slot] = set()  # the keys and attributes that some iterations lack
        self._bound: dict[Slot, object] = {}
        self._contents: list[tuple[object, object]] = []  # of the mutable parts of those

    def operands(self, values: dict[Slot, Flat]) -> list[ir.Value]:
        return [c.operand(values[slot].leaves[i]) for (slot, i), c in self.carriers.items()]

    def bind(self, raws: list[ir.Value]) -> None:
        leaves: dict[Slot, dict[int, object]] = {slot: {} for slot in self.initial}
        for ((slot, i), carrier), raw in zip(self.carriers.items(), raws, strict=True):
            leaves[slot][i] = carrier.wrap(raw)
        for slot, flat in self.initial.items():
            slot.set(flat.rebuilt(leaves[slot]))
        for slot, reason in self.lost.items():
            if slot in self.undecided:
                slot.set(Undecided(None, None))
            else:
                unbind(slot, f"{reason} through the run-time loop{here()}")
        self._bound = {slot: slot.get() for slot in self.initial}
        parts = filter(is_mutable, parts_of(tuple(self._bound.values())))
        self._contents = [(part, contents(part)) for part in parts]

    def finish(self, results: list[ir.Value], final: dict[Slot, Flat]) -> None:
        """Bind the loop's results."""
        inside = self._bound
        written = {id(part) for part, held in self._contents if not same(held, contents(part))}
        written |= {id(slot.holder if slot.owner is None else slot.owner) for slot in final}
        self.bind(results)
        aliases = MergedAliases(self.state, final)
        for copies in (inside, self._bound):
            merged = {s: (copy, (self.initial[s], final[s])) for s, copy in copies.items()}
            aliases.watch(merged, written)

    def learn(self) -> tuple[dict[Slot, Flat], bool]:
        """Undo the body's changes. Return its final values, and whether all were foreseen."""
        changed = self.state.changes()
        final = {slot: Flat.of(slot.get()) for slot in (*self.initial, *changed)}
        orders = self.state.key_orders()
        self.state.restore(final)
        aliases = MergedAliases(self.state, final)
        foreseen = True
        for slot in final:
            if self.state.values[slot] is UNBOUND and slot.is_variable:
                current().unbound[slot.name] = (
                    f"it is first set inside the run-time loop{here()}, which may not run"
                )
            elif slot not in self.lost and not (slot.get() is UNBOUND and is_recomputed(slot)):
                try:
                    foreseen &= self._learn_slot(slot, final, aliases)
                except Unmergeable as reason:
                    self.lost[slot] = str(reason)
                    self._forget(slot)
                    foreseen = False
        settle_order(orders, {})
        return final, foreseen

    def _forget(self, slot: Slot) -> None:
        self.initial.pop(slot, None)
        self.carriers = {key: c for key, c in self.carriers.items() if key[0] != slot}

    def _learn_slot(self, slot: Slot, final: dict[Slot, Flat], aliases: MergedAliases) -> bool:
        before, last = self.state.values[slot], final[slot]
        if last.summary is UNBOUND and slot.is_variable:
            raise Unmergeable(current().unbound.get(slot.name, "it is deleted") + ", and so")
        foreseen = slot in self.initial
        if foreseen:
            first = self.initial[slot]
        else:
            first = last.placeholder() if before is NOTHING else Flat.of(before)
        first, last = (
            Flat.of(default_of(slot)) if flat.summary is UNBOUND else flat for flat in (first, last)
        )
        if not slot.is_variable and (first.is_undecided or last.is_undecided):
            if slot not in self.undecided:
                admit_undecided(self.state, slot)
                self.undecided.add(slot)
                self._forget(slot)
                foreseen = False
            first, last = first.with_presence(last), last.with_presence(first)
            # Most such values are only the body's scratch, and not worth their registers.
            if any(isinstance(x, ir.Value) and not _is_scalar(x) for x in last.leaves):
                raise Unmergeable
        else:
            aliases.refuse_evident(first, last)
        self.initial[slot], final[slot] = first, last
        for i in first.differences(last):
            known = self.carriers.get((slot, i))
            needed = Carrier.of(first.leaves[i], last.leaves[i])
            if known is None or known.widened(needed) != known:
                self.carriers[slot, i] = needed if known is None else known.widened(needed)
                foreseen = False
        return foreseen


def _is_scalar(value: ir.Value) -> bool:
    return isinstance(value, Number) and value.length is None
