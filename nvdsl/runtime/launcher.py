"""The one way in which steps reach a GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence

from nvdsl.core.errors import DeviceError, Error
from nvdsl.runtime.cuda import driver, waits
from nvdsl.runtime.cuda.frames import Frame
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.executor import store
from nvdsl.runtime.host.routine import Effects, Numbers, Routine, Values
from nvdsl.runtime.queues import StreamQueue

# Takes what gives the stream, a call's numbers, and the effects that the caller has prepared for.
Launch = Callable[[Callable[[], int], Numbers, Effects | None], bool]


class _Queued:
    """A step that is more than a launch, in the form of a `Frame`."""

    def __init__(self, device: Gpu, run: Callable[[StreamQueue, Values], None]) -> None:
        self._device, self._run = device, run
        self.values: Values = ()
        self.stream = 0

    def fill(self, values: Values, stream: int) -> None:
        self.values, self.stream = values, stream

    def start(self) -> None:
        with driver.active(self._device.ordinal):
            self._run(StreamQueue(self._device, self.stream), self.values)


def _with_bounded_waits(device: Gpu, frame: Frame) -> _Queued:
    def run(queue: StreamQueue, values: Values) -> None:
        if queue.is_capturing:
            raise DeviceError("NVDSL_BOUNDED_WAITS=1 cannot be used in a CUDA graph")
        record = queue.allocate(waits.RECORD_BYTES, "the record of bounded waits")
        try:
            queue.fill(record, b"\0", waits.RECORD_BYTES)
            frame.fill((values[0], (*values[1], record), *values[2:]), queue.stream)
            if status := frame.start():
                frame.failed(status)
            waits.check_record(frame.kernel, queue.read(record, waits.RECORD_BYTES))
        finally:
            queue.free(record)

    return _Queued(device, run)


def launcher(device: Gpu, routine: Routine, functions: Mapping[str, object]) -> Launch:
    """A function that checks a call's limits and queues its steps, from buffers of its own.

    `functions` has the loaded kernels by their source. Given effects, the result returns False,
    with nothing queued, for a call that has other effects or breaks a limit. Given None, it raises.
    """
    frames = [Frame(device, site, functions[site.kernel.source]) for site in routine.lowered.sites]
    sites = [_with_bounded_waits(device, each) if each.kernel.waits else each for each in frames]
    sites.append(_Queued(device, store))
    cooperative = {x: f for x, f in zip(sites, frames, strict=False) if f.kernel.cooperative}
    has_scratch = routine.lowered.buffers > routine.lowered.arrays
    evaluate, lock = routine.evaluate, threading.Lock()
    latest: Numbers | None = None
    steps: Sequence[tuple[Frame, Values]] = ()
    effects: object = None

    def launch(
        current_stream: Callable[[], int],
        numbers: Numbers,
        expected: Effects | None,
        allocate: Callable[[int, str], int] | None = None,
    ) -> bool:
        nonlocal latest, steps, effects
        stream = current_stream()
        with lock:
            if numbers != latest or allocate:
                latest = None
                try:
                    steps, effects = evaluate(allocate, sites, *numbers)
                    for frame, values in steps if cooperative else ():
                        if frame in cooperative:
                            cooperative[frame].require_resident(values)
                except Error:
                    if expected is None:
                        raise
                    return False
                latest = numbers
            if expected is not None and effects != expected:
                return False
            for frame, values in steps:
                if values is not frame.values or stream != frame.stream:
                    frame.fill(values, stream)
                if status := frame.start():
                    frame.failed(status)
        return True

    def launch_with_scratch(
        current_stream: Callable[[], int], numbers: Numbers, expected: Effects | None
    ) -> bool:
        with driver.active(device.ordinal), StreamQueue(device, current_stream()) as queue:
            return launch(current_stream, numbers, expected, queue.borrow)

    return launch_with_scratch if has_scratch else launch
