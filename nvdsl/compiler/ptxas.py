"""NVIDIA's tools: finding them, assembling PTX, and reading what ptxas reports."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from nvdsl.core import settings
from nvdsl.core.errors import CompileError, SourceLine

FLAGS = ("--gpu-name=sm_90a", "--generate-line-info", "--verbose")
_LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"
_PACKAGES = {"ptxas": "nvidia-cuda-nvcc", "nvdisasm": "nvidia-cuda-nvdisasm"}


def _toolkits() -> Iterator[Path]:
    """Folders that may hold `bin/` and `nvvm/`: NVIDIA's wheels first, then system toolkits."""
    yield from (Path(entry, "nvidia", "cu13") for entry in sys.path)
    yield from settings.cuda_homes()
    if on_path := shutil.which("ptxas"):
        yield Path(on_path).resolve().parent.parent
    yield Path("/usr/local/cuda")


def _find(relative: str) -> str | None:
    files = (str(toolkit / relative) for toolkit in _toolkits())
    return next(filter(os.path.isfile, files), None)


def find_tool(name: str) -> str | None:
    chosen = settings.ptxas() if name == "ptxas" else None
    if chosen is not None and shutil.which(chosen) is None:
        raise CompileError(f"NVDSL_PTXAS is {chosen!r}, which is not a program")
    return shutil.which(chosen) if chosen else _find(f"bin/{name}") or shutil.which(name)


def require_tool(name: str) -> str:
    path = find_tool(name)
    if path is None:
        raise CompileError(
            f"{name} was not found; on Linux, pip install {_PACKAGES[name]}, "
            "or point CUDA_HOME to a CUDA 13 toolkit"
        )
    return path


def find_libdevice() -> str | None:
    return _find(_LIBDEVICE)


def _run(command: list[str], folder: str, line: SourceLine | None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    output = done.stdout + done.stderr
    if done.returncode:
        tool = os.path.basename(command[0])
        raise CompileError(f"{tool} failed with status {done.returncode}:\n{output.strip()}", line)
    return output


def assemble(ptx: str, line: SourceLine | None = None) -> tuple[bytes, str]:
    """The cubin and ptxas's log."""
    tool = os.path.abspath(require_tool("ptxas"))
    try:
        with tempfile.TemporaryDirectory(prefix="nvdsl-") as folder:
            Path(folder, "kernel.ptx").write_text(ptx, encoding="utf-8")
            log = _run([tool, *FLAGS, "kernel.ptx", "-o", "kernel.cubin"], folder, line)
            return Path(folder, "kernel.cubin").read_bytes(), log
    except CompileError as error:
        raise _at_its_source(error, ptx) from None
    except OSError as error:
        raise CompileError(f"ptxas could not run in a temporary folder: {error}", line) from None


def _at_its_source(error: CompileError, ptx: str) -> CompileError:
    """Quote the PTX that ptxas blames, and point to the Python line that it came from."""
    if not (blamed := re.search(r"kernel\.ptx, line (\d+);", error.message)):
        return error
    lines = ptx.split("\n")[: int(blamed[1])]
    line = error.line
    if places := re.findall(r"\.loc\s+(\d+) (\d+)", "\n".join(lines)):
        file, number = places[-1]
        if found := re.search(rf'\.file\s+{file} "(.*)"', ptx):
            path = found[1].replace('" "', os.sep).encode().decode("unicode_escape")
            line = SourceLine(os.fsdecode(path.encode("latin-1")), int(number))
    return CompileError(f"{error.message}\nin the PTX `{' '.join(lines[-1].split())}`", line)


def disassemble(cubin: bytes) -> str:
    tool = os.path.abspath(require_tool("nvdisasm"))
    with tempfile.TemporaryDirectory(prefix="nvdsl-") as folder:
        Path(folder, "kernel.cubin").write_bytes(cubin)
        return _run([tool, "--print-code", "--print-line-info", "kernel.cubin"], folder, None)


def registers(log: str) -> int:
    return max(map(int, re.findall(r"Used (\d+) registers", log)), default=0)


def spill_bytes(log: str) -> int:
    return sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def performance_notes(log: str) -> list[str]:
    """ptxas's C75xx notes: it ignored `setmaxnreg`, or serialised wgmma."""
    return list(dict.fromkeys(re.findall(r"\(C75\d\d\).*", log)))
