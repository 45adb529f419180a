"""The two devices, as the executor sees them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nvdsl.compiler.binary import count_registers
from nvdsl.core.errors import DeviceError
from nvdsl.core.program import Launch
from nvdsl.runtime.cuda import waits
from nvdsl.runtime.cuda.driver import checked
from nvdsl.runtime.cuda.gpu import Gpu, ReadyLaunch
from nvdsl.runtime.host import parameters
from nvdsl.runtime.host.plan import placed
from nvdsl.runtime.libraries.adapters import Array
from nvdsl.runtime.memo import Memo


def new_simulator() -> Any:
    from nvdsl.sim import Simulator  # a process that has a GPU need not pay for this import

    return Simulator(count_registers)


class SimulatorQueue:
    """A new simulator, which lives for one call."""

    launches = 0  # in this process, so that `nvdsl check` can tell if it checked anything

    def __init__(self) -> None:
        self._simulator = new_simulator()

    def reaches(self, array: Array) -> bool:
        return False

    def allocate(self, size: int, name: str) -> int:
        return self._simulator.allocate(size, name)

    def free(self, address: int) -> None:
        self._simulator.free(address)

    def write(self, address: int, data: np.ndarray) -> None:
        self._simulator.write(address, data)

    def read(self, address: int, size: int) -> np.ndarray:
        return self._simulator.read(address, size)

    def copy(self, target: int, source: int, size: int) -> None:
        self._simulator.copy(target, source, size)

    def fill(self, address: int, element: bytes, count: int) -> None:
        self.write(address, np.frombuffer(element * count, np.uint8))

    def launch(self, launch: Launch, addresses: tuple[int, ...]) -> None:
        SimulatorQueue.launches += 1
        self._simulator.launch(placed(launch, addresses))


class StreamQueue:
    """A CUDA stream. Only `read`, `wait` and a launch with bounded waits block the host.

    `functions` holds the loaded kernels by their source. `ready` may keep one plan's launches.
    """

    def __init__(
        self, device: Gpu, stream: int, functions: Mapping[str, Any], ready: Memo[ReadyLaunch]
    ) -> None:
        self._device, self._cuda, self._functions = device, device.cuda, functions
        self._stream, self._ready = stream, ready
        self._handle = device.cuda.CUstream(stream)

    def reaches(self, array: Array) -> bool:
        return array.device is not None

    @property
    def is_capturing(self) -> bool:
        return bool(checked(self._cuda.cuStreamIsCapturing(self._handle), "querying the stream"))

    def allocate(self, size: int, name: str) -> int:
        if size >= 1 << 62:
            raise DeviceError(f"{name} needs {size:,} bytes, which no GPU has")
        result = self._cuda.cuMemAllocFromPoolAsync(size, self._device.pool, self._handle)
        return int(checked(result, f"allocating {size:,} bytes for {name}"))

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

    def prepare(self, launch: Launch, addresses: tuple[int, ...], *extra: bytes) -> ReadyLaunch:
        function = self._functions[launch.kernel.source]
        return ReadyLaunch(self._device, function, placed(launch, addresses), *extra)

    def launch(self, launch: Launch, addresses: tuple[int, ...]) -> None:
        if not launch.kernel.waits:
            key = id(launch), addresses
            ready = self._ready.get(key) or self._ready.keep(key, self.prepare(launch, addresses))
            self._start(ready)
            return
        record = self.allocate(waits.RECORD_BYTES, "the record of bounded waits")
        try:
            self.fill(record, b"\0", waits.RECORD_BYTES)
            pointer = record.to_bytes(parameters.POINTER_BYTES, "little")
            self._start(self.prepare(launch, addresses, pointer))
            waits.check_record(launch.kernel, self.read(record, waits.RECORD_BYTES))
        finally:
            self.free(record)

    def _start(self, ready: ReadyLaunch) -> None:
        start = ready.on(self._stream)
        start.check(start.call())
