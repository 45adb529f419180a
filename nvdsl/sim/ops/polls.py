"""An atomic read that tells the memory model how its value will be compared."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nvdsl.sim import access
from nvdsl.sim.machine.comparisons import Link, other_operands
from nvdsl.sim.machine.decode import Op
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.memory.actors import AccessSite
from nvdsl.sim.ops.arith import BINARY, integer_comparison, unsigned
from nvdsl.sim.values import NDArray, Registers, Value, spread

# Applies a link to several values of a flag, given what one lane has in each register.
_Applied = Callable[[NDArray, Callable[[int], Value]], NDArray]


def _applied(op: Op, link: Link) -> _Applied:
    name = link.op.name.removeprefix("arith.")
    if name.startswith("ext"):
        wide = op.dtype(link.op.result.type)
        return lambda values, _: (unsigned(values) if name == "extui" else values).astype(wide)
    is_comparison = name == "cmpi"
    combine = (
        integer_comparison(link.op.attributes["predicate"].value) if is_comparison else BINARY[name]
    )
    (other,) = map(op.decoder.register, other_operands(link))
    if link.place:
        return lambda values, held: combine(held(other), values)
    return lambda values, held: combine(values, held(other))


def poll(op: Op, site: AccessSite) -> Step:
    pointer, out, dtype = op.operands[0], op.result, op.dtype()
    ways = [[_applied(op, link) for link in way] for way in op.decoder.polls[op.view.operation]]

    def step(strand: Strand, r: Registers) -> None:
        def outcomes(thread: int, values: NDArray) -> NDArray:
            lane = strand.team.threads.searchsorted(thread)
            table = np.empty((len(ways), len(values)), bool)
            for row, way in zip(table, ways, strict=True):
                results = values
                for apply in way:
                    results = apply(results, lambda x: spread(r[x], strand.size)[lane])
                row[:] = results
            return table

        r[out] = access.load_flag(strand, site, r[pointer], dtype, outcomes)

    return step
