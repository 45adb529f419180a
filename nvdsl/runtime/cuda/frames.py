"""A kernel's argument buffer, which is filled in again for each launch that differs."""

from __future__ import annotations

import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from functools import partial

from nvdsl.core import residency
from nvdsl.core.program import TensorMap
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu, mode_names
from nvdsl.runtime.host import parameters
from nvdsl.runtime.host.lowering import LaunchSite
from nvdsl.runtime.host.routine import Values

_CONFIG_BYTES, _STREAM_AT = 56, 32  # of a CUlaunchConfig, which begins with the grid and block
_GEOMETRY = struct.Struct("<6I")
_WRONG_CONTEXT = ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_INVALID_HANDLE")
_LARGE_ARRAY_BYTE, _LARGE_ARRAY_BIT = divmod(85, 8)  # of an encoded tensor map


def _prepared(name: str, *arguments: object) -> Callable[[], int]:
    """A driver call whose integers, which are addresses or small, are converted only once."""
    converted = (c_void_p.from_param(x) if isinstance(x, int) else x for x in arguments)
    return partial(driver.entry_point(name), *converted)


def _retry(device: Gpu, call: Callable[[], int], status: int, doing: str) -> None:
    """Asking for the current context first would add a tenth to every launch."""
    if device.cuda.CUresult(status).name in _WRONG_CONTEXT:
        with driver.active(device.ordinal):
            status = call()
    if status:
        raise driver.failure(device.cuda.CUresult(status), doing)


class _MapSlot:
    """A tensor map among the arguments, and what the driver's encoder is told of it."""

    def __init__(self, device: Gpu, fixed: TensorMap) -> None:
        self.values: Sequence[int] = ()
        self._device, self._name = device, fixed.view.name
        memory = bytearray(parameters.TENSOR_MAP_BYTES + parameters.TENSOR_MAP_ALIGNMENT)
        padding = -ctypes.addressof(ctypes.c_char.from_buffer(memory))
        padding %= parameters.TENSOR_MAP_ALIGNMENT
        self._flags = ctypes.c_uint8.from_buffer(memory, padding + _LARGE_ARRAY_BYTE)
        self.address = ctypes.addressof(self._flags) - _LARGE_ARRAY_BYTE

        rank = len(fixed.view.shape)
        layout_words, window_words = rank + max(rank - 1, 1), 3 * rank - 4 if fixed.im2col else 0
        packing = struct.Struct(f"<qq{layout_words}q{window_words}i")
        told = ctypes.create_string_buffer(packing.size)
        self._pack = partial(packing.pack_into, told, 0)
        shape = ctypes.addressof(told) + 16
        element, *modes = (
            int(getattr(getattr(device.cuda, kind), name))
            for kind, name in mode_names(fixed).items()
        )
        array = self.address, element, rank, c_void_p.from_buffer(told, 8), shape, shape + 8 * rank
        if fixed.im2col:
            lower, corner = shape + 8 * layout_words, 4 * (rank - 2)
            window = lower, lower + corner, *fixed.box[::-1], lower + 2 * corner
            self._encode = _prepared("cuTensorMapEncodeIm2col", *array, *window, *modes)
        else:
            self._box = [(ctypes.c_uint32 * 5)(*each) for each in (fixed.box[::-1], [1] * 5)]
            box = map(ctypes.addressof, self._box)
            self._encode = _prepared("cuTensorMapEncodeTiled", *array, *box, *modes)

    def fill(self, values: Sequence[int]) -> None:
        self.values = ()
        self._pack(*values)
        if status := self._encode():
            _retry(self._device, self._encode, status, f"encoding the tensor map of {self._name}")
        # Drivers up to CUDA 13.1 set a bit that is right only for arrays of 128 KiB or more.
        if values[0] and self._device.driver_version <= 13_010:
            self._flags.value &= ~(1 << _LARGE_ARRAY_BIT)
        self.values = values


class Frame:
    """`start()` launches with the `values` and on the `stream` that `fill` was last given."""

    def __init__(self, device: Gpu, site: LaunchSite, function: object) -> None:
        self.kernel, self._device, self._function = site.kernel, device, function
        self._maps = [_MapSlot(device, x) for x in site.arguments if isinstance(x, TensorMap)]
        formats = parameters.formats(site.kernel)
        numbers = [each for each in formats if each != parameters.TENSOR_MAP]
        packing = struct.Struct("<" + "".join(numbers))
        memory = ctypes.create_string_buffer(packing.size + 1)
        self._pack = partial(packing.pack_into, memory, 0)
        starts = itertools.accumulate(
            map(struct.calcsize, numbers), initial=ctypes.addressof(memory)
        )
        maps = (slot.address for slot in self._maps)
        pointers = [next(maps if each == parameters.TENSOR_MAP else starts) for each in formats]
        self._pointers = (ctypes.c_uint64 * (len(pointers) + 1))(*pointers)

        self._config = device.launch_config(site.kernel)
        config = (ctypes.c_char * _CONFIG_BYTES).from_address(self._config.getPtr())
        self._pack_geometry = partial(_GEOMETRY.pack_into, config, 0)
        self._stream = ctypes.c_uint64.from_buffer(config, _STREAM_AT)
        addresses = ctypes.addressof(config), int(function), ctypes.addressof(self._pointers)  # type: ignore[call-overload]
        self.start = _prepared("cuLaunchKernelEx", *addresses, None)
        self._resident: dict[Sequence[int], int] = {}  # blocks, by their shape

    def fill(self, values: Values, stream: int) -> None:
        self._pack_geometry(*values[0])
        self._pack(*values[1])
        if self._maps:
            for position, slot in enumerate(self._maps, 2):
                if values[position] != slot.values:
                    slot.fill(values[position])
        self._stream.value = stream

    def failed(self, status: int) -> None:
        _retry(self._device, self.start, status, f"launching {self.kernel.name}")

    def require_resident(self, values: Values) -> None:
        """For a cooperative launch. The driver would refuse it only after the steps before it."""
        (x, y, z), block = values[0][:3], values[0][3:]
        if block not in self._resident:
            with driver.active(self._device.ordinal):
                resident = self._device.resident_blocks(self.kernel, self._function, block)
            self._resident[block] = resident
        if math.prod((x, y, z)) > self._resident[block]:
            raise residency.too_large(self.kernel, (x, y, z), self._resident[block])
