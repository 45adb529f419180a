"""The library kernels' traces on disk, which spare a new process the tracing.

Only nvdsl's own code qualifies, since the cache's keys cover its source. A user's function may read
anything, so it is traced in each process, and so is a library kernel that is given one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import NamedTuple, TypeGuard

from nvdsl.call.keys import constant_key
from nvdsl.compiler import cache
from nvdsl.core import simulations
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import KERNELS_DIR
from nvdsl.runtime.cuda.gpu import Gpu

_SPELLED_IN_FULL = (int, bool, str, bytes, type(None), DType)  # by their repr
_PLAIN_CLASSES = (*_SPELLED_IN_FULL, float, tuple, list, dict, type)


class Traced(NamedTuple):
    bytecode: bytes
    reads_alignment: bool


def load_or_trace(
    function: object, inputs: object, device: Gpu | None, trace: Callable[[], Traced]
) -> Traced:
    """What `trace` returns. `inputs` are all that it can learn of the call."""
    if not _is_library(function) or not _is_plain(key := constant_key(inputs)):
        return trace()
    # A trace holds its source's path, and how many clusters fit, which varies from card to card.
    name = function.__code__.co_filename, function.__qualname__
    card = device and (device.uuid, device.multiprocessors)
    once = functools.cache(trace)
    stored = Traced(*cache.cached((name, key, card, sys.flags.optimize), once))
    # The simulator needs the Python functions of `nv.asm`, which only tracing gives it.
    if device is None and simulations.ATTRIBUTE.encode() in stored.bytecode:
        return once()
    return stored


def _is_library(function: object) -> TypeGuard[FunctionType]:
    return (
        isinstance(function, FunctionType)
        and function.__code__.co_filename.startswith(KERNELS_DIR)
        and function.__closure__ is None
    )


def _is_plain(key: object) -> bool:
    """Whether a `constant_key` means the same in every process."""
    if type(key) is tuple:
        return all(map(_is_plain, key))
    if isinstance(key, type):
        return key in _PLAIN_CLASSES or key.__module__.startswith("nvdsl.")
    return type(key) in _SPELLED_IN_FULL
