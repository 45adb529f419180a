"""Running a planned call on a GPU, on the stream that its arrays' libraries have made current."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from nvdsl.core.errors import DeviceError
from nvdsl.runtime.build import PlannedCall
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.cuda.queues import StreamQueue
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries import dlpack
from nvdsl.runtime.libraries.adapters import ArrayInfo
from nvdsl.runtime.libraries.streams import STREAMED, Streams, streams_reader


def _libraries(arguments: Sequence[Argument]) -> frozenset[str]:
    """Those of the arrays that are on a GPU."""
    arrays = [each.value for each in arguments if isinstance(each.value, ArrayInfo)]
    return frozenset(array.library for array in arrays if array.device is not None)


def _started() -> frozenset[str]:
    """The libraries whose current stream serves a call that has none of their arrays."""
    torch = sys.modules.get("torch")
    uses = {"torch": torch and torch.cuda.is_initialized(), "cupy": "cupy" in sys.modules}
    return frozenset(library for library, used in uses.items() if used)


def streams_for(device: Gpu, arguments: Sequence[Argument]) -> Callable[[], Streams]:
    return streams_reader(_libraries(arguments) & STREAMED or _started(), device.ordinal)


def _queue_on(device: Gpu, streams: Streams) -> StreamQueue:
    return StreamQueue(device, streams[0] if isinstance(streams, tuple) else streams)


def is_capturing(device: Gpu, arguments: Sequence[Argument]) -> bool:
    """Whether a call with these arguments would go into a CUDA graph."""
    with driver.active(device.ordinal):
        return _queue_on(device, streams_for(device, arguments)()).is_capturing


def is_in_place(arguments: Sequence[Argument]) -> bool:
    """Whether a call need only be queued.

    Other arrays have no stream on which their owner would wait for the result, so their call waits.
    """
    libraries = _libraries(arguments)
    return bool(libraries) and libraries <= STREAMED


def run_on_gpu(device: Gpu, call: PlannedCall) -> None:
    launcher, streams = call.build.launcher(device), streams_for(device, call.arrays)()
    if is_in_place(call.arrays):
        launcher.prepare(streams, call.numbers())()
        return
    if sys.stdout is not None:
        sys.stdout.flush()  # a kernel's printf goes round Python's buffer
    with driver.active(device.ordinal):
        queue = _queue_on(device, streams)
        if call.arrays and not _libraries(call.arrays) and queue.is_capturing:
            raise DeviceError("host arrays cannot be used in a CUDA graph")
        for each in call.arrays:
            if each.value.library == "dlpack" and queue.stream:
                dlpack.export(each.given, stream=queue.stream)
            elif each.value.library == "cuda":
                if producer := each.given.__cuda_array_interface__.get("stream"):
                    StreamQueue(device, producer).wait()
        with call.mirrored(queue, call.copies(on_gpu=True)) as numbers:
            launcher.prepare(streams, numbers)()
        if not queue.is_capturing:
            queue.wait()
