"""Lets a tool take over the calls to `jit` functions, however deep in a wrapper they are made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from nvdsl.runtime.libraries.adapters import ArrayInfo


class Call(NamedTuple):
    function: Any
    args: Sequence[object]
    keywords: Mapping[str, object]


# Takes the parts of a `Call` to a `jit` function, which runs only if this repeats it.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]

_HANDLER: ContextVar[Handler | None] = ContextVar("handler", default=None)
current_handler = _HANDLER.get


# Pairs of a stand-in, which a tool gave a wrapper, and the array that has the real elements.
standing_in: ContextVar[Sequence[tuple[ArrayInfo, ArrayInfo]]] = ContextVar(
    "standing_in", default=()
)


def original(array: ArrayInfo) -> ArrayInfo:
    """`array` itself, or if it is a view of a stand-in, the same view of the real elements."""
    for stand_in, real in standing_in.get():
        low, high = stand_in.span
        if low <= array.address < high:
            return array._replace(address=array.address - stand_in.address + real.address)
    return array


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    token = _HANDLER.set(handler)
    try:
        yield
    finally:
        _HANDLER.reset(token)


@contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """Give this thread's calls to `handler`. Those that it makes go to the one before it."""
    outer = current_handler()

    def handle(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        with handled_by(outer):
            handler(function, args, keywords)

    with handled_by(handle):
        yield
