"""Keys and attributes that are set on only some paths through a run-time branch or loop."""

from __future__ import annotations

import argparse
import gc
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MappingView
from functools import cached_property
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import NoReturn, TypeVar

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError, user_line
from nvdsl.lang.flow.snapshot import Snapshot, hides_its_dicts, is_tracers
from nvdsl.lang.flow.state import UNBOUND, Slot, same
from nvdsl.lang.flow.texts import UNDECIDED
from nvdsl.lang.syntax.source import is_users
from nvdsl.lang.trace import active_trace, current
from nvdsl.lang.values.number import Number

T = TypeVar("T")
SOME_PATHS = "is set on only some paths through a run-time branch or loop; set it beforehand"


class Undecided:
    """Stands in a dict or object for a value that is there only if `present`.

    A `present` of None means that not even this could be carried.
    """

    run_time_fields = ("present", "value")

    def __init__(self, present: Number | bool | None, value: object) -> None:
        self.present, self.value = present, value

    def __repr__(self) -> str:
        return UNDECIDED

    def refuse(self, *_: object) -> NoReturn:
        raise TraceError(f"this key or attribute {SOME_PATHS}")

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()


for _name in (
    "bool call contains eq ne lt le gt ge float format getitem setitem hash index int iter len "
    "neg pos abs invert str add sub mul truediv floordiv mod pow and or xor lshift rshift matmul "
    "radd rsub rmul rtruediv rfloordiv rmod rpow rand ror rxor rlshift rrshift rmatmul"
).split():
    setattr(Undecided, f"__{_name}__", Undecided.refuse)


class Presence(Number):
    """Whether a slot is set (or is not, if `negated`). A branch on this settles the slot."""

    def __init__(self, raw: Number, slot: Slot, *, negated: bool = False) -> None:
        super().__init__(raw, dtypes.bool_)
        self.slot, self.negated = slot, negated
        self.undecided = slot.get()

    def __invert__(self) -> Number:
        opposite = Presence(super().__invert__(), self.slot, negated=not self.negated)
        opposite.undecided = self.undecided
        return opposite

    def assume(self, holds: bool) -> None:
        if self.slot.get() is self.undecided:
            self.slot.set(UNBOUND if holds == self.negated else self.undecided.value)


def decided(item: T) -> T:
    """`item`, which was just read from a dict or an object."""
    if isinstance(item, Undecided):
        item.refuse()
    return item


def doubt(item: object, reason: str) -> None:
    """From here on, refuse to look at the whole of `item`."""
    current().doubts[id(item)] = item, reason


def whole(item: T) -> T:
    """`item`, all of which is about to be looked at, as by iterating over it or comparing it."""
    trace = active_trace()
    if trace is None or not trace.doubts:
        return item
    decided(item)
    if isinstance(item, dict):
        parts: Iterable[object] = [item, *(x for x in dict.values(item) if type(x) is Undecided)]
    elif isinstance(item, (Iterator, MappingView, MappingProxyType)):
        parts = [part for part, _ in Snapshot(item).reached.values() if _is_consumed(part, item)]
    elif hides_its_dicts(type(item)) and not is_users(type(item)):
        parts = [part for part, _ in Snapshot(item).reached.values()]
    else:
        return item
    for part in parts:
        if id(part) in trace.doubts:
            raise TraceError(trace.doubts[id(part)][1])
        decided(part)
    return item


def comparable(item: T) -> T:
    """`item`, which is about to be compared, with all that it holds."""
    if (trace := active_trace()) and trace.doubts:
        whole(item)
        if isinstance(item, (tuple, list, dict, deque)):
            for part in item.values() if isinstance(item, dict) else item:
                comparable(part)
        elif isinstance(item, (SimpleNamespace, argparse.Namespace)):
            comparable(vars(item))
    return item


def settable(item: T, name: str) -> T:
    """`item`, whose attribute is about to be set. Few of nvdsl's own are watched."""
    trace, kind = active_trace(), type(item)
    if trace and trace.regions and is_tracers(kind):
        if name not in getattr(kind, "run_time_fields", ()):
            raise TraceError(
                f"an attribute of an nvdsl {kind.__name__} cannot be set inside a run-time "
                "branch or loop; keep the value in a variable, or in an object of your own"
            )
    return item


def _is_consumed(part: object, by: object) -> bool:
    return isinstance(part, Iterator) or any(part is x for x in gc.get_referents(by))


def leave_undecided(slot: Slot) -> None:
    """Note that a slot may be unset, and see that no stand-in stays in it after the trace."""

    def clear() -> None:
        if isinstance(slot.get(), Undecided):
            slot.set(UNBOUND)

    doubt(slot.holder, f"`{slot.name}` {SOME_PATHS}")
    current().closing.callback(clear)


def rely_on(holds: Callable[[], bool], message: str) -> None:
    """Refuse the trace, at the present line, unless something still holds when it ends."""
    line = user_line()

    def check(failure: type[BaseException] | None, *_: object) -> None:
        if failure is None and not holds():
            raise TraceError(message, line)

    current().closing.push(check)


def inherited(classes: Iterable[type], name: object) -> Slot | None:
    """The attribute of the first of these classes that has it."""
    base = next((base for base in classes if name in vars(base)), None)
    return None if base is None else Slot(base, name, f"{base.__name__}.{name}")


def _class_attribute(slot: Slot) -> Slot | None:
    if isinstance(slot.holder, type):
        return inherited(slot.holder.__mro__[1:], slot.key)
    if slot.owner is None or isinstance(slot.owner, (FunctionType, ModuleType)):
        return None
    return inherited(type(slot.owner).__mro__, slot.key)


def default_of(slot: Slot) -> object:
    """What reading a slot gives while it is unset, or UNBOUND. The slot is then to hold that."""
    holder, default = slot.holder, UNBOUND
    if type(holder) is Counter:
        default = 0
    elif type(holder) is defaultdict and holder.default_factory is not None:
        default = holder.default_factory()
    elif (shared := _class_attribute(slot)) and not hasattr(type(shared.get()), "__get__"):
        default = shared.get()
        rely_on(
            lambda: same(shared.get(), default),
            f"`{shared.name}` changes, and `{slot.name}` hides it on only some paths through this "
            f"run-time branch or loop; set `{slot.name}` beforehand",
        )
    if default is not UNBOUND:
        leave_undecided(slot)
        current().doubts[slot] = current().doubts[id(holder)]
    return default


def is_recomputed(slot: Slot) -> bool:
    """Whether a slot belongs to a `cached_property`, and so may be left unset."""
    shared = _class_attribute(slot)
    if shared is None or not isinstance(shared.get(), cached_property):
        return False
    inputs = {key: item for key, item in slot.holder.items() if key != slot.key}
    rely_on(
        lambda: slot.get() is UNBOUND or all(same(slot.holder.get(k), inputs[k]) for k in inputs),
        f"`{slot.name}` is cached on only some paths through this run-time branch or loop, and "
        "its object changes afterwards; read it beforehand",
    )
    return True
