"""The arithmetic of atomic read-modify-writes."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from nvdsl.sim.memory.spaces import Memory
from nvdsl.sim.values import NDArray

Combine = Callable[..., NDArray]


def _flushed(x: NDArray) -> NDArray:
    return np.where(np.abs(x) < np.finfo(x.dtype).smallest_normal, np.copysign(0, x), x)


def _add_flushing(old: NDArray, new: NDArray) -> NDArray:
    return _flushed(_flushed(old) + _flushed(new))


def swap(old: NDArray, expected: NDArray, new: NDArray) -> NDArray:
    return np.where(old == expected, new, old)


def apply(memory: Memory, addresses: NDArray, combine: Combine, *operands: NDArray) -> NDArray:
    """Set each cell to `combine(cell, *operands)`, lane after lane. Return what each lane saw."""
    dtype = operands[0].dtype
    cells, index = memory.bytes.view(dtype), (addresses - memory.start) // dtype.itemsize
    if combine is operator.add and dtype == np.float32 and memory.rank is None:
        combine = _add_flushing  # L2's adder has no subnormals
    seen = np.empty(len(index), dtype)
    order = np.argsort(index, kind="stable")
    place_in_queue = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    for place in range(place_in_queue.max() + 1):
        lanes = order[place_in_queue == place]
        seen[lanes] = old = cells[index[lanes]]
        cells[index[lanes]] = combine(old, *(operand[lanes] for operand in operands))
    return seen
