"""What a clock knows of other clusters: a vector for each, in a trie that is never changed.

Clocks hand these on at every barrier, and mostly hold the same. Joining two skips the branches
that they share, so a chain through many blocks stays cheap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import numpy as np

from nvdsl.sim.values import NDArray

Vectors = Mapping[int, Mapping[int, Mapping[int, NDArray]]]
Child = TypeVar("Child")
_BITS = 4


def single(cluster: int, vector: NDArray) -> Vectors:
    return {cluster >> 2 * _BITS: {cluster >> _BITS: {cluster: vector}}}


def vector_of(vectors: Vectors, cluster: int) -> NDArray | None:
    return vectors.get(cluster >> 2 * _BITS, {}).get(cluster >> _BITS, {}).get(cluster)


def _later(a: NDArray, b: NDArray) -> NDArray:
    if not np.count_nonzero(a > b):
        return b
    return np.maximum(a, b) if np.count_nonzero(b > a) else a


def _joined(
    join: Callable[[Child, Child], Child], a: Mapping[int, Child], b: Mapping[int, Child]
) -> Mapping[int, Child]:
    """Where one holds all that the other does, the result is that very object."""
    if a is b or not b:
        return a
    newer, is_b = {}, a.keys() <= b.keys()
    for key, theirs in b.items():
        ours = a.get(key)
        if ours is not theirs:
            child = theirs if ours is None else join(ours, theirs)
            is_b = is_b and child is theirs
            if child is not ours:
                newer[key] = child
    if is_b:
        return b
    return {**a, **newer} if newer else a


joined_vectors: Callable[[Vectors, Vectors], Vectors]
joined_vectors = partial(_joined, partial(_joined, partial(_joined, _later)))
