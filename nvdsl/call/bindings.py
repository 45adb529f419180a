"""A trace bound to the calls that it serves, as straight-line code.

A binding tests that a call's arguments would get the same trace, reads their addresses, extents and
scalars, and hands those to the launcher. It gives the call's result in a tuple. For any other call
it does nothing and gives None.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nvdsl.call import guards
from nvdsl.call.calls import is_in_place, queue_of
from nvdsl.call.keys import EXACT, constant_key, is_atom, parts_of
from nvdsl.core import dtypes, settings
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import Error
from nvdsl.core.hopper import TMA_ALIGNMENT
from nvdsl.core.program import ArrayType
from nvdsl.runtime.build import PlannedCall
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.host import scalars, signature, strides
from nvdsl.runtime.host.lowering import Known
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries import autograd, torch_layouts
from nvdsl.runtime.libraries.adapters import describe, library_of
from nvdsl.runtime.memo import Memo

Binding = Callable[[Sequence[object], Mapping[str, object]], tuple[Any] | None]

_OUTLINES_KEPT, _KEPT_FOR_EACH = 1024, 64
_SOURCE = """
def binding(args, keywords):
    try:
        {tests}
    except {errors}:
        return None  # planning explains an odd argument
    if {launch}({stream}, ({numbers}), {effects}):
        {bump}
        return ({result},)
"""
_compiled = lru_cache(maxsize=256)(compile)


class Bindings:
    """A function's bindings. Callers try the `latest` first, and then `find` by an outline."""

    def __init__(self) -> None:
        self.latest: Binding = lambda args, keywords: None
        self.kept: Memo[list[Binding]] = Memo(_OUTLINES_KEPT)

    def find(
        self, outline: Hashable, args: Sequence[object], keywords: Mapping[str, object]
    ) -> tuple[Any] | None:
        for binding in self.kept.get(outline, ()):
            if binding is not self.latest and (result := binding(args, keywords)):
                self.latest = binding
                return result
        return None

    def add(self, outline: Hashable, binding: Binding | None) -> None:
        if binding is not None:
            self.latest = binding
            self.kept.keep(outline, [binding, *self.kept.get(outline, ())][:_KEPT_FOR_EACH])


class Read(NamedTuple):
    """The source of what has been read of an array. If it is `static`, only the address varies."""

    address: str
    shape: str
    strides: str
    static: bool


def _is_frozen(value: object) -> bool:
    parts = parts_of(value)
    return is_atom(value) if parts is None else all(map(_is_frozen, parts.values()))


def can_bind(call: PlannedCall, *checks: guards.Guard) -> bool:
    """If not, each such call must be planned."""
    # If host arithmetic asked for wide indices, only planning can tell that it would again.
    is_narrow = call.build.index_bits == 32
    return (
        is_in_place(call.arrays)
        and guards.never not in checks
        and autograd.plain_test(each.given for each in call.arrays)()
        and (is_narrow or any(each.needs_wide_index for each in call.arguments))
    )


