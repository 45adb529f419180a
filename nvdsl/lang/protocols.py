"""What a class defines to take part in tracing. Those that speak of fragments are beside them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

Result = TypeVar("Result", covariant=True)
Item = TypeVar("Item", covariant=True)


@cache
def _members(protocol: type) -> tuple[str, ...]:
    """Its own, which tell it from its bases."""
    return tuple(name for name in vars(protocol) if not name.startswith("_"))


class ByClass(type(Protocol)):  # type: ignore[misc]
    """Makes `isinstance` ask an object's class, as Python does for special methods.

    Asking the object would run a user's `__getattr__`, and takes too long for every operator.
    """

    def __instancecheck__(cls, item: object) -> bool:
        kind = type(item)
        for name in _members(cls):
            if not hasattr(kind, name):
                return False
        return True


@runtime_checkable
class Elementwise(Protocol[Result], metaclass=ByClass):
    """Many numbers, to which operators and math functions apply one by one."""

    def apply_elementwise(
        self, function: Callable[..., object], operands: Sequence[object]
    ) -> Result:
        """`function` of the numbers of `operands`, among which is this one."""


@runtime_checkable
class Indexer(Protocol, metaclass=ByClass):
    """Many indices, which gather from an array or scatter to it when they are among its keys."""

    def gather_from(self, array: Any, keys: Sequence[Any]) -> object: ...
    def scatter_to(self, array: Any, keys: Sequence[Any], item: Any) -> None: ...


@runtime_checkable
class Handle(Protocol, metaclass=ByClass):
    """An object that branches and loops can carry. Only the named attributes may differ.

    One whose methods assign to them also sets `changes_in_place = True`.
    """

    @property
    def run_time_fields(self) -> tuple[str, ...]: ...


@runtime_checkable
class Nameable(Protocol, metaclass=ByClass):
    """Something that reports call by the variable that it is first assigned to."""

    def name_after(self, name: str) -> None: ...


@runtime_checkable
class DeviceIterable(Protocol[Item], metaclass=ByClass):
    """The subject of a `for` statement that makes its own device loop."""

    def trace_loop(
        self, body: Callable[[Item], object], stopped: Callable[[], Any] | None = None
    ) -> None:
        """Trace `body` once for all items. `stopped` tells whether a `break` has run."""


@runtime_checkable
class ThreadRegion(Protocol, metaclass=ByClass):
    """The subject of a `with` statement that decides which threads run its body."""

    def trace_region(self, body: Callable[[Self], None]) -> None: ...
