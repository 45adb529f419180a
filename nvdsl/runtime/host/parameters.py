"""A kernel's arguments as its cubin takes them."""

from __future__ import annotations

import struct

from nvdsl.core import dtypes
from nvdsl.core.program import Kernel

TENSOR_MAP, TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = "128s", 128, 64
_INTEGERS = {1: "b", 2: "h", 4: "i", 8: "q"}
_REALS = {dtypes.f32: "f", dtypes.f64: "d"}


def formats(kernel: Kernel) -> list[str]:
    """The `struct` format of each of the PTX entry's parameters. Narrow floats go as their bits."""
    index, found = _INTEGERS[kernel.index_bits // 8], []
    for each in kernel.parameters:
        if each.kind == "array":
            found += ["q", "q"] + [index] * (1 + 2 * each.rank)
        elif each.kind == "tensor_map":
            found.append(TENSOR_MAP)
        elif each.dtype is dtypes.index:
            found.append(index)
        else:
            found.append(_REALS.get(each.dtype, _INTEGERS[each.dtype.itemsize]))
    return [*found, "q"] if kernel.waits else found


def sizes(kernel: Kernel) -> list[int]:
    return list(map(struct.calcsize, formats(kernel)))


def total_bytes(kernel: Kernel) -> int:
    total = 0
    for size in sizes(kernel):
        total += -total % min(size, TENSOR_MAP_ALIGNMENT) + size
    return total
