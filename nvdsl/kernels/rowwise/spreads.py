"""How the rows of a softmax or a norm are dealt to threads, from their width and alignment."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import nvdsl as nv
from nvdsl.arrays import Array
from nvdsl.kernels.operands import ALIGNMENT
from nvdsl.kernels.rowwise.reductions import LINE_VECTORS, Spread

_THREADS = 256
_BATCH = 4
# Past 8 iterations in a batch, the registers hold only two blocks, whose shares must be large.
_LIGHT_BATCH, _HEAVY_BATCH, _LARGEST_BATCH = 8, 13, 16
_NARROWEST_SKEWED = 256  # so that there is a thread for each element at a row's ends
_WIDEST_IN_REGISTERS = 8192
# Small shares keep many blocks on a multiprocessor, so that some load while others reduce.
_SMALL_SHARE, _LARGE_SHARE, _LARGEST_SHARE = 32 << 10, 72 << 10, 104 << 10


def widest_vector(x: Array, out: Array) -> tuple[int, int | None]:
    """How many elements of both arrays can move as one, and the `Spread.skew` that this takes."""
    if (x.strides[-1], out.strides[-1]) != (1, 1):
        return 1, None
    size, width = x.dtype.itemsize, x.shape[-1]
    axes = [axis for axis, extent in enumerate(x.shape[:-1]) if extent > 1]
    source, target = ([a.address // size, *(a.strides[i] for i in axes)] for a in (x, out))
    full = ALIGNMENT // size
    vector = math.gcd(full, width, *(n % full for n in source + target))
    in_step = all((a - b) % full == 0 for a, b in zip(source, target, strict=True))
    if vector < full and in_step and width >= _NARROWEST_SKEWED:
        return full, source[0] % full
    return vector, None


@cache
def streamed(width: int, vector: int, skew: int | None) -> Spread:
    """For a kernel that makes one pass, and so need not keep the row."""
    count = width // vector + (0 if skew is None else LINE_VECTORS - 1)
    threads = min(1 << (nv.cdiv(width, 16) - 1).bit_length(), 1024 if width >= 1 << 16 else 512)
    batch = min(nv.cdiv(count, threads), 32 // vector, 8)
    return Spread(vector, batch, threads, rows=128 // threads if threads <= 32 else 1, skew=skew)


def choose(
    width: int,
    itemsize: int,
    vector: int,
    skew: int | None = None,
    *,
    weight_itemsize: int,
    has_large_clusters: Callable[[], bool] = bool,
) -> Spread:
    """`weight_itemsize` is 0 if there are no weights."""
    size, count = width * itemsize, width // vector + (0 if skew is None else LINE_VECTORS - 1)
    if width <= _WIDEST_IN_REGISTERS or vector * itemsize < ALIGNMENT:
        # 16 elements for each thread of one block, and then 32 for each of several.
        threads = min(1 << (nv.cdiv(width, 16) - 1).bit_length(), _THREADS)
        blocks = min(nv.cdiv(width, 32 * _THREADS), 8)
        batch = min(nv.cdiv(count, threads * blocks), 32 // vector + (skew is not None))
        rows = 128 // threads if threads <= 32 else 1
        return Spread(vector, batch, threads, blocks, rows, skew=skew)
    blocks = min(nv.cdiv(size, _SMALL_SHARE), 8)
    if size > blocks * _LARGE_SHARE and size <= 16 * _LARGEST_SHARE and has_large_clusters():
        blocks = 16
    parked, shifts_weights = size <= blocks * _LARGEST_SHARE, weight_itemsize and skew is not None
    iterations = nv.cdiv(count, _THREADS * blocks)
    if parked and (shifts_weights or iterations > _LIGHT_BATCH) and iterations < _HEAVY_BATCH:
        blocks = nv.cdiv(count, _HEAVY_BATCH * _THREADS)
        iterations = nv.cdiv(count, _THREADS * blocks)
    if parked and (_HEAVY_BATCH - 1 if shifts_weights else 0) <= iterations <= _LARGEST_BATCH:
        # With so many 16-bit weights in registers, ptxas may take just too many for a second block.
        resident = 2 if (iterations, weight_itemsize) == (_LARGEST_BATCH, 2) else None
        return Spread(
            vector, iterations, _THREADS, blocks, parked=True, skew=skew, blocks_per_sm=resident
        )
    batches = nv.cdiv(iterations, _BATCH)
    batch = nv.cdiv(iterations, batches)  # so that the last is nearly full
    return Spread(vector, batch, _THREADS, blocks, parked=parked, skew=skew)
