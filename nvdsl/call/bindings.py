"""A trace bound to the calls that it serves, as straight-line code.

A binding tests that a call's arguments would get the same trace, reads their addresses, extents and
scalars, and hands those to the launcher. For any other call it does nothing and returns False.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache

from nvdsl.call import guards
from nvdsl.call.keys import EXACT, constant_key, is_atom, is_own_record
from nvdsl.core import dtypes, hopper, settings
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import Error
from nvdsl.core.program import ArrayType
from nvdsl.runtime.build import PlannedCall
from nvdsl.runtime.host import scalars, signature, strides
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.launcher import Launch
from nvdsl.runtime.libraries import autograd, torch_layouts

Binding = Callable[[Sequence[object], Mapping[str, object]], bool]

_SOURCE = """
def binding(args, keywords):
    try:
        {tests}
    except {errors}:
        return False  # the full path explains an odd argument
    if not {launch}({stream}, ({numbers},), {effects}):
        return False
    {bump}
    return True
"""
_compiled = lru_cache(maxsize=256)(compile)


def _is_frozen(value: object) -> bool:
    parts = _parts(value)
    return is_atom(value) if parts is None else all(map(_is_frozen, parts.values()))


def _parts(value: object) -> dict[str, object] | None:
    """All that a tuple or one of nvdsl's records holds, by the source that selects it."""
    if isinstance(value, tuple) and not type(value).__dictoffset__:
        return {f"[{position}]": item for position, item in enumerate(value)}
    if is_own_record(value):
        return {f".{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}  # type: ignore[arg-type]
    return None


class _Writer:
    def __init__(self, call: PlannedCall) -> None:
        self.call = call
        self.scope: dict[str, object] = {}
        self.lines: list[str] = []
        self.numbers: list[str] = []

    def name(self, value: object) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def require(self, *tests: str) -> None:
        self.lines.append(f"if not ({' and '.join(tests) or True}): return False")

    def unpack(self, source: str, values: Sequence[object], prefix: str) -> Iterator[str]:
        """The variables of the arguments in `values`, once their classes are tested."""
        names = [f"{prefix}_{position}" for position in range(len(values))]
        self.lines.append(f"[{', '.join(names)}] = {source}")
        pairs = list(zip(names, values, strict=True))
        self.require(*(f"type({name}) is {self.name(type(value))}" for name, value in pairs))
        for name, value in pairs:
            yield from (
                self.unpack(name, value, name) if isinstance(value, (tuple, list)) else [name]
            )

    def same(self, source: str, value: object) -> str:
        """A test that `source` has the `constant_key` of `value`."""
        is_of_class = f"type({source}) is {self.name(type(value))}"
        if type(value) in EXACT:
            test = f"{is_of_class} and {source} == {self.name(value)}"
        elif (parts := _parts(value)) is None:
            test = f"{self.name(constant_key)}({source}) == {self.name(constant_key(value))}"
        else:
            length = [f"len({source}) == {len(parts)}"] if isinstance(value, tuple) else []
            alike = (self.same(source + selector, part) for selector, part in parts.items())
            test = " and ".join([is_of_class, *length, *alike])
        return f"({source} is {self.name(value)} or {test})" if _is_frozen(value) else test

    def scalar(self, x: str, argument: Argument, dtype: DType) -> None:
        if dtype.is_float:
            self.numbers.append(f"{self.name(scalars.DOUBLE.pack)}({x})")
            return
        is_int = type(argument.given) is int
        number = x if is_int else f"int({x})"
        narrow, wide = (f"{-(2**bits)} <= {number} < {2**bits}" for bits in (31, 63))
        self.require(narrow if dtypes.i32.holds(argument.value) else f"{wide} and not {narrow}")
        held = f"{self.name(scalars.held)}({x}, {self.name(dtype)})"
        self.numbers.append(x if is_int else held)

    def array(self, x: str, argument: Argument, kind: ArrayType) -> None:
        array, given, is_static = argument.value, argument.given, None not in kind.shape
        size, axes = array.dtype.itemsize, range(len(array.shape))
        at, shape, layout = f"{x}_at", f"{x}_shape", f"{x}_strides"
        if array.library == "torch":
            self.lines.append(f"{at} = {x}.data_ptr()")
            if not is_static:
                self.lines.append(f"{shape} = {x}.shape; {layout} = {x}.stride()")
        else:
            self.lines.append(f"{at} = (memory := {x}.data).ptr; {shape} = {x}.shape")
            dtype = self.name(given.dtype)
            self.require(
                f"memory.device_id == {array.device}",
                f"({x}.dtype is {dtype} or {x}.dtype == {dtype})",
            )
            if not is_static:
                steps = [f"step{axis}" for axis in axes]
                self.lines.append(f"[{', '.join(steps)}] = {x}.strides")
                self.require(f"not ({' | '.join(steps)}) % {size}")
                self.lines.append(f"{layout} = {''.join(f'{step} // {size}, ' for step in steps)}")
            elif given._c_contiguous and 1 not in array.shape:  # the flag is quicker to read
                self.require(f"{shape} == {array.shape}", f"{x}._c_contiguous")
            else:
                self.require(f"{shape} == {array.shape}", f"{x}.strides == {given.strides}")
        if is_static:
            shape, layout = self.name(array.shape), self.name(array.strides)
        else:
            self._dynamic_type(shape, layout, kind, argument)
        self.require(at if array.address else f"0 in {shape}")
        if self.call.reads_alignment and (found := argument.alignment):
            if is_static:
                self.require(
                    f"{self.name(math.gcd)}({at}, {hopper.TMA_ALIGNMENT}) == {found.start}"
                )
            else:
                measure = self.name(signature.alignment)
                numbers = self.name(dataclasses.astuple(found))
                self.require(f"{measure}({self.name(kind)}, {at}, {shape}, {layout}) == {numbers}")
        self.numbers += at, shape, layout

    def _dynamic_type(self, shape: str, layout: str, kind: ArrayType, argument: Argument) -> None:
        """Test that `signature.array_type` would give `kind`. The usual cases need no call."""
        self.require(*(f"{shape}[{i}] == {n}" for i, n in enumerate(kind.shape) if n is not None))
        known, varies_inside = kind.strides, None in kind.shape[1:]
        if known is None:
            usual = f"{layout} == {argument.value.strides}"
        elif known[-1] == 1:
            usual = f"{layout}[-1] == 1" if varies_inside else "False"
        else:
            ones = (f"{layout}[{i}] {'==' if n else '!='} 1" for i, n in enumerate(known))
            usual = " and ".join([*ones, f"0 not in {shape}", f"{shape} != (1,)"])
        dynamic = [axis for axis, extent in enumerate(kind.shape) if extent is None]
        given = f"{self.name(kind.dtype)}, {shape}, {layout}, {dynamic}"
        typed = f"{self.name(signature.array_type)}({given})"
        self.require(f"({usual} or {typed} == {self.name(kind)})")


def bind(
    call: PlannedCall,
    args: Sequence[object],
    keywords: Mapping[str, object],
    guard: guards.Guard,
    launch: Launch,
    current_stream: Callable[[], int],
) -> Binding | None:
    """For calls like this one, whose arrays are torch's or CuPy's and on a GPU."""
    wide = next((i for i, each in enumerate(call.arguments) if each.needs_wide_index), None)
    is_torch = [getattr(each.value, "library", "") == "torch" for each in call.arguments]
    tensors = [each for each, chosen in zip(call.arguments, is_torch, strict=True) if chosen]
    is_plain = autograd.plain_test([each.given for each in tensors])
    # If the host's arithmetic asked for wide indices, only planning can tell that it would again.
    if guard is guards.never or (wide is None) != (call.build.index_bits == 32) or not is_plain():
        return None
    writer = _Writer(call)
    writer.require(f"(*keywords,) == {(*keywords,)!r}" if keywords else "not keywords")
    writer.require(*(writer.same(f"keywords[{key!r}]", value) for key, value in keywords.items()))
    names = list(writer.unpack("args", args, "x"))
    if tensors:
        static = [None not in each.type.shape for each in tensors]  # type: ignore[union-attr]
        matches = writer.name(torch_layouts.matcher([each.given for each in tensors], static))
        passed = ", ".join(name for name, chosen in zip(names, is_torch, strict=True) if chosen)
        writer.require(f"{matches}({passed})", f"{writer.name(is_plain)}()")
    written = []
    for position, (name, each) in enumerate(zip(names, call.arguments, strict=True)):
        if isinstance(each.type, DType):
            writer.scalar(name, each, each.type)
        elif each.type is not None:
            writer.array(name, each, each.type)
            if position == wide:
                layout = ", ".join(writer.numbers[-2:])
                writer.require(f"{writer.name(strides.needs_wide_index)}({layout})")
            if is_torch[position] and any(each is output for output in call.written):
                written.append(f"{name},")
    environment = writer.name(settings.ENVIRONMENT)
    for key in settings.CALL_SETTINGS:
        value = settings.ENVIRONMENT.get(key)
        writer.require(
            f"{key!r} not in {environment}"
            if value is None
            else f"{environment}[{key!r}] == {value!r}"
        )
    if guard is not guards.always:
        writer.require(f"{writer.name(guard)}()")
    source = _SOURCE.format(
        tests="\n        ".join(writer.lines),
        errors=writer.name((ValueError, LookupError, RuntimeError, Error)),
        launch=writer.name(launch),
        stream=writer.name(current_stream),
        numbers=", ".join(writer.numbers),
        effects=writer.name(call.effects),
        bump=f"{writer.name(autograd.version_bumper())}(({''.join(written)}))" if written else "",
    )
    exec(_compiled(source, f"{__file__}:binding", "exec"), writer.scope)
    return writer.scope["binding"]  # type: ignore[return-value]