class BindingWriter:
    """Writes a binding for calls like this one, whose arrays are torch's or CuPy's."""

    def __init__(self, args: Sequence[object], keywords: Mapping[str, object]) -> None:
        self.lines: list[str] = []
        self.arrays: dict[str, Read] = {}
        self._scope: dict[str, object] = {}
        self._variables: dict[str, str] = {}
        self.require(f"(*keywords,) == {(*keywords,)!r}" if keywords else "not keywords")
        self.require(*(self.same(f"keywords[{key!r}]", value) for key, value in keywords.items()))
        self.leaves: dict[str, Any] = dict(self._unpack("args", args, "x"))  # by their variables
        self.first, self.lines = self.lines, []  # where tests of lengths go, to fail sooner
        self._tensors = [x for x, value in self.leaves.items() if library_of(value) == "torch"]
        self._is_plain = autograd.plain_test(self.leaves.values())

    def name(self, value: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def require(self, *tests: str, first: bool = False) -> None:
        lines = self.first if first else self.lines
        if tests and (line := f"if not ({' and '.join(tests)}): return None") not in lines:
            lines.append(line)

    def let(self, source: str) -> str:
        """A variable that holds the value of `source`."""
        if source not in self._variables:
            self._variables[source] = f"v{len(self._variables)}"
            self.lines.append(f"{self._variables[source]} = {source}")
        return self._variables[source]

    def _unpack(
        self, source: str, values: Sequence[object], x: str
    ) -> Iterator[tuple[str, object]]:
        named = {f"{x}_{position}": value for position, value in enumerate(values)}
        self.lines.append(f"[{', '.join(named)}] = {source}")
        self.require(*(f"type({x}) is {self.name(type(value))}" for x, value in named.items()))
        for x, value in named.items():
            is_group = isinstance(value, (tuple, list))
            yield from self._unpack(x, value, x) if is_group else [(x, value)]  # type: ignore[arg-type]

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
        if tensors := self._tensors:
            given = [self.leaves[x] for x in tensors]
            matches = self.name(torch_layouts.matcher(given, [static[x] for x in tensors]))
            self.require(f"{matches}({', '.join(tensors)})", f"{self.name(self._is_plain)}()")
        for x, is_static in static.items():
            array, read = describe(self.leaves[x]), Read(f"{x}_at", f"{x}_n", f"{x}_s", is_static)
            if array.library == "cupy":
                self._read_cupy(x, read)
            else:
                self.lines.append(f"{read.address} = {x}.data_ptr()")
                if not is_static:
                    self.lines.append(f"{read.shape} = {x}.shape; {read.strides} = {x}.stride()")
            if is_static:
                read = read._replace(shape=str(array.shape), strides=str(array.strides))
            self.require(read.address if array.address else f"0 in {read.shape}")
            self.arrays[x] = read

    def _read_cupy(self, x: str, read: Read) -> None:
        given = self.leaves[x]
        dtype, size, shape = self.name(given.dtype), given.dtype.itemsize, given.shape
        self.lines.append(f"{read.address} = ({x}_memory := {x}.data).ptr")
        self.require(f"{x}_memory.device_id == {given.data.device_id}")
        self.require(f"({x}.dtype is {dtype} or {x}.dtype == {dtype})")
        if not read.static:
            steps = [f"{x}_step{axis}" for axis in range(len(shape))]
            self.lines.append(f"{read.shape} = {x}.shape; [{', '.join(steps)}] = {x}.strides")
            self.require(f"not ({' | '.join(steps)}) % {size}")
            self.lines.append(f"{read.strides} = {''.join(f'{s} // {size}, ' for s in steps)}")
        elif given._c_contiguous and min(shape, default=2) > 1:  # the flag is quicker to read
            self.require(f"{x}.shape == {shape}", f"{x}._c_contiguous")
        else:
            self.require(f"{x}.shape == {shape}", f"{x}.strides == {given.strides}")

    def _scalar(self, x: str, argument: Argument, dtype: DType) -> str:
        if dtype.is_float:
            return f"{self.name(scalars.DOUBLE.pack)}({x})"
        is_int = type(argument.given) in (int, bool)
        number = x if is_int else f"int({x})"
        narrow, wide = (f"{-(2**bits)} <= {number} < {2**bits}" for bits in (31, 63))
        self.require(narrow if dtypes.i32.holds(argument.value) else f"{wide} and not {narrow}")
        return x if is_int else f"{self.name(scalars.held)}({x}, {self.name(dtype)})"

    def _require_type(self, read: Read, kind: ArrayType, given: strides.Ints) -> None:
        """Test that `signature.array_type` would give `kind`. The usual cases need no call."""
        _, shape, layout, _ = read
        self.require(*(f"{shape}[{i}] == {n}" for i, n in enumerate(kind.shape) if n is not None))
        if kind.strides is None or None not in kind.shape:
            usual = f"{layout} == {given}"
        elif kind.strides[-1] == 1:
            usual = f"{layout}[-1] == 1" if None in kind.shape[1:] else "False"
        else:
            ones = (f"{layout}[{i}] {'==' if n else '!='} 1" for i, n in enumerate(kind.strides))
            usual = " and ".join([*ones, f"0 not in {shape}", f"{shape} != (1,)"])
        dynamic = [axis for axis, extent in enumerate(kind.shape) if extent is None]
        numbers = f"{self.name(kind.dtype)}, {shape}, {layout}, {dynamic}"
        self.require(
            f"({usual} or {self.name(signature.array_type)}({numbers}) == {self.name(kind)})"
        )

    def finish(
        self,
        device: Gpu,
        call: PlannedCall,
        sources: Sequence[str],
        checks: Sequence[guards.Guard],
        result: str = "None",
        known: Known | None = None,
    ) -> Binding:
        """`sources` gives each of the call's arguments."""
        wide = next((each for each in call.arguments if each.needs_wide_index), None)
        numbers, written = [], []
        for x, each in zip(sources, call.arguments, strict=True):
            if isinstance(each.type, DType):
                numbers.append(self._scalar(x, each, each.type))
            elif each.type is not None:
                read = self.arrays[x]
                numbers.append(passed := ", ".join(read[:3]))
                if not read.static:
                    self._require_type(read, each.type, each.value.strides)
                if each is wide and not read.static:
                    test = self.name(strides.needs_wide_index)
                    self.require(f"{test}({read.shape}, {read.strides})")
                if call.reads_alignment and (found := each.alignment):
                    measure = f"{self.name(signature.alignment)}({self.name(each.type)}, {passed})"
                    start = (
                        f"{self.name(math.gcd)}({read.address}, {TMA_ALIGNMENT}) == {found.start}"
                    )
                    self.require(
                        start if read.static else f"{measure} == {dataclasses.astuple(found)}"
                    )
                if x in self._tensors and any(each is output for output in call.written):
                    written.append(f"{x},")
        environment = self.name(settings.ENVIRONMENT)
        for key in settings.CALL_SETTINGS:
            value = settings.ENVIRONMENT.get(key)
            self.require(
                f"{environment}[{key!r}] == {value!r}"
                if value is not None
                else f"{key!r} not in {environment}"
            )
        self.require(*(f"{self.name(each)}()" for each in checks if each is not guards.always))
        launch, current_stream = queue_of(device, call, known)
        source = _SOURCE.format(
            tests="\n        ".join(self.first + self.lines),
            errors=self.name((ArithmeticError, ValueError, LookupError, RuntimeError, Error)),
            launch=self.name(launch),
            stream=self.name(current_stream),
            numbers="".join(f"{each}, " for each in numbers),
            effects=self.name(call.effects),
            bump=f"{self.name(autograd.version_bumper())}(({''.join(written)}))" if written else "",
            result=result,
        )
        exec(_compiled(source, f"{__file__}:binding", "exec"), self._scope)
        return self._scope["binding"]  # type: ignore[return-value]
