"""What the threads of a warp or a block compute together: shuffles, votes and reductions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TypeVar

from nvdsl.core import dtypes, hopper
from nvdsl.core.errors import TraceError
from nvdsl.core.hopper import WARP_SIZE
from nvdsl.emit.ops import constant, elements, from_elements, value
from nvdsl.hw.threads import sync_block
from nvdsl.lang.entry import inline
from nvdsl.lang.flow.control import choose, nothing
from nvdsl.lang.flow.merge import Flat
from nvdsl.lang.reductions import COMMUTATIVE, shuffle_words
from nvdsl.lang.trace import current, current_kernel
from nvdsl.lang.values.functions import summand
from nvdsl.lang.values.ids import thread_rank
from nvdsl.lang.values.memory import shared
from nvdsl.lang.values.number import (
    Integer,
    Number,
    Numeric,
    cast,
    dtype_of,
    integer,
    is_number,
    known_value,
    static_int,
    truth,
    where,
)

# What threads exchange: a number, a fragment, or a tuple of those.
T = TypeVar("T")


def _scalars(item: T) -> tuple[list[Number], Callable[[list[Number]], T]]:
    """The numbers in a number, fragment or tuple of those, and how to put others in their place."""
    flat = Flat.of(item)
    if not flat.leaves or not all(map(is_number, flat.leaves)):
        raise TraceError(f"threads exchange numbers, fragments and tuples of those, not {item!r}")
    leaves = [cast(leaf, dtype_of(leaf)) for leaf in flat.leaves]

    def rebuilt(scalars: list[Number]) -> T:
        rest = iter(scalars)

        def like(leaf: Number) -> Number:
            if leaf.length is None:
                return next(rest)
            return Number(from_elements([next(rest) for _ in range(leaf.length)]), leaf.dtype)

        return flat.rebuilt(dict(enumerate(map(like, leaves))))

    parts = ((leaf.dtype, elements(leaf) if leaf.length else [leaf]) for leaf in leaves)
    return [Number(raw, dtype) for dtype, raws in parts for raw in raws], rebuilt


def _shuffle(kind: str, item: T, lane: Integer) -> T:
    current_kernel("a shuffle")
    if not 0 <= (known_value(lane) or 0) < WARP_SIZE:
        raise TraceError(f"a shuffle's lane or distance is {lane}; it must be from 0 to 31")
    lane = integer(lane, dtypes.i32, "a shuffle's lane or distance")
    scalars, rebuilt = _scalars(item)
    return rebuilt([shuffle_words(scalar, kind, lane) for scalar in scalars])


def shuffle(x: T, lane: Integer) -> T:
    """`shfl.sync.idx`: the `x` of lane `lane`. The whole warp calls it."""
    return _shuffle("idx", x, lane)


def shuffle_xor(x: T, bits: Integer) -> T:
    """`shfl.sync.bfly`: the `x` of lane `lane_id() ^ bits`. The whole warp calls it."""
    return _shuffle("bfly", x, bits)


def shuffle_up(x: T, distance: Integer) -> T:
    """`shfl.sync.up`: the `x` of the lane `distance` below, or this lane's if there is none."""
    return _shuffle("up", x, distance)


def shuffle_down(x: T, distance: Integer) -> T:
    """`shfl.sync.down`: the `x` of the lane `distance` above, or this lane's if there is none."""
    return _shuffle("down", x, distance)


def _vote(kind: str, condition: Numeric, dtype: dtypes.DType) -> Number:
    current_kernel("a vote")
    operands = constant(-1), cast(truth(condition), dtypes.bool_)
    raw = value("nvvm.vote.sync", dtype.mlir, *operands, kind=f"#nvvm<vote_sync_kind {kind}>")
    return Number(raw, dtype)


def ballot(condition: Numeric) -> Number:
    """`vote.sync.ballot`: a u32 with a bit for each lane in which `condition` holds."""
    return _vote("ballot", condition, dtypes.u32)


def warp_any(condition: Numeric) -> Number:
    """`vote.sync.any`: whether `condition` holds in some lane. The whole warp calls it."""
    return _vote("any", condition, dtypes.bool_)


def warp_all(condition: Numeric) -> Number:
    """`vote.sync.all`: whether `condition` holds in every lane. The whole warp calls it."""
    return _vote("all", condition, dtypes.bool_)


def _swapped_if(condition: Number, pair: tuple[T, T]) -> tuple[T, T]:
    scalars, rebuilt = _scalars(pair)
    half = len(scalars) // 2
    swapped = scalars[half:] + scalars[:half]
    return rebuilt([where(condition, a, b) for a, b in zip(swapped, scalars, strict=True)])


def warp_reduce(x: T, combine: Callable[[T, T], T] = operator.add, *, lanes: int = WARP_SIZE) -> T:
    """Fold `x` over each group of `lanes` neighbouring lanes, all of which get the result.

    `x` is a number, a fragment or a tuple of those, and `combine` is associative.
    The whole warp calls it.
    """
    threads = current_kernel("nv.warp_reduce").threads
    lanes = static_int(lanes, "lanes")
    if not 1 <= lanes <= WARP_SIZE or lanes.bit_count() > 1:
        raise TraceError(f"lanes is {lanes}; it must be a power of two up to {WARP_SIZE}")
    hopper.require(
        (threads or 0) % lanes == 0,
        f"a reduction over {lanes} lanes needs a block that is a multiple of that, not {threads}",
    )
    x = summand(x) if combine is operator.add else x
    for bit in range(lanes.bit_length() - 1):
        pair = x, shuffle_xor(x, 1 << bit)
        if combine not in COMMUTATIVE:
            pair = _swapped_if(thread_rank() & 1 << bit != 0, pair)
        x = inline(combine, *pair)
    return x


def block_reduce(x: T, combine: Callable[[T, T], T] = operator.add) -> T:
    """As `warp_reduce`, over the block. Every thread calls it, and gets the result."""
    kernel = current_kernel("nv.block_reduce")
    if kernel.threads is None or kernel.warpgroups is not None:
        raise TraceError("nv.block_reduce needs a constant block, all of it: not a role")
    x, warps = warp_reduce(x, combine), kernel.threads // WARP_SIZE
    if warps == 1:
        return x
    scalars, rebuilt = _scalars(x)
    types = [dtypes.i64 if s.dtype is dtypes.index else s.dtype for s in scalars]
    groups = {
        t: shared((types.count(t), warps), t, name="block_reduce") for t in dict.fromkeys(types)
    }
    slots = [groups[t][types[:i].count(t)] for i, t in enumerate(types)]

    def publish() -> None:
        for slot, scalar in zip(slots, scalars, strict=True):
            slot[thread_rank() // WARP_SIZE] = scalar

    choose(thread_rank() % WARP_SIZE == 0, publish, nothing)
    sync_block()
    # Shuffles join a power of two of lanes, and each lane first folds its share of the warps.
    lanes = warps & -warps
    share_size = warps // lanes
    shares = [
        rebuilt([slot[thread_rank() % lanes * share_size + i] for slot in slots])
        for i in range(share_size)
    ]
    if current().regions:
        sync_block()  # this may be a loop, whose next iteration writes the slots again
    total = shares[0]
    for share in shares[1:]:
        total = inline(combine, total, share)
    return warp_reduce(total, combine, lanes=lanes)
