"""`nv.asm`: the user's Python function runs in place of the PTX."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from nvdsl.core import dtypes, simulations
from nvdsl.core.dtypes import DType
from nvdsl.core.errors import KernelError
from nvdsl.core.hopper import WARP_SIZE
from nvdsl.core.simulations import Simulation
from nvdsl.sim.machine.decode import Op
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.machine.undefined import using
from nvdsl.sim.ops.asm_effects import crosses_lanes, unchecked_instruction
from nvdsl.sim.ops.warp import collective
from nvdsl.sim.values import NDArray, Registers, spread

_BY_NAME = {dtype.name: dtype for dtype in dtypes.ALL}


class _WrongResult(Exception):
    pass


def simulated(op: Op, text: str) -> Step:
    if unchecked := unchecked_instruction(text):
        raise KernelError(
            f"the simulator cannot check {unchecked[0]} in the inline PTX {text!r}, as simulate= "
            f"cannot touch memory or order threads; use {unchecked[1]}",
            op.line,
        )
    function = simulations.named(op.attribute(simulations.ATTRIBUTE).value)
    if function is None:
        raise KernelError(
            f"the simulator cannot run the inline PTX {text!r}; "
            "give nv.asm a Python function for it, as simulate=",
            op.line,
        )
    types = [_BY_NAME[name] for name in op.attribute(simulations.DTYPES).value.split(",") if name]
    count = len(types) - len(op.operands)
    results, inputs = types[:count], list(zip(op.operands, types[count:], strict=True))
    letters = op.attribute("constraints").value.split(",")[:count]
    # The simulator keeps every integer signed, and a float in an integer's register as one.
    held = [
        dtype.numpy if letter[-1] in "bfd" else dtypes.SIGNED[dtype.bits].numpy
        for dtype, letter in zip(results, letters, strict=True)
    ]
    out, line, by_warp = op.results, op.line, crosses_lanes(text)
    call = _call_for_each_warp if by_warp else _call

    def step(strand: Strand, r: Registers) -> None:
        lanes = strand.size
        if by_warp and lanes != WARP_SIZE * len(strand.team.warps):
            raise KernelError(f"the inline PTX {text!r} needs all 32 lanes of a warp", line)
        arguments = [np.array(spread(r[x], lanes)).view(dtype.numpy) for x, dtype in inputs]
        try:
            values = call(function, arguments, results, lanes)
        except _WrongResult as error:
            raise KernelError(f"simulate= of the inline PTX {text!r} {error}", line) from None
        except Exception as error:
            message = f"simulate= of the inline PTX {text!r} raised {error!r}"
            raise KernelError(message, line) from error
        bits = tuple(value.view(dtype) for value, dtype in zip(values, held, strict=True))
        if bits:
            r[out[0]] = bits if len(bits) > 1 else bits[0]

    if not by_warp:
        return step
    op.rule = using(op.operands, op.decoder.code.causes, line)
    return collective(op, "inline PTX of a whole warp", step)


def _call_for_each_warp(
    function: Simulation, arguments: Sequence[NDArray], results: Sequence[DType], lanes: int
) -> list[NDArray]:
    values = [np.empty(lanes, dtype.numpy) for dtype in results]
    for first in range(0, lanes, WARP_SIZE):
        warp = slice(first, first + WARP_SIZE)
        parts = _split(function(*(x[warp].copy() for x in arguments)), len(results))
        for value, part, dtype in zip(values, parts, results, strict=True):
            if (converted := _converted(part, dtype)).shape not in ((), (WARP_SIZE,)):
                raise _WrongResult(f"gave {part!r} for a warp; each result is 1 or 32 numbers")
            value[warp] = converted
    return values


def _call(
    function: Simulation, arguments: Sequence[NDArray], results: Sequence[DType], lanes: int
) -> list[NDArray]:
    """Once for all threads; or once for each, if the function takes only single numbers."""
    if arguments and results and lanes > 1:
        with suppress(Exception):  # a true fault is raised again below
            parts = _split(function(*(x.copy() for x in arguments)), len(results))
            if all(np.asarray(part).shape == (lanes,) for part in parts):
                return list(map(_converted, parts, results))
    rows = [_split(function(*(x[lane] for x in arguments)), len(results)) for lane in range(lanes)]
    if any(np.asarray(part).ndim for row in rows for part in row):
        raise _WrongResult(f"gave {rows[0]} for one thread; each result is one number")
    return [
        np.array([_converted(row[i], dtype) for row in rows], dtype.numpy)
        for i, dtype in enumerate(results)
    ]


def _split(returned: object, count: int) -> Sequence[object]:
    if not count:
        return ()
    parts = returned if isinstance(returned, tuple | list) else (returned,)
    if len(parts) != count:
        raise _WrongResult(f"gave {len(parts)} results, but the constraints name {count}")
    return parts


def _converted(part: object, dtype: DType) -> NDArray:
    """Integers wrap, as in a register."""
    if isinstance(part, int) and dtype.is_integer:
        part = np.uint64(part % 2**64)
    values = np.asarray(part)
    is_whole = values.dtype.kind in "biu"
    if not is_whole and not (dtype.is_float and values.dtype in dtypes.BY_NUMPY):
        raise _WrongResult(f"gave {part!r} for a result of {dtype}")
    return values.astype(dtype.numpy)
