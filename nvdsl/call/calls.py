"""Running a planned call on a GPU, on the stream that its arrays' libraries have made current."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial

from nvdsl.core.errors import DeviceError
from nvdsl.runtime.build import PlannedCall
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.executor import execute
from nvdsl.runtime.host.lowering import Known
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.launcher import Launch, Launcher
from nvdsl.runtime.libraries import dlpack
from nvdsl.runtime.libraries.adapters import ArrayInfo, stream_reader
from nvdsl.runtime.libraries.streams import StreamPair, ordered
from nvdsl.runtime.queues import StreamQueue

_STREAMED = frozenset({"torch", "cupy"})


def _libraries(arguments: Sequence[Argument]) -> frozenset[str]:
    """Those of the arrays that are on a GPU."""
    arrays = [each.value for each in arguments if isinstance(each.value, ArrayInfo)]
    return frozenset(array.library for array in arrays if array.device is not None)


def _started() -> frozenset[str]:
    """The libraries whose current stream serves a call that has none of their arrays."""
    torch = sys.modules.get("torch")
    uses = {"torch": torch and torch.cuda.is_initialized(), "cupy": "cupy" in sys.modules}
    return frozenset(library for library, used in uses.items() if used)


def _stream_for(device: Gpu, arguments: Sequence[Argument]) -> Callable[[], int]:
    return stream_reader(_libraries(arguments) & _STREAMED or _started(), device.ordinal)


def is_capturing(device: Gpu, arguments: Sequence[Argument]) -> bool:
    """Whether a call with these arguments would go into a CUDA graph."""
    with driver.active(device.ordinal):
        return StreamQueue(device, _stream_for(device, arguments)()).is_capturing


def is_in_place(arguments: Sequence[Argument]) -> bool:
    """Whether a call need only be queued.

    Other arrays have no stream on which their owner would wait for the result, so their call waits.
    """
    libraries = _libraries(arguments)
    return bool(libraries) and libraries <= _STREAMED


def queue_of(
    device: Gpu, call: PlannedCall, known: Known | None = None
) -> tuple[Launch, Callable[[], int]]:
    """What launches calls like this one, and what gives their stream."""
    current_stream = _stream_for(device, call.arrays)
    return ordered(current_stream, call.build.launcher(device, known).launch), current_stream


def run_to_repeat(device: Gpu, call: PlannedCall) -> Callable[[], object]:
    """Run a call in place. The result does it again, from buffers that stay filled."""
    shared, current_stream = queue_of(device, call)
    own = Launcher(device, call.build.routine, call.build.functions(device))
    given = current_stream, call.numbers(), None
    repeat = partial(ordered(current_stream, own.launch), *given)
    repeat()
    if isinstance(current_stream, StreamPair):
        return repeat
    return own.repeater(current_stream, partial(shared, *given)) or repeat


def run_on_gpu(device: Gpu, call: PlannedCall) -> None:
    launch, current_stream = queue_of(device, call)
    if is_in_place(call.arrays):
        launch(current_stream, call.numbers(), None)
        return
    if sys.stdout is not None:
        sys.stdout.flush()  # a kernel's printf goes round Python's buffer
    with driver.active(device.ordinal):
        queue = StreamQueue(device, current_stream())
        if call.arrays and not _libraries(call.arrays) and queue.is_capturing:
            raise DeviceError("host arrays cannot be used in a CUDA graph")
        for each in call.arrays:
            if each.value.library == "dlpack" and queue.stream:
                dlpack.export(each.given, stream=queue.stream)
            elif each.value.library == "cuda":
                if producer := each.given.__cuda_array_interface__.get("stream"):
                    StreamQueue(device, producer).wait()
        execute(call, queue, lambda numbers: launch(current_stream, numbers, None))
        if not queue.is_capturing:
            queue.wait()
