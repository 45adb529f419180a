"""The two devices, as the executor sees them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nvdsl.compiler.binary import count_registers
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.driver import checked
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.executor import Queue, store
from nvdsl.runtime.host.routine import Numbers, Routine, as_launch
from nvdsl.runtime.libraries.adapters import ArrayInfo
from nvdsl.runtime.libraries.mirrors import Mirror

if TYPE_CHECKING:
    from nvdsl.sim import Stream


class SimulatorQueue(Queue):
    """A new simulator, which lives for one call."""

    launches = 0  # in this process, so that `nvdsl check` can tell if it checked anything

    def __init__(self, stream: Stream) -> None:
        from nvdsl.sim import Simulator  # a process that has a GPU need not pay for this import

        self._simulator = Simulator(count_registers, stream)
        self.mirrors: list[Mirror] = []

    def reaches(self, array: ArrayInfo) -> bool:
        return False

    def allocate(self, size: int, name: str) -> int:
        return self._simulator.allocate(size, name)

    def free(self, address: int) -> None:
        self._simulator.free(address)

    def write(self, address: int, data: np.ndarray) -> None:
        self._simulator.write(address, data)

    def upload(self, address: int, mirror: Mirror) -> None:
        self._simulator.mirror(address, mirror.load(), mirror.low)
        self.mirrors.append(mirror)

    def read(self, address: int, size: int) -> np.ndarray:
        return self._simulator.read(address, size)

    def copy(self, target: int, source: int, size: int) -> None:
        self._simulator.copy(target, source, size)

    def fill(self, address: int, element: bytes, count: int) -> None:
        self.write(address, np.frombuffer(element * count, np.uint8))

    def run(self, routine: Routine, numbers: Numbers) -> None:
        steps, _ = routine.evaluate(self.borrow, [*routine.lowered.sites, None], *numbers)
        for site, values in steps:
            if site is None:
                store(self, values)
            else:
                SimulatorQueue.launches += 1
                self._simulator.launch(as_launch(site, values))


class StreamQueue(Queue):
    """A CUDA stream. Only `read` and `wait` block the host."""

    def __init__(self, device: Gpu, stream: int) -> None:
        self._device, self._cuda, self.stream = device, device.cuda, stream
        self._handle = device.cuda.CUstream(stream)

    def reaches(self, array: ArrayInfo) -> bool:
        return array.device is not None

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

    def write(self, address: int, data: np.ndarray) -> None:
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
