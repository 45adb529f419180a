"""overlap: start an iteration's last multiply after the next iteration's first.

    S = Q K; P = softmax(S); O += P V

becomes a first iteration without the last multiply, a loop of

    S = Q K; O += (the previous P) (the previous V); P = softmax(S)

and the last multiply once more. `sink-waits` then lets the softmax run beside it. If rows of
O are scaled first, that waits with the multiply, and so runs during Q K.
"""

from __future__ import annotations

from typing import NoReturn

from mlir import ir

from nvdsl.core.errors import TraceError
from nvdsl.emit.context import nested_ops, source_line
from nvdsl.emit.ops import constant, defining_op, emit
from nvdsl.tile.analysis.dependence import (
    body_of,
    line_of,
    precedes,
    statement_of,
    statements,
    users_of,
)
from nvdsl.tile.buffers import tile_written, tiles_of
from nvdsl.tile.dialect import get, is_tensor, put
from nvdsl.tile.program import STAGES, TileProgram, cloned, type_of


def overlap(program: TileProgram) -> None:
    for loop in reversed(program.ops("scf.for")):
        if get(loop, "overlap") and not program.in_producer(loop):
            _Rotation(loop).write()


class _Rotation:
    def __init__(self, loop: ir.Operation) -> None:
        self.loop, self.body = loop, body_of(loop)
        *self.ops, self.end = statements(self.body)
        products = [op for op in self.ops if op.name == "tile.gemm"]
        if len(products) < 2 or users_of(products[-1].result) != [self.end]:
            self._refuse(
                "it needs two multiplies outside any `if`, and only the next iteration may use "
                "the last one's result"
            )
        self.late = products[-1]
        self.position = [*map(ir.Value, self.end.operands)].index(ir.Value(self.late.result))
        self.total = ir.Value(self.body.arguments[1 + self.position])
        self.early = self._last_of_the_first(products[:-1])
        self.scaling = self._scaling()
        self.delayed = self._delayed()
        self._check_order()
        operands = (ir.Value(x) for op in self.delayed for x in op.operands)
        self.inputs = [x for x in dict.fromkeys(operands) if self._is_made_in_time(x)]

    def _refuse(self, reason: str) -> NoReturn:
        raise TraceError(
            f"this loop's multiplies cannot overlap: {reason}", source_line(self.loop.location)
        )

    def _users(self, item: ir.Value) -> list[ir.Operation]:
        return [statement_of(user, self.body) for user in users_of(item)]

    def _last_of_the_first(self, products: list[ir.Operation]) -> ir.Operation:
        """The last multiply that starts before any product is read."""
        readers = [x for op in products for x in self._users(op.result) if x.name != "tile.gemm"]
        return [op for op in products if not any(precedes(x, op) for x in readers)][-1]

    def _scaling(self) -> ir.Operation | None:
        """The op that multiplies the sum by a column for the last multiply, marked for `expand`."""
        op, *others = users_of(self.total) or [None]
        if others or op is None or op.name != "tile.map" or op.block != self.body:
            return None
        factors = [x for x in map(ir.Value, op.operands) if x != self.total]
        if len(factors) != 1 or not is_tensor(factors[0]) or type_of(factors[0]).shape[1] > 1:
            return None
        body = body_of(op)
        product, *rest = statements(body)
        is_product = product.name == "arith.mulf" and len(rest) == 1
        if not is_product or {*map(ir.Value, product.operands)} != {*map(ir.Value, body.arguments)}:
            return None
        if users_of(op.result) != [self.late] or self.late.operands[0] == op.result:
            return None
        put(op, factor=[*map(ir.Value, op.operands)].index(factors[0]))
        return op

    def _delayed(self) -> list[ir.Operation]:
        """The last multiply, and the waits, views and releases of the stages that it reads."""
        makers = filter(None, map(defining_op, self.late.operands))
        delayed = {self.late, *(op for op in makers if op.name == "tile.view")}
        if self.scaling is not None:
            delayed.add(self.scaling)
        for tile in tiles_of(self.late):
            wait = None if tile.stage is None else defining_op(tile.stage)
            if wait is None or wait.block != self.body:
                continue
            ring = ir.Value(wait.operands[0])
            delayed |= {op for op in users_of(ring) if op.name == "tile.release" and op in self.ops}
            views = users_of(wait.result)
            readers = [op for view in views for op in users_of(view.result)]
            if all(op == self.late or op.name == "tile.pad" for op in readers):
                pads = [op for op in readers if op != self.late]
                delayed |= {wait, *views, *pads, *(defining_op(op.operands[0]) for op in pads)}
        return [op for op in self.ops if op in delayed]

    def _check_order(self) -> None:
        if not all(precedes(self.early, user) for user in self._users(self.total)):
            self._refuse("the last multiply's sum is used before the first has started")
        read = {tile.buffer for tile in tiles_of(self.late) if tile.stage is None}
        if any(tile.buffer.is_exposed for tile in tiles_of(self.late)):
            self._refuse("low-level code may write a tile that the last multiply reads")
        for op in nested_ops(self.loop):
            tile, place = tile_written(op), statement_of(op, self.body)
            if tile is not None and tile.buffer in read:
                if not (precedes(self.early, place) and precedes(place, self.late)):
                    self._refuse(f"{line_of(op)} would overwrite {tile.buffer} before it is read")

    def _is_made_in_time(self, item: ir.Value) -> bool:
        """Whether it belongs to an iteration, and not to the delayed part."""
        op = defining_op(item)
        return item.owner == self.body if op is None else op in self.ops and op not in self.delayed

    def _finish(self, inputs: list[ir.Value]) -> ir.Value:
        renamed = dict(zip(self.inputs, map(ir.Value, inputs), strict=True))
        for op in self.delayed:
            cloned(op, renamed)
        return renamed[ir.Value(self.late.result)]

    def _iteration(
        self, arguments: list[ir.Value], previous: list[ir.Value] | None
    ) -> list[ir.Value]:
        """Return what it carries, less the sum, and then the delayed part's inputs."""
        renamed = dict(zip(map(ir.Value, self.body.arguments), arguments, strict=True))
        for op in self.ops:
            if op not in self.delayed:
                cloned(op, renamed)
            if op == self.early and previous is not None:
                renamed[self.total] = self._finish(previous)
        carried = [ir.Value(x) for i, x in enumerate(self.end.operands) if i != self.position]
        return [renamed.get(x, x) for x in (*carried, *self.inputs)]

    def _sink_operand(self) -> None:
        """Convert A only once the previous multiply has given up its own A."""
        maker = defining_op(self.late.operands[0])
        if is_tensor(self.late.operands[0]) and maker is not None and maker in self.ops:
            if maker.name == "tile.map" and users_of(maker.result) == [self.late]:
                self.ops.remove(maker)
                self.ops.insert(self.ops.index(self.late), maker)

    def write(self) -> None:
        loop, at = self.loop, self.position
        self._sink_operand()
        start, count, step, *initial = loop.operands
        types, kept = [x.type for x in initial], len(initial) - 1

        def with_sum(carried: list[ir.Value], total: ir.Value) -> list[ir.Value]:
            return [*carried[:at], total, *carried[at:kept]]

        with ir.InsertionPoint(loop):
            guard = emit("scf.if", count > 0, results=types, regions=2)
        with ir.InsertionPoint(guard.regions[1].blocks.append()):
            emit("scf.yield", initial)
        with ir.InsertionPoint(guard.regions[0].blocks.append()):
            first = self._iteration([start, *initial], None)
            kinds = [x.type for x in first]
            rest = emit(
                "scf.for", constant(1, start.type), count, step, first, results=kinds, regions=1
            )
            block = rest.regions[0].blocks.append(start.type, *kinds)
            with ir.InsertionPoint(block):
                counter, *carried = block.arguments
                arguments = [counter, *with_sum(carried, self.total)]
                emit("scf.yield", self._iteration(arguments, carried[kept:]))
            results = list(rest.results)
            emit("scf.yield", with_sum(results, self._finish(results[kept:])))
        guard.location = rest.location = loop.location
        put(rest, **{STAGES: get(loop, STAGES)})
        for old, new in zip(loop.results, guard.results, strict=True):
            old.replace_all_uses_with(new)
        loop.erase()
