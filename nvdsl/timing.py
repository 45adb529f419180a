"""Timing kernels against each other on a GPU, closely enough to trust a lead of one percent.

    inputs = timing.rotation(a, b, out)
    times = timing.compare({"cuBLAS": timing.cublas_gemm(), "nvdsl": gemm}, inputs)
    print(times["nvdsl"].tflops(2 * m * n * k), times["nvdsl"].speedup)

Short bursts run well above sustained speed, zeros run faster than random data, a warm L2 cache
flatters everything, and a kernel that starts early overlaps the call before it. So each contender
becomes a CUDA graph of about 20 ms that rotates through three caches' worth of inputs, with a
small kernel before every call, and two graphs at a time take order.
"""

from __future__ import annotations

import importlib
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from nvdsl.call.jit import jit
from nvdsl.core import settings
from nvdsl.core.errors import ArgumentError, DeviceError
from nvdsl.emit.context import without_collection
from nvdsl.lang.values.array import ArrayArgument
from nvdsl.launch import kernel
from nvdsl.runtime import devices
from nvdsl.runtime.cuda import cublas
from nvdsl.runtime.libraries.adapters import describe, library_of

__all__ = ["Timing", "compare", "cublas_gemm", "gpu_name", "rotation"]

ROTATION_BYTES = 150_000_000
MOST_COPIES = 512
MOST_CALLS = 4096  # in one graph
WARMING_ROUNDS = 2


@dataclass(frozen=True)
class Timing:
    """Medians over the rounds. `speedup` is against the first contender, pair by pair."""

    seconds: float
    speedup: float
    rounds: tuple[float, ...]

    def tflops(self, operations: float) -> float:
        return operations / self.seconds / 1e12


def gpu_name() -> str | None:
    """The GPU on which calls run, or None if they are simulated or only printed."""
    device = None if settings.print_ir() else devices.choose(None, to_run=False)
    return None if device is None else device.name


def cublas_gemm() -> Callable[[ArrayArgument, ArrayArgument, ArrayArgument], None] | None:
    """`f(a, b, out)`, which is cuBLAS's `out = a @ b` in f32; None if cuBLAS is not installed.

    Unlike CuPy's own `matmul`, it can be captured in a graph.
    """
    return cublas.gemm if cublas.library() else None


def rotation(*args: object, total_bytes: int = ROTATION_BYTES) -> list[tuple[Any, ...]]:
    """Copies of an argument list on the GPU, `total_bytes` of them but at most 512.

    NumPy arrays become CuPy arrays. Transposed arrays stay transposed; numbers are shared.
    """
    size = sum(value.nbytes for value in args if library_of(value))  # type: ignore[attr-defined, misc]
    count = min(math.ceil(total_bytes / max(size, 1)), MOST_COPIES)
    first = tuple(_copy(value) for value in args)
    return [first, *(tuple(_copy(value) for value in first) for _ in range(count - 1))]


def _copy(value: Any) -> Any:
    if library_of(value) == "torch":
        return value.to("cuda" if value.is_cpu else value.device, copy=True)
    if library_of(value) is None:
        return value
    cupy = importlib.import_module("cupy")
    if library_of(value) == "dlpack":
        value = cupy.from_dlpack(value)
    # Copy the bits, since CuPy's kernels do not know every dtype that its arrays can hold.
    bits = value.view(f"u{value.itemsize}")
    return cupy.array(bits, order="F" if _is_transposed(value) else "C").view(value.dtype)


def _is_transposed(array: Any) -> bool:
    return array.flags.f_contiguous and not array.flags.c_contiguous


