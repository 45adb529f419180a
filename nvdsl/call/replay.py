"""`replay`: a wrapper's `jit` calls, done again by a binding, without the wrapper's Python.

A library function is bound for all calls that would take the same path through it. Any other is
bound to the very arrays and numbers that it was seen to have.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from nvdsl.arrays import overlap
from nvdsl.call import guards
from nvdsl.call.bindings import Binding, Bindings, BindingWriter, Launched, Outcome
from nvdsl.call.interception import Call, current_handler, intercepted
from nvdsl.call.keys import constant_key, is_atom, keyword_outline
from nvdsl.call.specialising import Common, specialise
from nvdsl.core import settings
from nvdsl.core.errors import ArgumentError
from nvdsl.core.imported import imported
from nvdsl.lang.trace import active_trace
from nvdsl.runtime.host.strides import agreed
from nvdsl.runtime.libraries import autograd, touches
from nvdsl.runtime.libraries.adapters import describe, library_of, library_of_class
from nvdsl.runtime.libraries.autograd import leaves
from nvdsl.runtime.libraries.streams import STREAMED
from nvdsl.runtime.memo import Memo

P = ParamSpec("P")
R = TypeVar("R")

# Binding costs about twenty calls. So once this many calls have differed, one is bound alone only
# when it has come often enough to be likely to come again. Attempts to bind many are rationed too.
_BOUND_AT_ONCE, _SIGHTINGS = 16, 3
_FREE_ATTEMPTS, _CALLS_PER_ATTEMPT = 128, 128
_Made = Sequence[tuple[Call, Launched]]
_log = logging.getLogger("nvdsl")


def replay(function: Callable[P, R]) -> Callable[P, R]:
    """Skip a wrapper's Python when it is called again with the same device arrays.

    For a function that checks its arguments, picks a configuration and calls `jit` functions: only
    those calls are done again. A call that reads or writes elements itself, uses a temporary
    array, calls `synchronize`, makes no `jit` call, or returns anything but None or one of its
    arguments is run in full each time.
    """
    bindings = _WrapperBindings(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **keywords: P.kwargs) -> R:
        compiler = getattr(imported.torch, "compiler", None)
        if compiler and compiler.is_dynamo_compiling():
            return compiler.disable(wrapper)(*args, **keywords)
        if current_handler() is not None or active_trace() is not None:
            return function(*args, **keywords)
        found = bindings.latest(args, keywords) or bindings.find_general(args, keywords)
        return found[0] if found else bindings.call(args, keywords)

    def if_bound(args: Sequence[object], keywords: Mapping[str, object]) -> Outcome:
        """Do the call only if a binding takes it, which shows that torch need not see it."""
        compiler = getattr(imported.torch, "compiler", None)
        if compiler and compiler.is_dynamo_compiling():
            return None
        if current_handler() is not None or active_trace() is not None:
            return None
        return bindings.latest(args, keywords) or bindings.find_general(args, keywords)

    wrapper.if_bound = if_bound  # type: ignore[attr-defined]
    return wrapper


class _WrapperBindings(Bindings):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self._function, module = function, str(getattr(function, "__module__", ""))
        # nvdsl's own wrappers touch no element, and the library's need only descriptions of arrays.
        self._is_own = module.startswith("nvdsl.")
        self._is_library = module.startswith("nvdsl.kernels")
        self._guards: Memo[guards.Guard] = Memo(self.kept.capacity // 4)
        self._sightings: Memo[int] = Memo(self.kept.capacity)
        self._common: Memo[Common] = Memo(self.kept.capacity)
        self._credit = _FREE_ATTEMPTS * _CALLS_PER_ATTEMPT

    def find_general(self, args: Sequence[object], keywords: Mapping[str, object]) -> Outcome:
        """Try those bindings that serve many calls."""
        return self.find(_widths(args), args, keywords) if self._is_library else None

    def call(self, args: tuple[object, ...], keywords: dict[str, object]) -> Any:
        """Use this very call's binding, or else run the Python, and bind it if that is worth it."""
        exact = _outline(given := (*args, *keywords.values()), _place_of)
        if found := self.find(exact, args, keywords):
            return found[0]
        self._credit += 1
        binds_many = self._is_library and self._credit >= _CALLS_PER_ATTEMPT
        count = self._sightings.keep(exact, self._sightings.get(exact, 0) + 1)
        is_among_first = count == 1 and len(self._sightings) <= _BOUND_AT_ONCE
        binds_one = count % _SIGHTINGS == 0 or (is_among_first and not self._is_library)
        if not ((binds_many or binds_one) and _are_queued(items := [*leaves(given)])):
            return self._function(*args, **keywords)
        # Taken first, so that a run which changes what it reads is not repeated.
        if (guard := self._guard_of(args, keywords)) is guards.never:
            return self._function(*args, **keywords)
        result, made = self._watch(args, keywords)
        self._credit -= _CALLS_PER_ATTEMPT * binds_many
        if made and guard() and [*map(id, leaves(given))] == [*map(id, items)]:
            if binds_many and (binding := self._specialised(args, keywords, guard, made)):
                self.add(_widths(args), binding)
            elif binds_one and (binding := _pinned(_writer(args, keywords, guard), made, result)):
                self.add(exact, binding)
        return result

    def _watch(self, args: tuple[object, ...], keywords: dict[str, object]) -> tuple[object, _Made]:
        """Run the function. Give its result and its calls, or none if they alone would not do."""
        made, obstacles = [], list[str]()

        def run(function: Any, args: tuple[object, ...], keywords: dict[str, object]) -> None:
            if (launched := function._run(args, keywords)) and launched.can_repeat:
                made.append((Call(function, args, keywords), launched))
            else:
                obstacles.append("a call that must be planned")

        with intercepted(run):
            if self._is_own:
                result = self._function(*args, **keywords)
            else:
                result = touches.call(self._function, args, keywords, obstacles.append)
        if obstacles:
            _log.info("%s runs in full, because of %s", self._function, obstacles[0])
        return result, [] if obstacles else made

    def _guard_of(self, args: Sequence[object], keywords: Mapping[str, object]) -> guards.Guard:
        parts = {str(name): _may_change(x) for name, x in (*enumerate(args), *keywords.items())}
        objects = {name: part for name, part in parts.items() if part is not None}
        guard = self._guards.get(key := constant_key(objects))
        if guard is None or not (guard is guards.never or guard()):
            roots = {**objects, guards.FUNCTION: self._function}
            guard = self._guards.keep(key, guards.record(roots))
        return guard

    def _specialised(
        self,
        args: Sequence[object],
        keywords: Mapping[str, object],
        guard: guards.Guard,
        made: _Made,
    ) -> Binding | None:
        """A binding for all calls that differ from this one only in what has been seen to vary."""
        writer = _writer(args, keywords, guard)
        arrays = [describe(each) for each in writer.leaves.values() if library_of(each)]
        now = [(*each.shape, *each.strides) for each in arrays]
        key = _widths(args), _outline(writer.leaves.values(), _type_of)
        try:
            common = self._common.keep(key, [*map(agreed, self._common.get(key, now), now)])
            if len(made) > 1 or not made[0][1].can_vary:
                raise LookupError("it makes several jit calls, or one that must be planned")
            return specialise(writer, Call(self._function, args, keywords), common, *made[0])
        except Exception as reason:
            _log.info("%s runs in full for each new call, because %r", self._function, reason)
            return None


