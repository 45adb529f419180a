"""A lowered host function as C."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from nvdsl.core import terms
from nvdsl.core.dtypes import BY_MLIR, DType
from nvdsl.core.errors import ArgumentError, DeviceError, LimitError, MemoryAccessError
from nvdsl.core.program import Kernel, TensorMap
from nvdsl.core.terms import MARK, Term, differs, equal, every
from nvdsl.runtime.build import PlannedCall
from nvdsl.runtime.cuda.gpu import mode_names
from nvdsl.runtime.host import parameters, scalars
from nvdsl.runtime.host.lowering import LaunchSite, given_view
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.host.statements import NeedsWideIndex, Refusal, Statements
from nvdsl.runtime.host.steps import MemrefType
from nvdsl.tools.export import arithmetic, spelling
from nvdsl.tools.export.spelling import braces

_CODES = {
    ArgumentError: "BAD_ARGUMENT",
    LimitError: "OVER_LIMIT",
    MemoryAccessError: "OUT_OF_BOUNDS",
    NeedsWideIndex: "TOO_LARGE",
    DeviceError: "TOO_LARGE",
}
_TYPES = {
    "b": "int8_t",
    "h": "int16_t",
    "i": "int32_t",
    "q": "int64_t",
    "f": "float",
    "d": "double",
}


def require(holds: str, code: str, message: str) -> str:
    return f"REQUIRE({holds}, NVDSL_{code}, {spelling.string(message)});"


def new_view(base: object, dtype: DType, shape: Sequence[object], strides: Sequence[object]) -> str:
    return _view(f"(int64_t)({base})", dtype.itemsize, shape, strides)


def _view(base: str, size: object, shape: Sequence[object], strides: Sequence[object]) -> str:
    return f"((view){braces([base, size, len(shape), braces(shape), braces(strides)])})"


def _refusal(holds: str, refusal: Refusal) -> str:
    """A message is a constant, so it has `?` for each number that only the call knows."""
    message = re.sub(f"{MARK}.*?{MARK}", "?", refusal.message) + spelling.place(refusal.line)
    return require(holds, _CODES[refusal.error], message)


def _tensor_map(
    fixed: TensorMap, at: str, shape: list[str], strides: list[str], small: str, window: list[str]
) -> str:
    flags = int(bool(fixed.im2col)), small, len(shape)
    arrays = map(braces, (shape, strides, fixed.box[::-1], window))
    return f"(&(tensor_map){braces([*mode_names(fixed).values(), *flags, at, *arrays])})"


_SPELLINGS: terms.Spellings = {
    "variable": "{0}",
    "integer": lambda n: f"({spelling.integer(max(terms.LOWEST, min(n, terms.HIGHEST)))})",
    **{op: f"((int64_t){{0}} {op} {{1}})" for op in "+ - * < <= == !=".split()},
    "wide +": "sum({0}, {1})",
    "wide -": "sum({0}, negative({1}))",
    "wide *": "product({0}, {1})",
    "//": "floor_quotient({0}, {1})",
    "%": "((int64_t){0} - {1} * floor_quotient({0}, {1}))",
    "and": "({0} && {1})",
    "or": "({0} || {1})",
    "abs": "magnitude({0})",
    "select": "({0} ? {1} : {2})",
    "wrap": "(int{1}_t){0}",
    "address": "a{0}.base",
    "extent": "a{0}.shape[{1}]",
    "stride": "a{0}.strides[{1}]",
    "scalar": "a{0}",
    "real": lambda data, dtype: f"({arithmetic.constant(scalars.DOUBLE.unpack(data)[0], dtype)})",
    "bits": lambda x, dtype: f"{dtype}_to_bits({x})" if arithmetic.is_real(dtype) else x,
    "operation": arithmetic.evaluate,
    "fits": arithmetic.fits,
    "view": _view,
    "overlap": "may_overlap(&{0}, &{1})",
    "tensor map": _tensor_map,
    "set": "{0} = {1};",
    "if": "if ({0}) {{",
    "loop": "for (;;) {{",
    "leave unless": "if (!{0}) break;",
    "end": "}}",
    "require": _refusal,
    "require placed": _refusal,
    **dict.fromkeys(("use", "write", "watch"), ""),  # watched pairs choose among routines
    "allocate": "{0} = allocate(p, {1});",
    "copy": 'DRIVER(store(p, &{0}, &{1}, 0), "a copy failed");',
    "fill": 'DRIVER(store(p, &{0}, NULL, (uint64_t){1}), "a fill failed");',
}


def _launch(kernel: Kernel, number: int, geometry: list[str], arguments: list[str]) -> str:
    def driver(call: str, doing: str) -> str:
        message = f"{doing} {kernel.name} failed{spelling.place(kernel.line)}"
        return f"DRIVER({call}, {spelling.string(message)});"

    maps, pointers = list[str](), list[str]()
    for kind, value in zip(map(_TYPES.get, parameters.formats(kernel)), arguments, strict=True):
        pointers.append(f"&({kind}){{({kind}){value}}}" if kind else f"&maps[{len(maps)}]")
        if not kind:
            maps.append(driver(f"encode(p, {pointers[-1]}, {value})", "encoding a tensor map of"))
    queued = [
        f"CUtensorMap maps[{len(maps) or 1}];",
        f"void *parameters[] = {braces(pointers)};",
        *maps,
        driver(f"start(p, facts, {number}, extents, parameters)", "launching"),
    ]
    checked = f"}} else TRY(require_resident(p, facts, {number}, extents));"
    lines = [f"int64_t extents[] = {braces(geometry)};", "if (p->queues) {"]
    return "\n".join(
        [*lines, *(f"    {x}" for x in queued), checked if kernel.cooperative else "}"]
    )


def _check_array(
    checks: Statements, position: int, argument: Argument, kind: MemrefType, aligned: bool
) -> None:
    """Python picks a trace that suits an array, where C must refuse an array that does not suit."""

    def demand(holds: terms.Int, rule: str) -> None:
        checks.require(holds, ArgumentError, f"{argument.name} must {rule}", None)

    unknown = (None,) * len(kind.shape)
    passed = given_view(position, argument.name, replace(kind, shape=unknown, strides=unknown))
    demand(differs(passed.base, 0) | passed.is_empty, "not be null")
    for axis, (extent, wanted) in enumerate(zip(passed.shape, kind.shape, strict=True)):
        if wanted is None:
            demand(Term("<=", (0, extent), 0, 1), f"have shape[{axis}] >= 0")
        else:
            demand(equal(extent, wanted), f"have shape[{axis}] == {wanted}")
    for axis, (stride, wanted) in enumerate(zip(passed.strides, kind.strides, strict=True)):
        if wanted is not None:
            is_packed = getattr(argument.type, "strides", None) is None
            rule = (
                "be contiguous, in row-major order"
                if is_packed
                else f"have strides[{axis}] == {wanted}"
            )
            demand(equal(stride, wanted) | equal(passed.shape[axis], 1) | passed.is_empty, rule)
    if aligned and (found := argument.alignment):
        view, size = given_view(position, argument.name, kind), passed.dtype.itemsize
        unit = max((axis for axis, stride in enumerate(kind.strides) if stride == 1), default=None)
        tests = [equal(view.base % found.start, 0)]
        for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if axis == unit:
                tests.append(equal(extent * size % found.rows, 0))
            elif found.strides:
                tests.append(
                    (stride >= 0) & equal(stride * size % found.strides, 0) | equal(extent, 1)
                )
            if found.strides:
                tests.append(extent > 0)
        demand(
            every(tests),
            f"be as aligned as the example: its start to {found.start} bytes, its strides to "
            f"{found.strides or 1} and its rows to {found.rows}",
        )


def routine_text(name: str, call: PlannedCall, number_of: Callable[[Kernel], int]) -> str:
    """`number_of` gives a kernel's place in the launcher's table."""

    def launch(site: LaunchSite, _: str, *values: list[str]) -> str:
        return _launch(site.kernel, number_of(site.kernel), *values)

    lowered, checks = call.build.routine.lowered, Statements(call.build.index_bits)
    passed, head = [each for each in call.arguments if each.type is not None], ["pass *p"]
    for position, (argument, kind) in enumerate(zip(passed, lowered.types, strict=True)):
        if isinstance(kind, MemrefType):
            _check_array(checks, position, argument, kind, call.reads_alignment)
            head.append(f"view a{position}")
        else:
            head.append(f"{arithmetic.held_type(BY_MLIR[kind])} a{position}")
    lines = [f"{arithmetic.held_type(dtype)} {v} = 0;" for v, dtype in lowered.variables.items()]
    table, depth = {**_SPELLINGS, "launch": launch}, 0
    for statement in (*checks.list, *lowered.list):
        depth -= statement.op == "end"
        lines += ["    " * depth + line for line in str(terms.spell(statement, table)).splitlines()]
        depth += statement.op in ("if", "loop")
    body = "".join(f"    {line}\n" for line in (*lines, "return success();"))
    return f"static nvdsl_status {name}({', '.join(head)}) {{\n{body}}}"
