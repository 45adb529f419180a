"""The `vector` dialect, on one dimension. Its loads and stores are with the memrefs'."""

from __future__ import annotations

from functools import reduce

import numpy as np

from nvdsl.core.errors import MemoryAccessError
from nvdsl.sim.machine.accumulators import moving
from nvdsl.sim.machine.decode import Op, handles
from nvdsl.sim.machine.strand import Step, Strand
from nvdsl.sim.ops.arith import BINARY
from nvdsl.sim.values import (
    NDArray,
    Registers,
    Value,
    element,
    reinterpret,
    spread,
    stack,
)


def _lanes(value: Value) -> int:
    return int(value.shape[-1]) if value.ndim else 1


def _with_rows(vector: NDArray, rows: Value, value: Value) -> NDArray:
    changed = np.repeat(vector, max(_lanes(value) // _lanes(vector), 1), axis=1)
    changed[rows] = value
    return changed


@handles("vector.broadcast")
def _broadcast(op: Op) -> Step:
    length = op.length() or 1
    return op.computes(lambda value: np.broadcast_to(value, (length, _lanes(value))))


@handles("vector.step")
def _step(op: Op) -> None:
    op.is_constant(np.arange(op.length() or 1, dtype=op.dtype())[:, None])


def _position_mask(op: Op) -> Value:
    """A function from a run-time position to a `[length, lanes]` mask."""
    length, line = op.length(op.operand_type(len(op.operands) - 2)) or 1, op.line

    def mask(position: Value) -> NDArray:
        chosen = np.arange(length)[:, None] == position
        if not chosen.any(axis=0).all():
            raise MemoryAccessError(f"an index is outside a vector of {length} elements", line)
        return chosen  # type: ignore[no-any-return]

    return mask


@handles("vector.extract", "llvm.extractelement")
def _extract(op: Op) -> Step:
    if len(op.operands) == 1:
        (position,) = op.numbers("static_position")
        return op.moves(lambda vector: element(vector, position))
    mask = _position_mask(op)

    def pick(vector: NDArray, position: Value) -> Value:
        lanes = max(_lanes(vector), _lanes(position))
        return element(spread(vector, lanes).T[spread(mask(position), lanes).T][None], 0)

    return op.computes(pick)


@handles("vector.insert")
def _insert(op: Op) -> Step:
    if len(op.operands) == 2:
        (position,) = op.numbers("static_position")
        return op.moves(lambda value, vector: _with_rows(vector, position, value))
    mask = _position_mask(op)
    return op.computes(lambda value, vector, position: np.where(mask(position), value, vector))


@handles("vector.from_elements")
def _from_elements(op: Op) -> Step:
    op.length()
    return op.moves(lambda *scalars: stack(scalars))


@handles("vector.to_elements")
def _to_elements(op: Op) -> Step:
    (source,), results = op.operands, op.results
    pickers = [lambda vector, row=row: element(vector, row) for row in range(len(results))]
    picks = [moving(pick) for pick in pickers] if op.carries_pending else pickers

    def step(strand: Strand, r: Registers) -> None:
        vector = r[source]
        for result, pick in zip(results, picks, strict=True):
            r[result] = pick(vector)

    return step


@handles("vector.extract_strided_slice")
def _extract_slice(op: Op) -> Step:
    (start,), length = op.numbers("offsets"), op.length() or 1
    return op.moves(lambda vector: vector[start : start + length])


@handles("vector.insert_strided_slice")
def _insert_slice(op: Op) -> Step:
    (start,) = op.numbers("offsets")
    return op.moves(lambda part, vector: _with_rows(vector, slice(start, start + len(part)), part))


def _concatenate(a: NDArray, b: NDArray) -> NDArray:
    lanes = max(_lanes(a), _lanes(b))
    return np.concatenate([spread(a, lanes), spread(b, lanes)])


@handles("vector.shuffle")
def _shuffle(op: Op) -> Step:
    rows = np.array(op.numbers("mask"))
    return op.moves(lambda a, b: _concatenate(a, b)[rows])


@handles("vector.interleave")
def _interleave(op: Op) -> Step:
    rows = np.arange(op.length() or 1).reshape(2, -1).T.ravel()
    return op.computes(lambda a, b: _concatenate(a, b)[rows])


@handles("vector.bitcast", "llvm.bitcast", "vector.shape_cast")
def _bitcast(op: Op) -> Step:
    dtype, vector = op.dtype(), op.length() is not None
    return op.computes(lambda value: reinterpret(value, dtype, vector=vector))


@handles("vector.reduction")
def _reduction(op: Op) -> Step:
    kind = op.word("kind")
    combine = BINARY[kind if kind in BINARY else kind + ("i" if op.dtype().kind in "ib" else "f")]

    def total(vector: NDArray, *start: Value) -> Value:
        return reduce(combine, [*start, *(element(vector, row) for row in range(len(vector)))])

    return op.computes(total)
