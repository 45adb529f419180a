"""A kernel's cubin, and the view of a compilation that `fn.compile()` returns."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from nvdsl.compiler import cache, ptxas, tree
from nvdsl.compiler.isolation import in_child
from nvdsl.core.errors import CompileError, PerformanceWarning, SourceLine, user_line
from nvdsl.core.program import Kernel
from nvdsl.emit.context import readable

_MOST_WORKERS = 16


@dataclass(frozen=True)
class _Binary:
    ptx: str
    cubin: bytes
    log: str


def _build(kernel: Kernel) -> _Binary:
    from nvdsl.compiler import codegen  # a warm cache needs no code generator

    ptx = codegen.generate(kernel, ptxas.find_libdevice())
    return _Binary(ptx, *ptxas.assemble(ptx, kernel.line))


class CompiledKernel:
    """One kernel at each stage. The stages after `lowered` are built on first use."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.name = kernel.name
        self.shared_bytes = kernel.shared_bytes

    def __repr__(self) -> str:
        return f"<compiled kernel {self.name}>"

    @cached_property
    def _binary(self) -> _Binary:
        return self._cached(lambda: _build(self._kernel))

    def _cached(self, build: Callable[[], _Binary]) -> _Binary:
        tools = [ptxas.require_tool("ptxas"), *filter(None, [ptxas.find_libdevice()])]
        inputs = self._kernel, ptxas.FLAGS, *map(cache.file_identity, tools)
        return cache.cached(inputs, build, [_Binary])

    def build_in_child(self) -> None:
        """Build it in another process, since MLIR holds the interpreter's lock."""
        if "_binary" not in vars(self):
            kernel = self._kernel
            self._binary = self._cached(lambda: in_child("a kernel", kernel.line, _build, kernel))

    @cached_property
    def lowered(self) -> str:
        """What both the simulator and the code generator start from."""
        return readable(self._kernel.source)

    @cached_property
    def nvvm(self) -> str:
        """The `llvm` and `nvvm` ops that LLVM was given."""
        from nvdsl.compiler import codegen

        _ = self._binary  # only building tries unfamiliar ops in a process of their own
        return codegen.nvvm_text(self._kernel)

    @property
    def ptx(self) -> str:
        return self._binary.ptx

    @property
    def cubin(self) -> bytes:
        return self._binary.cubin

    @property
    def log(self) -> str:
        """What ptxas printed."""
        return self._binary.log

    @cached_property
    def sass(self) -> str:
        """The machine code, with source lines. It needs nvdisasm."""
        return ptxas.disassemble(self.cubin)

    @property
    def registers(self) -> int:
        """Registers for each thread at entry."""
        return ptxas.registers(self.log)

    @property
    def spill_bytes(self) -> int:
        return ptxas.spill_bytes(self.log)


def count_registers(kernel: Kernel) -> int | None:
    """What each thread uses at entry, or None on a machine without ptxas."""
    return CompiledKernel(kernel).registers if ptxas.find_tool("ptxas") else None


def _build_each(kernels: Sequence[Kernel]) -> list[_Binary | str]:
    built: list[_Binary | str] = []
    for kernel in kernels:
        try:
            built.append(CompiledKernel(kernel)._binary)
        except CompileError as error:
            built.append(error.message)
    return built


def build_side_by_side(kernels: Sequence[CompiledKernel]) -> list[CompileError | None]:
    """Build in child processes, since MLIR holds the interpreter's lock. Return what failed."""
    workers = min(len(kernels), os.cpu_count() or 1, _MOST_WORKERS)
    failures: list[CompileError | None] = [None] * len(kernels)

    def work(first: int) -> None:
        share = kernels[first::workers]
        results = in_child("a kernel", None, _build_each, [kernel._kernel for kernel in share])
        for i, result in zip(range(first, len(kernels), workers), results, strict=True):
            if isinstance(result, str):
                failures[i] = CompileError(result, kernels[i]._kernel.line)
            else:
                kernels[i]._binary = result

    with ThreadPoolExecutor(max(workers, 1)) as pool:
        list(pool.map(work, range(workers)))
    return failures


def warn_if_slow(compiled: CompiledKernel) -> None:
    """Build the kernel, and pass on what ptxas says about its speed."""
    kernel = compiled._kernel
    notes: dict[str, SourceLine | None] = dict.fromkeys(
        ptxas.performance_notes(compiled.log), kernel.line
    )
    if compiled.spill_bytes:
        cause, line = kernel.fullest or (f"each thread has {compiled.registers} registers", None)
        spill = f"it spills {compiled.spill_bytes:,} bytes to local memory; {cause}"
        notes[spill] = line or kernel.line
    for note, line in notes.items():
        line = line or user_line()
        place = (line.file, line.number) if line else (compiled.name, 0)
        warnings.warn_explicit(f"{compiled.name}: {note}", PerformanceWarning, *place)


class Compiled:
    """A function compiled for one signature.

    Text is that of all its `kernels`, one after another, and a count is their largest.
    """

    def __init__(self, traced: bytes, kernels: Sequence[CompiledKernel]) -> None:
        self._traced = traced
        self.kernels = tuple(kernels)

    @cached_property
    def mlir(self) -> str:
        """The IR as it was traced."""
        return readable(self._traced)

    def tree(self, depth: int | None = None, *, colour: bool | None = None) -> str:
        """Launches, shared memory, roles, loops and operations, each with its Python line.

        `depth` limits the levels. By default it has colour if standard output is a terminal.
        """
        return tree.render(self._traced, [each._kernel for each in self.kernels], depth, colour)

    def _text(self, stage: str) -> str:
        return "\n".join(getattr(kernel, stage) for kernel in self.kernels)

    def _largest(self, count: str) -> int:
        return max((getattr(kernel, count) for kernel in self.kernels), default=0)

    lowered = property(lambda self: self._text("lowered"))
    nvvm = property(lambda self: self._text("nvvm"))
    ptx = property(lambda self: self._text("ptx"))
    sass = property(lambda self: self._text("sass"))
    log = property(lambda self: self._text("log"))
    registers = property(lambda self: self._largest("registers"))
    spill_bytes = property(lambda self: self._largest("spill_bytes"))
    shared_bytes = property(lambda self: self._largest("shared_bytes"))

    @property
    def cubin(self) -> bytes:
        if len(self.kernels) != 1:
            raise CompileError(
                f"the function has {len(self.kernels)} kernels, each with its own cubin; "
                "choose one from .kernels"
            )
        return self.kernels[0].cubin
