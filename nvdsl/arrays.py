"""What a function that wraps a kernel needs to know of its arrays, whichever library made them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from nvdsl.core.dtypes import as_dtype
from nvdsl.core.errors import DeviceError
from nvdsl.runtime.host.overlaps import share_bytes
from nvdsl.runtime.libraries.adapters import Array, describe, library_of

__all__ = ["Array", "describe", "empty_like", "overlap"]


def empty_like(array: Any, shape: Sequence[int] | None = None, dtype: Any = None) -> Any:
    """A new C-contiguous array of `array`'s library, on its device.

    DLPack cannot allocate, so other libraries get a CuPy array on a GPU and a NumPy array off it.
    """
    if library_of(array) == "torch":
        own = None if dtype is None else _torch_dtype(dtype)
        return array.new_empty(array.shape if shape is None else shape, dtype=own)
    like = describe(array)
    shape = like.shape if shape is None else tuple(shape)
    element = like.dtype if dtype is None else as_dtype(dtype)
    if like.device is None:
        return np.empty(shape, element.numpy)
    try:
        cupy = importlib.import_module("cupy")
    except ImportError:
        raise DeviceError("allocating beside a DLPack array needs CuPy; install it") from None
    with cupy.cuda.Device(like.device):
        return cupy.empty(shape, element.numpy)


@cache
def _torch_dtype(like: Any) -> Any:
    return getattr(sys.modules["torch"], as_dtype(like).numpy.name)


def overlap(a: Any, b: Any) -> bool:
    """Whether two arrays, or their descriptions, share a byte.

    Interleaved views, such as two column ranges of one matrix, do not. Strides too tangled to
    decide quickly count as overlapping.
    """
    first = a if isinstance(a, Array) else describe(a)
    second = b if isinstance(b, Array) else describe(b)
    (a_low, a_high), (b_low, b_high) = first.span, second.span
    if a_high <= b_low or b_high <= a_low or first.device != second.device:
        return False
    return share_bytes(
        *((x.address, x.dtype.itemsize, x.shape, x.strides) for x in (first, second))
    )
