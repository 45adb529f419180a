"""A trace bound to the calls that it serves, as straight-line code.

A binding tests that a call's arguments would get the same trace, and reads their addresses, extents
and scalars. Its second half, `prepare`, turns those numbers into a launch that is ready to start.
That depends on nothing else, so a repeat finds it in a cache.

A binding gives the call's result in a tuple. For any other call it does nothing and gives None.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nvdsl.call import guards
from nvdsl.call.calls import is_in_place, streams_for
from nvdsl.call.keys import EXACT, constant_key, is_atom, parts_of
from nvdsl.core import dtypes, settings
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import Error
from nvdsl.core.hopper import TMA_ALIGNMENT
from nvdsl.core.program import Alignment, ArrayType
from nvdsl.runtime.build import PlannedCall
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.cuda.sites import Start
from nvdsl.runtime.host import scalars, signature, strides
from nvdsl.runtime.host.lowering import Known
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.launcher import declined, in_order
from nvdsl.runtime.libraries import autograd, torch_layouts
from nvdsl.runtime.libraries.adapters import describe, library_of
from nvdsl.runtime.memo import Memo

Outcome = tuple[Any] | None
Binding = Callable[[Sequence[object], Mapping[str, object]], Outcome]

_OUTLINES_KEPT, _KEPT_FOR_EACH, _CALLS_KEPT = 4096, 64, 4096
_SOURCE = """
def prepare({inputs}):
    {body}
    return in_order({starts})

def binding(args, keywords):
    try:
        {head}
        start = prepared(prepare, {sources})
    except errors:
        return None  # planning explains an odd argument
    if start():
        {bump}
        return ({result},)
"""
_ERRORS = ArithmeticError, ValueError, LookupError, RuntimeError, Error
_compiled = lru_cache(maxsize=256)(compile)
_prepared: Callable[..., Start] = lru_cache(maxsize=_CALLS_KEPT)(operator.call)


def _takes_none(args: Sequence[object], keywords: Mapping[str, object]) -> None:
    return None


class Bindings:
    """A function's bindings. Callers try the `latest` first, and then `find` by an outline."""

    def __init__(self) -> None:
        self.latest: Binding = _takes_none
        self._found: Binding = _takes_none
        self.kept: Memo[list[Binding]] = Memo(_OUTLINES_KEPT)

    def find(
        self, outline: Hashable, args: Sequence[object], keywords: Mapping[str, object]
    ) -> Outcome:
        for binding in self.kept.get(outline, ()):
            if binding is not self.latest and (result := binding(args, keywords)):
                # While calls take turns, trying the latest first would only add to each.
                self.latest = binding if binding is self._found else _takes_none
                self._found = binding
                return result
        return None

    def add(self, outline: Hashable, binding: Binding) -> None:
        self.latest = binding
        self.kept.keep(outline, [binding, *self.kept.get(outline, ())][:_KEPT_FOR_EACH])


class Launched(NamedTuple):
    """A call that was planned and has run. Its trace stays right while `guard` holds."""

    device: Gpu
    call: PlannedCall
    guard: guards.Guard

    @property
    def can_repeat(self) -> bool:
        is_plain = autograd.plain_test(each.given for each in self.call.arrays)
        return is_in_place(self.call.arrays) and self.guard is not guards.never and is_plain()

    @property
    def can_vary(self) -> bool:
        """If host arithmetic asked for wide indices, only planning can tell that it would again."""
        is_wide = any(each.needs_wide_index for each in self.call.arguments)
        return self.can_repeat and is_wide == (self.call.build.index_bits == 64)


class Read(NamedTuple):
    """The source of what has been read of an array. If it is `static`, only the address varies."""

    address: str
    shape: str
    strides: str
    static: bool


def _is_frozen(value: object) -> bool:
    parts = parts_of(value)
    return is_atom(value) if parts is None else all(map(_is_frozen, parts.values()))


