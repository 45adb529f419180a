"""The decorators through which a Python function is traced, compiled and run."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, ParamSpec, overload

from nvdsl.call import guards
from nvdsl.call.bindings import Bindings, BindingWriter, Launched
from nvdsl.call.calls import run_on_gpu
from nvdsl.call.interception import current_handler
from nvdsl.call.keys import constant_key, keyword_outline
from nvdsl.call.stored_traces import Traced, load_or_trace
from nvdsl.compiler import ptxas
from nvdsl.compiler.binary import Compiled, warn_if_slow
from nvdsl.core import dtypes, settings
from nvdsl.core.errors import TraceError
from nvdsl.core.imported import imported
from nvdsl.core.program import ArrayType
from nvdsl.emit.context import readable
from nvdsl.lang import entry
from nvdsl.lang.overlaps import Pairs, overlapping
from nvdsl.lang.trace import active_trace
from nvdsl.runtime import devices
from nvdsl.runtime.build import Build, PlannedCall
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.host.signature import Argument, Dynamic, Signature, regroup
from nvdsl.runtime.host.statements import NeedsWideIndex
from nvdsl.runtime.libraries import touches
from nvdsl.runtime.libraries.adapters import ArrayInfo, describe
from nvdsl.runtime.memo import Memo

__all__ = ["Jit", "jit", "mlir_func", "multiprocessors", "synchronize"]

P = ParamSpec("P")

SIGNATURES_KEPT = 1024
# Traces kept for one signature, so that a global which goes back and forth costs nothing.
VARIANTS_KEPT = 4


class _Request(NamedTuple):
    arguments: list[Argument]
    nesting: tuple[object, ...]
    keywords: dict[str, object]
    device: Gpu | None
    bounded_waits: bool
    overlaps: Pairs | None = None  # the arrays to trace as overlapping; None: those that do


_traced_for: ContextVar[_Request | None] = ContextVar("traced_for", default=None)
_tracing_lock = threading.RLock()


class Jit(Generic[P]):
    """A function that is traced and compiled for each signature with which it is called."""

    def __init__(self, function: Callable[P, None], dynamic: Dynamic, integer: dtypes.DType):
        functools.update_wrapper(self, function, updated=())
        self._function: Callable[..., None] = function
        self._options = dynamic, integer
        self._signature = Signature(function, dynamic, integer)
        self._bindings = Bindings()
        self._traces: Memo[list[tuple[guards.Guard, Build]]] = Memo(SIGNATURES_KEPT)
        self._builds: Memo[Build] = Memo(SIGNATURES_KEPT)
        self._reads_alignment = False  # once a trace asks, alignments are part of every key

    def __repr__(self) -> str:
        return f"<nvdsl.jit of {self._function!r}>"

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> None:
        compiler = getattr(imported.torch, "compiler", None)
        if compiler and compiler.is_dynamo_compiling():
            return compiler.disable(self.__call__)(*args, **keywords)
        if active_trace() is not None:
            return entry.inline(self._function, *args, **keywords)
        if (handler := current_handler()) is not None:
            return handler(self, args, keywords)
        if not self._bindings.latest(args, keywords):
            self._call(args, keywords)
        return None

    def compile(self, /, *args: P.args, **keywords: P.kwargs) -> Compiled:
        """Compile for these arguments and check their limits. Nothing runs; no GPU is needed."""
        build = self._plan_call(args, keywords, overlaps=()).build
        if ptxas.find_tool("ptxas"):  # without it, the stages before PTX can still be read
            for kernel in build.kernels.values():
                warn_if_slow(kernel)
        return build.compiled

    def _plan_call(
        self, args: tuple[object, ...], keywords: dict[str, object], **how: Any
    ) -> PlannedCall:
        """For nvdsl's tools. `how` overrides the request's fields, such as `device`."""
        request = self._request(args, keywords, to_run=False)._replace(**how)
        return self._planned(request)[1]

    def _with_first_argument(self, function: Any) -> Jit:
        """For nvdsl's tools: `function`, which takes one more argument and then this one's."""
        own = inspect.signature(self._function)
        first = inspect.Parameter("_nv_first", inspect.Parameter.POSITIONAL_ONLY)
        function.__signature__ = own.replace(parameters=[first, *own.parameters.values()])
        return Jit(function, *self._options)

    def _call(self, args: tuple[object, ...], keywords: dict[str, object]) -> None:
        """Use another binding, or else plan the call, run it, and bind it for the next."""
        try:
            outline = self._signature.outline(args), *map(keyword_outline, keywords.values())
            hash(outline)
        except (RuntimeError, TypeError):  # a tensor with no plain shape, which planning explains
            outline = ()
        if self._bindings.find(outline, args, keywords):
            return
        if (launched := self._run(args, keywords)) and launched.can_vary:
            writer = BindingWriter(args, keywords)
            kinds = zip(writer.leaves, (x.type for x in launched.call.arguments), strict=True)
            writer.read({x: None not in t.shape for x, t in kinds if isinstance(t, ArrayType)})
            writer.launch(launched, [*writer.leaves])
            self._bindings.add(outline, writer.finish())

    def _run(self, args: tuple[object, ...], keywords: dict[str, object]) -> Launched | None:
        """Plan a call and run it. None if that launched nothing on a GPU."""
        prints = settings.print_ir()
        request = self._request(args, keywords, to_run=not prints)
        if prints:
            build = self._traced(request, _index_bits(request))[1]
            print(build.compiled.tree() if settings.print_tree() else readable(build.traced))
            return None
        guard, call = self._planned(request)
        call.admit(getattr(self, "__name__", "a jit function"))
        if request.device is None:
            call.simulate()
            return None
        run_on_gpu(request.device, call)
        return Launched(request.device, call, guard)

    def _request(
        self, args: tuple[object, ...], keywords: dict[str, object], to_run: bool
    ) -> _Request:
        arguments, nesting = self._signature.read(args)
        device = devices.choose(devices.holder(_arrays_in(arguments)), to_run=to_run)
        simulates = to_run and device is None
        bounded_waits = settings.bounded_waits() and not simulates
        return _Request(arguments, nesting, keywords, device, bounded_waits)

    def _planned(self, request: _Request) -> tuple[guards.Guard, PlannedCall]:
        try:
            guard, build = self._traced(request, _index_bits(request))
            call = PlannedCall(request.arguments, build, self._reads_alignment)
        except NeedsWideIndex:
            guard, build = self._traced(request, 64)
            call = PlannedCall(request.arguments, build, self._reads_alignment)
        if request.overlaps is None and call.overlaps:
            return self._planned(request._replace(overlaps=call.overlaps))
        return guard, call

    def _trace_key(self, request: _Request, index_bits: int) -> object:
        types = tuple([argument.traced_type for argument in request.arguments])
        constants = [(name, constant_key(v, name)) for name, v in request.keywords.items()]
        alignments = self._reads_alignment and tuple([a.alignment for a in request.arguments])
        options = request.device, index_bits, request.bounded_waits, request.overlaps or ()
        return types, alignments, request.nesting, options, tuple(constants)

    def _traced(self, request: _Request, index_bits: int) -> tuple[guards.Guard, Build]:
        key = self._trace_key(request, index_bits)
        if found := self._lookup(key):
            return found
        with _tracing_lock:
            if found := self._lookup(key):
                return found
            watch = guards.Watch({**request.keywords, guards.FUNCTION: self._function})
            names = tuple([each.name for each in request.arguments if each.type is not None])
            options = self._bytecode(request, index_bits), index_bits, request.bounded_waits, names
            build = self._builds.get(options) or self._builds.keep(options, Build(*options))
            found = watch.guard(), build
            key = self._trace_key(request, index_bits)
            self._traces.keep(key, [found, *self._traces.get(key, ())][:VARIANTS_KEPT])
            return found

    def _lookup(self, key: object) -> tuple[guards.Guard, Build] | None:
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

            def function(*flat: object, **keywords: object) -> None:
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
    return [argument for argument in arguments if isinstance(argument.value, ArrayInfo)]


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


def synchronize() -> None:
    """Wait until all kernels on the current device have ended. It goes between calls."""
    if active_trace() is not None:
        raise TraceError("nv.synchronize waits for earlier calls, so it cannot be inside one")
    touches.report("nv.synchronize")
    devices.synchronize()


def multiprocessors(array: object = None, *, cluster: int = 1) -> int:
    """The number of multiprocessors of the device that runs the present call.

    Outside a trace, that of the device that holds `array` (or its description), or else of the
    current device. With `cluster`, only as many as clusters of that size fill at once, with a block
    on each.
    """
    if (request := _traced_for.get()) is not None:
        return devices.multiprocessors(request.device, cluster)
    found = array if isinstance(array, ArrayInfo | None) else describe(array)
    device = devices.choose(None if found is None else found.device, to_run=False)
    return devices.multiprocessors(device, cluster)
