"""The one way in which steps reach a GPU."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from nvdsl.core.errors import DeviceError, Error
from nvdsl.runtime.cuda import driver, waits
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.cuda.queues import StreamQueue
from nvdsl.runtime.cuda.sites import Site, Start
from nvdsl.runtime.executor import Loans, store
from nvdsl.runtime.host.routine import Allocate, Effects, Numbers, Routine
from nvdsl.runtime.libraries.streams import Streams

_STEPS_KEPT = 16


class _CannotKeep(Exception):
    """A call has scratch memory, which lasts for one run, or too many steps."""


def _no_memory(size: int, name: str) -> int:
    if size:
        raise _CannotKeep
    return 0


def declined() -> bool:
    """The `Start` of a call that must be planned."""
    return False


def in_order(*starts: Start) -> Start:
    return starts[0] if len(starts) == 1 else lambda: all(start() for start in starts)


def _with_bounded_waits(
    site: Site, queue: StreamQueue, geometry: Sequence[int], arguments: list[object]
) -> None:
    if queue.is_capturing:
        raise DeviceError("NVDSL_BOUNDED_WAITS=1 cannot be used in a CUDA graph")
    with Loans(queue) as borrow:
        record = borrow(waits.RECORD_BYTES, "the record of bounded waits")
        queue.fill(record, b"\0", waits.RECORD_BYTES)
        site.prepare(queue.stream, geometry, [*arguments, record])()
        waits.check_record(site.kernel, queue.read(record, waits.RECORD_BYTES))


class Launcher:
    """Checks a call's limits and makes its steps ready. `functions` has kernels by their source."""

    def __init__(self, device: Gpu, routine: Routine, functions: Mapping[str, object]) -> None:
        self._device, self._evaluate, lowered = device, routine.evaluate, routine.lowered
        self._sites = [
            *(self._launch(Site(device, x, functions[x.kernel.source])) for x in lowered.sites),
            partial(self._queued, store),
        ]

    def prepare(self, streams: Streams, numbers: Numbers, expected: Effects | None = None) -> Start:
        """What queues this call, as often as it is started.

        With `expected`, it declines if the call has other effects or breaks a limit.
        """
        if isinstance(streams, tuple):
            own, other = streams
            before = self._queued(StreamQueue.follow, own, other)
            after = self._queued(StreamQueue.follow, other, own)
            return in_order(before, self.prepare(own, numbers, expected), after)
        try:
            return self._steps(streams, numbers, expected, _no_memory)
        except _CannotKeep:
            return partial(self._prepare_and_start, streams, numbers, expected)

    def _prepare_and_start(self, stream: int, numbers: Numbers, expected: Effects | None) -> bool:
        device = self._device
        with driver.active(device.ordinal), Loans(StreamQueue(device, stream)) as borrow:
            return self._steps(stream, numbers, expected, borrow)()

    def _steps(
        self, stream: int, numbers: Numbers, expected: Effects | None, allocate: Allocate
    ) -> Start:
        try:
            steps, effects = self._evaluate(allocate, self._sites, *numbers)
            if expected is not None and effects != expected:
                return declined
            if len(steps) > _STEPS_KEPT and allocate is _no_memory:
                raise _CannotKeep
            return in_order(*[prepare(stream, *values) for prepare, values in steps])
        except Error:
            if expected is None:
                raise
            return declined

    def _launch(self, site: Site) -> Callable[..., Start]:
        if not site.kernel.waits:
            return site.prepare

        def prepare(stream: int, geometry: Sequence[int], arguments: list[object]) -> Start:
            if site.kernel.cooperative:
                site.require_resident(*geometry)
            return self._queued(partial(_with_bounded_waits, site), stream, geometry, arguments)

        return prepare

    def _queued(self, step: Callable[..., None], stream: int, *values: object) -> Start:
        """A step that is more than a launch. It takes a `StreamQueue` and `values`."""

        def start() -> bool:
            with driver.active(self._device.ordinal):
                step(StreamQueue(self._device, stream), *values)
            return True

        return start
