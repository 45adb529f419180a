"""`replay`: a wrapper's `jit` calls, done again without its Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import NamedTuple, ParamSpec, TypeVar

from nvdsl.arrays import overlap
from nvdsl.call import guards
from nvdsl.call.interception import current_handler
from nvdsl.call.keys import OTHER_CLASSES, constant_key, is_atom, key_maker
from nvdsl.call.specialising import Specialiser
from nvdsl.lang.trace import active_trace
from nvdsl.runtime.libraries import autograd, torch_layouts, touches
from nvdsl.runtime.libraries.adapters import ArrayInfo, describe, library_of
from nvdsl.runtime.libraries.autograd import leaves
from nvdsl.runtime.memo import Memo

P = ParamSpec("P")
R = TypeVar("R")

CALLS_KEPT = 4096
# Recording costs several calls. So once this many calls have differed, one is recorded only
# when it has come often enough to be likely to come again.
_RECORDED_AT_ONCE, _SIGHTINGS = 16, 3


class Recorded(NamedTuple):
    """A finished call on device arrays, which `repeat` does again while `guard` holds."""

    guard: guards.Guard
    repeat: Callable[[], object]
    arrays: Sequence[ArrayInfo]
    written: Sequence[ArrayInfo]


# A guard, a step for torch, the repeat, the position or keyword of the result, and the whole call.
_Remembered = tuple[
    guards.Guard | None,
    Callable[..., bool] | None,
    Callable[[], object],
    int | str | None,
    Recorded,
]
# The calls that a `replay` function has made so far. None stands for one that cannot be repeated.
recording: ContextVar[list[Recorded | None] | None] = ContextVar("recording", default=None)


def replay(function: Callable[P, R]) -> Callable[P, R]:
    """Skip a wrapper's Python when it is called again with the same device arrays.

    For a function that checks its arguments, picks a configuration and calls `jit` functions: only
    those calls are done again. A call that reads or writes elements itself, uses a temporary
    array, makes no `jit` call, or returns anything but None or one of its arguments is run in full
    each time.
    """
    calls: Memo[_Remembered] = Memo(CALLS_KEPT)
    sightings: Memo[int] = Memo(CALLS_KEPT)
    find_call, latest_maker, outer_calls = calls.get, key_maker((), {}), recording.get
    own_guards: Memo[guards.Guard] = Memo(CALLS_KEPT // 4)
    # nvdsl's own wrappers touch no element, and the library's need only their arrays' descriptions.
    module = str(getattr(function, "__module__", ""))
    is_own, is_library = module.startswith("nvdsl."), module.startswith("nvdsl.kernels")

    def guard_of(given: Mapping[int | str, object]) -> guards.Guard:
        parts = {str(name): _may_change(value) for name, value in given.items()}
        objects = {name: part for name, part in parts.items() if part is not None}
        key = constant_key(objects)
        guard = own_guards.get(key)
        if guard is None or not (guard is guards.never or guard()):
            guard = own_guards.keep(key, guards.record({**objects, guards.FUNCTION: function}))
        return guard

    specialiser = Specialiser(function, guard_of)

    def is_worth_recording(key: Hashable) -> bool:
        if key is None:
            return False
        count = sightings.keep(seen := hash(key), sightings.get(seen, 0) % _SIGHTINGS + 1)
        return count == _SIGHTINGS or (not is_library and len(sightings) <= _RECORDED_AT_ONCE)

    def record(key: Hashable, /, *args: P.args, **keywords: P.kwargs) -> R:
        given: dict[int | str, object] = {**dict(enumerate(args)), **keywords}  # type: ignore[dict-item]
        # Taken first, so that a run which changes what it reads is not repeated.
        guard = guards.never if key is None else guard_of(given)
        made: list[Recorded | None] = []
        outer, token = recording.get(), recording.set(made)
        try:
            if key is None or is_own:
                result = function(*args, **keywords)
            else:
                result = touches.call(function, args, keywords, lambda _: made.append(None))  # type: ignore[assignment]
        finally:
            recording.reset(token)
        if outer is not None:
            outer += made or [None]
        returned = [None] if result is None else [n for n, v in given.items() if v is result]
        repeatable = [call for call in made if call is not None]
        if returned and made and len(repeatable) == len(made) and guard():
            if _stays_within(repeatable, given.values()):
                joined = _joined(guard, repeatable)
                check = None if joined.guard is guards.always else joined.guard
                tell = _torch_step([*given.values()], joined)
                calls.keep(key, (check, tell, joined.repeat, returned[0], joined))
        return result

    @functools.wraps(function)
    def wrapper(*args: P.args, **keywords: P.kwargs) -> R:
        nonlocal latest_maker
        if current_handler() is not None or active_trace() is not None:
            return function(*args, **keywords)
        key = latest_maker(args, keywords)
        if key is OTHER_CLASSES:
            latest_maker = make_key = key_maker(args, keywords)
            key = make_key(args, keywords)
        if (found := find_call(key)) is not None:
            guard, tell, repeat, returned, call = found
            if (guard is None or guard()) and (tell is None or tell(args, keywords)):
                repeat()
                if (outer := outer_calls()) is not None:
                    outer.append(call)
                if returned is None:
                    return None  # type: ignore[return-value]
                return keywords[returned] if type(returned) is str else args[returned]  # type: ignore[return-value, index]
        if outer_calls() is not None or is_worth_recording(key):
            return record(key, *args, **keywords)
        if key is None or not is_library:
            return function(*args, **keywords)
        bound = specialiser.latest(args, keywords)
        return bound[0] if bound else specialiser.call(args, keywords)

    def try_repeat(*args: object) -> bool:
        """Do the call only if it is remembered, which shows that torch need not see it."""
        if (found := find_call(latest_maker(args, no_keywords))) is None:
            return False
        guard, tell, repeat, _, _ = found
        if current_handler() is not None or active_trace() is not None or outer_calls() is not None:
            return False
        if (guard is None or guard()) and (tell is None or tell(args, no_keywords)):
            repeat()
            return True
        return False

    no_keywords: dict[str, object] = {}
    wrapper.try_repeat = try_repeat  # type: ignore[attr-defined]
    return wrapper


def _may_change(value: object) -> object:
    """What of an argument the call's key does not settle, or None."""
    if not isinstance(value, (tuple, list)):
        return None if library_of(value) or is_atom(value) else value
    parts = [part for part in map(_may_change, value) if part is not None]
    if type(value) in (tuple, list):
        return parts or None
    return [type(value), getattr(value, "__dict__", None), parts]


