"""Holds an operator to the writes that it declared: a compiled graph drops or reorders others."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

from nvdsl.arrays import describe, overlap
from nvdsl.call.interception import intercepted
from nvdsl.call.jit import Jit
from nvdsl.core.errors import ArgumentError
from nvdsl.runtime.memo import Memo


class DeclaredWrites:
    """The arguments that the function `label` may write, as an operator of `framework`."""

    def __init__(self, label: str, framework: str, names: Sequence[str]) -> None:
        self._label, self._framework, self._names = label, framework, set(names)
        self._checked: Memo[None] = Memo(4096)

    def run(self, call: Callable[[], object], kind: Hashable, arrays: Mapping[str, object]) -> None:
        """Make the call. The first of each `kind` is checked against the caller's `arrays`."""
        if kind in self._checked:
            call()
            return
        are_declared: list[bool] = []  # an alias of a declared array may be none next time

        def check(called: Jit[...], args: tuple[object, ...], keywords: dict[str, object]) -> None:
            for array in called._plan_call(args, keywords).written:
                are_declared.append(self._names >= self._touched(array.value, arrays))
            called(*args, **keywords)

        with intercepted(check):
            call()
        if are_declared and all(are_declared):
            self._checked.keep(kind, None)

    def _touched(self, written: object, arrays: Mapping[str, object]) -> set[str]:
        """The arguments that a write reaches, of which one must be declared."""
        touched = [name for name, each in arrays.items() if overlap(describe(each, name), written)]
        if touched and not self._names.intersection(touched):
            raise ArgumentError(
                f"{self._label} writes to {touched[0]}, but {self._framework} has not been told; "
                f"add {touched[0]!r} to nv.{self._framework.lower()}_op's writes"
            )
        return set(touched)
