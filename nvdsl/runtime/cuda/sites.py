"""A kernel's launch, made ready in a buffer of its own, which any thread may start any time."""

from __future__ import annotations

import ctypes
import math
import struct
import threading
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_void_p
from functools import lru_cache, partial

from nvdsl.core import residency
from nvdsl.core.program import TensorMap
from nvdsl.runtime.cuda import capture, driver
from nvdsl.runtime.cuda.gpu import Gpu, mode_names
from nvdsl.runtime.host import parameters
from nvdsl.runtime.host.lowering import LaunchSite

# Queues some work and gives True, or else queues nothing and gives False.
Start = Callable[[], bool]

_CONFIG = struct.Struct("<7I4xQQI4x")  # a CUlaunchConfig
# A buffer has the driver's `extra` list and the size of the parameters, and then those.
_HEAD, _SIZE_AT, _PARAMETERS_AT = "<5QQ", 40, 48
_END, _BUFFER_POINTER, _BUFFER_SIZE = range(3)  # CU_LAUNCH_PARAM_*
_FLAG = struct.Struct("<I4xi60x")  # a CUlaunchAttribute
_EARLY_LAUNCH, _COOPERATIVE = 6, 2  # CU_LAUNCH_ATTRIBUTE_*
_WRONG_CONTEXT = ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_INVALID_HANDLE")
_LARGE_ARRAY_BYTE, _LARGE_ARRAY_BIT = divmod(85, 8)  # of an encoded tensor map
_MAPS_KEPT = 4096


def _retry(device: Gpu, call: Callable[[], int], status: int, doing: str) -> None:
    """Asking for the current context first would add a tenth to every launch."""
    if device.cuda.CUresult(status).name in _WRONG_CONTEXT:
        with driver.active(device.ordinal):
            status = call()
    if status:
        raise driver.failure(device.cuda.CUresult(status), doing)


class _MapEncoder:
    """The driver's encoder for one tensor map, with its arguments converted only once."""

    def __init__(self, device: Gpu, fixed: TensorMap) -> None:
        self._device, self._name, self._lock = device, fixed.view.name, threading.Lock()
        size, boundary = parameters.TENSOR_MAP_BYTES, parameters.TENSOR_MAP_ALIGNMENT
        memory = ctypes.create_string_buffer(size + boundary)
        self._encoded = (ctypes.c_uint8 * size).from_buffer(memory, -addressof(memory) % boundary)

        rank = len(fixed.view.shape)
        layout_words, window_words = rank + max(rank - 1, 1), 3 * rank - 4 if fixed.im2col else 0
        packing = struct.Struct(f"<q{layout_words}q{window_words}i")
        told = ctypes.create_string_buffer(packing.size)
        self._pack = partial(packing.pack_into, told, 0)
        element, *modes = (
            int(getattr(getattr(device.cuda, kind), name))
            for kind, name in mode_names(fixed).items()
        )
        array = c_void_p.from_buffer(told), byref(told, 8), byref(told, 8 + 8 * rank)
        box: Sequence[object]
        if fixed.im2col:
            lower, upper, steps = (
                byref(told, 8 + 8 * layout_words + 4 * (rank - 2) * part) for part in range(3)
            )
            box = lower, upper, *fixed.box[::-1], steps
        else:
            box = [byref((ctypes.c_uint32 * 5)(*each)) for each in (fixed.box[::-1], [1] * 5)]
        encode = driver.entry_point("cuTensorMapEncode" + ("Im2col" if fixed.im2col else "Tiled"))
        self._encode = partial(encode, byref(self._encoded), element, rank, *array, *box, *modes)

    def encode(self, is_small: int, *numbers: int) -> bytes:
        with self._lock:
            self._pack(*numbers)
            if status := self._encode():
                doing = f"encoding the tensor map of {self._name}"
                _retry(self._device, self._encode, status, doing)
            # Drivers up to CUDA 13.1 set a bit that is right only for arrays of 128 KiB or more.
            if is_small and self._device.driver_version <= 13_010:
                self._encoded[_LARGE_ARRAY_BYTE] &= ~(1 << _LARGE_ARRAY_BIT)
            return bytes(self._encoded)


