"""Hopper's fixed sizes, and checks of its hard limits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from nvdsl.core.errors import LimitError, SourceLine
from nvdsl.core.terms import MARK, Int, Term, between, equal, every

WARP_SIZE = 32
WARPGROUP_SIZE = 128
REGISTERS_PER_BLOCK = 65_536
SHARED_BYTES = 232_448
PARAMETER_BYTES = 32_764
MBARRIER_BYTES = 8
MBARRIER_MAX = 2**20 - 1
NAMED_BARRIERS = 16
PORTABLE_CLUSTER = 8
MAX_CLUSTER = 16
MAX_GRID = (2**31 - 1, 65_535, 65_535)
WGMMA_M = 64
WGMMA_K_BYTES = 32
TMA_ALIGNMENT = 16
SWIZZLES = (0, 32, 64, 128)

Dim3 = tuple[int, int, int]


def require(holds: object, message: str, line: SourceLine | None = None) -> None:
    """Raise `LimitError` unless `holds`. The message gives the value and the rule."""
    if not holds:
        raise LimitError(message, line)


# The checks that take a `demand` are also lowered into each launcher, which passes its own.
Demand = Callable[[Int, str, SourceLine | None], None]


def _if_known(holds: Int, message: str, line: SourceLine | None) -> None:
    if not isinstance(holds, Term):
        require(holds, message.replace(MARK, ""), line)


def _terms(numbers: Sequence[Int | None]) -> tuple[Int, ...]:
    return tuple(Term("variable", ("None",)) if n is None else n for n in numbers)


def shared_alignment(swizzle: int) -> int:
    """The boundary on which a tile must start: its swizzle repeats every 8 rows."""
    return max(128, 8 * swizzle)


def check_shared_bytes(size: int, line: SourceLine | None = None) -> None:
    require(
        size <= SHARED_BYTES,
        f"the kernel needs {size:,} bytes of shared memory; a block has {SHARED_BYTES:,}",
        line,
    )


def check_block(
    block: Sequence[Int], line: SourceLine | None = None, demand: Demand = _if_known
) -> None:
    x, y, z = shape = tuple(block)
    demand(every(n >= 1 for n in shape), f"block {shape}: every extent must be at least 1", line)
    demand(x * y * z <= 1024, f"block {shape} has {x * y * z} threads; the limit is 1024", line)
    demand(z <= 64, f"block {shape} has {z} threads in z; the limit is 64", line)


def check_grid(
    grid: Sequence[Int],
    cluster: Sequence[int],
    line: SourceLine | None = None,
    demand: Demand = _if_known,
) -> None:
    """An extent of 0 is allowed: such a launch runs nothing."""
    shape = tuple(grid)
    for axis, extent, limit, size in zip("xyz", shape, MAX_GRID, cluster, strict=True):
        demand(between(0, extent, limit), f"grid {shape}: {axis} must be 0 to {limit:,}", line)
        demand(
            equal(extent % size, 0),
            f"grid {shape}: the cluster {tuple(cluster)} must divide it, "
            f"but {axis} = {extent} is no multiple of {size}",
            line,
        )


def check_cluster(cluster: Sequence[int], *, large: bool) -> None:
    shape, blocks = tuple(cluster), math.prod(cluster)
    require(min(shape) >= 1, f"cluster {shape}: every extent must be at least 1")
    require(
        blocks <= (MAX_CLUSTER if large else PORTABLE_CLUSTER),
        f"cluster {shape} has {blocks} blocks; the limit is {PORTABLE_CLUSTER}, "
        f"or {MAX_CLUSTER} with large_cluster=True",
    )


def entry_registers(threads: int) -> int:
    """What each of an SM's `threads` starts with, in a kernel that uses `setmaxnreg`."""
    return min(REGISTERS_PER_BLOCK // threads, 255) // 8 * 8


def check_register_count(count: int, line: SourceLine | None = None) -> None:
    require(
        24 <= count <= 256 and count % 8 == 0,
        f"a role asks for {count} registers; setmaxnreg takes 24 to 256 in steps of 8",
        line,
    )


def check_register_split(counts: Sequence[int], entry: int, line: SourceLine | None = None) -> None:
    """`counts` has one entry for each warpgroup of the block."""
    budget = entry * len(counts)
    require(
        sum(counts) <= budget,
        f"the warpgroups ask for {'/'.join(map(str, counts))} registers, {sum(counts)} in all; "
        f"they share the {budget} that the block starts with ({entry} each), "
        "and a request beyond that waits for ever",
        line,
    )


def check_peer_rank(rank: int | None, blocks: int) -> None:
    """`None` is a rank that is not yet known."""
    require(0 <= (rank or 0) < blocks, f"there is no block of rank {rank} in a cluster of {blocks}")


def check_arrival_count(count: int, line: SourceLine | None = None) -> None:
    require(
        1 <= count <= MBARRIER_MAX,
        f"an mbarrier's arrival count is {count:,}; it must be 1 to {MBARRIER_MAX:,}",
        line,
    )


def check_byte_count(count: int, line: SourceLine | None = None) -> None:
    require(
        0 <= count <= MBARRIER_MAX,
        f"an mbarrier expects {count:,} bytes; the count must be 0 to {MBARRIER_MAX:,}",
        line,
    )


def check_wgmma_shape(m: int, n: int, *, integer: bool, line: SourceLine | None = None) -> None:
    require(
        m >= WGMMA_M and m % WGMMA_M == 0,
        f"a wgmma tile has M = {m}; it must be a multiple of {WGMMA_M}",
        line,
    )
    require(
        8 <= n <= 256 and n % 8 == 0,
        f"a wgmma tile has N = {n}; it must be 8 to 256 in steps of 8",
        line,
    )
    require(
        not integer or n <= 24 or n % 16 == 0,
        f"an integer wgmma tile has N = {n}; it must be 8, 16, 24 or a multiple of 16",
        line,
    )


def check_tma_box(
    box: Sequence[int], item_bytes: int, swizzle: int, line: SourceLine | None = None
) -> None:
    shape = tuple(box)
    require(1 <= len(shape) <= 5, f"TMA box {shape} has rank {len(shape)}; it must be 1 to 5", line)
    require(
        all(1 <= extent <= 256 for extent in shape),
        f"TMA box {shape}: every extent must be 1 to 256",
        line,
    )
    inner = shape[-1] * item_bytes
    require(
        inner % TMA_ALIGNMENT == 0,
        f"TMA box {shape} has rows of {inner} bytes; they must be a multiple of {TMA_ALIGNMENT}",
        line,
    )
    require(
        swizzle == 0 or inner <= swizzle,
        f"TMA box {shape} has rows of {inner} bytes; "
        f"with a {swizzle}-byte swizzle they can have at most {swizzle}",
        line,
    )


def check_im2col_rank(
    name: str, shape: Sequence[Int | None], line: SourceLine | None = None
) -> None:
    require(
        3 <= len(shape) <= 5,
        f"im2col over {name} of shape {tuple(shape)}: the rank must be 3 to 5, "
        "with images first and channels last",
        line,
    )


def check_im2col(
    name: str,
    shape: Sequence[Int | None],
    pixels: int,
    lower: Sequence[Int | None],
    upper: Sequence[Int | None],
    steps: Sequence[Int | None],
    reach: Sequence[Int | None],
    line: SourceLine | None = None,
    demand: Demand = _if_known,
) -> None:
    """Check an im2col map's geometry. `reach` is the last tap's offset; `None` is not yet known."""
    check_im2col_rank(name, shape, line)
    extents = _terms(shape)
    what = f"im2col over {name} of shape {extents}"
    demand(1 <= pixels <= 1024, f"{what}: a tile has {pixels} places; it takes 1 to 1024", line)
    demand(every(n <= 2**31 for n in extents), f"{what}: an extent is above 2^31", line)
    half = 1 << 16 // len(steps) - 1  # the axes share fields of 16 bits
    axes = zip(extents[1:-1], *map(_terms, (lower, upper, steps, reach)), strict=True)
    for axis, (extent, low, high, step, far) in enumerate(axes, 1):
        ranges = {
            "the stride": (step, 1, 8),
            "the dilated window, less one pixel,": (far, 0, 2 * half - 1),
            "the leading padding": (-low, 1 - half, half),
            "the trailing padding, less the dilated window's reach,": (high, -half, half - 1),
        }
        for quantity, (number, least, most) in ranges.items():
            demand(
                between(least, number, most),
                f"{what}: on axis {axis}, {quantity} is {number}; it must be {least} to {most}",
                line,
            )
        demand(
            extent + high > low,
            f"{what}: on axis {axis}, the window does not fit in the padded image",
            line,
        )


def check_tensor_map(
    name: str,
    shape: Sequence[Int | None],
    strides: Sequence[Int | None],
    item_bytes: int,
    *,
    stored_to: bool = False,
    line: SourceLine | None = None,
    demand: Demand = _if_known,
) -> None:
    """Check the array behind a tensor map. Strides are in elements; `None` is not yet known.

    The stride of an axis with one element is never used, so it may be anything.
    """
    extents, steps = _terms(shape), _terms(strides)
    what = f"TMA over {name} of shape {extents}"
    demand(1 <= len(shape) <= 5, f"{what}: the rank must be 1 to 5", line)
    demand(
        every(between(1, extent, 2**31) for extent in extents),
        f"{what}: every extent must be 1 to 2^31, which a signed 32-bit coordinate can reach",
        line,
    )
    demand(
        equal(steps[-1], 1) | equal(extents[-1], 1),
        f"{what}: the last axis has a stride of {steps[-1]} elements; it must be contiguous",
        line,
    )
    for axis, (extent, stride) in enumerate(zip(extents[:-1], steps[:-1], strict=True)):
        size = stride * item_bytes
        demand(
            between(0, size, 2**40 - 1) & equal(size % TMA_ALIGNMENT, 0) | equal(extent, 1),
            f"{what}: axis {axis} has a {size}-byte stride; "
            f"it must be a multiple of {TMA_ALIGNMENT} bytes, from 0 to below 2^40",
            line,
        )
    if stored_to:
        row = extents[-1] * item_bytes
        demand(
            equal(row % TMA_ALIGNMENT, 0),
            f"{what}: its rows have {row} bytes, but a TMA store writes whole "
            f"{TMA_ALIGNMENT}-byte pieces and would pass their end; store from registers instead",
            line,
        )
