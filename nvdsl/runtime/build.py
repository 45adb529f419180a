"""One traced function, and everything that is made from it on demand."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from nvdsl.compiler import cache
from nvdsl.compiler.binary import Compiled, CompiledKernel, warn_if_slow
from nvdsl.core.program import Program
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.host import steps as host
from nvdsl.runtime.host.plan import Plan
from nvdsl.runtime.host.planner import make_plan
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries.adapters import Array
from nvdsl.runtime.memo import Memo


class Build:
    def __init__(self, traced: bytes, index_bits: int, bounded_waits: bool) -> None:
        self.traced = traced
        self._options = index_bits, bounded_waits
        self._plans: Memo[Plan] = Memo(1024)
        self._functions: dict[Gpu, dict[str, Any]] = {}

    @cached_property
    def lowered(self) -> tuple[Program, host.HostFunction]:
        def lower() -> tuple[Program, host.HostFunction]:
            from nvdsl.compiler.outline import build_program  # a warm cache needs no compiler

            index_bits, bounded_waits = self._options
            program = build_program(self.traced, index_bits, bounded_waits=bounded_waits)
            return program, host.read_host(program.host)

        classes = host.HostFunction, host.Block, host.Op, host.MemrefType
        return cache.cached((self.traced, *self._options), lower, classes)

    @cached_property
    def kernels(self) -> dict[str, CompiledKernel]:
        return {name: CompiledKernel(each) for name, each in self.lowered[0].kernels.items()}

    @property
    def compiled(self) -> Compiled:
        return Compiled(self.traced, list(self.kernels.values()))

    def plan(self, arguments: Sequence[Argument]) -> Plan:
        values = [argument.value for argument in arguments]
        key = tuple([value[:3] if isinstance(value, Array) else repr(value) for value in values])
        return self._plans.get(key) or self._plans.keep(key, make_plan(*self.lowered, arguments))

    def functions(self, device: Gpu) -> dict[str, Any]:
        """The kernels, loaded on `device`, by their source."""
        if device not in self._functions:
            for compiled in self.kernels.values():
                warn_if_slow(compiled)
            with driver.active(device.ordinal):
                self._functions[device] = {
                    kernel.source: device.function(kernel, self.kernels[name].cubin)
                    for name, kernel in self.lowered[0].kernels.items()
                }
        return self._functions[device]
