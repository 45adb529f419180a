"""A kernel's arguments as the bytes that its cubin takes."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from nvdsl.core import dtypes
from nvdsl.core.program import Kernel, Launch, Parameter, TensorMap, View
from nvdsl.runtime.host import scalars

POINTER_BYTES = 8
TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64


def _sizes_of(parameter: Parameter, index_bytes: int) -> list[int]:
    if parameter.kind == "array":
        return [POINTER_BYTES] * 2 + [index_bytes] * (1 + 2 * parameter.rank)
    if parameter.kind == "tensor_map":
        return [TENSOR_MAP_BYTES]
    return [index_bytes if parameter.dtype is dtypes.index else parameter.dtype.itemsize]


def sizes(kernel: Kernel) -> list[int]:
    """The size of each of the PTX entry's parameters."""
    found = [n for each in kernel.parameters for n in _sizes_of(each, kernel.index_bits // 8)]
    return found + [POINTER_BYTES] * bool(kernel.waits)


def packed_starts(kernel: Kernel) -> list[int]:
    """Where each `Parameter` begins once the pieces from `pack` are joined."""
    lengths = (sum(_sizes_of(each, kernel.index_bits // 8)) for each in kernel.parameters)
    return list(itertools.accumulate(lengths, initial=0))[:-1]


def total_bytes(kernel: Kernel) -> int:
    total = 0
    for size in sizes(kernel):
        total += -total % min(size, TENSOR_MAP_ALIGNMENT) + size
    return total


def pack(launch: Launch, encode: Callable[[TensorMap], bytes]) -> list[bytes]:
    """The value of each of the PTX entry's parameters, except a bounded wait's fault record."""
    width = launch.kernel.index_bits // 8
    mask = (1 << 8 * width) - 1
    packed = []
    for parameter, value in zip(launch.kernel.parameters, launch.arguments, strict=True):
        if isinstance(value, View):
            packed += [value.base.to_bytes(POINTER_BYTES, "little")] * 2
            numbers = (value.offset, *value.shape, *value.strides)
            packed += [(number & mask).to_bytes(width, "little") for number in numbers]
        elif isinstance(value, TensorMap):
            packed.append(encode(value))
        else:
            data = scalars.to_bytes(value, parameter.dtype)
            packed.append(data[:width] if parameter.dtype is dtypes.index else data)
    return packed
