"""The stream on which a call is queued: the one that torch or CuPy has made current."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial

from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import gpu
from nvdsl.runtime.cuda.queues import StreamQueue

STREAMED = frozenset({"torch", "cupy"})
# A call's stream, or else that and another, which must wait for each other.
Streams = int | tuple[int, int]


def stream_reader(library: str, ordinal: int) -> Callable[[], int]:
    """What gives a library's current stream. Those without one get the default stream."""
    if library == "torch":
        return partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, ordinal)
    if library == "cupy":
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda: current(ordinal).ptr
    return lambda: 0


@cache
def streams_reader(libraries: frozenset[str], ordinal: int) -> Callable[[], Streams]:
    """What gives the streams of a call that has arrays of these libraries."""
    if libraries != STREAMED:
        return stream_reader(min(libraries, default=""), ordinal)
    in_torch, in_cupy = stream_reader("torch", ordinal), stream_reader("cupy", ordinal)

    def read() -> Streams:
        first, second = in_torch(), in_cupy()
        if first == second:
            return first
        # The default stream never captures, and asking it fails while a blocking stream does.
        queues = [StreamQueue(gpu(ordinal), stream) for stream in (first, second) if stream]
        with driver.active(ordinal):
            captured = [queue.stream for queue in queues if queue.is_capturing]
        if len(captured) == 1:  # a graph cannot wait for work outside it
            return captured[0]
        return (first, second) if first else (second, first)

    return read
