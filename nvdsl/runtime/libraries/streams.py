"""Ordering a call on both torch's current stream and CuPy's, when it has arrays of each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.driver import checked

P = ParamSpec("P")
R = TypeVar("R")

_DOING = "ordering torch's stream and CuPy's"


@dataclass(frozen=True)
class StreamPair:
    """Called, it gives the stream on which the call is queued."""

    ordinal: int
    torch_stream: Callable[[], int]
    cupy_stream: Callable[[], int]

    def __call__(self) -> int:
        return self.choose()[0]

    def choose(self) -> tuple[int, int | None]:
        """The call's stream, and the other one if the two must wait for each other."""
        first, second = self.torch_stream(), self.cupy_stream()
        if first == second:
            return first, None
        with driver.active(self.ordinal):
            captured = [stream for stream in (first, second) if _is_capturing(stream)]
        if len(captured) == 1:  # a graph cannot wait for work outside it
            return captured[0], None
        return (first, second) if first else (second, first)


def ordered(current_stream: Callable[[], int], queue: Callable[P, R]) -> Callable[P, R]:
    """`queue`, which uses `current_stream`, made to take its turn on a pair's other stream too."""
    if not isinstance(current_stream, StreamPair):
        return queue

    def queue_in_order(*args: P.args, **keywords: P.kwargs) -> R:
        own, other = current_stream.choose()
        if other is None:
            return queue(*args, **keywords)
        with driver.active(current_stream.ordinal):
            _wait(own, other)
            result = queue(*args, **keywords)
            _wait(other, own)
        return result

    return queue_in_order


def _is_capturing(stream: int) -> bool:
    """The default stream never is, and asking it fails while a blocking stream is."""
    cuda = driver.api()
    return bool(stream and checked(cuda.cuStreamIsCapturing(cuda.CUstream(stream)), _DOING))


def _wait(stream: int, producer: int) -> None:
    """Hold `stream`'s later work until `producer` has done what it now has queued."""
    cuda = driver.api()
    event = checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value), _DOING)
    try:
        checked(cuda.cuEventRecord(event, cuda.CUstream(producer)), _DOING)
        checked(cuda.cuStreamWaitEvent(cuda.CUstream(stream), event, 0), _DOING)
    finally:
        cuda.cuEventDestroy(event)
