"""The simulator as a device: memory to allocate, and kernels to launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

import nvdsl.sim.ops  # noqa: F401  (registers the handlers)
from nvdsl.core import dtypes, settings
from nvdsl.core.errors import DeviceError, MemoryAccessError
from nvdsl.core.program import Launch, Parameter, TensorMap, View
from nvdsl.core.residency import RegisterCount, Residency
from nvdsl.sim.machine.decode import decode
from nvdsl.sim.machine.scheduler import MULTIPROCESSORS, Run
from nvdsl.sim.memory.banks import BankConflicts
from nvdsl.sim.memory.spaces import ALLOCATION_SHIFT, PIECE, Allocation
from nvdsl.sim.ops.grid import WORKSPACE, WORKSPACE_BYTES
from nvdsl.sim.values import Array, Ref

_BANKS: ContextVar[BankConflicts | None] = ContextVar("banks", default=None)


@contextmanager
def count_bank_conflicts() -> Iterator[BankConflicts]:
    """Count the bank conflicts of the kernels that are simulated inside the `with` block."""
    banks = BankConflicts()
    token = _BANKS.set(banks)
    try:
        yield banks
    finally:
        _BANKS.reset(token)


def _allocation(number: int, size: int, name: str) -> Allocation:
    if size < 1 << ALLOCATION_SHIFT:
        with suppress(MemoryError):
            return Allocation(number, size, name)
    raise DeviceError(f"{name} needs {size:,} bytes, which is more than the simulator can get")


class Simulator:
    multiprocessors = MULTIPROCESSORS

    def __init__(self, count_registers: RegisterCount = lambda kernel: None) -> None:
        self._count_registers = count_registers
        self._allocations: dict[int, Allocation] = {}
        self._numbers = itertools.count()

    def allocate(self, size: int, name: str) -> int:
        while True:
            number = 1 + next(self._numbers) % (1 << 22)
            if number not in self._allocations:
                self._allocations[number] = _allocation(number, size, name)
                return number << ALLOCATION_SHIFT

    def free(self, address: int) -> None:
        self._bytes(address, 0)
        del self._allocations[address >> ALLOCATION_SHIFT]

    def write(self, address: int, data: Array) -> None:
        self._bytes(address, data.size)[:] = data.reshape(-1)

    def read(self, address: int, size: int) -> Array:
        return self._bytes(address, size).copy()

    def _bytes(self, address: int, size: int) -> Array:
        memory = self._allocations.get(address >> ALLOCATION_SHIFT)
        if memory is None or address + size > memory.end:
            raise MemoryAccessError(f"{size:,} bytes at {address:#x} lie in no live array")
        return memory.bytes[address - memory.start :][:size]

    def launch(self, launch: Launch) -> None:
        kernel = launch.kernel
        code = decode(kernel.source, kernel.index_bits)
        registers = code.registers.copy()
        used = []
        residency = Residency(kernel, math.prod(launch.block), self._count_registers)
        if kernel.cooperative:
            residency.require(launch.grid)
            workspace = _allocation(WORKSPACE, WORKSPACE_BYTES, "the counter of nv.sync_grid")
            self._allocations[WORKSPACE] = workspace
            self.write(workspace.start, np.zeros(WORKSPACE_BYTES, np.uint8))
        for register, parameter, argument in zip(
            code.parameters, kernel.parameters, launch.arguments, strict=True
        ):
            registers[register] = _as_register(argument, parameter, kernel.index_bits)
            if isinstance(argument, View | TensorMap):
                view = argument if isinstance(argument, View) else argument.view
                if memory := self._allocations.get(view.address >> ALLOCATION_SHIFT):
                    used.append(memory)
                    if parameter.written:
                        memory.watch(view.dtype.itemsize if view is argument else PIECE)
        try:
            with np.errstate(all="ignore"):
                seed = settings.sim_seed()
                Run(launch, code, registers, self._allocations, seed, _BANKS.get()).finish()
        finally:
            for memory in used:
                memory.shadow = None


def _as_register(argument: Any, parameter: Parameter, index_bits: int) -> Any:
    if isinstance(argument, View):
        return Ref(argument.base, argument.offset, argument.shape, argument.strides)
    if isinstance(argument, TensorMap):
        return argument
    dtype = parameter.dtype
    if not dtype.is_integer:
        return dtype.numpy.type(argument)
    bits = index_bits if dtype is dtypes.index else dtype.bits
    return np.uint64(int(argument) % 2**64).astype(f"int{bits}")
