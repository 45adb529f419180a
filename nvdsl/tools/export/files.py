"""`export`: record a function's calls, and write its header, launcher and cubins."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import re
import struct
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from nvdsl.call.interception import intercepted
from nvdsl.call.jit import Jit
from nvdsl.call.keys import constant_key
from nvdsl.compiler.binary import warn_if_slow
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import ArgumentError, PerformanceWarning
from nvdsl.core.program import ArrayType, Kernel
from nvdsl.lang.overlaps import Pairs
from nvdsl.runtime.build import Build, PlannedCall
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.host.steps import MemrefType
from nvdsl.runtime.host.strides import agreed
from nvdsl.runtime.libraries.adapters import describe, library_of
from nvdsl.tools.export import arithmetic, spelling
from nvdsl.tools.export.choices import Choices, Example, require_apart
from nvdsl.tools.export.routine import new_view, routine_text
from nvdsl.tools.export.stand_ins import StandIns

FORMAT = 1
# The launcher includes these, or they include each other, so its header must not hide one.
_TAKEN = frozenset("cuda features math stddef stdint stdlib string strings".split())


def export(
    path: str | os.PathLike[str],
    function: Callable[..., object],
    /,
    *examples: tuple[object, ...],
    **constants: object,
) -> list[Path]:
    """Write `path.h`, `path.c` and the cubins, which run `function` with only the CUDA driver.

    An example is a tuple of positional arguments, and `constants` are the keywords. A `jit`
    function takes one example, and its numbers and dynamic extents are arguments in C too. Any
    other function, such as a library kernel, is exported for exactly its examples' layouts.
    Nothing runs, and no GPU is needed. The result lists the files.
    """
    path = Path(path)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", path.name) or path.name in _TAKEN:
        raise ArgumentError(
            f"{path.name!r} will begin names in C, so it must be a letter followed by letters, "
            "digits or _, with no extension, and not the name of a system header"
        )
    if not examples or not all(isinstance(example, tuple) for example in examples):
        raise ArgumentError("export needs an example, which is a tuple of positional arguments")
    launcher = _ExportedLauncher()
    if isinstance(function, Jit):
        if len(examples) > 1:
            raise ArgumentError(
                "a jit function is exported from one example; mark what varies as dynamic"
            )
        (call,) = _calls(function, examples[0], constants, overlaps=())
        entry, given = launcher.routine(call), [a for a in call.arguments if a.type is not None]
        if pairs := tuple(sorted(call.build.routine.lowered.watched)):
            careful = function._plan_call(
                examples[0], constants, bounded_waits=False, overlaps=pairs
            )
            with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
                fallback = launcher.routine(careful)
            launcher.routines.append(_by_overlap(given, pairs, entry, fallback))
            entry = "choose"
        written = {each.name for each in call.written}
    else:
        recorded = _recorded(function, examples, constants)
        choices = Choices(recorded, launcher.routine)
        entry, given = "choose", _as_varying(recorded)
        written = {given[position].name for position in choices.written}
        launcher.routines.append(choices.text(entry))
    files = launcher.files(path.name, entry, given, written)
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path.with_name(name).write_bytes(content)
    return [path.with_name(name) for name in files]


def _calls(
    function: Callable[..., object],
    args: tuple[object, ...],
    constants: Mapping[str, object],
    **how: object,
) -> list[PlannedCall]:
    calls = []

    def plan(called: Jit, args: tuple[object, ...], keywords: dict[str, object]) -> None:
        call = called._plan_call(args, keywords, bounded_waits=False, **how)
        call.check_arrays()
        calls.append(call)

    with intercepted(plan):
        function(*args, **constants)
    return calls


def _by_overlap(given: Sequence[Argument], pairs: Pairs, apart: str, overlapping: str) -> str:
    """A routine that runs `overlapping` if one of the pairs may overlap, or else `apart`."""
    arrays = [f"&a{i}" for i, each in enumerate(given) if isinstance(each.type, ArrayType)]
    tests = " || ".join(f"may_overlap({arrays[i]}, {arrays[j]})" for i, j in pairs)
    kinds = (arithmetic.held_type(a.type) if isinstance(a.type, DType) else "view" for a in given)
    parameters = ", ".join(f"{kind} a{i}" for i, kind in enumerate(kinds))
    passed = ", ".join(f"a{i}" for i in range(len(given)))
    return (
        f"static nvdsl_status choose(pass *p, {parameters}) {{\n"
        f"    return ({tests} ? {overlapping} : {apart})(p, {passed});\n}}"
    )


def _parameter_names(function: Callable[..., object], count: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[i] if i < len(names) else f"argument {i}" for i in range(count)]


def _split(name: str, value: object, arrays: list[Argument]) -> object:
    """Add the arrays in `value` to `arrays`, and give what all examples must have in common."""
    if isinstance(value, (tuple, list)):
        return tuple(_split(f"{name}[{i}]", item, arrays) for i, item in enumerate(value))
    if not library_of(value):
        return constant_key(value)
    array = describe(value, name)
    arrays.append(Argument(name, ArrayType(array.dtype, array.shape, array.strides), array, value))
    return array.dtype, len(array.shape)


def _recorded(
    function: Callable[..., object],
    examples: Sequence[tuple[object, ...]],
    constants: Mapping[str, object],
) -> list[Example]:
    recorded: list[Example] = []
    outlines = set()
    stand_ins = StandIns()
    for example in examples:
        arrays: list[Argument] = []
        names = _parameter_names(function, len(example))
        outlines.add(tuple(_split(*named, arrays) for named in zip(names, example, strict=True)))
        if len(outlines) > 1:
            raise ArgumentError(
                f"example {len(recorded)} differs from the first in a dtype, a rank or a value "
                "that is no array; only shapes and strides may differ"
            )
        require_apart(arrays)
        with stand_ins.for_example([*example, *constants.values()]) as values:
            args, keywords = values[: len(example)], values[len(example) :]
            arrays.clear()
            for named in zip(names, args, strict=True):
                _split(*named, arrays)
            calls = _calls(function, tuple(args), dict(zip(constants, keywords, strict=True)))
        recorded.append(Example(arrays, calls))
    stand_ins.check_unchanged()
    if not any(example.calls for example in recorded):
        raise ArgumentError("the function called no jit function, so there is nothing to export")
    return recorded


def _as_varying(examples: Sequence[Example]) -> list[Argument]:
    """A wrapper's arrays, with None for each extent and stride that the examples disagree on."""
    found = []
    for versions in zip(*(example.arrays for example in examples), strict=True):
        arrays = [each.value for each in versions]
        layout = agreed(*(a.shape for a in arrays)), agreed(*(a.strides for a in arrays))
        found.append(versions[0]._replace(type=ArrayType(arrays[0].dtype, *layout)))
    return found


