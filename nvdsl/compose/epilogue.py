"""A function of a result's elements, applied tile by tile, and the arrays that it reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nvdsl.compose.elements import Varies, call_elementwise
from nvdsl.core.errors import TraceError
from nvdsl.core.layouts import Layout
from nvdsl.lang.fragment import Fragment
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.number import Integer, Scalar

Corner = Sequence[Integer]


@dataclass(frozen=True)
class Epilogue:
    """`function(tile, *extras)` for a result of `shape`, of which a kernel computes matrices.

    An extra is a number, or an array with the kernel's axes, `[*batch, rows, columns]`. Its entry
    in `varies` is then None, or says along which of the result's axes it is no broadcast. `axes`
    has the kernel's axis, counted from the end, in which each of the result's lies: by default its
    own. With `transposed`, tiles and corners have their last two axes swapped. `outer` holds the
    first batch indices, if corners lack them.
    """

    function: Callable[..., object] | None = None
    shape: Sequence[Integer] = ()
    extras: Sequence[Array | Scalar] = ()
    varies: Sequence[Varies | None] = ()
    axes: Sequence[int] | None = None
    transposed: bool = False
    outer: Corner = ()

    def __post_init__(self) -> None:
        ranks = [len(self.shape) if isinstance(x, Array) else None for x in self.extras]
        if ranks != [None if each is None else len(each) for each in self.varies]:
            raise TraceError(
                f"varies is {self.varies}; it takes None for each number among the extras, "
                f"and {len(self.shape)} bools for each array"
            )

    @property
    def _axes(self) -> Sequence[int]:
        return range(-len(self.shape), 0) if self.axes is None else self.axes

    def _spans(self, varies: Varies, axis: int) -> bool:
        return any(does for does, own in zip(varies, self._axes, strict=True) if own == axis)

    def _upright(self, at: Corner) -> Corner:
        return (*self.outer, *at[:-2], *(at[:-3:-1] if self.transposed else at[-2:]))

    def _read(self, extra: Array | Scalar, varies: Varies, layout: Layout, at: Corner) -> Fragment:
        assert isinstance(extra, Array)
        for axis in (0, 1):
            layout = layout if self._spans(varies, axis - 2) else layout.reduced(axis)
        if extra.ndim != len(at):
            raise TraceError(
                f"{extra!r} must have {len(at)} axes, as a corner has; add some by None"
            )
        at = [at[axis] if self._spans(varies, axis) else 0 for axis in range(-len(at), 0)]
        return Fragment.load(layout, extra[(*at[:-2], ...)], at=at[-2:])

    def start(self, layout: Layout, at: Corner) -> list[Fragment | None]:
        """Load the rows and columns among the extras, so that they arrive during the multiply."""
        layout = layout.transposed() if self.transposed else layout
        return [
            None
            if varies is None or (self._spans(varies, -2) and self._spans(varies, -1))
            else self._read(extra, varies, layout, self._upright(at))
            for extra, varies in zip(self.extras, self.varies, strict=True)
        ]

    def apply(
        self,
        tile: Fragment,
        at: Corner,
        early: Sequence[Fragment | None] | None = None,
        columns: slice = slice(0, None),
        given: Mapping[int, Fragment] | None = None,
    ) -> Fragment:
        """The result for some `columns` of the tile at `at`. `early` is what `start` returned.

        `given` has those columns of any extras that the caller has loaded, by their indices.
        """
        subtile = tile[:, columns]
        if self.function is None:
            return subtile
        early = self.start(tile.layout, at) if early is None else early
        subtile = subtile.T if self.transposed else subtile
        corner, arguments = self._upright((*at[:-1], at[-1] + columns.start)), []
        each_extra = zip(self.extras, self.varies, early, strict=True)
        for index, (extra, varies, loaded) in enumerate(each_extra):
            if given and index in given:
                loaded = given[index].T if self.transposed else given[index]
            elif varies is not None and loaded is None:
                loaded = self._read(extra, varies, subtile.layout, corner)
            elif varies and loaded is not None and self._spans(varies, -1 - self.transposed):
                loaded = loaded[columns, :] if self.transposed else loaded[:, columns]
            arguments.append((extra if loaded is None else loaded, varies or ()))
        result = call_elementwise(self.function, subtile, arguments, corner, self.shape, self._axes)
        return result.T if self.transposed else result
