"""Which device runs a call."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache

from nvdsl.core import hopper, residency, settings
from nvdsl.core.errors import ArgumentError, DeviceError
from nvdsl.runtime import earlier_calls
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu, gpu
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries.adapters import ArrayInfo


def holder(arrays: Sequence[Argument]) -> int | None:
    """The GPU that holds all the arrays, or None if the host does."""
    for other in arrays[1:]:
        if other.value.device != arrays[0].value.device:
            raise ArgumentError(
                f"{arrays[0].name} is on {_place(arrays[0].value)} but {other.name} is on "
                f"{_place(other.value)}; all arrays of a call must be on one device"
            )
    return arrays[0].value.device if arrays else None


def _place(array: ArrayInfo) -> str:
    return "the host" if array.device is None else f"GPU {array.device}"


def choose(ordinal: int | None, *, to_run: bool) -> Gpu | None:
    """The GPU for arrays that `ordinal` holds, or None for the simulator.

    Tracing and compiling need no device, so unless `to_run` the simulator stands in silently.
    """
    wanted = settings.device()
    if wanted == "sim":
        return None
    reason = driver.why_absent()
    if reason is None:
        driver.api()  # refuses a forked child
        device = gpu(driver.current_ordinal() if ordinal is None else ordinal)
        reason = device.why_unusable
        if reason is None:
            return device
    if to_run and (wanted == "cuda" or ordinal is not None):
        raise DeviceError(f"{reason}; set NVDSL_DEVICE=sim to run on the simulator")
    if to_run:
        _announce(reason)
    return None


@cache
def _announce(reason: str) -> None:
    print(f"nvdsl: running on the CPU simulator, because {reason}", file=sys.stderr)


def synchronize() -> None:
    earlier_calls.forget()
    if (device := choose(None, to_run=False)) is not None:
        with driver.active(device.ordinal):
            driver.checked(device.cuda.cuCtxSynchronize(), "waiting for the GPU")


def multiprocessors(device: Gpu | None, cluster: int = 1) -> int:
    hopper.check_cluster((cluster, 1, 1), large=True)
    if device is None:
        return residency.resident_clusters(cluster) * cluster
    if cluster <= 2:  # multiprocessors come in pairs
        return max(device.multiprocessors // cluster, 1) * cluster
    with driver.active(device.ordinal):
        return device.resident_clusters(cluster) * cluster
