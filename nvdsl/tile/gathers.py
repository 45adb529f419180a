"""Arrays that are indexed by fragments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from nvdsl.core.errors import TraceError
from nvdsl.lang.values.array import Array
from nvdsl.lang.values.indexing import Index
from nvdsl.lang.values.number import Operand, Operators
from nvdsl.tile.layouts import squeezed
from nvdsl.tile.regions import Region, Sizes

if TYPE_CHECKING:
    from nvdsl.tile.tensors import Tensor


class Gather(Operators[Operand, "Tensor"]):
    """`x[rows, k : k + 64]`, for a fragment `rows`: a source or a target of tile operations.

    The fragments broadcast together. Beside slices they must make a column or a row, which stands
    for one axis, where NumPy would put it.
    """

    def __init__(
        self, array: Array, keys: Sequence[Index | Tensor], fragments: dict[int, Tensor]
    ) -> None:
        if any(key is None for key in keys):
            raise TraceError(f"a gather from {array.name} cannot add an axis")
        for fragment in fragments.values():
            if not fragment.dtype.is_integer:
                raise TraceError(f"an index must hold integers, unlike {fragment!r}")
        try:
            self._common = np.broadcast_shapes(*(x.shape for x in fragments.values()))
        except ValueError:
            raise TraceError(f"the indices {[*fragments.values()]} do not broadcast") from None
        plain = [slice(None) if i in fragments else key for i, key in enumerate(keys)]
        kept = [i for i, key in enumerate(plain) if isinstance(key, slice)]
        self._whole, self._fragments = Region(array[tuple(plain)]), fragments
        first = len(self._whole.axes) - len(kept)
        self._sides = {i: first + side for side, i in enumerate(kept)}  # in `_whole`, by key
        self._order: list[int | None] = [self._sides[i] for i in kept if i not in fragments]
        if self._order:
            if len(squeezed(self._common)) > 1:
                raise TraceError(
                    f"the indices have the shape {self._common}; beside a slice they must be a "
                    "column or a row. Index the other axes by fragments too"
                )
            picks = [i for i, key in enumerate(keys) if i in fragments or i not in kept]
            are_adjacent = picks == list(range(picks[0], picks[-1] + 1))
            self._order.insert(picks[0] if are_adjacent else 0, None)
        self.name, self.dtype = array.name, array.dtype

    def __repr__(self) -> str:
        return f"<a gather from {self.name}>"

    def __bool__(self) -> bool:
        raise TraceError(f"{self!r} has no single truth value")

    @property
    def sizes(self) -> Sizes:
        if not self._order:
            return self._common
        count = max(self._common)
        return tuple(count if side is None else self._whole.sizes[side] for side in self._order)

    def fitted(self, shape: Sequence[int]) -> Region:
        """As `Region.fitted`."""
        order = self._order or [None] * len(self._common)
        if len(shape) != len(order) or any(
            side is None and size != wanted
            for side, size, wanted in zip(order, self.sizes, shape, strict=True)
        ):
            raise TraceError(f"{self!r} has the shape {self.sizes}, but the tile has {shape}")
        extents: list[int | None] = [1 if axis is None else None for axis in self._whole.axes]
        for side, wanted in zip(order, shape, strict=True):
            if side is not None:
                extents[side] = wanted
        region, indices = self._whole.fitted(extents), {}
        for key, fragment in self._fragments.items():
            if self._order:
                own = [max(fragment.shape) if side is None else 1 for side in order]
            else:
                own = [*[1] * (len(shape) - fragment.ndim), *fragment.shape]
            axis = region.axes[self._sides[key]]
            assert axis is not None
            indices[axis] = fragment.reshape(own).raw
        axes = tuple(None if side is None else region.axes[side] for side in order)
        return region.gathering(indices, axes, tuple(shape))

    def assign_to(self, destination: Array) -> None:
        self.astype(destination.dtype).assign_to(destination)

    def apply_elementwise(
        self, function: Callable[..., object], operands: Sequence[object]
    ) -> Tensor:
        return next(iter(self._fragments.values())).apply_elementwise(function, operands)