def compare(
    contenders: Mapping[str, Callable[..., object] | None],
    inputs: Sequence[Sequence[object]] = ((),),
    *,
    rounds: int = 15,
    graph_seconds: float = 0.02,
    chained: bool = False,
) -> dict[str, Timing]:
    """Time `contender(*arguments)` for the argument lists in `inputs`, with all that it launches.

    Each contender alternates with the first, one at a time. A small kernel runs before every call
    and counts in its time, as a program has other kernels between these. `chained` leaves it out,
    so that a call may overlap the one before it.

    Contenders that are None are left out. They must launch on the current stream: torch's if the
    inputs are torch tensors, or else CuPy's. Check their results before you time them.
    """
    if gpu_name() is None:
        raise DeviceError("timing needs a Hopper GPU; timing.gpu_name() tells whether there is one")
    present = {name: call for name, call in contenders.items() if call is not None}
    if not present or not inputs or rounds < 1:
        raise ArgumentError("timing needs at least one contender, one input and one round")
    for value in inputs[0]:
        if library_of(value) and describe(value).device is None:
            raise ArgumentError("an input is in host memory; timing.rotation() moves it to the GPU")
    libraries = set(map(library_of, inputs[0])) - {None}
    uses_torch = "torch" in (libraries or sys.modules)
    with _torch_timer() if uses_torch else _cupy_timer() as timer:
        graphs = {
            name: _sized_graph(timer, call, inputs, graph_seconds, chained)
            for name, call in present.items()
        }
        first, *others = graphs
        # The first's times are kept apart for each opponent, so that a ratio is of neighbours.
        matches: list[tuple[str, ...]] = [(first, other) for other in others] or [(first,)]
        order = [(m, name) for m in matches for _ in range(WARMING_ROUNDS + rounds) for name in m]
        # Nothing waits until the end, so the GPU stays under load.
        elapsed = timer.run([graphs[name][0] for _, name in order])
    samples = defaultdict(list)
    for (match, name), seconds in zip(order, elapsed, strict=True):
        samples[match, name].append(seconds / graphs[name][1])
    kept = {key: times[WARMING_ROUNDS:] for key, times in samples.items()}
    baseline = [seconds for match in matches for seconds in kept[match, first]]
    return {first: _timing(baseline, baseline)} | {
        other: _timing(kept[(first, other), other], kept[(first, other), first]) for other in others
    }


def _timing(own: Sequence[float], baseline: Sequence[float]) -> Timing:
    speedups = [theirs / ours for theirs, ours in zip(baseline, own, strict=True)]
    return Timing(statistics.median(own), statistics.median(speedups), tuple(own))


@dataclass(frozen=True)
class _Timer:
    """One library's graphs and events, on a stream of their own."""

    capture: Callable[[Callable[[], None]], Callable[[], None]]
    event: Callable[[], Any]
    milliseconds: Callable[[Any, Any], float]
    small_kernel: Callable[[], object]

    def run(self, graphs: Sequence[Callable[[], None]]) -> list[float]:
        """The seconds that each graph takes."""
        pairs = [(self.event(), self.event()) for _ in graphs]
        for graph, (start, end) in zip(graphs, pairs, strict=True):
            start.record()
            graph()
            end.record()
        pairs[-1][1].synchronize()
        return [self.milliseconds(start, end) / 1e3 for start, end in pairs]


def _sized_graph(
    timer: _Timer,
    call: Callable[..., object],
    inputs: Sequence[Sequence[object]],
    seconds: float,
    chained: bool,
) -> tuple[Callable[[], None], int]:
    """A graph of whole passes through the inputs, and the number of calls in it."""

    def passes(count: int) -> None:
        for arguments in list(inputs) * count:
            if not chained:
                timer.small_kernel()
            call(*arguments)

    def captured(count: int) -> Callable[[], None]:
        # Garbage that frees GPU memory or code would spoil a capture, even as it begins or ends.
        with without_collection():
            return timer.capture(lambda: passes(count))

    passes(1)  # compiles and allocates, which a capture may not
    count = round(seconds / max(timer.run([captured(1)] * 3)[-1], 1e-7))
    count = max(1, min(count, MOST_CALLS // len(inputs)))
    return captured(count), count * len(inputs)


@jit
def _set_flag(flag: ArrayArgument) -> None:
    """An ordinary launch, which overlaps nothing. CuPy's own kernels would need NVRTC."""

    @kernel(grid=1, block=1)
    def set_flag() -> None:
        flag[0] = 1

    set_flag()


@contextmanager
def _cupy_timer() -> Iterator[_Timer]:
    cupy = importlib.import_module("cupy")
    cuda = cupy.cuda
    cuda.runtime.deviceSynchronize()
    with cuda.Stream(non_blocking=True) as stream:

        def capture(work: Callable[[], None]) -> Callable[[], None]:
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
            return lambda: graph.launch(stream)

        small_kernel = partial(_set_flag, cupy.empty(1, "i4"))
        yield _Timer(capture, cuda.Event, cuda.get_elapsed_time, small_kernel)


@contextmanager
def _torch_timer() -> Iterator[_Timer]:
    torch = sys.modules["torch"]
    cuda = torch.cuda
    cuda.synchronize()
    stream = cuda.Stream()

    def capture(work: Callable[[], None]) -> Callable[[], None]:
        graph = cuda.CUDAGraph()
        # By default, other threads' calls would spoil it too, and JAX has threads of its own.
        with cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    with cuda.stream(stream):
        event, counter = partial(cuda.Event, enable_timing=True), torch.zeros(1, device="cuda")
        yield _Timer(capture, event, cuda.Event.elapsed_time, partial(counter.add_, 1))