def _writer(
    args: Sequence[object], keywords: Mapping[str, object], guard: guards.Guard
) -> BindingWriter:
    """One that requires all but the arrays to stay as they are."""
    writer = BindingWriter(args, keywords, spread=True)
    constants = {x: value for x, value in writer.leaves.items() if not library_of(value)}
    writer.require(writer.first, *map(writer.same, constants, constants.values()))
    writer.require_guard(guard)
    return writer


def _widths(args: Sequence[object]) -> int:
    """A digest of the first two operands' last extents, which tell a model's layers apart."""
    try:
        first: Sequence[int] = getattr(args[0], "shape", ())
        second: Sequence[int] = getattr(args[1], "shape", ())
        return hash((len(first) > 1 and first[-1], len(second) > 1 and second[-1]))
    except (IndexError, RuntimeError, TypeError):  # as in `_outline`
        return 0


def _type_of(array: Any, library: str) -> Hashable:
    return array.dtype, array.ndim


def _place_of(array: Any, library: str) -> Hashable:
    return array.data_ptr() if library == "torch" else array.data.ptr, array.shape


def _outline(values: Iterable[object], of_array: Callable[[Any, str], Hashable]) -> int:
    """As `Signature.outline`, for a wrapper."""
    parts = []
    try:
        for value in values:
            if (library := library_of_class(type(value))) in STREAMED:
                parts.append(of_array(value, library))
            elif isinstance(value, (tuple, list)):
                parts.append(_outline(value, of_array))
            else:
                parts.append(keyword_outline(value))
        return hash((*parts,))
    except (RuntimeError, TypeError):  # a tensor with no plain shape, which planning explains
        return 0


def _are_queued(values: Sequence[object]) -> bool:
    """Whether the arrays among them need only a launch."""
    try:
        arrays = [describe(each) for each in values if library_of(each)]
    except ArgumentError:  # which the function may word better
        return False
    on_gpu = all(each.library in STREAMED and each.device is not None for each in arrays)
    return bool(arrays) and on_gpu and settings.device() != "sim" and autograd.plain_test(values)()


def _pinned(writer: BindingWriter, made: _Made, result: object) -> Binding | None:
    """A binding for this very call, unless it used a temporary array or returned something new."""
    given = {x: describe(value) for x, value in writer.leaves.items() if library_of(value)}
    calls, spans = [launched for _, launched in made], [each.span for each in given.values()]
    used = [array.value.span for each in calls for array in each.call.arrays]
    returned = [x for x, value in {"None": None, **writer.values}.items() if value is result]
    if not (returned and all(any(a <= low and high <= b for a, b in spans) for low, high in used)):
        return None
    writer.read(dict.fromkeys(given, True))
    written = [array.value for each in calls for array in each.call.written]
    for x, array in given.items():
        writer.require(writer.body, f"{writer.arrays[x].address} == {writer.name(array.address)}")
        if any(overlap(array, each) for each in written):
            writer.written.add(x)
    for each in calls:
        writer.start(each, writer.name(each.call.numbers()))
    return writer.finish(returned[0])


def _may_change(value: object) -> object:
    """What of an argument a binding's own tests do not settle, or None."""
    if not isinstance(value, (tuple, list)):
        return None if library_of(value) or is_atom(value) else value
    parts = [part for part in map(_may_change, value) if part is not None]
    if type(value) in (tuple, list):
        return parts or None
    return [type(value), getattr(value, "__dict__", None), parts]
