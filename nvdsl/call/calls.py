"""Running a plan on a GPU, and keeping what lets the call run again at the cost of a launch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nvdsl.core.errors import DeviceError
from nvdsl.core.program import Launch
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu, ReadyLaunch, Start
from nvdsl.runtime.executor import execute
from nvdsl.runtime.host.plan import Plan
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries import dlpack
from nvdsl.runtime.libraries.adapters import stream_reader
from nvdsl.runtime.libraries.streams import ordered
from nvdsl.runtime.memo import Memo
from nvdsl.runtime.queues import StreamQueue

Repeat = Callable[[], None]
_STREAMED = frozenset({"torch", "cupy"})
_WRONG_CONTEXT = ("CUDA_ERROR_INVALID_CONTEXT", "CUDA_ERROR_INVALID_HANDLE")


def is_capturing(device: Gpu, arguments: Sequence[Argument]) -> bool:
    """Whether a call with these arguments would go into a CUDA graph."""
    libraries = frozenset(getattr(argument.value, "library", "") for argument in arguments)
    with driver.active(device.ordinal):
        stream = stream_reader(libraries & _STREAMED or _started(), device.ordinal)()
        return StreamQueue(device, stream, {}, Memo(1)).is_capturing


def run_on_gpu(
    device: Gpu, plan: Plan, functions: Mapping[str, Any], arguments: Sequence[Argument]
) -> Repeat | None:
    """Run with these array arguments. The result, if any, does so again and keeps none alive."""
    arrays = [argument.value for argument in arguments]
    names = [argument.name for argument in arguments]
    libraries = frozenset(array.library for array in arrays if array.device is not None)
    current_stream = stream_reader(libraries & _STREAMED or _started(), device.ordinal)
    launches = [step for step in plan.steps if isinstance(step, Launch)]
    has_bounded_waits = any(launch.kernel.waits for launch in launches)
    in_place = bool(libraries) and "dlpack" not in libraries
    prepared: Memo[ReadyLaunch] = Memo(2 * len(launches))

    def run_steps() -> None:
        with driver.active(device.ordinal):
            queue = StreamQueue(device, current_stream(), functions, prepared)
            if arrays and not libraries and queue.is_capturing:
                raise DeviceError("host arrays cannot be used in a CUDA graph")
            if has_bounded_waits and queue.is_capturing:
                raise DeviceError("NVDSL_BOUNDED_WAITS=1 cannot be used in a CUDA graph")
            execute(plan, arrays, names, queue)

    repeat = ordered(current_stream, run_steps)
    if not in_place:
        _run_and_wait(device, current_stream(), arguments, repeat)
        return None
    if plan.only_launches:
        addresses = tuple(array.address for array in arrays)
        with driver.active(device.ordinal):
            queue = StreamQueue(device, 0, functions, prepared)
            ready = [queue.prepare(launch, addresses) for launch in launches]
        repeat = launcher(device, ready, current_stream)
    repeat()
    return repeat


def _started() -> frozenset[str]:
    """The libraries whose current stream serves a call that has none of their arrays."""
    torch = sys.modules.get("torch")
    uses = {"torch": torch and torch.cuda.is_initialized(), "cupy": "cupy" in sys.modules}
    return frozenset(library for library, used in uses.items() if used)


def _run_and_wait(device: Gpu, stream: int, arguments: Sequence[Argument], run: Repeat) -> None:
    """Host and DLPack arrays have no stream on which their owner would wait for the result."""
    for argument in arguments:
        if stream and argument.value.library == "dlpack":
            dlpack.export(argument.given, stream=stream)
    if sys.stdout is not None:
        sys.stdout.flush()  # a kernel's printf goes round Python's buffer
    run()
    with driver.active(device.ordinal):
        queue = StreamQueue(device, stream, {}, Memo(0))
        if not queue.is_capturing:
            queue.wait()


def launcher(device: Gpu, ready: list[ReadyLaunch], current_stream: Callable[[], int]) -> Repeat:
    """A function that starts the launches on whichever stream is then current."""
    by_stream: Memo[list[Start]] = Memo(8)
    known = by_stream.get

    def launch_all() -> None:
        stream = current_stream()
        for start in known(stream) or by_stream.keep(stream, [each.on(stream) for each in ready]):
            if status := start.call():
                # Asking for the current context first would add a tenth to every launch.
                if device.cuda.CUresult(status).name in _WRONG_CONTEXT:
                    with driver.active(device.ordinal):
                        status = start.call()
                start.check(status)

    return ordered(current_stream, launch_all)
