"""Counter-based random numbers: Philox 4x32 with ten rounds (Salmon and others, 2011)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

from nvdsl.core import dtypes
from nvdsl.core.errors import TraceError
from nvdsl.lang.values.functions import cos, log, sqrt
from nvdsl.lang.values.number import Integer, Number, dtype_of, elementwise, typed
from nvdsl.tile.tensors import Tensor

Counters = TypeVar("Counters", Tensor, Number)
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_FRACTION_BITS = 24


def _halves(wide: Number) -> tuple[Number, Number]:
    return wide.astype(dtypes.u32), (wide >> 32).astype(dtypes.u32)


def _philox(seed: Integer, counter: Integer) -> tuple[Number, ...]:
    for x in (seed, counter):
        if not dtype_of(x).is_integer:
            raise TraceError(f"a seed and a counter must be integers, unlike {x!r}")
    first_key, second_key = _halves(typed(seed, dtypes.u64))
    a, b = _halves(typed(counter, dtypes.u64))
    c = d = typed(0, dtypes.u32)
    for _ in range(_ROUNDS):
        low_a, high_a = _halves(a.astype(dtypes.u64) * _MULTIPLIERS[0])
        low_c, high_c = _halves(c.astype(dtypes.u64) * _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ first_key, low_c, high_a ^ d ^ second_key, low_a
        first_key, second_key = first_key + _KEY_STEPS[0], second_key + _KEY_STEPS[1]
    return a, b, c, d


def _fraction(word: Number) -> Number:
    return (word >> 32 - _FRACTION_BITS).astype(dtypes.f32) * 2.0**-_FRACTION_BITS


def _drawn(shape: Callable[..., Number], seed: Integer, counters: Counters) -> Counters:
    return elementwise(lambda *numbers: shape(*_philox(*numbers)))(seed, counters)  # type: ignore[return-value]


def random_bits(seed: Integer, counters: Counters) -> Counters:
    """A u32 for each counter, which depends only on that counter and the seed, of 64 bits each."""
    return _drawn(lambda word, *_: word, seed, counters)


def random(seed: Integer, counters: Counters) -> Counters:
    """As `random_bits`, but an f32 that is uniform from 0 up to, and never, 1."""
    return _drawn(lambda word, *_: _fraction(word), seed, counters)


def random_normal(seed: Integer, counters: Counters) -> Counters:
    """As `random_bits`, but an f32 with a mean of 0 and a variance of 1."""

    def box_muller(a: Number, b: Number, *_: Number) -> Number:
        return sqrt(-2 * log(1 - _fraction(a))) * cos(2 * math.pi * _fraction(b), fast=True)

    return _drawn(box_muller, seed, counters)
