"""The layouts of the tile layer, which follow from how the threads are spread.

Inference works on `Digits`, the thread digits of a `Layout` alone. For any shape they leave one way
to give each thread its values, so two fragments lie alike exactly when their digits are equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from nvdsl.core.hopper import WARP_SIZE, WARPGROUP_SIZE, WGMMA_M
from nvdsl.core.layouts import Layout, Mode

Digits: TypeAlias = tuple[Mode, ...]
Extents: TypeAlias = tuple[int, ...]
VECTOR_BYTES = 16
_AXES = "ijklmnopqrstuvwxyzabcdefgh"
_PADDINGS_FOR_COALESCING = 1.5, 1.25  # the first, unless the second takes fewer registers


def primes(number: int) -> list[int]:
    factors, factor = [], 2
    while number > 1:
        while number % factor == 0:
            factors.append(factor)
            number //= factor
        factor += 1
    return factors


def split(digits: Iterable[Mode]) -> Digits:
    """The same digits, each of a prime extent."""
    parts = []
    for extent, axis, stride in digits:
        for prime in primes(extent):
            parts.append(Mode(prime, axis, stride))
            stride *= prime
    return tuple(parts)


def _merged(digits: Iterable[Mode]) -> Digits:
    joined: list[Mode] = []
    for digit in digits:
        last = joined[-1] if joined else None
        if last and last.axis == digit.axis and last.extent * last.stride == digit.stride:
            joined[-1] = last._replace(extent=last.extent * digit.extent)
        else:
            joined.append(digit)
    return tuple(joined)


def fitted(digits: Digits, shape: Extents) -> Digits:
    """The canonical digits for `shape`: threads that would lie wholly past it hold copies."""
    return _merged(
        Mode(d.extent, None) if d.axis is None or d.stride >= shape[d.axis] else d
        for d in split(digits)
    )


def _along(digits: Digits, axis: int) -> list[Mode]:
    return sorted((d for d in digits if d.axis == axis), key=lambda d: d.stride)


def nests(digits: Digits) -> bool:
    """Whether the gaps between the digits of each axis are whole digits too."""
    for axis in {d.axis for d in digits if d.axis is not None}:
        covered = 1
        for extent, _, stride in _along(digits, axis):
            if stride % covered:
                return False
            covered = extent * stride
    return True


@lru_cache(maxsize=1024)
def spread(digits: Digits, shape: Extents) -> Layout:
    """The layout of `shape`. Its own shape is larger where the threads do not divide that."""
    threads, values, padded = fitted(digits, shape), [], []
    for axis, extent in enumerate(shape):
        covered = 1
        for digit in _along(threads, axis):
            values.append(Mode(digit.stride // covered, axis, covered))
            covered = digit.extent * digit.stride
        values.append(Mode(-(-extent // covered), axis, covered))
        padded.append(values[-1].extent * covered)

    def order(mode: Mode) -> tuple[int, int]:
        """Neighbours in a row first, which packs narrow types and is wgmma's own order."""
        return mode.stride, (mode.axis or 0) * (-1 if mode.stride == 1 else 1)

    kept = sorted((mode for mode in values if mode.extent > 1), key=order)
    return Layout(tuple(padded), threads, tuple(kept))


def run_along(layout: Layout, axis: int) -> int:
    """How many neighbours along `axis` a thread holds."""
    return next((m.extent for m in layout.values if (m.axis, m.stride) == (axis, 1)), 1)


def lanes_of(source: Layout, target: Layout) -> list[int]:
    """For each of `target`'s values, the one of `source`'s that broadcasts to it."""
    lanes = {position: lane for lane, position in enumerate(source.positions)}
    kept = [extent > 1 for extent in source.shape]
    return [
        lanes[tuple(at * keep for at, keep in zip(position, kept, strict=True))]
        for position in target.positions
    ]


def spelled(digits: Digits) -> str:
    """As in `4j2 8i1 4*`: four threads 2 apart along axis j, eight along i, and four copies."""
    return " ".join(
        f"{extent}*" if axis is None else f"{extent}{_AXES[axis]}{stride}"
        for extent, axis, stride in digits
    )


def parsed(text: str) -> Digits:
    def digit(word: str) -> Mode:
        letter = word.strip("0123456789")
        extent, stride = word.split(letter)
        if letter == "*":
            return Mode(int(extent), None)
        return Mode(int(extent), _AXES.index(letter), int(stride))

    return tuple(map(digit, text.split()))


def blocked(shape: Extents, threads: int, axis: int, width: int) -> Digits:
    """For memory that is contiguous along `axis`, and is moved `width` elements at a time.

    Lanes go along that axis, and warps along the others, so that a row lies within one warp.
    """
    width = math.gcd(width, shape[axis])
    while width > 1 and math.prod(shape) < width * threads:
        width //= 2
    ways = [_dealt(shape, threads, axis, width, padding) for padding in _PADDINGS_FOR_COALESCING]
    return min(ways, key=lambda digits: len(spread(digits, shape).positions))


