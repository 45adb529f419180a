"""Run candidates on copies of a call's arrays, so that the caller's own stay untouched."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from nvdsl.call.interception import original
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries import mirrors
from nvdsl.runtime.libraries.adapters import ArrayInfo

_TOLERANCES = {32: 1e-3, 64: 1e-9}  # narrower floats may differ by a few last places


class Trial:
    """Copies with the originals' strides, aliasing and alignment: on the GPU, or on the host."""

    def __init__(self, arguments: Sequence[Argument], on_gpu: bool) -> None:
        self._library: Any = importlib.import_module("cupy") if on_gpu else np
        arrays = [argument for argument in arguments if isinstance(argument.value, ArrayInfo)]
        self.names = [argument.name for argument in arrays]
        self._mirrors = mirrors.group({i: original(each.value) for i, each in enumerate(arrays)})
        self._initial = [np.pad(mirror.load(), (mirror.padding, 0)) for mirror in self._mirrors]
        self._buffers = [self._library.empty(data.size, np.uint8) for data in self._initial]
        copies = self._views(self._buffers)
        in_order = (
            copies[i] if i in copies else self._library.empty(x.value.shape, x.value.dtype.numpy)
            for i, x in enumerate(arrays)
        )
        self.arguments = [
            next(in_order) if isinstance(x.value, ArrayInfo) else x.given for x in arguments
        ]

    def _views(self, buffers: Sequence[Any]) -> dict[int, Any]:
        views = {}
        for mirror, buffer in zip(self._mirrors, buffers, strict=True):
            for number, array in mirror.arrays.items():
                kind, offset = array.dtype.numpy, mirror.offset(number)
                strides = tuple(stride * kind.itemsize for stride in array.strides)
                if isinstance(buffer, np.ndarray):
                    views[number] = np.ndarray(array.shape, kind, buffer, offset, strides)
                else:
                    views[number] = type(buffer)(array.shape, kind, buffer.data + offset, strides)
        return views

    def outcome(self, run: Callable[[], None]) -> dict[int, np.ndarray]:
        """Every array after one run from the initial state."""
        for buffer, data in zip(self._buffers, self._initial, strict=True):
            buffer[...] = self._library.asarray(data)
        run()
        return self._views([getattr(buffer, "get", buffer.copy)() for buffer in self._buffers])

    def spoil_finished(self, outcome: dict[int, np.ndarray], written: set[int]) -> bool:
        """Change the outputs that already held their result, where a gap would not show."""
        spoiled = False
        for number, initial in self._views(self._initial).items():
            is_float = initial.dtype.kind not in "iub"
            if number in written and is_float and initial.tobytes() == outcome[number].tobytes():
                initial[...] = -1 - initial.astype(np.float64)
                spoiled = True
        return spoiled

    def difference(
        self, found: dict[int, np.ndarray], expected: dict[int, np.ndarray], tolerance: float | None
    ) -> str | None:
        """How two outcomes differ by more than rounding, if they do."""
        for number, wanted in expected.items():
            if found[number].tobytes() != wanted.tobytes():
                if wrong := _count_wrong(found[number], wanted, tolerance):
                    return (
                        f"{wrong:,} of the {wanted.size:,} elements of {self.names[number]} differ"
                    )
        return None


def _count_wrong(found: np.ndarray, expected: np.ndarray, tolerance: float | None) -> int:
    if expected.dtype.kind in "iub":
        return int((found != expected).sum())
    if tolerance is None:
        last_place = float(ml_dtypes.finfo(expected.dtype).eps)
        tolerance = _TOLERANCES.get(8 * expected.itemsize, 4 * last_place)
    wide = np.float64 if expected.itemsize >= 4 else np.float32
    found, expected = found.astype(wide), expected.astype(wide)
    # A sum that cancels is as uncertain as its terms, which a typical element stands for.
    finite = np.abs(expected[np.isfinite(expected)])
    typical = float(np.median(finite)) if finite.size else 0
    return int((~np.isclose(found, expected, tolerance, tolerance * typical, equal_nan=True)).sum())
