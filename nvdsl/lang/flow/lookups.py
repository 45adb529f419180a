"""`in`, `get`, `hasattr` and their kin, where a key or attribute is set on only some paths."""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.lang.flow.control import branch
from nvdsl.lang.flow.presence import Presence, Undecided, comparable, whole
from nvdsl.lang.flow.snapshot import attributes, members
from nvdsl.lang.flow.state import UNBOUND, Slot
from nvdsl.lang.trace import active_trace, current
from nvdsl.lang.values.number import Number, cast

Function = Callable[..., object]
_BY_KEY = ("get", "pop", "setdefault", "__contains__")
_ONLY_WRITE = ("clear", "update", "__setitem__")
_BY_NAME = (getattr, hasattr, delattr)
# These look at no dict's keys, and some of them need their caller's frame.
_UNCONCERNED = (isinstance, type, id, setattr, super, vars, globals, locals, eval, exec)


def _presence(slot: Slot) -> Presence | None:
    item = slot.get()
    if not isinstance(item, Undecided):
        return None
    if item.present is None:
        item.refuse()
    return Presence(cast(item.present, dtypes.bool_), slot)


def _key_presence(table: dict[object, object], key: object) -> Presence | None:
    """Whether `key` is in `table`, if that is known only at run time."""
    if isinstance(key, Number):
        whole(table)
        return None
    slot = Slot(table, key, "")
    if slot in current().doubts:
        whole(table)
    return _presence(slot)


def _attribute_presence(item: object, name: str) -> Presence | None:
    classes = item.__mro__ if isinstance(item, type) else type(item).__mro__
    slots = [Slot(item, member, "") for member in members(type(item)) if member.__name__ == name]
    if not isinstance(item, type) and (own := attributes(item)) is not None:
        slots.append(Slot(own, name, ""))
    slots += [Slot(cls, name, "") for cls in classes]
    return next((_presence(slot) for slot in slots if slot.get() is not UNBOUND), None)


def presence_in(container: object, key: object) -> Presence | None:
    """`key in container`, or None if Python's own answer is right."""
    if (trace := active_trace()) is None or not trace.doubts:
        return None
    if isinstance(container, dict):
        return _key_presence(container, key)
    whole(container)
    if isinstance(key, str) and type(container).__module__ == "argparse":
        return _attribute_presence(container, key)
    return None


def size(table: dict[object, object]) -> int | Number:
    """`len(table)`."""
    if (trace := active_trace()) is None or not trace.doubts:
        return len(table)
    presences = (_key_presence(table, key) for key in table)
    return sum(1 if presence is None else presence for presence in presences)


def _call(function: Function, form: Function, /, *args: object, **keywords: object) -> object:
    subject, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    presence = None
    if any(function is known for known in _BY_NAME) and len(args) > 1 and isinstance(args[1], str):
        presence = _attribute_presence(args[0], args[1])
    elif isinstance(subject, dict) and name in _BY_KEY and args:
        presence = _key_presence(subject, args[0])
    elif not ((function is len or function is bool) and args and isinstance(args[0], dict)):
        for item in (None if name in _ONLY_WRITE else subject, *args, *keywords.values()):
            whole(item)
        if subject is itertools.chain:
            comparable(args)
        if function is dir and args:
            whole(attributes(args[0]))
    if presence is None:
        return form(*args, **keywords)
    if function is hasattr or name == "__contains__":
        return presence
    again = partial(_call, function, form, *args, **keywords)
    if _is_discarded(sys._getframe(1)):  # as in `table.pop(key, None)`

        def statement() -> None:
            again()

        return branch(presence, statement, statement)
    return branch(presence, again, again)


def _is_discarded(caller: FrameType) -> bool:
    """Whether the call under way is a statement, whose results need not be of one kind."""
    later = (step for step in dis.get_instructions(caller.f_code) if step.offset > caller.f_lasti)
    return next(later).opname == "POP_TOP"


def careful(function: Function, form: Function) -> Function:
    """`form`, which stands for a `function` that is not rewritten, kept from what is in doubt."""
    if not current().doubts or any(function is known for known in _UNCONCERNED):
        return form
    return partial(_call, function, form)


def refuse_copies(a: object, b: object) -> None:
    """Before `a is b`: what was chosen at run time is a copy of the objects on both paths."""
    if (trace := active_trace()) and a is not b and type(a) is type(b):
        if id(a) in trace.copies or id(b) in trace.copies:
            raise TraceError(
                f"`is` cannot tell which {type(a).__name__} was chosen at run time; compare what "
                "they hold"
            )
