"""From products of queries and keys to scores: the scale, the soft cap, a bias and the window."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import nvdsl as nv
from nvdsl.kernels.flash.sequences import Sequence

Positions = TypeVar("Positions", "nv.Integer", "nv.Fragment")

LOG2_E = math.log2(math.e)


class ScoreRule(NamedTuple):
    """Run-time numbers. A None is compiled in, and a causal mask is a `right` of 0."""

    scale: float  # positive: its sign is compiled in
    softcap: float | None
    left: int | None
    right: int | None


def column_offsets(tile: nv.Fragment) -> tuple[nv.Number, nv.Fragment]:
    """This thread's first column, and the distance of each from it, which is a constant."""
    columns = tile.indices(1)
    first = columns.registers()[0]
    return first, columns - first


class Scoring:
    """A logit is `unit` times a score. The softmax multiplies by that, at no cost.

    `positions` are the keys with which a tile's queries line up, and `start` is its first key.
    """

    def __init__(self, rule: ScoreRule, sign: int, is_biased: bool) -> None:
        self.rule, self.sign = rule, sign
        self._unbiased_unit = rule.scale if rule.softcap is None else rule.softcap
        self.unit = 1.0 if is_biased else self._unbiased_unit

    def scores(self, products: nv.Fragment, bias: nv.Fragment | None = None) -> nv.Fragment:
        scale, softcap, _, _ = self.rule
        scores = products if self.sign == 1 else products * self.sign
        if softcap is not None:
            scores = nv.tanh(scores * nv.divide(scale, softcap, fast=True), fast=True)
        if bias is not None:
            scores = nv.fma(scores, self._unbiased_unit, bias.astype(nv.f32))
        return scores

    def first_key(self, position: Positions) -> Positions | int:
        """The first key that a query sees."""
        return 0 if self.rule.left is None else nv.maximum(position - self.rule.left, 0)

    def end_key(self, position: Positions, keys: nv.Integer) -> Positions | nv.Integer:
        """The key after the last that a query sees."""
        right = self.rule.right
        return keys if right is None else nv.minimum(position + (right + 1), keys)

    def key_range(
        self, sequence: Sequence, top: nv.Integer, bottom: nv.Integer
    ) -> tuple[nv.Integer, nv.Integer]:
        """The keys that the queries from `top` up to `bottom` see. It may end before it starts."""
        last = nv.minimum(bottom, sequence.queries) - 1
        return (
            self.first_key(top + sequence.shift),
            self.end_key(last + sequence.shift, sequence.keys),
        )

    def hide_early(
        self, scores: nv.Fragment, positions: nv.Fragment, start: nv.Integer
    ) -> nv.Fragment:
        """Hide the keys before each query's window."""
        if self.rule.left is None:
            return scores
        first, offsets = column_offsets(scores)
        return nv.where(offsets >= self.first_key(positions) - (start + first), scores, -math.inf)

    def hide_late(
        self, scores: nv.Fragment, positions: nv.Fragment, start: nv.Integer, keys: nv.Integer
    ) -> nv.Fragment:
        """Hide the keys after each query's window, and those past the sequence's end."""
        first, offsets = column_offsets(scores)
        end = self.end_key(positions, keys)
        return nv.where(offsets < end - (start + first), scores, -math.inf)
