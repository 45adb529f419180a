"""The decorators through which a Python function is traced, compiled and run."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from nvdsl.arrays import overlap
from nvdsl.call import guards
from nvdsl.call.calls import Repeat, run_on_gpu
from nvdsl.call.interception import PlannedCall, current_handler
from nvdsl.call.keys import OTHER_CLASSES, constant_key, is_atom, key_maker
from nvdsl.call.stored_traces import Traced, load_or_trace
from nvdsl.call.templates import Template
from nvdsl.compiler import ptxas
from nvdsl.compiler.binary import Compiled, warn_if_slow
from nvdsl.core import dtypes, settings
from nvdsl.emit.context import readable
from nvdsl.lang import entry
from nvdsl.lang.overlaps import Pairs, overlapping
from nvdsl.lang.trace import active_trace
from nvdsl.runtime import devices
from nvdsl.runtime.build import Build
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.executor import admit, execute
from nvdsl.runtime.host.overlaps import overlapping_pairs
from nvdsl.runtime.host.plan import Plan
from nvdsl.runtime.host.planner import NeedsWideIndex, as_compiled
from nvdsl.runtime.host.signature import Argument, Dynamic, Signature, regroup
from nvdsl.runtime.libraries import autograd, touches
from nvdsl.runtime.libraries.adapters import Array, describe, library_of
from nvdsl.runtime.libraries.autograd import Shortcut, leaves
from nvdsl.runtime.memo import Memo
from nvdsl.runtime.queues import SimulatorQueue

__all__ = ["Jit", "jit", "mlir_func", "multiprocessors", "replay"]

P = ParamSpec("P")
R = TypeVar("R")

CALLS_KEPT = 4096
SIGNATURES_KEPT = 1024
# Traces kept for one signature, so that a global which goes back and forth costs nothing.
VARIANTS_KEPT = 4


@dataclass(frozen=True, slots=True)
class _Call:
    """A finished call on device arrays, which `repeat` does again while `guard` holds."""

    guard: guards.Guard
    repeat: Repeat
    arrays: Sequence[Array]
    written: Sequence[Array]
    tell_torch: Shortcut | None


class _Request(NamedTuple):
    arguments: list[Argument]
    nesting: tuple[Any, ...]
    keywords: dict[str, Any]
    device: Gpu | None
    bounded_waits: bool
    overlaps: Pairs | None = None  # the arrays to trace as overlapping; None: those that do


_traced_for: ContextVar[_Request | None] = ContextVar("traced_for", default=None)
# The calls that a `replay` function has made so far. None stands for one that cannot be repeated.
_recording: ContextVar[list[_Call | None] | None] = ContextVar("recording", default=None)
_tracing_lock = threading.RLock()


class Jit(Generic[P]):
    """A function that is traced and compiled for each signature with which it is called."""

    def __init__(self, function: Callable[P, None], dynamic: Dynamic, integer: dtypes.DType):
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., None] = function
        self._options = dynamic, integer
        self._signature = Signature(function, dynamic, integer)
        self._make_key = key_maker((), {})
        self._calls: Memo[_Call] = Memo(CALLS_KEPT)
        self._find_call = self._calls.get
        self._templates: Memo[tuple[_Call, Template]] = Memo(SIGNATURES_KEPT)
        self._seen: Memo[None] = Memo(CALLS_KEPT)
        self._traces: Memo[list[tuple[guards.Guard, Build]]] = Memo(SIGNATURES_KEPT)
        self._builds: Memo[Build] = Memo(SIGNATURES_KEPT)
        self._reads_alignment = False  # once a trace asks, alignments are part of every key

    def __repr__(self) -> str:
        return f"<nvdsl.jit of {self._function!r}>"

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> None:
        if active_trace() is not None:
            return entry.inline(self._function, *args, **keywords)
        if (handler := current_handler()) is not None:
            return handler(self, args, keywords)
        key = self._make_key(args, keywords)
        if key is OTHER_CLASSES:
            self._make_key = make_key = key_maker(args, keywords)
            key = make_key(args, keywords)
        call = self._find_call(key)
        if call is not None and call.guard() and ((tell := call.tell_torch) is None or tell(args)):
            call.repeat()
        elif self._launched_from_template(key, args):
            call = None
        else:
            call = self._run(key, args, keywords)
        if (recording := _recording.get()) is not None:
            recording.append(call)
        return None

    def compile(self, /, *args: P.args, **keywords: P.kwargs) -> Compiled:
        """Compile for these arguments and check their limits. Nothing runs; no GPU is needed."""
        _, build, _ = self._planned(
            self._request(args, keywords, to_run=False)._replace(overlaps=())
        )
        if ptxas.find_tool("ptxas"):  # without it, the stages before PTX can still be read
            for kernel in build.kernels.values():
                warn_if_slow(kernel)
        return build.compiled

    def _plan_call(
        self, args: tuple[Any, ...], keywords: dict[str, Any], **how: Any
    ) -> PlannedCall:
        """For nvdsl's tools. `how` overrides the request's fields, such as `device`."""
        request = self._request(args, keywords, to_run=False)._replace(**how)
        _, build, plan = self._planned(request)
        arguments = as_compiled(build.lowered[1], request.arguments)
        return PlannedCall(arguments, build, plan, self._reads_alignment)

    def _with_first_argument(self, function: Any) -> Jit:
        """For nvdsl's tools: `function`, which takes one more argument and then this one's."""
        own = inspect.signature(self._function)
        first = inspect.Parameter("_nv_first", inspect.Parameter.POSITIONAL_ONLY)
        function.__signature__ = own.replace(parameters=[first, *own.parameters.values()])
        return Jit(function, *self._options)

    def _launched_from_template(self, key: Any, args: tuple[Any, ...]) -> bool:
        """A call that comes a second time takes the full path instead, and so is remembered."""
        found = key and self._templates.get(key[len(args) :])
        if not found or (seen := hash(key)) in self._seen:
            return False
        call, template = found
        if not call.guard() or not ((tell := call.tell_torch) is None or tell(args)):
            return False
        self._seen.keep(seen, None)
        return template.launch(key, args)

    def _run(self, key: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> _Call | None:
        prints = settings.print_ir()
        request = self._request(args, keywords, to_run=not prints)
        if prints:
            build = self._traced(request, _index_bits(request))[1]
            if settings.print_tree():
                print(build.compiled.tree())
            else:
                print(readable(build.traced))
            return None
        guard, build, plan = self._planned(request)
        passed = _arrays_in(request.arguments)
        arrays, names = [each.value for each in passed], [each.name for each in passed]
        admit(getattr(self, "__name__", "a jit function"), plan, passed)
        if request.device is None:
            execute(plan, arrays, names, SimulatorQueue())
            return None
        functions = build.functions(request.device)
        repeat = run_on_gpu(request.device, plan, functions, passed)
        if repeat is None or key is None:
            return None
        places = [i for i, each in enumerate(request.arguments) if isinstance(each.value, Array)]
        outputs = [number for number in range(len(arrays)) if number in plan.written]
        tell_torch = autograd.shortcut(args, [places[number] for number in outputs])
        call = _Call(guard, repeat, arrays, [arrays[number] for number in outputs], tell_torch)
        if plan.only_launches and not any(request.nesting) and not overlapping_pairs(plan, arrays):
            heads, aligned = key[: len(args)], self._reads_alignment
            template = Template(request.device, plan, functions, request.arguments, heads, aligned)
            self._templates.keep(key[len(args) :], (call, template))
        return self._calls.keep(key, call)

    def _request(self, args: tuple[Any, ...], keywords: dict[str, Any], to_run: bool) -> _Request:
        arguments, nesting = self._signature.read(args)
        device = devices.choose(devices.holder(_arrays_in(arguments)), to_run=to_run)
        simulates = to_run and device is None
        bounded_waits = settings.bounded_waits() and not simulates
        return _Request(arguments, nesting, keywords, device, bounded_waits)

    def _planned(self, request: _Request) -> tuple[guards.Guard, Build, Plan]:
        found = self._planned_as_requested(request)
        if request.overlaps is None and found[2].watched_pairs:
            arrays = [each.value for each in _arrays_in(request.arguments)]
            if pairs := overlapping_pairs(found[2], arrays):
                return self._planned_as_requested(request._replace(overlaps=pairs))
        return found

    def _planned_as_requested(self, request: _Request) -> tuple[guards.Guard, Build, Plan]:
        guard, build = self._traced(request, _index_bits(request))
        try:
            return guard, build, build.plan(request.arguments)
        except NeedsWideIndex:
            pass
        guard, build = self._traced(request, 64)
        return guard, build, build.plan(request.arguments)

    def _trace_key(self, request: _Request, index_bits: int) -> Hashable:
        types = tuple([argument.traced_type for argument in request.arguments])
        constants = [(name, constant_key(v, name)) for name, v in request.keywords.items()]
        alignments = self._reads_alignment and tuple([a.alignment for a in request.arguments])
        options = request.device, index_bits, request.bounded_waits, request.overlaps or ()
        return types, alignments, request.nesting, *options, *constants

    def _traced(self, request: _Request, index_bits: int) -> tuple[guards.Guard, Build]:
        key = self._trace_key(request, index_bits)
        if found := self._lookup(key):
            return found
        with _tracing_lock:
            if found := self._lookup(key):
                return found
            watch = guards.Watch({**request.keywords, guards.FUNCTION: self._function})
            options = self._bytecode(request, index_bits), index_bits, request.bounded_waits
            build = self._builds.get(options) or self._builds.keep(options, Build(*options))
            found = watch.guard(), build
            key = self._trace_key(request, index_bits)
            self._traces.keep(key, [found, *self._traces.get(key, ())][:VARIANTS_KEPT])
            return found

    def _lookup(self, key: Hashable) -> tuple[guards.Guard, Build] | None:
        for guard, build in self._traces.get(key, ()):
            if guard():
                return guard, build
        return None

    def _bytecode(self, request: _Request, index_bits: int) -> bytes:
        self._signature.check(request.nesting, request.keywords)
        arguments = [(each.name, each.traced_type, each.alignment) for each in request.arguments]
        inputs = arguments, request.nesting, request.keywords, index_bits, request.overlaps or ()
        trace = functools.partial(self._trace, request, index_bits)
        with overlapping(request.overlaps or ()):
            traced = load_or_trace(self._function, inputs, request.device, trace)
        self._reads_alignment |= traced.reads_alignment
        return traced.bytecode

    def _trace(self, request: _Request, index_bits: int) -> Traced:
        function = self._function
        if any(request.nesting):

            def function(*flat: Any, **keywords: Any) -> Any:
                args = regroup(request.nesting, iter(flat))
                return entry.inline(self._function, *args, **keywords)

            function.__name__ = self._function.__name__
        typed = [(argument.name, argument.traced_type) for argument in request.arguments]

        def measure(position: int) -> Any:
            self._reads_alignment = True
            return request.arguments[position].alignment

        token = _traced_for.set(request)
        try:
            keywords = request.keywords
            module = entry.trace(function, typed, keywords, index_bits=index_bits, measure=measure)
            return Traced(module, self._reads_alignment)
        finally:
            _traced_for.reset(token)


def _arrays_in(arguments: Sequence[Argument]) -> list[Argument]:
    return [argument for argument in arguments if isinstance(argument.value, Array)]


def _index_bits(request: _Request) -> int:
    return 64 if any(argument.needs_wide_index for argument in request.arguments) else 32


@overload
def jit(function: Callable[P, None], /, *, dynamic: Dynamic = False) -> Jit[P]: ...
@overload
def jit(*, dynamic: Dynamic = False) -> Callable[[Callable[P, None]], Jit[P]]: ...
def jit(
    function: Callable[P, None] | None = None, /, *, dynamic: Dynamic = False
) -> Jit[P] | Callable[[Callable[P, None]], Jit[P]]:
    """Make a function trace, compile and run when it is called.

    Positional arguments are run-time values: arrays, numbers, None, and tuples of those. An `int`
    is an i32, or an i64 if it needs one, and a `float` is an f32. Keywords are compile-time
    constants.

    Array extents are compiled in, except those that `dynamic` names: `{"a": 0, "out": (0, 1)}` for
    some axes, `["a", "out"]` for all axes of some arguments, or `True` for everything.
    """
    decorate = functools.partial(Jit, dynamic=dynamic, integer=dtypes.i32)
    return decorate if function is None else decorate(function)


def mlir_func(function: Callable[P, None]) -> Jit[P]:
    """`jit` with LLVM's rule that an `int` argument is an `index`."""
    return Jit(function, dynamic=False, integer=dtypes.index)


