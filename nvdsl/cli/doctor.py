"""`nvdsl doctor`: try each part of the installation."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import mlir
import numpy as np

import nvdsl as nv
from nvdsl.compiler import cache, ptxas
from nvdsl.core import settings
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import gpu


class _Note(Exception):
    """Something is missing that nvdsl can work without."""


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed as a package)"


def _squares(out: Any) -> None:
    @nv.kernel(grid=1, block=32)
    def squares() -> None:
        out[nv.thread_id.x] = nv.thread_id.x * nv.thread_id.x

    squares()


def _run_on(device: str) -> str:
    out = np.zeros(32, np.int32)
    before = settings.override("NVDSL_DEVICE", device)
    try:
        nv.jit(_squares)(out)
    finally:
        settings.override("NVDSL_DEVICE", before)
    if out.tolist() != [i * i for i in range(32)]:
        raise nv.DeviceError(f"a test kernel gave {out}, not the squares")
    return "ran a test kernel"


def _settings() -> str:
    for read in (settings.device, settings.sim_seed, settings.bounded_waits, settings.cache_bytes):
        read()
    if settings.print_ir():
        settings.override("MLIR_NVDSL_PRINT_IR", "0")
        raise _Note("MLIR_NVDSL_PRINT_IR is set, so calls print their IR and run nothing")
    return f"NVDSL_DEVICE is {settings.device()}"


def _ptxas() -> str:
    if sys.platform != "linux":
        raise _Note("it exists only for Linux, so kernels can be simulated but not compiled")
    path = ptxas.require_tool("ptxas")
    said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release ([\d.]+)", said)
    nv.jit(_squares).compile(np.zeros(32, np.int32))
    return f"{release[1] if release else 'unknown release'} at {path}; compiled a test kernel"


def _libdevice() -> str:
    if path := ptxas.find_libdevice():
        return path
    raise _Note("not found, and exact sin, exp and the like need it; pip install nvidia-cuda-nvcc")


def _nvdisasm() -> str:
    if path := ptxas.find_tool("nvdisasm"):
        return path
    raise _Note("not found, and only SASS listings need it; pip install 'nvdsl[sass]'")


def _gpu() -> str:
    if reason := driver.why_absent():
        raise _Note(f"{reason}; kernels will run on the simulator")
    device = gpu(driver.current_ordinal())
    if device.why_unusable:
        raise _Note(f"{device.why_unusable}; kernels will run on the simulator")
    release = driver.checked(driver.api().cuDriverGetVersion(), "querying the driver")
    return (
        f"{device.name}, {device.multiprocessors} multiprocessors, driver for CUDA "
        f"{release // 1000}.{release % 1000 // 10}; {_run_on('cuda')}"
    )


def _cache() -> str:
    folder = settings.cache_dir()
    if not settings.cache_bytes():
        raise _Note("NVDSL_CACHE_MB is 0, so every process compiles anew")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _Note(
            f"{folder} cannot be written ({error.strerror}), so every process compiles anew; "
            "set NVDSL_CACHE_DIR to a folder of your own"
        ) from None
    return f"{folder}, {len(cache.entries()):,} entries"


def _packages() -> str:
    names = "numpy", "ml-dtypes", "cuda-bindings", "cupy-cuda13x", "torch", "jax"
    return ", ".join(f"{name} {version(name)}" for name in names if version(name)[0].isdigit())


def examine(options: argparse.Namespace) -> int:
    parts: dict[str, Callable[[], str]] = {
        "nvdsl": lambda: f"{version('nvdsl')} on Python {platform.python_version()}",
        "MLIR": lambda: f"{version('xtc-mlir-python-bindings')} at {next(iter(mlir.__path__))}",
        "packages": _packages,
        "settings": _settings,
        "simulator": lambda: _run_on("sim"),
        "ptxas": _ptxas,
        "libdevice": _libdevice,
        "nvdisasm": _nvdisasm,
        "GPU": _gpu,
        "cache": _cache,
    }
    verdicts = []
    for name, examine_part in parts.items():
        try:
            verdict, text = "ok", examine_part()
        except _Note as note:
            verdict, text = "FIX" if name == "GPU" and options.gpu else "note", str(note)
        except Exception as error:  # a broken part must not hide the others
            verdict, text = "FIX", getattr(error, "message", repr(error))
        verdicts.append(verdict)
        print(f"{verdict:5}{name:10} {text}", flush=True)
    return int("FIX" in verdicts)