def _stays_within(calls: Sequence[Recorded], given: Iterable[object]) -> bool:
    """Whether the calls touch only the memory of the given arrays."""
    spans = [describe(value).span for value in leaves(given) if library_of(value)]
    used = [array.span for call in calls for array in call.arrays]
    return all(any(low <= start and end <= high for low, high in spans) for start, end in used)


def _joined(own_guard: guards.Guard, calls: Sequence[Recorded]) -> Recorded:
    checks = list({own_guard, *(call.guard for call in calls)} - {guards.always})

    def guard() -> bool:
        return all(check() for check in checks)

    def repeat() -> None:
        for call in calls:
            call.repeat()

    return Recorded(
        guard if len(checks) > 1 else checks[0] if checks else guards.always,
        repeat if len(calls) > 1 else calls[0].repeat,
        [array for call in calls for array in call.arrays],
        [array for call in calls for array in call.written],
    )


def _torch_step(given: Sequence[object], call: Recorded) -> Callable[..., bool] | None:
    """Tests that the tensors lie as these do, which a key leaves open, and bumps their versions."""
    flat = [*leaves(given)]
    tensors = {i: x for i, x in enumerate(flat) if library_of(x) == "torch"}
    if not tensors:
        return None
    places = [i for i, x in tensors.items() if any(overlap(x, each) for each in call.written)]
    matches = torch_layouts.matcher([*tensors.values()], [True] * len(tensors))
    is_plain, bump = autograd.plain_test(flat), autograd.version_bumper()
    pick, pick_written = _picker([*tensors]), _picker(places)
    is_flat = not any(isinstance(each, (tuple, list)) for each in given)

    def tell(values: Sequence[object], keywords: Mapping[str, object]) -> bool:
        if keywords or not is_flat:
            values = [*leaves((*values, *keywords.values()))]
        if not (matches(*pick(values)) and is_plain()):
            return False
        bump(pick_written(values))
        return True

    return tell


def _picker(places: Sequence[int]) -> Callable[[Sequence[object]], Sequence[object]]:
    """`itemgetter` gives no sequence for one place."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
