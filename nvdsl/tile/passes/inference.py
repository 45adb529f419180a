"""infer-layouts: spread each tensor over the threads, and convert where two uses disagree.

Layouts flow from each multiply to the results that come of it, and back to its operands. What that
leaves takes the layout of its widest load or store. What costs nothing to make again, such as
indices and small loads, is made once for each layout that it is needed in.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mlir import ir

from nvdsl.emit.ops import defining_op
from nvdsl.tile import dialect, layouts
from nvdsl.tile.analysis.dependence import (
    BOUNDS,
    LOOPS,
    ancestors,
    blocks_of,
    is_inside,
    owner_of,
    statements,
)
from nvdsl.tile.buffers import tiles_of
from nvdsl.tile.dialect import create, get, is_tensor, put
from nvdsl.tile.expand.folds import scratch_bytes
from nvdsl.tile.expand.moves import Move
from nvdsl.tile.layouts import VECTOR_BYTES, Digits, Extents, fitted
from nvdsl.tile.operations import product_of
from nvdsl.tile.passes.checking import erase_unused
from nvdsl.tile.passes.operands import has_whole_bands, stage
from nvdsl.tile.program import TileProgram, cloned, type_of, written_before
from nvdsl.tile.regions import regions_of

Transfer = Callable[[Digits], Digits | None]
_SOURCES = ("tile.splat", "tile.iota", "ub.poison")
_MOST_RELOADED = 1024  # elements
_MOST_EXCHANGED = 32  # values of a thread; a scan holds several copies of what threads exchange
_LEAST_CONVERTED = 2048  # bytes; below that, scattered accesses cost less than a barrier


def _same(digits: Digits) -> Digits:
    return digits


def _nothing(digits: Digits) -> None:
    return None


class _Use(NamedTuple):
    """An operand. `forward` offers its digits to the op, and `backward` gives those it wants."""

    op: ir.Operation
    position: int
    forward: Transfer = _same
    backward: Transfer = _same
    is_initial: bool = False  # of a loop, whose body has the first say

    @property
    def value(self) -> ir.Value:
        return ir.Value(self.op.operands[self.position])


class _Access(NamedTuple):
    """How memory would best be read or written."""

    axis: int
    width: int
    least_run: int  # the fewest neighbours that a warp should touch at once


@dataclass(eq=False)
class _Node:
    """An op, or one value that a branch or a loop carries."""

    shape: Extents
    threads: int
    uses: list[_Use] = field(default_factory=list)
    results: list[ir.Value] = field(default_factory=list)
    digits: Digits | None = None
    op: ir.Operation = None
    access: _Access | None = None

    @property
    def scan_axis(self) -> int | None:
        return get(self.op, "axis") if self.op is not None and self.op.name == "tile.scan" else None

    def suits(self, digits: Digits) -> bool:
        if (axis := self.scan_axis) is not None and any(digit.axis == axis for digit in digits):
            layout = layouts.spread(digits, self.shape)
            return layouts.run_along(layout, axis) > 1 or len(layout.positions) <= _MOST_EXCHANGED
        if self.access is None or self.access.least_run == 1:
            return True
        run = layouts.contiguous_run(layouts.spread(digits, self.shape), self.access.axis)
        return run >= self.access.least_run

    def blocked(self) -> Digits:
        axis, width, _ = self.access or _Access(len(self.shape) - 1, 4, 1)
        return layouts.blocked(self.shape, self.threads, axis, width)


def infer_layouts(program: TileProgram) -> None:
    inference = _Inference(program)
    inference.propagate()
    inference.apply()
    erase_unused(program)
    for op in program.ops(*dialect.MOVES):
        move = Move.of(op)
        put(op, way=move.way, scratch=move.scratch_bytes or None)
    for op in program.ops(*dialect.FOLDS):
        put(op, scratch=scratch_bytes(op) or None)


def _access(op: ir.Operation, shape: Extents) -> _Access:
    kind = type_of(op.operands[op.name == "tile.copy" and is_tensor(op.operands[0])])
    for region in regions_of(op):
        axis, width = region.contiguous, region.vector_widths()[0]
        if axis is None:
            return _Access(max(range(len(shape))[::-1], key=shape.__getitem__), 1, 1)
        run = (VECTOR_BYTES << bool(region.gathered)) // kind.dtype.itemsize
        matters = region.is_global and kind.nbytes >= _LEAST_CONVERTED
        return _Access(axis, width, min(run, 1 << shape[axis].bit_length() - 1) if matters else 1)
    return _Access(int(not tiles_of(op)[0].column_major), VECTOR_BYTES // kind.dtype.itemsize, 1)


def _transfers(op: ir.Operation, position: int) -> tuple[Transfer, Transfer]:
    """Those under which a move only renames registers."""
    old, new = type_of(op.operands[position]).shape, type_of(op.result).shape
    if op.name == "tile.transpose":
        order = get(op, "order")
        inverse = sorted(range(len(order)), key=order.__getitem__)
        return lambda d: layouts.permuted(d, order), lambda d: layouts.permuted(d, inverse)
    if op.name == "tile.reshape":
        return lambda d: layouts.reshaped(d, old, new), lambda d: layouts.reshaped(d, new, old)

    def uses_all_threads(digits: Digits) -> bool:
        return all(digit.axis is not None for digit in digits)

    if op.name == "tile.extract":
        steps = get(op, "steps")
        return (
            lambda d: layouts.stepped(d, steps),
            lambda d: layouts.unstepped(d, steps) if uses_all_threads(d) or old == new else None,
        )
    return lambda d: d if uses_all_threads(d) else None, _same


class _Inference:
    def __init__(self, program: TileProgram) -> None:
        self.program = program
        self.nodes: list[_Node] = []
        self.makers: dict[ir.Value, _Node] = {}
        self.free: set[ir.Value] = set()  # made in whatever layout is wanted
        self._made: dict[tuple[ir.Value, Digits], list[ir.Value]] = {}
        for op in program.ops():
            if op.name in ("scf.if", *LOOPS):
                self.nodes += self._carried(op)
            elif dialect.is_tile_op(op) or op.name == "ub.poison":
                self._add(op)
        self.makers = {result: node for node in self.nodes for result in node.results}

    def _carried(self, op: ir.Operation) -> Iterator[_Node]:
        blocks, first = blocks_of(op), int(op.name == "scf.for")
        for i, result in enumerate(op.results):
            if not is_tensor(result):
                continue
            ends = [statements(block)[-1] for block in blocks]
            uses = [_Use(end, i + (end.name == "scf.condition")) for end in ends]
            names = [result]
            if op.name in LOOPS:
                uses.append(_Use(op, i + BOUNDS * first, is_initial=True))
                names += [block.arguments[first + i] for block in blocks]
            shape, threads = type_of(result).shape, self.program.threads_at(op)
            yield _Node(shape, threads, uses, [*map(ir.Value, names)])

    def _is_free(self, op: ir.Operation, known: Callable[[ir.Value], bool]) -> bool:
        if get(op, "per_thread"):
            return False
        if op.name == "tile.reshape":
            before, after = (layouts.squeezed(type_of(x).shape) for x in (*op.operands, op.result))
            if before != after:
                return False
        elif op.name not in (*_SOURCES, "tile.map", "tile.transpose"):
            return False
        return all(known(ir.Value(x)) for x in op.operands if is_tensor(x))

    def _add(self, op: ir.Operation) -> None:
        results = [ir.Value(x) for x in op.results if is_tensor(x)]
        uses = [_Use(op, i) for i, x in enumerate(op.operands) if is_tensor(x)]
        if op.name in ("tile.load", "tile.copy"):
            for piece in filter(None, map(defining_op, op.operands)):
                if piece.name == "tile.slice":
                    indices = (i for i, x in enumerate(piece.operands) if is_tensor(x))
                    uses += [_Use(piece, i) for i in indices]
        if op.name == "tile.slice" or not (results or uses):
            return
        if self._is_free(op, self.free.__contains__):
            self.free.update(results)
            return
        is_shaped_by_input = op.name in dialect.FOLDS or not results
        shape = type_of(op.operands[0] if is_shaped_by_input else results[0]).shape
        node = _Node(shape, self.program.threads_at(op), uses, results, op=op)
        self.nodes.append(node)
        if get(op, "per_thread"):
            layout = layouts.low_level_layout(shape, node.threads)
            node.digits = None if layout is None else layout.threads
        elif op.name in ("tile.pack", "tile.unpack"):
            node.digits = layouts.parsed(get(op, "layout"))
        elif op.name == "tile.gemm":
            self._add_gemm(node)
        elif op.name in dialect.MOVES:
            node.uses = [_Use(op, i, *_transfers(op, i)) for i in range(len(uses))]
        elif op.name in ("tile.load", "tile.copy"):
            node.access = _access(op, shape)
            if op.name == "tile.copy" and not is_tensor(op.operands[0]):
                node.digits = node.blocked()

    def _add_gemm(self, node: _Node) -> None:
        product, a = product_of(self.program, node.op), type_of(node.op.operands[0])
        wanted = product.left_operand(a.shape[1], a.dtype.itemsize)
        node.digits = product.result
        node.uses = [
            use if use.position else _Use(node.op, 0, _nothing, lambda _: wanted)
            for use in node.uses
        ]

    def _digits(self, item: ir.Value) -> Digits | None:
        node = self.makers.get(item)
        return fitted(node.digits, type_of(item).shape) if node and node.digits else None

    def _flow_forward(self, *, from_initial: bool) -> bool:
        changed = False
        for node in (node for node in self.nodes if node.digits is None):
            # Values decide, not the mask that chooses among them.
            for use in sorted(node.uses, key=lambda use: type_of(use.value).dtype.bits == 1):
                is_move = node.op is not None and node.op.name in dialect.MOVES
                is_whole = is_move or type_of(use.value).shape == node.shape
                given = self._digits(use.value) if is_whole else None
                offered = given and use.forward(given)
                if offered and (from_initial or not use.is_initial) and node.suits(offered):
                    node.digits, changed = offered, True
                    break
        return changed

    def _flow_backward(self) -> bool:
        changed = False
        for node in reversed(self.nodes):
            for use in node.uses if node.digits else ():
                maker = self.makers.get(use.value)
                if maker is None or maker.digits or maker.shape != type_of(use.value).shape:
                    continue
                wanted = self._wanted(node, use)
                if wanted and maker.suits(wanted):
                    maker.digits, changed = wanted, True
        return changed

    def _wanted(self, node: _Node, use: _Use) -> Digits | None:
        assert node.digits is not None
        wanted = use.backward(fitted(node.digits, node.shape))
        return wanted and fitted(wanted, type_of(use.value).shape)

    def propagate(self) -> None:
        def rank(node: _Node) -> tuple[int, int]:
            return math.prod(node.shape), node.access.width if node.access else 0

        while True:
            while (
                self._flow_forward(from_initial=False)
                or self._flow_backward()
                or self._flow_forward(from_initial=True)
            ):
                pass
            if not (undecided := [node for node in self.nodes if node.digits is None]):
                return
            seed = max(undecided, key=rank)
            seed.digits = seed.blocked()
            contiguous = seed.access.axis if seed.access else len(seed.shape) - 1
            for node in undecided:
                axis = node.scan_axis
                if axis is not None and axis != contiguous and node.shape == seed.shape:
                    seed.digits = layouts.in_runs(seed.digits, seed.shape, axis)

    def apply(self) -> None:
        for node in self.nodes:
            for result in node.results:
                _set_digits(result, self._digits(result))
            if node.op is not None and node.op.name == "tile.copy":
                put(
                    node.op,
                    layout=node.uses[0].op != node.op and layouts.spelled(node.digits or ()),
                )
        for node in self.nodes:
            for use in node.uses:
                self._satisfy(node, use)

    def _satisfy(self, node: _Node, use: _Use) -> None:
        item, wanted = use.value, self._wanted(node, use)
        kind = type_of(item)
        is_move = node.op is not None and node.op.name in dialect.MOVES
        if item in self.free:
            wanted = wanted or _Node(kind.shape, node.threads).blocked()
        elif wanted is None or wanted == kind.digits or is_move:
            return
        if self._can_remake(item):
            use.op.operands[use.position] = self._remade(item, wanted)
        elif use.op.name == "tile.gemm" and use.position == 0 and self._is_far(use, wanted):
            use.op.operands[0] = item
            stage(self.program, use.op, 0, anew=True)
        else:
            use.op.operands[use.position] = self._converted(item, wanted, use.op)

    def _is_far(self, use: _Use, wanted: Digits) -> bool:
        """Whether A would go through shared memory, where wgmma may as well read it."""
        kind = type_of(use.value)
        way = Move.conversion(kind, kind._replace(digits=wanted)).way
        return way == "shared memory" and has_whole_bands(self.program, use.op)

    def _can_remake(self, item: ir.Value) -> bool:
        op = defining_op(item)
        if item in self.free:
            return True
        if op is None or type_of(item).size > _MOST_RELOADED or not dialect.is_tile_op(op):
            return False
        if op.name == "tile.load":
            return not get(op, "per_thread") and not any(x.gathered for x in regions_of(op))
        return self._is_free(op, self._can_remake)

    def _remade(self, item: ir.Value, digits: Digits) -> ir.Value:
        """Made again beside the original, so that a load sees the same memory."""
        digits = fitted(digits, type_of(item).shape)
        if type_of(item).digits == digits:
            return item
        if (item, digits) not in self._made:
            op, renamed = defining_op(item), {}
            for i, operand in enumerate(map(ir.Value, op.operands)):
                if is_tensor(operand):
                    wanted = _transfers(op, i)[1](digits) if op.name in dialect.MOVES else digits
                    assert wanted is not None
                    renamed[operand] = self._remade(operand, wanted)
            with ir.InsertionPoint(op):
                result = ir.Value(cloned(op, renamed).result)
            _set_digits(result, digits)
            self._made[item, digits] = [result]
        return self._made[item, digits][0]

    def _converted(self, item: ir.Value, digits: Digits, user: ir.Operation) -> ir.Value:
        """Just before its user, but outside the loops, and the branches that only some take."""
        place, home = user, owner_of(item)
        for outer in ancestors(user):
            if outer == home or is_inside(home, outer):
                break
            if outer.name in LOOPS or get(outer, "divergent") or get(outer, "lone"):
                place = outer
        earlier = self._made.setdefault((item, digits), [])
        for result in earlier:
            op = defining_op(result)
            if any(x.block == op.block and op.is_before_in_block(x) for x in _around(place)):
                return result
        with written_before(place, user.location):
            op = create("convert", item, results=[type_of(item)._replace(digits=digits).mlir])
        earlier.append(ir.Value(op.result))
        return earlier[-1]


def _around(op: ir.Operation) -> Iterator[ir.Operation]:
    while op.name != "gpu.launch":
        yield op
        op = op.parent


def _set_digits(item: ir.Value, digits: Digits | None) -> None:
    item.set_type(ir.Type.parse(type_of(item)._replace(digits=digits).mlir))
