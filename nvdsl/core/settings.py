"""The one reader of the environment. Values are read on each use, so tests may change them."""

from __future__ import annotations

import os
from pathlib import Path

from nvdsl.core.errors import ArgumentError

# `os.environ.get` takes a microsecond, a fifth of a launch. The dictionary behind it takes 30 ns.
ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
# The settings that change what a repeated call does.
CALL_SETTINGS = (b"NVDSL_DEVICE", b"MLIR_NVDSL_PRINT_IR", b"NVDSL_BOUNDED_WAITS")


def _choice(name: str, default: str, choices: tuple[str, ...]) -> str:
    value = os.environ.get(name) or default
    if value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return value


def _whole_number(name: str, default: int) -> int:
    value = os.environ.get(name) or str(default)
    if not value.isdecimal():
        raise ArgumentError(f"{name} is {value!r}; it must be a whole number")
    return int(value)


def override(name: str, value: str) -> str:
    """For the command line: change a setting, here and in child processes. Give its old value."""
    before, os.environ[name] = os.environ.get(name, ""), value
    return before


def print_ir() -> bool:
    """Whether a call prints its IR, as text or as a tree, instead of running."""
    return _choice("MLIR_NVDSL_PRINT_IR", "0", ("0", "1", "tree")) != "0"


def print_tree() -> bool:
    return os.environ.get("MLIR_NVDSL_PRINT_IR") == "tree"


def tile_passes_shown() -> set[str]:
    """The passes of the tile compiler after which it prints a kernel's IR, or "all"."""
    return set(filter(None, os.environ.get("NVDSL_PRINT_AFTER", "").split(",")))


def allows_colour() -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def device() -> str:
    return _choice("NVDSL_DEVICE", "auto", ("auto", "cuda", "sim"))


def sim_seed() -> int:
    """The seed of the simulator's schedule."""
    return _whole_number("NVDSL_SIM_SEED", 0)


def bounded_waits() -> bool:
    """Whether a GPU kernel's waits give up, so that a hang becomes a `DeadlockError`."""
    return _choice("NVDSL_BOUNDED_WAITS", "0", ("0", "1")) == "1"


def cache_bytes() -> int:
    """The disk cache's size bound. With 0 nothing is stored."""
    return _whole_number("NVDSL_CACHE_MB", 1024) << 20


def cache_dir() -> Path:
    if folder := os.environ.get("NVDSL_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nvdsl"


def tuning_dir() -> Path:
    if folder := os.environ.get("NVDSL_TUNING_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "nvdsl/tuning"


def ptxas() -> str | None:
    """The ptxas to use instead of the first one found."""
    return os.environ.get("NVDSL_PTXAS") or None


def cuda_homes() -> list[Path]:
    return [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
