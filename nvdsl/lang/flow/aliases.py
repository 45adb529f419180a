"""A list or object that is chosen at run time is a copy, which its other names do not see."""

from __future__ import annotations

import dis
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from types import FrameType

from nvdsl.core.errors import is_user_file
from nvdsl.lang.flow.merge import Flat, Unmergeable
from nvdsl.lang.flow.presence import rely_on
from nvdsl.lang.flow.snapshot import Snapshot
from nvdsl.lang.flow.state import Slot, fields_of, parts_of, same
from nvdsl.lang.trace import current

Merged = Mapping[Slot, tuple[object, Sequence[Flat]]]
_ENTRY = "nvdsl.lang.entry", "trace"
_BLOCKS = ("_nv_do", "<lambda>")  # the functions that the rewrite makes


def _traced_frames() -> Iterator[FrameType]:
    """Those of the user's functions that are being traced, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _ENTRY:
        if is_user_file(frame.f_code.co_filename) and frame.f_code.co_name != "<module>":
            yield frame
        frame = frame.f_back


def _variables(frame: FrameType) -> list[tuple[str, object]]:
    return [(name, item) for name, item in frame.f_locals.items() if not name.startswith("_nv")]


def variables_in_scope() -> list[tuple[str, object]]:
    """The variables of every function under way."""
    return [variable for frame in _traced_frames() for variable in _variables(frame)]


def blocks_in_scope() -> list[object]:
    """The blocks of every function under way, whose closures hold the variables that they set."""
    found = (pair for frame in _traced_frames() for pair in frame.f_locals.items())
    return [item for name, item in found if name.startswith("_nv_do")]


def _being_assigned(frame: FrameType) -> set[str]:
    """The variables that the line under way assigns, as `rows` in `rows = step(rows)`."""
    steps = dis.get_instructions(frame.f_code)
    here = (s for s in steps if s.positions and s.positions.lineno == frame.f_lineno)
    return {s.argval for s in here if s.opname.startswith("STORE_") and s.offset > frame.f_lasti}


def contents(part: object) -> tuple[object, ...]:
    if isinstance(part, list):
        return tuple(part)
    return tuple((part if isinstance(part, dict) else fields_of(part)).items())


class MergedAliases:
    """The other names of the values that one branch or loop merges."""

    def __init__(self, state: Snapshot, changed: Collection[Slot]) -> None:
        self.state, self.changed = state, changed
        self.rebound = {slot.name for slot in changed}

    @cached_property
    def _scope(self) -> tuple[list[tuple[str, object]], list[tuple[str, object]], set[str]]:
        """The innermost function's variables and its callers', and the names that die with it."""
        frames = list(_traced_frames())
        functions = (i for i, f in enumerate(frames) if not f.f_code.co_name.startswith(_BLOCKS))
        depth = next(functions, 0)
        own = [x for f in frames[: depth + 1] for x in _variables(f) if x[0] not in self.rebound]
        outer: list[tuple[str, object]] = []
        assigned: set[str] = set()
        for frame in frames[depth + 1 :]:
            assigned |= _being_assigned(frame)
            outer += [x for x in _variables(frame) if x[0] not in assigned]
            if not frame.f_code.co_name.startswith(_BLOCKS):
                assigned = set()
        return own, outer, set(frames[depth].f_code.co_cellvars if frames else ())

    @cached_property
    def _elsewhere(self) -> Snapshot:
        own, outer, _ = self._scope
        scopes = ((frame.f_globals, frame.f_code.co_names) for frame in _traced_frames())
        shared = [(n, scope[n]) for scope, names in scopes for n in names if n in scope]
        others = [(name, item) for name, item in shared if name not in self.rebound]
        loops = [("what a loop goes through", items) for items in current().iterators]
        return Snapshot(named=[*own, *outer, *others, *loops], ignoring=self.changed)

    def refuse_evident(self, *values: Flat) -> None:
        """Refuse a value whose other name is in the same function, or in the branch's reach."""
        for flat in values:
            if not (mutables := {id(part) for part in flat.mutables}):
                continue
            holders = mutables | {id(vars(p)) for p in flat.mutables if hasattr(p, "__dict__")}
            places = (
                (slot.name, held)
                for slot, held in self.state.values.items()
                if id(held) in mutables and slot not in self.changed
                if id(slot.holder) not in holders
            )
            for name, held in (*places, *self._scope[0]):
                if id(held) in mutables:
                    raise Unmergeable(f"it is mutable, is also known as `{name}`, and is chosen")

    def watch(self, merged: Merged, written: Collection[int] = ()) -> None:
        """Given each slot's copy and its value on each path, refuse changes that would not show.

        `written` has the ids of what a loop's body has changed in place already.
        """
        copies = current().copies
        for slot, (copy, paths) in merged.items():
            for part in parts_of(copy):
                copies.setdefault(id(part), (part, None))
            for path, flat in enumerate(paths):
                if not flat.mutables:
                    continue
                for twin, original in zip(Flat.of(copy).mutables, flat.mutables, strict=False):
                    name = self._other_name(original, slot, path, merged)
                    if name is not None and twin is not original:
                        copies[id(twin)] = twin, name
                        is_intact = id(twin) not in written and id(original) not in written
                        _require_unchanged(twin, original, is_intact, slot.name, name)

    def _other_name(self, part: object, slot: Slot, path: int, merged: Merged) -> str | None:
        for other, (copy, paths) in merged.items():
            count = sum(x is part for x in paths[path].mutables)
            is_dead = slot.name == "_nv_result" and other.name in self._scope[2]
            if other.name.startswith("_nv") or is_dead:
                continue
            if count > 1 if other == slot else count and copy is not merged[slot][0]:
                return other.name
        _, name = self._elsewhere.reached.get(id(part)) or current().copies.get(id(part), (0, None))
        return name


def _require_unchanged(
    copy: object, original: object, is_intact: bool, name: str, other: str
) -> None:
    before = contents(copy), contents(original)
    subject = "the result" if name.startswith(("_nv", "the ")) else f"`{name}`"
    rely_on(
        lambda: is_intact and same(before, (contents(copy), contents(original))),
        f"{subject} is chosen at run time here and is also known as `{other}`, so neither may be "
        "changed in place; use a tuple, or copy it first",
    )
