"""An atomic read that tells the memory model how its value will be compared."""

from __future__ import annotations

import numpy as np

from nvdsl.sim import access
from nvdsl.sim.machine.comparisons import Comparison
from nvdsl.sim.machine.decode import Op
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.memory.actors import AccessSite
from nvdsl.sim.ops.arith import integer_comparison, unsigned
from nvdsl.sim.values import NDArray, Registers, Value, spread


def _compare(test: Comparison, values: NDArray, bound: Value) -> Value:
    values = (unsigned(values) if test.is_unsigned else values).astype(bound.dtype)
    operands = (bound, values) if test.bound_is_first else (values, bound)
    return integer_comparison(test.predicate)(*operands)


def poll(op: Op, site: AccessSite) -> Step:
    decoder, pointer, out, dtype = op.decoder, op.operands[0], op.result, op.dtype()
    tests = [(test, decoder.register(bound)) for test, bound in decoder.polls[op.view.operation]]

    def step(strand: Strand, r: Registers) -> None:
        def outcomes(thread: int, values: NDArray) -> NDArray:
            lane = strand.team.threads.searchsorted(thread)
            rows = [_compare(test, values, spread(r[x], strand.size)[lane]) for test, x in tests]
            return np.reshape(rows, (len(tests), len(values)))

        r[out] = access.load_flag(strand, site, r[pointer], dtype, outcomes)

    return step
