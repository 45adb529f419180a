"""`print` inside a kernel."""

from __future__ import annotations

import re
from typing import Any

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.emit.ops import emit
from nvdsl.lang.fragment import FragmentLike
from nvdsl.lang.trace import current
from nvdsl.lang.values.number import FORMAT_MARK, Number, cast, converted

_MOST_ARGUMENTS = 32  # CUDA's printf prints garbage for the rest
_SPEC = re.compile(r"(?P<flags>[+ ]?#?0?\d*(?:\.\d+)?)(?P<letter>[dxXoeEfFgG]?)")


def without_values(text: str) -> str:
    """An f-string with `?` for each run-time value."""
    return "?".join(text.split(FORMAT_MARK)[::2])


def _text(item: Any, nested: bool = False) -> str:
    if isinstance(item, Number):
        return format(item)
    if isinstance(item, FragmentLike):
        return _text(item.as_fragment().registers())
    if type(item) in (tuple, list):
        inner = ", ".join(_text(x, nested=True) for x in item)
        return f"[{inner}]" if isinstance(item, list) else f"({inner}{',' * (len(item) == 1)})"
    return repr(item) if nested else str(item)


class _Verbatim(str):
    __repr__ = str.__str__


def shown(item: object) -> object:
    """A field of a printed f-string, whose run-time values show under `!r` and `=` too."""
    is_compound = type(item) in (tuple, list) or isinstance(item, FragmentLike)
    return _Verbatim(_text(item)) if isinstance(item, Number) or is_compound else item


def _conversion(number: Number, spec: str) -> tuple[str, Number]:
    """printf's spelling of a Python format, and the argument that it takes."""
    match = _SPEC.fullmatch(spec)
    if (
        match is None
        or number.length
        or (number.dtype.is_float and match["letter"] in tuple("dxXo"))
    ):
        raise TraceError(f"{number!r} cannot be printed with the format {spec!r}")
    flags, letter = match["flags"], match["letter"]
    if number.dtype.is_float or letter in tuple("eEfFgG"):
        return f"%{flags}{letter or 'g'}", converted(number, dtypes.f64)
    unsigned = number.dtype is dtypes.u64
    letter = "u" if unsigned and letter in "d" else letter or "d"
    return f"%{flags}ll{letter}", cast(number, dtypes.u64 if unsigned else dtypes.i64)


def print_(*items: object, sep: str | None = None, end: str | None = None, **options: Any) -> None:
    """In a kernel, each thread prints when it runs. In a host function, Python prints at once."""
    trace = current()
    text = (" " if sep is None else sep).join(map(_text, items)) + ("\n" if end is None else end)
    if trace.kernel is None:
        if FORMAT_MARK in text:
            raise TraceError("a run-time value can be printed only inside a kernel")
        print(text, end="", **options)
        return
    if FORMAT_MARK in re.sub(rf"{FORMAT_MARK}\d+{FORMAT_MARK}", "", text):
        raise TraceError("a kernel cannot print a NUL character")
    pattern, arguments = "", []
    for i, piece in enumerate(text.split(FORMAT_MARK)):
        if i % 2:
            piece, argument = _conversion(*trace.formatted[int(piece)])
            arguments.append(argument)
        pattern += piece if i % 2 else piece.replace("%", "%%")
    if len(arguments) > _MOST_ARGUMENTS:
        raise TraceError(f"one print has {len(arguments)} values; the limit is {_MOST_ARGUMENTS}")
    emit("gpu.printf", arguments, format=ir.StringAttr.get(pattern))
