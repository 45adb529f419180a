"""Copies of arrays that the running device cannot reach in place.

A mirror holds the whole address range of its arrays, so strides and aliasing stay as they are.
Only the elements of written arrays are copied back.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nvdsl.core import hopper
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.libraries.adapters import ArrayInfo, at_address


@dataclass
class Mirror:
    """Arrays whose address ranges overlap, by buffer number."""

    arrays: dict[int, ArrayInfo]
    low: int
    high: int

    @property
    def padding(self) -> int:
        """Bytes to skip in an aligned allocation, so that the copy is as aligned as the arrays."""
        return self.low % hopper.TMA_ALIGNMENT

    def offset(self, number: int) -> int:
        """Where an array's first element lies in the allocation."""
        return self.padding + self.arrays[number].address - self.low

    @property
    def _device(self) -> int | None:
        return next(iter(self.arrays.values())).device

    def load(self) -> np.ndarray:
        """The bytes of the range. Those of host arrays are the arrays' own."""
        size = self.high - self.low
        if self._device is None:
            return at_address(self.low, 1, (size,), (1,))
        data = np.empty(size, np.uint8)
        driver.copy_and_wait(self._device, data.ctypes.data, self.low, size)
        return data

    def store(self, data: np.ndarray, written: set[int]) -> None:
        """Take the elements of the written arrays from `data`, a new state of the range."""
        current = self.load()
        for number in written.intersection(self.arrays):
            array = self.arrays[number]
            self._elements(current, array)[...] = self._elements(data, array)
        if self._device is not None:
            driver.copy_and_wait(self._device, self.low, current.ctypes.data, current.size)

    def _elements(self, data: np.ndarray, array: ArrayInfo) -> np.ndarray:
        size = array.dtype.itemsize
        spacing = [stride * size for stride in array.strides]
        return np.ndarray(array.shape, f"u{size}", data, array.address - self.low, spacing)


def group(arrays: Mapping[int, ArrayInfo]) -> list[Mirror]:
    """One mirror for each run of overlapping arrays. Empty arrays need none."""
    mirrors: list[Mirror] = []
    for number, array in sorted(arrays.items(), key=lambda item: item[1].span):
        if 0 in array.shape:
            continue
        low, high = array.span
        if not mirrors or low >= mirrors[-1].high:
            mirrors.append(Mirror({}, low, high))
        mirrors[-1].arrays[number] = array
        mirrors[-1].high = max(mirrors[-1].high, high)
    return mirrors