class BindingWriter:
    """Writes a binding for calls like this one, whose arrays are torch's or CuPy's.

    Keywords must stay as they are, unless `spread` has them taken apart as `args` are.
    """

    def __init__(
        self, args: Sequence[object], keywords: Mapping[str, object], spread: bool = False
    ) -> None:
        # Tests of lengths go `first`, to fail sooner. The `body` is that of `prepare`.
        self.first, self.head, self.body = list[str](), list[str](), list[str]()
        self.values: dict[str, Any] = {}  # the arguments and their items, by their variables
        self.arrays: dict[str, Read] = {}
        self.written: set[str] = set()
        self._scope: dict[str, object] = {}
        self._variables: dict[str, str] = {}
        self._inputs: dict[str, str] = {}  # the source of each parameter of `prepare`
        self._starts: list[str] = []
        names = f"(*keywords,) == {(*keywords,)!r}" if keywords else "not keywords"
        self.require(self.first, names)
        self.leaves = dict(self._unpack("args", args, "x"))
        if spread and keywords:
            self.leaves.update(self._unpack("keywords.values()", [*keywords.values()], "k"))
        else:
            self.require(
                self.first, *(self.same(f"keywords[{k!r}]", keywords[k]) for k in keywords)
            )
        self._tensors = [x for x, value in self.leaves.items() if library_of(value) == "torch"]

    def name(self, value: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def require(self, lines: list[str], *tests: str) -> None:
        failure = "declined" if lines is self.body else "None"
        if tests and (line := f"if not ({' and '.join(tests)}): return {failure}") not in lines:
            lines.append(line)

    def require_guard(self, guard: guards.Guard) -> None:
        if guard is not guards.always:
            self.require(self.head, f"{self.name(guard)}()")

    def let(self, source: str) -> str:
        """A variable of the body that holds the value of `source`."""
        if source not in self._variables:
            self._variables[source] = f"v{len(self._variables)}"
            self.body.append(f"{self._variables[source]} = {source}")
        return self._variables[source]

    def _take(self, source: str, variable: str = "") -> str:
        """Hand a value from the head to the body."""
        self._inputs[variable := variable or f"given{len(self._inputs)}"] = source
        return variable

    def _unpack(self, source: str, values: Sequence[Any], x: str) -> Iterator[tuple[str, Any]]:
        named = {f"{x}_{position}": value for position, value in enumerate(values)}
        self.values |= named
        self.first.append(f"[{', '.join(named)}] = {source}")
        self.require(self.first, *(f"type({x}) is {self.name(type(named[x]))}" for x in named))
        for x, value in named.items():
            is_group = isinstance(value, (tuple, list))
            if is_group and hasattr(value, "__dict__"):
                self.require(self.head, self.same(f"{x}.__dict__", value.__dict__))
            yield from self._unpack(x, value, x) if is_group else [(x, value)]

    def same(self, source: str, value: object) -> str:
        """A test that `source` has the `constant_key` of `value`."""
        is_of_class = f"type({source}) is {self.name(type(value))}"
        if type(value) in EXACT:
            test = f"{is_of_class} and {source} == {self.name(value)}"
        elif (parts := parts_of(value)) is None:
            test = f"{self.name(constant_key)}({source}) == {self.name(constant_key(value))}"
        else:
            length = [f"len({source}) == {len(parts)}"] if isinstance(value, tuple) else []
            alike = (self.same(source + selector, part) for selector, part in parts.items())
            test = " and ".join([is_of_class, *length, *alike])
        return f"({source} is {self.name(value)} or {test})" if _is_frozen(value) else test

    def read(self, static: Mapping[str, bool]) -> None:
        """Read these arrays. The static ones must keep their present extents and strides."""
        if self._tensors:
            self._match_tensors(static)
        for x, is_static in static.items():
            array, read = describe(self.leaves[x]), Read(f"{x}_at", f"{x}_n", f"{x}_s", is_static)
            if is_static:
                read = read._replace(shape=str(array.shape), strides=str(array.strides))
            else:
                self.first.append(f"{self._take(read.shape, read.shape)} = {x}.shape")
            if array.library == "cupy":
                self._read_cupy(x, read)
            else:
                self._take(f"{x}.data_ptr()", read.address)
                if not is_static:
                    self._take(f"{x}.stride()", read.strides)
            self.require(self.body, read.address if array.address else f"0 in {read.shape}")
            self.arrays[x] = read

    def _match_tensors(self, static: Mapping[str, bool]) -> None:
        """torch's matcher refuses a tensor that it is given twice."""
        distinct: dict[int, str] = {}
        for x in sorted(self._tensors, key=lambda x: not static[x]):
            if (first := distinct.setdefault(id(self.leaves[x]), x)) != x:
                self.require(self.first, f"{x} is {first}")
        names = [*distinct.values()]
        tensors = [self.leaves[x] for x in names]
        matches = self.name(torch_layouts.matcher(tensors, [static[x] for x in names]))
        is_plain = self.name(autograd.plain_test(tensors))
        self.require(self.head, f"{matches}({', '.join(names)})", f"{is_plain}()")

    def _read_cupy(self, x: str, read: Read) -> None:
        given = self.leaves[x]
        dtype, size, shape = self.name(given.dtype), given.dtype.itemsize, given.shape
        self.require(self.head, f"({x}_memory := {x}.data).device_id == {given.data.device_id}")
        self.require(self.head, f"({x}.dtype is {dtype} or {x}.dtype == {dtype})")
        self._take(f"{x}_memory.ptr", read.address)
        if not read.static:
            steps = [f"{x}_step{axis}" for axis in range(len(shape))]
            self.body.append(f"[{', '.join(steps)}] = {self._take(f'{x}.strides')}")
            self.require(self.body, f"not ({' | '.join(steps)}) % {size}")
            self.body.append(f"{read.strides} = {''.join(f'{s} // {size}, ' for s in steps)}")
        elif given._c_contiguous and min(shape, default=2) > 1:  # the flag is quicker to read
            self.require(self.head, f"{x}.shape == {shape}", f"{x}._c_contiguous")
        else:
            self.require(self.head, f"{x}.shape == {shape}", f"{x}.strides == {given.strides}")

    def _scalar(self, x: str, argument: Argument, dtype: DType) -> str:
        take = self._take if x in self.leaves else str
        if dtype.is_float:
            return take(f"{self.name(scalars.DOUBLE.pack)}({x})")
        is_int = type(argument.given) in (int, bool)
        number = take(x if is_int else f"int({x})")
        narrow, wide = (f"{-(2**bits)} <= {number} < {2**bits}" for bits in (31, 63))
        is_narrow = dtypes.i32.holds(argument.value)
        self.require(self.body, narrow if is_narrow else f"{wide} and not {narrow}")
        return number if is_int else f"{self.name(scalars.held)}({number}, {self.name(dtype)})"

    def _require_type(self, read: Read, kind: ArrayType, given: strides.Ints) -> None:
        """Test that `signature.array_type` would give `kind`. The usual cases need no call."""
        _, shape, layout, _ = read
        extents = (f"{shape}[{i}] == {n}" for i, n in enumerate(kind.shape) if n is not None)
        self.require(self.body, *extents)
        if kind.strides is None or None not in kind.shape:
            usual = f"{layout} == {given}"
        elif kind.strides[-1] == 1:
            usual = f"{layout}[-1] == 1" if None in kind.shape[1:] else "False"
        else:
            ones = (f"{layout}[{i}] {'==' if n else '!='} 1" for i, n in enumerate(kind.strides))
            usual = " and ".join([*ones, f"0 not in {shape}", f"{shape} != (1,)"])
        dynamic = [axis for axis, extent in enumerate(kind.shape) if extent is None]
        found = f"{self.name(signature.array_type)}({self.name(kind.dtype)}, {shape}, {layout}"
        self.require(self.body, f"({usual} or {found}, {dynamic}) == {self.name(kind)})")

    def _require_alignment(self, read: Read, kind: ArrayType, found: Alignment) -> None:
        if read.static:
            test = f"{self.name(math.gcd)}({read.address}, {TMA_ALIGNMENT}) == {found.start}"
        else:
            numbers = ", ".join([self.name(kind), *read[:3]])
            test = f"{self.name(signature.alignment)}({numbers}) == {dataclasses.astuple(found)}"
        self.require(self.body, test)

    def launch(
        self, launched: Launched, sources: Sequence[str], known: Known | None = None
    ) -> None:
        """Launch any call that would get this trace. `sources` gives each of its arguments."""
        call, numbers = launched.call, []
        wide = next((each for each in call.arguments if each.needs_wide_index), None)
        for x, each in zip(sources, call.arguments, strict=True):
            if isinstance(each.type, DType):
                numbers.append(self._scalar(x, each, each.type))
            elif each.type is not None:
                read = self.arrays[x]
                numbers += read[:3]
                if not read.static:
                    self._require_type(read, each.type, each.value.strides)
                if each is wide and not read.static:
                    test = self.name(strides.needs_wide_index)
                    self.require(self.body, f"{test}({read.shape}, {read.strides})")
                if call.reads_alignment and each.alignment:
                    self._require_alignment(read, each.type, each.alignment)
                if any(each is output for output in call.written):
                    self.written.add(x)
        passed = "".join(f"{each}, " for each in numbers)
        self.start(launched, f"({passed}), {self.name(call.effects)}", known)

    def start(self, launched: Launched, arguments: str, known: Known | None = None) -> None:
        """Launch this trace with these `arguments` for `Launcher.prepare`, after the streams."""
        device, call, guard = launched
        self.require_guard(guard)
        prepare = self.name(call.build.launcher(device, known).prepare)
        streams = self._take(f"{self.name(streams_for(device, call.arrays))}()")
        self._starts.append(f"{prepare}({streams}, {arguments})")

    def finish(self, result: str = "None") -> Binding:
        environment = self.name(settings.ENVIRONMENT)
        for key in settings.CALL_SETTINGS:
            value = settings.ENVIRONMENT.get(key)
            unset, same = f"{key!r} not in {environment}", f"{environment}[{key!r}] == {value!r}"
            self.require(self.head, unset if value is None else same)
        written = "".join(f"{x}, " for x in self._tensors if x in self.written)
        source = _SOURCE.format(
            inputs=", ".join(self._inputs),
            body="\n    ".join(self.body),
            starts=", ".join(self._starts),
            head="\n        ".join(self.first + self.head),
            sources=", ".join(self._inputs.values()),
            bump=f"{self.name(autograd.version_bumper())}(({written}))" if written else "",
            result=result,
        )
        self._scope.update(in_order=in_order, declined=declined, prepared=_prepared, errors=_ERRORS)
        exec(_compiled(source, f"{__file__}:binding", "exec"), self._scope)
        return self._scope["binding"]  # type: ignore[return-value]