def multiprocessors(array: Any = None, *, cluster: int = 1) -> int:
    """The number of multiprocessors of the device that runs the present call.

    Outside a trace, that of the device that holds `array`, or else of the current device. With
    `cluster`, only as many as clusters of that size fill at once, with a block on each.
    """
    if (request := _traced_for.get()) is not None:
        return devices.multiprocessors(request.device, cluster)
    ordinal = None if array is None else describe(array).device
    return devices.multiprocessors(devices.choose(ordinal, to_run=False), cluster)


def replay(function: Callable[P, R]) -> Callable[P, R]:
    """Skip a wrapper's Python when it is called again with the same device arrays.

    For a function that checks its arguments, picks a configuration and calls `jit` functions: only
    those calls are done again. A call that reads or writes elements itself, uses a temporary
    array, makes no `jit` call, or returns anything but None or one of its arguments is run in full
    each time.
    """
    calls: Memo[tuple[_Call, int | str | None]] = Memo(CALLS_KEPT)
    find_call, latest_maker = calls.get, key_maker((), {})
    own_guards: Memo[guards.Guard] = Memo(SIGNATURES_KEPT)
    # nvdsl's own wrappers touch no element, and watching would slow their every new call.
    is_own = str(getattr(function, "__module__", "")).startswith("nvdsl.")

    def guard_of(given: dict[Any, Any]) -> guards.Guard:
        parts = {str(name): _may_change(value) for name, value in given.items()}
        objects = {name: part for name, part in parts.items() if part is not None}
        key = constant_key(objects)
        guard = own_guards.get(key)
        if guard is None or not (guard is guards.never or guard()):
            guard = own_guards.keep(key, guards.record({**objects, guards.FUNCTION: function}))
        return guard

    def record(key: Hashable, args: Any, keywords: Any) -> Any:
        given = dict(enumerate(args)) | keywords
        # Taken first, so that a run which changes what it reads is not repeated.
        guard = guards.never if key is None else guard_of(given)
        made: list[_Call | None] = []
        outer, token = _recording.get(), _recording.set(made)
        try:
            if key is None or is_own:
                result = function(*args, **keywords)
            else:
                result = touches.call(function, args, keywords, lambda _: made.append(None))
        finally:
            _recording.reset(token)
        if outer is not None:
            outer += made or [None]
        returned = [None] if result is None else [n for n, v in given.items() if v is result]
        repeatable = [call for call in made if call is not None]
        if returned and made and len(repeatable) == len(made) and guard():
            if _stays_within(repeatable, given.values()):
                joined = _joined(guard, repeatable, [*given.values()])
                calls.keep(key, (joined, returned[0]))
        return result

    @functools.wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        nonlocal latest_maker
        if current_handler() is not None:
            return function(*args, **keywords)
        key = latest_maker(args, keywords)
        if key is OTHER_CLASSES:
            latest_maker = make_key = key_maker(args, keywords)
            key = make_key(args, keywords)
        found = find_call(key)
        if found is None or _traced_for.get() is not None or not found[0].guard():
            return record(key, args, keywords)
        call, returned = found
        tell = call.tell_torch
        if tell is not None and not tell((*args, *keywords.values()) if keywords else args):
            return record(key, args, keywords)
        call.repeat()
        if (recording := _recording.get()) is not None:
            recording.append(call)
        if returned is None:
            return None
        return keywords[returned] if isinstance(returned, str) else args[returned]

    return wrapper


