"""Compile everything that a range of sizes will need, before the first request."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from nvdsl.call.interception import intercepted
from nvdsl.call.jit import Jit
from nvdsl.core.errors import ArgumentError
from nvdsl.runtime.build import Build
from nvdsl.runtime.cuda.gpu import Gpu

Size = TypeVar("Size")
Progress = Callable[[int, int], object]


def precompile(
    call: Callable[[Size], object], sizes: Iterable[Size], *, progress: bool | Progress = True
) -> int:
    """Compile, in parallel, each kernel that `call(size)` would launch. Return how many there are.

    None of nvdsl's kernels runs, so their outputs keep what they held. `progress` is whether to
    count on standard error, or a function of the kernels that are done and of their total.
    """
    if not callable(call) or not isinstance(sizes, Iterable):
        raise ArgumentError(
            f"precompile takes a function of a size and some sizes, not {call!r} and {sizes!r}"
        )
    report = _print_progress if progress is True else progress or (lambda done, total: None)
    builds: dict[tuple[Build, Gpu | None], None] = {}

    def note(function: Jit[...], args: tuple[object, ...], keywords: dict[str, object]) -> None:
        device = function._request(args, keywords, to_run=False).device
        builds[function._plan_call(args, keywords).build, device] = None

    with intercepted(note):
        for size in sizes:
            call(size)
    kernels = {kernel for build, _ in builds for kernel in build.kernels.values()}
    report(0, len(kernels))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(kernel.build_in_child) for kernel in kernels]
        for done, job in enumerate(as_completed(jobs), start=1):
            job.result()
            report(done, len(kernels))
    for build, device in builds:
        if device is not None:
            build.functions(device)
    return len(kernels)


def _print_progress(done: int, total: int) -> None:
    end = "\r" if done < total and sys.stderr.isatty() else "\n"
    print(f"nvdsl: compiled {done} of {total} kernels", end=end, file=sys.stderr, flush=True)
