"""The Python functions that the simulator runs in place of users' inline PTX.

IR cannot hold a function, so it holds a name from this table, which means something only in the
process that traced it. A program that runs again gives the same names, and so finds its cubins.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType

Simulation = Callable[..., object]

ATTRIBUTE = "nvdsl.simulate"  # on each op of `nv.asm`: the name, or "" if there is no function
DTYPES = "nvdsl.dtypes"  # the types of its results and operands, which MLIR's do not tell
_PLAIN = (bool, int, float, str, bytes)
_BY_TITLE: dict[str, list[Simulation]] = {}
_LOCK = threading.Lock()


def name_of(function: Simulation) -> str:
    """Keep `function`, with the values that its enclosing variables have now."""
    title = getattr(function, "__qualname__", type(function).__qualname__)
    with _LOCK:
        known = _BY_TITLE.setdefault(title, [])
        number = next((i for i, other in enumerate(known) if _is_same(function, other)), len(known))
        if number == len(known):
            known.append(_frozen(function))
    return f"{title}#{number}"


def named(name: str) -> Simulation | None:
    title, _, number = name.rpartition("#")
    known = _BY_TITLE.get(title, [])
    return known[int(number)] if known and int(number) < len(known) else None


def _contents(cell: CellType) -> tuple[object, ...]:
    with suppress(ValueError):
        return (cell.cell_contents,)
    return ()


def _frozen(function: Simulation) -> Simulation:
    """A loop may rebind what the function reads, long before the simulator calls it."""
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    cells = tuple(CellType(*_contents(c)) if _contents(c) else c for c in function.__closure__)
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _captured(function: FunctionType) -> list[object]:
    enclosing = [item for cell in function.__closure__ or () for item in _contents(cell)]
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [function.__globals__, *enclosing, *defaults]


def _is_same(one: Simulation, other: Simulation) -> bool:
    """Each trace makes a nested function anew."""
    if not (isinstance(one, FunctionType) and isinstance(other, FunctionType)):
        return one is other
    mine, theirs = _captured(one), _captured(other)
    if one.__code__ != other.__code__ or len(mine) != len(theirs):
        return False
    return all(
        a is b or (type(a) is type(b) and type(a) in _PLAIN and repr(a) == repr(b))
        for a, b in zip(mine, theirs, strict=True)
    )
