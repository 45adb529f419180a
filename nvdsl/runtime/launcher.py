"""The one way in which steps reach a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial

from nvdsl.core.errors import DeviceError, Error
from nvdsl.runtime.cuda import driver, waits
from nvdsl.runtime.cuda.frames import Frame
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.executor import store
from nvdsl.runtime.host.routine import Effects, Numbers, Routine, Values
from nvdsl.runtime.queues import StreamQueue

# Takes what gives the stream, a call's numbers, and the effects that the caller has prepared for.
# It returns False, with nothing queued, for a call that has other effects or breaks a limit.
# Given None for the effects, it raises instead.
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


class Launcher:
    """Checks a call's limits and queues its steps, from argument buffers of its own.

    `functions` has the loaded kernels by their source.
    """

    def __init__(self, device: Gpu, routine: Routine, functions: Mapping[str, object]) -> None:
        lowered = routine.lowered
        frames = [Frame(device, site, functions[site.kernel.source]) for site in lowered.sites]
        sites = [_with_bounded_waits(device, x) if x.kernel.waits else x for x in frames]
        self._cooperative = {
            x: f for x, f in zip(sites, frames, strict=True) if f.kernel.cooperative
        }
        self._device, self._evaluate = device, routine.evaluate
        self._sites = [*sites, _Queued(device, store)]
        # A call holds this token while it uses the buffers. One that finds none goes to a twin.
        self._idle = [True]
        self._twin = cache(partial(Launcher, device, routine, functions))
        # The frames that are ready for the latest call, and what that call was.
        self._ready: list[Frame] = []
        self._numbers: Numbers | None = None
        self._expected: Effects | None = None
        self._stream = 0
        self._has_scratch = lowered.buffers > lowered.arrays

    def launch(
        self, current_stream: Callable[[], int], numbers: Numbers, expected: Effects | None
    ) -> bool:
        try:
            self._idle.pop()
        except IndexError:
            return self._twin().launch(current_stream, numbers, expected)
        try:
            stream = current_stream()
            if numbers != self._numbers or stream != self._stream or expected is not self._expected:
                if not self._has_scratch:
                    return self._fill_and_start(stream, numbers, expected, None)
                device = self._device
                with driver.active(device.ordinal), StreamQueue(device, stream) as queue:
                    return self._fill_and_start(stream, numbers, expected, queue.borrow)
            for frame in self._ready:
                if status := frame.start():
                    frame.failed(status)
            return True
        finally:
            self._idle.append(True)

    def _fill_and_start(
        self,
        stream: int,
        numbers: Numbers,
        expected: Effects | None,
        allocate: Callable[[int, str], int] | None,
    ) -> bool:
        try:
            steps, effects = self._evaluate(allocate, self._sites, *numbers)
            for frame, values in steps if self._cooperative else ():
                if frame in self._cooperative:
                    self._cooperative[frame].require_resident(values)
        except Error:
            if expected is None:
                raise
            return False
        if expected is not None and effects != expected:
            return False
        self._numbers = None
        self._ready = ready = []
        for frame, values in steps:
            frame.fill(values, stream)
            if status := frame.start():
                frame.failed(status)
            ready.append(frame)
        # A loop fills one frame for several steps, and scratch memory is given back.
        if not allocate and (len(ready) < 2 or len({*ready}) == len(ready)):
            self._numbers, self._stream, self._expected = numbers, stream, expected
        return True

    def repeater(
        self, current_stream: Callable[[], int], otherwise: Callable[[], object]
    ) -> Callable[[], object] | None:
        """Does the latest call again, if that was one launch. Nothing else may use this launcher.

        As no other call fills its buffer, it needs no token. `otherwise` serves another stream.
        """
        if self._numbers is None or [*map(type, self._ready)] != [Frame]:
            return None
        stream, frame = self._stream, self._ready[0]

        def repeat() -> None:
            if current_stream() != stream or frame.start():
                otherwise()

        return repeat
