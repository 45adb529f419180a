"""Exceptions and warnings, and the user's source line that they point to."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from types import FrameType

PACKAGE_DIR = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# Library kernels are written in the public language, so their lines count as a user's.
KERNELS_DIR = PACKAGE_DIR + "kernels" + os.sep
_STDLIB_DIR = sysconfig.get_path("stdlib") + os.sep


@dataclass(frozen=True)
class SourceLine:
    """One line of a Python file."""

    file: str
    number: int

    def __str__(self) -> str:
        # A path need not be UTF-8, but text that is printed must be.
        return f"{os.fsencode(self.file).decode(errors='backslashreplace')}:{self.number}"

    @property
    def brief(self) -> str:
        """As `str`, without the folders."""
        return os.path.basename(str(self))

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


@cache
def is_user_file(file: str, *, with_kernels: bool = True) -> bool:
    """Whether `file` lies outside nvdsl's machinery, MLIR's bindings and the standard library."""
    if file.startswith(PACKAGE_DIR):
        return with_kernels and file.startswith(KERNELS_DIR)
    mlir_dirs = getattr(sys.modules.get("mlir"), "__path__", ())
    if any(file.startswith(folder + os.sep) for folder in mlir_dirs):
        return False
    in_stdlib = file.startswith(_STDLIB_DIR) and "site-packages" not in file
    return not in_stdlib and not file.startswith("<frozen")


def user_line(*, with_kernels: bool = True) -> SourceLine | None:
    """The innermost line of user code on the call stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(frame.f_code.co_filename, with_kernels=with_kernels):
            return SourceLine(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


class Error(Exception):
    """The base of every nvdsl exception.

    `line` is the user's line at fault. It defaults to the innermost one on the call stack.
    """

    quotes_line = True  # a report that quotes several lines itself turns this off

    def __init__(self, message: str, line: SourceLine | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.line = line or self._default_line()

    def _default_line(self) -> SourceLine | None:
        return user_line()

    def __str__(self) -> str:
        if self.line is None or not self.quotes_line:
            return self.message
        quoted = f"\n    {self.line.text}" if self.line.text else ""
        return f"{self.message}\n  at {self.line}{quoted}"


class TraceError(Error):
    """A traced function did something that the language cannot express."""


class LimitError(Error):
    """A value breaks one of Hopper's hard limits."""


class ArgumentError(Error):
    """A call's argument has a type, shape, layout or device that cannot be used."""

    def _default_line(self) -> SourceLine | None:
        return user_line(with_kernels=False)


class CompileError(Error):
    """MLIR, LLVM or ptxas rejected a kernel, or a tool is missing."""


class DeviceError(Error):
    """The CUDA driver reported a failure, or there is no usable device."""


class DeadlockError(Error):
    """A kernel waits for something that can never happen."""


class RaceError(Error):
    """Two accesses conflict, and nothing orders them."""


class MemoryAccessError(Error):
    """An access is out of bounds, misaligned, or reads memory that nothing wrote."""


class KernelError(Error):
    """A running kernel broke a rule that is not about ordering or addresses."""


class PerformanceWarning(UserWarning):
    """A kernel is right but slower than it looks: it spills, or ptxas serialised it."""
