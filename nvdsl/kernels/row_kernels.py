"""Kernels that reduce each row and then rewrite it, with the row held in registers meanwhile."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import nvdsl as nv

_WARP = 32


def softmax(row: Row) -> None:
    top = row.reduce(lambda x: x, nv.maximum, -math.inf)

    def power(x: Any) -> Any:
        return nv.exp(x - top, fast=row.dtype.bits == 16)

    scale = 1 / row.reduce(power)
    row.write(lambda x: power(x) * scale)  # a row that is held keeps its powers


def rms_norm(row: Row, eps: Any) -> None:
    scale = nv.rsqrt(row.reduce(lambda x: x * x) / row.width + eps)
    row.write(lambda x, weight: x * scale * weight)


def layer_norm(row: Row, eps: Any) -> None:
    mean = row.reduce(lambda x: x) / row.width
    scale = nv.rsqrt(row.reduce(lambda x: (x - mean) ** 2) / row.width + eps)
    row.write(lambda x, weight, bias: nv.fma((x - mean) * scale, weight, bias))


@dataclass(frozen=True)
class Spread:
    """A row is dealt, `vector` elements at a time, to `threads` threads in each of `blocks` blocks.

    Each thread holds `held` vectors. A row longer than all those is read once for each pass.
    """

    vector: int
    held: int
    threads: int
    blocks: int = 1
    rows: int = 1  # in a block; more than one only if a row takes a warp or less
    resident: int | None = None  # blocks on a multiprocessor, which caps the registers
    early: bool = False

    @property
    def step(self) -> int:
        return self.vector * self.threads * self.blocks


def launch(
    algorithm: Callable[..., None],
    x: Any,
    out: Any,
    vectors: tuple[Any, ...],
    numbers: tuple[Any, ...],
    spread: Spread,
) -> None:
    """Call `algorithm(row, *numbers)` for each row. `vectors` have an element for each column."""
    x, out, *aligned = (
        array.aligned(min(16, spread.vector * array.dtype.itemsize)) for array in (x, out, *vectors)
    )
    count = math.prod(x.shape[:-1])

    @nv.kernel(
        grid=nv.cdiv(count, spread.rows) * spread.blocks,
        block=spread.threads * spread.rows,
        cluster=spread.blocks,
        large_cluster=spread.blocks > 8,
        blocks_per_sm=spread.resident,
    )
    def normalise_rows() -> None:
        number = nv.block_id.x // spread.blocks * spread.rows + nv.thread_id.x // spread.threads
        # Threads without a row stay, because their warp's shuffles need them.
        exists = spread.rows == 1 or number < count
        rest, position = nv.where(exists, number, 0), []
        for extent in x.shape[-2:0:-1]:
            rest, index = divmod(rest, extent)
            position.append(index)
        at = (rest, *position[::-1])
        row = Row(x[at], out[at], aligned, spread, exists)
        row.begin()
        algorithm(row, *numbers)

    normalise_rows()


class Row:
    """One thread's share of a row. Functions get its vectors one by one, as fragments of f32."""

    def __init__(
        self, source: Any, target: Any, vectors: list[Any], spread: Spread, exists: Any
    ) -> None:
        self.width, self.dtype = source.shape[0], target.dtype
        self._source, self._target, self._vectors = source, target, vectors
        self._spread, self._exists = spread, exists
        self._span = spread.step * spread.held
        thread = nv.cluster_rank() * spread.threads + nv.thread_id.x % spread.threads
        self._first = thread * spread.vector

    def begin(self) -> None:
        self._held = self._read(0) if self.width <= self._span else None
        self._early = self._spread.early and [self._others(c, i) for c, i, _ in self._held]
        # Last, so that the loads are under way while the cluster starts.
        self._exchange = nv.ClusterExchange() if self._spread.blocks > 1 else None

    def _load(self, array: Any, column: Any) -> Any:
        return array[column : column + self._spread.vector].load()

    def _read(self, start: Any) -> list[tuple[Any, Any, Any]]:
        """The column of each vector from `start` on, whether it is in the row, and its values."""
        spread, pieces = self._spread, []
        for offset in range(0, min(self._span, self.width), spread.step):
            column = start + offset + self._first
            inside = start + offset + spread.step <= self.width or column < self.width
            values = nv.zeros(spread.vector, self._source.dtype)
            if inside & self._exists:
                values = self._load(self._source, column)
            pieces.append((column, inside, values))
        return pieces

    def _starts(self) -> Any:
        return [0] if self._held else nv.range(0, self.width, self._span, unroll=1)

    def reduce(
        self, function: Callable[..., Any], combine: Any = operator.add, identity: float = 0.0
    ) -> Any:
        """`function` of every element, combined over the whole row."""
        total = nv.const(identity, nv.f32)
        for start in self._starts():
            parts = [
                nv.where(inside, function(values.astype(nv.f32)).reduce(combine)[0], identity)
                for _, inside, values in self._held or self._read(start)
            ]
            total = combine(total, reduce(combine, parts))
        if self._exchange is not None:
            return self._exchange.reduce_all(total, combine)
        if self._spread.threads > _WARP:
            return nv.block_reduce(total, combine)
        return nv.warp_reduce(total, combine, lanes=self._spread.threads)

    def write(self, function: Callable[..., Any]) -> None:
        """Store `function` of each element and of its column's element of each vector."""
        for start in self._starts():
            pieces = self._held or self._read(start)
            # A load cannot pass a store that might alias it, so all loads come first.
            others = self._early or [self._others(column, inside) for column, inside, _ in pieces]
            for (column, inside, values), more in zip(pieces, others, strict=True):
                result = function(*(x.astype(nv.f32) for x in (values, *more)))
                if inside & self._exists:
                    self._target[column : column + self._spread.vector] = result

    def _others(self, column: Any, inside: Any) -> list[Any]:
        return [self._load(vector, nv.where(inside, column, 0)) for vector in self._vectors]
