"""One traced function, everything that is made from it on demand, and a call of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from nvdsl.compiler import cache
from nvdsl.compiler.binary import Compiled, CompiledKernel, count_registers, warn_if_slow
from nvdsl.core import dtypes
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import ArgumentError
from nvdsl.core.program import Program
from nvdsl.runtime import earlier_calls
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu
from nvdsl.runtime.executor import DeviceMemory, Loans, store
from nvdsl.runtime.host import scalars
from nvdsl.runtime.host import steps as host
from nvdsl.runtime.host.lowering import Known, Lowering
from nvdsl.runtime.host.routine import Numbers, Routine, as_launch
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.launcher import Launcher
from nvdsl.runtime.libraries import autograd, mirrors
from nvdsl.runtime.libraries.adapters import ArrayInfo
from nvdsl.runtime.memo import Memo


class Build:
    """`names` are those of the arguments that are not None."""

    def __init__(
        self, traced: bytes, index_bits: int, bounded_waits: bool, names: Sequence[str]
    ) -> None:
        self.traced, self.index_bits, self.bounded_waits = traced, index_bits, bounded_waits
        self._names = names
        self._functions: dict[Gpu, dict[str, object]] = {}
        self._launchers: Memo[Launcher] = Memo(64)

    @cached_property
    def lowered(self) -> tuple[Program, host.HostFunction]:
        def lower() -> tuple[Program, host.HostFunction]:
            from nvdsl.compiler.outline import build_program  # a warm cache needs no compiler

            program = build_program(self.traced, self.index_bits, bounded_waits=self.bounded_waits)
            return program, host.read_host(program.host)

        classes = host.HostFunction, host.HostBlock, host.HostOp, host.MemrefType
        return cache.cached((self.traced, self.index_bits, self.bounded_waits), lower, classes)

    @cached_property
    def routine(self) -> Routine:
        return Routine(Lowering(*self.lowered, self._names, {}))

    @cached_property
    def kernels(self) -> dict[str, CompiledKernel]:
        return {name: CompiledKernel(each) for name, each in self.lowered[0].kernels.items()}

    @property
    def compiled(self) -> Compiled:
        return Compiled(self.traced, list(self.kernels.values()))

    def functions(self, device: Gpu) -> dict[str, object]:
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

    def launcher(self, device: Gpu, known: Known | None = None) -> Launcher:
        """With `known`, one for only such calls, with much of the arithmetic done already."""
        if (found := self._launchers.get(key := (device, repr(known)))) is None:
            routine = (
                Routine(Lowering(*self.lowered, self._names, known)) if known else self.routine
            )
            found = self._launchers.keep(key, Launcher(device, routine, self.functions(device)))
        return found


def _bits_of(mask: int, count: int) -> set[int]:
    return {number for number in range(count) if mask >> number & 1}


class PlannedCall:
    """A call that has been traced and checked against every limit, but not run."""

    simulated_launches = 0  # in this process, so that `nvdsl check` can tell if it checked anything

    def __init__(self, arguments: Sequence[Argument], build: Build, reads_alignment: bool = False):
        self.build, routine = build, build.routine
        self.reads_alignment = reads_alignment  # whether the trace may depend on alignments
        types = iter(routine.lowered.types)
        # A Python float that reaches f64 arithmetic is compiled as one.
        self.arguments = [
            each._replace(type=dtypes.f64) if each.type and next(types) == "f64" else each
            for each in arguments
        ]
        self.arrays = [each for each in self.arguments if isinstance(each.value, ArrayInfo)]
        self.effects = effects = routine.plan(self.numbers())
        self.used_buffers = _bits_of(effects.used, len(self.arrays))
        self.written_buffers = _bits_of(effects.written, len(self.arrays))
        watched = routine.lowered.watched
        self.overlaps = (*sorted(watched[i] for i in _bits_of(effects.overlapping, len(watched))),)

    @property
    def written(self) -> list[Argument]:
        return [self.arrays[number] for number in sorted(self.written_buffers)]

    def numbers(self, addresses: Sequence[int] = ()) -> Numbers:
        """With the arrays at these addresses, or else where they are."""
        found: list[object] = []
        moved = iter(addresses)
        for _, kind, value, _ in self.arguments:
            if isinstance(kind, DType):
                found.append(scalars.passed(value, kind))
            elif kind is not None:
                found += next(moved, value.address), value.shape, value.strides
        return tuple(found)

    def check_arrays(self) -> None:
        """Check what planning leaves open: whether outputs are writable, and where arrays lie."""
        for each in self.written:
            if not each.value.writable:
                raise ArgumentError(f"{each.name} is read-only, but the function may write to it")
        if self.effects.misplaced:
            raise self.effects.misplaced

    def admit(self, name: str) -> None:
        """The last step before the function `name` runs."""
        self.check_arrays()
        used = [self.arrays[number].given for number in sorted(self.used_buffers)]
        autograd.announce(name, used, [each.given for each in self.written])

    def copies(self, *, on_gpu: bool) -> list[mirrors.Mirror]:
        """Of the arrays that the device cannot reach."""
        used = {number: self.arrays[number].value for number in self.used_buffers}
        return mirrors.group({n: x for n, x in used.items() if not on_gpu or x.device is None})

    @contextmanager
    def mirrored(self, memory: DeviceMemory, copied: Sequence[mirrors.Mirror]) -> Iterator[Numbers]:
        """Its numbers, with the `copied` arrays in the device's memory. Outputs come back."""
        addresses, starts = [each.value.address for each in self.arrays], []
        written = self.written_buffers
        with Loans(memory) as borrow:
            for mirror in copied:
                name = " and ".join(self.arrays[number].name for number in sorted(mirror.arrays))
                start = borrow(mirror.padding + mirror.high - mirror.low, name)
                for number in mirror.arrays:
                    addresses[number] = start + mirror.offset(number)
                starts.append((mirror, start + mirror.padding))
                memory.mirror(start + mirror.padding, mirror.load(), mirror.low)
            yield self.numbers(addresses)
            for mirror, start in starts:
                if not written.isdisjoint(mirror.arrays):
                    mirror.store(memory.read(start, mirror.high - mirror.low), written)

    def simulate(self) -> None:
        from nvdsl.sim import Simulator  # a process that has a GPU need not pay for this import

        routine, copies = self.build.routine, self.copies(on_gpu=False)
        starts_early = any(site.kernel.early_launch for site in routine.lowered.sites)
        earlier = earlier_calls.resume(starts_early=starts_early)
        device = Simulator(count_registers, earlier.stream)
        with Loans(device) as borrow, self.mirrored(device, copies) as numbers:
            steps, _ = routine.evaluate(borrow, [*routine.lowered.sites, None], *numbers)
            for site, values in steps:
                if site is None:
                    store(device, *values)
                else:
                    PlannedCall.simulated_launches += 1
                    device.launch(as_launch(site, *values))
        earlier_calls.suspend(earlier, [(x, self.arrays[min(x.arrays)].given) for x in copies])
