"""The user's function on the accumulator, and the extra arrays that it reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nvdsl.compose.elements import Integer, call_elementwise
from nvdsl.lang.fragment import Fragment

# Whether an extra varies along the result's rows, and along its columns. None: it is a number.
Spans = tuple[bool, bool] | None


@dataclass(frozen=True)
class Epilogue:
    """`function(tile, *extras)`. With `swap`, the kernel's tiles are the result's transposes."""

    function: Callable[..., Any] | None
    extras: Sequence[Any]
    spans: Sequence[Spans]
    swap: bool
    shape: Sequence[Integer] = ()  # the result's, for the function

    def _read(self, extra: Any, spans: Any, layout: Any, at: tuple[Any, Any]) -> Any:
        if self.swap:
            layout, at = layout.transposed(), at[::-1]
        for axis in (0, 1):
            layout = layout if spans[axis] else layout.reduced(axis)
        matrix = extra[(None,) * (2 - extra.ndim) + (...,)]
        return Fragment.load(layout, matrix, at=[at[i] if spans[i] else 0 for i in (0, 1)])

    def start(self, layout: Any, at: tuple[Any, Any]) -> list[Any]:
        """Load the rows and columns among the extras, so that they arrive during the multiply."""
        return [
            self._read(extra, spans, layout, at) if spans and not all(spans) else None
            for extra, spans in zip(self.extras, self.spans, strict=True)
        ]

    def apply(self, tile: Any, early: list[Any], at: tuple[Any, Any], columns: slice) -> Any:
        """The result for some columns of the tile that starts at `at`."""
        piece = tile[:, columns]
        if self.function is None:
            return piece
        arguments, corner = [], (at[0], at[1] + columns.start)
        for extra, spans, loaded in zip(self.extras, self.spans, early, strict=True):
            if spans is None:
                arguments.append(extra)
            elif loaded is None:
                arguments.append(self._read(extra, spans, piece.layout, corner))
            elif spans[0 if self.swap else 1]:
                arguments.append(loaded[columns, :] if self.swap else loaded[:, columns])
            else:
                arguments.append(loaded)
        if self.swap:
            return call_elementwise(self.function, piece.T, arguments, corner[::-1], self.shape).T
        return call_elementwise(self.function, piece, arguments, corner, self.shape)
