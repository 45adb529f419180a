"""Launching a known call with other addresses or scalars, by patching its argument buffers."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from nvdsl.call.calls import Repeat, launcher
from nvdsl.core import dtypes, hopper
from nvdsl.core.program import Launch, TensorMap, View
from nvdsl.runtime.cuda import driver
from nvdsl.runtime.cuda.gpu import Gpu, ReadyLaunch
from nvdsl.runtime.host import parameters
from nvdsl.runtime.host.plan import Plan, moved, placed
from nvdsl.runtime.host.signature import Argument
from nvdsl.runtime.libraries.adapters import Array, stream_reader
from nvdsl.runtime.memo import Memo

_POINTERS = struct.Struct("<QQ")
_DOUBLE = struct.Struct("<d")
_SCALARS: dict[Any, struct.Struct] = {
    (int, dtypes.i32): struct.Struct("<i"),
    (float, dtypes.f32): struct.Struct("<f"),
}

# Writes into an argument buffer, given the value of the argument at a position.
Patch = tuple[Callable[[Any], None], int]


class Template:
    """The launches of a plan that does nothing else, for flat arguments on one GPU.

    An array may move, and a Python number may change if the host only hands it to kernels.
    `heads` is the start of a call's key, which has an address for each array. If the trace was
    `aligned` to these arrays, they may move only by multiples of 16 bytes.
    """

    def __init__(
        self,
        device: Gpu,
        plan: Plan,
        functions: Mapping[str, Any],
        arguments: Sequence[Argument],
        heads: Sequence[Hashable],
        aligned: bool = False,
    ) -> None:
        self._device, self._plan, self._functions = device, plan, functions
        self._arrays = {i: a.value for i, a in enumerate(arguments) if isinstance(a.value, Array)}
        self._scalars = {
            position: _DOUBLE if position in plan.doubles else _SCALARS[type(each.given), each.type]
            for position, each in enumerate(arguments)
            if (type(each.given), each.type) in _SCALARS and position not in plan.computed_on
        }
        free = self._arrays.keys() | self._scalars.keys()
        self._fixed = [
            (position, head) for position, head in enumerate(heads) if position not in free
        ]
        self._positions = list(self._arrays)  # by buffer number
        self._aligned = [(i, array.address) for i, array in self._arrays.items() if aligned]
        # Two positions, and the distances between their addresses at which their spans meet.
        self._apart: list[tuple[int, int, int, int]] = []
        for pair in plan.watched_pairs:
            i, j = (self._positions[number] for number in pair)
            a, b = (self._arrays[at]._replace(address=0).span for at in (i, j))
            self._apart.append((i, j, a[0] - b[1], a[1] - b[0]))
        self._lock = threading.Lock()

    def launch(self, heads: Sequence[Any], args: Sequence[Any]) -> bool:
        """False, with nothing done, if this call needs the full path."""
        for position, head in self._fixed:
            if heads[position] != head:
                return False
        for position, address in self._aligned:
            if (heads[position] - address) % hopper.TMA_ALIGNMENT:
                return False
        for first, second, low, high in self._apart:
            if low < heads[second] - heads[first] < high:
                return False
        for needed in self._plan.alignments:
            view = needed.view
            start = heads[self._positions[view.base]] + view.offset * view.dtype.itemsize
            if start % needed.boundary or not start:
                return False
        with self._lock:
            moves, changes, launch_all = self._prepared
            try:
                for patch, position in changes:
                    patch(args[position])
            except (struct.error, OverflowError):
                return False
            for patch, position in moves:
                patch(heads[position])
            launch_all()
        return True

    @cached_property
    def _prepared(self) -> tuple[list[Patch], list[Patch], Repeat]:
        """The patches for addresses, those for scalars, and what launches the patched buffers."""
        device, arrays = self._device, self._arrays.values()
        addresses = [array.address for array in arrays]
        moves: list[Patch] = []
        changes: list[Patch] = []
        launches = []
        for step, launch in enumerate(self._plan.steps):
            assert isinstance(launch, Launch)
            function = self._functions[launch.kernel.source]
            with driver.active(device.ordinal):
                launches.append(ReadyLaunch(device, function, placed(launch, addresses)))
            buffer, starts = launches[-1].values, parameters.packed_starts(launch.kernel)
            for index, (value, start) in enumerate(zip(launch.arguments, starts, strict=True)):
                source = self._plan.forwarded.get((step, index))
                if isinstance(value, View):
                    moves.append((partial(_move, buffer, start), self._positions[value.base]))
                elif isinstance(value, TensorMap):
                    patch = partial(_move_map, device, value, Memo(256), buffer, start)
                    moves.append((patch, self._positions[value.view.base]))
                elif source is not None and source in self._scalars:
                    changes.append(
                        (partial(self._scalars[source].pack_into, buffer, start), source)
                    )
        current_stream = stream_reader(frozenset(each.library for each in arrays), device.ordinal)
        return moves, changes, launcher(device, launches, current_stream)


def _move(buffer: Any, start: int, address: int) -> None:
    _POINTERS.pack_into(buffer, start, address, address)


def _move_map(
    device: Gpu, tensor_map: TensorMap, known: Memo[bytes], buffer: Any, start: int, address: int
) -> None:
    encoded = known.get(address)
    if encoded is None:
        with driver.active(device.ordinal):
            encoded = known.keep(address, device.encode(moved(tensor_map, address)))
    buffer[start : start + len(encoded)] = encoded
