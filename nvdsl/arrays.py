"""What a function that wraps a kernel needs to know of its arrays, whichever library made them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np

from nvdsl.core.dtypes import DType, DTypeLike, as_dtype
from nvdsl.core.errors import DeviceError
from nvdsl.runtime.host.overlaps import share_bytes
from nvdsl.runtime.libraries.adapters import ArrayInfo, describe, library_of_class

__all__ = ["Array", "describe", "empty_like", "overlap"]

A = TypeVar("A")
Array = ArrayInfo


def empty_like(array: A, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None) -> A:
    """A new C-contiguous array of `array`'s library, on its device.

    Other libraries get a CuPy array on a GPU and a NumPy array off it.
    """
    given: Any = array
    if library_of_class(type(array)) in ("torch", "described"):  # a description refuses
        extents = given.shape if shape is None else shape
        if dtype is None:  # torch parses `size` by keyword a microsecond sooner
            return given.new_empty(size=extents)
        return given.new_empty(size=extents, dtype=_torch_dtype(as_dtype(dtype)))
    like = describe(array)
    element = like.dtype if dtype is None else as_dtype(dtype)
    layout = like.shape if shape is None else tuple(shape), element.numpy
    if like.device is None:
        return cast(A, np.empty(*layout))
    try:
        cupy = sys.modules.get("cupy") or importlib.import_module("cupy")
    except ImportError:
        raise DeviceError("allocating beside this array needs CuPy; install it") from None
    if like.device == cupy.cuda.runtime.getDevice():
        return cupy.ndarray(*layout)
    with cupy.cuda.Device(like.device):
        return cupy.ndarray(*layout)


@cache
def _torch_dtype(dtype: DType) -> object:
    return getattr(sys.modules["torch"], dtype.numpy.name)


def overlap(a: object, b: object) -> bool:
    """Whether two arrays, or their descriptions, share a byte.

    Interleaved views, such as two column ranges of one matrix, do not. Strides too tangled to
    decide quickly count as overlapping.
    """
    first = a if isinstance(a, ArrayInfo) else describe(a)
    second = b if isinstance(b, ArrayInfo) else describe(b)
    (a_low, a_high), (b_low, b_high) = first.span, second.span
    # With `|`, a binding's test holds whichever of the two lies first.
    if (a_high <= b_low) | (b_high <= a_low) or first.device != second.device:
        return False
    return share_bytes(
        *((x.address, x.dtype.itemsize, x.shape, x.strides) for x in (first, second))
    )