_encoded_map = lru_cache(_MAPS_KEPT)(_MapEncoder.encode)


class Site:
    """One launch op of a host function, on one GPU."""

    def __init__(self, device: Gpu, site: LaunchSite, function: object) -> None:
        kernel = site.kernel
        self.kernel, self._device, self._function = kernel, device, function
        formats = parameters.formats(kernel)
        places = [i for i, each in enumerate(formats) if each == parameters.TENSOR_MAP]
        maps = [_MapEncoder(device, x) for x in site.arguments if isinstance(x, TensorMap)]
        self._maps = [*zip(places, maps, strict=True)]

        with driver.active(device.ordinal):
            offsets = device.offsets(function, len(formats))
        layout, self._size = _HEAD, 0
        for offset, each in zip(offsets, formats, strict=True):
            layout += f"{offset - self._size}x{each}"
            self._size = offset + struct.calcsize(each)
        self._pack = struct.Struct(layout).pack_into
        self._new_buffer = ctypes.c_char * (_PARAMETERS_AT + self._size)

        wanted = {_COOPERATIVE: kernel.cooperative, _EARLY_LAUNCH: kernel.early_launch}
        flags = [_FLAG.pack(flag, 1) for flag, is_set in wanted.items() if is_set]
        self._flags = ctypes.create_string_buffer(b"".join(flags))
        self._attributes = addressof(self._flags), len(flags)
        self._without_early = addressof(self._flags), int(kernel.cooperative)
        self._handle = c_void_p.from_param(int(function))  # type: ignore[call-overload]
        self._launch = driver.entry_point("cuLaunchKernelEx")
        self._resident: dict[Sequence[int], int] = {}  # blocks, by their shape

    def prepare(self, stream: int, geometry: Sequence[int], arguments: list[object]) -> Start:
        """`geometry` is the grid and the block. Tensor maps among `arguments` get encoded."""
        if self.kernel.cooperative:
            self.require_resident(*geometry)
        for place, encoder in self._maps:
            arguments[place] = _encoded_map(encoder, *arguments[place])  # type: ignore[misc]
        buffer = self._new_buffer()
        at = addressof(buffer)
        extra = _BUFFER_POINTER, at + _PARAMETERS_AT, _BUFFER_SIZE, at + _SIZE_AT, _END, self._size
        self._pack(buffer, 0, *extra, *arguments)
        config = _CONFIG.pack(*geometry, self.kernel.shared_bytes, stream, *self._attributes)
        listed = byref(buffer) if arguments else None
        launch = partial(self._launch, config, self._handle, None, listed)
        if stream and self.kernel.early_launch:  # the default stream cannot be captured
            plain = _CONFIG.pack(*geometry, self.kernel.shared_bytes, stream, *self._without_early)
            launch = partial(self._launch_either, stream, config, plain, listed)

        def start() -> bool:
            if status := launch():
                _retry(self._device, launch, status, f"launching {self.kernel.name}")
            return True

        return start

    def _launch_either(self, stream: int, early: bytes, plain: bytes, listed: object) -> int:
        config = plain if capture.cannot_start_early(self._device, stream) else early
        return self._launch(config, self._handle, None, listed)

    def require_resident(self, x: int, y: int, z: int, *block: int) -> None:
        """For a cooperative launch. The driver would refuse it only after the steps before it."""
        if block not in self._resident:
            with driver.active(self._device.ordinal):
                resident = self._device.resident_blocks(self.kernel, self._function, block)
            self._resident[block] = resident
        if math.prod((x, y, z)) > self._resident[block]:
            raise residency.too_large(self.kernel, (x, y, z), self._resident[block])
