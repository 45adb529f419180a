"""What a trace knows, assumes and demands of arguments that may share memory.

A trace takes its arguments to be apart. It says with `watch` where that matters, and a call in
which such a pair overlaps is traced again, with the pair among the `known_overlaps`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mlir import ir

from nvdsl.emit.ops import emit

# Arrays are numbered in the order of the arguments, and a pair has the lower number first.
Pairs = tuple[tuple[int, int], ...]

_MARKER = "builtin.unrealized_conversion_cast"
_KNOWN: ContextVar[Pairs] = ContextVar("nvdsl_overlaps", default=())
known_overlaps = _KNOWN.get


@contextmanager
def overlapping(pairs: Pairs) -> Iterator[None]:
    token = _KNOWN.set(pairs)
    try:
        yield
    finally:
        _KNOWN.reset(token)


def watch(first: ir.Value, second: ir.Value) -> None:
    """For two arguments, at the top level of the host function."""
    _mark(first, second, {"nvdsl.watched": True})


def require_apart(first: ir.Value, second: ir.Value, message: str, *, may_coincide: bool) -> None:
    """Refuse a call in which two host views overlap, unless element for element if they may."""
    rule = {"nvdsl.apart": ir.StringAttr.get(message), "nvdsl.may_coincide": may_coincide}
    _mark(first, second, rule)


def _mark(first: ir.Value, second: ir.Value, attributes: dict[str, object]) -> None:
    emit(_MARKER, first, second, results=["i1"], segmented=False, regions=0, **attributes)