def _may_change(value: object) -> object:
    """What of an argument the call's key does not settle, or None."""
    if not isinstance(value, (tuple, list)):
        return None if library_of(value) or is_atom(value) else value
    parts = [part for part in map(_may_change, value) if part is not None]
    if type(value) in (tuple, list):
        return parts or None
    return [type(value), getattr(value, "__dict__", None), parts]


def _stays_within(calls: Sequence[_Call], given: Any) -> bool:
    """Whether the calls touch only the memory of the given arrays."""
    spans = [describe(value).span for value in leaves(given) if library_of(value)]
    used = [array.span for call in calls for array in call.arrays]
    return all(any(low <= start and end <= high for low, high in spans) for start, end in used)


def _joined(own_guard: guards.Guard, calls: Sequence[_Call], given: Sequence[object]) -> _Call:
    checks = list({own_guard, *(call.guard for call in calls)} - {guards.always})

    def guard() -> bool:
        return all(check() for check in checks)

    def repeat() -> None:
        for call in calls:
            call.repeat()

    written = [array for call in calls for array in call.written]
    tensors = {i: describe(x) for i, x in enumerate(leaves(given)) if library_of(x) == "torch"}
    places = [i for i, tensor in tensors.items() if any(overlap(tensor, x) for x in written)]
    return _Call(
        guard if len(checks) > 1 else checks[0] if checks else guards.always,
        repeat if len(calls) > 1 else calls[0].repeat,
        [array for call in calls for array in call.arrays],
        written,
        autograd.shortcut(given, places),
    )