class _ExportedLauncher:
    """The routines and kernels of one export."""

    def __init__(self) -> None:
        self.routines: list[str] = []
        self._names: dict[object, str] = {}
        self._kernels: dict[tuple[Kernel, bytes], int] = {}
        self._rank = 1

    def routine(self, call: PlannedCall) -> str:
        alignments = call.reads_alignment and tuple(each.alignment for each in call.arguments)
        if (key := (call.build, alignments)) not in self._names:
            self._names[key] = f"routine{len(self._names)}"
            number_of = functools.partial(self._kernel, call.build)
            self.routines.append(routine_text(self._names[key], call, number_of))
            types = [kind for kind in call.build.lowered[1].types if isinstance(kind, MemrefType)]
            self._rank = max([self._rank, *(len(kind.shape) for kind in types)])
        return self._names[key]

    def _kernel(self, build: Build, kernel: Kernel) -> int:
        module = next(name for name, each in build.lowered[0].kernels.items() if each is kernel)
        warn_if_slow(build.kernels[module])
        return self._kernels.setdefault((kernel, build.kernels[module].cubin), len(self._kernels))

    def files(
        self, name: str, entry: str, given: Sequence[Argument], written: set[str]
    ) -> dict[str, bytes]:
        ranks = sorted({len(a.type.shape) for a in given if isinstance(a.type, ArrayType)})
        fixed = [f"const {name}_module *module", "CUstream stream"]
        commented = [f"{_c_type(each)} /* {_summary(each, written)} */" for each in given]
        prototype = ",\n".join(f"    {each}" for each in fixed + commented)
        call = f"{entry}({', '.join(['&p', *(f'a{i}' for i in range(len(given)))])})"
        fields = {
            "name": name,
            "format": FORMAT,
            "digest": hashlib.sha256(prototype.encode()).hexdigest()[:16],
            "arrays": "".join(map(_array_type, ranks)),
            "prototype": prototype,
            "parameters": ", ".join(fixed + [f"{_c_type(a)} x{i}" for i, a in enumerate(given)]),
            "arguments": "\n".join(_unpacked(each, i) for i, each in enumerate(given)),
            "call": call,
            "kernels": len(self._kernels),
            "rank": max([self._rank, *ranks]),
            "support": _text("support.c"),
            "cubins": "\n".join(_embedded(cubin, i) for (_, cubin), i in self._kernels.items()),
            "facts": "".join(_facts(kernel, i) for (kernel, _), i in self._kernels.items())
            + "    {0},",
            "routines": "\n\n".join(self.routines),
        }
        return {
            f"{name}.h": Template(_text("header.h.in")).substitute(fields).encode(),
            f"{name}.c": Template(_text("launcher.c.in")).substitute(fields).encode(),
            **{f"{name}.{i}.cubin": cubin for (_, cubin), i in self._kernels.items()},
        }


