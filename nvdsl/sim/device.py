"""The simulator as a device: memory to allocate, and kernels to launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np

import nvdsl.sim.ops  # noqa: F401  (registers the handlers)
from nvdsl.core import dtypes, settings
from nvdsl.core.errors import DeviceError, MemoryAccessError
from nvdsl.core.program import Launch, Parameter, TensorMap, View
from nvdsl.core.residency import MULTIPROCESSORS, RegisterCount, Residency
from nvdsl.sim.machine.decode import decode
from nvdsl.sim.machine.grid import Grid
from nvdsl.sim.machine.scheduler import StrandScheduler
from nvdsl.sim.memory.banks import BankConflicts
from nvdsl.sim.memory.footprints import footprints_in
from nvdsl.sim.memory.overlap import Overlap, Stream
from nvdsl.sim.memory.spaces import ALLOCATION_SHIFT, CHUNK, JUNK, Allocation
from nvdsl.sim.ops.grid import WORKSPACE, WORKSPACE_BYTES
from nvdsl.sim.values import NDArray, Ref, Value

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

    def __init__(
        self, count_registers: RegisterCount = lambda kernel: None, stream: Stream | None = None
    ) -> None:
        """A `stream` carries on from the simulator of the call before."""
        self._count_registers, self._stream = count_registers, stream or Stream()
        self._allocations: dict[int, Allocation] = {}
        self._numbers = itertools.count()

    def allocate(self, size: int, name: str) -> int:
        while True:
            number = 1 + next(self._numbers) % (1 << 22)
            if number not in self._allocations:
                self._allocations[number] = _allocation(number, size, name)
                return number << ALLOCATION_SHIFT

    def free(self, address: int) -> None:
        self._holder(address, 0)
        del self._allocations[address >> ALLOCATION_SHIFT]

    def write(self, address: int, data: NDArray, written: NDArray | None = None) -> None:
        """A step in the stream. Of data that was copied, only the `written` bytes count as set."""
        self._put(address, data, written)
        self._stream.drain()

    def mirror(self, address: int, data: NDArray, origin: int) -> None:
        """Stand in for the caller's memory at `origin`, which a GPU would use where it is."""
        memory = self._put(address, data, None)
        memory.origin = origin - (address - memory.start)

    def _put(self, address: int, data: NDArray, written: NDArray | None) -> Allocation:
        memory = self._holder(address, data.size)
        memory.bytes[address - memory.start :][: data.size] = data.reshape(-1)
        memory.mark_range(address, address + data.size, written)
        return memory

    def read(self, address: int, size: int) -> NDArray:
        memory = self._holder(address, size)
        data = memory.bytes[address - memory.start :][:size].copy()
        if (written := memory.written_in(address, address + size)) is not None:
            data[~written] = JUNK
        return data

    def copy(self, target: int, source: int, size: int) -> None:
        written = self._holder(source, size).written_in(source, source + size)
        self.write(target, self.read(source, size), written)

    def fill(self, address: int, element: bytes, count: int) -> None:
        self.write(address, np.frombuffer(element * count, np.uint8))

    def _holder(self, address: int, size: int) -> Allocation:
        memory = self._allocations.get(address >> ALLOCATION_SHIFT)
        if memory is None or address + size > memory.end:
            raise MemoryAccessError(f"{size:,} bytes at {address:#x} lie in no live array")
        return memory

    def launch(self, launch: Launch) -> None:
        kernel = launch.kernel
        code = decode(kernel.source, kernel.index_bits)
        residency = Residency(kernel, math.prod(launch.block), self._count_registers)
        if kernel.cooperative:
            residency.require(launch.grid)
            self._make_workspace()
        registers, constants = code.registers.copy(), []
        for register, parameter, argument in zip(
            code.parameters, kernel.parameters, launch.arguments, strict=True
        ):
            registers[register] = _as_register(argument, parameter, kernel.index_bits)
            view = argument.view if isinstance(argument, TensorMap) else argument
            if isinstance(view, View):
                memory = self._allocations.get(view.address >> ALLOCATION_SHIFT)
                if memory and parameter.written:
                    memory.watch(view.dtype.itemsize if view is argument else CHUNK)
                if parameter.constant:
                    constants.append(view)
        overlap = Overlap(self._stream.running, constants) if kernel.early_launch else None
        grid = Grid(launch, code.op_names, code.sites, self._allocations, overlap, _BANKS.get())
        try:
            with np.errstate(all="ignore"):
                StrandScheduler(grid, code, registers, residency, settings.sim_seed()).run()
            self._stream.add(
                kernel,
                [each for x in self._allocations.values() for each in footprints_in(x, code.sites)],
                waits=grid.has_waited_for_previous_kernel,
                separates=grid.separates_neighbours,
            )
        finally:
            for memory in self._allocations.values():
                memory.unwatch()

    def _make_workspace(self) -> None:
        workspace = _allocation(WORKSPACE, WORKSPACE_BYTES, "the counter of nv.sync_grid")
        workspace.mark_range(workspace.start, workspace.end)
        workspace.watch()
        self._allocations[WORKSPACE] = workspace


def _as_register(
    argument: View | TensorMap | int | float, parameter: Parameter, index_bits: int
) -> Value:
    if isinstance(argument, View):
        return Ref(argument.base, argument.offset, argument.shape, argument.strides)
    if isinstance(argument, TensorMap):
        return argument
    dtype = parameter.dtype
    if not dtype.is_integer:
        return dtype.numpy.type(argument)
    bits = index_bits if dtype is dtypes.index else dtype.bits
    return np.uint64(int(argument) % 2**64).astype(f"int{bits}")
