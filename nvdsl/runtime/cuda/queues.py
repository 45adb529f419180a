"""A CUDA stream, as the executor's `DeviceMemory`."""

from __future__ import annotations

import numpy as np

from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.driver import checked
from nvdsl.runtime.cuda.gpu import Gpu


class StreamQueue:
    """Only `read` and `wait` block the host."""

    def __init__(self, device: Gpu, stream: int) -> None:
        self._device, self._cuda, self.stream = device, device.cuda, stream
        self._handle = device.cuda.CUstream(stream)

    @property
    def is_capturing(self) -> bool:
        return bool(checked(self._cuda.cuStreamIsCapturing(self._handle), "querying the stream"))

    def allocate(self, size: int, name: str) -> int:
        status, address = self._cuda.cuMemAllocFromPoolAsync(size, self._device.pool, self._handle)
        if status:
            raise driver.failure(status, f"allocating {size:,} bytes for {name}")
        return int(address)

    def free(self, address: int) -> None:
        # This fails only after a fault, whose own exception must not be hidden.
        self._cuda.cuMemFreeAsync(address, self._handle)

    def mirror(self, address: int, data: np.ndarray, origin: int) -> None:
        result = self._cuda.cuMemcpyHtoDAsync(address, data.ctypes.data, data.size, self._handle)
        checked(result, "copying an array to the GPU")

    def read(self, address: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)
        result = self._cuda.cuMemcpyDtoHAsync(data.ctypes.data, address, size, self._handle)
        checked(result, "running the kernels")
        self.wait()
        return data

    def wait(self) -> None:
        checked(self._cuda.cuStreamSynchronize(self._handle), "running the kernels")

    def follow(self, producer: int) -> None:
        """Hold later work until the stream `producer` has done what it now has queued."""
        cuda, doing = self._cuda, "ordering two streams"
        untimed = cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        event = checked(cuda.cuEventCreate(untimed), doing)
        try:
            checked(cuda.cuEventRecord(event, cuda.CUstream(producer)), doing)
            checked(cuda.cuStreamWaitEvent(self._handle, event, 0), doing)
        finally:
            cuda.cuEventDestroy(event)

    def copy(self, target: int, source: int, size: int) -> None:
        checked(self._cuda.cuMemcpyDtoDAsync(target, source, size, self._handle), "gpu.memcpy")

    def fill(self, address: int, element: bytes, count: int) -> None:
        cuda, size = self._cuda, len(element)
        if len(set(element)) == 1:
            results = [cuda.cuMemsetD8Async(address, element[0], size * count, self._handle)]
        elif size <= 4:
            memset = cuda.cuMemsetD16Async if size == 2 else cuda.cuMemsetD32Async
            results = [memset(address, int.from_bytes(element, "little"), count, self._handle)]
        else:  # each half is one column of a matrix of words
            results = [
                cuda.cuMemsetD2D32Async(address + 4 * half, size, word, 1, count, self._handle)
                for half, word in enumerate(np.frombuffer(element, np.uint32).tolist())
            ]
        for result in results:
            checked(result, "gpu.memset")