def _text(file: str) -> str:
    return Path(__file__).with_name(file).read_text()


def _c_type(argument: Argument) -> str:
    kind: Any = argument.type
    if isinstance(kind, DType):
        return arithmetic.stored_type(kind)
    return f"nvdsl_array{len(kind.shape)}"


def _summary(argument: Argument, written: set[str]) -> str:
    def listed(numbers: Sequence[int | None]) -> str:
        return f"({', '.join('varies' if n is None else str(n) for n in numbers)})"

    kind = argument.type
    if isinstance(kind, ArrayType):
        layout = "row-major" if kind.strides is None else f"strides {listed(kind.strides)}"
        use = ", written" if argument.name in written else ""
        text = f"{kind.dtype}, shape {listed(kind.shape)}, {layout}{use}"
    else:
        assert kind is not None
        text = f"the bits of a {kind}" if kind.is_float and kind.bits < 32 else kind.name
    return spelling.comment(f"{argument.name}: {text}")


def _array_type(rank: int) -> str:
    layout = f" int64_t shape[{rank}], strides[{rank}];" if rank else ""
    return (
        f"#ifndef NVDSL_ARRAY{rank}\n#define NVDSL_ARRAY{rank}\n"
        f"typedef struct {{ CUdeviceptr data;{layout} }} nvdsl_array{rank};\n#endif\n"
    )


def _unpacked(argument: Argument, i: int) -> str:
    kind: Any = argument.type
    if isinstance(kind, DType):
        held = f"x{i} != 0" if kind.bits == 1 else arithmetic.held(f"x{i}", kind)
        return f"    {arithmetic.held_type(kind)} a{i} = {held};"
    axes = range(len(kind.shape))
    shape, strides = ([f"x{i}.{part}[{axis}]" for axis in axes] for part in ("shape", "strides"))
    return f"    view a{i} = {new_view(f'x{i}.data', kind.dtype, shape, strides)};"


def _embedded(cubin: bytes, number: int) -> str:
    """In 64-bit words, which keeps it aligned and is quick to compile."""
    words = [hex(word) for (word,) in struct.iter_unpack("<Q", cubin + bytes(-len(cubin) % 8))]
    rows = "".join(f"    {', '.join(words[i : i + 5])},\n" for i in range(0, len(words), 5))
    return f"static const uint64_t cubin{number}[] = {{\n{rows}}};"


def _facts(kernel: Kernel, number: int) -> str:
    flags = spelling.braces(kernel.cluster), int(kernel.early_launch), int(kernel.cooperative)
    facts = spelling.string(kernel.name), f"cubin{number}", kernel.shared_bytes, *flags
    return f"    {spelling.braces(facts)},\n"