def _dealt(shape: Extents, threads: int, axis: int, width: int, padding: float) -> Digits:
    """Lanes stay on `axis` while that makes it at most `padding` times as long."""
    covered = [width if i == axis else 1 for i in range(len(shape))]
    others = [i for i in reversed(range(len(shape))) if i != axis]
    digits: list[Mode] = []

    def padded(i: int, factor: int = 1) -> int:
        return -(-shape[i] // (covered[i] * factor)) * covered[i] * factor

    for prime in primes(threads):
        is_lane = math.prod(d.extent for d in digits) < WARP_SIZE
        order = [axis, *others] if is_lane else [*others, axis]
        chosen = min(order, key=lambda i: padded(i, prime) / padded(i))
        if is_lane and padded(axis, prime) <= padding * shape[axis]:
            chosen = axis
        digits.append(Mode(prime, chosen, covered[chosen]))
        covered[chosen] *= prime
    return fitted(tuple(digits), shape)


def in_runs(digits: Digits, shape: Extents, axis: int) -> Digits:
    """The same threads along `axis`, each with one run of neighbours."""
    own = _along(digits, axis)
    stride, strides = -(-shape[axis] // math.prod(digit.extent for digit in own)), {}
    for digit in own:
        strides[digit], stride = stride, stride * digit.extent
    return fitted(tuple(d._replace(stride=strides.get(d, d.stride)) for d in digits), shape)


def contiguous_run(layout: Layout, axis: int) -> int:
    """How many neighbours along `axis` one access of a warp can touch."""
    run, below = run_along(layout, axis), 1
    lanes = []
    for digit in split(layout.threads):
        below *= digit.extent
        if below <= WARP_SIZE:
            lanes.append(digit)
    for digit in _along(tuple(lanes), axis):
        run *= digit.extent if digit.stride == run else 1
    return run


class ProductLayout(NamedTuple):
    """A product, shared out to `down` by `across` warpgroups, which hold `rows` by `columns`."""

    down: int
    across: int
    copies: int
    rows: int
    columns: int

    @staticmethod
    def of(shape: Extents, threads: int, step: int) -> ProductLayout:
        """The split that takes the fewest registers. Columns come in multiples of `step`."""
        (rows, columns), groups = shape, threads // WARPGROUP_SIZE
        bands = -(-rows // WGMMA_M)
        splits = [
            ProductLayout(
                down,
                across,
                groups // (down * across),
                -(-bands // down) * WGMMA_M,
                columns // across,
            )
            for down in range(min(groups, bands), 0, -1)
            for across in range(1, groups + 1)
            if groups % (down * across) == 0 and (across == 1 or columns % (across * step) == 0)
        ]
        return min(splits, key=lambda each: each.rows * each.columns)

    def _digits(self, warpgroup: Layout, across: Mode) -> Digits:
        return (*warpgroup.threads, Mode(self.down, 0, self.rows), across, Mode(self.copies, None))

    @property
    def result(self) -> Digits:
        own = Layout.accumulator(self.rows, self.columns)
        return self._digits(own, Mode(self.across, 1, self.columns))

    def left_operand(self, depth: int, item_bytes: int) -> Digits:
        own = Layout.wgmma_operand(self.rows, depth, item_bytes)
        return self._digits(own, Mode(self.across, None))


def low_level_layout(shape: Extents, threads: int) -> Layout | None:
    """What low-level code sees: an accumulator's layout, with a run of rows for each warpgroup."""
    if len(shape) != 2:
        return None
    (rows, columns), groups = shape, threads // WARPGROUP_SIZE
    if (rows > 1 and rows % (WGMMA_M * groups)) or (columns > 1 and columns % 8):
        return None
    share = max(rows // groups, WGMMA_M)
    layout = Layout.accumulator(share, max(columns, 8))
    if groups > 1:
        digits = (*layout.threads, Mode(groups, 0, share))
        layout = Layout((share * groups, layout.shape[1]), digits, layout.values)
    for axis, extent in enumerate(shape):
        layout = layout.reduced(axis) if extent == 1 else layout
    return layout


def _mapped(digits: Digits, move: Callable[[int, Mode], Mode | None]) -> Digits | None:
    moved = [d if d.axis is None else move(d.axis, d) for d in split(digits)]
    kept = tuple(d for d in moved if d is not None)
    return kept if len(kept) == len(moved) and nests(kept) else None


def permuted(digits: Digits, order: Sequence[int]) -> Digits | None:
    """The digits under which `transpose(order)` only renames registers."""
    return _mapped(digits, lambda axis, d: d._replace(axis=list(order).index(axis)))


def squeezed(shape: Extents) -> Extents:
    return tuple(extent for extent in shape if extent > 1)


def reshaped(digits: Digits, old: Extents, new: Extents) -> Digits | None:
    """The digits under which a reshape only renames registers, if there are any."""
    digits = fitted(digits, old)
    if squeezed(old) == squeezed(new):
        before, after = ([i for i, n in enumerate(shape) if n > 1] for shape in (old, new))
        return _mapped(digits, lambda axis, d: d._replace(axis=after[before.index(axis)]))
    if spread(digits, old).shape != old:
        return None

    def move(axis: int, digit: Mode) -> Mode | None:
        flat = digit.stride * math.prod(old[axis + 1 :])
        for i, extent in enumerate(new):
            stride, rest = divmod(flat, math.prod(new[i + 1 :]))
            if not rest and extent % (stride * digit.extent) == 0:
                return Mode(digit.extent, i, stride)
        return None

    return _mapped(digits, move)


def stepped(digits: Digits, steps: Sequence[int]) -> Digits | None:
    """The digits of every `steps`-th element, if each thread has its share of those."""

    def move(axis: int, digit: Mode) -> Mode | None:
        stride, rest = divmod(digit.stride, abs(steps[axis]))
        return None if rest else digit._replace(stride=stride)

    return _mapped(digits, move)


def unstepped(digits: Digits, steps: Sequence[int]) -> Digits | None:
    return _mapped(digits, lambda axis, d: d._replace(stride=d.stride * abs(steps[axis])))
