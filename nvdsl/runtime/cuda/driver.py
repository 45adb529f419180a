"""The CUDA driver: starting it, choosing a context, and turning its failures into exceptions."""

from __future__ import annotations

import ctypes
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from nvdsl.core.errors import DeviceError

OLDEST_VERSION = 13_000

_FORKED = (
    "CUDA was started before this process was forked, and a forked child cannot use it; "
    'start workers with multiprocessing.get_context("spawn")'
)
_UPGRADE = "nvdsl needs a driver for CUDA 13.0 or later (release 580); upgrade the NVIDIA driver"
_FAULTED = (
    "A kernel faulted, in this call or an earlier one, and the process cannot use the GPU again. "
    "Run with NVDSL_DEVICE=sim, or under compute-sanitizer, to find the line"
)
_ADVICE = {
    "NOT_INITIALIZED": _FORKED,
    "OUT_OF_MEMORY": "The GPU is out of memory. Use smaller arrays, or release what other "
    "libraries keep: torch.cuda.empty_cache(), cupy.get_default_memory_pool().free_all_blocks()",
    "NO_BINARY_FOR_GPU": "nvdsl's kernels run only on Hopper (H100, H200, GH200)",
    "INVALID_IMAGE": _UPGRADE,
    "LAUNCH_OUT_OF_RESOURCES": "The block's threads need more registers than a multiprocessor "
    "has. Use a smaller block, or make its size a compile-time constant",
    "ASSERT": "An assertion failed in a kernel, and the process cannot use the GPU again",
    **dict.fromkeys(
        ("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "ILLEGAL_INSTRUCTION", "LAUNCH_FAILED"), _FAULTED
    ),
}

_started_in: int | None = None  # a process id


@cache
def _start() -> tuple[Any, str | None]:
    """The bindings, or else why there is no GPU to use."""
    global _started_in
    try:
        cuda = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return None, "cuda-bindings is not installed"
    try:
        _, version = cuda.cuDriverGetVersion()
    except (RuntimeError, OSError):
        return None, "no NVIDIA driver is installed"
    if version is not None and 0 < version < OLDEST_VERSION:
        return None, f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}; {_UPGRADE}"
    (status,) = cuda.cuInit(0)
    if status.name == "CUDA_ERROR_NOT_INITIALIZED":
        raise DeviceError(_FORKED)
    if status:
        return None, f"the driver found no usable GPU ({status.name})"
    _started_in = os.getpid()
    return cuda, None


def why_absent() -> str | None:
    """Why the driver cannot be used, or None if it can."""
    return _start()[1]


def api() -> Any:
    """The module `cuda.bindings.driver`, started."""
    cuda, reason = _start()
    if reason is not None:
        raise DeviceError(f"{reason}; set NVDSL_DEVICE=sim to run on the simulator")
    if _started_in != os.getpid():
        raise DeviceError(_FORKED)
    return cuda


@cache
def entry_point(name: str) -> Callable[..., int]:
    """The driver's own function. The bindings' conversions would add a tenth to every launch."""
    api()  # loads the library, wherever it is
    return getattr(ctypes.CDLL("libcuda.so.1"), name)


def failure(status: Any, doing: str) -> DeviceError:
    advice = _ADVICE.get(status.name.removeprefix("CUDA_ERROR_"))
    return DeviceError(f"{doing} failed with {status.name}" + (f". {advice}" if advice else ""))


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        raise failure(result[0], doing)
    return result[1] if len(result) > 1 else None


def current_ordinal() -> int:
    """The device that torch or CuPy has made current in this thread, or else the first."""
    status, context = api().cuCtxGetCurrent()
    if status or not int(context):  # compute-sanitizer would count the next call as an error
        return 0
    status, device = api().cuCtxGetDevice()
    return 0 if status else int(device)


def ordinal_at(address: int, name: str) -> int:
    """The device that holds the array `name`. An empty array has no address to ask about."""
    if not address:
        return current_ordinal()
    which = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return checked(api().cuPointerGetAttribute(which, address), f"finding the GPU of {name}")


def device_handle(ordinal: int) -> Any:
    return checked(api().cuDeviceGet(ordinal), f"finding GPU {ordinal}")


@cache
class active:
    """Make current the device's primary context, which torch, CuPy and JAX share."""

    def __init__(self, ordinal: int) -> None:
        self._cuda = api()
        context = self._cuda.cuDevicePrimaryCtxRetain(device_handle(ordinal))
        self._context = checked(context, f"opening GPU {ordinal}")

    def __enter__(self) -> None:
        checked(self._cuda.cuCtxPushCurrent(self._context), "selecting the GPU")

    def __exit__(self, *_: object) -> None:
        self._cuda.cuCtxPopCurrent()


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allow set-up calls, which would otherwise spoil a graph that is being captured."""
    cuda = api()
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed), "relaxing graph capture")
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(previous)


def copy_and_wait(ordinal: int, target: int, source: int, size: int) -> None:
    """Copy between host and device, after and before the work of every stream."""
    cuda = api()
    with active(ordinal):
        checked(cuda.cuCtxSynchronize(), "waiting for the GPU")
        checked(cuda.cuMemcpy(target, source, size), "copying an array")
        checked(cuda.cuCtxSynchronize(), "waiting for the GPU")
