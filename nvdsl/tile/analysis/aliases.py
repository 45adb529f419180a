"""Arguments that overlap. A block takes them as one array; what blocks would race on is refused."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from mlir import ir

from nvdsl.core import dtypes
from nvdsl.emit.ops import constant_value, defining_op, only_if
from nvdsl.lang import overlaps
from nvdsl.lang.trace import current
from nvdsl.lang.values.affine import Affine
from nvdsl.lang.values.number import Number, form_of
from nvdsl.tile.analysis.dependence import allocations, ancestors, is_in_kernel, origins
from nvdsl.tile.program import written_before
from nvdsl.tile.regions import Region, region_read, region_written


class Aliases:
    def __init__(self, launch: ir.Operation) -> None:
        self._launch = launch
        function = next(op for op in ancestors(launch) if op.name == "func.func")
        self._entry = function.regions[0].blocks[0]
        given = self._entry.arguments
        self._arrays = [ir.Value(x) for x in given if isinstance(x.type, ir.MemRefType)]
        self._known = [(self._arrays[i], self._arrays[j]) for i, j in overlaps.known_overlaps()]

    def of(self, arrays: Iterable[ir.Value]) -> set[ir.Value]:
        """The other arguments that overlap one of `arrays`."""
        return {b for x in arrays for pair in self._known for a, b in (pair, pair[::-1]) if a == x}

    def watch(self, touched: set[ir.Value], written: set[ir.Value]) -> None:
        with ir.InsertionPoint.at_block_begin(self._entry):
            for pair in itertools.combinations(filter(touched.__contains__, self._arrays), 2):
                if not written.isdisjoint(pair):
                    overlaps.watch(*pair)

    def refuse_races(self, ops: Sequence[ir.Operation], *, between_blocks: bool) -> None:
        """Have the host refuse what no barrier can put in order."""
        if not self._known:
            return
        stores = [(op, region) for op in ops if (region := region_written(op))]
        reads = {op: region for op in ops if (region := region_read(op))}
        for op, target in stores:
            aliases = self.of(allocations(target.base))
            for other in [*reads.values(), *(region for _, region in stores)]:
                if aliases.isdisjoint(allocations(other.base)):
                    continue
                with written_before(self._launch, op.location):
                    if other is reads.get(op):
                        reason = "this copy would overwrite what it reads; go through tile.load"
                        _refuse(other, target, reason, _is_same_or_apart(other, target))
                    if between_blocks:
                        written = [x for _, x in stores if _same_array(x, target)]
                        self._refuse_across_blocks(other, written)

    def _refuse_across_blocks(self, other: Region, written: Sequence[Region]) -> None:
        reason = "one block may write what another uses; pass a copy"
        near = [region for region in written if not self._never_meet(other, region)]
        for axis, extent in zip("xyz", self._launch.operands, strict=False):
            with only_if(Number(extent, dtypes.index) > 1):
                _refuse(other, written[0], reason, _is_blocks_own(other, near, axis))

    def _never_meet(self, a: Region, b: Region) -> bool:
        if not _are_comparable(a, b):
            return False
        reaches = ((self._reach(a, axis), self._reach(b, axis)) for axis in range(a.base.ndim))
        return any(x and y and (x.stop <= y.start or y.stop <= x.start) for x, y in reaches)

    def _reach(self, region: Region, axis: int) -> range | None:
        """The indices that all blocks touch, if only block ids and constants place them."""
        symbols, form = current().symbols, form_of(region.starts[axis])
        grid = zip("xyz", map(constant_value, self._launch.operands), strict=False)
        last = {symbols.get(("gpu.block_id", name)): extent - 1 for name, extent in grid if extent}
        if any(symbol not in last for symbol, _ in form.terms):
            return None
        moves = [factor * last[symbol] for symbol, factor in form.terms]
        low, high = (form.constant + sum(pick(move, 0) for move in moves) for pick in (min, max))
        return range(low, high + _size(region, axis))


def _same_array(a: Region, b: Region) -> bool:
    return allocations(a.base) == allocations(b.base)


def _refuse(first: Region, second: Region, reason: str, may_coincide: bool) -> None:
    def held_by_host(region: Region) -> Iterable[ir.Value]:
        if is_in_kernel(defining_op(region.base)):
            return [x for x in allocations(region.base) if not is_in_kernel(defining_op(x))]
        return [region.base]

    message = f"{first} and {second} share memory, so {reason}"
    for pair in itertools.product(held_by_host(first), held_by_host(second)):
        overlaps.require_apart(*pair, message, may_coincide=may_coincide)


def _size(region: Region, axis: int) -> int:
    return region.shape[region.axes.index(axis)] if axis in region.axes else 1


def _are_comparable(a: Region, b: Region) -> bool:
    """Whether equal indices mean equal places, given that the host's arrays coincide."""
    if a.gathered or b.gathered:
        return False
    if is_in_kernel(defining_op(a.base)) or is_in_kernel(defining_op(b.base)):
        layouts = [(x.base.static_strides, x.base.static_offset) for x in (a, b)]
        return layouts[0] == layouts[1]
    return a.base.ndim == b.base.ndim


def _shifts(a: Region, b: Region) -> list[Affine]:
    return [form_of(y) - form_of(x) for x, y in zip(a.starts, b.starts, strict=True)]


def lie_apart(a: Region, b: Region) -> bool:
    """Whether two regions that are indexed alike are seen to have no element in common."""
    return _are_comparable(a, b) and any(
        not shift.terms and not -_size(b, axis) < shift.constant < _size(a, axis)
        for axis, shift in enumerate(_shifts(a, b))
    )


def lie_apart_in_each_iteration(a: Region, b: Region, counter: int | None) -> bool:
    """Whether a loop's `counter`, as an unknown, moves both further than they reach together.

    Unknowns are numbered as they are made, so the earlier ones are the same in each iteration.
    """
    if counter is None or not _are_comparable(a, b):
        return False
    for axis, shift in enumerate(_shifts(a, b)):
        terms = dict(form_of(a.starts[axis]).terms)
        reach = max(_size(a, axis), shift.constant + _size(b, axis)) - min(shift.constant, 0)
        if not shift.terms and max(terms, default=None) == counter and abs(terms[counter]) >= reach:
            return True
    return False


def _is_same_or_apart(a: Region, b: Region) -> bool:
    if not _are_comparable(a, b):
        return False
    return lie_apart(a, b) or (a.axes == b.axes and all(x == Affine() for x in _shifts(a, b)))


def _follows_block(start: object, axis: str) -> bool:
    ids = (op for op in origins(start) if op.name == "gpu.block_id")
    return any(str(op.attributes["dimension"])[-2] == axis for op in ids)


def _is_blocks_own(used: Region, written: Sequence[Region], grid_axis: str) -> bool:
    """Whether, along the axes by which blocks share out their stores, `used` lies in a block's."""
    if not all(_are_comparable(used, region) for region in written):
        return False
    shared_out = [
        {axis for axis, start in enumerate(region.starts) if _follows_block(start, grid_axis)}
        for region in written
    ]
    for axis in set().union(*shared_out):
        missing = set(range(_size(used, axis)))
        for region in written:
            shift = form_of(region.starts[axis]) - form_of(used.starts[axis])
            if not shift.terms:
                missing -= set(range(shift.constant, shift.constant + _size(region, axis)))
        if missing:
            return False
    return all(shared_out)
